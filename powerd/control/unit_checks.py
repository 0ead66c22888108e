"""What the systemd units ask before they act: `python -m powerd.control.unit_checks settings|rescue`.

Exit status 0 means go ahead. Any other comes with its reason.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from powerd.errors import PowerdError, StoreError
from powerd.platforms.readers import in_background
from powerd.settings.loading import load_settings
from powerd.settings.root import Settings
from powerd.store.client import Client

_NEEDED_TO_WAKE = {"mode", "database", "database_login", "platform", "pools", "hosts", "limits", "timeouts", "slurm"}


def against_settings(config: Path, last_good: Path) -> str | None:
    """A signal has no answer, so without this `systemctl reload` would succeed on a bad file.

    Good settings are kept for the rescue, since a bad file is the likeliest reason for a start to fail.
    """
    try:
        settings = load_settings(config)
    except PowerdError as error:
        return f"not reloaded, so the old settings go on: {error}"
    kept = settings.model_dump(mode="json", include=_NEEDED_TO_WAKE, exclude_unset=True, by_alias=True)
    draft = last_good.with_suffix(".new")
    with suppress(OSError):  # a full disk must not stop a reload
        draft.write_text(yaml.safe_dump(kept), encoding="utf-8")
        draft.replace(last_good)
    return None


def against_rescue(config: Path, last_good: Path) -> str | None:
    for path in (config, last_good):
        with suppress(PowerdError):
            return _against_waking(load_settings(path))
    return None  # `wake` then names the fault, and its unit fails for all to see


def _against_waking(settings: Settings) -> str | None:
    if settings.mode == "dry-run":
        return "no host is woken: in dry-run only a command that a person types may do that"
    with suppress(StoreError, TimeoutError):
        if in_background(lambda: Client.for_settings(settings).daemon_runs()).result(settings.timeouts.read):
            return "no host is woken: another powerd is in charge"
    return None


if __name__ == "__main__":
    check = {"settings": against_settings, "rescue": against_rescue}[sys.argv[1]]
    sys.exit(check(Path(os.environ["POWERD_CONFIG"]), Path(os.environ["STATE_DIRECTORY"], "last-good.yaml")))
