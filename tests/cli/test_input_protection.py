"""No command replaces, deletes or adds to its own inputs."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from support.admissions import make_config, make_site, run_command, train_site, write_site

import chartcast
from chartcast.core.storage.atomic_write import RESULT_ENTRIES
from chartcast.workflow.input_discovery import find_input_paths

TABLES = make_site(0, 200)


@pytest.fixture(scope="module")
def saved_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    train_site(TABLES).save(directory)
    return directory


@pytest.fixture(autouse=True)
def write_files(saved_result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_result, "result")
    for directory in ("data", "result/tables"):
        write_site(Path(directory), TABLES)
    Path("alias").symlink_to("data")
    Path("result/figures").mkdir(exist_ok=True)
    Path("result/figures/link").symlink_to("../../data")
    Path("indirect").symlink_to("result/tables")
    Path("symbolic.csv").symlink_to("data/labs.csv")
    Path("hard.csv").hardlink_to("data/labs.csv")
    Path("export/metadata").mkdir(parents=True)
    write_site(Path("export/data"), TABLES)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def check_output(config, output, data=None):
    """Return whether writing `output`, a file or else a result directory, is allowed."""
    inputs, path = find_input_paths(chartcast.Study.from_dict(config), data), Path(output)
    try:
        inputs.check_output_file(path) if path.suffix else inputs.check_output_directory(path, RESULT_ENTRIES)
    except chartcast.StorageError:
        return False
    return True


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"predict result/model.chartcast --data data --out {path}"
            for path in ("data/labs.csv", "alias/labs.csv", "absent/../data/labs.csv", "symbolic.csv", "hard.csv")
        ),
        "predict result/model.chartcast --study alias/study.toml --out data/admissions.csv",
        "train result/tables/study.toml --data data --out result",
        "train data/study.toml --data indirect --out result",
        "train data/study.toml --data result/figures/link --out result",
        "compare data/study.toml --data result/tables --models logistic --out result",
        "init data --out data/labs.csv",
        "meds-data export/data/study.toml --out export",
    ],
)
def test_force_does_not_destroy_an_input(command, capsys):
    expected = read_files()
    assert run_command(f"{command} --force") == 2
    assert read_files() == expected
    assert "[output-exists]" in capsys.readouterr().err


def test_validate_does_not_delete_its_model_or_data():
    shutil.copy("result/model.chartcast", "result/tables")
    shutil.copy("result/model.chartcast", ".")
    expected = read_files()
    assert run_command("validate result/tables/model.chartcast --data data --out result --force") == 2
    assert run_command("validate model.chartcast --data indirect --out result --force") == 2
    assert read_files() == expected


def test_saving_a_result_does_not_delete_its_data():
    with pytest.raises(chartcast.StorageError):
        train_site("result/tables").save("result", force=True)
    assert Path("result/tables/labs.csv").exists()


def test_scores_beside_the_data_can_be_replaced():
    for _ in range(2):
        assert run_command("predict result/model.chartcast --data data --out data/scores.csv --force") == 0


@pytest.mark.parametrize(
    ("labs", "output", "is_allowed"),
    [
        ({"path": "data"}, "data/scores.csv", False),
        ({"path": "data"}, "alias/new/result", False),
        ({"path": "data/*.csv"}, "alias/scores.csv", False),
        ({"path": "data/*.csv"}, "data/scores.parquet", True),
        ({"path": "data/labs*.csv"}, "data/scores.csv", True),
        ({"path": "data/labs*.csv"}, "data/result", True),
        ({"path": "data/**/{id}.csv"}, "data/result", False),
        ({"path": "*/labs*.csv"}, "data/labs-scores.csv", False),
        ({"dictionary": {"path": "data/labs.csv", "title": "test"}}, "data/labs.csv", False),
    ],
)
def test_output_must_not_match_a_source(labs, output, is_allowed):
    assert check_output(make_config(labs=labs), output) == is_allowed


def test_output_must_not_take_the_name_of_a_table_in_the_data_directory():
    config = make_config(labs={"path": None})
    assert not check_output(config, "data/Labs.parquet", "data") and check_output(config, "data/scores.csv", "data")


@pytest.mark.parametrize(
    ("layout", "output", "is_allowed"),
    [
        ("fhir", "data/result", False),
        ("fhir", "data/scores.csv", True),
        ("meds", "data/data/scores.parquet", False),
        ("omop", "data/person.csv", False),
        ("omop", "data/measurement/scores.csv", False),
        ("omop", "data/scores.csv", True),
        ("omop", "data/result", True),
    ],
)
def test_output_inside_an_export_of_a_data_model(layout, output, is_allowed):
    Path("data/measurement").mkdir()
    for name in ("person.csv", "measurement/part.csv"):
        TABLES["labs"].write_csv(f"data/{name}")
    pl.DataFrame(schema=["patient", "predict_at", "outcome", "horizon", "risk", "note"]).write_csv("data/scores.csv")
    shutil.copytree("result", "data/result", symlinks=True)
    task = {"predict_at": "0d", "outcomes": {"death": {"table": "deaths", "event": "died"}}}
    assert check_output({"data": {"layout": layout, "path": "data"}, "task": task}, output) == is_allowed


@pytest.mark.parametrize("names", [[], ["notes.txt", f"{'0' * 64}.safetensors"]])
def test_saving_a_comparison_deletes_only_its_checkpoints(names):
    Path("work").mkdir()
    for name in names:
        Path("work", name).write_text("mine")
    chartcast.compare("data/study.toml", ["logistic"], folds=2, checkpoint_directory="work").save("comparison")
    assert {path.name for path in Path("work").iterdir()} == set(names)
