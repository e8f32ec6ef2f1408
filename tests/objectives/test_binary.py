"""Test the binary objective against automatic differentiation and its metrics' definitions."""

import numpy as np
import polars as pl
import pytest
import torch

from featurelab.errors import FeaturelabError
from featurelab.objectives.binary import BINARY

RNG = np.random.default_rng(0)
SCORES, WEIGHTS = RNG.normal(size=400), RNG.uniform(0.5, 3, 400)
LABELS = (RNG.logistic(size=400) < SCORES).astype(float)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_derivatives_match_autograd_and_leave_inputs_unchanged(convert):
    scores = torch.tensor(SCORES, requires_grad=True)
    loss = 400 * BINARY.compute_batch_loss(torch.tensor(LABELS), scores, torch.tensor(WEIGHTS))
    (expected_gradient,) = torch.autograd.grad(loss, scores, create_graph=True)
    (expected_hessian,) = torch.autograd.grad(expected_gradient.sum(), scores)
    assert loss.item() == pytest.approx(WEIGHTS @ BINARY.compute_loss(LABELS, SCORES))

    inputs = [convert(input_array) for input_array in (LABELS, SCORES, WEIGHTS)]
    gradient, hessian = BINARY.compute_gradient_hessian(*inputs)
    assert gradient.tolist() == pytest.approx((-expected_gradient).tolist())
    assert hessian.tolist() == pytest.approx(expected_hessian.tolist())
    assert BINARY.compute_gradient(*inputs).tolist() == gradient.tolist()
    assert np.array_equal(
        [input_array.tolist() for input_array in inputs], [LABELS, SCORES, WEIGHTS]
    )


def test_intercept_has_zero_gradient():
    scores = np.full(400, BINARY.fit_intercept(LABELS, WEIGHTS))
    assert BINARY.compute_gradient(LABELS, scores, WEIGHTS).sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    "estimate", [BINARY.estimate_metric, BINARY.estimate_loss, BINARY.estimate_calibration]
)
def test_influence_is_derivative_with_respect_to_log_weight(estimate):
    metric_value, influences = estimate(LABELS, SCORES, WEIGHTS)
    for row_index in range(10):
        weights = WEIGHTS.copy()
        weights[row_index] *= 1 + 1e-5
        derivative = (estimate(LABELS, SCORES, weights).value - metric_value) / 1e-5
        assert influences[row_index] == pytest.approx(derivative, rel=1e-3, abs=1e-9)


def test_informative_row_count_is_minority_class_count_per_group():
    labels, group_ids = np.array([1, 1, 0, 1, 1, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 2, 2, 2, 2])
    assert BINARY.count_informative_rows(labels, group_ids).tolist() == [1, 0, 2]


def test_probabilities_of_zero_and_one_convert_to_finite_scores():
    is_valid = BINARY.compute_valid_mean_mask(np.array([0, 1, -0.1, 1.1, np.nan]))
    assert is_valid.tolist() == [True, True, False, False, False]
    scores = BINARY.convert_predictions(np.array([0, 0.25, 1]))
    assert np.isfinite(scores).all()
    assert BINARY.compute_mean(scores) == pytest.approx([0, 0.25, 1], abs=1e-9)


def test_parse_labels_applies_positive_condition():
    assert BINARY.parse_labels(pl.Series(["5", "1", "4"]), "stars", [">=4"]).tolist() == [1, 0, 1]


def test_parse_labels_rejects_missing_values():
    with pytest.raises(FeaturelabError, match="'click' is missing in 1 rows"):
        BINARY.parse_labels(pl.Series(["yes", None, "no"]), "click", [])
