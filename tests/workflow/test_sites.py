"""Performance by site, its random-effects summary, and subsets with short follow-up."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from support.factories import get_simulation, make_simulated_study, make_study, replace_study_keys

import chartcast
from chartcast.cli.result_output import print_metrics
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.report.suppression import PublicCurveTables
from chartcast.workflow.metric_tables.rows import SHORT_FOLLOW_UP_NOTE


def make_site_study(intercepts, site_size=500, effect=0.7):
    """One marker has the same effect at every site, and the sites differ in their event rates."""
    rng, site = np.random.default_rng(0), np.repeat(np.arange(len(intercepts)), site_size)
    marker = rng.normal(size=len(site))
    died = rng.logistic(size=len(site)) < np.array(intercepts)[site] + effect * marker
    columns = {"id": np.arange(len(site)), "site": [f"s{index}" for index in site], "marker": marker, "score": marker}
    patients = pl.DataFrame(columns | {"sex": rng.choice(["f", "m"], len(site)), "died": died})
    task = {"predict_at": "0d", "outcomes": {"death": {"table": "patients", "event": "died"}}}
    study = make_study(task, patients=(patients, {"columns": ["marker", "sex"]}))
    benchmarks = {"score": {"table": "patients", "column": "score"}}
    return replace_study_keys(study, validation={"site": "site"}, benchmarks=benchmarks), patients


def join_predictions(result, patients):
    return result.predictions.join(patients.cast({"id": pl.String}), left_on="patient", right_on="id")


def test_headline_summarizes_the_sites_everywhere(tmp_path, capsys):
    study, patients = make_site_study([-2.6, -1.7, -0.5])
    result = chartcast.train(study, "logistic")
    predictions = join_predictions(result, patients)
    expected = [roc_auc_score(rows["died"], rows["risk"]) for rows in predictions.sort("site").partition_by("site")]
    assert result.sites["site"].to_list() == ["s0", "s1", "s2"]
    np.testing.assert_allclose(result.sites["auroc"], expected)

    row = result.metrics.row(0, named=True)
    assert roc_auc_score(predictions["died"], predictions["risk"]) < min(expected) - 0.05
    assert min(expected) < row["auroc"] < max(expected)
    assert (row["sites"], row["observed_risk"]) == (3, pytest.approx(patients["died"].mean()))
    assert "site-heterogeneity" in result.diagnostics["code"]
    assert result.benchmarks["auroc"][0] == pytest.approx(row["auroc"])
    assert abs(result.benchmarks["auroc_difference"][0]) < 0.02

    result.save(tmp_path)
    print_metrics(result.metrics, tmp_path)
    summary = json.loads((tmp_path / "metrics.json").read_text())
    headline = chartcast.load(tmp_path / "model.chartcast").validation
    assert summary["metrics"][0]["auroc"] == headline["metrics"][0]["auroc"] == round(row["auroc"], 3)
    assert len(summary["sites"]) == 3
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(), repr(result)):
        assert f"{row['auroc']:.3f} (" in text and "random-effects summary" in text
    subgroups = pl.read_csv(tmp_path / "tables" / "1-death-subgroups.csv")["AUROC"].str.head(5).cast(float)
    assert subgroups.mean() == pytest.approx(row["auroc"], abs=0.03)


def test_comparison_pools_the_differences_within_sites():
    result = chartcast.compare(make_site_study([-2.6, -1.7, -0.5])[0], ["logistic", "trees"])
    first, second = (rows["auroc"] for rows in result.sites.partition_by("model"))
    assert result.table["auroc_difference"][0] == 0
    assert (second - first).min() < result.table["auroc_difference"][1] < (second - first).max()


def test_small_sites_are_merged_within_folds():
    study, patients = make_site_study([-2.0] * 40, site_size=30)
    result = chartcast.train(study, "logistic", folds=3)
    assert result.sites["site"].to_list() == [f"other sites, fold {number}" for number in (1, 2, 3)]
    assert (result.sites["site_count"].sum(), result.sites["events"].sum()) == (40, patients["died"].sum())
    assert result.metrics["auroc"][0] == pytest.approx(roc_auc_score(patients["died"], patients["marker"]), abs=0.03)


def test_site_with_perfect_discrimination_stays_in_the_summary():
    result = chartcast.train(make_site_study([0, 0, 0], site_size=60, effect=300)[0], "logistic")
    assert result.sites["auroc"].max() == 1
    assert result.metrics["sites"][0] == 3
    assert "implausible-auroc" in result.diagnostics["code"]


def test_diagnoses_are_summarized_over_sites(tmp_path):
    tables = get_simulation("diagnoses").tables
    patients = tables["patients"].with_columns(site=pl.int_range(pl.len()) % 2)
    study = replace_study_keys(make_simulated_study("diagnoses"), validation={"site": "site"})
    result = chartcast.train(study, data=tables | {"patients": patients})
    by_site = join_predictions(result, patients).sort("site").partition_by("site")
    expected = [roc_auc_score(rows["observed"], rows["risk"]) for rows in by_site]
    np.testing.assert_allclose(result.sites["auroc"], expected, atol=1e-4)
    assert min(expected) < result.metrics["auroc"][0] < max(expected)
    assert result.metrics["sites"][0] == 2
    assert result.sites["rows"].sum() == result.metrics["rows"][0]
    result.save(tmp_path)
    assert pl.read_csv(tmp_path / "tables" / "1-all-labels-pooled-sites.csv").height == 3


def test_subset_has_no_estimate_beyond_its_follow_up(tmp_path):
    """The new site was followed for two years at most. Deaths without a stroke are its only non-events."""
    rng, site = np.random.default_rng(0), np.repeat(["east", "new", "west"], 400)
    marker = rng.normal(size=len(site))
    stroke_day, death_day = rng.exponential(4000 * np.exp(-0.6 * marker)), rng.exponential(6000, len(site))
    days = np.minimum.reduce([stroke_day, death_day, np.where(site == "new", 730, 3000)])
    columns = {"id": np.arange(len(site)), "site": site, "region": site, "marker": marker, "days": days}
    columns |= {"stroke": days == stroke_day, "died": days == death_day}
    patients = pl.DataFrame(columns).with_columns(score=pl.when(site="new").then("marker"))
    timing = {"table": "patients", "time": "days", "time_unit": "days"}
    outcomes = {"stroke": timing | {"event": "stroke"}, "death": timing | {"event": "died", "predict": False}}
    task = {"predict_at": "0d", "horizons": ["5y"], "outcomes": outcomes}
    study = replace_study_keys(
        make_study(task, patients=(patients, {"columns": ["marker"]})),
        validation={"site": "site", "subgroups": ["region"]},
        benchmarks={"score": {"table": "patients", "column": "score"}},
    )
    result = chartcast.train(study, "logistic")
    for table in (result.sites.filter(site="new"), result.benchmarks):
        assert table.select("auroc", "note").rows() == [(None, SHORT_FOLLOW_UP_NOTE)]
    assert result.metrics["sites"][0] == 2
    assert "short-follow-up" in result.diagnostics["code"]

    result.save(tmp_path)
    prefix = "1-stroke-within-5-years"
    for name in ("sites", "subgroups"):
        row = pl.read_csv(tmp_path / "tables" / f"{prefix}-{name}.csv").row(1, named=True)
        assert (row["Observed risk"], row["Note"]) == ("\N{EN DASH}", SHORT_FOLLOW_UP_NOTE)
    assert set(pl.read_csv(tmp_path / "figures" / f"{prefix}-roc.csv")["series"]) == {"east", "west"}


def test_incidence_curve_ends_with_the_follow_up_of_its_risk_group():
    rng, is_high_risk = np.random.default_rng(0), np.arange(2000) < 1000
    event_time, competing_time = rng.exponential(np.where(is_high_risk, 500, 4000)), rng.exponential(5000, 2000)
    time = np.minimum.reduce([event_time, competing_time, np.where(is_high_risk, 450, 2000)])
    status = np.select([time == event_time, time == competing_time], [1, 2], 0).astype(np.int8)
    outcomes = ObservedOutcomes(status, time, np.arange(2000), 1000)
    curves = PublicCurveTables(outcomes, np.where(is_high_risk, 0.8, 0.2)).build_incidence_curves()
    assert [curve["time"].max() for curve in curves.values()] == [1000, 400]
