"""The keys under which a model file stores the fields of a `Predictor`. Changing a key needs a format migration."""

from typing import Any, TypedDict

from chartcast.core.features import FeatureSet
from chartcast.core.records import ReadSchema
from chartcast.core.state import KeyMap, State
from chartcast.features import CohortStatistics
from chartcast.models.attribution import BackgroundMeans
from chartcast.predictor.ensemble import Ensemble

_READ_SCHEMA_KEYS = KeyMap(
    {
        "clock": "time_axis",
        "has_timestamps": "has_timestamps",
        "day_columns": "date_only_columns",
        "time_precisions": "time_precisions",
        "has_discharge_at_day_end": "has_discharge_at_day_end",
        "time_zone": "time_zone",
        "date_formats": "date_formats",
        "decimal_marks": "decimal_marks",
        "units": "units",
        "titles": "descriptions",
        "absent": "absent_tables",
    }
)
_BACKGROUND_KEYS = KeyMap({"table": "table", "series": "series", "steps": "steps", "gaps": "gaps", "length": "length"})


class StoredFields(TypedDict):
    """The fields of `Predictor`, which documents them, except the study, which is stored in the manifest."""

    name: str
    read_schema: ReadSchema
    ensemble: Ensemble
    statistics: CohortStatistics
    max_gap: int | None
    has_real_dates: bool
    backgrounds: dict[FeatureSet, BackgroundMeans]
    validation: dict[str, Any]


def serialize_fields(fields: StoredFields) -> State:
    """Return the state that stores `fields`."""
    values = {
        "name": fields["name"],
        "plan": _READ_SCHEMA_KEYS.to_stored(fields["read_schema"]),
        "validation": fields["validation"],
        "longest_gap": fields["max_gap"],
        "real_dates": fields["has_real_dates"],
    }
    state = State(values)
    state.add_child("ensemble", fields["ensemble"].state())
    state.add_child("profile", fields["statistics"].state())
    for index, feature_set in enumerate(fields["ensemble"].featurizers):
        arrays = _BACKGROUND_KEYS.to_stored(fields["backgrounds"][feature_set])
        state.add_child(f"reference-{index}", State(arrays=arrays))
    return state


def deserialize_fields(state: State) -> StoredFields:
    """Return the fields that were stored as `state`."""
    ensemble = Ensemble.restore(state.get_child("ensemble"))
    backgrounds = {
        feature_set: BackgroundMeans(**_BACKGROUND_KEYS.from_stored(state.get_child(f"reference-{index}").arrays))
        for index, feature_set in enumerate(ensemble.featurizers)
    }
    return StoredFields(
        name=state.values["name"],
        read_schema=ReadSchema.model_validate(_READ_SCHEMA_KEYS.from_stored(state.values["plan"])),
        ensemble=ensemble,
        statistics=CohortStatistics.restore(state.get_child("profile")),
        max_gap=state.values["longest_gap"],
        has_real_dates=state.values["real_dates"],
        backgrounds=backgrounds,
        validation=state.values["validation"],
    )
