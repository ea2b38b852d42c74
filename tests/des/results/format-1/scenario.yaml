seed: 1
replicates: 1
workers:
  all:
    count: 2
    compute:
      kind: constant
      shift: 0.0
      value: [1.0, 2.0]
    slowdown: {kind: constant, shift: 0.0, value: 1.0}
    link: {latency: null, bandwidth: null, drop_probability: null}
    downlink: {latency: null, bandwidth: null, drop_probability: null}
    uplink: {latency: null, bandwidth: null, drop_probability: null}
    failures: null
    joins_at: null
    leaves_at: null
    sites: null
server:
  handling_time: {kind: constant, shift: 0.0, value: 0.0}
  ingress: null
  egress: null
  message_size: null
  retry_after: 1.0
incidents: []
workload:
  kind: quadratic
  dtype: float64
  centers:
  - [4.0]
  - [-3.0]
  curvatures: [2.0, 4.0]
  dim: null
  condition: null
  heterogeneity: null
  start: [5.0]
  noise: 0.0
algorithm: {kind: dude, label: null, step_size: null, local_steps: 1, local_step_size: null, 
    concurrency: null, clip: null, compress: null, start: wait, wait_for: 1, max_age: null}
optimizer:
  kind: sgd
  momentum: 0.0
  schedule: {kind: constant, every: null, factor: null, warmup: 0}
step_size: [0.01]
stop: {time: 30.0, updates: null}
evaluate: {points: 2, spacing: linear, every: null, every_updates: null}
target: null
tune: loss
events: true
vary:
  algorithm: [dude, asgd]
