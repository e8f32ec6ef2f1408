"""Convert between UTC and the local time of a time zone."""

import datetime as dt
from collections.abc import Callable
from functools import cache

import numpy as np
import polars as pl

from featurelab.io.zones import parse_time_zone
from featurelab.spec.scalars import DAY, LATEST_TIME
from featurelab.spec.time_formats import TimeFormat

OFFSET_STEP_SECONDS = 900  # in seconds; UTC offsets change only at multiples of 15 minutes
FIRST_ZONE_RULE = -2_208_988_800  # 1900, before any daylight saving time
PLACEHOLDER_BOUNDS = (-69 * 365 * DAY, 129 * 365 * DAY)  # 1901 and late 2098
NAIVE_EPOCH = dt.datetime(1970, 1, 1)


def parse_utc_seconds(
    values: pl.Series, time_format: TimeFormat, zone: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return UTC epoch seconds (NaN if missing or unparsable), and a mask of the missing `values`.

    A time without a UTC offset is interpreted in `zone`.
    """
    parsed_times = time_format.parse_column(values)
    epoch_seconds = parsed_times["seconds"].to_numpy()
    epoch_seconds = np.where(np.abs(epoch_seconds) < LATEST_TIME, epoch_seconds, np.nan)
    is_local = ~parsed_times["zoned"].fill_null(True).to_numpy() & ~np.isnan(epoch_seconds)
    epoch_seconds[is_local] = convert_local_to_utc(epoch_seconds[is_local], zone)
    return epoch_seconds, parsed_times["seconds"].is_null().to_numpy()


def mask_placeholders(seconds: np.ndarray, time_format: TimeFormat) -> np.ndarray:
    """Return `seconds` with NaN for placeholders such as 1900-01-01, 1970-01-01 and 2099-12-31."""
    if time_format.unit:
        return seconds
    lower_bound, upper_bound = PLACEHOLDER_BOUNDS
    return np.where(
        (np.abs(seconds) < DAY) | (seconds < lower_bound) | (seconds > upper_bound), np.nan, seconds
    )


def _compute_utc_offsets(
    seconds: np.ndarray, zone: str, localize: Callable[[dt.datetime, dt.tzinfo], dt.datetime]
) -> np.ndarray | float:
    """Return the UTC offset of `zone`, in seconds, at each of `seconds`.

    `localize` attaches the zone to a naive datetime.
    """
    zone_info = parse_time_zone(zone)
    if isinstance(zone_info, dt.timezone):
        return zone_info.utcoffset(None).total_seconds()
    step_indices = pl.Series(seconds // OFFSET_STEP_SECONDS)
    distinct_steps = step_indices.unique()
    local_times = (
        localize(NAIVE_EPOCH + dt.timedelta(seconds=step_index * OFFSET_STEP_SECONDS), zone_info)
        for step_index in distinct_steps
    )
    utc_offsets = [
        (local_time.utcoffset() or dt.timedelta()).total_seconds() for local_time in local_times
    ]
    return step_indices.replace_strict(
        distinct_steps, pl.Series(utc_offsets, dtype=pl.Float64)
    ).to_numpy()


def convert_local_to_utc(local_seconds: np.ndarray, zone: str) -> np.ndarray:
    """Convert `local_seconds` from local time in `zone` to UTC, both in seconds since 1970."""
    return local_seconds - _compute_utc_offsets(
        local_seconds, zone, lambda time, zone_info: time.replace(tzinfo=zone_info)
    )


def convert_utc_to_local(utc_seconds: np.ndarray, zone: str) -> np.ndarray:
    """Convert `utc_seconds` from UTC to local time in `zone`, both in seconds since 1970."""
    return utc_seconds + _compute_utc_offsets(
        utc_seconds, zone, lambda time, zone_info: time.replace(tzinfo=dt.UTC).astimezone(zone_info)
    )


def compute_local_days(utc_seconds: np.ndarray, zone: str) -> np.ndarray:
    """Return the local date in `zone` of each of `utc_seconds`, in days since 1970."""
    return (convert_utc_to_local(utc_seconds, zone) // DAY).astype(np.int32)


@cache
def find_offset_changes(zone: str, earliest: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the last second before each change of `zone`'s UTC offset, and the offsets.

    The results cover the times from `earliest` to `LATEST_TIME`. There is one more offset than
    there are changes.
    """
    day_starts = np.arange(max(earliest, FIRST_ZONE_RULE) // DAY, LATEST_TIME // DAY + 1) * DAY
    utc_offsets = convert_utc_to_local(day_starts, zone) - day_starts
    change_indices = np.flatnonzero(np.diff(utc_offsets))
    candidate_times = day_starts[change_indices, None] + np.arange(0, DAY + 1, OFFSET_STEP_SECONDS)
    is_changed = (
        convert_utc_to_local(candidate_times.ravel(), zone).reshape(candidate_times.shape)
        - candidate_times
        != utc_offsets[change_indices, None]
    )
    change_times = day_starts[change_indices] + is_changed.argmax(axis=1) * OFFSET_STEP_SECONDS - 1
    return tuple(map(int, change_times)), tuple(map(int, utc_offsets[np.r_[0, change_indices + 1]]))
