"""Write events, labels and predictions in the Medical Event Data Standard (MEDS)."""

import json
import re
from collections import Counter
from hashlib import blake2b
from pathlib import Path

import polars as pl

from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError, make_missing_extra_error
from chartcast.core.reason_codes import Code
from chartcast.core.records import Records
from chartcast.core.time import ALWAYS, DAY
from chartcast.readers.data_models.meds import BIRTH_CODE, CODES_PATH, DEATH_CODE, SPLITS_PATH

MEDS_VERSION = "0.4.1"

_MAX_SUBJECTS_PER_SHARD = 50_000
_DATA_COLUMNS = ["subject_id", "time", "code", "numeric_value", "text_value"]
_TIME_DTYPE = pl.Datetime("us")


def to_subject_ids(ids: pl.Series) -> pl.Series:
    """Return the patient `ids` as the integers that MEDS requires. Other ids are hashed, the same in every file."""
    return pl.Series("subject_id", [_to_subject_id(text) for text in ids], dtype=pl.Int64)


def _to_subject_id(text: str) -> int:
    is_int64 = re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) and abs(int(text)) < 2**63
    return int(text) if is_int64 else int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


def write_events(records: Records, deaths: pl.DataFrame, splits: pl.Series, directory: Path) -> None:
    """Write the data/ and metadata/ directories of a MEDS data set.

    Args:
        records: Patients and their events.
        deaths: Columns `patient` (index) and `death` (microseconds).
        splits: Name of each patient's split, shape (patient_count,).
        directory: Root of the data set.
    """
    subjects = pl.DataFrame([to_subject_ids(records.patients["id"]), splits.alias("split")]).with_row_index("patient")
    vital_events = _build_vital_events(records, deaths)
    written_codes, shard_counts = set[str](), Counter[str]()
    for shard in records.shards:
        events = _to_meds_events(shard.events.load_frame(), shard.slice_rows(vital_events))
        written_codes.update(events["code"].unique())
        for (split,), split_subjects in shard.slice_rows(subjects).sort("subject_id").group_by("split"):
            for batch in split_subjects.iter_slices(_MAX_SUBJECTS_PER_SHARD):
                rows = events.join(batch, on="patient").select(_DATA_COLUMNS).sort(_DATA_COLUMNS)
                _write_parquet(rows, directory / "data" / split / f"{shard_counts[split]}.parquet")
                shard_counts[split] += 1

    codes = pl.DataFrame({"code": sorted(written_codes)}, {"code": pl.String})
    descriptions = pl.Series([records.read_schema.descriptions.get(code) for code in codes["code"]], dtype=pl.String)
    codes = codes.with_columns(description=descriptions, parent_codes=pl.lit(None, pl.List(pl.String)))
    metadata = directory / "metadata"
    _write_parquet(codes, directory / CODES_PATH)
    _write_parquet(subjects.select("subject_id", "split"), directory / SPLITS_PATH)
    _write_parquet(subjects.select("subject_id", source_id=records.patients["id"]), metadata / "subject_ids.parquet")
    (metadata / "dataset.json").write_text(json.dumps({"etl_name": "chartcast", "meds_version": MEDS_VERSION}))


def _write_parquet(table: pl.DataFrame, path: Path) -> None:
    """Write with PyArrow, since MEDS specifies Arrow string types that Polars cannot write."""
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError:
        raise make_missing_extra_error("Writing MEDS data", "meds") from None
    types = dict.fromkeys(("code", "description", "split"), pa.string()) | {"parent_codes": pa.list_(pa.string())}
    arrow_table = table.to_arrow()
    schema = pa.schema([(field.name, types.get(field.name, field.type)) for field in arrow_table.schema])
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(arrow_table.cast(schema), path)


def _build_vital_events(records: Records, deaths: pl.DataFrame) -> pl.DataFrame:
    births = records.patients.with_row_index("patient").select("patient", time="birth", code=pl.lit(BIRTH_CODE))
    deaths = deaths.select("patient", time="death", code=pl.lit(DEATH_CODE))
    return pl.concat([births, deaths]).drop_nulls().sort("patient")


def _to_meds_events(events: pl.DataFrame, vital_events: pl.DataFrame) -> pl.DataFrame:
    # MEDS has one time for each event, and models treat it as the time at which the event became known.
    known_at = pl.max_horizontal("time", "known_at")
    events = events.select(
        "patient",
        time=pl.when(known_at != ALWAYS).then(known_at),
        code=pl.col("code").cast(pl.String),
        numeric_value=pl.col("number").cast(pl.Float32),
        text_value=pl.col("text").cast(pl.String),
    )
    return pl.concat([events, vital_events], how="diagonal").with_columns(pl.col("time").cast(_TIME_DTYPE))


def build_label_table(ids: pl.Series, predict_at: pl.Series, observed: pl.Series) -> pl.DataFrame:
    """Return MEDS labels from patient `ids`, times `predict_at` in microseconds, and binary outcomes `observed`."""
    columns = {"prediction_time": predict_at.cast(_TIME_DTYPE), "boolean_value": observed.cast(pl.Boolean)}
    return pl.DataFrame({"subject_id": to_subject_ids(ids)} | columns)


def build_prediction_table(scores: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """Convert held-out predictions to the schema of meds-evaluation.

    Args:
        scores: Columns `patient`, `predict_at`, `risk` and `observed`, for one outcome and horizon.
        threshold: Lowest risk that is predicted as positive.

    Returns:
        Labels and predictions, without the rows that have no risk or no observed outcome.
    """
    scores = scores.drop_nulls(["risk", "observed"])
    risk, observed = scores["risk"].cast(pl.Float64), scores["observed"].cast(pl.Float64)
    prediction_times = _parse_prediction_times(scores["predict_at"])
    labels = build_label_table(scores["patient"].cast(pl.String), prediction_times, observed)
    predicted = {"predicted_boolean_value": risk >= threshold, "predicted_boolean_probability": risk.cast(pl.Float32)}
    return labels.with_columns(**predicted).sort("subject_id", "prediction_time")


def _parse_prediction_times(predict_at: pl.Series) -> pl.Series:
    """Convert days from time zero, or ISO 8601 timestamps, to microseconds."""
    days = predict_at.cast(pl.Float64, strict=False)
    if not days.has_nulls():
        return (days * float(DAY)).round().cast(pl.Int64)
    times = predict_at.str.strip_suffix("Z").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
    if times.has_nulls():
        value = PatientValue(f"'{predict_at.filter(times.is_null())[0]}'")
        message = t"Column 'predict_at' must hold days or ISO 8601 timestamps, as chartcast writes them, got {value}."
        raise DataError(message, code=Code.INVALID_VALUE, location=Location(column="predict_at"))
    return times.dt.epoch("us")
