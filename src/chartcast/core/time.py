"""Times and durations as integer microseconds: since the Unix epoch for dates, and since time zero for offsets."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Literal

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
YEAR = 365 * DAY + 6 * HOUR
MONTH = YEAR // 12

# Sentinels before and after every real time. Their difference does not overflow int64.
ALWAYS = -(2**61)
NEVER = 2**61
MAX_DURATION = 1000 * YEAR

type TimeAxis = Literal["dates", "offsets", "order"]
type TimeUnit = Literal["seconds", "minutes", "hours", "days", "weeks", "months", "years"]

UNITS: dict[str, int] = {
    "seconds": SECOND,
    "minutes": MINUTE,
    "hours": HOUR,
    "days": DAY,
    "weeks": 7 * DAY,
    "months": MONTH,
    "years": YEAR,
}
_SYMBOLS = {"y": "years", "mo": "months", "w": "weeks", "d": "days", "h": "hours", "min": "minutes", "s": "seconds"}
_UNIT_ALIASES = _SYMBOLS | {name: name for name in UNITS} | {name[:-1]: name for name in UNITS}
_DURATION_PATTERN = re.compile(r"\s*(-?[0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z]+)\s*")


def parse_duration(text: str) -> int:
    """Parse a duration.

    Args:
        text: A number and a unit, such as `48h`, `30d`, `6mo` or `10 years`. The unit `m` is rejected, since it could
            mean minutes or months.

    Returns:
        The duration in microseconds, which may be negative.

    Raises:
        ValueError: If `text` is malformed or its magnitude exceeds MAX_DURATION.
    """
    match = _DURATION_PATTERN.fullmatch(text.lower())
    if not match or match[2] not in _UNIT_ALIASES:
        raise ValueError(f"'{text}' is not a duration. Write a number and a unit, such as 90min, 48h, 30d, 6mo or 10y")
    duration = round(float(match[1]) * UNITS[_UNIT_ALIASES[match[2]]])
    if abs(duration) > MAX_DURATION:
        raise ValueError(f"'{text}' is longer than 1,000 years")
    return duration


def format_duration(duration: int) -> str:
    """Return `duration`, in microseconds, as text such as `36h`: in the largest exact unit, or else to one decimal."""
    units = [(symbol, UNITS[name]) for symbol, name in _SYMBOLS.items() if symbol != "w"]
    exact_units = [(symbol, size) for symbol, size in units if duration % size == 0 and abs(duration) < 400 * size]
    approximate_units = [(symbol, size) for symbol, size in units if abs(duration) >= 2 * size]
    symbol, size = ("d", DAY) if duration == 0 else (exact_units or approximate_units or units[-1:])[0]
    return f"{round(duration / size, 1):g}{symbol}"


def describe_duration(text: str) -> str:
    """Return the valid duration `text` with its unit written out, such as "5 years" for `5y`."""
    match = _DURATION_PATTERN.fullmatch(text.lower())
    assert match, "durations are validated when the study is loaded"
    unit = _UNIT_ALIASES[match[2]]
    return f"{match[1]} {unit[:-1] if match[1] == '1' else unit}"


def to_microseconds(timestamp: date | datetime) -> int:
    """Return `timestamp` in microseconds since the Unix epoch. A date is midnight, and a naive datetime is UTC."""
    if not isinstance(timestamp, datetime):
        timestamp = datetime(timestamp.year, timestamp.month, timestamp.day)
    if timestamp.tzinfo:
        timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    return (timestamp - datetime(1970, 1, 1)) // timedelta(microseconds=1)
