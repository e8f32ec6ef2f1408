"""Compute the folds of rows from their codes."""

from collections.abc import Iterable

import numpy as np

from featurelab.spec.backends.polars.values import CodeLists, FoldAssignment
from featurelab.spec.scalars import (
    ALL_FOLDS,
    FIRST,
    FOLDS,
    HASH_MODULUS,
    HASH_MULTIPLIER,
    WORD_BITS,
)

MAX_BITMAP_WORDS = 1 << 21  # with more training rows, the false positive rate rises


def hash_lists(lists: CodeLists) -> np.ndarray:
    """Return an order-independent hash of the in-vocabulary elements of each of `lists`."""
    hash_terms = np.where(lists.codes >= FIRST, lists.codes.astype(np.int64) ** 2 % HASH_MODULUS, 0)
    cumulative_sums = np.r_[0, hash_terms.cumsum()][np.r_[0, lists.lengths.cumsum()]]
    return np.diff(cumulative_sums) % HASH_MODULUS


def compute_row_folds(columns: Iterable[np.ndarray], bitmap: np.ndarray | None) -> FoldAssignment:
    row_hashes = _hash_rows(columns)
    folds = _compute_remainders(row_hashes, FOLDS)
    if bitmap is None:
        return FoldAssignment(folds, folds)
    bitmap_words = bitmap.take(_compute_remainders(row_hashes, len(bitmap)))
    is_new = (bitmap_words >> _compute_remainders(row_hashes, WORD_BITS)) & 1 == 0
    return FoldAssignment(folds, np.where(is_new, ALL_FOLDS, folds))


def create_bitmap(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return the `bitmap` of a `FoldByRow`, given its training input codes in `columns`."""
    row_hashes = _hash_rows(columns)
    bitmap = np.zeros(min(1 << len(row_hashes).bit_length(), MAX_BITMAP_WORDS), np.int32)
    bit_masks = (1 << _compute_remainders(row_hashes, WORD_BITS)).astype(np.int32)
    np.bitwise_or.at(bitmap, _compute_remainders(row_hashes, len(bitmap)), bit_masks)
    return bitmap


def _hash_rows(columns: Iterable[np.ndarray]) -> np.ndarray:
    # Every step stays below 2^63, so any language's 64-bit integers give the same result.
    row_hashes = np.ones(1, np.int64)
    for codes in columns:
        row_hashes = _compute_remainders((row_hashes + codes) * HASH_MULTIPLIER, HASH_MODULUS)
    return row_hashes


def _compute_remainders(values: np.ndarray, modulus: int) -> np.ndarray:
    return values - values // modulus * modulus  # NumPy vectorizes // by a constant, but not %
