"""Flatten FHIR R4 resources into table rows."""

import calendar
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from chartcast.core.reason_codes import RejectReason
from chartcast.readers.data_models.base import UNDATED_DEATH
from chartcast.readers.sources.base import REJECT_REASON_COLUMN

type Resource = dict[str, Any]
type FlattenedRows = Iterator[tuple[str, dict[str, Any]]]
"""Pairs of a table name and a row."""

_EVENT_COLUMNS = ("patient", "visit", "time", "code", "title", REJECT_REASON_COLUMN)
TABLE_COLUMNS = {
    "patients": ("patient", "sex", "birth"),
    "deaths": ("patient", "died", "time"),
    "visits": ("patient", "visit", "time", "end", "kind", "discharge", REJECT_REASON_COLUMN),
    "diagnoses": (*_EVENT_COLUMNS, "version"),
    "observations": (*_EVENT_COLUMNS, "issued", "value", "unit", "category"),
    "drugs": _EVENT_COLUMNS,
    "procedures": _EVENT_COLUMNS,
}
COMMON_UNREAD_TYPES = {
    *("AllergyIntolerance", "Appointment", "Binary", "CarePlan", "CareTeam", "Claim", "ClinicalImpression"),
    *("Composition", "Consent", "Coverage", "Device", "DiagnosticReport", "DocumentReference", "EpisodeOfCare"),
    *("ExplanationOfBenefit", "FamilyMemberHistory", "Goal", "Group", "ImagingStudy", "Immunization", "Location"),
    *("Media", "MedicationDispense", "NutritionOrder", "OperationOutcome", "Organization", "Practitioner"),
    *("PractitionerRole", "Provenance", "QuestionnaireResponse", "RelatedPerson", "RiskAssessment"),
    *("ServiceRequest", "Specimen", "SupplyDelivery"),
}
"""Resource types that are frequent in exports and have no flattener."""

_NOT_PERFORMED_STATUSES = {"entered-in-error", "refuted", "not-done", "not-taken", "planned", "draft", "intended"}
_PREFERRED_SYSTEMS = ("icd", "loinc", "rxnorm", "snomed")  # in order of preference among the codings of one concept
_SAME_DAY_ENCOUNTER_CLASSES = ("AMB", "HH", "VR")  # ambulatory, home health, virtual
_MIDPOINT_SUFFIXES = {len("YYYY"): "-07-01", len("YYYY-MM"): "-15"}
_REFERENCE = re.compile(r"(?:.*/)?([A-Z][A-Za-z]+)/([^/?]+)(?:/_history/[^/]+)?")


@dataclass(frozen=True)
class ReferenceResolver:
    """Resolves the references of one resource.

    Attributes:
        targets: Maps the `fullUrl` of each entry in the enclosing bundle to `Type/id`.
        full_url: The `fullUrl` of the resource's own entry, if it is in a bundle.
    """

    targets: dict[str, str]
    full_url: str | None

    def get_id(self, resource: Resource) -> str | None:
        """Return the id of `resource`, or else the last segment of its `fullUrl`."""
        return resource.get("id") or (self.full_url and re.split("[:/]", self.full_url)[-1])

    def resolve_reference(self, reference: Resource | None, resource_type: str) -> str | None:
        """Return the id that `reference` points to, or None if it is empty or its target is not a `resource_type`."""
        url = (reference or {}).get("reference") or ""
        if match := _REFERENCE.fullmatch(self.targets.get(url, url)):
            return match[2] if match[1] == resource_type else None
        return url.removeprefix("urn:uuid:") if url.startswith("urn:uuid:") else None


def flatten_concept(concept: Resource | None) -> dict[str, Any]:
    """Return the `code`, `title` and ICD `version` of the CodeableConcept `concept`, whatever its codings' order."""
    concept = concept or {}
    codings = [coding for coding in concept.get("coding") or () if coding.get("code")]
    if not codings:
        return {"code": concept.get("text")}
    preferred = min(codings, key=_rank_coding)
    version = re.search(r"icd-?(9|10|11)", preferred.get("system", "").lower())
    return {
        "code": preferred["code"],
        "title": preferred.get("display") or concept.get("text"),
        "version": version and version[1],
    }


def _rank_coding(coding: Resource) -> tuple[int, str, str]:
    system = coding.get("system", "").lower()
    rank = next((index for index, name in enumerate(_PREFERRED_SYSTEMS) if name in system), len(_PREFERRED_SYSTEMS))
    return rank, system, coding["code"]


def _get_time(resource: Resource, *elements: str) -> str | None:
    """Return the first of `elements` that is present. A Period gives its end, since its result is known only then."""
    for element in elements:
        value = resource.get(element)
        if time := (value.get("end") or value.get("start")) if isinstance(value, dict) else value:
            return _complete_partial_date(time)
    return None


