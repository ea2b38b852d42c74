"""YAML 1.2 parsing that records the line number of each key, and YAML serialization."""

import io
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from des.scenario.yaml_characters import SYNTAX_ERROR_TYPES, normalize_characters
from workloads.common.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
# Counted with aliases expanded. A file of MAX_CHARACTERS without aliases has fewer values.
MAX_VALUES = 600_000

# The mapping keys and list indices that lead from the root of a document to a value.
KeyPath = tuple[str | int, ...]

_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_TAG = f"{_TAG_PREFIX}merge"
_STRING_TAGS = {_TAG_PREFIX + name for name in ("str", "timestamp", "value", "merge")}
_CONSTRUCTED_TAGS = {_TAG_PREFIX + name for name in ("int", "float", "bool", "null")}
_TAGS_BY_NODE_TYPE = {
    ScalarNode: _STRING_TAGS | _CONSTRUCTED_TAGS,
    SequenceNode: {f"{_TAG_PREFIX}seq"},
    MappingNode: {f"{_TAG_PREFIX}map"},
}
_DEPTH_MESSAGE = f"nesting exceeds the limit of {MAX_DEPTH} levels"
_LINE_WIDTH = 100
_UNLIMITED_LINE_WIDTH = 10**6


def read_yaml_text(path: Path) -> str:
    """Return the text of the UTF-8 file at `path`, without a byte order mark."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", code="unreadable_file") from None
    except UnicodeDecodeError:
        message = f"{path} is not UTF-8 text; save it as UTF-8"
        raise InputError(message, code="invalid_encoding") from None
    if len(text) > MAX_CHARACTERS:
        message = f"{path}: the scenario exceeds the limit of {MAX_CHARACTERS:,} characters"
        raise InputError(message, code="limit_exceeded")
    return text


def parse_yaml(text: str, source_name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the document in `text` as dicts, lists and scalars, and the line number of each key.

    Aliases are expanded into independent copies. Error messages start with `source_name`.
    """
    return _YamlParser(source_name).parse(normalize_characters(text, source_name))


