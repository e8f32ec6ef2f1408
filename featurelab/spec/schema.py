"""The schema of the non-graph keys of spec.json.

The file is untrusted input, so every key is validated. Graph nodes are validated by their operator
classes.
"""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from featurelab.io.zones import parse_time_zone
from featurelab.spec.ops.base import MAX_CODE, require_condition
from featurelab.spec.ops.scalar import MAX_ZONE_NAMES, EpochSeconds, ZoneName, validate_time_format
from featurelab.spec.scalars import DAY, LATEST_TIME
from featurelab.spec.time_formats import TimeFormat

TABLE_FILE = r"((cross|field|cells)_[0-9]{1,6}|marks|slots)\.parquet"
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Table = Annotated[str, Field(pattern=f"^{TABLE_FILE}$")]
Index = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Day = Annotated[int, Field(ge=-LATEST_TIME // DAY - 1, le=LATEST_TIME // DAY + 1)]


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class NodeEntry(_Entry):
    model_config = ConfigDict(extra="allow")  # the operator's parameters

    op: str
    inputs: list[Index]
    table: Table | None = None


class FeatureEntry(_Entry):
    model_config = ConfigDict(extra="allow")  # the other keys follow from the graph

    name: str = Field(min_length=1)
    node: Index


class _PeriodAggregates(_Entry):
    fields: list[Index]
    table: Table


class _History(_Entry):
    time: str
    format: str | None
    local_names: list[ZoneName] = Field(max_length=MAX_ZONE_NAMES)
    period: int = Field(ge=60, le=366 * DAY, multiple_of=60)
    lag: int = Field(ge=0, lt=LATEST_TIME)
    zone: str
    origin: EpochSeconds
    skipped_days: list[Day]
    serves: Index
    since: Index
    latest: EpochSeconds
    cutoff: EpochSeconds
    cells: list[_PeriodAggregates]
    # These may be absent, but not null.
    weight: str = None  # type: ignore[assignment]
    weight_unit: float = Field(default=None, gt=0)  # type: ignore[assignment]
    label_time: str = None  # type: ignore[assignment]
    label_delay: int = Field(default=None, ge=0, le=MAX_CODE)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        has_weight, has_unit = self.weight is not None, self.weight_unit is not None
        require_condition(
            has_weight == has_unit,
            "weight and weight_unit must be set together, "
            f"got {self.weight!r:.40} and {self.weight_unit}",
        )
        parse_time_zone(self.zone)
        validate_time_format(TimeFormat(self.format, tuple(self.local_names)))
        require_condition(
            not (self.period % DAY and DAY % self.period),
            f"period must be a divisor or a multiple of {DAY} seconds, got {self.period}",
        )
        require_condition(
            self.since <= self.serves <= 2 * LATEST_TIME / self.period,
            "since and serves are out of range: expected since <= serves <= "
            f"{2 * LATEST_TIME // self.period:.0f}, got {self.since} and {self.serves}",
        )
        return self


class _Source(_Entry):
    model_config = ConfigDict(extra="allow")  # it describes the files, and changes no id

    headerless_columns: list[str]
    label: str
    positive: list[str]
    weight: str | None
    time: str | None
    time_format: str | None
    time_zone: str = "UTC"
    update_every: str | None = None
    charset: str | None = None
    label_time: str | None = None
    max_keys: Annotated[int, Field(ge=1)] | None = None
    ancestors: list[Digest] = []


class _Fractions(_Entry):
    columns: dict[str, Fraction]
    crosses: dict[str, Fraction]
    missing: dict[str, Fraction] = {}


class _Sample(_Entry):
    row: dict[str, str | None]
    expected: dict[str, Annotated[int, Field(ge=0, lt=MAX_CODE)]]


class _Document(_Entry):
    model_config = ConfigDict(extra="allow")  # the graph's keys, which depend on the format

    format_version: int = Field(ge=1)
    source: _Source
    unseen_shares: _Fractions
    samples: list[_Sample]
    history: _History | None = None
    digest: Digest
    checksums: dict[Table, Digest]
    checksum: Digest


class GraphEntries(_Entry):
    nodes: list[dict[str, Any]]
    crosses: list[FeatureEntry]


def describe_validation_error(error: ValidationError) -> str:
    """Return the location and cause of the first failure in `error`, as a message suffix."""
    first_error = error.errors()[0]
    error_location = ".".join(map(str, first_error["loc"]))
    cause = first_error["msg"].removeprefix("Value error, ")
    return (f" at {error_location!r:.80}" if error_location else "") + f", {cause!r:.200}"


def validate_document(text: bytes) -> None:
    """Raise ValueError if `text`, the content of spec.json, has an invalid non-graph key."""
    try:
        _Document.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(f"in spec.json{describe_validation_error(error)}") from None
