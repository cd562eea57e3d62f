"""External validation of a saved model, and its recalibration on the external data."""

import time
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Diagnostic, Parameter
from chartcast.core.effective_weights import apply_effective_weights
from chartcast.core.errors import ParameterError
from chartcast.core.glm import sigmoid
from chartcast.core.reason_codes import Code
from chartcast.core.records import ReadSchema
from chartcast.core.splits import assign_folds
from chartcast.core.study import Study
from chartcast.features import CohortStatistics
from chartcast.features.cohort_statistics import take_snapshot
from chartcast.predictor import Predictor
from chartcast.predictor.calibration import EXTERNAL_PRIOR_SD, MIN_EVENTS, Calibration
from chartcast.predictor.drift_checks import diagnose_drift
from chartcast.workflow.cross_validation import estimate_importance
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.evaluation import Evaluation, OutOfFoldPredictions
from chartcast.workflow.fingerprints import CohortFingerprints, register_fingerprints
from chartcast.workflow.training_overlap import ExternalDataset
from chartcast.workflow.validation_splits import Fold, ValidationScheme

RECALIBRATION_FOLDS = 5
_MIN_DISTINCT_STATISTICS = 10


@dataclass(frozen=True)
class ExternalValidation:
    """The result of `validate_externally`.

    Attributes:
        evaluation: The saved model's run, followed by the cross-validated recalibration if one was requested.
        drift: Each input's coverage and median in training and in the external data, the most changed first.
        recalibrated: The model recalibrated on all external patients, if requested.
    """

    evaluation: Evaluation
    drift: pl.DataFrame
    recalibrated: Predictor | None


def adapt_study(study: Study, read_schema: ReadSchema, as_of: str | date | None, *, is_site_study: bool) -> Study:
    """Replace the dates of the training export, which must not carry over to external data.

    Args:
        study: The saved model's study, or the external site's.
        read_schema: The saved model's schema.
        as_of: The date up to which the outcomes in the external data are complete.
        is_site_study: Whether `study` was written for the external data, in which case its dates are kept.

    Returns:
        The study with which to read the external data.

    Raises:
        ParameterError: Follow-up ended on a fixed date in training, and `as_of` is None.
    """
    if read_schema.time_axis == "dates" and not is_site_study and (follow_up_end := study.task.follow_up_time):
        if as_of is None:
            raise ParameterError(
                t"{Parameter('as_of')} is required, because follow-up ended on {follow_up_end} in training. Give the "
                t"date up to which the outcomes in this data are complete."
            )
        study = study.model_copy(update={"task": study.task.model_copy(update={"follow_up": str(as_of)})})
    if is_site_study and as_of is None:
        return study
    return study.model_copy(update={"as_of": None if as_of is None else str(as_of)})


def validate_externally(predictor: Predictor, external: ExternalDataset, *, recalibrate: bool) -> ExternalValidation:
    """Apply a saved model to every row of an external cohort.

    Args:
        predictor: The saved model.
        external: The external data, read with the model's schema.
        recalibrate: Whether to also fit and cross-validate a logistic recalibration (Platt scaling).

    Returns:
        The predictions, the data drift and the recalibrated model.

    Raises:
        CohortError: The cohort is too small to evaluate or to recalibrate on.
    """
    dataset = external.dataset
    dataset.check_sample_size(0)
    cohort, vocabulary = dataset.cohort, predictor.statistics.vocabulary
    start = time.perf_counter()
    last_rows = cohort.take(cohort.find_last_rows())
    diagnostics = diagnose_drift(predictor.statistics, last_rows, take_snapshot(last_rows, vocabulary))
    risks = predictor.predict_risks(cohort)
    seconds = time.perf_counter() - start
    importance = estimate_importance(predictor, cohort)
    runs = [OutOfFoldPredictions(predictor.name, risks, seconds=seconds, importance=importance)]
    recalibrated = None
    if recalibrate:
        recalibrated, recalibrated_risks = _recalibrate_predictor(predictor, dataset)
        fingerprinted_cohorts = (*external.fingerprints.cohorts, CohortFingerprints.compute(dataset, cohort))
        register_fingerprints(recalibrated, replace(external.fingerprints, cohorts=fingerprinted_cohorts))
        runs.append(OutOfFoldPredictions(f"{predictor.name}, recalibrated", recalibrated_risks))
    statistics = CohortStatistics.fit(cohort, vocabulary)
    description = external.description
    diagnostics += external.list_diagnostics()
    if is_training_cohort := _is_same_cohort(predictor.statistics, statistics):
        description = "Not a validation: the model's own training patients"
        message = "These are the patients that the model was trained on, so its performance here is overstated."
        diagnostics.append(Diagnostic(Code.TRAINING_COHORT_REUSED, message))
    folds = [Fold(cohort, np.arange(len(cohort)))]
    scheme = ValidationScheme(description, folds, cohort, is_external=external.is_unseen and not is_training_cohort)
    evaluation = Evaluation(dataset, scheme, runs, seed=0, diagnostics=diagnostics)
    return ExternalValidation(evaluation, _build_drift_table(predictor.statistics, statistics), recalibrated)


