"""Find near-duplicate category values: distinct keys that are equal once normalized."""

import polars as pl

from featurelab.spec.ops import Categorize, Field

MAX_VALUES = 1000  # a larger vocabulary contains ids, which may be case-sensitive


def describe_near_duplicates(field: Field, unseen_values: pl.Series | None = None) -> str | None:
    """Return a warning that names two near-duplicate values of `field`, or None if none exist.

    Near-duplicates differ only in whitespace, case, Unicode normalization or a trailing period. One
    value is in `field.vocabulary`; the other is in `unseen_values` if given, or else in the
    vocabulary too.
    """
    if not isinstance(field, Categorize) or field.pattern or len(field.vocabulary) > MAX_VALUES:
        return None
    normalized_value = pl.col("value").str.normalize("NFKC").str.strip_chars().str.strip_suffix(".")
    vocabulary = field.vocabulary.with_columns(normalized=normalized_value.str.to_lowercase())
    candidate_values = vocabulary
    if unseen_values is not None:
        candidate_values = unseen_values.to_frame("value").with_columns(
            code=-1, normalized=normalized_value.str.to_lowercase()
        )
    duplicate_pairs = vocabulary.join(
        candidate_values, on="normalized", maintain_order="left"
    ).filter(pl.col("code") != pl.col("code_right"))
    if duplicate_pairs.is_empty():
        return None
    first_value, second_value = duplicate_pairs["value"][0], duplicate_pairs["value_right"][0]
    format_value = ascii if first_value.strip().lower() != second_value.strip().lower() else repr
    return (
        f"Column {field.column!r} has {format_value(second_value)} as well as "
        f"{format_value(first_value)}, which are encoded as different categories. "
        "Normalize them if they are the same value."
    )
