"""Construction and static validation of the user's module, and access to its tensors."""

import copy
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from workloads.common.array_fingerprint import ArrayFingerprint, compute_array_fingerprint
from workloads.common.errors import InputError
from workloads.torch import batches
from workloads.torch.batches import Batch
from workloads.torch.config import FactoryPlugin
from workloads.torch.rng_state import GlobalRngs

# The base class of batch norm and instance norm of every dimension, which has no public name.
_NORM_BASE_CLASS = nn.BatchNorm1d.__mro__[2]
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def make_model_error(message: str, *, code: str) -> InputError:
    """Return an error about the scenario key `workload.model`."""
    return InputError(message, code=code, key="workload.model")


def make_weight_mutation_error(description: str) -> InputError:
    """Return the error for a module that modifies its own weights, as in `description`."""
    return make_model_error(
        f"{description}, but a worker sends only a gradient, so the change would be lost; compute "
        "the constrained or initialized weight from the parameter instead, as "
        "torch.nn.utils.parametrize does",
        code="weight_mutation",
    )


def create_modules(factory: FactoryPlugin, dtype: str, seed: int, count: int) -> list[nn.Module]:
    """Create `count` identical modules on the CPU. Call this inside `GlobalRngs.fork_rng`.

    Each comes from its own call of `factory`, because the hooks and closures of a copy would still
    refer to the original.
    """
    if isinstance(factory.target, nn.Module):
        raise make_model_error(
            f"{factory.name} is a module instance; name its class, or a function that creates it",
            code="invalid_plugin",
        )
    # It takes two modules to detect state that they share.
    modules = [_call_factory(factory, seed) for _ in range(max(count, 2))]
    has_shared_state = bool(_get_state_ids(modules[0]) & _get_state_ids(modules[1]))
    modules = modules[:count]
    if has_shared_state:  # It belongs to the user's program, and must not be modified.
        modules = [copy.deepcopy(module) for module in modules]
    _reject_unsupported_parameters(modules[0])
    for module in modules:
        _prepare_for_training(module, dtype)
    return modules


def _call_factory(factory: FactoryPlugin, seed: int) -> nn.Module:
    GlobalRngs().seed(seed)
    module = factory.create_instance()
    if not isinstance(module, nn.Module):
        raise make_model_error(
            f"{factory.name} must return a torch.nn.Module, got {type(module).__name__}",
            code="invalid_plugin",
        )
    return module


def _get_state_ids(module: nn.Module) -> set[int]:
    """Return the ids of the parameters, and of the submodules that have parameters or buffers."""
    stateful_layers = (
        layer for layer in module.modules() if [*layer.parameters(), *layer.buffers()]
    )
    return set(map(id, chain(stateful_layers, module.parameters())))


def _reject_unsupported_parameters(module: nn.Module) -> None:
    """Reject complex parameters, aliased parameters, and embeddings with `max_norm`."""
    names_by_address: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        if is_lazy(parameter) or not parameter.numel():
            continue
        if parameter.is_complex():
            raise make_model_error(
                f"the parameter `{name}` is complex, but models are real vectors; store it as "
                "real pairs, and use torch.view_as_complex in `forward`",
                code="complex_parameter",
            )
        first_name = names_by_address.setdefault(parameter.data_ptr(), name)
        if first_name != name:
            raise make_model_error(
                f"the parameters `{first_name}` and `{name}` share memory, but would be trained "
                "separately; tie them as one parameter, as in `head.weight = embedding.weight`",
                code="aliased_parameters",
            )
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm:
            label = f"`{name}`" if name else "the embedding"
            raise make_weight_mutation_error(f"`max_norm` makes {label} modify its own weights")


def _prepare_for_training(module: nn.Module, dtype: str) -> None:
    for parameter in convert_module(module, dtype).parameters():
        if not is_lazy(parameter):
            parameter.data = parameter.data.contiguous()
    # An overridden `train` may freeze parameters, which must happen before they are listed.
    set_train_mode = make_train_mode_setter(module)
    set_train_mode()


def convert_module(module: nn.Module, dtype: str) -> nn.Module:
    """Move `module` to the CPU and convert its floats to `dtype`, in place, and return it."""
    # `module.to(dtype)` would also make complex buffers real.
    return module.cpu().double() if dtype == "float64" else module.cpu().float()


def make_train_mode_setter(module: nn.Module) -> Callable[[], None]:
    """Return a function like `module.train` that skips the layers currently in eval mode.

    If `module` itself is in eval mode, as a pretrained one often is, no layer is skipped.
    """
    eval_mode_layers = []
    if module.training:
        eval_mode_layers = [layer for layer in module.modules() if not layer.training]

    def set_train_mode() -> None:
        module.train()
        for layer in eval_mode_layers:
            layer.training = False

    return set_train_mode


def has_lazy_layers(module: nn.Module) -> bool:
    return any(map(is_lazy, chain(module.parameters(), module.buffers())))


def materialize_lazy_layers(module: nn.Module, make_batch: Callable[[], Batch], seed: int) -> None:
    """Run forward passes that give the lazy layers their shapes and initial weights."""
    original_modes = [(layer, layer.training) for layer in module.modules()]
    GlobalRngs().seed(seed + 1)
    for is_training in (False, True):  # Some layers are called only in training mode.
        if has_lazy_layers(module):
            with torch.no_grad():
                module.train(is_training)
                inputs, _ = make_batch()
                batches.make_caller(module, inputs)(inputs)
    for layer, was_training in original_modes:
        layer.training = was_training
    if has_lazy_layers(module):
        raise make_model_error(
            "the model has a lazy layer that `forward` never calls; remove it",
            code="unused_lazy_layer",
        )


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


def get_non_trainable_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the frozen parameters and the buffers of `module`, by name."""
    frozen = {
        name: tensor for name, tensor in module.named_parameters() if not tensor.requires_grad
    }
    return frozen | dict(module.named_buffers())


def get_norm_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the normalization layers that track running statistics, by name."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _NORM_BASE_CLASS) and layer.track_running_stats
    }


def get_statistics_names(norm_layer_names: Iterable[str]) -> list[str]:
    """Return the qualified names of the running-statistics buffers of `norm_layer_names`."""
    return [
        f"{layer_name}.{buffer_name}".lstrip(".")
        for layer_name in norm_layer_names
        for buffer_name in _RUNNING_STATISTICS
    ]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a dense copy of `tensor`. Sharing memory with NumPy would make it non-resizable."""
    array: np.ndarray = tensor.detach().to_dense().to("cpu", copy=True).numpy()
    return array


def compute_fingerprints(module: nn.Module) -> tuple[ArrayFingerprint, ...]:
    """Return a fingerprint of each parameter and buffer of `module`."""
    tensors = chain(module.parameters(), module.buffers())
    return tuple(compute_array_fingerprint(to_numpy(tensor)) for tensor in tensors)
