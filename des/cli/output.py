"""All printing of the commands. A user's text is never interpreted as markup or control codes."""

import errno
import sys
from collections.abc import Iterable, Mapping, Sequence

lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from workloads.common.text import escape_control_characters, format_duration

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

_BAD_PATH_ERRNOS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.EROFS,
)


def print_text(text: str = "", *, end: str = "\n", to_stderr: bool = False) -> None:
    """Print `text` with its control characters escaped."""
    stream = sys.stderr if to_stderr else sys.stdout
    stream.write(escape_control_characters(text) + end)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1
) -> None:
    """Print a table with its first `text_column_count` columns left-aligned, the rest right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        is_text = index < text_column_count
        heading = Text(escape_control_characters(header))
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    Console().print(table)


def format_duration_literal(seconds: float) -> str:
    """Return a duration as it is typed in a scenario, such as "1.234ms"."""
    return format_duration(seconds, digits=4).replace(" ", "").replace("µ", "u")


def format_assignments(values: Mapping[str, object]) -> str:
    """Return `values` as "name=value, name=value"."""
    return ", ".join(f"{name}={value}" for name, value in values.items())


def describe_error(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status for an error that ends a command."""
    if isinstance(error, MemoryError):
        return "out of memory; use fewer workers or a smaller model", EXIT_FAILURE
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        exit_status = EXIT_BAD_INPUT if error.errno in _BAD_PATH_ERRNOS else EXIT_FAILURE
        return f"{prefix}{error.strerror or error}", exit_status
    return str(error), EXIT_BAD_INPUT if isinstance(error, ValueError) else EXIT_FAILURE
