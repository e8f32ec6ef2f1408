"""Group entries by key and period, and merge an aggregation's states by group or by range."""

from collections.abc import Sequence

import numpy as np

from featurelab.spec.keys import assign_keys
from featurelab.spec.state.aggregations import AdditiveAggregation, Aggregation, State

MAX_DENSE_RATIO = 2  # up to this many possible values for each entry, a table replaces the sort


def compute_key_offsets(codes: Sequence[np.ndarray], period_count: int) -> tuple[np.ndarray, int]:
    """Return each row's key offset, and the exclusive upper bound of `offset + period`.

    The offset is the row's key index in `codes`, multiplied by `period_count`. A key with an unseen
    code has the offset 0.
    """
    key_indices, key_upper_bound = assign_keys(
        codes, (1 << 61) // period_count // (len(codes[0]) + 1)
    )
    return key_indices * period_count, key_upper_bound * period_count


def find_distinct_values(values: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(values, return_inverse=True)`, for integers in `range(bound)`."""
    if bound <= MAX_DENSE_RATIO * len(values):
        is_present = np.zeros(bound, bool)
        is_present[values] = True
        return np.flatnonzero(is_present), (is_present.cumsum() - 1).take(values)
    index_bits = len(values).bit_length()
    if bound.bit_length() + index_bits > 63 or not len(values):
        return np.unique(values, return_inverse=True)
    # With each value's index in its low bits, a direct sort replaces the slower argsort.
    packed_values = np.sort(values << index_bits | np.arange(len(values)))
    sorted_values, inverse_indices = packed_values >> index_bits, np.empty(len(values), np.int64)
    is_first = np.r_[True, sorted_values[1:] != sorted_values[:-1]]
    inverse_indices[packed_values & ((1 << index_bits) - 1)] = is_first.cumsum() - 1
    return sorted_values[is_first], inverse_indices


def merge_groups(
    aggregation: Aggregation, state: State, group_indices: np.ndarray, group_count: int
) -> State:
    """Return the elements of `state` merged into `group_count` groups.

    `group_indices` contains the group index of each element.
    """
    if isinstance(aggregation, AdditiveAggregation):
        group_sums = _create_empty_state(aggregation, group_count)
        for name, state_values in state.items():
            np.add.at(group_sums[name], group_indices, state_values)
        return group_sums
    group_sizes = np.bincount(group_indices, minlength=group_count)
    end_indices = group_sizes.cumsum()
    return RangeMerger(
        aggregation, _select_elements(state, np.argsort(group_indices))
    ).merge_ranges(end_indices - group_sizes, end_indices)


class RangeMerger:
    """An index that merges ranges of a state's elements.

    It uses cumulative sums for an additive aggregation, and a segment tree otherwise.
    """

    def __init__(self, aggregation: Aggregation, state: State) -> None:
        self._aggregation = aggregation
        self._is_additive = isinstance(aggregation, AdditiveAggregation)
        if self._is_additive:
            state = {name: np.r_[0, state_values.cumsum()] for name, state_values in state.items()}
        self._state = state

    def merge_ranges(self, starts: np.ndarray, ends: np.ndarray) -> State:
        """Return the merged state of each half-open range `[starts[i], ends[i])`."""
        if self._is_additive:
            return {
                name: prefix_sums.take(ends) - prefix_sums.take(starts)
                for name, prefix_sums in self._state.items()
            }
        merge_states, level_state = self._aggregation.merge_states, self._state
        merged_state = _create_empty_state(self._aggregation, len(starts))
        pending_indices = np.arange(len(starts))
        while (is_open := starts < ends).any():
            pending_indices, starts, ends = pending_indices[is_open], starts[is_open], ends[is_open]
            # An element whose sibling is outside the range is merged at this level.
            for has_element, boundary_indices in (
                (starts % 2 == 1, starts),
                (ends % 2 == 1, ends - 1),
            ):
                target_indices, boundary_state = (
                    pending_indices[has_element],
                    _select_elements(level_state, boundary_indices[has_element]),
                )
                for name, merged_values in merge_states(
                    _select_elements(merged_state, target_indices), boundary_state
                ).items():
                    merged_state[name][target_indices] = merged_values
            starts, ends = (starts + 1) // 2, ends // 2
            level_state = merge_states(
                _select_elements(level_state, slice(0, -1, 2)),
                _select_elements(level_state, slice(1, None, 2)),
            )
        return merged_state


def _create_empty_state(aggregation: Aggregation, length: int) -> State:
    return {
        name: np.full(length, identity_value)
        for name, identity_value in aggregation.empty_state.items()
    }


def _select_elements(state: State, indices: np.ndarray | slice) -> State:
    return {name: state_values[indices] for name, state_values in state.items()}
