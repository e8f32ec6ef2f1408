"""The batch backend, which evaluates a graph column by column with Polars and NumPy."""

from featurelab.spec.backends.polars.evaluation import (
    assign_folds,
    compute_number,
    encode_field,
    encode_values,
    evaluate_nodes,
    validate_floats,
)
from featurelab.spec.backends.polars.folds import create_bitmap, hash_lists
from featurelab.spec.backends.polars.kernels import KERNELS, parse_time
from featurelab.spec.backends.polars.lookups import explode_keys, find_keys, pool_levels, pool_lists
from featurelab.spec.backends.polars.values import CodeLists, FoldAssignment, Numbers

__all__ = [
    "KERNELS",
    "CodeLists",
    "FoldAssignment",
    "Numbers",
    "assign_folds",
    "compute_number",
    "create_bitmap",
    "encode_field",
    "encode_values",
    "evaluate_nodes",
    "explode_keys",
    "find_keys",
    "hash_lists",
    "parse_time",
    "pool_levels",
    "pool_lists",
    "validate_floats",
]
