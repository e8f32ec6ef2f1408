"""The pipeline stage that builds arms by applying saved specs to ranges of the raw rows."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from featurelab.data.dataset import Dataset
from featurelab.data.history_log import read_dataset_log
from featurelab.io.files import CODES_FORMAT, ROW_GROUP_SIZE
from featurelab.pipeline.arms import STALE_PREFIX, Arm, SavedSpec, write_priors
from featurelab.pipeline.context import Run
from featurelab.spec.backends.polars import encode_field
from featurelab.spec.dictionary_columns import EncodedColumn, get_field_input
from featurelab.spec.ops import Field, is_list
from featurelab.spec.scalars import DAY
from featurelab.spec.state.backfill import compute_outputs

STALE_DAYS = 3
ROWS_PER_JOB = 4_000_000  # rows of each split in one job
BATCH_ROWS = 1_000_000  # each batch builds its own hash tables, so larger is faster


def build_arms(run: Run, dataset: Dataset, specs: dict[str, SavedSpec | None]) -> dict[str, Arm]:
    """Return an arm for each of `specs`. A spec of None denotes the baseline.

    The keys of `specs` are used in the job names, so they must be unique within `run`.
    """
    row_ranges = [
        (start_index, start_index + ROWS_PER_JOB)
        for start_index in range(0, max(dataset.row_counts.values()), ROWS_PER_JOB)
    ]
    backfill_jobs = {
        arm_name: run.create_job(
            f"backfill-{arm_name}", write_backfill, Path, dataset=dataset, spec=spec
        )
        for arm_name, spec in specs.items()
        if spec and spec.has_history
    }
    backfill_directories = dict(
        zip(backfill_jobs, run.execute_jobs("transform", list(backfill_jobs.values())), strict=True)
    )
    transform_jobs = {
        arm_name: [
            run.create_job(
                f"transform-{arm_name}-{range_index}",
                transform_row_range,
                Path,
                dataset=dataset,
                spec=spec,
                row_range=row_range,
                backfill_directory=backfill_directories.get(arm_name),
            )
            for range_index, row_range in enumerate(row_ranges)
            if spec
        ]
        for arm_name, spec in specs.items()
    }
    run.execute_jobs(
        "transform", [job for prior_jobs in transform_jobs.values() for job in prior_jobs]
    )
    arms = {
        arm_name: Arm(
            dataset, specs[arm_name], tuple(job.directory for job in transform_jobs[arm_name])
        )
        for arm_name in specs
    }
    prior_jobs = [
        run.create_job(f"priors-{arm_name}", write_priors, Path, arm=arm)
        for arm_name, arm in arms.items()
    ]
    prior_directories = zip(arms, run.execute_jobs("tune", prior_jobs), strict=True)
    return {
        arm_name: replace(arms[arm_name], priors=prior_directory)
        for arm_name, prior_directory in prior_directories
    }


def write_backfill(directory: Path, dataset: Dataset, spec: SavedSpec) -> None:
    """Write the fresh and stale history features of `spec` on `dataset` to `directory`.

    Each array has shape (features, rows). The log is aggregated without the state of `spec`, since
    a champion's state includes these rows. Stale test rows use the history of the first test
    period, and stale promotion rows use the history from `STALE_DAYS` days earlier.
    """
    cross_spec = spec.load_spec()
    assert cross_spec.history
    history_log = read_dataset_log(dataset, cross_spec.history)
    stale_periods = history_log.periods - history_log.calendar.count_periods(STALE_DAYS * DAY)
    if len(test_indices := dataset.read_row_indices("test")):
        stale_periods[test_indices] = history_log.periods[test_indices].min()
    for file_prefix, periods in (("", history_log.periods), (STALE_PREFIX, stale_periods)):
        feature_outputs = compute_outputs(cross_spec, history_log, periods)
        np.save(directory / f"{file_prefix}outputs.npy", np.stack(list(feature_outputs.values())))


def transform_row_range(
    directory: Path,
    dataset: Dataset,
    spec: SavedSpec,
    row_range: tuple[int, int],
    backfill_directory: Path | None = None,
) -> None:
    """Write the features of `spec` for the rows `row_range` of each split to `directory`.

    `row_range` is a `(start, stop)` pair of row indices.
    """
    cross_spec = spec.load_spec()
    schema = pa.schema([(name, pa.int32()) for name in cross_spec.sizes])
    # The backfill has computed the history features, so their fields need no codes.
    unused_field_indices = cross_spec.history_fields if backfill_directory else []
    field_encoders = [
        None if field_index in unused_field_indices else _create_field_encoder(dataset, field)
        for field_index, field in enumerate(cross_spec.fields)
    ]
    split_variants = [("", split) for split in dataset.row_counts]
    split_variants += [
        (STALE_PREFIX, split) for split in ("promotion", "test") if backfill_directory
    ]
    history_names = [cross.name for cross in cross_spec.crosses if cross.aggregation]
    for file_prefix, split in split_variants:
        row_indices, output_path = (
            dataset.read_row_indices(split)[slice(*row_range)],
            directory / f"{file_prefix}{split}.parquet",
        )
        backfill_outputs = (
            np.load(backfill_directory / f"{file_prefix}outputs.npy", mmap_mode="r")
            if backfill_directory
            else []
        )
        with pq.ParquetWriter(output_path, schema, **CODES_FORMAT) as writer:
            for batch_start in range(0, len(row_indices), BATCH_ROWS):
                batch_indices = row_indices[batch_start : batch_start + BATCH_ROWS]
                field_codes = [
                    encoder(batch_indices) if encoder else pl.Series() for encoder in field_encoders
                ]
                history_outputs = {
                    name: output[batch_indices]
                    for name, output in zip(history_names, backfill_outputs, strict=True)
                }
                writer.write_table(
                    cross_spec.compute_features(field_codes, history_outputs).to_arrow(),
                    ROW_GROUP_SIZE,
                )


def _create_field_encoder(dataset: Dataset, field: Field) -> Callable[[np.ndarray], pl.Series]:
    """Return a function that maps row indices to the codes of `field` in `dataset`.

    Each distinct value is encoded only once.
    """
    column = get_field_input(field, dataset.load_column, dataset.derived_columns)
    if is_list(field):
        encoded_lists = encode_field(field, column.values.to_frame(field.column))
        return lambda row_indices: encoded_lists.gather(column.ids[row_indices])
    encoded_column = EncodedColumn.from_column(field, column)
    return lambda row_indices: pl.Series(encoded_column[row_indices])
