"""Attempts to recover a small count from the files that a result writes."""

import json
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from support.factories import make_study, replace_study_keys

import chartcast
from chartcast.core import privacy
from chartcast.report import suppression

SMALL_COUNT = 3
ONE_YEAR, TWO_YEARS = "1-death-within-1-year", "2-death-within-2-years"


def make_cohort_study():
    """Three patients die in the second year, three have a rare ICD code, three lack a score, and three are excluded."""
    rng, index = np.random.default_rng(0), np.arange(404)
    years = np.select([index < 91, index < 91 + SMALL_COUNT], [0.5, 1.5], 3.0)
    patients = pl.DataFrame(
        {
            "id": index,
            "sex": np.where(index % 2, "f", "m"),
            "site": np.where(index // 2 % 2, "north", "south"),
            "marker": rng.normal(size=len(index)) + (years < 3),
            "score": np.where(index < SMALL_COUNT, np.nan, rng.normal(size=len(index))),
            "died": years < 3,
            "days": np.where(index < len(index) - SMALL_COUNT, 365 * years, np.nan),
        }
    ).fill_nan(None)
    codes = ["I500"] * 41 + ["I501"] * 32 + ["I509"] * SMALL_COUNT
    diagnoses = pl.DataFrame({"id": 4 * np.arange(len(codes)), "day": -1, "code": codes})
    death = {"table": "patients", "event": "died", "time": "days", "time_unit": "days"}
    study = make_study(
        {"predict_at": "0d", "horizons": ["1y", "2y"], "outcomes": {"death": death}},
        patients=(patients, {"columns": ["sex", "marker"]}),
        diagnoses=(diagnoses, {"time": "day", "code": "code"}),
    )
    return replace_study_keys(study, benchmarks={"score": {"table": "patients", "column": "score"}})


def parse_number(cell):
    return float(re.search(r"[\d,.]+", cell)[0].replace(",", ""))


def read_cells(path):
    """Return the first number of each cell, by the row's first cell and the column's heading."""
    table = pl.read_csv(path, infer_schema=False)
    return {
        row[table.columns[0]]: {name: parse_number(cell) for name, cell in row.items() if re.search(r"\d", cell or "")}
        for row in table.iter_rows(named=True)
    }


def recover_counts(directory):
    """Return what each method gives for a count of `SMALL_COUNT`."""
    train, compare = directory / "train", directory / "compare"
    summary, site_summary = (json.loads((path / "metrics.json").read_text()) for path in (train, compare))
    first, second = summary["metrics"]
    patient_count = first["patients"]

    def subtract_horizons(count_events):
        return count_events(TWO_YEARS) - count_events(ONE_YEAR)

    def sum_group_events(path):
        groups = [cells for name, cells in read_cells(path).items() if "summary" not in name]
        return sum(round(cells["Patients"] * cells["Observed risk"] / 100) for cells in groups)

    def solve_net_benefit(prefix):
        curve = pl.read_csv(train / "figures" / f"{prefix}-decision-curve.csv")
        _, threshold, net_benefit = curve.filter(series="Treat all").row(0)
        return round((threshold + net_benefit * (1 - threshold)) * patient_count)

    def find_roc_denominator(prefix):
        sensitivities = pl.read_csv(train / "figures" / f"{prefix}-roc.csv")["Sensitivity"].to_numpy()
        errors = {n: np.abs(sensitivities * n - np.round(sensitivities * n)).max() for n in range(85, 105)}
        return min(errors, key=errors.get)

    def read_report_events(number):
        page = (train / "report.html").read_text()
        return parse_number(re.findall(r"<td>Events</td><td[^>]*>([^<]*)", page)[number])

    flow = list(read_cells(train / "tables" / "cohort-flow.csv").values())
    baseline = {name.partition("/")[2]: row for name, row in read_cells(train / "tables" / "baseline.csv").items()}
    site_events = (
        pl.DataFrame(site_summary["sites"]).group_by("horizon", maintain_order=True).agg(pl.sum("events"))["events"]
    )
    headline = chartcast.load(train / "model.chartcast").validation["metrics"][0]
    return {
        "horizons": second["events"] - first["events"],
        "report": read_report_events(1) - read_report_events(0),
        "comparison": second["events"] - pl.read_csv(compare / "comparison.csv")["events"][0],
        "observed risk": (second["observed_risk"] - first["observed_risk"]) * patient_count,
        "mean risk": second["mean_risk"] * second["observed_to_expected"] * patient_count - first["events"],
        "subgroup rates": subtract_horizons(lambda name: sum_group_events(train / "tables" / f"{name}-subgroups.csv")),
        "site rates": subtract_horizons(lambda name: sum_group_events(compare / "tables" / f"{name}-sites.csv")),
        "site counts": site_events[1] - site_events[0],
        "decision curve": subtract_horizons(solve_net_benefit),
        "ROC curve": subtract_horizons(find_roc_denominator),
        "ICD category": baseline["i50*"]["All"] - baseline["i500"]["All"] - baseline["i501"]["All"],
        "attrition": flow[0]["Patients left"] - flow[-1]["Patients left"],
        "model file": read_cells(train / "tables" / "rows-read.csv")["patients"]["Read"] - headline["patients"],
        "benchmark": patient_count - summary["benchmarks"][0]["patients"],
    }


@pytest.fixture(scope="module")
def results():
    study = make_cohort_study()
    site_study = replace_study_keys(study, validation={"site": "site"})
    return {
        "train": chartcast.train(study, "logistic", folds=2),
        "compare": chartcast.compare(site_study, ["logistic"]),
    }


def save_and_recover_counts(results, directory):
    for name, result in results.items():
        replace(result).save(directory / name)  # a copy, without cached tables
    return {method: round(count) for method, count in recover_counts(directory).items()}


def test_small_counts_cannot_be_recovered(results, tmp_path):
    counts = save_and_recover_counts(results, tmp_path)
    assert {method: count for method, count in counts.items() if count % 10} == {}


def test_every_method_recovers_the_count_without_rounding(results, tmp_path, monkeypatch):
    for module in (privacy, suppression):
        monkeypatch.setattr(module, "ROUNDING_BASE", 1)
    counts = save_and_recover_counts(results, tmp_path)
    assert counts == dict.fromkeys(counts, SMALL_COUNT)
