"""Divide time into periods, and compute the cutoff of each period."""

import datetime as dt
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from featurelab.catalog import TIME_UNITS
from featurelab.errors import FeaturelabError
from featurelab.io.partitions import to_epoch_day
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.time_zones import OFFSET_STEP_SECONDS, compute_local_days, convert_local_to_utc

Dates = Iterable[dt.date | str] | dt.date | str


def parse_days(dates: Dates) -> list[int]:
    """Return `dates` as days since 1970.

    `dates` is a date, an iterable of dates or ISO strings, or a comma-separated string.
    """
    if isinstance(dates, str | dt.date):
        dates = str(dates).split(",") if dates else []
    try:
        return [
            to_epoch_day(dt.datetime.fromisoformat(str(date).strip()).date())
            for date in dates or ()
        ]
    except ValueError as error:
        raise FeaturelabError(f"skip_dates must be dates such as 2024-03-25: {error}") from None


def format_day(day: int) -> str:
    """Return the ISO date of `day`, which is in days since 1970-01-01."""
    return str(dt.date(1970, 1, 1) + dt.timedelta(day))


@dataclass(frozen=True)
class Calendar:
    """The mapping from times, which are integer epoch seconds, to periods.

    Period 0 starts at `origin`. Periods of full days start at midnight in `zone`, and shorter
    periods all have the same length.
    """

    period: int  # in seconds
    lag: int  # in seconds
    zone: str
    origin: int  # in epoch seconds; earlier rows are excluded
    skipped_days: tuple[int, ...] = ()  # days since 1970 whose rows are excluded

    @classmethod
    def from_first_time(
        cls, first_time: int, period: int, skip_hours: int, zone: str, skipped_days: tuple[int, ...]
    ) -> Self:
        """Return the calendar of a log whose first row is at `first_time`."""
        lag_seconds = max(skip_hours * HOUR, period if period < HOUR else 0)
        midnight_time = int(
            convert_local_to_utc(
                compute_local_days(np.array([first_time]), zone) * float(DAY), zone
            )[0]
        )
        midnight_calendar = cls(period, lag_seconds, zone, midnight_time, skipped_days)
        return replace(
            midnight_calendar,
            origin=midnight_calendar.get_period_start(midnight_calendar.get_period(first_time)),
        )

    @cached_property
    def _first_day(self) -> int:
        return self.get_day(self.origin)

    def get_day(self, epoch_seconds: int) -> int:
        return int(compute_local_days(np.array([epoch_seconds]), self.zone)[0])

    def get_day_bounds(self, day: int) -> tuple[int, int]:
        """Return the start and exclusive end of `day` (days since 1970) in epoch seconds."""
        start_time, end_time = convert_local_to_utc(
            np.array([day, day + 1]) * float(DAY), self.zone
        )
        return int(start_time), int(end_time)

    def get_periods(self, times: np.ndarray) -> np.ndarray:
        if self.period % DAY:
            return ((times - self.origin) // self.period).astype(np.int32)
        return (compute_local_days(times, self.zone) - self._first_day) // (self.period // DAY)

    def get_period(self, epoch_seconds: int) -> int:
        return int(self.get_periods(np.array([epoch_seconds]))[0])

    def get_available_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the period in which each of `times` is aggregated, after adding the lag."""
        return self.get_periods(times + self.lag)

    def get_available_period(self, epoch_seconds: int) -> int:
        return self.get_period(epoch_seconds + self.lag)

    def get_period_start(self, period: int) -> int:
        if self.period % DAY:
            return self.origin + period * self.period
        local_seconds = float(self._first_day * DAY + period * self.period)
        return int(convert_local_to_utc(np.array([local_seconds]), self.zone)[0])

    def get_cutoff(self, period: int) -> int:
        """Return the exclusive upper bound on the row times that features of `period` use."""
        return self.get_period_start(period) - self.lag

    def count_periods(self, seconds: float) -> int:
        """Return the number of periods in `seconds`, rounded up."""
        return math.ceil(seconds / self.period)

    def format_duration(self, period_count: int) -> str:
        """Return the duration of `period_count` periods as text, such as `28d` or `10min`."""
        duration_seconds = period_count * self.period
        return next(
            f"{duration_seconds // unit_seconds}{unit_name}"
            for unit_name, unit_seconds in TIME_UNITS.items()
            if duration_seconds % unit_seconds == 0
        )

    @property
    def time_bucket_seconds(self) -> int:
        """The duration of a time bucket, chosen so that no bucket spans two days or periods.

        The periods are those of `get_available_periods`, which include the lag.
        """
        return math.gcd(self.period, OFFSET_STEP_SECONDS)

    def get_time_buckets(self, times: np.ndarray) -> np.ndarray:
        return (times + self.lag - self.origin) // self.time_bucket_seconds

    def get_bucket_starts(self, time_buckets: np.ndarray) -> np.ndarray:
        return self.origin - self.lag + time_buckets * self.time_bucket_seconds

    def add_day_column(self, time_buckets: pl.DataFrame) -> pl.DataFrame:
        """Return `time_buckets` with a `day` column, computed from the bucket index in `slot`."""
        bucket_starts = self.get_bucket_starts(time_buckets["slot"].to_numpy())
        return time_buckets.with_columns(day=compute_local_days(bucket_starts, self.zone))

    def add_skipped_days(self, days: Iterable[int]) -> Self:
        return replace(self, skipped_days=tuple(sorted({*self.skipped_days, *days})))

    def compute_inclusion_mask(self, times: np.ndarray) -> np.ndarray:
        """Return a mask of the `times` that are neither before `origin` nor on a skipped day."""
        inclusion_mask = times >= self.origin
        if self.skipped_days:
            inclusion_mask &= ~np.isin(compute_local_days(times, self.zone), self.skipped_days)
        return inclusion_mask

    def to_dict(self) -> dict[str, Any]:
        entry = {name: getattr(self, name) for name in ("period", "lag", "zone", "origin")}
        return entry | {"skipped_days": list(self.skipped_days)}
