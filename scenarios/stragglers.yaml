# Where does asynchrony overtake sync as the stragglers get worse?
#   des run stragglers.yaml --out stragglers && des report stragglers
replicates: 5

workers:
  fast:
    count: 8
    compute: &compute {kind: lognormal, mean: 100ms, std: 10ms}
    link: 5ms
  slow:
    count: 2
    compute: *compute
    link: 5ms

workload:
  kind: softmax
  data: digits
  partition: {kind: dirichlet, alpha: 1}
  l2: 0.01
  batch_size: 32

target: {gap: 0.05}
stop: {time: 60s, target: true}
evaluate: {points: 150, spacing: log}

vary:
  algorithm: [dude, asgd, sync]
  workers.slow.slowdown: [1, 2, 4, 8, 16]
