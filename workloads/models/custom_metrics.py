"""Validation of the metrics that a user's function returns, and their column names."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from workloads.common.errors import InputError
from workloads.common.metrics import BUILT_IN_METRICS, CUSTOM_METRIC_PREFIX

_MAX_METRIC_COUNT = 200
_MAX_NAME_LENGTH = 60
_MAX_QUOTED_LENGTH = 60
_NAME_PATTERN = re.compile(rf"[\w@-]{{1,{_MAX_NAME_LENGTH}}}")


def convert_to_columns(
    metrics: object, function_name: str, reserved_columns: Collection[str] = ()
) -> dict[str, float]:
    """Validate the `metrics` that `function_name` returned, and rename each NAME to test_NAME."""
    if not isinstance(metrics, Mapping):
        raise InputError(
            f'{function_name} must return a dict of numbers, such as {{"error": 0.5}}, '
            f"got {type(metrics).__name__}",
            code="invalid_metrics",
        )
    if len(metrics) > _MAX_METRIC_COUNT:
        raise InputError(
            f"{function_name} returned {len(metrics):,} metrics; the limit is {_MAX_METRIC_COUNT}",
            code="limit_exceeded",
        )
    columns: dict[str, float] = {}
    for name, value in metrics.items():
        if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
            raise InputError(
                f"{function_name} returned the invalid metric name {name!r}; use up to "
                f"{_MAX_NAME_LENGTH} letters, digits or the characters _-@",
                code="invalid_metric_name",
            )
        column = CUSTOM_METRIC_PREFIX + name.removeprefix(CUSTOM_METRIC_PREFIX)
        if column in reserved_columns or column in columns:
            raise make_duplicate_metric_error(function_name, name, column)
        columns[column] = convert_to_float(value, function_name, name)
    return columns


def make_duplicate_metric_error(function_name: str, name: str, column: str) -> InputError:
    """Return the error for a metric `name` whose `column` already exists."""
    return InputError(
        f"{function_name} returned the metric {name!r}, but the column {column} already exists; "
        "rename the metric",
        code="duplicate_metric",
    )


def validate_columns(
    columns: Collection[str], declared_columns: Collection[str], function_name: str
) -> None:
    """Reject custom `columns` outside `declared_columns`, which are fixed before a study runs."""
    new_columns = [
        name for name in columns if name not in declared_columns and name not in BUILT_IN_METRICS
    ]
    if new_columns:
        raise InputError(
            f"{function_name} returned {new_columns[0]}, which its first call did not; return the "
            "same names on every call, with NaN for a missing value",
            code="inconsistent_metrics",
        )


def convert_to_float(value: Any, function_name: str, name: str) -> float:  # noqa: ANN401
    """Convert a number, or an array or tensor with one element, to a float."""
    try:
        # The unary plus rejects strings, which `float` would parse.
        return float(value.item() if hasattr(value, "item") else +value)
    except TypeError, ValueError, RuntimeError:
        raise InputError(
            f"{function_name}: the metric {name!r} must be a scalar, "
            f"got {str(value)[:_MAX_QUOTED_LENGTH]}",
            code="non_scalar_metric",
        ) from None
