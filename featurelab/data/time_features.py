"""Detection of timestamp columns, and derivation of their hours, weekdays and ages."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from featurelab.data.time_detection import MIN_EPOCH_SECONDS, has_time_name
from featurelab.data.times import infer_time_format, read_times
from featurelab.errors import FeaturelabError
from featurelab.spec.backends.polars import parse_time
from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.ops import Age, Hour, LocalTime, Op, ParseTime, Weekday
from featurelab.spec.scalars import DAY, LATEST_TIME
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import convert_utc_to_local, find_offset_changes

RECENT_EPOCH_SECONDS = 1e9  # September 2001
PROBE_VALUE_COUNT = 200
DATE_PATTERN = r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]|[0-9][-/. ,]+(19|20)[0-9]{2}\b|[0-9]:[0-9]{2}"
MAX_AGE_COLUMNS = 4  # columns, whose pairs get an age in a table with no --time
MAX_AGE_TIME_CORRELATION = 0.9  # an age more correlated with --time is only a proxy for the date


@dataclass(frozen=True)
class TimestampColumn:
    """A timestamp column: its parser, and a sample of its local times."""

    parser: ParseTime
    seconds: np.ndarray  # of a sample of the training rows, or NaN
    is_text: bool = True  # and not an epoch number

    @property
    def has_time_of_day(self) -> bool:
        return len(np.unique(self.seconds[~np.isnan(self.seconds)] % DAY)) > 2


def read_timestamp_column(
    name: str, column: DictionaryColumn, sample_indices: np.ndarray, zone: str
) -> TimestampColumn | None:
    """Return `column` as a timestamp column, or None unless every value is a time."""
    distinct_values, time_format = column.values[1:], TimeFormat()
    probe_values = distinct_values.head(PROBE_VALUE_COUNT)
    is_text = len(distinct_values) > 0 and probe_values.str.contains(DATE_PATTERN).all()
    if not (is_text or has_time_name(name)):
        return None
    try:
        if is_text:
            time_format = infer_time_format(
                distinct_values, read_times(distinct_values, name, None, zone), None, zone
            )
        min_time = -LATEST_TIME if is_text else MIN_EPOCH_SECONDS
        parsed_seconds, _ = parse_time(
            ParseTime.from_column(name, time_format, min_time, LATEST_TIME), column.values
        )
    except FeaturelabError:
        return None
    # Among recent times, one in 1970 is unset or in another unit, and so is rejected.
    min_time = -LATEST_TIME if (parsed_seconds < RECENT_EPOCH_SECONDS).any() else MIN_EPOCH_SECONDS
    parser = ParseTime.from_column(name, time_format, min_time, LATEST_TIME)
    timestamp_column = TimestampColumn(
        parser, parse_local_times(parser, column, sample_indices, zone), is_text
    )
    return None if np.isnan(parsed_seconds[column.ids[sample_indices]]).all() else timestamp_column


def parse_local_times(
    parser: ParseTime, column: DictionaryColumn, row_indices: np.ndarray, zone: str
) -> np.ndarray:
    """Return the local time in `zone` of the rows at `row_indices`, in seconds since 1970."""
    parsed_seconds, is_local = parse_time(parser, column.decode_rows(row_indices))
    needs_conversion = ~(is_local | np.isnan(parsed_seconds))
    if needs_conversion.any():
        parsed_seconds[needs_conversion] = convert_utc_to_local(
            parsed_seconds[needs_conversion], zone
        )
    return parsed_seconds


def derive_time_columns(
    columns: Mapping[str, TimestampColumn], time_column: str | None, zone: str
) -> Iterator[tuple[str, Op]]:
    """Yield the name and operator of each hour, weekday and age derived from `columns`.

    `time_column` is the event time, if any, and is a key of `columns`.
    """
    if not columns:
        return
    min_time = min(timestamps.parser.earliest for timestamps in columns.values())
    transition_times, utc_offsets = find_offset_changes(zone, min_time)

    def convert_to_local(timestamps: TimestampColumn) -> LocalTime:
        return LocalTime(
            inputs=(timestamps.parser,), zone_edges=transition_times, zone_offsets=utc_offsets
        )

    for column_name, timestamps in columns.items():
        if timestamps.has_time_of_day:
            yield f"{column_name}_hour", Hour(inputs=(convert_to_local(timestamps),))
        epoch_days = timestamps.seconds[~np.isnan(timestamps.seconds)] // DAY
        if len(np.unique(epoch_days % 7)) == 7:  # otherwise later rows would have unseen weekdays
            yield f"{column_name}_weekday", Weekday(inputs=(convert_to_local(timestamps),))
    other_names = [column_name for column_name in columns if column_name != time_column]
    column_pairs = (
        itertools.product(other_names, [time_column])
        if time_column
        else itertools.combinations(other_names[:MAX_AGE_COLUMNS], 2)
    )
    for column_pair in column_pairs:
        start_column, end_column = (columns[column_name] for column_name in column_pair)
        if not time_column and np.nansum(np.sign(end_column.seconds - start_column.seconds)) < 0:
            start_column, end_column = end_column, start_column
        if not (
            time_column
            and _is_date_proxy(end_column.seconds - start_column.seconds, end_column.seconds)
        ):
            column_names = start_column.parser.column, end_column.parser.column
            age_name = (
                f"{column_names[0]}_age"
                if time_column
                else f"{column_names[0]}_age_at_{column_names[1]}"
            )
            yield (
                age_name,
                Age(inputs=(convert_to_local(start_column), convert_to_local(end_column))),
            )


def _is_date_proxy(ages: np.ndarray, times: np.ndarray) -> bool:
    is_valid = ~np.isnan(ages)
    (age_variance, covariance), (_, time_variance) = np.cov(ages[is_valid], times[is_valid], ddof=0)
    return covariance > MAX_AGE_TIME_CORRELATION * (age_variance * time_variance) ** 0.5
