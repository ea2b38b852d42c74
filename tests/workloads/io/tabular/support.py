"""Helpers for the tests of the table readers."""


def to_column_lists(table):
    """Return each column of `table` as a list, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("list")


def make_case_id(value):
    """Return a short ASCII test id for a parameter, which may be a file's entire content."""
    return None if isinstance(value, bytes) else ascii(value)[:30]
