# A noisy quadratic with Theorem 1's step size. Check the bounds with: des theory theory.yaml

replicates: 5
workers:
  all:
    count: 5
    compute: {kind: lognormal, mean: {from: 1, to: 3}, std: 0.3}

workload: {kind: quadratic, dim: 10, condition: 4, heterogeneity: 10, noise: 1}
algorithm: dude
step_size: theory
stop: {updates: 5000}
