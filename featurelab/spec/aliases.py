"""Aliases of category values: their string representations after conversion to other dtypes."""

from contextlib import suppress
from decimal import Decimal
from typing import Literal

import numpy as np
import polars as pl

from featurelab.spec import scalars
from featurelab.spec.time_formats import ISO_DATE, TimeFormat
from featurelab.spec.values import FLOAT_BITS, strip_padding

InferredValueType = Literal["text", "numbers", "times"]
FRACTION = r"^-?((0|[1-9][0-9]*)\.[0-9]+|[1-9](\.[0-9]+)?e[+-][0-9]{2,3})$"
ISO = TimeFormat()
UUID_TEXT = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
UTF8_HEX = "^([0-7].|[cd].[89ab].|e.([89ab].){2}|f.([89ab].){3})*$"
LONG_INTEGER = "^-?[1-9][0-9]{16,}$"  # as a float, it is written with an exponent
LARGE_INTEGER = "^-?[1-9][0-9]{3,37}$"  # every float type represents shorter integers


def find_lossy_float_bits(vocabulary: pl.DataFrame) -> int:
    """Return the bit width of the widest float type that rounds a key of `vocabulary`, or 0."""
    # The positional alias of a float such as 9.223372036854776e+18 is not an integer key.
    float_rows = vocabulary.filter(pl.col("value").str.contains(FRACTION))
    non_float_values = vocabulary.join(float_rows, on="code", how="anti")["value"]
    integer_keys = non_float_values.filter(non_float_values.str.contains(LARGE_INTEGER)).cast(
        pl.Int128
    )
    for dtype, bit_width in reversed(FLOAT_BITS.items()):
        if (
            integer_keys.cast(pl.Float64)
            .cast(dtype)
            .cast(pl.Int128, strict=False)
            .ne_missing(integer_keys)
            .any()
        ):
            return bit_width
    return 0


def infer_value_type(values: pl.Series) -> InferredValueType:
    """Return whether the strings `values` represent times, numbers or text.

    Versions such as 1.1 and 1.10 are text, since they would be equal as numbers.
    """
    if 2 * values.str.contains(f"^ *{ISO_DATE}").sum() > len(values):
        return "times"
    decimal_values = values.filter(values.str.contains(r"^-?[0-9]+\.[0-9]+$"))
    return (
        "numbers" if 0 < len(decimal_values) == strip_padding(decimal_values).n_unique() else "text"
    )


def normalize_keys(texts: pl.Series, value_type: str) -> pl.Series:
    """Return the lookup keys of `texts` for `value_type`.

    Numbers are stripped of trailing zeros, and times are converted to epoch seconds.
    """
    if value_type != "times":
        return strip_padding(texts) if value_type == "numbers" else texts
    distinct_texts = texts.drop_nulls().unique()
    epoch_seconds = ISO.parse_text(distinct_texts.str.strip_chars(" ").str.to_lowercase())[
        "seconds"
    ]
    time_keys = (
        epoch_seconds.floor().cast(pl.Int64, strict=False).cast(pl.String).fill_null(distinct_texts)
    )
    return texts.replace(distinct_texts, time_keys)


def add_aliases(vocabulary: pl.DataFrame, value_type: str) -> pl.DataFrame:
    """Return `vocabulary` with each value's aliases added. An existing key retains its code."""
    decimal_rows = vocabulary.filter(pl.col("value").str.contains(FRACTION))
    aliases = _list_uuid_aliases(vocabulary)
    if value_type == "text" and decimal_rows.is_empty() and not aliases:
        return vocabulary
    normalized_rows = vocabulary.with_columns(value=normalize_keys(vocabulary["value"], value_type))
    aliases += [
        (alias_text, code)
        for value, code in decimal_rows.rows()
        for alias_text in _list_fraction_aliases(value)
    ]
    if len(decimal_rows):
        aliases += _list_large_float_aliases(vocabulary)
    extended_vocabulary = pl.concat(
        [vocabulary, normalized_rows, pl.DataFrame(aliases, vocabulary.schema, orient="row")]
    )
    return extended_vocabulary.unique("value", keep="first", maintain_order=True)


def _list_uuid_aliases(vocabulary: pl.DataFrame) -> list[tuple[str, int]]:
    """Return `(text, code)` pairs for the UUIDs in `vocabulary` whose bytes are valid UTF-8.

    The bytes of such a UUID are read as text.
    """
    uuid_rows = vocabulary.filter(pl.col("value").str.contains(UUID_TEXT))
    hex_rows = uuid_rows.with_columns(pl.col("value").str.replace_all("-", ""))
    aliases = []
    for hex_text, code in hex_rows.filter(pl.col("value").str.contains(UTF8_HEX)).rows():
        with suppress(UnicodeDecodeError):
            aliases.append((bytes.fromhex(hex_text).decode(), code))
    return aliases


def _list_large_float_aliases(vocabulary: pl.DataFrame) -> list[tuple[str, int]]:
    """Return `(text, code)` pairs such as `1e+16` for the long integer keys of `vocabulary`.

    The list is empty if a 64-bit float would round any integer key.
    """
    long_integers = vocabulary.filter(pl.col("value").str.contains(LONG_INTEGER))
    if find_lossy_float_bits(vocabulary) == 64:
        return []
    return [
        (repr(float(integer_text)), code)
        for integer_text, code in long_integers.rows()
        if float(integer_text) == Decimal(integer_text)
    ]


def _list_fraction_aliases(text: str) -> list[str]:
    """Return the string representations of `text` as a decimal, a float64 and a float32."""
    float_values = [float64_value := float(text)]
    with np.errstate(over="ignore"):
        float32_value = np.float32(float64_value)
    if np.isfinite(float32_value) and not float32_value.is_integer():
        float_values.append(
            float(str(float32_value))
            if float(float32_value) == float64_value
            else float(float32_value)
        )
    if not np.isfinite(float64_value) or (float64_value.is_integer() and "e" not in text):
        float_values = []  # more digits than a float can represent
    positional_texts = [
        np.format_float_positional(float_value, trim="-") for float_value in float_values
    ]
    return [
        scalars.strip_padding(text),
        *map(scalars.convert_to_text, float_values),
        *positional_texts,
    ]
