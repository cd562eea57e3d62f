"""Build the table of visits, and time the rows that depend on a visit."""

from collections.abc import Sequence

import polars as pl

from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.study import Study
from chartcast.core.time import DAY, NEVER
from chartcast.readers.normalize.parsed_rows import EARLIEST_PREFIX, HAS_INVALID_TIMES, LATEST_PREFIX, ParsedRows
from chartcast.readers.normalize.visit_matching import join_visits_by_time

_VISIT_SCHEMA = pl.Schema({"patient": pl.UInt32(), "visit": pl.Categorical(), "start": pl.Int64(), "end": pl.Int64()})


def assign_visit_times(tables: Sequence[ParsedRows], study: Study) -> pl.DataFrame:
    """Set `time` and `known_at` on the rows that take them from an order, an end or a visit id.

    The facts of a visit's end come after its start. Where both have the same time, the facts are one microsecond
    later, unless the study predicts at the end of visits.

    Args:
        tables: One shard's rows, modified in place.
        study: Names the table that defines the visits, if any, and the index dates.

    Returns:
        The shard's rows of `Records.visits`.
    """
    visit_rows = next((rows for rows in tables if rows.name == study.visits_table), None)
    for rows in tables:
        _resolve_invalid_times(rows, can_use_visit=visit_rows is not None and rows is not visit_rows)
    if ordered_tables := [rows for rows in tables if rows.config.order]:
        defining_tables = [visit_rows] if visit_rows and visit_rows.config.order else ordered_tables
        _assign_ordinal_times(ordered_tables, defining_tables)
    visits = _VISIT_SCHEMA.to_frame() if visit_rows is None else _build_visits(visit_rows)
    for rows in tables:
        config = rows.config
        if config.end:
            _defer_to_own_end(rows, study)
        elif not config.order and (config.known_at_visit_end or (config.visit and not config.time)):
            _defer_to_visit_end(rows, visits, study)
        elif HAS_INVALID_TIMES in rows.frame and config.time and rows.frame["time"].has_nulls():
            _date_by_visit(rows, visits)
    for rows in ordered_tables:
        rows.frame = rows.frame.with_columns(visit="order")
    if "order" in visits:
        visits = visits.with_columns(visit="order").unique(["patient", "visit"], maintain_order=True)
    return pl.DataFrame([visits[name] for name in _VISIT_SCHEMA])


def _resolve_invalid_times(rows: ParsedRows, *, can_use_visit: bool) -> None:
    """Make the rows that were kept only as possible outcomes never known, and drop those that nothing can date."""
    if HAS_INVALID_TIMES not in rows.frame or not rows.frame[HAS_INVALID_TIMES].any():
        return
    config = rows.config
    if config.order:
        rows.drop_undated_rows(rows.frame["order"].is_null(), RejectReason.NO_ORDER)
    elif config.time and (config.end or not (config.visit and can_use_visit)):
        rows.drop_undated_rows(rows.frame["time"].is_null(), RejectReason.NO_TIME)
    if "known_at" in rows.frame:
        rows.frame = rows.frame.with_columns(known_at=pl.when(HAS_INVALID_TIMES).then(NEVER).otherwise("known_at"))
    if config.end:
        rows.frame = rows.frame.with_columns(end=pl.when(pl.col("end") >= pl.col("time")).then("end"))


def _assign_ordinal_times(tables: Sequence[ParsedRows], defining_tables: Sequence[ParsedRows]) -> None:
    """Time each patient's k-th order value in `defining_tables` at day k."""
    ordinals = pl.concat([rows.frame.select("patient", "order") for rows in defining_tables]).unique()
    order_text = pl.col("order").cast(pl.String)
    # Integers too long for a float to distinguish are ordered as text.
    ordinals = ordinals.sort("patient", order_text.cast(pl.Float64), order_text)
    ordinal_times = ordinals.with_columns(time=pl.int_range(pl.len(), dtype=pl.Int64).over("patient") * DAY)
    for rows in tables:
        frame = rows.frame.join(ordinal_times, on=["patient", "order"], how="left", maintain_order="left")
        rows.frame = frame.with_columns(known_at="time")
        rows.drop_undated_rows(rows.frame["time"].is_null(), RejectReason.UNKNOWN_VISIT)


def _build_visits(visit_rows: ParsedRows) -> pl.DataFrame:
    """Merge the rows that share a visit id, or have none and share a start, from the first start to the last end."""
    config = visit_rows.config
    visit = pl.col("visit") if config.visit else pl.col("order") if config.order else pl.lit(None, pl.Categorical)
    end = pl.col("end") if config.end else pl.when(pl.col("known_at") != NEVER).then("known_at")
    rows = visit_rows.frame.select("patient", *(["order"] if config.order else []), visit=visit, start="time", end=end)
    fallback_key = pl.when(pl.col("visit").is_null()).then("start").alias("fallback_key")
    last_end = pl.when(pl.col("end").null_count() == 0).then(pl.col("end").max())
    visits = rows.group_by(pl.exclude("start", "end"), fallback_key).agg(pl.col("start").min(), end=last_end)
    return visits.sort("patient", "start", "end", pl.col("visit").cast(pl.String), nulls_last=True)


