"""Write predictions.parquet: the test scores, with the columns that join them to the input."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from featurelab.data.dataset import Dataset
from featurelab.data.parsing import ROW_COUNTS_FILE
from featurelab.data.targets import Targets
from featurelab.io.storage import read_json
from featurelab.pipeline.context import Run
from featurelab.pipeline.evaluation_rows import compute_cutoffs
from featurelab.pipeline.retrain import Fits
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.values import convert_to_number

BATCH_ROWS = 1_000_000


def write_test_scores(path: Path, test_targets: Targets, fits: Fits) -> None:
    """Write to `path` the predicted mean of each test row, per model, arm and seed in `fits`."""
    labels = test_targets.labels.astype(test_targets.objective.label_type)
    label_frame = pl.DataFrame({"row": np.arange(len(test_targets)), "label": labels})
    tables = (
        label_frame.with_columns(
            model=pl.lit(model),
            arm=pl.lit(arm),
            seed=seed,
            score=test_targets.objective.compute_mean(fit.load_logits("test").astype(np.float64)),
        ).to_arrow()
        for model, fits_by_arm in fits.items()
        for arm, seed_fits in fits_by_arm.items()
        for seed, fit in enumerate(seed_fits)
    )
    _write_tables(path, tables)


def write_predictions(
    path: Path, scores_path: Path, run: Run, dataset: Dataset, spec: CrossSpec
) -> None:
    """Copy `scores_path` to `path`, adding each test row's source location and role columns.

    This function runs outside the cached jobs, whose fingerprints cover file contents but not file
    names.
    """
    metadata_columns = _locate_test_rows(dataset, run.input_files) | _load_role_columns(
        run, dataset, spec
    )
    row_metadata = pl.DataFrame(metadata_columns)
    with pq.ParquetFile(scores_path) as scores_file:
        batches = map(pl.DataFrame, scores_file.iter_batches(BATCH_ROWS))
        tables = (batch.hstack(row_metadata[batch["row"]]).to_arrow() for batch in batches)
        _write_tables(path, tables)


def _write_tables(path: Path, tables: Iterator[pa.Table]) -> None:
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)


def _locate_test_rows(dataset: Dataset, files: Sequence[str]) -> dict[str, pl.Series]:
    """Return the `file` (from `files`) and zero-based `file_row` of each test row of `dataset`."""
    row_indices = dataset.read_row_indices("test")
    file_row_offsets = np.cumsum([0, *read_json(dataset.directory / "raw" / ROW_COUNTS_FILE)])
    file_indices = np.searchsorted(file_row_offsets, row_indices, side="right") - 1
    file_paths = pl.Series(files or [None], dtype=pl.String)  # the generated log has no file
    return {
        "file": file_paths.gather(file_indices),
        "file_row": pl.Series(row_indices - file_row_offsets[file_indices]),
    }


def _load_role_columns(run: Run, dataset: Dataset, spec: CrossSpec) -> dict[str, pl.Series]:
    """Return the time, group, weight and cutoff columns of the test rows of `dataset`, by name.

    A column that `run.settings` or `spec` does not define is omitted.
    """
    settings, role_columns = run.settings, {}

    def load_text(column: str) -> pl.Series:
        return dataset.read_raw_rows("test", [column]).to_series()

    if dataset.load_split("test", with_codes=False).days is not None:
        role_columns["time"] = _to_datetimes(dataset.load_times()[dataset.read_row_indices("test")])
    if group_column := settings.group or settings.auc_within:
        role_columns["group"] = load_text(group_column)
    if settings.weight:
        role_columns["weight"] = convert_to_number(load_text(settings.weight))
    if (cutoffs := compute_cutoffs(dataset, "test", spec)) is not None:
        role_columns["cutoff"] = _to_datetimes(cutoffs)
    return role_columns


def _to_datetimes(epoch_seconds: np.ndarray) -> pl.Series:
    return pl.Series(epoch_seconds * 1_000_000).cast(pl.Datetime("us", "UTC"))
