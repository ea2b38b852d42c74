"""The progress bar of the commands that run a study."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
lazy from rich.progress import Progress as ProgressBar

from des.cli.output import EXIT_INTERRUPTED, print_text
from workloads.common.text import escape_control_characters, pluralize
lazy from des.api import WaitReporter
lazy from des.study.execution import Progress


@contextmanager
def track_progress(
    quiet: bool, is_open_ended: bool = False
) -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that displays a study's progress, and exit with 130 on Ctrl-C or SIGTERM.

    `is_open_ended` says that more studies may follow the first, as under `des find`.
    """
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    bar = ProgressBar(
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    )

    def print_line(text: str) -> None:
        console.print(escape_control_characters(text), soft_wrap=True)

    report_wait = WaitReporter(print_line)

    def update_bar(progress: Progress) -> None:
        if not bar.tasks:
            print_line(_format_heading(progress, is_open_ended))
            if progress.replaced:
                print_line(f"The outdated runs are in {progress.replaced}")
            bar.add_task("", total=1)
        report_wait(progress)
        status = _format_status(progress)
        bar.update(bar.task_ids[0], completed=progress.fraction, description=status)

    # Batch schedulers end a job with SIGTERM, which then acts as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with bar:
            yield update_bar
    except KeyboardInterrupt:
        print_text("Interrupted. The same command finishes the work.", to_stderr=True)
        raise typer.Exit(EXIT_INTERRUPTED) from None


def _format_heading(progress: Progress, is_open_ended: bool) -> str:
    heading = f"{progress.runs} {pluralize('run', progress.runs)}"
    if progress.is_searching:
        heading = f"About {heading}"
    if is_open_ended:
        heading += " at first"
    if progress.done:
        heading += f", {progress.done} already done"
    return f"{heading}, with {progress.backend}"


def _format_status(progress: Progress) -> str:
    total = f"~{progress.runs}" if progress.is_searching else str(progress.runs)
    status = f"{progress.done}/{total} runs"
    if progress.failed:
        status += f", {progress.failed} failed"
    if progress.waiting_for:
        status += ", waiting"
    elif progress.seconds_left is not None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        status += f", {minutes}:{seconds:02d} left"
    return status
