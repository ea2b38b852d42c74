"""The commands `des init` and `des schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import des
from des.cli.output import print_text
from workloads.common.errors import InputError, format_suggestion
lazy from des.scenario.schema import build_json_schema


def init(
    example: Annotated[str, typer.Argument(help="The example's name.")] = "quickstart",
    should_list: Annotated[bool, typer.Option("--list", help="List the examples instead.")] = False,
) -> None:
    """Write a commented example scenario into the current directory."""
    examples = {path.stem: path for path in sorted(_get_examples_directory().glob("*.yaml"))}
    if should_list:
        for name, path in examples.items():
            print_text(f"{name:22}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}")
        return
    source = examples.get(example.removesuffix(".yaml"))
    if source is None:
        raise InputError(
            f"unknown example {example!r}; {format_suggestion(example, examples)}",
            code="unknown_example",
        )
    paths = [source, *_find_referenced_files(source)]
    _write_new_files({path.relative_to(source.parent): path.read_bytes() for path in paths})
    print_text(f"Next: des run {source.name}")


def schema() -> None:
    """Print the scenario's JSON Schema, for editors."""
    print_text(json.dumps(build_json_schema(), indent=2))


def _get_examples_directory() -> Path:
    """Return `scenarios`, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(des.__file__).parent
    bundled = package / "scenarios"
    return bundled if bundled.is_dir() else package.parent / "scenarios"


def _find_referenced_files(scenario_path: Path) -> list[Path]:
    """Return the plug-ins, tables and text corpora that an example scenario names."""
    text = scenario_path.read_text("utf-8")
    directory = scenario_path.parent
    files = [
        path for path in directory.iterdir() if path.suffix in (".py", ".csv") and path.name in text
    ]
    corpora = [path for path in directory.glob("*/*.txt") if f"path: {path.parent.name}" in text]
    return files + sorted(corpora)


def _write_new_files(contents: dict[Path, bytes]) -> None:
    """Write every file, or none if one of them exists with different content."""
    conflicts = [
        path for path, content in contents.items() if path.exists() and path.read_bytes() != content
    ]
    if conflicts:
        raise InputError(f"{conflicts[0]} already exists, and was not changed", code="file_exists")
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        print_text(f"Wrote {path}")
