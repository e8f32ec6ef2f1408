"""Parse the time column of a log, and bucket its timestamps into days."""

import datetime as dt

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.zones import parse_time_zone
from featurelab.settings import Settings
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.scalars import DAY, LATEST_TIME
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import (
    compute_local_days,
    convert_local_to_utc,
    convert_utc_to_local,
    parse_utc_seconds,
)
from featurelab.spec.values import convert_to_number

TEXT_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y%m%d"),
    *("%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d.%m.%y"),
    *(
        "%d %b %Y",
        "%d-%b-%Y",
        "%d-%b-%y",
        "%d/%b/%Y",
        "%d%b%Y",
        "%b %d, %Y",
        "%b %d %Y",
        "%Y-%b-%d",
    ),
    *("%a, %d %b %Y", "%a, %b %d, %Y", "%a %b %d %Y", "%a %b %d %T %Y", "%a %b %d %T %z %Y"),
)
DIGIT_FORMATS = ("%y%m%d", "%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
MAX_DAY_NUMBER = 10_000
YEAR_RANGE = (1900, 2100)
EXCEL_DAYS = (36_526, 54_789)  # the years 2000 to 2049
MIN_UNAMBIGUOUS_SECONDS = 100_000


def read_times(
    text: pl.Series, column: str, time_format: str | TimeFormat | None, zone: str = "UTC"
) -> np.ndarray:
    """Return `text` as UTC epoch seconds. Timestamps without a time zone are parsed in `zone`."""
    if text.has_nulls():
        row_number = text.is_null().arg_true()[0] + 1
        raise FeaturelabError(
            f"the time column {column!r} is missing in data row {row_number}; "
            "remove the rows that have no timestamp"
        )
    distinct_values = text.unique().sort()
    candidate_formats = (
        [time_format]
        if isinstance(time_format, TimeFormat)
        else _list_candidate_formats(distinct_values, column, time_format, zone)
    )
    seconds_by_format = {
        candidate_format.name: _parse_utc_seconds(distinct_values, candidate_format, zone)
        for candidate_format in candidate_formats
    }
    complete_parses = {
        format_name: parsed_seconds
        for format_name, parsed_seconds in seconds_by_format.items()
        if not np.isnan(parsed_seconds).any()
    }
    if not complete_parses:
        is_unparsed = min(map(np.isnan, seconds_by_format.values()), key=np.count_nonzero)
        raise FeaturelabError(
            f"cannot read {distinct_values.filter(is_unparsed)[0]!r:.80} "
            f"in the time column {column!r}; "
            "use one format in all rows, and pass it with --time-format, such as '%d/%m/%Y %H:%M'. "
            "A zone abbreviation, such as PST, needs a --time-zone, such as America/Los_Angeles"
        )
    (first_format, epoch_seconds), *other_parses = complete_parses.items()
    for other_format, other_seconds in other_parses:
        if (epoch_seconds != other_seconds).any():
            raise FeaturelabError(
                f"the format of the time column {column!r} is ambiguous: "
                f"{distinct_values.filter(epoch_seconds != other_seconds)[0]!r} "
                f"matches {first_format} and {other_format}; choose one with --time-format"
            )
    return text.replace_strict(distinct_values, pl.Series(epoch_seconds)).to_numpy()


def _list_candidate_formats(
    values: pl.Series, column: str, time_format: str | None, zone: str
) -> list[TimeFormat]:
    default_format = TimeFormat(time_format, get_local_zone_names(zone))
    if time_format:
        return [default_format]
    numeric_values = convert_to_number(values)
    is_numeric = numeric_values.is_finite().fill_null(False).all()
    unparsed_values = values.filter(
        ~default_format.parse_column(values)["seconds"].is_finite().fill_null(False)
    )
    if not is_numeric and unparsed_values.is_empty():
        return [default_format]

    def matches_format(candidate_format: TimeFormat, text: pl.Series) -> bool:
        parsed_seconds = candidate_format.parse_text(text.str.strip_chars(" ").str.to_lowercase())[
            "seconds"
        ]
        return parsed_seconds.is_finite().fill_null(False).all()

    candidate_formats = [
        TimeFormat(format_name, default_format.local_names)
        for format_name in (DIGIT_FORMATS if is_numeric else TEXT_FORMATS)
    ]
    if not is_numeric:
        return [
            candidate_format
            for candidate_format in candidate_formats
            if matches_format(candidate_format, unparsed_values.head(1))
        ] or [default_format]
    if date_formats := [
        candidate_format
        for candidate_format in candidate_formats
        if matches_format(candidate_format, values.head(1))
        and matches_format(candidate_format, values)
    ]:
        return date_formats
    if unparsed_values.is_empty():
        return [default_format]
    return [
        TimeFormat(_infer_time_unit(numeric_values.to_numpy(), column), default_format.local_names)
    ]


def _infer_time_unit(numbers: np.ndarray, column: str) -> str:
    """Return the time unit of `numbers`, which are not all epoch times. Raise if ambiguous."""
    min_number, max_number = numbers.min(), numbers.max()
    if "year" in column.lower() and YEAR_RANGE[0] <= min_number <= max_number <= YEAR_RANGE[1]:
        raise FeaturelabError(
            f"--time {column!r} contains years, from {min_number:.15g} to {max_number:.15g}, but "
            "must contain dates or times; omit --time to split by year, month and day columns, or "
            "pass --time-format days to count each year as one day"
        )
    if np.abs(numbers).max() < MAX_DAY_NUMBER:
        return "days"
    if EXCEL_DAYS[0] <= min_number and max_number < EXCEL_DAYS[1]:
        return "excel"
    if MIN_UNAMBIGUOUS_SECONDS <= max_number < LATEST_TIME:
        return "seconds"
    raise FeaturelabError(
        f"the unit of the time column {column!r} is ambiguous: "
        f"it ranges from {min_number:.15g} to {max_number:.15g}; "
        "specify the unit with --time-format excel, days, seconds, milliseconds, microseconds or "
        "nanoseconds"
    )


def get_local_zone_names(zone: str) -> tuple[str, ...]:
    """Return the names of `zone`, such as PST and PDT for America/Los_Angeles."""
    abbreviations = (
        dt.datetime(2024, month, 1, tzinfo=parse_time_zone(zone)).tzname() for month in (1, 7)
    )
    zone_names = {name for name in (zone, *abbreviations) if name and name[0].isalpha()}
    return tuple(sorted(name for name in zone_names if not name.startswith(("UTC", "GMT"))))


def _parse_utc_seconds(values: pl.Series, time_format: TimeFormat, zone: str) -> np.ndarray:
    return parse_utc_seconds(values, time_format, zone)[0]


def compute_literal_days(text: pl.Series, seconds: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the epoch day of each timestamp in `text`.

    A timestamp's nonzero UTC offset takes precedence over `settings.time_zone`.
    """
    parsed_times = infer_time_format(
        text, seconds, settings.time_format, settings.time_zone
    ).parse_column(text)
    utc_offsets = parsed_times["offset"].to_numpy()
    offset_days = (seconds + utc_offsets) // DAY
    return np.where(utc_offsets != 0, offset_days, compute_local_days(seconds, settings.time_zone))


def compute_day_end_times(days: np.ndarray, zone: str) -> tuple[float, ...]:
    """Return the last second of each of `days` in `zone`, as seconds since 1970 in UTC."""
    return tuple((convert_local_to_utc((days + 1.0) * DAY, zone) - 1).tolist())


def fit_day_field(
    column: str, text: pl.Series, seconds: np.ndarray, settings: Settings
) -> BucketizeTime:
    """Return a field with one code per day in `seconds`, and a final code for later times."""
    distinct_days = np.unique(compute_local_days(seconds, settings.time_zone))
    day_end_times = compute_day_end_times(distinct_days, settings.time_zone)
    time_format = infer_time_format(text, seconds, settings.time_format, settings.time_zone)
    return BucketizeTime.from_days(
        column, time_format, day_end_times, tuple(distinct_days.tolist())
    )


def infer_time_format(
    text: pl.Series, seconds: np.ndarray, format_name: str | None, zone: str
) -> TimeFormat:
    """Return the time format that parses `text` to `seconds`.

    `seconds` is required because the format of a subset of rows may be ambiguous, even if the
    format of the full column is not.
    """
    unique_indices = text.arg_unique()
    text, seconds = text.gather(unique_indices), seconds[unique_indices.to_numpy()]
    format_names = [None, *TEXT_FORMATS, *DIGIT_FORMATS, "days", "excel", "seconds"]
    candidate_formats = (
        TimeFormat(name, get_local_zone_names(zone))
        for name in ([format_name] if format_name else format_names)
    )
    return next(
        candidate_format
        for candidate_format in candidate_formats
        if all(
            (
                _parse_utc_seconds(text[:row_count], candidate_format, zone) == seconds[:row_count]
            ).all()
            for row_count in (1, None)
        )
    )


def are_dates(seconds: np.ndarray, zone: str) -> bool:
    """Return whether every non-NaN timestamp in `seconds` is at midnight in `zone`."""
    return not (convert_utc_to_local(seconds[~np.isnan(seconds)], zone) % DAY).any()
