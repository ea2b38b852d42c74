"""The LLVM backend, which compiles a program to machine code for the host CPU and fixed shapes.

On small arrays, NumPy's time goes to call overhead. A compiled program is a single call.
"""
