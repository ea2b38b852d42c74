# A billion-parameter model's messages between three continents, on spot machines. What is soonest,
# and what is cheapest? The learning is a small stand-in model's; only the timing is the large one's.
#   des run continents.yaml --out continents && des report continents
replicates: 5

regions:      # one TCP stream from the US on Google Cloud, as measured by Erben et al.; made-up prices
  europe: {latency: 52ms, bandwidth: 210Mbit/s, price_per_gb: 0.08}
  asia: {latency: 79ms, bandwidth: 130Mbit/s, price_per_gb: 0.08}

workers:
  us: &spot
    count: 4
    compute: {kind: lognormal, mean: 1s, std: 100ms}
    link: {latency: 350us, bandwidth: 6.9Gbit/s}
    price_per_hour: 1
    failures:
      uptime: {kind: exponential, mean: 8h}
      downtime: {kind: lognormal, p50: 15min, p99: 2h}
  europe: {<<: *spot, region: europe}
  asia: {<<: *spot, region: asia}

server: {message_size: 2GB, message_bits: 16, give_up_after: 1min, restart_time: 30s}

# Equal data and noisy gradients: as in pretraining, progress needs many gradients.
workload: {kind: quadratic, dim: 16, condition: 30, heterogeneity: 0, noise: 4}

target: {gap: 0.005}
stop: {time: 1d, target: true}
evaluate: {points: 300, spacing: log}

vary:
  algorithm:       # all with Adam, and no weight decay, which the loss does not have
    - {kind: sync, transport: ring, optimizer: adam, label: ring sync}
    # With local steps the server's rate is a second knob. DuDe's is searched; the DiLoCos' own is 0.7.
    - {kind: dude, local_steps: 500, label: dude,
       local_optimizer: {kind: adamw, beta2: 0.95, weight_decay: 0}}
    - &diloco {kind: diloco, transport: ring, local_optimizer: {weight_decay: 0},
               label: ring diloco as published}
    - {<<: *diloco, server_rate: {tune: [0.044, 0.088, 0.175, 0.35]}, label: ring diloco}
    - &async {kind: async_diloco, local_optimizer: {weight_decay: 0}, label: async_diloco as published}
    - {<<: *async, server_rate: {tune: [0.011, 0.022, 0.044, 0.088]}, label: async_diloco}
