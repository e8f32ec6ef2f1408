"""A spec's history: its calendar, its stored aggregates, and the cutoff that it serves."""

import datetime as dt
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.zones import parse_time_zone
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.scalars import DAY, EARLY, STALE, format_early_time_error
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.profiles import Profile
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import convert_utc_to_local

FieldIndices = tuple[int, ...]  # of a key, in a spec's fields
RemovedKeys = list[tuple[int, tuple[str, ...]]]  # the period of removal, and the key's values
STALE_PERIODS = 2  # a state that is one period behind may only be waiting for its refresh
MAX_AGE_PERIODS = 3  # in periods or in days, whichever is longer
WEIGHT_SCALE = 1024
TIME_BUCKETS_FILE = "slots.parquet"
# The column `slot` has the time bucket's index, as stored since format 2.
TIME_BUCKET_SCHEMA = pl.Schema(
    {"slot": pl.Int64, "period": pl.Int32, "rows": pl.Int64, "checksum": pl.Int64}
)


@dataclass(frozen=True, eq=False)
class History:
    calendar: Calendar
    time: str  # the name of the time column
    time_format: TimeFormat
    period: int = 0  # the period that the lookup tables serve
    first_backfill_period: int = (
        0  # the first period whose complete history the aggregates still contain
    )
    latest_time: int = 0  # the time of the last aggregated row, in epoch seconds
    # Each key's table of the period store. It includes the periods that are still open.
    period_aggregates: dict[FieldIndices, pl.DataFrame] = field(default_factory=dict)
    # The row count and checksum of each time bucket, by which a refresh detects stored rows.
    time_buckets: pl.DataFrame = field(default_factory=TIME_BUCKET_SCHEMA.to_frame)
    weight: str | None = None  # the column of row weights, if aggregates use them
    weight_unit: float = 1  # the weight that counts as one row
    label_time: str | None = None  # the column with the time at which a label became available
    label_delay: int = 0  # the median periods from a row to its positive label
    day_profiles: dict[int, Profile] = field(default_factory=dict)  # of every aggregated day
    skipped_days: tuple[int, ...] = ()  # excluded by refreshes, besides the calendar's
    duplicate_days: tuple[int, ...] = ()  # on which a refresh accepted two equal files
    revision: int = 0  # the number of earlier states that served the same period
    max_label_delay: int = 0  # the maximum observed, in seconds
    removed_keys: dict[str, RemovedKeys] = field(default_factory=dict)  # by feature name

    @property
    def weight_scale(self) -> int:
        """The fixed-point scale of stored sums: the integer that represents a weight of 1."""
        return WEIGHT_SCALE if self.weight else 1

    def scale_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights / weight_unit`, rounded so that float sums are exact in any order."""
        return np.maximum(np.round(weights / self.weight_unit * WEIGHT_SCALE), 1) / WEIGHT_SCALE

    @property
    def cutoff(self) -> int:
        return self.calendar.get_cutoff(self.period)

    def to_datetime(self, epoch_seconds: int) -> dt.datetime:
        return dt.datetime.fromtimestamp(epoch_seconds, parse_time_zone(self.calendar.zone))

    @cached_property
    def time_guard(self) -> BucketizeTime:
        """The operator that encodes a request's time as before the cutoff, current, or stale."""
        stale_time = self.calendar.get_period_start(self.period + STALE_PERIODS)
        utc_edges = np.array([self.cutoff, stale_time]) - 1.0
        local_cutoff, local_stale_time = convert_utc_to_local(
            utc_edges, self.calendar.zone
        ).tolist()
        # Daylight saving time may end between the two edges.
        local_edges = local_cutoff, max(local_stale_time, local_cutoff + 1)
        return BucketizeTime.from_column(
            self.time, self.time_format, tuple(utc_edges.tolist()), local_edges
        )

    def is_stale_at(self, times: pl.Series) -> bool:
        """Return whether the state is stale at any of `times`.

        Raise on a time before the cutoff, since its features could leak its label.
        """
        time_codes = encode_values(self.time_guard, times)
        if (time_codes == EARLY).any():
            raise FeaturelabError(
                format_early_time_error(self.time, str(self.to_datetime(self.cutoff)))
            )
        return bool((time_codes == STALE).any())

    def validate_age(self, row_time: float, period: int, has_schedule: bool) -> None:
        """Raise if refreshes are scheduled and `row_time` is too long after the start of `period`.

        The limit is MAX_AGE_PERIODS periods or days, whichever is longer.
        """
        calendar = self.calendar
        # Format 2 has no record of --update-every, whose default is a day.
        is_scheduled = has_schedule or calendar.period != DAY
        max_age = MAX_AGE_PERIODS * max(calendar.period, DAY)
        if is_scheduled and row_time > calendar.get_period_start(period) + max_age:
            raise FeaturelabError(
                f"the history ends at {self.to_datetime(calendar.get_cutoff(period))}, more than "
                f"{max_age // DAY} days before the rows of {self.to_datetime(int(row_time))}, and "
                f"the spec expects an update every {calendar.format_duration(1)}; "
                "run featurelab refresh"
            )

    def to_lineage_dict(self) -> dict[str, Any]:
        """Return the spec.json entries of the settings that are invariant under a refresh."""
        time_format = self.time_format
        entry: dict[str, Any] = {"time": self.time, "format": time_format.name}
        if self.weight:
            entry |= {"weight": self.weight, "weight_unit": self.weight_unit}
        if self.label_time:
            entry |= {"label_time": self.label_time, "label_delay": self.label_delay}
        return entry | {"local_names": list(time_format.local_names), **self.calendar.to_dict()}
