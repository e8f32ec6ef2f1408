"""Test whether a gain persists across days or groups, with a random-effects model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats

from featurelab.data.targets import Targets, VarianceEstimate
from featurelab.evaluation.gains import ScorePair, compute_gain_influences, estimate_gain
from featurelab.evaluation.results import Gain

MIN_INFORMATIVE_ROW_COUNT = 20  # to estimate the gain of one cluster
MIN_SIGN_TEST_CLUSTER_COUNT = 5  # a gain with median 0 is positive in 5 of 5 with p = 1/32
# Effective counts of held-out clusters: the minimum at which their variance may be used unpooled,
# and the maximum at which it may be pooled with that of the training clusters.
MIN_UNPOOLED_CLUSTER_COUNT, MAX_POOLED_CLUSTER_COUNT = 2.5, 5


@dataclass(frozen=True)
class ClusteredRows:
    """Targets, the per-seed scores of both arms, and a cluster id (day or group) for each row."""

    targets: Targets
    scores: ScorePair
    cluster_ids: np.ndarray

    def __getitem__(self, mask: np.ndarray) -> "ClusteredRows":
        old_scores, new_scores = (
            [seed_scores[mask] for seed_scores in arm_scores] for arm_scores in self.scores
        )
        return ClusteredRows(self.targets[mask], (old_scores, new_scores), self.cluster_ids[mask])

    @property
    def has_metric(self) -> bool:
        return self.targets.count_informative_rows() > 0


@dataclass(frozen=True)
class _Moments:
    """The moments of a one-way random-effects model, with clusters weighted by their rows."""

    gain: float
    row_variance: float  # of `gain`, if rows were independent
    effective_cluster_count: float  # 1 / sum(cluster's fraction of the rows ** 2)
    sum_of_squares: float  # between the clusters' gains
    row_sum_of_squares: float  # its expectation under row noise alone

    def estimate_variances(self) -> np.ndarray:
        """Return the array `[total variance, row-noise variance]` of one cluster's gain."""
        sums_of_squares = np.array([self.sum_of_squares, self.row_sum_of_squares])
        return sums_of_squares / (1 - 1 / self.effective_cluster_count)


def _compute_moments(sample: ClusteredRows) -> _Moments:
    gain, influences = compute_gain_influences(sample.targets, sample.scores)
    cluster_indices = np.unique(sample.cluster_ids, return_inverse=True)[1]
    cluster_weights = np.bincount(cluster_indices, sample.targets.weights)
    weight_fractions = np.maximum(cluster_weights / cluster_weights.sum(), 1e-12)
    influence_sums, cluster_variances = (
        np.bincount(cluster_indices, influences**exponent) for exponent in (1, 2)
    )
    sums_of_squares = (
        influence_sums**2 @ (1 / weight_fractions),
        cluster_variances @ (1 / weight_fractions - 1),
    )
    return _Moments(
        gain, cluster_variances.sum(), 1 / (weight_fractions @ weight_fractions), *sums_of_squares
    )


def estimate_gain_across_clusters(
    held_out_rows: ClusteredRows, training_rows: ClusteredRows
) -> Gain:
    """Return the gain on `held_out_rows`, with a 95% interval for the mean over new clusters.

    Few held-out clusters estimate the between-cluster variance poorly, so the estimate is pooled
    with the variance of `training_rows`. The gains on `training_rows` are in-sample, so only their
    variance is used.
    """
    moments, sample_pools = _compute_moments(held_out_rows), []
    if moments.effective_cluster_count < MAX_POOLED_CLUSTER_COUNT and training_rows.has_metric:
        sample_pools.append([moments, _compute_moments(training_rows)])
    if moments.effective_cluster_count >= MIN_UNPOOLED_CLUSTER_COUNT or not sample_pools:
        sample_pools.append([moments])
    confidence_level = 1 - 0.025 / len(
        sample_pools
    )  # Bonferroni's correction for taking the narrower interval
    margin = min(
        _compute_margin(moments, sample_pool, confidence_level) for sample_pool in sample_pools
    )
    return Gain.from_margin(moments.gain, margin)


def _compute_margin(moments: _Moments, samples: list[_Moments], level: float) -> float:
    """Return the margin of error of `moments.gain` at the one-sided confidence `level`.

    The between-cluster variance is pooled over `samples`.
    """
    normal_quantile = stats.norm.ppf(level)
    squared_margin = normal_quantile**2 * moments.row_variance
    if samples := [sample for sample in samples if sample.effective_cluster_count > 1]:
        degrees_of_freedom = np.array([sample.effective_cluster_count - 1 for sample in samples])
        variance_estimates = [sample.estimate_variances() for sample in samples]
        total_variance, row_variance = np.average(
            variance_estimates, axis=0, weights=degrees_of_freedom
        )
        # With equal clusters this gives Student's interval. Subtracting `row_variance` before
        # applying the quantile would undercover whenever few clusters agree by chance.
        t_quantile = stats.t.ppf(level, max(degrees_of_freedom.sum(), 1))
        excess_variance = t_quantile**2 * total_variance - normal_quantile**2 * row_variance
        squared_margin += max(excess_variance, 0) / moments.effective_cluster_count
    return float(squared_margin**0.5)


def generate_cluster_gains(
    sample: ClusteredRows, seed_variance: VarianceEstimate | None = None
) -> Iterator[Gain]:
    """Yield a `Gain` for each cluster of `sample`.

    Clusters with fewer than MIN_INFORMATIVE_ROW_COUNT informative rows are skipped.
    """
    distinct_ids, cluster_indices = np.unique(sample.cluster_ids, return_inverse=True)
    row_counts = sample.targets.objective.count_informative_rows(
        sample.targets.labels, cluster_indices
    )
    for cluster_id in distinct_ids[row_counts >= MIN_INFORMATIVE_ROW_COUNT]:
        cluster_rows = sample[sample.cluster_ids == cluster_id]
        yield estimate_gain(cluster_rows.targets, [cluster_rows.scores], seed_variance)


def passes_sign_test(held_out_rows: ClusteredRows) -> bool:
    """Return whether every cluster gain of `held_out_rows` is positive.

    At least MIN_SIGN_TEST_CLUSTER_COUNT clusters must have a gain estimate.
    """
    cluster_count = 0
    for gain in generate_cluster_gains(held_out_rows):
        if gain.value <= 0:
            return False
        cluster_count += 1
    return cluster_count >= MIN_SIGN_TEST_CLUSTER_COUNT
