"""Benchmark SIAN: accuracy on public tables, block-sparse speed, and test error by order."""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from tables import SMALL_TABLES, read_small_table
from torch import nn

from featurelab.estimators import SIANClassifier, SIANRegressor
from featurelab.estimators.neural.fitting import BATCH_SIZE, build_mlp
from featurelab.estimators.neural.sian import SUBNET_HIDDEN_WIDTHS, fit_additive_network
from featurelab.estimators.neural.subnets import Subnets, list_singletons
from featurelab.estimators.neural.table import EncodedTable
from featurelab.models.devices import use_seed

CPU = torch.device("cpu")
PAPER_BATCH_SIZE = 32


def split_indices(row_count: int, seed: int) -> list[np.ndarray]:
    return train_test_split(np.arange(row_count), test_size=0.2, random_state=seed)


def evaluate_accuracy(args: argparse.Namespace) -> None:
    """Print the test AUC, or the MSE divided by the variance, over five random splits."""
    for table_name in args.only:
        (X, y), test_scores, start_cpu_time = (
            read_small_table(table_name, args.tables),
            [],
            time.process_time(),
        )
        for train_indices, test_indices in (split_indices(len(y), seed) for seed in range(5)):
            if y.dtype == object:
                logits = (
                    SIANClassifier()
                    .fit(X[train_indices], y[train_indices])
                    .decision_function(X[test_indices])
                )
                test_scores.append(roc_auc_score(y[test_indices], logits))
            else:
                test_scores.append(
                    1
                    - SIANRegressor()
                    .fit(X[train_indices], y[train_indices])
                    .score(X[test_indices], y[test_indices])
                )
        cpu_seconds = (time.process_time() - start_cpu_time) / 5
        score_summary = f"{np.mean(test_scores):.4f} ± {np.std(test_scores, ddof=1):.4f}"
        print(
            f"{table_name}: {score_summary}, {test_scores[0]:.4f} on the first split, "
            f"{cpu_seconds:.0f} CPU s",
            flush=True,
        )


def evaluate_ebm(args: argparse.Namespace) -> None:
    """Print the test AUC of InterpretML's default EBM on Madelon's first split.

    This requires `pip install interpret-core`.
    """
    from interpret.glassbox import ExplainableBoostingClassifier

    feature_frame, y = read_small_table("madelon", args.tables)
    X, (train_indices, test_indices), start_cpu_time = (
        feature_frame.to_pandas().astype(float).to_numpy(),
        split_indices(len(y), 0),
        time.process_time(),
    )
    model = ExplainableBoostingClassifier(n_jobs=1).fit(X[train_indices], y[train_indices])
    test_auc = roc_auc_score(y[test_indices], model.decision_function(X[test_indices]))
    print(f"EBM on madelon: {test_auc:.4f}, {time.process_time() - start_cpu_time:.0f} CPU s")


class LoopedSubnets(nn.Module):
    def __init__(self, field_sets: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.field_sets = field_sets
        self.subnets = nn.ModuleList(
            build_mlp([len(fields), *SUBNET_HIDDEN_WIDTHS, 1], nn.ReLU) for fields in field_sets
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = x.unbind(1)
        subnet_inputs = (
            torch.stack([columns[column_index] for column_index in fields], 1)
            for fields in self.field_sets
        )
        subnet_outputs = [
            subnet(subnet_input)
            for subnet, subnet_input in zip(self.subnets, subnet_inputs, strict=True)
        ]
        return torch.stack(subnet_outputs).sum(0)


def benchmark_training_step(args: argparse.Namespace) -> None:
    """Print the duration of a fused Adam step for 128 subnets, in a loop and block-sparse."""
    field_sets, device = (
        (list_singletons(20) + list(itertools.combinations(range(20), 2)))[:128],
        args.device,
    )
    implementations: dict[str, nn.Module] = {"loop": LoopedSubnets(field_sets)}
    implementations |= {
        f"block {block_size}": Subnets(
            field_sets, np.arange(20), SUBNET_HIDDEN_WIDTHS, 1, block_size
        )
        for block_size in (1, 4, 32)
    }
    for batch_size, (implementation_name, network) in itertools.product(
        (PAPER_BATCH_SIZE, BATCH_SIZE), implementations.items()
    ):
        input_batch, step_durations = torch.randn(batch_size, 20, device=device), []
        optimizer = torch.optim.Adam(network.to(device).parameters(), fused=True)
        for _ in range(25):
            start_time = time.perf_counter()
            optimizer.zero_grad()
            (network(input_batch) - input_batch[:, :1]).square().mean().backward()
            optimizer.step()
            torch.get_device_module(device).synchronize()
            step_durations.append(time.perf_counter() - start_time)
        print(
            f"batch {batch_size}, {implementation_name}: {1000 * np.median(step_durations):.1f} ms"
        )


def compare_orders(_: argparse.Namespace) -> None:
    """Print the test MSE by maximum order and row count, as in Figure 2a of the SIAN paper.

    The 9 generated features have 3, 9 and 27 true interactions of order 1, 2 and 3. Every order
    explains a third of the variance, and each model receives the true interactions up to its
    maximum order.
    """
    rng = np.random.default_rng(0)
    x, y, true_sets = rng.uniform(-1, 1, (35_000, 9)), np.zeros(35_000), []
    for order, set_count in ((1, 3), (2, 9), (3, 27)):
        for fields in rng.permutation(list(itertools.combinations(range(9), order)))[:set_count]:
            angles, field_values = rng.uniform(0, 2 * np.pi, order), x[:, fields]
            factors = (
                np.cos(angles) * 3**0.5 * field_values
                + np.sin(angles) * 5**0.5 * (3 * field_values**2 - 1) / 2
            )
            # Legendre polynomials make the orders orthogonal.
            y += factors.prod(1) / (3 * set_count) ** 0.5
            true_sets.append(tuple(fields.tolist()))
    table = EncodedTable((3**0.5 * x).astype(np.float32), np.arange(9), y, 0)
    test_table = table.select_rows(np.arange(30_000, 35_000))
    for row_count in (15, 30, 60, 120, 250, 1000, 4000):
        test_errors = []
        for order, repetition_index in itertools.product((1, 2, 3), range(4)):
            field_sets = [fields for fields in true_sets if 1 < len(fields) <= order]
            with use_seed(repetition_index, CPU):
                splits = table.select_rows(
                    np.arange(row_count) + repetition_index * row_count
                ).split_rows(0)
                network = fit_additive_network(*splits, field_sets, 1, CPU)[0]
            test_errors.append(
                np.mean((network(torch.tensor(test_table.x))[:, 0].numpy() - test_table.y) ** 2)
            )
        print(
            f"{row_count} rows: test MSE by order",
            np.reshape(test_errors, (3, -1)).mean(1).round(2),
            flush=True,
        )


def main() -> None:
    benchmarks = {
        "accuracy": evaluate_accuracy,
        "ebm": evaluate_ebm,
        "speed": benchmark_training_step,
        "orders": compare_orders,
    }
    table_names = [benchmark_name for benchmark_name in SMALL_TABLES if benchmark_name != "letter"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory of the downloaded datasets")
    parser.add_argument("--parts", nargs="+", choices=list(benchmarks), default=list(benchmarks))
    parser.add_argument("--only", nargs="+", choices=table_names, default=table_names)
    parser.add_argument("--device", type=torch.device, default=CPU, help="device for `speed`")
    args = parser.parse_args()
    for benchmark_name in args.parts:
        benchmarks[benchmark_name](args)


if __name__ == "__main__":
    main()
