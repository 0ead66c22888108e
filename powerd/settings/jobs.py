"""The `jobs` section."""

from powerd.settings.section import Section


class JobSettings(Section):
    pass
