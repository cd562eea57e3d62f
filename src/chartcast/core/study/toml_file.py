"""Reading a study file, with hints for syntax errors that are hard to see."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from chartcast.core.diagnostics import Location
from chartcast.core.errors import StudyError
from chartcast.core.study.table import BACKSLASH_HINT

_CONFUSABLE_CHARACTER = re.compile("[\u00a0\u200b\u2018-\u201f\u3000]")  # spaces and quotes from word processors


def read_study_file(path: Path) -> dict[str, Any]:
    """Return the keys and values of the TOML file at `path`, without validating them.

    Raises:
        StudyError: The file cannot be read, or is not valid TOML in UTF-8.
    """
    location = Location(source=path.name)
    if path.is_dir():
        message = f"{path} is a directory. Pass the study file, such as {path / 'study.toml'}."
        raise StudyError(message, location=location)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StudyError(f"Cannot open the study file {path}: {error.strerror}.", location=location) from None
    except tomllib.TOMLDecodeError as error:
        hint = _suggest_syntax_fix(error.doc.split("\n")[error.lineno - 1])
        message = f"{path.name} is not valid TOML: {error}. {hint}".rstrip()
        raise StudyError(message, location=Location(source=path.name, row=error.lineno)) from None
    except (ValueError, RecursionError) as error:
        raise StudyError(f"{path.name} is not valid TOML in UTF-8: {error}.", location=location) from None


def _suggest_syntax_fix(line: str) -> str:
    """Return a hint if `line` has a Windows path or a character that resembles an ASCII space or quote."""
    if "\\" in line:
        return BACKSLASH_HINT
    if match := _CONFUSABLE_CHARACTER.search(line):
        return f"That line has a {unicodedata.name(match[0]).lower()}. Replace it with an ASCII space or quote."
    return ""
