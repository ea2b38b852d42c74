"""Reads several result directories (*sources*) as one study.

Sources that differ in more than their algorithms, seeds, step sizes and varied values are not
comparable. They become separate cases of an additional varied key: `SOURCE_KEY`, with the
prefix `result_` if a source varies a key of that name.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.errors import AnalysisError
from analysis.study.merged_ids import Identity, MergedIds
from des import InputError, Results
from des.results import schemas
from des.results.schemas import VARIED_PREFIX
from des.scenario import ranges, yaml_io
from des.scenario.dotted_keys import get_varied_keys, replace_value, split_key
from des.scenario.run_id import compute_digest, find_differences
from workloads.common.errors import Diagnostic
from workloads.common.units import parse_quantity

ResultsSource = Results | str | os.PathLike[str] | Sequence[Results | str | os.PathLike[str]]
SOURCE_KEY = "folder"
# Sources that differ only in these keys are comparable.
_IGNORED_KEYS = ("algorithm", "optimizer", "rules", "target", "stop.target", "evaluate", "events")
# Temporary columns of `runs`, which `_disambiguate_labels` consumes. Until then, every varied key
# is in the column `vary.KEY`, so that it collides neither with these nor with any source's columns.
_SOURCE_NAME_COLUMN = "source_name"
_ALGORITHM_DIGEST_COLUMN = "algorithm_digest"


def open_results(source: ResultsSource) -> Results:
    """Open a `Results` or a path, or merge a list or tuple of them."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    sources: list[Results] = [
        Results(item) if isinstance(item, str | os.PathLike) else item for item in items
    ]
    if not sources:
        raise AnalysisError(
            "`results` is empty: pass at least one result directory.",
            code="no_results",
            key="results",
        )
    return sources[0] if len(sources) == 1 else MergedResults(sources)


def get_sources(results: Results) -> list[Results]:
    """Return the individual directories that `results` consists of."""
    return results.sources if isinstance(results, MergedResults) else [results]


def get_requested_runs(results: Results) -> pd.DataFrame:
    """Return the runs of the current scenario, without those retained from an earlier one.

    Raises:
        AnalysisError: There are none.
    """
    runs = results.runs[results.runs["asked"]].reset_index(drop=True)
    if runs.empty:
        raise AnalysisError(f"{results.path} has no finished run yet.", code="no_finished_runs")
    return runs


def iter_source_ids(
    results: Results, id_column: str, merged_ids: Iterable[str]
) -> Iterator[tuple[Results, dict[str, str]]]:
    """Yield each source, with a mapping from its source ids to those of `merged_ids` to read there.

    `id_column` is `run` or `timeline`. An id that several sources have is read from the first.
    """
    remaining_ids = set(merged_ids)
    if not isinstance(results, MergedResults):
        yield results, {merged_id: merged_id for merged_id in remaining_ids}
        return
    for source, id_maps in zip(results.sources, results.id_maps, strict=True):
        id_map = {
            source_id: merged_id
            for source_id, merged_id in id_maps[id_column].items()
            if merged_id in remaining_ids
        }
        yield source, id_map
        remaining_ids -= set(id_map.values())


class MergedResults(Results):
    """The union of several result directories, in which a duplicate run counts once.

    The path, the manifest and the settings other than `vary` are those of the first source.

    Attributes:
        sources: The directories that are merged.
        id_maps: For each source, the mapping from its ids to merged ids.
        config_differences: Why the first two groups of sources are not comparable. Empty if all
            sources are comparable.
    """

    def __init__(self, sources: list[Results]) -> None:
        # `Results.__init__` reads a single directory, so its attributes are assigned here instead.
        self.sources = sources
        self.path = sources[0].path
        self.tuned = _merge_names(source.tuned for source in sources)
        self.own_metrics = _merge_names(source.own_metrics for source in sources)
        self.scenario_text = "---\n".join(yaml_io.dump_yaml(source.settings) for source in sources)
        self._vary = _merge_vary(sources)

        source_keys = _merge_names(source.manifest["varied"] for source in sources)
        case_keys = [key for key in source_keys if key != "algorithm"]
        merged_ids = MergedIds(varies_events="events" in get_varied_keys(self._vary))
        members = [
            _SourceResults(source, name, case_keys, self._vary, merged_ids)
            for source, name in zip(sources, _assign_source_names(sources), strict=True)
        ]
        self.id_maps = [member.id_maps for member in members]

        groups = _group_comparable(members)
        source_key = None
        self.config_differences: list[Diagnostic] = []
        if len(groups) > 1:
            source_key = SOURCE_KEY
            while source_key in source_keys:
                source_key = f"result_{source_key}"
            self.config_differences = groups[0][0].find_differences(groups[1][0])
        varied_keys = [source_key, *source_keys] if source_key else source_keys
        is_complete = all(source.manifest.get("complete", True) for source in sources)
        self.manifest = sources[0].manifest | {"varied": varied_keys, "complete": is_complete}

        new_names = {VARIED_PREFIX + key: column for key, column in self.varied_columns.items()}
        runs = _disambiguate_labels(_concat_runs(groups, source_key), list(new_names))
        for column in new_names:
            if not pd.api.types.is_numeric_dtype(runs[column]):
                runs[column] = runs[column].map(formatting.format_varied_value)
        self.runs = runs.rename(columns=new_names)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.sources[0].settings | {"vary": self._vary}

    @override
    def _read_table(self, table_name: str) -> pd.DataFrame:
        columns = list(schemas.get_schema(table_name, *self.own_metrics).names)
        return pd.concat(self.pieces(table_name, columns), ignore_index=True)

    @override
    def pieces(self, name: str, columns: list[str]) -> Iterator[pd.DataFrame]:
        """Yield `columns` of the table `name` from all sources, in chunks, with merged ids."""
        id_column = schemas.get_id_column(name)
        for source, id_map in iter_source_ids(self, id_column, self.runs[id_column]):
            available = schemas.get_schema(name, *source.own_metrics).names
            source_columns = [column for column in available if column in (id_column, *columns)]
            for chunk in source.pieces(name, source_columns):
                rows = chunk[chunk[id_column].isin(id_map.keys())]
                merged_ids = rows[id_column].map(id_map).astype(rows[id_column].dtype)
                yield rows.assign(**{id_column: merged_ids}).reindex(columns=columns)


