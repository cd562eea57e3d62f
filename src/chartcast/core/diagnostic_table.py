"""Diagnostics as a Polars frame, for Python callers."""

from collections.abc import Iterable

import polars as pl

from chartcast.core.diagnostics import LOG, Audience, Diagnostic

_SCHEMA = pl.Schema(
    dict.fromkeys(("code", "severity", "message", "table", "column"), pl.String())
    | {"row": pl.Int64(), "key": pl.String(), "reason": pl.String()}
    | {"counts": pl.List(pl.Struct({"name": pl.String, "value": pl.Int64}))}
)


def build_diagnostic_table(diagnostics: Iterable[Diagnostic], audience: Audience = LOG) -> pl.DataFrame:
    """Return one row for each of `diagnostics`, rendered for `audience`. The default omits patient values."""
    rows = [
        diagnostic.to_dict(audience)
        | {"counts": [{"name": name, "value": count} for name, count in diagnostic.counts.items()]}
        for diagnostic in diagnostics
    ]
    return pl.DataFrame(rows, _SCHEMA)
