from typing import Annotated, Literal

import pytest
from pydantic import TypeAdapter, ValidationError

from workloads.common.config_base import (
    BaseConfig,
    CountOrPercent,
    PositiveInt,
    TaggedUnion,
    resolve_count,
)


class BatchConfig(BaseConfig):
    kind: Literal["batch"]
    size: PositiveInt = 1
    quorum: CountOrPercent = 1


BatchField = Annotated[BatchConfig, TaggedUnion({"batch": BatchConfig})]


def test_bare_string_is_kind():
    assert TypeAdapter(BatchField).validate_python("batch") == BatchConfig(kind="batch")


@pytest.mark.parametrize(
    ("value", "code", "key"),
    [
        ({"size": 2}, "missing_kind", None),
        ("bacth", "unknown_kind", "kind"),
        ({"kind": "batch", "szie": 2}, "unknown_key", "szie"),
        ({"kind": "batch", "size": True}, "invalid_value", None),
        ({"kind": "batch", "quorum": "0%"}, "out_of_range", None),
        ({"kind": "batch", "quorum": "101%"}, "out_of_range", None),
    ],
)
def test_validation_error_has_code_and_relative_key(value, code, key):
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(BatchField).validate_python(value)
    cause = caught.value.errors()[0]["ctx"]["error"]
    assert (cause.code, cause.key) == (code, key)


@pytest.mark.parametrize(
    ("value", "total", "expected"),
    [(3, 10, 3), (None, 10, 10), ("81%", 10, 9), ("1.1%", 3000, 33)],
)
def test_resolve_count_rounds_percentage_up(value, total, expected):
    assert resolve_count(value, total) == expected
