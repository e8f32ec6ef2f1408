"""Read the weight and group columns, and extend labels to the excluded rows."""

import numpy as np
import polars as pl

from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.labels import (
    UNLABELLED,
)
from featurelab.spec.state.reader import validate_weights
from featurelab.spec.values import convert_to_number


def extend_labels(
    column: DictionaryColumn, labels: np.ndarray, is_included: np.ndarray
) -> np.ndarray:
    """Return a label for every row of `column`, by extending `labels` to the excluded rows.

    Each value of `column` maps to its label in the `is_included` rows. A row whose value occurs in
    no included row is `UNLABELLED`.
    """
    value_labels = np.full(len(column.values), UNLABELLED, np.int8)
    value_labels[column.ids[is_included]] = labels[is_included]
    return value_labels[column.ids]


def read_weights(text: pl.Series, column: str) -> np.ndarray:
    weights = convert_to_number(text).to_numpy()
    validate_weights(weights, column, texts=text)
    return weights


def read_groups(text: pl.Series) -> np.ndarray:
    """Return an integer group id for each row of `text`. Each null is a singleton group."""
    group_ids = text.rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return np.where(group_ids > 0, group_ids, group_ids.max() + np.cumsum(group_ids == 0))
