"""Rows that are not inputs, because they are rejected or ignored, still count for the task."""

import json

import pytest
from support.factories import count_exclusions, list_outcomes, make_study, make_table

from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.study import Study
from chartcast.readers import read_records
from chartcast.tasks import ScoringOptions, create_task
from chartcast.workflow.dataset import Dataset

VISIT_KEYS = {"visit": "stay", "time": "start", "end": "end"}
CODE_KEYS = {"time": "day", "code": "icd"}
RISK = {"predict_at": "0d", "horizons": "30d", "follow_up": "99d"}
MI = RISK | {"outcomes": {"mi": {"table": "codes", "codes": "I21*", "earlier": "exclude"}}}
DIAGNOSES = {"kind": "diagnoses", "visits": "stays", "diagnoses": "codes", "labels": {"mi": "I21*"}, "min_visits": 1}
STAYS = make_table("id stay start end", ("a", "open", 8, None), ("a", "closed", 2, 5), ("b", "other", 2, 5))


def list_variables(study):
    return {variable.code for variable in Dataset.load(study).cohort.history.variables}


@pytest.mark.parametrize(
    ("row", "keys", "expected_day"),
    [
        (("open", 9, None), {"visit": "stay", "known_at_visit_end": True}, 9),
        (("open", None, None), {"visit": "stay", "known_at_visit_end": True}, 8),
        (("open", None, None), {"visit": "stay", "time": None}, 8),
        (("closed", None, None), {"visit": "stay"}, 5),
        ((None, 9, "soon"), {"known_at": "other"}, 9),
        ((None, 9, None), {"value": "other"}, 9),
        ((None, 9, "inf"), {"value": "other"}, 9),
        ((None, 9, None), {"end": "other"}, 9),
        ((None, 9, "soon"), {"end": "other"}, 9),
        ((None, 9, "4"), {"end": "other"}, 9),
        ((None, 9, None), {"ignore": "I21*"}, 9),
        ((None, 9, None), {"ignore": "I21*", "code_separator": "|"}, 9),
    ],
)
def test_outcome_row_that_is_no_input_still_counts(row, keys, expected_day):
    codes = make_table(
        "id icd stay day other", ("a", "I21.4", *row), *[("b", "I10", "other", day, "50") for day in range(3)]
    )
    study = make_study(MI | {"visits": "stays"}, stays=(STAYS, VISIT_KEYS), codes=(codes, CODE_KEYS | keys))
    assert list_outcomes(study) == [("a", 0, "EVENT", expected_day), ("b", 0, "CENSORED", 99)]
    assert list_variables(study) == {"codes/i10"}


@pytest.mark.parametrize("end", ["4", "soon"])
def test_visit_with_an_invalid_end_is_still_a_return(end):
    stays = make_table("id stay start end", ("a", 1, 9, end), *[("b", day, day, str(day)) for day in (-9, -6, -3)])
    study = make_study(RISK | {"outcomes": {"back": {"table": "stays", "next_row": True}}}, stays=(stays, VISIT_KEYS))
    assert list_outcomes(study) == [("a", 0, "EVENT", 9), ("b", 0, "CENSORED", 99)]


@pytest.mark.parametrize("interval", [(3, 1), (None, 5)])
def test_outcome_column_of_an_invalid_visit_still_counts(interval):
    stays = make_table("id stay start end died", ("a", 1, *interval, 5), ("b", 2, 1, 2, None))
    study = make_study(RISK | {"outcomes": {"death": {"table": "stays", "time": "died"}}}, stays=(stays, VISIT_KEYS))
    assert list_outcomes(study) == [("a", 0, "EVENT", 5), ("b", 0, "CENSORED", 99)]


def make_undated_study(task, dated_count, **keys):
    rows = [("undated", None, "I21"), ("unrelated", None, "I10"), *[(f"p{n}", 9, "I21") for n in range(dated_count)]]
    return make_study(task, codes=(make_table("id day icd", *rows), CODE_KEYS | keys))


