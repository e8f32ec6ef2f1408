"""Test MADEX on tabular rows: its detectors, mask sampling and ranking aggregation."""

import itertools
from unittest.mock import ANY

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from featurelab import FeaturelabError, madex
from featurelab.explain.gradient import apply_softplus, compute_mixed_partials
from featurelab.explain.local import DETECTORS
from featurelab.explain.masks import sample_masks
from featurelab.explain.nid import rank_by_nid
from featurelab.explain.ranking import (
    Interaction,
    count_interactions,
    drop_nested_sets,
    rank_interactions,
)
from featurelab.explain.surrogate import Surrogate

ROWS = np.random.default_rng(0).uniform(0.8, 1.2, (4, 10))


def predict_with_interactions(x):
    return x @ np.arange(10) + x[:, 0] * x[:, 1] - 2 * x[:, 4] * x[:, 6] * x[:, 7]


def test_gradient_detector_finds_pairs_within_planted_sets():
    for ranking in madex(
        predict_with_interactions, ROWS, baseline=0, detector="madex_gradient", max_order=2
    ):
        assert {interaction.fields for interaction in ranking[:4]} == {
            (0, 1),
            (4, 6),
            (4, 7),
            (6, 7),
        }


@pytest.mark.parametrize("detector", DETECTORS)
def test_tensor_and_array_inputs_give_same_ranking(detector):
    [tensor_ranking], [array_ranking] = (
        madex(lambda x: x[:, 0] * x[:, 1] + 3 * x[:, 2], rows, baseline=0, detector=detector)
        for rows in (torch.tensor(ROWS[:1]), ROWS[:1])
    )
    assert tensor_ranking[0].fields == array_ranking[0].fields == (0, 1)
    assert tensor_ranking[0].strength == pytest.approx(array_ranking[0].strength, rel=0.1)
    assert tensor_ranking.main_effects[2] == pytest.approx(3 * ROWS[0, 2], rel=0.05)


def test_ranking_fit_is_low_for_non_smooth_model():
    def predict_parity(x):
        return (x > 0).sum(1) % 2 * (x @ np.arange(30) % 1)

    [smooth_ranking] = madex(predict_with_interactions, ROWS[:1], baseline=0)
    [parity_ranking] = madex(predict_parity, np.full((1, 30), 0.37), baseline=0)
    assert parity_ranking.fit < 0.5 < 0.99 < smooth_ranking.fit


@pytest.mark.parametrize("detector", ["madex_nid", "madex_differences"])
def test_planted_sets_rank_highest_for_every_row(detector):
    rankings = madex(predict_with_interactions, ROWS, baseline=np.zeros(10), detector=detector)
    assert len(rankings) == len(ROWS)
    for ranking in rankings:
        assert {(0, 1), (4, 6, 7)} <= {interaction.fields for interaction in ranking[:5]}
        assert ranking == sorted(ranking, key=lambda interaction: -interaction.strength)


@pytest.mark.parametrize("detector", DETECTORS)
def test_additive_model_has_no_interactions(detector):
    def predict_additive(x):
        return np.sin(x).sum(1).astype(np.float32)

    assert madex(predict_additive, ROWS, baseline=0, detector=detector) == [[]] * len(ROWS)


def test_differences_detector_computes_exact_strengths():
    [ranking] = madex(predict_with_interactions, ROWS[:1], baseline=0, detector="madex_differences")
    row = ROWS[0]
    assert [interaction.fields for interaction in ranking] == [(4, 6, 7), (0, 1)]
    expected_strengths = [2 * row[[4, 6, 7]].prod(), row[0] * row[1]]
    assert [interaction.strength for interaction in ranking] == pytest.approx(
        expected_strengths, rel=1e-4
    )


def test_madex_accepts_two_fields():
    assert madex(lambda x: x.prod(1), [[1.0, 2.0]], baseline=0)[0][0].fields == (0, 1)


def test_max_order_limits_interaction_size():
    [ranking] = madex(lambda x: x[:, :5].prod(1), ROWS[:1], baseline=0, max_order=3)
    assert max(len(interaction.fields) for interaction in ranking) == 3


@pytest.mark.parametrize("library", [pd, pl])
def test_madex_preserves_frame_type_and_column_names(library):
    rows = library.DataFrame({"city": ["rome", "oslo"], "age": [30, 40], "rain": [1.0, 2.0]})

    def predict_scores(frame):
        assert isinstance(frame, library.DataFrame)
        has_city = (frame["city"] != "none").to_numpy()
        return has_city * frame["rain"].to_numpy() + frame["age"].to_numpy()

    rankings = madex(predict_scores, rows, baseline={"rain": 0.0, "city": "none", "age": 35.5})
    assert [ranking[0].fields for ranking in rankings] == [("city", "rain")] * 2


