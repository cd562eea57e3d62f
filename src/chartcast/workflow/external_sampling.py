"""How external data was sampled. The sampling design of the training data is not assumed to carry over."""

from chartcast.core.cohort import Status
from chartcast.core.diagnostics import Count, Location, Parameter
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.workflow.dataset import Dataset

_PREVALENCE_TOLERANCE = 0.05
"""Within this relative difference from the stated prevalence, reweighting would not change a result materially."""
_FULL_COHORT, _STUDY = Parameter("full_cohort"), Parameter("study")


def remove_sampling_design(study: Study, *, keep_weight: bool) -> Study:
    """Return `study` without any `prevalence`, and without `task.weight` unless `keep_weight` is true."""
    update: dict[str, object] = {} if keep_weight else {"weight": None}
    if study.prevalences:
        outcomes = dict(study.task)["outcomes"]
        update["outcomes"] = {name: config.model_copy(update={"prevalence": None}) for name, config in outcomes.items()}
    return study.model_copy(update={"task": study.task.model_copy(update=update)})


def check_sampling_design(dataset: Dataset, training_prevalences: dict[str, float]) -> None:
    """Check that the weights of external data are determined.

    Args:
        dataset: The external data.
        training_prevalences: By outcome, each prevalence that was stated in training and is not stated for this data.

    Raises:
        StudyError: The weight column is absent, or an outcome's frequency differs from its training prevalence.
    """
    if (column := dataset.study.task.weight_column) and not dataset.records.has_column(column):
        raise StudyError(
            t"The study has sampling weights in column '{column.column}' of [tables.{column.table}], which this data "
            t"lacks. If it is a full cohort, use {_FULL_COHORT}. If it is a sample, add the column, or give a {_STUDY} "
            t"whose 'weight' names it.",
            code=Code.AMBIGUOUS_STUDY,
            location=Location(column.table, column=column.column),
            key="task.weight",
        )
    for name, status in zip(dataset.task.outcomes, dataset.cohort.outcomes.status.T, strict=True):
        if (prevalence := training_prevalences.get(name)) is None:
            continue
        event_count, row_count = int((status == Status.EVENT).sum()), int((status != Status.UNKNOWN).sum())
        tolerance = _PREVALENCE_TOLERANCE * min(prevalence, 1 - prevalence) * row_count
        if abs(event_count - prevalence * row_count) > tolerance:
            raise StudyError(
                t"The model was trained on a sample with prevalence = {prevalence:g} for '{name}', and here "
                t"{Count('events', event_count)} of {Count('rows', row_count)} rows have it. If this data is a full "
                t"cohort, use {_FULL_COHORT}. If it is a case-control sample, give a {_STUDY} with the 'prevalence' of "
                t"its population.",
                code=Code.AMBIGUOUS_STUDY,
                key=f"task.outcomes.{name}.prevalence",
            )
