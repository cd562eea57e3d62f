"""Exclusion of a model's training patients from the data that it is validated on."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort, Status
from chartcast.core.diagnostics import Count, Diagnostic, Parameter, Severity
from chartcast.core.errors import CohortError
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.fingerprints import Fingerprints, find_overlap


@dataclass(frozen=True)
class ExternalDataset:
    """External data without the patients who are known to have been in training.

    Attributes:
        dataset: The data. Its attrition counts the excluded patients.
        fingerprints: The model's fingerprints.
        excluded_count: Number of persons who were excluded.
        is_conclusive: False if the records are too coarse to be told from the fingerprinted ones.
    """

    dataset: Dataset
    fingerprints: Fingerprints
    excluded_count: int
    is_conclusive: bool

    @property
    def is_unseen(self) -> bool:
        """Whether the remaining patients are known not to be training patients."""
        return self.fingerprints.is_complete and self.is_conclusive

    @property
    def description(self) -> str:
        """The validation design in words, for the report."""
        if not self.is_unseen:
            return "Evaluation of a saved model, on data that may include its training patients"
        return "External validation of a saved model" + (", without its training patients" * bool(self.excluded_count))

    def list_diagnostics(self) -> list[Diagnostic]:
        """Return what was excluded, and why any further overlap is unknown."""
        diagnostics = []
        if self.excluded_count:
            patients = Count("patients", self.excluded_count)
            message = t"{patients} patients were excluded, because the model learned from them."
            diagnostics.append(Diagnostic(Code.TRAINING_COHORT_REUSED, message))
        if not self.is_unseen:
            cause = t"The records cannot be told apart from those of the training patients."
            if not self.fingerprints.is_complete:
                cause = t"Give the private/fingerprints.safetensors of its training as {Parameter('fingerprints')}."
            message = t"The model may have been trained on these patients, which overstates its performance. {cause}"
            diagnostics.append(Diagnostic(Code.OVERLAP_UNKNOWN, message, Severity.LIMITATION))
        return diagnostics


def exclude_training_patients(dataset: Dataset, fingerprints: Fingerprints) -> ExternalDataset:
    """Exclude every row of each person in `dataset` who has one of `fingerprints`.

    Raises:
        CohortError: Too few patients remain.
    """
    cohort = dataset.cohort
    overlaps = [find_overlap(stored, dataset) for stored in fingerprints.cohorts if len(cohort)]
    is_conclusive = all(overlap.is_conclusive for overlap in overlaps)
    is_linked = np.any([overlap.is_linked for overlap in overlaps], axis=0)
    if not is_linked.any():
        return ExternalDataset(dataset, fingerprints, 0, is_conclusive)

    is_excluded = pl.col("candidate").is_in(cohort.rows["candidate"].filter(is_linked).implode())
    selection = dataset.selection.exclude(ExclusionReason.IN_TRAINING.describe(), is_excluded)
    remaining = replace(dataset, selection=selection, cohort=cohort.take(np.flatnonzero(~is_linked)))
    excluded_count = dataset.person_count - remaining.person_count
    if not _is_sufficient(remaining):
        raise CohortError(
            t"The model learned from {Count('training_patients', excluded_count)} of these "
            t"{Count('patients', dataset.person_count)} patients, and the others are too few to validate it, or have "
            t"too few events or too little follow-up. Give other patients as {Parameter('data')}.",
            code=Code.TRAINING_COHORT_REUSED,
        )
    remaining = replace(remaining, cohort=_rescale_weights(remaining))
    return ExternalDataset(remaining, fingerprints, excluded_count, is_conclusive)


def _is_sufficient(dataset: Dataset) -> bool:
    try:
        dataset.check_sample_size(0)
    except CohortError:
        return False
    return dataset.person_count >= MIN_PATIENTS


def _rescale_weights(dataset: Dataset) -> Cohort:
    """Restore the mean weight of 1, and any stated prevalence, after an exclusion."""
    cohort = dataset.cohort
    if "weight" not in cohort.rows:
        return cohort
    weight, prevalences = cohort.weight, dataset.study.prevalences
    for name, status in zip(dataset.task.outcomes, cohort.outcomes.status.T, strict=True):
        if name in prevalences:
            is_case, is_control = status == Status.EVENT, status == Status.CENSORED
            odds = prevalences[name] / (1 - prevalences[name])
            weight[is_case] *= odds * weight[is_control].sum() / weight[is_case].sum()
    return replace(cohort, rows=cohort.rows.with_columns(weight=weight / weight.mean()))
