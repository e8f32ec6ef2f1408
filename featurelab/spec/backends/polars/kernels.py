"""The kernel of each operator: a function of the node and of its inputs' columns."""

from typing import Any

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec import ops
from featurelab.spec.aliases import normalize_keys
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.backends.polars.folds import compute_row_folds, hash_lists
from featurelab.spec.backends.polars.lookups import look_up_codes, pool_lists
from featurelab.spec.backends.polars.values import CodeLists, Codes, FoldAssignment, Numbers, Times
from featurelab.spec.codes import FIRST, MISSING, UNSEEN
from featurelab.spec.lists import flatten_lists, get_list_lengths, split_lists
from featurelab.spec.ragged import compute_row_indices
from featurelab.spec.scalars import (
    DAY,
    EXPONENT_TEXT,
    FIRST_WEEKDAY,
    HOUR,
    UnreadableTime,
    describe_rounding,
)
from featurelab.spec.values import (
    convert_to_number,
    convert_to_text,
    convert_to_text_v1,
    get_float_bits,
    validate_float_precision,
)

KERNELS = Dispatcher("Polars")
NUMPY_DTYPES = {pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8}


def validate_raw_input(op: ops.Op, column: pl.Series, column_name: str) -> None:
    """Raise an error if `op` would read a possibly rounded float in `column` as a key or time."""
    if get_float_bits(column.dtype):
        validate_float_precision(column.alias(column_name), op.lossy_float_bits)


@KERNELS.register(ops.ParseNumber)
def parse_number(op: ops.Op, column: pl.Series) -> Numbers:
    if type(column.dtype) in NUMPY_DTYPES:  # a fast path for small batches
        return Numbers(column.to_numpy().astype(float, copy=False))
    numbers = convert_to_number(column)
    return Numbers(numbers.to_numpy(), numbers.is_nan().fill_null(False).to_numpy())


@KERNELS.register(ops.ParseTime)
def parse_time(op: ops.ParseTime, column: pl.Series) -> Times:
    parsed_times = op.time_format.parse_column(column)
    epoch_seconds, is_missing = (
        np.floor(parsed_times["seconds"].to_numpy()),
        parsed_times["seconds"].is_null(),
    )
    is_invalid = ~(
        is_missing.to_numpy() | ((op.earliest <= epoch_seconds) & (epoch_seconds < op.latest))
    )
    if is_invalid.any():
        invalid_value = convert_to_text(column.filter(is_invalid).head(1))[0]
        raise FeaturelabError(str(UnreadableTime(op.column, invalid_value)))
    return Times(epoch_seconds, ~parsed_times["zoned"].fill_null(True).to_numpy())


@KERNELS.register(ops.LocalTime)
def convert_to_local_time(op: ops.LocalTime, times: Times) -> Numbers:
    zone_offsets = np.take(op.zone_offsets, np.searchsorted(op.zone_edges, times.seconds))
    return Numbers(times.seconds + np.where(times.is_local, 0, zone_offsets))


