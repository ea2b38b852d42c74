# Two of eight workers sit in another region. At what latency does `sync` stop being best?
# The speed-ups answer that; a winner is named only where one algorithm surely beats both others.
#
#   des run cross-region.yaml
#   des plot results/cross-region sweep --baseline sync

replicates: 5
workers:
  local:
    count: 6
    compute: {kind: lognormal, mean: 100ms, std: 10ms}
    link: {latency: 0.5ms, bandwidth: 25Gbit/s}
  remote:
    count: 2
    compute: {kind: lognormal, mean: 100ms, std: 10ms}
    link: {latency: 40ms, bandwidth: 5Gbit/s}

server: {message_size: 10MB}      # the small model stands in for a larger one's traffic

workload:
  kind: softmax
  data: digits
  partition: {kind: dirichlet, alpha: 0.3}
  l2: 0.01

target: {gap: 0.05}
stop: {time: 40s, target: true}
evaluate: {points: 120, spacing: log}

vary:
  workers.remote.link.latency: [1ms, 10ms, 40ms, 150ms, 600ms]
  algorithm: [sync, dude, asgd]
