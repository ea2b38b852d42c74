"""A pool of replicas of the user's module, with one thread per replica."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from workloads.models.array_backend import ArrayBackend
from workloads.torch import batches, losses, modules
from workloads.torch.batch_loaders import get_device_name
from workloads.torch.config import TorchOptions
from workloads.torch.inspection.dry_run import OVERHEAD_FLOPS_PER_OPERATION, TrainingProperties
from workloads.torch.inspection.module_info import ModuleInfo
from workloads.torch.replica import Replica
from workloads.torch.rng_state import GlobalRngs, RngGuard

_DIVERGENCE_FACTOR = 1000  # relative to the largest initial weight
# PyTorch reports NaN arguments with generic exception types, so only the message identifies them.
_NAN_ERROR_PATTERN = re.compile(r"\bnan\b|between 0 and 1", re.IGNORECASE)


class _TensorChecksum(NamedTuple):
    """A cheap summary of a tensor, to detect modifications."""

    name: str
    shape: torch.Size
    total: float


class ReplicaPool:
    """Runs functions on `replicas` in parallel. Replica 0 runs in the calling thread.

    `constant_names` lists the non-trainable tensors that training is expected never to modify.
    """

    def __init__(
        self, replicas: Sequence[Replica], constant_names: list[str], is_on_gpu: bool
    ) -> None:
        self.replicas = replicas
        self.rngs = GlobalRngs(includes_gpu=is_on_gpu)
        self._is_on_gpu = is_on_gpu
        self._executor = ThreadPoolExecutor(
            max(len(replicas) - 1, 1), initializer=_disable_intra_op_threads
        )
        first_replica = replicas[0]
        self._has_recurrent_layer = any(
            isinstance(layer, nn.RNNBase) for layer in first_replica.module.modules()
        )
        self._constant_names = constant_names
        self._initial_checksums = self._compute_constant_checksums()
        weights = [parameter.detach() for parameter in first_replica.parameters]
        max_weight = max(1.0, *(float(weight.abs().max()) for weight in weights if weight.numel()))
        self._divergence_threshold = _DIVERGENCE_FACTOR * max_weight

    def check_constants(self) -> None:
        """Raise `InputError` if training has modified a tensor that was expected to be constant.

        A tensor whose shape has changed is assumed to be a cache, and is ignored.
        """
        checksums = self._compute_constant_checksums()
        for initial, current in zip(self._initial_checksums, checksums, strict=True):
            if current.shape == initial.shape and current.total != initial.total:
                raise modules.make_model_error(
                    f"training modified `{initial.name}`, but not in its first steps, so it is not "
                    "sent with the model; make it a buffer, and count the steps in another buffer",
                    code="late_state_change",
                )

    def has_diverged(self, weights: torch.Tensor, error: Exception) -> bool:
        """Return whether divergence explains `error`, since some PyTorch functions reject NaN."""
        is_bounded = weights.abs().max() < self._divergence_threshold  # False for NaN
        return not is_bounded or bool(_NAN_ERROR_PATTERN.search(str(error)))

    @contextmanager
    def enter_deterministic_mode(self) -> Iterator[None]:
        """Fork the global RNGs and configure cuDNN. All user code must run in this context."""
        with self.rngs.fork_rng(), self._configure_cudnn() if self._is_on_gpu else nullcontext():
            yield

    def run_parallel(self, rng_guard: RngGuard, function: Callable[[int], None]) -> None:
        """Call `function(replica_index)` for every replica, and re-raise any exception."""
        rng_guard.reset_detector()
        futures = [self._executor.submit(function, index) for index in range(1, len(self.replicas))]
        try:
            function(0)
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def run_tasks[T](self, rng_guard: RngGuard, tasks: Sequence[Callable[[int], T]]) -> list[T]:
        """Call each task with the index of the next idle replica, and return results in order."""
        results: dict[int, T] = {}
        task_indices = iter(range(len(tasks)))
        lock = threading.Lock()

        def process_tasks(replica_index: int) -> None:
            while True:
                with lock:
                    task_index = next(task_indices, None)
                if task_index is None:
                    return
                results[task_index] = tasks[task_index](replica_index)

        self.run_parallel(rng_guard, process_tasks)
        return [results[task_index] for task_index in range(len(tasks))]

    def _compute_constant_checksums(self) -> list[_TensorChecksum]:
        checksums = []
        for replica in self.replicas:
            tensors = modules.get_non_trainable_tensors(replica.module)
            for name in self._constant_names:
                values = tensors[name].to_dense().real
                total = float(values.nan_to_num(0, 0, 0).sum())
                checksums.append(_TensorChecksum(name, values.shape, total))
        return checksums

    def _configure_cudnn(self) -> AbstractContextManager[None]:
        """Return a context that disables cuDNN's TF32 rounding and nondeterministic summation.

        Its recurrent layers have no backward pass in eval mode, so those run without cuDNN.
        """
        context: AbstractContextManager[None] = torch.backends.cudnn.flags(
            enabled=not self._has_recurrent_layer,
            benchmark=False,
            deterministic=True,
            allow_tf32=False,
        )
        return context


def make_replica_pool(
    options: TorchOptions, info: ModuleInfo, seed: int, backend: ArrayBackend
) -> ReplicaPool:
    """Create the replicas on the device of `backend`. Call this inside `GlobalRngs.fork_rng`."""
    properties = info.training_properties
    device = get_device_name(backend)
    replica_count = _choose_replica_count(properties, options.batch_size, backend.thread_count)
    example_input, _ = info.example_batch
    clone_example_batch = partial(batches.map_tensors, torch.clone, info.example_batch)
    replicas: list[Replica] = []
    for module in modules.create_modules(options.model, options.dtype, seed, replica_count):
        if modules.has_lazy_layers(module):
            modules.materialize_lazy_layers(module, clone_example_batch, seed)
        if replicas:
            _share_frozen_parameters(module, replicas[0].module, properties.constant_tensor_names)
        loss = losses.make_loss(options, info.task_loss, device)
        replicas.append(
            Replica(module.to(device), loss, example_input, properties.mutable_buffer_names)
        )
    return ReplicaPool(replicas, properties.constant_tensor_names, not backend.is_on_host)


def _choose_replica_count(
    properties: TrainingProperties, batch_size: int, thread_count: int
) -> int:
    """Return how many replicas can usefully run in parallel, up to `thread_count`."""
    if not properties.is_thread_safe or properties.may_use_rng_in_backward:
        return 1
    # Only the Python overhead holds the GIL. Threads beyond this ratio would just contend for it.
    overhead_flops = properties.operation_count * OVERHEAD_FLOPS_PER_OPERATION
    max_speedup = int(properties.estimate_flops(batch_size) / overhead_flops)
    return min(thread_count, max(max_speedup, 2))


def _share_frozen_parameters(module: nn.Module, source: nn.Module, names: list[str]) -> None:
    """Make the parameters of `module` among `names` use the memory of those of `source`."""
    parameters = dict(module.named_parameters())
    source_parameters = dict(source.named_parameters())
    for name in parameters.keys() & names:
        parameters[name].data = source_parameters[name].data


def _disable_intra_op_threads() -> None:
    # A thread's first call initializes its count from the process's, which would override ours.
    torch.get_num_threads()
    torch.set_num_threads(1)
