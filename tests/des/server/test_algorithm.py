"""Subclasses of `Algorithm` in plug-in files: the manual's example, and one that raises."""

import numpy as np
import pytest

import des
from tests.helpers import RANDOM_WORKERS, ROOT, make_constant_workers, simulate

CLIPPED_DUDE = f"{ROOT}/scenarios/clipped_dude.py:ClippedDuDe"


def test_clipped_dude_matches_worked_example():
    # The entry moves by at most 1 per arrival: to (0.6, 0.8), and then to (1.2, 1.6).
    result = simulate(
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": [3, 4]},
        algorithm={"kind": CLIPPED_DUDE, "radius": 1},
        step_size=1,
        stop={"time": 2},
    )
    np.testing.assert_allclose(result.w, [1.2, 1.6])


def test_clipped_dude_differs_from_documented_baseline_only_by_clipping():
    def compute_losses(algorithm):
        return simulate(
            workers=RANDOM_WORKERS,
            workload={"kind": "quadratic", "heterogeneity": 3, "noise": 1},
            algorithm=algorithm,
            step_size=0.02,
            stop={"time": 30},
        ).metrics["loss"]

    baseline = compute_losses({"kind": "dude", "start": "zeros"})
    unclipped = compute_losses({"kind": CLIPPED_DUDE, "radius": 1e9})
    np.testing.assert_allclose(unclipped, baseline, rtol=1e-9)
    assert not np.allclose(compute_losses({"kind": CLIPPED_DUDE, "radius": 0.5}), baseline)
    assert not np.allclose(compute_losses("dude"), baseline)
    for path in ("scenarios/own-algorithm.yaml", "docs/extending.md"):
        assert "{kind: dude, start: zeros}" in (ROOT / path).read_text("utf-8")


@pytest.mark.filterwarnings("error")
def test_callback_exception_reports_file_and_line_without_warning(working_directory):
    (working_directory / "faulty.py").write_text(
        "import des\nclass Faulty(des.Algorithm):\n    def on_arrival(self, job):\n        1 / 0\n"
    )
    scenario = {
        "workers": {"all": {"count": 2, "compute": 1}},
        "algorithm": "faulty.py:Faulty",
        "stop": {"time": 5},
    }
    with pytest.raises(des.RunError, match=r"ZeroDivisionError.*faulty\.py, line 4"):
        des.run(scenario, "out", jobs=1)
