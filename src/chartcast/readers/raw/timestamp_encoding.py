"""Encode each timestamp as an hour bucket (half past its hour) and a residual.

Times are parsed once per distinct value, but at a precision of seconds nearly every row is distinct. There are few
distinct hours, and half past an hour shows as much of the column's date format, time zones and midnights as any other
time within that hour.
"""

import polars as pl

from chartcast.core.time import MINUTE, SECOND

MIN_DISTINCT_TIMESTAMPS = 100_000
"""With fewer distinct values, encoding costs more than it saves."""

_BUCKET_CENTER = 30 * MINUTE
_HOUR_END_INDEX = len("2000-01-01 00")
_TIMESTAMP = r"^[0-9./-]{10}[T ][0-9]{2}:[0-5][0-9](:[0-5][0-9](\.[0-9]{1,7})?)?( ?(Z|UTC|[AP]M|[+-][0-9:]{2,5}))?$"


def encode_text(column: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """Return the hour bucket, as text, and the residual in microseconds of each cell of the text `column`.

    A cell that is on the hour, or in another format, is unchanged and has a null residual.
    """
    text = column.cast(pl.String)
    after_minutes = text.str.slice(_HOUR_END_INDEX + len(":00"))
    suffix = after_minutes.str.strip_chars_start(":.0123456789")
    minutes = text.str.slice(_HOUR_END_INDEX + 1, 2).cast(pl.Int64, strict=False)
    seconds = after_minutes.str.strip_suffix(suffix).str.slice(1).cast(pl.Float64, strict=False).fill_null(0)
    since_hour = minutes * MINUTE + (seconds * SECOND).round().cast(pl.Int64, strict=False)
    is_encoded = text.str.contains(_TIMESTAMP) & (since_hour > 0)
    hour_bucket = pl.when(is_encoded).then(text.str.slice(0, _HOUR_END_INDEX) + ":30" + suffix).otherwise(text)
    return hour_bucket, pl.when(is_encoded).then(since_hour - _BUCKET_CENTER).cast(pl.Int32)


def encode_datetime(column: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """Return the hour bucket and the residual, as `encode_text` does, for a `column` of type Datetime."""
    time = column.dt.cast_time_unit("us")
    minutes, seconds = (part.cast(pl.Int64) for part in (time.dt.minute(), time.dt.second()))
    since_hour = minutes * MINUTE + seconds * SECOND + time.dt.microsecond()
    residual = pl.when(since_hour > 0).then(since_hour - _BUCKET_CENTER)
    return time - residual.fill_null(0).cast(pl.Duration("us")), residual


def decode_text(hour_bucket: str, residual: int) -> str:
    """Return the cell that was encoded as `hour_bucket` and `residual`, to the second, for an error message."""
    minutes, seconds = divmod((residual + _BUCKET_CENTER) // SECOND, 60)
    suffix = hour_bucket[_HOUR_END_INDEX:].lstrip(":0123456789")
    return f"{hour_bucket[:_HOUR_END_INDEX]}:{minutes:02}:{seconds:02}{suffix}"
