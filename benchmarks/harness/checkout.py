"""Times runs and commands in any checkout of the project, through its public interface."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from benchmarks.harness.cases import SCENARIO_DIRECTORY, Scenario

_RUN_SERVER_SCRIPT = Path(__file__).with_name("run_server.py")
DES_COMMAND = [sys.executable, "-c", "from des.cli import main; main()"]


def serialize_scenario(scenario: Scenario) -> str:
    """Return `scenario` as one line of JSON, which is also YAML, with `Path` values absolute."""
    return json.dumps(scenario, default=os.path.abspath)


class Checkout:
    """The source tree at `root`, with a persistent child process that has imported it.

    All its processes are in one process group. Use it as a context manager, which ends them.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # Without this check, Python would silently import the installed package instead.
        if not (self.root / "des" / "__init__.py").is_file():
            sys.exit(f"{root} is not a checkout: it has no des/__init__.py")
        # PYTHONSAFEPATH keeps the working directory from preceding PYTHONPATH in `sys.path`.
        self._environment = os.environ | {"PYTHONPATH": str(self.root), "PYTHONSAFEPATH": "1"}
        # Let the warm-up cache bytecode, or a checkout that lacks it would start more slowly.
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._run_server = subprocess.Popen(
            [sys.executable, _RUN_SERVER_SCRIPT],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        imported_root = Path(self._read_response())
        if imported_root != self.root:
            sys.exit(f"des was imported from {imported_root}, expected {self.root}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        os.killpg(self._run_server.pid, signal.SIGKILL)
        self._run_server.communicate()

    def suspend(self) -> None:
        os.killpg(self._run_server.pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.killpg(self._run_server.pid, signal.SIGCONT)

    def run_scenario(self, scenario: Scenario) -> None:
        """Call `des.run(scenario)` in the child, which keeps its imports and compiled code.

        A bundled plug-in is replaced by this checkout's version of it.
        """
        request = serialize_scenario(scenario).replace(
            str(SCENARIO_DIRECTORY), str(self.root / "scenarios")
        )
        print(request, file=self._run_server.stdin, flush=True)
        self._read_response()

    def measure_command(self, *arguments: str | Path) -> float:
        """Return the seconds of the command `des ARGUMENTS`, including interpreter start-up."""
        start_time = time.perf_counter()
        process = subprocess.run(
            [*DES_COMMAND, *arguments],
            env=self._environment,
            capture_output=True,
            text=True,
            process_group=self._run_server.pid,
        )
        elapsed_seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit(f"des {arguments[0]} failed in {self.root}:\n{process.stderr}")
        return elapsed_seconds

    def measure_run_command(
        self, scenario: Scenario, output_directory: Path | None = None, options: Sequence[str] = ()
    ) -> float:
        """Return the seconds of `des run`. Without `output_directory`, discard the results."""
        with tempfile.TemporaryDirectory() as directory:
            scenario_path = Path(directory, "scenario.yaml")
            scenario_path.write_text(serialize_scenario(scenario))
            output_directory = output_directory or Path(directory, "results")
            return self.measure_command("run", scenario_path, "--out", output_directory, *options)

    def _read_response(self) -> str:
        assert self._run_server.stdout
        response = self._run_server.stdout.readline()
        if not response:
            sys.exit(f"des.run failed in {self.root}; see the traceback above")
        return response.rstrip("\n")
