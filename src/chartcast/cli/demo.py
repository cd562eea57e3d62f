"""The demo command."""

from pathlib import Path

from chartcast.cli.options import ForceOption, OutOption
from chartcast.cli.predict import run_predict
from chartcast.cli.result_output import check_output_directory
from chartcast.cli.terminal import print_text
from chartcast.cli.train import run_train


def run_demo(output_directory: OutOption = Path("demo"), force: ForceOption = False) -> None:
    """Train, validate and predict on the NAFLD cohort.

    Also writes the cohort as CSV files, with its two study files.
    """
    from chartcast.synthetic.nafld import write_nafld

    check_output_directory(output_directory, force)
    write_nafld(output_directory, force)
    print_text("Death within five and ten years")
    run_train(output_directory / "study.toml", output_directory, force=force)
    scores_path = output_directory / "private" / "scores.csv"
    run_predict(output_directory / "model.chartcast", scores_path, data=output_directory / "data", force=force)
    print_text("\nDiagnoses at each visit")
    run_train(output_directory / "diagnoses.toml", output_directory / "diagnoses", force=force)
