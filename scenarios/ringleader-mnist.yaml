# The Ringleader paper's experiment: 100 workers with 600 images each; worker i takes i + |N(0, i)|.
# On Fashion-MNIST instead: --set workload.data=fashion-mnist

workers:
  all:
    count: 100
    compute:
      kind: half_normal
      scale: {from: 1, to: 100, power: 0.5}
      shift: {from: 1, to: 100}

workload:
  kind: mlp
  hidden: [128]
  data: mnist
  standardize: true
  partition: {kind: dirichlet, alpha: 0.1, equal_size: true}
  batch_size: 4

stop: {time: 375000}
evaluate: {points: 15}

vary:
  algorithm:                      # each with a grid that suits its number of updates
    - {kind: dude, step_size: [0.0005, 0.001, 0.002, 0.004, 0.008]}
    - {kind: ringleader, step_size: [0.002, 0.004, 0.008, 0.016, 0.032]}
    - {kind: malenia, step_size: [0.075, 0.15, 0.3, 0.6, 1.2]}
