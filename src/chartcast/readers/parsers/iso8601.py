"""Fast path for a few ISO 8601 times, as in a request for one patient. Here Python is ten times as fast as Polars."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from chartcast.core.time import to_microseconds

_MAX_VALUES = 500
_ISO_TIME = re.compile(
    r"[12]\d{3}-\d\d-\d\d(?:[T ][0-2]\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:\d\d)?)?", re.ASCII
)


class IsoTimes(NamedTuple):
    """The attributes of `ParsedTimes` that have the same names, in the same order."""

    local_time: pl.Series
    is_unreadable: pl.Series
    is_date_only: pl.Series
    utc_offset: pl.Series | None


def parse_iso_times(values: pl.Series) -> IsoTimes | None:
    """Parse text `values` if they are few and each is empty or valid ISO 8601. None defers to the general parser."""
    if len(values) > _MAX_VALUES or not all(_ISO_TIME.fullmatch(text) for text in values.to_list() if text):
        return None
    texts = [text or "" for text in values.to_list()]
    try:
        times = [datetime.fromisoformat(text) if text else None for text in texts]
    except ValueError:
        return None
    utc_offsets = [time and _to_offset_microseconds(time.utcoffset()) for time in times]
    has_utc_offsets = any(offset is not None for offset in utc_offsets)
    return IsoTimes(
        local_time=pl.Series([time and to_microseconds(time.replace(tzinfo=None)) for time in times], dtype=pl.Int64),
        is_unreadable=pl.Series([False] * len(texts), dtype=pl.Boolean),
        is_date_only=pl.Series([len(text) <= len("2000-01-01") for text in texts], dtype=pl.Boolean),
        utc_offset=pl.Series(utc_offsets, dtype=pl.Int64) if has_utc_offsets else None,
    )


def _to_offset_microseconds(offset: timedelta | None) -> int | None:
    return None if offset is None else offset // timedelta(microseconds=1)
