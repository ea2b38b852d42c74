"""The command `des fit`."""

from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np
lazy from pydantic import ValidationError

from des.cli.options import RowFilterOption, parse_overrides, parse_yaml_assignment
from des.cli.output import format_duration_literal, print_table, print_text
from workloads.common.errors import InputError
lazy from des.cli.traces import list_trace_notes
lazy from des.distribution_fit import (
    PERCENTILES,
    DistributionFit,
    fit_distributions,
    get_rejection_reason,
)
lazy from des.scenario.config.distributions import LatencyTrace
lazy from des.scenario.validation_errors import convert_validation_error
lazy from des.scenario.yaml_io import dump_yaml
lazy from workloads.common.type_aliases import Array


def fit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV, Parquet or JSON.")],
    column: Annotated[str | None, typer.Option(metavar="C", help="The column of times.")] = None,
    unit: Annotated[
        str | None,
        typer.Option(help="Their unit: ns, us, ms, s, min, h or d; by default that in C, or s."),
    ] = None,
    where: RowFilterOption = None,
    sum_by: Annotated[
        list[str] | None,
        typer.Option(metavar="C", help="Sum the rows that have equal values in this column."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any other option of a trace."),
    ] = None,
) -> None:
    """Fit distributions to measured times, and print the lines for a scenario."""
    flags = {"column": column, "unit": unit, "where": _parse_row_filter(where), "sum_by": sum_by}
    trace_options = {
        "kind": "trace",
        "path": str(file),
        **{key: value for key, value in flags.items() if value},
        **parse_overrides(overrides),
    }
    trace = _load_trace(trace_options)
    durations = trace.get_all_durations()
    fits = fit_distributions(durations)

    mean = format_duration_literal(durations.mean())
    print_text(f"{len(durations):,} times ({np.sum(durations == 0):,} zero), mean {mean}")
    for note in list_trace_notes(trace):
        print_text(f"{note}.")
    print_text()
    _print_percentiles(durations, fits)
    print_text()
    if reason := get_rejection_reason(fits[0], durations):
        print_text(f"{reason}, so use the measurements.")
    else:
        print_text(f"The closest fit:\n  compute: {_format_fit(fits[0])}")
    print_text(
        f"The measurements themselves:\n  compute: {dump_yaml(trace_options, one_line=True)}"
    )


def _parse_row_filter(texts: list[str] | None) -> dict[str, list[object]]:
    """Return the values that the `--where` options accept for each column."""
    row_filter: dict[str, list[object]] = {}
    for text in texts or []:
        name, value = parse_yaml_assignment("--where", text)
        row_filter.setdefault(name, []).extend(value if isinstance(value, list) else [value])
    return row_filter


def _load_trace(options: dict[str, object]) -> LatencyTrace:
    try:
        return LatencyTrace.model_validate(options)
    except ValidationError as error:
        cause = convert_validation_error(error, lambda _: "des fit")
        if cause.code == "unreadable_file":
            raise cause from None
        message = f"{cause}\nSet any option of a trace with --set KEY=VALUE."
        raise InputError(message, code=cause.code, key=cause.key) from None


def _print_percentiles(durations: Array, fits: list[DistributionFit]) -> None:
    measured = np.quantile(durations, PERCENTILES)
    rows = [["measured", "", *map(format_duration_literal, measured)]]
    for candidate in fits:
        name = f"{candidate.kind} + shift" if "shift" in candidate.options else candidate.kind
        percentiles = map(format_duration_literal, candidate.percentiles)
        rows.append([name, f"{candidate.ks_distance:.3f}", *percentiles])
    print_table(["", "KS distance", "p50", "p90", "p99"], rows)


def _format_fit(candidate: DistributionFit) -> str:
    """Return a fitted distribution as one line of a scenario."""
    options = {
        name: float(f"{value:.4g}") if name == "shape" else format_duration_literal(value)
        for name, value in candidate.options.items()
    }
    return dump_yaml({"kind": candidate.kind} | options, one_line=True)
