"""The command-line interface. Each command parses its arguments, calls one function and prints the result."""

import logging
import signal
import sys
from typing import Annotated

import typer

from chartcast.cli import check, compare, demo, init, meds, predict, serve, simulate, train, validate
from chartcast.cli.terminal import TerminalHandler, format_diagnostic, print_text
from chartcast.core.errors import ChartcastError

_USER_ERROR_STATUS = 2

app = typer.Typer(
    help="Train and validate a risk model on hospital record exports, write a report, and score new patients.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, which hold patient data
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(f"chartcast {version('chartcast')}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


app.command("demo")(demo.run_demo)
app.command("init")(init.run_init)
app.command("check")(check.run_check)
app.command("train")(train.run_train)
app.command("compare")(compare.run_compare)
app.command("predict")(predict.run_predict)
app.command("validate")(validate.run_validate)
app.command("serve")(serve.run_serve)
app.command("simulate")(simulate.run_simulate)
app.command("meds-data")(meds.run_meds_data)
app.command("meds-predictions")(meds.run_meds_predictions)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and exit. The status is 2 after a user error."""
    logger, handler = logging.getLogger("chartcast"), TerminalHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    _install_signal_handlers()
    try:
        app(arguments, prog_name="chartcast")
    except ChartcastError as error:
        print_text(format_diagnostic(error.diagnostic), file=sys.stderr)
        sys.exit(_USER_ERROR_STATUS)
    finally:
        logger.removeHandler(handler)


def _install_signal_handlers() -> None:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that temporary files with patient data are deleted."""
    for signal_number in signal.Signals:
        # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
        if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
