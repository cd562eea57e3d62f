"""Scoring of one export by one model: risks, the score table, explanations and diagnostics."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort
from chartcast.core.diagnostics import Diagnostic, Severity
from chartcast.core.errors import ModelError
from chartcast.core.features import Features, FeatureSet
from chartcast.core.glm import sigmoid
from chartcast.core.reason_codes import Code
from chartcast.core.records import ReadSchema, Records
from chartcast.core.time import DAY
from chartcast.features.cohort_statistics import CohortStatistics, Snapshot, take_snapshot
from chartcast.models.attribution import Attribution, BackgroundMeans
from chartcast.predictor.drift_checks import build_row_notes, diagnose_drift
from chartcast.predictor.ensemble import Ensemble
from chartcast.predictor.explanations import build_reason_columns
from chartcast.predictor.explanations.contributions import compute_contributions
from chartcast.predictor.explanations.feature_groups import FeatureGroups
from chartcast.predictor.explanations.value_formatting import ValueFormatter
from chartcast.tasks import Selection, Task
from chartcast.tasks.attrition import format_not_at_risk_column


@dataclass(frozen=True, kw_only=True, repr=False)
class ScoringRun:
    """The results for one export. Each is computed on first use.

    Attributes:
        task: The prediction task.
        ensemble: The fitted ensemble.
        statistics: Quantiles and coverage of the training cohort.
        backgrounds: Mean training features of each feature set.
        feature_groups: The feature groups of `ensemble`.
        read_schema: The parsing rules, units and code descriptions of training.
        records: The parsed export.
        selection: All candidate prediction times, with the exclusion reason of those that are not scored.
        cohort: The candidates that are scored.
        has_time_override: Whether the caller gave the prediction time with `at`.
        study_diagnostics: Warnings about the study that the export was read with.
    """

    task: Task
    ensemble: Ensemble
    statistics: CohortStatistics
    backgrounds: dict[FeatureSet, BackgroundMeans]
    feature_groups: FeatureGroups
    read_schema: ReadSchema
    records: Records
    selection: Selection
    cohort: Cohort
    has_time_override: bool
    study_diagnostics: list[Diagnostic] = field(default_factory=list)

    @cached_property
    def features(self) -> dict[FeatureSet, Features]:
        """The features of the whole cohort for each feature set."""
        return self.ensemble.build_features(self.cohort)

    @cached_property
    def risks(self) -> np.ndarray:
        """The risks of the cohort, shape (row_count, output_count)."""
        if not len(self.cohort):
            return np.empty((0, len(self.task.outputs)))
        return predict_risks(self.ensemble, self.task, self.cohort)

    @cached_property
    def snapshot(self) -> Snapshot:
        """The latest value of each variable at each row of the cohort."""
        return take_snapshot(self.cohort, self.statistics.vocabulary)

    @cached_property
    def value_formatter(self) -> ValueFormatter:
        """The formatter of the cohort's recorded values."""
        return ValueFormatter(self.cohort, self.feature_groups, self.statistics, self.read_schema)

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Rejected rows and data drift. Among one patient's few rows, a single rejected row can change the risk."""
        diagnostics = [*self.study_diagnostics, *self.records.list_diagnostics(Severity.WARNING)]
        if len(self.cohort):
            diagnostics += diagnose_drift(self.statistics, self.cohort, self.snapshot)
        return diagnostics

    def build_scores(self, reason_count: int = 0) -> pl.DataFrame:
        """Return the score table of all candidates, with up to `reason_count` reasons for each risk."""
        candidates, scored_indices = self.selection.frame, self.cohort["candidate"]
        risks = np.full((candidates.height, self.risks.shape[1]), np.nan)
        risks[scored_indices] = self.risks
        common_note = self.task.time_override_note if self.has_time_override else None
        notes = np.full(candidates.height, None)
        notes[scored_indices] = build_row_notes(self.statistics, self.cohort, self.snapshot, common_note)
        candidates = candidates.hstack([pl.Series("note", notes.tolist(), pl.String)])
        scores = build_score_table(self.task, self.records, candidates, risks)
        if not reason_count:
            return scores
        # The reason columns cover only the cohort, while the score table also has the excluded candidates.
        reason_columns = build_reason_columns(self._attribute_rows, self.risks, self.value_formatter, reason_count)
        reason_indices = np.zeros(risks.shape, np.int64)
        reason_indices[scored_indices] = np.arange(self.risks.size).reshape(self.risks.shape)
        gather_indices = pl.Series(reason_indices.ravel()).set(scores["risk"].is_null(), None)
        return scores.hstack(reason_columns.select(pl.all().gather(gather_indices)))

    def _attribute_rows(self, rows: np.ndarray) -> Attribution:
        batch = {feature_set: features[rows] for feature_set, features in self.features.items()}
        group_indices = self.feature_groups.group_indices
        return compute_contributions(self.ensemble, self.task, batch, self.backgrounds, group_indices)


