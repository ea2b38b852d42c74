"""Fails a property test whose examples rarely reach its assertions."""

import inspect
from collections import Counter
from contextlib import contextmanager

from workloads.common.errors import InputError


def require_coverage(**min_counts):
    """Return a decorator, for use above `@given`, that requires `min_counts` of each outcome.

    The test increments its first parameter, the counter `seen`. Keep each minimum well below the
    usual count, since the examples change with Hypothesis and with the code.
    """

    def decorate(test):
        def run_and_check_counts(**fixtures):
            seen = Counter()
            test(seen=seen, **fixtures)
            too_low = {name: seen[name] for name, count in min_counts.items() if seen[name] < count}
            assert not too_low, f"expected at least {min_counts} examples, got {too_low}"

        parameters = inspect.signature(test).parameters.values()
        fixtures = [parameter for parameter in parameters if parameter.name != "seen"]
        run_and_check_counts.__signature__ = inspect.Signature(fixtures)
        return run_and_check_counts

    return decorate


@contextmanager
def count_input_errors(seen):
    """Suppress an `InputError`, and count the block as "refused" if it raised one, else "read"."""
    try:
        yield
    except InputError:
        seen["refused"] += 1
    else:
        seen["read"] += 1
