"""The config class of each workload kind, which loads its dataset and builds its `Problem`.

The docstrings of these classes and of their fields are the text of docs/reference.md.
"""

import importlib.util
import inspect
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from workloads.common.config_base import (
    ONE_OR_MORE,
    BaseConfig,
    FiniteFloat,
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TaggedUnion,
    UnambiguousCount,
)
from workloads.common.errors import InputError
from workloads.common.text import pluralize
from workloads.data import Dataset, DataSourceField, LearningTask, load_dataset
from workloads.data.partitions import ColumnPartitioner, IidPartitioner, PartitionField
from workloads.data.shards import Shards
from workloads.data.sources import DATA_SOURCES, TextSource
from workloads.models.custom_workload import CustomProblem, Workload
from workloads.models.layers import Layer
from workloads.models.losses import CrossEntropyLoss, LogisticLoss, Loss, SquaredLoss
from workloads.models.network import Network, build_convolutional_layers, build_dense_layers
from workloads.models.problem import BuildContext, MemoryEstimate, Problem, ProblemInfo
from workloads.models.quadratic import QuadraticProblem, estimate_flops_per_element
from workloads.models.supervised import ModelSpec, SupervisedProblem
from workloads.plugins.config import PluginConfig
from workloads.torch.config import FactoryPlugin, MetricPlugin
lazy from workloads.torch import datasets
lazy from workloads.torch.problem import TorchProblem

MAX_PARAMETERS = 10**9
# `gap` is on by default if a pass over the training set takes at most this many multiplications.
_MAX_DEFAULT_GAP_MULTIPLICATIONS = 3e7

_DEFAULT_DIMENSION = 10
_DEFAULT_CONDITION_NUMBER = 10
_DEFAULT_HETEROGENEITY = 1.0
# A quadratic's temporary arrays, in bytes per parameter.
_NOISE_BYTES_PER_PARAMETER = 64
_EVALUATION_BYTES_PER_PARAMETER = 32

_TASK_LOSSES: dict[LearningTask, Loss] = {
    "classes": CrossEntropyLoss(),
    "binary": LogisticLoss(),
    "regression": SquaredLoss(),
}

Dtype = Literal["float32", "float64"]
LayerWidths = Annotated[
    list[Annotated[PositiveInt, Field(le=10**6)]], Field(max_length=100), ONE_OR_MORE
]
VectorField = Annotated[list[FiniteFloat], Field(min_length=1), ONE_OR_MORE]


class WorkloadConfig(BaseConfig):
    """The base class of the workload configs."""

    # Whether its problem implements `compute_theory_constants`.
    has_theory_constants: ClassVar[bool] = False

    kind: str
    dtype: Dtype = "float32"
    """The floating-point type of models and gradients."""
    weights: Literal["equal", "samples"] | None = None
    """Each worker's weight in the objective: `equal` (the default), or proportional to its number
    of training rows, if the workload has data."""

    def get_non_default_fields(self) -> dict[str, Any]:
        """Also omit `weights: equal`, so that writing the default changes no run id."""
        return {
            name: value
            for name, value in super().get_non_default_fields().items()
            if (name, value) != ("weights", "equal")
        }

    @property
    def has_sites(self) -> bool:
        """Whether the data is partitioned by a column, so that worker groups may name `sites`."""
        return False

    def validate_worker_count(self, worker_count: int) -> None:
        """Raise `InputError`, with a key from the scenario's root, if `worker_count` is invalid."""

    def get_cpu_only_reason(self, data: Dataset | None) -> str | None:
        """Return a noun phrase for what keeps the workload off any GPU, or None."""
        return None

    def get_local_cpu_only_reason(self) -> str | None:
        """Return a noun phrase for the installed library that keeps it off this GPU, or None."""
        return None

    def get_dataset_key(self) -> str | None:
        """Return a cache key that is equal for workloads whose `load_dataset` results are."""
        return None

    def load_dataset(self) -> Dataset | None:
        return None

    def build_problem(self, context: BuildContext) -> Problem:
        raise NotImplementedError

    def get_problem_info(self, context: BuildContext) -> ProblemInfo:
        """Describe the problem. This must allocate little, as it precedes the memory check."""
        return self.build_problem(context).get_info()


