"""Compare the gain that a run reports for a custom model with the gain from retraining it.

The retraining uses independent seeds, and calls no featurelab function except `spec.transform`. An
interrupted benchmark resumes when it is run again.
"""

import argparse
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import polars as pl
import team_models
from counters import add_window_aggregates
from sklearn.metrics import roc_auc_score
from tables import TABLES, compute_split_masks, read_table, write_split, write_temporal_split

from featurelab import CrossSpec
from featurelab.cli.console import ProgressRunner
from featurelab.evaluation.results import format_gain
from featurelab.io.storage import read_json
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Settings

MODELS = {"trees": "TargetEncodedTrees", "network": "EmbeddingNetwork"}
SEEDS, FOLD_COUNT = (101, 102, 103), 5


class Experiment:
    """A benchmark table with its fixed split. KuaiRand also includes daily window aggregates."""

    def __init__(self, table_name: str, table_directory: Path) -> None:
        self.settings, rows = TABLES[table_name].settings, read_table(table_name, table_directory)
        self.train_mask, _, self.test_mask = compute_split_masks(
            len(rows), is_development=False
        ).values()
        if time_column := self.settings.get("time"):
            log = rows.sort(time_column, maintain_order=True).with_row_index("line")
            rows, time_quantiles = (
                add_window_aggregates(log, "1d").drop("line"),
                np.arange(len(rows)) / len(rows),
            )
            self.train_mask, self.test_mask = time_quantiles < 0.7, time_quantiles >= 0.85
        self.rows, self.y = (
            rows,
            (rows[self.settings["label"]].cast(str) == "1").to_numpy().astype(int),
        )

    def build_inputs(self, spec: CrossSpec | None = None) -> pd.DataFrame:
        """Return the model inputs as a pandas frame, with the features of `spec` if it is given.

        Ids and unordered crosses have the categorical dtype.
        """
        rows = spec.transform(self.rows) if spec else self.rows
        rows = rows.drop(filter(None, map(self.settings.get, ("label", "time", "drop"))))
        categorical_columns = [
            column_name for column_name, dtype in rows.schema.items() if dtype == pl.String
        ]
        categorical_columns += [
            column_name
            for column_name in rows.columns
            if column_name.endswith("_id") and column_name in self.rows
        ]
        categorical_columns += [
            column_name
            for column_name in rows.columns
            if column_name in self.settings.get("categorical", "")
        ]
        categorical_columns += [
            cross.name for cross in (spec.crosses if spec else []) if not cross.ordered
        ]
        string_columns = pl.col(set(categorical_columns)).cast(pl.String).fill_null("")
        return (
            rows.with_columns(string_columns)
            .to_pandas()
            .astype(dict.fromkeys(categorical_columns, "category"))
        )

    def fit_and_predict(
        self, model_name: str, X: pd.DataFrame, train_mask: np.ndarray, seed: int
    ) -> np.ndarray:
        return (
            getattr(team_models, model_name)(seed)
            .fit(X[train_mask], self.y[train_mask])
            .predict_proba(X)
        )

    def compute_test_auc(self, model_name: str, spec: CrossSpec | None) -> float:
        X, test_mask = self.build_inputs(spec), self.test_mask
        test_scores = (
            self.fit_and_predict(model_name, X, self.train_mask, seed)[test_mask] for seed in SEEDS
        )
        return float(
            np.mean([roc_auc_score(self.y[test_mask], seed_scores) for seed_scores in test_scores])
        )

    def compute_base_scores(self, model_name: str) -> np.ndarray:
        """Return one score per row from the model `model_name`, out of fold for training rows."""
        X, fold_indices = (
            self.build_inputs(),
            np.random.default_rng(0).integers(FOLD_COUNT, size=len(self.y)),
        )
        base_scores = self.fit_and_predict(model_name, X, self.train_mask, 0)
        for fold_mask in (
            self.train_mask & (fold_indices == fold_index) for fold_index in range(FOLD_COUNT)
        ):
            base_scores[fold_mask] = self.fit_and_predict(
                model_name, X, self.train_mask & ~fold_mask, 0
            )[fold_mask]
        return base_scores

    def run_featurelab(self, model_name: str, mode: str, directory: Path) -> Any:
        if not (directory / "run" / "results.json").exists():
            rows, model_settings = self.rows, {"models": f"team_models:{model_name}"}
            if mode == "base-score":
                rows, model_settings = (
                    rows.with_columns(score=self.compute_base_scores(model_name)),
                    {"base_score": "score"},
                )
            time_column = self.settings.get("time")
            split_settings = (
                write_temporal_split(rows, time_column, directory, False)
                if time_column
                else write_split(rows, directory, True, False)
            )
            settings = self.settings | split_settings | model_settings
            run_pipeline(
                Settings.build(**settings, name=uuid4().hex, out=directory / "run"),
                ProgressRunner(),
            )
        return read_json(directory / "run" / "results.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory of the downloaded datasets")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["amazon", "frappe", "kuairand"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    modes = ["own", "base-score"]
    parser.add_argument("--ways", nargs="+", choices=modes, default=modes)
    args = parser.parse_args()
    for table_name in args.only:
        experiment = Experiment(table_name, args.tables)
        for model_name in map(MODELS.__getitem__, args.models):
            baseline_auc = experiment.compute_test_auc(model_name, None)
            for mode in args.ways:
                run_directory = args.work.absolute() / f"{table_name}-{model_name}-{mode}"
                run_results = experiment.run_featurelab(model_name, mode, run_directory)
                reported_result, retrained_gain = (
                    run_results["mean"],
                    experiment.compute_test_auc(model_name, CrossSpec.load(run_directory / "run"))
                    - baseline_auc,
                )
                print(
                    f"| {table_name} | {model_name} | {baseline_auc:.4f} | {mode} | "
                    f"{len(run_results['features'])} | "
                    f"{format_gain(reported_result['gain'], reported_result['gain_ci'])} | "
                    f"{retrained_gain:+.4f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
