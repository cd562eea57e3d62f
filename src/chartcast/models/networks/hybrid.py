"""The hybrid of Tan et al. (2018): a ResNet and an LSTM, fused by a multi-residual multi-scale network."""

from dataclasses import replace
from functools import partial
from typing import Literal, override

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from chartcast.core.features import Examples, Features, FeatureSet, Matrix
from chartcast.core.glm import fit_logistic
from chartcast.models.base import LearningCurve
from chartcast.models.networks import lstm, resnet
from chartcast.models.networks.base import RECURRENT_SEARCH_SPACE, TABULAR_WEIGHT_DECAY, DropoutRate, NetworkModel
from chartcast.models.networks.batches import Batch, BatchLoader, InputDimensions
from chartcast.models.networks.layers import Network, OutputHead, SeededDropout
from chartcast.models.networks.training import Schedule, Trainer, predict_batches

PAPER_SCHEDULE = Schedule(epochs=50, learning_rate=0.0003, decay_factor=0.2, decay_epochs=10)
KERNEL_SIZES = (1, 3, 5)
FUSION_LENGTH, FUSION_CHANNELS = 16, 12


class HybridSettings(lstm.LstmSettings):
    """Hyperparameters of `hybrid`, in addition to those of `lstm`.

    Attributes:
        static: The kind of feature table that the ResNet branch reads.
        dropout: Dropout rate in both branches and in the fusion network.
    """

    static: Literal["I", "II", "III", "summaries"] = "summaries"
    dropout: DropoutRate = 0.3
    weight_decay: NonNegativeFloat = TABULAR_WEIGHT_DECAY

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(
            table=self.static,
            has_hinge_features=self.static == "summaries",
            series="aligned" if self.align else "filled",
        )


class MultiScaleConvolution(nn.Module):
    """One residual function: parallel convolutions of several kernel sizes, then a pointwise convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.parallel_convolutions = nn.ModuleList(
            nn.Conv1d(FUSION_CHANNELS, FUSION_CHANNELS // 2, size, padding=size // 2) for size in KERNEL_SIZES
        )
        self.pointwise_convolution = nn.Conv1d(len(KERNEL_SIZES) * FUSION_CHANNELS // 2, FUSION_CHANNELS, 1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        outputs = [convolution(x) for convolution in self.parallel_convolutions]
        return self.pointwise_convolution(torch.cat(outputs, 1).relu())


class MultiResidualBlock(nn.Module):
    """Computes x + F_1(x) + ... + F_k(x), with `function_count` residual functions."""

    def __init__(self, function_count: int = 2) -> None:
        super().__init__()
        self.functions = nn.ModuleList(MultiScaleConvolution() for _ in range(function_count))

    @override
    def forward(self, x: Tensor) -> Tensor:
        return x + sum(function(x) for function in self.functions)


class FusionNetwork(Network):
    """Learns the residual of a weighted sum of the two branches' logits. Its table is the output of `HybridBranches`.

    Args:
        activation_width: Total number of intermediate activations of both branches.
        dimensions: The input and output sizes.
        dropout: Dropout rate of the activations and before the output layer.
    """

    branch_weights: Tensor

    def __init__(self, activation_width: int, dimensions: InputDimensions, dropout: float) -> None:
        super().__init__()
        self.dropout = SeededDropout(dropout)
        self.projection = nn.Linear(activation_width, FUSION_CHANNELS * FUSION_LENGTH)
        self.blocks = nn.Sequential(MultiResidualBlock(), MultiResidualBlock())
        self.head = OutputHead(FUSION_CHANNELS * FUSION_LENGTH, dimensions.group_index)
        self.register_buffer("branch_weights", torch.zeros(2))

    @override
    def forward(self, batch: Batch) -> Tensor:
        activations, branch_logits = self._split_table(batch.table)
        x = self.blocks(self.projection(self.dropout(activations)).reshape(-1, FUSION_CHANNELS, FUSION_LENGTH))
        return branch_logits @ self.branch_weights + self.head(self.dropout(x.flatten(1).relu()))

    def _split_table(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activations, and the centered branch logits of shape (row_count, target_count, 2)."""
        width = self.projection.in_features
        return table[:, :width], table[:, width:].reshape(len(table), 2, -1).transpose(1, 2)

    def fit_branch_weights(self, validation_set: Examples) -> None:
        """Fit the stacking weights on `validation_set`, since the training set would favor an overfitted branch."""
        targets = validation_set.targets
        is_observed = targets.is_observed
        base_logits = np.broadcast_to(targets.compute_base_logits(), is_observed.shape)[is_observed]
        table = torch.as_tensor(validation_set.features.table.numbers)
        branch_logits = self._split_table(table)[1].numpy()[is_observed]
        offset = base_logits + branch_logits.mean(1)
        values, weights = targets.values[is_observed], targets.weight[is_observed]
        deviations, _ = fit_logistic(branch_logits, values, offset=offset, weights=weights, prior_sd=0.3)
        self.branch_weights.copy_(torch.as_tensor(0.5 + deviations))


