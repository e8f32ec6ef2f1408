"""Aggregate a log by time bucket: a short interval that lies within one day and one period."""

import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from featurelab.spec.codes import MISSING
from featurelab.spec.lists import join_lists, split_lists
from featurelab.spec.ops import Categorize, CategorizeList, Field, is_list
from featurelab.spec.state.log import Log

BLOCK_ROWS = 4_000_000
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MISSING_PREFIX = "missing:"
MIN_DISTINCT_ROWS = 10  # fewer may all be duplicates by coincidence


class RowHasher:
    """A hasher of a row's time, label, weight and columns.

    The hash function must not change, because stored checksums depend on it.
    """

    def __init__(self, log: Log, fields: Sequence[Field], value_columns: Sequence[str]) -> None:
        self._log, self._fields, self._value_columns = log, fields, value_columns

    @cached_property
    def _columns(self) -> list[tuple[np.ndarray, np.ndarray]]:
        hashed_columns = [_hash_values(self._log, field) for field in self._fields]
        for column in map(self._log.read_column, self._value_columns):
            hashed_columns.append((_hash_texts(column.values), column.ids))
        return hashed_columns

    def hash_rows(self, indices: np.ndarray) -> np.ndarray:
        log = self._log
        # With a label time, a positive is a separate entry, and the row's hash must not change.
        row_hashes = (log.times[indices] * 2 + (log.positive_weights[indices] > 0)).astype(
            np.uint64
        )
        hash_terms = [
            value_hashes.take(value_ids[indices]) for value_hashes, value_ids in self._columns
        ]
        if log.is_weighted:
            hash_terms.append(log.row_weights[indices].view(np.uint64))
        for term in hash_terms:
            row_hashes = (row_hashes * HASH_MULTIPLIER + term) * HASH_MULTIPLIER
            row_hashes ^= row_hashes >> np.uint64(32)
        return row_hashes

    def are_rows_duplicated(self, indices: np.ndarray) -> bool:
        """Return whether the rows at `indices` are two or more exact copies of one set of rows."""
        occurrence_counts = np.unique(self.hash_rows(indices), return_counts=True)[1]
        return len(occurrence_counts) >= MIN_DISTINCT_ROWS and np.gcd.reduce(occurrence_counts) > 1


def _hash_values(log: Log, field: Field) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each distinct value of `field` in `log`, and each row's value index.

    A categorical field is hashed by text, since its codes change at a refresh.
    """
    if not isinstance(field, Categorize):
        return log.encode_field(field).value_codes.astype(np.uint32), log.encode_field(field).ids
    texts = (column := log.read_column(field.column)).values
    if isinstance(field, CategorizeList):
        texts = join_lists(split_lists(texts, field.separator, field.decodes_json))
    return _hash_texts(texts), column.ids


def _hash_texts(texts: pl.Series) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, texts.fill_null("").cast(pl.Binary)), np.uint32, len(texts))


def aggregate_time_buckets(
    log: Log,
    fields: Sequence[Field],
    hasher: RowHasher,
    latest_time: int,
    hashed_times: tuple[float, float],
) -> pl.DataFrame:
    """Return the sums of the included entries, grouped by `slot`, `period` and `is_new`.

    `is_new` is true for entries after `latest_time`. The sums are `rows`, `checksum`, `weight`,
    `positives` and, per key column, the weight of the rows with a missing value. `rows` is 0 for a
    bucket that contains only label entries. The checksum covers the rows in the inclusive time
    range `hashed_times`.
    """
    encoded_columns = {
        field.column: log.encode_field(field) for field in fields if not is_list(field)
    }
    block_tables, included_indices = [], np.flatnonzero(log.is_included)
    for block_start in range(0, max(len(included_indices), 1), BLOCK_ROWS):
        block_indices = included_indices[block_start : block_start + BLOCK_ROWS]
        entry_times, row_weights = log.times[block_indices], log.row_weights[block_indices]
        is_row, checksums = row_weights > 0, np.zeros(len(block_indices), np.int64)
        if (
            is_hashed := is_row
            & (entry_times >= hashed_times[0])
            & (entry_times <= hashed_times[1])
        ).any():
            checksums[is_hashed] = hasher.hash_rows(block_indices[is_hashed]) >> np.uint64(34)
        columns = {
            "slot": log.calendar.get_time_buckets(entry_times),
            "period": log.available_periods[block_indices].astype(np.int32),
            "is_new": entry_times > latest_time,
            "rows": is_row,
            "checksum": checksums,
            "weight": row_weights,
            "positives": log.positive_weights[block_indices],
        }
        for name, encoded_column in encoded_columns.items():
            columns[MISSING_PREFIX + name] = (
                row_weights
                * (encoded_column.value_codes == MISSING)[encoded_column.ids[block_indices]]
            )
        block_tables.append(pl.DataFrame(columns).group_by("slot", "period", "is_new").sum())
    bucket_totals = (
        pl.concat(block_tables).group_by("slot", "period", "is_new").sum().sort("slot", "is_new")
    )
    return bucket_totals.cast({"rows": pl.Int64, "weight": pl.Float64, "positives": pl.Float64})


def sum_time_buckets(tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables).group_by("slot", "period").sum().sort("slot")