class _SourceResults:
    """One source, prepared for merging.

    Attributes:
        name: The display name.
        id_maps: The mapping from source ids to merged ids.
        runs: The requested runs, with merged ids and a column `vary.KEY` for each of `case_keys`.
        case_identities: The identity of each case, without `_IGNORED_KEYS`.
        base_identity: The identity of the first case, also without the varied keys.
    """

    def __init__(
        self,
        source: Results,
        name: str,
        case_keys: list[str],
        vary: Mapping[str, Any],
        merged_ids: MergedIds,
    ) -> None:
        new_names = {column: VARIED_PREFIX + key for key, column in source.varied_columns.items()}
        runs = get_requested_runs(source).rename(columns=new_names)
        identities = merged_ids.read_identities(source, set(runs["seed"]))
        self.name = name
        self.id_maps = merged_ids.build_id_maps(runs, identities)

        first_identity = identities[runs["timeline"][0]]
        fixed_values = {
            VARIED_PREFIX + key: _get_fixed_value(key, first_identity, source.settings)
            for key in case_keys
            if VARIED_PREFIX + key not in runs
        }
        runs = runs.assign(**fixed_values)
        runs[_SOURCE_NAME_COLUMN] = name
        case_columns = [VARIED_PREFIX + key for key in case_keys]
        timelines = runs.groupby([*case_columns, "algorithm"], dropna=False)["timeline"]
        runs[_ALGORITHM_DIGEST_COLUMN] = timelines.transform(
            lambda ids: _hash_algorithm_identity([identities[key] for key in ids], source.tuned)
        )
        self.runs = runs.assign(
            **{column: runs[column].map(id_map) for column, id_map in self.id_maps.items()}
        )

        first_runs = runs.drop_duplicates(case_columns) if case_columns else runs[:1]
        self.case_identities: dict[str, Identity] = {}
        for run in first_runs.to_dict("records"):
            case = repr([run[column] for column in case_columns])
            self.case_identities[case] = _drop_keys(identities[run["timeline"]], _IGNORED_KEYS)
        first_case_identity = next(iter(self.case_identities.values()))
        self.base_identity = _drop_keys(first_case_identity, get_varied_keys(vary))

    def find_differences(self, other: _SourceResults) -> list[Diagnostic]:
        """Describe the first shared case that differs in `other`. Empty if they are comparable.

        Sources without a shared case are compared by `base_identity`.
        """
        shared_cases = [case for case in self.case_identities if case in other.case_identities]
        if not shared_cases:
            return find_differences(self.base_identity, other.base_identity)
        for case in shared_cases:
            differences = find_differences(self.case_identities[case], other.case_identities[case])
            if differences:
                return differences
        return []


def _merge_names(name_lists: Iterable[Iterable[str]]) -> list[str]:
    """Concatenate `name_lists`, without duplicates."""
    return list(dict.fromkeys(name for names in name_lists for name in names))


def _assign_source_names(sources: list[Results]) -> list[str]:
    """Name `sources` by the fewest trailing path components that distinguish them."""
    paths = [Path(os.path.abspath(source.path)).parts for source in sources]
    for depth in count(1):
        if len({path[-depth:] for path in paths}) == len(set(paths)):
            break
    return ["/".join(path[-depth:]) for path in paths]


