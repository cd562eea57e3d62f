"""External validation excludes the patients that a model learned from, and no others."""

import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from support.admissions import make_config, make_site, train_site
from support.factories import get_simulation, make_simulated_study

import chartcast
from chartcast.core import cohort
from chartcast.core.reason_codes import Code
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.fingerprints import CohortFingerprints, find_overlap

TRAINING, NEW = make_site(0), make_site(1, 300, first_id=1001)
NEW_IDS = set(NEW["admissions"]["id"].cast(pl.String))


@pytest.fixture(scope="module")
def result():
    return train_site(TRAINING)


def join_sites(*sites):
    return {name: pl.concat(site[name] for site in sites) for name in sites[0]}


def select_patients(tables, max_id):
    return {name: table.filter(pl.col("id") <= max_id) for name, table in tables.items()}


def renumber_patients(tables):
    return {name: table.with_columns(id=9000 - pl.col("id")) for name, table in tables.items()}


def extend_follow_up(tables):
    later_labs = tables["labs"].with_columns(pl.col("date") + timedelta(90), pl.col("value") + 1)
    admissions = tables["admissions"].with_columns(pl.col("died") | (pl.col("id") % 7 == 0))
    return {"admissions": admissions, "labs": pl.concat([tables["labs"], later_labs])}


def link_patients(study, training_tables, external_tables):
    """Return the ids that are linked, and whether the result is conclusive."""
    training = Dataset.load(study, training_tables)
    external = Dataset.load(study, external_tables, training.records.read_schema)
    overlap = find_overlap(CohortFingerprints.compute(training, training.cohort), external)
    return set(external.cohort.rows["id"].filter(overlap.is_linked)), overlap.is_conclusive


def is_external(validation):
    return validation._tables.evaluation.scheme.is_external


@pytest.mark.parametrize(
    ("count", "export"),
    [
        (3, dict),
        (600, extend_follow_up),
        (200, renumber_patients),
        (600, lambda tables: renumber_patients(extend_follow_up(tables))),
    ],
)
def test_linkage_finds_exactly_the_training_patients(count, export):
    shared = export(select_patients(TRAINING, count))
    linked_ids, is_conclusive = link_patients(
        chartcast.Study.from_dict(make_config()), TRAINING, join_sites(shared, NEW)
    )
    assert linked_ids == set(shared["admissions"]["id"].cast(pl.String)) and is_conclusive


def test_one_renumbered_patient_with_a_detailed_record_is_linked():
    study, training_tables = make_simulated_study("survival"), get_simulation("survival").tables
    patient_id = training_tables["labs"]["id"].mode().min()
    tables = {
        name: pl.concat([table, training_tables[name].filter(id=patient_id).with_columns(id=pl.lit("renumbered"))])
        for name, table in get_simulation("survival", seed=1).tables.items()
    }
    assert link_patients(study, training_tables, tables) == ({"renumbered"}, True)


@pytest.mark.parametrize("has_labs", [True, False])
def test_sites_that_both_number_from_one_do_not_overlap(has_labs):
    study = chartcast.Study.from_dict(make_config())
    for seed in range(1, 6):
        sites = [site | ({} if has_labs else {"labs": site["labs"].head(1)}) for site in (TRAINING, make_site(seed))]
        assert link_patients(study, *sites) == (set(), True)


def test_coarse_records_are_linked_by_id_and_are_inconclusive_when_renumbered():
    config = make_config(task={"predict_at": "0d"})
    del config["tables"]["labs"]
    study, tables = chartcast.Study.from_dict(config), {"admissions": TRAINING["admissions"]}
    assert link_patients(study, tables, tables) == (set(map(str, range(1, 601))), True)
    assert link_patients(study, tables, renumber_patients(tables)) == (set(), False)
    assert link_patients(study, tables, {"admissions": make_site(1)["admissions"]}) == (set(), False)


def test_patients_who_share_a_rare_template_text_do_not_overlap():
    def add_notes(tables, seed):
        templates = np.random.default_rng(seed).integers(0, 2000, tables["admissions"].height)
        notes = [" ".join(f"{word}{chr(97 + n % 26)}{chr(97 + n // 26 % 26)}" for word in words) for n in templates]
        return tables | {"notes": tables["admissions"].select("id", "admitted", note=pl.Series(notes))}

    words, config = ["acute", "chronic", "severe", "stable", "left", "right", "upper", "lower"], make_config()
    config["tables"]["notes"] = {"patient": "id", "time": "admitted", "text": "note"}
    study = chartcast.Study.from_dict(config)
    assert link_patients(study, add_notes(TRAINING, 0), add_notes(make_site(1), 1)) == (set(), True)


@pytest.mark.parametrize("task", ["survival", "diagnoses"])
def test_linkage_of_each_task_in_several_shards(task, monkeypatch):
    monkeypatch.setattr(cohort, "MAX_SHARD_ROWS", 150)
    study, tables = make_simulated_study(task), get_simulation(task).tables
    assert link_patients(study, tables, tables)[0] == set(Dataset.load(study).cohort.rows["id"])
    assert link_patients(study, tables, get_simulation(task, seed=1).tables) == (set(), True)


