"""HTTP as a Redfish service speaks it (DMTF DSP0266). Basic authentication leaves no session behind."""

import json
import ssl
import time
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from powerd.errors import PowerError
from powerd.power.errors import LoginError, TransientError, UnsupportedError
from powerd.settings.passwords import masked

if TYPE_CHECKING:
    from powerd.power.redfish import RedfishSettings

_MOST_BYTES = 4 * 2**20
_MOST_REDIRECTS = 3
_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}


def request(settings: "RedfishSettings", link: str, body: dict[str, str] | None = None) -> Any:
    """GETs a resource, or POSTs `body` to it."""
    password = settings.read_password(PowerError)
    login = (settings.username, password or "") if settings.username else None
    headers = {"Accept": "application/json", "OData-Version": "4.0"}
    try:
        # A BMC is on the management network, so the environment's proxy and .netrc do not apply.
        with httpx.Client(
            auth=login, headers=headers, verify=_trust(settings), timeout=settings.timeout, trust_env=False
        ) as client:
            response, content = _exchange(client, settings, link, body)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _unreachable(settings, error) from None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if not response.is_success:
        raise _refusal(settings, response, masked(_message(document), password))
    if body is None and not isinstance(document, dict):
        raise PowerError(f"{settings.device} did not answer {link} with JSON; is it a Redfish service?")
    return document


def _exchange(
    client: httpx.Client, settings: "RedfishSettings", link: str, body: dict[str, str] | None
) -> tuple[httpx.Response, bytes]:
    home = url = httpx.URL(settings.origin)
    deadline = time.monotonic() + settings.timeout
    # httpx would follow a redirect to any host, and turn a POST into a GET that seems to succeed.
    for _ in range(_MOST_REDIRECTS + 1):
        url = url.join(link)
        if (url.scheme, url.host, url.port) != (home.scheme, home.host, home.port):
            raise PowerError(f"{settings.device} points to {url.scheme}://{url.netloc.decode()}; check `address`")
        with client.stream("GET" if body is None else "POST", url, json=body) as response:
            if response.has_redirect_location and response.status_code != httpx.codes.SEE_OTHER:
                link = response.headers["Location"]
                continue
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MOST_BYTES:
                    raise PowerError(f"{settings.device} sent more than the limit of {_MOST_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("too slow")
            return response, bytes(content)
    raise PowerError(f"{settings.device} redirects without end")


def _trust(settings: "RedfishSettings") -> ssl.SSLContext | bool:
    if not settings.verify_tls:
        return False
    try:
        return _context(settings.ca_file, settings.ca_file.stat().st_mtime if settings.ca_file else 0.0)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise PowerError(f"cannot read the ca_file {settings.ca_file}: {cause}") from None


@lru_cache(maxsize=256)
def _context(ca_file: Path | None, _modified: float) -> ssl.SSLContext:
    """Cached, since loading the system's authorities takes longer than a request."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the BMC's own certificate may serve as the ca_file
    return context


def _unreachable(settings: "RedfishSettings", error: Exception) -> PowerError:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = str(error).partition("certificate verify failed: ")[2].partition(" (_ssl")[0].rstrip(".")
        fix = "set `ca_file` to its issuer's certificate or its own, and use the name in it as `address`"
        return PowerError(f"{settings.device} has a TLS certificate that is not trusted ({cause}); {fix}")
    cause = f"nothing within {settings.timeout:g} s" if isinstance(error, httpx.TimeoutException) else str(error)
    return TransientError(f"{settings.device} does not answer: {cause}")


def _refusal(settings: "RedfishSettings", response: httpx.Response, message: str) -> PowerError:
    status = response.status_code
    if status == httpx.codes.UNAUTHORIZED:
        return LoginError(f"{settings.device} refused the user name or password")
    text = f"{settings.device} answered {response.url.path} with {status} {message[:200] or response.reason_phrase}"
    if status == httpx.codes.FORBIDDEN:
        return UnsupportedError(f"{text}; the account needs the Operator role")
    if status in _WORTH_RETRYING:
        wait = response.headers.get("Retry-After", "")
        return TransientError(text, retry_after=float(wait) if wait.isdecimal() else 0.0)
    return UnsupportedError(text) if status in (404, 405, 501) else PowerError(text)


def _message(document: Any) -> str:
    match document:
        case {"error": {"@Message.ExtendedInfo": [{"Message": str(message)}, *_]}}:
            return message
        case {"error": {"message": str(message)}}:
            return message
    return ""
