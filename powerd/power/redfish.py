"""Redfish: finds the computer system, and uses only the reset types that it allows.

The settings are read with every configuration, so httpx, which is slow to import, waits for the first request.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote
from uuid import UUID

from pydantic import Field, field_validator, model_validator

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import LoginError, TransientError, UnsettledError, UnsupportedError
from powerd.power.fields import BmcSettings, Port, checked_address, endpoint, metered
from powerd.settings.hosts import HostSettings
from powerd.settings.passwords import masked, refuse_password_in
from powerd.settings.section import ConfigPath, Seconds
from powerd.tls import tls_context

if TYPE_CHECKING:
    import httpx

_URL = re.compile(r"(?i)(?:(https?)://)?(\[.+\]|[^:/]+|[0-9a-f:]+)(?::(\d{1,5}))?(?:/redfish(?:/v1)?)?/?")
_STATES = {"On": Power.ON, "Paused": Power.ON, "Off": Power.OFF}
_BUTTON = "PushPowerButton"
_MOST_PAGES = 20
_MOST_BYTES = 4 * 2**20
_MOST_REDIRECTS = 3
_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}
# Ids from the Base registry and iLO's; iDRAC's are numbers, so its words count too.
_BUSY = re.compile(
    r"ResourceInUse|TemporarilyUnavailable|NotReady|ServiceShuttingDown|ServiceInUnknownState"
    r"|OperationTimeout|InProgress|ResourceInStandby|(?i:is not ready|is busy|retry after)"
)
_NO_SESSION_FREE = re.compile(r"SessionLimit|maximum number of.*sessions")
# A BMC's PowerState lags, so it may refuse a reset for being there already.
_UNSETTLED = re.compile(r"InvalidOperationForSystemState|DuringSystemPOST|NoOperation|(?i:already powered)")
_BAD_LOGIN = re.compile(r"NoValidSession|UnauthorizedLoginAttempt|LoginAttemptDelayed|ResourceAtUriUnauthorized")
_BAD_ROLE = re.compile(r"(?i)insufficient ?(user )?privilege")
_LACKING = re.compile(r"NotSupported|NotInList|ResourceMissingAtURI|(?i:licen[sc]e)")
_FAILED_TASK = ("Exception", "Killed", "Cancelled")
# OpenSSL's reasons.
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|record layer failure|PACKET_LENGTH_TOO_LONG")
_OLD_TLS = re.compile(
    r"HANDSHAKE_FAILURE|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|INSUFFICIENT_SECURITY|CIPHER|KEY_TOO_SMALL"
    r"|LEGACY_RENEGOTIATION|WRONG_SIGNATURE_TYPE|LEGACY_SIGALG"
)


class RedfishSettings(BmcSettings):
    has_transitions = True

    address: str = Field(examples=["{name}-bmc.example.com"])
    """The BMC's host name or IP address, or a URL such as `https://bmc1:8443`."""

    port: Port | None = None
    """Its TCP port. Unset: the one in `address`, or 443."""

    system: str | None = None
    """The system's Id, such as `System.Embedded.1`. Unset: the BMC's only system."""

    ca_file: ConfigPath | None = None
    """A PEM file with the certificate of the BMC's issuer, or the BMC's own. Unset: this machine's authorities."""

    verify_tls: bool = True
    """Whether to check the BMC's certificate. If not, whoever can intercept the connection learns the password."""

    older_tls: bool = False
    """Also accept TLS 1.0 and 1.1, older ciphers and short keys, for a BMC whose firmware has nothing better."""

    timeout: Seconds = Field(default=10, gt=0, le=120)
    """How long to wait for each reply."""

    @field_validator("address")
    @classmethod
    def _is_origin(cls, address: str) -> str:
        found = _URL.fullmatch(refuse_password_in(address.strip()))
        if not found or int(found[3] or 0) > 65535:
            raise ValueError("must be a host name, or a URL such as https://bmc1:8443; a system's Id goes in `system`")
        host = checked_address(found[2])
        return f"{(found[1] or 'https').lower()}://{endpoint(host, int(found[3]) if found[3] else None)}"

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.port and re.search(r":\d+$", self.address) and not self.address.endswith(f":{self.port}"):
            raise ValueError("`port` differs from the port in `address`; give only one")
        return self

    @property
    def origin(self) -> str:
        if re.search(r":\d+$", self.address):
            return self.address
        return f"{self.address}:{self.port or (443 if self.address.startswith('https') else 80)}"

    @property
    def device(self) -> str:
        return f"the BMC at {self.origin}"

    @property
    def switch(self) -> str:
        return f"system {self.system} of {self.device}" if self.system else self.device


