"""Deferred execution of the tape's arithmetic, batched over jobs and step sizes.

`engine` drives the stages: `interleave` reorders local steps, `plan` forms gradient batches,
`launch_table` binds compiled code to addresses, and one of the `executors` runs the result.
"""