def _group_comparable(members: list[_SourceResults]) -> list[list[_SourceResults]]:
    """Partition `members` greedily into groups whose sources are pairwise comparable."""
    groups: list[list[_SourceResults]] = []
    for member in members:
        for group in groups:
            if not any(member.find_differences(other) for other in group):
                group.append(member)
                break
        else:
            groups.append([member])
    return groups


def _concat_runs(groups: list[list[_SourceResults]], source_key: str | None) -> pd.DataFrame:
    """Concatenate and deduplicate the runs. The varied key `source_key` names each run's group."""
    tables = []
    for group in groups:
        runs = pd.concat([member.runs for member in group])
        if source_key:
            names = dict.fromkeys(member.name for member in group)
            runs[VARIED_PREFIX + source_key] = " + ".join(names)
        tables.append(runs)
    return pd.concat(tables, ignore_index=True).drop_duplicates("run", ignore_index=True)


def _disambiguate_labels(runs: pd.DataFrame, case_columns: list[str]) -> pd.DataFrame:
    """Relabel different algorithms that share a label in one case as `LABEL in SOURCE`."""
    keys = [*case_columns, "algorithm"]
    by_label = runs.groupby(keys, dropna=False)
    is_ambiguous = by_label[_ALGORITHM_DIGEST_COLUMN].transform("nunique") > 1
    by_digest = runs.groupby([*keys, _ALGORITHM_DIGEST_COLUMN], dropna=False)
    qualified_labels = (
        runs["algorithm"] + " in " + by_digest[_SOURCE_NAME_COLUMN].transform("first")
    )
    runs["algorithm"] = runs["algorithm"].mask(is_ambiguous, qualified_labels)
    return runs.drop(columns=[_SOURCE_NAME_COLUMN, _ALGORITHM_DIGEST_COLUMN])


def _hash_algorithm_identity(identities: list[Identity], tuned_columns: list[str]) -> str:
    """Hash what the `identities` of one algorithm share: all but `events` and the tuned options."""
    options = [column.removeprefix("tuned.") for column in tuned_columns]
    ignored_keys = [*options, *(f"algorithm.{option}" for option in options), "events"]
    shared_parts = [_drop_keys(identity, ignored_keys) for identity in identities]
    # An identity omits a whole section if its tuned options are at their defaults.
    return compute_digest(max(shared_parts, key=lambda part: len(str(part))))


def _drop_keys(identity: Identity, keys: Iterable[str]) -> Identity:
    """Return a copy of `identity` without the dotted `keys`."""
    for key in keys:
        with suppress(InputError):  # The key's parent exists only in other cases.
            identity = replace_value(identity, split_key(key), None)
    return _strip_nulls(identity)


def _strip_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Return `mapping` without None values and empty dicts, recursively."""
    stripped = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            if child := _strip_nulls(value):
                stripped[key] = child
        elif value is not None:
            stripped[key] = value
    return stripped


def _get_dotted_value(data: object, key: str) -> object:
    """Return the value at the dotted `key` in nested mappings, or None."""
    for name in split_key(key):
        data = data.get(name) if isinstance(data, Mapping) else None
    return data


def _get_fixed_value(key: str, identity: Identity, settings: Mapping[str, Any]) -> float | str:
    """Return a source's value of a `key` that only other sources vary, as a cell of `runs`."""
    value = _get_dotted_value(identity, key)
    if value is None:  # An identity omits defaults.
        value = _get_dotted_value(settings, f"{key}.kind") or _get_dotted_value(settings, key)
    value = _to_short_form(value)
    if (number := parse_quantity(value)) is not None:
        return number
    if value is None or isinstance(value, str):
        return value or np.nan
    return yaml_io.dump_yaml(value, one_line=True)


def _to_short_form(value: object) -> object:
    """Unwrap a config that has a short form: `{kind: constant, value: 2}` becomes 2."""
    while isinstance(value, Mapping):
        fields = {key: item for key, item in value.items() if (key, item) != ("kind", "constant")}
        if fields.keys() not in ({"value"}, {"latency"}, {"kind"}):
            break
        [value] = fields.values()
    return value


def _merge_vary(sources: list[Results]) -> dict[str, Any]:
    """Return the union of the sources' `vary` sections. A range contributes its two ends."""
    value_lists: dict[str, list[Any]] = defaultdict(list)
    named_cases: dict[str, dict[str, Any]] = defaultdict(dict)
    for source in sources:
        for key, values in (source.settings.get("vary") or {}).items():
            if isinstance(values, Mapping) and not ranges.is_range(values):
                named_cases[key] |= values
            else:
                value_lists[key] += ranges.get_raw_values(values)
    return {**value_lists, **named_cases}
