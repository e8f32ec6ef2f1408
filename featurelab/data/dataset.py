"""Read access to the dataset that `prepare_dataset` writes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from featurelab.data.description import DESCRIPTION_FILE, DatasetDescription
from featurelab.data.field_storage import read_derived_numbers, read_fields
from featurelab.data.sampling import sample_row_indices
from featurelab.data.splits import SPLITS
from featurelab.data.targets import Targets
from featurelab.models.bags import Bags
from featurelab.models.inputs import Column
from featurelab.objectives import Objective
from featurelab.objectives.binary import BINARY
from featurelab.spec.codes import FIRST, UNSEEN
from featurelab.spec.dictionary_columns import DictionaryColumn
from featurelab.spec.ops import Field

SAMPLE_ROWS, MAX_SAMPLE_VALUES = 200_000, 20_000_000  # upper limits of a sample
TUNING_ROWS = 300_000  # a log with twice as many is tuned on a sample
LARGE_DATASET_VALUE_COUNT = (
    1_000_000  # rows times features; above this, fitting a network can take minutes
)
LONG_DATASET_SAMPLE_RATIO = (
    1.4  # training rows / sample rows above which holdout beats cross-fitting
)


@dataclass(frozen=True)
class Split(Targets):
    base: np.ndarray | None = None  # the recalibrated logits of the base score
    codes: np.ndarray = field(kw_only=True)  # (rows, fields)


class Dataset:
    """A prepared dataset. `fields` lists the features, then the day and group fields, if any."""

    objective: Objective = BINARY

    def __init__(self, directory: Path) -> None:
        description = DatasetDescription.load_json(directory / DESCRIPTION_FILE)
        self.directory, self._entries = directory, description.fields
        feature_entries = self._entries[: description.feature_count]
        self.feature_names = [entry.column for entry in feature_entries]
        self.is_numeric = [entry.kind == "number" for entry in feature_entries]
        self.has_time_column, self.has_groups = (
            bool(description.source["time"]),
            bool(description.group),
        )
        self.has_days, self.profile = description.has_days, description.profile
        self.columns, self.raw_columns = description.columns, description.raw_columns
        self.excluded_columns, self.exclusion_reasons = (
            description.excluded_columns,
            description.left_out,
        )
        self.source, self.fingerprint = description.source, description.fingerprint
        self.tables, self.notes = description.tables, description.notes
        self.row_counts, self.means = description.rows, description.means
        self.model_input_count = (
            len(feature_entries) - description.candidate_only_count
        )  # the models' features
        self.derived_columns = read_derived_numbers(feature_entries)
        uncrossable_names = set(description.never_cross)
        uncrossable_names |= {
            column_name
            for node, column_name in self.derived_columns.items()
            if uncrossable_names & set(node.columns)
        }
        self._list_entries = description.list_members
        self.list_indices = [
            self.feature_names.index(entry.column) for entry in self._list_entries
        ]  # column indices
        self.poolable_indices = [
            column_index
            for column_index in self.list_indices
            if self.feature_names[column_index] not in uncrossable_names
        ]
        self.is_crossable = [  # as an atomic value, which excludes lists
            entry.column not in uncrossable_names and column_index not in self.list_indices
            for column_index, entry in enumerate(self._entries)
        ]
        self._base_bin_count = description.base_bin_count
        self.has_base = bool(self._base_bin_count)
        self.sample_row_count = min(SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(feature_entries))
        self.is_large = self.row_counts["train"] * len(feature_entries) > LARGE_DATASET_VALUE_COUNT
        self.is_long = self.row_counts["train"] > LONG_DATASET_SAMPLE_RATIO * self.sample_row_count
        self.tuning_row_count = TUNING_ROWS if self.row_counts["train"] > 2 * TUNING_ROWS else None
        # Each feature's cardinality for a model: a value that occurs once maps to UNSEEN.
        self._model_sizes = [
            entry.size if entry.kind != "category" else max(repeated_code_count, FIRST)
            for entry, repeated_code_count in zip(
                feature_entries[: self.model_input_count],
                description.repeated_code_counts,
                strict=False,
            )
        ]

    def __fspath__(self) -> str:
        return str(self.directory)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.directory,)  # a worker reads the vocabularies itself

    @cached_property
    def fields(self) -> list[Field]:
        return read_fields(self._entries, self.directory)

    @property
    def features(self) -> list[Field]:
        return self.fields[: len(self.feature_names)]

    @cached_property
    def element_fields(self) -> dict[int, Field]:
        """The element field of each list column, by column index."""
        return dict(
            zip(
                self.list_indices,
                read_fields(self._list_entries, self.directory / "lists"),
                strict=True,
            )
        )

    @cached_property
    def bags(self) -> dict[int, Bags]:
        """The element codes of each list column's distinct lists, by column index."""
        return {
            column_index: Bags.load_arrays(self.directory / "lists" / str(list_index))
            for list_index, column_index in enumerate(self.list_indices)
        }

    def attach_bags(self, columns: list[Column]) -> list[Column]:
        """Return a copy of `columns` with `bags` set on the list columns.

        `columns` must start with the model columns.
        """
        return [
            replace(column, bags=self.bags.get(column_index))
            for column_index, column in enumerate(columns)
        ]

    def get_model_columns(self) -> list[Column]:
        """Return a `Column` for each model feature, followed by one for the base score's bins, if
        any.

        The bins allow a model to rescale the base score.
        """
        columns = list(map(Column, self._model_sizes, self.is_numeric))
        if not self.has_base:
            return columns
        # A base score already contains most of each feature's effect, so the priors start narrow.
        columns = [replace(column, variance=0.003, smooth_variance=0.01) for column in columns]
        return [*columns, Column(self._base_bin_count, True, variance=1e-4, smooth_variance=0.01)]

    def scan_model_codes(self, split: str) -> pl.LazyFrame:
        """Return the codes of `split`, with one column per entry of `get_model_columns`."""
        code_expressions = [
            pl.when(pl.nth(column_index) < code_count).then(pl.nth(column_index)).otherwise(UNSEEN)
            for column_index, code_count in enumerate(self._model_sizes)
        ]
        return self.scan_split(split).select(
            [*code_expressions, pl.col("base_bin")] if self.has_base else code_expressions
        )

    def read_exact_codes(self, split: str) -> pl.LazyFrame:
        """Return a lazy frame of `split` with one column per model feature.

        Each column contains indices into the result of `read_exact_values` for that feature.
        """
        row_indices, codes = self.read_row_indices(split), self.scan_split(split)
        return pl.LazyFrame(
            {
                str(feature_index): codes.select(pl.nth(feature_index)).collect().to_series()
                if self._uses_field_codes(feature_index)
                else self.load_column(feature_name).ids[row_indices].astype(np.int32)
                for feature_index, feature_name in enumerate(
                    self.feature_names[: self.model_input_count]
                )
            }
        )

    def read_exact_values(self, index: int) -> pl.Series:
        """Return the distinct values of feature `index`. Element 0 is the missing value."""
        if not self._uses_field_codes(index):
            return self.load_column(self.feature_names[index]).values
        return pl.Series([None] * FIRST + self.fields[index].list_labels()[FIRST:], dtype=pl.String)

    def _uses_field_codes(self, index: int) -> bool:
        return index in self.list_indices or self._entries[index].has_pattern

    def read_raw_rows(
        self, split: str, columns: list[str], row_indices: np.ndarray | slice = slice(None)
    ) -> pl.DataFrame:
        """Return `columns` as text, for the rows at `row_indices` within `split`."""
        input_indices = self.read_row_indices(split)[row_indices]
        return pl.DataFrame(
            {
                column_name: self.load_column(column_name).decode_rows(input_indices)
                for column_name in columns
            }
        )

    def read_row_indices(self, split: str) -> np.ndarray:
        """Return the indices of the rows of `split` among all input rows."""
        row_splits = np.load(self.directory / "raw" / "splits.npy", mmap_mode="r")
        return np.flatnonzero(row_splits == SPLITS.index(split))

    def load_column(self, column: str) -> DictionaryColumn:
        """Return the dictionary-encoded `column`, for all input rows."""
        return DictionaryColumn.load_files(self.directory / "raw", self.raw_columns.index(column))

    def load_times(self) -> np.ndarray:
        """Return the time of every input row, in integer seconds since 1970."""
        return np.load(self.directory / "raw" / "times.npy", mmap_mode="r")

    def load_labels(self) -> np.ndarray:
        """Return the label of every input row, as an array for history feature aggregation."""
        return np.load(self.directory / "raw" / "labels.npy")

    def read_raw_sample(
        self, split: str, columns: list[str], limit: int | None = None
    ) -> pl.DataFrame:
        """Return `columns` as text, for the rows that `load_split(split, limit)` samples.

        `limit` defaults to the number of rows that `load_sample` returns.
        """
        row_indices = sample_row_indices(self.row_counts[split], limit or self.sample_row_count)
        return self.read_raw_rows(split, columns or self.feature_names[:1], row_indices)

    def subsample_rows(self, table: pl.LazyFrame, split: str, limit: int | None) -> pl.LazyFrame:
        """Return at most `limit` rows of `table`, which has one row per row of `split`.

        The same rows are sampled from every table.
        """
        if limit is None or limit >= self.row_counts[split]:
            return table
        sample_indices = pl.Series(
            sample_row_indices(self.row_counts[split], limit), dtype=pl.get_index_type()
        )
        # Longer than any existing column name, and so unique.
        index_column = "_" * max(map(len, table.collect_schema())) + "row"
        sampled_table = table.with_row_index(index_column).filter(
            pl.col(index_column).is_in(sample_indices.implode())
        )
        return sampled_table.drop(index_column).collect(engine="streaming").lazy()

    def scan_split(self, split: str) -> pl.LazyFrame:
        """Return a lazy frame of `split`: one code column per field, then the target columns."""
        return pl.scan_parquet(self.directory / f"{split}.codes.parquet", glob=False)

    def load_split(
        self, split_name: str, limit: int | None = None, with_codes: bool = True
    ) -> Split:
        lazy_frame, field_count = (
            self.scan_split(split_name),
            len(self._entries) if with_codes else 0,
        )
        if not with_codes:
            lazy_frame = lazy_frame.drop(pl.selectors.starts_with("field_"))
        frame = self.subsample_rows(lazy_frame, split_name, limit).collect()
        return Split(
            frame["label"].to_numpy().astype(np.float64),
            frame["weight"].to_numpy() if "weight" in frame else np.ones(len(frame)),
            *(
                frame[column].to_numpy() if column in frame else None
                for column in ("day", "group", "base")
            ),
            codes=frame[:, :field_count].to_numpy(),
            objective=self.objective,
        )

    def read_day_range(self, split: str) -> tuple[int, int]:
        """Return the first and last day number of `split`. The dataset must have days."""
        return (
            self.scan_split(split).select(first=pl.min("day"), last=pl.max("day")).collect().row(0)
        )

    def load_evaluation_targets(self, split: str) -> Targets:
        """Return the targets of `split`, with the groups of --auc-within if it is set."""
        targets, lazy_frame = self.load_split(split, with_codes=False), self.scan_split(split)
        if "within" in lazy_frame.collect_schema():
            return replace(
                targets, groups=lazy_frame.select("within").collect().to_series().to_numpy()
            )
        return targets

    def load_sample(self, split: str) -> Split:
        return self.load_split(split, self.sample_row_count)
