"""Compare crosses added to LightGBM's out-of-fold score with OpenFE's top 40 features.

OpenFE requires `pip install openfe 'pandas<3'`; its group features fail with pandas 3.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
from sklearn.metrics import roc_auc_score
from tables import TABLES, build_run_command, compute_split_masks, read_table, write_split

from featurelab.evaluation.results import format_gain
from featurelab.io.storage import read_json
from featurelab.settings import split_commas

FOLD_COUNT = 5
NUMERIC_COLUMNS = ("Distance",)
LIGHTGBM_PARAMETERS = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "verbose": -1}


def fit_lightgbm(
    X: pd.DataFrame, y: np.ndarray, train_mask: np.ndarray, valid_mask: np.ndarray
) -> Any:
    datasets = [lightgbm.Dataset(X[mask], y[mask]) for mask in (train_mask, valid_mask)]
    callbacks: list[Any] = [lightgbm.early_stopping(50, verbose=False)]
    return lightgbm.train(LIGHTGBM_PARAMETERS, datasets[0], 2000, datasets[1:], callbacks=callbacks)


def run_featurelab(
    table_name: str,
    rows: pl.DataFrame,
    scores: np.ndarray,
    work_directory: Path,
    is_development: bool,
) -> None:
    settings = TABLES[table_name].settings | {"base-score": "score", "out": work_directory / "run"}
    settings |= write_split(rows.with_columns(score=scores), work_directory, True, is_development)
    start_time, home_variable = time.perf_counter(), {"FEATURELAB_HOME": str(work_directory)}
    subprocess.run(
        build_run_command(settings), env=os.environ | home_variable, check=True, capture_output=True
    )
    elapsed_seconds, run_results = (
        time.perf_counter() - start_time,
        read_json(work_directory / "run" / "results.json"),
    )
    model_results = run_results["models"]["logistic"]
    print(
        f"{table_name}, featurelab: {model_results['baseline_auc']:.4f} → "
        f"{model_results['crossed_auc']:.4f}, "
        f"{format_gain(model_results['gain'], model_results['gain_ci'])}, "
        f"control {model_results.get('control_gain', 0):+.4f}, "
        f"{len(run_results['crosses'])} crosses, "
        f"{elapsed_seconds:.0f} s",
        flush=True,
    )


def add_openfe_features(
    X: pd.DataFrame, y: np.ndarray, train_mask: np.ndarray, work_directory: Path
) -> pd.DataFrame:
    """Return `X` with OpenFE's top 40 features, using OpenFE's default settings.

    OpenFE computes its label-free features over all rows, not only those in `train_mask`.
    """
    import openfe

    os.chdir(work_directory)  # OpenFE writes a temporary file to the current directory
    worker_count = len(os.sched_getaffinity(0))
    X_train, y_train = X[train_mask].reset_index(drop=True), pd.DataFrame({"y": y[train_mask]})
    features = openfe.OpenFE().fit(
        X_train, y_train, task="classification", n_jobs=worker_count, verbose=False
    )
    transformed_splits = openfe.transform(
        X[train_mask], X[~train_mask], features[:40], n_jobs=worker_count
    )
    row_order = np.argsort(np.r_[np.flatnonzero(train_mask), np.flatnonzero(~train_mask)])
    return pd.concat(transformed_splits, ignore_index=True).iloc[row_order].reset_index(drop=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory of the downloaded datasets")
    parser.add_argument("--work", type=Path, required=True, help="a new working directory")
    parser.add_argument("--only", nargs="+", default=["airline", "amazon"])
    parser.add_argument("--sides", nargs="+", default=["featurelab", "openfe"])
    parser.add_argument("--development", action="store_true", help="never read the test rows")
    args = parser.parse_args()
    for table_name in args.only:
        rows, label_column = (
            read_table(table_name, args.tables.absolute()),
            TABLES[table_name].settings["label"],
        )
        y = rows[label_column].is_in(["1", "Y"]).to_numpy().astype(int)
        X = rows.drop(
            label_column, *split_commas(TABLES[table_name].settings.get("drop", ""))
        ).to_pandas()
        X = X.astype({column: float if column in NUMERIC_COLUMNS else "category" for column in X})
        (work_directory := args.work.absolute() / table_name).mkdir(parents=True, exist_ok=True)
        train_mask, valid_mask, test_mask = compute_split_masks(len(y), args.development).values()
        base_scores = fit_lightgbm(X, y, train_mask, valid_mask).predict(X)
        baseline_auc = roc_auc_score(y[test_mask], base_scores[test_mask])
        print(f"{table_name}, LightGBM: {baseline_auc:.4f}")
        if "featurelab" in args.sides:
            fold_indices = np.random.default_rng(0).integers(FOLD_COUNT, size=len(y))
            for fold_mask in (
                train_mask & (fold_indices == fold_index) for fold_index in range(FOLD_COUNT)
            ):
                base_scores[fold_mask] = fit_lightgbm(
                    X, y, train_mask & ~fold_mask, valid_mask
                ).predict(X[fold_mask])
            run_featurelab(table_name, rows, base_scores, work_directory, args.development)
        if "openfe" in args.sides:
            start_time = time.perf_counter()
            X_augmented = add_openfe_features(X, y, train_mask, work_directory)
            openfe_gain = (
                roc_auc_score(
                    y[test_mask],
                    fit_lightgbm(X_augmented, y, train_mask, valid_mask).predict(
                        X_augmented[test_mask]
                    ),
                )
                - baseline_auc
            )
            print(
                f"{table_name}, OpenFE: {openfe_gain:+.4f}, "
                f"{time.perf_counter() - start_time:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
