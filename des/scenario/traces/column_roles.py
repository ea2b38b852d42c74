"""Detection of columns that a trace does not name, but that change the meaning of its rows.

A finding only leads to an error that names the key to set. It never changes a result.
"""

from collections.abc import Iterable

import pandas as pd

from des.scenario.traces.column_units import split_words
from workloads.common.type_aliases import Array

_ID_WORDS = ("id", "idx", "index", "name", "no", "num", "number")
_STEP_NOUNS = ("step", "steps", "it", "iter", "iters", "iteration", "iterations", "batch", "update")
_WORKER_NOUNS = ("worker", "rank", "node", "host", "hostname", "client", "machine")
_SERIES_NOUNS = ("zone", "az", "region", "cluster", "pool", "partition", "site", "datacenter")
_ANNOTATION_NOUNS = ("event", "action", "change", "reason", "cause", "note", "comment", "message")
# A counter may restart, as in each epoch, but it rises at least this many times as often.
_MIN_RISES_PER_RESTART = 3


def _get_noun(column_name: str) -> str:
    """Return the last word of a name that is not a word such as `id`."""
    return next((word for word in reversed(split_words(column_name)) if word not in _ID_WORDS), "")


def _is_interleaved(column: pd.Series) -> bool:
    """Return whether a value of `column` recurs after another value."""
    codes, distinct_values = column.dropna().factorize()
    return bool((codes[1:] != codes[:-1]).sum() >= max(len(distinct_values), 1))


def find_worker_column(table: pd.DataFrame) -> str | None:
    """Return a column that is named like a worker's id, and whose values alternate."""
    names = (name for name in table.columns if _get_noun(name) in _WORKER_NOUNS)
    return next((name for name in names if _is_interleaved(table[name])), None)


def find_summed_worker_column(
    table: pd.DataFrame, sum_by: list[str], filtered_names: Iterable[str]
) -> str | None:
    """Return a column that is named like a worker's id, and varies within a sum over `sum_by`.

    If such a column is among `filtered_names`, the user has chosen the workers, and None results.
    """
    names = [name for name in table.columns if _get_noun(name) in _WORKER_NOUNS]
    if not set(names).isdisjoint(filtered_names):
        return None
    sums = table.groupby([table[name] for name in sum_by])
    varying_names = [name for name in names if sums[name].nunique().max() > 1]
    return max(varying_names, key=lambda name: table[name].nunique(), default=None)


def find_step_column(table: pd.DataFrame, ranks: Array, *, allow_repeats: bool) -> str | None:
    """Return a step counter that does not rise by 1 between each worker's successive rows.

    Args:
        table: The rows, in the order of time.
        ranks: The worker of each row.
        allow_repeats: Whether a step may have several rows.
    """
    for name in table.columns:
        if _get_noun(name) not in _STEP_NOUNS:
            continue
        steps = pd.to_numeric(table[name].astype(str), errors="coerce").astype(float)
        # A counter that all workers share rises by 1 with each row of the file.
        if (steps.dropna() % 1).any() or (steps.diff().iloc[1:] == 1).all():
            continue
        increments = steps.groupby(ranks).ffill().groupby(ranks).diff()
        rise_count = (increments > 0).sum()
        is_counter = rise_count and rise_count >= _MIN_RISES_PER_RESTART * (increments < 0).sum()
        has_repeats = (increments == 0).any() and not allow_repeats
        if is_counter and (has_repeats or (increments > 1).any()):
            return str(name)
    return None


def find_series_column(table: pd.DataFrame, times: Array, series_ids: Array) -> str | None:
    """Return a column, such as a zone, that may divide a series of machine counts into several.

    Args:
        table: The columns other than the time and the count, sorted by `times`.
        times: The time of each row.
        series_ids: The known series of each row.
    """
    for name in table.columns:
        column = table[name]
        noun = _get_noun(name)
        if column.groupby(series_ids).nunique().max() <= 1:
            continue
        if noun in _SERIES_NOUNS:
            return str(name)
        if column.isna().any():
            continue
        differs_at_one_time = column.groupby([series_ids, times]).nunique().max() > 1
        if column.dtype.kind in "iuf":
            is_label = 2 * column.nunique() <= len(column) and not (column % 1).any()
            if is_label and differs_at_one_time:
                return str(name)
        elif differs_at_one_time or (noun not in _ANNOTATION_NOUNS and _is_interleaved(column)):
            return str(name)
    return None
