"""Gives one message to one receiver, through Apprise.

Apprise runs in a process of its own. That can be killed if a receiver hangs, and nothing that Apprise or its libraries
log, which may hold the URL, can reach powerd's log.
"""

import io
import json
import logging
import os
import re
import signal
import ssl
import sys
from contextlib import redirect_stdout
from typing import Any

from powerd.errors import PowerdError
from powerd.power.errors import TransientError
from powerd.power.programs import run_program

TIMEOUT = 30
_UNKNOWN_URL = (
    "Apprise does not accept its URL; check it against Apprise's manual (a plain webhook is jsons://HOST/PATH)"
)
_SILENT = "it does not answer in time"
# What Apprise logs is never repeated, since any part of it may be a secret.
_CAUSES = {
    r"certificate.verify.failed": "its TLS certificate is not trusted",
    r"name or service not known|name resolution|failed to resolve|no address associated": "its name does not resolve",
    r"connection refused": "it refuses the connection",
    r"unreachable|no route to host": "there is no route to it",
    r"timed out": _SILENT,
    r"(?:error=|HTTP/[\d.]+\" )([45]\d\d)\b": "it answered with status {}",
    r"\(53[045],|authentication": "it refused the login",
    r"\(([45]\d\d), b['\"]": "it answered with SMTP code {}",
    r"auth extension not supported": "it offers no login; leave that out, or use mailtos://",
    r"starttls|\[ssl": "the TLS handshake failed",
    r"connection (?:reset|aborted|unexpectedly closed)": "it closed the connection",
}
# These show text as it is. Any other service may be a chat, where a name could mention people or pass for a link.
_LITERAL = {"E-Mail", "JSON", "XML", "Form", "ntfy", "Syslog", "Remote Syslog"}
# Apprise sends these plain text by default, which they read as Markdown.
_READS_MARKDOWN = {"Discord", "Mattermost"}
# Apprise would put a backslash before each dot and hyphen, and Teams on a phone may show them.
_TEAMS = "Power Automate / Workflows (for MSTeams)"
_CUT = "\n... and more; see the log"


def receiver_name(position: int, url: str) -> str:
    return f"receiver {position + 1} ({url.partition('://')[0]})"


def deliver(url: str, title: str = "", body: str = "", kind: str = "info") -> None:
    """Raises PowerdError with the cause. Without a body, it only checks the URL."""
    # Other users can read a process's arguments, and a variable holds only 128 KiB.
    given, variables = json.dumps([url, title, body, kind]), {}
    if authorities := os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile:
        variables["REQUESTS_CA_BUNDLE"] = authorities
    try:
        finished = run_program([sys.executable, "-P", "-m", __name__], TIMEOUT, variables, given)
    except TransientError:
        raise PowerdError(_SILENT) from None
    if finished.status:
        raise PowerdError(finished.output.strip() or f"Apprise ended with status {finished.status}")


def _as_text(body: str, service: Any, url: str) -> str:
    """Apprise escapes HTML and Markdown where it knows that they count, but leaves mentions and links."""
    name = str(service.service_name)
    # `:message=` renames a webhook's field, as for a chat that takes Slack's format.
    if name not in _LITERAL or ":message=" in url:
        if name == _TEAMS or (name in _READS_MARKDOWN and "format=markdown" not in url):
            body = re.sub(r"[\\*_~`|#\[\]]", r"\\\g<0>", body)
        body = re.sub(r"[@<\]]|:(?=//)|&(?=#?\w+;)", "\\g<0>\N{ZERO WIDTH SPACE}", body)
    room = int(0.8 * service.body_maxlen)  # the title and Apprise's escapes take the rest
    # At a space, since the start of kvm12 is another host's name.
    return body if len(body) <= room else body[: max(room - len(_CUT), 0)].rsplit(" ", 1)[0] + _CUT


def _send(url: str, title: str, body: str, kind: str) -> str | None:
    """What went wrong, if anything."""
    import apprise

    logging.basicConfig(stream=(said := io.StringIO()), level=logging.DEBUG)
    asset = apprise.AppriseAsset(app_id="powerd", app_desc="powerd", image_url_mask="", image_url_logo="")
    if (service := apprise.Apprise.instantiate(url, asset=asset)) is None:
        return _UNKNOWN_URL
    start, form = said.tell(), "markdown" if service.service_name == _TEAMS else "text"
    if not body or apprise.Apprise(service).notify(_as_text(body, service, url), title, kind, body_format=form):
        return None
    # A payload is the message itself, which may well speak of a refused connection.
    lines = (line for line in said.getvalue()[start:].splitlines() if "payload" not in line.lower())
    log = "\n".join(lines)
    causes = (cause.format(*found.groups()) for sign, cause in _CAUSES.items() if (found := re.search(sign, log, re.I)))
    return next(causes, "it did not take the message; `apprise -vv` with its URL says why")


if __name__ == "__main__":
    signal.alarm(2 * TIMEOUT)  # in case powerd has stopped meanwhile
    with redirect_stdout(io.StringIO()):
        problem = _send(*json.load(sys.stdin))
    print(problem or "", flush=True)
    os._exit(bool(problem))  # without waiting for a thread that Apprise has given up on
