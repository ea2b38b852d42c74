"""The CUDA backend, which generates kernels for fixed shapes. CuPy compiles and launches them.

A GPU computes a small gradient faster than Python can launch its kernels. So the executor captures
the kernels of a gradient batch once, as a CUDA graph, and each later batch is a single launch.
"""
