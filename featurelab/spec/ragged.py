"""Ragged arrays in NumPy: variable-length lists concatenated in one flat array."""

import numpy as np


def compute_row_indices(lengths: np.ndarray) -> np.ndarray:
    """Return the row index of each element, for concatenated lists with these `lengths`."""
    return np.arange(len(lengths)).repeat(lengths)


def select_elements(lengths: np.ndarray, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(list_indices, element_indices)` for the elements of the lists at `row_indices`.

    `list_indices` indexes `row_indices`. `element_indices` indexes the concatenation of all the
    lists, whose lengths are `lengths`.
    """
    selected_lengths, end_offsets = lengths[row_indices], lengths.cumsum()[row_indices]
    return compute_row_indices(selected_lengths), np.arange(selected_lengths.sum()) + (
        end_offsets - selected_lengths.cumsum()
    ).repeat(selected_lengths)
