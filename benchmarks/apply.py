"""Benchmark the throughput and latency of a 40-cross spec on a generated Criteo-shaped table."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("POLARS_MAX_THREADS", "1")  # single-threaded, like the reference lookup

import numpy as np
import polars as pl
from fitting import fit_crosses

from featurelab import CrossSpec
from featurelab.data.dataset import Dataset
from featurelab.data.prepare import prepare_dataset
from featurelab.settings import Settings

CARDINALITIES = np.geomspace(4, 1_000_000, 26).astype(int)
CROSS_ORDERS = [2] * 20 + [3] * 12 + [4] * 8
LOAD_SCRIPT = """
import mmap, sys, time
from featurelab import CrossSpec
def get_rss_mb(): return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6
def report_step(step):
    print(f"  {step:27} {time.time() - start:10.2f} s, {get_rss_mb() - initial_rss_mb:.0f} MB")
initial_rss_mb, start = get_rss_mb(), time.time()
spec = CrossSpec.load(sys.argv[1])
report_step("load")
spec.transform_row(spec.samples[0]["row"])
report_step("and the first transform_row")
"""


def generate_table(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return a table of `row_count` rows with a label and Criteo's 39 columns, 5% of them null.

    The columns are long-tailed counts and ids.
    """
    columns = {
        f"I{column_index}": pl.Series(rng.lognormal(2, 2, row_count).astype(int))
        for column_index in range(13)
    }
    for column_index, cardinality in enumerate(CARDINALITIES):
        columns[f"C{column_index}"] = "id" + pl.Series(rng.zipf(1.2, row_count) % cardinality).cast(
            pl.String
        )
    nullable_columns = {
        column_name: column.set(pl.Series(rng.random(row_count) < 0.05), None)
        for column_name, column in columns.items()
    }
    return pl.DataFrame(nullable_columns).with_columns(label=rng.random(row_count) < 0.25)


def build_reference_lookup(spec: CrossSpec, codes: np.ndarray) -> Callable[[], list[list[int]]]:
    """Return the published implementation: one dictionary lookup per cross and row of `codes`."""
    lookup_dicts = [
        dict(zip(map(tuple, table.keys.tolist()), table.outputs[:, 0].tolist(), strict=True))
        for table in (cross.lookup.table for cross in spec.crosses if cross.lookup)
    ]
    return lambda: [
        [table.get(tuple(row), 0) for row in codes[:, spec.get_field_indices(cross.node)]]
        for cross, table in zip(spec.crosses, lookup_dicts, strict=True)
    ]


def time_calls(function: Callable[[], Any], repeat_count: int) -> np.ndarray:
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return np.array(durations)


def benchmark_spec(spec: CrossSpec, table: pl.DataFrame, spec_directory: Path) -> None:
    codes = spec.encode_fields(table)
    code_throughput = len(table) / np.median(time_calls(lambda: spec.compute_features(codes), 3))
    print(f"  from integer codes          {code_throughput:10,.0f} rows/s")
    if spec.folds is None:
        sample_codes = np.stack([field_codes.to_numpy()[:20_000] for field_codes in codes], 1)
        reference_lookup = build_reference_lookup(spec, sample_codes)
        assert np.array_equal(
            np.transpose(reference_lookup()),
            spec.compute_features(codes)[: len(sample_codes)].to_numpy(),
        )
        reference_throughput = len(sample_codes) / np.median(time_calls(reference_lookup, 3))
        print(
            f"  per-row dictionary          {reference_throughput:10,.0f} rows/s; "
            f"featurelab is {code_throughput / reference_throughput:.0f}×"
        )
    raw_throughput = len(table) / np.median(time_calls(lambda: spec.transform(table), 1))
    print(f"  from raw values             {raw_throughput:10,.0f} rows/s")

    rows = table[:20_000].to_dicts()
    seconds_per_row = np.median(time_calls(lambda: list(map(spec.transform_row, rows)), 3)) / len(
        rows
    )
    print(f"  one row                     {seconds_per_row * 1e6:10.0f} µs")
    batch_offsets = itertools.cycle(range(0, len(rows), 500))

    pandas_batches = {
        start_index: table.slice(start_index, 500).to_pandas()
        for start_index in range(0, len(rows), 500)
    }

    def transform_row_batch() -> Any:
        start_index = next(batch_offsets)
        return list(map(spec.transform_row, rows[start_index : start_index + 500]))

    for scenario_name, transform_request in (
        ("rows", transform_row_batch),
        ("Polars", lambda: spec.transform(table.slice(next(batch_offsets), 500))),
        ("pandas", lambda: spec.transform(pandas_batches[next(batch_offsets)])),
    ):
        p99_seconds = np.percentile(time_calls(transform_request, 300), 99)
        print(
            f"  500 candidates as {scenario_name:9} {p99_seconds * 1000:10.1f} ms at p99",
            flush=True,
        )
    spec.save(spec_directory)
    environment = os.environ | {"POLARS_MAX_THREADS": str(os.cpu_count())}
    subprocess.run([sys.executable, "-c", LOAD_SCRIPT, spec_directory], check=True, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted-rows", type=int, default=300_000)
    parser.add_argument("--rows", type=int, default=262_144, help="number of rows to transform")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    cross_keys = [
        sorted(rng.choice(39, cross_order, replace=False).tolist()) for cross_order in CROSS_ORDERS
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        generate_table(args.fitted_rows, rng).write_parquet(work_directory / "log.parquet")
        prepare_dataset(
            work_directory, Settings.build(data=work_directory / "log.parquet", label="label")
        )
        table = generate_table(args.rows, rng)
        for spec in (
            fit_crosses(Dataset(work_directory), cross_keys, "id"),
            fit_crosses(Dataset(work_directory), cross_keys, "rate"),
        ):
            key_count = sum(cross.key_count for cross in spec.crosses)
            print(f"{len(spec.crosses)} {spec.crosses[0].encoding} crosses, {key_count:,} keys")
            benchmark_spec(spec, table, work_directory / "spec")


if __name__ == "__main__":
    main()
