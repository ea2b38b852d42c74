"""The entry point of inspection, which describes a user's module or rejects it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch import nn

from workloads.common import memory
from workloads.common.array_fingerprint import ArrayFingerprint, match_fingerprints
from workloads.common.errors import InputError
from workloads.data import Dataset
from workloads.torch import batches, losses, modules
from workloads.torch.batch_loaders import BatchFactory, InputEncoding, InputFormat
from workloads.torch.config import TorchOptions
from workloads.torch.inspection import probes
from workloads.torch.inspection.dry_run import DryRun, TrainingProperties
from workloads.torch.inspection.input_format import infer_input_format
from workloads.torch.inspection.output_format import OutputFormat, infer_output_format
from workloads.torch.inspection.probe_context import ProbeContext, disable_grad, make_call_error
from workloads.torch.losses import LossFunction
from workloads.torch.replica import Replica
from workloads.torch.rng_state import USE_GLOBAL_RNGS_HINT, GlobalRngs, RngUseDetector

PEAK_ACTIVATION_FACTOR = 2.0  # a pass's peak memory, relative to its saved activations

_DRY_RUN_STEP_COUNT = 3
_MAX_UNCHECKED_BATCH_SIZE = 256
_MEMORY_PROBE_BATCH_SIZES = (8, 16)


class ModuleInfo(NamedTuple):
    """Everything that a run must know of the user's module.

    Attributes:
        input_format: How the data is passed to it.
        example_batch: A training mini-batch in that format.
        task_loss: The task's default loss, or None if the user has set a custom loss.
        eval_mode_layer_names: The submodules that stay in eval mode during training.
        training_properties: The results of the dry run.
        output_format: How its outputs in eval mode are interpreted.
        initial_fingerprints: The fingerprints of its initial tensors for seed 0.
        has_complex_buffer: Whether any of its buffers is complex.
        has_nonstandard_initialization: Whether it has lazy layers, or its initialization uses
            NumPy's or Python's RNG.
    """

    input_format: InputFormat
    example_batch: batches.Batch
    task_loss: LossFunction | None
    eval_mode_layer_names: list[str]
    training_properties: TrainingProperties
    output_format: OutputFormat
    initial_fingerprints: tuple[ArrayFingerprint, ...]
    has_complex_buffer: bool
    has_nonstandard_initialization: bool

    def get_rule_revisions(self, data: Dataset) -> tuple[str, ...]:
        """Return the revised rules under which release 0.1.0 gave other results for this module.

        The strings are part of run ids, and must not change.
        """
        properties = self.training_properties
        revisions = []
        if self.eval_mode_layer_names or properties.changed_tensor_names or self.has_complex_buffer:
            revisions.append("a module's buffers and frozen layers")
        if self.has_nonstandard_initialization or properties.uses_non_torch_rng:
            revisions.append("a module's random numbers")
        if self._has_revised_inputs(data):
            revisions.append("a module's inputs")
        if self._has_revised_scores(data):
            revisions.append("a module's scores")
        return tuple(revisions)

    def _has_revised_inputs(self, data: Dataset) -> bool:
        """Release 0.1.0 always passed preprocessed features and class indices."""
        is_data_scaled = bool(data.image_shape) or data.train.unscaled_x is not None
        has_raw_features = self.input_format.encoding is not InputEncoding.PREPROCESSED
        return self.input_format.has_raw_labels or (has_raw_features and is_data_scaled)

    def _has_revised_scores(self, data: Dataset) -> bool:
        """Release 0.1.0 averaged the losses of slices, and read the outputs as one logit tensor."""
        output_format = self.output_format
        spec = output_format.accuracy_spec
        is_decomposable = bool(output_format.row_axes) and output_format.is_loss_row_mean
        has_logits = output_format.is_single_tensor and spec is not None and spec.threshold == 0
        return (
            self.input_format.has_label_column
            or not is_decomposable
            or (bool(data.classes) and not has_logits)
        )


def inspect_module(options: TorchOptions, data: Dataset) -> ModuleInfo:
    """Run the user's module on the CPU to describe it. Call this inside `GlobalRngs.fork_rng`.

    Raises:
        InputError: If the module fails, or cannot be simulated faithfully.
    """
    detector = RngUseDetector(GlobalRngs())
    context = ProbeContext(options, data)
    has_nonstandard_initialization = context.has_lazy_layers or detector.has_used_non_torch_rng()
    input_format, task_loss = infer_input_format(context)
    if context.has_lazy_layers:
        for module in context.dry_run_modules:
            modules.materialize_lazy_layers(module, context.prepare_probe_batch(input_format), 0)
    initial_fingerprints = _compute_initial_fingerprints(context)
    _check_batch_memory(context, input_format, task_loss)

    step_batches = [
        context.prepare_training_batch(input_format, options.batch_size, seed=step)
        for step in range(_DRY_RUN_STEP_COUNT)
    ]
    make_example_batch = step_batches[0]
    reference, replica = (
        Replica(module, losses.make_loss(options, task_loss), make_example_batch()[0])
        for module in context.dry_run_modules
    )
    layers = reference.module.named_modules()
    eval_mode_layer_names = [name for name, layer in layers if not layer.training]
    has_complex_buffer = any(buffer.is_complex() for buffer in reference.module.buffers())
    with _wrap_errors("a training step", make_example_batch, code="training_step_failed"):
        if task_loss:
            _reject_auxiliary_outputs(context.get_scratch_module(), make_example_batch)
        training_properties = DryRun(reference, replica, step_batches).infer_properties()
    make_probe_batch = context.prepare_probe_batch(input_format)
    with _wrap_errors("an evaluation", make_probe_batch, code="evaluation_failed"):
        output_format = infer_output_format(replica, make_probe_batch, options.task)
    return ModuleInfo(
        input_format=input_format,
        example_batch=make_example_batch(),
        task_loss=task_loss,
        eval_mode_layer_names=eval_mode_layer_names,
        training_properties=training_properties,
        output_format=output_format,
        initial_fingerprints=initial_fingerprints,
        has_complex_buffer=has_complex_buffer,
        has_nonstandard_initialization=has_nonstandard_initialization,
    )


def _compute_initial_fingerprints(context: ProbeContext) -> tuple[ArrayFingerprint, ...]:
    """Return the fingerprints of the initial tensors, which the seed alone must determine."""
    model_name = context.options.model.name
    first, second = map(modules.compute_fingerprints, context.dry_run_modules)
    if not modules.get_trainable_parameters(context.dry_run_modules[0]):
        raise modules.make_model_error(
            f"{model_name} has no trainable parameters", code="no_trainable_parameters"
        )
    if not match_fingerprints(first, second):
        raise modules.make_model_error(
            f"{model_name} has different initial weights each time it is created, so the compared "
            f"runs would too; {USE_GLOBAL_RNGS_HINT}",
            code="nondeterministic_initialization",
        )
    return first


def _check_batch_memory(
    context: ProbeContext, input_format: InputFormat, task_loss: LossFunction | None
) -> None:
    """Raise if a mini-batch would not fit in memory, before the dry run tries to allocate one.

    The activation memory is extrapolated from two small batches.
    """
    batch_size = context.options.batch_size
    if batch_size <= _MAX_UNCHECKED_BATCH_SIZE:
        return
    row_bytes = 0.0
    with suppress(Exception):  # The dry run will report the same failure, with its context.
        small_size, large_size = _MEMORY_PROBE_BATCH_SIZES
        make_small_batch = context.prepare_training_batch(input_format, small_size, seed=0)
        make_large_batch = context.prepare_training_batch(input_format, large_size, seed=0)
        loss = losses.make_loss(context.options, task_loss)
        replica = Replica(context.get_scratch_module().train(), loss, make_small_batch()[0])
        small_bytes = probes.measure_activation_bytes(replica, make_small_batch)
        large_bytes = probes.measure_activation_bytes(replica, make_large_batch)
        row_bytes = (large_bytes - small_bytes) / (large_size - small_size)
    memory.require_memory(
        PEAK_ACTIVATION_FACTOR * row_bytes * batch_size,
        memory.get_available_memory(),
        f"a batch of {batch_size:,} rows",
        "use a smaller `batch_size`",
    )


@contextmanager
def _wrap_errors(subject: str, make_batch: BatchFactory, *, code: str) -> Iterator[None]:
    """Convert an exception from user code into an `InputError` that describes the batch."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        inputs, _ = make_batch()
        raise make_call_error(subject, inputs, error, code=code) from error


@disable_grad
def _reject_auxiliary_outputs(module: nn.Module, make_batch: BatchFactory) -> None:
    """Raise if `module` has extra outputs in training mode, which a default loss would ignore."""
    call_module = batches.make_caller(module, make_batch()[0])
    eval_outputs = call_module(make_batch()[0])
    module.train()
    train_outputs = call_module(make_batch()[0])
    if len(batches.get_tensors(train_outputs)) > len(batches.get_tensors(eval_outputs)):
        raise losses.make_loss_required_error(
            f"in training mode the model returns {batches.format_shapes(train_outputs)}"
        )