class QuadraticConfig(WorkloadConfig):
    """F_i(w) = ½ a_i ‖w − c_i‖². Without `centers`, a quadratic is generated for each seed."""

    has_theory_constants = True

    kind: Literal["quadratic"]
    dtype: Dtype = "float64"
    """The floating-point type of models and gradients."""
    centers: list[VectorField] | None = None
    """Each worker's minimizer c_i: a number or a vector."""
    curvatures: Annotated[list[PositiveFloat], ONE_OR_MORE] | None = None
    """Each worker's curvature a_i; 1 by default."""
    dim: Annotated[PositiveInt, Field(le=MAX_PARAMETERS)] | None = None
    """The dimension of a generated quadratic; 10 by default."""
    condition: Annotated[FiniteFloat, Field(ge=1)] | None = None
    """The condition number of a generated quadratic; 10 by default. The curvatures along the axes
    decrease geometrically from 1 to 1/condition."""
    heterogeneity: NonNegativeFloat | None = None
    """The root mean square distance of the generated c_i from their mean, which has norm 1;
    1 by default."""
    start: VectorField = [0.0]
    """The initial model: a number or a vector."""
    noise: NonNegativeFloat = 0.0
    """The gradient noise σ, where E‖gradient − ∇F_i‖² = σ²."""

    @property
    def parameter_count(self) -> int:
        if self.centers:
            return max(len(vector) for vector in [*self.centers, self.start])
        return self.dim or _DEFAULT_DIMENSION

    @model_validator(mode="after")
    def _validate_fields(self) -> QuadraticConfig:
        for key in ("dim", "condition", "heterogeneity"):
            if self.centers is not None and getattr(self, key) is not None:
                raise InputError(
                    "applies only to a generated quadratic, so it conflicts with `centers`",
                    code="conflicting_keys",
                    key=key,
                )
        dimension = self.parameter_count
        for key, vectors in (("centers", self.centers or []), ("start", [self.start])):
            for vector in vectors:
                if len(vector) not in (1, dimension):
                    raise InputError(
                        f"expected a number or a vector of length {dimension}, "
                        f"got length {len(vector)}",
                        code="length_mismatch",
                        key=key,
                    )
        return self

    def validate_worker_count(self, worker_count: int) -> None:
        if self.centers is not None and len(self.centers) != worker_count:
            raise _make_length_error("workload.centers", worker_count, len(self.centers))
        if self.curvatures is not None and len(self.curvatures) not in (1, worker_count):
            raise _make_length_error("workload.curvatures", worker_count, len(self.curvatures))
        if worker_count * self.parameter_count > MAX_PARAMETERS:
            raise InputError(
                f"the worker count times `dim` must be at most {MAX_PARAMETERS:,}, "
                f"got {worker_count:,} × {self.parameter_count:,}",
                code="limit_exceeded",
                key="workload.dim",
            )

    def get_problem_info(self, context: BuildContext) -> ProblemInfo:
        dimension = self.parameter_count
        itemsize = np.dtype(self.dtype).itemsize
        center_bytes = np.dtype(np.float64).itemsize
        if self.dtype != "float64":
            center_bytes += itemsize  # Gradients use a converted copy of the centers.
        noise_bytes = _NOISE_BYTES_PER_PARAMETER if self.noise else 0
        memory_estimate = MemoryEstimate(
            fixed=(center_bytes * context.worker_count + noise_bytes) * dimension,
            per_run=_EVALUATION_BYTES_PER_PARAMETER * dimension,
        )
        flops = estimate_flops_per_element(self.noise) * dimension
        return ProblemInfo(dimension, itemsize, flops, memory_estimate, metric_names=("gap",))

    def build_problem(self, context: BuildContext) -> Problem:
        dimension = self.parameter_count
        if self.centers:
            spectrum = np.ones(dimension)
            centers = np.array([np.broadcast_to(center, dimension) for center in self.centers])
        else:
            condition_number = self.condition or _DEFAULT_CONDITION_NUMBER
            spectrum = np.geomspace(1, 1 / condition_number, dimension)
            centers = self._generate_centers(context.worker_count, context.make_rng("quadratic"))
        return QuadraticProblem(
            context.array_backend,
            self.dtype,
            curvatures=np.broadcast_to(self.curvatures or [1.0], context.worker_count),
            spectrum=spectrum,
            centers=centers,
            initial_model=np.broadcast_to(self.start, dimension),
            noise=self.noise,
        )

    def _generate_centers(self, worker_count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample centers whose mean has norm 1, at the RMS distance `heterogeneity` from it."""
        mean_direction = rng.normal(size=self.parameter_count)
        centers = rng.normal(size=(worker_count, self.parameter_count))
        centers -= centers.mean(axis=0)
        rms_distance = np.linalg.norm(centers) / worker_count**0.5 or 1.0  # 0 for a single worker
        heterogeneity = _DEFAULT_HETEROGENEITY if self.heterogeneity is None else self.heterogeneity
        centers *= heterogeneity / rms_distance
        centers += mean_direction / np.linalg.norm(mean_direction)
        return centers


def _make_length_error(key: str, worker_count: int, actual_length: int) -> InputError:
    return InputError(
        f"expected {worker_count} {pluralize('value', worker_count)}, one per worker, "
        f"got {actual_length}",
        code="length_mismatch",
        key=key,
    )


class DatasetWorkloadConfig(WorkloadConfig):
    """The base class of the workloads that train a model on a partitioned dataset."""

    data: DataSourceField
    """The dataset."""
    partition: PartitionField = IidPartitioner()
    """How the training rows are partitioned among the workers."""
    shards: UnambiguousCount | None = None
    """The number of shards; by default one per worker. Worker i holds shard i mod `shards`."""
    batch_size: Annotated[UnambiguousCount, Field(le=65536)] = 32
    """The number of rows in a mini-batch, sampled with replacement from the worker's shard."""
    l2: NonNegativeFloat = 0.0
    """The coefficient λ of the L2 penalty ½λ‖w‖², over weights and biases."""
    test_fraction: Fraction = 0.2
    """The fraction of rows held out for testing, within each site, if the data has no test set."""
    standardize: bool | None = None
    """Whether to scale the features to mean 0 and variance 1; by default for tables only."""

    @property
    def has_sites(self) -> bool:
        return isinstance(self.partition, ColumnPartitioner)

    def validate_worker_count(self, worker_count: int) -> None:
        if self.shards and self.shards > worker_count:
            raise InputError(
                f"{self.shards:,} shards for {worker_count:,} {pluralize('worker', worker_count)} "
                f"would leave data unused; use at most {worker_count:,}",
                code="unused_shards",
                key="workload.shards",
            )

    def get_dataset_key(self) -> str:
        return repr((self.data, self._get_load_options()))

    def load_dataset(self) -> Dataset:
        return load_dataset(self.data, **self._get_load_options())

    def get_cpu_only_reason(self, data: Dataset | None) -> str | None:
        is_sparse = data is not None and not isinstance(data.train.x, np.ndarray)
        return "wide sparse data" if is_sparse else None

    def build_problem(self, context: BuildContext) -> Problem:
        shards = self._build_shards(context)
        network = Network(self._build_layers(shards.data))
        if network.parameter_count > MAX_PARAMETERS:
            raise InputError(
                f"the model has {network.parameter_count:,} parameters; "
                f"the limit is {MAX_PARAMETERS:,}",
                code="limit_exceeded",
            )
        spec = ModelSpec(
            network=network,
            loss=_TASK_LOSSES[self._get_task()],
            batch_size=self.batch_size,
            l2=self.l2,
            dtype=self.dtype,
            has_gap=self._has_gap(shards.data),
        )
        return SupervisedProblem(
            context.array_backend,
            spec,
            shards,
            make_initial_model=lambda: network.initialize_parameters(context.make_rng("start")),
        )

    def _get_task(self) -> LearningTask:
        return "classes"

    def _get_load_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `workloads.data.load_dataset`."""
        partition = self.partition
        return {
            "task": self._get_task(),
            "test_fraction": self.test_fraction,
            "standardize": self.standardize,
            "site_column": partition.column if isinstance(partition, ColumnPartitioner) else None,
        }

    def _build_shards(self, context: BuildContext) -> Shards:
        data = context.data
        assert data
        if self.shards and self.shards > len(data.train):
            raise InputError(
                f"`shards` is {self.shards:,}, but there are only {len(data.train):,} "
                "training rows",
                code="too_few_rows",
                key="workload.shards",
            )
        shard_count = self.shards or context.worker_count
        groups = () if self.shards else context.groups
        rows = self.partition.split_rows(data, shard_count, context.make_rng("partition"), groups)
        evaluation_seed = int(context.make_rng("evaluation").integers(2**63))
        return Shards(data, rows, context.worker_count, self.weights == "samples", evaluation_seed)

    def _has_gap(self, data: Dataset) -> bool:
        return False

    def _count_outputs(self, data: Dataset) -> int:
        return len(data.classes) if self._get_task() == "classes" else 1

    def _build_layers(self, data: Dataset) -> list[Layer]:
        return build_dense_layers(data.train.x.shape[1], [], self._count_outputs(data))


class ConvexConfig(DatasetWorkloadConfig):
    """The base class of the linear models, whose minimum loss can be computed."""

    gap: bool | None = None
    """Whether to compute the minimum loss with SciPy and report the optimality gap, `gap`; by
    default unless the dataset is large."""

    def _has_gap(self, data: Dataset) -> bool:
        if self.gap is not None:
            return self.gap
        multiplication_count: int = data.train.x.size * self._count_outputs(data)
        return multiplication_count <= _MAX_DEFAULT_GAP_MULTIPLICATIONS


class LinearConfig(ConvexConfig):
    """Least-squares linear regression: ½(w·x + b − y)²."""

    kind: Literal["linear"]

    def _get_task(self) -> LearningTask:
        return "regression"


class LogisticRegressionConfig(ConvexConfig):
    """Binary logistic regression, with a bias."""

    has_theory_constants = True

    kind: Literal["logistic"]

    def _get_task(self) -> LearningTask:
        return "binary"


class SoftmaxConfig(ConvexConfig):
    """Multinomial logistic regression, with biases."""

    has_theory_constants = True

    kind: Literal["softmax"]


class MlpConfig(DatasetWorkloadConfig):
    """A multilayer perceptron: fully connected layers with ReLU."""

    kind: Literal["mlp"]
    hidden: LayerWidths = [128]
    """The width of each hidden layer."""
    task: LearningTask = "classes"
    """Selects the loss: cross-entropy, the binary logistic loss, or half the squared error."""

    def _get_task(self) -> LearningTask:
        return self.task

    def _build_layers(self, data: Dataset) -> list[Layer]:
        return build_dense_layers(data.train.x.shape[1], self.hidden, self._count_outputs(data))


class CnnConfig(DatasetWorkloadConfig):
    """A convolutional image classifier; LeNet by default.

    Each convolution is followed by ReLU and 2×2 max pooling.
    """

    kind: Literal["cnn"]
    channels: Annotated[LayerWidths, Field(min_length=1)] = [6, 16]
    """The number of output channels of each convolution."""
    kernel: Annotated[PositiveInt, Field(le=15)] = 5
    """The size of the square kernels. There is no padding."""
    hidden: LayerWidths = [120, 84]
    """The width of each fully connected hidden layer."""

    def _build_layers(self, data: Dataset) -> list[Layer]:
        if data.image_shape is None:
            raise InputError(
                "a `cnn` requires images, but the data is a table of features; use `mlp`",
                code="unsupported_data",
                key="workload.data",
            )
        return build_convolutional_layers(
            data.image_shape, self.channels, self.kernel, self.hidden, self._count_outputs(data)
        )


class TorchConfig(DatasetWorkloadConfig):
    """Your own `torch.nn.Module`. See [PyTorch](pytorch.md)."""

    kind: Literal["torch"]
    model: FactoryPlugin
    """`my_file.py:MyModule`, or a function that returns a module. To pass options, write it as
    the `kind` of a mapping."""
    data: Annotated[Any, TaggedUnion(DATA_SOURCES, plugin_config=FactoryPlugin)]
    """The dataset, or `my_file.py:make`, which returns a `Dataset` or a (train, test) pair."""
    loss: MetricPlugin | None = None
    """`my_file.py:my_loss`, which maps a batch's (outputs, targets) to its loss; by default the
    loss of `task`."""
    metrics: MetricPlugin | None = None
    """`my_file.py:score`, which maps the test set's (outputs, targets) to a dict of numbers."""
    task: LearningTask = "classes"
    """Selects the default loss: cross-entropy on class indices; or, on float targets, the binary
    logistic loss or half the squared error."""

    @model_validator(mode="before")
    @classmethod
    def _require_torch(cls, value: object) -> object:
        if importlib.util.find_spec("torch") is None:
            raise InputError(
                "requires PyTorch: pip install torch", code="missing_dependency", key="kind"
            )
        return value

    @model_validator(mode="after")
    def _validate_data_options(self) -> TorchConfig:
        if isinstance(self.data, FactoryPlugin | TextSource) and self.standardize:
            raise InputError(
                "applies only to arrays and tables, not to text or a Dataset",
                code="unsupported_option",
                key="standardize",
            )
        if isinstance(self.data, FactoryPlugin) and self.has_sites:
            raise InputError(
                "a Dataset has no columns for `by_column`; use another partition",
                code="unsupported_option",
                key="partition",
            )
        return self

    def load_dataset(self) -> Dataset:
        if isinstance(self.data, FactoryPlugin):
            return datasets.load_dataset(self.data, self.task, self.test_fraction)
        return super().load_dataset()

    def get_local_cpu_only_reason(self) -> str | None:
        import torch

        return None if torch.cuda.is_available() else "a PyTorch without CUDA"

    def build_problem(self, context: BuildContext) -> Problem:
        return TorchProblem(context, self, self._build_shards(context))

    def _get_task(self) -> LearningTask:
        return self.task

    def _get_load_options(self) -> dict[str, Any]:
        return super()._get_load_options() | {"any_shape": True}


class CustomWorkloadConfig(PluginConfig, WorkloadConfig):
    """Your own subclass of `des.Workload`."""

    model_config = ConfigDict(extra="allow")
    overridable_fields = ("weights",)

    @model_validator(mode="after")
    def _validate_base_class(self) -> CustomWorkloadConfig:
        if not (inspect.isclass(self.target) and issubclass(self.target, Workload)):
            raise InputError(
                f"{self.name} must be a subclass of des.Workload", code="invalid_plugin", key="kind"
            )
        return self

    def get_cpu_only_reason(self, data: Dataset | None) -> str | None:
        return "your own workload class"

    def build_problem(self, context: BuildContext) -> Problem:
        return CustomProblem(context, self.create_instance(), self.dtype)


WORKLOAD_KINDS: dict[str, type[BaseConfig]] = {
    "quadratic": QuadraticConfig,
    "linear": LinearConfig,
    "logistic": LogisticRegressionConfig,
    "softmax": SoftmaxConfig,
    "mlp": MlpConfig,
    "cnn": CnnConfig,
    "torch": TorchConfig,
}
AnyWorkloadConfig = Annotated[
    WorkloadConfig, TaggedUnion(WORKLOAD_KINDS, plugin_config=CustomWorkloadConfig)
]
