"""Size limits far above real use. A file that exceeds one is corrupt or of another format, and is rejected at once."""

from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code

MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 20_000
MAX_CODES = 1_000_000
MAX_JSON_DEPTH = 100
MAX_EXPANSION_RATIO = 250
"""Uncompressed size over compressed size. Real exports have a ratio of 5 to 30."""
MAX_UNCHECKED_BYTES = 64 << 20
"""Uncompressed size up to which any ratio is accepted."""


def check_limit(
    count: int,
    limit: int,
    source_name: str,
    item_name: str,
    advice: str,
    *,
    location: Location | None = None,
    key: str | None = None,
) -> None:
    """Raise a DataError if `count` exceeds `limit`.

    Args:
        count: Number of items in the source.
        limit: Largest number accepted.
        source_name: How the message refers to the source.
        item_name: What is counted, in the plural, such as "columns".
        advice: Sentence that says how to correct the error.
        location: Location of the error. By default it names only the source.
        key: Study key that resolves the error.
    """
    if count > limit:
        raise DataError(
            f"{source_name} has more than {limit:,} {item_name}, which is the limit. {advice}",
            code=Code.LIMIT_EXCEEDED,
            location=location or Location(source=source_name),
            key=key,
        )


def check_column_count(column_count: int, source_name: str) -> None:
    """Raise a DataError that names `source_name` if `column_count` exceeds MAX_COLUMNS."""
    advice = "Export it in long format, with one row per result."
    check_limit(column_count, MAX_COLUMNS, source_name, "columns", advice)


def check_expansion(compressed_bytes: int, uncompressed_bytes: int, source_name: str) -> None:
    """Raise a DataError that names `source_name` if `uncompressed_bytes` is too large for `compressed_bytes`."""
    if uncompressed_bytes > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * compressed_bytes):
        raise DataError(
            f"{source_name} expands to over {MAX_EXPANSION_RATIO} times its compressed size, which is the limit. "
            "Decompress it first.",
            code=Code.LIMIT_EXCEEDED,
            location=Location(source=source_name),
        )
