"""Help with misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name."""
    nearest = get_close_matches(wrong.lower(), sorted(valid), n=1, cutoff=0)
    return f"the nearest valid name is {nearest[0]!r}" if nearest else "there is none to choose from"
