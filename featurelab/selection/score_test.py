"""Score tests for adding one column to a working model."""

import math

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from featurelab.data.targets import VarianceEstimate, sum_variances
from featurelab.selection.working_model import RIDGE, WorkingModel

POWER = 0.8  # with which a search finds a pair that has the minimum detectable gain
CROSS_FITTED_WEIGHT = 0.5  # two rows of a key score each other's label, so each pair counts twice


def compute_z_scores(model: WorkingModel, values: Tensor) -> np.ndarray:
    """Return the score-test z-score of each candidate in `values` on the fit rows of `model`.

    `values` has shape (candidates, rows).
    """
    values = values[:, : model.fit_count]
    weighted_values = values * model.hessian
    cross_information = model.features[:, : model.fit_count] @ weighted_values.T
    explained_variance = (cross_information * model.solve_information(cross_information)).sum(0)
    variance = (torch.einsum("cr,cr->c", weighted_values, values) - explained_variance).clamp(
        min=0
    ) + RIDGE
    dispersion = model.gradient.square().sum() / model.hessian.sum()  # about 1 without weights
    return (values @ model.gradient / (variance * dispersion).sqrt()).nan_to_num().cpu().numpy()


def compute_p_value(
    model: WorkingModel,
    values: Tensor,
    is_cross_fitted: bool,
    cluster_ids: np.ndarray | None = None,
) -> float:
    """Return the one-sided p-value of the score test for adding `values`, on all the rows.

    The variance is cluster-robust by day, by group, and by `cluster_ids` if given. If
    `is_cross_fitted`, `values` were learned from the fitted rows' labels, out of fold.
    """
    fit_count = model.fit_count
    cross_information = model.features[:, :fit_count] @ (model.hessian * values[:fit_count])
    residual = (
        (values - model.solve_information(cross_information) @ model.features)
        .cpu()
        .numpy()
        .astype(np.float64)
    )
    gradient, hessian, row_weights = _compute_row_terms(model, is_cross_fitted)
    gradient_variances = hessian * model.targets.weights
    if fit_count < len(residual):  # later days may have another mean
        residual[fit_count:] -= np.average(
            residual[fit_count:], weights=gradient_variances[fit_count:]
        )
    score_terms = gradient * residual
    score_statistic = row_weights @ score_terms
    for split_terms in filter(len, (score_terms[:fit_count], score_terms[fit_count:])):
        split_terms -= split_terms.mean()
    extra_clusters = [] if cluster_ids is None else [cluster_ids]
    by_row, *by_cluster = model.targets.estimate_variances(
        np.sqrt(row_weights) * score_terms, *extra_clusters
    )
    # With few positives, the empirical variance can be far too low. Rows that were sampled by
    # their labels have no such bound.
    min_variance = float(gradient_variances @ (row_weights * residual**2)) if is_cross_fitted else 0
    by_row = by_row._replace(variance=max(by_row.variance, min_variance, 1e-12))
    excess_variances = [
        VarianceEstimate(max(cluster_variance - by_row.variance, 0), cluster_dof)
        for cluster_variance, cluster_dof in by_cluster
    ]
    variance, degrees_of_freedom = sum_variances([by_row, *excess_variances])
    return float(stats.t.sf(score_statistic / variance**0.5, degrees_of_freedom))


def estimate_detectable_gain(
    model: WorkingModel, column_count: int, false_rate: float, is_cross_fitted: bool
) -> float:
    """Return the minimum metric gain of a column pair that is detected with probability `POWER`.

    The learnable part of the pair's effect has a variance of z² divided by the Fisher information
    of the rows.
    """
    required_z_score = stats.norm.isf(
        false_rate / max(math.comb(column_count, 2), 1)
    ) + stats.norm.ppf(POWER)
    gradient, hessian, row_weights = _compute_row_terms(model, is_cross_fitted)
    fisher_information = (row_weights @ hessian) ** 2 / (row_weights @ gradient**2)
    targets, scores = model.targets, model.scores.cpu().numpy()
    return targets.objective.estimate_metric_gain(
        targets.labels, scores, targets.weights, required_z_score**2 / fisher_information
    )


def _compute_row_terms(model: WorkingModel, is_cross_fitted: bool) -> tuple[np.ndarray, ...]:
    """Return each row's negative gradient, its Hessian, and its weight in the score."""
    targets, scores = model.targets, model.scores.cpu().numpy().astype(np.float64)
    row_weights = np.ones(len(scores))
    if is_cross_fitted:
        row_weights[: model.fit_count] = CROSS_FITTED_WEIGHT
    derivatives = targets.objective.compute_gradient_hessian(
        targets.labels, scores, targets.weights
    )
    return *derivatives, row_weights
