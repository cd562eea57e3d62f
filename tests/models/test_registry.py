"""Tests that one module and one line in `MODELS` add a model."""

import sys
from dataclasses import dataclass

import numpy as np
from polars.testing import assert_frame_equal
from support.factories import get_simulation, replace_study_keys

import chartcast
from chartcast.core.state import State
from chartcast.models import MODELS, Model, ModelSettings
from chartcast.models.base import SearchRange


class ScoreStepSettings(ModelSettings):
    step_size: float = 0.1

    def get_feature_set(self):
        return self._make_feature_set(table="I")


@dataclass(frozen=True)
class ScoreStep(Model):
    Settings = ScoreStepSettings
    description = "one gradient step from the base rates"
    search_space = {"step_size": SearchRange(0.01, 1.0)}

    weights: np.ndarray
    base_logits: np.ndarray

    @classmethod
    def fit(cls, settings, train_set, validation_set, seed):
        _, sample = train_set.load_sample(len(train_set))
        gradient = sample.features.table.to_filled_dense().T @ sample.targets.values / len(sample)
        return cls(settings.step_size * gradient, sample.targets.compute_base_logits())

    def predict(self, features):
        return self.base_logits + features.table.to_filled_dense() @ self.weights

    def state(self):
        return State(arrays={"weights": self.weights, "base_logits": self.base_logits})

    @classmethod
    def restore(cls, settings, state):
        return cls(**state.arrays)


def test_registered_model_is_tuned_validated_reported_saved_and_explained(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "chartcast.models.score_step", sys.modules[__name__])
    monkeypatch.setitem(MODELS, "score-step", "score_step.ScoreStep")
    study = replace_study_keys(get_simulation("survival").study, model={"name": "score-step", "tune": 2})

    result = chartcast.train(study, folds=2)
    result.save(tmp_path)

    assert ScoreStep.description in (tmp_path / "report.html").read_text(encoding="utf-8")
    tables = get_simulation("survival", 5, seed=1).tables
    actual = chartcast.load(tmp_path / "model.chartcast").predict(tables, explain=True)
    assert_frame_equal(actual, result.predictor.predict(tables, explain=True))
