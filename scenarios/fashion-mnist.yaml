# An MLP on Fashion-MNIST under DuDe, with very different data on each worker and three stragglers.
# The data is found where Debian's dataset-fashion-mnist puts it, or else downloaded (30 MB).

workers:
  fast:
    count: 7
    compute: {kind: lognormal, mean: 100ms, std: 20ms}
    link: {kind: exponential, mean: 5ms}
  stragglers:
    count: 3
    compute: {kind: pareto, mean: 100ms, shape: 2.5}
    slowdown: 4
    link: {kind: exponential, mean: 20ms}

workload:
  kind: mlp
  hidden: [128]
  data: fashion-mnist
  partition: {kind: dirichlet, alpha: 0.1}
  batch_size: 64

algorithm: dude
step_size: 0.01
stop: {time: 10min}
evaluate: {points: 20}
