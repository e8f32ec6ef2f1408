"""Lookup tables of a bucketed out-of-fold statistic, with one output column per fold."""

from abc import abstractmethod

import numpy as np

from featurelab.data.binning import compute_quantile_edges
from featurelab.features.family import TableFamily
from featurelab.features.tables import FitRows, FrequentKeys
from featurelab.selection.fold_statistics import sum_by_fold
from featurelab.spec.codes import FIRST, UNSEEN
from featurelab.spec.folds import ALL_FOLDS, FOLDS, get_excluded_folds
from featurelab.spec.ops import FoldByCode, FoldLookup, Lookup, LookupTable, Op

BUCKET_COUNT = 20
MIN_COVERAGE = 0.6  # minimum fraction of repeated-key rows with an out-of-fold value


class BucketFamily(TableFamily):
    needs_folds = True

    @abstractmethod
    def compute_statistics(self, keys: np.ndarray, bound: int, rows: FitRows) -> np.ndarray:
        """Return the out-of-fold statistic of each key, in an array of shape (`bound`, FOLDS + 1).

        An entry is NaN if the key does not occur in the other folds.
        """

    def _compute_table(self, keys: FrequentKeys, rows: FitRows) -> np.ndarray:
        """Return the statistics of `keys`, computed from the `rows` that are assigned to a fold."""
        row_keys = keys.row_keys * (rows.folds != ALL_FOLDS)
        return self.compute_statistics(row_keys, len(keys.codes) + 1, rows)

    def fit_table(self, keys: FrequentKeys, rows: FitRows, inputs: tuple[Op, ...]) -> Lookup | None:
        """Return the lookup node for `keys`, or None if they cannot be cross-fitted.

        Cross-fitting fails if `rows` has no fold node, or if the key nearly determines the fold.
        """
        if rows.fold_node is None:
            return None
        key_statistics = self._compute_table(keys, rows)
        row_counts = sum_by_fold(keys.row_keys, len(key_statistics), rows.folds)
        has_value = (row_counts > 0) & ~np.isnan(key_statistics)
        repeated_count = keys.counts[keys.counts > 1].sum()
        if not has_value.any() or row_counts[has_value].sum() < MIN_COVERAGE * repeated_count:
            return None
        distinct_values, value_indices = np.unique(key_statistics[has_value], return_inverse=True)
        value_frequencies = np.bincount(value_indices, row_counts[has_value])
        bucket_edges = tuple(
            compute_quantile_edges(distinct_values, value_frequencies, BUCKET_COUNT).tolist()
        )
        table = LookupTable(keys.codes, _to_buckets(key_statistics[1:], bucket_edges))
        inputs = *inputs, rows.fold_node
        return FoldLookup(inputs=inputs, table=table, encoding=self.name, edges=bucket_edges)

    def refresh_feature(
        self, lookup: Lookup, keys: FrequentKeys, added: np.ndarray, rows: FitRows
    ) -> np.ndarray:
        assert isinstance(lookup, FoldLookup)
        outputs, fold_node = lookup.table.outputs, rows.fold_node
        bucket_codes = _to_buckets(self._compute_table(keys, rows)[added + 1], lookup.edges)
        if fold_node and fold_node.by == "day":
            appended_outputs = np.c_[
                np.full((len(added), outputs.shape[1]), UNSEEN), bucket_codes[:, ALL_FOLDS]
            ]
            outputs = np.c_[outputs, outputs[:, -1]]
        elif isinstance(fold_node, FoldByCode):
            column_indices = np.arange(max(outputs.shape[1], fold_node.size))
            appended_outputs = bucket_codes[:, get_excluded_folds(column_indices)]
            outputs = outputs[
                :, np.where(column_indices < outputs.shape[1], column_indices, ALL_FOLDS)
            ]
        else:  # the bitmap lacks these rows, so the new keys get no output for new rows
            appended_outputs = np.c_[bucket_codes[:, :FOLDS], np.full(len(added), UNSEEN)][
                :, : outputs.shape[1]
            ]
        return np.vstack([outputs, appended_outputs])


def _to_buckets(values: np.ndarray, edges: tuple[float, ...]) -> np.ndarray:
    return np.where(np.isnan(values), UNSEEN, FIRST + np.searchsorted(edges, values)).astype("u1")
