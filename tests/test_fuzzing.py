"""Chartcast's own parsers return a valid result or raise ChartcastError, whatever their input.

A parser that rejected everything would satisfy that too. So each test also checks the result for a valid input, and
requires that a minimum fraction of the generated cases is accepted. Each minimum is about half of the measured one.
"""

import copy
import json
import math
import re
import tomllib
from datetime import datetime
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.factories import EXAMPLES, get_simulation, make_study
from support.hypothesis_settings import use_fixed_seed

import chartcast
from chartcast import ChartcastError, Study
from chartcast.core import time
from chartcast.core.state import State
from chartcast.predictor.serialization import read_archive, write_archive
from chartcast.readers import read_records

SAVED = Path(__file__).parent / "saved"
TREE_MODELS = ["format-1/survival/trees", "format-1/diagnoses/forest"]
MODELS = [*TREE_MODELS, "format-1/survival/gru-concat", "format-2/diagnoses/logistic", "format-2/diagnoses/time-lstm"]
DELETE = object()
EDGE_VALUES = st.sampled_from(
    [
        *(DELETE, None, True, False, 0, 1, -1, 7, 0.5, 10**9, 2**63, 10**400, 1e308, math.nan, math.inf),
        *("", " ", "x", "\0", "\ud800", "*", "^(", "a" * 5000, "0d", "-1d", "999y", "1s", "id", "labs", "2020-13"),
        *([], [[]], [None], [1], ["x", "x"], [{}], {}, {"": {}}, {"table": "labs", "column": "value"}),
    ]
)


def run_fuzzer(parse_case, check_result, *strategies, case_count, min_accepted_fraction, error_class=ChartcastError):
    """Call `parse_case` with one argument from each of `strategies`, and `check_result` with each result.

    `parse_case` rejects a case by raising `error_class`, or by returning None if it drops the input without an error.
    """
    is_accepted = []

    @use_fixed_seed(case_count)
    @given(st.tuples(*strategies))
    def run_case(arguments):
        try:
            result = parse_case(*arguments)
        except error_class:
            result = None
        is_accepted.append(result is not None)
        if result is not None:
            check_result(result)

    run_case()
    assert np.mean(is_accepted) >= min_accepted_fraction, f"{sum(is_accepted)} of {len(is_accepted)} cases accepted"


def iterate_nodes(tree, path=()):
    """Yield the path and the value of each node of JSON data, limited to the first three items of each list."""
    for key, node in tree.items() if isinstance(tree, dict) else enumerate(tree[:3]):
        yield (*path, key), node
        if isinstance(node, dict | list):
            yield from iterate_nodes(node, (*path, key))


def mutate_tree(data, tree, replacements=EDGE_VALUES):
    """Return a copy of `tree` with one node deleted, or replaced by one of `replacements` or by another node."""
    tree, nodes = copy.deepcopy(tree), list(iterate_nodes(tree))
    (*parent_path, last_key), _ = data.draw(st.sampled_from(nodes))
    value = data.draw(replacements | st.sampled_from(nodes).map(lambda node: node[1]))
    parent = tree
    for key in parent_path:
        parent = parent[key]
    if value is DELETE:
        del parent[last_key]
    else:
        parent[last_key] = copy.deepcopy(value)
    return tree


def make_text_strategy(*tokens):
    """Return a strategy for concatenations of `tokens` and integers, and for arbitrary text."""
    return st.lists(st.sampled_from(tokens) | st.integers(0, 3000).map(str), max_size=9).map("".join) | st.text()


def test_parse_duration_returns_bounded_length_or_raises():
    assert time.parse_duration(" -1.5 Years") == -1.5 * time.YEAR

    def parse_case(text):
        return text, time.parse_duration(text)

    def check_duration(result):
        text, length = result
        assert abs(length) <= time.MAX_DURATION
        assert time.describe_duration(text) and time.format_duration(length)

    units = ["d", "y", "h", "w", "s", "m", "mo", "min", "years"]
    arbitrary_texts = make_text_strategy(*"-. e\u0661", *units, "9" * 15, "0" * 400)
    numbers_with_units = st.tuples(st.decimals(-2000, 2000, places=1).map(str), st.sampled_from(units)).map("".join)
    texts = arbitrary_texts | numbers_with_units
    # The parser raises ValueError, which pydantic converts to a validation error.
    run_fuzzer(parse_case, check_duration, texts, case_count=450, min_accepted_fraction=0.15, error_class=ValueError)


