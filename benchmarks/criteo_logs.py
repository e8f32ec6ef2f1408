"""Measure the time and peak memory of full runs on generated Criteo-shaped logs with crosses.

`base-score` runs `featurelab run` on a log that contains a model's score. `networks` starts
`featurelab serve`, and runs `prefect deployment run crosses/criteo` with the five networks and one
seed. `networks-command` performs the same run with `featurelab run`, for a machine without Prefect.
A log of 45 million rows requires about 40 GB of disk space under --work.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from long_logs import sample_pure_interaction
from tables import build_run_command

from featurelab.catalog import NETWORKS
from featurelab.io.storage import read_json
from featurelab.metrics import sigmoid
from featurelab.presets import CRITEO_CATEGORICAL_COLUMNS, CRITEO_NUMERIC_COLUMNS

# Cardinalities of the Kaggle log's categorical columns, as reported by Meta's DLRM.
CARDINALITIES = dict(
    zip(
        CRITEO_CATEGORICAL_COLUMNS,
        [
            *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593),
            *(3194, 27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105),
            142_572,
        ],
        strict=True,
    )
)
# Standard deviation of the effect per cross, in log-odds. The last two have many rare keys.
PLANTED_EFFECTS = {
    ("C6", "C14"): 0.07,
    ("C17", "C23"): 0.07,
    ("C14", "C25"): 0.07,
    ("C5", "C22"): 0.07,
    ("C9", "C20", "C22"): 0.07,
    ("C2", "C8"): 0.15,
    ("C10", "C17"): 0.25,
}
SCORE_NOISE = 0.1  # standard deviation of the logged score's error; it models no cross
CHUNK_ROWS = 450_000
PORT = 4273


def generate_log(path: Path, row_count: int, with_score: bool = False, seed: int = 0) -> None:
    """Write a TSV log to `path`. Categories are Zipf-distributed and encoded as 8-digit hashes."""
    rng = np.random.default_rng(seed)
    probabilities = {
        column_name: np.diff(np.log(np.arange(1, cardinality + 2)))
        for column_name, cardinality in CARDINALITIES.items()
    }
    cross_effects = {
        cross: sample_pure_interaction(rng, [probabilities[column_name] for column_name in cross])
        for cross in PLANTED_EFFECTS
    }
    with path.open("wb") as stream:
        for start_index in range(0, row_count, CHUNK_ROWS):
            chunk_size = min(CHUNK_ROWS, row_count - start_index)
            count_columns = [
                rng.lognormal(column_index % 4, 1.5, chunk_size).astype(int)
                for column_index in range(13)
            ]
            category_ranks = {
                column_name: ((cardinality + 1) ** rng.random(chunk_size)).astype(int)
                for column_name, cardinality in CARDINALITIES.items()
            }
            main_effects = -1.7 + 0.2 * np.log1p(count_columns[0])
            main_effects += 0.3 * sum(
                np.sin(category_ranks[column_name])
                for column_name in CRITEO_CATEGORICAL_COLUMNS[::2]
            )
            logits = main_effects + sum(
                effect_scale
                * cross_effects[cross][
                    tuple(category_ranks[column_name] - 1 for column_name in cross)
                ]
                for cross, effect_scale in PLANTED_EFFECTS.items()
            )
            hashed_ids = [
                column_ranks * 2_654_435 % 89_999_999 + 10_000_000
                for column_ranks in category_ranks.values()
            ]
            chunk_frame = pl.DataFrame(
                count_columns + hashed_ids,
                CRITEO_NUMERIC_COLUMNS + CRITEO_CATEGORICAL_COLUMNS,
                orient="col",
            )
            score_column = pl.Series(
                "score", sigmoid(main_effects + rng.normal(0, SCORE_NOISE, chunk_size)).round(5)
            )
            chunk_frame.select(
                pl.Series("label", rng.random(chunk_size) < sigmoid(logits), pl.Int8),
                pl.when(pl.Series(rng.random(chunk_size) > 0.2)).then(
                    pl.col(CRITEO_NUMERIC_COLUMNS)
                ),
                *CRITEO_CATEGORICAL_COLUMNS,
                *([score_column] if with_score else []),
            ).write_csv(stream, separator="\t", include_header=with_score and not start_index)


def measure_command(command: list[str]) -> tuple[float, float]:
    """Run `command`, and return its duration in seconds and the peak memory in GB.

    The memory is summed over all child processes.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                child_processes = psutil.Process().children(recursive=True)
                # Exclude memory-mapped file pages, which the kernel can evict.
                peak_bytes = max(
                    peak_bytes,
                    sum(
                        (memory_info := child_process.memory_info()).rss - memory_info.shared
                        for child_process in child_processes
                    ),
                )
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{command} failed with exit code {process.returncode}")
    return time.perf_counter() - start_time, peak_bytes / 1e9


def run_with_base_score(data_path: Path, output_directory: Path) -> tuple[float, float]:
    settings = {"data": data_path, "out": output_directory, "label": "label", "base_score": "score"}
    return measure_command(
        build_run_command(settings | {"categorical": ",".join(CRITEO_CATEGORICAL_COLUMNS)})
    )


def run_networks_deployment(data_path: Path, output_directory: Path) -> tuple[float, float]:
    command = [sys.executable, "-m", "featurelab", "serve", "--port", str(PORT)]
    server_process = subprocess.Popen(command)
    os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{PORT}/api"
    deployment_command = [sys.executable, "-m", "prefect", "deployment"]
    parameters_json = json.dumps(
        {"data": str(data_path), "out": str(output_directory), "models": NETWORKS, "seeds": 1}
    )
    try:
        inspect_command = [*deployment_command, "inspect", "crosses/criteo"]
        while (
            server_process.poll() is None
            and subprocess.run(inspect_command, capture_output=True).returncode
        ):
            time.sleep(5)
        return measure_command(
            [*deployment_command, "run", "crosses/criteo", "--watch", "--params", parameters_json]
        )
    finally:
        server_process.terminate()
        server_process.wait()


def run_networks_command(data_path: Path, output_directory: Path) -> tuple[float, float]:
    settings = {
        "preset": "criteo",
        "data": data_path,
        "out": output_directory,
        "models": ",".join(NETWORKS),
    }
    return measure_command(build_run_command(settings | {"seeds": 1}))


BENCHMARKS = {
    "base-score": run_with_base_score,
    "networks": run_networks_deployment,
    "networks-command": run_networks_command,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=list(BENCHMARKS))
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    output_directory = args.work.absolute() / f"{args.run}-{args.rows}"
    if not (data_path := output_directory.with_suffix(".tsv")).exists():
        generate_log(data_path, args.rows, with_score=args.run == "base-score")
    elapsed_seconds, peak_gb = BENCHMARKS[args.run](data_path, output_directory)
    run_results = read_json(output_directory / "results.json")
    recovered_count = sum(
        set(cross["fields"]) in map(set, PLANTED_EFFECTS) for cross in run_results["crosses"]
    )
    print(
        f"{args.run} {args.rows:,} rows: {elapsed_seconds / 60:.1f} minutes, {peak_gb:.1f} GB; "
        f"{recovered_count} of "
        f"{len(PLANTED_EFFECTS)} recovered, "
        f"{len(run_results['crosses']) - recovered_count} others; "
        f"gain {run_results['mean']['gain']:+.4f}",
        {stage: round(duration) for stage, duration in run_results["seconds"].items()},
    )


if __name__ == "__main__":
    main()
