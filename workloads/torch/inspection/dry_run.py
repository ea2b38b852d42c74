"""A dry run of a few training steps, which finds the state that a module's gradients depend on.

A simulation reloads the weights and buffers before every gradient, whereas a plain training loop
keeps the whole module. The dry run records a plain loop, and checks that replaying its steps on a
replica reproduces its gradients.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch

from workloads.common.errors import InputError
from workloads.torch import batches, modules
from workloads.torch.batch_loaders import BatchFactory
from workloads.torch.inspection import probes
from workloads.torch.replica import PackedBuffers, Replica
from workloads.torch.rng_state import GlobalRngs, RngUseDetector

# The cost model of one gradient. The Python overhead of an operation is expressed in flops too.
OVERHEAD_FLOPS_PER_OPERATION = 5e5
_FLOPS_PER_PARAMETER_AND_ROW = 6.0
_FLOPS_PER_ACTIVATION_BYTE = 30

# Buffers up to this total size are cheap enough to send with the model even if they seem constant.
_MAX_SPECULATIVE_BUFFER_BYTES = 2**18
_RELATIVE_STEP_LENGTH = 0.01  # of the weights' norm
_GRADIENT_TOLERANCE = 1e-4  # relative to the gradient's norm
_COUNTER_EXTRAPOLATION_FACTOR = 10**6
_CONSTRAINT_PROBE_SCALE = 100
_INTERLEAVING_POINT_COUNT = 4  # besides the first and the last submodule


class TrainingProperties(NamedTuple):
    """What a dry run found. Its tensor names are those of buffers and frozen parameters.

    Attributes:
        mutable_buffer_names: The tensors that are sent with the weights.
        changed_tensor_names: Those of them that the dry run actually changed.
        constant_tensor_names: The tensors that training is expected never to change.
        recalibrated_norm_names: The layers whose running statistics each evaluation measures,
            instead of their being sent with the weights.
        uses_rng: Whether a training step uses any global RNG.
        uses_non_torch_rng: Whether it uses NumPy's or Python's.
        has_python_backward: Whether the backward pass runs Python code.
        is_thread_safe: Whether replicas can run concurrently without affecting each other.
        parameter_count: The number of trainable weights.
        operation_count: The number of autograd operations in one gradient.
        activation_bytes: The memory that a mini-batch saves for its backward pass.
    """

    mutable_buffer_names: list[str]
    changed_tensor_names: list[str]
    constant_tensor_names: list[str]
    recalibrated_norm_names: list[str]
    uses_rng: bool
    uses_non_torch_rng: bool
    has_python_backward: bool
    is_thread_safe: bool
    parameter_count: int
    operation_count: int
    activation_bytes: float

    @property
    def may_use_rng_in_backward(self) -> bool:
        """True under gradient checkpointing, for example, which rewinds the RNGs to recompute."""
        return self.uses_rng and self.has_python_backward

    def estimate_flops(self, batch_size: int) -> float:
        """Estimate the cost of one gradient, including PyTorch's overhead."""
        return (
            OVERHEAD_FLOPS_PER_OPERATION * self.operation_count
            + _FLOPS_PER_PARAMETER_AND_ROW * self.parameter_count * batch_size
            + _FLOPS_PER_ACTIVATION_BYTE * self.activation_bytes
        )


class _RecordedStep(NamedTuple):
    """One step of the reference loop."""

    seed: int
    make_batch: BatchFactory
    weights: list[torch.Tensor]  # before the step
    gradient: torch.Tensor


