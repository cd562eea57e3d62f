"""Measurement of a command's wall time and peak memory, and Markdown output."""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

type Command = Sequence[object]

_SAMPLE_INTERVAL_SECONDS = 0.1


class Cost(NamedTuple):
    """Wall time and peak resident memory."""

    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, {self.megabytes:,.0f} MB"

    def to_cells(self) -> list[str]:
        """Return the time and the memory as two table cells without units."""
        return [f"{self.seconds:,.2f}", f"{self.megabytes:,.0f}"]


@dataclass(frozen=True)
class BenchmarkContext:
    """Settings of one benchmark run.

    Attributes:
        directory: Temporary directory for inputs and outputs.
        python: Interpreter whose chartcast is measured.
        size_factor: Multiplier of the size of every synthetic input.
        repeat_count: Number of runs whose median is reported.
    """

    directory: Path
    python: str
    size_factor: float
    repeat_count: int

    def scale_count(self, count: int, minimum: int = 300) -> int:
        """Return `count` multiplied by `size_factor`, but at least `minimum`."""
        return max(round(count * self.size_factor), minimum)

    def build_cli_command(self, *arguments: object) -> Command:
        """Return the command that runs chartcast with `arguments`."""
        return [self.python, "-m", "chartcast", *arguments]

    def build_python_command(self, code: str) -> Command:
        """Return the command that imports chartcast and runs `code`."""
        return [self.python, "-c", f"import chartcast; {code}"]

    def build_train_predict_commands(self, study: Path, data: Path, model: str, output: Path) -> list[Command]:
        """Return the commands that train `model` on `study` and then score `data`, writing to directory `output`."""
        model_path, scores_path = output / "model.chartcast", output / "scores.csv"
        return [
            self.build_cli_command("train", study, "--model", model, "--folds", 0, "--out", output, "--force"),
            self.build_cli_command("predict", model_path, "--data", data, "--out", scores_path, "--force"),
        ]

    def measure_median(self, *commands: Command) -> Cost:
        """Return the median cost of `commands` over `repeat_count` runs."""
        return compute_median_cost([run_commands(*commands) for _ in range(self.repeat_count)])


def run_commands(*commands: Command) -> Cost:
    """Run `commands` sequentially, and return their total time and maximum memory. Exit if one fails."""
    costs = []
    for command in commands:
        arguments = list(map(str, command))
        # Started from a small monitor process, since Linux counts a parent's memory toward its child's peak.
        monitor = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True, check=False)
        if monitor.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{monitor.stderr[-3000:]}")
        costs.append(Cost(*json.loads(monitor.stdout)))
    return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def compute_median_cost(costs: list[Cost]) -> Cost:
    """Return the median time and the median memory of `costs`."""
    return Cost(*map(median, zip(*costs, strict=True)))


def print_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `caption` and a Markdown table with `header`, flushing each of `rows` as soon as it is measured."""
    print(f"\n{caption}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def _monitor_command(command: list[str]) -> None:
    """Run `command`, print its cost as JSON, and exit with its status."""
    rss_samples, start_time = [0], time.perf_counter()
    process = psutil.Popen(command, stdout=sys.stderr)

    def sample_memory() -> None:
        while True:
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            with suppress(psutil.Error):
                process_tree = process, *process.children(recursive=True)
                rss_samples.append(sum(member.memory_info().rss for member in process_tree))

    threading.Thread(target=sample_memory, daemon=True).start()
    _, status = os.waitpid(process.pid, 0)
    seconds = time.perf_counter() - start_time
    # getrusage gives the exact peak of the largest single process, and the samples approximate that of the tree.
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([seconds, max(*rss_samples, peak_bytes) / 2**20]))
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    _monitor_command(sys.argv[1:])