def _defer_to_own_end(rows: ParsedRows, study: Study) -> None:
    """Make each row known at its `end`."""
    frame, usage = rows.frame, rows.usage
    end = frame["end"]
    if (is_delayed := (end == frame["time"]).fill_null(False)).any() and not study.task.predicts_at_visit_end(
        study.tables
    ):
        frame = frame.with_columns(end=end + _mark_delayed_outcomes(rows, is_delayed, study))
        # An outcome in another table that has the time of the start would still exclude the row. Delaying only some
        # outcomes would then select rows by their outcome.
        if all(outcome.table == rows.name for outcome in study.task.list_outcomes()):
            names = [f"role:{role.key}" for role in rows.role_columns if role.kind == "end" and usage.outcome_keys]
            frame = frame.with_columns(frame[name] + (is_delayed & (frame[name] == end)) for name in names)
        end = end + is_delayed
    rows.frame = frame.with_columns(known_at=pl.max_horizontal(pl.lit(end).fill_null(NEVER), "known_at"))


def _defer_to_visit_end(rows: ParsedRows, visits: pl.DataFrame, study: Study) -> None:
    """Make each row known at the end of its visit, which also becomes the time of a row that has none."""
    _join_visits(rows, visits)
    rows.drop_undated_rows(rows.frame["start"].is_null() & rows.frame["time"].is_null(), RejectReason.UNKNOWN_VISIT)
    if (is_open := rows.frame["start"].is_not_null() & rows.frame["end"].is_null()).any():
        is_outcome = rows.usage.mark_outcome_rows(rows.frame, is_open)
        rows.add_note(ParseNote.OPEN_VISIT_OUTCOME, is_outcome)
        rows.drop_rows(is_open & ~is_outcome, RejectReason.OPEN_VISIT)
        _date_open_visit_rows(rows)
    rows.add_note(ParseNote.UNMATCHED_VISIT, rows.frame["start"].is_null())
    time = known_at = end = rows.frame["end"]
    has_end_column = study.visits_table is not None and study.tables[study.visits_table].end is not None
    is_delayed = (end == rows.frame["start"]).fill_null(False)
    if has_end_column and is_delayed.any() and not study.task.predicts_at_visit_end(study.tables):
        time, known_at = end + _mark_delayed_outcomes(rows, is_delayed, study), end + is_delayed
    rows.frame = rows.frame.with_columns(
        time=pl.coalesce("time", pl.lit(time)),
        known_at=pl.max_horizontal("known_at", pl.lit(known_at)),
        visit=pl.coalesce("output_id", "visit"),
    ).drop("start", "end", "output_id")


def _date_by_visit(rows: ParsedRows, visits: pl.DataFrame) -> None:
    """Date the possible outcomes that lack a time by the end of their visit. They do not become inputs."""
    _join_visits(rows, visits)
    rows.drop_undated_rows(rows.frame["start"].is_null() & rows.frame["time"].is_null(), RejectReason.NO_TIME)
    _date_open_visit_rows(rows, pl.col("time").is_null())
    rows.frame = rows.frame.with_columns(time=pl.coalesce("time", "end")).drop("start", "end", "output_id")


def _join_visits(rows: ParsedRows, visits: pl.DataFrame) -> None:
    """Add the `start`, `end` and `output_id` of each row's visit, and a null `time` and `known_at` if absent."""
    output_id = "order" if "order" in visits else "visit"
    visits = visits.select("patient", "visit", "start", "end", output_id=output_id)
    visits = visits.unique(["patient", "visit"], keep="last")
    if rows.config.visit:
        frame = rows.frame.join(visits, on=["patient", "visit"], how="left", maintain_order="left")
    else:
        no_id = pl.lit(None, pl.Categorical)
        frame = join_visits_by_time(rows.frame, visits).with_columns(visit=no_id, output_id=no_id)
    absent_names = [name for name in ("time", "known_at") if name not in frame]
    rows.frame = frame.with_columns(pl.lit(None, pl.Int64).alias(name) for name in absent_names)


def _date_open_visit_rows(rows: ParsedRows, *conditions: pl.Expr) -> None:
    """Make the rows of open visits that meet `conditions` never known. One without a time gets the visit's start."""
    is_open = pl.all_horizontal(pl.col("start").is_not_null(), pl.col("end").is_null(), *conditions)
    is_undated = is_open & pl.col("time").is_null()
    bounds = {f"{EARLIEST_PREFIX}time": pl.col("start"), f"{LATEST_PREFIX}time": pl.lit(NEVER, pl.Int64)}
    rows.frame = rows.frame.with_columns(
        time=pl.when(is_undated).then("start").otherwise("time"),
        known_at=pl.when(is_open).then(NEVER).otherwise("known_at"),
        **{
            name: pl.when(is_undated).then(bound).otherwise(name if name in rows.frame else None)
            for name, bound in bounds.items()
        },
    )


def _mark_delayed_outcomes(rows: ParsedRows, is_delayed: pl.Series, study: Study) -> pl.Series:
    """Return which of the rows in `is_delayed` have outcome codes, whose time must also follow the visit's start."""
    patterns = () if study.task.diagnoses_table else rows.usage.outcome_patterns  # a label belongs to its visit
    return rows.usage.mark_coded_rows(rows.frame, is_delayed, patterns)
