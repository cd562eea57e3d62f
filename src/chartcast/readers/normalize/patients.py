"""Index the patients of all tables, and merge their static facts and births."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Count, Location, PatientValue
from chartcast.core.errors import DataError, StudyError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.records import ReadSchema
from chartcast.core.time import ALWAYS, YEAR
from chartcast.readers.normalize.id_checks import check_id_reuse
from chartcast.readers.normalize.parsed_rows import ParsedRows
from chartcast.readers.parsers.identifiers import ID_SEPARATOR
from chartcast.readers.raw.column_selection import SelectedColumns
from chartcast.readers.raw.raw_table import RawTable

_MIN_PATIENTS_FOR_OVERLAP_CHECK = 20
_MAX_AGE_YEARS = 150


def index_patients(tables: Sequence[SelectedColumns]) -> tuple[pl.Series, list[pl.Expr]]:
    """Return the sorted patient ids of all `tables`, and for each table an expression for its rows' patient indices.

    Raises:
        DataError: Two tables format their ids differently, or share almost none, or sites reuse ids.
    """
    check_id_reuse(tables)
    all_ids = pl.concat([columns.patient_ids.alias("id") for columns in tables] or [pl.Series("id", dtype=pl.String)])
    patient_ids, all_indices = all_ids.drop_nulls().unique().sort(), all_ids.rank("dense") - 1
    row_indices, has_patient, offset = [], np.zeros((len(tables), len(patient_ids)), bool), 0
    for table_index, columns in enumerate(tables):
        value_indices = all_indices.slice(offset, len(columns.patient_ids))
        offset += len(value_indices)
        has_patient[table_index, value_indices.drop_nulls().to_numpy()] = True
        row_indices.append(columns.patient_column.expand_to_rows(value_indices))
    for left, right in combinations(range(len(tables)), 2):
        left_table, right_table = tables[left].raw_table, tables[right].raw_table
        _check_id_formats(patient_ids, left_table, has_patient[left], right_table, has_patient[right])
        # Two tables of rare events may share no patient, but each shares its patients with a first, static table.
        if left == 0 and left_table.config.is_static:
            _check_id_overlap(left_table, has_patient[left], right_table, has_patient[right])
    return patient_ids, row_indices


def merge_static_rows(rows: ParsedRows) -> None:
    """Merge each patient's `rows` in a static table. They must agree, but one may fill the nulls of another."""
    config = rows.config
    if not config.is_static or config.known_at or rows.frame["patient"].n_unique() == rows.frame.height:
        return
    source_columns = {f"{field}:{column}": column for column in config.columns for field in ("number", "text")}
    source_columns |= {"birth": config.birth or "", "age": config.age or "", "age_at": config.age_at or ""}
    if not config.code:
        source_columns |= {f"role:{role.key}": role.column for role in rows.role_columns}
    source_columns = {name: column for name, column in source_columns.items() if name in rows.frame}
    for column in dict.fromkeys(source_columns.values()):
        value_names = [name for name, source_column in source_columns.items() if source_column == column]
        record_static_conflict(rows, rows.frame, ["patient"], value_names, column)
    if not config.code:
        rows.frame = rows.frame.with_columns(pl.col(list(source_columns)).backward_fill().over("patient"))
        rows.drop_rows(~rows.frame["patient"].is_first_distinct(), RejectReason.REPEATED_FACTS)


def record_static_conflict(
    rows: ParsedRows, frame: pl.DataFrame, key_names: list[str], value_names: list[str], source_column: str
) -> None:
    """Record the first row that contradicts an earlier value of a static fact, if there is one.

    The error is raised only after the last shard, since another shard may have a conflict in an earlier row.

    Args:
        rows: The table, whose counter receives the conflict.
        frame: The rows or events to check, in source order.
        key_names: Columns of `frame` that identify one fact.
        value_names: Columns of `frame` that hold its value. Rows in which all are null are skipped.
        source_column: The column that the error names.
    """
    non_null_rows = frame.filter(pl.any_horizontal(pl.col(value_names).is_not_null()))
    distinct_rows = non_null_rows.unique([*key_names, *value_names], keep="first", maintain_order=True)
    distinct_rows = distinct_rows.with_columns(first_row=pl.col("row").first().over(key_names))
    conflicts = distinct_rows.filter(pl.col("row") != pl.col("first_row"))
    if conflicts.is_empty():
        return
    origin, row, section = rows.counter.origin, conflicts["row"][0], f"[tables.{rows.name}]"
    if rows.config.is_static:
        key, advice = "time", f"set 'time' or 'where' under {section}. If sites reuse ids, add the site to 'patient'"
    else:
        key, advice = "static", f"remove the code from 'static' under {section}"
    error = origin.make_cell_error(
        row,
        source_column,
        t"this patient has another value in {origin.describe_row(conflicts['first_row'][0])}, but a static fact can "
        t"have only one. Correct the file, or {advice}.",
        code=Code.CONFLICTING_VALUES,
        key=f"tables.{rows.name}.{key}",
    )
    rows.counter.conflicts.append((row, error))


