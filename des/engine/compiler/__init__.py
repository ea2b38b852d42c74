"""A tracing JIT compiler for array code, with an LLVM backend and a CUDA backend.

`tracer` turns a function into a program of `ir` primitives, `llvm` or `cuda` turns that into an
`Executable`, and `verify` compares the executable with the function. Importing this package must
not import llvmlite or CuPy, which may be missing or broken.
"""
