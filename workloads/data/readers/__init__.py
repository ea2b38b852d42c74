"""One reader per data format. Each returns a `Dataset` whose labels are not yet encoded."""
