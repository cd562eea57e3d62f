"""The ensemble: fitted members, their featurizers, and the stacking and calibration of their logits."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.features import FeatureOptions, Features, FeatureSet, Matrix
from chartcast.core.parallel import map_jobs
from chartcast.core.state import KeyMap, State
from chartcast.core.study import parse_settings
from chartcast.features import Featurizer
from chartcast.models import Model, ModelSettings, get_model_class
from chartcast.predictor.calibration import Calibration
from chartcast.predictor.label_dependence import LabelDependence

_CALIBRATION_KEYS = KeyMap({"slope": "slope", "shift": "intercept"})
_MAX_SEQUENTIAL_ROWS = 100
"""Up to this many rows, running the members in threads costs more time than it saves."""


class ModelSpec(NamedTuple):
    """An unfitted model.

    Attributes:
        name: Name in the model registry, such as "trees".
        settings: Hyperparameters and feature options.
    """

    name: str
    settings: ModelSettings

    @classmethod
    def from_settings(cls, name: str, settings: dict[str, Any]) -> ModelSpec:
        """Return the specification of the model `name`, after validating the raw `settings` against its schema."""
        return cls(name, parse_settings(get_model_class(name).Settings, settings, f"[model] for '{name}'"))

    def with_settings(self, **changes: Any) -> ModelSpec:
        """Return a copy in which the settings named in `changes` are replaced, without validation."""
        return self._replace(settings=self.settings.model_copy(update=changes))

    def get_feature_options(self) -> dict[str, Any]:
        """Return the settings that are fields of `FeatureOptions`."""
        return self.settings.model_dump(include=set(FeatureOptions.model_fields))


class SelectionStep(NamedTuple):
    """A candidate that model selection evaluated. Model files store the fields in this order.

    Attributes:
        step: Stage of model selection, such as "Tuning".
        description: The candidate, for display.
        is_selected: Whether the final ensemble uses it.
        gain: Relative reduction of the held-out loss.
    """

    step: str
    description: str
    is_selected: bool
    gain: float


@dataclass(frozen=True)
class Member:
    """A fitted ensemble member.

    Attributes:
        spec: Name and settings of the model.
        model: The fitted model.
        weight: Stacking weight of its logits.
    """

    spec: ModelSpec
    model: Model
    weight: float

    @cached_property
    def feature_set(self) -> FeatureSet:
        """The feature set that the model reads."""
        return self.spec.settings.get_feature_set()


@dataclass(frozen=True)
class Ensemble:
    """Maps a cohort to logits: featurizers, members, stacking, calibration, and then label dependence.

    Attributes:
        featurizers: The fitted featurizer of each feature set that a member reads.
        members: The fitted models with their stacking weights.
        calibration: Platt scaling of the stacked logits.
        label_dependence: Correction of each calibrated logit by those of the other labels, if selected.
        selection_steps: The candidates that model selection evaluated.
    """

    featurizers: dict[FeatureSet, Featurizer]
    members: list[Member]
    calibration: Calibration
    label_dependence: LabelDependence | None
    selection_steps: list[SelectionStep]

    def build_features(self, cohort: Cohort) -> dict[FeatureSet, Features]:
        """Return the features of all rows of `cohort` for each feature set."""
        return {feature_set: featurizer.transform(cohort) for feature_set, featurizer in self.featurizers.items()}

    def predict_cohort_logits(self, cohort: Cohort) -> np.ndarray:
        """Return the calibrated logits of `cohort`, shape (row_count, target_count).

        The features of a shard are released as soon as it is scored, which bounds memory.
        """

        def predict_shard(rows: np.ndarray) -> np.ndarray:
            shard, table_cache = cohort.load_shard(rows), dict[Hashable, Matrix]()
            features = {
                feature_set: featurizer.transform_shard(shard, table_cache)
                for feature_set, featurizer in self.featurizers.items()
            }
            return self.predict_logits(features)

        shard_rows = cohort.split_shards()
        logits = np.vstack(map_jobs(predict_shard, shard_rows, "Scoring", parallel=True))
        return logits[np.argsort(np.concatenate(shard_rows))]

    def predict_logits(self, features: dict[FeatureSet, Features]) -> np.ndarray:
        """Return the calibrated logits of `features`, shape (row_count, target_count)."""

        def predict_member(member: Member) -> np.ndarray:
            return member.model.predict(features[member.feature_set])

        row_count = len(next(iter(features.values())))
        if row_count <= _MAX_SEQUENTIAL_ROWS:
            member_logits = [predict_member(member) for member in self.members]
        else:
            member_logits = map_jobs(predict_member, self.members, "Scoring", parallel=True)
        return self.apply_label_dependence(self.stack_logits(member_logits))

    def stack_logits(self, member_logits: list[np.ndarray]) -> np.ndarray:
        """Apply the stacking weights and the calibration. Explanations rely on this map being affine.

        Args:
            member_logits: For each member, logits of shape (..., row_count, target_count).

        Returns:
            Calibrated logits of the same shape, before label dependence.
        """
        weighted = [member.weight * logits for member, logits in zip(self.members, member_logits, strict=True)]
        return self.calibration(np.sum(weighted, axis=0))

    def apply_label_dependence(self, logits: np.ndarray) -> np.ndarray:
        """Return `logits` corrected for label dependence, or unchanged if the ensemble has none."""
        return self.label_dependence(logits) if self.label_dependence else logits

    def recalibrate(self, correction: Calibration) -> Ensemble:
        """Return a copy that applies `correction` to the final logits."""
        if self.label_dependence:
            return replace(self, label_dependence=self.label_dependence.compose(correction))
        return replace(self, calibration=self.calibration.compose(correction))

    def state(self) -> State:
        """Return the state to store in a model file."""
        members = [
            {"model": member.spec.name, "settings": member.spec.settings.model_dump(), "weight": member.weight}
            for member in self.members
        ]
        state = State({"members": members, "views": len(self.featurizers), "choices": self.selection_steps})
        if self.label_dependence:
            state.arrays["links"] = self.label_dependence.linear
            state.arrays["rivalry"] = self.label_dependence.competing_weights
        state.add_child("calibration", State(arrays=_CALIBRATION_KEYS.to_stored(self.calibration)))
        for index, featurizer in enumerate(self.featurizers.values()):
            state.add_child(f"view-{index}", featurizer.state())
        for index, member in enumerate(self.members):
            state.add_child(f"member-{index}", member.model.state())
        return state

    @classmethod
    def restore(cls, state: State) -> Ensemble:
        """Return the ensemble that was stored as `state`."""
        featurizers = [Featurizer.restore(state.get_child(f"view-{index}")) for index in range(state.values["views"])]
        members = []
        for index, stored_member in enumerate(state.values["members"]):
            spec = ModelSpec.from_settings(stored_member["model"], stored_member["settings"])
            model = get_model_class(spec.name).restore(spec.settings, state.get_child(f"member-{index}"))
            members.append(Member(spec, model, stored_member["weight"]))
        arrays = state.arrays
        return cls(
            featurizers={featurizer.feature_set: featurizer for featurizer in featurizers},
            members=members,
            calibration=Calibration(**_CALIBRATION_KEYS.from_stored(state.get_child("calibration").arrays)),
            label_dependence=LabelDependence(arrays["links"], arrays["rivalry"]) if "links" in arrays else None,
            selection_steps=[SelectionStep(*fields) for fields in state.values["choices"]],
        )
