"""Recognizing text that is read as CSV but is something else, to name that as the cause."""

import json
import re
from pathlib import Path

from workloads.common.errors import InputError

# A reply as the ping of Linux, macOS or Windows prints it.
_PING_REPLY_PATTERN = re.compile(
    r"(\[[\d.]+\] )?(\d+ bytes|Reply) from [^,;\t|]* time[=<][\d.]+ ?ms( TTL=\d+)?\s*"
)
_PING_COMMAND = r"sed -n 's/.*time[=<]\([0-9.]*\) *ms.*/\1ms/p'"


def reject_other_formats(sample_lines: list[str], path: Path) -> None:
    """Raise an `InputError` if the first lines of `path` are JSON, or the output of ping."""
    if _is_json_prefix("".join(sample_lines).strip()):
        raise InputError(
            f"{path}: holds JSON, but only the suffixes .json, .jsonl and .ndjson are read as "
            "JSON; rename the file",
            code="misnamed_json",
        )
    if any(map(_PING_REPLY_PATTERN.fullmatch, sample_lines)):
        raise InputError(
            f"{path}: holds the output of ping, which is not a table; extract its round-trip "
            f"times with: {_PING_COMMAND} FILE > times.csv",
            code="not_a_table",
        )


def _is_json_prefix(text: str) -> bool:
    """Return whether `text` starts with lines that are a JSON object or array, or a part of one."""
    if not text.startswith(("{", "[")):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.pos >= len(text) - 1  # the sample may end after a comma
    except RecursionError, ValueError:  # over a limit, which the JSON reader reports
        return True
    return not text[end:].partition("\n")[0].strip()
