# The DuDe paper's experiment at a size for two cores (about 6 minutes), on Fashion-MNIST.

replicates: 3
workers:
  all:
    count: 10
    compute: 1s
    slowdown: {kind: normal, mean: 1, std: 1}       # one fixed speed for each worker and seed

workload:
  kind: cnn
  data: fashion-mnist
  partition: {kind: dirichlet, alpha: 0.1}
  batch_size: 64

stop: {time: 300s}
evaluate: {points: 1}

vary:
  algorithm:                      # those that step less often get larger steps
    - {kind: dude, step_size: [0.001, 0.003, 0.01, 0.03]}
    - {kind: asgd, step_size: [0.003, 0.01, 0.03, 0.1]}
    - {kind: uniform, step_size: [0.01, 0.03, 0.1]}
    - {kind: shuffled, step_size: [0.01, 0.03, 0.1]}
    - {kind: fedbuff, buffer: 5, step_size: [0.01, 0.03, 0.1, 0.3]}
    - {kind: sync, step_size: [0.03, 0.1, 0.3]}
