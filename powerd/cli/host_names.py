"""Hosts as people name them on the command line."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from powerd.errors import BadInputError
from powerd.spelling import suggest

if TYPE_CHECKING:
    from powerd.settings.root import Settings


def named_hosts(settings: "Settings", patterns: Sequence[str]) -> list[str]:
    """Names or ranges such as kvm[01-04], in any letter case. Each host comes once, as it is configured."""
    from powerd.settings.host_ranges import expand_names

    known = {host.name.lower(): host.name for host in settings.hosts}
    names = []
    for pattern in patterns:
        try:
            names += [name for name, _ in expand_names(pattern)]
        except ValueError as error:
            raise BadInputError(f"{pattern!r} {error}") from None
    if unknown := [name for name in names if name.lower() not in known]:
        raise BadInputError(f"there is no host {unknown[0]!r}; {suggest(unknown[0], known.values())}")
    return list(dict.fromkeys(known[name.lower()] for name in names))
