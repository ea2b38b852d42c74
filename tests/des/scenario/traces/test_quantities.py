"""Durations and bandwidths that are written as text."""

import datetime

import numpy as np
import pandas as pd
import pytest

from des.scenario.traces.quantities import parse_bandwidths, parse_seconds
from tests.helpers import raises_error
from workloads.common.errors import InputError


def reject_rows(is_invalid, *, message, code):
    raise InputError(f"row {is_invalid.argmax()}: {message}", code=code)


def parse_values(values, unit=None, **options):
    return parse_seconds(pd.Series(values, name="t"), unit, reject_rows, **options)[0].tolist()


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["266.75ms", "2 s", "250µs", "1.5 Hours", "0"], {}, [0.26675, 2, 25e-5, 5400, 0]),
        (
            ["1m30s", "0m1.250s", "1h 2min", "0:00:25,500", "1e-3s"],
            {},
            [90, 1.25, 3720, 25.5, 1e-3],
        ),
        (["04:00:25", "1-04:00:25", "2:05", None], {}, [14425, 100825, 125, np.nan]),
        (["01:02.500"], {}, [62.5]),
        (["1:30"], {"unit": "min"}, [90]),
        (["1:30"], {"unit": "h"}, [5400]),
        (["2s", "500"], {"unit": "ms"}, [2, 0.5]),
        (["1,5 s", "1,234.5 ms"], {}, [1.5, 1.2345]),
        (["1,250 s", "1.250 s"], {"decimal": ","}, [1.25, 1250]),
        (["1,250 s", "1.250 s"], {"decimal": "."}, [1250, 1.25]),
    ],
)
def test_text_is_parsed_as_seconds(values, options, expected):
    assert parse_values(values, **options) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("timedelta_class", [datetime.timedelta, pd.Timedelta])
def test_printed_timedeltas_round_trip(timedelta_class):
    microseconds = (10 ** np.random.default_rng(0).uniform(0, 12, 200)).astype(int).tolist()
    texts = [str(timedelta_class(microseconds=value)) for value in microseconds]
    assert parse_values(texts) == pytest.approx([value / 1e6 for value in microseconds])


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ("1:30", "ambiguous_unit"),
        ("500", "ambiguous_unit"),
        ("1,250 s", "ambiguous_decimal"),
        ("1.2.3 s", "invalid_duration"),
        ("5 MB", "invalid_duration"),
        ("-2s", "out_of_range"),
        ("1 h 30", "invalid_duration"),
        ("1s" * 1000, "invalid_duration"),
        ("1e" * 49 + "!", "invalid_duration"),
    ],
)
def test_invalid_text_is_rejected_with_its_row(value, code):
    with raises_error(code, mentions="row 2"):
        parse_values(["1s", "1s", value])


def test_text_is_parsed_as_bytes_per_second():
    column = pd.Series(["80 Mbits/sec", "2MB/s", "1 Gbps", "16"])
    assert parse_bandwidths(column, "kbit/s", reject_rows).tolist() == [1e7, 2e6, 1.25e8, 2000]
    with raises_error("missing_key", mentions="row 3"):
        parse_bandwidths(column, None, reject_rows)
    with raises_error("invalid_bandwidth"):
        parse_bandwidths(pd.Series(["5 MB"]), "MB/s", reject_rows)
