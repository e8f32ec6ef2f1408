"""The Polars backend's representation of each kind of column.

A raw column is a Polars series, and a column of codes is an int32 array.
"""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from featurelab.spec.lists import flatten_lists, get_list_lengths, nest_elements
from featurelab.spec.ragged import compute_row_indices


class Numbers(NamedTuple):
    """A column of numbers, or of local times in seconds since 1970."""

    values: np.ndarray  # float64, NaN where missing or unparsable
    is_unparsable: np.ndarray | None = None


class Times(NamedTuple):
    seconds: np.ndarray  # float64, NaN where missing
    is_local: np.ndarray


class CodeLists(NamedTuple):
    codes: np.ndarray  # of all the lists, concatenated
    lengths: np.ndarray

    @property
    def row_indices(self) -> np.ndarray:
        """The row index of each element of `codes`."""
        return compute_row_indices(self.lengths)


class FoldAssignment(NamedTuple):
    folds: np.ndarray
    columns: np.ndarray  # the preferred output column: ALL_FOLDS for a row absent from training

    def take_rows(self, row_indices: np.ndarray) -> Self:
        return type(self)(self.folds[row_indices], self.columns[row_indices])


Codes = np.ndarray | CodeLists


def convert_to_series(codes: Codes) -> pl.Series:
    if isinstance(codes, CodeLists):
        return nest_elements(pl.Series(codes.codes), codes.lengths)
    return pl.Series(codes)


def convert_from_series(codes: pl.Series) -> Codes:
    if codes.dtype == pl.List:
        return CodeLists(flatten_lists(codes).to_numpy(), get_list_lengths(codes))
    return codes.to_numpy()