@pytest.mark.parametrize(
    ("predict_scores", "options", "message"),
    [
        (lambda x: x, {}, "one score per row"),
        (lambda x: x[:, 0] * np.nan, {}, "NaN"),
        (predict_with_interactions, {"baseline": [0, 0]}, "baseline has 2 values"),
        (predict_with_interactions, {"detector": "shap"}, "detector must be"),
    ],
)
def test_madex_rejects_invalid_arguments(predict_scores, options, message):
    with pytest.raises(FeaturelabError, match=message):
        madex(predict_scores, ROWS, **{"baseline": 0} | options)


def test_masked_field_count_is_uniform():
    masks = sample_masks(60_000, 5, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(masks.sum(1)) / len(masks), 1 / 6, atol=0.01)
    np.testing.assert_allclose(masks.mean(0), 0.5, atol=0.01)


def test_nid_sums_min_weight_times_influence_over_units():
    weights = np.array([[3.0, -2.0, 0.5], [1.0, 4.0, 0.25]])
    assert rank_by_nid(weights, np.array([1.0, -2.0]), 3) == [
        Interaction((0, 1), 2 * 1 + 1 * 2),
        Interaction((0, 1, 2), 0.5 * 1 + 0.25 * 2),
    ]


@pytest.mark.parametrize("order", [2, 3, 4])
def test_mixed_partials_match_autograd(order):
    rng = np.random.default_rng(order)
    layer_parameters = rng.normal(size=(6, 5)), rng.normal(size=6), rng.normal(size=6)
    surrogate = Surrogate(*layer_parameters, np.zeros(5), 1.0)
    weights, biases, output_weights = map(torch.tensor, layer_parameters)
    field_sets = list(itertools.combinations(range(5), order))
    expected_partials = []
    for fields in field_sets:
        mask = torch.ones(5, dtype=torch.float64, requires_grad=True)
        derivative = output_weights @ apply_softplus(weights @ mask + biases)
        for field in fields:
            derivative = torch.autograd.grad(derivative, mask, create_graph=True)[0][field]
        expected_partials.append(derivative.item())
    np.testing.assert_allclose(
        compute_mixed_partials(surrogate, np.array(field_sets)), expected_partials
    )


def test_rank_interactions_drops_set_weaker_than_its_superset():
    ranking = rank_interactions({(0, 1): 3.0, (0, 1, 2): 2.0, (1, 2): 1.0, (2, 3): 0.5})
    assert [interaction.fields for interaction in ranking] == [(0, 1), (0, 1, 2), (2, 3)]


def test_count_interactions_ignores_relatively_weak_interactions():
    rankings = [
        [Interaction(("a", "b"), 9), Interaction(("c", "d"), 0.1)],
        [Interaction(("c", "d"), 4), Interaction(("a", "b"), 1)],
        [],
    ]
    assert count_interactions(rankings) == [
        {"fields": ["a", "b"], "count": 2, "strength": 5},
        {"fields": ["c", "d"], "count": 1, "strength": 4},
    ]


def test_drop_nested_sets_retains_one_of_two_nested_sets():
    strength_by_fields = {(0, 1): 4, (2, 3): 4, (0, 1, 4): 3, (2, 3, 4): 1, (5, 6): 1}
    retained_interactions = drop_nested_sets(
        [Interaction(*entry) for entry in strength_by_fields.items()]
    )
    assert [interaction.fields for interaction in retained_interactions] == [
        (2, 3),
        (0, 1, 4),
        (5, 6),
    ]


def test_batched_differences_use_one_call_per_order_and_match_single_rows():
    rows, batch_sizes = np.random.default_rng(1).uniform(0.5, 1.5, (40, 10)), []
    rows[::3, 4] = 0  # these rows have no triple, so their search stops at a lower order

    def predict_and_record(x):
        batch_sizes.append(len(x))
        return predict_with_interactions(x) + x[:, 4] * x[:, 6] * x[:, 7] * x[:, 8]

    madex_options = {"baseline": 0, "detector": "madex_differences"}
    batch_rankings = madex(predict_and_record, rows, **madex_options)
    assert len(batch_sizes) == 4  # one call per order
    assert batch_sizes[1] == len(rows) * (1 + 10 + 45)
    for row, ranking in zip(rows, batch_rankings, strict=True):
        [expected_ranking] = madex(predict_and_record, row, **madex_options)
        assert ranking == expected_ranking
        assert ranking.main_effects == pytest.approx(expected_ranking.main_effects)


def test_madex_preserves_pandas_categorical_dtype():
    site_column = pd.Categorical(["b", "c"], ["c", "a", "b"])
    rows = pd.DataFrame({"site": site_column, "price": [2.0, 3.0], "age": [1.0, 1.0]}, [7, 3])

    def predict_scores(frame):
        assert frame["site"].dtype == site_column.dtype
        return (frame["site"] != "a") * frame["price"] + frame["age"]

    rankings = madex(predict_scores, rows, baseline=["a", 0.0, 0.0], detector="madex_differences")
    assert count_interactions(rankings)[0] == {
        "fields": ["site", "price"],
        "count": 2,
        "strength": ANY,
    }
