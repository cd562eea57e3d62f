"""Eligibility criteria. A rule uses only what is known at the prediction time, unless it sets `looks_ahead`."""

import operator

import polars as pl

from chartcast.core.codes import normalize_name
from chartcast.core.diagnostics import Location
from chartcast.core.errors import StudyError
from chartcast.core.history import compute_age, get_birth_times
from chartcast.core.reason_codes import Exclusion, ExclusionReason
from chartcast.core.records import EventShard, Records
from chartcast.core.study import ColumnRef, InclusionRule, Study
from chartcast.core.time import ALWAYS, NEVER, parse_duration
from chartcast.tasks.attrition import Selection
from chartcast.tasks.joins import (
    get_join_keys,
    join_nearest,
    join_patient_column,
    join_row_column,
    select_shard_coded_events,
)


def describe_rule_exclusion(rule: InclusionRule) -> Exclusion:
    """Return the exclusion of the rows that fail `rule`."""
    return ExclusionReason.INELIGIBLE.describe(rule=rule.name + (" (looks ahead)" if rule.looks_ahead else ""))


def normalize_values(values: tuple[str, ...]) -> list[str]:
    """Return text `values` from the study, normalized as the readers normalize cells."""
    return [normalize_name(value).removesuffix(".0") for value in values]


def apply_rules(
    selection: Selection,
    study: Study,
    records: Records,
    visits: pl.DataFrame,
    max_entry_delay: int,
    *,
    is_training: bool,
) -> Selection:
    """Apply the start of observation, the washout, the minimum visit count and the inclusion rules, in that order.

    Args:
        selection: The candidate rows.
        study: The study that defines the criteria.
        records: The parsed tables.
        visits: The visits from `merge_visits`.
        max_entry_delay: Microseconds after the prediction time by which observation must have started.
        is_training: Whether rules that look ahead apply.

    Returns:
        `selection` with the ineligible rows marked, and the column `entry` if any row enters late.

    Raises:
        StudyError: A rule tests a column that is not known at the prediction time.
    """
    task = study.task
    if task.observed_from:
        entry_time = _get_entry_time(task.observed_from, selection.frame, records)
        selection = selection.exclude(ExclusionReason.UNKNOWN_OBSERVATION_START.describe(), entry_time.is_null())
        entry_delay = entry_time - pl.col("predict_at")
        selection = selection.exclude(ExclusionReason.BEFORE_OBSERVATION.describe(), entry_delay > max_entry_delay)
        if max_entry_delay and selection.frame.select((entry_delay > 0).any()).item():
            selection = selection.with_columns(entry=entry_delay.clip(lower_bound=0).fill_null(0))
        if task.washout:
            is_in_washout = pl.col("index_date") - entry_time < parse_duration(task.washout)
            selection = selection.exclude(ExclusionReason.WASHOUT.describe(washout=task.washout), is_in_washout)
    if task.min_visits:
        visit_count = join_nearest(selection.frame, visits, "start", "backward", "number").fill_null(-1) + 1
        exclusion = ExclusionReason.TOO_FEW_VISITS.describe(min_visits=task.min_visits)
        selection = selection.exclude(exclusion, pl.lit(visit_count < task.min_visits))
    for rule in task.include:
        if is_training or not rule.looks_ahead:
            is_eligible = _evaluate_rule(rule, _get_rule_values(rule, selection.frame, study, records))
            selection = selection.exclude(describe_rule_exclusion(rule), pl.lit(~is_eligible))
    return selection


def _get_entry_time(observed_from: ColumnRef | str, rows: pl.DataFrame, records: Records) -> pl.Expr:
    if isinstance(observed_from, ColumnRef):
        return pl.lit(join_patient_column(rows, records, observed_from.with_role("start")))
    return pl.lit(records.parse_time(observed_from, "task.observed_from"), pl.Int64)


