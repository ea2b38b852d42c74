# How much sooner does training end with more workers?
#   des run scaling.yaml --out scaling && des report scaling --baseline workers.all.count=1
replicates: 5

workers:
  all:
    count: 1
    compute: {kind: lognormal, mean: 100ms, std: 100ms}   # equal workers, uneven jobs
    link: 5ms

workload:
  kind: softmax
  data: digits
  l2: 0.01
  batch_size: 2                # noisy gradients, which more workers can average

target: {gap: 0.05}
stop: {time: 200s, target: true}
evaluate: {points: 150, spacing: log}

vary:
  algorithm: [dude, asgd, sync]
  workers.all.count: [1, 2, 4, 8, 16, 32]
