"""Parse list columns into elements, and pool the elements' outputs by row."""

from typing import Literal, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from featurelab.spec.scalars import (
    BRACKETED_ELEMENT,
    ELEMENT_STRIP_CHARACTERS,
    FLOAT_TOKEN,
    LIST_DELIMITER,
    LIST_TOKEN,
    LITERAL_TOKENS,
    decode_token,
)
from featurelab.spec.values import convert_to_text

PoolName = Literal["mean", "sum", "max"]
POOL_NAMES: tuple[PoolName, ...] = get_args(PoolName)
Separator = Literal["|", ";", ",", "^", " "]
# Any other token needs at most its quotes stripped, which is done for every element.
ENCODED_TOKEN = rf"\\|^(?:{FLOAT_TOKEN}|{'|'.join(LITERAL_TOKENS)})$"


def _compute_bracketed_mask(texts: pl.Series) -> pl.Series:
    return texts.str.starts_with("[") & texts.str.ends_with("]")


def join_lists(column: pl.Series) -> pl.Series:
    """Return each list in `column` as one delimited string, as `scalars.join_list` does."""
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if isinstance(column.dtype, pl.List):
        elements = convert_to_text(flatten_lists(column)).fill_null("")
        column = nest_elements(elements, get_list_lengths(column)).list.join(LIST_DELIMITER)
        if (is_bracketed := _compute_bracketed_mask(column)).any():
            column = (f"[{LIST_DELIMITER}" + column + f"{LIST_DELIMITER}]").zip_with(
                is_bracketed, column
            )
    return convert_to_text(column)


def _decode_lists(texts: pl.Series) -> pl.Series:
    """Return the elements of each bracketed list in `texts`, decoded and joined by `|`."""
    token_lists = texts.str.extract_all(LIST_TOKEN)
    elements = flatten_lists(token_lists)
    if len(encoded_tokens := elements.filter(elements.str.contains(ENCODED_TOKEN)).unique()):
        elements = elements.replace(
            encoded_tokens, pl.Series(map(decode_token, encoded_tokens), dtype=pl.String)
        )
    joined_text = nest_elements(elements, get_list_lengths(token_lists)).list.join(LIST_DELIMITER)
    is_joined = texts.str.starts_with(f"[{LIST_DELIMITER}")
    return texts.str.slice(1).str.strip_suffix("]").zip_with(is_joined, joined_text)


def split_lists(column: pl.Series, separator: str, decodes_json: bool = True) -> pl.Series:
    """Return each value of `column` split at `separator`, as `scalars.split_list` does."""
    list_texts = join_lists(column).fill_null("")
    if (is_bracketed := _compute_bracketed_mask(list_texts)).any():
        if decodes_json:
            joined_text = _decode_lists(list_texts)
        else:
            joined_text = list_texts.str.extract_all(BRACKETED_ELEMENT).list.join(LIST_DELIMITER)
        list_texts = joined_text.zip_with(is_bracketed, list_texts)
    token_lists = list_texts.str.replace_all(separator, LIST_DELIMITER, literal=True).str.split(
        LIST_DELIMITER
    )
    elements = convert_to_text(flatten_lists(token_lists).str.strip_chars(ELEMENT_STRIP_CHARACTERS))
    return nest_elements(elements, get_list_lengths(token_lists)).list.drop_nulls()


def get_list_lengths(lists: pl.Series) -> np.ndarray:
    return lists.list.len().fill_null(0).to_numpy().astype(np.int64)


def flatten_lists(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def nest_elements(elements: pl.Series, lengths: np.ndarray) -> pl.Series:
    """Group `elements` into lists of the given `lengths`; the inverse of `flatten_lists`."""
    list_offsets = np.r_[0, lengths.cumsum()]
    return pl.Series(pa.LargeListArray.from_arrays(list_offsets, elements.rechunk().to_arrow()))


def pool_values(
    pooling: PoolName, values: np.ndarray, row_indices: np.ndarray, row_count: int
) -> np.ndarray:
    """Return the mean, sum or max of `values` grouped by `row_indices`, with shape (row_count,).

    A row without values gets NaN.
    """
    value_counts = np.bincount(row_indices, minlength=row_count)
    if pooling == "max":
        np.maximum.at(
            row_aggregates := np.full(row_count, -np.inf), row_indices, values.astype(float)
        )
    else:
        row_aggregates = np.bincount(row_indices, values, row_count)
    return np.where(
        value_counts > 0,
        row_aggregates / (value_counts.clip(1) if pooling == "mean" else 1),
        np.nan,
    )