@KERNELS.register(ops.Hour)
def compute_hour(op: ops.Hour, times: Numbers) -> Numbers:
    return Numbers(times.values % DAY // HOUR)


@KERNELS.register(ops.Weekday)
def compute_weekday(op: ops.Weekday, times: Numbers) -> Numbers:
    return Numbers((times.values // DAY + FIRST_WEEKDAY) % 7)


@KERNELS.register(ops.Age)
def compute_age(op: ops.Age, start_times: Numbers, end_times: Numbers) -> Numbers:
    return Numbers(end_times.values - start_times.values)


@KERNELS.register(ops.ListLength)
def count_elements(op: ops.ListLength, column: pl.Series) -> Numbers:
    return Numbers(
        get_list_lengths(split_lists(column, op.separator, op.decodes_json)).astype(float)
    )


@KERNELS.register(ops.ListContains)
def compute_membership(op: ops.ListContains, column: pl.Series, values: pl.Series) -> Numbers:
    for raw_column in (column, values):
        validate_raw_input(op, raw_column, raw_column.name)
    element_lists = split_lists(column, op.separator, op.decodes_json)
    row_indices = compute_row_indices(get_list_lengths(element_lists))
    is_match = (
        (flatten_lists(element_lists) == convert_to_text(values).gather(row_indices))
        .fill_null(False)
        .to_numpy()
    )
    return Numbers(np.bincount(row_indices[is_match], minlength=len(element_lists)).clip(max=1.0))


@KERNELS.register(ops.Categorize)
def categorize_values(op: ops.Categorize, column: pl.Series) -> np.ndarray:
    validate_raw_input(op, column, op.column)
    is_format_1 = op.value_type == "text_v1"
    normalized_texts = (
        convert_to_text_v1(column)
        if is_format_1
        else normalize_keys(convert_to_text(column), op.value_type)
    )
    key_frame = (
        normalized_texts if op.pattern is None else normalized_texts.str.extract(op.pattern)
    ).to_frame("value")
    codes = key_frame.join(op.vocabulary, on="value", how="left", maintain_order="left")["code"]
    if codes.has_nulls() and op.rejects_exponents:
        unseen_texts = normalized_texts.filter(codes.is_null())
        if unseen_texts.str.contains(f"^{EXPONENT_TEXT}$").any():
            raise FeaturelabError(describe_rounding(op.column, 64))
    return codes.fill_null(UNSEEN).set(normalized_texts.is_null(), MISSING).to_numpy()


@KERNELS.register(ops.CategorizeList)
def categorize_lists(op: ops.CategorizeList, column: pl.Series) -> CodeLists:
    validate_raw_input(op, column, op.column)
    element_lists = split_lists(column, op.separator, op.decodes_json)
    return CodeLists(
        categorize_values(op, flatten_lists(element_lists)), get_list_lengths(element_lists)
    )


@KERNELS.register(ops.Bucketize)
def bucketize_numbers(op: ops.Buckets, numbers: Numbers) -> np.ndarray:
    codes = np.add(op.edge_array.searchsorted(numbers.values), FIRST, dtype=np.int32)
    codes[np.isnan(numbers.values)] = MISSING
    if numbers.is_unparsable is not None:
        codes[numbers.is_unparsable] = UNSEEN
    return codes


@KERNELS.register(ops.BucketizeTime)
def bucketize_times(op: ops.BucketizeTime, times: Times) -> np.ndarray:
    bucket_indices = op.edge_array.searchsorted(times.seconds)
    bucket_indices[times.is_local] = np.searchsorted(op.local_edges, times.seconds[times.is_local])
    return np.where(np.isnan(times.seconds), MISSING, FIRST + bucket_indices).astype(np.int32)


@KERNELS.register(ops.HashList)
def hash_code_lists(op: ops.HashList, lists: CodeLists) -> np.ndarray:
    return hash_lists(lists).astype(np.int32)


@KERNELS.register(ops.FoldByRow)
def assign_row_folds(op: ops.FoldByRow, *columns: np.ndarray) -> FoldAssignment:
    return compute_row_folds(columns, op.bitmap)


@KERNELS.register(ops.FoldByCode)
def assign_code_folds(op: ops.FoldByCode, codes: np.ndarray) -> FoldAssignment:
    folds = op.fold_array[codes]
    return FoldAssignment(folds, folds)


@KERNELS.register(ops.IdLookup, ops.BucketLookup, ops.WindowLookup)
def look_up_keys(op: ops.Lookup, *keys: Codes) -> Codes:
    return look_up_codes(op.table, keys)


@KERNELS.register(ops.FoldLookup)
def look_up_keys_by_fold(op: ops.FoldLookup, *inputs: Any) -> Codes:
    return look_up_codes(op.table, inputs[:-1], inputs[-1])


@KERNELS.register(ops.Pool)
def pool_code_lists(op: ops.Pool, lists: CodeLists) -> np.ndarray:
    return pool_lists(op, lists.codes, lists.row_indices, len(lists.lengths))
