"""Explanations: additivity, faithfulness, recovery of known causes, and the text of recorded values."""

import math
from dataclasses import replace
from functools import cache
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.factories import (
    FAST_SETTINGS,
    TASKS,
    get_simulation,
    get_trained_predictor,
    make_study,
    make_table,
    replace_study_keys,
)

import chartcast
from chartcast.cli import main
from chartcast.core.errors import ModelError
from chartcast.core.features import Examples, Features, Matrix
from chartcast.core.glm import sigmoid
from chartcast.core.reason_codes import Code
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.targets import Targets
from chartcast.models.attribution import BackgroundMeans, FeatureGroupIndex, sample_shapley_values
from chartcast.predictor import Ensemble
from chartcast.predictor.explanations.contributions import compute_contributions

LAB_TESTS = ["lactate", "albumin", "sodium", "urea"]
CODES = ["sepsis", "gout"]
CAUSAL_VARIABLES = {"labs/lactate", "labs/albumin", "diagnoses/sepsis"}
EXTRA_SETTINGS = {"trees": {"rounds": 60, "learning_rate": 0.2}, "forest": {"rounds": 30}, "lstm": {"epochs": 6}}


@cache
def simulate_ward(patient_count, seed):
    """The hazard of death rises with high lactate, low albumin and sepsis. The other three variables are noise."""
    rng, ids = np.random.default_rng(seed), np.arange(patient_count)
    levels = rng.normal(size=(len(LAB_TESTS), patient_count))
    has_code = rng.random((len(CODES), patient_count)) < 0.35
    hazard = 0.3 * np.exp(1.1 * levels[0] - 0.9 * levels[1] + 1.8 * (has_code[0] - 0.35))
    death = np.ceil(rng.exponential(30 / hazard))
    labs = [
        pl.DataFrame(
            {"id": ids, "day": day, "test": test, "value": (10 + level + rng.normal(0, 0.1, patient_count)).round(2)}
        )
        for test, level in zip(LAB_TESTS, levels, strict=True)
        for day in (-2, -1)
    ]
    codes = [
        pl.DataFrame({"id": ids[mask], "day": -1, "code": code}) for code, mask in zip(CODES, has_code, strict=True)
    ]
    patients = pl.DataFrame({"id": ids, "died": death <= 40, "last_day": np.minimum(death, 40)})
    return {"patients": patients, "labs": pl.concat(labs), "diagnoses": pl.concat(codes)}


@cache
def get_ward_predictor(model):
    data, death = simulate_ward(1200, 0), {"table": "patients", "event": "died", "time": "last_day"}
    study = make_study(
        {"predict_at": "0d", "horizons": ["30d"], "intervals": 2, "outcomes": {"death": death}},
        patients=(data["patients"], {}),
        labs=(data["labs"], {"time": "day", "code": "test", "value": "value"}),
        diagnoses=(data["diagnoses"], {"time": "day", "code": "code"}),
    )
    epochs = {"epochs": 4} if "epochs" in FAST_SETTINGS[model] else {}
    settings = FAST_SETTINGS[model] | epochs | EXTRA_SETTINGS.get(model, {})
    return chartcast.train(replace_study_keys(study, model={"name": model, "bin": "1d"} | settings), folds=0).predictor


@cache
def get_ward_reasons(model):
    return explode_reasons(get_ward_predictor(model).predict(simulate_ward(40, 1), explain=True, reasons=10))


def explode_reasons(scores):
    return scores.drop_nulls("risk").explode("reasons").unnest("reasons")


def get_sample_tables(task, patient_count=3):
    return get_simulation(task, patient_count, seed=1).tables


