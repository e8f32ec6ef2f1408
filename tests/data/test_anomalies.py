"""Test anomaly detection across the days of a log, and across runs."""

import datetime as dt

import numpy as np
import pytest

from featurelab.data.anomalies import find_run_anomalies, select_blocking_anomalies
from featurelab.data.profile import DatasetProfile, DayProfile, RowProfile, RunProfile
from featurelab.io.partitions import to_epoch_day

FRIDAY = dt.date(2024, 3, 1)


def create_day_profile(row_count, label_rate=0.3, **missing_fractions):
    return DayProfile(
        profile=RowProfile(rows=int(row_count), rate=label_rate, missing=missing_fractions),
        is_partial=False,
    )


def find_anomaly_messages(days, excused_offsets=()):
    """Return the messages of the blocking anomalies and of the non-blocking anomalies.

    `days` has a row count or a `DayProfile` for each day from FRIDAY on, and 0 for a missing day.
    `excused_offsets` are the indices of the days that may be missing.
    """
    profile_by_date = {
        str(FRIDAY + dt.timedelta(day_offset)): day
        if isinstance(day, DayProfile)
        else create_day_profile(day)
        for day_offset, day in enumerate(days)
        if day
    }
    dataset_profile = DatasetProfile(overall=create_day_profile(0).profile, days=profile_by_date)
    excused_days = [to_epoch_day(FRIDAY) + day_offset for day_offset in excused_offsets]
    anomalies = find_run_anomalies(dataset_profile, [], 1, excused_days)
    blocking_anomalies = select_blocking_anomalies(anomalies, dataset_profile)
    other_anomalies = [anomaly for anomaly in anomalies if anomaly not in blocking_anomalies]
    return list(map(str, blocking_anomalies)), list(map(str, other_anomalies))


def replace_days(days, replacement_by_offset):
    return [replacement_by_offset.get(offset, day) for offset, day in enumerate(days)]


def create_weekly_series(weekend_value, day_count=28, weekday_value=5000):
    return [
        weekend_value if day_index % 7 in (1, 2) else weekday_value
        for day_index in range(day_count)
    ]


MONTHLY_ROW_COUNTS = [5000 * ((FRIDAY + dt.timedelta(day)).day == 1) for day in range(400)]
NORMAL_TRAFFIC = {
    "slow decay": [1e6 * 0.995**day for day in range(1200)],
    "exponential growth": [500 * 1.3**day for day in range(14)],
    "linear growth": [500 * day for day in range(1, 15)],
    "low-volume weekends": create_weekly_series(1000),
    "one low-volume weekend": create_weekly_series(1000, day_count=7),
    "low-volume weekends and growth": [
        row_count * 1.1**day for day, row_count in enumerate(create_weekly_series(1000))
    ],
    "no weekends": create_weekly_series(0),
    "one missing weekend": create_weekly_series(0, day_count=7),
    "a few rows on some weekends": replace_days(create_weekly_series(3), {22: 0}),
    "no Sundays": [5000 * (day % 7 != 2) for day in range(21)],
    "weekly": [5000 * (day % 7 == 0) for day in range(70)],
    "every other day": [5000 * (day % 2 == 0) for day in range(30)],
    "monthly": MONTHLY_ROW_COUNTS,
    "intermittent": 5000 * (np.random.default_rng(0).random(100) < 0.3),
    "a few rows a day": np.random.default_rng(0).poisson(2, 60),
    "a weekly label rate": [
        create_day_profile(5000, label_rate)
        for label_rate in create_weekly_series(0.1, weekday_value=0.3)
    ],
}


@pytest.mark.parametrize("traffic_pattern", NORMAL_TRAFFIC)
def test_normal_traffic_has_no_anomaly(traffic_pattern):
    assert find_anomaly_messages(NORMAL_TRAFFIC[traffic_pattern]) == ([], [])


@pytest.mark.parametrize(
    ("days", "missing_offsets"),
    [
        ([800] * 10, [3, 4, 5]),
        ([800] * 10, [3, 5, 7]),
        ([800] * 28, [22]),
        (create_weekly_series(0), [24]),
        (NORMAL_TRAFFIC["weekly"], [56]),
        (NORMAL_TRAFFIC["every other day"], [24]),
        ([800] * 40, range(20, 37)),
    ],
)
def test_missing_day_blocks_unless_excused(days, missing_offsets):
    days = replace_days(days, dict.fromkeys(missing_offsets, 0))
    message_prefixes = [
        message.partition(", expected")[0] for message in find_anomaly_messages(days)[0]
    ]
    assert message_prefixes == [
        f"on {FRIDAY + dt.timedelta(day_offset)}, the row count is 0"
        for day_offset in missing_offsets
    ]
    assert find_anomaly_messages(days, missing_offsets) == ([], [])


@pytest.mark.parametrize(
    "anomalous_day",
    [0, 300, 50_000, create_day_profile(5000, 0.1), create_day_profile(5000, price=0.5)],
)
def test_anomalous_day_blocks_only_while_recent(anomalous_day):
    for day_offset, expected_counts in ((25, [1, 0]), (3, [0, 1])):
        days = replace_days(create_weekly_series(2000), {day_offset: anomalous_day})
        assert [len(messages) for messages in find_anomaly_messages(days)] == expected_counts


def test_persistent_level_shift_blocks_for_three_days():
    blocked_flags = [
        bool(find_anomaly_messages([5000] * 30 + [1000] * day_count)[0])
        for day_count in range(1, 30)
    ]
    assert blocked_flags == [True] * 3 + [False] * 26
    assert find_anomaly_messages([5000] * 30 + [1000] * 5 + [5000])[
        0
    ]  # recovery shows an outage, not a level shift


def test_noisy_trend_is_anomalous_only_after_a_row_count_drop():
    rng = np.random.default_rng(0)
    for _ in range(50):
        day_count, growth_factor, weekend_ratio = (
            rng.integers(7, 60),
            rng.uniform(0.95, 1.08),
            rng.uniform(0.3, 1),
        )
        expected_row_counts = (
            20_000
            * growth_factor ** np.arange(day_count)
            * create_weekly_series(weekend_ratio, day_count, weekday_value=1)
        )
        row_counts = rng.poisson(expected_row_counts * rng.lognormal(0, 0.08, day_count))
        assert find_anomaly_messages(row_counts) == ([], [])
        assert find_anomaly_messages(
            replace_days(row_counts, {day_count - 1: row_counts[-1] // 20})
        )[0]


def compute_blocked_flags(row_counts):
    """Return whether an anomaly blocks each run in a sequence of runs with `row_counts` rows."""
    earlier_runs, blocked_flags = [], []
    for row_count in row_counts:
        row_profile = create_day_profile(row_count).profile
        blocked_flags.append(
            bool(
                find_run_anomalies(
                    DatasetProfile(overall=row_profile, days={}), earlier_runs[:5], 1
                )
            )
        )
        earlier_runs.insert(
            0, RunProfile(profile=row_profile, run_key="", is_ordinary=not blocked_flags[-1])
        )
    return blocked_flags


def test_growth_across_runs_does_not_block():
    assert not any(compute_blocked_flags([1000 * 1.8**run_index for run_index in range(10)]))


def test_level_shift_across_runs_blocks_until_it_is_the_baseline():
    assert compute_blocked_flags([9000] * 5 + [2000] * 5) == [False] * 5 + [True] * 3 + [False] * 2
    assert compute_blocked_flags([9000, 9000, 2000, 9000]) == [False, False, True, False]
