"""The mapping from a scenario's keys to where they were defined, for error messages."""

from collections.abc import Mapping

from des.scenario.dotted_keys import format_key, has_prefix
from des.scenario.yaml_io import KeyPath
from workloads.common.errors import InputError


def convert_key_to_strings(key: KeyPath) -> KeyPath:
    """Return `key` with its list indices as strings, which is how a dotted key has them."""
    return tuple(map(str, key))


class SourceMap:
    """Maps each key of a scenario to a line of its file, or to the `--set` option that set it.

    Attributes:
        source_name: The path of the file as the user wrote it, or "scenario" for a dict.
        line_numbers: The line of each key in the file. All parts of these keys are strings.
        overridden_keys: The keys that overrides have set.
    """

    def __init__(self, source_name: str, line_numbers: Mapping[KeyPath, int]) -> None:
        self.source_name = source_name
        self.line_numbers = {
            convert_key_to_strings(key): line_number for key, line_number in line_numbers.items()
        }
        self.overridden_keys: list[KeyPath] = []

    def is_implied_by(self, key: KeyPath, assigned_key: KeyPath) -> bool:
        """Return whether `key` is absent from the file and an ancestor of `assigned_key`."""
        return key not in self.line_numbers and has_prefix(assigned_key, key)

    def format_location(self, key: KeyPath) -> str:
        """Return the override or the line that defines `key`, or else its nearest ancestor."""
        key = convert_key_to_strings(key)
        for overridden_key in self.overridden_keys:
            if has_prefix(key, overridden_key) or self.is_implied_by(key, overridden_key):
                return f"--set {format_key(overridden_key)}"
        while key and key not in self.line_numbers:
            key = key[:-1]
        return f"{self.source_name}, line {self.line_numbers[key]}" if key else self.source_name

    def build_error(self, key: KeyPath, message: str, *, code: str) -> InputError:
        """Return an error about `key`, with its location and the key before `message`."""
        dotted_key = format_key(key)
        return InputError(
            f"{self.format_location(key)}: {dotted_key}: {message}", code=code, key=dotted_key
        )
