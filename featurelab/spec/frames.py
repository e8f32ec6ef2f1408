"""Convert between pandas, Polars and Arrow tables."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl
import pyarrow as pa
from narwhals.exceptions import DuplicateError

from featurelab.errors import FeaturelabError, format_error_cause
from featurelab.io.files import validate_unique_names
from featurelab.io.parquet import normalize_column_type
from featurelab.spec.scalars import (
    InvalidValue,
    convert_to_text,
    is_inexact_float,
    is_list_value,
    join_list,
)

DIGEST_KEY = "featurelab.spec_digest"
CONVERSION_ERRORS = (
    *(InvalidValue, UnicodeError, OverflowError, pa.ArrowException),
    *(pl.exceptions.PolarsError, pl.exceptions.PanicException),
)


def _to_narwhals(table: Any) -> nw.DataFrame[Any]:
    native_table = pa.table(table) if isinstance(table, pa.RecordBatch) else table
    try:
        return nw.from_native(native_table, eager_only=True)
    except DuplicateError:
        validate_unique_names(
            [str(name) for name in getattr(native_table, "column_names", native_table.columns)],
            "the input",
        )
        raise
    except TypeError:
        raise FeaturelabError(
            f"expected a pandas, Polars or Arrow table, got {type(table).__name__}"
        ) from None


def list_column_names(table: Any) -> list[str]:
    if isinstance(table, pl.DataFrame):
        return table.columns
    validate_unique_names(column_names := list(map(str, _to_narwhals(table).columns)), "the input")
    return column_names


def list_categorical_columns(table: Any) -> list[str]:
    """Return the columns of `table` that have a categorical dtype, including numeric categories."""
    return [
        str(name)
        for name, dtype in _to_narwhals(table).schema.items()
        if dtype in (nw.Categorical, nw.Enum)
    ]


def to_polars(
    table: Any, required_columns: Sequence[str], to_text: Callable[[Any], str] = convert_to_text
) -> pl.DataFrame:
    """Return `table` as a Polars frame with at least `required_columns`.

    `to_text` converts each value of a pandas object column to a string.
    """
    if isinstance(table, pl.DataFrame):
        return table
    if not required_columns:
        return pl.DataFrame()
    frame = _to_narwhals(table)
    native_table, column_labels = frame.to_native(), {str(label): label for label in frame.columns}
    columns = {name: native_table[column_labels[name]] for name in required_columns}
    if not frame.implementation.is_pyarrow():
        for name, column in columns.items():
            try:
                columns[name] = _from_pandas(column, to_text)
            except CONVERSION_ERRORS as error:
                raise _create_conversion_error(name, error) from error
    arrow_table = pa.table(
        {name: normalize_column_type(columns, name, "the input") for name in required_columns}
    )
    try:
        return pl.Series(
            arrow_table.to_struct_array()
        ).struct.unnest()  # faster than column by column
    except CONVERSION_ERRORS:  # convert column by column, to name the failing column
        return pl.DataFrame(
            [convert_arrow_column(arrow_table[name], name) for name in required_columns]
        )


def _create_conversion_error(name: str, error: BaseException) -> FeaturelabError:
    return FeaturelabError(
        f"cannot read column {name!r} of the input: {format_error_cause(error)}; cast it to a "
        "single type, such as string or integer"
    )


def convert_arrow_column(column: pa.Array | pa.ChunkedArray, name: str) -> pl.Series:
    try:
        return pl.Series(name, normalize_column_type({name: column}, name, "the input"))
    except CONVERSION_ERRORS as error:
        raise _create_conversion_error(name, error) from error


def append_columns(table: Any, new_columns: pl.DataFrame, digest: str) -> Any:
    """Return `table`, in its original type, with `new_columns` appended.

    `digest` is stored in the metadata, except in a Polars frame, which has none.
    """
    if isinstance(table, pl.DataFrame):
        return table.hstack(new_columns)
    if isinstance(table, pa.Table | pa.RecordBatch):
        schema_fields = [
            *table.schema,
            *(pa.field(name, pa.int32()) for name in new_columns.columns),
        ]
        metadata = (table.schema.metadata or {}) | {DIGEST_KEY.encode(): digest}
        output_columns = table.columns + [column.to_arrow() for column in new_columns]
        return (
            table.from_arrays(output_columns, schema=pa.schema(schema_fields, metadata))
            if new_columns.width
            else table.replace_schema_metadata(metadata)
        )
    import pandas as pd  # slow to import, and only needed for pandas input

    if new_columns.width:
        new_frame = pd.DataFrame(
            new_columns.to_numpy(writable=True), table.index, new_columns.columns, copy=False
        )
        output_frame = pd.concat([table, new_frame], axis=1)
        output_frame.columns = output_frame.columns.rename(table.columns.name)
    else:
        output_frame = table.copy()
    output_frame.attrs = table.attrs | {DIGEST_KEY: digest}
    return output_frame


def _from_pandas(column: Any, to_text: Callable[[Any], str]) -> pa.Array | pa.ChunkedArray:
    import pandas as pd  # slow to import, and only needed for pandas input

    dtype = column.dtype
    if isinstance(dtype, pd.StringDtype | pd.ArrowDtype) or dtype in (np.int64, np.float64):
        return pa.array(column.values, from_pandas=True)  # several times faster than the Series
    # Arrow rejects these dtypes, or would convert a period to its ordinal instead of its text.
    is_unsupported = isinstance(dtype, pd.CategoricalDtype | pd.PeriodDtype | pd.SparseDtype)
    if is_unsupported or not getattr(dtype, "isnative", True):
        value_type = column.cat.categories.dtype if dtype == "category" else dtype
        value_type = dtype.subtype if isinstance(dtype, pd.SparseDtype) else value_type
        is_float = value_type.kind == "f"  # its width decides which integers are exact
        column = column.astype(f"f{value_type.itemsize}" if is_float else object)
    if column.dtype != object or pd.api.types.infer_dtype(column) in ("string", "boolean"):
        return pa.array(column, from_pandas=True)
    column_values = column.tolist()
    python_types = set(map(type, column_values))
    if dict in python_types:
        return pa.nulls(len(column_values), pa.list_(pa.struct([("key", pa.null())])))
    if any(
        issubclass(python_type, list | tuple | set | np.ndarray) for python_type in python_types
    ):
        return _convert_lists(column_values)
    if _has_inexact_float(column_values):
        return pa.array(column_values, from_pandas=True)
    # Objects may be of mixed types, and Arrow would round a large id among them to a float.
    return pa.array([to_text(value) for value in column_values], pa.large_string())


def _has_inexact_float(values: list[Any]) -> bool:
    """Return whether any of `values` is a float that may be a rounded integer.

    Such values must remain floats, so that a field which reads them as keys can reject them.
    """
    has_floats = any(
        issubclass(python_type, float | np.floating) for python_type in set(map(type, values))
    )
    return has_floats and any(map(is_inexact_float, values))


def _convert_lists(values: list[Any]) -> pa.Array:
    """Return an Arrow array of the object column `values`, some of which are lists."""
    if any(isinstance(value, str) and value.startswith("[") for value in values):
        return pa.array(map(join_list, values), pa.large_string())
    lists = [list(value) if is_list_value(value) else [value] for value in values]
    if _has_inexact_float(list(chain.from_iterable(lists))):
        return pa.array(lists, from_pandas=True)
    return pa.array(
        [list(map(convert_to_text, elements)) for elements in lists], pa.list_(pa.large_string())
    )
