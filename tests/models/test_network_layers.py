"""Test the outputs and gradients of the optimized layers against their published equations."""

import itertools

import pytest
import torch

from featurelab.models.inputs import Column, build_smooth_basis
from featurelab.models.networks import autoint, xdeepfm
from featurelab.models.networks.dcn import CrossNetwork
from featurelab.models.networks.deepfm import sum_pairwise_products
from featurelab.models.networks.embedding import Embedding
from featurelab.models.networks.mlp import _Dropout
from featurelab.spec.codes import MASKED

FIELD_COUNT, EMBEDDING_DIM = 5, 4


@pytest.fixture
def embeddings():
    torch.manual_seed(0)
    return torch.randn(40, FIELD_COUNT, EMBEDDING_DIM, dtype=torch.float64, requires_grad=True)


def assert_outputs_and_gradients_close(actual, expected, *inputs):
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(outputs, inputs, output_gradient) for outputs in (actual, expected))
    )


def test_factorisation_machine_matches_sum_over_pairs(embeddings):
    embedding_pairs = itertools.combinations(embeddings.unbind(1), 2)
    assert_outputs_and_gradients_close(
        sum_pairwise_products(embeddings),
        sum(
            (left_embedding * right_embedding).sum(1)
            for left_embedding, right_embedding in embedding_pairs
        ),
        embeddings,
    )


def test_cross_network_matches_outer_product_formula(embeddings):
    network = CrossNetwork(FIELD_COUNT * EMBEDDING_DIM).double()
    torch.nn.init.normal_(network.biases)
    *weights, output_weights = network.weights.weight
    x = x0 = embeddings.flatten(1)
    for weight, bias in zip(weights, network.biases, strict=True):
        x = (x0[:, :, None] * x[:, None, :]) @ weight + bias + x
    assert_outputs_and_gradients_close(
        network(embeddings.flatten(1)), x @ output_weights, embeddings, *network.parameters()
    )


def test_compressed_interaction_network_matches_einsum_formula(embeddings, monkeypatch):
    monkeypatch.setattr(xdeepfm, "CPU_CHUNK", 1)  # several chunks, with a partial last chunk
    cin = xdeepfm.CIN(FIELD_COUNT).double()
    first_weights = torch.zeros(xdeepfm.FEATURE_MAPS, FIELD_COUNT, FIELD_COUNT, dtype=torch.float64)
    first_weights[:, cin.pairs[0], cin.pairs[1]] = cin.first.weight
    second_weights = cin.second.weight.view(xdeepfm.FEATURE_MAPS, xdeepfm.FEATURE_MAPS, FIELD_COUNT)
    feature_maps, pooled_maps = embeddings, []
    for weight in (first_weights, second_weights):
        feature_maps = torch.einsum("hij,bid,bjd->bhd", weight, feature_maps, embeddings)
        pooled_maps.append(feature_maps.sum(2))
    expected_outputs = cin.output(torch.cat(pooled_maps, 1)).squeeze(1)
    assert_outputs_and_gradients_close(
        cin(embeddings), expected_outputs, embeddings, *cin.parameters()
    )


def test_interacting_layer_matches_per_head_attention(embeddings):
    layer = autoint.InteractingLayer(EMBEDDING_DIM).double()
    head_outputs = []
    projection_weights = layer.projections.weight.view(4, autoint.HEAD_COUNT, -1, EMBEDDING_DIM)
    for query_weights, key_weights, value_weights, residual_weights in projection_weights.unbind(1):
        similarity = torch.einsum(
            "bmd,hd,bke,he->bmk", embeddings, query_weights, embeddings, key_weights
        ).exp()
        attention = similarity / similarity.sum(2, keepdim=True)
        head_outputs.append(
            attention @ (embeddings @ value_weights.T) + embeddings @ residual_weights.T
        )
    padded_embeddings = torch.cat([embeddings, torch.ones(40, 1, EMBEDDING_DIM)], 1)
    actual_outputs = layer(
        padded_embeddings, torch.tensor([0.0] * FIELD_COUNT + [-torch.inf]).double()
    )[:, :FIELD_COUNT]
    assert_outputs_and_gradients_close(
        actual_outputs, torch.cat(head_outputs, 2).relu(), embeddings, *layer.parameters()
    )


def test_chunked_autoint_matches_unchunked(embeddings, monkeypatch):
    network = autoint.AutoInt(FIELD_COUNT, EMBEDDING_DIM).double().eval()
    expected_outputs = network(embeddings)
    monkeypatch.setattr(autoint, "CPU_CHUNK", 1)
    assert_outputs_and_gradients_close(network(embeddings), expected_outputs, embeddings)


def test_shared_embedding_table_matches_per_column_tables():
    columns = [Column(3), Column(7, ordered=True), Column(4), Column(5, ordered=True)]
    embedding = Embedding(columns, EMBEDDING_DIM).eval()
    torch.nn.init.normal_(embedding.smooth)
    embedding_tables = list(embedding.table.split([column.size for column in columns]))
    for column_index, smooth_weights in zip((1, 3), embedding.smooth, strict=True):
        embedding_tables[column_index] = (
            embedding_tables[column_index]
            + torch.tensor(build_smooth_basis(columns[column_index])) @ smooth_weights
        )
    codes = torch.tensor([[2, 6, 0, 4], [0, 1, 3, 2]])
    expected_embeddings = torch.stack(
        [table[column] for table, column in zip(embedding_tables, codes.T, strict=True)], 1
    )
    torch.testing.assert_close(embedding(codes), expected_embeddings)
    assert not embedding(torch.full((1, 4), MASKED)).any()


def test_dropout_has_rate_one_quarter_and_preserves_mean():
    torch.manual_seed(0)
    outputs = _Dropout()(torch.ones(20_000, 16))
    assert (outputs == 0).float().mean(0).sub(0.25).abs().max() < 0.015
    assert outputs.mean().item() == pytest.approx(1, abs=0.01)
