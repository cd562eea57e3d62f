"""The results of the public functions, and the files that they are saved as."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, override

import polars as pl

from chartcast.core.diagnostic_table import build_diagnostic_table
from chartcast.core.diagnostics import Diagnostic, Severity, log_diagnostics
from chartcast.core.storage.atomic_write import RESULT_ENTRIES, write_directory_atomically, write_table
from chartcast.core.storage.input_paths import InputPaths
from chartcast.predictor import Predictor
from chartcast.report.context import ReportContext
from chartcast.report.formatting import format_auroc_lines
from chartcast.report.suppression import PUBLIC, format_count, suppress_small_cells
from chartcast.workflow.audit import Audit
from chartcast.workflow.checkpoints import Checkpoints
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions
from chartcast.workflow.fingerprints import save_fingerprints
from chartcast.workflow.limitations import list_limitations
from chartcast.workflow.metric_tables import MetricTables
from chartcast.workflow.paper_experiments import Suite

_MAX_REPR_ROWS = 4
_HEADLINE_COLUMNS = (
    "outcome",
    "horizon",
    "patients",
    "auroc",
    "auroc_low",
    "auroc_high",
    "brier",
    "calibration_slope",
)


@dataclass(frozen=True, repr=False)
class _BaseResult:
    """The tables that every result has. Each is computed on first use, and its counts are exact."""

    _tables: MetricTables
    _data_diagnostics: list[Diagnostic]
    _inputs: InputPaths = field(default_factory=InputPaths, kw_only=True)

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """The performance on held-out patients, with a row for each model, outcome and horizon.

        Without validation the frame is empty. The columns are:

        - Keys: `model`, `outcome` and `horizon`, which is null for a label.
        - Counts, without sampling weights: `patients`, `rows` (prediction times), distinct `events`, and `event_rows`,
          the rows that have an event within the horizon. `patients_with` have such a row, `patients_without` have none
          and are not censored, and `patients_with_non_event_row` have any uncensored row without the event.
        - Metrics: `auroc`, `auprc`, `brier`, `mean_risk`, `observed_risk`, `observed_to_expected`,
          `calibration_intercept` and `calibration_slope`. Each has a 95% confidence interval in `NAME_low` and
          `NAME_high`. Under censoring they use inverse probability of censoring weights (IPCW).
        - `note`: why the metrics are null, if they are.

        With `validation.site`, the metrics other than `mean_risk` and `observed_risk` are random-effects summaries of
        the rows of `sites`. The column `sites` counts those rows, and `auroc_prediction_low` and
        `auroc_prediction_high` are the 95% prediction interval for a new site.

        The diagnoses task has two more keys: `visits` ("all" or "last") and `diagnoses` ("all", "new" or "repeated").
        Its first rows have the outcome "all labels". There `auroc` and `auprc` are micro averages, and the other
        metrics are `macro_auroc`, `macro_auprc`, and the `precision`, `recall` and `f1` of each visit's top labels.
        """
        return self._tables.build_metrics(self._runs if self._evaluation.is_validated else [])

    @cached_property
    def sites(self) -> pl.DataFrame:
        """The performance at each site, with a row for each model, outcome, horizon and site.

        Without `validation.site` or without validation the frame is empty. The columns are `site`, `site_count` and
        those of `metrics`. Sites with fewer than 11 patients in an outcome class are merged within each fold, and
        `site_count` is the number of sites in a row. The diagnoses task has only the rows over all labels and visits.
        """
        return self._tables.build_sites(self._runs if self._evaluation.is_validated else [])

    @cached_property
    def predictions(self) -> pl.DataFrame:
        """The held-out predictions, with a row for each patient, prediction time, outcome and horizon.

        The columns are those of `Predictor.predict` (`patient`, `predict_at`, `outcome`, `horizon`, `risk` and `note`),
        the `fold` that tested the row, from 0, and `observed`: 1, 0, or null if the outcome is censored or unknown.
        """
        return self._tables.build_predictions(self._runs[0])

    @property
    def attrition(self) -> pl.DataFrame:
        """The selection of the cohort, with a row for all candidates and then one for each exclusion.

        The columns are the `reason` as text, the number of `rows` excluded, `rows_left`, `patients_left`, and the
        reason's stable `code`, which is null in the first row.
        """
        return pl.DataFrame(self._evaluation.dataset.attrition, orient="row")

    @cached_property
    def benchmarks(self) -> pl.DataFrame:
        """Paired comparisons with the existing scores under the study's `[benchmarks]`, on the rows that have each.

        Without benchmarks or without validation the frame is empty. The columns are:

        - Keys: `benchmark`, `model`, `outcome` and `horizon`.
        - Counts: as in `metrics`.
        - Metrics: `benchmark_auroc`, the model's `auroc`, and `auroc_difference` (model minus benchmark), each with
          `NAME_low` and `NAME_high`, and the two-sided p-value `auroc_p`.
        - `note`: why the metrics are null, if they are.
        """
        return self._tables.build_benchmarks(self._runs if self._evaluation.is_validated else [])

    @cached_property
    def diagnostics(self) -> pl.DataFrame:
        """The warnings, then the limitations, then the notes. The report and metrics.json have the same list.

        The columns are the stable `code`, `severity` ("warning", "limitation" or "info"), `message`, the location
        (`table`, `column` and `row`), the study `key` that resolves it, the `reason` why rows were rejected or
        reinterpreted, and the message's `counts` as a list of `name` and `value`.
        """
        return build_diagnostic_table(self._diagnostics)

    def save(self, directory: str | Path, *, force: bool = False) -> None:
        """Write the result. An earlier result stays intact until the new one is complete.

        The files are report.html, metrics.json, tables/ and figures/, all with small-cell suppression, and, if the
        model was validated, private/predictions.csv, which holds patient ids. Training and recalibration add
        model.chartcast, and a comparison adds comparison.csv.

        Args:
            directory: The output directory. It is created if necessary.
            force: Whether to replace an earlier result, including its model file.

        Raises:
            ChartcastError: `directory` holds an earlier result and `force` is false, holds other files under a
                result's names, or cannot be written.
        """
        from chartcast.report.writer import write_report

        summary = {
            "model": self._runs[0].name,
            "validation": self._tables.design_description,
            "metrics": suppress_small_cells(self.metrics).to_dicts(),
            "sites": suppress_small_cells(self.sites).to_dicts(),
            "benchmarks": suppress_small_cells(self.benchmarks).to_dicts(),
            "diagnostics": [diagnostic.to_dict(PUBLIC) for diagnostic in self._diagnostics],
        }
        self._inputs.check_output_directory(Path(directory), RESULT_ENTRIES)
        with write_directory_atomically(Path(directory), RESULT_ENTRIES, force) as temp_directory:
            self._write_extra_files(temp_directory)
            if self._evaluation.is_validated:
                (temp_directory / "private").mkdir(mode=0o700, exist_ok=True)
                write_table(self.predictions, temp_directory / "private" / "predictions.csv", private=True)
            (temp_directory / "metrics.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
            write_report(self._build_report_context(), temp_directory)

    def __repr__(self) -> str:
        """Summarize the result in a few lines, with no patient and no exact count, because notebooks are shared."""
        patient_count = format_count(self._evaluation.dataset.person_count)
        title = f"{type(self).__name__}: {self._runs[0].name}, {patient_count} patients"
        lines = format_auroc_lines(suppress_small_cells(self.metrics))
        if len(lines) > _MAX_REPR_ROWS:
            lines = [*lines[:_MAX_REPR_ROWS], f"and {len(lines) - _MAX_REPR_ROWS} more rows in .metrics"]
        return "\n  ".join([title, self._tables.design_description, *lines])

    @property
    def _evaluation(self) -> Evaluation:
        return self._tables.evaluation

    @property
    def _runs(self) -> list[OutOfFoldPredictions]:
        """The runs of the requested models, without baselines and ablations."""
        return self._evaluation.runs

    @property
    def _baseline_runs(self) -> list[OutOfFoldPredictions]:
        return [run for run in self._tables.runs if run.kind.is_baseline]

    @property
    def _reported_runs(self) -> list[OutOfFoldPredictions]:
        """The runs in the report's performance sections."""
        return [*self._runs, *self._baseline_runs]

    @cached_property
    def _reported_metrics(self) -> pl.DataFrame:
        """The suppressed metrics of `_reported_runs`."""
        runs = self._reported_runs if self._evaluation.is_validated else []
        return suppress_small_cells(self._tables.build_metrics(runs))

    @cached_property
    def _reported_sites(self) -> pl.DataFrame:
        """The suppressed metrics of the main model at each site."""
        return suppress_small_cells(self._tables.build_sites(self._runs[:1] if self._evaluation.is_validated else []))

    @cached_property
    def _audit(self) -> Audit:
        return Audit(self._evaluation.dataset)

    @cached_property
    def _diagnostics(self) -> list[Diagnostic]:
        """All diagnostics, by severity. Those that need the audit or the metrics are logged on first use."""
        metrics = self._reported_metrics
        main_metrics = metrics.filter(model=self._runs[0].name) if self._evaluation.is_validated else metrics
        deferred = [*self._audit.diagnose_inputs(), *list_limitations(self._tables, main_metrics, self._reported_sites)]
        log_diagnostics(deferred)
        diagnostics = [*self._data_diagnostics, *self._evaluation.diagnostics, *deferred]
        return sorted(diagnostics, key=lambda diagnostic: list(Severity).index(diagnostic.severity))

    def _build_headline(self, run: OutOfFoldPredictions, description: str) -> dict[str, Any]:
        """Return the validation summary of `run` that a model file stores."""
        rows = [
            {column: row.get(column) for column in _HEADLINE_COLUMNS}
            for row in suppress_small_cells(self.metrics).iter_rows(named=True)
            if row["model"] == run.name and self._tables.is_headline_row(row)
        ]
        return {"design": description, "metrics": rows}

    def _build_report_context(self) -> ReportContext:
        return ReportContext(
            self._tables,
            self._reported_runs,
            self._reported_metrics,
            suppress_small_cells(self.benchmarks),
            self._reported_sites,
            self._audit,
            self._diagnostics,
        )

    def _write_extra_files(self, directory: Path) -> None:
        """Write the files that only this kind of result has."""


