"""The `http` and `report` sections."""

import re

from pydantic import Field, field_validator

from powerd.settings.section import Section


class HttpSettings(Section):
    address: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. There is no login, so put a proxy in front of anything but loopback."""

    port: int = Field(default=9476, ge=0, le=65535)
    """The port to listen on."""

    server_names: tuple[str, ...] = ()
    """Names under which the server is reached, such as a proxy's. `localhost` and IP addresses always work. Any other
    name is refused on loopback, and on every address once this is set."""

    @field_validator("server_names")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
            raise ValueError("must be plain names such as powerd.example.org, with no scheme, port or wildcard")
        return tuple(name.lower().removesuffix(".") for name in names)


class ReportSettings(Section):
    price_per_kwh: float = Field(default=0.25, ge=0)
    """What a kWh costs."""

    currency: str = "EUR"
    """The unit of that price."""

    co2_kg_per_kwh: float = Field(default=0.3, ge=0)
    """What your grid emits for a kWh."""
