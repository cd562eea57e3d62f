"""The diagnoses task: visit merging, labels, and label leakage."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score
from support.factories import (
    EXAMPLES,
    count_exclusions,
    get_real_data,
    get_simulation,
    get_trained_predictor,
    make_simulated_study,
    make_study,
    make_table,
    replace_study_keys,
)

import chartcast
from chartcast.core.codes import build_code_matcher, normalize_code
from chartcast.core.errors import ParameterError
from chartcast.core.features import FeatureSet
from chartcast.core.time import DAY
from chartcast.features import Featurizer
from chartcast.features.cutoffs import allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.tasks.diagnosis_groups import CARDIOVASCULAR
from chartcast.workflow.dataset import Dataset

VISITS = make_table(
    "id stay start end route went",
    ("a", 1, 0, 3, "urgent", "home"),
    ("a", 2, 10, 14, "planned", "ward"),
    ("a", 3, 13, 16, "transfer", "home"),
    ("a", 4, 40, 42, "urgent", "against advice"),
    ("a", 5, 60, None, "urgent", None),
    ("b", 6, 5, 6, "urgent", "home"),
)
CODES = make_table(
    "id stay icd",
    ("a", 1, "I10"),
    ("a", 2, "410.71"),
    ("a", 3, "J18"),
    ("a", 4, "i214"),
    ("a", 4, "I10"),
    ("b", 6, "E11.9"),
)
LABS = make_table(
    "id stay day test value",
    ("a", None, 7, "between", 1),
    ("a", 2, 9, "charted early", 1),
    ("a", None, 10, "on arrival", 1),
    ("a", None, 15, "during", 1),
)


def make_diagnoses_study(**task):
    visit_keys = {
        "visit": "stay",
        "time": "start",
        "end": "end",
        "columns": ["route", "went"],
        "known_at_start": "route",
    }
    return make_study(
        {"kind": "diagnoses", "visits": "stays", "diagnoses": "codes", "labels": "cardiovascular"} | task,
        stays=(VISITS, visit_keys),
        codes=(CODES, {"visit": "stay", "code": "icd"}),
        labs=(LABS, {"visit": "stay", "time": "day", "code": "test", "value": "value"}),
    )


def list_visible_variables(cohort, row):
    events, cutoffs = cohort.history.events, get_cutoffs(cohort)
    return {
        cohort.history.variables[events.variable[index]].name
        for index in select_visible_events(events, cutoffs, row, allocate_event_buffer(events, cutoffs))
    }


FIRST_VISIT_VARIABLES = {"codes/i10", "earlier: hypertension", "stays.route=urgent", "stays.went=home", "labs/between"}


def test_overlapping_visits_merge_and_combine_labels():
    dataset = Dataset.load(make_diagnoses_study())
    labels = [
        [name for name, is_positive in zip(dataset.task.outcomes, row, strict=True) if is_positive]
        for row in dataset.cohort.outcomes.status
    ]
    assert (dataset.cohort["predict_at"] // DAY).tolist() == [10, 40]
    assert (dataset.cohort["elapsed"] // DAY).tolist() == [7, 24]
    assert labels == [["myocardial infarction", "other"], ["myocardial infarction", "hypertension"]]
    assert count_exclusions(make_diagnoses_study()) == {"fewer than 2 visits so far": 2, "not yet discharged": 1}


def test_admission_prediction_sees_only_known_at_start_columns_of_its_visit():
    cohort = Dataset.load(make_diagnoses_study()).cohort
    assert list_visible_variables(cohort, 0) == FIRST_VISIT_VARIABLES | {"stays.route=planned"}


def test_discharge_prediction_sees_labs_but_not_diagnoses_of_its_visit():
    second_visit_variables = {
        "labs/charted early",
        "labs/on arrival",
        "labs/during",
        "stays.route=planned",
        "stays.route=transfer",
        "stays.went=ward",
    }
    cohort = Dataset.load(make_diagnoses_study(predict_at="discharge")).cohort
    assert list_visible_variables(cohort, 0) == FIRST_VISIT_VARIABLES | second_visit_variables


def test_attrition_counts_each_inclusion_rule():
    rules = [
        {"name": "a relevant diagnosis", "table": "codes", "codes": ["I10-I25", "410*"]},
        {
            "name": "a normal discharge",
            "table": "stays",
            "column": "went",
            "none_of": "Against advice",
            "looks_ahead": True,
        },
    ]
    assert count_exclusions(make_diagnoses_study(include=rules, min_visits=1)) == {
        "ineligible: a relevant diagnosis": 2,
        "ineligible: a normal discharge (looks ahead)": 1,
        "not yet discharged": 1,
    }


def test_ordered_visits_without_dates_have_zero_gaps():
    rows = [
        (patient_id, number, "I10" if (patient_id + number) % 3 else "E11")
        for patient_id in range(60)
        for number in (9, 10, 700)
    ]
    task = {
        "kind": "diagnoses",
        "visits": "stays",
        "diagnoses": "stays",
        "labels": {"raised": "I10"},
        "predict_at": "discharge",
    }
    study = make_study(
        task, stays=(make_table("id number icd", *rows), {"order": "number", "code": "icd", "time_unit": None})
    )
    cohort = Dataset.load(study).cohort
    assert list_visible_variables(cohort, 0) == {"stays/e11"}
    assert not Featurizer.fit(cohort, FeatureSet(sequence="timed")).transform(cohort).gaps.any()
    scores = chartcast.train(study, "logistic", folds=0).predictor.predict({"stays": study.tables["stays"].path})
    assert scores.filter(patient="0")["predict_at"].to_list() == ["9", "10", "700"]


@pytest.mark.parametrize("predict_at", ["admission", "discharge"])
def test_sequence_steps_ignore_current_and_later_visits(predict_at):
    study = replace_study_keys(make_simulated_study("diagnoses"), task={"predict_at": predict_at})
    tables = get_simulation("diagnoses").tables
    third_visits = tables["admissions"].filter(pl.int_range(pl.len()).over("id") == 2)["admission"].implode()
    is_third = pl.col("admission").is_in(third_visits)
    changed_icd = pl.when(is_third).then(pl.lit("I63.9")).otherwise("icd")
    changed_tables = tables | {"diagnoses": tables["diagnoses"].with_columns(icd=changed_icd)}
    if predict_at == "admission":
        changed_tables["labs"] = tables["labs"].with_columns(value=pl.when(is_third).then(30).otherwise("value"))
    cohort, changed_cohort = (Dataset.load(study, data).cohort for data in (tables, changed_tables))
    featurizer = Featurizer.fit(cohort, FeatureSet(table="summaries", sequence="timed"))
    before, after = featurizer.transform(cohort), featurizer.transform(changed_cohort)
    number = cohort.visits.number[cohort["position"]]

    np.testing.assert_array_equal(before.table.to_dense()[number <= 2], after.table.to_dense()[number <= 2])
    steps = [features.steps.to_filled_dense()[features.sequence[number == 3]] for features in (before, after)]
    up_to_third = 2 * before.stride + 1
    np.testing.assert_array_equal(steps[0][:, :up_to_third], steps[1][:, :up_to_third])
    assert (steps[0][:, up_to_third] != steps[1][:, up_to_third]).any(axis=1).mean() > 0.9


def test_earlier_diagnoses_setting_selects_code_inputs():
    cohort = Dataset.load(make_simulated_study("diagnoses")).cohort
    for setting, expected in ((True, {"d", "e", "p"}), ("labels", {"e", "p"}), (False, {"p"})):
        codes = Featurizer.fit(cohort, FeatureSet(sequence="paper", earlier_diagnoses=setting)).vocabulary.codes
        assert {variable.code[0] for variable in codes} == expected


@pytest.mark.parametrize("model", ["time-lstm", "trees"])
def test_predict_at_hypothetical_visit_matches_actual_visit(model):
    predictor, tables = get_trained_predictor(model, "diagnoses"), get_simulation("diagnoses", 40, seed=1).tables
    visit_scores = predictor.predict(tables).filter(pl.col("risk").is_not_null())
    patient, time = visit_scores.row(30)[:2]
    actual = predictor.predict(tables, at=time).filter(patient=patient)
    expected = visit_scores.filter(patient=patient, predict_at=time)
    assert_frame_equal(actual.drop("note"), expected.drop("note"), abs_tol=1e-9)
    assert set(actual["note"]) == {"given a return at this time"}
    assert predictor.predict(tables, at="2060-01-01")["note"].str.starts_with("too long after").all()


def test_predict_at_is_rejected_for_discharge_model():
    study = replace_study_keys(make_simulated_study("diagnoses"), task={"predict_at": "discharge"})
    predictor = chartcast.train(study, folds=0).predictor
    with pytest.raises(ParameterError, match='predict_at = "admission"') as error:
        predictor.predict(get_simulation("diagnoses").tables, at="2010-01-01")
    assert error.value.diagnostic.parameters == ["at"]


def test_repeated_diagnoses_and_baselines_match_reference_loop():
    result = chartcast.compare(make_simulated_study("diagnoses"), ["logistic"])
    scores, metric_tables = result.predictions, result._tables
    tables = get_simulation("diagnoses").tables
    codes = tables["diagnoses"].join(tables["admissions"], on=["id", "admission"]).filter(icd="I10")
    first_dates = dict(codes.group_by("id").agg(pl.col("admitted").min().cast(pl.String)).iter_rows())
    rows = scores.filter(outcome="hypertension").select("patient", "predict_at").iter_rows()
    repeated_count = sum(first_dates.get(patient_id, "9") < predict_at[:10] for patient_id, predict_at in rows)
    output_index = metric_tables.outputs.index(("hypertension", None))
    assert metric_tables._select_subset("all", "repeated")[1][:, output_index].sum() == repeated_count

    last_visits = scores.filter(pl.col("predict_at") == pl.col("predict_at").max().over("patient"))
    aurocs = dict(result.table.select("model", "auroc").iter_rows())
    assert aurocs["logistic"] == pytest.approx(roc_auc_score(last_visits["observed"], last_visits["risk"]))
    assert 0.6 < aurocs["prevalence"] < aurocs["carried forward"] < aurocs["logistic"]


DESCRIPTION_PATTERNS = {
    "coronary heart disease": "coronary|ischemi|aneurysm of heart|chronic total|bypass|athscl",
    "myocardial infarction": "myocardial infarction|STEMI|wall infarction|subendocardial infarction",
    "angina": "angina|intermediate coronary syndrome",
    "hypertension": "hypertensi",
    "cerebral infarction": "cerebral infarction",
    "hyperlipidaemia": "lipid|cholesterol|glycerid|chylomicron|lipoprotein",
    "diabetes": "diabet",
    "chronic kidney disease": "chronic kidney disease|end stage renal",
}


@pytest.mark.parametrize(
    ("label", "required_pattern"),
    [
        ("coronary heart disease", "^(Coronary atherosclerosis|Atherosclerotic heart disease)"),
        (
            "myocardial infarction",
            r"^(Old |Acute |Subsequent .*|(Non-)?ST elevation .N?STEMI. )(transmural )?myocardial infarction",
        ),
        ("angina", "^(Angina pectoris|Unstable angina|Angina decubitus|Prinzmetal)|with unstable angina"),
        ("hypertension", r"essential (\(primary\) )?hypertension$|^Hypertensive (heart|chronic kidney)"),
        ("cerebral infarction", "^Cerebral infarction|^(Occlusion|Cerebral).* with cerebral infarction$"),
        ("hyperlipidaemia", "hyperlipidemia$|^Pure hyperchol"),
        ("diabetes", "^(Type [12] diabetes mellitus|Diabetes (mellitus )?with|Secondary diabetes)"),
        ("chronic kidney disease", "^(Chronic kidney disease|End stage renal disease|Hypertensive chronic kidney)"),
    ],
)
def test_built_in_labels_match_official_code_descriptions(label, required_pattern):
    descriptions = pl.read_csv(get_real_data("mimic-iv-demo") / "hosp" / "d_icd_diagnoses.csv.gz", infer_schema=False)
    undotted = pl.col("icd_code").str.strip_chars()
    dotted = undotted.str.replace(r"^([A-Z]\d\w|\d{3})(\w+)$", "$1.$2")
    code_formats = (undotted, dotted, "icd" + pl.col("icd_version") + ":" + undotted)
    matches = descriptions.select(
        build_code_matcher("d/" + normalize_code(code), "d", CARDIOVASCULAR[label]).alias(str(index))
        for index, code in enumerate(code_formats)
    )
    assert matches["0"].equals(matches["1"]) and matches["0"].equals(matches["2"])

    matched, unmatched = descriptions.filter(matches["0"]), descriptions.filter(~matches["0"])
    assert set(matched["icd_version"]) == {"9", "10"}
    assert matched.filter(~pl.col("long_title").str.contains(f"(?i){DESCRIPTION_PATTERNS[label]}")).rows() == []
    assert unmatched.filter(pl.col("long_title").str.contains(required_pattern)).rows() == []


def test_mimic_demo_trains_with_small_cohort_warning(tmp_path, caplog):
    result = chartcast.train(EXAMPLES / "mimic-iv-diagnoses.toml", data=get_real_data("mimic-iv-demo"), folds=2)
    result.save(tmp_path)
    assert result.attrition.row(0)[2:4] == (274, 100)  # two of the 275 admissions touch, and are merged
    assert "too small" in caplog.text and "too small" in (tmp_path / "report.html").read_text()
