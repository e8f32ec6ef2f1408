"""Test the training of every learner on synthetic data with an XOR interaction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from featurelab import FeaturelabError
from featurelab.catalog import LEARNERS
from featurelab.metrics import compute_auc, sigmoid
from featurelab.models.devices import use_seed
from featurelab.models.inputs import Column, Examples, Problem
from featurelab.models.logistic import fit_logistic
from featurelab.models.networks.network import Network
from featurelab.models.networks.settings import Hyperparameters
from featurelab.models.training import train_model

SETTINGS = {"lightgbm": "one_value", "logistic": None}


def generate_xor_examples(row_count, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(2, 6, (row_count, 3)).astype(np.int32)
    logits = 2 * (-1.0) ** (codes[:, 0] + codes[:, 1]) + (codes[:, 2] - 3.5)
    return Examples(
        codes, (rng.random(row_count) < sigmoid(logits)).astype(float), np.ones(row_count)
    )


PROBLEM = Problem(
    [Column(6), Column(6), Column(6, ordered=True)],
    generate_xor_examples(2000, 0),
    generate_xor_examples(800, 1),
)


@pytest.mark.parametrize("name", LEARNERS)
def test_trained_model_restores_best_checkpoint(name):
    model, learning_curve = train_model(
        name, PROBLEM, SETTINGS.get(name, Hyperparameters(0.01)), 0, "cpu"
    )
    valid_examples = PROBLEM.valid
    if LEARNERS[name].is_network:
        model.uses_bfloat16_inference = True  # the precision of the learning curve
    auc = compute_auc(
        valid_examples.labels, model.predict_logits(valid_examples.codes), valid_examples.weights
    )
    assert auc == pytest.approx(max(checkpoint.metric for checkpoint in learning_curve), abs=1e-6)
    assert 0.6 < auc < 0.75 if name == "logistic" else auc > 0.87  # XOR is not additive


def test_seeded_fit_is_deterministic_and_preserves_global_rng_state():
    rng_state = torch.get_rng_state()
    first_curve, second_curve = (
        train_model("dcn", PROBLEM, Hyperparameters(0.1), 7, "cpu")[1] for _ in range(2)
    )
    assert first_curve == second_curve
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["wide_deep", "lightgbm", "logistic"])
def test_training_applies_sample_weights(name):
    def upweight_negatives(examples):
        weights = np.where(examples.labels == 1, 1.0, 9.0)
        return replace(examples, weights=weights / weights.mean())

    problem = replace(
        PROBLEM, train=upweight_negatives(PROBLEM.train), valid=upweight_negatives(PROBLEM.valid)
    )
    model, _ = train_model(name, problem, SETTINGS.get(name, Hyperparameters(0.01)), 0, "cpu")
    probabilities = sigmoid(model.predict_logits(problem.valid.codes))
    assert np.average(probabilities, weights=problem.valid.weights) < 0.25  # 0.1 weighted, 0.5 not


def test_training_raises_on_divergence():
    with pytest.raises(FeaturelabError, match="diverged"):
        train_model("deepfm", PROBLEM, Hyperparameters(0.1, learning_rate=1e30), 0, "cpu")


def test_logistic_matches_scikit_learn():
    examples = PROBLEM.train
    one_hot = sparse.hstack([sparse.csr_array(np.eye(6)[column]) for column in examples.codes.T])
    expected_logits = (
        LogisticRegression(C=0.05, tol=1e-8)
        .fit(one_hot, examples.labels)
        .decision_function(one_hot)
    )
    actual_logits = fit_logistic([Column(6, variance=0.05)] * 3, examples).predict_logits(
        examples.codes
    )
    np.testing.assert_allclose(actual_logits, expected_logits, atol=0.01)


@pytest.mark.parametrize("row_count", [1000, 30_000_000])
def test_neighbour_search_reaches_all_presets_and_wide_l2_range(row_count):
    visited_settings, frontier = set(), {Hyperparameters.from_row_count(row_count)}
    while frontier:
        visited_settings |= frontier
        frontier = {
            neighbour for setting in frontier for neighbour in setting.list_neighbours(row_count)
        } - visited_settings
    assert {1e-6, 0.01, 10} <= {setting.l2 for setting in visited_settings}
    presets = {(setting.learning_rate, setting.init_std) for setting in visited_settings}
    assert len(presets) == (3 if row_count == 1000 else 1)


def test_wide_only_columns_do_not_change_network_initialization():
    def initialize_first_layer(columns):
        with use_seed(0, torch.device("cpu")):
            return Network("deepfm", columns).body.mlp[1].weight

    extended_columns = [*PROBLEM.columns, Column(50, wide_only=True)]
    assert torch.equal(
        initialize_first_layer(PROBLEM.columns), initialize_first_layer(extended_columns)
    )
