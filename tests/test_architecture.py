"""The rules of docs/architecture.md that ruff, mypy and import-linter cannot check."""

import ast
import inspect
from annotationlib import Format
from collections import Counter

import pytest
import simpy

import analysis
import des
from des.cluster.environment import SimulationEnvironment
from tests.helpers import ROOT, make_constant_workers, simulate
from workloads.common.errors import CodedError

MAX_MODULES_PER_PACKAGE = 16
SOURCE_TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for package in ("des", "workloads", "analysis")
    for path in sorted((ROOT / package).rglob("*.py"))
}
PUBLIC_OBJECTS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (des, analysis)
    for name in package.__all__
    if name != "Duration"  # an annotation, which has no docstring
}


def find_nodes(predicate):
    """Return the location of every syntax node of the source that satisfies `predicate`."""
    return [
        f"{path}:{node.lineno}"
        for path, tree in SOURCE_TREES.items()
        for node in ast.walk(tree)
        if predicate(node)
    ]


def collect_subclass_names(base_name):
    """Return the names of the source's subclasses of `base_name` that inherit its constructor."""
    classes = [
        node
        for tree in SOURCE_TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        and not any(getattr(member, "name", None) == "__init__" for member in node.body)
    ]
    names = {base_name}
    while True:
        subclasses = {node.name for node in classes if names & set(map(ast.unparse, node.bases))}
        if subclasses <= names:
            return names
        names |= subclasses


def test_packages_are_small():
    module_counts = Counter(
        path.parent.relative_to(ROOT).as_posix()
        for package in ("des", "workloads", "analysis", "benchmarks", "tests")
        for path in (ROOT / package).rglob("*.py")
    )
    oversized = [name for name, count in module_counts.items() if count > MAX_MODULES_PER_PACKAGE]
    assert oversized == ["des/algorithms"]  # one module for each algorithm


def test_test_directories_mirror_source_packages():
    directories = {
        path.parent.relative_to(ROOT / "tests")
        for package in ("des", "workloads", "analysis")
        for path in (ROOT / "tests" / package).rglob("test_*.py")
    }
    assert len(directories) > 20
    assert [name for name in directories if not (ROOT / name / "__init__.py").exists()] == []


def test_every_error_has_a_code():
    error_names = collect_subclass_names(CodedError.__name__)
    assert {"InputError", "AnalysisError", "AlgorithmError"} <= error_names

    def is_error_without_code(node):
        return (
            isinstance(node, ast.Call)
            and ast.unparse(node.func).rpartition(".")[2] in error_names
            and not any(keyword.arg == "code" for keyword in node.keywords)
        )

    assert find_nodes(is_error_without_code) == []


def test_no_multiplication_by_a_condition():
    def is_condition(node):
        is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        is_cast = isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"
        is_flag = getattr(node, "attr", getattr(node, "id", "")).startswith(("is_", "has_"))
        return isinstance(node, ast.Compare | ast.BoolOp) or is_negation or is_cast or is_flag

    def is_literal_times_condition(node):
        return (
            isinstance(node, ast.BinOp)
            and isinstance(node.op, ast.Mult)
            and isinstance(node.left, ast.Constant | ast.JoinedStr | ast.List | ast.Tuple)
            and is_condition(node.right)
        )

    assert find_nodes(is_literal_times_condition) == []


def test_no_loop_used_as_a_condition():
    def is_single_iteration_loop(node):
        return (
            isinstance(node, ast.For)
            and isinstance(node.body[-1], ast.Raise | ast.Return)
            and not any(isinstance(child, ast.Continue) for child in ast.walk(node))
        )

    assert find_nodes(is_single_iteration_loop) == []


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstrings_describe_arguments_and_results(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = public_object.__doc__
    assert docstring
    if not inspect.isfunction(public_object):
        return
    arguments = docstring.partition("Args:")[2]
    parameters = inspect.signature(public_object, annotation_format=Format.STRING).parameters
    assert [parameter for parameter in parameters if f"{parameter}:" not in arguments] == []
    assert "Returns:" in docstring or "Yields:" in docstring
    assert "Raises:" in docstring


def test_simpy_adapter_uses_only_two_private_names():
    """SimPy has no public way to create a succeeded event with a priority."""
    environment = simpy.Environment()
    event = environment.event().succeed()
    private_names = {
        name
        for instance in (environment, event, environment.timeout(1))
        for name in dir(instance)
        if name.startswith("_") and not name.startswith("__")
    }
    assert {"_ok", "_value", "_queue", "_now"} <= private_names
    tree = SOURCE_TREES["des/cluster/environment.py"]
    used_names = {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(tree)}
    assert "schedule" in used_names
    assert used_names & private_names == {"_ok", "_value"}


@pytest.mark.parametrize("options", [{}, {"uplink": {"drop_probability": 0.1}}])
def test_worker_is_a_simpy_process_from_its_first_job(monkeypatch, options):
    start_times_ns = []
    wait_counts = Counter()

    def start_counted_process(environment, generator):
        def count_waits():
            for event in generator:
                if event.callbacks is not None:
                    wait_counts[generator] += 1
                yield event

        start_times_ns.append(environment.now)
        return simpy.Process(environment, count_waits())

    monkeypatch.setattr(SimulationEnvironment, "process", start_counted_process, raising=False)
    result = simulate(
        workers=make_constant_workers(*[1] * 500, **options),
        algorithm={"kind": "asgd", "concurrency": 2},
        stop={"time": 9.5},
    )
    first_send_times = result.events.groupby("worker")["sent_at"].min()
    assert [time_ns / 1e9 for time_ns in start_times_ns] == sorted(first_send_times)
    assert 10 < len(start_times_ns) <= 20
    assert wait_counts.total() >= len(result.events)
