"""Weighted metrics of binary scores. NumPy is the only dependency."""

import numpy as np


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def compute_log_odds(rate: np.ndarray) -> np.ndarray:
    return np.log(rate) - np.log1p(-rate)


def compute_placements(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's weighted fraction of the other class that `scores` ranks correctly.

    Ties count as 0.5. The weighted mean over either class is the AUC (DeLong et al., 1988).
    """
    _, score_ranks = np.unique(scores, return_inverse=True)
    positive_weights = np.bincount(score_ranks, weights * labels)
    negative_weights = np.bincount(score_ranks, weights * (1 - labels))
    negatives_below = (np.cumsum(negative_weights) - negative_weights / 2) / negative_weights.sum()
    positives_above = (
        1 - (np.cumsum(positive_weights) - positive_weights / 2) / positive_weights.sum()
    )
    return np.where(labels == 1, negatives_below[score_ranks], positives_above[score_ranks])


def compute_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(compute_placements(labels, scores, weights), weights=weights * labels))
