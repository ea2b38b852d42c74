"""The commands that read result directories: summary, report, plot and trace."""

from pathlib import Path
from typing import Annotated, Any, Literal
lazy import inspect

import typer
from typer.models import OptionInfo
lazy from rich.console import Console

from des.cli.options import parse_assignment
from des.cli.output import print_text
from des.results import layout
from workloads.common.errors import InputError
lazy import analysis
lazy from analysis.common.metrics import parse_target
lazy from analysis.figures import canvas
lazy from analysis.output import table_registry, terminal
lazy from analysis.study.multi_results import open_results
lazy from analysis.study.study_view import StudyView
lazy from analysis.text import display_tables
lazy from des import Results
lazy from workloads.common.units import parse_duration

TableName = Literal["summary", "winners", "speedup", "step-sizes", "timing", "workers"]
TableFormat = Literal["csv", "markdown", "latex"]
PlotKind = Literal[
    "convergence", "sweep", "winners", "step-sizes", "staleness", "time-split", "timeline", "labels"
]

_MAX_CLOSING_CASES = 12
_FORMATS_BY_SUFFIX: dict[str, TableFormat] = {".csv": "csv", ".md": "markdown", ".tex": "latex"}
_BOUND_KEYS_BY_OPERATOR = {">": "at_least", "<": "at_most"}


def _make_option(help_text: str, *flags: str, metavar: str | None = None) -> OptionInfo:
    option: OptionInfo = typer.Option(*flags, help=help_text, metavar=metavar, show_default=False)
    return option


DirectoriesArgument = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="One or more result directories.")
]
TargetOption = Annotated[
    str | None,
    _make_option(
        "Another target: loss=0.3, test_accuracy=0.9 or 'test_f1>=0.9'.", metavar="METRIC=VALUE"
    ),
]
TuneOption = Annotated[
    str | None,
    _make_option(
        "Choose step sizes by loss, time_to_target, highest=METRIC or lowest=METRIC.",
        metavar="RULE",
    ),
]
WhereOption = Annotated[
    list[str] | None,
    _make_option("Keep this value of a varied key. May be repeated.", metavar="KEY=VALUE"),
]
BaselineOption = Annotated[str | None, _make_option("An algorithm, or KEY=VALUE, to compare with.")]
SeedOption = Annotated[int | None, _make_option("The run's seed; by default the first.")]
StartOption = Annotated[
    str | None, _make_option("The window's start in simulated time, such as 1.5s.", metavar="TIME")
]
EndOption = Annotated[
    str | None, _make_option("The window's end in simulated time.", metavar="TIME")
]


def print_summary(results: Results) -> None:
    """Print the summary at the end of `des run`."""
    terminal.print_summary(Console(), StudyView(results), max_cases=_MAX_CLOSING_CASES)


def summary(
    directories: DirectoriesArgument,
    table: Annotated[TableName, typer.Option(help="Which table to print.")] = "summary",
    output_format: Annotated[
        TableFormat | None, _make_option("Plain text in this format.", "--format")
    ] = None,
    out: Annotated[
        Path | None, _make_option("Write a .csv, .md or .tex file.", metavar="FILE")
    ] = None,
    baseline: BaselineOption = None,
    target: TargetOption = None,
    tune: TuneOption = None,
    where: WhereOption = None,
) -> None:
    """Print each setting at its best step size, and say which one wins."""
    if baseline is not None and table not in ("summary", "speedup"):
        raise InputError(
            f"The {table} table takes no --baseline.", code="unsupported_option", key="--baseline"
        )
    view = StudyView(open_results(directories), **_parse_analysis_options(where, target, tune))
    if out is not None:
        _prepare_output(out, None if output_format else list(_FORMATS_BY_SUFFIX), directories[0])
        output_format = output_format or _FORMATS_BY_SUFFIX[out.suffix.lower()]
        out.write_text(_export_table(view, table, baseline, output_format), encoding="utf-8")
        print_text(f"Wrote {out}")
    elif output_format is not None:
        print_text(_export_table(view, table, baseline, output_format), end="")
    elif table == "summary":
        terminal.print_summary(Console(), view, baseline)
    else:
        display_table = table_registry.build_display_table(view, table, baseline)
        terminal.print_table(Console(), view, display_table)


def report(
    directories: DirectoriesArgument,
    out: Annotated[Path | None, _make_option("By default DIR/report.html.", metavar="FILE")] = None,
    baseline: BaselineOption = None,
    target: TargetOption = None,
    tune: TuneOption = None,
    where: WhereOption = None,
) -> None:
    """Write one self-contained HTML page with the answer, tables and figures."""
    results = open_results(directories)
    out = out or directories[0] / "report.html"
    _prepare_output(out, [".html", ".htm"], directories[0])
    analysis.write_report(results, out, baseline, **_parse_analysis_options(where, target, tune))
    print_text(f"Wrote {out}")


