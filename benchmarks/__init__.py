"""Benchmarks. Run one from the repository root, as in `python -m benchmarks.speed`."""

import os

# Some machines pin an old OpenBLAS kernel, which would slow down every NumPy baseline.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
