# Each worker holds one digit. How many local steps pay, and which method bears the drift?
#   des run drift.yaml --out drift && des report drift
replicates: 5

workers:
  sites:
    count: 10
    compute: {kind: lognormal, mean: 10ms, std: 3ms}   # of one local step
    link: {latency: 20ms, bandwidth: 100Mbit/s}
server: {message_size: 6MB}     # so a round trip's messages take as long as 100 steps

workload:
  kind: softmax
  data: digits
  partition: by_label
  weights: equal
  l2: 0.01
  batch_size: 1                 # noisy gradients, so that more steps have something to average

target: {gap: 0.1}
stop: {time: 300s, target: true}
evaluate: {points: 100, spacing: log}

vary:
  algorithm:
    # With local steps the server's rate is a second knob.
    - {kind: dude, server_rate: &rates {tune: [4, 16, 64]}}
    - {kind: fedavg, server_rate: *rates}
    - {kind: scaffold, server_rate: *rates}
    # At a rate of 1.
    - {kind: fedavg, label: fedavg as published}
    - {kind: fedprox, proximal: {tune: [0.01, 0.1, 1]}, label: fedprox as published}
    - {kind: scaffold, label: scaffold as published}
  algorithm.local_steps: [1, 4, 16, 64]
