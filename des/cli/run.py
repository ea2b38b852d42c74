"""The command `des run`."""

from pathlib import Path
from typing import Annotated

import typer

import des
from des.cli.analysis_commands import print_summary
from des.cli.options import (
    BackendOption,
    JobsOption,
    OverridesOption,
    QuietOption,
    ReplaceOption,
    ScenarioArgument,
    SchedulerOption,
    load_scenario,
)
from des.cli.output import EXIT_FAILURE, print_text
from des.cli.progress import track_progress
lazy from des.api import describe_failures, drain_progress, list_warnings, run_coroutine_sync


def run(
    file: ScenarioArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The result directory; results/<FILE's name> by default."),
    ] = None,
    overrides: OverridesOption = None,
    backend: BackendOption = "auto",
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    replace: ReplaceOption = False,
    quiet: QuietOption = False,
) -> None:
    """Run a scenario, or the runs that its result directory still lacks."""
    scenario = load_scenario(file, overrides)
    updates = des.stream(
        scenario, out, backend=backend, jobs=jobs, scheduler=scheduler, replace=replace
    )
    with track_progress(quiet) as on_progress:
        progress = run_coroutine_sync(drain_progress(updates, on_progress))
    results = des.Results(progress.out)
    if progress.done and not quiet:
        for message in list_warnings(progress):
            print_text(f"note: {message}", to_stderr=True)
        print_summary(results)
        directory = out or progress.out.relative_to(Path.cwd())
        print_text(f"Results are in {directory}. For figures: des report {directory}")
    if progress.failed:
        print_text(f"error: {describe_failures(results)}", to_stderr=True)
        raise typer.Exit(EXIT_FAILURE)