def check_study_serializes(study):
    assert study.to_sanitized_dict()["tables"].keys() == study.tables.keys()


def test_study_from_dict_accepts_or_rejects_mutated_keys():
    raw_configs = [tomllib.loads(path.read_text()) for path in sorted(EXAMPLES.glob("*.toml"))]
    for raw_config in raw_configs:
        assert Study.from_dict(raw_config).title == raw_config["title"]

    def parse_case(raw_config, data):
        return Study.from_dict(mutate_tree(data, raw_config, EDGE_VALUES | st.dates() | st.times()))

    strategies = st.sampled_from(raw_configs), st.data()
    run_fuzzer(parse_case, check_study_serializes, *strategies, case_count=300, min_accepted_fraction=0.2)


def test_study_load_accepts_or_rejects_mutated_text(tmp_path):
    path, text = tmp_path / "study.toml", get_simulation("survival").study_text.encode()

    def parse_case(start, length, insertion):
        path.write_bytes(text[:start] + insertion + text[start + length :])
        return Study.load(path)

    assert parse_case(text.index(b"10y"), 3, b"7y").task.horizons == ("5y", "7y")
    insertions = st.binary(max_size=6) | make_text_strategy(*"[]{}=\"',.\n#").map(str.encode)
    strategies = st.integers(0, 1200), st.integers(0, 20), insertions
    run_fuzzer(parse_case, check_study_serializes, *strategies, case_count=100, min_accepted_fraction=0.15)


def test_check_accepts_or_rejects_mutated_study():
    simulations = {task: get_simulation(task, 40) for task in ("survival", "diagnoses")}
    for simulation in simulations.values():
        assert chartcast.check(simulation.study, simulation.tables).dataset.records.patients.height == 40

    def parse_case(task, data):
        raw_config = tomllib.loads(simulations[task].study_text) | {"model": {"name": "logistic"}}
        return chartcast.check(Study.from_dict(mutate_tree(data, raw_config)), simulations[task].tables)

    def check_audit(audit):
        assert audit.dataset.attrition[-1].rows_left == len(audit.dataset.cohort)

    run_fuzzer(
        parse_case,
        check_audit,
        st.sampled_from(list(simulations)),
        st.data(),
        case_count=100,
        min_accepted_fraction=0.2,
    )


def read_labs(times, values, **table_keys):
    labs = pl.DataFrame({"id": "1", "at": times, "test": "x", "value": values})
    table_keys = {"time": "at", "time_unit": None, "code": "test", "value": "value", "max_unreadable": 1} | table_keys
    task = {"predict_at": "0d", "outcomes": {"y": {"table": "labels", "event": "y"}}}
    study = make_study(task, labs=(labs, table_keys), labels=(pl.DataFrame({"id": ["1"], "y": [1]}), {}))
    return read_records(study).events.collect()


def get_non_null_values(column):
    """Return the non-null values of `column`, or None if there are none, which `run_fuzzer` counts as a rejection."""
    return column.drop_nulls() if column.count() else None


LAB_VALUES = make_text_strategy(
    *"<>=-+.,' e%()/*^#\u2212\u2264\u0661\uff11\u00b2", "mg", "H", "inf", "nan", "e999", "x10^9/L", "9" * 400
)
TIMES = make_text_strategy(
    *"-/.,: TZ+\u0661\u00b2", "Mar", "Mon", "pm", "UTC", "2020-01-02", "03", "99", "st", "e99", "9" * 30
)
PLAUSIBLE_TIMES = (st.dates() | st.datetimes() | st.integers() | st.floats()).map(str)


