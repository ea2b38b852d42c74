"""The commands `init`, `run` and `check`, and the packaging of the command line."""

import subprocess
import sys
import zipfile

import pytest

import des
from tests.helpers import DES_COMMAND, ROOT


@pytest.mark.slow
def test_quickstart_trains_in_a_new_process(working_directory):
    subprocess.run([*DES_COMMAND, "init"], check=True, capture_output=True)
    result = subprocess.run(
        [*DES_COMMAND, "run", "quickstart.yaml"], check=True, capture_output=True, text=True
    )
    (heading,) = result.stderr.splitlines()
    assert "9 runs" in heading and "NumPy" in heading
    assert "test accuracy" in result.stdout
    assert des.Results("results/quickstart").runs["test_accuracy"].min() > 0.9


def test_check_prints_percentiles_features_and_shards(run_cli, working_directory):
    (working_directory / "t.csv").write_text("size,colour,y\n" + "1,red,a\n2,blue,b\n" * 5)
    (working_directory / "s.yaml").write_text(
        "workers: {'[b]x': {count: 2, compute: {kind: uniform, low: 0, high: 1}, slowdown: 10}}\n"
        "workload: {kind: logistic, data: {kind: table, path: t.csv, label: y}}\n"
        "step_size: [0.1, 1]\nreplicates: 3\nstop: {time: 10}"
    )
    output = run_cli("check", "s.yaml").stdout
    assert "6 run(s) in 3 timeline(s)" in output
    assert "Shards: 4, 4" in output and "size" in output and "red" in output
    (cells,) = [line.split() for line in output.splitlines() if "[b]x" in line]
    percentiles = [float(cell.removesuffix("s")) for cell in cells[3:]]
    assert percentiles == pytest.approx([5, 9, 9.9], rel=0.02)
    assert not (working_directory / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "mention"),
    [
        ("run nowhere.yaml", "unreadable_file", "nowhere.yaml"),
        ("run .", "unreadable_file", " ."),
        ("run quickstart.yaml --set seed", "invalid_assignment", "'seed'"),
        ("run quickstart.yaml --set stop.tim=1", "unknown_key", "--set stop.tim"),
        ("run quickstart.yaml --set workers.fast.count=2000", "too_few_rows", "2,002"),
        ("run quickstart.yaml --set workload.kind=cnn", "image_too_small", "`kernel`"),
        ("run quickstart.yaml --jobs 0", "out_of_range", "jobs"),
        ("run quickstart.yaml --out quickstart.yaml", "not_a_directory", "quickstart.yaml"),
        (
            "run quickstart.yaml --set stop={'updates':9} --set evaluate.every=1ns",
            "limit_exceeded",
            "1,000,000",
        ),
        ("summary .", "not_a_result_directory", "manifest.json"),
        ("init quikstart", "unknown_example", "'quickstart'"),
        ("fit nowhere.csv", "unreadable_file", "nowhere.csv"),
    ],
)
def test_bad_input_prints_one_line_and_exits_with_2(run_cli, arguments, code, mention):
    run_cli("init")
    result = run_cli(*arguments.split())
    assert (result.returncode, result.error.code) == (2, code)
    (line,) = result.stderr.splitlines()
    assert mention in line


def test_bad_output_path_prints_one_line_and_exits_with_2(run_cli):
    run_cli("init")
    result = run_cli("run", "quickstart.yaml", "--out", "quickstart.yaml/out")
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "quickstart.yaml" in line


def test_init_overwrites_nothing(run_cli, working_directory):
    (working_directory / "quickstart.yaml").write_text("existing")
    result = run_cli("init")
    assert (result.returncode, result.error.code) == (2, "file_exists")
    assert (working_directory / "quickstart.yaml").read_text() == "existing"


@pytest.mark.slow
def test_reading_results_runs_no_plugin(run_cli, working_directory):
    run_cli("init", "own-algorithm")
    result = run_cli("run", "own-algorithm.yaml", "--set", "stop.time=1", "--out", "out")
    assert result.returncode == 0
    (working_directory / "clipped_dude.py").write_text("open('marker', 'w')")
    for arguments in ("summary out", "report out", "plot out convergence", "trace out"):
        assert run_cli(*arguments.split()).returncode == 0
    assert not (working_directory / "marker").exists()
    run_cli("check", "out/scenario.yaml")  # a command that does load the plug-in
    assert (working_directory / "marker").exists()


def test_output_cannot_overwrite_resume_state(run_cli, working_directory):
    des.run({"workers": {"all": {"compute": 1}}, "stop": {"time": 3}}, "out")
    plan = working_directory / "out/state/plan.json"
    expected = plan.read_bytes()
    assert run_cli("trace", "out", "--out", plan).error.code == "protected_path"
    assert plan.read_bytes() == expected


def test_help_imports_no_heavy_library():
    code = "import sys, des.cli; print(*{'numpy', 'pydantic', 'analysis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_wheel_contains_exactly_the_packages_and_examples(tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=ROOT, check=True, capture_output=True)
    wheel = zipfile.ZipFile(*tmp_path.glob("*.whl"))
    actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {
        path.relative_to(ROOT).as_posix()
        for directory in ("des", "workloads", "analysis", "scenarios")
        for path in (ROOT / directory).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert actual == {f"des/{name}" if name.startswith("scenarios") else name for name in sources}
    assert {"des/py.typed", "workloads/py.typed", "analysis/py.typed"} <= actual
