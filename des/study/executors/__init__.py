"""Executors: the threads, child processes and Dask workers that run tasks."""
