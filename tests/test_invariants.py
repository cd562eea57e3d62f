"""The five invariants of docs/architecture.md, for every model and every task."""

import json
import re
import socket
import zipfile
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal
from support.factories import (
    FAST_SETTINGS,
    KEYS,
    TASKS,
    get_simulation,
    get_trained_predictor,
    make_simulated_study,
    replace_study_keys,
)

import chartcast
from chartcast.cli import main
from chartcast.models import MODELS
from chartcast.workflow import cross_validation

parametrize_models_and_tasks = pytest.mark.parametrize(
    ("model", "task"), [(model, task) for task in TASKS for model in FAST_SETTINGS]
)


def assert_same_predictions(first, second):
    assert first["risk"].count() > 0
    assert_frame_equal(first.sort(KEYS), second.sort(KEYS), abs_tol=1e-6, rel_tol=0)


def get_new_patients(task):
    return get_simulation(task, 40, seed=1)


def get_first_prediction_times(task):
    """Each new patient's first prediction time, as the date `at`."""
    return (
        get_new_patients(task)
        .truth.group_by(id="patient")
        .agg(at=pl.col("predict_at").min().str.slice(0, 10).str.to_date())
    )


def predict_at_first_times(model, task, tables):
    scores = (
        get_trained_predictor(model, task)
        .predict(tables)
        .join(get_first_prediction_times(task), left_on="patient", right_on="id")
    )
    return scores.filter(pl.col("predict_at").str.slice(0, 10).str.to_date() == pl.col("at"))


def add_extreme_result(task, days):
    """The new patients, each with one extreme result `days` days after the first prediction time."""
    tables, test = get_new_patients(task).tables, "glucose" if task == "diagnoses" else "creatinine"
    extra = get_first_prediction_times(task).select(
        "id", date=pl.col("at") + timedelta(days=days), test=pl.lit(test), value=400.0
    )
    return tables | {"labs": pl.concat([tables["labs"], extra], how="diagonal")}


def test_invariants_cover_every_model():
    assert set(MODELS) <= set(FAST_SETTINGS)


@parametrize_models_and_tasks
def test_predict_ignores_events_after_prediction_time(model, task):
    tables = get_new_patients(task).tables
    expected = predict_at_first_times(model, task, tables)
    assert_same_predictions(expected, predict_at_first_times(model, task, add_extreme_result(task, days=1)))

    def is_later(column):
        return pl.col(column) > pl.col("id").replace_strict(*get_first_prediction_times(task))

    altered = tables | {"labs": tables["labs"].with_columns(value=pl.when(is_later("date")).then(1).otherwise("value"))}
    assert_same_predictions(expected, predict_at_first_times(model, task, altered))
    deleted = {
        name: table.filter(~is_later("date")) if "date" in table.columns else table for name, table in tables.items()
    }
    if task == "diagnoses":
        deleted["admissions"] = tables["admissions"].filter(~is_later("admitted"))
        earlier = tables["admissions"].filter(~is_later("discharged"))["admission"]
        deleted["diagnoses"] = tables["diagnoses"].filter(pl.col("admission").is_in(earlier.implode()))
    else:
        deleted["patients"] = tables["patients"].drop("died", "last_seen")
    assert_same_predictions(expected, predict_at_first_times(model, task, deleted))


@parametrize_models_and_tasks
def test_predict_changes_with_earlier_events(model, task):
    before, after = (
        predict_at_first_times(model, task, tables)
        for tables in (get_new_patients(task).tables, add_extreme_result(task, -1))
    )
    assert (before.sort(KEYS)["risk"] - after.sort(KEYS)["risk"]).abs().max() > 1e-5


@pytest.mark.parametrize("column", ["died", "last_seen", "LAST_SEEN", "Last seen", "id", "registered"])
def test_study_rejects_outcomes_ids_and_times_as_inputs(column):
    study = make_simulated_study("survival").to_sanitized_dict()
    study["tables"]["patients"]["columns"].append(column)
    with pytest.raises(chartcast.ChartcastError, match="cannot be an input"):
        chartcast.Study.from_dict(study)


def test_study_rejects_outcome_as_input_through_second_table():
    study = make_simulated_study("survival").to_sanitized_dict()
    study["tables"]["patients"]["path"] = "patients.csv"
    study["tables"]["again"] = {"path": "./patients.csv", "patient": "id", "columns": ["died"]}
    with pytest.raises(chartcast.ChartcastError, match="cannot be an input"):
        chartcast.Study.from_dict(study)


