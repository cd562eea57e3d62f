"""What results count, what they claim about their patients, and what they print."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from support.factories import make_study, replace_study_keys

import chartcast
from chartcast.workflow.cohort_tables import MAX_CODES, BinarySummary, compute_baseline_characteristics
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.metric_tables import RiskMetricTables

LABEL_TASK = {"predict_at": "0d", "outcomes": {"death": {"table": "patients", "event": "died"}}}


def make_patients(count=300):
    rng = np.random.default_rng(0)
    marker = rng.normal(size=count)
    ids = [f"MRN{index:05}" for index in range(count)]
    return pl.DataFrame({"id": ids, "marker": marker, "died": rng.logistic(size=count) < marker - 1})


@pytest.fixture(scope="module")
def study():
    return make_study(LABEL_TASK, patients=(make_patients(), {"columns": ["marker"]}))


def test_patients_events_and_rows_are_counted_as_such(tmp_path):
    """Each of 200 patients has a row on days 0 to 3, and 50 have one event on day 4, within the horizon of two rows."""
    rng = np.random.default_rng(0)
    vitals = pl.DataFrame({"id": np.repeat(np.arange(200), 4), "day": np.tile(np.arange(4), 200), "x": rng.random(800)})
    patients = pl.DataFrame({"id": np.arange(200), "died": np.arange(200) < 50})
    patients = patients.with_columns(day=pl.when("died").then(4).otherwise(30))
    death = {"table": "patients", "event": "died", "time": "day", "time_unit": "days"}
    predict_at = {"table": "vitals", "column": "day", "time_unit": "days"}
    task = {"predict_at": predict_at, "horizons": ["2d"], "outcomes": {"death": death}}
    study = make_study(task, patients=(patients, {}), vitals=(vitals, {"time": "day", "columns": ["x"]}))
    result = chartcast.train(study, "logistic", folds=2)
    expected = {"patients": 200, "rows": 800, "events": 50, "event_rows": 100, "patients_with": 50}
    assert result.metrics.select(*expected, "patients_without").to_dicts() == [expected | {"patients_without": 150}]

    result.save(tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["metrics"][0].items() >= expected.items()
    cells = dict(pl.read_csv(next(tmp_path.glob("tables/*-measures.csv"))).select("Metric", "logistic").iter_rows())
    assert [cells[name] for name in ("Patients", "Events", "Rows with the event")] == [
        "about 200",
        "about 50",
        "about 100",
    ]


def test_results_print_a_few_lines_without_patients(study, tmp_path):
    trained = chartcast.train(study, "logistic", folds=2)
    trained.predictor.save(tmp_path / "model.chartcast")  # without fingerprints, so that no patient is excluded
    compared, validated = (
        chartcast.compare(study, ["logistic"], folds=2),
        chartcast.validate(tmp_path / "model.chartcast", study=study),
    )
    for result in (trained, compared, validated, chartcast.train(study, "logistic", folds=0)):
        text = repr(result)
        assert text == str(result) and text.startswith(type(result).__name__)
        assert len(text) < 400 and "MRN" not in text
    assert f"AUROC {trained.metrics['auroc'][0]:.3f}" in repr(trained)


@pytest.mark.parametrize("is_external", [True, False])
def test_report_calls_patients_held_out_only_if_they_are_known_to_be(study, tmp_path, is_external):
    predictor = chartcast.train(study, "logistic", folds=0).predictor
    result = chartcast.validate(predictor, {"patients": make_patients(200).with_columns(id="NEW" + pl.col("id"))})
    evaluation = result._tables.evaluation
    evaluation = replace(evaluation, scheme=replace(evaluation.scheme, is_external=is_external))
    replace(result, _tables=RiskMetricTables(evaluation)).save(tmp_path)
    assert ("held-out" in (tmp_path / "report.html").read_text()) == is_external


def test_metrics_use_sampling_weights_and_table_1_does_not(tmp_path):
    patients = make_patients(600).with_columns(weight=pl.when("died").then(1).otherwise(5), sex=pl.int_range(600) % 2)
    study = make_study(
        LABEL_TASK | {"weight": {"table": "patients", "column": "weight"}},
        patients=(patients, {"columns": ["marker", "sex"]}),
    )
    result = chartcast.train(replace_study_keys(study, validation={"folds": 2}), "logistic")
    expected = np.average(patients["died"], weights=patients["weight"])
    assert result.metrics["observed_risk"][0] == pytest.approx(expected)
    result.save(tmp_path)
    subgroup_risks = (
        pl.read_csv(tmp_path / "tables" / "1-death-subgroups.csv")["Observed risk"].str.head(-1).cast(float)
    )
    assert subgroup_risks.mean() / 100 == pytest.approx(expected, rel=0.1)
    assert "describes the sample, without sampling weights" in (tmp_path / "report.html").read_text()


def test_table_1_limits_codes_and_terms_together():
    rng, patients = np.random.default_rng(0), make_patients()
    words = [f"term{first}{second}" for first in "abcdefghij" for second in "abcdefghij"]
    notes = patients.select("id", day=-1, note=pl.Series([" ".join(rng.choice(words, 20)) for _ in range(300)]))
    codes = pl.DataFrame({"id": np.repeat(patients["id"], 10), "day": -1, "code": rng.choice(words[:60], 3000)})
    study = make_study(
        LABEL_TASK,
        patients=(patients, {}),
        notes=(notes, {"time": "day", "text": "note"}),
        codes=(codes, {"time": "day", "code": "code"}),
    )
    summaries = compute_baseline_characteristics(Dataset.load(study), None).summaries
    assert all(isinstance(summary, BinarySummary) for summary in summaries)
    assert len(summaries) == MAX_CODES
    assert {summary.variable.code[:5] for summary in summaries} == {"notes", "codes"}
