"""Test the working model and the score test against reference formulas and by simulation."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from featurelab.data.targets import Targets
from featurelab.metrics import sigmoid
from featurelab.selection.score_test import compute_p_value, compute_z_scores
from featurelab.selection.working_model import RIDGE, WorkingModel


def fit_model(rng, row_count=2000, fit_count=None, offsets=0, weights=None, days=None):
    covariate = rng.normal(size=row_count)
    labels = 1.0 * (rng.random(row_count) < sigmoid(covariate - 1 + offsets))
    targets = Targets(labels, np.ones(row_count) if weights is None else weights, days)
    features = torch.tensor(np.stack([covariate, np.ones(row_count)]), dtype=torch.float32)
    return WorkingModel(targets, fit_count or row_count, features)


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def test_working_model_equals_ridge_logistic_regression():
    rng = np.random.default_rng(0)
    model = fit_model(rng, fit_count=1500, weights=rng.uniform(0.5, 2, 2000))
    expected_model = LogisticRegression(C=1 / RIDGE, fit_intercept=False, tol=1e-8).fit(
        model.features.T[:1500], model.targets.labels[:1500], model.targets.weights[:1500]
    )
    assert model.coefficients.tolist() == pytest.approx(expected_model.coef_[0], abs=0.01)


def test_squared_z_score_approximates_likelihood_ratio_statistic():
    rng = np.random.default_rng(0)
    row_effects = rng.normal(size=20_000)
    model = fit_model(rng, 20_000, offsets=0.1 * row_effects)
    candidate_column = (
        to_tensor(row_effects) + model.features[0]
    )  # correlated with a column of the model
    likelihood_ratio_statistic = (
        2 * 20_000 * (model.mean_loss - model.add_columns([candidate_column]).mean_loss)
    )
    assert likelihood_ratio_statistic > 10
    assert compute_z_scores(model, candidate_column[None])[0] ** 2 == pytest.approx(
        likelihood_ratio_statistic, rel=0.05
    )


def test_existing_model_column_has_z_score_near_zero():
    model = fit_model(np.random.default_rng(0))
    assert abs(compute_z_scores(model, model.features[:1])[0]) < 1


@pytest.mark.parametrize("is_weighted", [False, True])
def test_p_values_of_noise_are_uniform(is_weighted):
    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 0.7, 2000) if is_weighted else None
    model = fit_model(rng, fit_count=1600, weights=weights)
    p_values = [compute_p_value(model, to_tensor(rng.normal(size=2000)), False) for _ in range(300)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_p_value_is_one_sided():
    rng = np.random.default_rng(0)
    row_effects = rng.normal(size=2000)
    model = fit_model(rng, offsets=0.5 * row_effects)
    assert compute_p_value(model, to_tensor(row_effects), False) < 1e-9
    assert compute_p_value(model, to_tensor(-row_effects), False) > 0.999


@pytest.mark.parametrize("clustering", ["days", "cluster_ids", None])
def test_clustering_controls_false_positive_rate_under_cluster_effects(clustering):
    rng, clusters, p_values = np.random.default_rng(0), np.arange(2000) % 40, []
    for _ in range(100):
        days = clusters if clustering == "days" else None
        model = fit_model(rng, offsets=rng.normal(size=40)[clusters], days=days)
        cluster_ids = clusters if clustering == "cluster_ids" else None
        candidate_values = to_tensor(rng.normal(size=40)[clusters])
        p_values.append(compute_p_value(model, candidate_values, False, cluster_ids))
    false_positive_count = sum(p_value < 0.05 for p_value in p_values)
    assert false_positive_count <= 10 if clustering else false_positive_count > 15


def test_cross_fit_correction_restores_unit_variance():
    rng, keys, z_scores = np.random.default_rng(0), np.arange(2000) % 400, []
    for _ in range(200):
        model = fit_model(rng)
        gradient = model.gradient.numpy()
        candidate_values = to_tensor(
            np.bincount(keys, gradient)[keys] - gradient
        )  # leave one row out
        z_scores.append(
            [
                stats.norm.isf(compute_p_value(model, candidate_values, is_cross_fitted))
                for is_cross_fitted in (True, False)
            ]
        )
    assert np.std(z_scores, axis=0) == pytest.approx([1, 2**0.5], rel=0.15)
