"""Test CUDA results against CPU results. These tests require only torch and NumPy."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from featurelab import madex
from featurelab.catalog import NETWORKS
from featurelab.estimators.neural.cutoff import find_cutoff
from featurelab.estimators.neural.mlp_detectors import (
    rank_by_mixed_differences,
    rank_by_mlp_weights,
)
from featurelab.estimators.neural.sian import InteractionSelector, fit_additive_network
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.local import DETECTORS
from featurelab.metrics import sigmoid
from featurelab.models.bags import Bags
from featurelab.models.devices import use_seed
from featurelab.models.inputs import Column, Examples, Problem
from featurelab.models.networks import mlp, network
from featurelab.models.networks.batches import generate_batches
from featurelab.models.networks.optimiser import Optimiser
from featurelab.models.networks.settings import Hyperparameters
from featurelab.models.networks.trainer import train_network

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
parametrize_networks = pytest.mark.parametrize("name", NETWORKS)
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def generate_xor_examples(row_count, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(2, [6, 6, 6, 30], (row_count, 4)).astype(np.int32)
    logits = 2 * (-1.0) ** (codes[:, 0] + codes[:, 1]) + codes[:, 2] - 3.5 + np.sin(codes[:, 3])
    return Examples(
        codes, (rng.random(row_count) < sigmoid(logits)).astype(float), np.ones(row_count)
    )


BAGS = Bags(np.array([0, 0, 1, 2, 3, 2]), np.array([2, 2, 3, 2, 3, 4, 4, 5]), 5, 5)
COLUMNS = [Column(6), Column(6, bags=BAGS), Column(6, ordered=True), Column(30, wide_only=True)]
PROBLEM = Problem(COLUMNS, generate_xor_examples(4000, 0), generate_xor_examples(2000, 1))


def compute_best_auc(name, device):
    return max(
        checkpoint.metric
        for checkpoint in train_network(name, PROBLEM, Hyperparameters(0.01), 0, device)[1]
    )


@parametrize_networks
def test_gpu_training_matches_cpu_auc(name):
    assert (
        0.87 < compute_best_auc(name, GPU) == pytest.approx(compute_best_auc(name, CPU), abs=0.01)
    )


@parametrize_networks
def test_gpu_and_cpu_logits_match_for_same_weights(name):
    model, _ = train_network(name, PROBLEM, Hyperparameters(0.01), 0, GPU, epochs=3)
    codes = PROBLEM.valid.codes
    cpu_model = copy.deepcopy(model).cpu()
    np.testing.assert_allclose(
        model.predict_logits(codes), cpu_model.predict_logits(codes), atol=1e-4
    )


@parametrize_networks
def test_cuda_graph_steps_match_eager_steps_across_rate_decay(name, monkeypatch):
    monkeypatch.setattr(network, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(mlp._Dropout, "forward", lambda _, x: x)

    def train_and_predict(use_cuda_graph):
        with use_seed(0, GPU):
            optimiser = Optimiser(name, PROBLEM, Hyperparameters(0.01), 1, GPU)
            batches = generate_batches(PROBLEM.train, 256, GPU)
            optimiser.graph_runner = optimiser.graph_runner if use_cuda_graph else None
            for _ in range(2):
                for batch in itertools.islice(batches, 8):
                    optimiser.step(*batch)
                optimiser.restart_with_decayed_rate(
                    copy.deepcopy(optimiser.get_averaged_network().state_dict())
                )
        return optimiser.get_averaged_network().predict_logits(PROBLEM.valid.codes)

    eager_logits = train_and_predict(False)
    assert np.abs(train_and_predict(True) - eager_logits).mean() < 0.02 * eager_logits.std()


def test_cuda_graph_replay_resamples_dropout_mask():
    optimiser = Optimiser("deepfm", PROBLEM, Hyperparameters(0.01), 10, GPU)
    batch, hook_masks, step_masks = next(generate_batches(PROBLEM.train, 64, GPU)), [], []
    optimiser.network.body.mlp[4].register_forward_hook(
        lambda _, x, y: hook_masks.append(y / x[0] > 0)
    )
    for _ in range(6):
        optimiser.step(*batch)
        step_masks.append(hook_masks[-1].clone())
    assert len(hook_masks) < 6
    assert (step_masks[-1] != step_masks[-2]).float().mean() > 0.1


@parametrize_networks
def test_training_step_needs_no_host_synchronization(name):
    optimiser = Optimiser(name, PROBLEM, Hyperparameters(0.01), 10, GPU)
    batches = generate_batches(PROBLEM.train, 64, GPU)
    for batch in itertools.islice(batches, 5):
        optimiser.step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in itertools.islice(batches, 5):
            optimiser.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimiser.step_count == 10


def test_threads_train_and_predict_concurrently():
    def train_and_predict(name):
        model, learning_curve = train_network(name, PROBLEM, Hyperparameters(0.01), 0, GPU)
        for _ in range(100):
            model.predict_logits(PROBLEM.valid.codes)
        return max(checkpoint.metric for checkpoint in learning_curve)

    with ThreadPoolExecutor(3) as executor:
        assert min(executor.map(train_and_predict, NETWORKS)) > 0.87


def test_training_releases_gpu_memory():
    allocated_bytes = []
    for _ in range(3):
        train_network("xdeepfm", PROBLEM, Hyperparameters(0.01), 0, GPU, epochs=1)
        allocated_bytes.append(torch.cuda.memory_allocated())
    assert allocated_bytes[-1] - allocated_bytes[0] < 1_000_000


@pytest.mark.parametrize("detector", DETECTORS)
def test_madex_keeps_tensors_on_device_and_matches_cpu_ranking(detector):
    def explain_rows(device):
        def predict_scores(x):
            assert x.device.type == device
            return x[:, 0] * x[:, 1] + 3 * x[:, 2]

        input_rows = torch.linspace(0.8, 1.2, 40, device=device).view(4, 10)
        return madex(predict_scores, input_rows, baseline=0, detector=detector, device=device)

    for gpu_ranking, cpu_ranking in zip(explain_rows("cuda"), explain_rows("cpu"), strict=True):
        assert gpu_ranking[0].fields == cpu_ranking[0].fields == (0, 1)
        assert gpu_ranking[0].strength == pytest.approx(cpu_ranking[0].strength, rel=0.1)
        assert gpu_ranking.main_effects[2] == pytest.approx(cpu_ranking.main_effects[2], rel=1e-4)


def test_differences_synchronization_count_is_independent_of_row_count():
    def count_synchronizations(row_count):
        input_rows = torch.rand(row_count, 10, device=GPU) + 1
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as warning_records:
                madex(
                    lambda x: x[:, :4].prod(1), input_rows, baseline=0, detector="madex_differences"
                )
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(warning_records)

    assert count_synchronizations(200) <= count_synchronizations(2)


@pytest.fixture
def split_tables():
    x = np.random.default_rng(0).uniform(-1.7, 1.7, (3000, 7)).astype(np.float32)
    y = x[:, 0] * x[:, 1] + x[:, 2:5].prod(1) + np.sin(2 * x[:, 5])
    with use_seed(0, GPU):
        yield EncodedTable(x, np.arange(7), y / y.std(), 0).split_rows(0)


@pytest.mark.parametrize("rank_sets", [rank_by_mlp_weights, rank_by_mixed_differences])
def test_mlp_detector_finds_pair_and_triple_on_gpu(rank_sets, split_tables):
    assert {(0, 1), (2, 3, 4)} <= {
        interaction.fields for interaction in rank_sets(*split_tables, 3, GPU)[:5]
    }


def test_sian_selects_and_fits_pair_and_triple_on_gpu(split_tables):
    selected_sets = InteractionSelector("batchwise", 3, 4, 1, 0.2, 0.3)(*split_tables, GPU)
    assert {(0, 1), (2, 3, 4)} <= set(selected_sets)
    assert fit_additive_network(*split_tables, list(selected_sets), 4, GPU)[1] > 0.9


def test_cutoff_equals_true_interaction_count_on_gpu(split_tables):
    assert find_cutoff(*split_tables, [(0, 1), (2, 3, 4), (5, 6)], GPU) == 2
