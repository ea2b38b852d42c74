"""The explanations of the answer, on simulated clusters with a known bottleneck or cost."""

import re

import pytest
from pytest import approx

import analysis
import des
from tests.analysis.helpers import get_messages
from tests.helpers import make_constant_workers

RING = {"kind": "sync", "transport": "ring"}
SAMPLED_FEDBUFF = {"kind": "fedbuff", "concurrency": 2}

UNIFORM = {"workers": make_constant_workers(*[1] * 20)}
STRAGGLER = {"workers": make_constant_workers(1, 1, 1, 9)}
HALF_DOWN = {
    "workers": make_constant_workers(*[1] * 8, failures={"uptime": 10.5, "downtime": 10.5})
}
PERIODIC_FAILURES = {"period": 30, "uptime": 10, "offset": {"from": 0, "to": 30}}
SPARE_WORKERS = {"workers": make_constant_workers(*[1] * 30, failures=PERIODIC_FAILURES)}
SLOW_REGION = {
    "workers": {
        "local": {"count": 6, "compute": 1},
        "remote": {"count": 2, "compute": 1, "region": "asia"},
    },
    "regions": {"asia": {"bandwidth": "1B/s", "price_per_gb": 1e9}},
    "server": {"message_size": 10},
}
BUSY_SERVER = {"workers": make_constant_workers(*[1] * 10), "server": {"handling_time": 0.1}}
LOSSY_LINKS = {
    "workers": make_constant_workers(1, 1, link={"drop_probability": 0.5}),
    "server": {"retry_after": 9},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "algorithm", "bottleneck", "code", "mentions"),
    [
        (UNIFORM, SAMPLED_FEDBUFF, "compute", "bottleneck", ["100%"]),
        (UNIFORM, {"kind": "sync", "concurrency": 2}, "compute", "bottleneck", ["100%"]),
        (STRAGGLER, "sync", "barrier", "bottleneck", ["barrier", "67%"]),
        (STRAGGLER, RING, "barrier", "bottleneck", ["barrier", "67%"]),
        (HALF_DOWN, "asgd", "down", "bottleneck", ["down", "50%"]),
        (SPARE_WORKERS, SAMPLED_FEDBUFF, "compute", "downtime", ["67%"]),
        (SLOW_REGION, "sync", "link of asia", "straggler_link", ["asia", "98%"]),
        (SLOW_REGION, RING, "link of asia", "bottleneck", ["asia", "95%"]),
        (SLOW_REGION, "asgd", "compute", "slow_region_link", ["asia", "98%"]),
        (BUSY_SERVER, "asgd", "compute", "run_diagnostic", ["server", "85%"]),
        (LOSSY_LINKS, "asgd", "links", "bottleneck", ["links"]),
    ],
)
def test_answer_reports_the_bottleneck(scenario, algorithm, bottleneck, code, mentions, tmp_path):
    results = des.run(scenario | {"algorithm": algorithm, "stop": {"time": 420}}, tmp_path / "out")
    assert list(analysis.summary(results)["bottleneck"]) == [bottleneck]
    message = get_messages(results)[code]
    for text in mentions:
        assert text in message


@pytest.mark.slow
def test_cost_to_target_is_the_cost_at_the_first_passage(run_cli, working_directory):
    # One update per second halves the distance, so the target takes 3 s and 6 messages.
    scenario = {
        "workers": make_constant_workers(1, region="remote", price_per_hour=7200),
        "regions": {"remote": {"price_per_gb": 0.5}},
        "server": {"message_size": "1GB"},
        "workload": {"kind": "quadratic", "centers": [0], "start": 8},
        "step_size": 0.5,
        "target": {"loss": 0.5},
        "stop": {"updates": 10},
        "evaluate": {"every_updates": 1},
        "vary": {"algorithm": ["sync", {"kind": "asgd", "server_rate": 0.5}]},
    }
    results = des.run(scenario, "out")
    row = analysis.summary(results).iloc[0]
    assert (row["time_to_target"], row["cost_to_target"]) == approx((3, 9))
    assert (row["cost"], row["bytes"]) == approx((30, 20e9))
    assert analysis.winners(results, "cost_to_target")["leader"][0] == "sync"
    message = get_messages(results)["lowest_cost"]
    assert re.search(r"sync, 9\b.*asgd", message)
    assert message in " ".join(run_cli("summary", "out").stdout.split())
    assert run_cli("report", "out").returncode == 0
    assert "20 GB" in (working_directory / "out" / "report.html").read_text("utf-8")
