"""The metric tables that all tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl

from chartcast.core.cohort import Status
from chartcast.core.study import Study
from chartcast.metrics.binary import compute_auroc, compute_auroc_difference, compute_binary_metrics
from chartcast.metrics.censoring import ObservedOutcomes, count_persons
from chartcast.metrics.confidence_intervals import Difference, Estimate
from chartcast.predictor.scoring import build_score_table
from chartcast.tasks import Output
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions, RunConfig, RunKind
from chartcast.workflow.metric_tables.rows import (
    MetricRow,
    count_outcomes,
    explain_missing_estimate,
    flatten_difference,
    flatten_estimates,
    to_metric_frame,
)
from chartcast.workflow.sites import SampleEstimates, SiteGroup, partition_by_site, pool_differences, summarize_sites


class PredictionSample(NamedTuple):
    """Held-out predictions of one binary outcome.

    Attributes:
        rows: The cohort row of each prediction, shape (prediction_count,).
        outcomes: The observed outcome of each.
        risks: The predicted risk of each, shape (prediction_count,).
    """

    rows: np.ndarray
    outcomes: ObservedOutcomes
    risks: np.ndarray

    def take(self, index: np.ndarray) -> PredictionSample:
        """Return the predictions at `index`, a mask or an array of indices."""
        return PredictionSample(self.rows[index], self.outcomes[index], self.risks[index])


@dataclass(frozen=True, repr=False)
class MetricTables(ABC):
    """Computes the metrics of an evaluation. Bootstrap estimates are cached, and shared between tables.

    With `validation.site`, every estimate and difference is a random-effects summary of those within each site.

    Attributes:
        evaluation: The out-of-fold predictions.
    """

    evaluation: Evaluation
    _estimate_cache: dict[Hashable, SampleEstimates] = field(default_factory=dict, init=False, repr=False)

    compared_metrics: ClassVar[tuple[str, ...]]
    """The metrics that get a paired difference in a comparison."""

    @classmethod
    def list_baseline_configs(cls, study: Study) -> list[RunConfig]:
        """Return the baselines of `study` that must be cross-validated together with its model."""
        return []

    @cached_property
    def runs(self) -> list[OutOfFoldPredictions]:
        """The runs of the evaluation, followed by the task's naive baselines."""
        return self.evaluation.runs + self._build_naive_baselines()

    @property
    def outputs(self) -> list[Output]:
        """The outcomes and horizons that the models predict."""
        return self.evaluation.dataset.task.outputs

    @property
    @abstractmethod
    def summary_outputs(self) -> list[Output]:
        """What comparisons, curves and subgroup metrics are computed for: each output, or all of them pooled."""

    @property
    @abstractmethod
    def uses_delong(self) -> bool:
        """Whether all AUROC intervals and tests use DeLong's method, rather than the bootstrap."""

    @property
    def uses_ipcw(self) -> bool:
        """Whether any test row is censored or has delayed entry, so that metrics use IPCW."""
        return any(self._get_test_outcomes(output).requires_ipcw for output in self.outputs)

    @cached_property
    def has_site_summary(self) -> bool:
        """Whether the test rows form several site groups, so that the metrics are random-effects summaries."""
        if self.evaluation.site is None or not self.evaluation.is_validated:
            return False
        samples = (self.get_summary_sample(self.runs[0], output) for output in self.summary_outputs)
        return any(len(self.partition_sample(sample)) > 1 for sample in samples)

    @property
    def design_description(self) -> str:
        """The validation design in words, including how sites were summarized."""
        suffix = ", with a random-effects summary over sites" if self.has_site_summary else ""
        return self.evaluation.scheme.description + suffix

    def find_run(self, kind: RunKind) -> OutOfFoldPredictions | None:
        """Return the first run of `kind`, or None."""
        return next((run for run in self.runs if run.kind is kind), None)

    def count_split_persons(self) -> tuple[int, int]:
        """Return the number of persons in the final training set, and of those tested on the first output."""
        test_outcomes = self._get_test_outcomes(self.outputs[0])
        return self.evaluation.scheme.training.rows["group"].n_unique(), count_persons(test_outcomes.person)

    def get_sample(self, run: OutOfFoldPredictions, output: Output) -> PredictionSample:
        """Return the predictions of `run` for `output`, on the test rows whose outcome is observed or censored.

        The censoring weights depend on the main model's risks, so that all runs are evaluated with the same weights.
        """
        rows, column = self._get_test_rows(output), self.outputs.index(output)
        outcomes = self.evaluation.dataset.get_outcomes(output)[rows]
        return PredictionSample(rows, outcomes.condition_on(self.runs[0].risks[rows, column]), run.risks[rows, column])

    def partition_sample(self, sample: PredictionSample) -> list[SiteGroup]:
        """Return the site groups of `sample`, or none without `validation.site`."""
        return partition_by_site(self.evaluation, sample.rows, sample.outcomes)

    def estimate_binary_metrics(self, sample: PredictionSample, replicate_count: int | None = None) -> SampleEstimates:
        """Return the binary metrics of `sample`, with `replicate_count` bootstrap replicates or else the default."""
        return summarize_sites(
            compute_binary_metrics(sample.outcomes, sample.risks, replicate_count),
            self.partition_sample(sample),
            lambda group: compute_binary_metrics(group.outcomes, sample.risks[group.indices], replicate_count),
        )

    @abstractmethod
    def get_summary_sample(self, run: OutOfFoldPredictions, output: Output) -> PredictionSample:
        """Return the predictions of `run` for `output`, which is one of `summary_outputs`."""

    @abstractmethod
    def compute_difference(
        self, first: OutOfFoldPredictions, second: OutOfFoldPredictions, output: Output, metric: str = "auroc"
    ) -> Difference:
        """Return the paired difference `first` minus `second` in `metric`, for an `output` of `summary_outputs`."""

    @abstractmethod
    def iterate_checked_rows(self, metrics: pl.DataFrame) -> Iterator[tuple[str, MetricRow]]:
        """Yield the rows of `metrics` that are checked for leakage and miscalibration, each with a description."""

    def is_headline_row(self, row: MetricRow) -> bool:
        """Return whether `row` of `build_metrics` covers all test rows, rather than a subset."""
        return True

    def build_metrics(self, runs: list[OutOfFoldPredictions]) -> pl.DataFrame:
        """Return a row for each of `runs` and each output, with every metric and its 95% confidence interval."""
        return to_metric_frame(row for run in runs for row in self._iterate_metric_rows(run))

    def build_comparison(self, reference: OutOfFoldPredictions, runs: list[OutOfFoldPredictions]) -> pl.DataFrame:
        """Return a row for each of `runs` and each summary output, with its paired differences from `reference`."""
        rows = []
        for run, output in product(runs, self.summary_outputs):
            row = make_row_key(run, output) | self._compute_summary_columns(run, output)
            row |= {"seconds": run.seconds, "reference": reference.name}
            for metric in self.compared_metrics:
                row |= flatten_difference(metric, self.compute_difference(run, reference, output, metric))
            rows.append(row)
        return to_metric_frame(rows)

    def build_benchmarks(self, runs: list[OutOfFoldPredictions]) -> pl.DataFrame:
        """Compare the AUROC of each of `runs` with that of each existing score, on the rows that have the score."""
        dataset, rows = self.evaluation.dataset, []
        columns = {name: column.with_role("number") for name, column in dataset.study.benchmarks.items()}
        benchmark_scores = {
            name: dataset.get_column(column).to_numpy()
            for name, column in columns.items()
            if dataset.records.has_column(column)
        }
        for name, output, run in product(benchmark_scores, self.outputs, runs):
            sample = self.get_sample(run, output)
            scores = benchmark_scores[name][sample.rows]
            has_score = np.isfinite(scores)
            sample, scores = sample.take(has_score), scores[has_score]
            estimates = {
                "benchmark_auroc": self._estimate_auroc(sample, scores),
                "auroc": self._estimate_auroc(sample, sample.risks),
            }
            row = {"benchmark": name} | make_row_key(run, output) | count_outcomes(sample.outcomes)
            row |= flatten_estimates(estimates) | flatten_difference("auroc", self._compare_aurocs(sample, scores))
            rows.append(row | explain_missing_estimate(sample.outcomes, estimates["auroc"]))
        return to_metric_frame(rows)

    def build_sites(self, runs: list[OutOfFoldPredictions]) -> pl.DataFrame:
        """Return a row for each of `runs`, each summary output and each site group. Empty without `validation.site`."""
        rows = []
        for run, output in product(runs if self.evaluation.site is not None else [], self.summary_outputs):
            estimates = self._estimate_summary_output(run, output)
            for group, site_estimates in zip(estimates.groups, estimates.by_site, strict=True):
                row = {"site": group.name, "site_count": group.site_count} | make_row_key(run, output)
                row |= self.count_summary_outcomes(group.outcomes) | flatten_estimates(site_estimates)
                rows.append(row | explain_missing_estimate(group.outcomes, site_estimates["auroc"]))
        return to_metric_frame(rows)

    def count_summary_outcomes(self, outcomes: ObservedOutcomes) -> dict[str, int]:
        """Return the counts of `outcomes`, which are all or part of a summary sample."""
        return count_outcomes(outcomes)

    def build_predictions(self, run: OutOfFoldPredictions) -> pl.DataFrame:
        """Return the held-out predictions of `run` with their `fold`, and `observed`, which is null if censored."""
        dataset, rows = self.evaluation.dataset, self.evaluation.test_rows
        observed_columns = []
        for output in self.outputs:
            outcomes = dataset.get_outcomes(output)[rows]
            is_unobserved = outcomes.is_censored | (outcomes.status == Status.UNKNOWN)
            observed_columns.append(np.where(is_unobserved, np.nan, outcomes.event))
        observed = np.column_stack(observed_columns)
        fold = np.broadcast_to(self.evaluation.fold[rows, None], observed.shape)
        frame = dataset.cohort.rows[rows].with_columns(note=pl.lit(None, pl.String))
        scores = build_score_table(dataset.task, dataset.records, frame, run.risks[rows], fold=fold, observed=observed)
        return scores.with_columns(pl.col("observed").cast(pl.Int8))

    def _build_naive_baselines(self) -> list[OutOfFoldPredictions]:
        return []

    @abstractmethod
    def _iterate_metric_rows(self, run: OutOfFoldPredictions) -> Iterator[MetricRow]: ...

    @abstractmethod
    def _compute_summary_columns(self, run: OutOfFoldPredictions, output: Output) -> MetricRow:
        """Return the counts and estimates of a row of `build_comparison`."""

    @abstractmethod
    def _estimate_summary_output(self, run: OutOfFoldPredictions, output: Output) -> SampleEstimates:
        """Return the metrics on `get_summary_sample(run, output)`."""

    def _estimate_auroc(self, sample: PredictionSample, scores: np.ndarray) -> Estimate:
        estimates = summarize_sites(
            {"auroc": compute_auroc(sample.outcomes, scores)},
            self.partition_sample(sample),
            lambda group: {"auroc": compute_auroc(group.outcomes, scores[group.indices])},
        )
        return estimates.summary["auroc"]

    def _compare_aurocs(self, sample: PredictionSample, scores: np.ndarray) -> Difference:
        """Return the AUROC of `sample` minus that of `scores` on the same rows."""
        if len(groups := self.partition_sample(sample)) < 2:
            return compute_auroc_difference(sample.outcomes, sample.risks, scores)
        differences = [
            compute_auroc_difference(group.outcomes, sample.risks[group.indices], scores[group.indices])
            for group in groups
        ]
        return pool_differences(differences, groups)

    def _get_test_rows(self, output: Output) -> np.ndarray:
        is_known = self.evaluation.dataset.get_outcomes(output).status != Status.UNKNOWN
        return np.flatnonzero((self.evaluation.fold >= 0) & is_known)

    def _get_test_outcomes(self, output: Output) -> ObservedOutcomes:
        return self.evaluation.dataset.get_outcomes(output)[self._get_test_rows(output)]


def make_row_key(run: OutOfFoldPredictions, output: Output) -> MetricRow:
    """Return the columns that identify the row of `run` and `output`."""
    return {"model": run.name, "outcome": output.outcome, "horizon": output.horizon}
