"""The completeness check of a log, shared by refresh, backfill and incremental `apply`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from statistics import median

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.state.anomalies import Anomaly, DailySeries
from featurelab.spec.state.coverage import find_ambiguous_start
from featurelab.spec.state.day_totals import merge_day_profiles
from featurelab.spec.state.duplicates import find_duplicate_files, find_duplicate_row_anomalies
from featurelab.spec.state.log_file import LogFile
from featurelab.spec.state.merge import MergePlan
from featurelab.spec.state.profiles import MAX_DUPLICATED_ROW_INCREASE, Profile
from featurelab.spec.state.timeline import MAX_NEGLIGIBLE_ROWS

MAX_LISTED_ANOMALIES = 3
# A log is considered a sample if this many stored days have each lost this fraction of rows.
MIN_SAMPLED_DAYS, MIN_SAMPLED_LOSS = 3, 0.1


@dataclass(frozen=True)
class CheckOptions:
    tolerance: float = 1
    files: Sequence[LogFile] = ()
    accepted_days: frozenset[int] = frozenset()  # unchanged since an earlier command checked them
    first_read_day: int | None = None  # some files of the earlier days were not read

    def __post_init__(self) -> None:
        validate_tolerance(self.tolerance)


def validate_tolerance(tolerance: float) -> None:
    if not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise FeaturelabError(f"jump_tolerance = {tolerance!r}: must be a number above zero")


class CompletenessCheck:
    """A comparison of a merged log with the stored day profiles and with their baselines."""

    def __init__(self, plan: MergePlan, options: CheckOptions) -> None:
        self.plan, self._options = plan, options
        self._history, self._calendar, self._log = plan.history, plan.calendar, plan.log
        self.day_profiles = merge_day_profiles(plan)
        if not self.day_profiles:
            raise FeaturelabError(
                "the log has no labelled row to aggregate: all are on skipped dates or before the "
                f"history origin {self._history.to_datetime(self._calendar.origin)}"
            )
        self._timeline = plan.build_timeline(plan.merged_buckets)
        self.latest_time = max(plan.end, self._history.latest_time)

    def find_closed_period(self, now: float = math.inf) -> int:
        """Return the latest period that has started by `now` and whose cutoff the log covers."""
        calendar, first_period = self._calendar, self._history.period
        # Rows within the lag may be unlabelled, since they are after every cutoff so far.
        last_time = max(int(self._log.times[: self._log.row_count].max()), self.latest_time)
        closed_period = (
            min(calendar.get_period(last_time), calendar.get_available_period(self.latest_time)) + 1
        )
        if now < calendar.get_period_start(closed_period):
            closed_period = calendar.get_period(int(now))
        while closed_period > first_period and not self._is_complete_until(
            calendar.get_cutoff(closed_period)
        ):
            activity_end = self._timeline.find_activity_end(calendar.get_cutoff(closed_period))
            closed_period = min(
                closed_period - 1, calendar.get_available_period(activity_end - 1) + 1
            )
        return max(closed_period, first_period)

    def _is_complete_until(self, boundary: int) -> bool:
        day = self._calendar.get_day(boundary - 1)
        if day in self._calendar.skipped_days:
            return True
        if day >= max(self.day_profiles) and self._is_last_date_incomplete:
            return False
        return self._timeline.is_complete_until(boundary, self._covered_until)

    @cached_property
    def _covered_until(self) -> int:
        """The end time of the log's coverage.

        It is the time of the last row plus the longest recent interval between rows.
        """
        log = self._log
        row_times = np.r_[self._history.latest_time, log.times[log.row_weights > 0]]
        is_recent = row_times > self.latest_time - HOUR
        previous_time = row_times[~is_recent].max(initial=0) or row_times.min()
        recent_times = np.unique(np.r_[previous_time, row_times[is_recent]])
        return self.latest_time + int(np.diff(recent_times).max(initial=0) or DAY)

    @cached_property
    def _has_time_of_day(self) -> bool:
        """Whether the row times have a time-of-day component."""
        return self._calendar.add_day_column(self.plan.merged_buckets)["day"].is_duplicated().any()

    @cached_property
    def _is_last_date_incomplete(self) -> bool:
        """Whether the times are date-only, and the last date has too few rows to be complete."""
        if self._has_time_of_day:
            return False
        daily_series = DailySeries(self.day_profiles, self._options.tolerance)
        anomalies = daily_series.find_anomalies([max(self.day_profiles)], {})
        return any(anomaly.has_missing_rows for anomaly in anomalies)

    def validate_history(self, first_period: int, last_period: int) -> int:
        """Return the first period whose rows have a complete history, up to `last_period`.

        Raise if the history of a period from `first_period` on is anomalous. If the merged state is
        stored, the periods after `last_period` must be free of conflicts too.
        """
        plan, calendar, max_horizon = self.plan, self._calendar, max(self.plan.horizons)
        operation_name = "refresh" if plan.is_stored else "backfill history"
        first_required_day = calendar.get_day(calendar.get_cutoff(first_period - max_horizon))
        anomalies = sorted(self._find_anomalies(last_period), key=lambda anomaly: anomaly.day or 0)
        # Rows that are missing before the required days only invalidate earlier periods.
        input_days = plan.log_days - {calendar.get_day(plan.start)}
        older_days = {
            anomaly.day
            for anomaly in anomalies
            if anomaly.day is not None and anomaly.day < first_required_day
        } - input_days
        if conflict_message := plan.find_label_conflict():
            raise FeaturelabError(f"cannot {operation_name}: {conflict_message}")
        if any(anomaly.day not in older_days for anomaly in anomalies):
            raise FeaturelabError(f"cannot {operation_name}: {describe_anomalies(anomalies)}")
        tolerance, end_period = self._options.tolerance, math.inf if plan.is_stored else last_period
        conflict_message = plan.find_conflict(tolerance, first_period - max_horizon, end_period)
        if not conflict_message and tolerance <= 1:
            conflict_message = find_ambiguous_start(plan, end_period)
        if not conflict_message and plan.is_stored:
            conflict_message = self._find_truncation()
        if conflict_message:
            raise FeaturelabError(f"cannot {operation_name}: {conflict_message}")
        first_valid_periods = [plan.find_first_valid_period(last_period)]
        for day in older_days:
            first_valid_periods.append(
                calendar.get_available_period(calendar.get_day_bounds(day)[1] - 1) + max_horizon + 1
            )
        return max(first_valid_periods)

    def _find_truncation(self) -> str | None:
        """Return an error message if the log is truncated within the last stored day, or None."""
        plan, history, last_day = self.plan, self._history, self._calendar.get_day(self.plan.end)
        if len(plan.log_days) < 2 or last_day != self._calendar.get_day(history.latest_time):
            return None
        day_buckets = plan.state_buckets.filter(pl.col("day") == last_day)
        if (
            not day_buckets["log_rows"].sum()
            or day_buckets["outside_rows"].sum() <= MAX_NEGLIGIBLE_ROWS
        ):
            return None
        return (
            f"the log ends at {history.to_datetime(plan.end)}, but the state includes rows until "
            f"{history.to_datetime(history.latest_time)}. Provide all rows of that day"
        )

    def _find_anomalies(self, last_period: int) -> Iterator[Anomaly]:
        history, calendar, accepted_days = (
            self._history,
            self._calendar,
            self._options.accepted_days,
        )
        cutoff, stored_profiles = calendar.get_cutoff(last_period), history.day_profiles
        first_open_day = calendar.get_day(history.cutoff)
        first_stored_day = min(stored_profiles, default=first_open_day)
        closed_profiles = {
            day: profile for day, profile in stored_profiles.items() if day < first_open_day
        }
        changed_days = {
            day
            for day, profile in self.day_profiles.items()
            if day not in accepted_days
            and first_stored_day <= day
            and not (day in closed_profiles and _is_unchanged(profile, closed_profiles[day]))
        }
        daily_series = DailySeries(
            self._annotate_profiles(changed_days, cutoff),
            self._options.tolerance,
            calendar.get_day(self.plan.start),
        )
        # An open day may gain rows, but it may not lose rows that the state includes.
        reduced_profiles = {
            day: stored_profiles[day]
            for day in changed_days & (stored_profiles.keys() - closed_profiles.keys())
            if self.day_profiles[day].row_count * (1 + self._options.tolerance)
            < stored_profiles[day].row_count
        }
        last_day = calendar.get_day(cutoff - 1)
        checked_days = [
            day
            for day in changed_days
            if day <= last_day or day in closed_profiles or day in reduced_profiles
        ]
        yield from daily_series.find_anomalies(checked_days, closed_profiles | reduced_profiles)
        stored_days = range(first_stored_day, calendar.get_day(history.latest_time) + 1)
        ignored_days = {*calendar.skipped_days, *accepted_days}
        for anomaly in daily_series.find_missing_day_anomalies(
            min(self.day_profiles), ignored_days
        ):
            if anomaly.day not in stored_days:
                yield anomaly
        yield from self._find_sampling(closed_profiles, changed_days)
        yield from (
            gap_anomaly
            for gap_anomaly in self._find_gaps(cutoff)
            if gap_anomaly.day not in accepted_days
        )
        yield from self._find_duplicates(changed_days)

    def _annotate_profiles(self, changed_days: set[int], cutoff: int) -> dict[int, Profile]:
        calendar, profiles = self._calendar, dict(self.day_profiles)
        first_day, last_day = min(profiles), max(profiles)
        day_end = calendar.get_day_bounds(last_day)[1]
        if not self._is_complete_until(day_end):
            profiles[last_day] = replace(profiles[last_day], is_partial=True)
        if self._has_time_of_day:
            profiles[first_day] = replace(profiles[first_day], is_partial=True)
        bucket_rows = self.plan.row_buckets.group_by("day", "slot").agg(pl.sum("rows"))
        for day, row_counts in bucket_rows.group_by("day").agg("rows").rows():
            if (
                day in changed_days and math.gcd(*row_counts) > 1
            ):  # otherwise not every row is duplicated
                is_duplicated = self.plan.hasher.are_rows_duplicated(self._get_day_row_indices(day))
                profiles[day] = replace(profiles[day], is_duplicated=is_duplicated)
        first_open_day, delay_days = calendar.get_day(cutoff), -(-self.plan.max_label_delay // DAY)
        # These days lack the labels of a skipped day's rows, so their rates are not final either.
        incomplete_label_days = {
            day + day_offset
            for day in calendar.skipped_days
            for day_offset in range(delay_days + 1)
        }
        return {
            day: replace(
                profile, is_closed=day < first_open_day and day not in incomplete_label_days
            )
            for day, profile in profiles.items()
        }

    def _get_day_row_indices(self, day: int) -> np.ndarray:
        (day_start, day_end), log = self._calendar.get_day_bounds(day), self._log
        return np.flatnonzero(
            (log.times >= day_start) & (log.times < day_end) & (log.row_weights > 0)
        )

    def _find_sampling(
        self, closed_profiles: dict[int, Profile], changed_days: set[int]
    ) -> Iterator[Anomaly]:
        """Yield an anomaly if the row count decreased on most log days in `closed_profiles`.

        Only `changed_days` count as decreased. Such a decrease indicates a sampled log, since a
        correction affects only a few days.
        """
        shared_days = sorted(self.plan.log_days & closed_profiles.keys())
        row_count_ratios = {
            day: self.day_profiles[day].row_count / closed_profiles[day].row_count
            for day in shared_days
        }
        max_ratio = 1 / (1 + MIN_SAMPLED_LOSS * self._options.tolerance)
        reduced_days = [
            day for day in shared_days if day in changed_days and row_count_ratios[day] < max_ratio
        ]
        if len(reduced_days) >= max(MIN_SAMPLED_DAYS, len(shared_days) // 2 + 1):
            yield Anomaly(
                reduced_days[-1],
                f"as on {len(reduced_days) - 1} earlier days, the log has only about "
                f"{median(map(row_count_ratios.__getitem__, reduced_days)):.0%} of the stored rows",
            )

    def _find_gaps(self, cutoff: int) -> Iterator[Anomaly]:
        """Yield an anomaly per intraday gap that spans a period or the duration of one log file.

        A gap is reported only if the state has rows in it, or if it overlaps the interval from the
        stored cutoff to `cutoff`.
        """
        history, times, timeline = self._history, self._log.times, self._timeline
        file_spans = [np.ptp(times[file.row_slice]) for file in self._options.files if file.rows]
        file_span_seconds = median(file_spans) if len(file_spans) > 1 else 0
        suspect_gaps = timeline.list_suspect_gaps(self._options.tolerance, file_span_seconds)
        state_starts = self._calendar.get_bucket_starts(history.time_buckets["slot"].to_numpy())
        for gap_start, gap_end in suspect_gaps:
            had_rows = np.ptp(np.searchsorted(state_starts, [gap_start, gap_end])) > 0
            if had_rows or (gap_end > history.cutoff and gap_start < cutoff):
                yield from timeline.find_gap_anomalies(gap_start, gap_end)
        # A log that starts after the state must continue it without a gap.
        if history.period_aggregates and self.plan.start > history.latest_time:
            for gap_start, gap_end in timeline.list_gaps(
                self._calendar.time_bucket_seconds * self._options.tolerance
            ):
                if (
                    history.latest_time < gap_end <= self.plan.start
                    and (gap_start, gap_end) not in suspect_gaps
                ):
                    yield from timeline.find_gap_anomalies(max(gap_start, history.cutoff), gap_end)

    @cached_property
    def duplicate_file_anomalies(self) -> list[Anomaly]:
        return list(find_duplicate_files(self.plan, self._options.files))

    def _find_duplicates(self, changed_days: set[int]) -> Iterator[Anomaly]:
        """Yield an anomaly per day on which a file duplicates rows of another file.

        Partial duplicates are searched for only on `changed_days`.
        """
        if (
            MAX_DUPLICATED_ROW_INCREASE * self._options.tolerance >= 1
        ):  # the tolerance allows a doubling
            return
        accepted_days = self._options.accepted_days | (
            set(self._history.duplicate_days) - changed_days
        )
        yield from (
            anomaly for anomaly in self.duplicate_file_anomalies if anomaly.day not in accepted_days
        )
        unchecked_days = changed_days.difference(
            anomaly.day for anomaly in self.duplicate_file_anomalies
        )
        yield from find_duplicate_row_anomalies(self.plan, self._options.files, unchecked_days)


def _is_unchanged(profile: Profile, stored_profile: Profile) -> bool:
    return math.isclose(profile.row_count, stored_profile.row_count, rel_tol=1e-4) and (
        math.isclose(profile.label_rate, stored_profile.label_rate, abs_tol=1e-4)
        and profile.missing_fractions.keys() == stored_profile.missing_fractions.keys()
        and all(
            abs(profile.missing_fractions[column] - stored_fraction) < 1e-4
            for column, stored_fraction in stored_profile.missing_fractions.items()
        )
    )


def describe_anomalies(anomalies: Sequence[Anomaly]) -> str:
    anomaly_summary = "; ".join(map(str, anomalies[:MAX_LISTED_ANOMALIES]))
    if (remaining_count := len(anomalies) - MAX_LISTED_ANOMALIES) > 0:
        anomaly_summary += f"; and {remaining_count} more"
    return (
        f"the log is incomplete or anomalous ({anomaly_summary}). Provide the complete log, "
        "unsampled or with sampling weights. If the data is correct, exclude days with "
        "--skip-dates or increase --jump-tolerance (skip_dates and jump_tolerance in Python)"
    )