@pytest.mark.parametrize(("model", "task"), [(model, task) for task in TASKS for model in FAST_SETTINGS])
def test_baseline_and_contributions_sum_to_risk(model, task):
    predictor = get_trained_predictor(model, task)
    scores = predictor.predict(get_sample_tables(task, 1), explain=True, reasons=100)
    assert_frame_equal(scores.drop("baseline", "reasons", "others"), predictor.predict(get_sample_tables(task, 1)))
    assert (scores["risk"].is_null() == scores["reasons"].is_null()).all()
    contribution_sums = scores["reasons"].list.eval(pl.element().struct.field("contribution")).list.sum()
    assert (scores["baseline"] + contribution_sums - scores["risk"]).abs().max() < 1e-9
    assert contribution_sums.abs().max() > 1e-6


@pytest.mark.parametrize("model", FAST_SETTINGS)
def test_reasons_recover_causal_variables_and_their_signs(model):
    reasons = get_ward_reasons(model)
    causal_variables = CAUSAL_VARIABLES - (
        {"diagnoses/sepsis"} if model == "lstm" else set()
    )  # the LSTM reads no codes
    sizes = reasons.group_by("variable").agg(size=pl.col("contribution").abs().sum()).sort("size", descending=True)
    assert set(sizes["variable"][: len(causal_variables)]) == causal_variables
    assert reasons.unique("patient", keep="first")["variable"].is_in(causal_variables).mean() > 0.9
    for test, sign in (("lactate", 1), ("albumin", -1)):
        levels = (
            simulate_ward(40, 1)["labs"].filter(test=test, day=-1).select("value", patient=pl.col("id").cast(pl.String))
        )
        joined = reasons.filter(variable=f"labs/{test}").join(levels, on="patient")
        assert sign * joined.select(pl.corr("value", "contribution")).item() > 0.8
    assert (reasons["direction"] == np.where(reasons["contribution"] > 0, "raises", "lowers")).all()


@pytest.mark.parametrize("model", FAST_SETTINGS)
def test_ablating_top_reason_changes_risk_more_than_random_variable(model):
    data, top_reasons = simulate_ward(40, 1), get_ward_reasons(model).unique("patient", keep="first").sort("patient")
    recorded = pl.concat(
        data[name].select(patient=pl.col("id").cast(pl.String), variable=f"{name}/" + pl.col(column))
        for name, column in (("labs", "test"), ("diagnoses", "code"))
    )
    shuffled = recorded.unique(maintain_order=True).sample(fraction=1, shuffle=True, seed=0)
    random_variables = shuffled.unique("patient", keep="first")

    def measure_ablation_effect(variables):
        removed = variables.select(
            id=pl.col("patient").cast(pl.Int64), name=pl.col("variable").str.split("/").list.last()
        )
        ablated_tables = {
            name: data[name].join(removed, left_on=["id", column], right_on=["id", "name"], how="anti")
            for name, column in (("labs", "test"), ("diagnoses", "code"))
        }
        return (
            (get_ward_predictor(model).predict(data | ablated_tables).sort("patient")["risk"] - top_reasons["risk"])
            .abs()
            .mean()
        )

    assert measure_ablation_effect(top_reasons) > 1.5 * measure_ablation_effect(random_variables)


@pytest.mark.parametrize(("model", "task"), [("trees", "survival"), ("hybrid", "survival"), ("time-lstm", "diagnoses")])
def test_reasons_are_invariant_to_batching_and_saving(model, task, tmp_path):
    get_trained_predictor(model, task).save(tmp_path / "model.chartcast")
    single_patient = {name: rows.filter(id="P000002").reverse() for name, rows in get_sample_tables(task).items()}
    loaded_scores = chartcast.load(tmp_path / "model.chartcast").predict(single_patient, explain=True)
    batch_scores = (
        get_trained_predictor(model, task).predict(get_sample_tables(task), explain=True).filter(patient="P000002")
    )
    assert_frame_equal(explode_reasons(loaded_scores), explode_reasons(batch_scores), abs_tol=1e-9)


def test_reasons_ignore_events_after_prediction_time():
    data = simulate_ward(40, 1)
    with_future_events = data | {
        name: pl.concat([data[name], data[name].with_columns(day=pl.col("day") + 3)]) for name in ("labs", "diagnoses")
    }
    actual = explode_reasons(get_ward_predictor("logistic").predict(with_future_events, explain=True, reasons=10))
    assert_frame_equal(actual, get_ward_reasons("logistic"))


