"""Reject input whose id or time columns have lost precision by being stored as floats."""

from collections.abc import Sequence

import pyarrow as pa

from featurelab.data.sources import Source
from featurelab.data.text_table import TextTable
from featurelab.errors import FeaturelabError
from featurelab.io.parquet import get_value_type, is_list_type
from featurelab.spec.backends.polars import validate_floats
from featurelab.spec.frames import to_polars
from featurelab.spec.graph import sort_nodes
from featurelab.spec.ops import Categorize, Field, ParseTime
from featurelab.spec.scalars import FLOAT_LIMITS, LIST_DELIMITER, describe_rounding
from featurelab.spec.values import convert_to_number

# As a CSV writer prints an id that a 64-bit float has rounded.
ROUNDED_ID_TEXT = r"^-?[1-9]\.[0-9]{13,16}[eE]\+?1[6-9]$"
FRACTION_TEXT = r"^-?[0-9]+\.[0-9]*[1-9]$"  # a column with such a value contains no ids
NUMERIC_HINT = "; if the column is a quantity, add it to --numeric"


def validate_source_floats(
    sources: Sequence[Source], table: TextTable, fields: Sequence[Field]
) -> None:
    """Raise if one of `fields` reads possibly rounded floats as keys or times.

    `table` contains `sources` as text without data types, so each float column is read again from
    `sources`.
    """
    time_columns = {node.column for node in sort_nodes(fields) if isinstance(node, ParseTime)}
    for field in fields:
        if isinstance(field, Categorize):
            if field.column in time_columns:  # epoch nanoseconds need not be exact
                continue
            vocabulary_values = field.vocabulary["value"]
            has_rounded_text = vocabulary_values.str.contains(ROUNDED_ID_TEXT).any()
            if has_rounded_text and not vocabulary_values.str.contains(FRACTION_TEXT).any():
                raise FeaturelabError(describe_rounding(field.column, 64) + NUMERIC_HINT)
        for source in sources:
            if any(
                _may_be_rounded(source, table, field, column_name) for column_name in field.columns
            ):
                _validate_batches(source, field)


def _may_be_rounded(source: Source, table: TextTable, field: Field, name: str) -> bool:
    schemas = source.table.schemas.values() if source.files else []
    data_types = [
        get_value_type(schema.field(name).type) for schema in schemas if name in schema.names
    ]
    data_types = [
        data_type.value_type if is_list_type(data_type) else data_type for data_type in data_types
    ]
    bit_widths = [
        data_type.bit_width for data_type in data_types if pa.types.is_floating(data_type)
    ]
    if not bit_widths or min(bit_widths) > max(
        node.lossy_float_bits for node in sort_nodes([field])
    ):
        return False
    numbers = convert_to_number(table.load_column(name).values.str.split(LIST_DELIMITER).explode())
    return (numbers.abs() >= FLOAT_LIMITS[min(bit_widths)]).any()


def _validate_batches(source: Source, field: Field) -> None:
    column_names = list(field.columns)
    for file, batch in source.read_batches(column_names):
        try:
            validate_floats(field, to_polars(batch, column_names))
        except FeaturelabError as error:
            raise FeaturelabError(f"in {file}, {error}{NUMERIC_HINT}") from error
