"""Parsing durations, sizes and bandwidths with their units."""

import pytest

from tests.helpers import raises_error
from workloads.common import units


@pytest.mark.parametrize(
    ("parse", "expected", "texts"),
    [
        (units.parse_duration, 90, ["1.5 min", "90 Seconds", "1m30s", "1min 30sec", "0:01:30"]),
        (units.parse_duration, 0.0007, ["700us", "0.7ms", "700\u03bcs", "0.7\xa0msec", "0.7MS"]),
        (units.parse_duration, 172800, ["2d", "2 days", "48hrs", "48:00:00", "1-24:00:00"]),
        (units.parse_duration, 14425, ["04:00:25", "4h25s"]),
        (units.parse_size, 14e9, ["14GB", "14gb", "14 gigabytes", "14GByte", "112Gbit"]),
        (units.parse_size, 1024, ["1KiB", "1kiB", "1kib", "1024 bytes"]),
        (units.parse_bandwidth, 125e6, ["1Gbit/s", "1Gb/s", "1gbps", "1 Gbits/sec", "1gbit"]),
        (units.parse_bandwidth, 125e6, ["125MBps", "125 MB / s", "125MB/sec", "1e6kb/s"]),
        (units.parse_bandwidth, 2**20, ["1MiB/s", "8Mib/s"]),
    ],
)
def test_quantity_is_converted_to_base_unit(parse, expected, texts):
    assert [parse(text) for text in texts] == [expected] * len(texts)
    assert [units.parse_quantity(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("parse", "text", "interpretations"),
    [
        (units.parse_duration, "10m", ["10min", "10ms"]),
        (units.parse_size, "14Gb", ["14GB", "14Gbit"]),
        (units.parse_size, "125M", ["125MB"]),
        (units.parse_bandwidth, "50mb/s", ["50MB/s", "50Mbit/s"]),
        (units.parse_bandwidth, "50MBPS", ["50MB/s", "50Mbit/s"]),
        (units.parse_bandwidth, "100G", ["100GB/s", "100Gbit/s"]),
    ],
)
def test_ambiguous_unit_is_rejected_with_its_interpretations(parse, text, interpretations):
    with raises_error("ambiguous_unit", mentions=interpretations):
        parse(text)
    assert units.parse_quantity(text) is None


@pytest.mark.parametrize("text", ["04:00", "1:75:00", "30s1h", "1s 2s", "1h30", "1,5s", "1h2GB"])
def test_malformed_duration_is_rejected(text):
    with raises_error("invalid_duration"):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "formatted"), [("100Gb/s", "100 Gbit/s"), ("2 hours", "2 h"), ("1h30m", "1.5 h")]
)
def test_other_spelling_is_formatted_in_its_unit_family(text, formatted):
    assert units.get_unit_family(text).format_quantity(units.parse_quantity(text)) == formatted
