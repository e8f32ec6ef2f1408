"""Apply a spec in this process, with a backend selected by the input's row count."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from featurelab.spec.backends.hash_index import KeyIndex
from featurelab.spec.backends.polars import evaluate_nodes
from featurelab.spec.backends.polars.small_batches import SmallBatchProgram
from featurelab.spec.backends.polars.values import convert_from_series, convert_to_series
from featurelab.spec.backends.row.program import RowFunction, compile_row_function
from featurelab.spec.ops import Lookup, Op

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

MAX_SMALL_BATCH_ROWS = 10_000  # beyond this, joins are faster


class Runtime:
    """The compiled programs of a spec. Each is compiled on first use."""

    def __init__(self, spec: "CrossSpec") -> None:
        self._spec = spec

    @cached_property
    def _key_index(self) -> KeyIndex:
        return KeyIndex([node for node in self._spec.nodes if isinstance(node, Lookup)])

    @cached_property
    def _small_batch_program(self) -> SmallBatchProgram:
        return SmallBatchProgram(self._spec, self._key_index)

    @cached_property
    def transform_row(self) -> RowFunction:
        return compile_row_function(self._spec, self._key_index)

    def transform_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self._spec.crosses and 0 < len(frame) <= MAX_SMALL_BATCH_ROWS:
            return self._small_batch_program.compute_features(frame)
        return _evaluate_features(self._spec, frame, {})


def encode_fields(
    spec: "CrossSpec", frame: pl.DataFrame, precomputed_codes: Mapping[int, pl.Series]
) -> list[pl.Series]:
    node_values: dict[Op, Any] = {}
    return [
        precomputed_codes[field_index]
        if field_index in precomputed_codes
        else convert_to_series(*evaluate_nodes([field], frame, node_values))
        for field_index, field in enumerate(spec.fields)
    ]


def compute_features(
    spec: "CrossSpec", codes: Sequence[pl.Series], backfilled_features: Mapping[str, np.ndarray]
) -> pl.DataFrame:
    field_code_pairs = zip(spec.fields, codes, strict=True)
    node_values: dict[Op, Any] = {
        field: convert_from_series(column) for field, column in field_code_pairs
    }
    for feature in spec.crosses:
        if feature.name in backfilled_features:
            node_values[feature.node] = backfilled_features[feature.name].astype(np.int32)
    return _evaluate_features(spec, None, node_values)


def _evaluate_features(
    spec: "CrossSpec", frame: pl.DataFrame | None, values: dict[Op, Any]
) -> pl.DataFrame:
    outputs = evaluate_nodes([feature.node for feature in spec.crosses], frame, values)
    name_output_pairs = zip(spec.sizes, outputs, strict=True)
    return pl.DataFrame([pl.Series(name, codes, pl.Int32) for name, codes in name_output_pairs])
