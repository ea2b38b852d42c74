"""The declared dependencies, on platforms that the tests do not run on."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("platform", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
    ],
)
def test_llvmlite_is_required_only_where_it_has_a_wheel(platform, machine, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [llvmlite] = [Requirement(text) for text in project["dependencies"] if "llvmlite" in text]
    environment = {"sys_platform": platform, "platform_machine": machine}
    assert llvmlite.marker.evaluate(environment) == has_wheel
