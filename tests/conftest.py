"""Fixtures that the tests of several packages share."""

import gc
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

# Tests run in parallel, so BLAS threads would only contend for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# As in the `des` command: by default the collector scans the imported libraries again and again.
gc.set_threshold(300_000)


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test ids: an archive holds a timestamp, and xdist needs equal ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def real_data_directory():
    """Return the directory of public datasets that are not part of the repository."""
    if not os.environ.get("DES_TEST_DATA"):
        pytest.skip("DES_TEST_DATA is not set")
    return Path(os.environ["DES_TEST_DATA"]).absolute()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty temporary directory, and return it."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@dataclass
class CliResult:
    """The outcome of a command. `error` is the exception that it reported, or None."""

    returncode: int
    stdout: str
    stderr: str
    error: BaseException | None


@pytest.fixture
def run_cli(working_directory, monkeypatch, capsys):
    """Return a function that runs `des` with its arguments in this process."""
    from des.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["des", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as caught:
            main()
        return CliResult(caught.value.code, *capsys.readouterr(), caught.value.__cause__)

    return run_command


@pytest.fixture
def fake_cupy(monkeypatch):
    """Install and return a fake CuPy, which compiles kernels as C++ and runs them on the CPU."""
    from des.engine.compiler import verify
    from des.engine.compiler.cuda import device
    from tests.des.engine.fake_cupy import make_module

    if not shutil.which("c++"):
        pytest.skip("the fake CuPy needs a C++ compiler")
    module = make_module()
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(device, "_device_array_cache", {})
    monkeypatch.setattr(verify, "_executable_cache", {})
    return module


@pytest.fixture
def gpu():
    """Return the real CuPy, or skip the test if no GPU works."""
    from des.engine.compiler.cuda import device

    try:
        device.probe_gpu()
    except Exception as error:
        pytest.skip(f"no GPU: {error}")
    return sys.modules["cupy"]


@pytest.fixture(params=["fake_cupy", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    """Run the test with the fake CuPy, and again with the real one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def executor_threads(monkeypatch):
    """Return the set of threads that ran compiled tasks. They start however small the work is."""
    from des.engine.executors.llvm_interpreter import compile_interpreter

    used_threads = set()

    def compile_recording_interpreter(dtype):
        owner, interpret = compile_interpreter(dtype)

        def record_and_interpret(argument_addresses):
            used_threads.add(threading.current_thread())
            interpret(argument_addresses)

        return owner, record_and_interpret

    module = "des.engine.executors.llvm_executor"
    monkeypatch.setattr(f"{module}.compile_interpreter", compile_recording_interpreter)
    monkeypatch.setattr(f"{module}._MIN_THREAD_START_FLOPS", 0)
    return used_threads
