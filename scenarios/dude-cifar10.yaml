# The DuDe paper's experiment: a small CNN on a Dirichlet split, against its five baselines.
# The settings are likely ones, not checked against the paper. It downloads 170 MB and runs for hours.
# It keeps the paper's grid of step sizes, so its verdict may be `untuned`.
# On Fashion-MNIST instead: --set workload.data=fashion-mnist

replicates: 3
workers:
  all:
    count: 10
    compute: 1s
    slowdown: {kind: normal, mean: 1, std: 1}       # one fixed speed for each worker and seed

workload:
  kind: cnn
  data: cifar10
  partition: {kind: dirichlet, alpha: 0.1}
  batch_size: 64

step_size: [0.001, 0.005, 0.01]
stop: {time: 2000s}
evaluate: {points: 10}

vary:
  algorithm: [dude, sync, asgd, uniform, shuffled, {kind: fedbuff, buffer: 5}]
  workload.partition.alpha: [0.1, 0.5]
  workers.all.slowdown.std: [1, 5]
