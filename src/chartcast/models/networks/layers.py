"""The base class, loss and layers that several networks share."""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from chartcast.models.networks.batches import Batch, TargetBatch


class Network(nn.Module):
    """A module that maps a `Batch` to logits of shape (row_count, target_count)."""

    def compute_loss(self, batch: Batch, targets: TargetBatch) -> Tensor:
        """Return the training loss of `batch` against `targets`, as a mean over rows."""
        return compute_weighted_cross_entropy(self(batch), targets.values, targets.weight).mean()


def compute_weighted_cross_entropy(logits: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logits` against `values`, times `weight`, summed over the last axis."""
    return binary_cross_entropy_with_logits(logits, values, weight, reduction="none").sum(-1)


class OutputHead(nn.Module):
    """The output layer, which initially predicts each target's base rate.

    The targets of a group share one output. If a group has several intervals, each adds a small output of its own.

    Args:
        input_width: Number of input features.
        group_index: The target group of each target.
    """

    base_logits: Tensor
    group_index: Tensor

    def __init__(self, input_width: int, group_index: list[int]) -> None:
        super().__init__()
        target_count, group_count = len(group_index), max(group_index) + 1
        self.group_output = nn.Linear(input_width, group_count)
        self.target_output = nn.Linear(input_width, target_count) if target_count > group_count else None
        for layer in filter(None, (self.group_output, self.target_output)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        self.register_buffer("base_logits", torch.zeros(target_count))
        self.register_buffer("group_index", torch.tensor(group_index), persistent=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        if self.target_output is None:
            return self.base_logits + self.group_output(x)
        return self.base_logits + self.group_output(x)[..., self.group_index] + 0.2 * self.target_output(x)


class FeatureWeighting(nn.Module):
    """Centers the `width` table columns and applies their univariate weights. Both are fixed before training."""

    mean: Tensor
    weight: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("weight", torch.ones(width))

    @override
    def forward(self, table: Tensor) -> Tensor:
        return (table - self.mean) * self.weight


class SeededDropout(nn.Module):
    """Dropout with probability `rate` and a private generator, so that training in parallel is reproducible."""

    generator: torch.Generator | None = None

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @override
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        uniform = torch.rand(x.shape, generator=self.generator, device=x.device)
        return x * uniform.ge_(self.rate).div_(1 - self.rate)


def build_mlp(*widths: int) -> nn.Sequential:
    """Return a multilayer perceptron with a ReLU after every layer. `widths` starts with the input width."""
    layers = nn.Sequential()
    for input_width, output_width in pairwise(widths):
        linear = nn.Linear(input_width, output_width)
        # With PyTorch's default initialization, the activations of a deep stack vanish.
        nn.init.kaiming_normal_(linear.weight, nonlinearity="relu")
        nn.init.zeros_(linear.bias)
        layers.extend([linear, nn.ReLU()])
    return layers
