"""A linear correction to the logits of one subgroup of patients."""

from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np

from chartcast.core.features import Features, Matrix
from chartcast.core.state import State
from chartcast.models.attribution import Attribution, BackgroundMeans, FeatureGroupIndex
from chartcast.models.base import Model
from chartcast.models.logistic import Logistic, LogisticSettings


class Subgroup(NamedTuple):
    """The rows on one side of the median of a table column. Model files store the fields in this order.

    Attributes:
        column: Index of the column in the scaled table, where the median is zero.
        side: 1 for values above the median, -1 for values below it.
        is_complement: Whether the subgroup is all the other rows instead.
    """

    column: int
    sign: int
    is_complement: bool

    def select_rows(self, table: Matrix) -> np.ndarray:
        """Return the mask of the rows of `table` that are in the subgroup, shape (row_count,)."""
        number_count = table.numbers.shape[1]
        if self.column < number_count:
            values = table.numbers[:, self.column]
        else:
            values = table.codes[:, [self.column - number_count]].toarray()[:, 0]
        return (self.sign * values > 0) != self.is_complement


@dataclass(frozen=True)
class SubgroupCorrection(Logistic):
    """A linear model whose output is zero outside `subgroup`."""

    description = "a linear correction for one subgroup"

    subgroup: Subgroup

    @override
    def predict(self, features: Features) -> np.ndarray:
        return super().predict(features) * self.subgroup.select_rows(features.table)[:, None]

    @override
    def compute_attributions(
        self, features: Features, background: BackgroundMeans, groups: FeatureGroupIndex
    ) -> Attribution:
        # Subgroup membership also contributes, so the closed form for a linear model does not apply.
        return Model.compute_attributions(self, features, background, groups)

    @override
    def state(self) -> State:
        return State({"group": self.subgroup}, super().state().arrays)

    @classmethod
    @override
    def restore(cls, settings: LogisticSettings, state: State) -> Self:
        linear = Logistic.restore(settings, state)
        return cls(linear.weights, linear.intercepts, linear.group_index, Subgroup(*state.values["group"]))
