"""Outages and slowdowns of workers."""
