"""A host's `power` section."""

from pydantic import ConfigDict

from powerd.settings.section import Section


class PowerSettings(Section):
    """The keys that every driver has. The others belong to the driver, which checks them."""

    model_config = ConfigDict(extra="allow")

    driver: str
    """`ipmi`, `redfish`, `wol` or `command`."""

    force_off: bool = False
    """Cut the power of an empty host that ignores a graceful shutdown."""