class DryRun:
    """Trains `reference` in a plain loop on `step_batches`, and replays the steps on `replica`.

    The two must be identically initialized. The dry run leaves both in an arbitrary state.
    """

    def __init__(
        self, reference: Replica, replica: Replica, step_batches: Sequence[BatchFactory]
    ) -> None:
        self._reference = reference
        self._replica = replica
        self._rngs = GlobalRngs()
        tensors = modules.get_non_trainable_tensors(reference.module)
        self._initial_tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self._initial_numbers = probes.get_numeric_attributes(reference)
        self._uses_torch_rng = False
        self._uses_non_torch_rng = False
        self._has_python_backward = False
        self._operation_count = 0
        self._steps = [
            self._record_step(seed, make_batch) for seed, make_batch in enumerate(step_batches)
        ]

    def infer_properties(self) -> TrainingProperties:
        """Return the module's properties, or raise `InputError` if it cannot be simulated."""
        norm_layers = modules.get_norm_layers(self._reference.module)
        norm_names = [name for name, layer in norm_layers.items() if layer.training]
        all_changed_names, unchanged_names = self._partition_tensors()
        statistics_names = modules.get_statistics_names(norm_names)
        changed_names = [name for name in all_changed_names if name not in statistics_names]
        mutable_names = self._select_mutable_buffers(changed_names, unchanged_names)
        if not self._can_replay_all_steps(mutable_names):
            # Some normalization layers read their running statistics in training mode too.
            norm_names = []
            changed_names = all_changed_names
            mutable_names = self._select_mutable_buffers(changed_names, unchanged_names)
            if not self._can_replay_all_steps(mutable_names):
                raise self._diagnose_replay_failure()
        self._reject_step_counters(mutable_names)
        with self._interleave_reference_passes():
            is_thread_safe = self._can_replay_first_step(mutable_names)
        activation_bytes = probes.measure_activation_bytes(
            self._reference, self._steps[0].make_batch
        )
        self._reject_weight_constraints()
        return TrainingProperties(
            mutable_buffer_names=mutable_names,
            changed_tensor_names=changed_names,
            constant_tensor_names=[name for name in unchanged_names if name not in mutable_names],
            recalibrated_norm_names=norm_names,
            uses_rng=self._uses_torch_rng or self._uses_non_torch_rng,
            uses_non_torch_rng=self._uses_non_torch_rng,
            has_python_backward=self._has_python_backward,
            is_thread_safe=is_thread_safe,
            parameter_count=len(self._steps[0].gradient),
            operation_count=self._operation_count,
            activation_bytes=activation_bytes,
        )

    def _record_step(self, seed: int, make_batch: BatchFactory) -> _RecordedStep:
        """Take one step of normalized gradient descent on the reference module."""
        reference = self._reference
        weights = [parameter.detach().clone() for parameter in reference.parameters]
        detector = RngUseDetector(self._rngs, seed)
        loss = reference.compute_loss(make_batch)
        _validate_loss(loss)
        self._operation_count = probes.count_operations(loss)
        # Every backward pass calls some of PyTorch's own Python functions.
        baseline_calls = probes.trace_backward(torch.ones((), requires_grad=True))
        self._has_python_backward |= bool(probes.trace_backward(loss) - baseline_calls)
        self._uses_non_torch_rng |= detector.has_used_non_torch_rng()
        self._uses_torch_rng |= detector.has_used_torch_rng()
        self._reject_modified_parameters(weights)

        gradient = reference.flatten_gradient()
        weight_norm = float(torch.stack([weight.norm() for weight in weights]).norm())
        step_length = _RELATIVE_STEP_LENGTH * max(weight_norm, 1.0)
        update = (gradient * (step_length / gradient.norm())).nan_to_num(0, 0, 0)
        for parameter, delta in zip(reference.parameters, reference.unflatten(update), strict=True):
            parameter.data.sub_(delta)
            parameter.grad = None
        return _RecordedStep(seed, make_batch, weights, gradient)

    def _reject_modified_parameters(self, expected_weights: Sequence[torch.Tensor]) -> None:
        """Raise if `forward` has changed the set of trainable parameters, or their values."""
        parameters = modules.get_trainable_parameters(self._reference.module)
        if list(map(id, parameters.values())) != list(map(id, self._reference.parameters)):
            raise modules.make_model_error(
                "`forward` creates or freezes parameters, but the model's size must be fixed; "
                "do that in `__init__`, or use a lazy layer",
                code="dynamic_parameters",
            )
        for (name, parameter), expected in zip(parameters.items(), expected_weights, strict=True):
            if not _is_equal(parameter, expected):
                raise modules.make_weight_mutation_error(f"`forward` modifies `{name}`")

    def _partition_tensors(self) -> tuple[list[str], list[str]]:
        """Return the names of the changed and of the unchanged non-trainable tensors.

        A tensor whose shape has changed is assumed to be a cache, and is in neither list.
        """
        # Include the changes that an evaluation would make.
        self._reference.set_training(False)
        with torch.no_grad():
            self._reference.compute_loss(self._steps[0].make_batch)
        self._reference.set_training(True)

        tensors = modules.get_non_trainable_tensors(self._reference.module)
        changed_names = []
        unchanged_names = []
        for name, initial in self._initial_tensors.items():
            if name not in tensors or tensors[name].shape != initial.shape:
                continue
            if _is_equal(tensors[name], initial):
                unchanged_names.append(name)
            else:
                changed_names.append(name)
        return changed_names, unchanged_names

    def _select_mutable_buffers(
        self, changed_names: list[str], unchanged_names: list[str]
    ) -> list[str]:
        """Return the tensors to send with the weights.

        An unchanged buffer may change later, like an average that is updated every 100 steps. So
        those are included if they are small, or if any other tensor has changed.
        """
        module = self._reference.module
        statistics_names = modules.get_statistics_names(modules.get_norm_layers(module))
        buffers = dict(module.named_buffers())
        speculative_names = [
            name
            for name in unchanged_names
            if name in buffers and name not in statistics_names and not buffers[name].is_sparse
        ]
        speculative_bytes = batches.count_bytes([buffers[name] for name in speculative_names])
        if changed_names or speculative_bytes <= _MAX_SPECULATIVE_BUFFER_BYTES:
            return changed_names + speculative_names
        return []

    def _can_replay_all_steps(self, mutable_names: list[str]) -> bool:
        """Return whether the replica reproduces every gradient of the reference loop."""
        buffers = self._reset_replica(mutable_names)
        # Computing the first step twice exposes any state that reloading does not reset.
        if not self._can_replay_step(self._steps[0], buffers):
            return False
        for step in self._steps:
            if not self._can_replay_step(step, buffers):
                return False
            buffers = self._replica.mutable_buffers.read()
        return True

    def _can_replay_first_step(self, mutable_names: list[str]) -> bool:
        return self._can_replay_step(self._steps[0], self._reset_replica(mutable_names))

    def _reset_replica(self, mutable_names: list[str]) -> np.ndarray:
        """Make `mutable_names` the replica's mutable buffers, and return their initial values."""
        replica = self._replica
        replica.mutable_buffers = PackedBuffers(replica.module, mutable_names)
        tensors = modules.get_non_trainable_tensors(replica.module)
        for name in mutable_names:
            tensors[name].data = self._initial_tensors[name].clone()
        return replica.mutable_buffers.read()

    def _can_replay_step(self, step: _RecordedStep, buffers: np.ndarray) -> bool:
        self._replica.load_state([weight.clone() for weight in step.weights], buffers)
        self._rngs.seed(step.seed)
        try:
            self._replica.compute_loss(step.make_batch).backward()
        except Exception:  # The reference loop raised none, so this is a mismatch.
            return False
        return _is_close(self._replica.flatten_gradient(), step.gradient)

    def _diagnose_replay_failure(self) -> InputError:
        """Return an error that names the most likely cause of a failed replay."""
        attribute_name = next(iter(self._find_changed_numbers()), None)
        attribute_name = attribute_name or probes.find_unregistered_tensor(self._reference)
        if attribute_name:
            return _make_hidden_state_error(f"`{attribute_name}`")
        tensors = modules.get_non_trainable_tensors(self._reference.module)
        for name, initial in self._initial_tensors.items():
            if name in tensors and tensors[name].shape != initial.shape:
                return modules.make_model_error(
                    f"training changes the shape of `{name}`, which must be fixed",
                    code="dynamic_buffer_shape",
                )
        return _make_hidden_state_error("some state")

    def _find_changed_numbers(self) -> dict[str, tuple[float, float]]:
        """Return the initial and current values of the numeric attributes that have changed."""
        numbers = probes.get_numeric_attributes(self._reference)
        return {
            name: (initial, numbers[name])
            for name, initial in self._initial_numbers.items()
            if name in numbers and numbers[name] != initial
        }

    def _reject_step_counters(self, mutable_names: list[str]) -> None:
        """Raise if a numeric attribute affects the gradient after many steps, as in a warm-up."""
        owners = probes.get_attribute_owners(self._replica)
        for name, (initial, current) in self._find_changed_numbers().items():
            owner_name, _, attribute = name.rpartition(".")
            owner = owners[owner_name]
            original_value = getattr(owner, attribute)
            setattr(owner, attribute, initial + (current - initial) * _COUNTER_EXTRAPOLATION_FACTOR)
            if not self._can_replay_first_step(mutable_names):
                raise _make_hidden_state_error(f"`{name}`")
            setattr(owner, attribute, original_value)

    @contextmanager
    def _interleave_reference_passes(self) -> Iterator[None]:
        """Run passes of the reference in the middle of the replica's, as another thread might."""
        is_running = False

        def run_reference_pass(*hook_arguments: object) -> None:
            nonlocal is_running
            if is_running:  # The two modules share this submodule.
                return
            is_running = True
            with self._rngs.fork_rng(), suppress(Exception):
                self._reference.compute_loss(self._steps[-1].make_batch)
            is_running = False

        # A ScriptModule does not support hooks.
        layers = [
            layer
            for layer in self._replica.module.modules()
            if not isinstance(layer, torch.jit.ScriptModule)
        ]
        stride = len(layers) // _INTERLEAVING_POINT_COUNT + 1
        with ExitStack() as hooks:
            for layer in {*layers[:1], *layers[1::stride], *layers[-1:]}:
                hooks.enter_context(layer.register_forward_hook(run_reference_pass))
            yield

    def _reject_weight_constraints(self) -> None:
        """Raise if `forward` modifies large weights, as a constraint may be inactive at first."""
        reference = self._reference
        large_weights = [weight * _CONSTRAINT_PROBE_SCALE for weight in self._steps[-1].weights]
        reference.load_state(
            [weight.clone() for weight in large_weights], reference.mutable_buffers.read()
        )
        with suppress(Exception):
            reference.compute_loss(self._steps[0].make_batch)
        self._reject_modified_parameters(large_weights)


def _make_hidden_state_error(state_description: str) -> InputError:
    return modules.make_model_error(
        f"the gradient depends on {state_description} besides the parameters, the buffers and the "
        "seed, and that would not be sent with the model. Store state with register_buffer, take "
        "views of weights inside `forward`, and use the global random generators",
        code="hidden_state",
    )


def _validate_loss(loss: object) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise InputError(
            "the loss must be a scalar tensor, the mean over the batch, "
            f"got {batches.format_shapes(loss)}",
            code="non_scalar_loss",
            key="workload.loss",
        )
    if not loss.requires_grad:
        raise InputError(
            "the loss does not depend on any trainable parameter", code="non_differentiable_loss"
        )


def _is_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two dense or sparse tensors are equal, with NaN equal to NaN."""
    actual = actual.detach().to_dense()
    expected = expected.to_dense()
    if actual.shape != expected.shape:
        return False
    return bool(((actual == expected) | (actual.isnan() & expected.isnan())).all())


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two gradients agree in relative norm, with non-finite elements as 0."""
    actual = actual.nan_to_num(0, 0, 0)
    expected = expected.nan_to_num(0, 0, 0)
    return bool((actual - expected).norm() <= _GRADIENT_TOLERANCE * expected.norm())
