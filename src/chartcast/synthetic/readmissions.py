"""Simulated patients with repeated admissions.

The diagnoses of one admission tend to recur at the next, and that dependence decays exponentially with the gap
between them. This is the structure that the time-aware LSTM's forget gate models. Glucose at admission indicates
diabetes.
"""

import numpy as np
import polars as pl

from chartcast.core.glm import sigmoid
from chartcast.synthetic.table_builders import PatientBatch, SimulatedTables, build_true_risk_table, to_dates

_ICD_CODES = {
    "coronary heart disease": "I25.10",
    "myocardial infarction": "I21.4",
    "angina": "I20.9",
    "hypertension": "I10",
    "cerebral infarction": "I63.9",
    "hyperlipidaemia": "E78.5",
    "diabetes": "E11.9",
    "chronic kidney disease": "N18.3",
    "other": "J18.9",
}
_BASE_LOGITS = np.array([-0.8, -1.6, -1.3, 0.1, -1.8, -0.5, -0.7, -1.2, 0.4])
_MAX_VISITS = 6
_DECAY_TIME_CONSTANT_DAYS = 200


def simulate_readmissions(batch: PatientBatch, rng: np.random.Generator) -> SimulatedTables:
    """Return the tables of the patients in `batch`, drawn from `rng`, and the true risks at each readmission."""
    patient_count = batch.size
    age = rng.normal(64, 11, patient_count).clip(18, 95)
    visit_count = rng.integers(2, _MAX_VISITS + 1, patient_count)
    gap_days = np.ceil(np.exp(rng.uniform(np.log(10), np.log(1500), (patient_count, _MAX_VISITS))))
    duration_days = rng.integers(1, 8, gap_days.shape)
    end_day = rng.integers(0, 1500, (patient_count, 1)) + np.cumsum(gap_days + duration_days, axis=1)
    risks, is_diagnosed = _simulate_diagnoses(age, gap_days, rng)

    # From here on, arrays have one row for each admission.
    patient_index, visit_index = np.nonzero(np.arange(_MAX_VISITS) < visit_count[:, None])
    start_day, end_day, risks, is_diagnosed = (
        array[patient_index, visit_index] for array in (end_day - duration_days, end_day, risks, is_diagnosed)
    )
    admission_ids = batch.offset * _MAX_VISITS + np.arange(len(patient_index)) + 1
    keys = pl.DataFrame({"id": batch.format_ids(patient_index), "admission": admission_ids})
    admission_index, label_index = np.nonzero(is_diagnosed)
    glucose = rng.normal(5.5 + 3 * is_diagnosed[:, list(_ICD_CODES).index("diabetes")], 1.2).round(1)
    patients = {
        "id": batch.format_ids(np.arange(patient_count)),
        "born": to_dates(start_day[visit_index == 0] - age * 365.25),
        "sex": rng.choice(["F", "M"], patient_count),
    }
    tables = {
        "patients": pl.DataFrame(patients),
        "admissions": keys.with_columns(admitted=to_dates(start_day), discharged=to_dates(end_day)),
        "diagnoses": keys[admission_index].with_columns(icd=np.array(list(_ICD_CODES.values()))[label_index]),
        "labs": keys.with_columns(date=to_dates(start_day), test=pl.lit("glucose"), value=glucose),
    }
    is_readmission = visit_index > 0
    return tables, build_true_risk_table(
        batch.format_ids(patient_index[is_readmission]),
        start_day[is_readmission],
        {(label, None): risk for label, risk in zip(_ICD_CODES, risks[is_readmission].T, strict=True)},
    )


def _simulate_diagnoses(
    age: np.ndarray, gap_days: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true risks and the sampled diagnoses, each of shape (patient_count, visit_count, label_count)."""
    shape = (*gap_days.shape, len(_ICD_CODES))
    risks, is_diagnosed = np.empty(shape), np.empty(shape, bool)
    for visit in range(_MAX_VISITS):
        decay = np.exp(-gap_days[:, visit, None] / _DECAY_TIME_CONSTANT_DAYS)
        carryover = decay * np.where(is_diagnosed[:, visit - 1], 4, -3) if visit else 0
        risks[:, visit] = sigmoid(_BASE_LOGITS + 0.03 * (age[:, None] - 64) + carryover)
        is_diagnosed[:, visit] = rng.random((len(age), len(_ICD_CODES))) < risks[:, visit]
    return risks, is_diagnosed
