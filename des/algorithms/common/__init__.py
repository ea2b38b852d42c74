"""Building blocks that several algorithms share: rounds, barriers, aggregation and eviction."""
