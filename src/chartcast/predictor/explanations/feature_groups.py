"""Feature groups: the source variables that attributions are reported for, and the feature columns of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chartcast.core.features import FeatureSet
from chartcast.core.history import Variable
from chartcast.features import VISIT_TIMING_FEATURES, Featurizer, get_display_name
from chartcast.features.vocabulary import get_icd_category
from chartcast.models.attribution import FeatureGroupIndex

TIMING_GROUP = "number and spacing of visits"


@dataclass(frozen=True)
class FeatureGroups:
    """Groups all summaries of a test, all levels of a categorical variable, and an ICD category with its codes.

    Attributes:
        featurizers: The fitted featurizer of each feature set.
    """

    featurizers: dict[FeatureSet, Featurizer]

    @cached_property
    def names(self) -> list[str]:
        """The sorted group names. A group's index is its position in this list."""
        blocks = (block for featurizer in self.featurizers.values() for block in featurizer.columns)
        return sorted(
            {TIMING_GROUP, *(self._get_column_group(column.variable) for block in blocks for column in block)}
        )

    @cached_property
    def group_indices(self) -> dict[FeatureSet, FeatureGroupIndex]:
        """For each feature set, the group index of each feature column."""
        index_by_name = {name: index for index, name in enumerate(self.names)}

        def build_index(featurizer: Featurizer) -> FeatureGroupIndex:
            table, series, steps = (
                np.array([index_by_name[self._get_column_group(column.variable)] for column in block], np.int64)
                for block in featurizer.columns
            )
            return FeatureGroupIndex(len(index_by_name), table, series, steps, index_by_name[TIMING_GROUP])

        return {feature_set: build_index(featurizer) for feature_set, featurizer in self.featurizers.items()}

    def map_to_groups(self, variables: Iterable[Variable]) -> list[str | None]:
        """Return the group name of each of `variables`, or None for one that no member reads."""
        names = set(self.names)
        return [name if name in names else None for name in map(self._get_variable_group, variables)]

    @cached_property
    def _input_variables(self) -> set[Variable]:
        vocabularies = [featurizer.vocabulary for featurizer in self.featurizers.values()]
        return {variable for vocabulary in vocabularies for variable in (*vocabulary.numbers, *vocabulary.codes)}

    @cached_property
    def _group_by_variable_name(self) -> dict[str, str]:
        groups = {variable.name: self._get_variable_group(variable) for variable in sorted(self._input_variables)}
        return groups | dict.fromkeys(VISIT_TIMING_FEATURES, TIMING_GROUP)

    def _get_column_group(self, variable_name: str) -> str:
        return self._group_by_variable_name.get(variable_name, get_display_name(variable_name))

    def _get_variable_group(self, variable: Variable) -> str:
        category = get_icd_category(variable)
        return category.code if category and category in self._input_variables else variable.code
