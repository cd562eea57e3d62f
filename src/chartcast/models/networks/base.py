"""The `Model` interface for neural networks: fitting, prediction and stored weights."""

import threading
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, override

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from chartcast.core.features import Examples, Features
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.state import State
from chartcast.models.base import LearningCurve, Model, ModelSettings, SearchRange
from chartcast.models.networks.batches import BatchLoader, InputDimensions
from chartcast.models.networks.layers import Network
from chartcast.models.networks.runtime import select_device, use_deterministic_kernels, use_single_thread
from chartcast.models.networks.training import Schedule, Trainer, predict_batches

type HiddenSize = Annotated[int, Field(ge=4, le=2048)]
type DropoutRate = Annotated[float, Field(ge=0, lt=1)]

TABULAR_WEIGHT_DECAY = 1.0
"""A network that reads a wide table overfits within a few epochs, and needs strong weight decay."""

NETWORK_SEARCH_SPACE = {
    "learning_rate": SearchRange(5e-4, 1e-2),
    "weight_decay": SearchRange(1e-2, 5.0),
    "dropout": SearchRange(0.0, 0.6, is_log_scale=False),
}
RECURRENT_SEARCH_SPACE = NETWORK_SEARCH_SPACE | {"hidden": SearchRange(16, 128)}

_STORED_PATHS = {
    "head.base_logits": "head.base",
    "head.group_output": "head.shared",
    "head.target_output": "head.own",
    "feature_weighting": "weighing",
    "fusion.branch_weights": "fusion.shares",
    "parallel_convolutions": "scales",
    "pointwise_convolution": "mix",
}
"""The stored form of each part of an attribute path whose name differs in model files.

All other parts are stored under their attribute names, so renaming a layer or a buffer needs an entry here.
"""

_global_generator_lock = threading.Lock()


class NetworkSettings(ModelSettings):
    """Training hyperparameters that every network accepts.

    Attributes:
        epochs: Maximum number of epochs.
        patience: Number of epochs without a lower validation loss after which training stops.
        learning_rate: Learning rate of AdamW.
        weight_decay: Decoupled weight decay of AdamW.
        batch_size: Rows per batch. The default depends on the size of the training set.
        device: Where to train. Prediction always runs on the CPU.
    """

    epochs: PositiveInt = 60
    patience: PositiveInt = 3
    learning_rate: PositiveFloat = 0.003
    weight_decay: NonNegativeFloat = 0.05
    batch_size: Annotated[int, Field(ge=4)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"

    def make_early_stopping_schedule(self) -> Schedule:
        """Return the schedule with a constant learning rate and early stopping."""
        return Schedule(self.epochs, self.learning_rate, weight_decay=self.weight_decay, patience=self.patience)


class PaperScheduleSettings(NetworkSettings):
    """Hyperparameters of a network whose paper specifies a training schedule.

    Attributes:
        schedule: "paper" replaces early stopping with the paper's fixed epochs and step decay.
    """

    schedule: Literal["early-stopping", "paper"] = "early-stopping"

    def select_schedule(self, paper_schedule: Schedule) -> Schedule:
        """Return `paper_schedule` if the study requests it, and otherwise the early stopping schedule."""
        return paper_schedule if self.schedule == "paper" else self.make_early_stopping_schedule()


@dataclass(frozen=True)
class NetworkModel(Model):
    """A fitted neural network. A subclass implements `build_network` and `train_network`.

    Attributes:
        network: In float64 on the CPU, so that a prediction depends on neither the batch nor the training device.
        dimensions: The input and output sizes that the network was built for.
    """

    is_single_threaded = True

    network: Network
    dimensions: InputDimensions

    @staticmethod
    @abstractmethod
    def build_network(settings: Any, dimensions: InputDimensions) -> Network:
        """Return an untrained network with the hyperparameters in `settings`, for inputs of `dimensions`."""

    @staticmethod
    @abstractmethod
    def train_network(settings: Any, network: Any, trainer: Trainer) -> list[LearningCurve]:
        """Train `network` in place with `trainer`, on the schedule in `settings`, and return each stage's curve."""

    @classmethod
    @override
    def fit(cls, settings: NetworkSettings, train_set: ShardedDataset, validation_set: Examples, seed: int) -> Self:
        dimensions = InputDimensions.from_examples(validation_set)
        network = cls._build_seeded_network(settings, dimensions, seed)
        batch_size = settings.batch_size or int(np.clip(len(train_set) // 32, 32, 256))
        trainer = Trainer(train_set, validation_set, select_device(settings.device), batch_size, seed)
        with use_single_thread(), use_deterministic_kernels(trainer.device):
            curves = cls.train_network(settings, network, trainer)
        return cls(network.to("cpu", torch.float64).eval().requires_grad_(False), dimensions, curves=curves)

    @classmethod
    def _build_seeded_network(cls, settings: NetworkSettings, dimensions: InputDimensions, seed: int) -> Network:
        # Layers draw their initial weights from the global generator, whose state is restored afterwards.
        with _global_generator_lock, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls.build_network(settings, dimensions)

    @override
    def predict(self, features: Features) -> np.ndarray:
        with use_single_thread():
            return predict_batches(self.network, BatchLoader(features, torch.device("cpu"), torch.float64))

    @override
    def state(self) -> State:
        # The weights were trained in float32, so the conversion is lossless.
        arrays = {
            _to_stored_key(path): (weight.float() if weight.is_floating_point() else weight).contiguous().numpy()
            for path, weight in self.network.state_dict().items()
        }
        return State({"shape": self.dimensions}, arrays)

    @classmethod
    @override
    def restore(cls, settings: NetworkSettings, state: State) -> Self:
        dimensions = InputDimensions(*state.values["shape"])
        # The meta device allocates no memory, however large the layers that a file declares.
        with torch.device("meta"), _SkipNormalInitialization():
            declared_weights = cls.build_network(settings, dimensions).state_dict()
        _check_weight_shapes(state.arrays, declared_weights)
        network = cls._build_seeded_network(settings, dimensions, 0)
        network.load_state_dict({path: torch.tensor(state.arrays[_to_stored_key(path)]) for path in declared_weights})
        return cls(network.double().eval().requires_grad_(False), dimensions)


def _to_stored_key(path: str) -> str:
    """Convert a key of `state_dict` to the key that a model file stores."""
    key = f".{path}."
    for attribute_path, stored_path in _STORED_PATHS.items():
        key = key.replace(f".{attribute_path}.", f".{stored_path}.")
    return key[1:-1]


def _check_weight_shapes(arrays: Mapping[str, np.ndarray], declared_weights: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless `arrays` holds exactly the declared weights, each with its declared shape."""
    expected_shapes = {_to_stored_key(path): tuple(weight.shape) for path, weight in declared_weights.items()}
    for key, expected_shape in expected_shapes.items():
        if key not in arrays:
            raise ValueError(f"weight '{key}' is missing")
        if arrays[key].shape != expected_shape:
            raise ValueError(f"weight '{key}' has shape {arrays[key].shape}, expected {expected_shape}")
    if unexpected_keys := arrays.keys() - expected_shapes.keys():
        raise ValueError(f"weight {min(unexpected_keys)!r} belongs to no layer")


class _SkipNormalInitialization(torch.overrides.TorchFunctionMode):
    """Skips `normal_`, which on the meta device imports SymPy and would slow the loading of every network."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.__name__ == "normal_" else func(*args, **kwargs or {})
