"""Measure AUC gains on the public tables of docs/benchmarks/gains.md, with default settings.

Every run has a separate directory under --work, so an interrupted benchmark can be resumed.
"""

import argparse
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from uuid import uuid4

import polars as pl
from tables import TABLES, read_table, write_month_split, write_split, write_temporal_split

from featurelab.cli.console import ProgressRunner
from featurelab.evaluation.results import format_gain
from featurelab.io.storage import read_json, write_json
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Settings

MONTH_SPLIT_TABLE = "airline-by-month"


def run_benchmark(
    name: str,
    table_directory: Path,
    work_directory: Path,
    is_development: bool,
    overrides: dict[str, str],
) -> Any:
    """Return the results of the benchmark `name`, with its wall time under the key `minutes`.

    Results are cached under `work_directory`.
    """
    table_name, run_directory = (
        name.removesuffix("-by-month"),
        work_directory / name / "-".join(["run", *overrides.values()]),
    )
    if not (results_path := run_directory.with_suffix(".json")).exists():
        rows = read_table(table_name, table_directory)
        split_settings: dict[str, Any]
        if name == MONTH_SPLIT_TABLE:
            split_settings = write_month_split(rows, work_directory / name) | {
                "models": "deepfm,lightgbm"
            }
        elif time_column := TABLES[table_name].settings.get("time"):
            split_settings = write_temporal_split(
                rows, time_column, work_directory / name, is_development
            )
        else:
            split_settings = write_split(
                rows, work_directory / name, name != "criteo", is_development
            )
        settings = TABLES[table_name].settings | split_settings | overrides
        start_time = time.perf_counter()
        run_results = run_pipeline(
            Settings.build(**settings, name=f"{name}-{uuid4().hex}", out=run_directory),
            ProgressRunner(),
        )
        write_json(
            results_path, {**run_results, "minutes": (time.perf_counter() - start_time) / 60}
        )
    return read_json(results_path)


def summarize_results(name: str, results: Any) -> dict[str, Any]:
    model_results = results["models"]
    network_results = [model_results[model] for model in results["mean"]["models"]]
    best_model = max(model_results, key=lambda model: model_results[model]["crossed_auc"])
    deepfm_result = model_results.get("deepfm") or defaultdict(
        lambda: math.nan
    )  # --set may exclude it
    return {
        "Table": name,
        "DeepFM baseline": f"{deepfm_result['baseline_auc']:.4f}",
        "Lowest network baseline": (
            f"{min(result['baseline_auc'] for result in network_results):.4f}"
        ),
        "Features": len(results["features"]),
        "Seeds": results["interval"]["seeds"],
        "Networks' mean gain": format_gain(results["mean"]["gain"], results["mean"]["gain_ci"]),
        "Lowest network gain": f"{min(result['gain'] for result in network_results):+.4f}",
        "DeepFM's gain": f"{deepfm_result['gain']:+.4f}",
        "DeepFM's control gain": f"{deepfm_result.get('control_gain', 0):+.4f}",
        "Best with crosses": f"{model_results[best_model]['crossed_auc']:.4f} ({best_model})",
        "Minutes": f"{results['minutes']:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory of the downloaded datasets")
    parser.add_argument("--work", type=Path, required=True, help="parent directory of the runs")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*TABLES, MONTH_SPLIT_TABLE],
        default=[*TABLES, MONTH_SPLIT_TABLE],
    )
    parser.add_argument("--development", action="store_true", help="never read the test rows")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="setting overrides"
    )
    args = parser.parse_args()
    work_directory = args.work / ("development" if args.development else "fixed")
    setting_overrides = dict(assignment.split("=") for assignment in args.set)
    summary_table = pl.DataFrame(
        [
            summarize_results(
                benchmark_name,
                run_benchmark(
                    benchmark_name, args.tables, work_directory, args.development, setting_overrides
                ),
            )
            for benchmark_name in args.only
        ]
    )
    with pl.Config(
        tbl_formatting="MARKDOWN", tbl_hide_column_data_types=True, tbl_cols=-1, tbl_width_chars=400
    ):
        print(summary_table)


if __name__ == "__main__":
    main()
