"""The options that all algorithms share: invalid combinations, and precedence."""

import pytest

import des
from tests.des.scenario.builders import (
    DIGITS_WORKLOAD,
    make_training_scenario,
    parse_data,
    write_scenario,
)
from tests.helpers import make_constant_workers, raises_error, simulate

UNEQUAL_SHARDS = DIGITS_WORKLOAD | {"partition": {"kind": "dirichlet", "alpha": 0.3}}


def assert_rejected_before_running(run_cli, directory, data, code, key, mentions=()):
    write_scenario(data)
    assert run_cli("check", "s.yaml").returncode == 2
    with raises_error(code, key=key, mentions=mentions):
        des.run("s.yaml", "out")
    assert not (directory / "out").exists()


@pytest.mark.parametrize(
    ("entry", "code", "option", "mentions"),
    [
        ("{kind: sync, local_steps: 2, local_epochs: 1}", "conflicting_keys", "local_epochs", ()),
        ("{kind: sync, local_epochs: 1e5}", "limit_exceeded", "local_epochs", "1,125,000"),
        ("{kind: fedavg, local_step_size: 1}", "unsupported_option", "local_step_size", "fedavg"),
        ("{kind: async_diloco, local_step_size: 1}", "unsupported_option", "local_step_size", ()),
        (
            "{kind: sync, local_steps: 2, local_step_size: 1, local_optimizer: adamw}",
            "conflicting_keys",
            "local_step_size",
            "`local_optimizer`",
        ),
        ("{kind: asgd, proximal: 1}", "ineffective_option", "proximal", "`local_steps`"),
        ("{kind: asgd, balance_steps: true}", "ineffective_option", "balance_steps", ()),
        (
            "{kind: fedavg, local_steps: 1, local_optimizer: {momentum: 0.9}}",
            "ineffective_option",
            "local_optimizer.momentum",
            (),
        ),
        (
            "{kind: diloco, local_optimizer: {momentum: 0.9}}",
            "unknown_key",
            "local_optimizer.momentum",
            "`kind: sgd`",
        ),
        ("{kind: dc_asgd, local_steps: 2}", "unsupported_option", "local_steps", "dc_asgd"),
        ("{kind: fedadam, optimizer: {momentum: 0.9}}", "unsupported_option", "optimizer", ()),
        (
            "{kind: sync, optimizer: {nesterov: true}}",
            "ineffective_option",
            "optimizer.nesterov",
            (),
        ),
        (
            "{kind: fedavg, concurrency: 2, wait_for: 3}",
            "limit_exceeded",
            "wait_for",
            ["concurrency", "3"],
        ),
        ("{kind: fedavg, wait_for: 130%}", "out_of_range", "wait_for", "100%"),
        (
            "{kind: diloco, transport: ring, concurrency: 2}",
            "unsupported_option",
            "concurrency",
            (),
        ),
    ],
)
def test_invalid_option_is_rejected(run_cli, working_directory, entry, code, option, mentions):
    data = make_training_scenario(entry)
    assert_rejected_before_running(
        run_cli, working_directory, data, code, f"algorithm.{option}", mentions
    )


@pytest.mark.parametrize(
    ("entry", "overrides", "code", "key", "mentions"),
    [
        (
            "{kind: sync, local_epochs: 1}",
            {"workload": None},
            "dataset_required",
            "algorithm.local_epochs",
            (),
        ),
        (
            "{kind: fedavg, local_epochs: 2}",
            {"workload": "quadratic"},
            "dataset_required",
            "algorithm.local_epochs",
            (),
        ),
        ("diloco", {"optimizer": "adam"}, "unsupported_option", "optimizer", "`optimizer: sgd`"),
        (
            "fedprox",
            {"workload": UNEQUAL_SHARDS},
            "weights_required",
            "workload.weights",
            ["`weights: samples`", "`weights: equal`"],
        ),
        (
            "{kind: sync, server_rate: 2}",
            {"vary": {"algorithm": ["sync", "asgd"]}},
            "overwritten_by_vary",
            "algorithm.server_rate",
            (),
        ),
    ],
)
def test_conflict_with_another_section_is_rejected(
    run_cli, working_directory, entry, overrides, code, key, mentions
):
    data = make_training_scenario(entry, **overrides)
    assert_rejected_before_running(run_cli, working_directory, data, code, key, mentions)


class AlgorithmWithServerRate(des.Algorithm):
    """A plug-in whose option has the name of a shared option."""

    def __init__(self, server_rate: float = 0.5):
        self.server_rate = server_rate

    def on_arrival(self, job):
        self.server.step(job.gradient, self.server_rate)
        self.server.send(job.worker)


@pytest.mark.parametrize(("options", "rate"), [({}, 0.5), ({"server_rate": 2}, 2)])
def test_plugin_option_shadows_shared_option(options, rate):
    data = make_training_scenario(
        {"kind": AlgorithmWithServerRate, **options},
        workers=make_constant_workers(1),
        workload={"kind": "quadratic", "centers": [0], "start": 1},
    )
    data_with_defaults = parse_data(des.Scenario(data).to_yaml())
    for scenario in (data, data_with_defaults):
        assert simulate(**scenario).w[0] == pytest.approx((1 - 0.1 * rate) ** 2)


@pytest.mark.parametrize(("concurrency", "gradients_per_round"), [(None, 3), (3, 2), (1, 1)])
def test_wait_for_percentage_is_relative_to_concurrency(concurrency, gradients_per_round):
    entry = {"kind": "sync", "concurrency": concurrency, "wait_for": "60 %"}
    result = simulate(**make_training_scenario(entry, workload=None))
    assert result.run["gradients"] == 2 * gradients_per_round
