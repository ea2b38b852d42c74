"""Loads result directories into a `StudyView`: per-run metrics and the best step sizes."""
