"""The SimPy adapter."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from des.cluster.environment import SimulationEnvironment
from tests.coverage_counter import require_coverage
from tests.des.cluster.scenario_strategies import HYPOTHESIS_SETTINGS, scenarios
from tests.helpers import simulate


@pytest.mark.slow
@require_coverage(deferred=30)
@HYPOTHESIS_SETTINGS
@given(st.booleans().flatmap(scenarios), st.integers(0, 2))
def test_deferred_event_queue_preserves_results(seen, scenario, max_cancelled_count):
    expected = simulate(**scenario)
    environment = SimulationEnvironment(max_cancelled_count)
    with mock.patch("des.simulation.timeline.SimulationEnvironment", return_value=environment):
        actual = simulate(**scenario)
    assert actual.events.equals(expected.events)
    assert actual.metrics.equals(expected.metrics)
    if environment._deferred_queue is not None:
        seen["deferred"] += 1
