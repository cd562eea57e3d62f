"""The residual network (ResNet) of Tan et al. (2018), which reads the static features."""

from math import prod
from typing import Literal, override

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from chartcast.core.features import FeatureSet
from chartcast.models.base import LearningCurve
from chartcast.models.networks.base import (
    NETWORK_SEARCH_SPACE,
    TABULAR_WEIGHT_DECAY,
    DropoutRate,
    NetworkModel,
    PaperScheduleSettings,
)
from chartcast.models.networks.batches import Batch, InputDimensions
from chartcast.models.networks.layers import FeatureWeighting, Network, OutputHead, SeededDropout, build_mlp
from chartcast.models.networks.training import Schedule, Trainer

PAPER_SCHEDULE = Schedule(epochs=100, learning_rate=0.001, decay_factor=0.5, decay_epochs=10)
FEATURE_MAP_CHANNELS, FEATURE_MAP_SIZE = 16, (4, 4)
BLOCK_WIDTHS = (16, 24, 32, 48)


class ResNetSettings(PaperScheduleSettings):
    """Hyperparameters of `resnet`.

    Attributes:
        static: The kind of feature table.
        dropout: Dropout rate after the input projection.
    """

    static: Literal["I", "II", "III", "summaries"] = "III"
    dropout: DropoutRate = 0.3
    weight_decay: NonNegativeFloat = TABULAR_WEIGHT_DECAY

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(table=self.static, has_hinge_features=self.static == "summaries")


class Bottleneck(nn.Module):
    """A residual block of batch-normalized 1x1, 3x3 and 1x1 convolutions, from `in_channels` to `out_channels`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        width = out_channels // 2
        self.residual = nn.Sequential(
            *(nn.Conv2d(in_channels, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, out_channels, 1, bias=False), last_norm := nn.BatchNorm2d(out_channels)),
        )
        nn.init.constant_(last_norm.weight, 0.1)  # each block starts close to its shortcut
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.residual(x)).relu()


class ResNetBranch(Network):
    """Bottleneck blocks on a small feature map, which is a learned projection because columns have no spatial order.

    Average pooling dilutes the few columns that matter most, such as age, so the dense layers also read the projection.

    Args:
        dimensions: The input and output sizes.
        dropout: Dropout rate after the input projection.
    """

    activation_widths = (FEATURE_MAP_CHANNELS * prod(FEATURE_MAP_SIZE), BLOCK_WIDTHS[1], BLOCK_WIDTHS[3], 32)

    def __init__(self, dimensions: InputDimensions, dropout: float) -> None:
        super().__init__()
        projection_width = self.activation_widths[0]
        self.dropout = SeededDropout(dropout)
        self.feature_weighting = FeatureWeighting(dimensions.table_width)
        self.projection = nn.Linear(dimensions.table_width, projection_width)
        self.blocks = nn.ModuleList(map(Bottleneck, (FEATURE_MAP_CHANNELS, *BLOCK_WIDTHS), BLOCK_WIDTHS, strict=False))
        self.dense = build_mlp(BLOCK_WIDTHS[-1] + projection_width, 64, 32)
        self.head = OutputHead(32, dimensions.group_index)

    def compute_activations(self, batch: Batch) -> list[Tensor]:
        """Return the intermediate activations for `batch` that the hybrid fuses, from shallow to deep."""
        projected = self.projection(self.feature_weighting(batch.table))
        dropped = self.dropout(projected)
        x, pooled = dropped.reshape(-1, *FEATURE_MAP_SIZE, FEATURE_MAP_CHANNELS).permute(0, 3, 1, 2), []
        for block in self.blocks:
            x = block(x)
            pooled.append(x.mean((2, 3)))
        return [projected, pooled[1], pooled[3], self.dense(torch.cat([pooled[3], dropped.relu()], 1))]

    @override
    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.compute_activations(batch)[-1])


class ResNet(NetworkModel):
    """The `resnet` model: the hybrid's ResNet branch alone."""

    Settings = ResNetSettings
    description = "a residual network on the static features"
    search_space = NETWORK_SEARCH_SPACE

    @staticmethod
    @override
    def build_network(settings: ResNetSettings, dimensions: InputDimensions) -> Network:
        return ResNetBranch(dimensions, settings.dropout)

    @staticmethod
    @override
    def train_network(settings: ResNetSettings, network: Network, trainer: Trainer) -> list[LearningCurve]:
        return [trainer.train_stage(network, settings.select_schedule(PAPER_SCHEDULE), "ResNet")]
