"""Parse decimal-comma numbers in semicolon-delimited files, where 1.234,5 is 1234.5."""

from collections.abc import Collection

import polars as pl
import pyarrow as pa

from featurelab.spec.scalars import MISSING_NUMBERS

GROUP_SEPARATORS = [".", " ", "\u00a0", "\u2009", "\u202f", "'", "\u2019"]
NUMBER_PATTERN = (
    rf"^ *[+−-]?([0-9]+|[1-9][0-9]{{0,2}}([{''.join(GROUP_SEPARATORS)}][0-9]{{3}})+)"
    r"(,[0-9]+)?([eE][+-]?[0-9]+)? *$"
)
REPLACEMENTS = dict.fromkeys(GROUP_SEPARATORS, "") | {",": ".", "−": "-"}
NUMBER_LIST_PATTERN = r"^ *[0-9]+(,[0-9]+){2,} *$"
THOUSANDS_PATTERN = r"^ *[+-]?[1-9][0-9]{0,2},[0-9]{3} *$"  # the comma in 1,234 is ambiguous
PREFILTER_ROWS = 100  # enough to exclude most text columns


def has_decimal_comma(table: pa.Table) -> bool:
    """Return whether a numeric column of `table` has a comma that is not a thousands separator."""
    return any(
        (
            column_values.str.contains(NUMBER_PATTERN)
            & ~column_values.str.contains(THOUSANDS_PATTERN)
        )
        .filter(column_values.str.contains(",", literal=True))
        .any()
        for _, column_values in _find_numeric_columns(table, b",", ())
    )


def convert_decimal_commas(table: pa.Table, verbatim_columns: Collection[str]) -> pa.Table:
    """Return `table` with decimal points in its numeric columns, except `verbatim_columns`."""
    for column_index, column_values in _find_numeric_columns(
        table, b",.", {name.casefold() for name in verbatim_columns}
    ):
        normalized_values = column_values.str.replace_many(REPLACEMENTS)
        converted_values = normalized_values.zip_with(
            column_values.str.contains(NUMBER_PATTERN), column_values
        ).to_arrow()
        table = table.set_column(
            column_index, table.field(column_index), converted_values.cast(pa.string())
        )
    return table


def _find_numeric_columns(
    table: pa.Table, separators: bytes, excluded_columns: Collection[str]
) -> list[tuple[int, pl.Series]]:
    """Return `(index, values)` for each numeric column that contains one of `separators`."""
    numeric_columns = []
    for column_index, (name, column) in enumerate(
        zip(table.column_names, table.columns, strict=True)
    ):
        buffers = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks)
        first_values = pl.Series(column[:PREFILTER_ROWS])
        may_be_numeric = first_values.str.contains(NUMBER_PATTERN).any() or _is_numeric_column(
            first_values
        )
        if name.casefold() in excluded_columns or not may_be_numeric:
            continue
        has_separator = any(separator in buffer for buffer in buffers for separator in separators)
        if has_separator and _is_numeric_column(column_values := pl.Series(column)):
            numeric_columns.append((column_index, column_values))
    return numeric_columns


def _is_numeric_column(column: pl.Series) -> bool:
    """Return whether `column` is numeric, allowing for some invalid values.

    `column` may have one invalid value, or fewer invalid values than decimal-comma numbers.
    """
    distinct_values = column.unique()
    is_number = distinct_values.str.contains(NUMBER_PATTERN)
    invalid_values = distinct_values.filter(~is_number)
    invalid_values = invalid_values.filter(
        ~invalid_values.str.strip_chars().str.to_lowercase().is_in(MISSING_NUMBERS)
    )
    if len(invalid_values) <= 1 and not invalid_values.str.contains(r"[0-9][.,][0-9]").any():
        return True
    decimal_count = distinct_values.filter(is_number).str.contains(",", literal=True).sum()
    return (
        len(invalid_values) < decimal_count
        and not invalid_values.str.contains(NUMBER_LIST_PATTERN).any()
    )
