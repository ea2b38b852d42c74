"""The command `des find`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from des.cli.options import (
    BackendOption,
    JobsOption,
    OverridesOption,
    QuietOption,
    ReplaceOption,
    ScenarioArgument,
    SchedulerOption,
    load_scenario,
    parse_assignment,
)
from des.cli.output import EXIT_FAILURE, print_text
from des.cli.progress import track_progress
lazy import analysis


def find(
    file: ScenarioArgument,
    key: Annotated[str, typer.Argument(metavar="KEY", help="A dotted key that takes a number.")],
    between: Annotated[
        tuple[str, str], typer.Option(metavar="LOW HIGH", help="Such as 1Mbit/s 1Gbit/s.")
    ],
    reach: Annotated[
        str | None, typer.Option(metavar="METRIC=VALUE", help="Such as time_to_target=10min.")
    ] = None,
    crossover: Annotated[
        tuple[str, str] | None, typer.Option(metavar="A B", help="Two algorithms' labels.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="The crossover's metric; by default the one that ranks runs.")
    ] = None,
    within: Annotated[
        str, typer.Option(help="The relative tolerance for both ends of the interval.")
    ] = "5%",
    max_runs: Annotated[int, typer.Option(metavar="N", help="The budget of runs.")] = 2000,
    output_format: Annotated[
        Literal["text", "csv"], typer.Option("--format", help="csv: value,low,high.")
    ] = "text",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default results/<FILE's name>-KEY.")
    ] = None,
    overrides: OverridesOption = None,
    backend: BackendOption = "auto",
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    replace: ReplaceOption = False,
    quiet: QuietOption = False,
) -> None:
    """Find the value of a key at which a metric reaches a level, or two algorithms cross."""
    scenario = load_scenario(file, overrides)
    try:
        with track_progress(quiet, is_open_ended=True) as on_progress:
            finding = analysis.find(
                scenario,
                key,
                between,
                out,
                reach=dict([parse_assignment("--reach", reach)]) if reach else None,
                crossover=crossover,
                metric=metric,
                within=within,
                max_runs=max_runs,
                backend=backend,
                jobs=jobs,
                scheduler=scheduler,
                replace=replace,
                progress=on_progress,
            )
    except analysis.NoAnswer as error:
        print_text(str(error), to_stderr=True)
        raise SystemExit(EXIT_FAILURE) from error
    directory = out or finding.results.path.relative_to(Path.cwd())
    text = (
        f"{finding.text}\nThe {len(finding.results.runs):,} runs are in {directory}. "
        f"For figures: des report {directory}"
    )
    if output_format == "text":
        print_text(text)
        return
    print_text(f"value,low,high\n{finding.value:.10g},{finding.low:.10g},{finding.high:.10g}")
    if not quiet:
        print_text(text, to_stderr=True)
