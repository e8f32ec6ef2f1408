"""Read Parquet, and convert Arrow types that Polars does not support."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, open_file

BATCH_ROWS = 262_144
UUID_BYTE_COUNT = 16
UUID_GROUPS = "^(.{8})(.{4})(.{4})(.{4})"
PASSTHROUGH_TYPES = (pa.large_string(), pa.string(), pa.float64(), pa.int64())


def is_parquet(file: Location) -> bool:
    with open_file(file) as stream:
        return stream.read(4) == b"PAR1"


def read_parquet(file: Location) -> Iterator[pa.Table]:
    """Yield an empty table with the schema of `file`, then its rows in batches."""
    # In nanoseconds, Spark's INT96 times would wrap around after the year 2262.
    with (
        open_file(file) as stream,
        pq.ParquetFile(stream, coerce_int96_timestamp_unit="us") as parquet_file,
    ):
        schema, physical_types = (
            parquet_file.schema_arrow,
            [leaf_column.physical_type for leaf_column in parquet_file.schema],
        )
        if "INT96" in physical_types:
            leaf_types = iter(physical_types)
            schema = pa.schema(
                [_set_int96_time_zone(field, leaf_types) for field in schema], schema.metadata
            )
        yield pa.Table.from_batches([], schema)
        for batch in parquet_file.iter_batches(BATCH_ROWS):
            table = pa.Table.from_batches([batch])
            yield table.cast(schema) if "INT96" in physical_types else table


def _set_int96_time_zone(field: pa.Field, leaf_types: Iterator[str]) -> pa.Field:
    """Return `field` with its INT96 timestamps in UTC. Arrow reads them as timezone-naive."""
    data_type = field.type
    if pa.types.is_struct(data_type):
        data_type = pa.struct(
            [_set_int96_time_zone(child_field, leaf_types) for child_field in data_type]
        )
    elif pa.types.is_map(data_type):
        data_type = pa.map_(
            *(
                _set_int96_time_zone(entry_field, leaf_types)
                for entry_field in (data_type.key_field, data_type.item_field)
            )
        )
    elif pa.types.is_nested(data_type):
        child_field = _set_int96_time_zone(data_type.value_field, leaf_types)
        data_type = data_type if child_field == data_type.value_field else pa.list_(child_field)
    elif next(leaf_types) == "INT96":
        data_type = pa.timestamp("us", data_type.tz or "UTC")
    return field.with_type(data_type)


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def is_list_type(data_type: pa.DataType) -> bool:
    return any(
        predicate(data_type)
        for predicate in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    )


def is_binary_type(data_type: pa.DataType) -> bool:
    return not pa.types.is_nested(data_type) and "binary" in str(get_value_type(data_type))


def has_uuids(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is the UUID type or a list of UUIDs."""
    return isinstance(data_type.value_type if is_list_type(data_type) else data_type, pa.UuidType)


def _format_uuids(column: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the UUIDs, or UUID lists, in `column` as canonical hyphenated strings."""
    is_list = is_list_type(column.type)
    binary_column = column.cast(pa.large_list(pa.binary(16)) if is_list else pa.binary(16))
    bytes_expression = pl.element() if is_list else pl.first()
    text_expression = bytes_expression.bin.encode("hex").str.replace(UUID_GROUPS, "$1-$2-$3-$4-")
    frame = (
        pl.Series("uuid", binary_column)
        .to_frame()
        .select(pl.first().list.eval(text_expression) if is_list else text_expression)
    )
    return frame.to_arrow().column(0)


def normalize_column_type(
    table: pa.Table | dict[str, Any], name: str, source_name: str
) -> pa.ChunkedArray:
    """Return the column `name` of `table` in a type that Polars supports.

    Binary values are decoded as UTF-8, since Impala and Hive write strings as binary. They remain
    binary if some are UUIDs, which the spec's string conversion decodes.
    """
    column = table[name]
    if column.type in PASSTHROUGH_TYPES:
        return column
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    data_type = get_value_type(column.type)
    if pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type):
        return pa.chunked_array([column.to_pylist()], pa.large_list(data_type.value_type))
    if has_uuids(data_type):
        return _format_uuids(column)
    if isinstance(data_type, pa.BaseExtensionType):
        column = column.cast(data_type := data_type.storage_type)
    if pa.types.is_timestamp(data_type) and (data_type.tz or "").endswith((":30", ":45")):
        return column.cast(pa.timestamp(data_type.unit, "UTC"))  # Polars has no zone such as +05:30
    if pa.types.is_decimal(data_type) and data_type.precision <= 38:
        return column.cast(pa.decimal128(data_type.precision, data_type.scale))
    if pa.types.is_decimal(data_type):
        text = pc.replace_substring_regex(column.cast(pa.string()), r"^0E-\d+$", "0")
        return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0*$", r"\1")
    if not is_binary_type(data_type):
        return column
    column = column.cast(pa.large_binary())
    with suppress(pa.ArrowInvalid):
        return column.cast(pa.large_string())
    try:
        column.filter(pc.not_equal(pc.binary_length(column), UUID_BYTE_COUNT)).cast(
            pa.large_string()
        )
    except pa.ArrowInvalid as error:
        raise FeaturelabError(
            f"column {name!r} of {source_name} contains bytes that are neither UTF-8 text nor a "
            "UUID; write them as text"
        ) from error
    return column
