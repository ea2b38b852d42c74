# Timing only: what a heavy tail of compute times costs a barrier, and what dropping the slowest saves.

replicates: 5
workers:
  all:
    count: 64
    compute: {kind: pareto, p50: 100ms, p99: 1s}
    link: 1ms

stop: {time: 2min}

vary:
  workers.all.compute.p99: [150ms, 400ms, 1s, 4s]
  algorithm: [sync, {kind: sync, wait_for: 58}, {kind: sync, deadline: 250ms}, dude]
