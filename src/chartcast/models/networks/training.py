"""The training loop that all networks share."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from chartcast.core.cancellation import raise_if_cancelled
from chartcast.core.errors import ModelError
from chartcast.core.features import Examples
from chartcast.core.progress import track_progress
from chartcast.core.reason_codes import Code
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.models.base import LearningCurve
from chartcast.models.networks.batches import Batch, BatchLoader, TargetBatch
from chartcast.models.networks.layers import FeatureWeighting, Network, OutputHead, SeededDropout
from chartcast.models.networks.runtime import should_use_bfloat16
from chartcast.models.univariate_weights import compute_univariate_weights

_MAX_STEPS_PER_EPOCH = 200
_PREDICTION_BATCH_SIZE = 128
_BATCH_NORM_SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class Schedule:
    """A training schedule for AdamW, with step decay of the learning rate.

    Attributes:
        epochs: Maximum number of epochs.
        learning_rate: The initial learning rate.
        decay_factor: Multiplies the learning rate after every `decay_epochs` epochs.
        decay_epochs: Number of epochs between two decays.
        weight_decay: Decoupled weight decay.
        patience: If set, an exponential moving average (EMA) of the weights is kept, and training stops once its
            validation loss has not improved for this many epochs. If None, every epoch runs and the final weights are
            kept, as in the papers.
    """

    epochs: int
    learning_rate: float
    decay_factor: float = 1
    decay_epochs: int = 1
    weight_decay: float = 0
    patience: int | None = None

    def compute_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of `epoch`, counted from 0."""
        return self.learning_rate * self.decay_factor ** (epoch // self.decay_epochs)


@dataclass(frozen=True)
class Trainer:
    """Trains networks on one split of the training patients.

    Attributes:
        train_set: The examples to learn from.
        validation_set: The examples for early stopping and the learning curve.
        device: Where to train.
        batch_size: Maximum number of rows per batch.
        seed: Seed of the shuffling and of dropout.
    """

    train_set: ShardedDataset
    validation_set: Examples
    device: torch.device
    batch_size: int
    seed: int

    def train_stage(self, network: Network, schedule: Schedule, stage: str) -> LearningCurve:
        """Train a network in place, and leave it in evaluation mode on `device`.

        Args:
            network: The network, or one part of a network that is trained in stages.
            schedule: The epochs, learning rates and stopping rule.
            stage: Display name of `network`, for progress, errors and the learning curve.

        Returns:
            The validation loss before training and after each epoch.

        Raises:
            ModelError: If the validation loss is not finite.
        """
        self._initialize_layers(network)
        first_loader = BatchLoader(self.train_set.shards[0].load_features(), self.device)
        validation_loader = BatchLoader(self.validation_set.features, self.device)
        batches = self._iterate_shuffled_batches(first_loader)
        batch_norm_rows = np.random.default_rng(self.seed).permutation(len(first_loader))[:_BATCH_NORM_SAMPLE_SIZE]

        step_count = math.ceil(len(self.train_set) / self.batch_size)
        step_count = min(step_count, _MAX_STEPS_PER_EPOCH) if schedule.patience else step_count
        averaged_network = copy.deepcopy(network).eval() if schedule.patience else network
        update_average = get_ema_multi_avg_fn(1 - 1 / max(step_count, 10))
        averaged_parameters, parameters = list(averaged_network.parameters()), list(network.parameters())
        optimizer = torch.optim.AdamW(parameters, weight_decay=schedule.weight_decay, fused=True)

        def compute_validation_loss() -> float:
            return self.validation_set.targets.compute_mean_loss(predict_batches(averaged_network, validation_loader))

        losses, best_weights = [compute_validation_loss()], copy.deepcopy(averaged_network.state_dict())
        for epoch in track_progress(range(schedule.epochs), f"Training the {stage}", schedule.epochs):
            network.train()
            optimizer.param_groups[0]["lr"] = schedule.compute_learning_rate(epoch)
            for batch, targets in islice(batches, step_count):
                raise_if_cancelled()
                self._run_step(network, optimizer, batch, targets)
                if schedule.patience:
                    update_average(averaged_parameters, parameters, None)
            _recompute_batch_norm(averaged_network, first_loader, batch_norm_rows)
            losses.append(compute_validation_loss())
            if not math.isfinite(losses[-1]):
                raise ModelError(
                    f"Training the {stage} diverged: the validation loss is {losses[-1]} after epoch {epoch + 1}. "
                    f"Set model.learning_rate below {schedule.learning_rate:g}.",
                    code=Code.TRAINING_DIVERGED,
                    key="model.learning_rate",
                )
            if not schedule.patience or losses[-1] == min(losses):
                best_weights = copy.deepcopy(averaged_network.state_dict())
            elif epoch + 1 - np.argmin(losses) >= schedule.patience:
                break
        network.eval().load_state_dict(best_weights)
        return LearningCurve(stage, losses)

    def _run_step(self, network: Network, optimizer: torch.optim.Optimizer, batch: Batch, targets: TargetBatch) -> None:
        # Mixed precision: the weights stay in float32. Threads share autocast's cache, so with the cache enabled the
        # rounding would depend on what else is running.
        with torch.autocast("cpu", torch.bfloat16, should_use_bfloat16(self.device), cache_enabled=False):
            loss = network.compute_loss(batch, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def _initialize_layers(self, network: Network) -> None:
        """Move `network` to the device, seed its dropout, and fill the buffers that depend on the training set."""
        generator = torch.Generator(self.device).manual_seed(self.seed)
        for module in network.to(self.device).modules():
            if isinstance(module, SeededDropout):
                module.generator = generator
            elif isinstance(module, OutputHead):
                module.base_logits.copy_(torch.as_tensor(self.train_set.targets.compute_base_logits()))
            elif isinstance(module, FeatureWeighting) and self.validation_set.features.table.width:
                means, weights = compute_univariate_weights(self.train_set)
                module.mean.copy_(torch.as_tensor(means))
                module.weight.copy_(torch.as_tensor(weights))

    def _iterate_shuffled_batches(self, first_loader: BatchLoader) -> Iterator[tuple[Batch, TargetBatch]]:
        """Yield batches without end. Each comes from one shard, which is itself a random sample of persons."""
        rng = np.random.default_rng(self.seed)
        while True:
            for index in rng.permutation(len(self.train_set.shards)):
                shard = self.train_set.shards[index]
                # The first shard stays on the device.
                loader = BatchLoader(shard.load_features(), self.device) if index else first_loader
                targets = self.train_set.targets[shard.rows]
                # Batches have nearly equal sizes, because batch normalization fails on a remainder of one or two rows.
                for rows in np.array_split(rng.permutation(len(loader)), math.ceil(len(loader) / self.batch_size)):
                    if len(rows) > 1:
                        yield loader.load_inputs(rows), loader.load_targets(targets, rows)


def predict_batches(network: Network, loader: BatchLoader) -> np.ndarray:
    """Return the float64 outputs of `network`, in evaluation mode, for every row of `loader`."""
    batch_count = max(math.ceil(len(loader) / _PREDICTION_BATCH_SIZE), 1)
    network.eval()
    with torch.no_grad():
        outputs = [network(loader.load_inputs(rows)) for rows in np.array_split(np.arange(len(loader)), batch_count)]
        return torch.cat(outputs).cpu().double().numpy()


def _recompute_batch_norm(network: Network, loader: BatchLoader, rows: np.ndarray) -> None:
    """Replace the running statistics, which match neither averaged weights nor disabled dropout and bias the risks."""
    if layers := [module for module in network.eval().modules() if isinstance(module, nn.BatchNorm2d)]:
        for layer in layers:
            layer.train().momentum = 1.0
        with torch.no_grad():
            network(loader.load_inputs(rows))