@parametrize_models_and_tasks
def test_model_is_independent_of_test_patients(model, task, tmp_path):
    """The model file is byte-identical after the test patients' records and outcomes are changed."""
    study, tables = make_simulated_study(task, model), get_simulation(task).tables
    is_test = pl.col("id") > "P000300"
    study = replace_study_keys(study, validation={"split": "part", "test": "b"})
    tables = tables | {
        "patients": tables["patients"].with_columns(part=pl.when(is_test).then(pl.lit("b")).otherwise(pl.lit("a")))
    }
    altered_tables = tables | {"labs": tables["labs"].with_columns(value=pl.when(is_test).then(-7).otherwise("value"))}
    altered_tables["diagnoses"] = pl.concat(
        [tables["diagnoses"], tables["diagnoses"].filter(is_test).with_columns(icd=pl.lit("I63.0"))]
    )
    if task != "diagnoses":
        altered_tables["patients"] = tables["patients"].with_columns(
            died=pl.when(is_test).then(1 - pl.col("died")).otherwise("died")
        )
    for name, data in (("first", tables), ("second", altered_tables)):
        chartcast.train(study, data=data, folds=0).predictor.save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("scheme", [{"folds": 3}, {"holdout": 0.3}, {"site": "ward"}, {"cut": "2009-01-01"}])
