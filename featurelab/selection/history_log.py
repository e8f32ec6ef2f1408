"""An event log of a dataset's rows that supports window queries for any key."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from featurelab.data.history_log import create_history_log
from featurelab.selection.records import FieldIndices
from featurelab.selection.space import CrossSpace
from featurelab.spec.lists import PoolName, pool_values
from featurelab.spec.ragged import select_elements
from featurelab.spec.state.aggregations import Aggregation
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.log import Entries
from featurelab.spec.state.windows import WindowIndex


@dataclass(frozen=True)
class WindowQuery:
    """The history windows of the queried rows' keys. A list column yields one key per element."""

    windows: WindowIndex
    row_indices: np.ndarray  # by key, among the queried rows
    row_count: int

    def compute_row_values(self, aggregation: Aggregation, pooling: PoolName | None) -> np.ndarray:
        """Return each row's float32 `aggregation` on the link scale, or 0 if it has no history."""
        window_values = self.windows.compute_values(aggregation)
        linear_values = window_values.to_linear_scale()
        if pooling:
            row_indices = self.row_indices[window_values.has_history]
            linear_values = pool_values(
                pooling, linear_values[window_values.has_history], row_indices, self.row_count
            )
        return np.nan_to_num(linear_values).astype(np.float32, copy=False)


class HistoryLog:
    def __init__(self, space: CrossSpace, calendar: Calendar) -> None:
        self.space, self.calendar = space, calendar
        self.history, self.log = create_history_log(space.dataset, calendar)

    @cached_property
    def training_indices(self) -> np.ndarray:
        return self.space.dataset.read_row_indices("train")

    def query_windows(
        self, fields: FieldIndices, queries: np.ndarray, included: np.ndarray | None = None
    ) -> WindowQuery:
        """Return the history windows of the key `fields` for the rows `queries`.

        The windows aggregate the log rows at the indices `included`, by default all rows. `queries`
        contains indices into `included`.
        """
        log, included = self.log, np.arange(len(self.log)) if included is None else included
        key_codes, log_row_indices = log.encode_keys(
            [self.space.fields[field] for field in fields], included
        )
        row_indices, key_indices = np.arange(len(queries)), queries
        if self.space.find_list_column(fields[0]) is not None:
            row_indices, key_indices = select_elements(
                np.bincount(log_row_indices, minlength=len(log))[included], queries
            )
        log_entries = Entries(self.history, log, log_row_indices)
        window_index = WindowIndex.from_entries(
            log_entries, key_codes, key_indices, log.periods[log_row_indices[key_indices]]
        )
        return WindowQuery(window_index, row_indices, len(queries))
