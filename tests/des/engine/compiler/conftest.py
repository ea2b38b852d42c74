"""Fixtures for the tests of the compiler."""

import pytest

from des.engine.engine import Engine


@pytest.fixture
def eager_calls(monkeypatch):
    """Return a list that receives each call that is executed without compilation."""
    calls = []
    execute_call = Engine.execute_call

    def record_and_execute_call(engine, call):
        calls.append(call)
        execute_call(engine, call)

    monkeypatch.setattr(Engine, "execute_call", record_and_execute_call)
    return calls
