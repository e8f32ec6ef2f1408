"""Measurement of a spec's size and serving latency."""

import timeit
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from featurelab.spec.cross_spec import CrossSpec

SINGLE_ROW_CALL_COUNT, BATCH_ROW_COUNT = 200, 10_000
MAX_SINGLE_ROW_KEY_COUNT = (
    1_000_000  # a larger spec is timed in batches only, since its dictionaries are large
)


@dataclass(frozen=True)
class ServingCost:
    input_columns: list[str]
    key_count: int
    stored_bytes: int
    state_bytes: int  # the part of `stored_bytes` that only a refresh or a backfill reads
    batch_seconds: float  # per row of a batch
    row_seconds: float | None  # for `transform_row`


def measure_serving_cost(
    spec: CrossSpec, spec_directory: Path, rows: pl.DataFrame
) -> ServingCost | None:
    """Return the size of `spec_directory` and the latency on `rows`, or None if `spec` is empty."""
    if not spec.crosses:
        return None
    key_count = sum(cross.key_count for cross in spec.crosses)
    rows = spec.move_times_to_cutoff(rows)
    # A short table is oversampled, so that per-batch overhead does not dominate the per-row time.
    rows = rows.sample(BATCH_ROW_COUNT, with_replacement=len(rows) < BATCH_ROW_COUNT, seed=0)
    single_rows = (
        rows.head(SINGLE_ROW_CALL_COUNT).to_dicts() if key_count <= MAX_SINGLE_ROW_KEY_COUNT else []
    )
    batch_duration, single_rows_duration = (
        min(timeit.repeat(transform, number=1, repeat=2))  # the first call builds the indexes
        for transform in (
            lambda: spec.cross_columns(rows),
            lambda: [*map(spec.transform_row, single_rows)],
        )
    )
    file_sizes = {file.name: file.stat().st_size for file in spec_directory.iterdir()}
    state_bytes = sum(
        file_size
        for file_name, file_size in file_sizes.items()
        if file_name.startswith(("cells_", "slots"))
    )
    row_seconds = single_rows_duration / len(single_rows) if single_rows else None
    return ServingCost(
        spec.feature_columns,
        key_count,
        sum(file_sizes.values()),
        state_bytes,
        batch_duration / len(rows),
        row_seconds,
    )
