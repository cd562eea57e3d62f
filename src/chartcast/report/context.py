"""The results that a report presents."""

from dataclasses import dataclass

import polars as pl

from chartcast.core.diagnostics import Diagnostic
from chartcast.core.study import Study
from chartcast.predictor import Predictor
from chartcast.workflow.audit import Audit
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions
from chartcast.workflow.metric_tables import MetricTables
from chartcast.workflow.paper_experiments import Suite


@dataclass(frozen=True, repr=False)
class ReportContext:
    """The inputs of a report. The frames of metrics are suppressed. Everything else is exact.

    Attributes:
        tables: The evaluation and its metrics.
        reported_runs: The main model, followed by its recalibration and its baselines, if any.
        metrics: The metrics of `reported_runs`. Empty without validation.
        benchmarks: Comparisons with existing scores.
        sites: The main model's metrics at each site. Empty without `validation.site`.
        audit: The data quality checks.
        diagnostics: All warnings, limitations and notes, in display order.
        predictor: The trained or validated model. None in a comparison.
        comparison: The metrics of all models in a comparison.
        suite: The paper's experiment, if a comparison ran one.
        drift: The data drift, in an external validation.
    """

    tables: MetricTables
    reported_runs: list[OutOfFoldPredictions]
    metrics: pl.DataFrame
    benchmarks: pl.DataFrame
    sites: pl.DataFrame
    audit: Audit
    diagnostics: list[Diagnostic]
    predictor: Predictor | None = None
    comparison: pl.DataFrame | None = None
    suite: Suite | None = None
    drift: pl.DataFrame | None = None

    @property
    def evaluation(self) -> Evaluation:
        """The out-of-fold predictions."""
        return self.tables.evaluation

    @property
    def dataset(self) -> Dataset:
        """The data and the cohort."""
        return self.evaluation.dataset

    @property
    def study(self) -> Study:
        """The study."""
        return self.dataset.study

    @property
    def main_run(self) -> OutOfFoldPredictions:
        """The model that the report describes in full."""
        return self.evaluation.runs[0]

    @property
    def is_saved_model(self) -> bool:
        """Whether a saved model was validated, so that no model was trained on this data."""
        return self.drift is not None

    @property
    def is_weighted(self) -> bool:
        """Whether the rows have sampling weights."""
        return "weight" in self.dataset.cohort.rows

    @property
    def test_patients(self) -> str:
        """The patients on whom performance was measured, as a phrase. It says "held-out" only where that is known."""
        if self.is_saved_model and not self.evaluation.scheme.is_external:
            return "patients who may have been in the training data"
        return "held-out patients"

    def describe_variable(self, name: str) -> str:
        """Return the variable `name` with its description from the code dictionary, if it has one."""
        return self.dataset.records.read_schema.describe_variable(name)