def make_tabular_features(numbers):
    row_count = len(numbers)
    table = replace(Matrix.create_empty(row_count), numbers=np.array(numbers, float))
    series, sequence, gaps = np.empty((row_count, 0, 0)), np.empty((row_count, 0), int), np.empty((row_count, 0))
    return Features(table, series, Matrix.create_empty(0), sequence, gaps)


def fit_background(numbers):
    all_false = np.zeros((len(numbers), 1), bool)
    targets = Targets(all_false, all_false, np.zeros(1, np.int64))
    examples = Examples(make_tabular_features(numbers), targets, np.arange(len(numbers)))
    return BackgroundMeans.fit(ShardedDataset.from_examples(examples))


def test_sampled_shapley_values_are_exact_for_pairwise_interactions():
    def evaluate_game(x):
        return 2 * x[..., 0] + x[..., 1] * x[..., 2] - 3 * x[..., 0] * x[..., 3] + x[..., 4] ** 2

    patient, column_groups, no_columns = np.array([1.0, 2, 3, 4, 5]), np.array([0, 1, 2, 3, 3]), np.empty(0, int)
    expected = np.zeros(4)
    for order in permutations(range(4)):
        path = [evaluate_game(np.where(np.isin(column_groups, order[:size]), patient, 0.5)) for size in range(5)]
        expected[list(order)] += np.diff(path) / math.factorial(4)
    background = fit_background(np.full((20, 5), 0.5))
    group_indices = FeatureGroupIndex(5, column_groups, no_columns, no_columns, timing=4)
    attribution = sample_shapley_values(
        lambda features: evaluate_game(features.table.numbers)[:, None],
        make_tabular_features([patient]),
        background,
        group_indices,
    )
    np.testing.assert_allclose(attribution.contributions[:, 0, 0], [*expected, 0])


def test_background_omits_features_of_few_patients():
    numbers = np.zeros((100, 2))
    numbers[:10, 0] = numbers[:11, 1] = 100
    assert fit_background(numbers).table.tolist() == [0, 11]


def test_contributions_match_numerical_path_integral():
    predictor = get_trained_predictor("logistic", "survival")
    ensemble, group_indices = predictor.ensemble, predictor.feature_groups.group_indices
    features = predictor.prepare_scoring(get_sample_tables("survival")).features
    ((feature_set, patient_features),) = features.items()
    background, step_count = predictor.backgrounds[feature_set].table, 400
    displacement = patient_features.table.to_filled_dense()[0] - background
    fractions = (np.arange(step_count)[:, None] + 0.5) / step_count

    def predict_risks(rows):
        return predictor.task.compute_risks(
            sigmoid(ensemble.predict_logits({feature_set: make_tabular_features(rows)}))
        )

    expected = []
    for variable in range(group_indices[feature_set].group_count):
        half_step = displacement * (group_indices[feature_set].table == variable) / step_count / 2
        path = background + fractions * displacement
        expected.append((predict_risks(path + half_step) - predict_risks(path - half_step)).sum(axis=0))
    attribution = compute_contributions(ensemble, predictor.task, features, predictor.backgrounds, group_indices)
    np.testing.assert_allclose(attribution.contributions[:, 0], expected, atol=1e-6)
    np.testing.assert_allclose(attribution.base_value[:1], predict_risks([background]))


def test_predict_rejects_non_additive_contributions(monkeypatch):
    predictor, predict_logits = get_trained_predictor("logistic", "survival"), Ensemble.predict_logits
    monkeypatch.setattr(Ensemble, "predict_logits", lambda *arguments: predict_logits(*arguments) + 0.01)
    with pytest.raises(ModelError, match="do not sum") as raised:
        predictor.predict(get_sample_tables("survival"), explain=True)
    assert raised.value.diagnostic.code is Code.INVALID_PREDICTION