class Redfish:
    settings_model = RedfishSettings

    def __init__(self, host: HostSettings) -> None:
        self._settings = RedfishSettings.of(host.power)
        self._system_link: str | None = None
        self._meter_links: list[str] | None = None

    def status(self) -> Power:
        return _STATES.get(str(self._system().get("PowerState")), Power.UNKNOWN)

    def power_on(self) -> None:
        system = self._system()
        state = system.get("PowerState")
        if state == "PoweringOff":
            raise TransientError(f"{self._settings.switch} is still powering off")
        if state not in ("On", "Paused", "PoweringOn"):
            self._reset(system, "power on", ["On", "ForceOn", *([_BUTTON] if state == "Off" else [])])

    def shut_down(self) -> None:
        system = self._system()
        state = system.get("PowerState")
        if state == "PoweringOn":
            raise TransientError(f"{self._settings.switch} is still powering on")
        if state not in ("Off", "PoweringOff"):
            self._reset(system, "shut down gracefully", ["GracefulShutdown", *([_BUTTON] if state == "On" else [])])

    def cut_power(self) -> None:
        system = self._system()
        if system.get("PowerState") != "Off":
            self._reset(system, "cut the power", ["ForceOff"])

    def watts(self) -> float | None:
        if self._meter_links is None:
            self._meter_links = self._find_meters()
        for link in self._meter_links:
            match self._optional(link):
                case {"PowerWatts": {"Reading": int(watts) | float(watts)}}:
                    return metered(watts)
                case {"PowerControl": [{"PowerConsumedWatts": int(watts) | float(watts)}, *_]}:
                    return metered(watts)
        return None

    def system_uuids(self) -> frozenset[str]:
        """Both ways round, since some BMCs swap the first three fields of the SMBIOS UUID."""
        try:
            uuid = UUID(str(self._system().get("UUID")))
        except ValueError:
            return frozenset()
        return frozenset({str(uuid), str(UUID(bytes=uuid.bytes_le))}) if len(set(uuid.bytes)) > 1 else frozenset()

    def _optional(self, link: str) -> Any:
        with suppress(UnsupportedError):
            return _request(self._settings, link)
        return {}

    def _system(self) -> dict[str, Any]:
        link = self._system_link or self._find_system()
        self._system_link = None  # look again if it has gone, as after a firmware update
        system: dict[str, Any] = _request(self._settings, link)
        self._system_link = link
        return system

    def _find_system(self) -> str:
        links: list[str] = []
        page = _link(_request(self._settings, "/redfish/v1/").get("Systems"))
        for _ in range(_MOST_PAGES):
            if not isinstance(page, str):
                break
            collection = _request(self._settings, page)
            links += _links(collection.get("Members"))
            page = collection.get("Members@odata.nextLink")
        by_id = {_last_part(link): link for link in links}
        wanted = self._settings.system
        if wanted is None and len(links) == 1:
            return links[0]
        if wanted and (link := by_id.get(_last_part(wanted)) or by_id.get(quote(wanted))):
            return link
        if not links:
            raise TransientError(f"{self._settings.device} lists no computer system")
        raise PowerError(f"set `system` to one of those of {self._settings.device}: {', '.join(list(by_id)[:20])}")

    def _reset(self, system: dict[str, Any], purpose: str, choices: list[str]) -> None:
        match system:
            case {"Actions": {"#ComputerSystem.Reset": {"target": str(target)} as action}}:
                allowed = self._allowed_resets(action)
            case _:
                raise PowerError(f"{self._settings.switch} offers no reset action; check the account's role")
        usable = [choice for choice in choices if not allowed or choice in allowed]
        if not usable:
            raise PowerError(f"{self._settings.switch} cannot {purpose}: it allows only {', '.join(allowed)}")
        try:
            _request(self._settings, target, {"ResetType": usable[0]})
        except TransientError as error:
            # It may have been pressed, and a second press would undo the first.
            if usable[0] == _BUTTON and not isinstance(error, UnsettledError):
                raise PowerError(str(error)) from None
            raise

    def _allowed_resets(self, action: dict[str, Any]) -> list[str]:
        """Empty if the service does not say."""
        match action:
            case {"ResetType@Redfish.AllowableValues": list(values)}:
                return list(map(str, values))
            case {"@Redfish.ActionInfo": str(link)}:
                for parameter in self._optional(link).get("Parameters") or ():
                    match parameter:
                        case {"Name": "ResetType", "AllowableValues": list(values)}:
                            return list(map(str, values))
        return []

    def _find_meters(self) -> list[str]:
        meters: list[str] = []
        for link in _related(self._system(), "Chassis"):
            chassis = self._optional(link)
            if len(_related(chassis, "ComputerSystems")) <= 1:  # an enclosure's reading is not this host's
                meters += _links([chassis.get("EnvironmentMetrics"), chassis.get("Power")])
        return meters


