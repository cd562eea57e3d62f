"""Parse time columns: dates, timestamps, or offsets from a time zero."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from chartcast.core.diagnostics import PatientValue
from chartcast.core.reason_codes import Code
from chartcast.core.study.table import DateFormat, DecimalMark
from chartcast.core.time import DAY, HOUR, MAX_DURATION, MINUTE, SECOND, UNITS, TimeAxis, TimeUnit
from chartcast.readers.parsers import dates
from chartcast.readers.parsers.categorical import build_missing_tokens, normalize_cell, strip_zero_decimals
from chartcast.readers.parsers.iso8601 import parse_iso_times
from chartcast.readers.parsers.numbers import parse_results
from chartcast.readers.raw.raw_column import RawColumn

type TimeRole = Literal["start", "end", "birth", "year"]
"""A `birth` or a `year` may be a year alone. An offset that is an `end` may be a declared sentinel such as -1."""

_TIMESTAMP = (
    r"(?i)^\s*(?<date>.*?)(?:(?:T|,?\s+|[:_])(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?)?)?"
    r"\s*(?:(?<meridiem>[ap])\.?m\.?)?\s*(?<zone>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?)?\s*$"
)
_HL7_TIMESTAMP = r"^(\d{8})T?(\d\d)(\d\d)(\d\d)?(Z|[+-]\d{4})?$"
_DATE_INTERVAL = re.compile(r"(\d{4}-\d\d-\d\d)/(\d{4}-\d\d-\d\d)")
_ELAPSED_TIME = re.compile(r"(-?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_EXCEL_SERIAL_1970 = 25569
_EXCEL_SERIAL_2100 = 73051
_MISSING_TIME_TOKENS = ("none", "0000-00-00")


@dataclass(frozen=True)
class ParsedTimes:
    """The parsed times of a column. Each series is aligned with `column.values`.

    Attributes:
        column: The column that was parsed, converted to text where that was necessary.
        time_axis: Whether the values are dates or offsets.
        local_time: Microseconds as written, before any time zone is applied. Null if missing or unreadable.
        is_unreadable: The value is present but is not a valid time.
        is_date_only: The value is a date without a time of day. None for offsets.
        utc_offset: The stated offset from UTC in microseconds, or None if no value states one.
        date_format: The order of day, month and year that was applied, if one was needed.
        unit: The unit of offsets that are stored as numbers.
        extra_days: For a value that spans several days, such as a month, the number of days before its last day, which
            `local_time` holds. Null for other values, and None if there are no such values.
    """

    column: RawColumn
    time_axis: TimeAxis
    local_time: pl.Series
    is_unreadable: pl.Series
    is_date_only: pl.Series | None = None
    utc_offset: pl.Series | None = None
    date_format: DateFormat | None = None
    unit: TimeUnit | None = None
    extra_days: pl.Series | None = None

    @property
    def is_empty(self) -> bool:
        """Whether no value is a time."""
        return self.local_time.null_count() == len(self.local_time)

    def select_values(self) -> list[pl.Expr]:
        """Return `local_time`, `utc_offset` and `is_date_only` as expressions that are aligned with `column.values`."""
        return self._select_fields(pl.lit)

    def select_rows(self) -> list[pl.Expr]:
        """Return the expressions of `select_values` for each row, with exact times in place of hour buckets."""
        local_time, *other_fields = self._select_fields(self.column.expand_to_rows)
        residual = self.column.residual
        return [local_time if residual is None else local_time + residual.fill_null(0), *other_fields]

    def _select_fields(self, to_expression: Callable[[pl.Series], pl.Expr]) -> list[pl.Expr]:
        return [
            to_expression(self.local_time),
            pl.lit(None, pl.Int64) if self.utc_offset is None else to_expression(self.utc_offset),
            pl.lit(False) if self.is_date_only is None else to_expression(self.is_date_only),
        ]

    def describe_unreadable(self) -> tuple[str, str]:
        """Return the text that follows an unreadable value in an error message, and the study key that resolves it."""
        raw_table = self.column.raw_table
        section = f"[tables.{raw_table.name}]"
        if self.time_axis == "dates":
            advice = f"Set 'date_format' or 'missing' under {section}. If the column holds offsets, set 'time_unit'."
            return f"is not a date. {advice}", raw_table.format_key("date_format")
        if raw_table.config.time_unit:
            advice = f"If the column holds dates, remove 'time_unit' under {section}."
            return f"is not a number. {advice}", raw_table.format_key("time_unit")
        advice = f"List it in 'missing' under {section}. If the column holds dates, remove its 'time_unit'."
        return f"is not a number. {advice}", raw_table.format_key("missing")


def parse_times(
    column: RawColumn,
    role: TimeRole,
    unit: TimeUnit | None,
    decimal_mark: DecimalMark | None,
    trained_format: DateFormat | None,
) -> ParsedTimes:
    """Parse a time column.

    Args:
        column: The column to parse. A column of a temporal type needs none of the other arguments.
        role: What the column's times mean.
        unit: The unit of offsets, or None if the column holds dates.
        decimal_mark: The decimal mark of offsets.
        trained_format: The date order that training inferred, used if the column does not determine its own.

    Returns:
        The time of each value. Unreadable values are marked, for the caller to reject.

    Raises:
        DataError: The date order, the century of a birth or the decimal mark is ambiguous.
    """
    dtype = column.values.dtype
    if dtype.is_temporal() and dtype != pl.Time:
        return _convert_temporal(column)
    if unit:
        return _parse_offsets(column, role, unit, decimal_mark)
    return _parse_dates(column.to_text(), role, trained_format)


def with_time_of_day(date_column: RawColumn, time_column: RawColumn) -> RawColumn:
    """Return `date_column` as text, followed in each row by the time in `time_column`, if it has one."""
    date_column, time_column = date_column.to_text(), time_column.to_text()
    missing_tokens = build_missing_tokens(date_column.raw_table.config.missing)
    present_times = time_column.parse_values(lambda text: None if normalize_cell(text) in missing_tokens else text)
    time_column = replace(time_column, values=pl.Series(present_times, dtype=pl.String))
    date_column, time_texts = date_column.pair_with(time_column)
    # A spreadsheet's dates end in a midnight time.
    date_texts = date_column.values.str.strip_chars().str.replace(r"[T ]00:00(:00(\.0+)?)?$", "")
    return replace(date_column, values=(date_texts + " " + time_texts).fill_null(date_texts))


def _convert_temporal(column: RawColumn) -> ParsedTimes:
    values, declared_missing = column.values, column.raw_table.config.missing
    all_false = pl.repeat(False, len(values), eager=True)
    if values.dtype == pl.Duration:
        return ParsedTimes(column, "offsets", values.dt.total_microseconds(), is_unreadable=all_false)
    if declared_missing:
        values = values.set(values.dt.to_string("%F").is_in(declared_missing).fill_null(False), None)
    if getattr(values.dtype, "time_zone", None):
        local_time = values.dt.replace_time_zone(None).dt.epoch("us")
        utc_offset = local_time - values.dt.epoch("us")
    else:
        local_time, utc_offset = values.dt.epoch("us"), None
    is_date_only = ~all_false if values.dtype == pl.Date else all_false
    return ParsedTimes(column, "dates", local_time, all_false, is_date_only, utc_offset)


def _parse_offsets(column: RawColumn, role: TimeRole, unit: TimeUnit, decimal_mark: DecimalMark | None) -> ParsedTimes:
    # Day -1 is a valid offset, even in a table whose missing results are written -1.
    declared_missing = [
        token for token in column.raw_table.config.missing if role == "end" or not re.fullmatch(r"-?[\d.]+", token)
    ]
    results = parse_results(column, decimal_mark, [*declared_missing, *_MISSING_TIME_TOKENS])
    offset = results.number * float(UNITS[unit])
    if results.text is not None:
        elapsed_times = [text and _parse_elapsed_time(text) for text in results.text]
        offset = offset.fill_null(pl.Series(elapsed_times, dtype=pl.Float64))
    is_unreadable = ((offset > MAX_DURATION) | (offset < -MAX_DURATION)).fill_null(False)
    if results.text is not None:
        is_unreadable |= results.text.is_not_null() & offset.is_null()
    for mask in (results.is_annotated, results.is_unreadable):
        if mask is not None:
            is_unreadable |= mask
    if is_unreadable.any():
        offset = offset.set(is_unreadable, None)
    return ParsedTimes(results.column, "offsets", offset.round().cast(pl.Int64), is_unreadable, unit=unit)


def _parse_elapsed_time(text: str) -> float | None:
    """Return the microseconds in a text such as `48:00` or `-1:30:15`."""
    match = _ELAPSED_TIME.fullmatch(text)
    if not match:
        return None
    duration = float(match[2]) * HOUR + int(match[3]) * MINUTE + float(match[4] or 0) * SECOND
    return -duration if match[1] else duration


def _parse_dates(column: RawColumn, role: TimeRole, trained_format: DateFormat | None) -> ParsedTimes:
    config = column.raw_table.config
    if not (config.missing or config.date_format) and (iso_times := parse_iso_times(column.values)):
        return ParsedTimes(column, "dates", *iso_times)
    timestamps = column.values.str.replace(_HL7_TIMESTAMP, "$1 $2:$3:$4$5")
    components = timestamps.str.extract_groups(_TIMESTAMP).struct.unnest()
    date_texts = components["date"]
    cleaned_by_text = _clean_date_texts(date_texts, role, config.missing)
    cleaned_texts = list(cleaned_by_text.values())
    is_present = date_texts.is_in(list(cleaned_by_text)).fill_null(False)
    if serial_format := _detect_serial_format(cleaned_texts, role, config.date_format):
        return _parse_serial_dates(column, is_present, serial_format)
    if role == "birth" and (short_texts := [text for text in cleaned_by_text if dates.has_two_digit_year(text)]):
        problem = "could be in either century. Export birth dates with four-digit years."
        raise column.make_value_error(date_texts.is_in(short_texts), problem, code=Code.AMBIGUOUS_VALUE)

    order = config.date_format or _infer_date_order(column, date_texts, cleaned_texts, trained_format)
    epoch_days = {text: _select_epoch_day(cleaned_text, order) for text, cleaned_text in cleaned_by_text.items()}
    if epoch_days:
        epoch_day = pl.col("date").replace_strict(epoch_days, default=None, return_dtype=pl.Int64)
    else:
        epoch_day = pl.lit(None, pl.Int64)
    parsed = components.select(local_time=epoch_day * DAY + _TIME_OF_DAY, is_date_only=pl.col("hour").is_null())
    return ParsedTimes(
        column,
        "dates",
        parsed["local_time"],
        is_unreadable=is_present & parsed["local_time"].is_null(),
        is_date_only=parsed["is_date_only"],
        utc_offset=_parse_utc_offsets(components["zone"]),
        date_format=order,
        extra_days=_count_extra_days(date_texts, cleaned_by_text),
    )


def _count_extra_days(date_texts: pl.Series, distinct_texts: Iterable[str]) -> pl.Series | None:
    """Return `ParsedTimes.extra_days` for the texts that are ISO 8601 intervals, such as `2020-03-01/2020-03-31`."""
    day_counts = {}
    for match in filter(None, map(_DATE_INTERVAL.fullmatch, distinct_texts)):
        first_day, last_day = (_select_epoch_day(text, None) for text in match.groups())
        if first_day is not None and last_day is not None and first_day < last_day:
            day_counts[match[0]] = last_day - first_day
    return date_texts.replace_strict(day_counts, default=None, return_dtype=pl.Int64) if day_counts else None


def _clean_date_texts(date_texts: pl.Series, role: TimeRole, declared_missing: tuple[str, ...]) -> dict[str, str]:
    """Map each distinct text that is not missing to the text to parse. Where allowed, a year alone is 1 January."""
    missing_tokens = build_missing_tokens([*declared_missing, *_MISSING_TIME_TOKENS])
    missing_tokens |= {token[: len("2000-01-01")] for token in missing_tokens if token.endswith(" 00:00:00")}
    distinct_texts = date_texts.drop_nulls().unique().to_list()
    cleaned = {text: strip_zero_decimals(text) for text in distinct_texts if normalize_cell(text) not in missing_tokens}
    # Until the last day of an interval, the event may still be in the future.
    cleaned |= {text: match[2] for text in cleaned if (match := _DATE_INTERVAL.fullmatch(text))}
    if role in ("birth", "year"):
        cleaned |= {
            text: f"{year}-01-01" for text, year in cleaned.items() if re.fullmatch(r"(18|19|2[0-2])\d\d", year)
        }
    return cleaned


def _select_epoch_day(text: str, order: DateFormat | None) -> int | None:
    """Without an `order`, day-first and month-first agree on every text, so either may be used."""
    candidates = dates.list_date_candidates(text)
    return candidates.get(None, candidates.get(order or "day-first"))


def _build_time_of_day() -> pl.Expr:
    """Return the microseconds since midnight from the groups of _TIMESTAMP, or null if they are out of range."""
    hour, minute = (pl.col(name).cast(pl.Int64, strict=False).fill_null(0) for name in ("hour", "minute"))
    second = pl.col("second").str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).fill_null(0)
    is_pm = pl.col("meridiem").is_in(["p", "P"])
    hour_of_day = pl.when(pl.col("meridiem").is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * is_pm)
    time = hour_of_day * HOUR + minute * MINUTE + (second * SECOND).round().cast(pl.Int64)
    return pl.when(minute < 60, second < 61, time <= DAY).then(time)


_TIME_OF_DAY = _build_time_of_day()


def _parse_utc_offsets(zones: pl.Series) -> pl.Series | None:
    if zones.null_count() == len(zones):
        return None
    offsets = {}
    for zone in zones.drop_nulls().unique():
        digits = re.sub(r"\D", "", zone).ljust(4, "0")
        offsets[zone] = (int(digits[:2]) * HOUR + int(digits[2:]) * MINUTE) * (-1 if "-" in zone else 1)
    return zones.replace_strict(offsets, default=None, return_dtype=pl.Int64)


def _infer_date_order(
    column: RawColumn, date_texts: pl.Series, distinct_texts: list[str], trained_format: DateFormat | None
) -> DateFormat | None:
    """Return the order that the column or training determines, or None if no date depends on it."""
    code, key = Code.AMBIGUOUS_VALUE, column.raw_table.format_key("date_format")
    section = f"[tables.{column.raw_table.name}]"
    setting = f'date_format = "day-first" or "month-first" under {section}'
    evidence = dates.find_order_evidence(sorted(distinct_texts))
    if len(evidence) > 1:
        day_first_text = PatientValue(repr(evidence["day-first"]))
        conflict = t"has the month first, but {day_first_text} has the day first. Correct the file, or set {setting}."
        raise column.make_value_error(date_texts == evidence["month-first"], conflict, code=code, key=key)
    if evidence and dates.is_likely_year_first(distinct_texts):
        problem = f'could have the year first. Set date_format = "day-first" or "year-first" under {section}.'
        raise column.make_value_error(date_texts.is_in(distinct_texts), problem, code=code, key=key)
    if evidence and dates.is_partially_converted(distinct_texts):
        problem = (
            "has a different format from the dates up to the 12th, so a spreadsheet may have swapped their day and "
            "month. Export the column again as text."
        )
        raise column.make_value_error(date_texts == next(iter(evidence.values())), problem, code=code)
    if order := next(iter(evidence), trained_format):
        return order
    if ambiguous_texts := [text for text in distinct_texts if _is_order_dependent(text)]:
        problem = f"could have the day or the month first, and no other row determines the order. Set {setting}."
        raise column.make_value_error(date_texts.is_in(ambiguous_texts), problem, code=code, key=key)
    return None


def _is_order_dependent(text: str) -> bool:
    candidates = dates.list_date_candidates(text)
    return candidates.get("day-first") != candidates.get("month-first")


def _detect_serial_format(texts: list[str], role: TimeRole, declared_format: DateFormat | None) -> DateFormat | None:
    """Unix times must be declared. Excel serial dates are also inferred, but only within a plausible range."""
    if declared_format in ("excel", "unix"):
        return declared_format
    if not (texts and all(re.fullmatch(r"\d{4,5}(?:[.,]\d+)?", text) for text in texts)):
        return None
    serials = [float(text.replace(",", ".")) for text in texts]
    is_plausible = (role == "birth" or min(serials) >= _EXCEL_SERIAL_1970) and max(serials) < _EXCEL_SERIAL_2100
    return "excel" if is_plausible else None


def _parse_serial_dates(column: RawColumn, is_present: pl.Series, serial_format: DateFormat) -> ParsedTimes:
    serial = column.values.str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False)
    seconds = (serial - _EXCEL_SERIAL_1970) * (DAY // SECOND) if serial_format == "excel" else serial
    is_readable = is_present & (seconds.abs() < MAX_DURATION // SECOND).fill_null(False)
    local_time = seconds.set(~is_readable, None).round().cast(pl.Int64) * SECOND
    utc_offset = local_time * 0 if serial_format == "unix" else None
    return ParsedTimes(column, "dates", local_time, is_present & ~is_readable, local_time.is_null(), utc_offset)
