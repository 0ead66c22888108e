"""What the systemd units ask before they act: `python -m powerd.control.unit_checks reload|rescue`.

Exit status 0 means go ahead. Any other comes with its reason.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from powerd.errors import PowerdError, StoreError
from powerd.platforms.readers import in_background
from powerd.settings.loading import load_settings
from powerd.store.client import Client


def against_reload(config: Path) -> str | None:
    """A signal has no answer, so without this `systemctl reload` would succeed on a bad file."""
    try:
        load_settings(config, [])
    except PowerdError as error:
        return f"not reloaded, so the old settings go on: {error}"
    return None


def against_rescue(config: Path) -> str | None:
    try:
        settings = load_settings(config, [])
    except PowerdError:
        return None  # `wake` then names the fault, and its unit fails for all to see
    if settings.mode == "dry-run":
        return "no host is woken: in dry-run only a command that a person types may do that"
    with suppress(StoreError, TimeoutError):
        if in_background(lambda: Client.for_settings(settings).daemon_runs()).result(settings.timeouts.read):
            return "no host is woken: another powerd is in charge"
    return None


if __name__ == "__main__":
    check = {"reload": against_reload, "rescue": against_rescue}[sys.argv[1]]
    sys.exit(check(Path(os.environ["POWERD_CONFIG"])))
