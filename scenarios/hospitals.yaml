# Four hospitals train one model, and the Swiss one is slow. `worker_metrics` has each one's accuracy.
# It needs heart_disease.csv beside it: the four-site UCI Heart Disease table (Janosi, Steinbrunn,
# Pfisterer and Detrano), with 920 rows, the hospital in `dataset` and the diagnosis in `num`.

replicates: 5
workers:
  others:
    sites: [Cleveland, Hungary, VA Long Beach]      # one worker each
    compute: {kind: lognormal, mean: 1s, std: 200ms}
  swiss:
    sites: [Switzerland]
    compute: {kind: lognormal, mean: 1s, std: 200ms}
    slowdown: 10

workload:
  kind: logistic
  data: {kind: table, path: heart_disease.csv, label: num, positive: [1, 2, 3, 4], drop: id}
  partition: {kind: by_column, column: dataset}
  batch_size: 16
  l2: 0.01

stop: {time: 30min}

vary:
  algorithm: [dude, asgd, sync]