def test_number_parser_returns_finite_values_or_rejects():
    def parse_case(values, decimal):
        return get_non_null_values(read_labs("2020-01-01", values, decimal=decimal)["number"])

    def check_numbers(numbers):
        assert numbers.is_finite().all()

    assert parse_case(["<0,5", "1.234,5", "e999", "7 H"], ",").sort().to_list() == [0.5, 7, 1234.5]
    strategies = st.lists(LAB_VALUES, min_size=1, max_size=6), st.sampled_from([None, ".", ","])
    run_fuzzer(parse_case, check_numbers, *strategies, case_count=150, min_accepted_fraction=0.1)


@use_fixed_seed(40)
@given(st.floats(-1e9, 1e9), st.integers(0, 6), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(["", " H"]))
def test_number_round_trips_with_any_separators(number, digit_count, separators, flag):
    text = f"{number:,.{digit_count}f}".translate(str.maketrans(",.", separators)) + flag
    actual = read_labs("2020-01-01", [text], decimal=separators[1])["number"].item()
    assert actual == float(f"{number:.{digit_count}f}")


def test_time_parser_returns_bounded_times_or_rejects():
    def parse_case(times, table_keys):
        return get_non_null_values(read_labs(times, "1", **table_keys)["time"])

    def check_times(times):
        assert (times.abs() < time.NEVER).all()

    assert parse_case(["2 Mar 2020 3:00 pm"], {}).item() == time.to_microseconds(datetime(2020, 3, 2, 15))
    date_formats = [{"date_format": date_format} for date_format in ("day-first", "excel", "unix")]
    # Arbitrary text is rarely a time, so some cases are numbers or dates.
    times = st.lists(TIMES, min_size=1, max_size=2) | st.lists(PLAUSIBLE_TIMES, min_size=1, max_size=2)
    strategies = times, st.sampled_from([{}, {"time_unit": "years"}, *date_formats])
    run_fuzzer(parse_case, check_times, *strategies, case_count=250, min_accepted_fraction=0.08)


@use_fixed_seed(40)
@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)).map(lambda timestamp: timestamp.replace(microsecond=0)),
    st.sampled_from(["%F %T", "%d/%m/%Y %T", "%d%b%Y:%T", "%A, %B %d, %Y %I:%M:%S %p", "%Y%m%d%H%M%S"]),
)
def test_timestamp_round_trips_in_any_format(timestamp, time_format):
    actual = read_labs([timestamp.strftime(time_format)], "1", date_format="day-first")["time"].item()
    assert actual == time.to_microseconds(timestamp)


def make_fhir_bundle():
    """Return a bundle whose `entry` is a dictionary, because `iterate_nodes` visits only the start of a list."""
    day, concept = "2020-01-02", {"coding": [{"system": "icd-10", "code": "I10", "display": "x"}], "text": "x"}
    references = {"subject": {"reference": "urn:uuid:p"}, "encounter": {"reference": "Encounter/e"}}
    resources = {
        "Patient": {"id": "p", "gender": "male", "birthDate": "1950", "deceasedDateTime": "2021-03"},
        "Encounter": {"id": "e", "status": "finished", "class": {"code": "IMP"}, "period": {"start": day, "end": day}},
        "Condition": {"code": concept, "recordedDate": day},
        "Observation": {"code": concept, "issued": f"{day}T08:00:00Z", "valueQuantity": {"value": 5.2, "unit": "g"}},
        "Medication": {"id": "m", "code": concept},
        "MedicationRequest": {"authoredOn": day, "medicationReference": {"reference": "Medication/m"}},
    }
    entries = [
        {"fullUrl": f"urn:uuid:{fields.get('id', kind)}", "resource": {"resourceType": kind} | references | fields}
        for kind, fields in resources.items()
    ]
    # The round trip copies the shared dictionaries, so that a mutation changes one resource only.
    return json.loads(json.dumps({"resourceType": "Bundle", "entry": dict(enumerate(entries))}))


