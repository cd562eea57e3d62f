"""The trained predictor: the object that is saved to a model file and that scores new patients."""

from chartcast.predictor.ensemble import Ensemble, Member, ModelSpec, SelectionStep
from chartcast.predictor.predictor import Predictor

__all__ = ["Ensemble", "Member", "ModelSpec", "Predictor", "SelectionStep"]
