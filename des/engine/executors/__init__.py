"""The executors of a plan: with eager NumPy, with an LLVM-compiled interpreter, or on a GPU.

Importing this package must not import llvmlite or CuPy, which may be missing or broken.
"""
