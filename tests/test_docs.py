"""The commands and examples in the README and the manual run, without network access."""

import json
import re
import shlex
import socket
import tomllib
from pathlib import Path

import pytest
import typer
from support.factories import get_simulation, get_trained_predictor, make_simulated_study
from support.server import make_client

import chartcast
from chartcast import serve
from chartcast.cli import app, main
from chartcast.core.study import Study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("chartcast ")]


def run_command(arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 0, arguments


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for owner, name in ((socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the network was used"))
    monkeypatch.setattr(serve, "open_listener", lambda *_: socket.socket())
    monkeypatch.setattr(serve, "run_server", lambda *_: None)


@pytest.fixture
def example_files(offline):
    """Write the files that the examples refer to. The study names a fast model."""
    cohort = get_simulation("survival")
    for directory in ("exports", ".", "new-patients", "new"):
        (cohort if directory in ("exports", ".") else get_simulation("survival", 5, seed=1)).save(directory)
        Path(directory, "study.toml").write_text(cohort.study_text.replace('"hybrid"', '"logistic"'))
    get_trained_predictor("logistic", "survival").save("model.chartcast")


def test_tutorial_runs(offline):
    for command in find_commands("docs/tutorial.md"):
        run_command(command + ["--folds", "2"] * (command[0] in ("train", "compare")))
        if command[0] == "init":
            (corrected,), draft = (
                find_code_blocks("docs/tutorial.md", "toml"),
                tomllib.loads(Path("study.toml").read_text()),
            )
            assert all(draft["tables"][name] == keys for name, keys in tomllib.loads(corrected)["tables"].items())
            Path("study.toml").write_text(corrected)
    assert json.loads(Path("validation/metrics.json").read_text())["metrics"][0]["auroc"] > 0.65
    assert "raises the risk" in Path("scores.csv").read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/data.md", "docs/reasons.md", "docs/serving.md"])
def test_documented_commands_run(page, example_files):
    corrected = Path("exports/study.toml").read_text()
    if page == "docs/data.md":
        chartcast.train("study.toml").save("result")
    for command in find_commands(page):
        if command[0] == "init":
            Path("exports/study.toml").unlink()
        if command[0] != "demo":  # takes minutes, and .ci/test-wheel runs it
            run_command(command)
        Path("exports/study.toml").write_text(corrected)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, example_files, capsys):
    for code in find_code_blocks(page, "python"):
        exec(code, {"chartcast": chartcast})
        assert "print(" not in code or "predict_at" in capsys.readouterr().out


def test_documented_request_returns_risks():
    body = re.search(r"--data '(.*?)'", "".join(find_code_blocks("docs/serving.md", "sh")), re.DOTALL)[1]
    response = make_client(get_trained_predictor("logistic", "survival")).post("/predict", json=json.loads(body)).json()
    assert [0 < row["risk"] < 1 for row in response["risks"]] == [True, True]


@parametrize_pages
def test_documented_options_targets_and_extras_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    for name, arguments in re.findall(
        r"(?:^|`)chartcast ([a-z-]+) ([^`\n]*)", "".join(re.findall("`[^`]+`", text)), re.M
    ):
        assert set(re.findall(r"--[a-z-]+", arguments)) <= {
            option for parameter in commands[name].params for option in parameter.opts
        }
    for target in re.findall(r"(?:^|`)make ([a-z]+)(?=`| +#|$)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", " ".join(re.findall(r'"\.\[(.*?)]"', text)))) <= set(extras)


@parametrize_pages
def test_study_fragments_are_valid(page):
    """Each fragment is merged into a complete study, which supplies the tables and task keys that it omits."""
    for fragment in map(tomllib.loads, find_code_blocks(page, "toml")):
        task = fragment.get("task", {})
        base_study = make_simulated_study(
            "diagnoses" if task.get("kind") == "diagnoses" else "survival"
        ).to_sanitized_dict()
        tables = {"apache": {"patient": "id"}} | ({} if "data" in fragment else base_study["tables"])
        for name, keys in fragment.get("tables", {}).items():
            tables[name] = keys if "patient" in keys else tables.get(name, {}) | keys
        task_defaults = (
            {"predict_at": "0d", "horizons": "1y", "follow_up": "1y"} if "data" in fragment else base_study["task"]
        )
        Study.from_dict(fragment | {"tables": tables, "task": task if "kind" in task else task_defaults | task})


@parametrize_pages
def test_links_resolve(page):
    for path, fragment_id in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment_id:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert fragment_id in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("study", sorted((ROOT / "examples").glob("*.toml")), ids=lambda study: study.name)
def test_example_studies_are_valid(study):
    assert chartcast.Study.load(study).title