def test_reasons_describe_recorded_values_and_dates():
    patient = {
        "patients": make_table("id born sex anticoagulant registered", ("a", "1930-06-01", "F", "yes", "2000-01-01")),
        "diagnoses": make_table("id date icd", ("a", "2010-01-01", "K25.0"), ("a", "2009-05-05", "I50.9")),
        "labs": make_table(
            "id date test value",
            ("a", "2008-01-01", "haemoglobin", 13),
            ("a", "2009-01-01", "haemoglobin", 14.5),
            ("a", "2010-01-20", "haemoglobin", 9.1),
            ("a", "2010-02-15", "haemoglobin", 5),  # after the prediction time
            ("a", "2009-03-01", "creatinine", 140),
        ),
        "drugs": make_table(
            "id date drug dose", ("a", "2009-02-02", "ibuprofen", 400), ("a", "2009-04-04", "ibuprofen", 800)
        ),
    }
    reasons = explode_reasons(get_trained_predictor("logistic", "survival").predict(patient, explain=True, reasons=20))
    values = {name: text.partition(" (typical")[0] for name, text in reasons.select("variable", "values").rows()}
    assert values.items() >= {
        ("labs/haemoglobin", "9.1 on 2010-01-20, down from 13 on 2008-01-01; 3 results from 9.1 to 14.5"),
        ("labs/creatinine", "140 on 2009-03-01"),
        ("labs/urea", "none in the last 3y"),
        ("drugs/ibuprofen", "1200 in all, in 2 records, last on 2009-04-04"),
        ("diagnoses/k25*", "K250 recorded on 2010-01-01"),
        ("diagnoses/i509", "recorded on 2009-05-05"),
        ("patients.anticoagulant", "yes"),
        ("patients.sex", "f"),
        ("age", "79"),
    }


def test_note_names_missing_common_variable_of_one_patient():
    data = simulate_ward(40, 1)
    scores = get_ward_predictor("logistic").predict(data | {"labs": data["labs"].remove(id=3, test="urea")})
    notes = scores.drop_nulls("note").select("patient", "note")
    assert notes.rows() == [("3", "lacks what nearly all training patients had: labs/urea")]


def test_reasons_format_offsets_relative_to_prediction_time():
    first, last = simulate_ward(40, 1)["labs"].filter(id=0, test="lactate")["value"]
    text = get_ward_reasons("logistic").filter(patient="0", variable="labs/lactate")["values"].item()
    assert text.startswith(f"{last:g} (1d before), {'up' if last > first else 'down'} from {first:g} (2d before)")
    assert set(get_ward_reasons("logistic").filter(variable="diagnoses/sepsis")["values"]) == {
        "recorded 1d before",
        "none",
    }


def test_reasons_are_null_when_no_row_is_scored():
    scores = get_trained_predictor("logistic", "survival").predict(
        get_sample_tables("survival"), at="1990-01-01", explain=True
    )
    assert scores.height == scores["reasons"].null_count() == 6


def test_predict_command_writes_flat_reason_columns_and_prints_caveat(tmp_path, capsys):
    get_trained_predictor("logistic", "survival").save(tmp_path / "model.chartcast")
    get_simulation("survival", 3, seed=1).save(tmp_path)
    arguments = ["predict", tmp_path / "model.chartcast", "--data", tmp_path, "--out", tmp_path / "scores.csv"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, arguments), "--explain", "--reasons", "2"])
    scores = pl.read_csv(tmp_path / "scores.csv").drop_nulls("risk")
    assert scores.columns[6:] == ["baseline", "reason_1", "contribution_1", "reason_2", "contribution_2", "others"]
    total = scores.select(pl.sum_horizontal("baseline", "contribution_1", "contribution_2", "others")).to_series()
    np.testing.assert_allclose(total, scores["risk"], atol=1e-9)
    assert scores["reason_1"].str.contains(" (raises|lowers) the risk: ").all()
    assert "not causes" in capsys.readouterr().out
