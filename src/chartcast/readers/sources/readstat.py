"""SAS, Stata and SPSS files, read with ReadStat. A labelled value is read as its code, not its label."""

from pathlib import Path

import polars as pl

from chartcast.core.errors import make_missing_extra_error
from chartcast.readers.sources.base import TableSource, translate_read_errors
from chartcast.readers.sources.dataframes import build_series
from chartcast.readers.sources.read_options import ReadOptions

READSTAT_FORMATS = {
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
    ".dta": "dta",
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
}
"""For each extension, the suffix of pyreadstat's `read_*` function."""


def open_readstat(path: Path, options: ReadOptions) -> TableSource:
    """Return the table in the SAS, Stata or SPSS file `path`, decoded with any encoding in `options`."""
    try:
        import pyreadstat
    except ImportError:
        raise make_missing_extra_error(f"Reading {path.name}", "stats") from None
    read_file = getattr(pyreadstat, f"read_{READSTAT_FORMATS[path.suffix.lower()]}")
    keywords = {"encoding": options.location.encoding} if options.location.encoding else {}
    with translate_read_errors(path.name, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError):
        columns, _ = read_file(str(path), output_format="dict", **keywords)
    return TableSource(path.name, pl.DataFrame([build_series(name, list(values)) for name, values in columns.items()]))
