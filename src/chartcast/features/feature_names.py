"""Names of the context features. The values are keys of the model file, so they must not change."""

AGE_FEATURE = "age"
TIME_SINCE_INDEX_FEATURE = "time since the anchor"
EARLIER_VISITS_FEATURE = "earlier visits"
VISIT_GAP_FEATURE = "gap since the visit before"
VISIT_TIMING_FEATURES = (EARLIER_VISITS_FEATURE, VISIT_GAP_FEATURE)

_DISPLAY_NAMES = {TIME_SINCE_INDEX_FEATURE: "time since the index date"}


def get_display_name(stored_name: str) -> str:
    """Return the name that outputs show for the feature `stored_name`. Most features show their stored name."""
    return _DISPLAY_NAMES.get(stored_name, stored_name)
