"""Detect event times that cannot be parsed, to prevent a random split of time-ordered data."""

import re
from collections.abc import Sequence

import numpy as np

from featurelab.data.sources import Source
from featurelab.data.text_table import TextTable
from featurelab.data.time_detection import DATE_TEXT, has_event_time_name, has_time_name
from featurelab.io.partitions import find_unparsed_date
from featurelab.spec.values import convert_to_number

MIN_DISTINCT_COUNT = 3  # fewer times cannot give three splits
MIN_SORTED_DISTINCT_COUNT = 10
MIN_CORRELATION = 0.9
MAX_WEEKDAY, MAX_HOUR, MAX_DAY_OF_MONTH = 7, 24, 31
MONTH_COLUMN_NAME = re.compile("month|mnth", re.IGNORECASE)


def describe_unparsed_paths(source: Source) -> str | None:
    """Return an error message if the dates in the paths of `source` are incomplete, or None."""
    if source.days or not source.root:
        return None
    if reason := find_unparsed_date(source.files, source.root):
        return (
            f"{reason}, so the latest rows cannot be held out; put a date such as "
            "2024-03-25 in every file's path, or pass --time, --test and --valid, or --split random"
        )
    return None


def describe_unparsed_column(
    table: TextTable, name: str, row_indices: np.ndarray, event_seconds: np.ndarray | None
) -> str | None:
    """Return an error message if column `name` of `table` may be an unparsed event time, or None.

    `row_indices` is a sorted sample. `event_seconds` is the time that was inferred, if any.
    """
    if not (has_event_time_name(name) or has_time_name(name)):
        return None
    sampled_text = table.load_column(name).decode_rows(row_indices)
    numeric_values = convert_to_number(sampled_text).to_numpy()
    is_number = np.isfinite(numeric_values)
    if 2 * is_number.sum() > sampled_text.count():
        numeric_values = numeric_values[is_number]
        is_time = _is_time_counter(name, numeric_values, table.names)
        if is_time and event_seconds is not None:
            is_time = _contradicts_time(numeric_values, event_seconds[row_indices][is_number])
    else:
        distinct_values = sampled_text.drop_nulls().unique().str.to_lowercase()
        date_count = distinct_values.str.contains(f"{DATE_TEXT}|(19|20)[0-9]{{2}}").sum()
        is_time = event_seconds is None and has_event_time_name(name)
        is_time = is_time and date_count >= max(MIN_DISTINCT_COUNT, len(distinct_values) / 2)
    if not is_time:
        return None
    return (
        f"column {name!r} may be the event time, but values such as "
        f"{sampled_text.drop_nulls()[-1]!r:.80} "
        f"have no known format; pass --time {name} to hold out the latest rows (and "
        "--update-every never for no history features), or pass --split random"
    )


def _is_sorted(numbers: np.ndarray) -> bool:
    differences = np.diff(numbers)
    return bool((differences >= 0).all() or (differences <= 0).all())


def _is_time_counter(name: str, numbers: np.ndarray, column_names: Sequence[str]) -> bool:
    """Return whether `numbers` are offsets from a time origin and not durations or weekdays."""
    distinct_count = len(np.unique(numbers))
    if not has_event_time_name(name):
        return distinct_count >= MIN_SORTED_DISTINCT_COUNT and _is_sorted(numbers)
    cycle_length = MAX_HOUR if "time" in name.lower() else MAX_WEEKDAY
    if any(map(MONTH_COLUMN_NAME.search, column_names)):
        cycle_length = MAX_DAY_OF_MONTH
    return distinct_count >= MIN_DISTINCT_COUNT and (
        _is_sorted(numbers) or bool(numbers.max() > cycle_length)
    )


def _contradicts_time(numbers: np.ndarray, event_seconds: np.ndarray) -> bool:
    """Return whether `numbers` are sorted, but are weakly correlated with `event_seconds`."""
    is_dated = ~np.isnan(event_seconds)
    numbers, known_seconds = numbers[is_dated], event_seconds[is_dated]
    if len(numbers) < 2 or not (_is_sorted(numbers) and np.ptp(numbers) and np.ptp(known_seconds)):
        return False
    return bool(abs(np.corrcoef(numbers, known_seconds)[0, 1]) < MIN_CORRELATION)
