"""Introspection of a module's attributes, and of its forward and backward passes."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType

import torch

from workloads.torch.batch_loaders import BatchFactory
from workloads.torch.replica import Replica

_MAX_INSPECTED_ITEMS = 8  # of a list or tuple attribute
_LOSS_NAME = "<loss>"  # It is no identifier, so that it differs from the name of a submodule.


def get_attribute_owners(replica: Replica) -> dict[str, object]:
    """Return the objects that may hold state, by name: each submodule of the model and the loss."""
    owners: dict[str, object] = dict(replica.module.named_modules())
    if isinstance(replica.loss, torch.nn.Module):
        owners |= replica.loss.named_modules(prefix=_LOSS_NAME)
    elif hasattr(replica.loss, "__dict__"):
        owners[_LOSS_NAME] = replica.loss
    return owners


def _iter_attributes(replica: Replica) -> Iterator[tuple[str, object]]:
    """Yield the qualified name and value of each attribute that is not registered with PyTorch."""
    for owner_name, owner in get_attribute_owners(replica).items():
        for name, value in vars(owner).items():
            yield f"{owner_name}.{name}".lstrip("."), value


def get_numeric_attributes(replica: Replica) -> dict[str, float]:
    """Return the attributes that are Python numbers, such as step counters, by qualified name."""
    return {
        name: value
        for name, value in _iter_attributes(replica)
        if type(value) is int or type(value) is float or type(value) is bool
    }


def find_unregistered_tensor(replica: Replica) -> str | None:
    """Return the name of an attribute with a tensor that is neither a parameter nor a buffer."""
    for name, value in _iter_attributes(replica):
        items = value[:_MAX_INSPECTED_ITEMS] if isinstance(value, tuple | list) else [value]
        if any(type(item) is torch.Tensor for item in items):
            return name
    return None


def trace_backward(loss: torch.Tensor) -> set[CodeType]:
    """Run `loss.backward()`, and return the code of each Python function that it called."""
    called_code = set()

    def record_call(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            called_code.add(frame.f_code)

    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        loss.backward()
    finally:
        sys.setprofile(previous_profiler)
    return called_code


def count_operations(loss: torch.Tensor) -> int:
    """Return the number of nodes in the autograd graph of `loss`."""
    visited = set()
    stack = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [next_node for next_node, _ in node.next_functions]
    return len(visited)


def measure_activation_bytes(replica: Replica, make_batch: BatchFactory) -> int:
    """Return the memory that a forward pass saves for the backward pass, excluding parameters."""
    parameters = replica.module.parameters()
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    bytes_by_address: dict[int, int] = {}

    def record_saved_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_sparse:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in parameter_addresses:
                bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    # The transforms of torch.func raise RuntimeError under these hooks.
    with (
        suppress(RuntimeError),
        torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor),
    ):
        replica.compute_loss(make_batch)
    return sum(bytes_by_address.values())
