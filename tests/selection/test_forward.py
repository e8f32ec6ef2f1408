"""Test the forward-selection loop and its acceptance policy with both static-feature evaluators."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from searches import create_evaluator, get_column_names, select_features
from support import compute_true_logits, generate_click_log

from featurelab.data.targets import Targets
from featurelab.features.family import create_family
from featurelab.metrics import sigmoid
from featurelab.selection.forward import Selection, count_confirmed_features, select_forward
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import FeatureDefinition, Proposal, select_strongest

PLANTED = [("site", "ad"), ("p", "q")]


@pytest.fixture(scope="module", params=[False, True], ids=["cross-fit", "holdout"])
def evaluator(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    return create_evaluator(
        generate_click_log(8000, PLANTED), directory, request.param
    ).add_main_effects()


def run_forward_selection(evaluator, policy, budget=5):
    column_sets = [("r", "ad"), *PLANTED]
    proposals = [
        Proposal(tuple(map(evaluator.space.dataset.feature_names.index, column_names)))
        for column_names in column_sets
    ]
    return select_forward([create_family("id")], proposals, Selection(evaluator), policy, budget)


def test_gains_sum_to_the_decrease_in_loss(evaluator):
    selection = run_forward_selection(evaluator, AcceptancePolicy())
    assert set(get_column_names(evaluator, selection.features)) == set(PLANTED)
    total_gain = sum(feature.gain for feature in selection.features)
    assert total_gain == pytest.approx(evaluator.loss - selection.evaluator.loss)


def test_budget_limits_feature_count(evaluator):
    assert len(run_forward_selection(evaluator, AcceptancePolicy(), budget=1).features) == 1


@pytest.mark.parametrize(
    "overrides", [{"false_rate": -1}, {"min_validation_z": 99}, {"min_z": 999}]
)
def test_strict_policy_selects_nothing_but_records_a_trial(evaluator, overrides):
    selection = run_forward_selection(evaluator, replace(AcceptancePolicy(), **overrides))
    assert selection.trials and not selection.features


def test_trailing_feature_with_negligible_gain_is_pruned():
    rng, targets = np.random.default_rng(0), Targets(np.zeros(1000), np.ones(1000))
    noise = rng.normal(size=(2, 1000))
    loss_reductions = 0.1 * (noise - noise.mean(1, keepdims=True)) + [[0.5], [0.001]]
    losses = [np.ones(1000), 1 - loss_reductions[0], 1 - loss_reductions.sum(0)]
    assert count_confirmed_features(targets, losses, AcceptancePolicy()) == 1
    assert count_confirmed_features(targets, losses, AcceptancePolicy(negligible_fraction=0)) == 2


def test_top_k_keeps_required_features_before_higher_gains():
    weak_feature, medium_feature, strong_feature = (
        FeatureDefinition("id", (feature_index,), (feature_index,), gain=feature_index)
        for feature_index in range(3)
    )
    required_feature = replace(weak_feature, is_required=True)
    assert select_strongest([required_feature, medium_feature, strong_feature], 2) == [
        strong_feature,
        required_feature,
    ]


@pytest.mark.parametrize("is_long", [False, True])
def test_search_selects_triple_count_and_list_features(tmp_path, is_long):
    rng, table = np.random.default_rng(0), generate_click_log(24_000)
    shop_popularity = rng.lognormal(size=8000)
    shop_ids = rng.choice(8000, len(table), p=shop_popularity / shop_popularity.sum())
    tag_codes, slot_codes = rng.integers(20, size=(len(table), 3)), rng.integers(4, size=len(table))
    logits = (
        compute_true_logits(table, [("p", "q", "r")], 0.6) + np.log(shop_popularity)[shop_ids] - 1
    )
    logits += rng.normal(0, 1.5, (20, 4))[tag_codes, slot_codes[:, None]].mean(1)
    table = table.with_columns(
        shop_id=shop_ids,
        slot_id=slot_codes,
        tags=pl.Series([[f"tag{tag_code}" for tag_code in row_tags] for row_tags in tag_codes]),
        y=rng.random(len(table)) < sigmoid(logits),
    )
    evaluator = create_evaluator(table, tmp_path, is_long)
    features = select_features(evaluator)
    selected_pairs = zip(
        get_column_names(evaluator, features), (feature.family for feature in features), strict=True
    )
    assert set(selected_pairs) == {
        (("p", "q", "r"), "id"),
        (("shop_id",), "count"),
        (("tags", "slot_id"), "list"),
    }
