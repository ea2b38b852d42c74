"""The lines that `des check` and `des fit` print about a scenario's traces."""

import math

from des.cli.output import format_duration_literal, print_text
from des.scenario.config.scenario_config import ScenarioConfig
from des.scenario.config_tree import iter_config_values
from des.scenario.traces.duration_trace import DurationTrace
from des.scenario.traces.failure_trace import FailureTrace
from des.scenario.traces.trace_table import TraceTable
from workloads.common.type_aliases import Seconds


def print_trace_notes(config: ScenarioConfig) -> None:
    """Print the notes on each trace, and the outages of each failure trace."""
    lines = [
        f"{trace.path.name}: {note}."
        for _, trace in iter_config_values(config)
        if isinstance(trace, TraceTable)
        for note in list_trace_notes(trace)
    ]
    for name, group in config.workers.items():
        if isinstance(group.failures, FailureTrace):
            outages = group.failures.compute_outages(group.count)
            description = _describe_outages(outages, config.stop.time or math.inf)
            lines.append(f"Outages of {name}: {description}.")
    for line in dict.fromkeys(lines):
        print_text(line)


def list_trace_notes(trace: TraceTable) -> list[str]:
    """Return a sentence on each way in which the loaded `trace` differs from its file's rows."""
    metadata = trace.metadata
    notes = []
    if metadata.missing_row_count:
        note = f"{metadata.missing_row_count:,} blank rows are left out"
        if metadata.incomplete_row_count:
            note += ", with the sums or gaps that include them"
        notes.append(note)
    if isinstance(trace, DurationTrace) and trace.step:
        notes.append("Each step gets the mean time of its gap, so real steps may vary more")
    return notes


def _describe_outages(
    outages_by_worker: list[list[tuple[Seconds, Seconds]]], stop_time: Seconds
) -> str:
    """Summarize the (start, end) intervals that begin before `stop_time`."""
    intervals = [
        (start, end)
        for outages in outages_by_worker
        for start, end in outages
        if start < min(end, stop_time)
    ]
    if not intervals:
        return "none before the run ends"
    first_start = min(start for start, _ in intervals)
    parts = [f"{len(intervals):,}, the first at {format_duration_literal(first_start)}"]
    down_time = sum(min(end, stop_time) - start for start, end in intervals)
    if down_time < math.inf:
        parts.append(f"{format_duration_literal(down_time)} down in all")
    if departures := [start for start, end in intervals if end == math.inf]:
        verb = "ends" if len(departures) == 1 else "end"
        first_departure = format_duration_literal(min(departures))
        parts.append(f"{len(departures):,} never {verb}, from {first_departure} on")
    return "; ".join(parts)
