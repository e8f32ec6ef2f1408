"""Measure how often a full run's 95% interval covers the true gain, on a generated log.

The training and validation rows are fixed. Every run has a different --seed and new test rows, and
repeats tuning, selection and the choice of seeds. The true gain is estimated as the mean gain of
all runs.
"""

import argparse
from pathlib import Path

import numpy as np

from featurelab.data.generated import generate_clicks
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Settings

TRAIN_ROW_COUNT, VALID_ROW_COUNT, TEST_ROW_COUNT = 5000, 1000, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a new working directory")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--models", default="wide_deep,deepfm,dcn")
    parser.add_argument("--log", type=int, default=1, help="the seed of the generated log")
    parser.add_argument("--strength", type=float, default=1, help="cross effect in log-odds")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    log = generate_clicks(
        TRAIN_ROW_COUNT + VALID_ROW_COUNT + args.runs * TEST_ROW_COUNT, args.log, args.strength
    )
    run_results = []
    for seed in range(args.runs):
        split_ranges = {
            "data": (0, TRAIN_ROW_COUNT),
            "valid": (TRAIN_ROW_COUNT, VALID_ROW_COUNT),
            "test": (TRAIN_ROW_COUNT + VALID_ROW_COUNT + seed * TEST_ROW_COUNT, TEST_ROW_COUNT),
        }
        split_paths = {
            split_name: args.work / f"{split_name}.parquet" for split_name in split_ranges
        }
        for split_name, row_range in split_ranges.items():
            log.slice(*row_range).write_parquet(split_paths[split_name])
        run_settings = {"seed": seed, "name": f"log {args.log}", "out": args.work / str(seed)}
        settings = Settings.build(
            label="click", models=args.models, detector="screen", **split_paths, **run_settings
        )
        run_results.append(run_pipeline(settings))
        gains = np.array([run_result["mean"]["gain"] for run_result in run_results])
        lower_bounds, upper_bounds = np.array(
            [run_result["mean"]["gain_ci"] for run_result in run_results]
        ).T
        print(
            f"{len(gains)} runs: true gain {gains.mean():+.4f}, std {gains.std():.4f}, "
            f"mean margin {(upper_bounds - gains).mean():.4f}, covered "
            f"{np.count_nonzero((lower_bounds <= gains.mean()) & (gains.mean() <= upper_bounds))}, "
            f"mean seeds "
            f"{np.mean([run_result['interval']['seeds'] for run_result in run_results]):.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
