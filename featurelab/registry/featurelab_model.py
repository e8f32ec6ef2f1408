"""The MLflow pyfunc loader of a registered spec. Each model version bundles this module."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
from mlflow.exceptions import MlflowException

MAX_EXACT_FLOAT_INTEGER = 2**53


class SpecModel:
    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self._categorical_fields = [field for field in spec.fields if hasattr(field, "vocabulary")]
        self._find_lossy_value = cache(find_lossy_value)

    def predict(self, frame: Any, params: Any = None) -> Any:
        """Return the spec's output columns for the pandas DataFrame `frame`."""
        for field in self._categorical_fields:
            if field.column in frame:
                self._validate_column(field, frame[field.column])
        return self.spec.cross_columns(frame).to_pandas().reindex(range(len(frame)))

    def _validate_column(self, field: Any, column: Any) -> None:
        """Raise an error if MLflow's type inference may have changed a category in `column`."""
        dtype_kind = column.dtype.kind
        if (
            dtype_kind == "f"
            and column.hasnans
            and column.abs().between(MAX_EXACT_FLOAT_INTEGER, 2.0**64).any()
        ):
            raise ValueError(
                f"column {field.column!r} has ids of at least 2**53 and missing values, so MLflow "
                "rounds it to floats; send the ids as strings"
            )
        # A boolean column with missing values has the object dtype.
        non_null_values = column.dropna().infer_objects()
        if non_null_values.empty or non_null_values.dtype.kind not in "biuf":
            return
        if lossy_value := self._find_lossy_value(field, non_null_values.dtype.kind == "b"):
            raise MlflowException.invalid_parameter_value(  # the server responds with its message
                f"column {field.column!r} has the type {non_null_values.dtype}, which cannot "
                f"represent its category {lossy_value!r}; send strings in a JSON request, since "
                "MLflow infers the types of a text/csv request"
            )


def find_lossy_value(field: Any, is_boolean: bool) -> str | None:
    """Return a category of `field` whose code changes after type conversion, or None.

    The conversion is to a boolean if `is_boolean`, and otherwise to a number.
    """
    from featurelab.spec.backends.polars import encode_values  # on the path once the model loads

    categories = field.vocabulary["value"]
    normalized_categories = categories.str.strip_chars().str.to_lowercase()
    if is_boolean:
        converted_columns = [
            normalized_categories.replace_strict({"true": True, "false": False}, default=None)
        ]
    else:
        integer_values = normalized_categories.cast(pl.Int128, strict=False)
        float_values = normalized_categories.cast(pl.Float64, strict=False).fill_nan(None)
        is_excluded = integer_values.is_not_null() | (
            float_values.abs() >= MAX_EXACT_FLOAT_INTEGER
        )  # encoding raises
        converted_columns = [
            integer_values.cast(pl.String),
            float_values.set(is_excluded.fill_null(False), None),
        ]
    for parsed_values in converted_columns:
        is_lossy = parsed_values.is_not_null() & (
            encode_values(field, parsed_values) != encode_values(field, categories)
        )
        if is_lossy.any():
            return categories.filter(is_lossy)[0]
    return None


def _load_pyfunc(path: str) -> SpecModel:
    sys.path.append(str(Path(path, "code", "featurelab.zip")))  # an installed copy has priority
    from featurelab import CrossSpec

    return SpecModel(CrossSpec.load(path))
