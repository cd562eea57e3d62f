"""Exclusions of candidate rows, and the attrition table that counts them."""

from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from chartcast.core.cohort import AttritionStep
from chartcast.core.diagnostics import Diagnostic
from chartcast.core.reason_codes import Exclusion, ExclusionReason


@dataclass(frozen=True, repr=False)
class Selection:
    """Candidate rows, each marked with the first exclusion that applied to it. No row is dropped.

    Attributes:
        frame: The candidates. `exclusion_index` is an index into `exclusions`, and `excluded` is that exclusion's
            description. Both are null for included rows.
        exclusions: The exclusions in the order in which they were applied.
        diagnostics: Warnings that arose while selecting.
    """

    frame: pl.DataFrame
    exclusions: tuple[Exclusion, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()

    @classmethod
    def from_candidates(cls, candidates: pl.DataFrame) -> Self:
        """Return a selection that includes all `candidates`, sorted by patient and prediction time."""
        sorted_rows = candidates.sort("patient", "predict_at", maintain_order=True)
        unmarked = sorted_rows.with_columns(exclusion_index=pl.lit(None, pl.Int32), excluded=pl.lit(None, pl.String))
        return cls(unmarked.with_row_index("candidate"))

    def exclude(self, exclusion: Exclusion, condition: pl.Expr) -> Self:
        """Return a selection with `exclusion` on the included rows for which `condition` is true, not null."""
        frame, exclusions = self.frame, tuple(dict.fromkeys([*self.exclusions, exclusion]))
        if frame.height and frame.select(condition).to_series().any():
            frame = frame.with_columns(
                exclusion_index=pl.coalesce("exclusion_index", pl.when(condition).then(exclusions.index(exclusion))),
                excluded=pl.coalesce("excluded", pl.when(condition).then(pl.lit(exclusion.description))),
            )
        return replace(self, frame=frame, exclusions=exclusions)

    def list_reasons(self) -> list[ExclusionReason | None]:
        """Return each candidate's exclusion reason, or None if it is included."""
        return [None if index is None else self.exclusions[index].reason for index in self.frame["exclusion_index"]]

    def with_columns(self, *columns: pl.Expr | pl.Series, **named_columns: pl.Expr | pl.Series) -> Self:
        """Return a selection with `columns` and `named_columns` added, as `DataFrame.with_columns` does."""
        return replace(self, frame=self.frame.with_columns(*columns, **named_columns))

    def with_diagnostics(self, *diagnostics: Diagnostic) -> Self:
        """Return a selection that also reports `diagnostics`."""
        return replace(self, diagnostics=(*self.diagnostics, *diagnostics))

    def get_included(self) -> pl.DataFrame:
        """Return the rows that no exclusion applied to."""
        return self.frame.filter(pl.col("exclusion_index").is_null())

    def compute_attrition(self, always_shown: tuple[Exclusion, ...] = ()) -> list[AttritionStep]:
        """Return the attrition table. A step that excludes no row is listed only if it is in `always_shown`."""
        remaining = self.frame.select("patient", "exclusion_index")
        steps = [AttritionStep("in the export", 0, remaining.height, remaining["patient"].n_unique(), None)]
        for index, exclusion in enumerate(self.exclusions):
            remaining = remaining.filter(pl.col("exclusion_index").ne_missing(index))
            if (excluded_count := steps[-1].rows_left - remaining.height) or exclusion in always_shown:
                counts = excluded_count, remaining.height, remaining["patient"].n_unique()
                steps.append(AttritionStep(exclusion.description, *counts, exclusion.reason.value))
        return steps


def format_not_at_risk_column(outcome: str) -> str:
    """Return the name of the column that says why a row is not at risk of `outcome`. It is null for rows at risk."""
    return f"not_at_risk:{outcome}"
