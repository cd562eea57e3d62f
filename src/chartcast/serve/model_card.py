"""The model card of `GET /model`: intended use, validation results and expected inputs."""

from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from chartcast.core.history import Variable
from chartcast.core.time import TimeAxis
from chartcast.features import CohortStatistics
from chartcast.predictor import Predictor
from chartcast.predictor.explanations import CAVEAT
from chartcast.readers.required_columns import list_input_columns
from chartcast.serve.scoring import is_fhir_study

NOTICE = "Research software, not a medical device. Do not let it alone decide a patient's care."


class InputTable(BaseModel):
    """A table that the model reads."""

    required: bool = Field(description="Whether a request must include it, even if it has no rows.")
    columns: list[str] = Field(description="Required columns. Empty if a standard data model defines them.")
    optional_columns: list[str] = Field(description="Outcome columns, which identify patients no longer at risk.")
    patient: list[str] = Field(description="The columns that together identify a patient.")
    time_unit: str | None = Field(description="Unit of its time offsets. Null if it has dates.")


class InputVariable(BaseModel):
    """A variable that the model reads."""

    name: str
    title: str | None
    unit: str | None
    usual_range: tuple[float, float] | None = Field(description="Range of nearly all training patients' values.")


class ModelCard(BaseModel):
    """The intended use, the validation results and the expected inputs of the served model."""

    title: str | None
    model: str
    intended_use: str | None
    notice: str = NOTICE
    caveat: str = CAVEAT
    predicts: list[str] = Field(description="Each outcome with its horizon.")
    when: str = Field(description="The prediction time.")
    eligibility: list[str] = Field(description="Names of the inclusion rules.")
    validation: dict[str, Any] = Field(description="The `design`, and `metrics` for each outcome and horizon.")
    clock: TimeAxis = Field(description="The time axis: dates, offsets from a time zero, or only an order of visits.")
    layout: str | None = Field(description="The standard data model of the training data, if any.")
    takes_fhir: bool = Field(description="Whether a request may be a FHIR Bundle.")
    tables: dict[str, InputTable]
    variables: list[InputVariable]
    version: str


def build_model_card(predictor: Predictor) -> ModelCard:
    """Return the model card of `predictor`."""
    study = predictor.study
    tables = {}
    for name, columns in list_input_columns(study, predictor.read_schema).items():
        config = study.tables[name]
        patient_columns = list(config.patient_columns) if columns.columns else []
        tables[name] = InputTable(**columns._asdict(), patient=patient_columns, time_unit=config.time_unit)
    return ModelCard(
        title=study.title,
        model=predictor.name,
        intended_use=study.intended_use,
        predicts=list(map(str, predictor.task.outputs)),
        when=predictor.task.describe_prediction_time(),
        eligibility=[rule.name for rule in study.task.include],
        validation=predictor.validation,
        clock=predictor.read_schema.time_axis,
        layout=study.data.layout if study.data else None,
        takes_fhir=is_fhir_study(study),
        tables=tables,
        variables=_list_input_variables(predictor),
        version=version("chartcast"),
    )


def get_training_ranges(statistics: CohortStatistics) -> dict[Variable, tuple[float, float]]:
    """Return the lowest and highest quantile of each numeric variable in `statistics` that has quantiles."""
    return {
        variable: (low, high)
        for variable, (low, *_, high) in zip(statistics.numbers, statistics.quantiles.tolist(), strict=True)
        if np.isfinite(low) and np.isfinite(high)
    }


def _list_input_variables(predictor: Predictor) -> list[InputVariable]:
    statistics, read_schema = predictor.statistics, predictor.read_schema
    training_ranges = get_training_ranges(statistics)
    variables = [*statistics.numbers, *statistics.vocabulary.codes]
    return [
        InputVariable(
            name=variable.name,
            title=read_schema.descriptions.get(variable.code),
            unit=read_schema.units.get(variable.code) or None,
            usual_range=training_ranges.get(variable),
        )
        for variable, coverage in zip(variables, statistics.coverage, strict=True)
        if coverage
    ]
