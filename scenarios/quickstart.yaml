# The quick start: DuDe-SGD learns handwritten digits on ten workers, two of them slow.
#
#   des run quickstart.yaml
#   des run quickstart.yaml --set workers.slow.slowdown=16 --out results/slower

workers:                          # groups; worker ids count from 0 in the order written
  fast:
    count: 8
    compute: {kind: lognormal, mean: 100ms, std: 20ms}
    link: 5ms                     # one way, in both directions
  slow:
    count: 2
    compute: {kind: lognormal, mean: 100ms, std: 20ms}
    slowdown: 4                   # multiplies compute times
    link: {kind: exponential, mean: 20ms}

workload:
  kind: softmax
  data: digits                    # comes with scikit-learn, so nothing is downloaded
  partition: {kind: dirichlet, alpha: 0.5}    # each worker sees its own mix of digits
  batch_size: 32

algorithm: dude
step_size: auto                   # searches for the best; or write a number, or a grid as a list
stop: {time: 1min}                # simulated time

# To compare algorithms over five seeds, take the # off these lines:
# replicates: 5
# vary:
#   algorithm: [dude, asgd, sync]
