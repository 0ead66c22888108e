"""The `slurm` section."""

from powerd.settings.section import Section


class SlurmSettings(Section):
    pass
