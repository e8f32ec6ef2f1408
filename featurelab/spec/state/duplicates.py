"""Find the partition files of a log that duplicate all or some rows of another file."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from featurelab.spec.scalars import HOUR
from featurelab.spec.state.anomalies import Anomaly
from featurelab.spec.state.log_file import LogFile
from featurelab.spec.state.merge import MergePlan
from featurelab.spec.state.profiles import MIN_Z_SCORE
from featurelab.spec.time_zones import compute_local_days

MIN_FILE_FRACTION = 0.1  # of a file's rows in one hour; fewer may be retried deliveries
MIN_DAY_FRACTION = 0.01  # of a day's rows
MIN_DUPLICATE_ROWS = MIN_Z_SCORE**2
MAX_COMPARED_ROWS = 4_000_000  # a longer log is sampled by hash, which keeps equal rows together


def find_duplicate_files(plan: MergePlan, files: Sequence[LogFile]) -> Iterator[Anomaly]:
    """Yield an anomaly for each group of `files` that contain exactly the same rows."""
    log, files_by_signature = plan.log, dict[tuple[int, int], list[LogFile]]()
    for file in files:
        if log.is_included[file.row_slice].any():
            signature = len(file.rows), int(log.times[file.row_slice].sum())
            files_by_signature.setdefault(signature, []).append(file)
    for first_file, *other_files in files_by_signature.values():
        if any(
            plan.hasher.are_rows_duplicated(np.r_[first_file.rows, file.rows])
            for file in other_files
        ):
            day = log.calendar.get_day(int(log.times[first_file.row_slice].max()))
            yield Anomaly(day, f"two files contain the same {len(first_file.rows):,} rows")


def find_duplicate_row_anomalies(
    plan: MergePlan, files: Sequence[LogFile], days: Collection[int]
) -> Iterator[Anomaly]:
    """Yield an anomaly for each of `days` on which many rows occur in more than one of `files`.

    Candidate days are selected by the columns that history reads, and confirmed on all columns,
    since different events often share a time, a label and a key.
    """
    if not (days and (files := _select_overlapping_files(plan.log.times, files))):
        return
    sampling_stride = -(-sum(len(file.rows) for file in files) // MAX_COMPARED_ROWS)
    sampled_rows = pl.concat(
        _sample_rows(plan, file, days, sampling_stride).with_columns(
            part=pl.lit(file_index, pl.Int32)
        )
        for file_index, file in enumerate(files)
    )
    day_row_counts = plan.row_buckets.group_by("day").agg(pl.sum("rows")).rows()
    min_counts = {
        day: max(MIN_DAY_FRACTION * row_count / sampling_stride, MIN_DUPLICATE_ROWS)
        for day, row_count in day_row_counts
    }
    candidate_days = _count_duplicates(sampled_rows, min_counts)["day"]
    rehashed_tables = []
    candidate_rows = sampled_rows.filter(pl.col("day").is_in(candidate_days.implode()))
    for (file_index,), file_rows in candidate_rows.partition_by("part", as_dict=True).items():
        full_hashes = files[file_index].hash_full_rows()[file_rows["row"].to_numpy()]
        rehashed_tables.append(
            file_rows.with_columns(hash=file_rows["hash"].to_numpy() ^ full_hashes)
        )
    if rehashed_tables:
        duplicate_counts = _count_duplicates(pl.concat(rehashed_tables), min_counts).filter(
            "is_significant"
        )
        for day, row_count in duplicate_counts.select("day", "repeated").rows():
            yield Anomaly(
                day, f"about {row_count * sampling_stride:,} rows repeat those of another file"
            )


def _select_overlapping_files(times: np.ndarray, files: Sequence[LogFile]) -> list[LogFile]:
    """Return the `files` whose range of `times` intersects the range of another file."""
    files = [file for file in files if file.rows]
    if len(files) < 2:
        return []
    start_times = np.array([times[file.row_slice].min() for file in files])
    end_times = np.array([times[file.row_slice].max() for file in files])
    started_counts = np.searchsorted(np.sort(start_times), end_times, "right")
    ended_counts = np.searchsorted(np.sort(end_times), start_times, "left")
    return [files[file_index] for file_index in np.flatnonzero(started_counts - ended_counts > 1)]


def _sample_rows(
    plan: MergePlan, file: LogFile, days: Collection[int], stride: int
) -> pl.DataFrame:
    """Return a 1-in-`stride` hash sample of the included rows of `file` on `days`.

    The columns are `row` (the index within `file`), `day`, `hour` and `hash`.
    """
    log = plan.log
    row_times = log.times[file.row_slice]
    row_days = compute_local_days(row_times, log.calendar.zone)
    row_indices = np.flatnonzero(log.is_included[file.row_slice] & np.isin(row_days, list(days)))
    row_hashes = plan.hasher.hash_rows(row_indices + file.rows.start)
    columns = {
        "row": row_indices,
        "day": row_days[row_indices],
        "hour": row_times[row_indices] // HOUR,
    }
    return pl.DataFrame(columns | {"hash": row_hashes}).filter(row_hashes % np.uint64(stride) == 0)


def _count_duplicates(rows: pl.DataFrame, min_counts: Mapping[int, float]) -> pl.DataFrame:
    """Return a table of the days on which `rows` has at least `min_counts` cross-file duplicates.

    `min_counts` maps each day to its threshold. The column `repeated` is the duplicate count, and
    `is_significant` is true if the cross-file duplicate rate significantly exceeds the within-file
    rate.
    """
    occurrence_count, total_count = pl.col("count"), pl.col("total")
    hash_counts = rows.group_by("day", "hour", "part", "hash").agg(count=pl.len().cast(pl.Int64))
    hash_counts = hash_counts.with_columns(total=occurrence_count.sum().over("hash"))
    file_counts = hash_counts.group_by("day", "hour", "part").agg(
        rows=occurrence_count.sum(),
        shared=occurrence_count.filter(total_count > occurrence_count).sum(),
        inner_pairs=(occurrence_count * (occurrence_count - 1)).sum() / 2,
        cross_pairs=(occurrence_count * (total_count - occurrence_count)).sum() / 2,
    )
    # If rows were assigned to m files at random, a pair would be split m - 1 times as often as not.
    shared_count, other_file_count = pl.col("shared"), pl.col("other_parts")
    day_counts = (
        file_counts.with_columns(other_parts=pl.len().over("day", "hour").cast(pl.Int64) - 1)
        .group_by("day")
        .agg(
            repeated=shared_count.filter(shared_count >= MIN_FILE_FRACTION * pl.col("rows")).sum()
            // 2,
            is_significant=pl.sum("cross_pairs")
            > 2 * (other_file_count * pl.col("inner_pairs")).sum()
            + 2 * MIN_Z_SCORE * other_file_count.max(),
        )
    )
    day_thresholds = pl.Series([min_counts[day] for day in day_counts["day"]], dtype=pl.Float64)
    return day_counts.filter(pl.col("repeated") >= day_thresholds).sort("day")
