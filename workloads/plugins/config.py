"""Plug-ins: classes and functions that a scenario names as `file.py:Name` or `module:Name`."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, get_args, get_type_hints

from pydantic import ConfigDict, Field, PrivateAttr, create_model, model_serializer, model_validator

from workloads.common.config_base import (
    BaseConfig,
    make_unknown_key_error,
    make_unknown_kind_error,
)
from workloads.common.errors import InputError, format_name_suggestion
from workloads.plugins import option_files
from workloads.plugins.dependencies import PluginDependencies
from workloads.plugins.loading import (
    PluginTarget,
    ResolvedPlugin,
    resolve_plugin,
    scan_dependencies,
)
from workloads.plugins.option_files import OptionFile, OutputPath
from workloads.plugins.plugin_source import SourceFile
from workloads.plugins.value_checksum import compute_shallow_checksum

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_DIRECTORY_OPTIONS = ("path", "test_path")  # Any other option may name a directory for output.


class _PluginOptions(BaseConfig):
    model_config = ConfigDict(arbitrary_types_allowed=True)


@cache
def build_options_model(target: PluginTarget, call_argument_count: int = 0) -> type[BaseConfig]:
    """Build a config class that validates the parameters of `target` against their annotations.

    The first `call_argument_count` parameters of a function are passed on each call, such as a
    loss's outputs and targets, and are not options. All parameters of a class are options.
    """
    is_class = inspect.isclass(target)
    annotations = _get_annotations(target.__init__ if is_class else target)
    fields: dict[str, Any] = {}
    for index, (name, parameter) in enumerate(inspect.signature(target).parameters.items()):
        is_call_argument = not is_class and index < call_argument_count
        if is_call_argument or parameter.kind in _VARIADIC_KINDS:
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        # The alias lets an option have the name of a `BaseModel` method, such as `copy`.
        fields[f"option_{index}"] = (annotations.get(name, Any), Field(default, alias=name))
    return create_model(getattr(target, "__name__", "Options"), __base__=_PluginOptions, **fields)


def _get_annotations(function: object) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except NameError, TypeError:  # a name exists only under TYPE_CHECKING, or it is not a function
        return {}


def _has_variadic_keywords(target: PluginTarget) -> bool:
    parameters = inspect.signature(target).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_json(value: object) -> bool:
    """Return whether JSON represents `value` exactly, apart from writing a tuple as a list."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list or type(value) is tuple:
        return all(map(_is_json, value))
    return type(value) in (bool, int, float, str, type(None))


