"""Find a cross's value combinations with the largest residuals under an additive model."""

from dataclasses import dataclass

import numpy as np

from featurelab.data.dataset import Split
from featurelab.spec.backends.polars import find_keys
from featurelab.spec.ops import LookupTable

MAX_COMBINATION_COUNT = 6
SHRINKAGE = 1.0  # added to the variance, so that a key with one or two rows does not rank first


@dataclass(frozen=True)
class Combination:
    values: list[str]
    row_count: int
    observed_rate: float
    expected_rate: float


def find_top_combinations(
    table: LookupTable,
    codes: list[np.ndarray],
    labels: list[list[str]],
    split: Split,
    predictions: np.ndarray,
) -> list[Combination]:
    """Return the keys of `table` whose label sums deviate most from `predictions`, by z-score.

    `codes` and `labels` have one entry per key column of `table`.
    """
    row_key_ids = find_keys(table, codes)
    weight_sums, label_sums, prediction_sums, variances = (
        np.bincount(row_key_ids, split.weights * row_values)[1:]
        for row_values in (
            1,
            split.labels,
            predictions,
            split.weights * split.objective.compute_variance(predictions),
        )
    )
    z_scores = np.abs(label_sums - prediction_sums) / np.sqrt(variances + SHRINKAGE)
    return [
        Combination(
            [labels[field_index][code] for field_index, code in enumerate(table.keys[key_index])],
            int(np.count_nonzero(row_key_ids == key_index + 1)),
            label_sums[key_index] / weight_sums[key_index],
            prediction_sums[key_index] / weight_sums[key_index],
        )
        for key_index in np.argsort(-z_scores, kind="stable")[:MAX_COMBINATION_COUNT]
        if weight_sums[key_index]
    ]
