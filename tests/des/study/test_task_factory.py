"""Grouping the step sizes of a timeline into tasks."""

import des
from des.study.plan import Study
from des.study.resources import allocation, cost_model
from des.study.scheduler import Scheduler
from tests.des.study.helpers import DIGITS_STUDY
from tests.helpers import assert_same_results, raises_error


def test_step_sizes_that_exceed_memory_are_split_into_several_tasks(working_directory, monkeypatch):
    scenario = DIGITS_STUDY | {"step_size": [0.01, 0.03, 0.1], "vary": {}}
    original_start_task = Scheduler._start_task
    run_counts = []

    def record_run_count(scheduler, log, executor):
        run_counts.append(len(log.task.runs))
        return original_start_task(scheduler, log, executor)

    monkeypatch.setattr(Scheduler, "_start_task", record_run_count)
    des.run(scenario, "unlimited")
    assert run_counts == [3, 3]

    run_counts.clear()
    [prepared] = Study(des.Scenario(scenario)).prepared_configs
    run_bytes = cost_model.estimate_run_bytes(prepared)
    available_bytes = cost_model.estimate_timeline_bytes(prepared) + 2.5 * run_bytes
    monkeypatch.setattr(allocation, "get_available_memory", lambda: available_bytes)
    des.run(scenario, "limited", jobs=2)
    assert sorted(run_counts) == [1, 1, 2, 2]
    assert len(des.Results("limited").runs) == 6
    assert_same_results("unlimited", "limited")

    monkeypatch.setattr(allocation, "get_available_memory", lambda: 200e6)
    with raises_error("out_of_memory"):
        des.run(scenario, "insufficient")