def test_undated_outcome_is_an_error_if_material_and_otherwise_unknown():
    with pytest.raises(DataError) as error:
        Dataset.load(make_undated_study(MI, 5))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.INCOMPLETE_OUTCOME, "tables.codes.time")
    assert diagnostic.counts == {"undated_patients": 1, "patients": 6}
    for study in (make_undated_study(MI, 40), make_undated_study(MI, 5, max_unreadable=0.5)):
        assert count_exclusions(study) == {"time of mi is unknown": 1}
    with pytest.raises(DataError) as error:
        Dataset.load(make_undated_study(RISK | {"outcomes": {"back": {"table": "codes", "next_row": True}}}, 5))
    assert error.value.diagnostic.counts == {"undated_patients": 2, "patients": 7}


def test_undated_first_event_gives_no_risk_to_that_patient_only():
    study = make_undated_study(MI, 1)
    records = read_records(study, None, read_records(study).read_schema)
    selection, _ = create_task(study).select_cohort(records, ScoringOptions())
    assert selection.list_reasons() == [None, ExclusionReason.UNKNOWN_EVENT_TIME, None]


@pytest.mark.parametrize(
    ("death", "expected"), [("2020-06", ["EVENT"]), ("2022", ["EVENT"]), ("2020", []), ("2021-02", [])]
)
def test_month_or_year_of_an_outcome_must_determine_its_label(death, expected, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"resourceType": "Patient", "id": "a", "deceasedDateTime": death}))
    task = {"predict_at": "2020-02-10", "horizons": "1y", "follow_up": "2023-12-31"}
    task["outcomes"] = {"death": {"table": "deaths", "time": "time"}}
    keys = {"data": {"layout": "fhir", "path": str(tmp_path)}, "tables": {"deaths": {"max_unreadable": 1}}}
    assert [row[2] for row in list_outcomes(Study.from_dict(keys | {"task": task}))] == expected


@pytest.mark.parametrize(
    ("day", "keys"), [(None, {}), ("soon", {}), ("3", {"ignore": "I21*"}), ("3", {"value": "value"})]
)
def test_diagnosis_that_is_no_input_is_still_a_label(day, keys):
    rows = [("a", "closed", day, "I21", None), *[("b", "other", str(day), "I10", 1) for day in (2, 3, 4)]]
    codes = make_table("id stay day icd value", *rows)
    study = make_study(DIAGNOSES, stays=(STAYS, VISIT_KEYS), codes=(codes, CODE_KEYS | {"visit": "stay"} | keys))
    assert [row[2] for row in list_outcomes(study)] == ["EVENT", "CENSORED"]
    assert list_variables(study) == {"codes/i10"}


def test_diagnosis_of_an_unknown_visit_matters_only_if_a_visit_has_none():
    def make_diagnoses_study(*rows):
        codes = make_table("id stay icd", ("b", "other", "I10"), *rows)
        return make_study(DIAGNOSES, stays=(STAYS, VISIT_KEYS), codes=(codes, {"visit": "stay", "code": "icd"}))

    assert len(list_outcomes(make_diagnoses_study(("b", "outpatient", "I21")))) == 2
    for row in ("a", "misspelled", "I21"), ("b", None, "I21"):
        with pytest.raises(DataError) as error:
            Dataset.load(make_diagnoses_study(row))
        assert error.value.diagnostic.counts == {"undated_patients": 1, "patients": 2}


def test_ignored_codes_give_index_dates_and_decide_rules():
    rows = [("a", 1, "consent"), ("a", 2, "K25"), ("a", 9, "I21"), ("b", 2, "K25"), ("b", 3, "I10")]
    task = MI | {"predict_at": {"table": "codes", "first": "K25"}}
    task["include"] = [{"name": "consented", "table": "codes", "codes": "consent"}]
    study = make_study(task, codes=(make_table("id day icd", *rows), CODE_KEYS | {"ignore": ["consent", "K25", "I21"]}))
    assert list_outcomes(study) == [("a", 2, "EVENT", 7)]
    assert list_variables(study) == {"codes/i10"}


def test_ignored_codes_extend_last_record_follow_up():
    codes = make_table("id day icd", ("a", 1, "I10"), ("a", 9, "I21"), ("b", 1, "I10"), ("b", 40, "contact"))
    study = make_study(MI | {"follow_up": "last-record"}, codes=(codes, CODE_KEYS | {"ignore": ["contact", "I21"]}))
    assert list_outcomes(study) == [("a", 0, "EVENT", 9), ("b", 0, "CENSORED", 40)]
