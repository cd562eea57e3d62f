"""The five invariants on random cohorts and studies, and mutation tests which show that the checks can fail."""

import zipfile
from functools import cache

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from support.factories import KEYS, make_study
from support.hypothesis_settings import use_fixed_seed
from support.random_studies import CASES, Case, make_random_export, truncate_at_prediction_time

import chartcast
from chartcast.core.reason_codes import RejectReason
from chartcast.core.time import DAY
from chartcast.features import featurizer
from chartcast.tasks import risk
from chartcast.workflow import validation_splits

RARE_CODE = "Q99.123"


def add_rare_code(tables):
    """Ten persons get the code, under twenty ids and at sixty visits."""
    rare = tables["codes"].head(60).with_columns(icd=pl.lit(RARE_CODE))
    return tables | {"codes": pl.concat([tables["codes"], rare])}


@cache
def train_case(case):
    return chartcast.train(
        case.study, data=case.to_time_axis(add_rare_code(make_random_export(case.seed))), folds=0
    ).predictor


def predict_case(case, tables, predictor=None):
    return case.to_ticks((predictor or train_case(case)).predict(case.to_time_axis(tables))).drop_nulls("risk")


def assert_same_risks(first, second):
    assert first.height
    assert_frame_equal(*(frame.select(*KEYS, "risk").sort(KEYS) for frame in (first, second)), abs_tol=1e-6, rel_tol=0)


def check_no_future_data(case):
    tables = make_random_export(case.seed + 1, 30)
    all_predictions = predict_case(case, tables)
    cutoffs = all_predictions.sample(fraction=1, shuffle=True, seed=0).unique("patient", keep="first")
    cutoffs = cutoffs.select(id="patient", at="predict_at")

    def predict_at_cutoffs(tables):
        return predict_case(case, tables).join(cutoffs, left_on=["patient", "predict_at"], right_on=["id", "at"])

    def add_results(known_at):
        added = cutoffs.select("id", time=pl.col("at") - 1, reported=known_at, test=pl.lit("marker"), value=30.0)
        return tables | {"labs": pl.concat([tables["labs"], added])}

    expected = predict_at_cutoffs(tables)
    assert_same_risks(expected, predict_at_cutoffs(add_results(pl.col("at") + 1)))
    assert_same_risks(expected, predict_at_cutoffs(truncate_at_prediction_time(tables, cutoffs)))
    if case.model == "logistic":  # a few small trees may never split on the marker
        assert not np.allclose(expected["risk"], predict_at_cutoffs(add_results(pl.col("at") - 1))["risk"], rtol=0)


def check_no_shared_patients(case):
    """If anything were learned from a fold's test patients, changing some of them would change the others' risks."""
    tables = make_random_export(case.seed)

    def cross_validate_case(tables):
        predictions = chartcast.compare(case.study, [case.model], data=case.to_time_axis(tables)).predictions
        return predictions.join(tables["patients"], left_on="patient", right_on="id")

    before = cross_validate_case(tables)
    assert before.group_by("person").agg(pl.col("fold").n_unique())["fold"].max() == 1
    tested = before.filter(fold=0)
    is_changed = pl.col("id").is_in(tested["patient"].unique().sort().gather_every(2).implode())
    after = cross_validate_case(tables | {"labs": tables["labs"].with_columns(pl.col("value") + 5 * is_changed)})
    assert_same_risks(
        *(
            frame.filter(~is_changed, fold=0)
            for frame in (frame.with_columns(id="patient") for frame in (before, after))
        )
    )


def check_censoring(seed, true_risk, max_follow_up_days):
    """A censored patient must count neither as a survivor nor as a death."""
    random, patients = np.random.default_rng(seed), 4000
    survival_days = random.exponential(-100 / np.log(1 - true_risk), patients)
    follow_up_days = random.uniform(0, max_follow_up_days, patients)
    table = pl.DataFrame(
        {
            "died": survival_days < follow_up_days,
            "days": np.minimum(survival_days, follow_up_days),
            "x": random.random(patients),
        }
    )
    death = {"table": "patients", "event": "died", "time": "days"}
    study = make_study(
        {"predict_at": "0d", "horizons": ["100d"], "outcomes": {"death": death}},
        patients=(table.with_row_index("id"), {"columns": ["x"]}),
    )
    risks = chartcast.train(study, "logistic", folds=0).predictor.predict({"patients": table.with_row_index("id")})
    assert risks["risk"].mean() == pytest.approx(true_risk, abs=0.05)


