"""Evaluate the `nid` and `differences` detectors on the functions F1 to F10 and on real tables."""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from functions import FUNCTIONS, generate_dataset
from sklearn.metrics import roc_auc_score
from tables import read_small_table

from featurelab import find_interactions, pictures

PAIRS = list(itertools.combinations(range(10), 2))
METHODS = ("nid", "differences")
TOP_K = 10


def evaluate_on_functions(method: str, seeds: list[int]) -> None:
    """Print the pairwise AUC of `method`, and its recall@`TOP_K` of higher-order interactions."""
    pairwise_aucs, recall_flags = [], []
    for function_name in FUNCTIONS:
        start_cpu_time = time.process_time()
        for seed in seeds:
            X, y, true_sets = generate_dataset(function_name, 30_000, seed)
            ranking = find_interactions(X, y, method, max_order=5, seed=seed)
            pair_labels = [any(set(pair) <= set(fields) for fields in true_sets) for pair in PAIRS]
            pairwise_aucs.append(
                roc_auc_score(pair_labels, [ranking.pairs.get(pair, 0) for pair in PAIRS])
            )
            top_sets = [interaction.fields for interaction in ranking[:TOP_K]]
            recall_flags += [fields in top_sets for fields in true_sets if len(fields) > 2]
        cpu_seconds = (time.process_time() - start_cpu_time) / len(seeds)
        print(
            f"{method} {function_name}: {np.mean(pairwise_aucs[-len(seeds) :]):.3f}, "
            f"{cpu_seconds:.0f} CPU s",
            flush=True,
        )
    print(
        f"{method}: mean pairwise AUC {np.mean(pairwise_aucs):.3f}, "
        f"recall {sum(recall_flags)}/{len(recall_flags)}"
    )


def evaluate_on_tables(method: str, table_directory: Path, output_directory: Path) -> None:
    figure = pictures.NotebookFigure(16, 5.2)
    for axes, table_name in zip(
        figure.subplots(1, 3), ("california", "bike", "letter"), strict=True
    ):
        ranking = find_interactions(
            *read_small_table(table_name, table_directory), method, max_order=2
        )
        print(
            method,
            table_name,
            [ranking.format_fields(interaction.fields) for interaction in ranking[:3]],
            flush=True,
        )
        pictures.heat_map(ranking, axes)
        axes.set_title(table_name)
    figure.savefig(output_directory / f"heat-maps-{method}.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1], help="seeds for F1 to F10")
    parser.add_argument("--tables", type=Path, help="directory of the real tables")
    parser.add_argument("--out", type=Path, default=Path(), help="heat map output directory")
    args = parser.parse_args()
    for method in args.methods:
        if args.tables:
            evaluate_on_tables(method, args.tables, args.out)
        if args.seeds:
            evaluate_on_functions(method, args.seeds)


if __name__ == "__main__":
    main()
