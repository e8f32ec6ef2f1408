"""A log's row counts over time, and the expected row count of an empty interval."""

import datetime as dt
import itertools
import math
from collections.abc import Iterator
from statistics import median

import numpy as np

from featurelab.io.zones import parse_time_zone
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.state.anomalies import LEVEL_DAYS, PEER_WEEKS, Anomaly
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.profiles import MIN_Z_SCORE

# A complete Poisson stream has an empty interval of this expected count with probability 0.001.
MAX_NEGLIGIBLE_ROWS = 7
MAX_LONG_GAPS_PER_DAY = 0.25
MIN_LATER_FRACTION = 0.01  # of a day's rows; fewer after a boundary may be due to clock skew


class Timeline:
    """The cumulative row count as a function of time.

    `time_buckets` contains the ascending indices of the non-empty buckets.
    """

    def __init__(
        self, calendar: Calendar, time_buckets: np.ndarray, row_counts: np.ndarray
    ) -> None:
        self._calendar, self._zone = calendar, parse_time_zone(calendar.zone)
        bucket_starts = calendar.get_bucket_starts(time_buckets)
        self._starts, self._ends = bucket_starts, bucket_starts + calendar.time_bucket_seconds
        cumulative_counts = row_counts.cumsum()
        self._knots = np.stack([bucket_starts, self._ends], 1).ravel()
        self._totals = (
            np.stack([cumulative_counts - row_counts, cumulative_counts], 1).ravel().astype(float)
        )

    def count_rows(self, start: float, end: float) -> float:
        """Return the row count from `start` to `end`, assuming a uniform rate within a bucket."""
        knot_indices = np.searchsorted(self._knots, [start, end])
        knot_slice = slice(max(knot_indices[0] - 1, 0), knot_indices[1] + 1)
        start_total, end_total = np.interp(
            [start, end], self._knots[knot_slice], self._totals[knot_slice]
        )
        return float(end_total - start_total)

    def estimate_rows(self, start: int, end: int) -> float:
        """Return the expected row count from `start` to `end`, which are in epoch seconds.

        The estimate is the minimum of two median row counts for the same local-time interval: one
        over the nearest days, and one over the nearest weeks.
        """
        if end <= start:
            return 0
        day_count = math.ceil((end - start) / DAY)
        row_count_estimates = [
            median(peer_counts)
            for stride_days, max_peer_count in (
                (day_count, LEVEL_DAYS),
                (-(-day_count // 7) * 7, PEER_WEEKS),
            )
            if (
                peer_counts := list(
                    itertools.islice(self._count_peer_rows(start, end, stride_days), max_peer_count)
                )
            )
        ]
        mean_rate = self._totals[-1] / (self._ends[-1] - self._starts[0])
        return min(row_count_estimates, default=mean_rate * (end - start))

    def _count_peer_rows(self, start: int, end: int, stride: int) -> Iterator[float]:
        """Yield the row counts of the interval `[start, end)` shifted by multiples of `stride`
        days.

        Backward shifts are yielded first. Each count is multiplied by the ratio of the row counts
        adjacent to the original and the shifted interval, capped at 1.
        """
        local_times = [
            dt.datetime.fromtimestamp(epoch_seconds, self._zone) for epoch_seconds in (start, end)
        ]
        adjacent_counts = self._count_adjacent_rows(start, end)
        for step_days in (-stride, stride):
            for step_count in range(1, LEVEL_DAYS + 1):
                peer_start, peer_end = (
                    (local_time + dt.timedelta(step_days * step_count)).timestamp()
                    for local_time in local_times
                )
                if peer_start >= self._starts[0] and peer_end <= self._ends[-1]:
                    count_pairs = zip(
                        adjacent_counts,
                        self._count_adjacent_rows(peer_start, peer_end),
                        strict=True,
                    )
                    traffic_ratio = max(
                        (
                            row_count / peer_count
                            for row_count, peer_count in count_pairs
                            if row_count and peer_count
                        ),
                        default=1,
                    )
                    yield self.count_rows(peer_start, peer_end) * min(traffic_ratio, 1)

    def _count_adjacent_rows(self, start: float, end: float) -> tuple[float, float]:
        """Return the row counts of the 24 hours before `start` and after `end`.

        A count is 0 if its interval extends outside the log.
        """
        preceding_count = (
            self.count_rows(start - DAY, start) if start - DAY >= self._starts[0] else 0
        )
        return preceding_count, self.count_rows(end, end + DAY) if end + DAY <= self._ends[
            -1
        ] else 0

    def find_activity_end(self, epoch_seconds: int) -> int:
        """Return the end time of the last non-empty bucket that starts before `epoch_seconds`."""
        bucket_index = np.searchsorted(self._starts, epoch_seconds)
        return int(self._ends[bucket_index - 1]) if bucket_index else epoch_seconds

    def is_complete_until(self, boundary: int, covered_until: int) -> bool:
        """Return whether the log is complete up to the time `boundary`.

        `covered_until` is the end time of the log's coverage, as estimated from its last row.
        """
        later_row_count = self.count_rows(boundary, max(self._ends[-1], boundary))
        daily_row_count = self.count_rows(boundary - DAY, boundary)
        if later_row_count > max(MIN_LATER_FRACTION * daily_row_count, MAX_NEGLIGIBLE_ROWS):
            return True
        gap_start = min(self.find_activity_end(boundary), covered_until)
        return self.estimate_rows(gap_start, boundary) <= MAX_NEGLIGIBLE_ROWS

    def list_gaps(self, min_seconds: float) -> list[tuple[int, int]]:
        """Return the start and the end of each empty interval of at least `min_seconds`."""
        gap_starts, gap_ends = self._ends[:-1], self._starts[1:]
        is_long = gap_ends - gap_starts >= max(min_seconds, 1)
        return list(zip(gap_starts[is_long].tolist(), gap_ends[is_long].tolist(), strict=True))

    def list_suspect_gaps(
        self, tolerance: float, file_span_seconds: float = 0
    ) -> list[tuple[int, int]]:
        """Return `(start, end)` of each gap that is long enough to indicate missing rows.

        The minimum length is one period, or `file_span_seconds` if that is shorter. It is at most
        half a day in a log with continuous traffic, and is multiplied by `tolerance`.
        """
        min_seconds = max(self._calendar.period, HOUR)
        if 0 < file_span_seconds <= DAY / 2:
            file_span_seconds = max(int(file_span_seconds), self._calendar.time_bucket_seconds)
            min_seconds = min(min_seconds, file_span_seconds)
        day_count = (self._ends[-1] - self._starts[0]) / DAY
        if len(self.list_gaps(DAY / 4)) <= MAX_LONG_GAPS_PER_DAY * day_count:
            min_seconds = min(min_seconds, DAY // 2)
        return self.list_gaps(min_seconds * tolerance) if min_seconds < DAY else []

    def find_gap_anomalies(self, start: int, end: int) -> Iterator[Anomaly]:
        """Yield an anomaly for the first and the last day of the gap from `start` to `end`.

        A day qualifies if it has rows, and the gap's expected row count is significant.
        """
        calendar = self._calendar
        for day in dict.fromkeys([calendar.get_day(start), calendar.get_day(end - 1)]):
            day_start, day_end = calendar.get_day_bounds(day)
            gap_start, gap_end = max(start, day_start), min(end, day_end)
            if not self.count_rows(day_start, day_end):
                continue
            if (expected_row_count := self.estimate_rows(gap_start, gap_end)) > MIN_Z_SCORE**2:
                local_times = (
                    dt.datetime.fromtimestamp(epoch_seconds, self._zone)
                    for epoch_seconds in (gap_start, gap_end)
                )
                interval_text = "from {:%H:%M} to {:%H:%M}".format(*local_times)
                description = (
                    f"the row count {interval_text} is 0, expected {expected_row_count:,.0f}"
                )
                yield Anomaly(day, description, has_missing_rows=True)


def find_gaps(calendar: Calendar, times: np.ndarray, tolerance: float) -> list[Anomaly]:
    """Return an anomaly for each intraday gap in `times` that would cause a refresh to fail."""
    time_buckets = calendar.get_time_buckets(times[calendar.compute_inclusion_mask(times)])
    timeline = Timeline(calendar, *np.unique(time_buckets, return_counts=True))
    suspect_gaps = timeline.list_suspect_gaps(tolerance)
    return [anomaly for gap in suspect_gaps for anomaly in timeline.find_gap_anomalies(*gap)]
