"""Lists as English text, for messages and reports."""

from collections.abc import Iterable

_MAX_LISTED_NAMES = 10


def join_with_and(words: Iterable[str]) -> str:
    """Return `words` as "a, b and c"."""
    *leading, last = list(words) or [""]
    return f"{', '.join(leading)} and {last}" if leading else last


def format_truncated_list(names: list[str]) -> str:
    """Return the first ten `names` separated by commas, followed by the number of those omitted."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