@dataclass(frozen=True, repr=False)
class TrainResult(_BaseResult):
    """The result of `train`. Its frames have exact counts; `save` applies small-cell suppression.

    Attributes:
        predictor: The model, fitted on all training patients.
        metrics: Its performance on held-out patients. The baselines appear only in the report.
        predictions: Its held-out predictions.
        sites: Its performance at each site.
        benchmarks: Its comparison with existing scores.
        attrition: The selection of the cohort.
        diagnostics: All warnings, limitations and notes.
    """

    _predictor: Predictor

    @cached_property
    def predictor(self) -> Predictor:
        """The model fitted on all training patients, with a summary of its validation."""
        headline = self._build_headline(self._runs[0], self._tables.design_description)
        return replace(self._predictor, validation=headline)

    @property
    @override
    def _runs(self) -> list[OutOfFoldPredictions]:
        return self._evaluation.runs[:1]

    @override
    def _build_report_context(self) -> ReportContext:
        return replace(super()._build_report_context(), predictor=self.predictor)

    @override
    def _write_extra_files(self, directory: Path) -> None:
        self.predictor.save(directory / "model.chartcast")
        save_fingerprints(self.predictor, directory)


@dataclass(frozen=True, repr=False)
class ComparisonResult(_BaseResult):
    """The result of `compare`. Its frames have exact counts; `save` applies small-cell suppression.

    Attributes:
        metrics: Each model's performance, and its paired differences from the first model.
        table: The rows of `metrics` for the first outcome and horizon.
        predictions: Each model's held-out predictions.
        sites: Each model's performance at each site.
        benchmarks: Each model's comparison with existing scores.
        attrition: The selection of the cohort.
        diagnostics: All warnings, limitations and notes.
    """

    _suite: Suite | None
    _checkpoints: Checkpoints | None

    @cached_property
    @override
    def metrics(self) -> pl.DataFrame:
        """The performance on held-out patients, with a row for each model, outcome and horizon.

        The columns are the keys, counts and metrics of `TrainResult.metrics`, followed by:

        - `seconds`: the time spent fitting and predicting in all folds, without feature extraction.
        - `reference`: the name of the first model.
        - Paired differences from it in `auroc`, `auprc` and `brier`: `NAME_difference`, `NAME_difference_low`,
          `NAME_difference_high` and the two-sided p-value `NAME_p`, which is not adjusted for multiple comparisons.

        The diagnoses task has one row for each model and naive baseline, over all labels at each patient's last visit,
        and no `visits` or `diagnoses` column. Its differences are in `auroc`, `precision`, `recall` and `f1`.
        """
        return self._tables.build_comparison(self._runs[0], self._tables.runs)

    @cached_property
    def table(self) -> pl.DataFrame:
        """One row of `metrics` for each model: that of the first outcome and horizon."""
        return self.metrics.unique("model", keep="first", maintain_order=True)

    @cached_property
    @override
    def predictions(self) -> pl.DataFrame:
        """Every model's held-out predictions: the columns of `TrainResult.predictions`, followed by `model`."""
        return pl.concat(self._tables.build_predictions(run).with_columns(model=pl.lit(run.name)) for run in self._runs)

    @override
    def save(self, directory: str | Path, *, force: bool = False) -> None:
        super().save(directory, force=force)
        if self._checkpoints:
            self._checkpoints.clear()

    @property
    @override
    def _reported_runs(self) -> list[OutOfFoldPredictions]:
        return [self._runs[0], *self._baseline_runs]

    @override
    def _build_report_context(self) -> ReportContext:
        return replace(
            super()._build_report_context(), comparison=suppress_small_cells(self.metrics), suite=self._suite
        )

    @override
    def _write_extra_files(self, directory: Path) -> None:
        write_table(suppress_small_cells(self.table), directory / "comparison.csv")


