"""The metrics of an evaluation, as tables. Each kind of task has its own subclass of `MetricTables`."""

from chartcast.core.study import Study
from chartcast.workflow.metric_tables.base import MetricTables
from chartcast.workflow.metric_tables.diagnoses import ALL_LABELS, DiagnosesMetricTables
from chartcast.workflow.metric_tables.risk import RiskMetricTables
from chartcast.workflow.metric_tables.rows import MetricRow

__all__ = [
    "ALL_LABELS",
    "DiagnosesMetricTables",
    "MetricRow",
    "MetricTables",
    "RiskMetricTables",
    "get_metric_tables_class",
]

_METRIC_TABLES_CLASSES: dict[str, type[MetricTables]] = {"risk": RiskMetricTables, "diagnoses": DiagnosesMetricTables}


def get_metric_tables_class(study: Study) -> type[MetricTables]:
    """Return the subclass of `MetricTables` for the task of `study`."""
    return _METRIC_TABLES_CLASSES[study.task.kind]
