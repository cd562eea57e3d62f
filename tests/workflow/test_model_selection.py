"""Model selection: each optional component is selected if its effect is simulated, and rejected otherwise."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optuna
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score
from support.factories import get_simulation, make_simulated_study, make_study, replace_study_keys

import chartcast
from chartcast.core.errors import ParameterError, StudyError
from chartcast.core.glm import sigmoid
from chartcast.core.reason_codes import Code
from chartcast.features.downsampling import downsample_measurements
from chartcast.models import MODELS, get_model_class
from chartcast.predictor import ModelSpec
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.model_config import make_model_config
from chartcast.workflow.model_selection import subgroup_search
from chartcast.workflow.model_selection.tuning import _create_optuna_study
from chartcast.workflow.training_set import TrainingSet


def make_patient_ids(patient_count):
    return [f"{index:05}" for index in range(patient_count)]


def simulate_label_study(rng, logits, x, extra_facts=None, **tables):
    """Return a study with the static inputs `x` and one label for each column of `logits`, and the true risks."""
    risks = sigmoid(logits)
    labels = {f"y{index}": rng.random(len(x)) < risk for index, risk in enumerate(risks.T)}
    facts = {f"x{index}": column for index, column in enumerate(x.T.round(3))} | (extra_facts or {})
    patients = pl.DataFrame({"id": make_patient_ids(len(x))} | facts | labels)
    task = {"predict_at": "0d", "outcomes": {name: {"table": "patients", "event": name} for name in labels}}
    return make_study(task, patients=(patients, {"columns": list(facts)}), **tables), risks


def simulate_text_effect(has_effect, patient_count=2500, seed=0):
    """With `has_effect`, "chest pain" raises the risk and "no chest pain" lowers it."""
    rng = np.random.default_rng(seed)
    x, pain = rng.normal(size=(patient_count, 3)), rng.choice([-1, 0, 1], patient_count)
    filler_words = ["seen", "today", "ward", "stable", "review", "bloods", "family", "walking", "plan", "home"]
    texts = [" ".join(rng.choice(filler_words, 4)) + ["", ". Chest pain", ". No chest pain"][sign] for sign in pain]
    notes = pl.DataFrame({"id": make_patient_ids(patient_count), "day": -1, "note": texts})
    logits = (x[:, 0] - 1 + 1.2 * has_effect * pain)[:, None]
    return simulate_label_study(rng, logits, x, notes=(notes, {"time": "day", "text": "note"}))


def simulate_subgroup_effect(has_effect, patient_count=4000, seed=0):
    """With `has_effect`, 30 small coefficients have the opposite sign in one of eight units."""
    rng = np.random.default_rng(seed)
    x, unit = rng.normal(size=(patient_count, 30)), rng.choice(list("abcdefgh"), patient_count)
    sign = np.where((unit == "c") & has_effect, -1, 1)
    return simulate_label_study(rng, (0.3 * sign * x.sum(axis=1) - 0.7)[:, None], x, extra_facts={"unit": unit})


def simulate_label_dependence(has_effect, patient_count=900, seed=0):
    """Eight labels have 30 small coefficients each, which are shared with `has_effect` and independent otherwise."""
    rng, coefficients = np.random.default_rng(seed), np.random.default_rng(99).choice([-0.25, 0.25], (30, 8))
    x = rng.normal(size=(patient_count, 30))
    logits = x @ (coefficients[:, [0] * 8] if has_effect else coefficients) - np.linspace(0.5, 3, 8)
    return simulate_label_study(rng, logits, x)


def train_predictor(study, **settings):
    return chartcast.train(replace_study_keys(study, model=settings), folds=0).predictor


def get_tables(study):
    return {name: table.path for name, table in study.tables.items()}


def compute_mean_absolute_error(predictor, study, true_risks):
    return np.abs(predictor.predict(get_tables(study))["risk"].to_numpy() - true_risks.ravel()).mean()


def list_selected_descriptions(predictor, step_name):
    steps = [step for step in predictor.ensemble.selection_steps if step.step == step_name]
    assert steps
    return [step.description for step in steps if step.is_selected]


@pytest.mark.parametrize(
    ("step_name", "simulate_effect", "key", "expected_description", "min_improvement"),
    [
        ("Text", simulate_text_effect, "text", "words and word pairs", 0.05),
        ("Subgroup", simulate_subgroup_effect, "subgroups", "with patients.unit=c", 0.01),
        ("Label dependence", simulate_label_dependence, "related", "each label corrected by the others", 0.01),
    ],
)
def test_component_is_selected_with_effect(
    step_name, simulate_effect, key, expected_description, min_improvement, tmp_path
):
    study, _ = simulate_effect(has_effect=True)
    test_study, true_risks = simulate_effect(has_effect=True, patient_count=1000, seed=1)
    predictor = train_predictor(study)
    assert list_selected_descriptions(predictor, step_name)[0] == expected_description

    predictor.save(tmp_path / "model")
    error = compute_mean_absolute_error(predictor, test_study, true_risks)
    assert compute_mean_absolute_error(chartcast.load(tmp_path / "model"), test_study, true_risks) == error
    ablated_error = compute_mean_absolute_error(train_predictor(study, **{key: False}), test_study, true_risks)
    assert error < ablated_error - min_improvement

    tables = get_tables(test_study)
    actual = predictor.predict({name: table.head(3) for name, table in tables.items()})
    assert_frame_equal(actual, predictor.predict(tables).head(3 * len(study.task.outcomes)), abs_tol=1e-9)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("step_name", "simulate_effect"),
    [
        ("Text", simulate_text_effect),
        ("Subgroup", simulate_subgroup_effect),
        ("Label dependence", simulate_label_dependence),
    ],
)
def test_component_is_rejected_without_effect(step_name, simulate_effect, seed):
    study, _ = simulate_effect(has_effect=False, seed=seed)
    assert list_selected_descriptions(train_predictor(study), step_name) == []


def test_named_subgroup_variable_is_validated_and_searched_for_single_model():
    study, _ = simulate_subgroup_effect(has_effect=True, patient_count=3000)
    predictor = train_predictor(study, name="logistic", subgroups=["patients.unit"])
    assert list_selected_descriptions(predictor, "Subgroup")[0] == "with patients.unit=c"
    with pytest.raises(StudyError, match=r"Did you mean 'patients\.unit'") as error:
        train_predictor(study, name="logistic", subgroups=["patient.unit"])
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.STUDY_MISMATCH, "model.subgroups")


def test_unknown_model_error_identifies_study_key_or_parameter():
    study = make_simulated_study("label")
    with pytest.raises(ParameterError, match="Did you mean 'trees'"):
        make_model_config(study, "tree")
    with pytest.raises(StudyError, match="Did you mean 'trees'") as error:
        make_model_config(replace_study_keys(study, model={"name": "tree"}))
    assert error.value.diagnostic.key == "model.name"


def test_auto_mean_auroc_is_at_least_logistic_on_small_cohorts():
    """Each cohort has 300 training patients and a few random effects, of which a quarter are U-shaped."""
    auroc_differences = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        coefficients = rng.normal(0, 0.7, (12, 1)) * (rng.random((12, 1)) < 0.5)
        is_u_shaped = rng.random(12) < 0.25
        study, test_study = (
            simulate_label_study(rng, np.where(is_u_shaped, np.abs(x) - 0.8, x) @ coefficients - 1, x)[0]
            for x in np.split(rng.normal(size=(2300, 12)), [300])
        )
        tables = get_tables(test_study)
        auto_auroc, logistic_auroc = (
            roc_auc_score(tables["patients"]["y0"], train_predictor(study, name=name).predict(tables)["risk"])
            for name in ("auto", "logistic")
        )
        auroc_differences.append(auto_auroc - logistic_auroc)
    assert np.mean(auroc_differences) >= 0


def test_auroc_interval_covers_one_half_with_shuffled_outcomes():
    tables = get_simulation("label", 1200).tables
    shuffled_tables = tables | {"patients": tables["patients"].with_columns(pl.col("died").shuffle(seed=0))}
    study = replace_study_keys(make_simulated_study("label"), model={})
    metrics = chartcast.train(study, data=shuffled_tables, folds=3).metrics.row(0, named=True)
    assert metrics["model"] == "auto"
    assert metrics["auroc_low"] < 0.5 < metrics["auroc_high"]


def test_auto_base_models_depend_on_cohort_size_and_budget_and_are_reported(tmp_path):
    def list_base_models(patient_count, **settings):
        predictor = train_predictor(make_simulated_study("label", patients=patient_count), members=2, **settings)
        steps = predictor.ensemble.selection_steps
        return [step.description.partition(":")[0] for step in steps if step.step == "Stacking"]

    assert list_base_models(400) == ["logistic, flexible", "trees", "logistic"]
    assert list_base_models(1200) == ["logistic, flexible", "trees", "lstm-concat"]
    assert list_base_models(1200, budget=0.3) == ["logistic, flexible", "trees"]
    chartcast.train(make_simulated_study("label", "auto")).save(tmp_path)
    assert pl.read_csv(tmp_path / "tables" / "choices.csv")["Step"].to_list()[:3] == ["Stacking"] * 3


@pytest.mark.parametrize("model_name", MODELS)
def test_hyperparameter_search_covers_only_keys_that_study_does_not_set(model_name):
    model_class = get_model_class(model_name)
    assert set(model_class.search_space) <= set(model_class.Settings.model_fields)
    result = chartcast.train(make_simulated_study("label", model_name, patients=200, tune=2), folds=0)
    (step,) = result.predictor.ensemble.selection_steps
    assert step.step == "Hyperparameter search"
    assert step.gain > 0 or not step.is_selected
    fixed_keys = [key for key in model_class.search_space if f" {key} =" not in step.description]
    assert fixed_keys == (["hidden"] if model_name == "time-lstm" else [])


def test_hyperparameter_search_improves_on_unsuitable_defaults():
    rng = np.random.default_rng(0)
    (study, _), (test_study, true_risks) = (
        simulate_label_study(rng, 3 * np.sign(x[:, :3]).prod(axis=1)[:, None], x) for x in rng.normal(size=(2, 2500, 4))
    )
    tuned_predictor = train_predictor(study, name="trees", members=1, tune=8)
    default_predictor = train_predictor(study, name="trees", members=1)
    default_error = compute_mean_absolute_error(default_predictor, test_study, true_risks)
    assert compute_mean_absolute_error(tuned_predictor, test_study, true_risks) < default_error - 0.02


def test_concurrent_optuna_studies_log_nothing_and_preserve_logging_configuration(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    with caplog.at_level(logging.INFO, "optuna"):
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(_create_optuna_study, range(16), [3] * 16))
        assert not caplog.records
        assert optuna.logging.get_verbosity() == logging.INFO
        optuna.create_study()
        assert caplog.records


def test_bin_width_is_selected_and_resolution_ablation_is_reported(tmp_path):
    """Only the last day's value predicts the outcome, and wide bins average it with uninformative values."""
    rng, days = np.random.default_rng(0), np.arange(-7, 1)
    values = rng.normal(size=(800, 8))
    patient_ids = [patient_id for patient_id in make_patient_ids(800) for _ in days]
    labs = pl.DataFrame({"id": patient_ids, "day": np.tile(days, 800), "test": "a", "value": values.ravel()})
    lab_keys = {"time": "day", "code": "test", "value": "value"}
    study, _ = simulate_label_study(rng, 2 * values[:, -1:], values[:, :1], labs=(labs, lab_keys))
    predictor = train_predictor(study, name="logistic", inputs="grid", bin=["8d", "1d", "4d"])
    assert list_selected_descriptions(predictor, "Bin width") == ["1d"]

    validation = {"folds": 2, "resolution": ["1d", "4d"]}
    chartcast.train(replace_study_keys(study, model={"name": "logistic"}, validation=validation)).save(tmp_path)
    binned_aurocs = pl.read_csv(tmp_path / "figures" / "bin-width.csv")["AUROC for y0"]
    downsampled_aurocs = pl.read_csv(tmp_path / "figures" / "thinning.csv")["AUROC for y0"]
    assert binned_aurocs[0] > binned_aurocs[1] + 0.1
    assert downsampled_aurocs[0] == downsampled_aurocs[1] > 0.8
    assert downsampled_aurocs[2] < 0.6
    assert "This is observational" in (tmp_path / "report.html").read_text()


