"""Find the days of a log that are missing, or whose statistics are anomalous.

A statistic is anomalous only if it differs from every baseline: the recent level, the trend, the
previous day, and the same weekday of other weeks.
"""

import bisect
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from statistics import median

from featurelab.spec.state.calendar import format_day
from featurelab.spec.state.missing_days import WEEKEND, find_missing_days, get_weekday
from featurelab.spec.state.profiles import (
    DUPLICATED_ROWS,
    MAX_ROW_INCREASE,
    MIN_Z_SCORE,
    ROW_COUNT,
    Difference,
    Profile,
    compare_profiles,
    compare_with_baselines,
    estimate_growth,
    extrapolate_median,
)

CONTEXT_DAYS = 28  # from which the trend, the schedule and the regularity are inferred
LEVEL_DAYS, PEER_WEEKS = 7, 3
MIN_SHIFT_DAYS = 4  # the majority of LEVEL_DAYS
# A statistic is irregular if it differs in more than this fraction of consecutive-day pairs.
MAX_IRREGULAR_FRACTION, MIN_PAIR_COUNT = 1 / 4, 3
REGULAR_VOLUME_TOLERANCE, REGULAR_Z_SCORE = 0.6, 3
MIN_OUTLIER_INTERVAL_DAYS = 3
MIN_DECLINE = 0.5  # the lowest daily ratio of row counts that is extrapolated


@dataclass(frozen=True)
class Anomaly:
    day: int | None  # since 1970; None for an entire table
    description: str
    column: str | None = None  # if it concerns only this column
    has_missing_rows: bool = False  # rows are missing

    def __str__(self) -> str:
        if self.day is None:
            return self.description
        return f"on {format_day(self.day)}, {self.description}"


