"""Infer a log's schedule from the days that have rows, and find the missing days."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from statistics import median_low

WEEKEND = {5, 6}
MIN_FIXED_INTERVAL_FRACTION = 2 / 3  # of the intervals between days, for a fixed schedule
INTERVAL_TOLERANCE = 0.15  # months differ in length
MIN_DAILY_FRACTION = 0.6  # of the active weekdays; a log with fewer and no fixed interval is sparse


def get_weekday(day: int) -> int:
    """Return the weekday of `day` (days since 1970-01-01), from 0 for Monday to 6 for Sunday."""
    return (day + 3) % 7


def find_missing_days(present_days: Collection[int], ignored_days: Collection[int]) -> list[int]:
    """Return the unexpectedly empty days in the range of `present_days`, except `ignored_days`."""
    calendar_days = list(range(min(present_days), max(present_days) + 1))
    covered_days = {*present_days, *ignored_days}
    interval_days = _find_fixed_interval(calendar_days, covered_days)
    if interval_days <= 1:
        inactive_weekdays = _find_inactive_weekdays(
            present_days,
            [candidate_day for candidate_day in calendar_days if candidate_day not in covered_days],
        )
        calendar_days, interval_days = (
            [day for day in calendar_days if get_weekday(day) not in inactive_weekdays],
            1,
        )
        is_sparse = len(covered_days.intersection(calendar_days)) < MIN_DAILY_FRACTION * len(
            calendar_days
        )
        if is_sparse and _find_fixed_interval(calendar_days, covered_days) != 1:
            return []
    covered_indices = [index for index, day in enumerate(calendar_days) if day in covered_days]
    return [
        calendar_days[index]
        for previous_index, next_index in pairwise(covered_indices)
        for index in range(
            previous_index + interval_days, next_index - interval_days // 2, interval_days
        )
    ]


def _find_fixed_interval(days: list[int], covered_days: set[int]) -> int:
    """Return the median index distance in `days` between consecutive `covered_days`.

    Return 0 if the distances are irregular.
    """
    covered_indices = [index for index, day in enumerate(days) if day in covered_days]
    intervals = [
        next_index - previous_index for previous_index, next_index in pairwise(covered_indices)
    ]
    median_interval = median_low(intervals) if intervals else 0
    regular_count = sum(
        abs(interval - median_interval) <= INTERVAL_TOLERANCE * median_interval
        for interval in intervals
    )
    return median_interval if regular_count >= MIN_FIXED_INTERVAL_FRACTION * len(intervals) else 0


def _find_inactive_weekdays(present_days: Collection[int], empty_days: list[int]) -> set[int]:
    """Return the weekdays with no regular traffic, given `present_days` and `empty_days`.

    An inactive weekday occurs at least twice in `empty_days`, or is part of an empty weekend.
    """
    present_counts, empty_counts = (
        Counter(map(get_weekday, day_set)) for day_set in (present_days, empty_days)
    )
    inactive_weekdays = {
        weekday
        for weekday in empty_counts
        if empty_counts[weekday] > 1 and 3 * present_counts[weekday] <= max(present_counts.values())
    }
    return (
        inactive_weekdays | WEEKEND
        if all(empty_counts[weekday] and not present_counts[weekday] for weekday in WEEKEND)
        else inactive_weekdays
    )