def plot(
    directories: DirectoriesArgument,
    kind: Annotated[PlotKind, typer.Argument(metavar="KIND", help="The figure to draw.")],
    out: Annotated[
        Path | None, _make_option("A .png, .pdf or .svg; by default DIR/KIND.png.", metavar="FILE")
    ] = None,
    metric: Annotated[str | None, _make_option("The metric, such as test_accuracy.")] = None,
    x: Annotated[str | None, _make_option("A varied key; or time, updates or gradients.")] = None,
    y: Annotated[str | None, _make_option("The second varied key of a map of winners.")] = None,
    baseline: BaselineOption = None,
    seed: SeedOption = None,
    start: StartOption = None,
    end: EndOption = None,
    target: TargetOption = None,
    tune: TuneOption = None,
    where: WhereOption = None,
) -> None:
    """Draw one figure as PNG, PDF or SVG."""
    plot_function = getattr(analysis, f"plot_{kind.replace('-', '_')}")
    arguments = _drop_unset(metric=metric, x=x, y=y, baseline=baseline, seed=seed)
    arguments |= _parse_window(start, end)
    if kind == "sweep" and x is not None:
        arguments["key"] = arguments.pop("x")
    if unsupported := arguments.keys() - inspect.signature(plot_function).parameters.keys():
        flag = f"--{min(unsupported)}"
        raise InputError(f"The {kind} figure takes no {flag}.", code="unsupported_option", key=flag)
    results = open_results(directories)
    out = out or directories[0] / f"{kind}.png"
    _prepare_output(out, [".png", ".pdf", ".svg"], directories[0])
    arguments |= _parse_analysis_options(where, target, tune)
    axes = plot_function(results, ax=canvas.create_detached_axes(), **arguments)
    canvas.save_figure(axes, out, out.suffix[1:].lower())
    print_text(f"Wrote {out}")


def trace(
    directories: DirectoriesArgument,
    out: Annotated[Path | None, _make_option("By default DIR/trace.json.", metavar="FILE")] = None,
    seed: SeedOption = None,
    start: StartOption = None,
    end: EndOption = None,
    max_jobs: Annotated[
        int | None, _make_option("The maximum number of jobs; 100,000 by default.")
    ] = None,
    where: WhereOption = None,
) -> None:
    """Write one run's timeline as Chrome trace JSON, to open in Perfetto."""
    results = open_results(directories)
    out = out or directories[0] / "trace.json"
    _prepare_output(out, [".json"], directories[0])
    arguments = _drop_unset(seed=seed, max_jobs=max_jobs)
    arguments |= _parse_window(start, end)
    description = analysis.write_trace(results, out, **arguments, **_parse_analysis_options(where))
    print_text(f"Wrote {out}: {description}. Open it at https://ui.perfetto.dev")


def _export_table(
    view: StudyView, name: TableName, baseline: str | None, output_format: TableFormat
) -> str:
    """Return a table as text: exact numbers for CSV, and formatted ones otherwise."""
    if output_format == "csv":
        table = view.add_key_columns(table_registry.build_numeric_table(view, name, baseline))
    else:
        display_table = table_registry.build_display_table(view, name, baseline)
        table = display_tables.add_formatted_keys(view, display_table)
    return analysis.export(table, output_format)


def _drop_unset(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _parse_window(start: str | None, end: str | None) -> dict[str, float]:
    """Return those of `--start` and `--end` that are set, in seconds."""
    window = {}
    for name, text in _drop_unset(start=start, end=end).items():
        try:
            window[name] = parse_duration(text)
        except InputError as error:
            raise error.with_prefix(f"--{name}", key=f"--{name}") from None
    return window


def _parse_analysis_options(
    where: list[str] | None, target: str | None = None, tune: str | None = None
) -> dict[str, Any]:
    """Convert `--where`, `--target` and `--tune` to the keyword options of `analysis`."""
    values_by_key: dict[str, list[str]] = {}
    for text in where or []:
        key, value = parse_assignment("--where", text)
        values_by_key.setdefault(key, []).append(value)
    tuning_rule = dict([parse_assignment("--tune", tune)]) if tune and "=" in tune else tune
    options = {"where": values_by_key, "tune": tuning_rule}
    return options if target is None else options | _parse_target_option(target)


def _parse_target_option(text: str) -> dict[str, Any]:
    """Convert METRIC=VALUE, METRIC>=VALUE or METRIC<=VALUE to a keyword option of `analysis`."""
    metric, value = parse_assignment("--target", text)
    target: dict[str, Any] = {metric: value}
    if bound_key := _BOUND_KEYS_BY_OPERATOR.get(metric[-1:]):
        target = {metric[:-1].strip(): {bound_key: value}}
    parse_target(target)  # rejects the name of another option, such as `where`
    return target


def _prepare_output(out: Path, suffixes: list[str] | None, result_directory: Path) -> None:
    """Create the parent of `out`, after checking its suffix and that it overwrites no results."""
    if suffixes and out.suffix.lower() not in suffixes:
        raise InputError(
            f"{out} must end in {' or '.join(suffixes)}.", code="unknown_format", key="--out"
        )
    path = out.resolve()
    if any(map(_is_result_entry, (path, *path.parents))):
        raise InputError(
            f"{out} would damage the results: write it elsewhere, such as in {result_directory}.",
            code="protected_path",
            key="--out",
        )
    out.parent.mkdir(parents=True, exist_ok=True)


def _is_result_entry(path: Path) -> bool:
    """Return whether `path` is a file or subdirectory that belongs to a result directory."""
    files = (layout.MANIFEST_FILE, layout.SCENARIO_FILE, layout.THRESHOLD_SEARCH_FILE)
    is_reserved = path.name in (*files, *layout.SUBDIRECTORIES) or path.name.startswith(".")
    return (
        is_reserved
        and (path.parent / layout.MANIFEST_FILE).is_file()
        and (path.parent / layout.RUNS_TABLE).is_dir()
    )
