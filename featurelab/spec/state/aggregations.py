"""The aggregations of history features. To add one, subclass `Aggregation`.

An aggregation's state is a few columns, with one row for each key and period. The period store,
the refresh and the backfill use only the members that `Aggregation` declares.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from featurelab.metrics import compute_log_odds

if TYPE_CHECKING:
    from featurelab.spec.state.log import Entries
    from featurelab.spec.state.windows import WindowIndex

State = dict[str, np.ndarray]  # equally long arrays, by the name of the state column
MAX_HORIZON = 2**30
ROW_COUNT_COLUMN, POSITIVE_COUNT_COLUMN = "rows", "clicks"  # as stored since format 2
AGGREGATION_TYPES: dict[str, type["Aggregation"]] = {}


class Aggregation(BaseModel):
    """A function of a key's rows in the `horizon` periods before a cutoff."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    name: str
    horizon: int = Field(ge=1, le=MAX_HORIZON)

    is_monotonic_increasing: ClassVar[bool] = False  # a higher value means a higher label rate

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if not (name_field := cls.model_fields["name"]).is_required():
            AGGREGATION_TYPES[name_field.default] = cls

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The log columns that the aggregation reads, besides the time, label and weight."""
        return ()

    @property
    def expected_label_rate(self) -> float:
        """The label rate of the training rows, or 0 if the aggregation does not record it."""
        return 0

    @property
    @abstractmethod
    def empty_state(self) -> Mapping[str, np.generic]:
        """The identity value of each state column, which also defines the column's dtype.

        Aggregations on the same key share one state if their state columns have the same names.
        """

    @abstractmethod
    def aggregate_period(self, entries: "Entries") -> State:
        """Return, for each of `entries`, the state of a period that contains only that entry."""

    @abstractmethod
    def merge_states(self, left: State, right: State) -> State:
        """Return the elementwise merge of the states `left` and `right`.

        The merge must be exactly associative and commutative.
        """

    @abstractmethod
    def compute_window(self, windows: "WindowIndex") -> np.ndarray:
        """Return the value of each of `windows`, usually from `windows.merge_periods(self)`."""

    def compute_history_mask(self, windows: "WindowIndex") -> np.ndarray:
        """Return a mask of the `windows` whose value is defined. Other windows output 0."""
        return windows.count_rows(self.horizon) > 0

    def to_linear_scale(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as float32, transformed to be approximately linear in the logit."""
        return values.astype(np.float32)


class AdditiveAggregation(Aggregation):
    """An aggregation whose state consists of int64 sums.

    The value of a window is therefore the difference of two cumulative sums.
    """

    def merge_states(self, left: State, right: State) -> State:
        return {name: left[name] + right[name] for name in left}


class _RowAggregation(AdditiveAggregation):
    """An aggregation whose state is the weighted row count."""

    @property
    def empty_state(self) -> Mapping[str, np.generic]:
        return {ROW_COUNT_COLUMN: np.int64(0)}

    def aggregate_period(self, entries: "Entries") -> State:
        return {ROW_COUNT_COLUMN: entries.row_weights}


class Count(_RowAggregation):
    """The weighted number of rows."""

    name: Literal["count"] = "count"

    def compute_window(self, windows: "WindowIndex") -> np.ndarray:
        return windows.count_rows(self.horizon)

    def to_linear_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log1p(values.astype(np.float32))


class Recency(_RowAggregation):
    """The number of full periods between the last row and the cutoff."""

    name: Literal["recency"] = "recency"

    def compute_window(self, windows: "WindowIndex") -> np.ndarray:
        return windows.idle_periods

    def to_linear_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log((self.horizon + 1) / (values.astype(np.float32).clip(0) + 1))


class Rate(AdditiveAggregation):
    """The label rate, smoothed with a prior of `prior_rows` pseudo-rows at `prior_rate`."""

    name: Literal["rate"] = "rate"
    prior_rate: float = Field(ge=0, le=1)
    prior_rows: float = Field(gt=0)

    is_monotonic_increasing: ClassVar[bool] = True

    @property
    def expected_label_rate(self) -> float:
        return self.prior_rate

    @property
    def empty_state(self) -> Mapping[str, np.generic]:
        return {POSITIVE_COUNT_COLUMN: np.int64(0)}

    def aggregate_period(self, entries: "Entries") -> State:
        return {POSITIVE_COUNT_COLUMN: entries.positive_weights}

    def compute_window(self, windows: "WindowIndex") -> np.ndarray:
        positive_counts = windows.merge_periods(self)[POSITIVE_COUNT_COLUMN] / windows.weight_scale
        # Labels that arrive within the horizon belong to rows that are older by the median delay.
        row_counts = windows.count_rows(self.horizon, offset=windows.label_delay)
        return (positive_counts + self.prior_rows * self.prior_rate) / (
            row_counts + self.prior_rows
        )

    def to_linear_scale(self, values: np.ndarray) -> np.ndarray:
        rates = values.astype(np.float32).clip(1e-7, 1 - 1e-7)
        return compute_log_odds(rates) - compute_log_odds(np.array(self.prior_rate, np.float32))


def parse_aggregation(entry: Any) -> Aggregation:
    """Return the aggregation whose `model_dump()` is `entry`; raise ValueError if invalid."""
    if isinstance(entry, Aggregation):
        return entry
    aggregation_name = entry.get("name") if isinstance(entry, dict) else None
    if not (isinstance(aggregation_name, str) and aggregation_name in AGGREGATION_TYPES):
        raise ValueError(
            f"the aggregation {aggregation_name!r} is not one of {', '.join(AGGREGATION_TYPES)}"
        )
    return AGGREGATION_TYPES[aggregation_name].model_validate(entry)


# The annotation for a pydantic field that stores any aggregation.
AnyAggregation = Annotated[SerializeAsAny[Aggregation], BeforeValidator(parse_aggregation)]

# Format 2 stores these keys for every aggregation. Its digest depends on their being integers.
_FORMAT_2_DEFAULTS = {"prior_rate": 0, "prior_rows": 0}


def to_format_2(aggregation: Aggregation) -> dict[str, Any]:
    """Return `aggregation` as the `measure` entry of format 2, which is stored and hashed."""
    entry = aggregation.model_dump()
    return entry | {key: value for key, value in _FORMAT_2_DEFAULTS.items() if key not in entry}


def parse_format_2_aggregation(entry: Mapping[str, Any]) -> Aggregation:
    """Return the aggregation described by `entry`, a `measure` entry of format 2."""
    unused_keys = [key for key, value in _FORMAT_2_DEFAULTS.items() if entry.get(key) == value]
    return parse_aggregation({key: entry[key] for key in entry if key not in unused_keys})