def _get_rule_values(rule: InclusionRule, rows: pl.DataFrame, study: Study, records: Records) -> pl.Series:
    """Return the value that `rule` tests for each row."""
    if rule.codes:
        return pl.concat(
            _join_latest_value(rule, shard.slice_rows(rows), _select_coded_values(rule, shard))
            for shard in records.shards
        )
    role = study.get_rule_column(rule)
    if role is None:
        birth_times = get_birth_times(records.patients)[rows["patient"].to_numpy()]
        return pl.Series(compute_age(birth_times, rows["predict_at"].to_numpy()), nan_to_null=True)
    if rule.looks_ahead and get_join_keys(rows, records, rule.table) != ["patient"]:
        return join_row_column(rows, records, role)
    _check_rule_column(rule, role.column, study)
    known_at = pl.col("time" if role.column in study.tables[rule.table].known_at_start else "known_at")
    values = records.tables[rule.table].select("patient", "time", known_at=known_at, value=pl.col(role.key))
    return _join_latest_value(rule, rows, values)


def _check_rule_column(rule: InclusionRule, column: str, study: Study) -> None:
    """Reject a rule whose latest known value would belong to a different visit than the user intends."""
    task, table = study.task, study.tables[rule.table]
    location = Location(rule.table, column=column)
    if rule.table == task.diagnoses_table and column in table.code:
        message = f"Rule '{rule.name}' tests the diagnosis column '{column}'. Define it with 'codes', not 'column'."
        raise StudyError(message, location=location, key="task.include")
    is_visit_open = task.predicts_during_visit(rule.table, table.end)
    if is_visit_open and column not in table.known_at_start and not rule.looks_ahead:
        raise StudyError(
            f"Rule '{rule.name}' would test the previous visit's value, because '{column}' is not known until a visit "
            f"ends. If it is known on admission, list it in 'columns' and 'known_at_start' under "
            f"[tables.{rule.table}]. Otherwise set looks_ahead = true on the rule.",
            location=location,
            key=f"tables.{rule.table}.known_at_start",
        )


def _select_coded_values(rule: InclusionRule, shard: EventShard) -> pl.DataFrame:
    if rule.compares_numbers:
        value = pl.col("number")
    elif rule.one_of or rule.none_of:
        value = pl.coalesce(pl.col("text").cast(pl.String), pl.col("number").cast(pl.String).str.strip_suffix(".0"))
    else:
        value = pl.lit(True)
    return select_shard_coded_events(shard, rule.table, rule.codes).select("patient", "time", "known_at", value=value)


def _join_latest_value(rule: InclusionRule, rows: pl.DataFrame, values: pl.DataFrame) -> pl.Series:
    """Return the most recent value known at each prediction time, or null if it is older than the rule's window."""
    values = (
        values.drop_nulls("value")
        .with_columns(pl.col("time").fill_null(NEVER), pl.col("known_at").fill_null(ALWAYS))
        .sort("known_at", "time", "value")
        .filter(pl.col("time") == pl.col("time").cum_max().over("patient"))
    )
    if rule.looks_ahead:
        rows = rows.with_columns(predict_at=pl.lit(NEVER, pl.Int64))
    value = join_nearest(rows, values, "known_at", "backward", "value")
    if not rule.window:
        return value
    value_time = join_nearest(rows, values, "known_at", "backward", "time")
    is_in_window = value_time >= rows["predict_at"] - parse_duration(rule.window)
    return pl.select(pl.when(is_in_window).then(value)).to_series()


def _evaluate_rule(rule: InclusionRule, value: pl.Series) -> pl.Series:
    """Return whether each value passes. A missing value passes only `none_of` and `present = false`."""
    bounds = {operator.ge: rule.at_least, operator.le: rule.at_most, operator.gt: rule.above, operator.lt: rule.below}
    conditions = [compare(value, bound).fill_null(False) for compare, bound in bounds.items() if bound is not None]
    if rule.one_of:
        conditions.append(value.is_in(normalize_values(rule.one_of)).fill_null(False))
    if rule.none_of:
        conditions.append(~value.is_in(normalize_values(rule.none_of)).fill_null(False))
    return pl.select(pl.all_horizontal(conditions or [value.is_not_null() == rule.present])).to_series()
