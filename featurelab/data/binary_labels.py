"""Parse a label column into 0 and 1."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.labels import (
    UNLABELLED,
    binarize_labels,
    format_labels,
    normalize_labels,
    parse_threshold,
)


def parse_binary_labels(text: pl.Series, column: str, positive: Sequence[str]) -> np.ndarray:
    """Return an int8 array of 0 or 1 for each row of `text`. `positive` is from --positive."""
    distinct_values = text.unique().sort()
    normalized_values = normalize_labels(distinct_values)
    is_missing = text.is_in(
        distinct_values.filter(normalized_values.is_null()).implode(), nulls_equal=True
    )
    if is_missing.any():
        raise FeaturelabError(
            f"the label {column!r} is missing in {is_missing.sum()} rows, first in data row "
            f"{is_missing.arg_true()[0] + 1}; remove those rows"
        )
    observed_labels, positive_labels = set(normalized_values), set(normalize_labels(positive))
    if positive_labels and not (positive_labels & observed_labels or parse_threshold(positive)):
        raise FeaturelabError(
            f"--positive matches no label; {column!r} contains {format_labels(distinct_values)}, "
            f"and --positive is {','.join(positive)!r}"
        )
    binary_labels = binarize_labels(distinct_values, column, positive)
    if (binary_labels == UNLABELLED).any():
        invalid_labels = format_labels(distinct_values.filter(binary_labels == UNLABELLED))
        raise FeaturelabError(
            f"the label {column!r} is missing where it is {invalid_labels}; remove those rows"
        )
    positive_values = distinct_values.filter(binary_labels == 1)
    _validate_label_variants(observed_labels, positive_labels, column)
    return text.is_in(positive_values.implode()).to_numpy().astype(np.int8)


def _validate_label_variants(
    observed_labels: set[str], positive_labels: set[str], column: str
) -> None:
    """Raise if a negative label in `observed_labels` is a variant of one of `positive_labels`.

    Variants differ only by trailing dots, such as `>50K.` and `>50K`.
    """
    positives_by_stem = {
        negative_label.rstrip("."): negative_label for negative_label in positive_labels
    }
    for negative_label in sorted(observed_labels - positive_labels):
        if negative_label.rstrip(".") in positives_by_stem:
            raise FeaturelabError(
                f"the label {column!r} also contains {negative_label!r}; list both variants, as in "
                f"--positive '{positives_by_stem[negative_label.rstrip('.')]},{negative_label}'"
            )
