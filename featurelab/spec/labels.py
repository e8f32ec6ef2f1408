"""Parse the values of a binary label column."""

import operator
import re
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.scalars import NUMBER_TEXT
from featurelab.spec.values import convert_to_number, convert_to_text

POSITIVE_LABELS = {"1", "+1", "yes", "y", "true", "t"}
NEGATIVE_LABELS = {"0", "-1", "no", "n", "false", "f"}
UNLABELLED = -1
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
THRESHOLD_PATTERN = re.compile(f"({'|'.join(COMPARISONS)}) *({NUMBER_TEXT})")


def normalize_labels(labels: Sequence[str] | pl.Series) -> pl.Series:
    """Return `labels` stripped and lower-cased, with integral floats such as `1.0` as `1`."""
    return convert_to_text(pl.Series(labels, dtype=pl.String).str.strip_chars()).str.to_lowercase()


def format_labels(distinct_labels: pl.Series) -> str:
    sorted_labels = distinct_labels.drop_nulls().sort()
    return ", ".join(map(repr, sorted_labels.head(8))) + (", ..." if len(sorted_labels) > 8 else "")


def parse_threshold(positive_values: Sequence[str]) -> Callable[[pl.Series], pl.Series] | None:
    """Return the predicate for `positive_values` if it is one comparison such as `>=4`, or None."""
    threshold_match = (
        THRESHOLD_PATTERN.fullmatch(positive_values[0].strip().lower())
        if len(positive_values) == 1
        else None
    )
    return (
        (lambda numbers: COMPARISONS[threshold_match[1]](numbers, float(threshold_match[2])))
        if threshold_match
        else None
    )


def binarize_labels(
    distinct_labels: pl.Series,
    column: str,
    positive: Sequence[str],
    hint: str = "specify the positive values with --positive",
) -> np.ndarray:
    """Return 1, 0 or UNLABELLED for each of the `distinct_labels` of the label `column`.

    `positive` lists the positive values, or is one comparison. If it is empty and the positive
    class cannot be inferred, the error message ends with `hint`.
    """
    normalized_labels, positive_labels = (
        normalize_labels(distinct_labels),
        set(normalize_labels(positive)),
    )
    observed_labels = set(normalized_labels.drop_nulls())
    if not positive_labels & observed_labels and (
        predicate := parse_threshold(positive)
    ):  # a class may be named ">50"
        if len(
            non_numeric_labels := distinct_labels.filter(
                (numeric_labels := convert_to_number(distinct_labels)).is_nan()
            )
        ):
            raise FeaturelabError(
                f"--positive {positive[0]!r} requires a numeric label, but column {column!r} "
                f"contains {format_labels(non_numeric_labels)}; list the positive values instead"
            )
        return predicate(numeric_labels).cast(pl.Int8).fill_null(UNLABELLED).to_numpy()
    if not positive_labels and (
        not observed_labels <= POSITIVE_LABELS | NEGATIVE_LABELS or {"0", "-1"} <= observed_labels
    ):
        raise FeaturelabError(
            f"cannot infer the positive class of the label column {column!r} from its values "
            f"{format_labels(distinct_labels)}; {hint}"
        )
    return (
        normalized_labels.is_in(positive_labels or POSITIVE_LABELS)
        .cast(pl.Int8)
        .fill_null(UNLABELLED)
        .to_numpy()
    )
