seed: 1
replicates: 1
workers:
  all:
    count: 2
    compute:
      kind: constant
      shift: 0.0
      value: [1.0, 2.0]
    slowdown: {kind: constant, shift: 0.0, value: 2.0}
    link: {latency: null, bandwidth: null, drop_probability: null}
    downlink: {latency: null, bandwidth: null, drop_probability: null}
    uplink: {latency: null, bandwidth: null, drop_probability: null}
    region: null
    price_per_hour: 3600.0
    failures: null
    joins_at: null
    leaves_at: null
    sites: null
regions: {}
server:
  handling_time: {kind: constant, shift: 0.0, value: 0.0}
  ingress: null
  egress: null
  message_size: null
  message_bits: null
  retry_after: 1.0
  give_up_after: 0.0
  restart_time: 0.0
incidents: []
workload:
  kind: quadratic
  dtype: float64
  weights: null
  centers:
  - [4.0]
  - [-3.0]
  curvatures: [2.0, 4.0]
  dim: null
  condition: null
  heterogeneity: null
  start: [5.0]
  noise: 0.0
algorithm:
  local_steps: 1
  local_epochs: null
  balance_steps: false
  local_optimizer: {kind: sgd, keep_state: true, momentum: 0.0}
  proximal: 0.0
  local_step_size: null
  optimizer: null
  concurrency: null
  clip: null
  compress: null
  kind: dude
  label: null
  step_size: null
  start: wait
  wait_for: 1
  max_age: null
  patience: never
optimizer:
  kind: sgd
  momentum: 0.0
  nesterov: false
  schedule: {kind: constant, every: null, factor: null, warmup: 0}
step_size: [0.01]
stop: {time: 12.0, updates: null, target: false}
evaluate: {points: 2, spacing: linear, every: null, every_updates: null, rows: null, grad_norm: true}
target: null
tune: null
events: true
vary:
  algorithm: [dude, asgd]
  goodput:
    low: {workers.all.slowdown: 2}
    high: {workers.all.slowdown: 1}
