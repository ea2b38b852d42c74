# Phones that train at night; the old ones hold data of their own. Does more concurrency help?
#   des run phones.yaml --out phones && des report phones
replicates: 5

workers:
  new:
    count: 420
    compute: &compute {kind: lognormal, mean: 6s, std: 3s}     # of one local step
    slowdown: {kind: lognormal, mean: 1, std: 0.3}
    link: 1s
    failures: &nights {period: 24h, uptime: 12h, offset: {kind: uniform, low: 0, high: 24h}}
  old:
    count: 180
    compute: *compute
    slowdown: {kind: lognormal, mean: 4, std: 1.2}
    link: 1s
    failures: *nights

workload:
  kind: softmax
  data: digits
  partition: by_label           # so the old phones hold the digits 7, 8 and 9
  weights: equal
  l2: 0.01
  batch_size: 2

target: {gap: 0.2}
stop: {time: 6h, target: true}
evaluate: {points: 100, spacing: log}

vary:
  algorithm:
    # Over-selection: the slowest fifth are cancelled. The server's rate is searched for the methods
    # without rounds, so FedAvg gets that knob too.
    - {kind: fedavg, wait_for: 80%, server_rate: {tune: [4, 16, 64, 256]}, label: fedavg}
    - {kind: fedavg, wait_for: 80%, label: fedavg as published}
    - fedbuff
    - ca2fl                     # FedBuff with a cached gradient for each phone
  algorithm.local_steps: [5]
  algorithm.concurrency: [10, 40, 160]
