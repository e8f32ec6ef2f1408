"""A feature family that buckets each key's cross-fitted label rate."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from featurelab.catalog import FAMILIES
from featurelab.data.dataset import Dataset
from featurelab.features.buckets import BucketFamily
from featurelab.features.family import KeyEffectFamily, create_family
from featurelab.features.tables import FitRows, FrequentKeys
from featurelab.selection.fold_statistics import compute_smoothed_means, sum_by_fold
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import Candidate, ColumnIndices, FieldIndices
from featurelab.spec.folds import ALL_FOLDS, FOLDS
from featurelab.spec.ops import Lookup, Op

MIN_EFFECTIVE_FOLDS = 5  # of a pooled key, for cross-fitting
MIN_MINORITY_ROWS = 10  # expected of the rarer label in a key, for a rate without cross-fitting


class TargetMean(KeyEffectFamily, BucketFamily):
    def is_enabled(self, dataset: Dataset) -> bool:
        """Return whether to search for target-mean features on `dataset`.

        Automatic encoding disables them if `dataset` has a time column, since the folds would
        require each row's time, and history features already provide label rates.
        """
        if self.options.encoding == "auto":
            return not dataset.has_time_column
        return super().is_enabled(dataset)

    def compute_values(self, evaluator: KeyEvaluator, fields: FieldIndices) -> Tensor:
        return evaluator.compute_target_means(fields)

    def materialize_batch(self, evaluator: KeyEvaluator, columns: ColumnIndices) -> list[Candidate]:
        """Return the target-mean candidate for `columns`.

        Its implied values are the unseen-key indicator, which the feature's output also encodes.
        """
        [candidate] = super().materialize_batch(evaluator, columns)
        return [replace(candidate, implied_values=((candidate.values == 0).float(),))]

    def fit_table(self, keys: FrequentKeys, rows: FitRows, inputs: tuple[Op, ...]) -> Lookup | None:
        """Return a lookup of label-rate buckets for `keys`.

        If `keys` cannot be cross-fitted, fall back to an id lookup, or to None for pooled list
        elements.
        """
        if (lookup := super().fit_table(keys, rows, inputs)) or rows.is_exploded:
            return lookup
        return create_family(FAMILIES[self.name].fallback).fit_table(keys, rows, inputs)

    def compute_statistics(self, keys: np.ndarray, bound: int, rows: FitRows) -> np.ndarray:
        key_fold_indices = np.divmod(np.arange(bound * (FOLDS + 1)), FOLDS + 1)
        smoothed_means = compute_smoothed_means(
            keys, bound, rows.folds, rows.targets, *key_fold_indices, True
        )
        smoothed_means = smoothed_means.reshape(bound, -1).round(6)
        if rows.is_exploded:
            # Equal rows share a fold, so a table with few distinct lists has keys with too few
            # folds to cross-fit. Those with many rows do not need it.
            fold_row_counts = sum_by_fold(keys, bound, rows.folds).astype(np.float64)
            row_counts, label_rate = fold_row_counts.sum(1), rows.targets.labels.mean()
            is_exempt = row_counts**2 < MIN_EFFECTIVE_FOLDS * (fold_row_counts**2).sum(1)
            is_exempt &= row_counts * min(label_rate, 1 - label_rate) >= MIN_MINORITY_ROWS
            smoothed_means[is_exempt] = smoothed_means[is_exempt, ALL_FOLDS, None]
        return smoothed_means
