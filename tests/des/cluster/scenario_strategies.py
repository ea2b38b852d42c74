"""Hypothesis strategies for small clusters with every built-in algorithm."""

from operator import or_

from hypothesis import settings
from hypothesis import strategies as st

from des.algorithms import BUILT_IN_ALGORITHMS

HYPOTHESIS_SETTINGS = settings(max_examples=120, deadline=None, derandomize=True, database=None)

# Round numbers, so that many events are simultaneous.
durations = st.sampled_from([0.5, 1, 2, 3])
distributions = durations | st.fixed_dictionaries(
    {"kind": st.just("exponential"), "mean": durations}
)
latencies = st.just(0) | distributions
lossless_links = st.fixed_dictionaries(
    {"latency": latencies}, optional={"bandwidth": st.just("2B/s")}
)
links = st.builds(
    lambda link, probability: link | {"drop_probability": probability},
    lossless_links,
    st.sampled_from([0, 0.2]),
)
failures = st.fixed_dictionaries(
    {"uptime": st.sampled_from([4, 7]) | distributions, "downtime": latencies}
)
incidents = st.builds(
    or_,
    st.fixed_dictionaries(
        {"at": st.integers(0, 20), "workers": st.sampled_from(["a", 0])},
        optional={"duration": st.integers(0, 9)},
    ),
    st.sampled_from([{"down": True}, {"slowdown": 3}, {"slowdown": 0.5}]),
)
algorithms = st.sampled_from(
    [
        *({"kind": kind, "local_steps": 1} for kind in BUILT_IN_ALGORITHMS),
        {"kind": "sync", "transport": "ring"},
        {"kind": "dude", "patience": 2, "wait_for": 1},
        {"kind": "malenia", "threshold": 2},
        {"kind": "dude", "start": "zeros", "max_age": 3},
        {"kind": "sync", "wait_for": 1},
        {"kind": "sync", "deadline": 2},
        {"kind": "mifa", "deadline": 4},
        {"kind": "asgd", "concurrency": 2},
        {"kind": "sync", "concurrency": 1, "wait_for": 1},
    ]
)
unlimited_regions = st.fixed_dictionaries(
    {}, optional={"latency": distributions, "price_per_gb": st.just(1e9)}
)
regions = st.builds(
    or_, unlimited_regions, st.sampled_from([{}, {"bandwidth": "1B/s"}, {"bandwidth": "2.5B/s"}])
)


def scenarios(is_interference_free):
    """Return a scenario strategy; `is_interference_free` omits losses, faults and shared links."""
    link = lossless_links if is_interference_free else links
    region = unlimited_regions if is_interference_free else regions
    outage_fields = {"failures": failures, "joins_at": durations, "leaves_at": st.just(25)}
    billing_fields = {"region": st.sampled_from(["near", "far"]), "price_per_hour": st.just(3600)}
    group = st.builds(
        or_,
        st.fixed_dictionaries(
            {
                "count": st.integers(1, 3),
                "compute": distributions,
                "downlink": link,
                "uplink": link,
            },
            optional={} if is_interference_free else outage_fields,
        ),
        st.fixed_dictionaries({}, optional=billing_fields),
    )
    server_fields = (
        {} if is_interference_free else dict.fromkeys(["ingress", "egress"], st.just("3B/s"))
    )
    server_fields |= {"give_up_after": st.sampled_from([1, 3, "never"]), "restart_time": durations}
    return st.fixed_dictionaries(
        {
            "seed": st.integers(0, 99),
            "workers": st.fixed_dictionaries({"a": group}, optional={"b": group}),
            "regions": st.fixed_dictionaries({"near": region, "far": region}),
            "server": st.fixed_dictionaries(
                {"message_size": st.just(1), "handling_time": latencies}, optional=server_fields
            ),
            "incidents": st.just([]) if is_interference_free else st.lists(incidents, max_size=3),
            "algorithm": algorithms,
            "stop": st.sampled_from([{"time": 40}, {"time": 40, "updates": 7}]),
        }
    ).map(_disable_drops_in_ring)


def is_ring(scenario):
    return scenario["algorithm"].get("transport") == "ring"


def get_message_bytes(scenario):
    """Return the size of a message in one of `scenarios`. SCAFFOLD sends two vectors."""
    return 2 if scenario["algorithm"]["kind"] == "scaffold" else 1


def count_workers(scenario):
    return sum(group["count"] for group in scenario["workers"].values())


def _disable_drops_in_ring(scenario):
    """Return `scenario` without dropped messages if it uses a ring, which rejects them."""
    if is_ring(scenario):
        for group in scenario["workers"].values():
            for direction in ("downlink", "uplink"):
                group[direction] = group[direction] | {"drop_probability": 0}
    return scenario