def _complete_partial_date(time: str) -> str:
    """Replace a year or a month with the ISO 8601 interval from its first to its last day."""
    if not re.fullmatch(r"\d{4}(-\d\d)?", time):
        return time
    year, month = int(time[:4]), int(time[5:] or 12)
    return f"{year}-{time[5:] or '01'}-01/{year}-{month:02}-{calendar.monthrange(year, month)[1]}"


def _build_event_row(resource: Resource, resolver: ReferenceResolver, *time_elements: str) -> dict[str, Any]:
    status = flatten_concept(resource.get("verificationStatus"))["code"] or resource.get("status")
    # An order that was cancelled later was still an order at its time. A cancelled test or visit never happened.
    is_cancelled = status == "cancelled" and resource["resourceType"] != "MedicationRequest"
    return {
        "patient": resolver.resolve_reference(resource.get("subject"), "Patient"),
        "visit": resolver.resolve_reference(resource.get("encounter") or resource.get("context"), "Encounter"),
        "time": _get_time(resource, *time_elements),
        REJECT_REASON_COLUMN: RejectReason.NOT_PERFORMED if is_cancelled or status in _NOT_PERFORMED_STATUSES else None,
    }


def _flatten_patient(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    patient, birth = resolver.get_id(resource), resource.get("birthDate")
    birth = birth and birth + _MIDPOINT_SUFFIXES.get(len(birth), "")
    yield "patients", {"patient": patient, "sex": resource.get("gender"), "birth": birth}
    death = _get_time(resource, "deceasedDateTime") or (UNDATED_DEATH if resource.get("deceasedBoolean") else None)
    yield "deaths", {"patient": patient, "died": bool(death), "time": death}


def _flatten_encounter(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    period, encounter_class = resource.get("period") or {}, (resource.get("class") or {}).get("code")
    is_same_day = resource.get("status") == "finished" and encounter_class in _SAME_DAY_ENCOUNTER_CLASSES
    row = _build_event_row(resource, resolver)
    row |= {"visit": resolver.get_id(resource), "time": _get_time(period, "start"), "kind": encounter_class}
    row["end"] = _get_time(period, "end") or (row["time"] if is_same_day else None)
    row["discharge"] = flatten_concept((resource.get("hospitalization") or {}).get("dischargeDisposition"))["code"]
    yield "visits", row


def _flatten_condition(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    # An onset is often dated retrospectively, so it is used only if there is no recorded date.
    row = _build_event_row(resource, resolver, "recordedDate", "onsetDateTime", "onsetPeriod")
    yield "diagnoses", row | flatten_concept(resource.get("code"))


def _flatten_observation(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    row = _build_event_row(resource, resolver, "effectiveDateTime", "effectiveInstant", "effectivePeriod", "issued")
    category = flatten_concept((resource.get("category") or [{}])[0])["code"]
    row |= {"issued": resource.get("issued"), "category": category}
    components = resource.get("component") or []
    for element in (resource, *components):
        result = _flatten_value(element)
        if result or element is not resource or not components:
            yield "observations", row | flatten_concept(element.get("code")) | result


def _flatten_value(element: Resource) -> dict[str, Any]:
    if quantity := element.get("valueQuantity"):
        return {"value": quantity.get("value"), "unit": quantity.get("code") or quantity.get("unit")}
    if code := flatten_concept(element.get("valueCodeableConcept"))["code"]:
        return {"value": f"concept {code}" if code[0].isdigit() else code}
    primitive_keys = ("valueInteger", "valueString", "valueBoolean")
    return next(({"value": element[key]} for key in primitive_keys if key in element), {})


def _flatten_medication_use(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    row = _build_event_row(resource, resolver, "authoredOn", "dateAsserted", "effectiveDateTime", "effectivePeriod")
    row |= flatten_concept(resource.get("medicationCodeableConcept"))
    if reference := resource.get("medicationReference"):
        contained = {f"#{member.get('id')}": member for member in resource.get("contained") or ()}
        if medication := contained.get(reference.get("reference")):
            row |= flatten_concept(medication.get("code"))
        else:
            row["code"] = f"Medication/{resolver.resolve_reference(reference, 'Medication')}"
    if resource.get("doNotPerform"):
        row[REJECT_REASON_COLUMN] = RejectReason.DO_NOT_PERFORM
    yield "drugs", row


def _flatten_procedure(resource: Resource, resolver: ReferenceResolver) -> FlattenedRows:
    row = _build_event_row(resource, resolver, "performedDateTime", "performedPeriod")
    yield "procedures", row | flatten_concept(resource.get("code"))


FLATTENERS: dict[str, Callable[[Resource, ReferenceResolver], FlattenedRows]] = {
    "Patient": _flatten_patient,
    "Encounter": _flatten_encounter,
    "Condition": _flatten_condition,
    "Observation": _flatten_observation,
    "MedicationRequest": _flatten_medication_use,
    "MedicationAdministration": _flatten_medication_use,
    "MedicationStatement": _flatten_medication_use,
    "Procedure": _flatten_procedure,
}
