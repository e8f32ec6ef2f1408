"""Measure time and peak memory on generated Criteo-shaped logs of 450,000 to 45 million rows.

Every step runs in a separate process. The largest log requires about 35 GB of disk space under
--work.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import criteo_logs
import numpy as np

from featurelab.settings import Settings

CROSS_COUNT = 40


def generate_log(work_directory: Path, row_count: int) -> None:
    criteo_logs.generate_log(work_directory / "train.txt", row_count)


def prepare_log(work_directory: Path, row_count: int) -> None:
    from featurelab.data import prepare as prepare_module

    (work_directory / "data").mkdir(exist_ok=True)
    prepare_module.prepare_dataset(
        work_directory / "data", Settings.build(preset="criteo", data=work_directory / "train.txt")
    )


def fit_spec(work_directory: Path, row_count: int) -> None:
    """Save a spec of random 2- to 4-way crosses with rate encoding, the more expensive encoding."""
    from fitting import fit_crosses

    from featurelab.data.dataset import Dataset

    rng = np.random.default_rng(1)
    cross_keys = [
        sorted(rng.choice(39, 2 + cross_index % 3, replace=False).tolist())
        for cross_index in range(CROSS_COUNT)
    ]
    fit_crosses(Dataset(work_directory / "data"), cross_keys, "rate").save(work_directory / "spec")


def transform_training_rows(work_directory: Path, row_count: int) -> None:
    from featurelab.data.dataset import Dataset
    from featurelab.pipeline.arms import SavedSpec
    from featurelab.pipeline.transform import ROWS_PER_JOB, transform_row_range

    dataset = Dataset(work_directory / "data")
    for start_index in range(0, dataset.row_counts["train"], ROWS_PER_JOB):
        (range_directory := work_directory / f"part-{start_index}").mkdir(exist_ok=True)
        transform_row_range(
            range_directory,
            dataset,
            SavedSpec(work_directory),
            (start_index, start_index + ROWS_PER_JOB),
        )


def apply_saved_spec(work_directory: Path, row_count: int) -> None:
    from featurelab.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        main(
            [
                "apply",
                str(work_directory / "spec"),
                str(work_directory / "train.txt"),
                str(work_directory / "crossed.parquet"),
            ]
        )
    (work_directory / "crossed.parquet").unlink()


def train_one_epoch(work_directory: Path, row_count: int) -> None:
    """Train DeepFM for one epoch, including its two passes over the validation rows."""
    from featurelab.data.dataset import Dataset
    from featurelab.models.devices import resolve_device
    from featurelab.models.networks.settings import Hyperparameters
    from featurelab.models.networks.trainer import train_network
    from featurelab.pipeline.arms import Arm

    problem = Arm(Dataset(work_directory / "data")).build_problem()
    _, learning_curve = train_network(
        "deepfm", problem, Hyperparameters(1e-3), 0, resolve_device("auto"), epochs=1
    )
    print(
        f"{sum(column.size for column in problem.columns):,} ids; "
        f"validation AUC {learning_curve[-1].metric:.4f}"
    )


STEPS = {
    "generate": generate_log,
    "prepare": prepare_log,
    "fit_spec": fit_spec,
    "transform": transform_training_rows,
    "apply": apply_saved_spec,
    "epoch": train_one_epoch,
}


def measure_step(step: Callable[[Path, int], None], work_directory: Path, row_count: int) -> str:
    start_time = time.perf_counter()
    step(work_directory, row_count)
    elapsed_seconds, peak_kib = (
        time.perf_counter() - start_time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    return (
        f"{elapsed_seconds:6.0f} s {time.process_time():6.0f} CPU s {peak_kib * 1024 / 1e9:5.1f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[450_000, 4_500_000, 45_000_000])
    parser.add_argument("--steps", nargs="+", choices=list(STEPS), default=list(STEPS))
    args = parser.parse_args()
    for row_count in args.rows:
        (work_directory := args.work / str(row_count)).mkdir(parents=True, exist_ok=True)
        for step_name in args.steps:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                measurements = executor.submit(
                    measure_step, STEPS[step_name], work_directory, row_count
                ).result()
            print(f"{row_count:11,} rows  {step_name:10} {measurements}", flush=True)


if __name__ == "__main__":
    main()
