"""The spec: a graph of operators that maps a row to one integer for each feature."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as default
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.io.files import Layout, require_columns
from featurelab.io.locations import Location, parse_location
from featurelab.spec import digests, runtime
from featurelab.spec.feature import Feature
from featurelab.spec.frames import append_columns, list_column_names, to_polars
from featurelab.spec.graph import find_fields, list_columns, sort_nodes, substitute_nodes
from featurelab.spec.ops import Field, Fold, Op, WindowLookup
from featurelab.spec.scalars import InvalidValue, convert_to_text, convert_to_text_v1
from featurelab.spec.state.calendar import Dates
from featurelab.spec.state.frames import (
    backfill_if_labelled,
    backfill_table,
    validate_request_times,
)
from featurelab.spec.state.history import History

FORMAT_VERSION = 3
Frame = TypeVar("Frame")


@dataclass(frozen=True, eq=False)
class CrossSpec:
    crosses: list[Feature]
    source: dict[str, Any]  # the read options of the training files, such as the label column
    # The graph's fields. Fields passed to the constructor come first, in order, if they are used.
    fields: list[Field] = default(default_factory=list)
    samples: list[dict[str, Any]] = default(default_factory=list)  # {"row": ..., "expected": ...}
    # The unseen fractions of "columns" and "crosses", and the columns' "missing" fractions.
    unseen_shares: dict[str, dict[str, float]] = default(default_factory=dict)
    format_version: int = FORMAT_VERSION  # the version at fit time; saving does not change it
    history: History | None = None  # needed by history features only
    nodes: list[Op] = default(init=False)  # in topological order

    def __post_init__(self) -> None:
        required_nodes = dict.fromkeys(sort_nodes(feature.node for feature in self.crosses))
        fields = [node for node in (*self.fields, *required_nodes) if isinstance(node, Field)]
        sorted_nodes = sort_nodes(
            [*(field for field in fields if field in required_nodes), *required_nodes]
        )
        object.__setattr__(self, "nodes", sorted_nodes)
        object.__setattr__(
            self, "fields", [node for node in sorted_nodes if isinstance(node, Field)]
        )

    def __repr__(self) -> str:
        return f"CrossSpec({list(self.sizes)})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_runtime"}

    @property
    def columns(self) -> list[str]:
        """The input columns that the spec reads, including the time column if it has history."""
        time_columns = [self.history.time] if self.history else []
        return list(dict.fromkeys(self.feature_columns + time_columns))

    @cached_property
    def feature_columns(self) -> list[str]:
        """The input columns of the graph, which every request must contain."""
        return list_columns(self.nodes)

    @property
    def optional_columns(self) -> list[str]:
        """The names of the optional history inputs: the time, label, weight and label time."""
        if not (history := self.history):
            return []
        column_names = history.time, self.source["label"], history.weight, history.label_time
        return [name for name in column_names if name]

    @cached_property
    def history_fields(self) -> list[int]:
        """The indices in `fields` of the key fields of history features.

        No other feature reads these fields.
        """
        window_lookups = (node for node in self.nodes if isinstance(node, WindowLookup))
        return sorted(
            {
                field_index
                for lookup in window_lookups
                for field_index in self.get_field_indices(lookup)
            }
        )

    @property
    def history_columns(self) -> list[str]:
        return list_columns(self.fields[field_index] for field_index in self.history_fields)

    @property
    def folds(self) -> Fold | None:
        return next((node for node in self.nodes if isinstance(node, Fold)), None)

    @property
    def cutoff(self) -> dt.datetime | None:
        """The exclusive end time of the rows in the history state, or None without history."""
        return self.history.to_datetime(self.history.cutoff) if self.history else None

    @property
    def sizes(self) -> dict[str, int]:
        """A mapping from each output column to its id count. Its ids are in `range(size)`."""
        return {feature.name: feature.size for feature in self.crosses}

    @property
    def layout(self) -> Layout:
        """The read options for files with the same layout as the training files."""
        headerless_columns, label_column = self.source["headerless_columns"], self.source["label"]
        columns, charset = self.feature_columns + self.optional_columns, self.source.get("charset")
        return Layout(
            not headerless_columns,
            headerless_columns,
            label_column,
            columns,
            keep_blank_rows=True,
            charset=charset,
        )

    @cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the spec, which is independent of the Parquet writer."""
        return digests.compute_digest(self)

    @cached_property
    def lineage(self) -> str:
        """The digest of the spec without its history state, so a refresh does not change it."""
        return digests.compute_lineage(self)

    @property
    def compatible_lineages(self) -> set[str]:
        """The lineages whose output ids have the same meaning under this spec."""
        return {self.lineage, *self.source.get("ancestors", [])}

    def get_field_indices(self, node: Op) -> tuple[int, ...]:
        """Return the indices in `fields` of the fields that form the key of `node`."""
        return tuple(map(self.fields.index, find_fields(node)))

    def replace_nodes(self, replacements: Mapping[Op, Op]) -> Self:
        """Return a copy of the spec with `replacements` applied and dependent nodes rebuilt."""
        new_nodes = substitute_nodes(self.nodes, replacements)
        crosses = [Feature(feature.name, new_nodes[feature.node]) for feature in self.crosses]
        fields: list[Any] = [new_nodes[field] for field in self.fields]
        return replace(self, crosses=crosses, fields=fields)

    def transform(
        self, frame: Frame, *, jump_tolerance: float = 1, skip_dates: Dates = ()
    ) -> Frame:
        """Return `frame`, a pandas, Polars or Arrow table, with the feature columns added.

        If `frame` has labels, its history features are backfilled. The completeness check then
        scales its thresholds by `jump_tolerance`, and the rows of `skip_dates` are excluded.
        """
        output_columns = self.cross_columns(
            frame, jump_tolerance=jump_tolerance, skip_dates=skip_dates
        )
        return append_columns(frame, output_columns, self.digest)

    def backfill(self, frame: Frame, *, jump_tolerance: float = 1, skip_dates: Dates = ()) -> Frame:
        """Return `frame`, in its row order, with the point-in-time feature values added.

        If the spec has history, `frame` must have the time and label columns. See `transform` for
        `jump_tolerance` and `skip_dates`.
        """
        output_columns = backfill_table(self, frame, jump_tolerance, skip_dates)
        return append_columns(frame, output_columns, self.digest)

    def transform_row(self, row: Mapping[str, Any]) -> dict[str, int]:
        try:
            return self._runtime.transform_row(row)
        except InvalidValue as error:
            raise FeaturelabError(str(error)) from None

    def cross_columns(
        self, table: Any, *, jump_tolerance: float = 1, skip_dates: Dates = ()
    ) -> pl.DataFrame:
        """Return only the feature columns for `table`.

        See `transform` for `jump_tolerance` and `skip_dates`.
        """
        backfilled_features = backfill_if_labelled(self, table, jump_tolerance, skip_dates)
        if backfilled_features is not None:
            return backfilled_features
        if self.history:
            validate_request_times(self.history, table)
        return self._runtime.transform_frame(self._read_inputs(table))

    def encode_fields(
        self, table: Any, precomputed_codes: Mapping[int, pl.Series] | None = None
    ) -> list[pl.Series]:
        """Return one series of codes per element of `fields`, for the rows of `table`.

        `precomputed_codes` maps a field index to codes that are returned without encoding.
        """
        return runtime.encode_fields(self, self._read_inputs(table), precomputed_codes or {})

    def compute_features(
        self,
        codes: Sequence[pl.Series],
        backfilled_features: Mapping[str, np.ndarray] | None = None,
    ) -> pl.DataFrame:
        """Return the feature columns computed from `codes`, which has one series per field.

        `backfilled_features` maps a feature name to values that replace the feature's lookup.
        """
        return runtime.compute_features(self, codes, backfilled_features or {})

    @cached_property
    def _runtime(self) -> runtime.Runtime:
        return runtime.Runtime(self)

    def _read_inputs(self, table: Any) -> pl.DataFrame:
        column_names = list_column_names(table)
        require_columns(self.feature_columns, column_names, "the input")
        self.validate_no_output_columns(column_names)
        to_text = convert_to_text if self.format_version > 1 else convert_to_text_v1
        return to_polars(table, self.feature_columns, to_text)

    def validate_no_output_columns(self, names: Sequence[str]) -> None:
        if conflicting_names := sorted(self.sizes.keys() & names):
            raise FeaturelabError(
                f"the input already has the column {conflicting_names[0]!r}; rename or drop it"
            )

    def select_optional_columns(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.optional_columns if name in names]

    def move_times_to_cutoff(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the string table `rows` with each non-null time set to the history cutoff.

        This makes the rows valid requests, since a time before the cutoff is an error.
        """
        if not self.history or (time_column := self.history.time) not in rows:
            return rows
        cutoff_text = dt.datetime.fromtimestamp(self.history.cutoff, dt.UTC).isoformat()
        return rows.with_columns(
            rows[time_column].set(rows[time_column].is_not_null(), cutoff_text)
        )

    def replace_samples(self, rows: pl.DataFrame) -> Self:
        """Return a copy of the spec with the string table `rows` as its self-check samples.

        The expected ids of the samples are computed by this spec.
        """
        rows = self.move_times_to_cutoff(rows)
        outputs = self.compute_features(self.encode_fields(rows))
        row_output_pairs = zip(rows.to_dicts(), outputs.to_dicts(), strict=True)
        return replace(
            self,
            samples=[
                {"row": row, "expected": expected_ids} for row, expected_ids in row_output_pairs
            ],
        )

    def save(self, folder: str | Location) -> None:
        """Write the spec to the directory `folder`, replacing any existing spec."""
        from featurelab.spec.storage import save_spec

        save_spec(self, parse_location(folder).resolve())

    @staticmethod
    def load(location: str | Location) -> "CrossSpec":
        """Return the validated spec that is stored at `location`.

        `location` is a spec directory, its spec.json or a run directory, either local or in an
        object store. It may also be an MLflow model URI: `models:/NAME@champion`,
        `models:/NAME/VERSION`, or `models:/NAME/VERSION/latest` for the newest history state of
        that version.
        """
        from featurelab.spec.storage import load_spec

        if str(location).startswith("models:/"):
            from featurelab.registry.client import download_spec  # only this needs MLflow

            with download_spec(str(location)) as local_directory:
                return load_spec(parse_location(local_directory))
        return load_spec(parse_location(location))
