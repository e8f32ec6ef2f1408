"""Operators without fitted data, which parse raw values and derive numbers."""

import re
from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from featurelab.spec.lists import Separator
from featurelab.spec.ops.base import (
    Kind,
    Op,
    Real,
    ValueType,
    create_inputs,
    require_condition,
    validate_increasing,
)
from featurelab.spec.scalars import DAY, LATEST_TIME, TIME_FLOAT_BITS
from featurelab.spec.time_formats import TimeFormat

EpochSeconds = Annotated[int, Field(gt=-2 * LATEST_TIME, lt=2 * LATEST_TIME)]
ZoneName = Annotated[str, Field(pattern="^[A-Za-z0-9/_+-]{1,50}$")]
MAX_ZONE_NAMES = 9


def validate_time_format(time_format: TimeFormat) -> None:
    for pattern in time_format.patterns:
        re.compile(pattern)


class ParseNumber(Op):
    """An operator that parses a number.

    Among its consumers, only `Bucketize` distinguishes unparsable text from a missing value.
    """

    name = "parse_number"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.RAW)
        return ValueType(Kind.NUMBER)


class ParseTime(Op):
    """An operator that parses a time, and raises unless `earliest <= time < latest`."""

    name = "parse_time"
    format: str | None
    local_names: tuple[ZoneName, ...] = Field(max_length=MAX_ZONE_NAMES)
    earliest: Real
    latest: Real

    @classmethod
    def from_column(
        cls, column: str, time_format: TimeFormat, earliest: float, latest: float
    ) -> Self:
        return cls(
            inputs=create_inputs(column),
            format=time_format.name,
            local_names=time_format.local_names,
            earliest=earliest,
            latest=latest,
        )

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.RAW)
        validate_time_format(self.time_format)
        return ValueType(Kind.TIME)

    @property
    def column(self) -> str:
        return self.columns[0]

    @cached_property
    def time_format(self) -> TimeFormat:
        return TimeFormat(self.format, self.local_names)

    @property
    def lossy_float_bits(self) -> int:
        return TIME_FLOAT_BITS


class LocalTime(Op):
    """An operator that converts a time to local time in the spec's time zone."""

    name = "local_time"
    # The last second, in UTC, before each change of the zone's offset.
    zone_edges: Annotated[tuple[EpochSeconds, ...], AfterValidator(validate_increasing)] = Field(
        max_length=1000
    )
    # In seconds: up to each edge, and after the last.
    zone_offsets: tuple[Annotated[int, Field(ge=-DAY, le=DAY)], ...]

    @model_validator(mode="after")
    def _validate_offsets(self) -> Self:
        is_valid = len(self.zone_offsets) == len(self.zone_edges) + 1
        require_condition(
            is_valid,
            "zone_offsets must have one more entry than zone_edges, "
            f"got {len(self.zone_offsets)} and {len(self.zone_edges)}",
        )
        return self

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.TIME)
        return ValueType(Kind.LOCAL_TIME)


class Hour(Op):
    """An operator that extracts the hour of the day, from 0 to 23."""

    name = "hour"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.LOCAL_TIME)
        return ValueType(Kind.NUMBER)


class Weekday(Op):
    """An operator that extracts the weekday, from 0 for Monday to 6 for Sunday."""

    name = "weekday"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.LOCAL_TIME)
        return ValueType(Kind.NUMBER)


class Age(Op):
    """An operator that computes the number of seconds from `inputs[0]` to `inputs[1]`."""

    name = "age"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.LOCAL_TIME, Kind.LOCAL_TIME)
        return ValueType(Kind.NUMBER)


class ListParser(Op):
    """An operator that parses its first input as a list."""

    separator: Separator = "|"
    decodes_json: bool = True  # bracketed text has escapes, literals and floats; not in format 2


class ListLength(ListParser):
    """An operator that counts the elements of a list."""

    name = "list_length"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.RAW)
        return ValueType(Kind.NUMBER)


class ListContains(ListParser):
    """An operator that yields 1 if the list `inputs[0]` contains `inputs[1]`, and otherwise 0."""

    name = "list_contains"
    exact_keys: bool = True  # a possibly rounded float is an error; not in format 2

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.RAW, Kind.RAW)
        return ValueType(Kind.NUMBER)

    @property
    def lossy_float_bits(self) -> int:
        return 64 if self.exact_keys else 0
