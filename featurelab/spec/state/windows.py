"""Compute an aggregation for each query's key, over the periods before the query's period."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from featurelab.spec.codes import FIRST
from featurelab.spec.state.aggregations import ROW_COUNT_COLUMN, Aggregation, Count, State
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Entries
from featurelab.spec.state.period_store import read_key_codes, read_state
from featurelab.spec.state.reduction import (
    RangeMerger,
    compute_key_offsets,
    find_distinct_values,
    merge_groups,
)

StateNames = tuple[str, ...]
_COUNT = Count(horizon=1)  # every key stores this state


class WindowValues(NamedTuple):
    """The result of an aggregation for each query. `values` is valid only where `has_history`."""

    aggregation: Aggregation
    values: np.ndarray
    has_history: np.ndarray

    def to_linear_scale(self) -> np.ndarray:
        """Return float32 values on a logit-like scale, with 0 for a key without history."""
        return np.where(self.has_history, self.aggregation.to_linear_scale(self.values), 0)

    def to_buckets(self, edges: Sequence[float]) -> np.ndarray:
        """Return `values` bucketized by `edges` as uint8, with 0 for a key without history."""
        float_values, bucket_codes = (
            np.asarray(self.values, float),
            np.full(len(self.values), FIRST, np.uint8),
        )
        for edge in edges:  # for so few edges, this is faster than a binary search
            bucket_codes += (float_values > edge).view(np.uint8)
        return bucket_codes * self.has_history


class WindowIndex:
    """An index of aggregation states by key and period, with window queries over those states.

    An element is a log entry or a stored row, with its key in `codes` and its period in `periods`.
    Query i selects the key of element `query_indices[i]`, before the period `query_periods[i]`.
    Queries with the same key and period share one window.
    """

    def __init__(
        self,
        history: History,
        codes: Sequence[np.ndarray],
        periods: np.ndarray,
        get_state: Callable[[Aggregation], State],
        query_indices: np.ndarray | slice,
        query_periods: np.ndarray,
    ) -> None:
        self.label_delay, self.weight_scale = history.label_delay, history.weight_scale
        periods, query_periods = periods.clip(0), query_periods.clip(0)
        self._period_count = int(max(periods.max(initial=0), query_periods.max(initial=0))) + 1
        key_offsets, id_upper_bound = compute_key_offsets(codes, self._period_count)
        # A group is the elements of one key and period. Its id is the key's offset plus the period.
        group_ids, query_ids = key_offsets + periods, key_offsets[query_indices] + query_periods
        self._group_ids, self._groups = find_distinct_values(group_ids, id_upper_bound)
        self._boundaries: dict[int, np.ndarray] = {}
        if np.array_equal(group_ids, query_ids):
            self._window_ids, self._window_indices = self._group_ids, self._groups
            self._boundaries[0] = np.arange(len(self._group_ids))
        else:
            self._window_ids, self._window_indices = find_distinct_values(query_ids, id_upper_bound)
        window_offsets = self._window_ids // self._period_count * self._period_count
        # A key with an unseen code has no history.
        self._max_lookback = (self._window_ids - window_offsets) * (window_offsets > 0)
        self._get_state = get_state
        self._mergers: dict[StateNames, RangeMerger] = {}
        self._merged_states: dict[tuple[StateNames, int, int], State] = {}

    @classmethod
    def from_entries(
        cls,
        entries: Entries,
        codes: Sequence[np.ndarray],
        query_indices: np.ndarray | slice,
        query_periods: np.ndarray,
        stored_table: pl.DataFrame | None = None,
    ) -> Self:
        """Return an index over `entries` and, if it is given, the rows of `stored_table`.

        `codes` contains the key codes of `entries`.
        """
        periods = entries.periods
        if stored_table is not None:
            codes = list(map(np.concatenate, zip(codes, read_key_codes(stored_table), strict=True)))
            periods = np.r_[periods, stored_table["period"].to_numpy()]

        def get_state(aggregation: Aggregation) -> State:
            state = aggregation.aggregate_period(entries)
            if stored_table is None:
                return state
            stored_state = read_state(stored_table, aggregation)
            return {
                name: np.r_[state_values, stored_state[name]]
                for name, state_values in state.items()
            }

        return cls(entries.history, codes, periods, get_state, query_indices, query_periods)

    def compute_values(self, aggregation: Aggregation) -> WindowValues:
        """Return the value of `aggregation` for each query."""
        _, window_values, has_history = self._compute_windows(aggregation)
        window_indices = self._window_indices
        return WindowValues(
            aggregation, window_values.take(window_indices), has_history.take(window_indices)
        )

    def compute_buckets(self, aggregation: Aggregation, edges: Sequence[float]) -> np.ndarray:
        """Return `compute_values(aggregation).to_buckets(edges)`, bucketing each window once."""
        return self._compute_windows(aggregation).to_buckets(edges).take(self._window_indices)

    def count_stored_keys(self, first_period: int, end_period: int) -> tuple[int, int]:
        """Return the counts of keys and of (key, period) pairs that have rows.

        Only the periods in the half-open range `[first_period, end_period)` are counted.
        """
        key_indices, periods = np.divmod(self._group_ids[self._has_rows], self._period_count)
        key_indices = key_indices[
            (first_period <= periods) & (periods < end_period) & (key_indices > 0)
        ]
        return int(np.count_nonzero(np.diff(key_indices, prepend=0))), len(key_indices)

    def merge_periods(self, aggregation: Aggregation, offset: int = 0) -> State:
        """Return each window's state over `aggregation.horizon`, lagged by `offset` periods."""
        cache_key = tuple(aggregation.empty_state), aggregation.horizon, offset
        if cache_key not in self._merged_states:
            start_indices, end_indices = map(
                self._find_boundaries, (offset + aggregation.horizon, offset)
            )
            self._merged_states[cache_key] = self._get_merger(aggregation).merge_ranges(
                start_indices, end_indices
            )
        return self._merged_states[cache_key]

    def count_rows(self, horizon: int, offset: int = 0) -> np.ndarray:
        """Return each window's weighted row count over `horizon`, lagged by `offset` periods."""
        count_state = self.merge_periods(Count(horizon=horizon), offset)
        return count_state[ROW_COUNT_COLUMN] / self.weight_scale

    @cached_property
    def idle_periods(self) -> np.ndarray:
        """The number of full periods since the last row, for each window whose key has history."""
        last_active_ids = np.maximum.accumulate(np.r_[0, self._group_ids * self._has_rows])
        return self._window_ids - 1 - last_active_ids.take(self._find_boundaries(0))

    @cached_property
    def _has_rows(self) -> np.ndarray:
        group_indices = np.arange(len(self._group_ids))
        return (
            self._get_merger(_COUNT).merge_ranges(group_indices, group_indices + 1)[
                ROW_COUNT_COLUMN
            ]
            > 0
        )

    def _compute_windows(self, aggregation: Aggregation) -> WindowValues:
        window_values, has_history = (
            aggregation.compute_window(self),
            aggregation.compute_history_mask(self),
        )
        return WindowValues(aggregation, window_values, has_history)

    def _get_merger(self, aggregation: Aggregation) -> RangeMerger:
        if (state_names := tuple(aggregation.empty_state)) not in self._mergers:
            state = self._get_state(aggregation)
            state = merge_groups(aggregation, state, self._groups, len(self._group_ids))
            self._mergers[state_names] = RangeMerger(aggregation, state)
        return self._mergers[state_names]

    def _find_boundaries(self, lookback: int) -> np.ndarray:
        """Return the start index of each window in the sorted (key, period) groups.

        It is the index of the key's first group that is at most `lookback` periods old.
        """
        if lookback not in self._boundaries:
            first_ids = self._window_ids - np.minimum(self._max_lookback, lookback)
            self._boundaries[lookback] = np.searchsorted(self._group_ids, first_ids)
        return self._boundaries[lookback]
