"""Compare featurelab with CatBoost and with manually specified window aggregates on KuaiRand.

All methods share one temporal split. DuckDB computes the aggregates without feature selection, and
featurelab tunes the models that use them. An interrupted benchmark resumes when it is run again.
"""

import argparse
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
from gains import run_benchmark
from tables import TABLES, read_table, write_temporal_split

from featurelab.cli.console import ProgressRunner
from featurelab.data.dataset import Dataset
from featurelab.evaluation.results import format_gain
from featurelab.metrics import compute_auc
from featurelab.pipeline.context import Run
from featurelab.pipeline.prepare import prepare_dataset
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import tune_learners
from featurelab.settings import Settings, parse_period_seconds
from featurelab.spec.scalars import HOUR

MODELS = ["logistic", "deepfm", "lightgbm"]
KEYS = [
    *[[name] for name in ("user_id", "video_id", "author_id")],
    *[["user_id", name] for name in ("tab", "author_id", "tag", "upload_type")],
    *[[name, "tab"] for name in ("video_id", "author_id")],
]
PRIOR_ROWS = 5


def add_window_aggregates(log: pl.DataFrame, update_every: str) -> pl.DataFrame:
    """Return `log` with the count, smoothed rate and recency of `KEYS` as of each row's cutoff."""
    period_length = parse_period_seconds(update_every)
    period_offset = 1 + (period_length < HOUR)  # matches featurelab's default lag
    prior_positives = PRIOR_ROWS * log.head(len(log) // 2).select(pl.mean("is_click")).item()
    column_expressions = []
    for key in KEYS:
        key_name, window_frame = (
            "_".join(key),
            f"RANGE BETWEEN UNBOUNDED PRECEDING AND {period_offset} PRECEDING",
        )
        window_clause = f"OVER (PARTITION BY {', '.join(key)} ORDER BY period {window_frame})"
        column_expressions += [
            f"count(*) {window_clause} AS {key_name}_count",
            f"(coalesce(sum(is_click) {window_clause}, 0) + {prior_positives:e})"
            f" / (count(*) {window_clause} + {PRIOR_ROWS}) AS {key_name}_rate",
            f"(time_ms - max(time_ms) {window_clause}) / 1000 AS {key_name}_idle",
        ]
    source_query = f"SELECT *, time_ms // {1000 * period_length} AS period FROM log"
    relation = duckdb.sql(
        f"SELECT * EXCLUDE period, {', '.join(column_expressions)} FROM ({source_query})"
    )
    assert relation is not None
    return relation.pl().sort("line")


def create_prepared_run(
    log: pl.DataFrame, directory: Path, is_development: bool
) -> tuple[Run, Dataset]:
    split_settings = write_temporal_split(log.drop("line"), "time_ms", directory, is_development)
    settings = Settings.build(**TABLES["kuairand"].settings | split_settings, models=MODELS)
    run = Run(settings, directory, ProgressRunner())
    return run, prepare_dataset(run)


def evaluate_manual_aggregates(run: Run, dataset: Dataset) -> list[float]:
    tuned_arm = tune_learners(
        run, "baseline", build_arms(run, dataset, {"baseline": None})["baseline"]
    )
    fit_results = run.execute_jobs(
        "retrain", [tuned_arm.create_fit_job(run, model_name, 0) for model_name in MODELS]
    )
    test_split = dataset.load_split("test", with_codes=False)
    return [
        compute_auc(test_split.labels, fit_result.load_logits("test"), test_split.weights)
        for fit_result in fit_results
    ]


def evaluate_catboost(dataset: Dataset) -> float:
    """Return the test AUC of default CatBoost on `dataset`'s raw columns, with early stopping."""
    from catboost import CatBoostClassifier, Pool

    numeric_columns = [
        column_name
        for column_name, is_number in zip(dataset.feature_names, dataset.is_numeric, strict=True)
        if is_number
    ]

    def build_pool(split: str) -> Any:
        raw_table = dataset.read_raw_rows(split, dataset.feature_names)
        rows = raw_table.with_columns(
            pl.col(numeric_columns).cast(float), pl.exclude(numeric_columns).fill_null("")
        )
        categorical_columns = [
            column_name
            for column_name in dataset.feature_names
            if column_name not in numeric_columns
        ]
        return Pool(
            rows.to_pandas(), dataset.load_split(split).labels, cat_features=categorical_columns
        )

    model = CatBoostClassifier(eval_metric="AUC", verbose=False, allow_writing_files=False)
    model.fit(build_pool("train"), eval_set=build_pool("valid"), early_stopping_rounds=100)
    test_split = dataset.load_split("test", with_codes=False)
    return compute_auc(
        test_split.labels, model.predict_proba(build_pool("test"))[:, 1], test_split.weights
    )


def print_aucs(title: str, aucs: list[float], suffix: str = "") -> None:
    formatted_aucs = ", ".join(
        f"{model_name} {auc:.4f}" for model_name, auc in zip(MODELS, aucs, strict=True)
    )
    print(f"{title}: {formatted_aucs}{suffix}", flush=True)


def main() -> None:
    methods = ["featurelab", "hand", "catboost"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory that contains kuairand.parquet")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--update-every", nargs="+", default=["1d", "1min"])
    parser.add_argument("--sides", nargs="+", choices=methods, default=methods)
    parser.add_argument("--development", action="store_true", help="never read the test rows")
    args = parser.parse_args()
    work_directory = args.work.absolute() / ("development" if args.development else "fixed")
    log = read_table("kuairand", args.tables).sort("time_ms", maintain_order=True)
    log = log.with_row_index("line")
    for update_every in args.update_every:
        if "featurelab" in args.sides:
            setting_overrides = {} if update_every == "1d" else {"update_every": update_every}
            run_results = run_benchmark(
                "kuairand", args.tables, work_directory, args.development, setting_overrides
            )
            model_results, mean_result = run_results["models"], run_results["mean"]
            print_aucs("Raw columns", [model_results[model]["baseline_auc"] for model in MODELS])
            best_model = max(model_results, key=lambda model: model_results[model]["crossed_auc"])
            summary_suffix = (
                f"; best {best_model} {model_results[best_model]['crossed_auc']:.4f}; "
                "the networks' mean gain "
            )
            summary_suffix += format_gain(mean_result["gain"], mean_result["gain_ci"])
            print_aucs(
                f"featurelab, {update_every}",
                [model_results[model]["crossed_auc"] for model in MODELS],
                summary_suffix,
            )
        if "hand" in args.sides:
            run_and_dataset = create_prepared_run(
                add_window_aggregates(log, update_every),
                work_directory / f"hand-{update_every}",
                args.development,
            )
            print_aucs(
                f"Manual aggregates, {update_every}", evaluate_manual_aggregates(*run_and_dataset)
            )
    if "catboost" in args.sides:
        dataset = create_prepared_run(log, work_directory / "catboost", args.development)[1]
        print(f"CatBoost on the raw columns: {evaluate_catboost(dataset):.4f}")


if __name__ == "__main__":
    main()
