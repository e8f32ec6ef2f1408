"""Field fitting for each feature: the input columns and the columns derived from them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from featurelab.data.columns import FLOAT_LIST_REASON, ColumnSelection
from featurelab.data.inference import fit_field, fit_numeric_field, validate_numeric_values
from featurelab.data.lists import (
    FittedList,
    contains_float_vectors,
    derive_list_columns,
    detect_list_separator,
    fit_list,
)
from featurelab.data.parsing import map_columns
from featurelab.data.sampling import sample_row_indices
from featurelab.data.splits import EXCLUDED, TRAIN
from featurelab.data.text_table import TextTable
from featurelab.data.time_features import (
    TimestampColumn,
    derive_time_columns,
    parse_local_times,
    read_timestamp_column,
)
from featurelab.settings import Settings
from featurelab.spec.dictionary_columns import DictionaryColumn, EncodedColumn
from featurelab.spec.ops import Bucketize, BucketizeTime, Hour, ListContains, Op
from featurelab.spec.values import convert_to_number

SAMPLE_ROWS = 100_000


class FittedColumn(NamedTuple):
    encoded_column: EncodedColumn
    mean: float | None  # None unless the feature is numeric
    repeated_code_count: int  # 1 + the highest code that a model distinguishes


@dataclass
class FittedFeatures:
    """The fitted features: the model inputs, followed by `candidate_only_count` other features.

    The candidate-only features are read only by a spec.
    """

    columns: dict[str, FittedColumn] = field(default_factory=dict)
    candidate_only_count: int = 0
    lists: dict[str, FittedList] = field(default_factory=dict)
    exclusion_reasons: dict[str, str] = field(default_factory=dict)


def fit_features(
    table: TextTable,
    columns: ColumnSelection,
    splits: np.ndarray,
    labels: np.ndarray,
    day_field: BucketizeTime | None,
    settings: Settings,
) -> FittedFeatures:
    """Return the fields fitted to `columns.features` on the training rows of `splits`.

    Derived columns are added to `table`. `day_field` is the field of --time.
    """
    training_indices, features = np.flatnonzero(splits == TRAIN), FittedFeatures()
    held_out_indices = np.flatnonzero((splits != TRAIN) & (splits != EXCLUDED))
    typed_names = {*settings.categorical, *settings.numeric}
    typed_names |= {*settings.preset_definition.categorical, *settings.preset_definition.numeric}
    for name in [name for name in columns.features if name not in typed_names]:
        column = table.load_column(name)
        separator = detect_list_separator(
            column, name in columns.list_columns, name in settings.lists
        )
        if separator and name not in settings.lists and contains_float_vectors(column):
            features.exclusion_reasons[name] = FLOAT_LIST_REASON
        elif separator:
            features.lists[name] = fit_list(name, column, separator, training_indices)
    untyped_names = [
        name
        for name in columns.features
        if name not in (*typed_names, *features.lists, *features.exclusion_reasons)
    ]
    sample_indices = training_indices[sample_row_indices(len(training_indices), SAMPLE_ROWS)]
    timestamp_columns = _find_timestamp_columns(
        table, untyped_names, sample_indices, day_field, settings
    )
    replaced_names = {
        name
        for name, column in timestamp_columns.items()
        if column.is_text and column.has_time_of_day
    }

    def fit_column(name: str, derivation: Op | None = None) -> FittedColumn:
        if fitted_list := features.lists.get(name):
            return FittedColumn(
                fitted_list.encoded_column, None, fitted_list.encoded_column.field.size
            )
        return _fit_column(
            name, table.load_column(name), derivation, training_indices, held_out_indices, settings
        )

    input_names = [
        name
        for name in columns.features
        if name not in (replaced_names - {settings.time}) | {*features.exclusion_reasons}
    ]
    features.columns = dict(zip(input_names, map_columns(fit_column, input_names), strict=True))
    scalar_columns = {
        name: table.load_column(name)
        for name in input_names
        if features.lists and name not in features.lists
    }
    derivations = list(derive_time_columns(timestamp_columns, settings.time, settings.time_zone))
    sample_labels = labels[sample_indices]
    for name, fitted_list in features.lists.items():
        derivations += derive_list_columns(
            fitted_list.element_field,
            table.load_column(name),
            scalar_columns,
            sample_indices,
            sample_labels,
        )
    for name, derivation in sorted(derivations, key=lambda item: isinstance(item[1], ListContains)):
        column = DictionaryColumn.from_derivation(
            derivation, list(map(table.load_column, derivation.columns))
        )
        is_redundant = (
            isinstance(derivation, Hour)
            and derivation.columns[0] in settings.preset_definition.patterns
        )
        if np.count_nonzero(column.count_values(training_indices)) > 1 and not is_redundant:
            while name in (*columns.names, *table.names):
                name += "_"
            table.add_column(name, column)
            features.columns[name] = fit_column(name, derivation)
            features.candidate_only_count += isinstance(derivation, ListContains)
    return features


def _find_timestamp_columns(
    table: TextTable,
    names: list[str],
    sample_indices: np.ndarray,
    day_field: BucketizeTime | None,
    settings: Settings,
) -> dict[str, TimestampColumn]:
    time_zone = settings.time_zone
    timestamp_columns = {
        column_name: read_timestamp_column(
            column_name, table.load_column(column_name), sample_indices, time_zone
        )
        for column_name in names
    }
    if day_field:
        local_seconds = parse_local_times(
            day_field.parser, table.load_column(day_field.column), sample_indices, time_zone
        )
        timestamp_columns = {
            day_field.column: TimestampColumn(day_field.parser, local_seconds)
        } | timestamp_columns
    return {column_name: column for column_name, column in timestamp_columns.items() if column}


def _fit_column(
    name: str,
    column: DictionaryColumn,
    derivation: Op | None,
    training_indices: np.ndarray,
    held_out_indices: np.ndarray,
    settings: Settings,
) -> FittedColumn:
    value_counts = column.count_values(training_indices)
    count_frame = pl.DataFrame({"value": column.values, "count": value_counts})
    count_frame = count_frame.slice(1).filter(pl.col("count") > 0)
    fitted_field = (
        fit_numeric_field(name, count_frame).replace(inputs=(derivation,))
        if derivation
        else fit_field(name, count_frame, settings)
    )
    finite_mean = None
    if isinstance(fitted_field, Bucketize):
        validate_numeric_values(
            name, column.values.filter(column.count_values(held_out_indices) > 0)
        )
        finite_mean = _compute_finite_mean(count_frame)
    encoded_column = EncodedColumn.from_column(fitted_field, column)
    repeated_code_count = (
        np.flatnonzero(np.bincount(encoded_column.value_codes, value_counts) > 1).max(initial=0) + 1
    )
    return FittedColumn(encoded_column, finite_mean, int(repeated_code_count))


def _compute_finite_mean(count_frame: pl.DataFrame) -> float:
    numbers = convert_to_number(count_frame["value"]).to_numpy()
    finite_counts = count_frame["count"].to_numpy() * np.isfinite(numbers)
    return float(np.nan_to_num(numbers) @ (finite_counts / max(finite_counts.sum(), 1)))
