"""Operators that look up a combination of codes in a table, and pool the outputs of a list."""

import hashlib
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import Field

from featurelab.io.storage import compute_json_digest
from featurelab.spec.codes import FIRST
from featurelab.spec.lists import PoolName
from featurelab.spec.ops.base import (
    MAX_CODE,
    Edges,
    FittedOp,
    Kind,
    Op,
    TableOp,
    ValueType,
    require_condition,
)
from featurelab.spec.ops.table import LookupTable
from featurelab.spec.state.aggregations import AnyAggregation

MAX_BUCKET_CODES = 256  # buckets are stored in a byte
MAX_KEY_BITS = 127
MAX_LEVEL = 10_000
Encoding = Annotated[str, Field(pattern="^[a-z][a-z0-9_]{0,39}$")]


class Lookup(TableOp):
    """An operator that returns the output of `table` for the input codes, or 0 for an absent key.

    If the first input is a list, each of its elements is looked up, and the output is a list.
    """

    table_field = "table"
    table_prefix = "cross"
    table: LookupTable
    encoding: Encoding  # the family that fitted the table

    @property
    def key_nodes(self) -> tuple[Op, ...]:
        return self.inputs

    @property
    def output_column_count(self) -> int:
        return 1

    def infer_kind(self) -> Kind:
        key_kinds = [node.kind for node in self.key_nodes]
        is_valid = key_kinds[:1] in ([Kind.CODE], [Kind.CODE_LIST]) and set(key_kinds[1:]) <= {
            Kind.CODE
        }
        require_condition(
            is_valid,
            f"{self.name} expects codes, of which only the first may be a list, "
            f"got ({', '.join(key_kinds)})",
        )
        return key_kinds[0]

    def to_frame(self) -> pl.DataFrame:
        return self.table.to_frame()

    @classmethod
    def parse_frame(cls, frame: pl.DataFrame) -> LookupTable:
        return LookupTable.from_frame(frame)

    def validate_data(self) -> None:
        keys, outputs = self.table.keys, self.table.outputs
        table_description = f"the {self.encoding} table of {list(self.columns)!r:.100}"
        key_count, output_count = len(self.key_nodes), self.output_column_count
        require_condition(
            (keys.shape[1], outputs.shape[1]) == (key_count, output_count),
            f"{table_description} needs {key_count} key columns and {output_count} output columns, "
            f"got {keys.shape[1]} and {outputs.shape[1]}",
        )
        is_in_range = min(keys.min(initial=0), outputs.min(initial=0)) >= 0
        is_in_range &= all(keys.max(0, initial=0) < [node.size for node in self.key_nodes])
        is_in_range &= int(outputs.max(initial=0)) < self.size
        if (
            self.kind is Kind.CODE_LIST
        ):  # SQL skips unseen elements, and ONNX pads with missing ones
            is_in_range &= keys[:, 0].min(initial=FIRST) >= FIRST
        require_condition(is_in_range, f"{table_description} has a key or an output out of range")
        require_condition(
            self.table.key_bits <= MAX_KEY_BITS, f"{table_description} has keys of over 127 bits"
        )
        require_condition(
            not self.table.has_duplicate_key(), f"{table_description} has a duplicate key"
        )

    def hash_table(self) -> bytes:
        keys, outputs = self.table.keys, self.table.outputs
        hasher = hashlib.sha256(compute_json_digest([keys.shape, outputs.shape]).encode())
        hasher.update(np.ascontiguousarray(keys.T, "<i4").data)
        output_dtype = "<i4" if self.size > MAX_BUCKET_CODES else "u1"
        hasher.update(np.ascontiguousarray(outputs.T, output_dtype).data)
        return hasher.digest()


class IdLookup(Lookup):
    """A lookup that maps each frequent key to an id below `id_count`."""

    name = "id_lookup"
    encoding: Encoding = "id"
    id_count: int = Field(ge=1, le=MAX_CODE)  # with 0, and the ids reserved for a refresh

    def infer_type(self) -> ValueType:
        return ValueType(self.infer_kind(), self.id_count)

    def validate_data(self) -> None:
        super().validate_data()
        require_condition(
            0 < len(self.table) < self.id_count,
            f"id_lookup needs 1 to id_count - 1 = {self.id_count - 1} keys, got {len(self.table)}",
        )
        require_condition(
            self.table.outputs.dtype != np.uint8, "ids must be 32-bit or 64-bit integers, got uint8"
        )


class BucketLookup(Lookup):
    """A lookup that maps each key to the bucket of a statistic. `edges` are the bucket bounds."""

    name = "bucket_lookup"
    edges: Edges  # of the buckets, in the statistic's unit; only fitting and refreshing read them

    def infer_type(self) -> ValueType:
        return _create_bucket_type(self.infer_kind(), self.edges)


class FoldLookup(BucketLookup):
    """A lookup of an out-of-fold bucket by key and fold. The last of `inputs` is the fold."""

    name = "fold_lookup"

    @property
    def key_nodes(self) -> tuple[Op, ...]:
        return self.inputs[:-1]

    @property
    def output_column_count(self) -> int:
        return self.inputs[-1].size

    def infer_type(self) -> ValueType:
        has_fold = self.inputs and self.inputs[-1].kind is Kind.FOLD
        require_condition(has_fold, "the last input of fold_lookup must be a fold")
        return super().infer_type()

    def validate_data(self) -> None:
        super().validate_data()
        require_condition(len(self.table), "the table of a fold_lookup must not be empty")


class WindowLookup(BucketLookup):
    """A lookup that maps each key to the bucket of `aggregation` over the key's past rows.

    A refresh rebuilds its table.
    """

    name = "window_lookup"
    encoding: Literal["history"] = "history"
    aggregation: AnyAggregation


class Pool(FittedOp):
    """An operator that reduces a list of bucket codes to one code by applying `function`.

    The output is 0 if every input code is 0. Each bucket maps to an integer in `levels`, so every
    backend computes the same sum.
    """

    name = "pool"
    function: PoolName
    levels: tuple[Annotated[int, Field(ge=-MAX_LEVEL, le=MAX_LEVEL)], ...]  # by the input's code
    edges: Edges  # of the buckets of the pooled level

    def infer_type(self) -> ValueType:
        self.validate_inputs(Kind.CODE_LIST)
        require_condition(
            self.inputs[0].output_type.ordered,
            "the input of pool must be a list of ordered buckets",
        )
        require_condition(
            len(self.levels) == self.inputs[0].size,
            f"levels must have a level for each bucket: expected {self.inputs[0].size}, "
            f"got {len(self.levels)}",
        )
        return _create_bucket_type(Kind.CODE, self.edges)


def _create_bucket_type(kind: Kind, edges: tuple[float, ...]) -> ValueType:
    code_count = FIRST + len(edges) + 1
    require_condition(
        code_count <= MAX_BUCKET_CODES, f"{len(edges)} edges give over {MAX_BUCKET_CODES} codes"
    )
    return ValueType(kind, code_count, ordered=True)
