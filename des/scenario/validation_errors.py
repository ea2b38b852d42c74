"""Conversion of pydantic's errors to `InputError`s that give the file, line, key and fix."""

from collections.abc import Callable, Collection

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from des.scenario.dotted_keys import format_key
from des.scenario.yaml_io import KeyPath
from workloads.common.errors import CodedError, Diagnostic, InputError, UnknownKeyError

_MAX_REPORTED_ERRORS = 5
_MAX_VALUE_LENGTH = 60
_REQUIRED_KEY_EXAMPLES: dict[str | int, str] = {
    "workers": "workers: {all: {count: 10, compute: 100ms}}",
    "compute": "compute: 100ms",
    "stop": "stop: {time: 10min}",
}
# pydantic adds each union member that it tried to an error's location, such as `list[any]`.
_UNION_TAGS = ("float", "int", "str")
_UNION_TAG_PREFIXES = ("function-", "list[", "dict[", "constrained-", "literal[", "tuple[")


def get_error_code(error: Exception) -> str:
    """Return the code of `error`, or `invalid_value` for an error of a library or a plug-in."""
    return error.code if isinstance(error, CodedError) else "invalid_value"


def wrap_nested_error(error: ValueError, key: str) -> InputError:
    """Return `error`, which the config at the dotted `key` raised, as an error of its parent."""
    if isinstance(error, CodedError) and error.key:
        key = f"{key}.{error.key}"
    return InputError(str(error), code=get_error_code(error), key=key)


def convert_validation_error(
    error: ValidationError,
    format_location: Callable[[KeyPath], str],
    suggest_key: Callable[[KeyPath, Collection[str]], str] | None = None,
) -> InputError:
    """Return an error with one line for each invalid key, and the code and key of the first.

    `format_location` returns the start of the line for a key, such as "s.yaml, line 3".
    `suggest_key` returns the hint for an unknown key, given the valid keys of its mapping.
    """
    problems: dict[KeyPath, ErrorDetails] = {}
    for details in error.errors(include_url=False):
        problems.setdefault(_get_key(details), details)
    reported = []
    for key, details in list(problems.items())[:_MAX_REPORTED_ERRORS]:
        cause = details.get("ctx", {}).get("error")
        if suggest_key and isinstance(cause, UnknownKeyError):
            hint = suggest_key((*_get_location(details), cause.key or ""), cause.known_keys)
            reported.append((key, Diagnostic(cause.code, f"unknown key; {hint}")))
        else:
            reported.append((key, _describe_problem(details)))
    lines = []
    for key, problem in reported:
        prefix = f"{format_location(key)}: {format_key(key)}" if key else format_location(key)
        lines.append(f"{prefix}: {problem.message}")
    if len(problems) > len(reported):
        lines.append(f"and {len(problems) - len(reported)} more")
    first_key, first_problem = reported[0]
    return InputError("\n".join(lines), code=first_problem.code, key=format_key(first_key) or None)


def _get_location(details: ErrorDetails) -> KeyPath:
    return tuple(part for part in details["loc"] if not _is_union_tag(part))


def _get_key(details: ErrorDetails) -> KeyPath:
    """Return pydantic's location of the error, extended by the relative key of its cause."""
    key = _get_location(details)
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, CodedError) and cause.key:
        return (*key, *cause.key.split("."))
    return key


def _is_union_tag(part: str | int) -> bool:
    return isinstance(part, str) and (part in _UNION_TAGS or part.startswith(_UNION_TAG_PREFIXES))


def _describe_problem(details: ErrorDetails) -> Diagnostic:
    """Return the code and the message for one of pydantic's errors."""
    value = details["input"]
    if isinstance(value, dict) and list(value) == ["tune"] and details["loc"]:
        message = (
            "only options under `algorithm` and `optimizer` take `{tune: [...]}`; "
            "list step sizes without it, and other values under `vary`"
        )
        return Diagnostic("invalid_tune", message)
    match details["type"]:
        case "value_error":
            return _describe_validator_error(details)
        case "missing":
            example = _REQUIRED_KEY_EXAMPLES.get(details["loc"][-1])
            message = f"is required; write, for example, {example}" if example else "is required"
            return Diagnostic("missing_key", message)
        case "model_type" | "dict_type" if ("workers",) in (details["loc"], details["loc"][:-1]):
            example = _REQUIRED_KEY_EXAMPLES["workers"]
            return Diagnostic("expected_mapping", f"expected named groups, as in {example}")
        case "model_type" | "int_type" | "float_type" if isinstance(value, list):
            message = "expected one value; to try several, list them under `vary`"
            return Diagnostic("unexpected_list", message)
        case "model_type" | "dict_type":
            message = f"expected a mapping such as {{key: value}}, got {_format_value(value)}"
            return Diagnostic("expected_mapping", message)
    # pydantic's text reads "Input should be a valid integer, unable to parse ...".
    requirement = details["msg"].replace("Input should", "should", 1).partition(", unable to")[0]
    return Diagnostic("invalid_value", f"{requirement}, got {_format_value(value)}")


def _describe_validator_error(details: ErrorDetails) -> Diagnostic:
    """Return the code and the message for a `ValueError` that a validator raised."""
    cause = details["ctx"]["error"]
    code = get_error_code(cause)
    if code == "invalid_duration" and "slowdown" in details["loc"]:
        # A slowdown is dimensionless, but it is parsed as a distribution of durations.
        message = f"expected a factor such as 4, got {_format_value(details['input'])}"
        return Diagnostic("invalid_factor", message)
    return Diagnostic(code, str(cause))


def _format_value(value: object) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
