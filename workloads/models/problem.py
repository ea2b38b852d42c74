"""The interface between a workload and the engine: one seed's objective F and its gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workloads.common.array_fingerprint import ArrayFingerprint
from workloads.common.type_aliases import Array
from workloads.data import Dataset
from workloads.data.partitions import WorkerGroupSites
from workloads.models.array_backend import ArrayBackend


@dataclass(frozen=True)
class BuildContext:
    """Everything besides its config from which a problem is built."""

    array_backend: ArrayBackend
    data: Dataset | None
    groups: WorkerGroupSites  # each worker group's size and sites
    make_rng: Callable[[str], np.random.Generator]  # the seed's random stream for a named purpose

    @property
    def worker_count(self) -> int:
        return sum(group_size for group_size, _ in self.groups)


class ProblemConstants(NamedTuple):
    """The constants of the convergence theory: exact values, or conservative bounds."""

    smoothness: float  # L
    variance: float  # σ²
    min_loss: float  # F*
    has_additive_noise: bool  # whether every gradient's variance is exactly σ²


class EvaluationOptions(NamedTuple):
    """Options of `Problem.evaluate`.

    Attributes:
        row_count: The size of a fixed sample to evaluate on, where the data has more rows.
        needs_grad_norm: If False, the result may omit `grad_norm_sq`.
        buffers: For a `ReplicatedProblem`, the packed buffers of each active run, by run index.
    """

    row_count: int | None = None
    needs_grad_norm: bool = True
    buffers: Mapping[int, np.ndarray] | None = None


FULL_EVALUATION = EvaluationOptions()


class MemoryEstimate(NamedTuple):
    """A problem's peak memory in bytes, excluding the dataset and the engine's vectors."""

    fixed: float = 0
    per_run: float = 0
    per_thread: float = 0
    per_run_per_thread: float = 0


class ProblemInfo(NamedTuple):
    """What a study must know of a workload before it runs. `Problem` describes most fields."""

    parameter_count: int = 0
    itemsize: int = 4  # bytes per parameter
    flops: float = 0
    memory_estimate: MemoryEstimate = MemoryEstimate()
    cpu_only_reason: str | None = None
    shard_sizes: np.ndarray | None = None  # for the first seed
    metric_names: tuple[str, ...] = ()
    rule_revisions: tuple[str, ...] = ()
    initial_fingerprints: tuple[ArrayFingerprint, ...] = ()


class Problem:
    """One seed's objective F, with its stochastic gradients and metrics.

    Attributes:
        array_backend: The backend on whose device the problem's arrays are.
        parameter_count: The length of the flat model.
        dtype: The type of models and gradients.
        flops: The approximate floating-point operations of one stochastic gradient.
        initial_model: The flat initial model, on the host.
        is_traceable: Whether `compute_gradients` is array code, which the engine may compile.
        constant_inputs: The arrays, such as the dataset, that every `compute_gradients` call takes.
        supports_batching: Whether computing several jobs at once is cheaper than one at a time.
        shard_sizes: Each worker's number of training rows, or None without a dataset.
        job_input_bytes: The bytes that `sample_inputs` needs per job.
        initial_buffers: The packed state that is sent with the initial model besides its weights.
        rule_revisions: The rules changed since release 0.1.0 that apply to this model, where its
            config alone cannot tell. They are part of the run id.
        initial_fingerprints: Fingerprints of initial weights that may have been read from a file.
    """

    array_backend: ArrayBackend
    parameter_count: int
    dtype: np.dtype[Any]
    flops: float
    initial_model: np.ndarray
    is_traceable = False
    constant_inputs: tuple[Array, ...] = ()
    supports_batching = True
    shard_sizes: np.ndarray | None = None
    job_input_bytes = 16
    initial_buffers: np.ndarray = np.zeros(0, np.uint8)
    rule_revisions: tuple[str, ...] = ()
    initial_fingerprints: tuple[ArrayFingerprint, ...] = ()

    def get_info(self) -> ProblemInfo:
        return ProblemInfo(
            parameter_count=self.parameter_count,
            itemsize=self.dtype.itemsize,
            flops=self.flops,
            memory_estimate=self.estimate_memory(),
            shard_sizes=self.shard_sizes,
            metric_names=self.get_metric_names(),
            rule_revisions=self.rule_revisions,
            initial_fingerprints=self.initial_fingerprints,
        )

    def estimate_memory(self) -> MemoryEstimate:
        return MemoryEstimate()

    def sample_inputs(self, workers: np.ndarray, keys: np.ndarray) -> tuple[Any, ...]:
        """Return the jobs' random inputs, such as mini-batch indices, as sequences over the jobs.

        Job i runs on `workers[i]`, and `keys[i]` determines all its randomness. A traceable problem
        returns NumPy arrays, which the engine uploads.
        """
        raise NotImplementedError

    def compute_gradients(
        self, backend: ArrayBackend, w: Array, out: Array, *inputs: Array
    ) -> None:
        """Write the stochastic gradients at `w`, of shape (jobs, runs, parameters), into `out`.

        `inputs` are these jobs' rows of `sample_inputs`, followed by `constant_inputs`.
        """
        raise NotImplementedError

    def get_metric_names(self) -> tuple[str, ...]:
        """Return the names that `evaluate` returns besides `loss` and `grad_norm_sq`."""
        raise NotImplementedError

    def evaluate(
        self, w: Array, options: EvaluationOptions = FULL_EVALUATION
    ) -> dict[str, np.ndarray]:
        """Return `loss` and the other metrics of each model in `w`, of shape (runs, parameters)."""
        raise NotImplementedError

    def evaluate_per_worker(self, w: Array) -> dict[str, np.ndarray]:
        """Return `loss`, and possibly `test_accuracy`, with the shape (runs, workers).

        The most recent call of `evaluate` must have been for the same `w`, on all rows.
        """
        raise NotImplementedError

    def describe_workers(self) -> dict[str, Any]:
        """Return each worker's `samples` and `site`, and `labels` as (shards, names, counts)."""
        return {}

    def describe(self) -> list[str]:
        """Return sentences about the model for `des check` to print."""
        return []

    def export_model_files(self, run_ids: Mapping[int, str]) -> dict[str, bytes]:
        """Return the files to save beside the weights of the most recently evaluated models.

        `run_ids` maps the index of each run to export to its id.
        """
        return {}

    def compute_exact_gradient(self, w: np.ndarray, worker: int | None = None) -> np.ndarray:
        """Return ∇F_worker(w), or ∇F(w) if `worker` is None, to check the theory's bounds."""
        raise NotImplementedError

    def compute_theory_constants(self) -> ProblemConstants:
        raise NotImplementedError


class ReplicatedProblem(Problem):
    """A problem that computes gradients one at a time, on model replicas with one thread each."""

    replica_count: int

    def run_parallel(self, function: Callable[[int], None]) -> None:
        """Call `function(replica_index)` in each replica's thread, and wait for all calls."""
        raise NotImplementedError

    def compute_gradient(
        self,
        replica_index: int,
        vector: Array,
        job_input: Any,  # noqa: ANN401 (each subclass defines its type)
        buffers: np.ndarray,
    ) -> np.ndarray:
        """Overwrite the model in `vector` with its gradient, and return the updated `buffers`.

        `job_input` is the job's item from `sample_inputs`. `buffers` itself is not modified.
        """
        raise NotImplementedError
