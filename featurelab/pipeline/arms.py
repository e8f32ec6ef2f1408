"""Experiment arms. An arm defines the input columns of one model in a comparison."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from featurelab.catalog import is_custom_model
from featurelab.data.dataset import Dataset
from featurelab.io.storage import read_json, write_json
from featurelab.models.inputs import Codes, Column, Examples, Problem
from featurelab.models.logistic import Logistic, train_logistic
from featurelab.pipeline.frames import FrameDecoder
from featurelab.selection.records import FeatureDefinition
from featurelab.spec.cross_spec import CrossSpec

MAX_IN_MEMORY_CODES = 100_000_000  # a larger code matrix is read from disk on demand
STALE_PREFIX = "stale_"  # prefix of a split's name: its rows with history that was not refreshed
FEATURES_FILE, _FEATURES_ADAPTER = "features.json", TypeAdapter(dict[str, FeatureDefinition])


@dataclass(frozen=True)
class StoredCodes:
    tables: list[pl.LazyFrame]  # concatenated horizontally
    shape: tuple[int, int]

    def __getitem__(self, selector: slice | tuple[slice, int]) -> np.ndarray:
        if isinstance(selector, tuple):
            column_locations = [
                (table, table_column_index)
                for table in self.tables
                for table_column_index in range(len(table.collect_schema()))
            ]
            table, column_index = column_locations[selector[1]]
            return table.select(pl.nth(column_index)).collect().to_series().to_numpy()[selector[0]]
        start_row, stop_row, _ = selector.indices(self.shape[0])
        frames = [table.slice(start_row, stop_row - start_row).collect() for table in self.tables]
        return np.ascontiguousarray(np.hstack([frame.to_numpy(order="c") for frame in frames]))


@dataclass(frozen=True)
class SavedSpec:
    """A job's output directory that contains a spec."""

    directory: Path

    def load_spec(self) -> CrossSpec:
        return CrossSpec.load(self.directory)

    @property
    def is_empty(self) -> bool:
        return not self._document["crosses"]

    @property
    def column_sets(self) -> list[list[str]]:
        """The input columns of each feature."""
        return [cross["columns"] for cross in self._document["crosses"]]

    @property
    def has_crosses(self) -> bool:
        """Whether any feature has two or more input columns."""
        return any(len(columns) > 1 for columns in self.column_sets)

    @property
    def has_history(self) -> bool:
        return "history" in self._document

    @property
    def _document(self) -> dict[str, Any]:
        return read_json(self.directory / "spec" / "spec.json")

    def load_features(self) -> dict[str, FeatureDefinition]:
        """Return the `FeatureDefinition` of each selected feature, keyed by feature name."""
        return _FEATURES_ADAPTER.validate_json((self.directory / FEATURES_FILE).read_bytes())

    def save_spec(self, spec: CrossSpec, features: Mapping[str, FeatureDefinition]) -> None:
        spec.save(self.directory / "spec")
        json_bytes = _FEATURES_ADAPTER.dump_json(
            {feature_name: features[feature_name] for feature_name in spec.sizes}
        )
        (self.directory / FEATURES_FILE).write_bytes(json_bytes)


