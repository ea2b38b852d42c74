"""Operations on a module's inputs and outputs, which are tensors or pytrees of tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

# A pytree: a tensor, or nested tuples, lists and dicts. Leaves of other types pass through.
type TensorTree = torch.Tensor | Sequence[TensorTree] | Mapping[str, TensorTree]
type Batch = tuple[TensorTree, TensorTree]  # inputs or outputs, and targets
type ModuleCaller = Callable[[TensorTree], TensorTree]
type RowAxes = list[int | None]  # each output leaf's batch axis; None if it is not a tensor

IGNORE_INDEX = -100  # PyTorch's default `ignore_index`
_MAX_DESCRIBED_ITEMS = 8


def map_tensors[T](function: Callable[[torch.Tensor], torch.Tensor], tree: T) -> T:
    """Return `tree` with `function` applied to each of its tensors."""
    mapped_tree: T = tree_map_only(torch.Tensor, function, tree)
    return mapped_tree


def get_leaves(tree: object) -> list[Any]:
    leaves: list[Any] = tree_flatten(tree)[0]
    return leaves


def get_tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in get_leaves(tree) if isinstance(leaf, torch.Tensor)]


def count_bytes(tree: object) -> int:
    """Return the total size of the tensors in `tree`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in get_tensors(tree))


def format_shapes(tree: object) -> str:
    """Format the dtypes and shapes in `tree` for a message, such as `float32 (32, 1, 8, 8)`."""
    if isinstance(tree, torch.Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')} {tuple(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key}: {format_shapes(item)}" for key, item in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        return "(" + ", ".join(map(format_shapes, tree[:_MAX_DESCRIBED_ITEMS])) + ")"
    return type(tree).__name__


def make_caller(module: nn.Module, example_input: TensorTree) -> Callable[[Any], TensorTree]:
    """Return a function that calls `module` on an input structured like `example_input`.

    A tuple or dict is unpacked into arguments if it matches the signature of `forward`.
    """
    if isinstance(example_input, Mapping) and _can_bind(module, **example_input):
        return lambda x: module(**x)
    if isinstance(example_input, tuple | list) and _can_bind(module, *example_input):
        return lambda x: module(*x)
    caller: ModuleCaller = module
    return caller


def _can_bind(module: nn.Module, /, *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError, ValueError:
        return False
    return True


def find_scores(outputs: TensorTree) -> torch.Tensor | None:
    """Return the scores: `outputs` itself, its `logits` or its first item, if that is a tensor."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        scores = outputs.get("logits")
    else:
        first_item = outputs[0] if isinstance(outputs, tuple | list) and outputs else None
        scores = getattr(outputs, "logits", first_item)
    return scores if isinstance(scores, torch.Tensor) else None


def get_scores(outputs: TensorTree) -> torch.Tensor:
    """Return the scores of `outputs` that are known to have some."""
    scores = outputs if isinstance(outputs, torch.Tensor) else find_scores(outputs)
    if scores is None:
        raise TypeError(f"the outputs {format_shapes(outputs)} contain no scores")
    return scores


@contextmanager
def replace_scores(outputs: TensorTree, values: torch.Tensor) -> Iterator[None]:
    """Temporarily set the scores in `outputs`, which must have no autograd graph, to `values`."""
    scores = get_scores(outputs)
    original_values = scores.data
    original_requires_grad = scores.requires_grad
    scores.data = values
    try:
        yield
    finally:
        scores.requires_grad_(original_requires_grad)
        scores.data = original_values


def infer_row_axes(outputs: TensorTree, other_outputs: TensorTree) -> RowAxes | None:
    """Return each leaf's batch axis, from the outputs for two different batch sizes.

    Return None if some tensor's two shapes do not differ along exactly one axis.
    """
    row_axes: RowAxes = []
    for leaf, other_leaf in zip(get_leaves(outputs), get_leaves(other_outputs), strict=True):
        if not isinstance(leaf, torch.Tensor):
            row_axes.append(None)
            continue
        lengths = zip(leaf.shape, other_leaf.shape, strict=True)
        differing_axes = [axis for axis, (length, other) in enumerate(lengths) if length != other]
        if len(differing_axes) != 1:
            return None
        row_axes.append(differing_axes[0])
    return row_axes


def concat_batches(trees: Sequence[TensorTree], row_axes: RowAxes | None = None) -> TensorTree:
    """Concatenate `trees` leaf by leaf, along `row_axes` or else along axis 0.

    A leaf that is not a tensor is taken from the first tree.
    """
    if len(trees) == 1:
        return trees[0]
    first_leaves, structure = tree_flatten(trees[0])
    leaf_groups = zip(*map(get_leaves, trees), strict=True)
    leaves = [
        torch.cat(group, axis) if isinstance(group[0], torch.Tensor) else group[0]
        for group, axis in zip(leaf_groups, row_axes or [0] * len(first_leaves), strict=True)
    ]
    return tree_unflatten(leaves, structure)


def count_loss_terms(targets: TensorTree, row_count: int) -> int:
    """Return the denominator of a mean loss: the non-ignored targets, or else `row_count`."""
    if isinstance(targets, torch.Tensor) and targets.dtype.is_signed:
        return int((targets != IGNORE_INDEX).sum())
    return row_count
