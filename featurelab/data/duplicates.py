"""Detection of duplicate rows, which a cross would memorize, producing a spurious gain."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from featurelab.data.splits import EXCLUDED, TEST, TRAIN, VALID
from featurelab.data.text_table import TextTable
from featurelab.errors import FeaturelabError
from featurelab.settings import Settings
from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.values import convert_to_number

MIN_ROW_ID_DISTINCT_FRACTION = 0.99  # minimum fraction of distinct values in a row id column
MAX_CONFLICT_RATIO = 0.3  # observed / expected label conflicts; distinct events have more
MAX_NEAR_DUPLICATE_CONFLICT_RATIO = 0.1  # the same ratio, for rows that differ in one column
MIN_EXPECTED_EVENTS = 8  # events expected under independence; fewer could all be absent at random
MIN_GROUP_COUNT = 30  # fewer groups could all have even sizes at random
MIN_REPLICATED_FRACTION = 0.9  # of the groups; at random, half have an even size
MAX_EXCLUDED_FRACTION = 0.3  # of either label's rows; more duplicates raise an error
PROBE_ROW_COUNT = 100_000  # sampled per column that might mask duplicates
ALLOW_DUPLICATES_HINT = "if they are separate events, pass --allow-copies"


@dataclass(frozen=True)
class _EqualRowGroups:
    """Groups of two or more rows that are equal in all columns except the label."""

    row_indices: np.ndarray
    group_indices: np.ndarray  # the group index of each of those rows
    labels: np.ndarray
    expected_match_counts: (
        np.ndarray
    )  # for all rows: the expected count of equal rows, or NaN if it is >= 1

    @classmethod
    def from_hashes(
        cls, hashes: np.ndarray, labels: np.ndarray, expected_counts: np.ndarray
    ) -> "_EqualRowGroups":
        sorted_hashes = np.sort(hashes)
        duplicate_hashes = pl.Series(sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
        row_indices = (
            pl.Series(hashes).is_in(duplicate_hashes.implode()).arg_true().to_numpy().astype(int)
        )
        group_indices = np.unique(hashes[row_indices], return_inverse=True)[1]
        return cls(
            row_indices,
            group_indices,
            labels[row_indices],
            np.where(expected_counts < 1, expected_counts, np.nan),
        )

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The row count of each group and label, with shape (groups, 2)."""
        return np.bincount(
            2 * self.group_indices + self.labels, minlength=2 * len(self.row_indices)
        ).reshape(-1, 2)

    def find_redundant_rows(self, input_splits: np.ndarray) -> np.ndarray:
        """Return the indices of the improbable duplicate rows, except one per group and label.

        The retained row is the one with the highest split index in `input_splits`.
        """
        group_label_keys = 2 * self.group_indices + self.labels
        sort_order = np.lexsort([-input_splits[self.row_indices], group_label_keys])
        row_indices = self.row_indices[sort_order[1:][np.diff(group_label_keys[sort_order]) == 0]]
        return row_indices[~np.isnan(self.expected_match_counts[row_indices])]

    def has_duplicates(self, labels: np.ndarray, max_conflict_ratio: float) -> bool:
        """Return whether improbable minority-class rows have duplicates with the same label.

        The ratio of observed to expected conflicts in `labels` must be below `max_conflict_ratio`.
        """
        label_counts = self.label_counts
        label_totals = np.bincount(labels, minlength=2) - np.maximum(label_counts - 1, 0).sum(0)
        minority_label = label_totals.argmin()
        group_sizes = label_counts[
            self.group_indices[
                (self.labels == minority_label)
                & ~np.isnan(self.expected_match_counts[self.row_indices])
            ]
        ]
        match_counts = group_sizes.sum(1) - 1
        expected_conflicts = (
            len(group_sizes) * label_totals[1 - minority_label] / label_totals.sum()
        )
        return bool(
            expected_conflicts >= 2 * MIN_EXPECTED_EVENTS
            and match_counts.sum()
            > 2 * np.nansum(self.expected_match_counts[labels == minority_label])
            and (group_sizes[:, 1 - minority_label] / match_counts).sum()
            < max_conflict_ratio * expected_conflicts
        )


def find_duplicate_rows(
    table: TextTable,
    features: list[str],
    input_splits: np.ndarray,
    labels: np.ndarray,
    settings: Settings,
) -> np.ndarray:
    """Return the indices of the duplicate rows of `table` to exclude. Raise if there are too many.

    If there are few `features`, distinct events can have equal rows. Such rows are not excluded:
    either they are no more frequent than expected under independence, or their `labels` differ.
    """
    if settings.allow_copies:
        return np.zeros(0, int)
    row_indices = np.flatnonzero(input_splits != EXCLUDED)
    input_splits, labels = input_splits[row_indices], labels[row_indices].astype(int)
    row_hashes, expected_counts = (
        np.zeros(len(row_indices), np.uint64),
        np.full(len(row_indices), len(row_indices), np.float64),
    )
    hashed_columns = []
    for column_name in dict.fromkeys([*features, *filter(None, (settings.time, settings.group))]):
        column = _HashedColumn(table.load_column(column_name), row_indices, column_name)
        if column_name == settings.time or not column.is_row_id(input_splits == TRAIN):
            row_hashes += column.hashes.take(column.ids)
            expected_counts *= column.frequencies.take(column.ids)
            hashed_columns.append(column_name)
    row_groups = _EqualRowGroups.from_hashes(row_hashes, labels, expected_counts)
    for split, flag in ((VALID, "--valid"), (TEST, "--test")):
        _raise_if_splits_overlap(row_groups, input_splits, split, flag)
    _raise_if_rows_replicated(row_groups, labels)
    if row_groups.has_duplicates(labels, MAX_CONFLICT_RATIO):
        duplicate_indices = row_groups.find_redundant_rows(input_splits)
        _raise_if_too_many_duplicates(duplicate_indices, labels, row_groups)
        # Predictions must cover all test rows.
        return row_indices[duplicate_indices[input_splits[duplicate_indices] != TEST]]
    # Duplicates may differ in a batch name or a load time. --group assigns those to one split.
    for column_name in [] if settings.group else hashed_columns:
        column = _HashedColumn(table.load_column(column_name), row_indices, column_name)
        partial_hashes = row_hashes - column.hashes.take(column.ids)
        sample_indices = np.flatnonzero(
            partial_hashes
            <= (2**64 - 1) * min(PROBE_ROW_COUNT, len(row_indices)) // len(row_indices)
        )
        value_frequencies = column.frequencies[column.ids[sample_indices]]
        row_groups = _EqualRowGroups.from_hashes(
            partial_hashes[sample_indices],
            labels[sample_indices],
            expected_counts[sample_indices] / value_frequencies,
        )
        if row_groups.has_duplicates(labels[sample_indices], MAX_NEAR_DUPLICATE_CONFLICT_RATIO):
            duplicate_indices = row_groups.find_redundant_rows(input_splits[sample_indices])
            _raise_if_too_many_duplicates(
                duplicate_indices,
                labels[sample_indices],
                row_groups,
                f" in all but {column_name!r}",
            )
    return np.zeros(0, int)


