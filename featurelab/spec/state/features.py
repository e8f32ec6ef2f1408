"""List a spec's history features, and create and validate their aggregate tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl

from featurelab.spec.feature import Feature
from featurelab.spec.ops import WindowLookup
from featurelab.spec.state.aggregations import POSITIVE_COUNT_COLUMN, ROW_COUNT_COLUMN, Aggregation
from featurelab.spec.state.history import TIME_BUCKET_SCHEMA, FieldIndices, History
from featurelab.spec.state.period_store import PeriodStore

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec


def group_features_by_key(spec: "CrossSpec") -> dict[FieldIndices, list[Feature]]:
    """Return the history features of `spec`, grouped by the field indices of their key."""
    features_by_key: dict[FieldIndices, list[Feature]] = {}
    for feature in spec.crosses:
        if feature.aggregation:
            features_by_key.setdefault(spec.get_field_indices(feature.node), []).append(feature)
    return features_by_key


def list_feature_names(spec: "CrossSpec") -> list[str]:
    """Return the names of the history features of `spec`, in the order of `spec.crosses`."""
    return [feature.name for feature in spec.crosses if feature.aggregation]


def get_window_lookup(feature: Feature) -> WindowLookup:
    assert isinstance(feature.lookup, WindowLookup)
    return feature.lookup


def get_aggregation(feature: Feature) -> Aggregation:
    return get_window_lookup(feature).aggregation


def list_aggregations(spec: "CrossSpec") -> list[Aggregation]:
    return [
        get_aggregation(feature)
        for features in group_features_by_key(spec).values()
        for feature in features
    ]


def list_value_columns(spec: "CrossSpec") -> list[str]:
    """Return the names of the columns whose values the aggregations of `spec` read."""
    column_names = (
        name for aggregation in list_aggregations(spec) for name in aggregation.input_columns
    )
    return list(dict.fromkeys(column_names))


def count_window_periods(history: History, features: Sequence[Feature]) -> int:
    """Return the number of periods before a cutoff that `features` read."""
    return max(get_aggregation(feature).horizon for feature in features) + history.label_delay


def list_window_periods(spec: "CrossSpec") -> list[int]:
    """Return the lookback length, in periods, of each history key of `spec`."""
    assert spec.history
    return [
        count_window_periods(spec.history, features)
        for features in group_features_by_key(spec).values()
    ]


def create_period_stores(spec: "CrossSpec") -> dict[FieldIndices, PeriodStore]:
    return {
        key: PeriodStore(len(key), map(get_aggregation, features), spec.format_version)
        for key, features in group_features_by_key(spec).items()
    }


def validate_stored_tables(spec: "CrossSpec") -> None:
    """Raise ValueError if a table of `spec.history` does not match the features of `spec`."""
    assert spec.history
    aggregate_tables, period_stores = spec.history.period_aggregates, create_period_stores(spec)
    if aggregate_tables and aggregate_tables.keys() != period_stores.keys():
        raise ValueError(
            f"expected aggregate tables for the history keys {list(period_stores)}, "
            f"got {list(aggregate_tables)}"
        )
    _validate_table(spec.history.time_buckets, TIME_BUCKET_SCHEMA, TIME_BUCKET_SCHEMA.names(), [])
    for key, table in aggregate_tables.items():
        count_columns = [
            name for name in (ROW_COUNT_COLUMN, POSITIVE_COUNT_COLUMN) if name in table
        ]
        key_sizes = [spec.fields[field_index].size for field_index in key]
        _validate_table(
            table,
            period_stores[key].schema,
            table.columns[: len(key) + 1] + count_columns,
            key_sizes,
        )


def _validate_table(
    table: pl.DataFrame, schema: pl.Schema, unsigned_columns: list[str], key_sizes: list[int]
) -> None:
    if table.schema != schema or any(column.has_nulls() for column in table):
        raise ValueError(
            f"a history table must have the schema {schema} and no nulls, got {table.schema}"
        )
    has_negative = any((table[name] < 0).any() for name in unsigned_columns)
    if has_negative or any(
        (table[:, column_index] >= code_count).any()
        for column_index, code_count in enumerate(key_sizes)
    ):
        raise ValueError(
            "a history table has a value out of range: expected non-negative "
            f"{unsigned_columns} and key codes below {key_sizes}"
        )
