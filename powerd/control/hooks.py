"""Runs the operator's hooks."""

from collections.abc import Mapping

from powerd.errors import PowerdError
from powerd.power.programs import run_program
from powerd.settings.root import Settings

_LONGEST_COMPLAINT = 300


class Hooks:
    def __init__(self, settings: Settings) -> None:
        self._hooks = settings.hooks
        sources = [settings.database_login, settings.placement.interference, *(host.power for host in settings.hosts)]
        # What a hook prints may reach the log, so it is not told powerd's passwords.
        self._blanked = {name: "" for source in sources if (name := getattr(source, "password_env", None))}

    def __call__(self, moment: str, facts: Mapping[str, str]) -> None:
        """Runs those for one moment in order, and raises at the first that fails."""
        for hook in getattr(self._hooks, moment):
            variables = {f"POWERD_{key.upper()}": value for key, value in {"event": moment, **facts}.items()}
            try:
                finished = run_program(hook.command, hook.timeout, self._blanked | variables)
            except PowerdError as error:
                raise PowerdError(f"a {moment} hook failed: {error}") from None
            if finished.status:
                complaint = finished.complaint[:_LONGEST_COMPLAINT]
                raise PowerdError(f"the {moment} hook {hook.command[0]} said no: {complaint}")
