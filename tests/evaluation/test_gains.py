"""Test gain estimates and their confidence intervals over rows, days and seeds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from featurelab.data.targets import Targets
from featurelab.evaluation.gains import (
    estimate_gain,
    estimate_seed_variance,
    needs_another_seed,
)
from featurelab.evaluation.results import Gain
from featurelab.metrics import sigmoid

RNG = np.random.default_rng(0)
SIGNAL = RNG.normal(size=(2, 3000))
LABELS = (RNG.random(3000) < sigmoid(SIGNAL.sum(0))).astype(float)
WEAK_LOGITS, STRONG_LOGITS = SIGNAL[0], SIGNAL[0] + 0.5 * SIGNAL[1]
TARGETS = Targets(LABELS, np.ones(3000))


def compute_interval_width(gain):
    return gain.high - gain.low


@given(st.integers(0, 10**6))
def test_metrics_match_scikit_learn_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    labels, weights = np.r_[0.0, 1, rng.integers(2, size=40)], rng.uniform(0.1, 5, 42)
    logits = rng.normal(size=42).round(0)
    targets = Targets(labels, weights)
    assert targets.estimate_metric(logits).value == pytest.approx(
        metrics.roc_auc_score(labels, logits, sample_weight=weights)
    )
    assert targets.estimate_loss(logits).value == pytest.approx(
        metrics.log_loss(labels, sigmoid(logits), sample_weight=weights)
    )


def test_identical_arms_have_zero_gain():
    assert estimate_gain(
        TARGETS, [([WEAK_LOGITS, STRONG_LOGITS], [WEAK_LOGITS, STRONG_LOGITS])]
    ) == Gain(value=0, ci=(0, 0))


def test_interval_matches_weighted_bootstrap():
    weights = np.where(LABELS == 1, 1.0, RNG.uniform(1, 10, 3000))
    bootstrap_gains = []
    for row_indices in np.random.default_rng(1).integers(3000, size=(400, 3000)):
        targets = Targets(LABELS[row_indices], weights[row_indices])
        bootstrap_gains.append(
            targets.estimate_metric(STRONG_LOGITS[row_indices]).value
            - targets.estimate_metric(WEAK_LOGITS[row_indices]).value
        )
    gain = estimate_gain(Targets(LABELS, weights), [([WEAK_LOGITS], [STRONG_LOGITS])])
    assert compute_interval_width(gain) == pytest.approx(
        2 * 1.96 * np.std(bootstrap_gains), rel=0.1
    )


def test_seed_variance_widens_interval():
    low_variance_gain = estimate_gain(TARGETS, [([WEAK_LOGITS] * 3, [STRONG_LOGITS] * 3)])
    high_variance_gain = estimate_gain(
        TARGETS, [([WEAK_LOGITS] * 3, [STRONG_LOGITS, WEAK_LOGITS, SIGNAL.sum(0)])]
    )
    assert high_variance_gain.low < 0 < low_variance_gain.low


def test_duplicating_rows_within_days_preserves_interval_width():
    day_indices = np.arange(3000) % 300
    original_gain = estimate_gain(
        Targets(LABELS, np.ones(3000), day_indices), [([WEAK_LOGITS], [STRONG_LOGITS])]
    )
    duplicated_targets = Targets(np.tile(LABELS, 4), np.ones(12_000), np.tile(day_indices, 4))
    gain = estimate_gain(
        duplicated_targets, [([np.tile(WEAK_LOGITS, 4)], [np.tile(STRONG_LOGITS, 4)])]
    )
    assert compute_interval_width(gain) == pytest.approx(
        compute_interval_width(original_gain), rel=0.1
    )


def test_interval_has_nominal_coverage_with_four_days():
    rng, day_indices = np.random.default_rng(0), np.arange(3000) % 4
    coverage_flags = []
    for _ in range(200):
        # The day effects have mean zero, so both scores have the same expected AUC.
        day_effects = rng.normal(0, 0.4, 4)[day_indices]
        labels = rng.random(3000) < sigmoid(
            (1 + day_effects) * SIGNAL[0] + (1 - day_effects) * SIGNAL[1]
        )
        targets = Targets(labels * 1.0, np.ones(3000), day_indices)
        gain = estimate_gain(targets, [([SIGNAL[0]], [SIGNAL[1]])])
        coverage_flags.append(gain.low <= 0 <= gain.high)
    assert (targets.cluster_unit, targets.undersampled_cluster_unit) == ("days", None)
    assert np.mean(coverage_flags) > 0.92


def test_two_days_are_reported_as_undersampled():
    day_indices = np.arange(3000) % 4 // 2
    assert Targets(LABELS, np.ones(3000), day_indices).undersampled_cluster_unit == "days"


def simulate_model_pairs(rng, seed_noise, seed_count=1):
    """Return `(baseline, crossed)` for five models, each with `seed_count` arrays of logits."""

    def simulate_fits(signal):
        return [
            signal + rng.normal(0.4, seed_noise) * rng.normal(size=3000) for _ in range(seed_count)
        ]

    return [(simulate_fits(WEAK_LOGITS), simulate_fits(STRONG_LOGITS)) for _ in range(5)]


def test_seed_variance_is_estimated_from_five_models_with_one_seed():
    rng = np.random.default_rng(0)
    simulated_runs = [simulate_model_pairs(rng, 0.4) for _ in range(60)]
    gains = [
        estimate_gain(TARGETS, [model_pair]).value
        for model_pairs in simulated_runs
        for model_pair in model_pairs
    ]
    variance_estimates = [
        estimate_seed_variance(TARGETS, model_pairs).variance for model_pairs in simulated_runs
    ]
    assert np.mean(variance_estimates) == pytest.approx(np.var(gains), rel=0.2)
    assert estimate_seed_variance(TARGETS, simulate_model_pairs(rng, 0.4)[:2]) is None


def test_needs_another_seed_only_if_it_narrows_interval():
    rng = np.random.default_rng(0)
    assert not needs_another_seed(TARGETS, simulate_model_pairs(rng, 0))
    assert needs_another_seed(TARGETS, simulate_model_pairs(rng, 2))
    assert needs_another_seed(TARGETS, simulate_model_pairs(rng, 0)[:1])  # the variance is unknown
    assert not needs_another_seed(TARGETS, simulate_model_pairs(rng, 0, seed_count=2)[:1])