def _is_same_cohort(training: CohortStatistics, external: CohortStatistics) -> bool:
    # This needs no fingerprints: two cohorts do not agree in every statistic unless there are very few statistics.
    training_values = np.append(training.quantiles, training.coverage)
    external_values = np.append(external.quantiles, external.coverage)
    is_informative = len(np.unique(training_values)) >= _MIN_DISTINCT_STATISTICS
    return is_informative and np.array_equal(training_values, external_values, equal_nan=True)


def _recalibrate_predictor(predictor: Predictor, dataset: Dataset) -> tuple[Predictor, np.ndarray]:
    """Return the recalibrated model, and the out-of-fold risks of the recalibration."""
    logits = predictor.ensemble.predict_cohort_logits(dataset.cohort)
    cohort = dataset.cohort
    targets = apply_effective_weights(dataset.task.build_targets(cohort), cohort["group"], cohort.weight)
    event_count = max(targets.values[:, group].sum() for group in targets.groups)
    if event_count < MIN_EVENTS:
        raise dataset.make_cohort_error(f"Recalibration requires at least {MIN_EVENTS} events, got {event_count}.")
    fold_index = assign_folds(dataset.cohort["group"], targets.has_event, RECALIBRATION_FOLDS, 0)
    out_of_fold_logits = logits.copy()
    for index in range(RECALIBRATION_FOLDS):
        is_test = fold_index == index
        training_rows = np.flatnonzero(~is_test)
        calibration = Calibration.fit(logits[training_rows], targets[training_rows], EXTERNAL_PRIOR_SD)
        out_of_fold_logits[is_test] = calibration(logits[is_test])
    ensemble = predictor.ensemble.recalibrate(Calibration.fit(logits, targets, EXTERNAL_PRIOR_SD))
    recalibrated = replace(predictor, ensemble=ensemble, validation={}, path=None)
    return recalibrated, dataset.task.compute_risks(sigmoid(out_of_fold_logits))


def _build_drift_table(training: CohortStatistics, external: CohortStatistics) -> pl.DataFrame:
    """Compare each variable's median and coverage. `shift` is the larger of the two standardized differences."""
    code_quantiles = np.full((len(training.vocabulary.codes), training.quantiles.shape[1]), np.nan)
    low, _, training_median, _, high = np.vstack([training.quantiles, code_quantiles]).T
    _, _, external_median, _, _ = np.vstack([external.quantiles, code_quantiles]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        # The 2nd and 98th percentiles are about four standard deviations apart.
        median_shift = (external_median - training_median) / ((high - low) / 4)
    cohens_h = 2 * (np.arcsin(np.sqrt(external.coverage)) - np.arcsin(np.sqrt(training.coverage)))
    table = {
        "variable": [variable.name for variable in [*training.numbers, *training.vocabulary.codes]],
        "share_in_training": training.coverage,
        "share_here": external.coverage,
        "median_in_training": training_median,
        "median_here": external_median,
        "shift": np.fmax(np.abs(np.where(np.isfinite(median_shift), median_shift, np.nan)), np.abs(cohens_h)),
    }
    return pl.DataFrame(table).fill_nan(None).filter(pl.col("share_in_training") > 0).sort("shift", descending=True)
