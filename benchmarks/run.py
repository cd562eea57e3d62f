"""Run the benchmarks, and print their measurements as Markdown tables.

    make bench ARGS="startup models"
    make bench ARGS="rivals --physionet DIR --scripts DIR --rival script=PYTHON --rival pypots=PYTHON"

All parts run if none is named. Inputs are generated under TMPDIR, where `scale` needs about 15 GB.
"""

import argparse
import os
import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from alignment import measure_alignment
from commands import measure_commands, measure_models, measure_startup
from competitors import COMPETITORS, measure_competitors
from measurement import BenchmarkContext
from readers import measure_readers
from scaling import measure_scale, measure_shapes
from serving import measure_serving

PARTS = {
    "startup": lambda context, _: measure_startup(context),
    "alignment": lambda context, _: measure_alignment(context),
    "rivals": lambda context, args: measure_competitors(context, args.physionet, args.scripts, dict(args.rival)),
    "commands": lambda context, _: measure_commands(context),
    "readers": lambda context, args: measure_readers(context, args.data),
    "models": lambda context, _: measure_models(context),
    "shapes": lambda context, args: measure_shapes(context, args.models.split(",")),
    "scale": lambda context, args: measure_scale(context, args.models.split(",")),
    "serving": lambda context, _: measure_serving(context),
}


def _parse_competitor(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in COMPETITORS or not python:
        raise argparse.ArgumentTypeError(f"expected NAME=PYTHON with NAME in {', '.join(COMPETITORS)}, got '{text}'")
    return name, python


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=PARTS, help=", ".join(PARTS))
    parser.add_argument("--python", default=sys.executable, help="interpreter whose chartcast is measured")
    parser.add_argument("--size", type=float, default=1, help="multiplier of the size of every synthetic input")
    parser.add_argument("--repeats", type=int, default=1, help="number of runs whose median is reported")
    parser.add_argument("--models", default="trees,hybrid", help="comma-separated models for shapes and scale")
    parser.add_argument("--physionet", type=Path, help="directory with PhysioNet 2012 as three CSV files, for rivals")
    parser.add_argument("--scripts", type=Path, help="directory of the other tools' scripts, for rivals")
    parser.add_argument(
        "--rival",
        type=_parse_competitor,
        action="append",
        default=[],
        metavar="NAME=PYTHON",
        help="another tool to run, and the interpreter that has it installed",
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("CHARTCAST_DATA"), help="public data directory")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    print(
        f"{os.cpu_count()} cores ({platform.machine()}), {psutil.virtual_memory().total / 2**30:.0f} GB of memory, "
        f"Python {platform.python_version()}, initial load average {os.getloadavg()[0]:.1f}. Runs per measurement: "
        f"{args.repeats}. Times are wall times of whole processes, and memory is their peak resident size."
    )
    for part in args.parts or PARTS:
        print(f"\n## {part.capitalize()}")
        with TemporaryDirectory(prefix="chartcast-bench-") as directory:
            PARTS[part](BenchmarkContext(Path(directory), args.python, args.size, args.repeats), args)


if __name__ == "__main__":
    main()
