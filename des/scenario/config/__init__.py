"""The pydantic models of a scenario. Their docstrings generate docs/reference.md."""