def predict_risks(ensemble: Ensemble, task: Task, rows: Cohort | dict[FeatureSet, Features]) -> np.ndarray:
    """Predict calibrated risks.

    Args:
        ensemble: Gives the logits of the targets.
        task: Converts the probabilities of the targets to risks.
        rows: A cohort, or its prebuilt features.

    Returns:
        Risks of shape (row_count, output_count).

    Raises:
        ModelError: If a risk is not finite.
    """
    logits = ensemble.predict_cohort_logits(rows) if isinstance(rows, Cohort) else ensemble.predict_logits(rows)
    risks = task.compute_risks(sigmoid(logits))
    if not np.isfinite(risks).all():
        message = "The model predicted a risk that is NaN or infinite, so no scores were produced. Retrain it."
        raise ModelError(message, code=Code.INVALID_PREDICTION)
    return risks


def build_score_table(
    task: Task, records: Records, rows: pl.DataFrame, risks: np.ndarray, **extra_columns: np.ndarray
) -> pl.DataFrame:
    """Build the score table in long format.

    Args:
        task: Names the outcome and the horizon of each output.
        records: Gives the patient ids and the time axis.
        rows: Rows of a `Selection` frame, with an additional `note` column.
        risks: Shape (row_count, output_count), NaN where a row is not scored.
        **extra_columns: Further columns by name, each of shape (row_count, output_count).

    Returns:
        One row for each of `rows` and each output, with `patient`, `predict_at`, `outcome`, `horizon`, `risk` and
        `note`. The risk is null where the patient is not at risk of the outcome.
    """
    outcomes, horizons = (pl.Series(names, dtype=pl.String) for names in zip(*task.outputs, strict=True))
    row_index, output_index = np.divmod(np.arange(risks.size), len(outcomes))
    not_at_risk_note = pl.lit(None, pl.String)
    if format_not_at_risk_column(outcomes[0]) in rows.columns:
        notes_by_output = pl.concat([rows[format_not_at_risk_column(outcome)] for outcome in outcomes])
        not_at_risk_note = pl.lit(notes_by_output[output_index * rows.height + row_index])
    predict_at, patient_ids = _format_prediction_time(records.read_schema), records.patients["id"][rows["patient"]]
    repeated_rows = rows.select("excluded", "note", predict_at=predict_at, id=patient_ids)[row_index]
    return repeated_rows.select(
        patient="id",
        predict_at="predict_at",
        outcome=outcomes[output_index],
        horizon=horizons[output_index],
        risk=pl.when(not_at_risk_note.is_null()).then(pl.Series(risks.ravel(), nan_to_null=True)),
        note=pl.coalesce("excluded", not_at_risk_note, "note"),
        **{name: pl.Series(values.ravel(), nan_to_null=True) for name, values in extra_columns.items()},
    )


def _format_prediction_time(read_schema: ReadSchema) -> pl.Expr:
    """Return ISO 8601 text for dates, days for offsets, and the visit number for an ordinal time axis."""
    prediction_time = pl.col("predict_at")
    if read_schema.time_axis == "dates":
        iso_format = "%Y-%m-%dT%H:%M:%S%.f" + ("Z" if read_schema.time_zone else "")
        return prediction_time.cast(pl.Datetime("us")).dt.to_string(iso_format)
    return pl.col("visit") if read_schema.time_axis == "order" else prediction_time / DAY
