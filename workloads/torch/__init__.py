"""A user's PyTorch module as a workload.

`inspection` runs the module on a few batches to infer how it must be called and what state it has.
`problem` then trains it on the replicas of `replica_pool`, and `evaluation` computes its metrics.

This file and `config` do not import PyTorch, so scenarios can be validated without it.
"""
