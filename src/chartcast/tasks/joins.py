"""Joins of table values and events to cohort rows."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from chartcast.core.codes import match_code_patterns
from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.records import EventShard, Records
from chartcast.core.study import RoleColumn


def join_patient_column(rows: pl.DataFrame, records: Records, role: RoleColumn) -> pl.Series:
    """Return the value of the column `role` in `records` for the patient of each of `rows`.

    Raises:
        DataError: A patient has two different values.
    """
    return _join_unique_value(rows, records, role, ["patient"])


def join_row_column(rows: pl.DataFrame, records: Records, role: RoleColumn) -> pl.Series:
    """Return the value of the column `role` in `records` for each of `rows`, joined on `get_join_keys`.

    Raises:
        DataError: One join key has two different values.
    """
    return _join_unique_value(rows, records, role, get_join_keys(rows, records, role.table))


def get_join_keys(rows: pl.DataFrame, records: Records, table: str) -> list[str]:
    """Return the most specific keys that `rows` share with `table` in `records`.

    In order of preference, they identify the source row of the index date, the visit, or the patient.
    """
    if format_source_row_column(table) in rows.columns:
        return ["patient", format_source_row_column(table)]
    both_have_visits = rows["visit"].is_not_null().any() and records.tables[table]["visit"].is_not_null().any()
    return ["patient", "visit"] if both_have_visits else ["patient"]


def format_source_row_column(table: str) -> str:
    """Return the name of the cohort column that holds the row of `table` from which the index date was read."""
    return f"row:{table}"


def _join_unique_value(rows: pl.DataFrame, records: Records, role: RoleColumn, keys: list[str]) -> pl.Series:
    table = records.tables[role.table]
    if keys == ["patient"] and np.array_equal(table["patient"].to_numpy(), np.arange(records.patients.height)):
        return table[role.key].gather(rows["patient"]).alias("value")  # one row per patient, in order: skip the join
    table = table.with_columns(
        pl.col("row").alias(format_source_row_column(role.table)),
        pl.col("visit").cast(pl.String),
        value=pl.col(role.key),
    )
    values = table.select("row", *keys, "value").drop_nulls([*keys, "value"])
    if values.select(keys).is_duplicated().any():
        values = values.unique([*keys, "value"], keep="first", maintain_order=True)
        conflicting_rows = values.filter(pl.struct(keys).is_duplicated()).sort(*keys, "row")["row"]
        if len(conflicting_rows):
            source, (first_row, second_row) = records.get_source_name(role.table), conflicting_rows[:2]
            raise DataError(
                f"{source}, rows {first_row} and {second_row}: one {keys[-1]} has two different values in column "
                f"'{role.column}'. Keep one of the rows, for example with 'where' under [tables.{role.table}].",
                code=Code.CONFLICTING_VALUES,
                location=Location(role.table, source, second_row, role.column),
                key=f"tables.{role.table}.where",
            )
    return rows.select(keys).join(values, on=keys, how="left", maintain_order="left")["value"]


def select_coded_events(records: Records, table: str, patterns: Sequence[str]) -> pl.DataFrame:
    """Return the events in `records` that come from `table` and whose codes match one of `patterns`."""
    return pl.concat(select_shard_coded_events(shard, table, patterns) for shard in records.shards)


def select_shard_coded_events(shard: EventShard, table: str, patterns: Sequence[str]) -> pl.DataFrame:
    """Return the events in `shard` that come from `table` and whose codes match one of `patterns`."""
    events = shard.load_all_events()
    return events.filter(match_code_patterns(events["code"], table, patterns))


def join_nearest(
    rows: pl.DataFrame,
    events: pl.DataFrame,
    time_column: str,
    strategy: Literal["backward", "forward"],
    value_column: str | None = None,
) -> pl.Series:
    """Join each row to the nearest event of the same patient (an as-of join).

    Args:
        rows: A frame with `patient` and `predict_at`.
        events: A frame with `patient`, `time_column` and `value_column`.
        time_column: Column of `events` that is compared with `predict_at`.
        strategy: "backward" selects the last event at or before the prediction time, and "forward" the first event
            strictly after it.
        value_column: Column of `events` to return. By default, `time_column`.

    Returns:
        One value for each of `rows`, null where there is no such event.
    """
    events = events.select("patient", _time=time_column, _value=value_column or time_column)
    indexed_rows = rows.select("patient", "predict_at").with_row_index()
    joined = indexed_rows.sort("predict_at").join_asof(
        events.drop_nulls("_time").sort("_time", maintain_order=True),
        left_on="predict_at",
        right_on="_time",
        by="patient",
        strategy=strategy,
        allow_exact_matches=strategy == "backward",
        check_sortedness=False,
    )
    return joined.sort("index")["_value"]
