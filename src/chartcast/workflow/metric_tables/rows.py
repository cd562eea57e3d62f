"""The column groups of a metrics table."""

from collections.abc import Iterable
from math import isnan
from typing import Any

import polars as pl

from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.confidence_intervals import Difference, Estimate
from chartcast.metrics.meta_analysis import PooledEstimate

type MetricRow = dict[str, Any]

SHORT_FOLLOW_UP_NOTE = "too few patients were followed for the whole horizon"
FEW_EVENTS_NOTE = "too few patients with the event, or without it"
SMALL_SITES_NOTE = "no single site has enough events and follow-up"


def count_outcomes(outcomes: ObservedOutcomes) -> dict[str, int]:
    """Count the patients, rows and events of `outcomes`, without sampling weights.

    Returns:
        `patients`, `rows`, the distinct `events`, the `event_rows` that have one within the horizon, the patients with
        such a row (`patients_with`), the other patients with an uncensored row (`patients_without`), and
        `patients_with_non_event_row`, which is the size of the second outcome class.
    """
    counts = outcomes.count_sample()
    return {
        "patients": counts.persons,
        "rows": counts.rows,
        "events": counts.events,
        "event_rows": counts.event_rows,
        "patients_with": counts.persons_with_event,
        "patients_without": counts.persons_without_event,
        "patients_with_non_event_row": outcomes.count_persons(~outcomes.event & ~outcomes.is_censored),
    }


def explain_missing_estimate(outcomes: ObservedOutcomes, auroc: Estimate) -> MetricRow:
    """Return the column `note`: why `outcomes` gave no `auroc` or other estimate, or None if they did."""
    if not isnan(auroc.value):
        return {"note": None}
    if not outcomes.has_sufficient_follow_up:
        return {"note": SHORT_FOLLOW_UP_NOTE}
    return {"note": SMALL_SITES_NOTE if isinstance(auroc, PooledEstimate) else FEW_EVENTS_NOTE}


def flatten_estimates(estimates: dict[str, Estimate]) -> MetricRow:
    """Return the columns `NAME`, `NAME_low` and `NAME_high` for each of `estimates`.

    A summary over sites also has `sites`, the number that it rests on, and the AUROC's prediction interval.
    """
    row: MetricRow = {}
    for name, estimate in estimates.items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    if isinstance(auroc := estimates.get("auroc"), PooledEstimate):
        row["sites"] = auroc.site_count
        row |= {"auroc_prediction_low": auroc.prediction_low, "auroc_prediction_high": auroc.prediction_high}
    return row


def flatten_difference(metric: str, difference: Difference) -> MetricRow:
    """Return the value, confidence limits and p-value of `difference`, in columns named after `metric`."""
    return {
        f"{metric}_difference": difference.value,
        f"{metric}_difference_low": difference.low,
        f"{metric}_difference_high": difference.high,
        f"{metric}_p": difference.p_value,
    }


def to_metric_frame(rows: Iterable[MetricRow]) -> pl.DataFrame:
    """Return `rows`, which have a `horizon`, as a frame with nulls for NaN. Without rows it has no columns."""
    if not (rows := list(rows)):
        return pl.DataFrame()
    text_columns: dict[str, type[pl.DataType]] = {name: pl.String for name in ("horizon", "note") if name in rows[0]}
    return pl.DataFrame(rows, infer_schema_length=None, schema_overrides=text_columns).fill_nan(None)
