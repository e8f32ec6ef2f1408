"""Read a prepared dataset as the log that history features aggregate."""

from dataclasses import replace
from functools import cache

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.io.partitions import to_epoch_day
from featurelab.settings import Settings
from featurelab.spec.labels import UNLABELLED
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Log
from featurelab.spec.state.reader import parse_label_times, validate_label_times
from featurelab.spec.values import convert_to_number


def create_calendar(dataset: Dataset, settings: Settings) -> Calendar:
    first_time = int(dataset.load_times()[dataset.load_labels() != UNLABELLED].min())
    skipped_days = tuple(sorted(set(map(to_epoch_day, settings.skip_dates))))
    period_seconds = settings.history_period or 0
    return Calendar.from_first_time(
        first_time, period_seconds, settings.skip_hours, settings.time_zone, skipped_days
    )


def create_history_log(dataset: Dataset, calendar: Calendar) -> tuple[History, Log]:
    """Return an empty `History` on `calendar`, and the rows of `dataset` as a `Log`.

    The weight unit and the label delay are fitted to the training rows.
    """
    history, source_settings = _create_default_history(dataset, calendar), dataset.source
    weights, label_times = _read_weights(dataset), read_label_times(dataset, calendar)
    training_indices = dataset.read_row_indices("train")
    labels = dataset.load_labels()[training_indices]
    if weights is not None:
        # The unit is the power of ten nearest the median weight of the least sampled class.
        min_weight = min(np.median(weights[training_indices[labels == label]]) for label in (0, 1))
        weight_unit = 10.0 ** round(np.log10(min_weight))
        history = replace(history, weight=source_settings["weight"], weight_unit=weight_unit)
    if label_times is not None:
        positive_indices = training_indices[labels == 1]
        label_periods = calendar.get_available_periods(
            label_times[positive_indices].astype(np.int64)
        )
        label_delays = label_periods - calendar.get_available_periods(
            dataset.load_times()[positive_indices]
        )
        label_delay = max(int(np.quantile(label_delays, 0.5, method="lower")), 0)
        history = replace(
            history, label_time=source_settings["label_time"], label_delay=label_delay
        )
    return history, _create_log(dataset, history, weights, label_times)


def read_dataset_log(dataset: Dataset, history: History) -> Log:
    """Return all input rows of `dataset` as a `Log`. `history` may be from an earlier spec."""
    weights = _read_weights(dataset) if history.weight else None
    return _create_log(dataset, history, weights, read_label_times(dataset, history.calendar))


def read_label_times(dataset: Dataset, calendar: Calendar) -> np.ndarray | None:
    """Return the --label-time of each row of `dataset` in epoch seconds, or None if it is not set.

    Raise if a positive row has no label time.
    """
    if not (column_name := dataset.source["label_time"]):
        return None
    column, history = dataset.load_column(column_name), _create_default_history(dataset, calendar)
    label_times = parse_label_times(column.values.alias(column_name), history)[column.ids]
    validate_label_times(label_times, dataset.load_labels(), column_name)
    return label_times


def _create_default_history(dataset: Dataset, calendar: Calendar) -> History:
    time_field = dataset.fields[len(dataset.feature_names)]
    assert isinstance(time_field, BucketizeTime)
    return History(
        calendar, time_field.column, time_field.parser.time_format, latest_time=calendar.origin - 1
    )


def _read_weights(dataset: Dataset) -> np.ndarray | None:
    if not (column_name := dataset.source["weight"]):
        return None
    column = dataset.load_column(column_name)
    return convert_to_number(column.values).to_numpy()[column.ids]


def _create_log(
    dataset: Dataset, history: History, weights: np.ndarray | None, label_times: np.ndarray | None
) -> Log:
    if weights is not None:
        weights = history.scale_weights(np.nan_to_num(weights, nan=1))
    read_column, event_times, labels = (
        cache(dataset.load_column),
        dataset.load_times(),
        dataset.load_labels(),
    )
    return Log(
        history.calendar,
        read_column,
        event_times,
        labels,
        dataset.derived_columns,
        weights,
        label_times,
    )
