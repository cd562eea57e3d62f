"""Simulated patients with a first ulcer bleed.

The hazard of death is constant over time, and rises with age, heart failure, NSAID dose and creatinine. A falling
haemoglobin raises it in patients on an anticoagulant and lowers it in the others, so a model needs the interaction
between static features and time series. Low-risk patients are lost to follow-up sooner, so censoring depends on the
covariates.
"""

import numpy as np
import polars as pl

from chartcast.synthetic.table_builders import PatientBatch, SimulatedTables, build_true_risk_table, to_dates

_YEAR_DAYS = 365.25
_LANDMARK_DAYS = 30
_UNINFORMATIVE_TESTS = {
    "sodium": (139, 3),
    "potassium": (4.2, 0.4),
    "platelets": (250, 45),
    "albumin": (40, 4),
    "calcium": (2.3, 0.1),
}
"""Mean and standard deviation of tests unrelated to the risk. They bring a large cohort to 100 events per patient."""


def simulate_ulcer_bleeds(batch: PatientBatch, rng: np.random.Generator) -> SimulatedTables:
    """Return the tables of the patients in `batch`, drawn from `rng`, and their true 5- and 10-year risks of death."""
    patient_count = batch.size
    patient_index = np.arange(patient_count)
    bleed_day = rng.integers(5 * 365, 12 * 365, patient_count)
    age = rng.normal(66, 11, patient_count).clip(18, 99)
    is_anticoagulated = rng.random(patient_count) < 0.45
    has_heart_failure = rng.random(patient_count) < 0.05 + 0.003 * (age - 18)
    haemoglobin_trend = rng.normal(size=patient_count)
    renal_impairment = rng.normal(size=patient_count)
    dose_patient_index = np.repeat(patient_index, rng.poisson(1.5, patient_count))
    dose = rng.choice([200, 400, 800], len(dose_patient_index))

    total_dose = np.bincount(dose_patient_index, dose, patient_count)
    frailty = 0.045 * (age - 66) + 0.6 * has_heart_failure + 0.35 * renal_impairment + 0.25 * total_dose / 700
    daily_hazard = 0.04 * np.exp(frailty - np.where(is_anticoagulated, 0.9, -0.6) * haemoglobin_trend) / _YEAR_DAYS
    landmark_day = bleed_day + _LANDMARK_DAYS
    death_day = landmark_day + np.ceil(rng.exponential(1 / daily_hazard))
    days_to_dropout = rng.exponential(22 * _YEAR_DAYS * np.exp(0.5 * frailty))
    days_to_study_end = rng.uniform(9, 14, patient_count) * _YEAR_DAYS
    censoring_day = landmark_day + np.ceil(np.minimum(days_to_dropout, days_to_study_end))
    end_day = np.minimum(death_day, censoring_day)

    ids = batch.format_ids(patient_index)
    patients = {
        "id": ids,
        "born": to_dates(bleed_day - age * _YEAR_DAYS),
        "sex": rng.choice(["F", "M"], patient_count),
        "anticoagulant": np.where(is_anticoagulated, "yes", "no"),
        "registered": to_dates(bleed_day - rng.uniform(0.9, 25, patient_count) * _YEAR_DAYS),
        "died": (death_day <= censoring_day).astype(np.int8),
        "last_seen": to_dates(end_day),
    }
    diagnoses = _simulate_diagnoses(batch, bleed_day, end_day, has_heart_failure, rng)
    labs = _simulate_labs(batch, landmark_day, end_day, haemoglobin_trend, renal_impairment, rng)
    dose_day = landmark_day[dose_patient_index] - rng.uniform(0, 3 * _YEAR_DAYS, len(dose))
    drugs = {"id": batch.format_ids(dose_patient_index), "date": to_dates(dose_day), "drug": "ibuprofen", "dose": dose}
    tables = {"patients": pl.DataFrame(patients), "diagnoses": diagnoses, "labs": labs, "drugs": pl.DataFrame(drugs)}
    return tables, build_true_risk_table(
        ids, landmark_day, {("death", f"{years}y"): -np.expm1(-daily_hazard * years * _YEAR_DAYS) for years in (5, 10)}
    )


def _simulate_diagnoses(
    batch: PatientBatch,
    bleed_day: np.ndarray,
    end_day: np.ndarray,
    has_heart_failure: np.ndarray,
    rng: np.random.Generator,
) -> pl.DataFrame:
    patient_count = batch.size
    heart_failure_day, hypertension_day = bleed_day - rng.uniform(0, 3 * _YEAR_DAYS, (2, patient_count))
    rebleed_day = rng.uniform(bleed_day + _LANDMARK_DAYS + 1, end_day + 1)
    ulcer_code = rng.choice(["K25.0", "K25.4", "K26.0", "K26.4", "K27.4"], patient_count)
    diagnoses = [
        (np.ones(patient_count, bool), bleed_day, ulcer_code),
        (has_heart_failure, heart_failure_day, np.full(patient_count, "I50.9")),
        (rng.random(patient_count) < 0.4, hypertension_day, np.full(patient_count, "I10")),
        (rng.random(patient_count) < 0.2, rebleed_day, ulcer_code),
    ]
    frames = (
        pl.DataFrame({"id": batch.format_ids(np.flatnonzero(mask)), "date": to_dates(day[mask]), "icd": code[mask]})
        for mask, day, code in diagnoses
    )
    return pl.concat(frames).sort("id", "date", "icd")


def _simulate_labs(
    batch: PatientBatch,
    landmark_day: np.ndarray,
    end_day: np.ndarray,
    haemoglobin_trend: np.ndarray,
    renal_impairment: np.ndarray,
    rng: np.random.Generator,
) -> pl.DataFrame:
    patient_index = np.repeat(np.arange(batch.size), 8 + rng.poisson(6, batch.size))
    panel_count, landmark_day = len(patient_index), landmark_day[patient_index]
    # One seventh of the tests are after the prediction time, as in a real export. No model may use those.
    day = np.minimum(landmark_day + rng.uniform(-3, 0.5, panel_count) * _YEAR_DAYS, end_day[patient_index])
    centered_years = (day - landmark_day) / _YEAR_DAYS + 1.5
    noise = rng.normal(size=(3, panel_count))
    mean_haemoglobin = rng.normal(12.5, 0.8, batch.size)[patient_index]
    results = {
        "haemoglobin": mean_haemoglobin + 0.9 * haemoglobin_trend[patient_index] * centered_years + 0.3 * noise[0],
        "creatinine": 90 * np.exp(0.25 * renal_impairment[patient_index] + 0.05 * noise[1]),
        "urea": 6 * np.exp(0.3 * noise[2]),
    }
    if batch.is_large_cohort:
        results |= {test: rng.normal(mean, sd, panel_count) for test, (mean, sd) in _UNINFORMATIVE_TESTS.items()}
    rounded_results = {test: values.round(1) for test, values in results.items()}
    panels = pl.DataFrame({"id": batch.format_ids(patient_index), "date": to_dates(day)} | rounded_results)
    labs = panels.unpivot(index=["id", "date"], variable_name="test")
    return labs.filter(rng.random(labs.height) < 0.85).sort("id", "date", "test", "value")
