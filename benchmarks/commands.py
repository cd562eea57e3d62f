"""Cost of start-up, of every command and of every model, on simulated patients."""

from collections.abc import Iterator
from pathlib import Path

from measurement import BenchmarkContext, Command, compute_median_cost, print_table, run_commands

from chartcast.models import MODELS

COMMAND_PATIENT_COUNTS = (2_000, 50_000)
MODEL_PATIENT_COUNTS = (2_000, 20_000)
WARM_UP_PATIENT_COUNT = 300
"""Size of an unmeasured first run, which fills the kernel cache so that no measurement includes compilation."""
STARTUP_REPEAT_COUNT = 9


def measure_startup(context: BenchmarkContext) -> None:
    """Print the cost of imports and of `--help` in the interpreter of `context`."""
    commands = {
        "Python alone": [context.python, "-c", "pass"],
        "`import chartcast`": context.build_python_command("pass"),
        "`chartcast --help`": context.build_cli_command("--help"),
        "`chartcast train --help`": context.build_cli_command("train", "--help"),
        "Imports of `chartcast.train`, without a model": context.build_python_command("chartcast.train"),
    }
    rows = (
        [name, compute_median_cost([run_commands(command) for _ in range(STARTUP_REPEAT_COUNT)])]
        for name, command in commands.items()
    )
    print_table(f"Median of {STARTUP_REPEAT_COUNT} runs.", ["Command", "Cost"], rows)


def measure_commands(context: BenchmarkContext) -> None:
    """Print the cost of each command and of its Python equivalent, at two input sizes scaled by `context`."""
    for _, cli_command, _ in _build_commands(context, context.directory / "warm-up", WARM_UP_PATIENT_COUNT):
        run_commands(cli_command)
    for patient_count in map(context.scale_count, COMMAND_PATIENT_COUNTS):
        commands = _build_commands(context, context.directory / str(patient_count), patient_count)
        rows = ([f"`{name}`", *map(context.measure_median, variants)] for name, *variants in commands)
        print_table(f"{patient_count:,} simulated patients, with `trees`.", ["Command", "CLI", "Python"], rows)


def measure_models(context: BenchmarkContext) -> None:
    """Print the cost of training and prediction for each model, at two input sizes scaled by `context`."""

    def measure_model(model: str, data: Path) -> list[object]:
        commands = context.build_train_predict_commands(data / "study.toml", data, model, context.directory / "out")
        return list(map(context.measure_median, commands))

    def simulate_export(task: str, patient_count: int) -> Path:
        data = context.directory / f"{task}-{patient_count}"
        arguments = "--task", task, "--patients", patient_count, "--out", data, "--force"
        run_commands(context.build_cli_command("simulate", *arguments))
        return data

    patient_counts = list(map(context.scale_count, MODEL_PATIENT_COUNTS))
    for task, models in (("risk", [*MODELS, "auto"]), ("diagnoses", ["time-lstm", "trees", "auto"])):
        measure_model("auto", simulate_export(task, WARM_UP_PATIENT_COUNT))
        exports = [simulate_export(task, patient_count) for patient_count in patient_counts]
        print_table(
            f"The {task} task: `train --folds 0`, then `predict` on the same simulated patients.",
            ["Model", *(f"{step}, {count:,}" for count in patient_counts for step in ("Train", "Predict"))],
            ([f"`{model}`", *(cost for data in exports for cost in measure_model(model, data))] for model in models),
        )


def _build_commands(
    context: BenchmarkContext, directory: Path, patient_count: int
) -> Iterator[tuple[str, Command, Command]]:
    """Yield each command's name, CLI form and Python form, in an order in which each creates the next ones' inputs."""
    data, trained, output = directory / "data", directory / "trained", directory / "output"
    study, model, scores = data / "study.toml", trained / "model.chartcast", directory / "scores.csv"
    assign_paths = f"data, study, model, output, scores = {tuple(map(str, (data, study, model, output, scores)))}"
    save = ".save(output, force=True)"
    for name, arguments, code in (
        ("simulate", ["--patients", patient_count, "--out", data], f"simulate({patient_count}).save(data, force=True)"),
        ("init", [data, "--out", directory / "draft.toml"], "draft_study(data)"),
        ("check", [study], "check(study).leaks"),
        ("train --model trees --folds 0", [study, "--out", output], f"train(study, 'trees', folds=0){save}"),
        ("train --model trees --folds 5", [study, "--out", trained], f"train(study, 'trees', folds=5){save}"),
        ("compare --models trees,logistic", [study, "--out", output], f"compare(study, ['trees', 'logistic']){save}"),
        ("predict", [model, "--data", data, "--out", scores], "load(model).predict(data).write_csv(scores)"),
        (
            "predict --explain",
            [model, "--data", data, "--out", scores.with_suffix(".parquet")],
            "load(model).predict(data, explain=True).write_parquet(scores)",
        ),
        ("validate", [model, "--data", data, "--out", output], f"validate(model, data){save}"),
    ):
        force_flag = [] if name == "check" else ["--force"]
        cli_command = context.build_cli_command(*name.split(), *arguments, *force_flag)
        yield name, cli_command, context.build_python_command(f"{assign_paths}; chartcast.{code}")
