seed: 1
replicates: 1
workers:
  all:
    count: 2
    compute: {kind: constant, shift: 0.0, value: 1.0}
    slowdown: {kind: constant, shift: 0.0, value: 3.0}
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
workload: null
algorithm: {kind: asgd, label: null, step_size: null, local_steps: 1, local_step_size: null, 
    concurrency: null, clip: null, compress: null}
optimizer:
  kind: sgd
  momentum: 0.0
  schedule: {kind: constant, every: null, factor: null, warmup: 0}
step_size: null
stop: {time: 6.0, updates: null}
evaluate: {points: 50, spacing: linear, every: null, every_updates: null}
target: null
tune: loss
events: true
vary:
  cost:
    low: {workers.all.slowdown: 3}
    high: {workers.all.slowdown: 1}
  asked:
    never: {}
  has_events:
    some: {}
  versions:
    old: {}
