"""The parts of the report that depend on the kind of task."""

from chartcast.report.context import ReportContext
from chartcast.report.tasks.base import TaskReport
from chartcast.report.tasks.diagnoses import DiagnosesReport
from chartcast.report.tasks.risk import RiskReport

__all__ = ["TaskReport", "create_task_report"]

_TASK_REPORT_CLASSES: dict[str, type[TaskReport]] = {"risk": RiskReport, "diagnoses": DiagnosesReport}


def create_task_report(context: ReportContext) -> TaskReport:
    """Return the task-specific parts of the report of `context`."""
    return _TASK_REPORT_CLASSES[context.study.task.kind](context)
