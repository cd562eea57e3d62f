"""Small-cell suppression. Every count, rate and curve point in a file that may be shared passes through this module.

One rule replaces complementary suppression: no count is published exactly. Counts are rounded by `round_count`, and
whatever is a ratio of counts is recomputed from rounded counts, or rounded to a step of ten patients. So no combination
of tables, horizons, sites or subgroups has an exact count to subtract from.

Metrics that do not determine a count (AUROC, observed/expected, calibration slope and intercept) are only rounded to
three decimals. Observed/expected can stay, because the mean predicted risk is rescaled together with the observed risk.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import asin, ceil, exp, floor, isclose, log, sqrt
from typing import override

import numpy as np
import polars as pl

from chartcast.core.cohort import AttritionStep
from chartcast.core.diagnostics import Audience
from chartcast.core.privacy import MIN_PATIENTS, ROUNDING_BASE, round_count
from chartcast.workflow.curve_tables import CurveTables
from chartcast.workflow.metric_tables import MetricRow
from chartcast.workflow.metric_tables.rows import SHORT_FOLLOW_UP_NOTE, count_outcomes
from chartcast.workflow.sites import OTHER_SITES

SUPPRESSED = "masked"
FEW_PATIENTS_NOTE = f"fewer than {MIN_PATIENTS} patients with the event, or without it"
IMPRECISE_RISK_NOTE = "too few patients with the event, or without it, for a rounded risk"
_MIN_RISK_STEPS = 3  # from here on, rounding changes a count by at most its Poisson standard error
_COUNT_COLUMNS = {
    "patients": "patients",
    "rows": "patients",
    "events": "patients_with",
    "event_rows": "patients_with",
    "patients_with": "patients_with",
}
"""Each published count, and the count of the patients that it belongs to."""
_RISK_DEPENDENT_METRICS = ("observed_risk", "mean_risk", "brier", "auprc")


def is_small(count: int) -> bool:
    """Return whether `count` is positive and below `MIN_PATIENTS`."""
    return round_count(count) is None


def format_count(count: int, rows_per_patient: int = 1) -> str:
    """Return `round_count(count, rows_per_patient)` as text."""
    rounded = round_count(count, rows_per_patient)
    return f"<{MIN_PATIENTS * rows_per_patient:,}" if rounded is None else format_rounded_count(rounded)


def format_rounded_count(rounded: int | None) -> str:
    """Return a count of `suppress_small_cells`, which is already `rounded`, as text."""
    return SUPPRESSED if rounded is None else f"about {rounded:,}" if rounded else "0"


def format_row_count(row_count: int, patient_count: int) -> str:
    """Return `row_count`, the rows of `patient_count` patients, rounded to the rows of ten patients."""
    return format_count(row_count, _get_rows_per_patient(row_count, patient_count))


PUBLIC = Audience(shows_patient_values=False, round_count=round_count, format_count=format_count)
"""For the report and metrics.json, which may be shared."""


def round_share(count: int, total: int) -> float | None:
    """Return the rounded `count` as a fraction of the rounded `total`, or None if either is small."""
    rounded, rounded_total = round_count(count), round_count(total)
    return rounded / rounded_total if rounded is not None and rounded_total else None


def format_share(count: int, total: int) -> str:
    """Return the rounded `count` with its percentage of the rounded `total`, or the range of a low `count`."""
    if not (share := round_share(count, total)):
        return format_count(count)
    if round_count(count) == round_count(MIN_PATIENTS):  # a percentage could be nearly twice the true one
        return f"{MIN_PATIENTS} to {(5 * ROUNDING_BASE - 1) // 2}"
    return f"{round_count(count):,} ({share:.1%})"


def format_attrition(steps: list[AttritionStep]) -> pl.DataFrame:
    """Return `steps` as text, with rounded counts."""
    rows = [
        {
            "Step": f"excluded: {step.reason}" if before else step.reason,
            "Rows excluded": (
                format_count(step.rows, _get_rows_per_patient(before.rows_left, before.patients_left)) if before else ""
            ),
            "Rows left": format_row_count(step.rows_left, step.patients_left),
            "Patients left": format_count(step.patients_left),
        }
        for before, step in zip([None, *steps], steps, strict=False)
    ]
    return pl.DataFrame(rows)


def suppress_drift(row: MetricRow, person_count: int) -> MetricRow:
    """Return a `row` of the drift table of `person_count` persons, with a rounded `share_here` and `shift`."""
    if (share := round_share(round(row["share_here"] * person_count), person_count)) is None:
        return row | {"share_here": None, "shift": None}
    exact_shift, rounded_shift = (
        2 * abs(asin(sqrt(value)) - asin(sqrt(row["share_in_training"]))) for value in (row["share_here"], share)
    )
    median_shift = 0 if isclose(row["shift"], exact_shift, abs_tol=1e-6) else row["shift"]
    return row | {"share_here": share, "shift": max(median_shift, rounded_shift)}


def suppress_small_cells(metrics: pl.DataFrame) -> pl.DataFrame:
    """Make a table of metrics safe to share.

    - Counts are rounded. A row with few persons in either outcome class keeps only `patients` and `rows`.
    - `observed_risk` is rounded by `_RoundedRisk`. `mean_risk`, `brier` and `auprc` are rescaled to that risk, and all
      four get intervals that are widened by the rounding error. With very few events they are null.

    Args:
        metrics: A table of `MetricTables`, with exact counts.

    Returns:
        The same rows without the counts of patients who had no event. `note` says why estimates are null.
    """
    if metrics.is_empty():
        return metrics
    rows = [_suppress_row(row) for row in metrics.iter_rows(named=True)]
    return pl.DataFrame(rows, metrics.schema).drop("patients_without", "patients_with_non_event_row")


@dataclass(frozen=True)
class _RoundedRisk:
    """The observed risk `exact` of a sample with the `counts` of `count_outcomes`, at a resolution of ten patients."""

    exact: float
    counts: MetricRow

    @cached_property
    def event_step(self) -> int:
        """The number of rows with the event that ten patients with the event have."""
        return ROUNDING_BASE * _get_rows_per_patient(self.counts["event_rows"], self.counts["patients_with"])

    @cached_property
    def event_rows(self) -> int:
        return _round_rows(self.counts["event_rows"], self.counts["patients_with"]) or self.event_step

    @cached_property
    def rows(self) -> int:
        return _round_rows(self.counts["rows"], self.counts["patients"]) or self.event_step

    @property
    def relative_step(self) -> float:
        return self.event_step / self.event_rows

    @property
    def is_proportion(self) -> bool:
        """Whether censoring and weights change the risk so little that risk times rows gives the count of events."""
        return bool(abs(self.exact * self.counts["rows"] - self.counts["event_rows"]) < self.event_step / 4)

    @property
    def value(self) -> float:
        # Rounding a proportion on a second grid would narrow the range that its rounded numerator leaves.
        if self.is_proportion:
            return min(self.event_rows / self.rows, 1)
        return min(exp(round(log(self.exact) / self.relative_step) * self.relative_step), 1)

    @property
    def is_precise(self) -> bool:
        smaller_class = min(self.event_rows / self.event_step, (self.rows - self.event_rows) / ROUNDING_BASE)
        return smaller_class >= _MIN_RISK_STEPS and 0 < self.exact < 1 and self.value < 1

    def round_incidence(self, incidence: np.ndarray) -> np.ndarray:
        """Round the cumulative `incidence` at earlier times to the same resolution."""
        if self.is_proportion:
            step_counts = np.floor(incidence * self.counts["rows"] / self.event_step + 0.5 + 1e-9)
            return np.minimum(step_counts * self.event_step / self.rows, 1)
        step = self.value * self.relative_step
        return np.minimum(np.round(incidence / step) * step, 1)


def _get_rows_per_patient(row_count: int, patient_count: int) -> int:
    return max(row_count // max(patient_count, 1), 1)


def _round_rows(row_count: int, patient_count: int) -> int | None:
    return round_count(row_count, _get_rows_per_patient(row_count, patient_count))


def _suppress_row(row: MetricRow) -> MetricRow:
    estimates = [name for name, value in row.items() if isinstance(value, float) and name != "seconds"]
    public = row | {name: _round_estimate(name, row[name]) for name in estimates}
    public |= {name: _round_rows(row[name], row[patients]) for name, patients in _COUNT_COLUMNS.items()}
    if "site" in row and is_small(row["patients"]):
        public["site"] = OTHER_SITES
    if min(row["patients_with"], row["patients_with_non_event_row"]) < MIN_PATIENTS:
        hidden = [*estimates, "events", "event_rows", "patients_with"]
        # The exact note would tell a count of 0 or 1 from the other small counts.
        note = row["note"] if row["note"] == SHORT_FOLLOW_UP_NOTE else FEW_PATIENTS_NOTE
        return public | dict.fromkeys([*hidden, "sites"]) | {"note": note}
    if row.get("observed_risk") is None:
        return public
    risk = _RoundedRisk(row["observed_risk"], row)
    if not risk.is_precise:
        hidden = [name for name in estimates if name.startswith(_RISK_DEPENDENT_METRICS)]
        return public | dict.fromkeys(hidden) | {"note": row["note"] or IMPRECISE_RISK_NOTE}
    for metric in _RISK_DEPENDENT_METRICS:
        if row.get(metric):
            public |= _rescale_metric(row, metric, risk)
    return public


def _round_estimate(name: str, value: float) -> float:
    return float(f"{value:.3g}") if name.endswith("_p") else round(value, 3)


def _rescale_metric(row: MetricRow, metric: str, risk: _RoundedRisk) -> MetricRow:
    """Return the columns of `metric` as they would be if the observed risk were `risk.value`."""
    value, risk_ratio, complement_ratio = row[metric], risk.value / risk.exact, (1 - risk.value) / (1 - risk.exact)
    factors = {
        "brier": risk_ratio * complement_ratio,  # preserves the scaled Brier score
        "auprc": risk_ratio / (value * risk_ratio + (1 - value) * complement_ratio),  # the odds of precision
    }
    factor = factors.get(metric, risk_ratio)
    columns = {metric: min(value * factor, 1)}
    # A bootstrap limit is itself a ratio of counts, so its ratio to the estimate is rounded outwards.
    step = risk.relative_step / 2
    for name, round_outwards, margin in ((f"{metric}_low", floor, -1), (f"{metric}_high", ceil, 1)):
        if row[name] is not None:
            ratio = 1 + (round_outwards((row[name] / value - 1) / step) + margin) * step
            columns[name] = min(max(value * factor * ratio, 0), 1)
    for name in (f"{metric}_difference", f"{metric}_difference_low", f"{metric}_difference_high"):
        if row.get(name) is not None:
            columns[name] = row[name] * factor
    return {name: float(f"{number:.4g}") for name, number in columns.items()}


class PublicCurveTables(CurveTables):
    """Curves whose points are rounded to steps of ten patients. The calibration curve is a fit, and is unchanged."""

    @cached_property
    @override
    def operating_points(self) -> pl.DataFrame:
        return self._round_threshold_metrics(CurveTables(self.outcomes, self.risks).operating_points)

    @override
    def build_threshold_metrics(self, thresholds: Sequence[float] = ()) -> pl.DataFrame:
        return self._round_threshold_metrics(super().build_threshold_metrics(thresholds))

    @override
    def build_incidence_curves(self) -> dict[tuple[float, float], pl.DataFrame]:
        """Return the rounded curves. Each ends at the last time for which its risk group has enough follow-up."""
        curves = {}
        for (low, high), curve in super().build_incidence_curves().items():
            is_in_group = (self.risks >= low) & ((self.risks < high) | (high == 1))
            group = CurveTables(self.outcomes[is_in_group], self.risks[is_in_group])
            curve = curve.filter(
                [not time or replace(group.outcomes, horizon=time).has_sufficient_follow_up for time in curve["time"]]
            )
            curves[low, high] = curve.with_columns(
                incidence=_round_risk(group).round_incidence(curve["incidence"].to_numpy())
            )
        return curves

    def _round_threshold_metrics(self, points: pl.DataFrame) -> pl.DataFrame:
        if points.is_empty():
            return points
        risk = _round_risk(self)
        sensitivity = _round_fractions(points["sensitivity"].to_numpy(), risk.counts["patients_with"])
        specificity = _round_fractions(points["specificity"].to_numpy(), risk.counts["patients_with_non_event_row"])
        true_positives, true_negatives = risk.value * sensitivity, (1 - risk.value) * specificity
        false_positives = 1 - risk.value - true_negatives
        flagged = true_positives + false_positives
        odds = points["threshold"].to_numpy() / np.maximum(1 - points["threshold"].to_numpy(), 1e-9)
        return points.select(
            "threshold",
            flagged=flagged,
            sensitivity=sensitivity,
            specificity=specificity,
            ppv=true_positives / flagged,
            npv=true_negatives / (1 - flagged),
            net_benefit=true_positives - false_positives * odds,
            net_benefit_of_all=risk.value - (1 - risk.value) * odds,
        )


def _round_risk(tables: CurveTables) -> _RoundedRisk:
    return _RoundedRisk(tables.observed_risk, count_outcomes(tables.outcomes))


def _round_fractions(fractions: np.ndarray, patient_count: int) -> np.ndarray:
    """Round `fractions` of `patient_count` patients to steps of ten patients, strictly between 0 and 1."""
    step_count = (round_count(patient_count) or 2 * ROUNDING_BASE) // ROUNDING_BASE
    return np.clip(np.round(fractions * step_count), 1, step_count - 1) / step_count
