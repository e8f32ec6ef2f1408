"""Refresh a spec's history state from a log."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.codes import FIRST, UNSEEN
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.feature import Feature
from featurelab.spec.ops import Categorize, Field, LookupTable, Op
from featurelab.spec.scalars import DAY
from featurelab.spec.state.backfill import (
    check_log,
    list_skipped_days,
)
from featurelab.spec.state.completeness import CheckOptions, CompletenessCheck
from featurelab.spec.state.features import (
    count_window_periods,
    create_period_stores,
    get_window_lookup,
    group_features_by_key,
)
from featurelab.spec.state.history import FieldIndices, History
from featurelab.spec.state.log import Log
from featurelab.spec.state.merge import MergePlan
from featurelab.spec.state.period_store import (
    PeriodStore,
    list_key_columns,
    read_key_codes,
    read_state,
)
from featurelab.spec.state.removed_keys import list_removed_keys, update_removed_keys
from featurelab.spec.state.windows import WindowIndex
from featurelab.spec.vocabularies import match_boolean_aliases

RETENTION_SECONDS = 3 * DAY  # a state can still backfill the rows this long before its cutoff


def refresh_state(
    spec: CrossSpec, log: Log, options: CheckOptions, now: float = math.inf
) -> CrossSpec:
    """Return `spec` with `log` merged into its state, consistent with a backfill of `log`.

    Raise if the resulting history is incomplete.
    """
    completeness_check = check_log(spec, log, options)
    history, closed_period = (
        completeness_check.plan.history,
        completeness_check.find_closed_period(now),
    )
    first_valid_period = completeness_check.validate_history(closed_period, closed_period)
    if first_valid_period > closed_period:
        first_time = history.calendar.get_cutoff(
            max(closed_period - max(completeness_check.plan.horizons), 0)
        )
        raise FeaturelabError(
            "cannot refresh: the log starts at "
            f"{history.to_datetime(completeness_check.plan.start)}, and the "
            "state does not contain the preceding history. Provide all partitions from "
            f"{history.to_datetime(first_time)} on"
        )
    return advance_state(spec, completeness_check, closed_period, first_valid_period)


def advance_state(
    spec: CrossSpec, check: CompletenessCheck, period: int, first_valid_period: int = 0
) -> CrossSpec:
    """Return `spec` with its state advanced to serve `period`.

    Rows from `first_valid_period` on have a complete history.
    """
    plan, log, old_history = check.plan, check.plan.log, check.plan.history
    first_backfill_period = max(
        first_valid_period, period - old_history.calendar.count_periods(RETENTION_SECONDS)
    )
    features_by_key, aggregate_tables, removed_keys = group_features_by_key(spec), {}, {}
    for key, store in create_period_stores(spec).items():
        oldest_period = first_backfill_period - count_window_periods(
            old_history, features_by_key[key]
        )
        aggregate_tables[key] = _merge_aggregates(spec, plan, key, store, oldest_period)
        removed_keys[key] = list_removed_keys(
            spec, key, aggregate_tables[key], oldest_period, period
        )
    replacements: dict[Op, Op] = {}
    for field_index in spec.history_fields:
        field = spec.fields[field_index]
        replacements[field] = _compact_vocabulary(
            log.encode_field(field).field, field_index, aggregate_tables
        )
    duplicate_days = (
        anomaly.day for anomaly in check.duplicate_file_anomalies if anomaly.day is not None
    )
    new_history = replace(
        old_history,
        period=period,
        first_backfill_period=first_backfill_period,
        latest_time=check.latest_time,
        period_aggregates={
            key: table.sort(*list_key_columns(table), "period")
            for key, table in aggregate_tables.items()
        },
        time_buckets=plan.merged_buckets.filter(
            pl.col("period") >= first_backfill_period - max(plan.horizons)
        ),
        day_profiles=check.day_profiles,
        skipped_days=tuple(list_skipped_days(old_history, log)),
        duplicate_days=tuple(sorted({*old_history.duplicate_days, *duplicate_days})),
        max_label_delay=plan.max_label_delay,
        removed_keys=update_removed_keys(spec, removed_keys, first_backfill_period),
    )
    for key, features in features_by_key.items():
        replacements.update(_materialize_lookups(features, new_history, key))
    new_spec = replace(spec.replace_nodes(replacements), history=new_history)
    revision = 0
    if old_history.period_aggregates and period == old_history.period:
        revision = old_history.revision + int(new_spec.digest != spec.digest)
    return _update_sample_rows(
        replace(new_spec, history=replace(new_history, revision=revision)), log
    )


def _merge_aggregates(
    spec: CrossSpec, plan: MergePlan, key: FieldIndices, store: PeriodStore, oldest_period: int
) -> pl.DataFrame:
    """Return the aggregate table of `key` from `oldest_period` on, merged according to `plan`."""
    history, log, fields = plan.history, plan.log, [spec.fields[field_index] for field_index in key]
    retained_table = plan.select_retained_rows(
        history.period_aggregates.get(key, store.schema.to_frame())
    )
    retained_table = retained_table.filter(pl.col("period") >= oldest_period)
    entry_indices = np.flatnonzero(plan.added_mask & (log.available_periods >= oldest_period))
    return store.merge_tables(
        [retained_table, store.aggregate_log(history, log, fields, entry_indices)]
    )


def _compact_vocabulary(
    field: Field, index: int, tables: dict[FieldIndices, pl.DataFrame]
) -> Field:
    """Return `field` with its vocabulary restricted to the codes that occur in `tables`.

    `index` is the field's index in the spec. The codes are renumbered in order of their text, and
    `tables` is updated in place.
    """
    if not isinstance(field, Categorize):
        return field
    key_columns = {key: f"key_{key.index(index)}" for key in tables if index in key}
    used_codes = pl.concat(
        [tables[key][column_name].unique().alias("") for key, column_name in key_columns.items()]
    )
    vocabulary = field.vocabulary.filter(
        pl.col("code").is_in(used_codes.implode()) | match_boolean_aliases(field)
    )
    value_rank = pl.col("value").min().over("code").rank("dense")
    vocabulary = vocabulary.with_columns(new_code=(value_rank + FIRST - 1).cast(pl.Int32))
    code_mapping = np.arange(field.size, dtype=np.int32)
    code_mapping[vocabulary["code"].to_numpy()] = vocabulary["new_code"].to_numpy()
    for key, column_name in key_columns.items():
        tables[key] = tables[key].with_columns(
            pl.Series(column_name, code_mapping[tables[key][column_name].to_numpy()])
        )
    vocabulary = vocabulary.select("value", code="new_code").sort("code", "value")
    return field.replace(vocabulary=vocabulary)


def _materialize_lookups(
    features: list[Feature], history: History, key: FieldIndices
) -> Iterator[tuple[Op, Op]]:
    """Yield `(lookup, new_lookup)` for each of `features`, rebuilt from the aggregates of `key`.

    The new table has only the key values with rows in `history`.
    """
    table = history.period_aggregates[key]
    key_codes, is_first = read_key_codes(table), np.arange(len(table)) == 0
    for column in key_codes:  # the table is sorted by key
        is_first[1:] |= column[1:] != column[:-1]
    query_indices = np.flatnonzero(is_first)
    window_index = WindowIndex(
        history,
        key_codes,
        table["period"].to_numpy(),
        partial(read_state, table),
        query_indices,
        np.full(len(query_indices), history.period),
    )
    distinct_keys = np.stack([column[query_indices] for column in key_codes], 1)
    for lookup in map(get_window_lookup, features):
        bucket_codes = window_index.compute_buckets(lookup.aggregation, lookup.edges)
        has_history = bucket_codes != UNSEEN
        yield (
            lookup,
            lookup.replace(
                table=LookupTable(distinct_keys[has_history], bucket_codes[has_history, None])
            ),
        )


def _update_sample_rows(spec: CrossSpec, log: Log) -> CrossSpec:
    """Return `spec` with recent keys of `log` copied into its sample rows.

    This makes the self-check cover the history state.
    """
    assert spec.history
    sample_rows = [sample["row"].copy() for sample in spec.samples]
    is_recent = log.is_included & (log.available_periods == spec.history.period - 1)
    recent_indices = np.flatnonzero(is_recent)[: len(sample_rows) - 1]
    for column in spec.history_columns:
        for row, text in zip(
            sample_rows, log.read_column(column).decode_rows(recent_indices), strict=False
        ):
            row[column] = text
    return spec.replace_samples(
        pl.DataFrame(sample_rows, dict.fromkeys(spec.feature_columns, pl.String))
    )
