"""The fitted transformation from a cohort's histories to a model's features."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.features import ColumnStatistic, FeatureColumn, Features, FeatureSet, Matrix, TableKind
from chartcast.core.parallel import map_jobs
from chartcast.core.sharded_dataset import FeatureShard, SpilledFeatures
from chartcast.core.state import KeyMap, State
from chartcast.core.storage.temp_directory import TempDirectory
from chartcast.core.time import DAY
from chartcast.features.cutoffs import Cutoffs, get_cutoffs
from chartcast.features.downsampling import downsample_measurements
from chartcast.features.feature_names import EARLIER_VISITS_FEATURE, TIME_SINCE_INDEX_FEATURE, VISIT_GAP_FEATURE
from chartcast.features.feature_specs import FeatureSpec, make_static_spec, make_step_spec, make_summary_spec
from chartcast.features.grid import Grid
from chartcast.features.sequences import build_steps
from chartcast.features.tabular import Context, SummaryTable, compute_context
from chartcast.features.time_bins import TimeBins
from chartcast.features.vocabulary import Vocabulary

_FEATURE_SET_KEYS = KeyMap(
    {
        "bin": "bin",
        "thin": "thin",
        "text": "text",
        "max_words": "max_words",
        "earlier_diagnoses": "earlier_diagnoses",
        "max_codes": "max_codes",
        "max_numbers": "max_numbers",
        "table": "table",
        "bends": "has_hinge_features",
        "series": "series",
        "sequence": "sequence",
        "max_steps": "max_steps",
    }
)
_FLAT_GRID_STATISTICS: dict[TableKind, ColumnStatistic] = {
    "III": ColumnStatistic.IS_MISSING,
    "grid": ColumnStatistic.ALIGNED_MEAN,
}
"""The table kinds that include the flattened grid, and what each cell then holds."""


class FeatureColumns(NamedTuple):
    """The metadata of all features, in the order in which they are computed.

    Attributes:
        table: Columns of `Features.table`.
        series: Channels of `Features.series`.
        steps: Columns of `Features.steps`.
    """

    table: list[FeatureColumn]
    series: list[FeatureColumn]
    steps: list[FeatureColumn]


@dataclass(frozen=True)
class Featurizer:
    """Computes the features of one feature set, with a vocabulary and scalers fitted on training patients.

    Attributes:
        feature_set: The representations to compute.
        vocabulary: The variables that become inputs.
        time_bins: Width and number of time bins.
        table: Aggregates at each prediction time, or None if not requested.
        grid: The regular grid, or None if not requested.
        steps: Aggregates at each step of a sequence, or None if not requested.
    """

    feature_set: FeatureSet
    vocabulary: Vocabulary
    time_bins: TimeBins
    table: SummaryTable | None
    grid: Grid | None
    steps: SummaryTable | None

    @classmethod
    def fit(cls, cohort: Cohort, feature_set: FeatureSet) -> Featurizer:
        """Return the featurizer for `feature_set`, fitted on the training rows `cohort`.

        The vocabulary is counted over all rows. Scalers and DTW templates converge with far fewer, so use a sample.
        """
        vocabulary = Vocabulary.fit(cohort, feature_set, keep_named_columns=True)
        sample = downsample_measurements(cohort.load_sample(), feature_set.thin)
        history, cutoffs, person = sample.history, get_cutoffs(sample), sample["group"]
        time_bins = TimeBins.fit(sample, cutoffs, feature_set.bin)
        time_constant = time_bins.span // 8

        table = grid = step_table = None
        if spec := _make_table_spec(feature_set.table, time_bins, by_visit=cohort.visits is not None):
            context = _compute_row_context(sample, cutoffs)
            table = SummaryTable.fit(spec, vocabulary, time_constant, history, cutoffs, context, person)
        if feature_set.series != "none" or feature_set.table in _FLAT_GRID_STATISTICS:
            grid = Grid.fit(history, cutoffs, person, vocabulary, time_bins)
        if feature_set.sequence != "none":
            spec, steps = make_step_spec(feature_set.sequence), build_steps(sample, cutoffs, time_bins, feature_set)
            step_table = SummaryTable.fit(
                spec, vocabulary, time_constant, history, steps.cutoffs, steps.context, person[steps.row_index]
            )
        return cls(feature_set, vocabulary, time_bins, table, grid, step_table)

    def transform(self, cohort: Cohort) -> Features:
        """Return the features of every row of `cohort`, in memory."""
        shards = self.build_shards(cohort, None)
        if len(shards) == 1:
            return shards[0].load_features()
        row_order = np.argsort(np.concatenate([shard.rows for shard in shards]))
        return Features.stack([shard.load_features() for shard in shards])[row_order]

    def build_shards(self, cohort: Cohort, temp_directory: TempDirectory | None) -> list[FeatureShard]:
        """Return the features of `cohort` by shard, each spilled to `temp_directory` once built unless that is None."""

        def build_shard(rows: np.ndarray) -> FeatureShard:
            features = self.transform_shard(cohort.load_shard(rows), {})
            return FeatureShard(rows, SpilledFeatures.write(features, temp_directory) if temp_directory else features)

        return map_jobs(build_shard, cohort.split_shards(), "Building features", parallel=True)

    def transform_shard(self, shard: Cohort, table_cache: dict[Hashable, Matrix]) -> Features:
        """Compute the features of one shard.

        Args:
            shard: Result of `Cohort.load_shard`.
            table_cache: Tables already computed for `shard`, updated in place. Feature sets often share a table.

        Returns:
            The features of each row of `shard`.
        """
        shard = downsample_measurements(shard, self.feature_set.thin)
        history, cutoffs = shard.history, get_cutoffs(shard)
        features = Features.from_table(Matrix.create_empty(len(shard)))
        if self.table:
            if (cache_key := (self.feature_set.thin, self.table.cache_key)) not in table_cache:
                table_cache[cache_key] = self.table.transform(history, cutoffs, _compute_row_context(shard, cutoffs))
            features = replace(features, table=self._add_hinge_features(self.table, table_cache[cache_key]))
        if self.grid:
            features = self._add_grid_features(features, self.grid, self.grid.compute_means(history, cutoffs))
        if not self.steps:
            return features
        steps = build_steps(shard, cutoffs, self.time_bins, self.feature_set)
        step_matrix = self._add_hinge_features(self.steps, self.steps.transform(history, steps.cutoffs, steps.context))
        return replace(features, steps=step_matrix, sequence=steps.sequence, gaps=steps.gaps, stride=steps.stride)

    def _add_hinge_features(self, table: SummaryTable, matrix: Matrix) -> Matrix:
        if not self.feature_set.has_hinge_features:
            return matrix
        return Matrix(np.hstack([matrix.numbers, np.abs(matrix.numbers[:, table.level_indices])]), matrix.codes)

    def _add_grid_features(self, features: Features, grid: Grid, bin_means: np.ndarray) -> Features:
        is_missing = np.isnan(bin_means).astype(np.float32)
        if statistic := _FLAT_GRID_STATISTICS.get(self.feature_set.table):
            cells = is_missing if statistic is ColumnStatistic.IS_MISSING else grid.fill_gaps(bin_means, aligned=True)
            numbers = np.hstack([features.table.numbers, cells.reshape(len(cells), -1)])
            features = replace(features, table=Matrix(numbers, features.table.codes))
        if self.feature_set.series == "none":
            return features
        imputed = grid.fill_gaps(bin_means, aligned=self.feature_set.series == "aligned")
        # DTW discards the measurement times, so the unaligned observation mask is added as further channels.
        return replace(features, series=np.concatenate([imputed, 1 - is_missing], axis=2))

    @property
    def columns(self) -> FeatureColumns:
        """The metadata of the features that `transform` returns."""
        table, grid, steps = self.table, self.grid, self.steps
        statistic = _FLAT_GRID_STATISTICS.get(self.feature_set.table)
        grid_columns = grid.list_flat_columns(statistic) if grid and statistic else []
        table_columns = self._list_number_columns(table) + grid_columns + table.code_columns if table else grid_columns
        channels = []
        if grid and self.feature_set.series != "none":
            channels = grid.list_channels(ColumnStatistic.MEAN) + grid.list_channels(ColumnStatistic.IS_MEASURED)
        step_columns = self._list_number_columns(steps) + steps.code_columns if steps else []
        return FeatureColumns(table_columns, channels, step_columns)

    def _list_number_columns(self, table: SummaryTable) -> list[FeatureColumn]:
        hinge_indices = table.level_indices if self.feature_set.has_hinge_features else ()
        return table.number_columns + [table.number_columns[index]._replace(is_hinge=True) for index in hinge_indices]

    def state(self) -> State:
        """Return the form that is stored in a model file."""
        stored_feature_set = _FEATURE_SET_KEYS.to_stored(self.feature_set)
        state = State({"view": stored_feature_set, "timescale": self.time_bins, **self.vocabulary.to_stored()})
        for key, component in (("table", self.table), ("grid", self.grid), ("steps", self.steps)):
            if component:
                state.add_child(key, component.state())
        return state

    @classmethod
    def restore(cls, state: State) -> Featurizer:
        """Return the featurizer that was stored as `state`."""
        values = state.values
        vocabulary, time_bins = Vocabulary.restore(values), TimeBins.restore(*values["timescale"])
        table = SummaryTable.restore(state.get_child("table"), vocabulary) if "table" in values else None
        steps = SummaryTable.restore(state.get_child("steps"), vocabulary) if "steps" in values else None
        grid = Grid.restore(state.get_child("grid"), vocabulary, time_bins) if "grid" in values else None
        feature_set = FeatureSet(**_FEATURE_SET_KEYS.from_stored(values["view"]))
        return cls(feature_set, vocabulary, time_bins, table, grid, steps)


def _make_table_spec(kind: TableKind, time_bins: TimeBins, *, by_visit: bool) -> FeatureSpec | None:
    if kind == "summaries":
        return make_summary_spec(time_bins, by_visit=by_visit)
    return make_static_spec(with_means=kind != "I") if kind in ("I", "II", "III") else None


def _compute_row_context(cohort: Cohort, cutoffs: Cutoffs) -> Context:
    """Return age, and either the time since the index date or the number and spacing of visits."""
    context, elapsed_days = compute_context(cohort.history, cutoffs), cohort["elapsed"] / DAY
    if not cohort.visits:
        return context | {TIME_SINCE_INDEX_FEATURE: elapsed_days}
    earlier_visit_count = cohort.visits.number[cohort["position"]].astype(np.float64)
    gap_days = np.where(earlier_visit_count > 0, elapsed_days, np.nan)
    return context | {EARLIER_VISITS_FEATURE: earlier_visit_count, VISIT_GAP_FEATURE: gap_days}
