"""Feature attributions ("reasons") for each risk, by source variable and with the values in the record."""

from chartcast.predictor.explanations.output_columns import (
    CAVEAT,
    DEFAULT_REASON_COUNT,
    build_reason_columns,
    flatten_reasons,
)

__all__ = ["CAVEAT", "DEFAULT_REASON_COUNT", "build_reason_columns", "flatten_reasons"]
