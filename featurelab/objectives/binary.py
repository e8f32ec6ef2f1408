"""The objective for binary labels, with the log loss and the AUC."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from featurelab.metrics import compute_auc, compute_log_odds, compute_placements, sigmoid
from featurelab.objectives import Array, MetricEstimate, Objective

if TYPE_CHECKING:
    from polars import Series
    from torch import Tensor

MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Binary(Objective):
    lightgbm_parameters = MappingProxyType(
        {"objective": "binary", "metric": ["auc", "binary_logloss"]}
    )
    prediction_method = "predict_proba"
    label_type = np.int8
    mean_title = "probability"

    def parse_labels(
        self, label_strings: "Series", column_name: str, positive_values: Sequence[str]
    ) -> np.ndarray:
        from featurelab.data.binary_labels import parse_binary_labels  # it imports Polars

        return parse_binary_labels(label_strings, column_name, positive_values)

    def compute_mean(self, scores: Array) -> Array:
        return sigmoid(scores) if isinstance(scores, np.ndarray) else scores.sigmoid()

    def compute_link(self, means: np.ndarray) -> np.ndarray:
        return compute_log_odds(means)

    def compute_variance(self, means: Array) -> Array:
        variances = 1 - means
        variances *= means
        return variances

    def compute_valid_mean_mask(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= 1)

    def convert_predictions(self, means: np.ndarray) -> np.ndarray:
        return compute_log_odds(means.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def compute_loss(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, scores) - labels * scores

    def compute_batch_loss(self, labels: "Tensor", scores: "Tensor", weights: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(scores, labels, weights)

    def estimate_metric(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> MetricEstimate:
        """Return the AUC of `scores` against `labels`, with DeLong et al.'s (1988) influences."""
        row_placements, positive_weight = (
            compute_placements(labels, scores, weights),
            weights @ labels,
        )
        class_weights = np.where(labels == 1, positive_weight, weights.sum() - positive_weight)
        auc = float((weights * labels) @ row_placements / positive_weight)
        return MetricEstimate(auc, weights * (row_placements - auc) / class_weights)

    def estimate_group_metric(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> MetricEstimate:
        """Return the weighted mean AUC of `scores` over the `groups` that contain both classes."""
        score_ranks = np.unique(scores, return_inverse=True)[1]
        # Sorted by group first, a row also outranks the negatives of all earlier groups.
        row_placements = compute_placements(labels, groups * len(scores) + score_ranks, weights)
        positive_weights, negative_weights = (
            np.bincount(groups, weights * class_indicator)
            for class_indicator in (labels, 1 - labels)
        )
        concordant_weights = (
            np.bincount(groups, weights * labels * row_placements) * negative_weights.sum()
        )
        concordant_weights -= positive_weights * (negative_weights.cumsum() - negative_weights)
        has_pairs = positive_weights * negative_weights > 0
        group_aucs = concordant_weights / np.where(
            has_pairs, positive_weights * negative_weights, 1
        )
        weight_fractions = weights * has_pairs[groups] / (weights @ has_pairs[groups])
        mean_auc = float(weight_fractions @ group_aucs[groups])
        return MetricEstimate(mean_auc, weight_fractions * (group_aucs[groups] - mean_auc))

    def count_informative_rows(self, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the row count of the minority class of `labels`, per group index in `groups`."""
        positive_counts = np.bincount(groups, labels)
        return np.minimum(positive_counts, np.bincount(groups) - positive_counts)

    def sample_rows(
        self,
        labels: np.ndarray,
        mask: np.ndarray,
        ratio: float,
        rng: np.random.Generator,
        max_rare_count: float = np.inf,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and weight scales of a case-control sample within `mask`."""
        is_positive = labels > 0
        class_counts = np.array(
            [np.count_nonzero(mask & class_mask) for class_mask in (~is_positive, is_positive)]
        )
        rare_count = max(min(class_counts.min(), max_rare_count), 1)
        sample_sizes = np.where(
            np.arange(2) == class_counts.argmin(), rare_count, ratio * rare_count
        )
        sampling_rates = np.minimum(sample_sizes / np.maximum(class_counts, 1), 1).astype(
            np.float32
        )
        uniform_draws = rng.random(len(labels), np.float32)
        row_indices = np.flatnonzero(
            mask & (uniform_draws < np.where(is_positive, *sampling_rates[::-1]))
        )
        return row_indices, (sampling_rates.max() / sampling_rates)[
            is_positive[row_indices].view(np.uint8)
        ]

    def estimate_metric_gain(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, effect_variance: float
    ) -> float:
        """Return the AUC gain from adding an effect of variance `effect_variance` to `scores`.

        The approximation is AUC ≈ Φ(s / √2), for scores with standard deviation s.
        """
        standard_normal, baseline_auc = (
            NormalDist(),
            min(max(compute_auc(labels, scores, weights), 0.5), 1 - 1e-9),
        )
        return (
            standard_normal.cdf(
                (standard_normal.inv_cdf(baseline_auc) ** 2 + effect_variance / 2) ** 0.5
            )
            - baseline_auc
        )


BINARY = Binary()
