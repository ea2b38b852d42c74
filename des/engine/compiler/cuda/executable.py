"""A program compiled to CUDA kernels."""

from typing import override

import numpy as np

from des.engine.compiler.cuda.codegen import generate_source
from des.engine.compiler.cuda.expressions import BLOCK_SIZE
from des.engine.compiler.executable import Executable, get_address
from des.engine.compiler.ir import Program
from workloads.common.type_aliases import Array


class CudaExecutable(Executable):
    """A program's kernels, which run it for a batch of jobs."""

    def __init__(self, program: Program) -> None:
        import cupy

        super().__init__(program)
        source, kernels = generate_source(program)
        module = cupy.RawModule(code=source)
        self._cupy = cupy
        self._kernels = [
            (module.get_function(kernel.name), kernel.blocks_per_job) for kernel in kernels
        ]

    def allocate_scratch(self, job_count: int) -> Array:
        """Return scratch memory for `job_count` jobs, with one extra byte so it is never empty."""
        scratch: Array = self._cupy.empty(job_count * self.program.scratch_bytes + 1, np.uint8)
        return scratch

    def launch_kernels(self, scratch: Array, addresses: Array, job_count: int) -> None:
        """Launch all kernels. `addresses` has a row for each job, with those of its arguments."""
        for kernel, blocks_per_job in self._kernels:
            kernel((job_count * blocks_per_job,), (BLOCK_SIZE,), (scratch, addresses))

    @override
    def __call__(self, *arguments: Array) -> None:
        addresses = self._cupy.asarray(np.array(list(map(get_address, arguments)), np.int64))
        self.launch_kernels(self.allocate_scratch(1), addresses, 1)
