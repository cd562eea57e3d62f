"""The init command."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from chartcast.cli.options import ForceOption
from chartcast.cli.terminal import print_text


def run_init(
    data_directory: Annotated[Path, Argument(metavar="DIR", help="Directory that contains the exports.")],
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="Study file to write. Default: DIR/study.toml.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Draft a commented study file from the exports."""
    from chartcast.core.storage.atomic_write import check_overwrite, write_file_atomically
    from chartcast.readers.schema_inference import draft_study
    from chartcast.workflow.input_discovery import find_export_paths

    output_path = output_path or data_directory / "study.toml"
    if output_path.exists():
        find_export_paths(data_directory).check_output_file(output_path)
    check_overwrite(output_path, force)
    relative_path = Path(os.path.relpath(data_directory.resolve(), output_path.resolve().parent)).as_posix()
    draft = draft_study(data_directory, "" if relative_path == "." else relative_path)
    with write_file_atomically(output_path) as temp_path:
        temp_path.write_text(draft, encoding="utf-8")
    print_text(f"Wrote {output_path}. It has no outcome until you confirm one. Its comments list the omitted columns.")
    print_text(f"Review the lines marked CHECK, then run: chartcast check {output_path}")
