"""Compute point-in-time history features for every row of a log."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec.backends.polars import pool_lists
from featurelab.spec.dictionary_columns import EncodedColumn, create_column_executor
from featurelab.spec.feature import Feature
from featurelab.spec.labels import UNLABELLED
from featurelab.spec.ops import Field, is_list
from featurelab.spec.state.completeness import CheckOptions, CompletenessCheck
from featurelab.spec.state.coverage import restrict_to_coverage
from featurelab.spec.state.features import (
    get_window_lookup,
    group_features_by_key,
    list_feature_names,
    list_value_columns,
    list_window_periods,
)
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Entries, Log
from featurelab.spec.state.merge import MergePlan
from featurelab.spec.state.windows import WindowIndex
from featurelab.spec.time_zones import compute_local_days

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

SHARD_ROWS = 100_000  # few enough to be aggregated within the CPU cache
MAX_SHARD_COUNT = 251
Outputs = dict[str, np.ndarray]  # by feature name: a uint8 for each row


@dataclass(frozen=True)
class BackfillResult:
    outputs: Outputs
    encoded_columns: dict[
        int, EncodedColumn
    ]  # by the index of each history field that is not a list
    has_incomplete_history: np.ndarray  # by row: true if the log and the state lack some history
    error_message: str  # raised if any row has an incomplete history
    warnings: list[str]
    last_time: int  # the maximum row time, in epoch seconds
    last_period: int  # later rows, which have no label, get this period's values

    def get_codes(self, rows: slice) -> dict[int, pl.Series]:
        return {
            field_index: pl.Series(column[rows])
            for field_index, column in self.encoded_columns.items()
        }

    def require_complete_history(self, hint: str = "") -> None:
        if self.has_incomplete_history.any():
            raise FeaturelabError(", ".join(filter(None, [self.error_message, hint])))


def check_log(
    spec: "CrossSpec", log: Log, options: CheckOptions, is_stored: bool = True
) -> CompletenessCheck:
    """Return the completeness check of merging `log` into the state of `spec`.

    `is_stored` is true for a refresh, which saves the merged state, and false for a backfill.
    """
    assert spec.history
    fields = [spec.fields[field_index] for field_index in spec.history_fields]
    restrict_to_coverage(spec, log, options.files, options.first_read_day)
    plan = MergePlan(
        spec.history, log, fields, list_value_columns(spec), list_window_periods(spec), is_stored
    )
    return CompletenessCheck(plan, options)


def list_skipped_days(history: History, log: Log) -> list[int]:
    """Return the skipped days that have rows in `log` or `history`.

    These days are stored in the state, so that later commands skip them too.
    """
    if not (skipped_days := set(log.calendar.skipped_days) - set(history.calendar.skipped_days)):
        return []
    is_skipped = (log.labels != UNLABELLED) & ~log.is_included
    days_with_rows = set(compute_local_days(log.times[is_skipped], log.calendar.zone).tolist())
    return sorted(skipped_days & {*days_with_rows, *history.day_profiles, *history.skipped_days})


def backfill_log(
    spec: "CrossSpec", log: Log, options: CheckOptions, first_period: int | None = None
) -> BackfillResult:
    """Return the history features of `spec` for `log`, using the state for earlier periods.

    Raise if a row in or after `first_period` has an incomplete history. If `first_period` is None,
    all rows are checked.
    """
    completeness_check = check_log(spec, log, options, is_stored=False)
    plan, calendar, row_slice = completeness_check.plan, log.calendar, slice(log.row_count)
    history, last_period = plan.history, int(log.periods[row_slice].max())
    if last_period > (last_labelled_period := calendar.get_period(completeness_check.latest_time)):
        last_period = min(
            last_period, max(completeness_check.find_closed_period(), last_labelled_period)
        )
    entry_periods = np.minimum(log.periods, last_period)
    if first_period is None:
        first_period = int(entry_periods[row_slice].min())
    first_valid_period = completeness_check.validate_history(
        min(first_period, last_period), last_period
    )
    required_time = calendar.get_cutoff(max(first_period - max(plan.horizons), 0))
    first_valid_time, log_start, required_start = map(
        history.to_datetime,
        (calendar.get_period_start(first_valid_period), plan.start, required_time),
    )
    error_message = (
        f"cannot backfill the rows before {first_valid_time}: the log starts at {log_start}, and "
        "the state does not contain their complete history. Provide all partitions from "
        f"{required_start} on"
    )
    warning_messages = []
    if early_row_count := np.count_nonzero(entry_periods[row_slice] < 0):
        origin_time = history.to_datetime(calendar.origin)
        warning_messages.append(
            f"{early_row_count:,} rows precede the history origin {origin_time} "
            "and have empty history."
        )
    return BackfillResult(
        compute_outputs(spec, log, entry_periods, plan),
        {
            field_index: log.encode_field(spec.fields[field_index])
            for field_index in spec.history_fields
            if not is_list(spec.fields[field_index])
        },
        entry_periods[row_slice].clip(0) < first_valid_period,
        error_message,
        warning_messages,
        int(log.times[row_slice].max()),
        last_period,
    )


def compute_outputs(
    spec: "CrossSpec", log: Log, periods: np.ndarray, plan: MergePlan | None = None
) -> Outputs:
    """Return the history features of `spec` by name, for each row of `log` as of `periods`.

    If `plan` is None, the log is aggregated without the stored state.
    """
    history = spec.history
    assert history
    outputs = {name: np.zeros(len(log), np.uint8) for name in list_feature_names(spec)}
    added_mask = plan.added_mask if plan else None

    def compute_shard(
        features: list[Feature],
        fields: list[Field],
        stored_table: pl.DataFrame | None,
        entry_indices: np.ndarray,
    ) -> None:
        key_codes, key_indices = log.encode_keys(fields, entry_indices)
        entries = Entries(history, log, key_indices, added_mask)
        query_indices = slice(len(key_indices))
        window_index = WindowIndex.from_entries(
            entries, key_codes, query_indices, periods[key_indices], stored_table
        )
        for feature in features:
            lookup = get_window_lookup(feature)
            bucket_codes = window_index.compute_buckets(lookup.aggregation, lookup.edges)
            if feature.pool:
                row_indices = np.searchsorted(entry_indices, key_indices)
                bucket_codes = pool_lists(
                    feature.pool, bucket_codes, row_indices, len(entry_indices)
                )
            outputs[feature.name][entry_indices] = bucket_codes

    with create_column_executor() as executor:
        running_futures: list[Future[None]] = []
        for key, features in group_features_by_key(spec).items():
            # Only the next key is sharded while this one is aggregated, which bounds the memory.
            fields, stored_table = [spec.fields[field_index] for field_index in key], None
            if plan and key in history.period_aggregates:
                stored_table = plan.select_retained_rows(history.period_aggregates[key])
            shards = _split_into_shards(list(map(log.encode_field, fields)), stored_table, len(log))
            queued_futures = [
                executor.submit(compute_shard, features, fields, *shard) for shard in shards
            ]
            _wait_for_futures(running_futures)
            running_futures = queued_futures
        _wait_for_futures(running_futures)
    return {name: feature_values[: log.row_count] for name, feature_values in outputs.items()}


def _wait_for_futures(futures: list[Future[None]]) -> None:
    for future in futures:
        future.result()


def _split_into_shards(
    columns: list[EncodedColumn], stored_table: pl.DataFrame | None, entry_count: int
) -> Iterator[tuple[pl.DataFrame | None, np.ndarray]]:
    """Yield `(stored_rows, entry_indices)` for each shard of `stored_table` and the log entries.

    The shard key is the non-list column in `columns` with the most distinct values.
    """
    scalar_indices = [index for index, column in enumerate(columns) if not is_list(column.field)]
    if not scalar_indices:
        yield stored_table, np.arange(entry_count)
        return
    index = max(scalar_indices, key=lambda index: len(columns[index].value_codes))
    shard_count = min(1 + entry_count // SHARD_ROWS, MAX_SHARD_COUNT)
    shard_ids = (columns[index].value_codes % shard_count).astype(np.uint8)[columns[index].ids]
    shard_ends = np.bincount(shard_ids, minlength=shard_count).cumsum()
    stored_by_shard = {}
    if stored_table is not None:
        stored_table = stored_table.with_columns(shard=pl.nth(index) % shard_count)
        stored_by_shard = stored_table.partition_by("shard", include_key=False, as_dict=True)
    for shard_index, entry_indices in enumerate(
        np.split(np.argsort(shard_ids, kind="stable"), shard_ends[:-1])
    ):
        yield stored_by_shard.get((shard_index,)), entry_indices
