"""Put the time columns of all tables on one time axis and in one time zone."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from chartcast.core.codes import format_column_variable
from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.records import INDEX_KEY, ReadSchema, TimePrecision
from chartcast.core.study import Study
from chartcast.core.time import DAY, HOUR, TimeAxis
from chartcast.readers.parsers.time_precision import MAX_STRAY_FRACTION, check_new_midnights, infer_precision
from chartcast.readers.parsers.times import ParsedTimes
from chartcast.readers.raw.column_selection import SelectedColumns

_AXIS_DESCRIPTIONS = {
    "dates": "holds dates",
    "offsets": "holds offsets from a time zero",
    "order": "has an order and no times",
}


def infer_time_settings(study: Study, tables: Sequence[SelectedColumns]) -> dict[str, Any]:
    """Infer, in training, how times are read.

    Args:
        study: Supplies the `time_zone` and each table's `order`.
        tables: All opened tables. Their `birth` and `age_at` columns affect neither the time zone nor the precision.

    Returns:
        The keyword arguments of `ReadSchema` that concern time.

    Raises:
        DataError: The meaning of midnight in a column is ambiguous.
    """
    time_columns = [times for columns in tables for times in columns.times.values()]
    birth_columns = [columns.birth_times for columns in tables if columns.birth_times]
    non_empty_columns = [times for times in time_columns if not times.is_empty]
    time_axis: TimeAxis = "order"
    if not any(config.order for config in study.tables.values()):
        time_axis = next((times.time_axis for times in [*non_empty_columns, *time_columns, *birth_columns]), "offsets")
    date_columns = [times for times in non_empty_columns if times.time_axis == "dates"]
    settings = _infer_precision_settings(study, tables, time_axis)
    has_time_zone = settings["has_timestamps"] and time_axis == "dates"
    formatted_columns = [times for times in [*date_columns, *birth_columns] if times.date_format]
    return settings | {
        "time_axis": time_axis,
        "time_zone": (study.time_zone or _infer_time_zone(study, date_columns)) if has_time_zone else None,
        "date_formats": {format_column_key(times): times.date_format for times in formatted_columns},
    }


def _infer_precision_settings(study: Study, tables: Sequence[SelectedColumns], time_axis: TimeAxis) -> dict[str, Any]:
    """Return `has_timestamps`, `date_only_columns` and `time_precisions`."""
    has_timestamps, date_only_columns, time_precisions = False, set[str](), dict[str, TimePrecision]()
    stray_keys = list[str]()
    for columns in tables:
        table = columns.raw_table.name
        start_keys = {role.key for role in columns.role_columns if role.kind == "start"}
        for key, times in columns.times.items():
            if times.is_empty or not (precision := infer_precision(times, study.time_zone, is_index=key in start_keys)):
                continue
            purpose = get_column_purpose(study, table, key)
            if precision.has_stray_fractions:
                stray_keys += [f"{table}.{purpose}"] if purpose in ("time", "known_at") else []
                continue
            # A follow-up time in hours is no evidence that a day of the other columns can be subdivided.
            is_evidence = time_axis == "dates" or purpose in ("time", "known_at", "end", INDEX_KEY)
            has_timestamps |= is_evidence and bool(precision.date_fraction < 1 - MAX_STRAY_FRACTION)
            if precision.is_midnight_date:
                date_only_columns.add(format_column_key(times))
            if not MAX_STRAY_FRACTION < precision.date_fraction < 1:
                time_precisions[f"{table}.{purpose}"] = "date" if precision.date_fraction == 1 else "time"
    if has_timestamps:  # among finer offsets, a few fractions must not turn the whole days into instants
        time_precisions |= dict.fromkeys(stray_keys, "date")
    return {
        "has_timestamps": has_timestamps,
        "date_only_columns": sorted(date_only_columns),
        "time_precisions": time_precisions,
    }


def check_time_precisions(study: Study, read_schema: ReadSchema, tables: Sequence[SelectedColumns]) -> None:
    """Check that no column of `tables` has placeholders where `read_schema` has real times for that part of `study`.

    Raises:
        DataError: Most of such a column is midnight.
    """
    for columns in tables:
        table = columns.raw_table.name
        for key, times in columns.times.items():
            precision = read_schema.time_precisions.get(f"{table}.{get_column_purpose(study, table, key)}")
            if precision == "time" and format_column_key(times) not in read_schema.date_only_columns:
                check_new_midnights(times)


def get_column_purpose(study: Study, table: str, key: str) -> str:
    """Return `key` of `SelectedColumns.times` for `table`, or INDEX_KEY, which is the same at every site."""
    index_column = study.task.index_column
    return INDEX_KEY if index_column and (index_column.table, index_column.key) == (table, key) else key


def check_time_axis(
    study: Study, read_schema: ReadSchema, time_columns: Sequence[ParsedTimes], birth_columns: Sequence[ParsedTimes]
) -> None:
    """Check that all times can be compared with each other.

    Args:
        study: Supplies the `time_zone`.
        read_schema: Holds the expected time axis.
        time_columns: The time columns of all tables.
        birth_columns: The `birth` and `age_at` columns, which need no time zone.

    Raises:
        DataError: A column is on another time axis, or only some times have a zone and the study states none.
    """
    for times in [*time_columns, *birth_columns]:
        if times.time_axis != read_schema.time_axis and not times.is_empty:
            raise _make_axis_error(times, read_schema.time_axis, time_columns)
    if read_schema.has_timestamps and not study.time_zone and not _allows_mixed_zones(study):
        _check_time_zones(time_columns)


def build_exact_times(times: ParsedTimes, read_schema: ReadSchema) -> pl.Expr:
    """Return each row's time in `times`, on the time axis of `read_schema`. A date-only value is its day's start."""
    if times.column.residual is None:
        return times.column.expand_to_rows(to_axis_time(times.local_time, times.utc_offset, read_schema))
    # Some zones change their offset within an hour, so the zone is applied to each row and not to its hour bucket.
    local_time, utc_offset, _ = times.select_rows()
    return to_axis_time(local_time, None if times.utc_offset is None else utc_offset, read_schema)


def format_column_key(times: ParsedTimes) -> str:
    """Return the name under which a `ReadSchema` stores the conventions of the source column of `times`."""
    return format_column_variable(times.column.raw_table.name, times.column.name)


def _locate_column(times: ParsedTimes) -> Location:
    return times.column.raw_table.origin.locate_column(times.column.name)


def _infer_time_zone(study: Study, date_columns: Sequence[ParsedTimes]) -> str | None:
    utc_offsets = [times.utc_offset.drop_nulls().alias("") for times in date_columns if times.utc_offset is not None]
    if not utc_offsets or not _allows_mixed_zones(study):
        return "UTC" if utc_offsets else None
    # The westernmost of the common offsets ends each day last. The names of Etc zones have their signs reversed.
    hours = int(pl.concat(utc_offsets).quantile(0.1, "lower") or 0) // HOUR
    return f"Etc/GMT{-min(max(hours, -12), 14):+d}" if hours else "UTC"


def _allows_mixed_zones(study: Study) -> bool:
    """In FHIR every time of day has a zone and no date has one, so the mixture does not indicate an error."""
    return study.data is not None and study.data.layout == "fhir"


def _make_axis_error(times: ParsedTimes, expected_axis: TimeAxis, time_columns: Sequence[ParsedTimes]) -> DataError:
    location = _locate_column(times)
    reference = next((_locate_column(other) for other in time_columns if other.time_axis == expected_axis), "the study")
    return DataError(
        f"{location} {_AXIS_DESCRIPTIONS[times.time_axis]}, but {reference} {_AXIS_DESCRIPTIONS[expected_axis]}. "
        "All tables must use the same time axis: check each 'time_unit' and 'order'.",
        code=Code.TIME_AXIS_MISMATCH,
        location=location,
        key=times.column.raw_table.format_key("order" if expected_axis == "order" else "time_unit"),
    )


def _check_time_zones(time_columns: Sequence[ParsedTimes]) -> None:
    zoned_times = next((times for times in time_columns if times.utc_offset is not None), None)
    if zoned_times is None:
        return
    for times in time_columns:
        is_naive = times.local_time.is_not_null()
        if times.utc_offset is not None:
            is_naive &= times.utc_offset.is_null()
        if is_naive.any():
            raise times.column.make_value_error(
                is_naive,
                f"has no time zone, but times in {_locate_column(zoned_times)} have one. Set the zone of local times "
                'at the top of the study, as in time_zone = "Europe/Paris".',
                code=Code.AMBIGUOUS_VALUE,
                key="time_zone",
            )


def to_axis_time[Times: (pl.Series, pl.Expr)](
    local_time: Times, utc_offset: Times | None, read_schema: ReadSchema
) -> Times:
    """Convert `local_time` to UTC by each value's `utc_offset`, or else by the time zone of `read_schema`."""
    if not read_schema.has_timestamps:
        return local_time  # a study of whole days uses calendar dates
    time_zone = read_schema.time_zone
    default_time = local_time if time_zone in (None, "UTC") else _convert_to_utc(local_time, time_zone)
    return default_time if utc_offset is None else (local_time - utc_offset).fill_null(default_time)


def _convert_to_utc[Times: (pl.Series, pl.Expr)](local_time: Times, time_zone: str | None) -> Times:
    """At a daylight saving change, a repeated time is its second occurrence, and a skipped time moves an hour later."""

    def localize_time(time: Times) -> Times:
        zoned_time = time.cast(pl.Datetime("us")).dt.replace_time_zone(
            time_zone, ambiguous="latest", non_existent="null"
        )
        return zoned_time.dt.epoch("us")

    return localize_time(local_time).fill_null(localize_time(local_time - DAY) + DAY)
