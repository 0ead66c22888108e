"""The `http` and `report` sections."""

from pydantic import Field

from powerd.settings.section import Section


class HttpSettings(Section):
    address: str = "127.0.0.1"
    """The address to listen on. There is no login, so put a proxy in front of anything but loopback."""

    port: int = Field(default=9476, ge=0, le=65535)
    """The port to listen on."""


class ReportSettings(Section):
    price_per_kwh: float = Field(default=0.25, ge=0)
    """What a kWh costs."""

    currency: str = "EUR"
    """The unit of that price."""

    co2_kg_per_kwh: float = Field(default=0.3, ge=0)
    """What your grid emits for a kWh."""
