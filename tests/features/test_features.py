"""Feature kernels, compared with reference loops and with dtw-python."""

from dataclasses import replace

import dtw
import numpy as np
import polars as pl
import pytest
from support.factories import make_simulated_study, make_study, make_table

from chartcast.core import cohort as cohort_module
from chartcast.core.errors import StudyError
from chartcast.core.features import ColumnStatistic, FeatureColumn, FeatureSet
from chartcast.core.history import VariableKind
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY, HOUR, MONTH
from chartcast.features import AGE_FEATURE, TIME_SINCE_INDEX_FEATURE, Featurizer, get_display_name
from chartcast.features.aggregations import Statistic, WindowKind, aggregate_values
from chartcast.features.alignment import align_dtw, carry_forward, fit_templates
from chartcast.features.code_features import CodeStatistic, build_code_matrix
from chartcast.features.cutoffs import get_cutoffs
from chartcast.features.grid import compute_bin_means
from chartcast.features.scaler import RobustScaler
from chartcast.features.time_bins import TimeBins
from chartcast.workflow.dataset import Dataset

LABEL_TASK = {"kind": "risk", "predict_at": ["0d", "20d"], "outcomes": {"y": {"table": "patients", "event": "y"}}}
LONG_FORMAT = {"time": "day", "code": "test", "value": "value"}


def make_random_cohort(seed, lookback_days=None):
    rng, event_count = np.random.default_rng(seed), 600
    day = rng.integers(-60, 30, event_count)
    labs = pl.DataFrame(
        {
            "id": rng.integers(0, 12, event_count),
            "day": day,
            "known_day": day + rng.integers(0, 8, event_count),
            "test": rng.choice(["a", "b"], event_count),
            "value": 1e6 + rng.normal(size=event_count),
        }
    )
    patients = pl.DataFrame({"id": range(13), "y": 1})
    codes = labs.select("id", "day", "known_day", "test").unique()
    study = make_study(
        LABEL_TASK | ({"lookback": f"{lookback_days}d"} if lookback_days else {}),
        patients=(patients, {}),
        labs=(labs, LONG_FORMAT | {"known_at": "known_day"}),
        codes=(codes, {"time": "day", "code": "test", "known_at": "known_day"}),
    )
    return Dataset.load(study).cohort, labs


def load_simulated_cohort(task):
    return Dataset.load(make_simulated_study(task)).cohort


def list_visible_results(labs, patient_id, cutoff_day, test, max_lag_days):
    """Return (lag in days, value) pairs, oldest first, with ties in the order in which they became known."""
    results = sorted(
        (day, known_day, value)
        for row_id, day, known_day, row_test, value in labs.rows()
        if (str(row_id), row_test) == (patient_id, test)
    )
    return [
        (cutoff_day - day, value)
        for day, known_day, value in results
        if known_day <= cutoff_day and cutoff_day - day <= max_lag_days
    ]


def map_variable_indices(cohort, table):
    indices = {f"{table}/a": 0, f"{table}/b": 1}
    return np.array([indices.get(variable.code, -1) for variable in cohort.history.variables])


