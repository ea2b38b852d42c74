"""A worker's bandwidth: a constant, or one sample from a distribution or a trace."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import GetJsonSchemaHandler, TypeAdapter, field_validator
from pydantic_core import CoreSchema
lazy import pandas as pd

from des.scenario.config.distributions import Distribution, DistributionField, LatencyTrace
from des.scenario.per_worker import PerWorkerFloat, PerWorkerValidator
from des.scenario.traces.column_units import resolve_bandwidth_unit
from des.scenario.traces.trace_table import UNIT_SPELLINGS
from workloads.common.config_base import BaseConfig
from workloads.common.errors import InputError, format_suggestion
from workloads.common.type_aliases import Array
from workloads.common.units import BANDWIDTH_UNITS, MIN_BANDWIDTH, Bandwidth, parse_bandwidth
lazy from des.scenario.traces.quantities import parse_bandwidths
lazy from workloads.io.tabular.type_inference import get_name_with_unit

# The distribution classes validate their parameters as durations. In MB/s, realistic bandwidths
# lie within those bounds. The converted values are part of run ids.
_SAMPLE_UNIT_NAME = "MB/s"
_SAMPLE_UNIT = 1e6  # bytes per second
# The keys of a distribution whose values are bandwidths, and those whose values contain some.
_BANDWIDTH_KEYS = ("value", "shift", "mean", "std", "low", "high", "scale", "p50", "p99")
_NESTED_KEYS = ("from", "to", "components", "of")


class BandwidthTrace(LatencyTrace):
    """Measured bandwidths from a CSV, Parquet or JSON file. Each worker samples one row."""

    unit: Annotated[str | None, UNIT_SPELLINGS] = None  # type: ignore[assignment]
    """The unit of the file's numbers, such as Mbit/s; by default the one in the column's name."""
    step: Literal[False] | None = None
    replay: Literal[False] = False
    shift: Literal[0] = 0

    @field_validator("unit")
    @classmethod
    def _validate_unit(cls, unit: str | None) -> str | None:
        if unit is not None and unit not in BANDWIDTH_UNITS:
            suggestion = format_suggestion(unit, BANDWIDTH_UNITS)
            message = f"unknown bandwidth unit {unit[:60]!r}; {suggestion}"
            raise InputError(message, code="unknown_unit")
        return unit

    def resolve_unit(self, column: pd.Series, all_column_names: Collection[str]) -> str | None:
        """Return the unit of the numbers in `column`, or None if nothing states it."""
        return resolve_bandwidth_unit(get_name_with_unit(column), self.unit)

    def to_base_unit(self, column: pd.Series, all_column_names: Collection[str]) -> Array:
        """Return the bandwidths in `column` in bytes per second."""
        unit = self.resolve_unit(column, all_column_names)
        reject_rows = partial(self.reject_invalid_rows, column=column)
        values = parse_bandwidths(column, unit, reject_rows, decimal=self.decimal)
        bandwidths: Array = values.to_numpy(float)
        is_valid = (bandwidths >= MIN_BANDWIDTH) & np.isfinite(bandwidths)
        message = "a bandwidth must be a positive number"
        self.reject_invalid_rows(~is_valid, column, message, code="invalid_bandwidth")
        return bandwidths


class SampledBandwidth(BaseConfig):
    """A bandwidth that is sampled once for each worker. The field names are part of run ids.

    Attributes:
        law: The distribution.
        unit: The unit of its samples, in bytes per second.
    """

    law: Distribution
    unit: float


class _PerWorkerBandwidthValidator(PerWorkerValidator):
    """Also accepts a distribution or a trace, as a `SampledBandwidth`."""

    def _validate(self, value: object) -> object:
        if not (isinstance(value, dict) and "kind" in value):
            return super()._validate(value)
        if value["kind"] == "trace":
            return SampledBandwidth(law=BandwidthTrace.model_validate(value), unit=1)
        adapter: TypeAdapter[Distribution] = TypeAdapter(DistributionField)
        if _is_plugin(value):  # its options are unknown, so they cannot be converted
            return SampledBandwidth(law=adapter.validate_python(value), unit=1)
        distribution = adapter.validate_python(_convert_bandwidths(value, _parse_in_sample_unit))
        return SampledBandwidth(law=distribution, unit=_SAMPLE_UNIT)

    def _serialize(self, value: object) -> object:
        if not isinstance(value, SampledBandwidth):
            return super()._serialize(value)
        fields = value.law.model_dump(mode="json")
        return fields if value.unit == 1 else _convert_bandwidths(fields, _format_in_sample_unit)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        json_schema = super().__get_pydantic_json_schema__(schema, handler)
        json_schema["anyOf"].append({"type": "object", "required": ["kind"]})
        return json_schema


def _is_plugin(fields: dict[str, Any]) -> bool:
    return ":" in str(fields.get("kind"))


def _parse_in_sample_unit(bandwidth: object) -> float:
    # Rounding to 15 digits gives a bandwidth the same run id in whichever unit it is written.
    return float(f"{parse_bandwidth(bandwidth, min_bandwidth=0) / _SAMPLE_UNIT:.15g}")


def _format_in_sample_unit(number: object) -> str:
    return f"{number!r}{_SAMPLE_UNIT_NAME}"


def _convert_bandwidths(node: object, convert: Callable[[object], object]) -> object:
    """Return the unvalidated distribution `node` with `convert` applied to each bandwidth."""
    if node is None:
        return None
    if isinstance(node, list):
        return [_convert_bandwidths(item, convert) for item in node]
    if not isinstance(node, dict):
        return convert(node)
    if node.get("kind") == "trace" or _is_plugin(node):
        message = "a trace or a plug-in cannot be nested in a distribution of bandwidths"
        raise InputError(message, code="unsupported_option")
    keys = [key for key in (*_BANDWIDTH_KEYS, *_NESTED_KEYS) if key in node]
    return node | {key: _convert_bandwidths(node[key], convert) for key in keys}


PerWorkerBandwidth = Annotated[
    PerWorkerFloat | SampledBandwidth | None,
    _PerWorkerBandwidthValidator(Bandwidth, is_optional=True),
]
