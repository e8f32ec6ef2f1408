"""A log in memory: each row's time, label and weight, and the columns that history reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from featurelab.spec.codes import UNSEEN
from featurelab.spec.dictionary_columns import DictionaryColumn, EncodedColumn, get_field_input
from featurelab.spec.labels import UNLABELLED
from featurelab.spec.ops import Categorize, CategorizeList, Field, Op, is_list
from featurelab.spec.ragged import select_elements
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.history import History
from featurelab.spec.values import convert_to_number
from featurelab.spec.vocabularies import add_unseen_values


class Log:
    """An in-memory log, whose first `row_count` entries are the rows.

    If `label_times` is given, each positive label is appended as a separate entry at the time when
    it became available. `derived_columns` maps each precomputed node to its column name in
    `read_column`.
    """

    def __init__(
        self,
        calendar: Calendar,
        read_column: Callable[[str], DictionaryColumn],
        times: np.ndarray,
        labels: np.ndarray,
        derived_columns: Mapping[Op, str] | None = None,
        weights: np.ndarray | None = None,
        label_times: np.ndarray | None = None,
    ) -> None:
        self._derived_columns = derived_columns or {}
        self._elements: dict[str, tuple[DictionaryColumn, np.ndarray]] = {}
        self._encoded_columns: dict[Field, EncodedColumn] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self.calendar, self.read_column = calendar, read_column
        self.times, self.labels = times, labels
        self.row_count, self.is_weighted, self.max_label_delay = len(times), weights is not None, 0
        self.is_included = (labels != UNLABELLED) & calendar.compute_inclusion_mask(times)
        # Without weights these are boolean, which takes an eighth of the memory.
        self.row_weights = self.is_included if weights is None else self.is_included * weights
        self.positive_weights = self.row_weights * (labels == 1)
        if label_times is not None:
            self._append_labels(label_times)

    def _append_labels(self, label_times: np.ndarray) -> None:
        positive_indices = np.flatnonzero(self.positive_weights)
        available_times = np.maximum(
            label_times[positive_indices], self.times[positive_indices]
        ).astype(np.int64)
        self.max_label_delay = int((available_times - self.times[positive_indices]).max(initial=0))
        source_indices, read_column = (
            np.r_[np.arange(self.row_count), positive_indices],
            self.read_column,
        )
        self.read_column = cache(
            lambda name: DictionaryColumn(
                (column := read_column(name)).values, column.ids[source_indices]
            )
        )
        self.times = np.r_[self.times, available_times]
        self.labels, self.is_included = (
            self.labels[source_indices],
            self.is_included[source_indices],
        )
        self.row_weights, self.positive_weights = (
            self.row_weights[source_indices],
            self.row_weights[source_indices],
        )
        self.row_weights[self.row_count :] = self.positive_weights[: self.row_count] = 0

    def exclude_entries_before(self, start_time: int) -> None:
        """Exclude the entries before `start_time` from the aggregates, but not from the output."""
        is_later = self.times >= start_time
        if (is_row := (is_later & (self.labels != UNLABELLED))[: self.row_count]).any():
            self.span = int(self.times[: self.row_count][is_row].min()), self.span[1]
            self.is_included = self.is_included & is_later
            self.row_weights = self.row_weights * is_later
            self.positive_weights = self.positive_weights * is_later

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def periods(self) -> np.ndarray:
        return self.calendar.get_periods(self.times)

    @cached_property
    def available_periods(self) -> np.ndarray:
        return (
            self.calendar.get_available_periods(self.times) if self.calendar.lag else self.periods
        )

    @cached_property
    def span(self) -> tuple[int, int]:
        """The times of the first and the last row that has a label."""
        labelled_times = self.times[: self.row_count][self.labels[: self.row_count] != UNLABELLED]
        return int(labelled_times.min()), int(labelled_times.max())

    def encode_field(self, field: Field) -> EncodedColumn:
        """Return the input column of `field`, encoded with a vocabulary extended to all its values.

        `field` is not modified. For a list field, the result encodes the elements of the column's
        distinct lists.
        """
        if field not in self._encoded_columns:
            if is_list(field):
                column = self._split_lists(field)[0]
            else:
                column = get_field_input(field, self.read_column, self._derived_columns)
            encoded_column = EncodedColumn.from_column(field, column)
            if (
                isinstance(field, Categorize)
                and (is_new := encoded_column.value_codes == UNSEEN).any()
            ):
                encoded_column = EncodedColumn.from_column(
                    add_unseen_values(field, column.values.filter(is_new)), column
                )
            self._encoded_columns[field] = encoded_column
        return self._encoded_columns[field]

    def _split_lists(self, field: Field) -> tuple[DictionaryColumn, np.ndarray]:
        """Return the elements of the distinct lists in `field.column`, and each list's length."""
        assert isinstance(field, CategorizeList)
        if field.column not in self._elements:
            column = self.read_column(field.column)
            self._elements[field.column] = column.split_elements(
                field.separator, field.decodes_json
            )
        return self._elements[field.column]

    def encode_keys(
        self, fields: Sequence[Field], indices: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the key codes per field for the entries at `indices`, and each key's entry index.

        If `fields[0]` is a list field, an entry has one key per element.
        """
        first_column, *other_columns = map(self.encode_field, fields)
        first_indices = indices
        if is_list(fields[0]):
            list_ids = self.read_column(fields[0].column).ids[indices]
            list_indices, first_indices = select_elements(self._split_lists(fields[0])[1], list_ids)
            indices = indices[list_indices]
        return [
            first_column[first_indices],
            *(column[indices] for column in other_columns),
        ], indices

    def read_numbers(self, column_name: str, indices: np.ndarray) -> np.ndarray:
        """Return the values of `column_name` at `indices` as floats, with NaN if missing."""
        if column_name not in self._numbers:
            self._numbers[column_name] = convert_to_number(
                self.read_column(column_name).values
            ).to_numpy()
        return self._numbers[column_name].take(self.read_column(column_name).ids[indices])


@dataclass(frozen=True)
class Entries:
    """The entries of `log` at `indices`, as the input of an aggregation.

    An excluded entry has zero weights and missing values.
    """

    history: History
    log: Log
    indices: np.ndarray
    mask: np.ndarray | None = None  # over the full log: only these entries are included

    @property
    def periods(self) -> np.ndarray:
        return self.log.available_periods[self.indices]

    @property
    def row_weights(self) -> np.ndarray:
        """The row weights as int64, multiplied by `history.weight_scale`."""
        return self._to_integers(self.log.row_weights)

    @property
    def positive_weights(self) -> np.ndarray:
        """The weight of each entry's positive label, or 0 if none; scaled like `row_weights`."""
        return self._to_integers(self.log.positive_weights)

    def read_numbers(self, column_name: str) -> np.ndarray:
        """Return `column_name` as floats, with NaN for a missing value or an excluded entry."""
        return np.where(
            self.row_weights > 0, self.log.read_numbers(column_name, self.indices), np.nan
        )

    def _to_integers(self, log_weights: np.ndarray) -> np.ndarray:
        entry_weights = log_weights[self.indices]
        if self.mask is not None:
            entry_weights = entry_weights * self.mask[self.indices]
        return (entry_weights * self.history.weight_scale).astype(np.int64, copy=False)
