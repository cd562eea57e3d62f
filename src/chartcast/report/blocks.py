"""The sections of a report, and the paragraphs, tables and figures in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Self

import polars as pl


@dataclass(frozen=True)
class ReportParagraph:
    """A paragraph of `text`, with an optional run-in `heading`."""

    text: str
    heading: str | None = None

    kind: ClassVar[str] = "paragraph"


@dataclass(frozen=True)
class ReportTable:
    """A table.

    Attributes:
        name: It is also saved as tables/NAME.csv.
        caption: The caption.
        rows: The cells, as text. A column "Note" is shown as a line under each row that has one.
    """

    name: str
    caption: str
    rows: pl.DataFrame

    kind: ClassVar[str] = "table"


@dataclass(frozen=True)
class ReportFigure:
    """A chart.

    Attributes:
        name: It is also saved as figures/NAME.svg and figures/NAME.csv.
        caption: The caption and the alternative text.
        svg: The drawing.
        points: The plotted values.
        is_wide: Whether it takes the full width of the page, rather than half.
    """

    name: str
    caption: str
    svg: str
    points: pl.DataFrame
    is_wide: bool = False

    kind: ClassVar[str] = "figure"


type Block = ReportParagraph | ReportTable | ReportFigure


class SectionId(StrEnum):
    """Identifies a section in cross-references and HTML anchors, independently of its `heading`."""

    heading: str

    SUMMARY = "summary", "Summary"
    LIMITATIONS = "limitations", "Limitations"
    PARTICIPANT_FLOW = "participant-flow", "Participant flow"
    COMPARISON = "model-comparison", "Model comparison"
    CLAIMS = "claims", "Replication of the paper's claims"
    CHARACTERISTICS = "baseline-characteristics", "Baseline characteristics"
    DATA_QUALITY = "data-quality", "Data quality"
    DATA_DRIFT = "data-drift", "Data drift"
    PERFORMANCE = "performance", "Model performance"
    BENCHMARKS = "benchmarks", "Comparison with existing scores"
    SITES = "sites", "Performance by site"
    SUBGROUPS = "subgroups", "Subgroup performance"
    RESOLUTION = "resolution", "Temporal resolution"
    MODEL_DIAGNOSTICS = "model-diagnostics", "Variable importance and learning curves"
    MODEL_SELECTION = "model-selection", "Model selection"
    METHODS = "methods", "Methods"
    CHECKLIST = "checklist", "Reporting checklist"

    def __new__(cls, value: str, heading: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.heading = value, heading
        return member


@dataclass(frozen=True)
class ReportSection:
    """A section.

    Attributes:
        id: What kind of section it is.
        blocks: The content.
        topic: What distinguishes it from other sections with the same `id`, such as "death within 5 years".
        number: Its position among those sections, from 1.
    """

    id: SectionId
    blocks: Sequence[Block]
    topic: str | None = None
    number: int | None = None

    @property
    def title(self) -> str:
        """The heading with the topic."""
        return f"{self.id.heading} for {self.topic}" if self.topic else self.id.heading

    @property
    def anchor(self) -> str:
        """The HTML id, which is unique in a report."""
        return f"{self.id}-{self.number}" if self.number else self.id.value
