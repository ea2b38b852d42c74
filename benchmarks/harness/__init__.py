"""The cases, measurements and output formatting that the benchmarks share."""
