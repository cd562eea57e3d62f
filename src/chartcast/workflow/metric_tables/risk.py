"""The metric tables of the risk task."""

from collections.abc import Iterator
from typing import override

import polars as pl

from chartcast.core.study import Study
from chartcast.metrics.confidence_intervals import Difference
from chartcast.tasks import Output
from chartcast.workflow.baselines import make_simple_baseline
from chartcast.workflow.evaluation import OutOfFoldPredictions, RunConfig
from chartcast.workflow.metric_tables.base import MetricTables, PredictionSample, make_row_key
from chartcast.workflow.metric_tables.rows import MetricRow, count_outcomes, explain_missing_estimate, flatten_estimates
from chartcast.workflow.sites import SampleEstimates


class RiskMetricTables(MetricTables):
    """Binary metrics for each outcome and horizon, with a logistic regression as the baseline."""

    compared_metrics = ("auroc", "auprc", "brier")

    @classmethod
    @override
    def list_baseline_configs(cls, study: Study) -> list[RunConfig]:
        return [make_simple_baseline(study)]

    @property
    @override
    def summary_outputs(self) -> list[Output]:
        return self.outputs

    @property
    @override
    def uses_delong(self) -> bool:
        return all(self._get_test_outcomes(output).supports_delong for output in self.outputs)

    @override
    def get_summary_sample(self, run: OutOfFoldPredictions, output: Output) -> PredictionSample:
        return self.get_sample(run, output)

    @override
    def compute_difference(
        self, first: OutOfFoldPredictions, second: OutOfFoldPredictions, output: Output, metric: str = "auroc"
    ) -> Difference:
        sample = self.get_sample(first, output)
        if metric == "auroc" and sample.outcomes.supports_delong:
            return self._compare_aurocs(sample, self.get_sample(second, output).risks)
        first_estimates, second_estimates = (self._estimate_summary_output(run, output) for run in (first, second))
        return first_estimates.subtract(second_estimates, metric)

    @override
    def iterate_checked_rows(self, metrics: pl.DataFrame) -> Iterator[tuple[str, MetricRow]]:
        for row in metrics.iter_rows(named=True):
            yield str(Output(row["outcome"], row["horizon"])), row

    @override
    def _iterate_metric_rows(self, run: OutOfFoldPredictions) -> Iterator[MetricRow]:
        for output in self.outputs:
            yield make_row_key(run, output) | self._compute_summary_columns(run, output)

    @override
    def _compute_summary_columns(self, run: OutOfFoldPredictions, output: Output) -> MetricRow:
        outcomes, estimates = self._get_test_outcomes(output), self._estimate_summary_output(run, output).summary
        note = explain_missing_estimate(outcomes, estimates["auroc"])
        return count_outcomes(outcomes) | flatten_estimates(estimates) | note

    @override
    def _estimate_summary_output(self, run: OutOfFoldPredictions, output: Output) -> SampleEstimates:
        if (key := (run.name, output)) not in self._estimate_cache:
            self._estimate_cache[key] = self.estimate_binary_metrics(self.get_sample(run, output))
        return self._estimate_cache[key]
