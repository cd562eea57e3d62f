"""Comparison of chartcast with other tools on PhysioNet 2012: each trains on set A and scores set B.

A competitor's script takes the arguments `DATA OUT`, and writes OUT/scores.csv with `patient_id` and `risk`. DATA holds
patients.csv (patient_id, index_time, age, sex, label, split), labs.csv (patient_id, time, name, value) and
diagnoses.csv (patient_id, time, code). Set B is the patients whose `split` is "test".
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl
from measurement import BenchmarkContext, Command, Cost, compute_median_cost, print_table, run_commands

from chartcast.metrics.discrimination import compute_delong_interval

type Pipelines = dict[str, list[Command]]
"""The commands that lead from CSV files to scores, by tool name."""


class Competitor(NamedTuple):
    """Another tool: its display name, its script's file name, and the script's arguments after `DATA OUT`."""

    name: str
    script: str
    arguments: tuple[object, ...] = ()


class ToolResult(NamedTuple):
    """The cost of one tool's pipeline, and the AUROC of its scores on set B."""

    cost: Cost
    auroc: float


EPOCH_COUNT = 10
COMPETITORS = {
    "script": Competitor("Hand-written LightGBM script", "lightgbm_script.py"),
    "pypots": Competitor("PyPOTS GRU-D", "pypots_grud.py", (EPOCH_COUNT,)),
    "pyhealth": Competitor("PyHealth GRU", "pyhealth_gru.py", (EPOCH_COUNT,)),
}
STUDY_TEXT = """
[tables]
patients = { path = "patients.csv", patient = "patient_id", columns = ["age", "sex"] }
labs = { path = "labs.csv", patient = "patient_id", time = "time", code = "name", value = "value" }
diagnoses = { path = "diagnoses.csv", patient = "patient_id", time = "time", code = "code" }

[task]
predict_at = { table = "patients", column = "index_time" }
outcomes.death = { table = "patients", event = "label" }
"""


def measure_competitors(
    context: BenchmarkContext, data: Path | None, scripts: Path | None, interpreters: dict[str, str]
) -> None:
    """Print the AUROC, time and memory of chartcast and of each available competitor.

    Args:
        context: Settings of the run.
        data: Directory with the three CSV files. The benchmark is skipped if it is None.
        scripts: Directory of the competitors' scripts.
        interpreters: Python interpreter by key of COMPETITORS. A competitor without one is skipped.
    """
    if not data:
        print("\nSkipped: --physionet was not given.")
        return
    labels = _split_export(data, context.directory)
    (output := context.directory / "out").mkdir()
    chartcast_pipelines = _build_chartcast_pipelines(context, output)
    competitor_pipelines = _build_competitor_pipelines(data, scripts, interpreters, output)
    for commands in chartcast_pipelines.values():  # the first run after an install compiles the kernels
        run_commands(*commands)

    # Tools are interleaved, so that drift in the machine's speed affects all of them equally.
    pipelines = competitor_pipelines | chartcast_pipelines
    runs: dict[str, list[ToolResult]] = {name: [] for name in pipelines}
    for _ in range(context.repeat_count):
        for name, commands in pipelines.items():
            runs[name].append(_run_pipeline(commands, output, labels))
    costs = {name: compute_median_cost([result.cost for result in results]) for name, results in runs.items()}

    print_table(
        "From CSV files to scores. chartcast runs as `train --folds 0` and then `predict`, unless marked as Python.",
        ["Tool", "AUROC", "Seconds", "Peak MB"],
        ([name, f"{runs[name][0].auroc:.4f}", *cost.to_cells()] for name, cost in costs.items()),
    )
    if competitor_pipelines:
        print_table(
            "Speedup is the competitor's time over chartcast's. Memory ratio is chartcast's peak over the other's.",
            ["chartcast", "Competitor", "Speedup", "Memory ratio"],
            _compute_ratio_rows(costs, list(chartcast_pipelines), list(competitor_pipelines)),
        )


def _split_export(data: Path, directory: Path) -> pl.DataFrame:
    """Write sets A and B separately, so that chartcast reads each row once as the others do, and return B's labels."""
    test_patients = pl.read_csv(data / "patients.csv", infer_schema=False).filter(split="test")
    is_test = pl.col("patient_id").is_in(test_patients["patient_id"].implode())
    for set_name, is_in_set in (("a", ~is_test), ("b", is_test)):
        (directory / set_name).mkdir()
        for file_name in ("patients.csv", "labs.csv", "diagnoses.csv"):
            rows = pl.scan_csv(data / file_name, infer_schema=False).filter(is_in_set)
            rows.drop(["label"] if set_name == "b" else [], strict=False).sink_csv(directory / set_name / file_name)
    (directory / "a" / "study.toml").write_text(STUDY_TEXT)
    return test_patients.select("patient_id", died=pl.col("label") == "1")


def _build_chartcast_pipelines(context: BenchmarkContext, output: Path) -> Pipelines:
    study, test_data = context.directory / "a" / "study.toml", context.directory / "b"
    code = (
        f"chartcast.train({str(study)!r}, 'trees', folds=0).predictor.predict({str(test_data)!r})"
        f".write_csv({str(output / 'scores.csv')!r})"
    )
    pipelines = {"`trees`, from Python": [context.build_python_command(code)]}
    for model in ("trees", "hybrid", "time-lstm", "auto"):
        pipelines[f"`{model}`"] = context.build_train_predict_commands(study, test_data, model, output)
    return pipelines


def _build_competitor_pipelines(
    data: Path, scripts: Path | None, interpreters: dict[str, str], output: Path
) -> Pipelines:
    pipelines: Pipelines = {}
    for key, (name, script, arguments) in COMPETITORS.items():
        if scripts and (scripts / script).exists() and shutil.which(interpreters.get(key, "")):
            pipelines[name] = [[interpreters[key], scripts / script, data, output, *arguments]]
        else:
            print(f"\nSkipped {name}: it needs {script} in --scripts, and --rival {key}=PYTHON.")
    return pipelines


def _run_pipeline(commands: list[Command], output: Path, labels: pl.DataFrame) -> ToolResult:
    shutil.rmtree(output)  # PyHealth keeps a cache there
    output.mkdir()
    cost = run_commands(*commands)
    scores = pl.read_csv(output / "scores.csv", infer_schema=False).rename({"patient": "patient_id"}, strict=False)
    scored = labels.join(scores.drop_nulls("risk"), "patient_id", validate="1:1").cast({"risk": pl.Float64})
    if scored.height != labels.height:
        raise SystemExit(f"{commands[-1]} scored {scored.height} of {labels.height} patients.")
    return ToolResult(cost, compute_delong_interval(scored["risk"].to_numpy(), scored["died"].to_numpy()).value)


def _compute_ratio_rows(costs: dict[str, Cost], models: list[str], competitors: list[str]) -> Iterator[list[str]]:
    for model in models:
        for competitor in competitors:
            speedup = costs[competitor].seconds / costs[model].seconds
            memory_ratio = costs[model].megabytes / costs[competitor].megabytes
            yield [model, competitor, f"{speedup:.2f}", f"{memory_ratio:.2f}"]
