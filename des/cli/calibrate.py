"""The command `des calibrate`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

import des
from des.cli.options import RowFilterOption, parse_assignment
from des.cli.output import format_duration_literal, print_table, print_text
from workloads.common.errors import InputError
from workloads.common.text import pluralize

# For each row of `Calibration.comparison`: its label, and the formatter of its values.
_COMPARISON_ROWS = {
    "throughput": ("jobs a second", "{:.4g}".format),
    "mean_staleness": ("mean staleness", "{:.2f}".format),
    "median_round_trip": ("median round trip", format_duration_literal),
}
# The readers' messages name their options as the keys of a scenario.
_READER_OPTION_PATTERN = re.compile(r"`(unit|decimal|delimiter|missing|rows|exact_text)(: true)?`")


def calibrate(
    log: Annotated[
        Path,
        typer.Argument(
            metavar="LOG", help="One row per job: CSV, Parquet, JSON or a result directory."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The scenario to write.")],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=THEIRS", help="The log's name for a column; OURS= ignores it."),
    ] = None,
    where: RowFilterOption = None,
    unit: Annotated[
        str | None,
        typer.Option(help="ns, us, ms, s (the default), min, h or d, unless a column's name says."),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The decimal mark, if it is ambiguous.")
    ] = None,
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="The field separator, if it is unusual.")
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A word that marks a missing value.")
    ] = None,
    not_missing: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A name such as NA that is no blank.")
    ] = None,
    exact_text: Annotated[
        bool, typer.Option("--exact-text", help="Names that differ only in case are distinct.")
    ] = False,
    rows: Annotated[
        str | None, typer.Option(metavar="KEY", help="Where the rows are in a JSON object.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE and its times.")] = False,
) -> None:
    """Write the scenario of a real cluster, from its log of worker, sent_at and arrived_at."""
    row_filter: dict[str, list[str]] = {}
    for name, value in _parse_text_assignments("--where", where):
        row_filter.setdefault(name, []).append(value)
    try:
        calibration = des.calibrate(
            log,
            out,
            columns=dict(_parse_text_assignments("--column", column)),
            where=row_filter,
            unit=unit,
            decimal=decimal,
            delimiter=delimiter,
            missing=missing or [],
            not_missing=not_missing or [],
            exact_text=exact_text,
            rows=rows,
            force=force,
        )
    except InputError as error:
        error.args = (_READER_OPTION_PATTERN.sub(_format_flag, str(error)),)
        raise
    _print_comparison(calibration)
    for note in calibration.notes:
        print_text(f"note: {note}")
    vary = f"vary={{workers.measured.count: [{calibration.count}, {2 * calibration.count}]}}"
    print_text(f"\nWrote {out} and {calibration.times_path}. What if there were twice the workers?")
    print_text(f"  {shlex.join(['des', 'run', str(out), '--set', vary])}")


def _format_flag(match: re.Match[str]) -> str:
    return "--" + match[1].replace("_", "-")


def _parse_text_assignments(flag: str, texts: list[str] | None) -> list[tuple[str, str]]:
    """Parse NAME=VALUE options as text, since YAML would read the id 12e345678901 as a number."""
    assignments = (parse_assignment(flag, text) for text in texts or [])
    return [(name, value.strip()) for name, value in assignments]


def _print_comparison(calibration: des.Calibration) -> None:
    means = ", ".join(
        f"{name} {format_duration_literal(mean)}" for name, mean in calibration.mean_times.items()
    )
    workers = f"{calibration.workers:,} {pluralize('worker', calibration.workers)}"
    print_text(f"{calibration.jobs:,} jobs of {workers}. On average: {means}.\n")
    rows = []
    for statistic, (label, format_value) in _COMPARISON_ROWS.items():
        measured, simulated = calibration.comparison.loc[statistic]
        relative_error = f"{simulated / measured - 1:+.1%}" if measured else ""
        rows.append([label, format_value(measured), format_value(simulated), relative_error])
    print_table(["", "measured", "simulated", "error"], rows)
