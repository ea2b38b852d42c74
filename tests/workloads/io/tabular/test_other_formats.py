import json

import pytest

from tests.helpers import raises_error
from tests.workloads.io.tabular.support import make_case_id
from workloads.io.tabular.reader import read_table


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (json.dumps({"rows": [{"ms": 1}] * 100}, indent=1), "misnamed_json"),
        (json.dumps(list(range(300)), indent=1), "misnamed_json"),
        ('{"ms": 1}\n{"ms": 2}\n', "misnamed_json"),
        ("PING h (::1)\n64 bytes from h (::1): icmp_seq=1 ttl=64 time=0.03 ms\n", "not_a_table"),
        ("Reply from 127.0.0.1: bytes=32 time<1ms TTL=128\n", "not_a_table"),
    ],
    ids=make_case_id,
)
def test_other_format_is_named_as_cause(write_file, content, code):
    with raises_error(code, mentions="data.log"):
        read_table(write_file(content, "data.log"))


@pytest.mark.parametrize(
    "content",
    ["[ms]\n1\n", '{"a": 1}\t5\n', "n,log\n1,64 bytes from h: time=1 ms\n"],
    ids=make_case_id,
)
def test_table_that_resembles_other_format_is_read(write_file, content):
    assert len(read_table(write_file(content))) == 1
