"""The metric tables of the diagnoses task."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import cast, override

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort, Status
from chartcast.metrics.censoring import ObservedOutcomes, count_persons
from chartcast.metrics.confidence_intervals import Difference, Estimate
from chartcast.metrics.multilabel import TOP_K_METRICS, compute_multilabel_metrics
from chartcast.tasks import DiagnosesTask, Output
from chartcast.workflow.baselines import build_naive_baselines
from chartcast.workflow.evaluation import OutOfFoldPredictions
from chartcast.workflow.metric_tables.base import MetricTables, PredictionSample, make_row_key
from chartcast.workflow.metric_tables.rows import MetricRow, count_outcomes, explain_missing_estimate, flatten_estimates
from chartcast.workflow.sites import SampleEstimates, summarize_sites

ALL_LABELS = Output("all labels", None)
"""The output of the rows that pool all labels."""
VISIT_SUBSETS = ("all", "last")
DIAGNOSIS_SUBSETS = ("all", "new", "repeated")
_LABEL_REPLICATE_COUNT = 200


class DiagnosesMetricTables(MetricTables):
    """Multilabel metrics, then binary metrics for each label, with two naive baselines.

    Rows have two more columns: `visits` is one of `VISIT_SUBSETS`, and `diagnoses` one of `DIAGNOSIS_SUBSETS`. Paired
    differences use each patient's last visit, and curves and subgroup metrics use all visits.
    """

    compared_metrics = ("auroc", *TOP_K_METRICS)

    @property
    def top_k(self) -> int:
        """The number of labels for each visit that precision, recall and F1 count as predicted."""
        return cast(DiagnosesTask, self.evaluation.dataset.task).config.top

    @property
    @override
    def summary_outputs(self) -> list[Output]:
        return [ALL_LABELS]

    @property
    @override
    def uses_delong(self) -> bool:
        return False

    @override
    def get_summary_sample(self, run: OutOfFoldPredictions, output: Output) -> PredictionSample:
        return self._get_pair_sample(run, *self._select_subset("all", "all"))

    @override
    def count_summary_outcomes(self, outcomes: ObservedOutcomes) -> dict[str, int]:
        return count_outcomes(outcomes) | {"rows": len(outcomes) // len(self.outputs)}

    @override
    def compute_difference(
        self, first: OutOfFoldPredictions, second: OutOfFoldPredictions, output: Output, metric: str = "auroc"
    ) -> Difference:
        return self._estimate_all_labels(first, "last").subtract(self._estimate_all_labels(second, "last"), metric)

    def compute_baseline_difference(self, run: OutOfFoldPredictions) -> Difference:
        """Return the micro-averaged AUROC of `run` over all visits, minus that of the better naive baseline."""
        baselines = [self._estimate_all_labels(other) for other in self.runs if other.kind.is_baseline]
        best_baseline = max(baselines, key=lambda estimates: estimates.summary["auroc"].value)
        return self._estimate_all_labels(run).subtract(best_baseline, "auroc")

    @override
    def iterate_checked_rows(self, metrics: pl.DataFrame) -> Iterator[tuple[str, MetricRow]]:
        for row in metrics.iter_rows(named=True):
            if row["visits"] == "all":
                subset = "" if row["diagnoses"] == "all" else f" ({row['diagnoses']} diagnoses)"
                yield row["outcome"] + subset, row

    @override
    def is_headline_row(self, row: MetricRow) -> bool:
        return row["visits"] == row["diagnoses"] == "all"

    @override
    def _build_naive_baselines(self) -> list[OutOfFoldPredictions]:
        return build_naive_baselines(self.evaluation)

    @override
    def _iterate_metric_rows(self, run: OutOfFoldPredictions) -> Iterator[MetricRow]:
        for visits, diagnoses in product(VISIT_SUBSETS, DIAGNOSIS_SUBSETS):
            key = make_row_key(run, ALL_LABELS) | {"visits": visits, "diagnoses": diagnoses}
            yield key | self._compute_pooled_columns(run, visits, diagnoses)
        for output, visits in product(self.outputs, VISIT_SUBSETS):
            key = make_row_key(run, output) | {"visits": visits, "diagnoses": "all"}
            yield key | self._compute_label_columns(run, output, visits)

    @override
    def _compute_summary_columns(self, run: OutOfFoldPredictions, output: Output) -> MetricRow:
        return self._compute_pooled_columns(run, "last", "all")

    @override
    def _estimate_summary_output(self, run: OutOfFoldPredictions, output: Output) -> SampleEstimates:
        return self._estimate_all_labels(run)

    def _compute_pooled_columns(self, run: OutOfFoldPredictions, visits: str, diagnoses: str) -> MetricRow:
        rows, mask = self._select_subset(visits, diagnoses)
        outcomes = self._get_pair_sample(run, rows, mask).outcomes
        estimates = self._estimate_all_labels(run, visits, diagnoses).summary
        person_count = count_persons(self.evaluation.dataset.cohort["group"][rows])
        counts = count_outcomes(outcomes) | {"patients": person_count, "rows": len(rows)}
        return counts | flatten_estimates(estimates) | explain_missing_estimate(outcomes, estimates["auroc"])

    def _compute_label_columns(self, run: OutOfFoldPredictions, output: Output, visits: str) -> MetricRow:
        sample = self.get_sample(run, output)
        sample = sample.take(np.isin(sample.rows, self._select_visits(sample.rows, visits)))
        if (key := (run.name, output, visits)) not in self._estimate_cache:
            # For one label, only a naive baseline's point estimates are shown. They need intervals only for pooling.
            replicate_count = 0 if run.kind.is_baseline and not self.has_site_summary else _LABEL_REPLICATE_COUNT
            self._estimate_cache[key] = self.estimate_binary_metrics(sample, replicate_count)
        estimates = self._estimate_cache[key].summary
        note = explain_missing_estimate(sample.outcomes, estimates["auroc"])
        return count_outcomes(sample.outcomes) | flatten_estimates(estimates) | note

    def _estimate_all_labels(
        self, run: OutOfFoldPredictions, visits: str = "all", diagnoses: str = "all"
    ) -> SampleEstimates:
        """Return the multilabel metrics by column name, in which `auroc` and `auprc` are the micro averages."""
        if (key := (run.name, visits, diagnoses)) in self._estimate_cache:
            return self._estimate_cache[key]
        dataset, (rows, mask) = self.evaluation.dataset, self._select_subset(visits, diagnoses)

        def compute_metrics(index: np.ndarray) -> dict[str, Estimate]:
            selected = rows[index]
            labels = dataset.cohort.outcomes.status[selected] == Status.EVENT
            outcomes = dataset.get_outcomes(self.outputs[0])[selected]
            estimates = compute_multilabel_metrics(
                labels, run.risks[selected], outcomes.person, self.top_k, mask[index], outcomes.weight
            )
            return {name.removeprefix("micro_"): estimate for name, estimate in estimates.items()}

        groups, pair_rows = [], np.empty(0, np.int64)
        if self.evaluation.site is not None:
            groups, pair_rows = self.partition_sample(self._get_pair_sample(run, rows, mask)), np.nonzero(mask)[0]
        self._estimate_cache[key] = summarize_sites(
            compute_metrics(np.arange(len(rows))),
            groups,
            lambda group: compute_metrics(np.unique(pair_rows[group.indices])),
        )
        return self._estimate_cache[key]

    def _get_pair_sample(self, run: OutOfFoldPredictions, rows: np.ndarray, mask: np.ndarray) -> PredictionSample:
        """Return each (visit, label) pair of `rows` that is in `mask` as one prediction, as in a micro average."""
        dataset, pair_rows = self.evaluation.dataset, np.repeat(rows, mask.sum(axis=1))
        outcomes = dataset.get_outcomes(self.outputs[0])[pair_rows]
        outcomes = replace(outcomes, status=dataset.cohort.outcomes.status[rows][mask])
        return PredictionSample(pair_rows, outcomes, run.risks[rows][mask])

    def _select_visits(self, rows: np.ndarray, visits: str) -> np.ndarray:
        if visits == "all":
            return rows
        return rows[self.evaluation.dataset.cohort.rows["group"].gather(rows).is_last_distinct().to_numpy()]

    def _select_subset(self, visits: str, diagnoses: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices, and the mask of the (visit, label) pairs in the subset."""
        rows = self._select_visits(self.evaluation.test_rows, visits)
        if diagnoses == "all":
            return rows, np.ones((len(rows), len(self.outputs)), bool)
        return rows, _flag_earlier_labels(self.evaluation.dataset.cohort)[rows] == (diagnoses == "repeated")


def _flag_earlier_labels(cohort: Cohort) -> np.ndarray:
    """Return whether the patient had each label at any earlier visit, shape (row_count, label_count)."""
    assert cohort.visits
    labels, position = cohort.visits.labels, cohort["position"]
    cumulative_counts = np.cumsum(np.vstack([np.zeros_like(labels[:1]), labels == Status.EVENT]), axis=0)
    return cumulative_counts[position] > cumulative_counts[position - cohort.visits.number[position]]
