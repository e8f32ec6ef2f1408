"""Find keys in a lookup table, and pool the outputs of a list."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from featurelab.spec.backends.polars.values import CodeLists, Codes, FoldAssignment
from featurelab.spec.codes import FIRST, UNSEEN
from featurelab.spec.lists import PoolName, pool_values
from featurelab.spec.ops import LookupTable, Pool

MAX_DIRECT_KEYS = 1 << 20  # up to this many possible keys, an array replaces the hash join
_indexes: WeakKeyDictionary[LookupTable, np.ndarray | pl.DataFrame] = WeakKeyDictionary()


def look_up_codes(
    table: LookupTable, keys: Sequence[Codes], folds: FoldAssignment | None = None
) -> Codes:
    """Return the outputs of `table` for `keys`: one list per row if `keys[0]` is a list column."""
    key_columns, row_indices = explode_keys(keys)
    if folds and row_indices is not None:
        folds = folds.take_rows(row_indices)
    outputs = gather_outputs(table, find_keys(table, key_columns), folds)
    return CodeLists(outputs, keys[0].lengths) if isinstance(keys[0], CodeLists) else outputs


def explode_keys(keys: Sequence[Codes]) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return `(key_columns, row_indices)` for `keys`.

    If `keys[0]` is a list column, there is one key per element. Otherwise `row_indices` is None.
    """
    first_key, other_keys = keys[0], list(map(np.asarray, keys[1:]))
    if not isinstance(first_key, CodeLists):
        return [first_key, *other_keys], None
    row_indices = first_key.row_indices
    return [first_key.codes, *(codes.take(row_indices) for codes in other_keys)], row_indices


def find_keys(table: LookupTable, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the 1-based row index in `table` of each key in `columns`, or 0 if it is absent."""
    if (key_index := _indexes.get(table)) is None:
        key_index = _indexes[table] = _build_index(table)
    packed_keys = _pack_keys(table, columns)
    if isinstance(key_index, np.ndarray):
        return key_index.take(packed_keys.to_numpy())
    joined_keys = packed_keys.to_frame("key").join(
        key_index, on="key", how="left", maintain_order="left"
    )
    return joined_keys["row"].fill_null(0).to_numpy()


def gather_outputs(
    table: LookupTable, table_rows: np.ndarray, folds: FoldAssignment | None = None
) -> np.ndarray:
    """Return the int32 outputs of `table` at `table_rows`, the result of `find_keys`."""
    if folds is None:
        return table.padded_outputs.take(table_rows)
    row_offsets = table_rows - 1
    outputs = table.output_columns.take(folds.columns * len(table) + row_offsets)
    if table.lacks_new_row_outputs:
        fold_outputs = table.output_columns.take(folds.folds * len(table) + row_offsets)
        outputs = np.where(outputs == UNSEEN, fold_outputs, outputs)
    return np.multiply(outputs, table_rows > 0, dtype=np.int32, casting="unsafe")


def pool_levels(
    function: PoolName,
    levels: Sequence[int],
    codes: np.ndarray,
    row_indices: np.ndarray,
    row_count: int,
) -> np.ndarray:
    """Return, for each row, the `levels` of its nonzero `codes`, pooled by `function`.

    The result is NaN for a row that has no nonzero code.
    """
    is_seen = codes != UNSEEN
    return pool_values(function, np.take(levels, codes[is_seen]), row_indices[is_seen], row_count)


def pool_lists(op: Pool, codes: np.ndarray, row_indices: np.ndarray, row_count: int) -> np.ndarray:
    """Return each row's bucket code under `op`. `row_indices[i]` is the row of `codes[i]`."""
    pooled_levels = pool_levels(op.function, op.levels, codes, row_indices, row_count)
    bucket_codes = FIRST + np.searchsorted(op.edges, pooled_levels)
    return np.where(np.isnan(pooled_levels), UNSEEN, bucket_codes).astype(np.int32)


def _pack_keys(table: LookupTable, columns: Sequence[np.ndarray]) -> pl.Series:
    """Return each key in `columns` as an exact mixed-radix integer, using `table.radices`.

    Six columns of a million codes fit in 128 bits.
    """
    key_bits = table.key_bits
    dtype = pl.Int32 if key_bits < 32 else pl.Int64 if key_bits < 64 else pl.Int128
    packed_key = pl.lit(0, dtype)
    for key_column_index, radix in enumerate(table.radices):
        packed_key = packed_key * radix + pl.nth(key_column_index).clip(upper_bound=radix - 1).cast(
            dtype
        )
    return (
        pl.DataFrame({str(column_index): codes for column_index, codes in enumerate(columns)})
        .select(packed_key)
        .to_series()
    )


def _build_index(table: LookupTable) -> np.ndarray | pl.DataFrame:
    packed_keys = _pack_keys(table, [codes.astype(np.int32) for codes in table.keys.T])
    table_rows = np.arange(1, len(packed_keys) + 1, dtype=np.int32)
    if math.prod(table.radices) > MAX_DIRECT_KEYS:
        return pl.DataFrame({"key": packed_keys, "row": table_rows})
    direct_index = np.zeros(math.prod(table.radices), np.int32)
    direct_index[packed_keys.to_numpy()] = table_rows
    return direct_index
