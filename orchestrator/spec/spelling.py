"""Suggestions for a name that was nearly right."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """` Did you mean X?`, or nothing if no known name is near."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word[:200].lower(), by_lower, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""