def test_fhir_reader_accepts_or_rejects_mutated_bundle(tmp_path):
    def read_bundle(bundle):
        if isinstance(bundle.get("entry"), dict):
            bundle["entry"] = list(bundle["entry"].values())
        (tmp_path / "bundle.json").write_text(json.dumps(bundle))
        events = read_records(Study.load(EXAMPLES / "fhir.toml"), tmp_path).events.collect()
        return events if events.height else None

    def parse_case(data):
        return read_bundle(mutate_tree(data, make_fhir_bundle()))

    def check_events(events):
        assert events["number"].is_finite().all()

    events = read_bundle(make_fhir_bundle())
    assert events["number"].drop_nulls().to_list() == [5.2]
    assert {"diagnoses", "observations", "drugs"} <= {code.partition("/")[0] for code in events["code"]}
    run_fuzzer(parse_case, check_events, st.data(), case_count=100, min_accepted_fraction=0.35)


@cache
def read_saved_model(model):
    return read_archive(SAVED / f"{model}.chartcast")


def predict_with_edits(model, directory, study=None, **state_fields):
    """Return the risks from `model` with parts replaced. The file is rewritten, so its checksums are valid."""
    saved_study, saved_state = read_saved_model(model)
    path = directory / "model"
    write_archive(path, saved_study if study is None else study, State(**vars(saved_state) | state_fields))
    scores = chartcast.load(path).predict((SAVED / model).parent / "patients", explain=not re.search("lstm|gru", model))
    return get_non_null_values(scores["risk"])


def check_risks(risks):
    assert risks.is_between(0, 1 + 1e-9).all()


@pytest.mark.parametrize("model", MODELS)
def test_rewritten_model_file_without_edits_reproduces_risks(tmp_path, model):
    expected = pl.read_csv(SAVED / f"{model}.csv", infer_schema=False)["risk"].cast(pl.Float64).drop_nulls()
    np.testing.assert_allclose(predict_with_edits(model, tmp_path), expected, rtol=0, atol=1e-6)


def test_model_file_with_mutated_json_predicts_or_is_rejected(tmp_path):
    def parse_case(model, data):
        study, state = read_saved_model(model)
        return predict_with_edits(model, tmp_path, **mutate_tree(data, {"study": study, "values": state.values}))

    run_fuzzer(parse_case, check_risks, st.sampled_from(MODELS), st.data(), case_count=120, min_accepted_fraction=0.2)


ARRAY_EDITS = [
    np.ravel,
    np.transpose,
    np.negative,
    np.flip,
    lambda array: array[None],
    lambda array: np.atleast_1d(array)[:0],
    lambda array: np.atleast_1d(array)[1:],
    lambda array: np.atleast_1d(array)[..., :1],
    lambda array: np.append(array, array),
    *(lambda array, dtype=dtype: array.astype(dtype) for dtype in (bool, np.uint8, np.float16)),
    *(lambda array, value=value: np.full(array.shape, value) for value in (0, -1, 2**62, 1e300, np.nan, np.inf)),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_model_file_with_mutated_array_predicts_or_is_rejected(tmp_path):
    def parse_case(model, edit_array, data):
        arrays = read_saved_model(model)[1].arrays
        name = data.draw(st.sampled_from(sorted(arrays)))
        return predict_with_edits(model, tmp_path, arrays=arrays | {name: edit_array(arrays[name])})

    strategies = st.sampled_from(MODELS), st.sampled_from(ARRAY_EDITS), st.data()
    run_fuzzer(parse_case, check_risks, *strategies, case_count=80, min_accepted_fraction=0.3)


TREE_TOKENS = ["", "0", "1", "-1", "3", "-999", "999999999", "9" * 30, "1 1", "nan", "e", "x", "\n", "\0"]


def test_model_file_with_mutated_trees_predicts_or_is_rejected(tmp_path):
    def parse_case(model, data):
        texts, name = read_saved_model(model)[1].texts, "ensemble/member-0/0.txt"
        lines = texts[name].split("\n")
        line_index = data.draw(st.integers(0, 28))
        tokens = re.split("([ =])", lines[line_index])
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(st.sampled_from(TREE_TOKENS))
        lines[line_index] = "".join(tokens)
        return predict_with_edits(model, tmp_path, texts=texts | {name: "\n".join(lines)})

    run_fuzzer(
        parse_case, check_risks, st.sampled_from(TREE_MODELS), st.data(), case_count=80, min_accepted_fraction=0.08
    )
