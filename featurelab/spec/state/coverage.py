"""Find the first complete day of a log whose older partitions have expired.

The rows before that day are excluded, so the state retains its aggregates of those periods.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.state.aggregations import POSITIVE_COUNT_COLUMN, ROW_COUNT_COLUMN
from featurelab.spec.state.calendar import format_day
from featurelab.spec.state.features import create_period_stores, list_window_periods
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Log
from featurelab.spec.state.log_file import LogFile
from featurelab.spec.state.merge import MAX_NEGLIGIBLE_FRACTION, MergePlan
from featurelab.spec.state.period_store import list_key_columns
from featurelab.spec.state.timeline import MAX_NEGLIGIBLE_ROWS
from featurelab.spec.time_zones import compute_local_days

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

MAX_LATE_FRACTION = 0.1  # of a day's typical row count, for a day of which a log has only late rows
MIN_EXPIRED_FRACTION = 0.25  # of a series' typical row count; a smaller loss is a correction
DayWeights = Mapping[int, float]  # the sum of the row weights of each day that has rows


def restrict_to_coverage(
    spec: "CrossSpec", log: Log, files: Sequence[LogFile], first_read_day: int | None
) -> None:
    """Exclude the first days of `log` if some of their partitions have expired.

    The days before `first_read_day` are excluded too, because only some of their `files` were read.
    """
    history = spec.history
    assert history

    def exclude_days_before(day: int | None) -> None:
        if day is not None:
            log.exclude_entries_before(log.calendar.get_day_bounds(day)[0])

    exclude_days_before(first_read_day)
    exclude_days_before(_find_end_of_late_rows(history, log))
    if (first_day := _find_end_of_expired_series(history, log, files)) is not None:
        _validate_remaining_rows(spec, log, first_day)
        exclude_days_before(first_day)


def _find_end_of_late_rows(history: History, log: Log) -> int | None:
    """Return the day after the leading days of `log` that contain only late rows, or None.

    The late rows are already aggregated in `history`. Such days occur in a log that is partitioned
    by arrival time, after its first partitions have expired.
    """
    calendar, stored_profiles = log.calendar, history.day_profiles
    first_day = day = calendar.get_day(log.span[0])
    while day in stored_profiles:
        day_start, day_end = calendar.get_day_bounds(day)
        is_in_day = (log.times >= day_start) & (log.times < day_end)
        if log.row_weights[is_in_day].sum() >= MAX_LATE_FRACTION * stored_profiles[day].row_count:
            break
        day += 1
    if day == first_day or day not in stored_profiles:
        return None
    covered_start = calendar.get_day_bounds(day)[0]
    # A row that is not in the state arrived after the state's last row, at most this late.
    max_lateness = covered_start - log.span[0]
    return day if history.latest_time - max_lateness >= covered_start else None


def _find_end_of_expired_series(history: History, log: Log, files: Sequence[LogFile]) -> int | None:
    """Return the day after the last partially expired day of `log`, or None if there is none.

    A day is partially expired if some, but not all, of the series in `files` have expired for it.
    """
    if not history.day_profiles or len({file.series for file in files}) < 2:
        return None
    weights_by_series = defaultdict[str, dict[int, float]](lambda: defaultdict(float))
    day_totals, lost_weights = defaultdict[int, float](float), dict[int, float]()
    for file in files:
        row_times, weights = log.times[file.row_slice], log.row_weights[file.row_slice]
        row_days = compute_local_days(row_times, log.calendar.zone)
        for day, weight in _sum_by_day(row_days, weights).items():
            weights_by_series[file.series][day] += weight
            day_totals[day] += weight
        for day, weight in _sum_by_day(
            row_days, weights * (row_times <= history.latest_time)
        ).items():
            if day in history.day_profiles:
                lost_weights[day] = (
                    lost_weights.get(day, history.day_profiles[day].row_count) - weight
                )
    day_spans = {series: _get_day_span(weights) for series, weights in weights_by_series.items()}
    end_days = []
    for series, (first_day, last_day) in day_spans.items():
        # A series that only follows the others, such as a batch number, has not expired earlier.
        if not any(
            other_first_day < first_day < min(other_last_day, last_day)
            for other_first_day, other_last_day in day_spans.values()
        ):
            continue
        full_days = range(first_day + 1, last_day + 1)
        weight = sum(weights_by_series[series].get(day, 0) for day in full_days)
        series_fraction = weight / sum(day_totals.get(day, 0) for day in full_days)
        # A new series also starts late, but then the earlier days have not lost its rows.
        expired_days = [
            day
            for day, lost_weight in lost_weights.items()
            if day < first_day
            and lost_weight
            >= MIN_EXPIRED_FRACTION * series_fraction * history.day_profiles[day].row_count
        ]
        if expired_days:
            end_day = max(expired_days) + 1
            if not any(end_day <= day < first_day for day in lost_weights):
                # Partitions in another time zone expire in the middle of a day.
                end_day = first_day + (lost_weights.get(first_day, 0) >= 0.5)
            end_days.append(end_day)
    return max(end_days, default=None)


def _sum_by_day(days: np.ndarray, weights: np.ndarray) -> DayWeights:
    day_totals = pl.DataFrame({"day": days, "weight": weights.astype(float)}).group_by("day").sum()
    return dict(day_totals.filter(pl.col("weight") > 0).rows())


def _get_day_span(weights: DayWeights) -> tuple[int, int]:
    """Return the first and last day in `weights` whose weight exceeds the late-row threshold."""
    min_weight = MAX_LATE_FRACTION * mean(weights.values())
    complete_days = [day for day, weight in weights.items() if weight >= min_weight]
    return min(complete_days), max(complete_days)


def _validate_remaining_rows(spec: "CrossSpec", log: Log, end_day: int) -> None:
    """Raise if the rows of `log` before `end_day` increase a stored count of any key.

    The row, positive and negative counts are compared.
    """
    history, calendar = spec.history, log.calendar
    assert history
    is_remaining = log.is_included & (log.times < calendar.get_day_bounds(end_day)[0])
    period_stores = create_period_stores(spec).items()
    for (key, store), window_periods in zip(period_stores, list_window_periods(spec), strict=True):
        entry_indices = np.flatnonzero(
            is_remaining & (log.available_periods >= history.first_backfill_period - window_periods)
        )
        aggregate_table = store.aggregate_log(
            history, log, [spec.fields[field_index] for field_index in key], entry_indices
        )
        index_columns = [*list_key_columns(aggregate_table), "period"]
        aggregate_table = aggregate_table.join(
            history.period_aggregates[key], index_columns, "left"
        ).fill_null(0)
        row_increase, positive_increase = (
            pl.col(name) - pl.col(f"{name}_right")
            for name in (ROW_COUNT_COLUMN, POSITIVE_COUNT_COLUMN)
        )
        count_increases = [row_increase]
        if POSITIVE_COUNT_COLUMN in aggregate_table:  # a late label is not in the period of its row
            count_increases += (
                [positive_increase]
                if history.label_time
                else [positive_increase, row_increase - positive_increase]
            )
        if len(
            changed_periods := aggregate_table.filter(pl.max_horizontal(count_increases) > 0)[
                "period"
            ].to_numpy()
        ):
            day = calendar.get_day(calendar.get_cutoff(int(changed_periods.max())))
            raise FeaturelabError(
                f"the log has new or changed rows on {format_day(day)}, but some of that day's "
                "partitions have expired, so it cannot be reaggregated. Restore them, or exclude "
                f"the partitions before {format_day(end_day)}"
            )


def find_ambiguous_start(plan: MergePlan, end_period: float) -> str | None:
    """Return an error message if the first day of `plan.log` may be partially expired, or None.

    That applies if the day lost many rows and gained none, which a deletion would also cause. Only
    the periods before `end_period` are compared.
    """
    first_day = min(plan.log_days, default=None)
    if first_day is None or plan.log.is_weighted:
        return None
    day_buckets = plan.state_buckets.filter(pl.col("day") == first_day)
    changed_buckets = day_buckets.filter(pl.col("is_changed") & (pl.col("period") < end_period))
    lost_row_counts = (changed_buckets["rows"] - changed_buckets["log_rows"]).to_numpy()
    min_loss = max(MAX_NEGLIGIBLE_ROWS, MAX_NEGLIGIBLE_FRACTION * int(day_buckets["rows"].sum()))
    if not ((lost_row_counts > 0).all() and lost_row_counts.sum() > min_loss):
        return None
    return (
        f"the log's first day, {format_day(first_day)}, lacks rows that the state includes, and "
        "they may have either expired or been deleted. Remove that day's remaining rows from the "
        "log, or increase --jump-tolerance to accept a deletion"
    )
