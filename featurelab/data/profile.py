"""Profile a run's rows: their count, the mean label and each column's missing fraction."""

from typing import Annotated

import numpy as np
from pydantic import Field

from featurelab.records import UNPREFIXED, Record
from featurelab.spec.scalars import DAY
from featurelab.spec.state.calendar import format_day

MIN_DAY_COUNT = 3


class RowProfile(Record):
    rows: int
    rate: float  # the mean label
    missing: dict[str, float]  # fraction, by column


class DayProfile(Record):
    profile: Annotated[RowProfile, UNPREFIXED]
    is_partial: bool  # the log starts or ends within the day


class RunProfile(Record):
    """The row profile that the registry stores for comparison with later runs."""

    profile: Annotated[RowProfile, UNPREFIXED]
    run_key: Annotated[str, Field(alias="run")]
    is_ordinary: Annotated[bool | None, Field(alias="ordinary")] = None  # it had no anomaly


class DatasetProfile(Record):
    overall: RowProfile
    days: dict[str, DayProfile]  # by ISO date; empty with fewer than MIN_DAY_COUNT days


class Profiler:
    """An accumulator of the overall and daily profiles of the rows in `mask`."""

    def __init__(
        self,
        mask: np.ndarray,
        labels: np.ndarray,
        days: np.ndarray | None,
        times: np.ndarray | None,
    ) -> None:
        self._mask, self._missing_counts = mask, dict[str, np.ndarray]()
        self._days, self._day_indices = np.unique(
            np.zeros(mask.sum(), np.int32) if days is None else days[mask], return_inverse=True
        )
        self._row_counts = np.bincount(self._day_indices)
        self._label_sums = self._sum_by_day(labels)
        # A log with times of day starts and ends within a day.
        self._has_time_of_day = times is not None and bool((times[mask] % DAY).any())

    def add_column(self, column: str, is_missing: np.ndarray) -> None:
        if is_missing.any():
            self._missing_counts[column] = self._sum_by_day(is_missing)

    def compute_profile(self) -> DatasetProfile:
        day_profiles = {
            format_day(int(day)): DayProfile(
                profile=self._profile_days(slice(day_index, day_index + 1)),
                is_partial=self._has_time_of_day and day_index in (0, len(self._days) - 1),
            )
            for day_index, day in enumerate(self._days)
        }
        overall_profile = self._profile_days(slice(None))
        return DatasetProfile(
            overall=overall_profile, days=day_profiles if len(day_profiles) >= MIN_DAY_COUNT else {}
        )

    def _sum_by_day(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._day_indices, values[self._mask])

    def _profile_days(self, day_slice: slice) -> RowProfile:
        row_count = int(self._row_counts[day_slice].sum())
        missing_fractions = {
            column: round(missing_counts[day_slice].sum() / row_count, 4)
            for column, missing_counts in self._missing_counts.items()
        }
        mean_label = self._label_sums[day_slice].sum() / row_count
        return RowProfile(rows=row_count, rate=mean_label, missing=missing_fractions)