@dataclass(frozen=True)
class Arm:
    data: Dataset
    spec: SavedSpec | None = None  # None for the baseline
    feature_directories: tuple[
        Path, ...
    ] = ()  # the directories that contain the spec's output columns
    placement: str = "wide"  # or "embedding"
    priors: Path | None = None  # the output directory of `write_priors`
    feature_indices: tuple[int, ...] | None = (
        None  # indices of the spec's features to include; None for all
    )
    is_exact: bool = False  # one code for each distinct raw value, for a custom model

    @property
    def name(self) -> str:
        spec_name = self.spec and self.spec.directory.name.removeprefix("encode-")
        subset_suffix = f"-first-{len(self.feature_indices)}" if self.feature_indices else ""
        return f"{spec_name}-{self.placement}{subset_suffix}" if spec_name else "baseline"

    def adapt_to_model(self, model: str) -> "Arm":
        return replace(self, is_exact=is_custom_model(model))

    @property
    def regression_auc(self) -> float:
        """The validation AUC of the logistic regression that estimated the priors."""
        return read_json(Path(f"{self.priors}/auc.json"))

    @property
    def has_history(self) -> bool:
        return self.spec is not None and self.spec.has_history

    def load_examples(self, split_name: str, max_rows: int | None = None) -> Examples:
        split = split_name.removeprefix(STALE_PREFIX)
        dataset = self.data
        tables = [
            dataset.read_exact_codes(split) if self.is_exact else dataset.scan_model_codes(split)
        ]
        if self.feature_directories:
            feature_files = [
                directory / f"{split_name}.parquet" for directory in self.feature_directories
            ]
            tables.append(
                pl.scan_parquet(feature_files, glob=False).select(
                    pl.nth(self.feature_indices) if self.feature_indices else pl.all()
                )
            )
        tables = [dataset.subsample_rows(table, split, max_rows) for table in tables]
        split_targets = dataset.load_split(split, max_rows, with_codes=False)
        codes_shape = len(split_targets), sum(len(table.collect_schema()) for table in tables)
        codes: Codes = StoredCodes(tables, codes_shape)
        if max_rows or codes_shape[0] * codes_shape[1] <= MAX_IN_MEMORY_CODES:
            codes = codes[:]
        return Examples(
            codes,
            split_targets.labels,
            split_targets.weights,
            split_targets.base,
            objective=split_targets.objective,
        )

    def load_columns(self) -> list[Column]:
        if self.priors:
            columns = [
                Column(**column_attributes)
                for column_attributes in read_json(self.priors / "columns.json")
            ]
        else:
            columns = self.data.get_model_columns() + self._build_cross_columns()
        cross_columns = [
            replace(column, wide_only=self.placement == "wide")
            for column in columns
            if column.crossed
        ]
        raw_columns = self.data.attach_bags([column for column in columns if not column.crossed])
        return raw_columns + (
            [cross_columns[feature_index] for feature_index in self.feature_indices]
            if self.feature_indices
            else cross_columns
        )

    def _create_frame_decoder(self) -> FrameDecoder:
        crosses = self.spec.load_spec().crosses if self.spec else []
        return FrameDecoder.from_crosses(
            self.data,
            [
                crosses[feature_index]
                for feature_index in self.feature_indices or range(len(crosses))
            ],
        )

    def _build_cross_columns(self) -> list[Column]:
        """Return a model `Column` for each feature of `spec`.

        The initial prior variances are small, since a cross overfits its selection rows.
        """
        id_column = Column(0, crossed=True, variance=0.01)
        bucket_column = replace(id_column, ordered=True, variance=0.001, smooth_variance=0.01)
        return [
            replace(
                bucket_column if cross.ordered else id_column,
                size=cross.used_id_count,
                monotonic_increasing=cross.is_monotonic_increasing,
            )
            for cross in (self.spec.load_spec().crosses if self.spec else [])
        ]

    def build_problem(
        self, max_rows: int | None = None, max_valid_rows: int | None = None
    ) -> Problem:
        train_examples, valid_examples = (
            self.load_examples("train", max_rows),
            self.load_examples("valid", max_valid_rows or max_rows),
        )
        is_long = self.data.is_long and not max_rows
        regression = (
            read_regression(self) if is_long and self.priors and not self.feature_indices else None
        )
        frame_decoder = self._create_frame_decoder() if self.is_exact else None
        return Problem(
            self.load_columns(),
            train_examples,
            valid_examples,
            is_long,
            regression,
            max_rows is not None,
            frame_decoder,
        )


def write_priors(directory: Path, arm: Arm) -> None:
    """Fit a logistic regression on `arm`, and write the result to `directory`.

    The result consists of the prior variances, the weights and the AUC.
    """
    model, learning_curve = train_logistic(
        arm.build_problem(None if arm.data.is_long else arm.data.sample_row_count)
    )
    write_json(
        directory / "columns.json", [asdict(replace(column, bags=None)) for column in model.columns]
    )
    write_json(directory / "auc.json", learning_curve[-1].metric)
    (directory / "weights.f64").write_bytes(model.weights.astype("<f8").data)


def read_regression(arm: Arm) -> Logistic:
    """Load the logistic regression that `write_priors` fitted on `arm`."""
    return Logistic(arm.load_columns(), np.fromfile(f"{arm.priors}/weights.f64", "<f8"))
