"""The pool that `--pool` means."""

from powerd.cluster.reasons import some_names
from powerd.errors import BadInputError
from powerd.spelling import suggest


def choose_pool(asked: str | None, pools: list[str], kind: str = "pool") -> str:
    """A configuration without hosts has only the default pool."""
    from powerd.settings.hosts import DEFAULT_POOL

    pools = pools or [DEFAULT_POOL]
    if asked is None and len(pools) > 1:
        raise BadInputError(f"choose a pool with --pool: {some_names(pools)}")
    if asked is not None and asked not in pools:
        raise BadInputError(f"there is no {kind} {asked!r}; {suggest(asked, pools)}")
    return asked or pools[0]
