# A tiny PyTorch transformer on four sites, each with its own kind of text. It takes a minute.
# The texts were made from templates; put a folder of your own in their place.
#   des run texts.yaml --out texts-results && des report texts-results
workers:
  sites: {count: 4, compute: [1s, 1s, 1.5s, 3s], link: 1s}

workload:
  kind: torch
  model: tiny_transformer.py:Transformer
  metrics: tiny_transformer.py:score
  data: {kind: text, path: texts, context: 32}
  partition: {kind: by_column, column: file}
  batch_size: 8

step_size: [0.012, 0.024, 0.048]
stop: {time: 8min}
evaluate: {points: 8, rows: 128, grad_norm: false}
tune: {lowest: test_perplexity}

vary:
  algorithm:       # all take ten local steps of AdamW, and have their best power of 2 as their rate
    - {kind: diloco, local_steps: 10, server_rate: 0.5, label: diloco}
    - {kind: async_diloco, local_steps: 10, server_rate: 0.25, label: async_diloco}
    - {kind: dude, local_steps: 10, local_optimizer: adamw, server_rate: 0.125, label: dude}