def build_patient_table(
    patient_ids: pl.Series, patient_range: range, tables: Sequence[ParsedRows], read_schema: ReadSchema
) -> pl.DataFrame:
    """Build one shard's rows of `Records.patients`.

    Args:
        patient_ids: The sorted ids of all shards.
        patient_range: The indices of this shard's patients.
        tables: This shard's rows. If several tables give a birth, the first takes precedence.
        read_schema: Holds the time axis.

    Returns:
        One row for each patient in `patient_range`.

    Raises:
        StudyError: The data has dates, and a table gives an age without the time at which it was recorded.
    """
    birth_times = pl.Series("birth", dtype=pl.Int64).clear(len(patient_range))
    birth_known_at = birth_times.clone().alias("birth_known_at")
    for rows in reversed(tables):
        if rows.config.birth or rows.config.age:
            births = _select_births(rows, read_schema)
            shard_indices = births["patient"] - patient_range.start
            birth_times.scatter(shard_indices, births["birth"])
            birth_known_at.scatter(shard_indices, births.get_column("time", default=ALWAYS))
    static_tables = [rows for rows in tables if rows.config.is_static and rows.config.input_columns]
    is_listed = np.full(len(patient_range), not static_tables)
    for rows in static_tables:
        is_listed[rows.frame["patient"].to_numpy() - patient_range.start] = True
    shard_ids = patient_ids.slice(patient_range.start, len(patient_range))
    return pl.DataFrame([shard_ids, birth_times, birth_known_at, pl.Series("listed", is_listed)])


def _check_id_formats(
    patient_ids: pl.Series, left: RawTable, is_in_left: np.ndarray, right: RawTable, is_in_right: np.ndarray
) -> None:
    """Raise if the same ids are formatted in two ways, which would silently separate patients from their history."""
    smaller_count, shared_count = min(is_in_left.sum(), is_in_right.sum()), (is_in_left & is_in_right).sum()
    # A table of events can have both formats of one id, so its unlisted ids are compared with all listed ones.
    unlisted_count = int((is_in_right & ~is_in_left).sum()) if left.config.is_static else 0
    unmatched_count = (smaller_count - shared_count) or unlisted_count
    if not unmatched_count:
        return
    left_ids = patient_ids.filter(pl.Series(is_in_left if unlisted_count else is_in_left & ~is_in_right)).to_list()
    right_only_ids = patient_ids.filter(pl.Series(is_in_right & ~is_in_left)).to_list()
    left_ids_by_key = {_to_loose_key(left_id): left_id for left_id in left_ids}
    similar_pairs = sorted(
        (left_ids_by_key[key], right_id)
        for right_id in right_only_ids
        if (key := _to_loose_key(right_id)) in left_ids_by_key
    )
    if 2 * len(similar_pairs) > unmatched_count and (len(similar_pairs) >= 3 or not shared_count):
        example = PatientValue(f", such as '{similar_pairs[0][0]}' and '{similar_pairs[0][1]}'", placeholder="")
        raise DataError(
            t"{left.source.name} and {right.source.name} format the ids of {Count('patients', len(similar_pairs))} "
            t"patients differently{example}. Export the ids as text, in the same format in both.",
            code=Code.ID_MISMATCH,
            location=Location(left.name, left.source.name),
        )


def _check_id_overlap(left: RawTable, is_in_left: np.ndarray, right: RawTable, is_in_right: np.ndarray) -> None:
    """Raise if under a tenth of the smaller table's patients are in the other table."""
    left_count, right_count = int(is_in_left.sum()), int(is_in_right.sum())
    smaller_count, shared_count = min(left_count, right_count), int((is_in_left & is_in_right).sum())
    if smaller_count >= _MIN_PATIENTS_FOR_OVERLAP_CHECK and shared_count < smaller_count / 10:
        raise DataError(
            t"{left.source.name} and {right.source.name} share only {Count('shared_patients', shared_count)} patients, "
            t"of {Count('first_table_patients', left_count)} and {Count('second_table_patients', right_count)}. "
            t"Check that 'patient' names the same kind of id under [tables.{left.name}] and [tables.{right.name}].",
            code=Code.ID_MISMATCH,
            location=right.origin.locate_column(right.config.patient_columns[-1]),
            key=right.format_key("patient"),
        )


def _to_loose_key(patient_id: str) -> str:
    return ID_SEPARATOR.join(part.lstrip("0") for part in patient_id.lower().replace(",", "").split(ID_SEPARATOR))


def _select_births(rows: ParsedRows, read_schema: ReadSchema) -> pl.DataFrame:
    """Return each patient's earliest row with a birth, so that later rows cannot change an earlier prediction."""
    frame, config = rows.frame, rows.config
    if config.age:
        if read_schema.time_axis == "dates" and not config.age_at and "time" not in frame:
            raise StudyError(
                f"[tables.{rows.name}] does not state when the age in '{config.age}' was recorded. Set 'age_at' to the "
                "column with that date or year, or list the age in 'columns' to use it as a constant.",
                location=rows.counter.origin.locate_column(config.age),
                key=f"tables.{rows.name}.age_at",
            )
        recorded_at = pl.col("age_at") if config.age_at else pl.col("time") if "time" in frame else pl.lit(0)
        age = pl.when(pl.col("age").is_between(0, _MAX_AGE_YEARS)).then("age")
        frame = frame.with_columns(birth=recorded_at - (age * YEAR).round().cast(pl.Int64))
    births = frame.drop_nulls("birth").sort([name for name in ("time", "birth") if name in frame])
    return births.unique("patient", keep="first")
