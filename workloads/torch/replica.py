"""A replica: one instance of the user's module, into which any run's model can be loaded."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from workloads.torch import batches, modules
from workloads.torch.batch_loaders import BatchFactory
from workloads.torch.batches import TensorTree
from workloads.torch.losses import LossFunction, wrap_with_cloning


class _TensorBinding(NamedTuple):
    """A tensor, and the attribute of a submodule to which it is registered."""

    name: str
    owner: nn.Module
    attribute: str
    tensor: torch.Tensor


class PackedBuffers:
    """Copies some of a module's buffers and frozen parameters to and from one byte array.

    Attributes:
        layout: The structured dtype of the byte array, with a field for each tensor.
    """

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        tensors = modules.get_non_trainable_tensors(module)
        submodules = dict(module.named_modules())
        self._bindings: list[_TensorBinding] = []
        fields = []
        for name in names:
            owner_name, _, attribute = name.rpartition(".")
            tensor = tensors[name]
            self._bindings.append(_TensorBinding(name, submodules[owner_name], attribute, tensor))
            array = modules.to_numpy(tensor)
            fields.append((name, array.dtype, array.shape))
        self.layout = np.dtype(fields, align=True)

    def read(self) -> np.ndarray:
        """Return the tensors' current values as a new byte array."""
        packed = np.zeros(self.layout.itemsize, np.uint8)
        for name, owner, attribute, _ in self._bindings:
            packed.view(self.layout)[name] = modules.to_numpy(getattr(owner, attribute))
        return packed

    def write(self, packed: np.ndarray) -> None:
        """Copy the values in `packed` into the module."""
        for name, owner, attribute, tensor in self._bindings:
            tensor.data.copy_(torch.from_numpy(packed.view(self.layout)[name])[0])
            if getattr(owner, attribute) is not tensor:  # `forward` has rebound the attribute.
                setattr(owner, attribute, tensor)

    def unpack(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        """Return views of the values in `packed`, by tensor name."""
        return {name: packed.view(self.layout)[name][0, ...] for name, *_ in self._bindings}


class Replica:
    """A module and its loss, with the operations to load a model and read its gradient.

    Attributes:
        module: The user's module.
        call_module: Calls `module` on an input that is structured like `example_input`.
        loss: The loss function, which may modify its arguments.
        cloning_loss: The same function, applied to clones of its arguments.
        parameters: The trainable parameters, in the order of the flat model.
        mutable_buffers: The non-trainable tensors that are loaded and saved with the weights.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: LossFunction,
        example_input: TensorTree,
        mutable_buffer_names: Iterable[str] = (),
    ) -> None:
        self.module = module
        self.call_module = batches.make_caller(module, example_input)
        self.loss = loss
        self.cloning_loss = wrap_with_cloning(loss)
        self.parameters = list(modules.get_trainable_parameters(module).values())
        self.mutable_buffers = PackedBuffers(module, mutable_buffer_names)
        self._set_train_mode = modules.make_train_mode_setter(module)
        self._set_train_mode()
        self._is_training = True

    def set_training(self, is_training: bool) -> None:
        """Switch between training mode and eval mode, unless the mode is already set."""
        if is_training == self._is_training:
            return
        if is_training:
            self._set_train_mode()
        else:
            self.module.eval()
        self._is_training = is_training

    def unflatten(self, flat_tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return views of `flat_tensor` that are shaped like the parameters."""
        segments = flat_tensor.split([parameter.numel() for parameter in self.parameters])
        return [
            segment.view(parameter.shape)
            for segment, parameter in zip(segments, self.parameters, strict=True)
        ]

    def load_state(self, weights: Sequence[torch.Tensor], buffers: np.ndarray) -> None:
        """Point the parameters at `weights`, clear their gradients, and copy in `buffers`."""
        for parameter, weight in zip(self.parameters, weights, strict=True):
            parameter.data = weight
            parameter.grad = None
        self.mutable_buffers.write(buffers)

    def compute_loss(self, make_batch: BatchFactory) -> torch.Tensor:
        inputs, targets = make_batch()
        return self.loss(self.call_module(inputs), targets)

    def write_gradient(self, weights: list[torch.Tensor], l2: float) -> None:
        """Overwrite `weights` with the last backward pass's gradient plus `l2 * weights`."""
        gradients = [_get_dense_gradient(parameter) for parameter in self.parameters]
        # A single call covers all tensors, because each call may lose the GIL to another thread.
        if l2:
            torch._foreach_mul_(weights, l2)
            torch._foreach_add_(weights, gradients)
        else:
            torch._foreach_copy_(weights, gradients)

    def flatten_parameters(self) -> torch.Tensor:
        """Return the trainable parameters as a new flat tensor."""
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])

    def flatten_gradient(self) -> torch.Tensor:
        """Return the last backward pass's gradient as a new flat tensor."""
        return torch.cat(
            [_get_dense_gradient(parameter).reshape(-1) for parameter in self.parameters]
        )


def _get_dense_gradient(parameter: nn.Parameter) -> torch.Tensor:
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient
