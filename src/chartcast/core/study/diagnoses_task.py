"""The [task] section of a study that predicts the diagnoses of each visit."""

from collections.abc import Mapping
from typing import Annotated, Literal, override

from pydantic import Discriminator, Field, PositiveInt, Tag

from chartcast.core.study.outcome import OutcomeConfig
from chartcast.core.study.settings import (
    ColumnRef,
    Texts,
)
from chartcast.core.study.table import TableConfig
from chartcast.core.study.task import CodeDefinition, TaskConfig


class DiagnosesTaskConfig(TaskConfig):
    """A multi-label task that predicts the diagnoses of each visit.

    Attributes:
        diagnoses: Name of the table of diagnosis codes.
        labels: Code patterns by label name, or the name of a built-in set.
        predict_at: Whether the prediction time is the start or the end of the visit.
        top: The k of precision and recall at k.
        death: Column of times of death, after which no prediction is made.
    """

    kind: Literal["diagnoses"] = "diagnoses"
    visits: str
    diagnoses: str
    labels: Annotated[
        Annotated[Literal["cardiovascular"], Tag("<built-in>")]
        | Annotated[dict[str, Texts], Field(min_length=1), Tag("<patterns>")],
        Discriminator(lambda value: "<patterns>" if isinstance(value, dict) else "<built-in>"),
    ]
    predict_at: Literal["admission", "discharge"] = "admission"
    min_visits: Annotated[int, Field(ge=0, le=10_000)] = 2
    top: PositiveInt = 3
    death: ColumnRef | None = None

    @property
    @override
    def diagnoses_table(self) -> str:
        return self.diagnoses

    @override
    def list_code_definitions(self) -> list[CodeDefinition]:
        labels = self.labels if isinstance(self.labels, dict) else {}
        return [
            CodeDefinition(f"label '{label}'", ("task", "labels", label), self.diagnoses, patterns)
            for label, patterns in labels.items()
        ]

    @override
    def predicts_at_visit_end(self, tables: Mapping[str, TableConfig]) -> bool:
        return self.predict_at == "discharge"

    @override
    def list_outcomes(self) -> list[OutcomeConfig]:
        death = self.death
        return [OutcomeConfig(table=death.table, time=death.column, time_unit=death.time_unit)] if death else []

    @override
    def list_fatal_outcomes(self) -> list[OutcomeConfig]:
        return self.list_outcomes()

    @override
    def list_coded_tables(self) -> list[str]:
        return [self.diagnoses]

    @override
    def predicts_during_visit(self, table_name: str, end_column: str | None) -> bool:
        return table_name == self.visits and self.predict_at == "admission"
