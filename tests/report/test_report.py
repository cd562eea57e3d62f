"""The content of a saved report."""

import html
import json
import re

import polars as pl
import pytest
from support.factories import get_simulation, make_simulated_study, replace_study_keys

import chartcast
from chartcast.report.blocks import SectionId

MARKUP_TEXT = "<script>alert(1)</script>$x^$"


@pytest.fixture(scope="module")
def result():
    tables = get_simulation("survival", 1500).tables
    ward = pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.lit("=ward")).otherwise(pl.lit(MARKUP_TEXT))
    labs = tables["labs"].with_columns(pl.col("test").replace("creatinine", MARKUP_TEXT))
    rows_without_value = labs.head(30).with_columns(value=pl.lit(None, labs["value"].dtype))
    tables = tables | {
        "labs": pl.concat([labs, rows_without_value]),
        "patients": tables["patients"].with_columns(ward=ward),
    }
    study = replace_study_keys(
        make_simulated_study("survival", "trees", rounds=60),
        title=MARKUP_TEXT,
        validation={"folds": 2, "subgroups": "ward"},
    )
    return chartcast.train(study, data=tables)


@pytest.fixture(scope="module")
def directory(result, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("report")
    result.save(directory=output_directory)
    return output_directory


@pytest.fixture(scope="module")
def page(directory):
    return (directory / "report.html").read_text()


def test_report_is_self_contained_and_starts_with_summary(result, page):
    row = result.metrics.row(0, named=True)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    summary = page[: page.index("<nav>")]
    assert f"{row['auroc']:.3f} ({row['auroc_low']:.3f} to {row['auroc_high']:.3f})" in summary
    assert "simple baseline" in summary and "Limitations" in summary
    assert "2-fold cross-validation" in page and "rounds = 60" in page and "for the authors to complete" in page


def test_every_figure_and_table_is_also_saved(directory, page):
    figures = {path.stem for path in (directory / "figures").glob("*.svg")}
    assert figures == {path.stem for path in (directory / "figures").glob("*.csv")}
    assert len(figures) == page.count("<img")
    assert len(list((directory / "tables").iterdir())) == page.count("<table")
    kinds = ("roc", "precision-recall", "calibration", "risks", "decision-curve", "incidence")
    assert {f"1-death-within-5-years-{kind}" for kind in kinds} | {"importance", "learning"} <= figures
    subgroups = pl.read_csv(directory / "tables" / "1-death-within-5-years-subgroups.csv")["Group"]
    assert {subgroup.partition(":")[0] for subgroup in subgroups} == {"age", "sex", "ward"}


def test_permutation_importance_ranks_simulated_effects_above_noise(directory):
    ranking = pl.read_csv(directory / "figures" / "importance.csv")["name"].to_list()
    effects, noise = ["age", "labs/haemoglobin", f"labs/{MARKUP_TEXT}"], ["patients.sex", "diagnoses/i10"]
    assert max(map(ranking.index, effects)) < min(map(ranking.index, noise))


@pytest.mark.parametrize("file_name", ["report.html", "figures/importance.svg"])
def test_user_text_is_escaped(directory, file_name):
    text = (directory / file_name).read_text()
    assert "<script" not in text
    assert "&lt;script&gt;alert(1)&lt;/script&gt;$x^$" in text


def test_navigation_links_point_to_unique_section_ids(page):
    ids, links = re.findall(r' id="([^"]*)"', page), re.findall(r'href="#([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert ids == ["summary", "limitations", *links]
    assert {"performance-1", "performance-2", "methods", "checklist"} <= set(links)


def test_checklist_refers_only_to_present_sections(directory):
    checklist = pl.read_csv(directory / "tables" / "tripod-ai.csv", infer_schema=False)
    answers = dict(checklist.select("Item", "Answer").iter_rows())
    assert answers["14"] == f"See {SectionId.SUBGROUPS.heading}."
    assert answers["13"] == "See Methods: Model."
    assert answers["16"] == "[for the authors to complete]"  # only an external validation reports data drift


def test_methods_name_the_standard_techniques(page):
    methods = page[page.index('id="methods"') : page.index('id="checklist"')]
    assert all(term in methods for term in ("IPCW", "Platt scaling", "bootstrap"))


def test_diagnostics_have_the_same_order_everywhere(result, directory, page):
    saved = json.loads((directory / "metrics.json").read_text())["diagnostics"]
    expected = [(entry["severity"], entry["code"], entry["message"]) for entry in saved]
    assert {"limitation", "info"} <= {severity for severity, _, _ in expected}
    assert pl.read_csv(directory / "tables" / "diagnostics.csv").rows() == expected
    assert result.diagnostics.select("severity", "code").rows() == [entry[:2] for entry in expected]
    limitations = [message for severity, _, message in expected if severity != "info"]
    assert [html.unescape(item) for item in re.findall(r"<li>(.*?)</li>", page)][:-1] == limitations
