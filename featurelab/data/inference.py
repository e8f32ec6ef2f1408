"""Type inference and field fitting for a column, from the training rows' value counts."""

import re

import numpy as np
import polars as pl

from featurelab.data.binning import compute_quantile_edges
from featurelab.errors import FeaturelabError
from featurelab.settings import Settings
from featurelab.spec.codes import FIRST
from featurelab.spec.ops import Bucketize, Categorize, Field
from featurelab.spec.scalars import FOLDS
from featurelab.spec.values import convert_to_number
from featurelab.spec.vocabularies import create_category

NUMBER_BINS = 100
MAX_VOCABULARY_SIZE = 1_000_000  # vocabulary size limit; the most frequent values are retained
MAX_INVALID_FRACTION = 0.05  # of the distinct values or rows; more makes a column categorical
MAX_INVALID_VALUE_COUNT = 3
SPREADSHEET_ERROR = r"^(#[A-Z/0]+[!?]|Err:[0-9]+)$"
ID_NAME = re.compile(r"(^|[\W_])(id|Id|ID)$|[a-z](Id|ID)$")
# A type annotation in a header: RecBole's `user_id:token`, `user_id (int)` or `user_id[int64]`.
TYPE_ANNOTATION = re.compile(
    r"\s*[:(\[<]\s*(?:(?P<categorical>token(?:_seq)?|cat|category|categorical|nominal|enum)"
    r"|(?:u|big|small|tiny)?int(?:eger)?\d*|long|float\d*|double|number|numeric|str|string|text)"
    r"\s*[)\]>]?$",
    re.IGNORECASE,
)
# Words that end in "id" but are not ids. `jobid` and `pubid` are ids, so bid prefixes are listed.
NON_ID_SUFFIX = re.compile(
    r"(paid|valid|android|hybrid|liquid|humid|fluid|lipid|rapid|solid|void|acid)$"
    r"|(^|[\W_])(grid|mid|(max|min|avg|mean|top|high|low|base|floor|first|last|win|winning"
    r"|highest|lowest|opening|current|final|total|auto|out|over|under|pre|cpc|cpm|ad|our)?bid)$"
)
ID_TEXT = r"^(0[0-9]+|[0-9]{16,})$"  # a float would lose the leading zero, or digits
FORMATTED_NUMBER = r"^ *[-−(]?[$€£]? ?-?[0-9][0-9.,'\s]*[%€)-]? *$"
NUMBER_WITH_UNIT = r"^-?[0-9]+(?:[.,][0-9]+)? ([^0-9 ]{1,4})$"
BOOLEAN_ALIASES = {"true": ("true", "True", "TRUE", "1"), "false": ("false", "False", "FALSE", "0")}


def fit_field(name: str, counts: pl.DataFrame, settings: Settings) -> Field:
    preset = settings.preset_definition
    if name in settings.numeric + settings.categorical:
        is_number = name in settings.numeric
    elif name in preset.numeric + preset.categorical:
        is_number = name in preset.numeric
    else:
        is_number = is_numeric(name, counts)
    if is_number:
        return fit_numeric_field(name, counts)
    return fit_categorical_field(name, counts, preset.patterns.get(name))


