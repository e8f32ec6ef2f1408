"""Operators that assign a row to a fold, as a function of the row's codes."""

import hashlib
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import numpy as np
import polars as pl
from pydantic import Field

from featurelab.spec.ops.base import (
    MAX_CODE,
    FittedOp,
    Kind,
    Op,
    TableOp,
    ValueType,
    require_condition,
)
from featurelab.spec.ops.fields import Categorize, CategorizeList
from featurelab.spec.scalars import ALL_FOLDS, FOLDS, HASH_MODULUS, UNSEEN

MAX_HASHED_INPUTS = 64


class HashList(Op):
    """An order-independent hash of a list's in-vocabulary elements."""

    name = "hash_list"

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.CODE_LIST)
        require_condition(
            isinstance(self.inputs[0], CategorizeList),
            f"the input of hash_list must be a categorize_list, got {self.inputs[0].name}",
        )
        return ValueType(Kind.CODE, HASH_MODULUS)


class FoldByRow(TableOp):
    """An operator that assigns a fold by hashing the input codes.

    A row that is absent from `bitmap` also selects the output column ALL_FOLDS.
    """

    name = "fold_by_row"
    table_field = "bitmap"
    table_prefix = "marks"
    by: ClassVar[str] = "row"
    bitmap: np.ndarray | None = None  # a Bloom filter of the training rows; not in format 1

    def infer_type(self) -> ValueType:
        self.validate_inputs(*[Kind.CODE] * len(self.inputs))
        return ValueType(Kind.FOLD, FOLDS if self.bitmap is None else ALL_FOLDS + 1)

    def to_frame(self) -> pl.DataFrame:
        return pl.DataFrame({"word": self.bitmap})

    @classmethod
    def parse_frame(cls, frame: pl.DataFrame) -> np.ndarray:
        is_valid = frame.schema == {"word": pl.Int32} and not frame.is_empty()
        is_valid = is_valid and bool((frame["word"] >= 0).all(ignore_nulls=False))
        require_condition(
            is_valid,
            "a bitmap must have the column `word`, with integers from 0, "
            f"got {len(frame)} rows of {frame.schema!r:.100}",
        )
        return frame["word"].to_numpy()

    def validate_data(self) -> None:
        is_valid = 0 < len(self.inputs) <= MAX_HASHED_INPUTS
        require_condition(
            is_valid, f"fold_by_row needs 1 to {MAX_HASHED_INPUTS} inputs, got {len(self.inputs)}"
        )

    def hash_table(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.bitmap, "<i4").data).digest()


class FoldByCode(FittedOp):
    """An operator that assigns a fold by indexing `folds` with the row's day or group code."""

    name = "fold_by_code"
    by: Literal["day", "group"]
    folds: tuple[Annotated[int, Field(ge=0, le=MAX_CODE)], ...]  # by the input's code

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.CODE)
        require_condition(
            len(self.folds) == self.inputs[0].size,
            f"folds must have a fold for each code: expected {self.inputs[0].size}, "
            f"got {len(self.folds)}",
        )
        return ValueType(Kind.FOLD, max(self.folds) + 1)

    @cached_property
    def fold_array(self) -> np.ndarray:
        return np.array(self.folds)

    def validate_data(self) -> None:
        expected_fold = self.size - 1 if self.by == "day" else ALL_FOLDS
        require_condition(
            self.folds[UNSEEN] == expected_fold >= ALL_FOLDS,
            f"new rows have the fold {self.folds[UNSEEN]}, "
            f"expected {max(expected_fold, ALL_FOLDS)}",
        )
        is_category = isinstance(self.inputs[0], Categorize)
        require_condition(
            is_category or self.by == "day",
            "the input of fold_by_code must be a categorize if `by` is 'group', "
            f"got {self.inputs[0].name}",
        )


Fold = FoldByRow | FoldByCode
