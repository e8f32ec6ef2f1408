"""The ONNX nodes of each operator.

A number or a time is a double in UTC, and NaN if it is missing. A list has the shape (rows,
elements), padded with missing values. A fold is `(fold_index, preferred_output_column)`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featurelab.spec import ops, scalars
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.backends.onnx.graph import DOUBLE, INT, Value
from featurelab.spec.backends.onnx.text import categorize_text, normalize_elements, normalize_text
from featurelab.spec.codes import FIRST, MISSING, UNSEEN
from featurelab.spec.ops.lookups import MAX_LEVEL
from featurelab.spec.scalars import DAY, FIRST_WEEKDAY, HASH_MODULUS, HOUR, WORD_BITS

TENSORS = Dispatcher("ONNX")  # each function takes the node and its inputs' tensors


@TENSORS.register(ops.ParseNumber)
def parse_number(op: ops.ParseNumber, numbers: Value) -> Value:
    return numbers


@TENSORS.register(ops.ParseTime)
def parse_time(op: ops.ParseTime, numbers: Value) -> Value:
    epoch_seconds = numbers.apply_op("Floor")
    is_invalid = (epoch_seconds < float(op.earliest)).apply_op(
        "Or", epoch_seconds > op.latest - 1.0
    )
    numbers.graph.add_failure_check(
        is_invalid, f"the time {op.column!r} must be in epoch seconds, or NaN"
    )
    return epoch_seconds


@TENSORS.register(ops.LocalTime)
def convert_to_local_time(op: ops.LocalTime, seconds: Value) -> Value:
    zone_offsets = np.array(op.zone_offsets, float)
    return seconds + seconds.count_edges_below(op.zone_edges).gather_from_table(zone_offsets)


def _compute_remainder(numbers: Value, divisor: float) -> Value:
    return numbers - (numbers / divisor).apply_op("Floor") * divisor


@TENSORS.register(ops.Hour)
def compute_hour(op: ops.Hour, seconds: Value) -> Value:
    return _compute_remainder((seconds / float(HOUR)).apply_op("Floor"), 24.0)


@TENSORS.register(ops.Weekday)
def compute_weekday(op: ops.Weekday, seconds: Value) -> Value:
    return _compute_remainder((seconds / float(DAY)).apply_op("Floor") + float(FIRST_WEEKDAY), 7.0)


@TENSORS.register(ops.Age)
def compute_age(op: ops.Age, start_time: Value, end_time: Value) -> Value:
    return end_time - start_time


@TENSORS.register(ops.ListLength)
def count_elements(op: ops.ListLength, texts: Value) -> Value:
    return (
        (~normalize_elements(op, texts).compare_equal(""))
        .cast_to_type(INT)
        .reduce_rows()
        .cast_to_type(DOUBLE)
    )


@TENSORS.register(ops.ListContains)
def compute_membership(op: ops.ListContains, texts: Value, values: Value) -> Value:
    elements = normalize_elements(op, texts)
    is_match = elements.compare_equal(normalize_text(values).append_axis()).apply_op(
        "And", ~elements.compare_equal("")
    )
    return is_match.cast_to_type(INT).reduce_rows("ReduceMax").cast_to_type(DOUBLE)


@TENSORS.register(ops.Categorize)
def categorize_values(op: ops.Categorize, texts: Value) -> Value:
    return categorize_text(op, normalize_text(texts, op.value_type == "text_v1"))


@TENSORS.register(ops.CategorizeList)
def categorize_lists(op: ops.CategorizeList, texts: Value) -> Value:
    return categorize_text(op, normalize_elements(op, texts))


@TENSORS.register(ops.Bucketize, ops.BucketizeTime)
def bucketize_numbers(op: ops.Buckets, numbers: Value) -> Value:
    return numbers.apply_op("IsNaN").select_values(
        MISSING, numbers.count_edges_below(op.edges) + FIRST
    )


@TENSORS.register(ops.HashList)
def hash_lists(op: ops.HashList, codes: Value) -> Value:
    hash_terms = (codes > FIRST - 1).select_values(codes * codes % HASH_MODULUS, 0)
    return hash_terms.reduce_rows() % HASH_MODULUS


@TENSORS.register(ops.FoldByRow)
def assign_row_folds(op: ops.FoldByRow, *columns: Value) -> tuple[Value, Value]:
    row_hashes = columns[0].graph.add_constant(1)
    for codes in columns:
        row_hashes = (row_hashes + codes) * scalars.HASH_MULTIPLIER % HASH_MODULUS
    fold_indices = row_hashes % scalars.FOLDS
    if op.bitmap is None:
        return fold_indices, fold_indices
    bitmap_words = (row_hashes % len(op.bitmap)).gather_from_table(op.bitmap).cast_to_type(INT)
    membership_bits = (
        bitmap_words / (row_hashes % WORD_BITS).gather_from_table(1 << np.arange(WORD_BITS)) % 2
    )
    return fold_indices, membership_bits.compare_equal(0).select_values(
        scalars.ALL_FOLDS, fold_indices
    )


@TENSORS.register(ops.FoldByCode)
def assign_code_folds(op: ops.FoldByCode, codes: Value) -> tuple[Value, Value]:
    fold_indices = codes.gather_from_table(list(op.folds))
    return fold_indices, fold_indices


@TENSORS.register(ops.IdLookup, ops.BucketLookup, ops.WindowLookup)
def look_up_keys(op: ops.Lookup, *keys: Value) -> Value:
    table_rows, flat_outputs = _find_keys(op, keys)
    return table_rows.gather_from_table(flat_outputs).cast_to_type(INT)


@TENSORS.register(ops.FoldLookup)
def look_up_keys_by_fold(op: ops.FoldLookup, *inputs: Any) -> Value:
    table_rows, flat_outputs = _find_keys(op, inputs[:-1])
    row_offsets = table_rows * op.output_column_count
    fold_output, first_output = (
        (row_offsets + _broadcast_over_elements(op, output_column))
        .gather_from_table(flat_outputs)
        .cast_to_type(INT)
        for output_column in inputs[-1]
    )
    return first_output.compare_equal(UNSEEN).select_values(fold_output, first_output)


def _broadcast_over_elements(op: ops.Lookup, value: Value) -> Value:
    """Return the per-row `value` reshaped to broadcast over list elements, if `op` has any."""
    return value.append_axis() if op.kind is ops.Kind.CODE_LIST else value


def _find_keys(op: ops.Lookup, keys: Sequence[Value]) -> tuple[Value, Value]:
    """Return the 1-based row index of `keys` in `op.table` (0 if absent), and the flat outputs.

    The outputs start with a row of zeros. If the packed key would overflow, its leading columns are
    renumbered densely.
    """
    table_keys, radices = op.table.keys, [node.size for node in op.key_nodes]
    packed_keys, packed_table_keys, key_bound = (
        keys[0],
        table_keys[:, 0].astype(np.int64),
        radices[0],
    )
    for codes, radix, table_codes in zip(keys[1:], radices[1:], table_keys.T[1:], strict=True):
        if key_bound * radix >= 1 << 63:
            distinct_keys, packed_table_keys = np.unique(packed_table_keys, return_inverse=True)
            distinct_count = len(distinct_keys)
            packed_keys = packed_keys.map_keys(
                [-1, *distinct_keys.tolist()], range(-1, distinct_count), distinct_count
            )
            key_bound = distinct_count + 1
        packed_keys, packed_table_keys = (
            packed_keys * radix + _broadcast_over_elements(op, codes),
            packed_table_keys * radix + table_codes,
        )
        key_bound *= radix
    flat_outputs = np.insert(op.table.outputs, 0, UNSEEN, axis=0).ravel()
    return (
        packed_keys.map_keys(
            [-1, *packed_table_keys.tolist()], range(len(packed_table_keys) + 1), 0
        ),
        packed_keys.graph.add_constant(flat_outputs.astype(np.min_scalar_type(-op.size - 256))),
    )


@TENSORS.register(ops.Pool)
def pool_codes(op: ops.Pool, codes: Value) -> Value:
    is_seen, levels = codes > UNSEEN, codes.gather_from_table(list(op.levels))
    seen_count = is_seen.cast_to_type(INT).reduce_rows()
    reduction_op, identity_element = (
        ("ReduceMax", -MAX_LEVEL) if op.function == "max" else ("ReduceSum", 0)
    )
    pooled_values = (
        is_seen.select_values(levels, identity_element)
        .reduce_rows(reduction_op)
        .cast_to_type(DOUBLE)
    )
    if op.function == "mean":
        pooled_values = pooled_values / seen_count.cast_to_type(DOUBLE)
    return (seen_count > 0).select_values(pooled_values.count_edges_below(op.edges) + FIRST, UNSEEN)