def dump_yaml(data: object, *, one_line: bool = False) -> str:
    """Serialize `data` without aliases, preserving the order of its keys."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True if one_line else None
    yaml.width = _UNLIMITED_LINE_WIDTH if one_line else _LINE_WIDTH
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    stream = io.StringIO()
    yaml.dump(data, stream)
    text = stream.getvalue()
    return text.removesuffix("...\n").strip() if one_line else text


def _get_line_number(node: Node) -> int:
    return int(node.start_mark.line) + 1


class _YamlParser:
    """Converts ruamel's node graph of one document to built-in types, within the limits."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH + 1
        self._line_numbers: dict[KeyPath, int] = {}
        self._value_counts: dict[int, int] = {}  # by id(node)

    def parse(self, text: str) -> tuple[object, dict[KeyPath, int]]:
        try:
            with warnings.catch_warnings(action="ignore"):  # redefining an anchor is valid YAML
                root = self._yaml.compose(text)
        except MaxDepthExceededError:
            message = f"{self._source_name}: {_DEPTH_MESSAGE}"
            raise InputError(message, code="limit_exceeded") from None
        except SYNTAX_ERROR_TYPES as error:
            raise self._convert_syntax_error(error, text) from None
        if root is None:
            return None, {}
        self._count_values(root, 0)
        return self._build_value(root, ()), self._line_numbers

    def _convert_syntax_error(self, error: Exception, text: str) -> InputError:
        if isinstance(error, ReaderError):
            line_number = text.count("\n", 0, error.position) + 1
            message = f"the control character U+{error.character:04X} is not allowed; delete it"
            location = f"{self._source_name}, line {line_number}"
            return InputError(f"{location}: {message}", code="invalid_yaml")
        mark = getattr(error, "problem_mark", None)
        location = f"{self._source_name}, line {mark.line + 1}" if mark else self._source_name
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if mark and text.startswith("\t", mark.index):
            message = f"{location}: not valid YAML: indent with spaces, not tabs"
            return InputError(message, code="tab_indentation")
        context_mark = getattr(error, "context_mark", None)
        if mark and context_mark and context_mark.line != mark.line:  # as for an unclosed bracket
            problem = (
                f"{getattr(error, 'context', '')} from line {context_mark.line + 1}, {problem}"
            )
        return InputError(f"{location}: not valid YAML: {problem}", code="invalid_yaml")

    def _build_error(self, node: Node, message: str, *, code: str) -> InputError:
        location = f"{self._source_name}, line {_get_line_number(node)}"
        return InputError(f"{location}: {message}", code=code)

    def _validate_tag(self, node: Node) -> None:
        if node.tag not in _TAGS_BY_NODE_TYPE[type(node)]:
            message = (
                f"the tag {str(node.tag).replace(_TAG_PREFIX, '!!')} is not supported in a scenario"
            )
            raise self._build_error(node, message, code="invalid_yaml")

    def _count_values(self, node: Node, depth: int) -> int:
        """Return the size of `node` with aliases expanded, without expanding them.

        This rejects a "billion laughs" document before it takes any memory. It also validates tags.
        """
        self._validate_tag(node)
        if depth > MAX_DEPTH:
            raise self._build_error(node, _DEPTH_MESSAGE, code="limit_exceeded")
        if isinstance(node, ScalarNode):
            return 1
        if id(node) not in self._value_counts:
            is_mapping = isinstance(node, MappingNode)
            children = [value for _, value in node.value] if is_mapping else node.value
            descendant_count = sum(self._count_values(child, depth + 1) for child in children)
            self._value_counts[id(node)] = 1 + descendant_count
        value_count = self._value_counts[id(node)]
        if value_count > MAX_VALUES:
            message = f"aliases expand to more than the limit of {MAX_VALUES:,} values"
            raise self._build_error(node, message, code="limit_exceeded")
        return value_count

    def _build_value(self, node: Node, key: KeyPath) -> object:
        """Return the value of `node`, and record the line numbers at and below `key`."""
        if len(key) > MAX_DEPTH:
            raise self._build_error(node, _DEPTH_MESSAGE, code="limit_exceeded")
        self._line_numbers.setdefault(key, _get_line_number(node))
        if isinstance(node, SequenceNode):
            return [self._build_value(item, (*key, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, MappingNode):
            return self._build_scalar(node)
        entries = self._collect_entries(node)
        for name, (key_node, _) in entries.items():
            self._line_numbers[(*key, name)] = _get_line_number(key_node)
        return {
            name: self._build_value(value_node, (*key, name))
            for name, (_, value_node) in entries.items()
        }

    def _collect_entries(self, node: Node, merge_depth: int = 0) -> dict[str, tuple[Node, Node]]:
        """Return the key node and value node of each entry of a mapping, with `<<` resolved."""
        if not isinstance(node, MappingNode) or merge_depth > MAX_DEPTH:
            message = f"`<<` must merge mappings, nested at most {MAX_DEPTH} levels deep"
            raise self._build_error(node, message, code="invalid_yaml")
        merged_entries: dict[str, tuple[Node, Node]] = {}
        explicit_entries: dict[str, tuple[Node, Node]] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                message = "a key must be a scalar, not a list or a mapping"
                raise self._build_error(key_node, message, code="invalid_yaml")
            self._validate_tag(key_node)
            name = key_node.value
            if key_node.tag == _MERGE_TAG:
                sources = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                for source in sources:
                    merged_entries = self._collect_entries(source, merge_depth + 1) | merged_entries
            elif name in explicit_entries:
                first_line = _get_line_number(explicit_entries[name][0])
                message = f"duplicate key {name!r} (first defined on line {first_line})"
                raise self._build_error(key_node, message, code="duplicate_key")
            else:
                explicit_entries[name] = (key_node, value_node)
        return merged_entries | explicit_entries

    def _build_scalar(self, node: Node) -> object:
        if node.tag in _STRING_TAGS:
            return node.value
        try:
            return self._yaml.constructor.construct_object(node)
        except ValueError, LookupError:
            message = f"cannot parse the value {node.value[:60]!r}"
            raise self._build_error(node, message, code="invalid_yaml") from None
