"""Exclude the candidate rows whose inputs or outcomes depend on a time that the data does not give."""

import polars as pl

from chartcast.core.codes import match_code_patterns
from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.records import Records
from chartcast.core.study import OutcomeConfig, RiskTaskConfig
from chartcast.core.time import ALWAYS, DAY, NEVER, parse_duration
from chartcast.tasks.attrition import Selection
from chartcast.tasks.joins import join_nearest, select_coded_events


def exclude_imprecise_rows(
    selection: Selection,
    records: Records,
    index_source: tuple[str, str] | None,
    lookback: str | None,
    *,
    hides_own_visit: bool = False,
) -> Selection:
    """Exclude the rows for which a date, where training had a timestamp, leaves the visibility of an input open.

    Args:
        selection: The candidate rows.
        records: The parsed tables.
        index_source: The `table` and `key` in `records.imprecise_times` of the index dates, if they come from a column.
        lookback: The task's lookback window.
        hides_own_visit: Whether the events of a row's own visit are invisible whatever their times.

    Returns:
        `selection` with those rows marked.
    """
    if records.imprecise_times.is_empty():
        return selection
    rows = selection.frame.select("candidate", "patient", "index_date", "predict_at", own_visit="visit")
    is_other_visit = ~(pl.col("visit").cast(pl.String) == pl.col("own_visit")).fill_null(False) | (not hides_own_visit)
    cutoffs = [pl.col("predict_at"), *([pl.col("predict_at") - parse_duration(lookback)] if lookback else [])]
    has_cutoff = pl.any_horizontal(cutoff.is_between("earliest", "latest", closed="none") for cutoff in cutoffs)
    pairs = rows.lazy().join(records.imprecise_times.lazy(), on="patient")
    affected = [pairs.filter(has_cutoff, is_other_visit).select("candidate", "table").collect(engine="streaming")]
    if index_source:
        table, key = index_source
        # Such a prediction time lies anywhere in the 24 hours from `predict_at`.
        dated_rows = pairs.filter(table=table, key=key, day_start=pl.col("index_date")).select(*rows.columns, "table")
        dated_frame = dated_rows.unique().sort("patient").collect(engine="streaming")
        is_same_day = (pl.col("known_at") - pl.col("predict_at")).is_between(0, DAY, closed="none")
        for shard in records.shards if dated_frame.height else ():
            events = shard.load_all_events().lazy().select("patient", "known_at", "visit")
            same_day = (
                shard.slice_rows(dated_frame).lazy().join(events, on="patient").filter(is_same_day, is_other_visit)
            )
            affected.append(same_day.select("candidate", "table").collect(engine="streaming"))
    for (table,), group in pl.concat(affected).sort("table").group_by("table", maintain_order=True):
        is_affected = pl.col("candidate").is_in(group["candidate"].implode())
        selection = selection.exclude(ExclusionReason.IMPRECISE_TIME.describe(table=table), is_affected)
    return selection


def exclude_undated_outcomes(selection: Selection, task: RiskTaskConfig, records: Records) -> Selection:
    """Exclude the rows with an outcome that can lie on either side of the prediction time or of a horizon.

    Args:
        selection: The candidate rows.
        task: The task.
        records: The parsed tables. If they were read for prediction, only a possible prior event excludes a row.

    Returns:
        `selection` with those rows marked.

    Raises:
        DataError: The excluded patients are a material fraction of those with the outcome.
    """
    if records.undated_outcomes.is_empty():
        return selection
    earliest, latest, prediction_time = pl.col("earliest"), pl.col("latest"), pl.col("predict_at")
    is_undetermined = prediction_time.is_between(earliest, latest, closed="left")
    if records.has_outcomes:
        # An outcome in an open visit is dated at the visit's start, which places it against a horizon.
        for horizon in map(parse_duration, task.horizons):
            is_undetermined |= (prediction_time + horizon).is_between(earliest, latest, "left") & (latest != NEVER)
    else:  # what an open visit holds is not yet known
        is_undetermined &= (latest != NEVER) | (earliest == ALWAYS)
    for name, outcome in task.outcomes.items():
        can_recur = (outcome.next_row or outcome.earlier == "allow") and name not in task.fatal_outcomes
        if can_recur and not records.has_outcomes:
            continue
        rows = selection.get_included().select("candidate", "patient", "predict_at")
        affected = rows.join(_select_undated(records, outcome), on="patient").filter(is_undetermined)
        if affected.is_empty():
            continue
        if records.has_outcomes:
            has_event = join_nearest(rows, _select_dated(records, outcome), "time", "forward").is_not_null()
            patient_count = pl.concat([rows.filter(has_event)["patient"], affected["patient"]]).n_unique()
            check_undated_fraction(records, outcome.table, f"'{name}'", affected["patient"].n_unique(), patient_count)
        is_affected = pl.col("candidate").is_in(affected["candidate"].implode())
        selection = selection.exclude(ExclusionReason.UNKNOWN_EVENT_TIME.describe(outcome=name), is_affected)
    return selection


def check_undated_fraction(records: Records, table: str, outcome: str, undated_count: int, total_count: int) -> None:
    """Check that so few patients have an undated outcome that excluding them leaves the risks unbiased.

    Args:
        records: The parsed tables.
        table: Name of the table that records the outcome.
        outcome: How the message refers to the outcome.
        undated_count: Number of patients whose outcome has no usable time.
        total_count: Number of patients with the outcome, including those.

    Raises:
        DataError: The fraction exceeds the table's `max_unreadable`.
    """
    max_fraction, source = records.max_undated_fractions[table], records.get_source_name(table)
    if undated_count > max_fraction * total_count:
        raise DataError(
            t"{source}: for {Count('undated_patients', undated_count)} of {Count('patients', total_count)} patients "
            t"with {outcome}, its row has no time, only a month or a year, or a visit that is unknown or open. "
            t"Omitting these rows would lower every risk. Under [tables.{table}], set 'time' to a column that dates "
            t"them, or remove rows that are not events with 'where'. To exclude these patients instead, raise "
            t"'max_unreadable' from {max_fraction:g}.",
            code=Code.INCOMPLETE_OUTCOME,
            location=Location(table, source),
            key=f"tables.{table}.time",
        )


def _select_undated(records: Records, outcome: OutcomeConfig) -> pl.DataFrame:
    undated = records.undated_outcomes.filter(table=outcome.table)
    if outcome.codes:
        return undated.filter(match_code_patterns(undated["code"], outcome.table, outcome.codes))
    return undated.filter(key=_get_time_key(outcome)) if outcome.next_row or outcome.time_column else undated.clear()


def _select_dated(records: Records, outcome: OutcomeConfig) -> pl.DataFrame:
    if outcome.codes:
        return select_coded_events(records, outcome.table, outcome.codes)
    return records.tables[outcome.table].select("patient", time=_get_time_key(outcome))


def _get_time_key(outcome: OutcomeConfig) -> str:
    return outcome.time_column.key if outcome.time_column else "time"