def test_downsampling_matches_reference_loop():
    cohort = Dataset.load(make_simulated_study("survival")).cohort
    history, labs = downsample_measurements(cohort, "100d").history, get_simulation("survival").tables["labs"]
    expected_count, last_retained_day = 0, {}
    for patient_id, day, test in labs.select("id", pl.col("date").cast(int), "test").sort("date").iter_rows():
        if day - last_retained_day.get((patient_id, test), -1000) >= 100:
            expected_count += 1
            last_retained_day[patient_id, test] = day
    is_lab = np.array([variable.code.startswith("labs/") for variable in history.variables])[history.events.variable]
    assert is_lab.sum() == expected_count < labs.height


def test_subgroup_correction_covers_rows_outside_search_sample(monkeypatch):
    monkeypatch.setattr("chartcast.core.cohort.MAX_SHARD_ROWS", 1500)
    monkeypatch.setattr(subgroup_search, "SEARCH_SAMPLE_SIZE", 2500)
    study, true_risks = simulate_subgroup_effect(has_effect=True, patient_count=4500)
    dataset, spec = Dataset.load(study), ModelSpec.from_settings("logistic", {"members": 5})
    training_set = TrainingSet(dataset.task, dataset.records.read_schema, dataset.cohort, 0)
    logits = training_set.fit_members(spec).logits
    members, corrected_logits, _ = subgroup_search.fit_subgroup_corrections(
        training_set, spec, logits, ("patients.unit",)
    )
    assert members
    assert np.isfinite(corrected_logits).all()
    last_shard = dataset.cohort.split_shards()[-1]
    error, corrected_error = (np.abs(sigmoid(x) - true_risks)[last_shard].mean() for x in (logits, corrected_logits))
    assert corrected_error < error - 0.01


def test_hyperparameter_search_keeps_defaults_without_significant_gain():
    rng = np.random.default_rng(0)
    study, _ = simulate_label_study(rng, np.zeros((300, 1)), rng.normal(size=(300, 5)))
    (step,) = train_predictor(study, name="trees", tune=6).ensemble.selection_steps
    assert step.gain > 0
    assert not step.is_selected
