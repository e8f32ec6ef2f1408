"""The keys and rows that a feature's lookup table is fitted on."""

from dataclasses import dataclass

import numpy as np

from featurelab.data.targets import Targets
from featurelab.selection.fold_statistics import compute_min_id_count
from featurelab.spec.keys import assign_keys
from featurelab.spec.ops import Fold

MAX_KEYS = 200_000  # of one table, unless selection has measured its prior
MAX_SPARSE_KEYS = 4_000_000
MIN_GAIN_FRACTION = 0.98  # of the gain of all keys, which a table with a prior retains


def compute_key_capacity(feature_count: int) -> int:
    """Return a spec's maximum key count if --max-keys is not set."""
    return MAX_KEYS * max(feature_count, 40)


@dataclass(frozen=True)
class FitRows:
    targets: Targets
    fold_node: Fold | None
    folds: np.ndarray  # by row; unused without `fold_node`
    is_exploded: bool = False  # there is one row for each element of a list

    def explode_rows(self, row_indices: np.ndarray) -> "FitRows":
        """Return a `FitRows` with one row per list element, given the elements' `row_indices`."""
        folds = self.folds[row_indices] if self.fold_node else self.folds
        return FitRows(self.targets[row_indices], self.fold_node, folds, is_exploded=True)


class FrequentKeys:
    """The most frequent code combinations in `columns`, numbered from 1 by descending frequency.

    At most `limit` keys are retained. If `prior_rows` is given, the rarest keys, which contribute
    little to the predicted gain, are also dropped.
    """

    def __init__(
        self, columns: list[np.ndarray], limit: int | None = None, prior_rows: float | None = None
    ) -> None:
        max_count = MAX_SPARSE_KEYS if prior_rows else MAX_KEYS
        self.limit = min(limit or max_count, max_count)
        dense_keys, key_upper_bound = assign_keys(columns)
        row_counts = np.bincount(dense_keys, minlength=key_upper_bound)
        row_counts[0] = 0
        keys_by_frequency = np.argsort(-row_counts, kind="stable")[: np.count_nonzero(row_counts)]
        self.min_id_count = compute_min_id_count(len(dense_keys))
        if prior_rows and len(keys_by_frequency):
            # A key's gain is its expected recurrences times its shrinkage factor.
            sorted_counts = row_counts[keys_by_frequency]
            cumulative_gains = np.cumsum(
                (sorted_counts - 1.0) * sorted_counts / (sorted_counts + prior_rows)
            )
            last_count = sorted_counts[
                np.searchsorted(cumulative_gains, MIN_GAIN_FRACTION * cumulative_gains[-1])
            ]
            self.min_id_count = max(1, min(last_count - 1, self.min_id_count))
            keys_by_frequency = keys_by_frequency[
                : np.count_nonzero(row_counts > self.min_id_count)
            ]
        keys_by_frequency = keys_by_frequency[: self.limit]
        rank_by_key, example_rows = (
            np.zeros(key_upper_bound, np.int64),
            np.zeros(key_upper_bound, np.int64),
        )
        rank_by_key[keys_by_frequency] = np.arange(1, len(keys_by_frequency) + 1)
        example_rows[dense_keys] = np.arange(len(dense_keys))
        # The rank of a key that is not retained is 0.
        self.row_keys, self.counts = rank_by_key[dense_keys], row_counts[keys_by_frequency]
        self.codes = np.stack([column[example_rows[keys_by_frequency]] for column in columns], 1)
