"""A child process that calls `des.run` in whichever checkout `PYTHONPATH` names.

It uses only the public interface and imports nothing from `benchmarks`, so it runs as a script
against any release. The protocol is one line for each message: it first writes the path of the
checkout that it imported, and then answers each scenario (JSON) once it has run.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import des


def run_scenario(scenario: dict[str, Any]) -> None:
    """Run `scenario` on the CPU, into a temporary directory."""
    with tempfile.TemporaryDirectory() as output_directory:
        des.run(scenario, output_directory, backend="numpy")


def main() -> None:
    # Anything else that is printed goes to stderr, so that it cannot corrupt the protocol.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1) as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        print(Path(des.__file__).resolve().parents[1], file=responses)
        for request in sys.stdin:
            run_scenario(json.loads(request))
            print("done", file=responses)


if __name__ == "__main__":
    main()
