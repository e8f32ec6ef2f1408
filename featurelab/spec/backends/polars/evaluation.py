"""Evaluate operator nodes on a Polars DataFrame."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from featurelab.spec import ops
from featurelab.spec.backends.polars import kernels
from featurelab.spec.backends.polars.values import FoldAssignment, convert_to_series
from featurelab.spec.graph import sort_nodes


def evaluate_nodes(
    roots: Iterable[ops.Op], frame: pl.DataFrame | None, values: dict[ops.Op, Any] | None = None
) -> list[Any]:
    """Return the output column of each of `roots`, in the representation of `values.py`.

    `values` is a cache of outputs by node, and is updated in place. `frame` may be None if no raw
    column is needed.
    """
    node_cache = {} if values is None else values
    return [_evaluate_node(root, frame, node_cache) for root in roots]


def _evaluate_node(node: ops.Op, frame: pl.DataFrame | None, cache: dict[ops.Op, Any]) -> Any:
    if type(node) is ops.Input and frame is not None:
        return frame.get_column(node.column)
    if (node_output := cache.get(node)) is None:
        kernel = kernels.KERNELS.get_function(node)
        node_output = kernel(
            node, *(_evaluate_node(input_node, frame, cache) for input_node in node.inputs)
        )
        if type(node) is not ops.ParseNumber:  # cheap to recompute, and large to cache
            cache[node] = node_output
    return node_output


def encode_field(field: ops.Field, frame: pl.DataFrame) -> pl.Series:
    """Return the code, or list of codes, that `field` assigns to each row of `frame`."""
    return convert_to_series(evaluate_nodes([field], frame)[0])


def encode_values(field: ops.Field, values: pl.Series) -> pl.Series:
    """Return the codes of `values` under `field`.

    `values` contains scalars, the elements of lists, or the values of a derived number.
    """
    if isinstance(field, ops.Categorize):
        return pl.Series(kernels.categorize_values(field, values))
    if isinstance(field, ops.Bucketize):
        return pl.Series(kernels.bucketize_numbers(field, kernels.parse_number(field, values)))
    return pl.Series(_evaluate_on_columns(field, [values]))


def compute_number(node: ops.Op, columns: Sequence[pl.Series]) -> pl.Series:
    """Return the Float64 output of `node`, with null for missing values.

    `columns` contains one series for each name in `node.columns`, in the same order.
    """
    return pl.Series(_evaluate_on_columns(node, columns).values, dtype=pl.Float64).fill_nan(None)


def assign_folds(fold: ops.Fold, columns: Iterable[np.ndarray]) -> FoldAssignment:
    """Return each row's fold under the node `fold`.

    `columns` contains one array of codes for each of `fold.inputs`.
    """
    return kernels.KERNELS.get_function(fold)(fold, *columns)


def validate_floats(root: ops.Op, frame: pl.DataFrame) -> None:
    """Raise an error if `root` would read a possibly rounded float in `frame` as a key or time."""
    for node in sort_nodes([root]):
        for input_node in node.inputs:
            if isinstance(input_node, ops.Input):
                kernels.validate_raw_input(node, frame[input_node.column], input_node.column)


def _evaluate_on_columns(node: ops.Op, columns: Sequence[pl.Series]) -> Any:
    named_columns = [
        column.alias(column_name) for column_name, column in zip(node.columns, columns, strict=True)
    ]
    return evaluate_nodes([node], pl.DataFrame(named_columns))[0]
