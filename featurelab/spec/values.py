"""Convert columns of any dtype to text or numbers. `scalars.py` has the scalar equivalents."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec import scalars
from featurelab.spec.scalars import FLOAT_LIMITS, INT64_LIMIT, MISSING_NUMBERS, NULL_TEXT

FLOAT_BITS: dict[Any, int] = {pl.Float16: 16, pl.Float32: 32, pl.Float64: 64}


def get_float_bits(dtype: pl.DataType) -> int:
    """Return the bit width of `dtype`, or of its elements if it is a list; 0 if not a float."""
    scalar_type = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    return FLOAT_BITS.get(scalar_type.base_type(), 0)


def validate_float_precision(column: pl.Series, max_bits: int) -> None:
    """Raise if `column` has a float of at most `max_bits` bits that may be a rounded integer."""
    if 0 < (bit_width := get_float_bits(column.dtype)) <= max_bits:
        scalar_values = column.alias("value").explode() if column.dtype.is_nested() else column
        magnitudes = np.abs(scalar_values.to_numpy())
        if ((magnitudes >= FLOAT_LIMITS[bit_width]) & (magnitudes < np.inf)).any():
            raise FeaturelabError(scalars.describe_rounding(column.name, bit_width))


def _decode_binary(column: pl.Series) -> pl.Series:
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:  # not all of it is UTF-8
        distinct_values = column.alias("value").drop_nulls().unique()
    try:
        decoded_texts = pl.Series(map(scalars.decode_bytes, distinct_values), dtype=pl.String)
    except scalars.InvalidValue as error:
        raise FeaturelabError(f"in column {column.name!r}, {error}") from None
    return column.alias("value").replace_strict(distinct_values, decoded_texts)


def _to_scalar_column(column: pl.Series) -> pl.Series:
    """Return `column` with extension and binary dtypes decoded; raise on an unsupported dtype."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype == pl.Binary:
        column = _decode_binary(column)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        raise FeaturelabError(
            f"column {column.name!r} must contain strings, numbers, booleans or times, "
            f"got {column.dtype}"
        )
    return column.alias("cell")  # Polars would interpret a name like ^a.*$ as a regex


def convert_to_text(column: pl.Series) -> pl.Series:
    """Return `column` as strings, with null if missing. `1`, `1.0` and `"1.00"` all become `1`."""
    column = _to_scalar_column(column)
    if column.dtype.is_float() or column.dtype.is_integer():
        return convert_to_text_v1(column)
    if isinstance(column.dtype, pl.Datetime):
        return column.dt.strftime("%Y-%m-%d %H:%M:%S" + ("%:z" if column.dtype.time_zone else ""))
    text_column = column.cast(pl.String)
    if column.dtype.is_decimal():
        text_column = strip_padding(text_column)
    value_expression = pl.first()
    if text_column.str.contains(".0", literal=True).any():  # skip the slow regex if possible
        value_expression = value_expression.str.replace(scalars.INTEGRAL_FLOAT_TEXT, "$1")
    is_present = (pl.first() != "") & (pl.first() != NULL_TEXT)
    return text_column.to_frame().select(pl.when(is_present).then(value_expression)).to_series()


def strip_padding(text: pl.Series) -> pl.Series:
    """Return `text` without trailing zeros in fractional parts: `1.50` becomes `1.5`."""
    return text.str.replace(scalars.PADDED_FRACTION, "$1")


def convert_to_text_v1(column: pl.Series) -> pl.Series:
    """Return `column` as strings by the rules of format 1.

    The output must not change, because the vocabularies of stored specs depend on it.
    """
    column, value_expression = _to_scalar_column(column), pl.first()
    if column.dtype.is_float():
        value_expression = value_expression.cast(pl.Float64).fill_nan(None)
        is_integer = (value_expression == value_expression.floor()) & (
            value_expression.abs() < INT64_LIMIT
        )
        integer_text = value_expression.cast(pl.Int64, strict=False).cast(pl.String)
        text_expression = (
            pl.when(is_integer).then(integer_text).otherwise(value_expression.cast(pl.String))
        )
        numbers = column.cast(pl.Float64)
        extreme_numbers = numbers.filter(
            ~numbers.abs().is_between(1e-4, INT64_LIMIT, "left")
        ).unique()
        if len(extreme_numbers):  # Polars formats exponents differently from Python
            extreme_texts = pl.Series(
                [scalars.convert_to_text_v1(number) or None for number in extreme_numbers],
                dtype=pl.String,
            )
            text_expression = value_expression.replace_strict(
                extreme_numbers, extreme_texts, default=text_expression
            )
    elif column.dtype == pl.Datetime:
        text_expression = value_expression.dt.strftime("%Y-%m-%d %H:%M:%S")
    elif column.dtype.is_integer():
        text_expression = value_expression.cast(pl.String)
    else:
        text_expression = value_expression.cast(pl.String)
        if column.cast(pl.String).str.ends_with(".0").any():  # skip the slow regex if possible
            text_expression = text_expression.str.replace(scalars.INTEGRAL_FLOAT_TEXT_V1, "$1")
        text_expression = pl.when(text_expression != "").then(text_expression)
    return column.to_frame().select(text_expression).to_series()


def convert_to_number(column: pl.Series) -> pl.Series:
    """Return `column` as Float64: null if missing, and NaN for non-numeric text."""
    column = _to_scalar_column(column)
    if column.dtype.is_float() or column.dtype.is_integer() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).fill_nan(None)
    stripped_texts = column.cast(pl.String).str.strip_chars(" ")
    numbers = stripped_texts.cast(pl.Float64, strict=False).fill_nan(None)
    if numbers.null_count() == stripped_texts.null_count():
        return numbers
    is_unparsable = numbers.is_null() & ~stripped_texts.str.to_lowercase().is_in(MISSING_NUMBERS)
    return numbers.set(is_unparsable.fill_null(False), float("nan"))


def get_text_converter(format_version: int) -> Callable[[pl.Series], pl.Series]:
    return convert_to_text if format_version > 1 else convert_to_text_v1
