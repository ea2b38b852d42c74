"""Formats measurements, and prints them as Markdown tables."""

import statistics
from collections.abc import Sequence


def format_spread(values: Sequence[float], digits: int = 1) -> str:
    """Return the median and range of `values`, as in "1.2 (1.1-1.4)"."""
    median = statistics.median(values)
    return f"{median:.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def format_ratios(
    numerators: Sequence[float], denominators: Sequence[float], digits: int = 1
) -> str:
    """Return the median and range of the pairwise ratios of two interleaved measurements."""
    pairs = zip(numerators, denominators, strict=True)
    return format_spread([numerator / denominator for numerator, denominator in pairs], digits)


def format_microseconds(rates: Sequence[float], digits: int = 1) -> str:
    """Return the microseconds per update at the median of `rates`, which are per second."""
    return f"{1e6 / statistics.median(rates):.{digits}f}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
