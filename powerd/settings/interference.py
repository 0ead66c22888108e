"""The `placement.interference` section."""

from powerd.settings.section import Section


class InterferenceSettings(Section):
    url: str
    """Where InfluxDB listens."""
