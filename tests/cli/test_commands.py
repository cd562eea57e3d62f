"""End-to-end tests of the commands."""

import json
import subprocess
import sys

import polars as pl
import pytest

import chartcast
from chartcast.cli import main
from chartcast.report import writer
from chartcast.synthetic.nafld import write_nafld


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        with pytest.raises(SystemExit) as raised:
            main(command.split())
        return raised.value.code, *capsys.readouterr()

    assert run_command("simulate --patients 400 --out data")[0] == 0
    return run_command


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_train_and_predict_write_expected_files(run_command, tmp_path):
    status, stdout, stderr = run_command("train data/study.toml --out result --model logistic")
    assert status == 0 and "AUROC" in stdout and "Validated fold 2 of 2" in stderr
    output_directory = tmp_path / "result"
    expected_entries = {"model.chartcast", "report.html", "metrics.json", "private", "figures", "tables"}
    assert {path.name for path in output_directory.iterdir()} == expected_entries
    assert 0.5 < json.loads((output_directory / "metrics.json").read_text())["metrics"][0]["auroc"] < 1
    held_out = pl.read_csv(output_directory / "private" / "predictions.csv")
    assert held_out.columns == ["patient", "predict_at", "outcome", "horizon", "risk", "note", "fold", "observed"]
    assert set(held_out["observed"]) == {0, 1, None} and set(held_out["fold"]) == {0, 1}

    assert run_command("predict result/model.chartcast --data data --out scores.parquet")[0] == 0
    scores = pl.read_parquet(tmp_path / "scores.parquet")
    assert scores.columns == held_out.columns[:6] and scores.height == 800
    assert (tmp_path / "scores.parquet").stat().st_mode & 0o077 == 0
    assert "--force" in run_command("predict result/model.chartcast --data data --out scores.parquet")[2]


def test_existing_result_is_replaced_atomically_and_only_with_force(run_command, tmp_path, monkeypatch):
    command, output_directory = "train data/study.toml --out result --model logistic", tmp_path / "result"
    run_command(command)
    (output_directory / "notes.txt").write_text("mine")
    before = read_files(output_directory)
    status, _, stderr = run_command(command)
    assert status == 2 and "--force" in stderr

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_report", raise_interrupt)
        assert run_command(f"{command} --folds 0 --seed 1 --force")[0] == 130
    assert read_files(output_directory) == before

    assert run_command(f"{command} --folds 0 --force")[0] == 0
    assert (output_directory / "notes.txt").exists()
    assert [path.name for path in (output_directory / "private").iterdir()] == ["fingerprints.safetensors"]
    assert "has not been validated" in (output_directory / "report.html").read_text()


def test_force_does_not_replace_unrelated_directory(run_command, tmp_path):
    (tmp_path / "figures").mkdir()
    status, _, stderr = run_command("train data/study.toml --out . --model logistic --force")
    assert status == 2 and "not part of an earlier result" in stderr and "[output-exists]" in stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("study.toml", '"labs.csv"', '"lab.csv"', ["lab.csv"]),
        ("study.toml", 'value = "value"', 'value = "result"', ["labs.csv", "'result'", "[tables.labs]"]),
        ("study.toml", "horizons =", "horizon =", ["'horizon'", "Did you mean 'horizons'"]),
        ("study.toml", 'bin = "6mo"', 'binn = "6mo"', ["[model]", "Did you mean 'bin'"]),
        ("study.toml", 'name = "logistic"', 'name = "logistik"', ["Did you mean 'logistic'"]),
        ("study.toml", 'table = "diagnoses"', 'table = "diagnosis"', ["Did you mean 'diagnoses'"]),
        ("study.toml", '"10y"', '"10m"', ["task.horizons", "not a duration"]),
        ("study.toml", "[task]", "[task", ["study.toml", "line"]),
        ("study.toml", '"10y"', '"40y"', ["Only 0 patients were still followed at 40y", "horizons"]),
        ("study.toml", "at_least = 18", "at_least = 180", ["cohort is empty", "ineligible: adults"]),
        ("study.toml", '"K25*", "K26*", "K27*"', '"X99"', ["cohort is empty", "no record of X99"]),
        ("study.toml", '"5y", "10y"', '"40d"', ["one for each fold|one outcome class", "in the export"]),
        ("patients.csv", ",1,2", ",0,2", ["only one outcome class", "in the export"]),
        ("labs.csv", "-0", "x", ["labs.csv", "'date'", "row"]),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(run_command, tmp_path, file, old, new, expected):
    replace_in_file(tmp_path / "data" / "study.toml", 'name = "hybrid"', 'name = "logistic"')
    replace_in_file(tmp_path / "data" / file, old, new)
    status, stdout, stderr = run_command("train data/study.toml --out result --folds 10")
    assert (status, stdout) == (2, "")
    for pattern in expected:
        assert any(alternative in stderr for alternative in pattern.split("|")), stderr
    assert not (tmp_path / "result").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train absent.toml --out result", "absent.toml"),
        ("train data/study.toml --out data/labs.csv/result", "Cannot write"),
        ("train data/study.toml --out result --folds 1", "2 or more"),
        ("predict data/labs.csv --data data --out scores.csv", "not a chartcast model"),
        ("predict absent --data data --out scores.xlsx", "--out must end in .csv or .parquet"),
        ("validate data/model.chartcast --data data --out data", "--out must not be the directory of the model"),
        ("compare data/study.toml --out result", "--models"),
        ("compare data/study.toml --out result --suite hybird", "Did you mean 'hybrid'"),
        ("simulate --out data", "--force"),
    ],
)
def test_invalid_arguments_exit_with_status_2(run_command, command, expected):
    status, _, stderr = run_command(command)
    assert status == 2 and expected in stderr


