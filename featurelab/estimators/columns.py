"""Conversion of an array or a data frame to named numeric and categorical columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import issparse

from featurelab.data.inference import is_numeric
from featurelab.errors import FeaturelabError
from featurelab.spec import scalars
from featurelab.spec.frames import list_categorical_columns, list_column_names, to_polars
from featurelab.spec.values import convert_to_number, convert_to_text


def read_columns(
    X: Any,
    categorical: Sequence[Any] = (),
    numeric_by_column: dict[Any, bool] | None = None,
    estimator_name: str = "the model",
) -> dict[Any, np.ndarray]:
    """Return the columns of `X`, keyed by name for a data frame and by index for an array.

    A missing value is NaN, or "" in a categorical column. `numeric_by_column`, if given, selects
    the columns and specifies whether each is numeric.
    """
    if hasattr(X, "columns"):
        string_names = list_column_names(X)
        column_names = list(getattr(X, "column_names", X.columns))
        frame, categorical_names = to_polars(X, string_names), list_categorical_columns(X)
        columns: dict[Any, Any] = {
            name: frame[string_name]
            for name, string_name in zip(column_names, string_names, strict=True)
        }
        declared_categorical = [name for name in column_names if str(name) in categorical_names]
    else:
        if issparse(X):
            raise FeaturelabError(
                f"sparse X is not supported, got {type(X).__name__}; "
                "pass a dense array or a data frame"
            )
        array, declared_categorical = np.asarray(X), []
        if array.ndim != 2:
            raise FeaturelabError(
                f"Reshape your data: X must have shape (rows, features), got {array.shape}"
            )
        if numeric_by_column and len(numeric_by_column) != array.shape[1]:
            raise FeaturelabError(
                f"X has {array.shape[1]} features, but {estimator_name} is expecting "
                f"{len(numeric_by_column)} features as input"
            )
        columns = dict(
            zip(numeric_by_column or range(array.shape[1]), map(_to_series, array.T), strict=True)
        )
    if missing_columns := [
        name for name in numeric_by_column or categorical if name not in columns
    ]:
        raise FeaturelabError(
            f"X has no column {missing_columns[0]!r}; its first columns are {list(columns)[:10]}"
        )
    numeric_by_column = numeric_by_column or {
        name: name not in [*categorical, *declared_categorical] and _is_numeric(name, column)
        for name, column in columns.items()
    }
    return {
        name: convert_to_number(columns[name]).to_numpy()
        if is_numeric_column
        else convert_to_text(columns[name]).fill_null("").to_numpy()
        for name, is_numeric_column in numeric_by_column.items()
    }


def _to_series(values: np.ndarray) -> pl.Series:
    return pl.Series(
        list(map(scalars.convert_to_text, values)) if values.dtype == object else values
    )


def _is_numeric(name: Any, column: pl.Series) -> bool:
    """Return whether `column` is numeric.

    Strings follow the pipeline's type inference, so blanks among numbers do not make the column
    categorical.
    """
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return True
    if column.dtype != pl.String:
        return False
    value_counts = convert_to_text(column).drop_nulls().alias("value").value_counts()
    return is_numeric(str(name), value_counts) and not convert_to_number(column).is_nan().any()


def select_representative_values(values: np.ndarray, count: int = 12) -> np.ndarray:
    """Return the `count` most frequent `values` if categorical, or about `2 * count` quantiles."""
    if values.dtype == object:
        distinct_values, row_counts = np.unique(values, return_counts=True)
        return distinct_values[np.argsort(-row_counts, kind="stable")[:count]]
    finite_values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    quantile_levels = np.linspace(0.01, 0.99, 2 * count + 1)
    quantiles = np.unique(np.quantile(finite_values, quantile_levels, method="nearest"))
    # If one value dominates the quantiles, add the quantiles of the distinct values.
    if len(quantiles) < count:
        quantiles = np.union1d(
            quantiles, np.quantile(np.unique(finite_values), quantile_levels, method="nearest")
        )
    return quantiles
