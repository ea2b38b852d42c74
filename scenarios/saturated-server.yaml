# Timing only: more workers stop helping once the server's network or its queue is full.

workers:
  all:
    count: 8
    compute: {kind: lognormal, mean: 500ms, std: 100ms}
    link: {latency: 1ms, bandwidth: 10Gbit/s}

server:
  message_size: 100MB
  ingress: 40Gbit/s               # room for 50 uploads a second
  egress: 40Gbit/s
  handling_time: 5ms              # room for 200

algorithm: dude
stop: {time: 2min}

vary:
  workers.all.count: [8, 16, 32, 64, 128]
  network:                        # named cases move several keys together
    40G: {}
    400G: {server.ingress: 400Gbit/s, server.egress: 400Gbit/s}
