"""Traces: measured durations and failures, loaded from tabular files."""
