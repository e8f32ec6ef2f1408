"""Test the significance test for a gain across days or groups, using synthetic logits."""

import numpy as np
import pytest

from featurelab.data.targets import Targets
from featurelab.evaluation.cluster_gains import (
    ClusteredRows,
    estimate_gain_across_clusters,
    passes_sign_test,
)


def generate_rows(rng, effects, rows_per_cluster=400):
    """Return `ClusteredRows` with one cluster of `rows_per_cluster` rows per item of `effects`.

    Each item of `effects` is the true coefficient of the added feature in its cluster.
    """
    cluster_ids = np.arange(len(effects)).repeat(rows_per_cluster)
    baseline_logits, feature_values = rng.normal(size=(2, len(cluster_ids)))
    logits = baseline_logits + np.asarray(effects)[cluster_ids] * feature_values
    labels = (rng.logistic(size=len(logits)) < logits).astype(float)
    arm_logits = [baseline_logits], [baseline_logits + 0.1 * feature_values]
    return ClusteredRows(Targets(labels, np.ones(len(labels))), arm_logits, cluster_ids)


def count_passes(mean, scale, held_out_count, training_count, trial_count):
    rng, pass_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        held_out, training_rows = (
            generate_rows(rng, rng.normal(mean, scale, cluster_count))
            for cluster_count in (held_out_count, training_count)
        )
        gain = estimate_gain_across_clusters(held_out, training_rows)
        pass_count += gain.low > 0 or passes_sign_test(held_out)
    return pass_count


@pytest.mark.parametrize(("held_out_count", "training_count"), [(1, 4), (3, 7), (4, 9), (6, 1)])
def test_zero_mean_random_effects_pass_in_at_most_5_percent_of_trials(
    held_out_count, training_count
):
    assert count_passes(0, 1, held_out_count, training_count, 200) <= 10


@pytest.mark.parametrize(("held_out_count", "training_count"), [(1, 4), (2, 5)])
def test_constant_effect_passes_on_few_clusters(held_out_count, training_count):
    assert count_passes(1.5, 0, held_out_count, training_count, 20) >= 18


def test_training_cluster_variance_does_not_reject_consistent_held_out_gain():
    rng = np.random.default_rng(0)
    held_out, training_rows = (generate_rows(rng, effects) for effects in ([0.7] * 4, [-4, 4] * 4))
    assert estimate_gain_across_clusters(held_out, training_rows).low > 0


@pytest.mark.parametrize(
    ("effects", "expected"),
    [([1, 1, 1, 1, 9], True), ([1, 1, 1, 9], False), ([1, 1, 1, 1, 9, -1], False)],
)
def test_sign_test_requires_five_clusters_and_no_loss(effects, expected):
    assert passes_sign_test(generate_rows(np.random.default_rng(0), effects)) == expected
