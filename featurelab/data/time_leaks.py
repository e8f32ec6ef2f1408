"""Find time columns that follow the event time and are therefore unavailable at prediction time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featurelab.data.columns import ColumnSelection
from featurelab.data.lists import detect_list_separator
from featurelab.data.parsing import map_columns
from featurelab.data.rows import PreparedRows
from featurelab.data.sampling import sample_row_indices
from featurelab.data.splits import TRAIN
from featurelab.data.text_table import TextTable
from featurelab.data.time_detection import ReferenceTimes, detect_times
from featurelab.data.times import are_dates
from featurelab.errors import FeaturelabError
from featurelab.io.storage import read_json, write_json
from featurelab.settings import Settings
from featurelab.spec.lists import flatten_lists, get_list_lengths, split_lists
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.scalars import DAY, HOUR
from featurelab.spec.time_zones import compute_local_days, convert_utc_to_local

SAMPLE_ROW_COUNT, LIST_SAMPLE_ROW_COUNT = 50_000, 5_000
MAX_LATER_FRACTION = 0.01  # of the rows in which the column has a time
MAX_NEGATIVE_RATIO = 0.05  # of a label time's rate among negatives to its rate among positives
MIN_LABEL_TIME_COUNT = 5
LABEL_DELAYS_FILE = "label_delays.json"


@dataclass(frozen=True)
class LaterTime:
    reason: str  # why the column is excluded
    label_delay: float | None  # in seconds, if the column is set only for positives


def find_later_times(
    table: TextTable,
    columns: ColumnSelection,
    rows: PreparedRows,
    day_field: BucketizeTime | None,
    settings: Settings,
) -> dict[str, LaterTime]:
    """Return a `LaterTime`, by name, for each column of `table` that is later than the event time.

    Only the training rows in `rows` are compared. `day_field` is the field of --time.
    """
    if rows.times is None:
        return {}
    reference_times = ReferenceTimes(
        rows.times, day_field.parser.time_format if day_field else None
    )
    time_column, time_title = settings.time, repr(settings.time)
    if inferred_time := rows.inferred_time:
        reference_times = ReferenceTimes(inferred_time.seconds)
        time_column, time_title = inferred_time.column, inferred_time.title
    is_training = (rows.splits == TRAIN) & ~np.isnan(reference_times.seconds)
    labels = rows.targets["label"].to_numpy()
    positive_rate = labels[is_training].mean()
    time_zone = settings.time_zone
    is_date = are_dates(reference_times.seconds, time_zone)

    def check_column(name: str) -> LaterTime | None:
        column = table.load_column(name)
        separator = detect_list_separator(
            column, name in columns.list_columns, name in settings.lists
        )
        row_indices = np.flatnonzero(is_training & (column.ids != 0))
        sample_size = LIST_SAMPLE_ROW_COUNT if separator else SAMPLE_ROW_COUNT
        row_indices = row_indices[sample_row_indices(len(row_indices), sample_size)]
        text = column.decode_rows(row_indices)
        if separator:
            lists = split_lists(text, separator)
            text, row_indices = flatten_lists(lists), row_indices.repeat(get_list_lengths(lists))
        parsed_seconds = detect_times(name, text, reference_times[row_indices], time_zone)
        if parsed_seconds is None:
            return None
        row_indices, parsed_seconds = (
            row_indices[~np.isnan(parsed_seconds)],
            parsed_seconds[~np.isnan(parsed_seconds)],
        )
        event_seconds, dated_row_indices = (
            reference_times.seconds[row_indices],
            np.unique(row_indices),
        )

        def compute_fraction(mask: np.ndarray) -> float:
            return len(np.unique(row_indices[mask])) / len(dated_row_indices)

        if (
            violation_fraction := compute_fraction(parsed_seconds > event_seconds + 1)
        ) <= MAX_LATER_FRACTION:
            return None
        relation_text = f"later than {time_title}"
        if is_date:
            later_fraction = compute_fraction(
                compute_local_days(parsed_seconds, time_zone)
                > compute_local_days(event_seconds, time_zone)
            )
            if later_fraction > MAX_LATER_FRACTION:
                violation_fraction = later_fraction
            else:
                relation_text = f"on the same day as {time_title}, which has no clock time,"
        exclusion_reason = (
            f"it is {relation_text} in {violation_fraction:.0%} of the rows that have it, so it "
            "may not be known before the label; if it is, add it to --allow-leaks"
        )
        if separator or not _is_set_only_for_positives(labels[dated_row_indices], positive_rate):
            return LaterTime(exclusion_reason, None)
        is_midnight = (
            convert_utc_to_local(parsed_seconds, time_zone) % DAY == 0
        )  # a date's label is known at its end
        delays = parsed_seconds + is_midnight * (DAY - 1) - event_seconds
        return LaterTime(exclusion_reason, float(np.quantile(delays, 1 - MAX_LATER_FRACTION)))

    column_names = [
        name for name in table.names if name not in (time_column, *settings.role_columns)
    ]
    check_results = zip(column_names, map_columns(check_column, column_names), strict=True)
    return {name: later_time for name, later_time in check_results if later_time}


def _is_set_only_for_positives(labels: np.ndarray, positive_rate: float) -> bool:
    """Return whether nearly all `labels` are positive.

    `labels` belong to the rows with a non-missing time, and `positive_rate` is the rate over all
    rows.
    """
    positive_count = int(labels.sum())
    expected_negative_count = positive_count * (1 - positive_rate) / positive_rate
    return min(positive_count, expected_negative_count) >= MIN_LABEL_TIME_COUNT and len(
        labels
    ) - positive_count <= MAX_NEGATIVE_RATIO * min(expected_negative_count, positive_count)


def write_label_delays(directory: Path, later_times: Mapping[str, LaterTime]) -> None:
    label_delays = {
        column_name: later_time.label_delay
        for column_name, later_time in later_times.items()
        if later_time.label_delay
    }
    write_json(directory / LABEL_DELAYS_FILE, label_delays)


def validate_label_delays(directory: Path, settings: Settings) -> None:
    """Raise if a label delay stored in `directory` exceeds `settings.skip_hours`.

    History features would then count labels before they are available.
    """
    for column_name, delay_seconds in read_json(directory / LABEL_DELAYS_FILE).items():
        if delay_seconds > settings.skip_hours * HOUR + 1:
            delay_hours = math.ceil((delay_seconds - 1) / HOUR)
            drop_hint = " and remove it from --drop" if column_name in settings.drop else ""
            raise FeaturelabError(
                f"column {column_name!r} is set only for positives and follows {settings.time!r} "
                f"by up to {delay_hours:,} h, so history features would count labels before they "
                f"are known; pass --label-time {column_name}{drop_hint}, or pass --skip-hours "
                f"{delay_hours} or --update-every never"
            )