def enumerate_rows(cohort):
    return enumerate(zip(cohort.rows["id"], cohort["predict_at"] // DAY, strict=True))


def aggregate_labs(cohort, window, column_specs):
    indices = map_variable_indices(cohort, "labs")
    return aggregate_values(cohort.history.events, get_cutoffs(cohort), indices, np.array([window]), column_specs)


@pytest.mark.parametrize(("seed", "lookback_days"), [(0, None), (1, 25)])
@pytest.mark.parametrize("window_days", [1000, 7])
def test_aggregates_match_reference_loop(seed, lookback_days, window_days):
    cohort, labs = make_random_cohort(seed, lookback_days)
    column_specs = np.array([(1, 0, statistic) for statistic in Statistic])
    actual = aggregate_labs(cohort, (WindowKind.WITHIN, window_days * DAY), column_specs)
    max_lag_days = min(window_days, lookback_days or window_days)
    for row, (patient_id, cutoff_day) in enumerate_rows(cohort):
        expected = [0, 0] + [np.nan] * 9
        if results := list_visible_results(labs, patient_id, cutoff_day, "b", max_lag_days):
            lags, x = np.array(results).T
            trends = [x[-1] - x[0], x.std(), np.polyfit(-lags, x - x[0], 1)[0]] if lags[0] > lags[-1] else [np.nan] * 3
            expected = [len(x), x.sum(), x.mean(), x.min(), x.max(), x[0], x[-1], *trends, lags[-1]]
        np.testing.assert_allclose(actual[row], expected, rtol=1e-12, atol=1e-7)


def test_exponentially_weighted_mean_matches_reference_loop():
    cohort, labs = make_random_cohort(2)
    actual = aggregate_labs(cohort, (WindowKind.EXPONENTIAL, 9 * DAY), np.array([(0, 0, Statistic.MEAN)]))
    for row, (patient_id, cutoff_day) in enumerate_rows(cohort):
        if results := list_visible_results(labs, patient_id, cutoff_day, "a", 1000):
            lags, values = np.array(results).T
            assert actual[row, 0] == pytest.approx(np.average(values, weights=np.exp(-lags / 9)), abs=1e-7)


def test_code_aggregates_match_reference_loop():
    cohort, labs = make_random_cohort(3, lookback_days=12)
    labs = labs.unique(["id", "day", "known_day", "test"])
    code_indices = np.column_stack([map_variable_indices(cohort, "codes"), np.full(len(cohort.history.variables), -1)])
    column_specs = np.array([(1, statistic) for statistic in CodeStatistic if statistic != CodeStatistic.IS_NEW])
    actual = build_code_matrix(cohort.history.events, get_cutoffs(cohort), code_indices, column_specs, 5 * DAY)
    for row, (patient_id, cutoff_day) in enumerate_rows(cohort):
        lags = [lag for lag, _ in list_visible_results(labs, patient_id, cutoff_day, "b", 12)]
        expected = [1, np.log(1 + len(lags)) / 2, 5 / (5 + lags[-1]), lags[0] / (5 + lags[0])] if lags else [0] * 4
        np.testing.assert_allclose(actual.toarray()[row], expected, atol=1e-6)


def test_bin_means_group_known_values_by_event_time():
    cohort, labs = make_random_cohort(4)
    indices = map_variable_indices(cohort, "labs")
    grid = compute_bin_means(cohort.history.events, get_cutoffs(cohort), indices, 2, 10 * DAY, 4)
    for row, (patient_id, cutoff_day) in enumerate_rows(cohort):
        results = list_visible_results(labs, patient_id, cutoff_day, "a", 40)
        for bin_index, (min_lag, max_lag) in enumerate([(30, 40), (20, 29), (10, 19), (0, 9)]):
            values = [value for lag, value in results if min_lag <= lag <= max_lag]
            np.testing.assert_allclose(grid[row, bin_index, 0], np.mean(values) if values else np.nan)


@pytest.mark.parametrize("bin_count", [1, 2, 7, 20, 48])
def test_align_dtw_matches_dtw_python(bin_count):
    # The template always advances, and the series either repeats its value or advances too.
    step_pattern = dtw.StepPattern(np.array([[1, 1, 0, -1], [1, 0, 0, 1], [2, 1, 1, -1], [2, 0, 0, 1]], float), "N")
    rng = np.random.default_rng(bin_count)
    templates, grid = rng.normal(size=(3, bin_count)), rng.normal(size=(70, bin_count, 3))
    grid[rng.random(grid.shape) < np.linspace(0, 1, 70)[:, None, None]] = np.nan
    aligned = align_dtw(grid, templates)
    for row, variable in np.ndindex(70, 3):
        series, expected = grid[row, ~np.isnan(grid[row, :, variable]), variable], templates[variable]
        if len(series):
            expected = series[dtw.dtw((templates[variable][:, None] - series) ** 2, step_pattern=step_pattern).index2]
        np.testing.assert_array_equal(aligned[row, :, variable], expected)


def test_dtw_alignment_differs_from_forward_fill():
    grid = np.array([[[0.0], [5], [np.nan], [np.nan], [np.nan]]])
    assert align_dtw(grid, np.array([[0.0, 0, 0, 5, 5]])).ravel().tolist() == [0, 0, 0, 5, 5]
    assert carry_forward(grid).ravel().tolist() == [0, 5, 5, 5, 5]

    cohort = load_simulated_cohort("survival")
    aligned = Featurizer.fit(cohort, FeatureSet(series="aligned")).transform(cohort).series
    filled = Featurizer.fit(cohort, FeatureSet(series="filled")).transform(cohort).series
    assert (aligned[..., :3] != filled[..., :3]).mean() > 0.05
    np.testing.assert_array_equal(aligned[..., 3:], filled[..., 3:])


def test_templates_use_complete_series_or_else_bins_with_min_patients():
    grid = np.full((80, 3, 2), np.nan)
    grid[:40, :, 0], grid[40:, 0, 0] = [1, 2, 3], 100
    grid[:20, 0, 1], grid[20:40, 0, 1], grid[:10, 1, 1], grid[:11, 2, 1] = 1, 3, 9, 4
    assert fit_templates(grid, np.arange(80)).tolist() == [[1, 2, 3], [2, 0, 4]]


def test_static_feature_sets_are_nested_as_published():
    cohort = load_simulated_cohort("survival")
    static_1, static_2, static_3 = (
        set(Featurizer.fit(cohort, FeatureSet(table=kind, bin="6mo")).columns.table) for kind in ("I", "II", "III")
    )
    assert {
        FeatureColumn(AGE_FEATURE, ColumnStatistic.VALUE),
        FeatureColumn("drugs/ibuprofen", ColumnStatistic.SUM),
        FeatureColumn("diagnoses/i509", ColumnStatistic.IS_PRESENT),
    } <= static_1
    lab_means = {FeatureColumn(f"labs/{test}", ColumnStatistic.MEAN) for test in ("creatinine", "haemoglobin", "urea")}
    assert static_2 - static_1 == lab_means
    assert static_1 < static_2 < static_3
    assert [column.statistic for column in static_3 - static_2] == [ColumnStatistic.IS_MISSING] * 3 * 6


@pytest.mark.parametrize(
    ("table", "expected"),
    [("I", ["age"]), ("summaries", ["age", "earlier visits", "gap since the visit before"])],
)
def test_only_summary_table_stores_visit_timing_features(table, expected):
    featurizer = Featurizer.fit(load_simulated_cohort("diagnoses"), FeatureSet(table=table))
    assert featurizer.state().values["table"]["context"] == expected


def test_time_since_index_date_has_separate_stored_and_display_names():
    assert TIME_SINCE_INDEX_FEATURE == "time since the anchor"
    assert get_display_name(TIME_SINCE_INDEX_FEATURE) == "time since the index date"
    assert get_display_name("labs/urea") == "labs/urea"


@pytest.mark.parametrize("task", ["survival", "diagnoses"])
def test_sharding_preserves_features_and_every_column_has_metadata(task, monkeypatch):
    cohort = load_simulated_cohort(task)
    feature_set = FeatureSet(table="summaries", has_hinge_features=True, series="aligned", sequence="timed")
    featurizer = Featurizer.fit(cohort, feature_set)
    expected = featurizer.transform(cohort).unshare_steps()
    monkeypatch.setattr(cohort_module, "MAX_SHARD_ROWS", 70)
    assert len(cohort.split_shards()) > 3
    actual = featurizer.transform(cohort).unshare_steps()
    np.testing.assert_array_equal(actual.table.to_dense(), expected.table.to_dense())
    np.testing.assert_array_equal(actual.steps.to_dense(), expected.steps.to_dense())
    np.testing.assert_array_equal(actual.series, expected.series)
    np.testing.assert_array_equal(actual.gaps, expected.gaps)
    assert list(map(len, featurizer.columns)) == [expected.table.width, expected.series.shape[2], expected.steps.width]


@pytest.mark.parametrize(
    ("history_days", "expected_width", "min_bin_count"), [(2, 2 * HOUR, 23), (3650, 6 * MONTH, 19)]
)
def test_default_bin_width_scales_with_history_span(history_days, expected_width, min_bin_count):
    days = -np.random.default_rng(0).uniform(0, history_days, 20_000)
    labs = pl.DataFrame({"id": np.arange(20_000) % 500, "day": days, "test": "a", "value": 1})
    patients = pl.DataFrame({"id": range(500), "y": 1})
    study = make_study(LABEL_TASK | {"predict_at": "0d"}, patients=(patients, {}), labs=(labs, LONG_FORMAT))
    cohort = Dataset.load(study).cohort
    time_bins = TimeBins.fit(cohort, get_cutoffs(cohort), None)
    assert time_bins.width == expected_width
    assert time_bins.bin_count - min_bin_count in (0, 1)
    assert TimeBins.fit(replace(cohort, lookback=DAY), get_cutoffs(cohort), None) == (HOUR, 24)


def test_too_many_bins_raise_study_error():
    cohort, _ = make_random_cohort(0, lookback_days=25)
    with pytest.raises(StudyError, match="36,000 bins") as error:
        TimeBins.fit(cohort, get_cutoffs(cohort), "1min")
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.LIMIT_EXCEEDED, "model.bin")


def test_scaler_is_robust_to_one_person_with_many_outliers():
    values = np.random.default_rng(0).normal(7.4, 0.1, (201, 1))
    clean = RobustScaler.fit(values, np.arange(201))
    outliers, person = np.full((5000, 1), 735.0), np.append(np.arange(201), [201] * 5000)
    contaminated = RobustScaler.fit(np.vstack([values, outliers]), person)
    assert contaminated.center == pytest.approx(clean.center, abs=0.01)
    assert contaminated.scale == pytest.approx(0.1, rel=0.2)
    assert contaminated.transform(np.array([[1e300]])) == pytest.approx(5)


def test_amounts_sum_until_prediction_time_and_default_to_zero():
    doses = [(patient_id, day, "x", patient_id) for patient_id in range(1, 40) for day in (-9, -2, 5)]
    study = make_study(
        LABEL_TASK | {"predict_at": "0d"},
        patients=(pl.DataFrame({"id": range(40), "y": 1}), {}),
        drugs=(make_table("id day test value", *doses), LONG_FORMAT | {"amounts": True}),
    )
    cohort = Dataset.load(study).cohort
    featurizer = Featurizer.fit(cohort, FeatureSet(table="I"))
    assert [variable.kind for variable in featurizer.vocabulary.numbers] == [VariableKind.AMOUNT]
    totals = featurizer.table.scaler.inverse_transform(featurizer.transform(cohort).table.numbers)[:, 0]
    np.testing.assert_allclose(totals, 2 * cohort.rows["id"].cast(int), atol=1e-4)


def test_vocabulary_requires_min_patients_and_pools_rare_codes_by_icd_category():
    rows = [(patient_id, -1, "I10") for patient_id in range(11)]
    rows += [(patient_id, day, "J45") for patient_id in range(10) for day in (-1, -2)]
    rows += [(patient_id, -1, f"K25.{patient_id % 4}") for patient_id in range(12)]
    rows += [(patient_id, 99, "Z00") for patient_id in range(12)]
    study = make_study(
        LABEL_TASK,
        patients=(pl.DataFrame({"id": range(12), "y": 1}), {}),
        dx=(make_table("id day icd", *rows), {"time": "day", "code": "icd"}),
    )
    vocabulary = Featurizer.fit(Dataset.load(study).cohort, FeatureSet(table="I")).vocabulary
    assert [variable.code for variable in vocabulary.codes] == ["dx/i10", "dx/k25*"]