def is_numeric(column: str, counts: pl.DataFrame) -> bool:
    """Return whether the (value, count) frame `counts` contains quantities, not ids or text."""
    values, numbers = counts["value"], convert_to_number(counts["value"])
    is_invalid = numbers.is_nan().fill_null(False)
    base_name = column
    if annotation_match := TYPE_ANNOTATION.search(column):
        if annotation_match["categorical"]:
            return False
        base_name = column[: annotation_match.start()]
    if ID_NAME.search(base_name) or numbers.is_null().all() or values.str.contains(ID_TEXT).any():
        return False
    invalid_values, valid_numbers = (
        values.filter(is_invalid).sort(),
        numbers.filter(~is_invalid).drop_nulls(),
    )
    has_fractions = bool((valid_numbers != valid_numbers.floor()).any())
    if _has_id_suffix(base_name) and not has_fractions:
        return False
    is_formatted = len(invalid_values) > 0 and (
        invalid_values.str.contains(FORMATTED_NUMBER).all() or _has_unit_suffix(invalid_values)
    )
    # Values such as "1.2.3" and "12 34" are not formatted numbers.
    if is_formatted and not invalid_values.str.contains(r"^[^,]*\.[^,]*\.[^,]*$|^[0-9 ]+$").any():
        raise FeaturelabError(
            f"column {column!r} contains formatted numbers such as {invalid_values[0]!r}; "
            "write them unformatted (1234.5), or add the column to --categorical or --drop"
        )
    # `validate_numeric_values` reports the invalid values that are tolerated here.
    if len(invalid_values) <= MAX_INVALID_FRACTION * len(values):
        return True
    row_counts = counts["count"].to_numpy()
    are_invalid_rows_rare = bool(
        row_counts[is_invalid.to_numpy()].sum() <= max(1, MAX_INVALID_FRACTION * row_counts.sum())
    )
    has_few_invalid_values = len(invalid_values) <= min(MAX_INVALID_VALUE_COUNT, len(valid_numbers))
    are_spreadsheet_errors = (
        len(valid_numbers) > 0 and invalid_values.str.contains(SPREADSHEET_ERROR).all()
    )
    return are_spreadsheet_errors or (
        has_few_invalid_values
        and (are_invalid_rows_rare or (has_fractions and len(invalid_values) < len(valid_numbers)))
    )


def _has_id_suffix(column: str) -> bool:
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).lower()
    return snake_case_name.endswith("id") and not NON_ID_SUFFIX.search(snake_case_name)


def _has_unit_suffix(values: pl.Series) -> bool:
    """Return whether `values` are decimal numbers with a common unit suffix, such as "4.5 kg".

    An integer with a unit, such as "4 GB", is treated as a category.
    """
    units = values.str.extract(NUMBER_WITH_UNIT)
    return (
        not units.has_nulls() and units.n_unique() == 1 and values.str.contains("[.,][0-9]").any()
    )


def validate_numeric_values(column: str, values: pl.Series) -> None:
    if len(invalid_values := values.filter(convert_to_number(values).is_nan())):
        raise FeaturelabError(
            f"numeric column {column!r} contains {invalid_values.min()!r}, which is not a number; "
            "fix the value, or add the column to --categorical"
        )


def fit_numeric_field(column: str, counts: pl.DataFrame) -> Bucketize:
    validate_numeric_values(column, counts["value"])
    number_counts = counts.with_columns(number=convert_to_number(counts["value"]))
    finite_counts = number_counts.filter(pl.col("number").is_finite())
    distinct_numbers, value_indices = np.unique(
        finite_counts["number"].to_numpy(), return_inverse=True
    )
    bin_edges = compute_quantile_edges(
        distinct_numbers, np.bincount(value_indices, finite_counts["count"].to_numpy()), NUMBER_BINS
    )
    return Bucketize.from_column(column, tuple(bin_edges.tolist()))


def fit_categorical_field(
    column: str, counts: pl.DataFrame, pattern: str | None = None
) -> Categorize:
    """Return a categorical field for `column`, with codes in descending order of `counts`."""
    value_expression = pl.col("value") if pattern is None else pl.col("value").str.extract(pattern)
    is_boolean = (
        len(counts) > 0 and counts["value"].str.to_lowercase().is_in(["true", "false"]).all()
    )
    if is_boolean or pattern:  # normalization merges some values
        counts = counts.group_by(
            value_expression.str.to_lowercase() if is_boolean else value_expression
        ).agg(pl.sum("count"))
    vocabulary = (
        counts.drop_nulls()
        .sort("count", "value", descending=[True, False])
        .head(MAX_VOCABULARY_SIZE)
        .select("value", code=pl.int_range(FIRST, FIRST + pl.len(), dtype=pl.Int32))
    )
    if is_boolean:
        aliases = [
            (alias, code)
            for boolean_text, code in vocabulary.rows()
            for alias in BOOLEAN_ALIASES[boolean_text]
        ]
        vocabulary = pl.DataFrame(aliases, vocabulary.schema, orient="row")
    return create_category(column, vocabulary, pattern)


def fit_group_field(column: str, text: pl.Series) -> Categorize:
    """Return a field that assigns the groups in `text` to folds round-robin, largest first."""
    group_field = fit_categorical_field(column, text.drop_nulls().value_counts())
    fold_codes = FIRST + (pl.col("code") - FIRST) % FOLDS
    return group_field.replace(vocabulary=group_field.vocabulary.with_columns(code=fold_codes))