def test_csv_scores_escape_formula_ids(run_command, tmp_path):
    run_command("train data/study.toml --out result --model logistic --folds 0")
    for file in (tmp_path / "data").glob("*.csv"):
        file.write_text(file.read_text().replace("P000001", "=1+1").replace("P000002", "-7"))
    run_command("predict result/model.chartcast --data data --out scores.csv")
    assert {"'=1+1", "-7"} <= set(pl.read_csv(tmp_path / "scores.csv", infer_schema=False)["patient"])


def test_check_replaces_control_characters_and_prints_codes(run_command, tmp_path):
    replace_in_file(tmp_path / "data" / "labs.csv", "urea", "ur\x1b[2Jea")
    replace_in_file(tmp_path / "data" / "labs.csv", "id,date,test,value\n", "id,date,test,value\nP000001,,urea,5\n")
    status, stdout, _ = run_command("check data/study.toml")
    assert status == 0 and "\x1b" not in stdout and "ur?[2jea" in stdout
    assert "rejected: no time [rows-rejected]" in stdout


def test_error_message_replaces_control_characters(run_command):
    status, _, stderr = run_command("train \x1b[2Jabsent.toml --out result")
    assert status == 2 and "\x1b" not in stderr and "?[2Jabsent.toml" in stderr


def list_imported_modules(script, directory):
    prelude = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    command = [sys.executable, "-c", prelude + script]
    return set(subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout.split())


def test_help_and_logistic_import_no_unused_library(run_command, tmp_path):
    help_modules = list_imported_modules("from chartcast.cli import main; main(['--help'])", tmp_path)
    assert not help_modules & {"numpy", "polars", "pydantic"}
    script = "import chartcast; chartcast.train('data/study.toml', 'logistic', folds=0)"
    assert not list_imported_modules(script, tmp_path) & {"torch", "lightgbm", "matplotlib", "scipy.stats"}


RUN_WITHOUT_COMPILING = """
from numba.core.event import install_recorder
from chartcast.__main__ import run

with install_recorder("numba:compile") as recorder:
    try:
        run()
    finally:
        assert not recorder.buffer, [event.data["dispatcher"] for _, event in recorder.buffer]
"""


def test_trees_import_no_torch_and_reuse_cached_kernels(run_command, tmp_path):
    def run_with_warm_cache(command):
        set_arguments = f"sys.argv[1:] = {command.split()}\n"
        list_imported_modules(set_arguments + "from chartcast.__main__ import run; run()", tmp_path)
        return list_imported_modules(set_arguments + RUN_WITHOUT_COMPILING, tmp_path)

    training_modules = run_with_warm_cache("train data/study.toml --model trees --folds 0 --out result --force")
    scoring_modules = run_with_warm_cache("predict result/model.chartcast --data data --out scores.csv --force")
    assert "lightgbm" in training_modules & scoring_modules
    assert "torch" not in training_modules | scoring_modules
    assert "matplotlib" not in scoring_modules


def test_demo_studies_read_nafld_cohort(tmp_path):
    write_nafld(tmp_path, force=False)
    for study, patients in (("study.toml", 17_549), ("diagnoses.toml", 7_445)):
        assert chartcast.check(tmp_path / study).dataset.person_count == patients