@use_fixed_seed(12)
@given(CASES)
def test_predict_uses_only_known_data(case):
    check_no_future_data(case)


@use_fixed_seed(12)
@given(CASES)
def test_model_is_independent_of_test_patients(case):
    try:
        check_no_shared_patients(case)
    except chartcast.ChartcastError as error:
        assume(error.diagnostic.code != "insufficient-cohort")
        raise


@use_fixed_seed(12)
@given(CASES)
def test_prediction_is_independent_of_batch_order_and_saving(tmp_path, case):
    tables = make_random_export(case.seed + 1, 30)
    in_batch = predict_case(case, tables)
    patient_id = in_batch["patient"][case.seed % in_batch.height]
    alone = predict_case(case, {name: frame.filter(id=patient_id) for name, frame in tables.items()})
    assert_same_risks(in_batch.filter(patient=patient_id), alone)

    train_case(case).save(tmp_path / "model")
    for name, table in case.to_time_axis(tables).items():
        table.sample(fraction=1, shuffle=True, seed=case.seed).write_csv(tmp_path / f"{name}.csv")
    assert_same_risks(in_batch, case.to_ticks(chartcast.load(tmp_path / "model").predict(tmp_path)).drop_nulls("risk"))


@use_fixed_seed(12)
@given(CASES, st.lists(st.integers(0, 9), min_size=3, max_size=3))
def test_row_counts_sum_to_rows_read(case, counts):
    tables = make_random_export(case.seed)
    changes_by_reason = {
        RejectReason.DUPLICATE_ROW: {},
        RejectReason.NO_PATIENT_ID: {"id": None},
        RejectReason.NO_TIME: {"time": None},
    }
    invalid_rows = [
        tables["labs"].head(count).with_columns(**entry)
        for count, entry in zip(counts, changes_by_reason.values(), strict=True)
    ]
    tables["labs"] = pl.concat([tables["labs"], *invalid_rows], how="vertical_relaxed")
    dataset = chartcast.check(case.study, case.to_time_axis(tables)).dataset

    counts_by_table = {entry.table: entry for entry in dataset.records.row_counts}
    for name, table in tables.items():
        assert (
            table.height
            == counts_by_table[name].read
            == counts_by_table[name].used + sum(counts_by_table[name].rejected.values())
        )
    assert [counts_by_table["labs"].rejected.get(reason, 0) for reason in changes_by_reason] == counts
    first, *steps = dataset.attrition
    assert first.rows_left == sum(step.rows for step in steps) + len(dataset.cohort)


@use_fixed_seed(12)
@given(CASES)
def test_model_file_has_no_patient_id_or_rare_code(tmp_path, case):
    train_case(case).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        content = b"".join(map(archive.read, archive.namelist())).lower()
    assert b"labs/marker" in content
    assert b"id-7" not in content and b"codes/q99" not in content


@use_fixed_seed(4)
@given(st.integers(0, 2**16), st.floats(0.1, 0.7), st.integers(130, 400))
def test_mean_risk_is_unbiased_under_censoring(seed, true_risk, max_follow_up_days):
    check_censoring(seed, true_risk, max_follow_up_days)


def test_check_detects_future_data(monkeypatch):
    check_no_future_data(Case())
    get_cutoffs = featurizer.get_cutoffs
    monkeypatch.setattr(
        featurizer, "get_cutoffs", lambda cohort: get_cutoffs(cohort)._replace(time=cohort["predict_at"] + DAY)
    )
    with pytest.raises(AssertionError, match="risk"):
        check_no_future_data(Case())


def test_check_detects_patient_shared_across_folds(monkeypatch):
    select_training_rows = validation_splits._select_training_rows
    monkeypatch.setattr(
        validation_splits,
        "_select_training_rows",
        lambda cohort, is_test: np.union1d(select_training_rows(cohort, is_test), is_test.argmax()),
    )
    with pytest.raises(AssertionError, match="risk"):
        check_no_shared_patients(Case())


def test_check_detects_missing_censoring_mask(monkeypatch):
    targets = risk.build_hazard_targets
    monkeypatch.setattr(
        risk, "build_hazard_targets", lambda *args: [(values, np.ones_like(values)) for values, _ in targets(*args)]
    )
    with pytest.raises(AssertionError, match="Obtained"):
        check_censoring(0, 0.4, 150)
