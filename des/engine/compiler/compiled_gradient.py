"""A problem's gradient function, compiled for one job."""

from collections.abc import Sequence

import numpy as np

from des.engine.compiler.executable import Executable
from des.engine.compiler.verify import compile_and_verify
from workloads.common.type_aliases import Array
from workloads.models.problem import Problem

_FIRST_SAMPLE_INDEX = 2  # among the executable's arguments: after the model and the gradient


class CompiledGradient[E: Executable]:
    """The compiled `Problem.compute_gradients`, which reads one slot and writes another.

    Attributes:
        executable: Its arguments are the model, the gradient, the job's samples and the constants.
        constant_inputs: The arrays that are the same for every job, such as the training data.
    """

    def __init__(self, executable_class: type[E], problem: Problem, example_slots: Array) -> None:
        """Compile the gradient for `example_slots`: two slots with the layout of the arena.

        Raises:
            UnsupportedOperationError: If the gradient cannot be compiled.
        """
        upload = problem.array_backend.upload
        self.constant_inputs = problem.constant_inputs
        samples = problem.sample_inputs(np.zeros(1, np.int32), np.zeros(1, np.uint64))
        self._sample_layouts = _get_row_layouts(samples)
        example_slots[0] = upload(problem.initial_model)
        examples = [
            example_slots[:1],
            example_slots[1:],
            *(upload(np.ascontiguousarray(array)) for array in samples),
            *self.constant_inputs,
        ]
        self.executable = compile_and_verify(
            executable_class, problem.array_backend, problem.compute_gradients, examples
        )

    def validate_samples(self, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return `samples`, from `Problem.sample_inputs`, as arrays that the executable can read.

        Raises:
            TypeError: If their layouts differ from those that the gradient was compiled for.
            IndexError: If a row index is out of bounds.
        """
        contiguous_samples = [np.ascontiguousarray(array) for array in samples]
        layouts = _get_row_layouts(contiguous_samples)
        if layouts != self._sample_layouts:
            raise TypeError(
                f"sample_inputs returned rows with the shapes and dtypes {layouts}, but the "
                f"gradient was compiled for {self._sample_layouts}"
            )
        program = self.executable.program
        if not program.has_valid_row_indices(contiguous_samples, _FIRST_SAMPLE_INDEX):
            raise IndexError("sample_inputs returned a row index that is out of bounds of the data")
        return contiguous_samples


def _get_row_layouts(arrays: Sequence[np.ndarray]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape[1:], array.dtype) for array in arrays]
