"""The arguments that several commands share, and the parser of NAME=VALUE options."""

from pathlib import Path
from typing import Annotated

import typer

from des.backend_name import BackendName
from workloads.common.errors import InputError
lazy from des.scenario.scenario import Scenario
lazy from des.scenario.yaml_io import parse_yaml

_MAX_QUOTED_LENGTH = 100

ScenarioArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A scenario in YAML.")]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a dotted key. The value is YAML."),
]
RowFilterOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=VALUE", help="Keep these rows; repeat it for more values."),
]
BackendOption = Annotated[BackendName, typer.Option(help="Where the arithmetic runs.")]
JobsOption = Annotated[
    int | None, typer.Option(metavar="N", help="The number of processes; one per core by default.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Archive outdated runs, and run them again.")
]
QuietOption = Annotated[bool, typer.Option("--quiet", help="Print no progress and no summary.")]


def parse_assignment(flag: str, text: str, *, allow_empty: bool = True) -> tuple[str, str]:
    """Split the NAME=VALUE `text` of the option `flag` at its first "=".

    The name is stripped. The value is returned as typed, and may be blank if `allow_empty`.
    """
    name, separator, value = text.partition("=")
    if not separator or not (allow_empty or value.strip()):
        raise InputError(
            f"{flag} takes NAME=VALUE, got {text[:_MAX_QUOTED_LENGTH]!r}",
            code="invalid_assignment",
            key=flag,
        )
    return name.strip(), value


def parse_yaml_assignment(flag: str, text: str) -> tuple[str, object]:
    """Return the name and the value of NAME=VALUE, with the value parsed as YAML."""
    name, raw_value = parse_assignment(flag, text, allow_empty=False)
    value, _ = parse_yaml(raw_value, f"{flag} {name}")
    return name, value


def parse_overrides(texts: list[str] | None) -> dict[str, object]:
    """Return the values of the `--set` options, in the order in which they apply."""
    overrides: dict[str, object] = {}
    for text in texts or []:
        key, value = parse_yaml_assignment("--set", text)
        overrides.pop(key, None)  # a repeated key moves to its last position
        overrides[key] = value
    return overrides


def load_scenario(path: Path, overrides: list[str] | None) -> Scenario:
    return Scenario.load(path, parse_overrides(overrides))
