"""Labels and weights, with the days and groups that are used for clustered standard errors."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from featurelab.objectives import MetricEstimate, Objective
from featurelab.objectives.binary import BINARY

MIN_DEGREES_OF_FREEDOM = 3  # with fewer, an interval would be too wide to be informative
MIN_GROUP_COUNT = 5  # for a metric within groups


class VarianceEstimate(NamedTuple):
    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True)
class Targets:
    labels: np.ndarray
    weights: np.ndarray
    days: np.ndarray | None = None  # since 1970
    groups: np.ndarray | None = None
    # Each row's history cutoff, if the scores were computed with history features.
    cutoffs: np.ndarray | None = field(default=None, kw_only=True)
    objective: Objective = field(default=BINARY, kw_only=True)

    @classmethod
    def concatenate_rows(cls, *target_sets: "Targets") -> Self:
        """Return the rows of all `target_sets` as one `Targets`, in order."""
        columns: Any = zip(*(targets._columns for targets in target_sets), strict=True)
        columns = [None if arrays[0] is None else np.concatenate(arrays) for arrays in columns]
        return cls(*columns[:-1], cutoffs=columns[-1], objective=target_sets[0].objective)

    @property
    def _columns(self) -> list[Any]:
        return [self.labels, self.weights, self.days, self.groups, self.cutoffs]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row_indices: np.ndarray | slice) -> Self:
        columns: Any = [None if column is None else column[row_indices] for column in self._columns]
        return type(self)(*columns[:-1], cutoffs=columns[-1], objective=self.objective)

    @cached_property
    def cluster_indices(self) -> dict[str, np.ndarray]:
        """Each row's dense cluster index, keyed by "days" or "groups", unless it is constant."""
        return {
            cluster_unit: np.unique(cluster_ids, return_inverse=True)[1]
            for cluster_unit, cluster_ids in (("days", self.days), ("groups", self.groups))
            if cluster_ids is not None and np.ptp(cluster_ids)
        }

    @cached_property
    def comparison_groups(self) -> np.ndarray:
        """The dense index of each row's (group, cutoff) pair. Only rows with equal indices are
        compared.

        A later row's history contains an earlier row's label, which biases an AUC across cutoffs.
        """
        assert self.groups is not None
        group_keys = self.groups.astype(np.int64)
        if self.cutoffs is not None:
            distinct_cutoffs, cutoff_indices = np.unique(self.cutoffs, return_inverse=True)
            group_keys = group_keys * len(distinct_cutoffs) + cutoff_indices
        return np.unique(group_keys, return_inverse=True)[1]

    @cached_property
    def has_group_metric(self) -> bool:
        """Whether at least `MIN_GROUP_COUNT` groups have comparable rows with the same cutoff."""
        if self.groups is None:
            return False
        group_indices = self.comparison_groups
        is_comparable = (
            self.objective.count_informative_rows(self.labels, group_indices)[group_indices] > 0
        )
        return len(np.unique(self.groups[is_comparable])) >= MIN_GROUP_COUNT

    @property
    def cluster_unit(self) -> str:
        """The clustering unit of errors: "rows", "days", "groups" or "days and groups"."""
        return " and ".join(self.cluster_indices) or "rows"

    @property
    def undersampled_cluster_unit(self) -> str | None:
        """The unit, "days" or "groups", with too few clusters to estimate a variance, or None."""
        for cluster_unit, cluster_ids in (("days", self.days), ("groups", self.groups)):
            if cluster_ids is not None and len(np.unique(cluster_ids)) <= MIN_DEGREES_OF_FREEDOM:
                return cluster_unit
        return None

    def count_informative_rows(self) -> int:
        """Return the row count that limits the metric's precision.

        Return 0 if the metric is undefined.
        """
        single_group = np.zeros(len(self), np.int8)
        return int(self.objective.count_informative_rows(self.labels, single_group).sum())

    def estimate_metric(self, scores: np.ndarray) -> MetricEstimate:
        return self.objective.estimate_metric(self.labels, scores, self.weights)

    def estimate_group_metric(self, scores: np.ndarray) -> MetricEstimate:
        group_indices = self.comparison_groups
        return self.objective.estimate_group_metric(
            self.labels, scores, self.weights, group_indices
        )

    def estimate_loss(self, scores: np.ndarray) -> MetricEstimate:
        return self.objective.estimate_loss(self.labels, scores, self.weights)

    def estimate_calibration(self, scores: np.ndarray) -> MetricEstimate:
        return self.objective.estimate_calibration(self.labels, scores, self.weights)

    def estimate_mean(self, values: np.ndarray) -> tuple[float, float]:
        """Return the weighted mean of `values`, one per row, and its largest standard error."""
        weighted_mean = float(np.average(values, weights=self.weights))
        variance_estimates = self.estimate_variances(
            self.weights * (values - weighted_mean) / self.weights.sum()
        )
        return weighted_mean, max(estimate.variance for estimate in variance_estimates) ** 0.5

    def estimate_variances(
        self, terms: np.ndarray, *extra_clusters: np.ndarray
    ) -> list[VarianceEstimate]:
        """Return estimates of the variance of the sum of `terms`.

        The first estimate assumes independent rows, and one cluster-robust estimate follows per
        clustering. Large clusters have the bias correction of Bell and McCaffrey (2002).
        """
        centered_terms, row_count = terms - terms.mean(), len(terms)
        variance_estimates = [
            VarianceEstimate(
                float(centered_terms @ centered_terms) * row_count / (row_count - 1), row_count - 1
            )
        ]
        for cluster_ids in (*self.cluster_indices.values(), *extra_clusters):
            cluster_sums, cluster_fractions = (
                np.bincount(cluster_ids, centered_terms),
                np.bincount(cluster_ids) / row_count,
            )
            degrees_of_freedom = max(
                1 / float(cluster_fractions @ cluster_fractions) - 1, MIN_DEGREES_OF_FREEDOM
            )
            if (
                len(cluster_fractions) <= 2
            ):  # two clusters show a difference, but not the population variance
                degrees_of_freedom = row_count - 1
            variance_estimates.append(
                VarianceEstimate(
                    float(cluster_sums**2 @ (1 / (1 - cluster_fractions))), degrees_of_freedom
                )
            )
        return variance_estimates


def sum_variances(estimates: list[VarianceEstimate]) -> VarianceEstimate:
    """Return the sum of `estimates`, with Welch-Satterthwaite degrees of freedom."""
    total_variance = sum(estimate.variance for estimate in estimates)
    if total_variance == 0:
        return VarianceEstimate(0, np.inf)
    return VarianceEstimate(
        total_variance,
        1
        / sum(
            (variance / total_variance) ** 2 / degrees_of_freedom
            for variance, degrees_of_freedom in estimates
        ),
    )
