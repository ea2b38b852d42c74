"""Traversal of a validated config."""

from collections.abc import Iterable, Iterator

from des.scenario.yaml_io import KeyPath
from workloads.common.config_base import BaseConfig


def iter_config_values(node: object, key: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield `(key, value)` for `node` and each non-scalar value below it, in pre-order.

    The traversal descends into the fields of configs, and into dicts and lists. It skips numbers,
    strings and None, of which a config may have millions.
    """
    yield key, node
    for name, child in _get_children(node):
        if not isinstance(child, int | float | str | None):
            yield from iter_config_values(child, (*key, name))


def _get_children(node: object) -> Iterable[tuple[str | int, object]]:
    if isinstance(node, BaseConfig):
        return [(name, getattr(node, name)) for name in type(node).model_fields]
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list):
        return enumerate(node)
    return ()
