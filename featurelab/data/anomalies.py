"""Find the anomalies in a run's rows, and decide which are recent enough to block promotion."""

import datetime as dt
from collections.abc import Collection, Sequence
from itertools import pairwise

from featurelab.data.profile import DatasetProfile, RowProfile, RunProfile
from featurelab.io.partitions import to_epoch_day
from featurelab.spec.state.anomalies import Anomaly, DailySeries
from featurelab.spec.state.profiles import (
    Profile,
    compare_with_baselines,
    estimate_growth,
    extrapolate_median,
)

EXAMINED_DAYS = 28
MIN_BLOCKING_DAYS, MAX_BLOCKING_DAYS = 7, 14  # the later half of the log blocks, within these
WIDESPREAD_FRACTION = 1 / 4  # old anomalies block if they are on this fraction of the days
MIN_SHIFT_RUNS = 3  # anomalous runs become the baseline once there are this many


def find_run_anomalies(
    profile: DatasetProfile,
    earlier_runs: Sequence[RunProfile],
    tolerance: float,
    excused_days: Collection[int] = (),
) -> list[Anomaly]:
    """Return the anomalies of the most recent days in `profile`, sorted by day.

    `tolerance` scales the thresholds, and `excused_days` are allowed to have no rows. A `profile`
    without daily statistics is compared with `earlier_runs`, which are ordered newest first.
    """
    if not profile.days:
        return _compare_runs(profile.overall, earlier_runs, tolerance) if earlier_runs else []
    profiles_by_day = {
        _parse_day(iso_date): _convert_profile(day_profile.profile, day_profile.is_partial)
        for iso_date, day_profile in profile.days.items()
    }
    daily_series, examined_days = (
        DailySeries(profiles_by_day, tolerance),
        sorted(profiles_by_day)[-EXAMINED_DAYS:],
    )
    anomalies = [
        *daily_series.find_anomalies(examined_days, {}),
        *daily_series.find_missing_day_anomalies(examined_days[0], excused_days),
    ]
    return sorted(anomalies, key=lambda anomaly: anomaly.day or 0)


def select_blocking_anomalies(
    anomalies: Sequence[Anomaly], profile: DatasetProfile
) -> list[Anomaly]:
    """Return the `anomalies` of the most recent days of `profile`.

    Return all `anomalies` if a large fraction of the days is anomalous.
    """
    if not profile.days:
        return list(anomalies)
    present_days = sorted(map(_parse_day, profile.days))
    anomalous_days = {anomaly.day for anomaly in anomalies if anomaly.day is not None}
    examined_days = sorted({*present_days, *anomalous_days})[-EXAMINED_DAYS:]
    if len(anomalous_days) >= max(2, WIDESPREAD_FRACTION * len(examined_days)):
        return list(anomalies)
    half_span = (present_days[-1] - present_days[0] + 1) / 2
    max_age = min(max(half_span, MIN_BLOCKING_DAYS), MAX_BLOCKING_DAYS)
    recent_days = {day for day in examined_days if examined_days[-1] - day < max_age}.union(
        examined_days[-2:]
    )
    return [anomaly for anomaly in anomalies if anomaly.day in recent_days]


def _compare_runs(
    current_profile: RowProfile, earlier_runs: Sequence[RunProfile], tolerance: float
) -> list[Anomaly]:
    reference_runs = {-run_age: run for run_age, run in enumerate(earlier_runs, 1)}
    normal_runs = {
        run_index: run for run_index, run in reference_runs.items() if run.is_ordinary is not False
    }
    if normal_runs and len(reference_runs) - len(normal_runs) < MIN_SHIFT_RUNS:
        reference_runs = normal_runs
    reference_profiles = {
        run_index: _convert_profile(run.profile) for run_index, run in reference_runs.items()
    }
    profiles_by_run = reference_profiles | {0: _convert_profile(current_profile)}
    growth_slopes = 0, estimate_growth(profiles_by_run, pairwise(sorted(profiles_by_run)))
    expected_profiles = [
        extrapolate_median(reference_profiles, 0, slope) for slope in growth_slopes
    ]
    if earlier_runs[0].is_ordinary:
        expected_profiles.append(_convert_profile(earlier_runs[0].profile))
    return [
        Anomaly(
            None,
            f"{difference.statistic} is {compared_values} from earlier runs",
            difference.column,
        )
        for difference, compared_values in compare_with_baselines(
            profiles_by_run[0], expected_profiles, tolerance
        ).items()
    ]


def _parse_day(iso_date: str) -> int:
    return to_epoch_day(dt.date.fromisoformat(iso_date))


def _convert_profile(profile: RowProfile, is_partial: bool = False) -> Profile:
    return Profile(profile.rows, profile.rate, profile.missing, is_partial)
