"""The page, in headless Chromium."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright
from support.factories import get_trained_predictor, make_simulated_study, replace_study_keys
from support.server import TOKEN, get_patient_tables, make_client, run_test_server, to_json_rows

import chartcast
from chartcast.serve import AccessConfig

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="document.title=1">'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM).new_page()


@pytest.fixture(scope="module")
def dynamic_predictor():
    predict_at = {"table": "diagnoses", "first": ["K25*", "K26*", "K27*"], "after": ["30d", "90d", "1y"]}
    study = replace_study_keys(
        make_simulated_study("survival"), intended_use=f"Teaching {MARKUP}", task={"predict_at": predict_at}
    )
    return chartcast.train(study, folds=2).predictor


@contextmanager
def open_page(page, predictor, access=None):
    """Open the page, and assert on exit that it made no third-party request and raised no script error."""
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with run_test_server(predictor, access) as url:
        page.goto(url)
        yield
    assert requests and all(request.startswith(url) for request in requests)
    assert not errors


def format_percents(scores):
    return [f"{risk:.1%}" if risk is not None else "No score" for risk in scores["risk"]]


def submit_json(page, tables):
    page.get_by_text("Paste JSON instead").click()
    page.fill("#json", json.dumps({"tables": to_json_rows(tables)}))
    page.click("#score")


def test_dropped_files_show_risks_reasons_and_plots(page, dynamic_predictor):
    tables = get_patient_tables()
    scores = dynamic_predictor.predict(tables, explain=True)
    file_names = {"labs": "export 7.csv"}  # matched by its header row
    files = [[file_names.get(name, f"{name}.csv"), rows.write_csv()] for name, rows in tables.items()]
    with open_page(page, dynamic_predictor):
        expect(page.locator("header")).to_contain_text("not a medical device")
        expect(page.locator("#model")).to_contain_text(f"Teaching {MARKUP}")
        expect(page.locator("#model table")).to_contain_text(
            f"{dynamic_predictor.validation['metrics'][0]['auroc']:.2f}"
        )
        transfer = page.evaluate_handle(
            "files => { const transfer = new DataTransfer(); for (const [name, text] of files) "
            "transfer.items.add(new File([text], name)); return transfer }",
            files,
        )
        page.dispatch_event("#drop-zone", "drop", {"dataTransfer": transfer})
        expect(page.locator(".risk b")).to_have_text(format_percents(scores[-2:]))
        expect(page.locator("#risk-plots figure").first.locator("circle")).to_have_count(3)

        page.select_option("#time", index=0)
        page.click("#risk-1")
        expect(page.locator(".risk b")).to_have_text(format_percents(scores[:2]))
        top_reason = scores["reasons"][1][0]
        expect(page.locator("#reasons tr").first).to_contain_text(top_reason["values"])
        expect(page.locator("#reasons tr").first).to_contain_text(f"{abs(100 * top_reason['contribution']):.1f}")
        expect(page.locator(f"#reasons tr:first-child .{top_reason['direction']}")).to_be_visible()
        expect(page.locator("#reasons")).to_contain_text("not causes")
        expect(page.locator("#risk-plots figure").last.locator("circle").last).to_have_text(format_percents(scores)[1])
        days_before = (pl.lit(scores["predict_at"][0][:10]).str.to_date() - pl.col("date")).dt.total_days()
        visible_results = tables["labs"].filter(days_before.is_between(0, 1095), test="urea").unique()
        expect(page.get_by_role("img", name="labs/urea").locator("circle")).to_have_count(visible_results.height)

        page.fill("#as_of", scores["predict_at"][2][:10])
        page.click("#score")
        expect(page.locator(".risk b")).to_have_text(format_percents(scores[2:4]))  # the latest time so far

        page.get_by_label("labs", exact=True).fill("id,date,test,value")
        expect(page.locator(".risk")).to_have_count(0)  # an edit clears the stale risks


def test_outliers_are_flagged_and_markup_is_escaped(page):
    tables = {name: rows.with_columns(id=pl.lit(MARKUP)) for name, rows in get_patient_tables().items()}
    creatinine_in_mg = pl.when(test="creatinine").then(pl.col("value") / 88.4).otherwise("value")
    with open_page(page, replace(get_trained_predictor("logistic", "survival"), validation={})):
        submit_json(page, tables | {"labs": tables["labs"].with_columns(value=creatinine_in_mg)})
        expect(page.locator("#notes")).to_contain_text("labs/creatinine is far outside the training range")
        expect(page.locator("#notes")).to_contain_text("Nearly all training patients had values between")
        expect(page.locator(".patient-heading")).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("#model")).to_contain_text("has not been validated")


def test_page_lists_response_diagnostics(page):
    tables, predictor = get_patient_tables(), get_trained_predictor("logistic", "survival")
    tables["labs"] = tables["labs"].with_columns(pl.col("test").replace("haemoglobin", MARKUP))
    diagnostics = make_client(predictor).post("/chart", json={"tables": to_json_rows(tables)}).json()["diagnostics"]
    assert {"missing-variables", "unknown-inputs"} <= {diagnostic["code"] for diagnostic in diagnostics}
    with open_page(page, predictor):
        submit_json(page, tables)
        expected = ["{severity}: {message} [{code}]".format(**diagnostic) for diagnostic in diagnostics]
        expect(page.locator("#diagnostics li")).to_have_text(expected)
        expect(page.locator("img")).to_have_count(0)


def test_missing_table_or_second_patient_shows_error_without_risks(page):
    tables, predictor = get_patient_tables(), get_trained_predictor("logistic", "survival")
    with open_page(page, predictor):
        for name in ("patients", "diagnoses", "labs"):
            page.get_by_label(name, exact=True).fill(tables[name].write_csv(separator="\t"))
        page.click("#score")
        expect(page.locator("#error")).to_contain_text("Table 'drugs' is required")
        page.get_by_label("no drugs").check()
        page.click("#score")
        expect(page.locator(".risk b")).to_have_text(format_percents(predictor.predict(tables | {"drugs": []})))
        page.get_by_label("labs", exact=True).fill(tables["labs"].with_columns(id=pl.lit("other")).write_csv())
        page.click("#score")
        expect(page.locator("#error")).to_contain_text("contain 2 patients")
        expect(page.locator(".risk")).to_have_count(0)


def test_page_requests_token_and_shows_diagnoses_per_visit(page):
    predictor, tables = get_trained_predictor("logistic", "diagnoses"), get_patient_tables("diagnoses")
    with open_page(page, predictor, AccessConfig(token=TOKEN)):
        page.fill("#token", "wrong")
        page.press("#token", "Enter")
        expect(page.locator("#error")).to_contain_text("token is invalid")
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        submit_json(page, tables)
        expect(page.locator(".risk b")).to_have_text(format_percents(predictor.predict(tables)[-9:]))
        page.select_option("#time", index=0)
        expect(page.locator(".risk").first).to_contain_text("fewer than 2 visits so far")