class HybridBranches(Network):
    """Both branches. The output concatenates their intermediate activations, then their logits minus the base logits.

    Args:
        settings: The hyperparameters.
        dimensions: The input and output sizes.
    """

    def __init__(self, settings: HybridSettings, dimensions: InputDimensions) -> None:
        super().__init__()
        self.resnet = resnet.ResNetBranch(dimensions, settings.dropout)
        self.lstm = lstm.LstmBranch(dimensions, settings.hidden, settings.dropout)

    @override
    def forward(self, batch: Batch) -> Tensor:
        static, dynamic = self.resnet.compute_activations(batch), self.lstm.compute_activations(batch)
        static_logits = self.resnet.head(static[-1]) - self.resnet.head.base_logits
        dynamic_logits = self.lstm.head(dynamic[-1]) - self.lstm.head.base_logits
        return torch.cat([*static, *dynamic, static_logits, dynamic_logits], 1)


class HybridNetwork(Network):
    """The branches followed by the fusion network, with the hyperparameters `settings`, for inputs of `dimensions`."""

    def __init__(self, settings: HybridSettings, dimensions: InputDimensions) -> None:
        super().__init__()
        self.branches = HybridBranches(settings, dimensions)
        activation_width = sum(self.branches.resnet.activation_widths + self.branches.lstm.activation_widths)
        self.fusion = FusionNetwork(activation_width, dimensions, settings.dropout)

    @override
    def forward(self, batch: Batch) -> Tensor:
        return self.fusion(batch._replace(table=self.branches(batch)))


class Hybrid(NetworkModel):
    """The `hybrid` model. Each branch is trained separately, then the fusion network on the frozen branches."""

    Settings = HybridSettings
    description = (
        "a residual network on the static features and a five-layer LSTM on the binned series, fused by a "
        "multi-residual multi-scale network (after Tan et al., 2018)"
    )
    search_space = RECURRENT_SEARCH_SPACE

    @staticmethod
    @override
    def build_network(settings: HybridSettings, dimensions: InputDimensions) -> Network:
        return HybridNetwork(settings, dimensions)

    @staticmethod
    @override
    def train_network(settings: HybridSettings, network: HybridNetwork, trainer: Trainer) -> list[LearningCurve]:
        branches = network.branches
        resnet_curve = trainer.train_stage(branches.resnet, settings.select_schedule(resnet.PAPER_SCHEDULE), "ResNet")
        lstm_curve = trainer.train_stage(branches.lstm, settings.select_schedule(lstm.PAPER_SCHEDULE), "LSTM")

        extract_features = partial(_extract_fusion_features, branches, trainer.device)
        train_set = trainer.train_set.map_features(extract_features)
        validation_set = replace(trainer.validation_set, features=extract_features(trainer.validation_set.features))
        network.fusion.fit_branch_weights(validation_set)
        fusion_trainer = replace(trainer, train_set=train_set, validation_set=validation_set)
        fusion_curve = fusion_trainer.train_stage(network.fusion, settings.select_schedule(PAPER_SCHEDULE), "fusion")
        return [resnet_curve, lstm_curve, fusion_curve]


def _extract_fusion_features(branches: HybridBranches, device: torch.device, features: Features) -> Features:
    """Return the output of the trained `branches` as a feature table."""
    outputs = predict_batches(branches, BatchLoader(features, device)).astype(np.float32)
    return Features.from_table(replace(Matrix.create_empty(len(outputs)), numbers=outputs))
