"""The study: the validated, immutable configuration of the data, the task and the validation scheme."""

from chartcast.core.study.diagnoses_task import DiagnosesTaskConfig
from chartcast.core.study.outcome import OutcomeConfig
from chartcast.core.study.risk_task import PredictionTimeConfig, RiskTaskConfig
from chartcast.core.study.settings import ColumnRef, Duration, PositiveDuration, RoleColumn, Settings, parse_settings
from chartcast.core.study.study import Study
from chartcast.core.study.table import TableConfig
from chartcast.core.study.task import InclusionRule
from chartcast.core.study.validation import ValidationConfig

__all__ = [
    "ColumnRef",
    "DiagnosesTaskConfig",
    "Duration",
    "InclusionRule",
    "OutcomeConfig",
    "PositiveDuration",
    "PredictionTimeConfig",
    "RiskTaskConfig",
    "RoleColumn",
    "Settings",
    "Study",
    "TableConfig",
    "ValidationConfig",
    "parse_settings",
]