@dataclass(frozen=True, repr=False)
class ExternalValidationResult(_BaseResult):
    """The result of `validate`. Its frames have exact counts; `save` applies small-cell suppression.

    Attributes:
        metrics: The model's performance on the external data. With recalibration, further rows give the
            cross-validated performance of the model "NAME, recalibrated".
        predictions: The predictions of the original model. `fold` is always 0.
        sites: The performance at each site.
        benchmarks: The comparison with existing scores.
        attrition: The selection of the external cohort.
        diagnostics: All warnings, limitations and notes, including those about data drift.
        shift: The data drift, with a row for each input, the most changed first. The columns are `variable`, the
            fraction of persons who have it (`share_in_training`, `share_here`), its median (`median_in_training`,
            `median_here`), and `shift`, the larger of the standardized differences in those two.
        recalibrated: The recalibrated model, or None if `recalibrate` was false.
    """

    _predictor: Predictor
    shift: pl.DataFrame
    _recalibrated: Predictor | None

    @cached_property
    def recalibrated(self) -> Predictor | None:
        """The model recalibrated on all external patients, or None if `recalibrate` was false."""
        if self._recalibrated is None:
            return None
        headline = self._build_headline(self._runs[-1], "Cross-validation of a recalibration on other data")
        return replace(self._recalibrated, validation=headline)

    @override
    def _build_report_context(self) -> ReportContext:
        return replace(super()._build_report_context(), predictor=self._predictor, drift=self.shift)

    @override
    def _write_extra_files(self, directory: Path) -> None:
        if self.recalibrated:
            self.recalibrated.save(directory / "model.chartcast")
            save_fingerprints(self.recalibrated, directory)
