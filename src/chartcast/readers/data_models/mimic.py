"""The hospital module of MIMIC-IV, as files or in a database."""

from dataclasses import replace
from typing import override

import polars as pl

from chartcast.readers.data_models.base import DataModel, TextColumns
from chartcast.readers.sources.base import TableSource

_MODULE = "hosp"
# For each study table: the MIMIC-IV table, and the MIMIC-IV column behind each alias.
_TABLES: dict[str, tuple[str, dict[str, str]]] = {
    "patients": ("patients", {"sex": "gender"}),
    "deaths": ("patients", {}),
    "visits": ("admissions", {"visit": "hadm_id", "time": "admittime", "end": "dischtime", "kind": "admission_type"}),
    "diagnoses": ("diagnoses_icd", {"visit": "hadm_id"}),
    "labs": ("labevents", {"visit": "hadm_id", "time": "charttime", "code": "itemid", "unit": "valueuom"}),
    "drugs": ("prescriptions", {"visit": "hadm_id", "time": "starttime", "code": "drug"}),
    "procedures": ("procedures_icd", {"visit": "hadm_id"}),
}


class MimicIV(DataModel):
    """Reads the tables from the root or from its hosp/ directory."""

    @override
    def matches_root(self) -> bool:
        return all(self._find_export_file(table, _MODULE) for table in ("patients", "admissions", "diagnoses_icd"))

    @override
    def open_table(self, name: str) -> TableSource:
        source = self._open_export_table(_TABLES[name][0], _MODULE)
        return self._join_death_times(source) if name == "deaths" else source

    @override
    def derive_columns(self, name: str, source: TableSource) -> TableSource:
        columns = TextColumns(source)
        derived = {alias: columns[column] for alias, column in _TABLES[name][1].items()}
        if name == "labs":  # de-identification may blank `value` and keep `valuenum`
            derived["value"] = pl.coalesce(columns["valuenum"], columns.get("value"))
        if name == "deaths":
            derived["time"] = pl.coalesce(columns.get("deathtime"), columns["dod"])
        return columns.with_columns(patient=columns["subject_id"], **derived)

    @override
    def open_dictionary(self, name: str) -> TableSource | None:
        if name in ("diagnoses", "procedures"):
            return self._open_optional_table(f"d_icd_{name}", _MODULE, code="icd_code", title="long_title")
        if name != "labs" or not (lab_items := self._open_optional_table("d_labitems", _MODULE, code="itemid")):
            return None
        columns = TextColumns(lab_items)
        description = pl.concat_str(columns["label"], columns.get("fluid"), separator=", ", ignore_nulls=True)
        return columns.with_columns(title=description)

    def _join_death_times(self, patients: TableSource) -> TableSource:
        """Add `deathtime` from the admissions, which has the time of day of an in-hospital death. `dod` is a date."""
        admissions = self._open_optional_table("admissions", _MODULE, patient="subject_id")
        if admissions is None:
            return patients
        deaths = admissions.frame.lazy().select("patient", deathtime=TextColumns(admissions).get("deathtime"))
        columns = TextColumns(patients)
        frame = columns.with_columns(patient=columns["subject_id"]).frame.lazy()
        joined = frame.join(deaths.group_by("patient").min(), on="patient", how="left", maintain_order="left")
        return replace(patients, frame=joined)
