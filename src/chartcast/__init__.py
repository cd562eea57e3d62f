"""From a hospital's record exports to a validated risk model, a report and predictions for new patients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chartcast.api import check, compare, load, train, validate
    from chartcast.core.diagnostics import Diagnostic
    from chartcast.core.errors import (
        ChartcastError,
        CohortError,
        DataError,
        ModelError,
        ParameterError,
        SetupError,
        StorageError,
        StudyError,
    )
    from chartcast.core.study import Study
    from chartcast.predictor import Predictor
    from chartcast.readers.schema_inference import draft_study
    from chartcast.results import ComparisonResult, ExternalValidationResult, TrainResult
    from chartcast.synthetic import simulate

__all__ = [
    "ChartcastError",
    "CohortError",
    "ComparisonResult",
    "DataError",
    "Diagnostic",
    "ExternalValidationResult",
    "ModelError",
    "ParameterError",
    "Predictor",
    "SetupError",
    "StorageError",
    "Study",
    "StudyError",
    "TrainResult",
    "check",
    "compare",
    "draft_study",
    "load",
    "simulate",
    "train",
    "validate",
]

_MODULE_BY_NAME = {name: "core.errors" for name in __all__ if name.endswith("Error")} | {
    "Diagnostic": "core.diagnostics",
    "Study": "core.study",
    "draft_study": "readers.schema_inference",
    "simulate": "synthetic",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that the command line starts without loading Polars or NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'chartcast' has no attribute '{name}'")
    return getattr(import_module(f"chartcast.{_MODULE_BY_NAME.get(name, 'api')}"), name)
