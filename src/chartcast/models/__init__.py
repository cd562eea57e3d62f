"""The model registry. Every model maps features to one logit per target, so every model supports every task.

To add a model, write one module with a subclass of `Model`, and add one line to `MODELS`.
"""

from importlib import import_module

from chartcast.models.base import Model, ModelSettings

__all__ = ["MODELS", "Model", "ModelSettings", "get_model_class"]

MODELS = {
    "hybrid": "networks.hybrid.Hybrid",
    "resnet": "networks.resnet.ResNet",
    "lstm": "networks.lstm.Lstm",
    "time-lstm": "networks.time_lstm.TimeLstm",
    "lstm-concat": "networks.concat.LstmConcat",
    "gru-concat": "networks.concat.GruConcat",
    "trees": "trees.Trees",
    "forest": "trees.Forest",
    "logistic": "logistic.Logistic",
}
"""The import path of each model class, relative to this package, by the name that a study uses."""

_INTERNAL_MODELS = {"specialist": "subgroup_correction.SubgroupCorrection"}
"""Models that model selection creates and a study cannot name. Model files store these keys."""


def get_model_class(name: str) -> type[Model]:
    """Return the class of the model `name`. It is imported on first use, because importing PyTorch takes seconds."""
    module_name, _, class_name = (MODELS | _INTERNAL_MODELS)[name].rpartition(".")
    return getattr(import_module(f"{__name__}.{module_name}"), class_name)
