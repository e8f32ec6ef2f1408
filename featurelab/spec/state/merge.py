"""Plan which periods of a state a log replaces, and which log rows add to retained periods.

A log that overlaps the state is authoritative within its scope: the days on which it has rows,
between its first and last row times. A period inside that scope is reaggregated. A period that
extends outside the scope retains its stored aggregates, and so cannot be corrected.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from featurelab.spec.ops import Field
from featurelab.spec.state.history import TIME_BUCKET_SCHEMA, History
from featurelab.spec.state.log import Log
from featurelab.spec.state.time_buckets import RowHasher, aggregate_time_buckets, sum_time_buckets
from featurelab.spec.state.timeline import MAX_NEGLIGIBLE_ROWS, Timeline

MAX_NEGLIGIBLE_FRACTION = 0.1  # of a period's rows, as well as MAX_NEGLIGIBLE_ROWS


class MergePlan:
    """The plan for merging `log` into the state of `history`.

    `horizons` contains each key's maximum horizon in periods, and `fields` contains the fields of
    all keys. `value_columns` are the aggregated columns. If `is_stored` is false, only the rows
    that overlap the state are hashed.
    """

    def __init__(
        self,
        history: History,
        log: Log,
        fields: Sequence[Field],
        value_columns: Sequence[str],
        horizons: Sequence[int],
        is_stored: bool,
    ) -> None:
        self.history, self.log, self.calendar, self.horizons = history, log, log.calendar, horizons
        self.start, self.end = log.span
        self.is_stored = is_stored
        self.hasher = RowHasher(log, fields, value_columns)
        hashed_times = (-math.inf, math.inf)
        if not is_stored:
            state_starts = self.calendar.get_bucket_starts(history.time_buckets["slot"].to_numpy())
            hashed_times = state_starts.min(initial=history.latest_time + 1), history.latest_time
        self.log_buckets = self.calendar.add_day_column(
            aggregate_time_buckets(log, fields, self.hasher, history.latest_time, hashed_times)
        )
        self.row_buckets = self.log_buckets.filter(pl.col("rows") > 0)
        self.log_days = set(self.row_buckets["day"])
        # The state has buckets from this period on.
        self.oldest_period = history.first_backfill_period - max(horizons)
        self.max_label_delay = max(history.max_label_delay, log.max_label_delay)

    def build_timeline(self, buckets: pl.DataFrame) -> Timeline:
        buckets = sum_time_buckets([buckets.select(TIME_BUCKET_SCHEMA.names())])
        return Timeline(self.calendar, buckets["slot"].to_numpy(), buckets["rows"].to_numpy())

    def is_covered_from(self, start_time: int) -> bool:
        """Return whether the log covers the time from `start_time` on.

        A later start is accepted if the expected row count before it is negligible.
        """
        if self.start <= start_time:
            return True
        if self.row_buckets.is_empty():
            return False
        return self._log_timeline.estimate_rows(start_time, self.start) <= MAX_NEGLIGIBLE_ROWS

    @cached_property
    def _log_timeline(self) -> Timeline:
        return self.build_timeline(self.row_buckets)

    @cached_property
    def is_from_origin(self) -> bool:
        origin = self.calendar.origin
        return self.start < origin + self.calendar.period or self.is_covered_from(origin)

    @cached_property
    def first_complete_period(self) -> int:
        """The first period for which the log contains every row and every available label."""
        if self.is_from_origin:
            return 0
        if self.history.label_time:
            return self.calendar.get_available_period(self.start + self.max_label_delay) + 1
        start_period = self.calendar.get_available_period(self.start)
        return (
            start_period
            if self.is_covered_from(self.calendar.get_cutoff(start_period))
            else start_period + 1
        )

    @cached_property
    def state_buckets(self) -> pl.DataFrame:
        """The stored time buckets, joined with the log's row count and checksum per bucket.

        `is_changed` marks the buckets in the log's scope that differ from the log. `outside_rows`
        is the number of stored rows outside that scope.
        """
        overlapping_buckets = self.row_buckets.filter(~pl.col("is_new")).select(
            "slot", log_rows="rows", log_checksum="checksum"
        )
        stored_buckets = self.calendar.add_day_column(self.history.time_buckets)
        stored_buckets = stored_buckets.join(
            overlapping_buckets, on="slot", how="left", maintain_order="left"
        ).fill_null(0)
        row_count, log_row_count, bucket_index = pl.col("rows"), pl.col("log_rows"), pl.col("slot")
        stored_buckets = stored_buckets.with_columns(
            is_equal=(row_count == log_row_count) & (pl.col("checksum") == pl.col("log_checksum"))
        )
        boundary_times = np.array([self.start, self.end])
        bucket_bounds = self.calendar.get_time_buckets(boundary_times)
        is_in_scope = bucket_index.is_between(*bucket_bounds.tolist()) & pl.col("day").is_in(
            self.log_days
        )
        if not stored_buckets["log_rows"].sum():  # these are late or new files only
            is_in_scope = pl.lit(False)
        elif stored_buckets["is_equal"].any():  # the log may start or end within a bucket
            boundary_buckets = bucket_bounds[
                boundary_times > self.calendar.get_bucket_starts(bucket_bounds)
            ].tolist()
            is_in_scope &= ~(bucket_index.is_in(boundary_buckets) & (log_row_count < row_count))
        is_in_scope |= pl.col("day").is_in(self.calendar.skipped_days)
        return stored_buckets.with_columns(
            is_changed=is_in_scope & ~pl.col("is_equal"),
            outside_rows=pl.when(is_in_scope).then(0).otherwise(row_count - log_row_count),
        )

    @cached_property
    def _state_periods(self) -> pl.DataFrame:
        """A table of the state's periods, with the flags `is_changed` and `is_retained`."""
        period_totals = self.state_buckets.group_by("period").agg(
            pl.sum("rows", "outside_rows"), pl.col("is_changed").any()
        )
        outside_rows = pl.col("outside_rows")
        is_negligible = (outside_rows <= MAX_NEGLIGIBLE_ROWS) & (
            outside_rows < MAX_NEGLIGIBLE_FRACTION * pl.col("rows")
        )
        is_retained = (outside_rows > 0) & ~(pl.col("is_changed") & is_negligible)
        return period_totals.with_columns(is_retained=is_retained).sort("period")

    def compute_retained_mask(self, periods: np.ndarray) -> np.ndarray:
        """Return a mask of the `periods` whose aggregates come from the stored state."""
        retained_mask = np.isin(
            periods, self._state_periods.filter("is_retained")["period"].to_numpy()
        )
        if self.history.label_time and self.history.period_aggregates:
            retained_mask |= (periods >= self.oldest_period) & (
                periods < self.first_complete_period
            )
            if self.end < self.history.latest_time:
                last_period = self.calendar.get_available_period(self.end)
                retained_mask |= periods > last_period
        return retained_mask

    def select_retained_rows(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of the stored `table` whose `period` is retained."""
        return table.filter(self.compute_retained_mask(table["period"].to_numpy()))

    def _compute_added_mask(
        self, buckets: np.ndarray, periods: np.ndarray, is_new: np.ndarray, is_row: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the entries to aggregate, given their time `buckets` and `periods`.

        In a retained period, an entry is selected only if `is_row` is true, and either `is_new` is
        true or its bucket is absent from the state.
        """
        is_unstored = is_new | ~np.isin(buckets, self.history.time_buckets["slot"].to_numpy())
        return ~self.compute_retained_mask(periods) | (is_row & is_unstored)

    @cached_property
    def added_mask(self) -> np.ndarray:
        """A mask of the log entries that are aggregated and merged with the retained state."""
        log = self.log
        is_added, retained_indices = (
            log.is_included.copy(),
            np.flatnonzero(self.compute_retained_mask(log.available_periods)),
        )
        entry_times = log.times[retained_indices]
        is_added[retained_indices] &= self._compute_added_mask(
            self.calendar.get_time_buckets(entry_times),
            log.available_periods[retained_indices],
            entry_times > self.history.latest_time,
            retained_indices < log.row_count,
        )
        return is_added

    @cached_property
    def added_buckets(self) -> pl.DataFrame:
        buckets = self.log_buckets
        columns = (buckets[name].to_numpy() for name in ("slot", "period", "is_new"))
        return buckets.filter(self._compute_added_mask(*columns, buckets["rows"].to_numpy() > 0))  # type: ignore[call-arg]

    @cached_property
    def retained_buckets(self) -> pl.DataFrame:
        return self.select_retained_rows(self.state_buckets)

    @cached_property
    def merged_buckets(self) -> pl.DataFrame:
        bucket_tables = self.retained_buckets, self.added_buckets.filter(pl.col("rows") > 0)
        return sum_time_buckets(
            [table.select(TIME_BUCKET_SCHEMA.names()) for table in bucket_tables]
        )

    def find_conflict(self, tolerance: float, first_period: int, end_period: float) -> str | None:
        """Return an error message if the log conflicts with the state, or else None.

        The periods in the half-open range `[first_period, end_period)` are compared.
        """
        changed_buckets = self.state_buckets.filter(
            pl.col("is_changed") & (pl.col("period") < end_period)
        )
        changed_periods = changed_buckets["period"].to_numpy()
        conflicting_buckets = changed_buckets.filter(
            self.compute_retained_mask(changed_periods) & (changed_periods >= first_period)
        )
        if not self._is_full_extract(tolerance):
            conflicting_buckets = changed_buckets.filter(
                ~pl.col("day").is_in(self.calendar.skipped_days)
            )
        if len(conflicting_buckets):
            conflict_time = int(
                self.calendar.get_bucket_starts(conflicting_buckets["slot"].to_numpy())[0]
            )
            return (
                f"the log's rows at {self.history.to_datetime(conflict_time)} differ from those "
                "in the state, and may be either additions or replacements. Provide all "
                "partitions, from an earlier day to the newest"
            )
        return None

    def _is_full_extract(self, tolerance: float) -> bool:
        """Return whether the log is a full extract rather than a batch of late rows.

        A full extract contains the stored rows, with a row count within `tolerance` of theirs.
        """
        covered_buckets = self.state_buckets.filter(pl.col("outside_rows") == 0)
        if covered_buckets["is_equal"].any():
            return True
        log_row_count, stored_row_count = (
            int(covered_buckets["log_rows"].sum()),
            int(covered_buckets["rows"].sum()),
        )
        has_sufficient_rows = (
            self.log.is_weighted or log_row_count * (1 + tolerance) >= stored_row_count
        )
        return has_sufficient_rows and (
            self.is_from_origin or covered_buckets["day"].n_unique() > 1
        )

    def find_label_conflict(self) -> str | None:
        """Return an error message if the log lacks older rows that may have received labels."""
        if not (self.history.label_time and self.history.period_aggregates):
            return None
        added_periods = self.added_buckets.filter(pl.col("rows") > 0)["period"].to_numpy()
        first_day, last_day = map(self.calendar.get_day, self.log.span)
        uncovered_buckets = self.state_buckets.filter(
            (pl.col("outside_rows") > 0)
            & pl.col("day").is_between(first_day, last_day, closed="none")
        )
        lacks_open_period = self.end >= self.history.latest_time and (
            self.first_complete_period > self.history.period
        )
        if not (
            len(uncovered_buckets)
            or lacks_open_period
            or self.compute_retained_mask(added_periods).any()
        ):
            return None
        first_period = min(self.history.period, int(added_periods.min(initial=self.history.period)))
        required_start_time = self.calendar.get_cutoff(first_period - 1) - self.max_label_delay
        return (
            f"labels arrive up to {self.max_label_delay / 3600:,.0f} hours after their rows, by "
            f"{self.history.label_time!r}. Provide all partitions from "
            f"{self.history.to_datetime(max(required_start_time, self.calendar.origin))} on"
        )

    def find_first_valid_period(self, last_period: int) -> int:
        """Return the first period from which all rows up to `last_period` have full history."""
        history = self.history
        if not history.period_aggregates:
            first_period = self.first_complete_period
            return first_period + max(self.horizons) if first_period else 0
        # A retained period has no aggregates for a key whose horizon does not include it.
        stored_periods = np.arange(max(self.oldest_period, 0), history.first_backfill_period)
        candidate_periods = np.r_[
            self._find_last_missing_period(last_period),
            stored_periods[self.compute_retained_mask(stored_periods)],
        ]
        first_period = 0
        for horizon in self.horizons:
            end_period = min(history.first_backfill_period - horizon, last_period)
            if (
                last_missing_period := candidate_periods[candidate_periods < end_period].max(
                    initial=-1
                )
            ) >= 0:
                first_period = max(first_period, int(last_missing_period) + horizon + 1)
        return first_period

    def _find_last_missing_period(self, last_period: int) -> int:
        """Return the last period before `last_period` that neither the state nor the log covers.

        Return -1 if there is none.
        """
        calendar, end_period = self.calendar, min(self.oldest_period, last_period)
        if calendar.get_available_period(self.end) < end_period - 1:
            return end_period - 1
        first_day, last_day = map(calendar.get_day, self.log.span)
        missing_periods = [self.first_complete_period - 1]
        for day in self.history.day_profiles.keys() - self.log_days - set(calendar.skipped_days):
            day_start, day_end = calendar.get_day_bounds(day)
            if first_day < day < last_day and calendar.get_available_period(day_start) < end_period:
                missing_periods.append(calendar.get_available_period(day_end - 1))
        return min(max(missing_periods), end_period - 1)
