"""Test `find_interactions`, the SIAN estimators, the table encoder and mimic learning."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from support import generate_click_log, get_field_sets, run_quick_pipeline, write_table

from featurelab import FeaturelabError, find_interactions, mimic, pictures
from featurelab.estimators import SIANClassifier, SIANRegressor
from featurelab.estimators.columns import select_representative_values
from featurelab.estimators.encoding import TableEncoder, Target
from featurelab.estimators.neural.subnets import Subnets
from featurelab.explain.nid import compute_pairwise_nid
from featurelab.io.storage import read_json

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (3000, 7))
Y = (
    2 * X[:, 0] * X[:, 1]
    + 4 * X[:, 2:5].prod(1)
    + np.sin(3 * X[:, 5])
    + 0.1 * RNG.normal(size=3000)
)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("nid", {"main_effects": False}),
        ("nid", {"main_effects": True}),
        ("differences", {}),
        ("sian", {"bags": 1}),
        ("sian", {"bags": 1, "selection": "layerwise"}),
    ],
)
def test_find_interactions_detects_pair_and_pure_triple(method, options):
    ranking = find_interactions(X, Y, method, **options)
    assert {(0, 1), (2, 3, 4)} <= {interaction.fields for interaction in ranking[:5]}
    assert all({5, 6}.isdisjoint(interaction.fields) for interaction in ranking[:2])
    assert ranking.fit > 0.9


def test_cutoff_equals_true_pair_count():
    y = 2 * X[:, 0] * X[:, 1] + X[:, 2] * X[:, 3] + X[:, 4] + 0.2 * RNG.normal(size=3000)
    ranking = find_interactions(X, y, "differences", max_order=2, cutoff=True)
    assert [interaction.fields for interaction in ranking[: ranking.cutoff]] == [(0, 1), (2, 3)]
    assert len(ranking) == 21


@pytest.mark.parametrize(("method", "library"), [("nid", pd), ("differences", pl)])
def test_find_interactions_handles_multiclass_target_and_missing_values(method, library):
    table = generate_click_log(3000).drop("user", "y")
    class_index = table["site"].str.slice(4).cast(int) + (table["price"] > 0)
    y = np.array(["red", "green", "blue"])[class_index % 3]
    table = table.with_columns(price=pl.when(pl.int_range(3000) % 20 > 0).then("price"))
    ranking = find_interactions(
        table.to_pandas() if library is pd else table, y, method, max_order=2
    )
    assert ranking[0].fields == ("site", "price")
    assert pictures.heat_map(ranking).axes[0].images[0].get_array().shape == (6, 6)


def test_sian_detects_and_plots_xor_among_noise_features():
    features = np.c_[X[:, :2], RNG.normal(size=(3000, 60))]
    y = (features[:, 0] > 0.2) ^ (features[:, 1] > 0.2)
    model = SIANClassifier(max_order=2, bags=1).fit(features[:2000], y[:2000])
    assert model.interactions_[0].fields == (0, 1)
    assert model.score(features[2000:], y[2000:]) > 0.95
    assert {axes.get_xlabel() + axes.get_ylabel() for axes in model.plot(1).axes} == {"01", ""}


def test_additive_sian_recovers_shape_function_in_target_units():
    model = SIANRegressor(max_order=1, bags=1).fit(X, 100 + 10 * np.sin(3 * X[:, 5]))
    [grid], shape_values = model.shape(5)
    expected_shape_values = 10 * np.sin(3 * grid)
    np.testing.assert_allclose(
        shape_values, expected_shape_values - expected_shape_values.mean(), atol=0.5
    )
    assert model.interactions_ == []


def generate_price_features():
    """Return integer prices, a feature matrix with the prices in column 0, and target noise."""
    prices = np.random.default_rng(1).integers(100, size=3000)
    return prices, np.c_[prices, X[:, 0]], X[:, 1] / 2


def test_encoder_adds_no_spike_column_for_smooth_effect():
    prices, features, noise = generate_price_features()
    table = TableEncoder(spikes=True).fit(features, Target(np.sin(prices / 30) + noise, "auto"))
    assert table.feature_by_column.tolist() == [0, 1]


def test_sian_fits_spikes_at_single_values():
    prices, features, noise = generate_price_features()
    y = prices / 50 + (prices % 10 == 9) + noise
    model = SIANRegressor(max_order=1, bags=1).fit(features[:2000], y[:2000])
    assert model.score(features[2000:], y[2000:]) > 0.8


def test_representative_values_cover_nonzero_values_of_sparse_column():
    grid = select_representative_values(np.r_[np.zeros(5000), np.arange(1.0, 100)])
    assert grid[0] == 0 and len(grid) > 12


@pytest.mark.parametrize("block_size", [1, 2, 8])
def test_block_subnets_match_loop_over_subnets(block_size):
    feature_by_column = np.array([0, 1, 1, 2])
    feature_sets = [(0,), (1,), (0, 2), (0, 1, 2), (2,)]
    network = Subnets(feature_sets, feature_by_column, (5, 3), 2, block_size)
    input_batch = torch.randn(9, 4)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    expected_outputs = network.bias
    for subnet_index, fields in enumerate(feature_sets):
        input_weights, hidden_weights, output_weights = (
            layer_weights[subnet_index] for layer_weights in network.weights
        )
        subnet_inputs = input_batch[:, np.isin(feature_by_column, fields)]
        input_count = subnet_inputs.shape[1]
        input_bias = input_weights[:, input_count:].sum(1)
        activations = (subnet_inputs @ input_weights[:, :input_count].T + input_bias).relu()
        activations = (activations @ hidden_weights.T + network.biases[0][subnet_index].T).relu()
        expected_outputs = expected_outputs + activations @ output_weights.T
    torch.testing.assert_close(network(input_batch), expected_outputs, atol=1e-4, rtol=1e-4)


def test_pairwise_nid_sums_over_all_units():
    strengths = compute_pairwise_nid(
        np.array([[3.0, -2.0, 0.5], [1.0, 4.0, 0.25]]), np.array([1.0, -2.0])
    )
    assert strengths == {(0, 1): 4, (0, 2): 1, (1, 2): 1}


def test_encoder_maps_degenerate_columns_to_finite_values():
    row_indices = np.arange(40)
    columns = {
        "constant": 0.1,
        "empty": np.nan,
        "id": row_indices.astype(str),
        "flag": row_indices > 9,
    }
    frame = pd.DataFrame(columns | {"tail": np.where(row_indices == 3, np.inf, 2.0**row_indices)})
    encoder = TableEncoder()
    table = encoder.fit(frame, Target(row_indices % 2, "auto"))
    feature_variances = np.bincount(table.feature_by_column, table.x.var(0))
    np.testing.assert_allclose(feature_variances, [0, 0, 1, 1, 1], atol=1e-5)
    assert np.isfinite(encoder.transform(frame.assign(id="new", tail=np.nan, constant=5))).all()


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y[1:], {}, "but y has"),
        (X[:, :1], Y, {}, "a minimum of 2"),
        (X, np.ones(3000), {}, "at least 2 distinct values"),
        (X, np.where(Y > 0, Y, np.nan), {}, "no missing value"),
        (X, Y, {"method": "anova"}, "method must be"),
        (X, Y, {"rounds": 3}, "nid has no option 'rounds'"),
        (X, Y, {"categorical": ["a"]}, "no column 'a'"),
    ],
)
def test_find_interactions_rejects_invalid_arguments(x, y, options, message):
    with pytest.raises(FeaturelabError, match=message):
        find_interactions(x, y, **options)


def test_mimic_recovers_importances_partial_dependence_and_splits():
    def predict_scores(rows):
        return 3 * (rows["site"] == "site2").cast(int) + rows["price"].clip(0)

    surrogate = mimic(predict_scores, generate_click_log(3000).drop("y"))
    assert surrogate.fidelity > 0.98
    assert list(surrogate.importances)[:2] == ["site", "price"]
    prices, partial_dependence = surrogate.compute_partial_dependence("price")
    np.testing.assert_allclose(
        partial_dependence - partial_dependence[0], prices.clip(0), rtol=0.1, atol=0.05
    )
    assert surrogate.best_tree().startswith("site is site2\n    price")


def test_mimic_reports_low_fidelity_for_random_scores():
    table = generate_click_log(3000).drop("y")
    assert mimic(lambda _: RNG.normal(size=3000), table).fidelity < 0.05


@pytest.mark.parametrize("detector", ["differences", "reluctant_lasso"])
def test_pipeline_uses_data_detector_without_source_model(tmp_path, detector):
    data_path = write_table(generate_click_log(3000, [("p", "q")]), tmp_path)
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", detector=detector, encoding="id", name=detector
    )
    assert get_field_sets(run_results["crosses"]) == {frozenset("pq")}
    assert detector in run_results["crosses"][0]["proposed_by"]
    assert read_json(tmp_path / "out" / "interactions.json")[0]["fields"] == ["p", "q"]
    assert "source" not in run_results["seconds"]