class PluginConfig(BaseConfig):
    """A class or function selected by `kind`, whose parameters are further keys: its options.

    Attributes:
        builtin_kinds: The targets that `kind` may name without a file or module.
        required_methods: The methods that a user's class must have.
        overridable_fields: Fields whose key goes to the target if it has a parameter of that name.
        call_argument_count: The leading parameters of a function that are not options.
        accepts_any_option: Whether unknown keys go to a target that takes `**kwargs`.
        counts_directories: Whether the contents of a directory under `path` are part of run ids.
    """

    model_config = ConfigDict(extra="allow")
    builtin_kinds: ClassVar[dict[str, Any]] = {}
    required_methods: ClassVar[tuple[str, ...]] = ()
    overridable_fields: ClassVar[tuple[str, ...]] = ()
    call_argument_count: ClassVar[int] = 0
    accepts_any_option: ClassVar[bool] = False
    counts_directories: ClassVar[bool] = True

    kind: str
    # A target from a file is stored as its source, because another process cannot import it.
    _origin: SourceFile | PluginTarget = PrivateAttr()
    _options: dict[str, Any] = PrivateAttr({})
    _checksum: str | None = PrivateAttr(None)
    _script_checksum: str | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _load_plugin(
        cls, value: object, validate: Callable[[object], PluginConfig]
    ) -> PluginConfig:
        """Resolve `kind`, and validate each other key as a field or as an option of the target."""
        if isinstance(value, str):
            value = {"kind": value}
        if not (isinstance(value, Mapping) and isinstance(value.get("kind"), str)):
            return validate(value)
        plugin = cls._resolve_kind(value["kind"])
        options_model = build_options_model(plugin.target, cls.call_argument_count)
        field_names_by_option = {
            str(field.alias): name for name, field in options_model.model_fields.items()
        }

        known_keys = [*cls.model_fields, *field_names_by_option]
        extra_options = {key: item for key, item in value.items() if key not in known_keys}
        if extra_options and not (cls.accepts_any_option and _has_variadic_keywords(plugin.target)):
            raise make_unknown_key_error(next(iter(extra_options)), known_keys)

        reserved_keys = cls.model_fields.keys() - set(cls.overridable_fields)
        option_keys = field_names_by_option.keys() - reserved_keys
        raw_options = {key: item for key, item in value.items() if key in option_keys}
        raw_fields = {key: item for key, item in value.items() if key not in option_keys}
        self = validate(cls.apply_defaults(plugin.target, raw_fields))
        validated_options = options_model.model_validate(raw_options)

        self.__pydantic_extra__ = raw_options | extra_options
        self._options = {
            option: getattr(validated_options, name)
            for option, name in field_names_by_option.items()
        } | extra_options
        self._origin = plugin.source or plugin.target
        self._checksum = plugin.checksum
        if plugin.dependencies and not plugin.checksum:
            self._script_checksum = plugin.dependencies.comparable_checksum
        return self

    @classmethod
    def _resolve_kind(cls, kind: str) -> ResolvedPlugin:
        """Return the built-in or imported target that `kind` names."""
        if kind in cls.builtin_kinds:
            return ResolvedPlugin(cls.builtin_kinds[kind])
        location, _, name = kind.rpartition(":")
        if not location:
            if cls.builtin_kinds:
                raise make_unknown_kind_error(kind, format_name_suggestion(kind, cls.builtin_kinds))
            raise make_unknown_kind_error(kind, "write my_file.py:Name")
        plugin = resolve_plugin(kind)
        for method in cls.required_methods:
            if not hasattr(plugin.target, method):
                raise InputError(
                    f"{name} needs a method `{method}`", code="missing_method", key="kind"
                )
        return plugin

    @classmethod
    def apply_defaults(cls, target: PluginTarget, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the raw `fields` with any defaults that depend on `target` added."""
        return fields

    # It has no return annotation, which pydantic would take as the serialization schema.
    @model_serializer(mode="wrap")
    def _serialize(self, dump: Callable[[PluginConfig], dict[str, Any]]):  # type: ignore[no-untyped-def]
        """Serialize, replacing each overridden field with the option's raw value, if it has one."""
        overridden_keys = self._options.keys() & set(self.overridable_fields)
        fields = {key: value for key, value in dump(self).items() if key not in overridden_keys}
        raw_options = self.model_extra or {}
        return fields | {key: value for key, value in raw_options.items() if key in overridden_keys}

    @property
    def name(self) -> str:
        """`kind` without its file or module."""
        return self.kind.rpartition(":")[2]

    @property
    def target(self) -> Any:  # noqa: ANN401 (each subclass requires a different interface)
        """The class or function that `kind` names."""
        if isinstance(self._origin, SourceFile):
            return getattr(self._origin.load(), self.name)
        return self._origin

    @property
    def source_file(self) -> SourceFile | None:
        """The file that `kind` names, if it names one."""
        return self._origin if isinstance(self._origin, SourceFile) else None

    @property
    def checksum(self) -> str | None:
        """The checksum of the target's source, or in a script of its code and what that reads."""
        return self._checksum or self._script_checksum

    @property
    def is_built_in(self) -> bool:
        return self.kind in self.builtin_kinds

    @property
    def options(self) -> dict[str, Any]:
        """All options, including those at their defaults."""
        if not option_files.relocated_paths:
            return self._options
        return {
            key: option_files.map_leaves(value, option_files.relocate_path)
            for key, value in self._options.items()
        }

    @property
    def non_default_options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        fields = build_options_model(self.target).model_fields.values()
        defaults = {field.alias: field.default for field in fields}
        return {key: value for key, value in self._options.items() if value != defaults[key]}

    def create_instance(self) -> Any:  # noqa: ANN401 (whatever the user's code returns)
        """Call the target with a deep copy of the options, so that runs share no mutable state."""
        return self.target(**copy.deepcopy(self.options))

    def get_fingerprint(self) -> dict[str, Any]:
        """Also hash a user's code, and the options that name a file or are not at their default.

        The defaults are among the plug-in's dependencies, which a study adds.
        """
        if self.is_built_in:
            return {"kind": self.name, **self.non_default_options}
        fields = build_options_model(self.target, self.call_argument_count).model_fields.values()
        defaults = {field.alias: field.default for field in fields}
        options = {}
        for key, value in self._options.items():
            files = self._list_files_of_option(key)
            encoded = _encode_option(value, files)
            is_default = key not in (self.model_extra or {}) or (
                _is_json(defaults.get(key, ...)) and repr(encoded) == repr(defaults[key])
            )
            if files or not is_default:
                options[key] = encoded if _is_json(encoded) else compute_shallow_checksum(encoded)
        return {"kind": self.name, "code": self._checksum, "options": options}

    def list_option_files(self) -> list[OptionFile]:
        """Return the existing input files that the options name, with their current checksums."""
        return [file for key in self._options for file in self._list_files_of_option(key)]

    def _list_files_of_option(self, key: str) -> list[OptionFile]:
        fields = build_options_model(self.target, self.call_argument_count).model_fields.values()
        annotation = next((field.annotation for field in fields if field.alias == key), None)
        if OutputPath in (annotation, *get_args(annotation)):
            return []
        is_directory_input = self.counts_directories and key in _DIRECTORY_OPTIONS
        exists = os.path.exists if is_directory_input else os.path.isfile
        return [
            OptionFile(key, str(leaf), option_files.compute_path_checksum(str(leaf)))
            for leaf in option_files.list_leaves(self._options[key])
            if isinstance(leaf, str | Path) and exists(os.path.expanduser(leaf))
        ]

    @property
    def dependency_key(self) -> tuple[object, ...]:
        """A value that is equal for plug-ins whose `scan_dependencies` results are."""
        checksum = compute_shallow_checksum(self._get_scanned_options())
        return self.kind, checksum.partition(" ")[0]  # without the random part, if it has one

    def scan_dependencies(self) -> PluginDependencies:
        """Return what the target reads besides its options, as of now."""
        if self.source_file:
            self.source_file.register_imports()
        options = self._get_scanned_options()
        return scan_dependencies(self.kind, self.target, self.source_file, options)

    def _get_scanned_options(self) -> dict[str, object]:
        """Return the strings and objects in the options that are written in the scenario."""
        return {
            f"{key}[{index}]": leaf
            for key in sorted(self._options.keys() & (self.model_extra or {}).keys())
            for index, leaf in enumerate(option_files.list_leaves(self._options[key]))
            if not isinstance(leaf, int | float | Path | None)
        }


def _encode_option(value: object, files: list[OptionFile]) -> object:
    """Return `value` with each path replaced by its file's checksum, or else by a string."""
    checksums = {file.path: file.checksum for file in files}

    def encode_leaf(leaf: object) -> object:
        if not isinstance(leaf, str | Path):
            return leaf
        if str(leaf) in checksums:
            return {"contents": checksums[str(leaf)]}
        return str(leaf) if isinstance(leaf, Path) else leaf

    return option_files.map_leaves(value, encode_leaf)
