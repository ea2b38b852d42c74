"""Scenarios: parsing, validation, sweep expansion and run ids."""
