"""The simulate command."""

from typing import Annotated

from typer import Option

import chartcast
from chartcast.cli.options import ForceOption, OutOption, SeedOption
from chartcast.cli.terminal import print_text


def run_simulate(
    output_directory: OutOption,
    patients: Annotated[int, Option(metavar="N", min=1, help="Number of synthetic patients.")] = 2000,
    task: Annotated[str, Option(metavar="KIND", help="Task kind: risk or diagnoses.")] = "risk",
    seed: SeedOption = 0,
    force: ForceOption = False,
) -> None:
    """Write a synthetic cohort, its true risks and its study."""
    chartcast.simulate(patients, task, seed=seed).save(output_directory, force=force)
    print_text(f"Next: chartcast train {output_directory / 'study.toml'} --out {output_directory / 'result'}")
