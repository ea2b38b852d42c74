"""The order of settings, and the key columns of tables."""

import analysis
from tests.analysis.result_builders import make_results, make_run


def test_rows_follow_scenario_order_and_colliding_keys_are_prefixed():
    runs = [
        make_run(algorithm, case=case, seeds=seeds)
        for algorithm in ("a", "b(x=1)")
        for case in ("far", "near")
        for seeds in (2, 1)
    ]
    vary = {"case": {"near": {}, "far": {}}, "algorithm": [{"kind": "b", "x": 1}, "a"]}
    table = analysis.summary(make_results(runs, varied=["case", "seeds"], vary=vary))
    assert table.iloc[:3, :3].to_dict("list") == {
        "case": ["near"] * 3,
        "vary.seeds": [1, 1, 2],
        "algorithm": ["b(x=1)", "a", "b(x=1)"],
    }
