"""Time every stage through the CLI, the Python API and the flow, on three generated tables."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
from tables import build_run_command

from featurelab.data.generated import generate_clicks
from featurelab.io.storage import read_json

SHAPES = {"small": (5000, 9), "long": (300_000, 9), "wide": (10_000, 300)}  # rows, features
# Small, since detection and retraining scale linearly with --instances, --models and --seeds.
SETTINGS = {
    "label": "click",
    "source_model": "dcn",
    "instances": 32,
    "models": "logistic",
    "seeds": 1,
}
PROGRAMS = {
    "python": "from featurelab.settings import Settings\n"
    "from featurelab.pipeline.run import run_pipeline\n"
    "run_pipeline(Settings.build(**{!r}))",
    "flow": "from featurelab_flows.crosses import crosses\ncrosses(**{!r})",
}


def generate_table(row_count: int, feature_count: int) -> pl.DataFrame:
    """Return a demo log of `row_count` rows, padded with noise columns to `feature_count` features.

    The noise columns are alternately numeric and categorical.
    """
    log, rng = generate_clicks(row_count), np.random.default_rng(1)
    noise_columns = {
        f"idle_{column_index}": rng.zipf(1.5, row_count).astype(str) + "x"
        if column_index % 2
        else rng.normal(size=row_count).round(3)
        for column_index in range(feature_count + 1 - log.width)
    }
    return log.with_columns(**noise_columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a new working directory")
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument(
        "--through", nargs="+", choices=["cli", *PROGRAMS], default=["cli", *PROGRAMS]
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="setting overrides"
    )
    args = parser.parse_args()
    (work_directory := args.work.absolute()).mkdir(parents=True, exist_ok=True)
    os.environ |= {"FEATURELAB_HOME": str(work_directory), "PREFECT_HOME": str(work_directory)}
    for shape in args.shapes:
        generate_table(*SHAPES[shape]).write_csv(data_path := work_directory / f"{shape}.csv")
        for interface in args.through:
            run_name = f"{shape}-{interface}"
            settings = SETTINGS | dict(assignment.split("=") for assignment in args.set)
            settings |= {
                "data": str(data_path),
                "out": str(work_directory / run_name),
                "name": run_name,
            }
            if shape == "long":  # scale.py times a network on long logs
                settings["source_model"] = "logistic"
            command = build_run_command(settings)
            if interface in PROGRAMS:
                command = [sys.executable, "-c", PROGRAMS[interface].format(settings)]
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            total_seconds = time.perf_counter() - start_time
            stage_seconds = read_json(work_directory / run_name / "results.json")["seconds"]
            stage_seconds["outside the stages"] = total_seconds - sum(stage_seconds.values())
            print(
                run_name,
                {stage: round(duration, 1) for stage, duration in stage_seconds.items()},
                flush=True,
            )


if __name__ == "__main__":
    main()
