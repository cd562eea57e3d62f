"""The baselines of Tan et al. (2018): an LSTM or a GRU whose last state is concatenated with the static features."""

from typing import Literal, override

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from chartcast.core.features import FeatureSet
from chartcast.models.base import LearningCurve
from chartcast.models.networks.base import (
    RECURRENT_SEARCH_SPACE,
    TABULAR_WEIGHT_DECAY,
    DropoutRate,
    HiddenSize,
    NetworkModel,
    NetworkSettings,
)
from chartcast.models.networks.batches import Batch, InputDimensions
from chartcast.models.networks.layers import FeatureWeighting, Network, OutputHead, SeededDropout, build_mlp
from chartcast.models.networks.training import Trainer

HINGE_CENTER = 0.6
"""The typical absolute value of a scaled measurement. Training converges faster on centered inputs."""


class ConcatSettings(NetworkSettings):
    """Hyperparameters of `lstm-concat` and `gru-concat`.

    Attributes:
        static: The kind of feature table.
        align: Whether to align the series by dynamic time warping (DTW).
        flexible: Also give the recurrent layer each measurement's absolute deviation from the median.
        hidden: Size of the recurrent state and of the encoded static features.
        dropout: Dropout rate before the output layer.
    """

    static: Literal["I", "II", "III", "summaries"] = "I"
    align: bool = False
    flexible: bool = False
    hidden: HiddenSize = 64
    dropout: DropoutRate = 0.2
    weight_decay: NonNegativeFloat = TABULAR_WEIGHT_DECAY

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(
            table=self.static,
            has_hinge_features=self.static == "summaries",
            series="aligned" if self.align else "filled",
        )


class ConcatNetwork(Network):
    """One recurrent layer on the series and one dense layer on the table, concatenated before the output.

    Args:
        recurrent_class: The type of the recurrent layer.
        settings: The hyperparameters.
        dimensions: The input and output sizes.
    """

    def __init__(
        self, recurrent_class: type[nn.GRU | nn.LSTM], settings: ConcatSettings, dimensions: InputDimensions
    ) -> None:
        super().__init__()
        table_width, channel_count = dimensions.table_width, dimensions.channel_count
        # The first half of the channels are values, and the rest indicate which values were measured.
        self.hinge_count = channel_count // 2 if settings.flexible else 0
        self.recurrent = recurrent_class(channel_count + self.hinge_count, settings.hidden, batch_first=True)
        self.static = nn.Sequential(FeatureWeighting(table_width), build_mlp(table_width, settings.hidden))
        self.dropout = SeededDropout(settings.dropout)
        self.head = OutputHead(2 * settings.hidden, dimensions.group_index)

    @override
    def forward(self, batch: Batch) -> Tensor:
        hinge_features = batch.series[..., : self.hinge_count].abs() - HINGE_CENTER
        last_state = self.recurrent(torch.cat([batch.series, hinge_features], 2))[0][:, -1]
        return self.head(self.dropout(torch.cat([last_state, self.static(batch.table)], 1)))


class LstmConcat(NetworkModel):
    """The `lstm-concat` model: a `ConcatNetwork` with an LSTM."""

    Settings = ConcatSettings
    description = "an LSTM whose last state is concatenated with the static features"
    search_space = RECURRENT_SEARCH_SPACE

    @staticmethod
    @override
    def build_network(settings: ConcatSettings, dimensions: InputDimensions) -> Network:
        return ConcatNetwork(nn.LSTM, settings, dimensions)

    @staticmethod
    @override
    def train_network(settings: ConcatSettings, network: Network, trainer: Trainer) -> list[LearningCurve]:
        return [trainer.train_stage(network, settings.make_early_stopping_schedule(), "recurrent network")]


class GruConcat(LstmConcat):
    """The `gru-concat` model: a `ConcatNetwork` with a GRU."""

    description = "a GRU whose last state is concatenated with the static features"

    @staticmethod
    @override
    def build_network(settings: ConcatSettings, dimensions: InputDimensions) -> Network:
        return ConcatNetwork(nn.GRU, settings, dimensions)
