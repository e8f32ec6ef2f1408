"""Test network training at scale: lazy Adam updates, disk-backed codes and mixed precision."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from featurelab.catalog import NETWORKS
from featurelab.metrics import sigmoid
from featurelab.models import inputs
from featurelab.models.inputs import Column, Examples, Problem
from featurelab.models.networks import batches, embedding, network
from featurelab.models.networks.embedding import Embedding
from featurelab.models.networks.lazy import LazyAdam
from featurelab.models.networks.settings import Hyperparameters
from featurelab.models.networks.trainer import train_network

CPU = torch.device("cpu")


def generate_user_examples(row_count, seed):
    """Return examples whose label depends only on column 0, the user id."""
    rng = np.random.default_rng(seed)
    codes = rng.integers([2, 2], [200, 6], (row_count, 2)).astype(np.int32)
    labels = rng.random(row_count) < sigmoid(2 * np.sin(codes[:, 0]))
    return Examples(codes, labels.astype(float), np.ones(row_count))


PROBLEM = Problem(
    [Column(200), Column(6, ordered=True)],
    generate_user_examples(6000, 0),
    generate_user_examples(2000, 1),
)


@dataclass
class DiskBackedCodes:
    """A stub of the `Codes` protocol that is not an ndarray, so that it is read in blocks."""

    array: np.ndarray

    @property
    def shape(self):
        return self.array.shape

    def __getitem__(self, rows):
        return self.array[rows]


@pytest.fixture
def sparse_embeddings(monkeypatch):
    monkeypatch.setattr(embedding, "MAX_DENSE_VALUES", 0)
    monkeypatch.setattr(embedding, "MAX_DENSE_CODES", 3)


def compute_best_auc(name, problem=PROBLEM):
    return max(
        checkpoint.metric
        for checkpoint in train_network(name, problem, Hyperparameters(0.01), 0, CPU, epochs=3)[1]
    )


def test_rare_codes_use_separate_embedding_table(sparse_embeddings):
    embedding = Embedding([Column(5), Column(2), Column(6)], 4, sparse=True).eval()
    torch.nn.init.normal_(embedding.rare)
    embedding_vectors = embedding(torch.tensor([[4, 1, 2], [0, -1, 3]]))
    expected_vectors = [
        embedding.rare[1],
        embedding.table[4],
        embedding.table[7],
        embedding.table[0],
        torch.zeros(4),
    ]
    torch.testing.assert_close(
        embedding_vectors.flatten(0, 1), torch.stack([*expected_vectors, embedding.rare[2]])
    )


def test_deferred_updates_match_eager_updates():
    def train_weights(is_eager):
        torch.manual_seed(0)
        weights, averaged_weights = torch.zeros(50, 4, requires_grad=True), torch.zeros(50, 4)
        optimiser = LazyAdam(weights, averaged_weights, 0.01, 0.01)
        for _ in range(200):
            row_indices = torch.randint(50, (5,))
            if is_eager:
                optimiser.apply_all_pending_updates()
            else:
                optimiser.apply_pending_updates(row_indices)
            residuals = (
                torch.nn.functional.embedding(row_indices, weights, sparse=True)
                - row_indices[:, None] / 50
            )
            (residuals.square().sum() / 20).backward()
            optimiser.step(0.01)
        optimiser.apply_all_pending_updates()
        return weights.detach(), averaged_weights

    for deferred_weights, eager_weights in zip(
        train_weights(False), train_weights(True), strict=True
    ):
        assert eager_weights.mean() > 0.1
        torch.testing.assert_close(deferred_weights, eager_weights, rtol=0.05, atol=1e-4)


def test_lazy_adam_converges_to_ridge_solution():
    weights, averaged_weights = torch.zeros(2, 1, requires_grad=True), torch.zeros(2, 1)
    optimiser = LazyAdam(weights, averaged_weights, 0.1, 0.01)
    for step in range(3000):  # row 1 is in one batch of ten
        row_indices = torch.tensor([int(step % 10 == 0)])
        optimiser.apply_pending_updates(row_indices)
        (torch.nn.functional.embedding(row_indices, weights, sparse=True) - 1).square().div(
            2
        ).backward()
        optimiser.step(1 / 500)
    optimiser.apply_all_pending_updates()
    ridge_solution = [frequency / (frequency + 0.1) for frequency in (0.9, 0.1)]
    assert averaged_weights.flatten().tolist() == pytest.approx(ridge_solution, rel=0.05)


@pytest.mark.parametrize("name", ["dcn", "wide_deep"])
def test_sparse_embeddings_reach_auc_of_dense_embeddings(name, request):
    dense_auc = compute_best_auc(name)
    request.getfixturevalue("sparse_embeddings")
    assert 0.75 < dense_auc < compute_best_auc(name) + 0.01


def test_disk_backed_batches_are_shuffled_and_cover_each_row_once(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BLOCK_VALUES", 100)
    monkeypatch.setattr(batches, "SHUFFLE_BUFFER_BLOCKS", 4)
    row_ids = np.arange(1200)
    examples = Examples(DiskBackedCodes(row_ids[:, None]), row_ids * 2.0, row_ids * 3.0)
    epoch_batches = list(itertools.islice(batches.generate_batches(examples, 50, CPU), 24))
    codes, labels, weights = (
        torch.cat(tensors).flatten() for tensors in zip(*epoch_batches, strict=True)
    )
    assert sorted(codes.tolist()) == row_ids.tolist()
    assert (labels == 2 * codes).all() and (weights == 3 * codes).all()
    assert all(len((batch[0] // 100).unique()) == 4 for batch in epoch_batches)


def test_network_trains_from_disk_backed_codes(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BLOCK_VALUES", 700)
    train_examples, valid_examples = (
        replace(examples, codes=DiskBackedCodes(examples.codes))
        for examples in (PROBLEM.train, PROBLEM.valid)
    )
    assert (
        compute_best_auc("deepfm", replace(PROBLEM, train=train_examples, valid=valid_examples))
        > 0.75
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_bfloat16_gradients_approximate_float32_gradients(name, monkeypatch):
    def compute_gradients(use_bfloat16):
        monkeypatch.setattr(network, "has_bfloat16", lambda _: use_bfloat16)
        torch.manual_seed(0)
        model = network.Network(name, PROBLEM.columns)
        torch.nn.init.normal_(model.embedding.table, std=0.3)
        logits = model(torch.tensor(PROBLEM.train.codes[:64]).long())
        assert logits.dtype == torch.float32
        logits.sin().sum().backward()
        return model.embedding.table.grad

    expected_gradients, actual_gradients = compute_gradients(False), compute_gradients(True)
    assert 0 < (expected_gradients - actual_gradients).norm() < 0.2 * expected_gradients.norm()


@pytest.mark.parametrize("name", NETWORKS)
def test_forward_and_backward_pass_need_no_host_synchronization(name):
    """Use meta tensors, which have no data and raise on a host read or a CPU tensor operand."""
    model = network.Network(name, PROBLEM.columns).to("meta")
    model(torch.zeros(8, 2, dtype=torch.long, device="meta")).sum().backward()
    assert model.embedding.table.grad.is_meta
