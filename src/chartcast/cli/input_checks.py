"""Checks, before any work is done, that a command's output leaves its inputs alone."""

from pathlib import Path


def check_study_output(study_path: Path, data: Path | None, output_directory: Path) -> None:
    """Raise if a result in `output_directory` would replace or add to what the study at `study_path` reads."""
    from chartcast.core.storage.atomic_write import RESULT_ENTRIES
    from chartcast.core.study import Study
    from chartcast.workflow.input_discovery import find_input_paths

    inputs = find_input_paths(Study.load(study_path), data, study_path)
    inputs.check_output_directory(output_directory, RESULT_ENTRIES)
