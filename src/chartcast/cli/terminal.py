"""Terminal output. Everything that a command prints goes through `print_text`."""

import logging
import sys
from typing import TextIO, override

from chartcast.core.diagnostics import Audience, Diagnostic, Severity


def print_text(text: str, *, file: TextIO | None = None) -> None:
    """Print `text` to `file`, by default standard output, with each non-printable character except newline as "?".

    Codes, ids, column names and paths come from the user's files, and could otherwise inject terminal escape sequences.
    """
    sanitized = "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
    print(sanitized, file=file, flush=True)


def format_diagnostic(diagnostic: Diagnostic) -> str:
    """Return `diagnostic` as a line with its severity and code. Only errors show patient values."""
    audience = Audience(shows_patient_values=diagnostic.severity is Severity.ERROR, format_parameter=_format_flag)
    return f"{diagnostic.severity.capitalize()}: {diagnostic.render(audience)} [{diagnostic.code}]"


def _format_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


class TerminalHandler(logging.Handler):
    """Prints log records to standard error."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        diagnostic = getattr(record, "diagnostic", None)
        # sys.stderr is looked up on each call, because a progress bar replaces it.
        print_text(format_diagnostic(diagnostic) if diagnostic else record.getMessage(), file=sys.stderr)
