"""Detection of list columns, fitting of their element fields, and derivation of new columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import polars as pl

from featurelab.data.domains import (
    MIN_OVERLAP,
    compute_overlap,
    has_membership_effect,
    has_same_domain,
)
from featurelab.data.inference import fit_categorical_field
from featurelab.data.sampling import sample_row_indices
from featurelab.errors import FeaturelabError
from featurelab.models.bags import Bags
from featurelab.spec.codes import FIRST, MISSING
from featurelab.spec.dictionary_columns import DictionaryColumn, EncodedColumn
from featurelab.spec.lists import Separator
from featurelab.spec.ops import (
    Categorize,
    CategorizeList,
    ListContains,
    ListLength,
    Op,
    create_inputs,
)
from featurelab.spec.ragged import compute_row_indices
from featurelab.spec.scalars import LIST_DELIMITER, QUOTED_TOKEN

MAX_ELEMENT_COUNT = 200_000_000  # summed over a column's distinct lists
MIN_LIST_FRACTION = 0.02  # of the distinct values; a list column has "|" in more than this
PROBE_VALUE_COUNT = 10_000
MAX_MEMBERSHIP_COLUMNS = 3  # for each list


@dataclass(frozen=True)
class FittedList:
    encoded_column: (
        EncodedColumn  # a code for each distinct list, of held-out rows too; no spec reads it
    )
    element_field: CategorizeList
    bags: Bags


def detect_list_separator(
    column: DictionaryColumn, has_list_type: bool, is_declared_list: bool
) -> str | None:
    """Return the list separator of `column`, or None if it contains no lists.

    `has_list_type` is true for a list data type, and `is_declared_list` for a column in --lists.
    """
    sample_values = column.values.gather(
        sample_row_indices(len(column.values), PROBE_VALUE_COUNT)
    ).drop_nulls()
    bracketed_count = (sample_values.str.starts_with("[") & sample_values.str.ends_with("]")).sum()
    if has_list_type or (
        2 * bracketed_count > len(sample_values) and sample_values.str.contains("[, ]").any()
    ):
        is_nested = sample_values.str.replace_all(QUOTED_TOKEN, "").str.contains(r"^.+[\[{]").any()
        return LIST_DELIMITER if has_list_type or not is_nested else None
    if is_declared_list:
        return next(
            (
                separator_candidate
                for separator_candidate in get_args(Separator)
                if sample_values.str.contains(separator_candidate, literal=True).any()
            ),
            LIST_DELIMITER,
        )
    separator_counts = sample_values.str.count_matches(LIST_DELIMITER, literal=True)
    # A constant token count indicates a composite key such as US|CA, unless the token order varies.
    if (separator_counts > 0).sum() <= MIN_LIST_FRACTION * len(sample_values):
        return None
    first_tokens, last_tokens = (
        sample_values.str.split(LIST_DELIMITER).list.get(element_index) for element_index in (0, -1)
    )
    return (
        LIST_DELIMITER
        if separator_counts.n_unique() > 1
        or 2 * first_tokens.is_in(last_tokens.implode()).sum() > len(sample_values)
        else None
    )


def contains_float_vectors(column: DictionaryColumn) -> bool:
    """Return whether most lists in `column` start with a non-integer number, as embeddings do."""
    sample_values = column.values.head(PROBE_VALUE_COUNT)
    return 2 * sample_values.str.contains(r"^\[ *-?[0-9]*\.[0-9]*[1-9]").sum() > len(sample_values)


def fit_list(
    name: str, column: DictionaryColumn, separator: str, training_indices: np.ndarray
) -> FittedList:
    element_count = (
        column.values.str.count_matches(f"[|,\\x{ord(separator):02x}]").cast(pl.Int64).sum()
    )
    if element_count > MAX_ELEMENT_COUNT:
        raise FeaturelabError(
            f"the distinct lists in {name!r} have {element_count:,} elements in total, and the "
            f"limit is {MAX_ELEMENT_COUNT:,}; truncate the lists, or exclude the column with --drop"
        )
    row_counts, (elements, list_lengths) = (
        column.count_values(training_indices),
        column.split_elements(separator),
    )
    occurrence_counts = np.bincount(
        elements.ids, row_counts[compute_row_indices(list_lengths)], len(elements.values)
    ).astype(int)
    element_counts = pl.DataFrame({"value": elements.values, "count": occurrence_counts}).filter(
        pl.col("count") > 0
    )
    element_field = CategorizeList.from_column(
        name, fit_categorical_field(name, element_counts).vocabulary, separator=separator
    )

    frequency_order = 1 + np.argsort(-row_counts[1:], kind="stable")  # index 0 is the missing value
    codes = np.full(len(row_counts), MISSING, np.int32)
    codes[frequency_order] = FIRST + np.arange(len(frequency_order))
    list_field = Categorize.from_column(
        name, pl.DataFrame({"value": column.values, "code": codes})[frequency_order]
    )
    element_codes = EncodedColumn.from_column(element_field, elements)[:]
    max_repeated_code = int(
        np.flatnonzero(np.bincount(element_codes, occurrence_counts[elements.ids] > 1)).max(
            initial=MISSING
        )
    )
    bags = Bags(
        list_lengths, element_codes, FIRST + int((row_counts[1:] > 1).sum()), max_repeated_code + 1
    )
    list_indices, sorted_elements = bags.gather_elements(np.r_[0, 0, frequency_order])
    bags = replace(
        bags, lengths=np.bincount(list_indices, minlength=list_field.size), elements=sorted_elements
    )
    return FittedList(EncodedColumn(list_field, codes, column.ids), element_field, bags)


def derive_list_columns(
    element_field: CategorizeList,
    column: DictionaryColumn,
    scalar_columns: Mapping[str, DictionaryColumn],
    row_indices: np.ndarray,
    labels: np.ndarray,
) -> Iterator[tuple[str, Op]]:
    """Yield `(name, operator)` for the length of the list `column`, and for membership tests.

    A membership test is derived for each of `scalar_columns` that shares the domain of
    `element_field`. `row_indices` is a sample of the training rows, and `labels` contains their
    labels.
    """
    list_name, separator, element_values = (
        element_field.column,
        element_field.separator,
        element_field.vocabulary["value"],
    )
    yield f"{list_name}_length", ListLength(inputs=create_inputs(list_name), separator=separator)

    overlaps_by_column = {
        scalar_name: compute_overlap(element_values, scalar_columns[scalar_name].values)
        for scalar_name in scalar_columns
    }
    membership_count = 0
    for scalar_name in sorted(
        overlaps_by_column, key=lambda scalar_name: -overlaps_by_column[scalar_name]
    ):
        if (
            overlaps_by_column[scalar_name] < MIN_OVERLAP
            or membership_count == MAX_MEMBERSHIP_COLUMNS
        ):
            return
        derivation = ListContains(inputs=create_inputs(list_name, scalar_name), separator=separator)
        if not has_same_domain(
            list_name, element_values, scalar_name, scalar_columns[scalar_name].values
        ):
            sampled_columns = [
                DictionaryColumn(operand.values, operand.ids[row_indices])
                for operand in (column, scalar_columns[scalar_name])
            ]
            is_member = (
                DictionaryColumn.from_derivation(derivation, sampled_columns)
                .decode_rows()
                .to_numpy()
                == 1
            )
            if not has_membership_effect(is_member, sampled_columns[1].ids, labels):
                continue
        membership_count += 1
        yield f"{scalar_name}_in_{list_name}", derivation
