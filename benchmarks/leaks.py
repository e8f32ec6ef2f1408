"""Measure label leakage from rate buckets, on generated random labels.

An unconstrained model is trained on the raw columns and the buckets of half of the rows that the
spec was fitted on. The model is scored on the other half, where leakage would increase the AUC, and
on unseen rows.
"""

import argparse

import numpy as np
import polars as pl

from featurelab import CrossFinder
from featurelab.metrics import compute_auc
from featurelab.models.inputs import Column, Examples, Problem
from featurelab.models.networks.settings import Hyperparameters
from featurelab.models.training import train_model
from featurelab.spec.codes import FIRST

ROW_COUNT = 36_000
SHAPES = [(12, 15), (40, 40), (100, 100)]  # cardinalities of the two crossed columns
SETTINGS: dict[str, Hyperparameters | str] = {
    "lightgbm": "many_values",
    "deepfm": Hyperparameters(1e-4),
}


def compute_leakage_aucs(shape: tuple[int, int], seed: int) -> dict[str, list[float]]:
    rng = np.random.default_rng(seed)
    cardinalities = dict(zip(("a_id", "b_id", "c_id", "d_id"), (*shape, 100, 100), strict=True))
    table = pl.DataFrame(
        {
            model_name: rng.integers(cardinality, size=2 * ROW_COUNT)
            for model_name, cardinality in cardinalities.items()
        }
    )
    labels = rng.integers(2, size=2 * ROW_COUNT).astype(float)
    finder = CrossFinder(1, detector="screen", encoding="rate", require=["a_id*b_id"], seed=seed)
    transformed_table = (
        finder.fit(table[:ROW_COUNT], labels[:ROW_COUNT]).transform(table).drop("c_id", "d_id")
    )
    codes = transformed_table.to_numpy() + np.array([FIRST, FIRST, 0])
    columns = [Column(FIRST + cardinality) for cardinality in shape] + [
        Column(codes[:, 2].max() + 1, True)
    ]

    def slice_examples(start: int, stop: int) -> Examples:
        return Examples(codes[start:stop], labels[start:stop], np.ones(stop - start))

    # Early stopping also uses fitted rows, so the model retains any leaked signal.
    problem = Problem(
        columns,
        slice_examples(0, ROW_COUNT // 2),
        slice_examples(ROW_COUNT // 2, ROW_COUNT * 5 // 8),
    )
    evaluation_sets = (
        slice_examples(ROW_COUNT * 5 // 8, ROW_COUNT),
        slice_examples(ROW_COUNT, 2 * ROW_COUNT),
    )
    models = {
        model_name: train_model(model_name, problem, hyperparameters, seed, "auto")[0]
        for model_name, hyperparameters in SETTINGS.items()
    }
    return {
        model_name: [
            compute_auc(examples.labels, examples.compute_logits(model), examples.weights)
            for examples in evaluation_sets
        ]
        for model_name, model in models.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    for shape in SHAPES:
        aucs_by_seed = [compute_leakage_aucs(shape, seed) for seed in seeds]
        for model_name in SETTINGS:
            fitted_auc, unseen_auc = np.mean([run_aucs[model_name] for run_aucs in aucs_by_seed], 0)
            print(
                f"{np.prod(shape):6,} keys, {model_name:8}: "
                f"fitted {fitted_auc:.3f}, new {unseen_auc:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