def _link(reference: Any) -> str | None:
    link = reference.get("@odata.id") if isinstance(reference, dict) else None
    return link if isinstance(link, str) else None


def _links(references: Any) -> list[str]:
    return list(filter(None, map(_link, references))) if isinstance(references, list) else []


def _related(resource: dict[str, Any], kind: str) -> list[str]:
    links = resource.get("Links")
    return _links(links.get(kind)) if isinstance(links, dict) else []


def _last_part(link: str) -> str:
    return link.rstrip("/").rpartition("/")[2]


def _request(settings: RedfishSettings, link: str, body: dict[str, str] | None = None) -> Any:
    """GETs a resource, or POSTs `body` to it."""
    import httpx

    password = settings.read_password(PowerError)
    login = (settings.username, password or "") if settings.username else None
    headers = {"Accept": "application/json", "OData-Version": "4.0"}
    tls = tls_context(settings.ca_file, PowerError, verify=settings.verify_tls, older=settings.older_tls)
    try:
        # A BMC is on the management network, so the environment's proxy and .netrc do not apply.
        with httpx.Client(auth=login, headers=headers, verify=tls, timeout=settings.timeout, trust_env=False) as client:
            response, content = _exchange(client, settings, httpx.URL(settings.origin), link, body)
    except (httpx.TimeoutException, TimeoutError):
        raise TransientError(f"{settings.device} does not answer: nothing within {settings.timeout:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _unreachable(settings, error) from None
    text = content.decode("utf-8-sig", "replace")  # a blank serial number may come as raw bytes
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        document = None if "<" in text else " ".join(text.split())
    if not response.is_success or (isinstance(document, dict) and document.get("TaskState") in _FAILED_TASK):
        raise _refusal(settings, response, masked(_message(document), password))
    if body is None and not isinstance(document, dict):
        raise PowerError(f"{settings.device} did not answer {link} with JSON; is it a Redfish service?")
    return document


def _exchange(
    client: "httpx.Client", settings: RedfishSettings, home: "httpx.URL", link: str, body: dict[str, str] | None
) -> tuple["httpx.Response", bytes]:
    url = home
    deadline = time.monotonic() + settings.timeout
    # httpx would follow a redirect to any host, and turn a POST into a GET that seems to succeed.
    for _ in range(_MOST_REDIRECTS + 1):
        url = url.join(link)
        if (url.scheme, url.host, url.port) != (home.scheme, home.host, home.port):
            raise PowerError(f"{settings.device} points to {url.scheme}://{url.netloc.decode()}; check `address`")
        with client.stream("GET" if body is None else "POST", url, json=body) as response:
            if response.has_redirect_location and response.status_code != HTTPStatus.SEE_OTHER:
                link = response.headers["Location"]
                continue
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MOST_BYTES:
                    raise PowerError(f"{settings.device} sent more than the limit of {_MOST_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError
            return response, bytes(content)
    raise PowerError(f"{settings.device} redirects without end")


def _unreachable(settings: RedfishSettings, error: Exception) -> PowerError:
    import httpx

    bmc, said = settings.device, re.sub(r" \(_ssl\.c:\d+\)", "", str(error))
    older = (
        "update its firmware" if settings.older_tls else "update its firmware, or set `older_tls: true` for this host"
    )
    if "CERTIFICATE_VERIFY_FAILED" in said:
        cause = said.partition("certificate verify failed: ")[2].rstrip(".")
        fix = "set `ca_file` to its issuer's certificate or its own, and use the name in it as `address`"
        if "too weak" in cause:
            fix = older
        elif "expired" in cause or "not yet valid" in cause:
            fix = "check the BMC's clock and this machine's, and renew the certificate"
        return PowerError(f"{bmc} has a TLS certificate that is not trusted ({cause}); {fix}")
    if _NOT_TLS.search(said):
        return PowerError(f"{bmc} answers, but not with TLS; check its port, and that HTTPS is enabled")
    if _OLD_TLS.search(said):
        return PowerError(f"{bmc} offers no TLS version or cipher that powerd accepts ({said}); {older}")
    # A busy BMC hangs up too, so this is tried again.
    if isinstance(error, httpx.ConnectError) and re.search(r"SSL|EOF|reset by peer", said):
        return TransientError(f"{bmc} broke off the TLS handshake ({said}); if it has only older ciphers, {older}")
    return TransientError(f"{bmc} does not answer: {said}")


def _refusal(settings: RedfishSettings, response: "httpx.Response", message: str) -> PowerError:
    """A message's id says more than the status, which is 400 for nearly everything on some BMCs."""
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    text = f"{settings.device} answered {response.url.path} with {status} {message[:300] or response.reason_phrase}"
    retry_after = float(wait) if wait.isdecimal() else 0.0
    if _UNSETTLED.search(message):
        return UnsettledError(text, retry_after)
    if "PasswordChangeRequired" in message:
        return LoginError(f"{text}; give the account a new password")
    # A reset follows a read with the same login, so that login is good.
    lacks_role = _BAD_ROLE.search(message) and (status != HTTPStatus.UNAUTHORIZED or response.request.method == "POST")
    is_full = _NO_SESSION_FREE.search(message)
    if _BAD_LOGIN.search(message) or (status == HTTPStatus.UNAUTHORIZED and not (lacks_role or is_full)):
        return LoginError(f"{settings.device} refused the user name or password{message and f': {message[:300]}'}")
    if is_full or _BUSY.search(message):
        return TransientError(text, retry_after)
    if _LACKING.search(message) or status in (404, 405, 501):
        return UnsupportedError(text)
    if lacks_role or status == HTTPStatus.FORBIDDEN:
        return UnsupportedError(f"{text}; the account needs the Operator role")
    return TransientError(text, retry_after) if status in _WORTH_RETRYING else PowerError(text)


def _message(document: Any) -> str:
    """Each of an error's messages with its id. A BMC may give only the id, and leave the words to a registry."""
    error = document.get("error", document) if isinstance(document, dict) else document
    if not isinstance(error, dict):
        return error if isinstance(error, str) else ""
    texts = list(filter(None, map(_worded, [*_details(error), *_details(document)])))
    summary = _worded({"Message": error.get("message"), "MessageId": error.get("code")} | error)
    if summary and not (texts and "ExtendedInfo" in summary):  # most only say "see ExtendedInfo"
        texts.append(summary)
    return "; ".join(dict.fromkeys(texts))


def _details(holder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those about one property are under a key such as `ResetType@Message.ExtendedInfo`."""
    for key, value in holder.items():
        if key.endswith(("@Message.ExtendedInfo", "Messages")):
            yield from (entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict))


def _worded(entry: dict[str, Any]) -> str:
    key = str(entry.get("MessageId") or entry.get("MessageID") or "").rpartition(".")[2]
    if words := entry.get("Message"):
        return f"{words} ({key})" if key else str(words)
    arguments = entry.get("MessageArgs")
    return f"{key} ({', '.join(map(str, arguments))})" if arguments and isinstance(arguments, list) else key
