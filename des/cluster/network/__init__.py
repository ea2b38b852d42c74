"""The network: latencies, bandwidth sharing and the ring all-reduce."""
