"""manifest.json, which identifies a result directory, its format and the software that wrote it."""

import json
from pathlib import Path
from typing import Any

from des.results import layout
from workloads.common.errors import InputError

FORMAT_VERSION = 3
PRODUCT_NAME = "dude-des"


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of `directory`, or None if it is not a result directory.

    Raises:
        InputError: This version cannot read the directory's format.
    """
    try:
        manifest = json.loads((directory / layout.MANIFEST_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError:
        return None
    if not isinstance(manifest, dict) or manifest.get("product") != PRODUCT_NAME:
        return None
    format_version = manifest.get("format")
    if format_version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has result format {format_version}, and this version of dude-des "
            f"reads formats up to {FORMAT_VERSION}; upgrade dude-des",
            code="unsupported_result_format",
        )
    return manifest
