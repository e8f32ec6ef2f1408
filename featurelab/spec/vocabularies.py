"""Create and extend the vocabulary of a categorical field."""

from typing import TypeVar

import polars as pl

from featurelab.spec.aliases import add_aliases, infer_value_type, normalize_keys
from featurelab.spec.ops import Categorize

CategoryOp = TypeVar("CategoryOp", bound=Categorize)


def create_category(
    column: str, vocabulary: pl.DataFrame, pattern: str | None = None
) -> Categorize:
    """Return a field for `column`, with aliases added to `vocabulary` and an inferred type."""
    value_type = "text" if pattern else infer_value_type(vocabulary["value"])
    vocabulary = add_aliases(vocabulary, value_type)
    return Categorize.from_column(column, vocabulary, value_type=value_type, pattern=pattern)


def extend_vocabulary(field: CategoryOp, vocabulary: pl.DataFrame) -> CategoryOp:
    """Return `field` with the rows of `vocabulary` added. Existing values retain their codes."""
    if field.value_type != "text_v1":
        vocabulary = add_aliases(vocabulary, field.value_type)
    new_rows = vocabulary.join(field.vocabulary, on="value", how="anti", maintain_order="left")
    return field.replace(vocabulary=pl.concat([field.vocabulary, new_rows]))


def add_unseen_values(field: CategoryOp, unseen_texts: pl.Series) -> CategoryOp:
    """Return `field` with a new code for each distinct key among `unseen_texts`."""
    normalized_keys = normalize_keys(unseen_texts, field.value_type)
    normalized_keys = (
        normalized_keys if field.pattern is None else normalized_keys.str.extract(field.pattern)
    )
    new_rows = normalized_keys.drop_nulls().unique(maintain_order=True).to_frame("value")
    new_codes = pl.int_range(field.size, field.size + len(new_rows), dtype=pl.Int32)
    return extend_vocabulary(field, new_rows.with_columns(code=new_codes))


def match_boolean_aliases(field: Categorize) -> pl.Expr:
    """Return a mask expression for the aliases of true and false in `field.vocabulary`.

    These aliases cannot be restored from a log.
    """
    boolean_rows = field.vocabulary.filter(pl.col("value").is_in(["true", "false"]))
    return pl.col("code").is_in(boolean_rows["code"].implode())
