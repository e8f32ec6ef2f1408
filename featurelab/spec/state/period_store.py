"""The table in which a state stores one key's aggregates: a row for each key value and period."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from featurelab.spec.codes import UNSEEN
from featurelab.spec.ops import Field, is_list
from featurelab.spec.state.aggregations import Aggregation, Count, Rate, State
from featurelab.spec.state.history import History
from featurelab.spec.state.log import Entries, Log
from featurelab.spec.state.reduction import compute_key_offsets, find_distinct_values, merge_groups
from featurelab.spec.state.time_buckets import BLOCK_ROWS

LIST_BLOCK_ROWS = 200_000  # a row has a key for each element of its list


def list_key_columns(table: pl.DataFrame) -> list[str]:
    return table.columns[: table.get_column_index("period")]


def read_key_codes(table: pl.DataFrame) -> list[np.ndarray]:
    return [table[name].to_numpy() for name in list_key_columns(table)]


def read_state(table: pl.DataFrame, aggregation: Aggregation) -> State:
    return {name: table[name].to_numpy() for name in aggregation.empty_state}


class PeriodStore:
    """A builder of one key's aggregate table.

    The table has the key columns (`key_0`, `key_1`, ...), `period` and the state columns.
    """

    def __init__(
        self, key_length: int, aggregations: Iterable[Aggregation], format_version: int
    ) -> None:
        # The row count determines which keys have history. Format 2 also stores the positives.
        required_aggregations: list[Aggregation] = [Count(horizon=1)]
        if format_version <= 2:
            required_aggregations.append(Rate(horizon=1, prior_rate=0.5, prior_rows=1.0))
        aggregations_by_columns = {
            tuple(candidate_aggregation.empty_state): candidate_aggregation
            for candidate_aggregation in (*required_aggregations, *aggregations)
        }
        self._aggregations = list(aggregations_by_columns.values())
        self._empty_state = {
            name: identity_value
            for aggregation in self._aggregations
            for name, identity_value in aggregation.empty_state.items()
        }
        index_names = [*(f"key_{index}" for index in range(key_length)), "period"]
        state_types = {
            name: pl.Series(np.full(0, identity_value)).dtype
            for name, identity_value in self._empty_state.items()
        }
        self.schema = pl.Schema(dict.fromkeys(index_names, pl.Int32()) | state_types)

    def aggregate_log(
        self, history: History, log: Log, fields: Sequence[Field], indices: np.ndarray
    ) -> pl.DataFrame:
        """Return the aggregate table of the entries of `log` at `indices`, keyed by `fields`."""
        block_size, block_tables = LIST_BLOCK_ROWS if is_list(fields[0]) else BLOCK_ROWS, []
        for block_start in range(0, len(indices), block_size):
            key_codes, key_indices = log.encode_keys(
                fields, indices[block_start : block_start + block_size]
            )
            block_tables.append(
                self._aggregate_entries(Entries(history, log, key_indices), key_codes)
            )
        return block_tables[0] if len(block_tables) == 1 else self.merge_tables(block_tables)

    def _aggregate_entries(self, entries: Entries, codes: Sequence[np.ndarray]) -> pl.DataFrame:
        columns = dict(zip(self.schema.names(), [*codes, entries.periods], strict=False))
        for aggregation in self._aggregations:
            columns |= aggregation.aggregate_period(entries)
        return self.merge_tables([pl.DataFrame(columns, self.schema)])

    def merge_tables(self, tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Return `tables` merged by key and period.

        Rows with an empty state or an UNSEEN key code are dropped.
        """
        concatenated_table = pl.concat([self.schema.to_frame(), *tables])
        key_columns, periods = (
            list_key_columns(concatenated_table),
            concatenated_table["period"].to_numpy(),
        )
        key_offsets, id_bound = compute_key_offsets(
            read_key_codes(concatenated_table), int(periods.max(initial=0)) + 1
        )
        group_ids, group_indices = find_distinct_values(key_offsets + periods, id_bound)
        representative_indices = np.empty(len(group_ids), np.int64)
        representative_indices[group_indices] = np.arange(len(concatenated_table))
        merged_table = concatenated_table.select(*key_columns, "period")[representative_indices]
        for aggregation in self._aggregations:
            state = read_state(concatenated_table, aggregation)
            merged_table = merged_table.with_columns(
                **merge_groups(aggregation, state, group_indices, len(merged_table))
            )
        is_nonempty = pl.any_horizontal(
            pl.col(name) != identity_value.item()
            for name, identity_value in self._empty_state.items()
        )
        is_in_vocabulary = pl.all_horizontal(pl.col(key_columns) != UNSEEN)
        return merged_table.filter(is_nonempty & is_in_vocabulary).select(self.schema.names())
