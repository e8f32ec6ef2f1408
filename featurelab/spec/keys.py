"""Assign an integer key to each combination of field codes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from featurelab.spec.codes import UNSEEN

MAX_DENSE_KEYS = 1 << 16  # up to this count, every possible combination has a key


def assign_keys(
    columns: Sequence[np.ndarray], max_dense_keys: int = MAX_DENSE_KEYS
) -> tuple[np.ndarray, int]:
    """Return an integer key for each row of `columns`, and the keys' exclusive upper bound.

    A row with an UNSEEN code gets key 0. If the number of possible combinations exceeds
    `max_dense_keys`, only the observed combinations are assigned keys.
    """
    keys, key_bound = np.zeros(len(columns[0]), np.int64), 1
    is_in_vocabulary = np.ones(len(keys), bool)
    for column in columns:
        code_count = int(column.max(initial=0)) + 1
        if key_bound * code_count >= 1 << 62:
            keys, key_bound = _compact_keys(keys)
        keys, key_bound = keys * code_count + column, key_bound * code_count
        is_in_vocabulary &= column != UNSEEN
    if key_bound > max_dense_keys:
        keys, key_bound = _compact_keys(keys)
    return np.where(is_in_vocabulary, keys + 1, 0), key_bound + 1


def _compact_keys(keys: np.ndarray) -> tuple[np.ndarray, int]:
    dictionary_array = pa.array(keys).dictionary_encode()
    return dictionary_array.indices.to_numpy().astype(np.int64), len(dictionary_array.dictionary)
