"""Feature extraction: a table of aggregates, a regular grid and a sequence of steps from the same history."""

from chartcast.features.cohort_statistics import CohortStatistics
from chartcast.features.feature_names import (
    AGE_FEATURE,
    EARLIER_VISITS_FEATURE,
    TIME_SINCE_INDEX_FEATURE,
    VISIT_GAP_FEATURE,
    VISIT_TIMING_FEATURES,
    get_display_name,
)
from chartcast.features.featurizer import Featurizer

__all__ = [
    "AGE_FEATURE",
    "EARLIER_VISITS_FEATURE",
    "TIME_SINCE_INDEX_FEATURE",
    "VISIT_GAP_FEATURE",
    "VISIT_TIMING_FEATURES",
    "CohortStatistics",
    "Featurizer",
    "get_display_name",
]
