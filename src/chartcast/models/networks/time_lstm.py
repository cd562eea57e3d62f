"""The time-aware LSTM of Kuang et al. (2019).

    p = (d / 60, (d / 180)^2, (d / 365)^3)        d is the gap in days since the previous visit
    f = sigmoid(W_f [h, x] + P_f p + b_f)         the other gates do not receive p

p is appended to the input of a standard LSTM, whose weights for p are fixed at zero outside the forget gate. This is
the same cell, and it runs on PyTorch's fused kernels.
"""

from typing import Annotated, Literal, override

import torch
from pydantic import Field
from torch import Tensor, nn

from chartcast.core.features import FeatureSet, StepInputs
from chartcast.models.base import LearningCurve, SearchRange
from chartcast.models.networks.base import NETWORK_SEARCH_SPACE, DropoutRate, HiddenSize, NetworkModel, NetworkSettings
from chartcast.models.networks.batches import Batch, InputDimensions, TargetBatch
from chartcast.models.networks.layers import Network, OutputHead, SeededDropout, compute_weighted_cross_entropy
from chartcast.models.networks.training import Trainer

MAX_GAP_TERM = 25.0
"""The cubic term would reach 1,000 at ten years, and saturate the gate."""


class TimeLstmSettings(NetworkSettings):
    """Hyperparameters of `time-lstm`.

    Attributes:
        hidden: Size of the LSTM state.
        alpha: Weight of the mean loss over all visits (target replication). The last visit's loss has 1 - alpha.
        dropout: Dropout rate before the output layer.
        max_visits: Maximum number of most recent visits to read.
        gap: Which gates receive the gap: the forget gate ("gate"), all of them ("input") or "none".
        pooling: Whether the output layer reads the last hidden state or the mean of all of them.
        inputs: The kind of features in each step.
    """

    hidden: HiddenSize = 120
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    dropout: DropoutRate = 0.4
    max_visits: Annotated[int, Field(ge=1, le=1000)] | None = None
    gap: Literal["gate", "input", "none"] = "gate"
    pooling: Literal["last", "mean"] = "last"
    inputs: StepInputs = "levels"

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(
            sequence=self.inputs, has_hinge_features=self.inputs == "levels", max_steps=self.max_visits
        )


def encode_gaps(days: Tensor) -> Tensor:
    """Return the vector p for each gap in `days`, along a new last axis of size 3."""
    return torch.stack([days / 60, (days / 180) ** 2, (days / 365) ** 3], -1).clamp(max=MAX_GAP_TERM)


class TimeAwareLstm(Network):
    """An LSTM over visits whose forget gate receives the gap since the previous visit.

    Args:
        settings: The hyperparameters.
        dimensions: The input and output sizes.
    """

    def __init__(self, settings: TimeLstmSettings, dimensions: InputDimensions) -> None:
        super().__init__()
        self.alpha, self.pooling, hidden_size = settings.alpha, settings.pooling, settings.hidden
        self.cell = nn.LSTM(dimensions.step_width + 3, hidden_size, batch_first=True)
        self.dropout = SeededDropout(settings.dropout)
        self.head = OutputHead(hidden_size, dimensions.group_index)

        # PyTorch stacks the gates' weights in the order input, forget, cell, output.
        gap_rows = {"gate": slice(hidden_size, 2 * hidden_size), "input": slice(None), "none": slice(0)}[settings.gap]
        input_weights = self.cell.get_parameter("weight_ih_l0")
        gradient_mask = torch.ones_like(input_weights)
        gradient_mask[:, -3:] = 0
        gradient_mask[gap_rows, -3:] = 1
        nn.init.zeros_(input_weights[:, -3:])
        # A weight that starts at zero and always has a zero gradient stays at zero, under Adam and weight decay too.
        input_weights.register_hook(lambda gradient: gradient * gradient_mask.to(gradient))

    def compute_hidden_states(self, batch: Batch) -> Tensor:
        """Return the hidden states for `batch`, shape (row_count, step_count, hidden_size)."""
        # Padding comes after the valid steps, so it cannot affect their states.
        return self.cell(torch.cat([batch.steps, encode_gaps(batch.gaps)], -1))[0]

    @override
    def forward(self, batch: Batch) -> Tensor:
        states = self.compute_hidden_states(batch)
        if self.pooling == "last":
            return self.head(self.dropout(_select_last_step(states, batch.lengths)))
        is_valid = torch.arange(states.shape[1], device=states.device) < batch.lengths[:, None]
        return self.head(self.dropout((states * is_valid[..., None]).sum(1) / batch.lengths[:, None]))

    @override
    def compute_loss(self, batch: Batch, targets: TargetBatch) -> Tensor:
        """Return alpha * the mean loss over visits + (1 - alpha) * the last visit's loss (target replication)."""
        if self.pooling == "mean":  # there is one output per sequence, so no target is replicated
            return super().compute_loss(batch, targets)
        step_logits = self.head(self.dropout(self.compute_hidden_states(batch)))
        step_losses = compute_weighted_cross_entropy(step_logits, targets.step_values, targets.step_weight)
        visit_counts = (targets.step_weight > 0).any(2).sum(1).clamp(min=1)
        replicated_term = self.alpha * step_losses.sum(1) / visit_counts
        return (replicated_term + (1 - self.alpha) * _select_last_step(step_losses, batch.lengths)).mean()


def _select_last_step(step_values: Tensor, lengths: Tensor) -> Tensor:
    return step_values[torch.arange(len(lengths), device=lengths.device), lengths - 1]


class TimeLstm(NetworkModel):
    """The `time-lstm` model: a `TimeAwareLstm` trained with early stopping."""

    Settings = TimeLstmSettings
    description = "an LSTM whose forget gate receives the gap between visits (after Kuang et al., 2019)"
    search_space = NETWORK_SEARCH_SPACE | {
        "hidden": SearchRange(32, 256),
        "alpha": SearchRange(0.0, 1.0, is_log_scale=False),
    }

    @staticmethod
    @override
    def build_network(settings: TimeLstmSettings, dimensions: InputDimensions) -> Network:
        return TimeAwareLstm(settings, dimensions)

    @staticmethod
    @override
    def train_network(settings: TimeLstmSettings, network: Network, trainer: Trainer) -> list[LearningCurve]:
        return [trainer.train_stage(network, settings.make_early_stopping_schedule(), "time-aware LSTM")]
