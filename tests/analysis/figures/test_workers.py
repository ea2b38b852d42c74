"""The staleness, label and timeline figures."""

import analysis
from tests.analysis.helpers import draw_plot, get_legend_labels
from tests.analysis.result_builders import (
    make_job,
    make_overlapping_results,
    make_results,
    make_run,
)


def test_staleness_figure_is_a_cumulative_distribution(tmp_path):
    jobs = [make_job(0, 0.0, staleness=staleness) for staleness in (1, 1, 1, 4)]
    ax = draw_plot(analysis.plot_staleness, make_results([make_run(jobs=jobs)], tmp_path))
    assert ax.lines[0].get_xydata().tolist() == [[1, 0], [1, 0.75], [4, 1]]


def test_numeric_labels_are_sorted_by_value():
    shards = [
        {"worker": 0, "label": "10", "samples": 3},
        {"worker": 0, "label": "2", "samples": 1},
        {"worker": 1, "label": "2", "samples": 5},
    ]
    ax = draw_plot(analysis.plot_labels, make_results([make_run(shards=shards)]))
    assert ax.images[0].get_array().tolist() == [[0.25, 1], [0.75, 0]]


def test_timeline_has_a_bar_for_each_phase(tmp_path):
    ax = draw_plot(analysis.plot_timeline, make_overlapping_results(tmp_path), end=8)
    intervals = {
        label: sorted(tuple(path.get_extents().intervalx) for path in collection.get_paths())
        for label, collection in zip(get_legend_labels(ax), ax.collections, strict=True)
    }
    assert intervals == {
        "compute": [(1, 3)],
        "wasted compute": [(1, 2), (3, 7)],
        "download": [(0, 1), (0.5, 1)],
        "upload": [(3, 5)],
        "server": [(5, 6)],
    }


def test_timeline_of_1000_workers_samples_every_group_without_label_overlap(tmp_path):
    workers = [{"group": "rare" if worker == 501 else "common"} for worker in range(1000)]
    jobs = [make_job(worker, 0.0, 1.0, 1.0, 2.0, 3.0, 4.0) for worker in range(1000)]
    results = make_results([make_run(workers=workers, jobs=jobs)], tmp_path)
    ax = draw_plot(analysis.plot_timeline, results)
    ax.figure.draw_without_rendering()
    labels = ax.get_yticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert "rare 501" in [label.get_text() for label in labels]
    assert "1,000" in ax.get_ylabel()
