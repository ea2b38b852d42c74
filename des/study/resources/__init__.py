"""Estimating what runs cost, and allocating CPUs, GPUs, memory and disk space to them."""
