"""Track tombstones: keys that a correction deleted from a state but not from a feature store."""

import polars as pl

from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.ops import Categorize
from featurelab.spec.state.features import group_features_by_key
from featurelab.spec.state.history import FieldIndices, RemovedKeys
from featurelab.spec.state.period_store import list_key_columns


def list_removed_keys(
    spec: CrossSpec, key: FieldIndices, new_table: pl.DataFrame, oldest_period: int, period: int
) -> RemovedKeys:
    """Return a tombstone for each value of `key` that is in `spec` but not in `new_table`.

    Only the stored aggregates from `oldest_period` on are considered. A tombstone is `(period,
    key_values)`. The values are text rather than codes, because a refresh renumbers the codes.
    """
    assert spec.history
    key_columns = list_key_columns(new_table)
    old_table = spec.history.period_aggregates.get(key, new_table)
    removed_keys = old_table.filter(pl.col("period") >= oldest_period).select(key_columns).unique()
    removed_keys = removed_keys.join(new_table, key_columns, how="anti")
    for column, field_index in zip(key_columns, key, strict=True):
        if isinstance(field := spec.fields[field_index], Categorize):
            removed_keys = removed_keys.join(
                field.vocabulary_with_missing, left_on=column, right_on="code"
            )
            removed_keys = removed_keys.with_columns(pl.col("value").alias(column)).select(
                key_columns
            )
    return [
        (period, key_values) for key_values in removed_keys.cast(pl.String).sort(key_columns).rows()
    ]


def update_removed_keys(
    spec: CrossSpec, additions: dict[FieldIndices, RemovedKeys], min_period: int
) -> dict[str, RemovedKeys]:
    """Return the tombstones of each feature, by feature name.

    They are the tombstones stored in `spec` from `min_period` on, followed by `additions`.
    """
    assert spec.history
    stored_tombstones = spec.history.removed_keys
    by_feature = {
        feature.name: [
            tombstone
            for tombstone in stored_tombstones.get(feature.name, [])
            if tombstone[0] >= min_period
        ]
        + additions[key]
        for key, features in group_features_by_key(spec).items()
        for feature in features
        if not feature.pool  # a feature store has no table for it
    }
    return {name: tombstones for name, tombstones in by_feature.items() if tombstones}
