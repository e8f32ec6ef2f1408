"""The table of a lookup operator."""

import math
import mmap
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from featurelab.spec.ops.base import require_condition
from featurelab.spec.scalars import ALL_FOLDS, UNSEEN


@dataclass(frozen=True, eq=False)
class LookupTable:
    keys: np.ndarray  # (key_count, key_columns) codes
    outputs: np.ndarray  # (key_count, 1), or (key_count, folds)

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def create_empty(cls, key_column_count: int) -> Self:
        return cls(np.zeros((0, key_column_count), np.int32), np.zeros((0, 1), np.uint8))

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        key_count = sum(name.startswith("key_") for name in frame.columns)
        expected_names = _name_columns("key", key_count) + _name_columns(
            "output", frame.width - key_count
        )
        has_expected_columns = frame.columns == expected_names and 0 < key_count < frame.width
        require_condition(
            has_expected_columns,
            "a lookup table must have key columns and then output columns, "
            f"got {frame.columns!r:.100}",
        )
        has_integers = set(frame.dtypes[:key_count]) <= {pl.Int32, pl.Int64}
        has_integers &= set(frame.dtypes[key_count:]) <= {pl.UInt8, pl.Int32, pl.Int64}
        has_integers &= not any(column.has_nulls() for column in frame)
        require_condition(
            has_integers,
            f"a lookup table must contain integers and no nulls, got {frame.dtypes!r:.100}",
        )
        columns = frame.get_columns()
        return cls(
            _stack_columns(columns[:key_count], may_narrow=True),
            _stack_columns(columns[key_count:]),
        )

    def to_frame(self) -> pl.DataFrame:
        key_schema = dict.fromkeys(_name_columns("key", self.keys.shape[1]), pl.Int32)
        output_names = _name_columns("output", self.outputs.shape[1])
        key_frame = pl.DataFrame(self.keys, key_schema, orient="row")
        return key_frame.hstack(pl.DataFrame(self.outputs, output_names, orient="row"))

    @cached_property
    def radices(self) -> list[int]:
        """The radix of each key column, for packing a key into one integer.

        It allows one digit value per code up to the column's maximum, and one for all larger codes.
        """
        return [max_code + 2 for max_code in self.keys.max(0, initial=0).tolist()]

    @property
    def key_bits(self) -> int:
        return math.prod(self.radices).bit_length()

    def has_duplicate_key(self) -> bool:
        if self.key_bits > 63:
            return pl.DataFrame(self.keys, orient="row").n_unique() < len(self)
        packed_keys = np.zeros(len(self), np.int64)
        for codes, radix in zip(self.keys.T, self.radices, strict=True):
            packed_keys *= radix
            packed_keys += codes
        packed_keys.sort()
        return bool((packed_keys[1:] == packed_keys[:-1]).any())

    @cached_property
    def output_columns(self) -> np.ndarray:
        """The outputs as a contiguous (folds, key_count) array, which is a view if loaded."""
        return np.ascontiguousarray(self.outputs.T)

    @cached_property
    def padded_outputs(self) -> np.ndarray:
        """The first output column, with UNSEEN prepended at index 0."""
        return np.r_[UNSEEN, self.outputs[:, 0]].astype(np.int32)

    @cached_property
    def lacks_new_row_outputs(self) -> bool:
        """Whether any key has output 0 in the column ALL_FOLDS, which a refresh can cause."""
        return not self.output_columns[ALL_FOLDS : ALL_FOLDS + 1].all()


def _name_columns(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def _stack_columns(columns: list[pl.Series], may_narrow: bool = False) -> np.ndarray:
    """Return `columns` as a (rows, columns) array in an anonymous mmap.

    The memory is unmapped when a `KeyIndex` replaces the keys. With `may_narrow`, values that fit
    are stored as uint16.
    """
    column_arrays = [column.to_numpy() for column in columns]
    dtype = np.result_type(*column_arrays)
    if may_narrow and all(
        0 <= array.min(initial=0) <= array.max(initial=0) < 1 << 16 for array in column_arrays
    ):
        dtype = np.dtype(np.uint16)
    shape = len(column_arrays), len(column_arrays[0])
    buffer = mmap.mmap(-1, math.prod(shape) * dtype.itemsize + 1, access=mmap.ACCESS_COPY)
    return np.stack(column_arrays, out=np.ndarray(shape, dtype, buffer), casting="unsafe").T