def test_splits_keep_persons_on_one_side(task, scheme, monkeypatch):
    tables = get_simulation(task).tables
    number = pl.int_range(pl.len())
    patients = tables["patients"].with_columns(person=number // 3, ward=number // 2 % 3 * (number < 200))
    person_of = dict(patients.select("id", "person").iter_rows())
    training_sets, fit = [], cross_validation.fit_predictor
    monkeypatch.setattr(
        cross_validation,
        "fit_predictor",
        lambda training_set, config: training_sets.append(training_set) or fit(training_set, config),
    )
    # With one core, the training sets are recorded in the order of their folds.
    monkeypatch.setattr("chartcast.core.parallel.count_cores", lambda: 1)
    study = replace_study_keys(
        make_simulated_study(task),
        validation=scheme | {"group": "person"},
        task={"horizons": ["1y"]} if task == "survival" else {},
    )
    scores = chartcast.compare(study, ["logistic"], data=tables | {"patients": patients}).predictions

    for training_set, tested in zip(training_sets, scores.sort("fold").partition_by("fold"), strict=True):
        persons = np.array([person_of[id_] for id_ in training_set.cohort.rows["id"]])
        assert not set(persons) & {person_of[id_] for id_ in tested["patient"]}
        assert len(set(zip(persons, training_set.inner_fold, strict=True))) == len(set(persons))


@parametrize_models_and_tasks
def test_prediction_is_independent_of_batch_order_and_interface(model, task, tmp_path):
    predictor, cohort = get_trained_predictor(model, task), get_new_patients(task)
    in_batch = predictor.predict(cohort.tables)

    for id_ in ("P000002", "P000017"):
        alone = predictor.predict({name: table.filter(id=id_) for name, table in cohort.tables.items()})
        assert_same_predictions(in_batch.filter(patient=id_), alone)
    shuffled = {name: table.sample(fraction=1, shuffle=True, seed=0) for name, table in cohort.tables.items()}
    assert_same_predictions(in_batch, predictor.predict(shuffled))

    predictor.save(tmp_path / "model.chartcast")
    cohort.save(tmp_path / "data")
    with pytest.raises(SystemExit, match="0"):
        main(
            ["predict", f"{tmp_path}/model.chartcast", "--data", f"{tmp_path}/data", "--out", f"{tmp_path}/scores.csv"]
        )
    assert_same_predictions(in_batch, pl.read_csv(tmp_path / "scores.csv", schema=in_batch.schema))


@parametrize_models_and_tasks
def test_training_is_reproducible_in_any_row_order(model, task):
    shuffled = {
        name: table.sample(fraction=1, shuffle=True, seed=1) for name, table in get_simulation(task).tables.items()
    }
    retrained = chartcast.train(make_simulated_study(task, model), data=shuffled, folds=0).predictor
    tables = get_new_patients(task).tables
    assert_frame_equal(get_trained_predictor(model, task).predict(tables), retrained.predict(tables), check_exact=True)


def test_training_depends_on_seed():
    other = chartcast.train(make_simulated_study("label", "trees"), folds=0, seed=1).predictor
    tables = get_new_patients("label").tables
    assert not other.predict(tables)["risk"].equals(get_trained_predictor("trees", "label").predict(tables)["risk"])


@pytest.mark.parametrize("task", TASKS)
def test_row_counts_sum_to_rows_read(task):
    tables = get_simulation(task).tables
    labs = tables["labs"].unique(maintain_order=True)
    invalid_rows = [
        labs.head(3),
        labs.tail(2).with_columns(id=None),
        labs.slice(9, 1).with_columns(date=None, admission=None).select(labs.columns),
    ]
    tables = tables | {"labs": pl.concat([labs, *invalid_rows], how="vertical_relaxed")}
    result = chartcast.train(make_simulated_study(task), data=tables, folds=0)

    counts_by_table = {counts.table: counts for counts in result._tables.evaluation.dataset.records.row_counts}
    for name, counts in counts_by_table.items():
        assert counts.read == tables[name].height == counts.used + sum(counts.rejected.values())
    assert sorted(counts_by_table["labs"].rejected.values()) == [1, 2, 3]
    attrition = result.attrition
    assert attrition["rows_left"][0] == attrition["rows"].sum() + attrition["rows_left"][-1]


@parametrize_models_and_tasks
def test_every_patient_gets_a_risk_or_a_note(model, task):
    tables = get_new_patients(task).tables
    tables = tables | {
        "patients": pl.concat([tables["patients"], tables["patients"].head(1).with_columns(id=pl.lit("bare"))])
    }
    scores = get_trained_predictor(model, task).predict(tables)
    assert set(scores["patient"]) == set(tables["patients"]["id"])
    assert (scores["risk"].is_between(0, 1).fill_null(False) | scores["note"].is_not_null()).all()
    assert scores.filter(patient="bare")["risk"].count() == 0


def add_identifying_values(task):
    """One patient has a unique code, a unique category and many copies of an outlier."""
    tables, test = get_simulation(task).tables, "glucose" if task == "diagnoses" else "creatinine"
    is_target = pl.col("id") == "P000007"
    rare = tables["diagnoses"].filter(is_target).with_columns(icd=pl.lit("Q99.123"))
    return {
        **tables,
        "diagnoses": pl.concat([tables["diagnoses"], rare]),
        "labs": tables["labs"].with_columns(value=pl.when(is_target, test=test).then(7654.321).otherwise("value")),
        "patients": tables["patients"].with_columns(sex=pl.when(is_target).then(pl.lit("zebra")).otherwise("sex")),
    }


def assert_nothing_private(text, directory):
    for secret in ("q99", "zebra", r"p0000\d\d", r"(?<![\d.])7,?65[04]", re.escape(str(directory).lower())):
        assert not re.search(secret, text.lower()), secret


@parametrize_models_and_tasks
def test_model_file_has_no_patient_data_path_or_pickle(model, task, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    caplog.set_level("INFO", "chartcast")
    study = make_simulated_study(task, model).to_sanitized_dict()
    for name, frame in add_identifying_values(task).items():
        frame.write_csv(tmp_path / f"{name}.csv")
        study["tables"][name]["path"] = str(tmp_path / f"{name}.csv")
    chartcast.train(chartcast.Study.from_dict(study), folds=0).predictor.save(tmp_path / "model")

    assert_nothing_private(caplog.text, tmp_path)
    with zipfile.ZipFile(tmp_path / "model") as archive:
        for name in archive.namelist():
            if name.endswith(".safetensors"):
                for array in safetensors.numpy.load(archive.read(name)).values():
                    assert not np.isclose(array, 7654.321, rtol=1e-3).any()
            elif name.endswith(".json"):
                assert_nothing_private(json.dumps(json.loads(archive.read(name)) | {"checksums": None}), tmp_path)
            else:
                # The outlier scales to the limit of 5, which no range that LightGBM lists may reach.
                ranges = re.search(r"^feature_infos=(.*)", archive.read(name).decode(), re.MULTILINE)[1]
                numbers = [float(high) for high in re.findall(r":(\S+)]", ranges)]
                assert not np.isclose(numbers[:-1], 5).any()


@pytest.mark.parametrize("task", TASKS)
def test_report_has_no_patient_data(task, tmp_path):
    chartcast.train(make_simulated_study(task, "trees"), data=add_identifying_values(task)).save(tmp_path)
    shared = [
        path
        for path in tmp_path.rglob("*.*")
        if "private" not in path.relative_to(tmp_path).parts and path.suffix != ".chartcast"
    ]
    assert {".csv", ".svg", ".html", ".json"} == {file.suffix for file in shared}
    for file in shared:
        assert_nothing_private(re.sub(r'base64,[^"]*|#?[mp][0-9a-f]{10}', "", file.read_text()), tmp_path)
    assert (tmp_path / "private" / "predictions.csv").stat().st_mode & 0o077 == 0