class _HashedColumn:
    """A column's rows at `row_indices`, with each value's hash and relative frequency."""

    def __init__(self, column: DictionaryColumn, row_indices: np.ndarray, name: str) -> None:
        self.values = column.values
        self.ids = (
            column.ids if len(row_indices) == len(column.ids) else column.ids[row_indices]
        ).astype(int)
        self.hashes = column.values.hash(zlib.crc32(name.encode())).to_numpy()
        self.counts = np.bincount(self.ids, minlength=len(self.values))
        self.frequencies = self.counts / len(row_indices)

    def is_row_id(self, is_training: np.ndarray) -> bool:
        """Return whether the column is a row id: nearly unique among the `is_training` rows.

        A row id may have been added after duplication. A column with non-integer values is a
        measurement, not an id.
        """
        if (
            self.frequencies[self.counts <= 3].sum() < MIN_ROW_ID_DISTINCT_FRACTION
        ):  # ids may restart in each file
            return False
        value_ids = self.ids[is_training]
        return bool(
            np.count_nonzero(np.bincount(value_ids))
            >= MIN_ROW_ID_DISTINCT_FRACTION * len(value_ids)
            and not (
                convert_to_number(self.values.gather(value_ids[:1000])).fill_nan(0) % 1 > 0
            ).any()
        )


def _create_duplicates_error(
    duplicate_count: int, rows_description: str, qualifier: str = ""
) -> FeaturelabError:
    return FeaturelabError(
        f"{duplicate_count:,} of {rows_description} are duplicates of other rows{qualifier}, "
        f"so a gain would be spurious; remove them, or {ALLOW_DUPLICATES_HINT}"
    )


def _raise_if_too_many_duplicates(
    duplicate_indices: np.ndarray, labels: np.ndarray, groups: _EqualRowGroups, qualifier: str = ""
) -> None:
    improbable_counts = np.bincount(labels[~np.isnan(groups.expected_match_counts)], minlength=2)
    if (
        np.bincount(labels[duplicate_indices], minlength=2)
        > MAX_EXCLUDED_FRACTION * improbable_counts
    ).any():
        raise _create_duplicates_error(len(duplicate_indices), f"{len(labels):,} rows", qualifier)


def _raise_if_rows_replicated(groups: _EqualRowGroups, labels: np.ndarray) -> None:
    """Raise if the sizes of `groups` show that all rows of one class are replicated by one factor.

    `labels` has the class of each row. Such replication is detectable in any log.
    """
    duplicate_count = 0
    for label_counts, row_count in zip(
        groups.label_counts.T, np.bincount(labels, minlength=2), strict=True
    ):
        label_counts = label_counts[label_counts > 0]
        if (
            distinct_count := len(label_counts) + row_count - label_counts.sum()
        ) >= MIN_GROUP_COUNT and len(label_counts):
            modal_size = np.bincount(label_counts).argmax()
            for replication_factor in range(modal_size, 1, -1):
                if (
                    modal_size % replication_factor == 0
                    and np.count_nonzero(label_counts % replication_factor == 0)
                    >= MIN_REPLICATED_FRACTION * distinct_count
                ):
                    duplicate_count += row_count - row_count // replication_factor
                    break
    if duplicate_count:
        raise _create_duplicates_error(duplicate_count, f"{len(labels):,} rows")


def _raise_if_splits_overlap(
    groups: _EqualRowGroups, input_splits: np.ndarray, split: int, flag: str
) -> None:
    """Raise if the rows of `split` duplicate rows of other splits.

    Without duplication, a row whose label is unique in its group is as likely to be held out as
    the group's other rows.
    """
    label_counts, is_held_out = groups.label_counts, input_splits[groups.row_indices] == split
    has_unique_label = label_counts[groups.group_indices, groups.labels] == 1
    held_out_fractions = (
        np.bincount(groups.group_indices, is_held_out)[groups.group_indices]
        / label_counts.sum(1)[groups.group_indices]
    )
    expected_count = held_out_fractions[has_unique_label].sum()
    if (
        expected_count >= 2 * MIN_EXPECTED_EVENTS
        and np.count_nonzero(is_held_out & has_unique_label) < MAX_CONFLICT_RATIO * expected_count
    ):
        raise _create_duplicates_error(
            int((is_held_out & ~has_unique_label).sum()), f"the rows of {flag}"
        )
