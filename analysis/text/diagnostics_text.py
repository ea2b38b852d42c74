"""Sentences that explain how the runs went: bottlenecks, downtime and cost."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.common import formatting
from analysis.stats import aggregates
from analysis.study import utilization
from analysis.study.study_view import StudyView
from analysis.study.utilization import Bottleneck
from analysis.text.scope import describe_scope
from workloads.common.errors import Diagnostic

# For each activity, its name as a bottleneck, and the phrase after "spend 50% of their time".
_ACTIVITY_PHRASES = {
    "compute": ("compute", "computing"),
    "links": ("the links", "on the links"),
    "server": ("the server", "waiting for the server"),
    "barrier": ("the barrier", "waiting for other workers"),
    "down": ("time spent down", "down"),
}
# The fractions of the time from which these are reported although they are not the bottleneck.
_MIN_DOWNTIME_FRACTION = 0.1
_MIN_REGION_LINK_FRACTION = 0.5


def describe_diagnostics(study_view: StudyView) -> list[Diagnostic]:
    """Return the sentences about the selected settings' bottlenecks, downtime and cost."""
    bottlenecks = {
        setting_id: bottleneck
        for setting_id, bottleneck in aggregates.find_bottlenecks(study_view).items()
        if setting_id in study_view.selected_settings
    }
    return [
        *_describe_bottlenecks(study_view, bottlenecks),
        *_describe_region_links(study_view, bottlenecks),
        *_describe_downtime(study_view, bottlenecks),
        *_describe_lowest_cost(study_view),
    ]


def _format_percent_range(fractions: pd.Series | list[float]) -> str:
    return formatting.format_range(f"{min(fractions):.0%}", f"{max(fractions):.0%}")


def _describe_bottlenecks(
    study_view: StudyView, bottlenecks: dict[int, Bottleneck]
) -> Iterator[Diagnostic]:
    """Yield one sentence for each distinct bottleneck."""
    groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for setting_id, bottleneck in bottlenecks.items():
        groups[bottleneck.label, bottleneck.is_via_barrier].append(setting_id)
    for _, setting_ids in sorted(groups.items()):
        bottleneck = bottlenecks[setting_ids[0]]
        if bottleneck.activity == utilization.REGION_LINK:
            name, phrase = f"the link of {bottleneck.region}", "on it"
        else:
            name, phrase = _ACTIVITY_PHRASES[bottleneck.activity]
        subject = "the others wait for its workers, who" if bottleneck.is_via_barrier else "workers"
        fractions = [bottlenecks[setting_id].fraction for setting_id in setting_ids]
        yield Diagnostic(
            "straggler_link" if bottleneck.is_via_barrier else "bottleneck",
            f"The bottleneck is {name}{describe_scope(study_view, setting_ids)}: "
            f"{subject} spend {_format_percent_range(fractions)} of their time {phrase}.",
        )


def _describe_region_links(
    study_view: StudyView, bottlenecks: dict[int, Bottleneck]
) -> Iterator[Diagnostic]:
    """Report links that slow down their region without being the cluster's bottleneck."""
    totals = aggregates.compute_region_utilization(study_view)
    busy_times = totals[list(utilization.BUSY_ACTIVITIES)].sum(axis=1)
    fractions = utilization.compute_region_link_time(totals) / busy_times
    slow_links: dict[str, dict[int, float]] = defaultdict(dict)
    for (setting_id, region), fraction in fractions[fractions > _MIN_REGION_LINK_FRACTION].items():
        if setting_id in bottlenecks and bottlenecks[setting_id].region != region:
            slow_links[region][setting_id] = fraction
    for region, fraction_by_setting in sorted(slow_links.items()):
        percentages = _format_percent_range(list(fraction_by_setting.values()))
        scope = describe_scope(study_view, fraction_by_setting.keys())
        message = f"Workers in {region} spend {percentages} of their time on its link{scope}."
        yield Diagnostic("slow_region_link", message)


def _describe_downtime(
    study_view: StudyView, bottlenecks: dict[int, Bottleneck]
) -> Iterator[Diagnostic]:
    """Report substantial downtime in settings that have another bottleneck."""
    setting_ids = [
        setting_id
        for setting_id, bottleneck in bottlenecks.items()
        if bottleneck.activity != "down"
    ]
    means = aggregates.compute_metric_means(study_view, ["down_share"])
    fractions = means["down_share"].reindex(setting_ids)
    fractions = fractions[fractions >= _MIN_DOWNTIME_FRACTION]
    if not fractions.empty:
        message = f"Workers are down for {_format_percent_range(fractions)} of their time."
        yield Diagnostic("downtime", message)


def _describe_lowest_cost(study_view: StudyView) -> Iterator[Diagnostic]:
    """Name the two settings that reach the target at the lowest cost."""
    if not study_view.has_metric("cost_to_target") or not study_view.has_multiple_algorithms:
        return
    means = aggregates.compute_metric_means(study_view, ["cost_to_target"])
    costs = study_view.filter_selected(means)["cost_to_target"]
    lowest_costs = costs[np.isfinite(costs)].sort_values(kind="stable").head(2)
    entries = [
        f"{study_view.format_setting_name(setting_id)}, {formatting.format_number(cost)}"
        for setting_id, cost in lowest_costs.items()
    ]
    if entries:
        message = f"The lowest mean cost to the target: {'; next is '.join(entries)}."
        yield Diagnostic("lowest_cost", message)
