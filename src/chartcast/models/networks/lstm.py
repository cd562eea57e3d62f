"""The five-layer LSTM of Tan et al. (2018), which reads the binned series."""

from typing import override

from torch import Tensor, nn

from chartcast.core.features import FeatureSet
from chartcast.models.base import LearningCurve
from chartcast.models.networks.base import (
    RECURRENT_SEARCH_SPACE,
    DropoutRate,
    HiddenSize,
    NetworkModel,
    PaperScheduleSettings,
)
from chartcast.models.networks.batches import Batch, InputDimensions
from chartcast.models.networks.layers import Network, OutputHead, SeededDropout, build_mlp
from chartcast.models.networks.training import Schedule, Trainer

PAPER_SCHEDULE = Schedule(epochs=500, learning_rate=0.001, decay_factor=0.5, decay_epochs=50)
LAYER_COUNT = 5
DENSE_WIDTHS = (512, 256, 128, 64, 32, 16)


class LstmSettings(PaperScheduleSettings):
    """Hyperparameters of `lstm`.

    Attributes:
        align: Whether to align the series by dynamic time warping (DTW).
        hidden: Size of the state of each LSTM layer.
        dropout: Dropout rate after the input projection.
    """

    align: bool = True
    hidden: HiddenSize = 32
    dropout: DropoutRate = 0.2

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(series="aligned" if self.align else "filled")


class LstmBranch(Network):
    """Stacked LSTM layers with residual connections, without which a stack of five barely trains.

    Args:
        dimensions: The input and output sizes.
        hidden_size: Size of the state of each layer.
        dropout: Dropout rate after the input projection.
    """

    def __init__(self, dimensions: InputDimensions, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = SeededDropout(dropout)
        self.projection = nn.Linear(dimensions.channel_count, hidden_size)
        self.layers = nn.ModuleList(nn.LSTM(hidden_size, hidden_size) for _ in range(LAYER_COUNT))
        self.dense = build_mlp(hidden_size, *DENSE_WIDTHS)
        self.head = OutputHead(DENSE_WIDTHS[-1], dimensions.group_index)
        self.activation_widths = (hidden_size, hidden_size, hidden_size, hidden_size, DENSE_WIDTHS[-1])

    def compute_activations(self, batch: Batch) -> list[Tensor]:
        """Return the intermediate activations for `batch` that the hybrid fuses, from shallow to deep."""
        x, states = self.dropout(self.projection(batch.series.transpose(0, 1))), []
        for layer in self.layers:
            x = x + layer(x)[0]
            states.append(x)
        return [states[0].mean(0), states[0][-1], states[2][-1], x[-1], self.dense(x[-1])]

    @override
    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.compute_activations(batch)[-1])


class Lstm(NetworkModel):
    """The `lstm` model: the hybrid's LSTM branch alone, without static features."""

    Settings = LstmSettings
    description = "a five-layer LSTM on the binned series"
    search_space = RECURRENT_SEARCH_SPACE

    @staticmethod
    @override
    def build_network(settings: LstmSettings, dimensions: InputDimensions) -> Network:
        return LstmBranch(dimensions, settings.hidden, settings.dropout)

    @staticmethod
    @override
    def train_network(settings: LstmSettings, network: Network, trainer: Trainer) -> list[LearningCurve]:
        return [trainer.train_stage(network, settings.select_schedule(PAPER_SCHEDULE), "LSTM")]
