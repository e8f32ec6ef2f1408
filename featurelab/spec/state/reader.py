"""Read batches of raw rows into a log."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from featurelab.errors import FeaturelabError
from featurelab.spec.backends.polars import validate_floats
from featurelab.spec.dictionary_columns import (
    DictionaryColumn,
    create_column_executor,
    create_dictionary_array,
)
from featurelab.spec.graph import list_columns
from featurelab.spec.labels import UNLABELLED, binarize_labels, format_labels
from featurelab.spec.lists import join_lists
from featurelab.spec.scalars import DAY, UnreadableTime
from featurelab.spec.state.features import list_aggregations, list_value_columns
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Log
from featurelab.spec.time_zones import convert_utc_to_local, mask_placeholders, parse_utc_seconds
from featurelab.spec.values import convert_to_number, convert_to_text

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

# A log with no positives, where this many are expected, encodes its label differently.
MIN_EXPECTED_POSITIVES = 20


def is_log(spec: "CrossSpec", column_names: Sequence[str]) -> bool:
    """Return whether `spec` has history and `column_names` includes its label column."""
    return spec.history is not None and spec.source["label"] in column_names


def select_log_columns(spec: "CrossSpec", column_names: Sequence[str]) -> list[str]:
    """Return the `column_names` that the history features of `spec` read."""
    log_columns = dict.fromkeys(
        spec.history_columns + spec.optional_columns + list_value_columns(spec)
    )
    return [name for name in log_columns if name in column_names]


def read_log(
    spec: "CrossSpec", batches: Iterable[pl.DataFrame], skipped_days: Collection[int] = ()
) -> Log | None:
    """Return the rows of `batches` as a log, or None if no row has a label."""
    reader = LogReader(spec)
    reader.add_batches(batches)
    return reader.build_log(skipped_days)


class LogReader:
    """A reader that accumulates, batch by batch, the columns needed by history features."""

    def __init__(self, spec: "CrossSpec") -> None:
        assert spec.history
        fields, source = (
            [spec.fields[field_index] for field_index in spec.history_fields],
            spec.source,
        )
        self._history, self._source = spec.history, source
        self._label_rate = max(
            aggregation.expected_label_rate for aggregation in list_aggregations(spec)
        )
        self._chunks: dict[str, list[pa.DictionaryArray]] = {
            name: [] for name in (*list_columns(fields), *list_value_columns(spec), source["label"])
        }
        self._fields = fields
        self._times: list[np.ndarray] = []
        self._label_times: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self.row_count = 0

    def add_batches(self, batches: Iterable[pl.DataFrame]) -> None:
        history = self._history
        with create_column_executor() as executor:
            for batch in filter(len, batches):
                for field in self._fields:
                    if set(field.columns) <= set(batch.columns):
                        validate_floats(field, batch)
                encoded_chunks = executor.map(
                    _encode_chunk, [_get_column(batch, name) for name in self._chunks]
                )
                self._times.append(read_seconds(_get_column(batch, history.time), history))
                if history.label_time:
                    label_times = _get_column(batch, history.label_time)
                    self._label_times.append(parse_label_times(label_times, history))
                if history.weight:
                    self._weights.append(_read_weights(batch, history.weight))
                for column_chunks, chunk in zip(self._chunks.values(), encoded_chunks, strict=True):
                    column_chunks.append(chunk)
                self.row_count += len(batch)

    def get_first_time(self) -> float:
        """Return the earliest row time read, in epoch seconds, or infinity if there is none."""
        return min(
            (np.fmin.reduce(batch_times, initial=np.inf) for batch_times in self._times),
            default=np.inf,
        )

    def build_log(self, skipped_days: Collection[int] = ()) -> Log | None:
        """Return the log, excluding `skipped_days`, or None if no row has a label.

        The reader cannot be used afterwards.
        """
        if not self.row_count:
            return None
        history, column_names = self._history, list(self._chunks)
        with create_column_executor() as executor:
            concatenated_columns = executor.map(
                DictionaryColumn.from_chunks, map(self._chunks.pop, column_names)
            )
            columns = dict(zip(column_names, concatenated_columns, strict=True))
        labels = self._read_labels(columns[self._source["label"]])
        if not (is_labelled := labels != UNLABELLED).any():
            return None
        row_times = np.concatenate(self._times)
        self._times.clear()
        if (is_invalid := np.isnan(row_times) & is_labelled).any():
            raise FeaturelabError(
                f"the time {history.time!r} is missing in data row {is_invalid.argmax() + 1}, "
                "which has a label. Its history features could leak that label: provide the time, "
                "or omit the label for new rows"
            )
        np.nan_to_num(row_times, copy=False, nan=history.calendar.get_period_start(history.period))
        weights = label_times = None
        if history.weight:
            weights = np.concatenate(self._weights)
            validate_weights(weights, history.weight, is_labelled)
            weights = history.scale_weights(np.nan_to_num(weights))
        if history.label_time:
            label_times = np.concatenate(self._label_times)
            validate_label_times(label_times, labels, history.label_time)
        calendar = history.calendar.add_skipped_days([*history.skipped_days, *skipped_days])
        row_times = row_times.astype(np.int64)
        return Log(calendar, columns.__getitem__, row_times, labels, None, weights, label_times)

    def _read_labels(self, column: DictionaryColumn) -> np.ndarray:
        label_column, error_hint = (
            self._source["label"],
            "use the label values of the spec's training data",
        )
        labels = binarize_labels(
            column.values, label_column, self._source["positive"], error_hint
        ).take(column.ids)
        expected_positives = np.count_nonzero(labels != UNLABELLED) * self._label_rate
        if labels.max() < 1 and expected_positives > MIN_EXPECTED_POSITIVES:
            raise FeaturelabError(
                f"no row is positive: the label {label_column!r} contains only "
                f"{format_labels(column.values)}"
            )
        return labels


def _get_column(batch: pl.DataFrame, name: str) -> pl.Series:
    """Return the column `name` of `batch`, or an all-null column if `batch` lacks it."""
    return batch[name] if name in batch else pl.Series(name, dtype=pl.String).clear(len(batch))


def _encode_chunk(column: pl.Series) -> pa.DictionaryArray:
    """Return `column` dictionary-encoded as text. Integers are cast after deduplication."""
    scalar_column = (
        column if column.dtype.is_integer() and column.dtype != pl.Int128 else join_lists(column)
    )
    dictionary_array = pc.dictionary_encode(scalar_column.to_arrow(), null_encoding="encode")
    return create_dictionary_array(
        dictionary_array.indices.to_numpy(), pl.Series(dictionary_array.dictionary).cast(pl.String)
    )


def _read_weights(batch: pl.DataFrame, name: str) -> np.ndarray:
    """Return the weight column `name` of `batch`, or ones if it is absent (an unsampled batch)."""
    return convert_to_number(batch[name]).to_numpy() if name in batch else np.ones(len(batch))


def validate_weights(
    weights: np.ndarray,
    name: str,
    is_required: np.ndarray | bool = True,
    texts: pl.Series | None = None,
) -> None:
    """Raise unless `weights` is finite and positive wherever `is_required` is true.

    `name` is the weight column, and `texts` has its unparsed values for the error message.
    """
    if (is_invalid := is_required & ~(np.isfinite(weights) & (weights > 0))).any():
        row_index = int(is_invalid.argmax())
        invalid_value = float(weights[row_index]) if texts is None else texts[row_index]
        raise FeaturelabError(
            f"the weight {name!r} is {invalid_value!r} in data row {row_index + 1}; "
            "every weight must be a positive finite number"
        )


def read_seconds(column: pl.Series, history: History) -> np.ndarray:
    """Return the time `column` as integral epoch seconds, with NaN where a time is missing."""
    time_parser = history.time_guard.parser
    epoch_seconds, is_missing = parse_utc_seconds(
        column, time_parser.time_format, history.calendar.zone
    )
    is_valid = is_missing | (
        (time_parser.earliest <= epoch_seconds) & (epoch_seconds < time_parser.latest)
    )
    if not is_valid.all():
        invalid_value = convert_to_text(column.filter(~is_valid).head(1))[0]
        raise FeaturelabError(str(UnreadableTime(column.name, invalid_value)))
    return np.floor(epoch_seconds)


def parse_label_times(column: pl.Series, history: History) -> np.ndarray:
    """Return `column` as integral epoch seconds. A date without a time maps to its last second.

    A placeholder or an invalid time maps to NaN, which `validate_label_times` allows for rows with
    a negative label.
    """
    time_parser = history.time_guard.parser
    epoch_seconds = parse_utc_seconds(column, time_parser.time_format, history.calendar.zone)[0]
    epoch_seconds = np.floor(mask_placeholders(epoch_seconds, time_parser.time_format))
    epoch_seconds[
        (epoch_seconds < time_parser.earliest) | (epoch_seconds >= time_parser.latest)
    ] = np.nan
    is_midnight = (
        convert_utc_to_local(np.nan_to_num(epoch_seconds), history.calendar.zone) % DAY == 0
    )
    return np.where(is_midnight, epoch_seconds + DAY - 1, epoch_seconds)


def validate_label_times(label_times: np.ndarray, labels: np.ndarray, name: str) -> None:
    if (is_invalid := np.isnan(label_times) & (labels == 1)).any():
        raise FeaturelabError(
            f"the label time {name!r} is missing or invalid in data row {is_invalid.argmax() + 1}, "
            "which has a positive label; provide the time at which it became available, as a "
            "timestamp or in the format and zone of --time"
        )