class DailySeries:
    """A log's profiles by day. Days before `first_input_day` come from the stored state."""

    def __init__(
        self, profiles: Mapping[int, Profile], tolerance: float, first_input_day: int | None = None
    ) -> None:
        self._days, self._tolerance = sorted(profiles), tolerance
        self._profiles = dict(profiles)
        first_day = self._days[0]
        self._first_input_day = first_day if first_input_day is None else first_input_day
        self._complete_days = [day for day in self._days if not profiles[day].is_partial]
        self._profiles[first_day] = replace(
            profiles[first_day], is_partial=True
        )  # a log may ramp up
        # Later days extend a short baseline, unless they could all be a sample of the log.
        self._may_look_ahead = self._first_input_day <= first_day
        self._anomalous_days: set[int] = set()

    def find_anomalies(
        self, days: Iterable[int], stored_profiles: Mapping[int, Profile]
    ) -> list[Anomaly]:
        """Return the anomalies of `days`.

        A day in `stored_profiles` is compared with its stored profile, and any other day with its
        baselines.
        """
        anomalies = []
        for day in sorted(days):
            profile = self._profiles[day]
            if day in stored_profiles:
                differences = self._compare_with_stored(day, stored_profiles)
            else:
                differences = self._compare_with_baselines(day)
            for difference, formatted_values in differences.items():
                self._anomalous_days.add(day)
                has_missing_rows = difference.statistic == ROW_COUNT and profile.row_count < (
                    stored_profiles[day].row_count
                    if day in stored_profiles
                    else self._list_baselines(day)[0].row_count
                )
                description = f"{difference.statistic} is {formatted_values}"
                anomalies.append(Anomaly(day, description, difference.column, has_missing_rows))
        return anomalies

    def _compare_with_stored(
        self, day: int, stored_profiles: Mapping[int, Profile]
    ) -> dict[Difference, str]:
        """Return the differences between the profile of `day` and its stored profile.

        If the row count has not decreased, a statistic is also accepted when it matches a baseline
        computed from `stored_profiles`.
        """
        profile, baselines = replace(self._profiles[day], is_partial=False), [stored_profiles[day]]
        if profile.row_count >= stored_profiles[day].row_count:
            baselines += DailySeries(stored_profiles, self._tolerance)._list_baselines(day)
        differences = compare_with_baselines(profile, baselines, self._tolerance)
        return {
            difference: f"{formatted_values} from the stored state"
            for difference, formatted_values in differences.items()
        }

    def _compare_with_baselines(self, day: int) -> dict[Difference, str]:
        if not (baselines := self._list_baselines(day)):
            return {}
        differences = compare_with_baselines(self._profiles[day], baselines, self._tolerance)
        differences = {
            difference: formatted_values
            for difference, formatted_values in differences.items()
            if self._is_regular(day, difference)
        }
        if list(differences) == [Difference(ROW_COUNT)] and self._is_level_shift_start(day):
            return {}
        return differences

    def _get_peer_profiles(self, day: int, max_count: int) -> dict[int, Profile]:
        """Return the profiles, by day, of up to `max_count` complete days before `day`.

        If look-ahead is allowed, later days extend the result to a week.
        """
        end_index = bisect.bisect_left(self._complete_days, day)
        if self._may_look_ahead:
            end_index = max(end_index, LEVEL_DAYS)
        peer_days = self._complete_days[max(end_index - max_count, 0) : end_index]
        return {peer_day: self._profiles[peer_day] for peer_day in peer_days if peer_day != day}

    def _get_context_profiles(self, day: int) -> dict[int, Profile]:
        """Return the profiles, by day, of the recent complete days up to and including `day`.

        If look-ahead is allowed, later days extend the result to two weeks.
        """
        end_index = bisect.bisect_right(self._complete_days, day)
        if self._may_look_ahead:
            end_index = max(end_index, 2 * LEVEL_DAYS)
        context_days = self._complete_days[max(end_index - CONTEXT_DAYS, 0) : end_index]
        return {peer_day: self._profiles[peer_day] for peer_day in context_days}

    def _list_baselines(self, day: int) -> list[Profile]:
        """Return the baseline profiles for `day`. The first is the median of the recent days."""
        if not (recent_profiles := self._get_peer_profiles(day, LEVEL_DAYS)):
            return []
        context_profiles = self._get_context_profiles(day)
        weekly_pairs = [
            (peer_day - 7, peer_day)
            for peer_day in context_profiles
            if peer_day - 7 in context_profiles
        ]
        growth_rates = {
            estimate_growth(context_profiles, day_pairs)
            for day_pairs in (pairwise(context_profiles), weekly_pairs)
        }
        earlier_days = [peer_day for peer_day in reversed(context_profiles) if peer_day < day]
        later_days = [
            peer_day for peer_day in context_profiles if peer_day > day and self._may_look_ahead
        ]
        seasonal_days = (
            [peer_day for peer_day in earlier_days if (peer_day - day) % 7 == 0]
            or [peer_day for peer_day in later_days if (peer_day - day) % 7 == 0]
            or [
                peer_day
                for peer_day in earlier_days + later_days
                if _is_weekend(peer_day) == _is_weekend(day)
            ]
        )
        peer_sets = [
            recent_profiles,
            {peer_day: context_profiles[peer_day] for peer_day in seasonal_days[:PEER_WEEKS]},
        ]
        baselines = [
            extrapolate_median(peer_profiles, day, growth_rate)
            for peer_profiles in filter(None, peer_sets)
            for growth_rate in dict.fromkeys([0, *growth_rates])
        ]
        if not seasonal_days:  # the first weekend may have low volume, and the first weekday high
            row_count = self._profiles[day].row_count if day in self._profiles else math.inf
            is_plausible = (row_count < baselines[0].row_count) == _is_weekend(day)
            if is_plausible and day in self._profiles:
                baselines.append(replace(baselines[0], row_count=row_count))
        previous_day = max(
            (peer_day for peer_day in recent_profiles if peer_day < day),
            default=min(recent_profiles),
        )
        if previous_day not in self._anomalous_days:
            baselines.append(previous_profile := context_profiles[previous_day])
            if previous_day - 1 in context_profiles:  # a decline that has just begun
                daily_ratio = min(
                    previous_profile.row_count / context_profiles[previous_day - 1].row_count, 1
                )
                baselines.append(
                    replace(
                        previous_profile,
                        row_count=previous_profile.row_count * max(daily_ratio, MIN_DECLINE),
                    )
                )
            if day - 7 in context_profiles and previous_day - 7 in context_profiles:
                weekly_ratio = (
                    context_profiles[day - 7].row_count
                    / context_profiles[previous_day - 7].row_count
                )
                baselines.append(
                    replace(previous_profile, row_count=previous_profile.row_count * weekly_ratio)
                )
        return baselines

    def _is_regular(self, day: int, difference: Difference) -> bool:
        """Return whether `difference.statistic` was stable daily or weekly before `day`."""
        if difference.statistic == DUPLICATED_ROWS:
            return True
        peer_profiles = self._get_peer_profiles(day, CONTEXT_DAYS)
        normal_days = [
            peer_day for peer_day in peer_profiles if peer_day not in self._anomalous_days
        ]
        thresholds: tuple[float, float] = 1, MIN_Z_SCORE
        if difference.statistic == ROW_COUNT:
            thresholds = REGULAR_VOLUME_TOLERANCE, REGULAR_Z_SCORE
        daily_pairs = [
            *(
                (peer_day - 1, peer_day)
                for peer_day in normal_days
                if peer_day - 1 in normal_days and get_weekday(peer_day) == 6
            ),
            *pairwise(peer_day for peer_day in normal_days if not _is_weekend(peer_day)),
        ]
        weekly_pairs = [
            (peer_day - 7, peer_day) for peer_day in normal_days if peer_day - 7 in normal_days
        ]
        irregular_fractions = [
            sum(
                difference
                in compare_profiles(
                    peer_profiles[first_day], peer_profiles[second_day], *thresholds
                )
                for first_day, second_day in day_pairs
            )
            / len(day_pairs)
            for day_pairs in (daily_pairs, weekly_pairs)
            if len(day_pairs) >= MIN_PAIR_COUNT
        ]
        if not irregular_fractions:  # with so few days, only a daily schedule implies regularity
            is_daily = (
                len(peer_profiles) > 1
                and max(day, *peer_profiles) - min(day, *peer_profiles) < LEVEL_DAYS
            )
            return is_daily or difference.statistic != ROW_COUNT
        return min(irregular_fractions) <= MAX_IRREGULAR_FRACTION

    def _is_level_shift_start(self, day: int) -> bool:
        """Return whether a persistent level shift in the row count starts on `day`.

        The input must include a day before `day`, since the shift could otherwise be due to
        sampling.
        """
        peer_profiles = self._get_peer_profiles(day, LEVEL_DAYS)
        if self._first_input_day >= day or max(peer_profiles) in self._anomalous_days:
            return False

        def compute_log_ratio(later_day: int) -> float:
            same_type_peers = {
                peer_day: peer_profiles[peer_day]
                for peer_day in peer_profiles
                if _is_weekend(peer_day) == _is_weekend(later_day)
            }
            expected_row_count = extrapolate_median(
                same_type_peers or peer_profiles, later_day
            ).row_count
            return math.log(self._profiles[later_day].row_count / expected_row_count)

        log_shift = compute_log_ratio(day)
        max_deviation = min(math.log(1 + MAX_ROW_INCREASE), abs(log_shift) / 2)
        later_days = [complete_day for complete_day in self._complete_days if complete_day >= day][
            :LEVEL_DAYS
        ]
        shifted_days = list(
            takewhile(
                lambda complete_day: (
                    abs(compute_log_ratio(complete_day) - log_shift) < max_deviation
                ),
                later_days,
            )
        )
        return len(shifted_days) >= MIN_SHIFT_DAYS and shifted_days == later_days

    def find_missing_day_anomalies(
        self, first_day: int, ignored_days: Collection[int]
    ) -> Iterator[Anomaly]:
        """Yield an anomaly for each unexpectedly empty day on or after `first_day`.

        The days in `ignored_days` are not reported.
        """
        first_index = max(bisect.bisect_left(self._days, first_day), 1)
        for start_index in range(first_index, len(self._days), CONTEXT_DAYS):
            context_days = self._days[
                max(start_index - CONTEXT_DAYS, 0) : start_index + CONTEXT_DAYS
            ]
            missing_days = find_missing_days(context_days, ignored_days)
            for previous_day, next_day in pairwise(
                self._days[start_index - 1 : start_index + CONTEXT_DAYS]
            ):
                gap_days = range(max(previous_day + 1, first_day), next_day)
                missing_gap_days = [day for day in missing_days if day in gap_days]
                if anomalies := self._describe_missing_days(missing_gap_days):
                    yield from anomalies
                elif set(gap_days) - set(ignored_days):
                    yield from self._find_outliers(next_day)

    def _describe_missing_days(self, days: list[int]) -> list[Anomaly]:
        """Return anomalies for the consecutive empty `days`.

        The list is empty unless their total expected row count is significant.
        """
        days = days[:CONTEXT_DAYS] + days[-CONTEXT_DAYS:]  # an invalid date may be years ahead
        baselines_by_day = {day: self._list_baselines(day) for day in days}
        baselines_by_day = {
            day: baselines for day, baselines in baselines_by_day.items() if baselines
        }
        min_row_count = sum(
            min(profile.row_count for profile in baselines)
            for baselines in baselines_by_day.values()
        )
        if not compare_profiles(Profile(0, 0), Profile(min_row_count, 0), self._tolerance):
            return []
        return [
            Anomaly(
                day,
                f"{ROW_COUNT} is 0, expected {baselines[0].row_count:,.0f}",
                has_missing_rows=True,
            )
            for day, baselines in baselines_by_day.items()
        ]

    def _find_outliers(self, day: int) -> Iterator[Anomaly]:
        """Yield an anomaly if `day` follows an unusually long gap and few rows remain from `day`
        on.
        """
        day_index = self._days.index(day)
        *earlier_intervals, last_interval = (
            next_day - previous_day
            for previous_day, next_day in pairwise(self._days[: day_index + 1])
        )
        if not earlier_intervals or last_interval <= max(
            2 * max(earlier_intervals), MIN_OUTLIER_INTERVAL_DAYS
        ):
            return
        row_count = sum(self._profiles[later_day].row_count for later_day in self._days[day_index:])
        median_row_count = median(
            self._profiles[earlier_day].row_count for earlier_day in self._days[:day_index]
        )
        if compare_profiles(
            Profile(row_count, 0), Profile(median_row_count, 0), self._tolerance
        ) and (row_count < median_row_count):
            yield Anomaly(day, f"only {row_count:,.0f} rows follow {last_interval - 1} empty days")


def _is_weekend(day: int) -> bool:
    return get_weekday(day) in WEEKEND
