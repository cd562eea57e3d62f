"""Cohort selection, training targets, and the conversion of model outputs to risks."""

from chartcast.core.study import RiskTaskConfig, Study
from chartcast.tasks.attrition import Selection
from chartcast.tasks.base import Output, ScoringOptions, Task
from chartcast.tasks.diagnoses import DiagnosesTask
from chartcast.tasks.risk import RiskTask

__all__ = ["DiagnosesTask", "Output", "RiskTask", "ScoringOptions", "Selection", "Task", "create_task"]


def create_task(study: Study, *, is_trained: bool = False) -> Task:
    """Return the task that `study` describes. `is_trained` is true if it is the task of a saved model."""
    if isinstance(study.task, RiskTaskConfig):
        return RiskTask(study, study.task, is_trained)
    return DiagnosesTask(study, study.task)
