# Spot instances are taken away and come back, with their shards. Whose data is missed meanwhile?
# To drive this with a recorded trace, see `failures` in docs/simulation.md.

replicates: 5
workers:
  reserved:
    count: 4
    compute: {kind: lognormal, mean: 1s, std: 200ms}
  spot:
    count: 8
    compute: {kind: lognormal, mean: 1s, std: 200ms}
    failures:
      uptime: {kind: exponential, mean: 5min}
      downtime: {kind: lognormal, p50: 40s, p99: 4min}

workload:
  kind: softmax
  data: digits
  partition: {kind: dirichlet, alpha: 0.3}
  l2: 0.01

stop: {time: 15min}
evaluate: {points: 30}

vary:
  algorithm: [dude, {kind: dude, patience: 10s}, asgd, sync, {kind: sync, deadline: 2s}]
