"""Compare the five networks' training speed with DeepCTR-Torch, on generated Criteo-shaped rows.

This benchmark requires torch, NumPy and `pip install deepctr-torch`. Both libraries use the same
ids, layers, batch normalization, dropout, full-table L2 penalty and thread count, and each uses its
native training loop.
"""

import argparse
import contextlib
import io
import json
import sys
import time
import types
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from featurelab.catalog import LEARNERS, NETWORKS
from featurelab.models.devices import has_bfloat16, resolve_device, use_seed
from featurelab.models.inputs import Column, Examples, Problem
from featurelab.models.networks.batches import generate_batches
from featurelab.models.networks.network import EMBEDDING_DIM
from featurelab.models.networks.optimiser import Optimiser
from featurelab.models.networks.settings import Hyperparameters
from featurelab.models.networks.trainer import MAX_BATCH_SIZE

NUMERIC_CARDINALITIES = [100] * 13
CATEGORICAL_CARDINALITIES = [
    *(1458, 555, 245_197, 166_166, 306, 20, 12_055, 634, 4, 46_330, 5229, 243_454, 3177),
    *(27, 11_745, 100_322, 11, 4727, 2058, 5, 138_640, 18, 16, 67_856, 89, 28_942),
]
L2 = 1e-3
ROUND_COUNT = 3  # the libraries alternate, and the fastest round of each is reported
TrainingFunction = Callable[[], int]  # trains, and returns the number of rows


def generate_problem(row_count: int) -> Problem:
    """Return a Criteo-shaped problem of `row_count` rows, with Zipf-distributed category codes."""
    rng = np.random.default_rng(0)
    numeric_codes = [
        rng.integers(cardinality, size=row_count) for cardinality in NUMERIC_CARDINALITIES
    ]
    categorical_codes = [
        (cardinality ** rng.random(row_count)).astype(int)
        for cardinality in CATEGORICAL_CARDINALITIES
    ]
    codes = np.stack(numeric_codes + categorical_codes, 1).astype(np.int32)
    examples = Examples(codes, (rng.random(row_count) < 0.25).astype(float), np.ones(row_count))
    columns = [Column(cardinality, ordered=True) for cardinality in NUMERIC_CARDINALITIES] + list(
        map(Column, CATEGORICAL_CARDINALITIES)
    )
    return Problem(columns, examples, examples)


def create_featurelab_trainer(
    model_name: str, problem: Problem, device: torch.device
) -> TrainingFunction:
    """Return a function that trains for one round, then applies the deferred lazy updates.

    The round includes those updates because validation requires them.
    """
    step_count = len(problem.train) // MAX_BATCH_SIZE
    optimiser = Optimiser(model_name, problem, Hyperparameters(L2), step_count, device)
    batch_iterator = generate_batches(problem.train, MAX_BATCH_SIZE, device)

    def run_training() -> int:
        with use_seed(0, device):
            for _ in range(step_count):
                optimiser.step(*next(batch_iterator))
            optimiser.get_averaged_network()
        return step_count * MAX_BATCH_SIZE

    return run_training


def create_deepctr_trainer(
    model_name: str, problem: Problem, device: torch.device, step_count: int
) -> TrainingFunction:
    from deepctr_torch import inputs, models

    sparse_features = [
        inputs.SparseFeat(f"f{column_index}", column.size, EMBEDDING_DIM)
        for column_index, column in enumerate(problem.columns)
    ]
    model_configs: dict[str, tuple[Any, dict[str, Any]]] = {
        "wide_deep": (models.WDL, {}),
        "deepfm": (models.DeepFM, {}),
        "dcn": (models.DCN, {"cross_num": 3}),
        "xdeepfm": (models.xDeepFM, {"cin_layer_size": (64, 64), "cin_split_half": False}),
        "autoint": (models.AutoInt, {"att_layer_num": 3, "att_head_num": 2}),
    }
    model_class, model_options = model_configs[model_name]
    model = model_class(
        sparse_features if LEARNERS[model_name].load_class().has_wide_part else [],
        sparse_features,
        dnn_hidden_units=(400, 400),
        dnn_use_bn=True,
        dnn_dropout=0.25,
        l2_reg_embedding=L2,
        device=str(device),
        **model_options,
    )
    model.compile("adam", "binary_crossentropy")
    row_count = step_count * MAX_BATCH_SIZE
    codes, labels = problem.train.codes[:row_count], problem.train.labels[:row_count]

    def run_training() -> int:
        with contextlib.redirect_stdout(io.StringIO()), use_seed(0, device):
            model.fit(list(codes.T), labels, MAX_BATCH_SIZE, verbose=0)
        return row_count

    return run_training


def block_version_check() -> None:
    """Register a stub `deepctr_torch` package, because its `__init__` queries PyPI for updates."""
    module_spec = find_spec("deepctr_torch")
    if module_spec is None:
        sys.exit("deepctr_torch is not installed; run `pip install deepctr-torch`")
    package = sys.modules["deepctr_torch"] = types.ModuleType("deepctr_torch")
    package.__path__ = list(module_spec.submodule_search_locations or [])


def measure_throughput(run_training: TrainingFunction, device: torch.device) -> float:
    start_time = time.perf_counter()
    row_count = run_training()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return row_count / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--json", action="store_true", help="also print the results as JSON")
    args = parser.parse_args()
    block_version_check()
    torch.set_num_threads(args.threads)
    device = resolve_device(args.device)
    step_count, deepctr_step_count = (1000, 100) if device.type == "cuda" else (60, 6)
    problem = generate_problem(step_count * MAX_BATCH_SIZE)
    id_count = sum(column.size for column in problem.columns)
    print(
        f"{id_count:,} ids on {device}, {args.threads} thread(s), bfloat16: {has_bfloat16(device)}"
    )
    throughputs = {}
    for model_name in args.models:
        trainers = {
            "ours": create_featurelab_trainer(model_name, problem, device),
            "peer": create_deepctr_trainer(model_name, problem, device, deepctr_step_count),
        }
        round_throughputs = [
            [measure_throughput(run_training, device) for run_training in trainers.values()]
            for _ in range(ROUND_COUNT)
        ]
        featurelab_rate, deepctr_rate = np.max(round_throughputs, 0).tolist()
        throughputs[model_name] = {"ours": featurelab_rate, "peer": deepctr_rate}
        print(
            f"{model_name:10} {featurelab_rate:10,.0f} rows/s  "
            f"peer {deepctr_rate:8,.0f}  {featurelab_rate / deepctr_rate:5.1f}×"
        )
    speedup_ratios = [
        throughput["ours"] / throughput["peer"] for throughput in throughputs.values()
    ]
    print(f"geometric mean {np.exp(np.log(speedup_ratios).mean()):.1f}×")
    if args.json:
        print(json.dumps(throughputs))


if __name__ == "__main__":
    main()
