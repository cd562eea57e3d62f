"""What a notebook, a traceback or a debugger shows holds no patient."""

import pickle

import polars as pl
import pytest
from support.admissions import make_config, make_site, write_site

import chartcast

TABLES = {name: table.with_columns(id=pl.format("P{}", pl.col("id") + 550000)) for name, table in make_site(0).items()}


def make_frame_study(**task):
    dictionary = {"path": pl.DataFrame({"test": ["lactate"], "title": ["Lactate"], "owner": ["P550001"]})}
    labs = {"path": TABLES["labs"], "dictionary": dictionary | {"title": "title"}}
    return chartcast.Study.from_dict(make_config({"path": TABLES["admissions"]}, labs, task))


def assert_no_patient(*values):
    for value in values:
        for text in (repr(value), str(value)):
            assert "P55" not in text and "MRN" not in text and len(text) < 600, type(value)


def test_predictor_keeps_no_training_data():
    predictor = chartcast.train(make_frame_study(), folds=0).predictor
    assert b"P55" not in pickle.dumps(predictor)
    assert predictor.predict(TABLES)["risk"].count() == 600


def test_public_and_internal_objects_show_no_patient():
    rule = {"name": "opt-out", "table": "admissions", "column": "id", "none_of": ["P550007"]}
    study = make_frame_study(include=[rule])
    predictor, audit = chartcast.train(study, folds=0).predictor, chartcast.check(study)
    assert_no_patient(study, predictor, predictor.prepare_scoring(TABLES), chartcast.simulate(50))
    dataset = audit.dataset
    assert_no_patient(audit, dataset, dataset.records, dataset.cohort, dataset.cohort.history, dataset.selection)
    assert "P55" not in repr([dataset.task, study.tables, study.task])


def test_error_shows_patient_values_only_in_its_message():
    labs = TABLES["labs"].with_columns(date="id")
    with pytest.raises(chartcast.DataError) as raised:
        chartcast.check(make_frame_study(), TABLES | {"labs": labs})
    assert "P55" not in repr(raised.value) + repr(raised.value.diagnostic)
    assert "P55" in str(raised.value)


def test_draft_holds_no_patient(tmp_path):
    write_site(tmp_path, TABLES)
    draft = chartcast.draft_study(tmp_path)
    assert "P55" not in draft and "MRN7" not in draft
