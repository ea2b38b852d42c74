"""Objectives and their gradients, written as array code.

Array code uses only NumPy's ufuncs and an `ArrayBackend`, so that the engine can run it on NumPy
or CuPy, or trace and compile it. Its arrays have two leading axes: one for the jobs that are
computed together, and one for the runs (step sizes) that share those jobs. Models `w` have the
shape (jobs, runs, parameters), and a network's activations (jobs, runs, features..., batch).
"""
