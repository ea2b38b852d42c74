"""Fixtures for the tests of result directories."""

import shutil

import pytest

from tests.des.study.helpers import FORMAT_1_DIRECTORY


@pytest.fixture
def format_2_copy(working_directory):
    """Return a copy of the result directory that release 0.2.0 wrote."""
    return shutil.copytree(FORMAT_1_DIRECTORY.with_name("format-2"), working_directory / "stored-2")


@pytest.fixture
def format_1_copy(working_directory):
    """Return a copy of the result directory that release 0.1.0 wrote."""
    return shutil.copytree(FORMAT_1_DIRECTORY, working_directory / "stored")
