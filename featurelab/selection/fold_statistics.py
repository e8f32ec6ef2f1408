"""Out-of-fold statistics per key. In this module, a pair is a (key, fold) combination."""

import numpy as np

from featurelab.data.targets import Targets
from featurelab.spec.folds import ALL_FOLDS, FOLDS

PAIRS_PER_KEY = FOLDS + 1
PRIOR_ROW_COUNTS = (1, 3, 10, 30, 100, 300, 1000)  # the smoothing strengths that are tried
BIN_PRIOR_ROW_COUNT = 200
MIN_ID_FRACTION = 1e-4


def compute_min_id_count(row_count: int) -> float:
    """Return the row count that a key must exceed to get an id."""
    return max(1, MIN_ID_FRACTION * row_count)


def sum_by_fold(
    keys: np.ndarray, bound: int, folds: np.ndarray, values: np.ndarray | None = None
) -> np.ndarray:
    """Return the sum of `values` per (key, fold) pair, with shape (`bound`, FOLDS + 1).

    If `values` is None, return the row counts.
    """
    pair_indices = keys * PAIRS_PER_KEY + folds
    return np.bincount(pair_indices, values, bound * PAIRS_PER_KEY).reshape(bound, -1)


def sum_other_folds(
    keys: np.ndarray, bound: int, folds: np.ndarray, values: np.ndarray | None = None
) -> np.ndarray:
    """Return the out-of-fold sum of `values` per (key, fold) pair, shaped like `sum_by_fold`.

    The sums of key 0 are 0, and the column `ALL_FOLDS` contains the total over all folds.
    """
    fold_sums = sum_by_fold(keys, bound, folds, values)
    out_of_fold_sums = fold_sums.sum(1, keepdims=True) - fold_sums
    out_of_fold_sums[:, ALL_FOLDS] += fold_sums[:, ALL_FOLDS]
    out_of_fold_sums[0] = 0
    return out_of_fold_sums


def compute_smoothed_means(
    keys: np.ndarray,
    bound: int,
    folds: np.ndarray,
    targets: Targets,
    query_keys: np.ndarray,
    query_folds: np.ndarray,
    is_one_way: bool = False,
) -> np.ndarray:
    """Return each query's out-of-fold label mean minus the overall mean, on the link scale.

    Each mean is smoothed towards the mean of keys with a similar frequency, since frequency is
    itself predictive. The result is NaN for key 0, and for a key that occurs in no other fold. Set
    `is_one_way` if the means are model inputs together with the raw columns; see `_sum_next_half`.
    """
    pairs, query_pairs = keys * PAIRS_PER_KEY + folds, query_keys * PAIRS_PER_KEY + query_folds
    # The 1-based index of each nonempty pair, or 0 for an empty pair.
    dense_indices = np.zeros(bound * PAIRS_PER_KEY, np.int32)
    dense_indices[pairs] = 1
    nonempty_pairs = np.flatnonzero(dense_indices)
    dense_indices[nonempty_pairs] = np.arange(1, len(nonempty_pairs) + 1)
    row_values = None, targets.weights, targets.weights * targets.labels
    pair_sums = np.stack(
        [np.bincount(dense_indices[pairs], statistic_values) for statistic_values in row_values]
    )
    key_totals = np.stack(
        [
            np.bincount(nonempty_pairs // PAIRS_PER_KEY, statistic_values[1:], bound)
            for statistic_values in pair_sums
        ]
    )

    def sum_out_of_fold(pairs: np.ndarray) -> np.ndarray:
        """Return the out-of-fold row counts, weights and label sums, with shape (3, len(pairs))."""
        pair_keys, pair_folds = np.divmod(pairs, PAIRS_PER_KEY)
        excluded_sums = pair_sums.take(dense_indices[pairs] * (pair_folds != ALL_FOLDS), 1)
        return (key_totals.take(pair_keys, 1) - excluded_sums) * (pair_keys > 0)

    (_, pair_weights, pair_label_sums), oof_sums = pair_sums[:, 1:], sum_out_of_fold(nonempty_pairs)
    overall_mean = pair_label_sums.sum() / pair_weights.sum()
    count_bins = np.frexp(oof_sums[0])[1]  # 0 rows, 1, 2 to 3, 4 to 7, ...
    prior_means = (
        np.bincount(count_bins, pair_label_sums, 64) + BIN_PRIOR_ROW_COUNT * overall_mean
    ) / (np.bincount(count_bins, pair_weights, 64) + BIN_PRIOR_ROW_COUNT)
    pair_priors = prior_means[count_bins]

    def compute_squared_error(strength: int) -> float:
        smoothed_means = (oof_sums[2] + strength * pair_priors) / (oof_sums[1] + strength)
        return float(pair_weights @ smoothed_means**2 - 2 * pair_label_sums @ smoothed_means)

    strength = min(PRIOR_ROW_COUNTS, key=compute_squared_error)
    row_counts, weight_sums, label_sums = sum_out_of_fold(query_pairs)
    if is_one_way:
        fit_pairs = nonempty_pairs[nonempty_pairs % PAIRS_PER_KEY != ALL_FOLDS]
        half_sums = np.zeros_like(pair_sums[1:])
        fit_sums = pair_sums[1:, dense_indices[fit_pairs]]
        half_sums[:, dense_indices[fit_pairs]] = _sum_next_half(
            fit_pairs // PAIRS_PER_KEY, fit_sums
        )
        is_fitted = (dense_indices[query_pairs] > 0) & (query_folds != ALL_FOLDS)
        weight_sums[is_fitted], label_sums[is_fitted] = half_sums[
            :, dense_indices[query_pairs[is_fitted]]
        ]
    smoothed_means = (label_sums + strength * prior_means[np.frexp(row_counts)[1]]) / (
        weight_sums + strength
    )
    link_function = targets.objective.compute_link
    return np.where(
        row_counts > 0, link_function(smoothed_means) - link_function(overall_mean), np.nan
    )


def _sum_next_half(keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return, for each (key, fold) pair, the total of `sums` over half of the key's other folds.

    `sums` has shape (statistics, pairs). If every fold used all other folds, a key's mean would be
    lowest in the fold with the most positives, and a model of the key's overall mean could infer
    labels from the difference. The pairs of a key are therefore arranged in a random cycle, and
    each pair sums the following half of the cycle, so that no two pairs use each other's labels.
    """
    sort_order = np.lexsort([np.random.default_rng(len(keys)).random(len(keys)), keys])
    pair_counts = np.bincount(keys)
    cycle_starts, cycle_lengths = (
        (pair_counts.cumsum() - pair_counts)[keys[sort_order]],
        pair_counts[keys[sort_order]],
    )
    cycle_indices = np.arange(len(keys)) - cycle_starts
    # Of two opposite pairs in an even-length cycle, only the first uses the other.
    source_counts = np.where(
        2 * cycle_indices < cycle_lengths, cycle_lengths // 2, (cycle_lengths - 1) // 2
    )
    half_sums = np.zeros(sums.shape)
    for cycle_offset in range(1, FOLDS // 2 + 1):
        pair_indices = np.flatnonzero(cycle_offset <= source_counts)
        source_indices = (
            cycle_starts[pair_indices]
            + (cycle_indices[pair_indices] + cycle_offset) % cycle_lengths[pair_indices]
        )
        half_sums[:, sort_order[pair_indices]] += sums[:, sort_order[source_indices]]
    return half_sums
