"""The exact wording of the answer. No other test of `analysis` depends on it."""

import pytest

import analysis
from analysis.study.study_view import StudyView
from analysis.text.threshold_text import describe_estimate
from analysis.threshold.bisection import SearchRange
from analysis.threshold.criterion import ThresholdCriterion
from analysis.threshold.result import ThresholdEstimate
from tests.analysis.helpers import get_messages
from tests.analysis.result_builders import (
    INF,
    TARGET,
    add_diverging_neighbors,
    make_results,
    make_run,
    make_seed_runs,
)


def make_tuned_results(*seed_runs, **options):
    runs = [run for runs in seed_runs for run in runs]
    return make_results(add_diverging_neighbors(runs), **options)


def make_sweep_results(times_by_label):
    """Return results with the given times to the target at k = 1, 2, ..."""
    seed_runs = [
        make_seed_runs(label, drop_time=[time] * 3, k=float(k))
        for label, times in times_by_label.items()
        for k, time in enumerate(times, start=1)
    ]
    return make_tuned_results(*seed_runs, varied=["k"], target=TARGET)


ANSWER_SNAPSHOTS = [
    (
        make_results([make_run(drop_time=7)], target=TARGET),
        "single_setting",
        "dude made 100 updates and ended at loss 0.5. It reached loss ≤ 0.5 after 7 s.",
    ),
    (
        make_results([make_run(curve={0: INF})]),
        "single_setting",
        "dude diverged with 1 of 1 seed.",
    ),
    (
        make_tuned_results(
            make_seed_runs("dude", loss=[0.25] * 3), make_seed_runs("sync", loss=[0.5] * 3)
        ),
        "winner",
        "dude ends at the lowest loss (0.25 ± 0; next is sync, 0.5 ± 0), "
        "a clear lead over 3 paired seeds.",
    ),
    (
        make_tuned_results([make_run("dude"), make_run("sync")]),
        "no_winner",
        "dude ends at the lowest loss (0.5; next is sync, 0.5), "
        "but no winner is named: the two are level.",
    ),
    (
        make_sweep_results({"dude": [40, 10], "sync": [20, 20]}),
        "crossover",
        "dude moves ahead of sync between k = 1 and 2.",
    ),
    (
        make_sweep_results({"dude": [10, 40], "sync": [20, 20]}),
        "crossover",
        "dude moves behind sync between k = 1 and 2.",
    ),
    (
        make_results([make_run(workers=[{"idle_time": 20}])]),
        "bottleneck",
        "The bottleneck is the barrier: workers spend 67% of their time waiting for other workers.",
    ),
    (
        make_results([make_run("dude"), make_run("sync")]),
        "single_step_size",
        "Only one step size was tried throughout: write `step_size: auto`, or a grid.",
    ),
    (
        make_results(make_seed_runs("dude", step_size=[0.1, 0.2], loss=[0.1, INF])),
        "runs_diverged",
        "1 of 2 runs diverged, none of them at a best step size.",
    ),
    (
        make_results([make_run(workers=[{}, {"group": "late", "used_jobs": 0}])]),
        "unused_group",
        "The group late contributed none of the updates, so its data went unused.",
    ),
]
IMPRECISE = "The interval is not within 5%: raise --max-runs to go on."
THRESHOLD_SNAPSHOTS = [
    (
        {"dude": [40, 20]},
        30,
        "For the time to loss ≤ 0.5 to reach 30 s, dude needs k of at least 1.41 "
        f"(95% interval: 1 to 2). {IMPRECISE}",
    ),
    (
        {"dude": [20, 40]},
        30,
        "For the time to loss ≤ 0.5 to reach 30 s, dude needs k of at most 1.41 "
        f"(95% interval: 1 to 2). {IMPRECISE}",
    ),
    (
        {"dude": [10, 40], "sync": [20, 20]},
        None,
        "By time to loss ≤ 0.5, sync overtakes dude as k rises past 1.41 "
        f"(95% interval: 1 to 2). {IMPRECISE}",
    ),
    (
        {"dude": [20, 40]},
        10,
        "No crossing: the time to loss ≤ 0.5 misses 10 s throughout, with k from 1 to 2. "
        "The time to loss ≤ 0.5: at 1, dude 20 s; at 2, dude 40 s. "
        "Try --between below this range, or ask for another value.",
    ),
    (
        {"dude": [20, 40]},
        50,
        "No crossing: the time to loss ≤ 0.5 meets 50 s throughout, with k from 1 to 2. "
        "The time to loss ≤ 0.5: at 1, dude 20 s; at 2, dude 40 s. "
        "Try --between above this range, or ask for another value.",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("results", "code", "expected"), ANSWER_SNAPSHOTS, ids=[code for _, code, _ in ANSWER_SNAPSHOTS]
)
def test_answer_wording(results, code, expected):
    assert get_messages(results)[code] == expected
    assert expected in analysis.answer(results).splitlines()


@pytest.mark.parametrize(
    ("times_by_label", "level", "expected"),
    THRESHOLD_SNAPSHOTS,
    ids=["rising", "falling", "crossover", "always missed", "always met"],
)
def test_threshold_wording(times_by_label, level, expected):
    algorithms = tuple(times_by_label) if level is None else ()
    search_range = SearchRange(1, 2, is_integer=False, tolerance=0.05)
    criterion = ThresholdCriterion("k", search_range, "time_to_target", level, algorithms)
    estimate = ThresholdEstimate(criterion, StudyView(make_sweep_results(times_by_label)))
    assert " ".join(sentence.message for sentence in describe_estimate(estimate)) == expected
