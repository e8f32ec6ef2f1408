"""Detection and parsing of time columns of any data type and format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from featurelab.data.inference import ID_NAME
from featurelab.data.sampling import sample_row_indices
from featurelab.data.times import DIGIT_FORMATS, EXCEL_DAYS, TEXT_FORMATS, get_local_zone_names
from featurelab.data.zone_names import parse_zoned_times, remove_zone_names
from featurelab.spec.scalars import DAY, MONTHS
from featurelab.spec.time_formats import TimeFormat
from featurelab.spec.time_zones import mask_placeholders
from featurelab.spec.values import convert_to_number

TIME_NAME = re.compile(r"(^|[\W_])(ts|time|timestamp|at|date|dt|epoch)(_?[mun]?s)?$")
EVENT_TIME_NAME = re.compile(
    r"((event|log|request|impression)_?)?(ts|time_?stamp|date_?time|time|date|dt|day|epoch)"
    r"(_s|_?([mun]s|sec|seconds|id|key|index|idx|num|number))?|at|ds"
)
CALENDAR_WORD = re.compile(r"(^|[\W_])(date|day|hour|time|timestamp|ts|dt)(id|key)?($|[\W_])")
DATE_PART_NAME = re.compile(r"(.*?[\W_])??(year|month|day)(?:_?of_?month)?")
MONTH_NAME = f"({'|'.join(MONTHS)})"
DATE_TEXT = rf"[0-9][-/.][0-9]+[-/.][0-9]|^[0-9]{{8}}[t_: -][0-9]|{MONTH_NAME}[a-z]*[-/ ]?[0-9]"
YEAR = 365 * DAY
MIN_EPOCH_SECONDS = 631_152_000  # 1990; a smaller number is more likely a duration
EPOCH_DAYS = (10_957, 29_220)  # the years 2000 to 2049
PROBE_VALUE_COUNT = 200
MAX_PLACEHOLDER_COUNT, MAX_PLACEHOLDER_FRACTION = 2, 0.1  # of distinct values, such as "never"
MIN_DISTINCT_COUNT = 10  # fewer values could be valid dates by coincidence
MIN_OFFSET_COUNT = 4  # distinct values that show a stable offset from the event time
MAX_EPOCH_DENSITY = 0.2  # distinct values per integer of their range; sequential ids are denser
MAX_LOG_SPAN = 3 * YEAR


@dataclass(frozen=True)
class ReferenceTimes:
    """The event time of each row, as the reference for detecting times in other columns."""

    seconds: np.ndarray  # since 1970 in UTC
    time_format: TimeFormat | None = None  # other columns may use the same format

    def __getitem__(self, row_indices: np.ndarray) -> "ReferenceTimes":
        return ReferenceTimes(self.seconds[row_indices], self.time_format)


def to_snake_case(column_name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])| ", "_", column_name).lower()


def has_time_name(column_name: str) -> bool:
    return bool(TIME_NAME.search(to_snake_case(column_name)))


def has_event_time_name(column_name: str) -> bool:
    """Return whether `column_name` denotes the event time, e.g. `timestamp` or `event_date`."""
    return bool(EVENT_TIME_NAME.fullmatch(to_snake_case(column_name)))


def has_calendar_word(column_name: str) -> bool:
    """Return whether `column_name` contains a date or time token, e.g. `date_id`."""
    return has_time_name(column_name) or bool(CALENDAR_WORD.search(to_snake_case(column_name)))


def find_date_parts(column_names: Sequence[str]) -> list[list[str]]:
    """Return the `[year, month, day]` triples of `column_names` that have a common prefix."""
    names_by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for column_name in column_names:
        if match := DATE_PART_NAME.fullmatch(to_snake_case(column_name)):
            names_by_prefix[match[1] or ""][match[2]] = column_name
    return [
        [part_names["year"], part_names["month"], part_names["day"]]
        for part_names in names_by_prefix.values()
        if len(part_names) == 3
    ]


def parse_times(text: pl.Series, time_format: TimeFormat, zone: str) -> np.ndarray:
    """Return `text` as UTC epoch seconds, with NaN for missing values and placeholders."""
    epoch_seconds = mask_placeholders(parse_zoned_times(text, time_format, zone), time_format)
    return np.where(_compute_placeholder_mask(text), np.nan, epoch_seconds)


def _compute_placeholder_mask(text: pl.Series) -> np.ndarray:
    return convert_to_number(text).to_numpy() <= 0


def find_time_formats(
    text: pl.Series, zone: str, preferred_format: TimeFormat | None = None
) -> list[TimeFormat]:
    """Return the formats that parse `text`, ignoring a few placeholders such as 0 or "never"."""
    distinct_values = text.drop_nulls().unique(maintain_order=True)
    distinct_values = distinct_values.gather(
        sample_row_indices(len(distinct_values), PROBE_VALUE_COUNT)
    )
    distinct_values = remove_zone_names(distinct_values).str.strip_chars(" ").str.to_lowercase()
    distinct_values = distinct_values.filter(~_compute_placeholder_mask(distinct_values))
    placeholder_count = max(MAX_PLACEHOLDER_COUNT, MAX_PLACEHOLDER_FRACTION * len(distinct_values))
    min_count = max(len(distinct_values) - placeholder_count, 1)
    local_names = get_local_zone_names(zone)
    time_formats = [
        TimeFormat(format_name, local_names)
        for format_name in _list_format_names(distinct_values, min_count)
    ]
    if preferred_format and preferred_format.name:
        time_formats = list(dict.fromkeys([preferred_format, *time_formats]))
    parsed_counts = {
        time_format: _count_parsed_values(distinct_values, time_format)
        for time_format in time_formats
    }
    max_parsed_count = max(
        (
            parsed_count
            for candidate_format, parsed_count in parsed_counts.items()
            if not candidate_format.unit
        ),
        default=0,
    )
    matching_formats = [
        time_format
        for time_format, parsed_count in parsed_counts.items()
        if parsed_count >= min_count and (time_format.unit or parsed_count == max_parsed_count)
    ]
    default_format = TimeFormat(None, local_names)
    is_iso = default_format in matching_formats and distinct_values.str.contains(DATE_TEXT).any()
    return [default_format] if is_iso else matching_formats  # every format also reads ISO text


def _list_format_names(values: pl.Series, min_count: float) -> list[str | None]:
    """Return the names of the formats that may parse at least `min_count` of `values`.

    The name None denotes ISO 8601 text or an epoch number.
    """
    if values.str.contains(DATE_TEXT).sum() >= min_count:
        return [
            None,
            *(
                format_name
                for format_name in TEXT_FORMATS
                if _matches_any_prefix(values, format_name)
            ),
        ]
    numbers = convert_to_number(values).drop_nulls().to_numpy()
    if len(numbers := numbers[np.isfinite(numbers)]) < min_count:
        return []
    median_number = np.median(numbers)
    digit_count = len(str(int(median_number)))
    format_names: list[str | None] = [
        format_name
        for format_name in DIGIT_FORMATS
        if len(format_name) + 2 * format_name.count("%Y") == digit_count
    ]
    if median_number >= MIN_EPOCH_SECONDS:
        format_names.append(None)
    day_ranges = {"excel": EXCEL_DAYS, "days": EPOCH_DAYS}
    return format_names + [
        unit
        for unit, (min_day, max_day) in day_ranges.items()
        if min_day <= median_number < max_day
    ]


def _matches_any_prefix(values: pl.Series, format_name: str) -> bool:
    """Return whether a prefix of any of `values` matches `format_name`, without full parsing."""
    return any(map(re.compile(TimeFormat(format_name).patterns[0]).match, values))


def _count_parsed_values(values: pl.Series, time_format: TimeFormat) -> int:
    if time_format.name and not time_format.unit:  # full parsing would fall back to an epoch number
        return int(time_format.parse_text(values)["seconds"].is_finite().sum())
    parsed_seconds = time_format.parse_column(values)["seconds"].to_numpy()
    is_epoch = not time_format.unit and convert_to_number(values).is_finite().any()
    return int(np.count_nonzero(parsed_seconds >= (MIN_EPOCH_SECONDS if is_epoch else -np.inf)))


def detect_times(
    column_name: str, text: pl.Series, reference: ReferenceTimes, zone: str
) -> np.ndarray | None:
    """Return `text` parsed as epoch seconds, or None if the column contains no times.

    If several formats match, the result nearest to `reference` is returned.
    """
    candidate_times = []
    for time_format in find_time_formats(text, zone, reference.time_format):
        seconds = parse_times(text, time_format, zone)
        if is_time_column(column_name, text, seconds, time_format, reference.seconds):
            candidate_times.append(seconds)
    return min(
        candidate_times,
        key=lambda seconds: np.nanmedian(np.abs(seconds - reference.seconds)),
        default=None,
    )


def is_time_column(
    column_name: str,
    text: pl.Series,
    seconds: np.ndarray,
    time_format: TimeFormat,
    event_seconds: np.ndarray | None = None,
) -> bool:
    """Return whether `seconds`, which were parsed from `text`, are times and not ids or quantities.

    Text with a four-digit year is always a time. Other values require evidence: a time-like
    `column_name`, a nearly constant offset from `event_seconds`, or a range that is plausible for
    the log.
    """
    is_parsed = ~np.isnan(seconds)
    if not is_parsed.any():
        return False
    text, parsed_seconds = text.filter(is_parsed), seconds[is_parsed]
    is_number = bool(convert_to_number(text.head(PROBE_VALUE_COUNT)).is_finite().all())
    has_short_year = "%y" in (time_format.name or "")
    if not (is_number or has_short_year):
        return True
    if event_seconds is not None and _has_stable_offset(parsed_seconds, event_seconds[is_parsed]):
        return True
    if time_format.unit:
        return has_time_name(column_name) and _matches_event_time_distribution(
            parsed_seconds, event_seconds
        )
    if has_time_name(column_name):
        return True
    if ID_NAME.search(column_name) and not has_calendar_word(column_name):
        return False
    distinct_count = len(np.unique(parsed_seconds))
    if distinct_count < MIN_DISTINCT_COUNT and "%Y" not in (time_format.name or ""):
        return False
    if not time_format.name and distinct_count > MAX_EPOCH_DENSITY * np.ptp(parsed_seconds):
        return False
    return _has_plausible_time_range(parsed_seconds, event_seconds)


def _has_stable_offset(times: np.ndarray, event_seconds: np.ndarray) -> bool:
    if len(np.unique(times)) < MIN_OFFSET_COUNT:
        return False
    return bool(np.std(times - event_seconds) < np.std(event_seconds) / 2)


def _matches_event_time_distribution(times: np.ndarray, event_seconds: np.ndarray | None) -> bool:
    """Return whether `times`, parsed from unit counts, are distributed like `event_seconds`."""
    if event_seconds is None:
        return bool(np.ptp(times) <= MAX_LOG_SPAN)
    median_time, high_quantile = np.quantile(times, [0.5, 0.99])
    max_time = event_seconds.max() + 2 * np.ptp(event_seconds)
    return bool(median_time >= np.quantile(event_seconds, 0.25) and high_quantile <= max_time)


def _has_plausible_time_range(times: np.ndarray, event_seconds: np.ndarray | None) -> bool:
    """Return whether the range of `times` is short, or ends near the maximum of `event_seconds`.

    Ids and quantities that are parsed as times span decades.
    """
    low_quantile, high_quantile = np.quantile(times, [0.01, 0.99])
    if event_seconds is None:
        return bool(
            DAY <= high_quantile - low_quantile <= MAX_LOG_SPAN
            and high_quantile < EPOCH_DAYS[1] * DAY
        )
    last_event_time = event_seconds.max()
    later_times = times[times > last_event_time]
    is_soon_after = not len(later_times) or np.median(later_times) <= last_event_time + 2 * YEAR
    return bool(is_soon_after and high_quantile <= last_event_time + 2 * MAX_LOG_SPAN)