def test_validate_excludes_and_counts_training_patients(result):
    validation = chartcast.validate(result.predictor, join_sites(select_patients(TRAINING, 200), NEW))
    assert validation.attrition.filter(code="in-training")["rows"].to_list() == [200]
    assert validation.metrics["auroc"].to_list() == chartcast.validate(result.predictor, NEW).metrics["auroc"].to_list()
    assert set(validation.predictions["patient"]) == NEW_IDS and is_external(validation)


def test_validate_excludes_every_id_of_a_person():
    config = make_config(validation={"group": "mrn"})
    readmitted = NEW["admissions"].with_columns(mrn=pl.format("MRN{}", pl.col("id") + 769000))
    tables = join_sites(select_patients(TRAINING, 50), NEW | {"admissions": readmitted})
    validation = chartcast.validate(train_site(select_patients(TRAINING, 100), config).predictor, tables)
    assert {str(number) for number in range(1001, 1051)}.isdisjoint(validation.predictions["patient"])


def test_validate_fails_if_too_few_patients_remain(result):
    with pytest.raises(chartcast.CohortError) as raised:
        chartcast.validate(result.predictor, select_patients(TRAINING, 599))
    assert raised.value.diagnostic.code is Code.TRAINING_COHORT_REUSED
    assert raised.value.diagnostic.counts == {"training_patients": 599, "patients": 599}


def test_saved_fingerprints_are_private_and_belong_to_one_model(result, tmp_path):
    result.save(tmp_path / "result")
    fingerprints, tables = tmp_path / "result/private/fingerprints.safetensors", join_sites(TRAINING, NEW)
    assert fingerprints.stat().st_mode & 0o077 == 0 == fingerprints.parent.stat().st_mode & 0o077
    assert set(chartcast.validate(tmp_path / "result/model.chartcast", tables).predictions["patient"]) == NEW_IDS

    copied_model = shutil.copy(tmp_path / "result/model.chartcast", tmp_path)
    assert set(chartcast.validate(copied_model, tables, fingerprints=fingerprints).predictions["patient"]) == NEW_IDS
    validation = chartcast.validate(copied_model, tables)
    assert "overlap-unknown" in validation.diagnostics["code"] and not is_external(validation)

    train_site(NEW).predictor.save(tmp_path / "result/model.chartcast")
    assert not is_external(chartcast.validate(tmp_path / "result/model.chartcast", tables))
    for invalid_path in (fingerprints, copied_model, tmp_path / "absent"):
        with pytest.raises(chartcast.ParameterError) as raised:
            chartcast.validate(tmp_path / "result/model.chartcast", tables, fingerprints=invalid_path)
        assert raised.value.diagnostic.parameters == ["fingerprints"]


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_recalibration_adds_its_patients_to_the_fingerprints(result, has_fingerprints, tmp_path):
    result.predictor.save(tmp_path / "copy.chartcast")
    model = result.predictor if has_fingerprints else tmp_path / "copy.chartcast"
    chartcast.validate(model, make_site(2, first_id=2001), recalibrate=True).save(tmp_path)
    tables = join_sites(TRAINING, make_site(2, first_id=2001), NEW)
    validation = chartcast.validate(tmp_path / "model.chartcast", tables)
    assert validation.predictions.height == (300 if has_fingerprints else 900)
    assert is_external(validation) == has_fingerprints


def test_training_prevalence_is_never_applied_to_other_data_silently():
    config = make_config(death={"prevalence": 0.02})
    predictor, tables = train_site(TRAINING, config).predictor, join_sites(select_patients(TRAINING, 200), NEW)
    with pytest.raises(chartcast.StudyError) as raised:
        chartcast.validate(predictor, tables)
    assert set(raised.value.diagnostic.parameters) == {"full_cohort", "study"}
    full_cohort = chartcast.validate(predictor, tables, full_cohort=True)
    assert full_cohort.metrics["observed_risk"][0] == pytest.approx(NEW["admissions"]["died"].mean())
    site_study = chartcast.Study.from_dict(make_config(death={"prevalence": 0.1}))
    assert chartcast.validate(predictor, tables, study=site_study).metrics["observed_risk"][0] == pytest.approx(0.1)


def test_absent_weight_column_is_an_error_unless_the_data_is_a_full_cohort():
    def add_weights(tables):
        return tables | {"admissions": tables["admissions"].with_columns(weight=5 - 4 * pl.col("died"))}

    config = make_config(task={"weight": {"table": "admissions", "column": "weight"}})
    predictor, died = train_site(add_weights(TRAINING), config).predictor, NEW["admissions"]["died"].to_numpy()
    with pytest.raises(chartcast.StudyError) as raised:
        chartcast.validate(predictor, NEW)
    assert raised.value.diagnostic.key == "task.weight"
    assert chartcast.validate(predictor, NEW, full_cohort=True).metrics["observed_risk"][0] == pytest.approx(
        died.mean()
    )
    expected = np.average(died, weights=5 - 4 * died)
    assert chartcast.validate(predictor, add_weights(NEW)).metrics["observed_risk"][0] == pytest.approx(expected)
