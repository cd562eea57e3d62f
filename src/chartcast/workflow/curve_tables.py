"""The points of the report's curves. Each step of a performance curve rests on at least `MIN_PATIENTS` persons."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from chartcast.metrics import curves
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.models.base import LearningCurve
from chartcast.tasks import Output
from chartcast.workflow.evaluation import OutOfFoldPredictions
from chartcast.workflow.metric_tables import MetricTables

DEFAULT_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)
_RISK_GROUP_QUANTILES = (0.25, 0.6)
_INCIDENCE_STEP_COUNT = 10


@dataclass(frozen=True)
class CurveTables:
    """The performance curves of one model for one binary outcome.

    Attributes:
        outcomes: The observed outcome of each held-out prediction.
        risks: The predicted risks, shape (prediction_count,).
    """

    outcomes: ObservedOutcomes
    risks: np.ndarray

    @property
    def observed_risk(self) -> float:
        """The Aalen-Johansen estimate of the risk at the horizon."""
        return self.outcomes.estimate_risk()

    @classmethod
    def from_run(cls, tables: MetricTables, run: OutOfFoldPredictions, output: Output) -> CurveTables:
        """Return the curves of `run` for `output`, which is one of the `summary_outputs` of `tables`."""
        sample = tables.get_summary_sample(run, output)
        return cls(sample.outcomes.condition_on(sample.risks), sample.risks)

    @property
    def horizon(self) -> int | None:
        """The horizon in microseconds, or None for a label."""
        return self.outcomes.horizon

    @cached_property
    def operating_points(self) -> pl.DataFrame:
        """The columns of `build_threshold_metrics` at as many thresholds as can be reported, which may be none."""
        return curves.compute_operating_curve(self.outcomes, self.risks)

    def build_threshold_metrics(self, thresholds: Sequence[float] = ()) -> pl.DataFrame:
        """Compute classification metrics.

        Args:
            thresholds: Threshold probabilities, `DEFAULT_THRESHOLDS` if empty. One with too few persons between it and
                the next is dropped.

        Returns:
            `threshold`, `flagged`, `sensitivity`, `specificity`, `ppv`, `npv`, `net_benefit` and `net_benefit_of_all`.
        """
        candidates = np.array(thresholds or DEFAULT_THRESHOLDS)
        safe_thresholds = curves.select_safe_thresholds(self.outcomes, self.risks, candidates)
        return curves.compute_threshold_metrics(self.outcomes, self.risks, safe_thresholds)

    def build_roc_curve(self) -> pl.DataFrame:
        """Return `false_positive_rate` and `sensitivity`, in increasing order from (0, 0) to (1, 1)."""
        points = self.operating_points.select(false_positive_rate=1 - pl.col("specificity"), sensitivity="sensitivity")
        endpoints = pl.DataFrame([(0.0, 0.0), (1.0, 1.0)], points.schema, orient="row")
        return pl.concat([endpoints, points]).sort("false_positive_rate", "sensitivity")

    def build_calibration_curve(self) -> pl.DataFrame:
        """Return the smoothed `observed` risk at each `predicted` risk, with a 95% band from `low` to `high`."""
        return curves.compute_calibration_curve(self.outcomes, self.risks)

    def build_risk_histogram(self) -> pl.DataFrame:
        """Return the fractions of `events` and of `non_events` in each bin of predicted risk, `low` to `high`."""
        metrics = self.build_threshold_metrics()
        edges = np.array([0, *metrics["threshold"], 1], float)
        fractions_above = {"events": metrics["sensitivity"], "non_events": 1 - metrics["specificity"]}
        fractions = {name: -np.diff([1, *above, 0]).astype(float) for name, above in fractions_above.items()}
        return pl.DataFrame({"low": edges[:-1], "high": edges[1:]} | fractions)

    def build_incidence_curves(self) -> dict[tuple[float, float], pl.DataFrame]:
        """Compute the Aalen-Johansen cumulative incidence in up to three risk groups. Requires a `horizon`.

        Returns:
            `time` in microseconds and `incidence`, by the group's range of predicted risk, the lowest first.
        """
        assert self.horizon
        # The groups hold similar numbers of events, because the lowest tertile of patients often has none.
        quantiles = np.quantile(self.risks[self.outcomes.event], _RISK_GROUP_QUANTILES)
        candidates = np.array([float(f"{quantile:.2g}") for quantile in quantiles])
        edges = curves.select_safe_thresholds(self.outcomes, self.risks, candidates)
        group = np.searchsorted(edges, self.risks, side="right")
        times = np.linspace(0, self.horizon, _INCIDENCE_STEP_COUNT + 1)[1:].round().astype(np.int64)
        return {
            risk_range: curves.compute_incidence_curve(self.outcomes[group == index], times)
            for index, risk_range in enumerate(pairwise([0, *edges, 1]))
        }


def build_learning_curves(learning_curves: Sequence[LearningCurve]) -> dict[str, pl.DataFrame]:
    """Return `iteration` and validation `loss` by stage name, for the `learning_curves` that have several points."""
    learning_curves = [curve for curve in learning_curves if len(curve.losses) > 1]
    stages = [curve.stage for curve in learning_curves]
    # A stage repeats when each target group has its own booster. Their losses differ in scale, so each is divided by
    # its initial value.
    is_relative = len(set(stages)) < len(stages)
    tables = {}
    for number, curve in enumerate(learning_curves, start=1):
        name = curve.stage if stages.count(curve.stage) == 1 else f"{curve.stage} {number}"
        losses = np.array(curve.losses) / (curve.losses[0] if is_relative else 1)
        tables[name] = pl.DataFrame({"iteration": np.arange(len(losses)), "loss": losses})
    return tables
