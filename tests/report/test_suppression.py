"""The rounding of counts, rates and curves."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from chartcast.core.cohort import AttritionStep
from chartcast.core.privacy import MIN_PATIENTS, round_count
from chartcast.metrics.binary import compute_binary_metrics
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.report.suppression import (
    FEW_PATIENTS_NOTE,
    IMPRECISE_RISK_NOTE,
    PublicCurveTables,
    format_attrition,
    format_row_count,
    format_share,
    suppress_drift,
    suppress_small_cells,
)
from chartcast.workflow.curve_tables import CurveTables
from chartcast.workflow.metric_tables.rows import count_outcomes, flatten_estimates, to_metric_frame
from chartcast.workflow.subgroups import select_subgroups


def make_sample(event_count, patient_count, control_weight=None):
    is_event = np.arange(patient_count) < event_count
    weight = np.where(is_event, 1.0, control_weight) if control_weight else None
    outcomes = ObservedOutcomes(
        is_event.astype(np.int8), np.zeros(patient_count), np.arange(patient_count), None, weight
    )
    logits = np.random.default_rng(0).normal(size=patient_count) + is_event - 2
    return outcomes, 1 / (1 + np.exp(-logits))


def build_metrics(outcomes, risks):
    row = count_outcomes(outcomes) | flatten_estimates(compute_binary_metrics(outcomes, risks, 200))
    return to_metric_frame([row | {"note": None}])


def test_no_difference_of_rounded_counts_is_confined_to_small_counts():
    candidates = {}
    for count in range(MIN_PATIENTS, 205):
        candidates.setdefault(round_count(count), []).append(count)
    assert min(candidates) >= MIN_PATIENTS
    assert min(map(len, candidates.values())) >= 10
    for first, second in product(candidates.values(), repeat=2):
        assert min(first) - max(second) < 1 or max(first) - min(second) >= MIN_PATIENTS


def test_rows_are_rounded_to_the_rows_of_ten_patients():
    assert {format_row_count(24 * count, count) for count in range(195, 205)} == {"about 4,800"}


def test_attrition_has_no_exact_count():
    steps = [
        AttritionStep("in the export", 0, 1004, 1004, None),
        AttritionStep("young", 300, 704, 704, None),
        AttritionStep("dead", 3, 701, 701, None),
    ]
    table = format_attrition(steps)
    assert table["Rows excluded"].to_list() == ["", "about 300", "<11"]
    assert table["Rows left"].to_list() == ["about 1,000", "about 700", "about 700"]


def test_share_is_computed_from_rounded_counts():
    expected = {0: "0", 10: "<11", 11: "11 to 24", 24: "11 to 24", 25: "30 (30.0%)", 99: "100 (100.0%)"}
    assert {count: format_share(count, 103) for count in expected} == expected


def test_drift_is_computed_from_rounded_counts():
    def make_row(count):
        shift = 2 * abs(np.arcsin(np.sqrt(count / 200)) - np.arcsin(np.sqrt(0.5)))
        return {"share_in_training": 0.5, "share_here": count / 200, "shift": shift}

    assert suppress_drift(make_row(36), 200) == suppress_drift(make_row(44), 200) == pytest.approx(make_row(40))
    assert suppress_drift(make_row(3), 200)["shift"] is None


@pytest.mark.parametrize(("event_count", "patient_count"), list(product([55, 58, 64], [395, 404])))
def test_rates_give_only_the_rounded_counts(event_count, patient_count):
    exact = build_metrics(*make_sample(event_count, patient_count))
    row = suppress_small_cells(exact).row(0, named=True)
    assert (row["patients"], row["events"], row["observed_risk"]) == (400, 60, 0.15)
    assert row["mean_risk"] * row["observed_to_expected"] * 400 == pytest.approx(60, abs=0.1)
    assert row["observed_to_expected"] == round(exact["observed_to_expected"][0], 3)
    for metric in ("observed_risk", "mean_risk", "brier", "auprc"):
        assert row[f"{metric}_low"] < exact[metric][0] < row[f"{metric}_high"]


def test_weighted_risk_does_not_give_the_ratio_of_counts():
    """With known weights, an unrounded risk would differ for each count of events."""
    exact = pl.concat(build_metrics(*make_sample(count, 400, control_weight=20)) for count in range(55, 65))
    public = suppress_small_cells(exact)
    assert public["observed_risk"].n_unique() <= 3
    np.testing.assert_allclose(public["observed_risk"], exact["observed_risk"], rtol=0.09)


def test_row_with_few_events_says_why_it_is_empty():
    public = suppress_small_cells(pl.concat(build_metrics(*make_sample(count, 300)) for count in (4, 12, 296)))
    assert public["note"].to_list() == [FEW_PATIENTS_NOTE, IMPRECISE_RISK_NOTE, FEW_PATIENTS_NOTE]
    assert public["events"].to_list() == [None, 20, None]
    assert public["auroc"].is_null().to_list() == [True, False, True]
    assert public["observed_risk"].is_null().all()


def test_large_cohort_loses_almost_nothing():
    outcomes, risks = make_sample(2003, 10_007)
    exact = build_metrics(outcomes, risks).drop("note", "patients_without", "patients_with_non_event_row")
    public = suppress_small_cells(build_metrics(outcomes, risks)).drop("note")
    assert public.row(0, named=True) == pytest.approx(exact.row(0, named=True), rel=0.01, abs=0.001)
    public_points, exact_points = (kind(outcomes, risks).operating_points for kind in (PublicCurveTables, CurveTables))
    columns = ["flagged", "sensitivity", "specificity", "net_benefit"]
    assert_frame_equal(public_points[columns].head(-10), exact_points[columns].head(-10), abs_tol=0.004)


def test_rare_subgroups_are_not_named():
    values = pl.Series("group", ["a"] * 100 + ["b"] * 80 + ["rare"] * 4 + [None] * 2)
    sizes = {name: mask.sum() for name, mask in select_subgroups(values, np.arange(186)).items()}
    assert sizes == {"a": 100, "b": 80, "all others": 6}
