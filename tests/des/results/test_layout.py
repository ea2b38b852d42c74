"""`layout` names exactly what a study writes."""

import os

import des
from des.results import layout, schemas
from tests.helpers import make_constant_workers


def test_layout_lists_every_entry_of_a_result_directory(working_directory):
    path = des.run({"workers": make_constant_workers(1), "stop": {"time": 2}}, "out").path
    actual = set(os.listdir(path)) - {layout.LOCK_FILE}
    assert actual == {*layout.SUBDIRECTORIES, layout.MANIFEST_FILE, layout.SCENARIO_FILE}


def test_partitioned_tables_are_those_with_a_schema():
    assert tuple(schemas.TABLE_COLUMNS) == layout.PARTITIONED_TABLES
