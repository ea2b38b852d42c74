# How does DuDe compare with its rivals as the workers' data grow more different?
#   des run heterogeneity.yaml --out heterogeneity && des report heterogeneity
replicates: 5

workers:
  fast:
    count: 5
    compute: &compute {kind: lognormal, mean: 100ms, std: 10ms}
    link: 5ms
  slow:
    count: 5
    compute: *compute
    link: 5ms
    slowdown: 10

workload:
  kind: softmax
  data: digits
  partition: {kind: dirichlet, alpha: 1}
  l2: 0.01
  batch_size: 32

target: {gap: 0.05}
stop: {time: 120s, target: true}
evaluate: {points: 100, spacing: log}

vary:
  algorithm: [dude, asgd, ringleader, rescaled, malenia, sync]
  workload.partition.alpha: [100, 1, 0.1, 0.01]   # from nearly equal data to few labels a worker
