# Your own algorithm, from clipped_dude.py, against the DuDe that it changes.

replicates: 3
workers:
  all:
    count: 8
    compute: {kind: lognormal, mean: {from: 100ms, to: 800ms}, std: 50ms}

workload:
  kind: softmax
  data: digits
  partition: {kind: dirichlet, alpha: 0.3}
  batch_size: 4

stop: {time: 1min}

vary:
  algorithm:
    - {kind: dude, start: zeros}      # starts as yours does, so only the clipping differs
    - {kind: clipped_dude.py:ClippedDuDe, radius: 0.5}
