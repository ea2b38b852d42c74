"""The `des` command. Its modules import the simulator lazily, so that `des --help` is fast."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

import des
from des.cli import analysis_commands, calibrate, check, examples, find, fit, run, theory
from des.cli.output import describe_error, print_text
from des.garbage_collection import reduce_collection_frequency
from workloads.common.errors import CodedError

_COMMANDS = (
    examples.init,
    check.check,
    run.run,
    find.find,
    analysis_commands.summary,
    analysis_commands.report,
    analysis_commands.plot,
    analysis_commands.trace,
    fit.fit,
    calibrate.calibrate,
    theory.theory,
    examples.schema,
)

app = typer.Typer(
    help="Simulate asynchronous distributed SGD. Start with `des init`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in _COMMANDS:
    app.command()(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_text(f"dude-des {des.__version__}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line, and exit with 2 for bad input, 1 for a failure or 130 after Ctrl-C."""
    reduce_collection_frequency()
    atexit.register(gc.freeze)  # The collection at the exit would free nothing that matters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python sets up stderr
    try:
        app(prog_name="des")
    except (CodedError, OSError, MemoryError) as error:
        message, exit_status = describe_error(error)
        print_text(f"error: {message}", to_stderr=True)
        raise SystemExit(exit_status) from error
