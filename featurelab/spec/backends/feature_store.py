"""The feature store backend, which exports each lookup as a table keyed by raw values."""

import datetime as dt
import logging
from dataclasses import dataclass
from typing import Any

import polars as pl

from featurelab.errors import FeaturelabError
from featurelab.spec import ops
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.migrations.downgrade import describe_node
from featurelab.spec.serialization import GRAPH_FORMAT_VERSION

TIMESTAMP_COLUMN = "event_timestamp"
# Each takes the node, the spec and the inputs' values, and returns a formula or a class below.
CONVERTERS = Dispatcher("feature store")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unsupported:
    """A marker for a node that is not a function of raw keys. It propagates to dependent nodes."""

    reason: str


@dataclass(frozen=True)
class Key:
    name: str  # of the column
    vocabulary: pl.DataFrame | None = None  # if the column has texts, and not codes
    description: dict[str, Any] | None = None  # for bins.json


@dataclass(frozen=True)
class Table:
    lookup: ops.Lookup
    keys: list[Key]


def compile_tables(spec: CrossSpec) -> tuple[dict[str, pl.DataFrame], dict[str, Any]]:
    """Return the tables of `spec` by feature name, and the contents of bins.json.

    Only a feature that is a function of raw keys has a table.
    """
    if not spec.crosses:
        raise FeaturelabError("the spec has no features, so there is no table to export")
    values_by_node: dict[ops.Op, Any] = {}
    for node in spec.nodes:
        convert_node = CONVERTERS.get_function(node)
        input_values = [values_by_node[input_node] for input_node in node.inputs]
        unsupported_inputs = [
            input_value for input_value in input_values if isinstance(input_value, Unsupported)
        ]
        values_by_node[node] = (
            unsupported_inputs[-1]
            if unsupported_inputs
            else convert_node(node, spec, *input_values)
        )
    event_timestamp, frames_by_feature, bins_by_feature = _compute_event_timestamp(spec), {}, {}
    for feature in spec.crosses:
        if not isinstance(table := values_by_node[feature.node], Table):
            skip_reason = table.reason if isinstance(table, Unsupported) else "it has no table"
            log.warning(f"Skipped the feature {feature.name!r}, since {skip_reason}.")
            continue
        frame = _create_frame(spec, feature.name, table)
        frames_by_feature[feature.name] = frame.with_columns(**{TIMESTAMP_COLUMN: event_timestamp})
        bins_by_feature[feature.name] = {
            key.name: key.description for key in table.keys if key.description
        }
    if not frames_by_feature:
        raise FeaturelabError(
            f"no feature of this spec is a table of raw values ({len(spec.crosses)} skipped); "
            "export it --to onnx, or run with --encoding id"
        )
    return frames_by_feature, bins_by_feature


@CONVERTERS.register(
    *(ops.Input, ops.ParseNumber, ops.ParseTime, ops.LocalTime, ops.Hour, ops.Weekday, ops.Age),
    *(ops.ListLength, ops.ListContains),
)
def describe_formula(op: ops.Op, spec: CrossSpec, *inputs: dict[str, Any]) -> dict[str, Any]:
    """Return `op` in the format of spec.json, with `inputs` nested, for the client to evaluate."""
    return {"op": op.name, "inputs": list(inputs)} | op.dump_parameters()


@CONVERTERS.register(ops.Categorize)
def _convert_category(op: ops.Categorize, spec: CrossSpec, raw: Any) -> Key | Unsupported:
    if op.pattern:
        return Unsupported("it reads only a part of each value")
    return Key(op.column, vocabulary=op.vocabulary_with_missing)


@CONVERTERS.register(ops.Bucketize, ops.BucketizeTime)
def _convert_buckets(op: ops.Buckets, spec: CrossSpec, formula: dict[str, Any]) -> Key:
    if spec.format_version < GRAPH_FORMAT_VERSION:
        return Key(get_key_name(spec, op), description=describe_node(op))
    description = {"column": op.column} | describe_formula(op, spec, formula)
    return Key(get_key_name(spec, op), description=description)


@CONVERTERS.register(ops.CategorizeList, ops.HashList, ops.Pool)
def _reject_list(op: ops.Op, spec: CrossSpec, *inputs: Any) -> Unsupported:
    return Unsupported("it pools the elements of a list")


@CONVERTERS.register(ops.FoldByRow, ops.FoldByCode, ops.FoldLookup)
def _reject_fold(op: ops.Op, spec: CrossSpec, *inputs: Any) -> Unsupported:
    return Unsupported("its bucket depends on the row's fold")


@CONVERTERS.register(ops.IdLookup, ops.BucketLookup, ops.WindowLookup)
def _convert_lookup(op: ops.Lookup, spec: CrossSpec, *inputs: Key | Table) -> Table | Unsupported:
    """Return the `Table` of `op`, or `Unsupported` if `op` cannot be exported.

    A key column that contains another feature is named after that feature, which clients must look
    up first.
    """
    feature_names = {feature.node: feature.name for feature in spec.crosses}
    keys = []
    for input_node, input_value in zip(op.inputs, inputs, strict=True):
        if isinstance(input_value, Table) and input_node not in feature_names:
            return Unsupported("one of its keys is a lookup that is not a feature")
        keys.append(
            Key(feature_names[input_node]) if isinstance(input_value, Table) else input_value
        )
    column_names = [key.name for key in keys] + [TIMESTAMP_COLUMN]
    column_names += [feature.name for feature in spec.crosses if feature.node is op]
    if len(set(column_names)) < len(column_names):
        return Unsupported("two of its columns would share a name")
    return Table(op, keys)


def _compute_event_timestamp(spec: CrossSpec) -> dt.datetime:
    """Return the start of the served period, plus one millisecond per revision of the state.

    An online store ignores a write whose timestamp is not newer than the stored timestamp. A
    point-in-time join requires the start of the period.
    """
    if not (history := spec.history):
        return dt.datetime.now(dt.UTC)
    period_start = dt.datetime.fromtimestamp(
        history.calendar.get_period_start(history.period), dt.UTC
    )
    return period_start + dt.timedelta(milliseconds=history.revision)


def get_key_name(spec: CrossSpec, field: ops.Buckets) -> str:
    """Return the name of the key column of `field`, which is unique to its binning in `spec`.

    A feature store has one value per key name. If a column has several binnings, the names include
    the bin count, as in `price_bin_6` and `price_bin_100`. A second binning with six bins is named
    `price_bin_6_2`.
    """
    binnings = dict.fromkeys(
        (other_field.edges, other_field.inputs)
        for other_field in spec.fields
        if isinstance(other_field, ops.Buckets) and other_field.column == field.column
    )
    key_name = f"{field.column}_bin"
    if len(binnings) > 1:
        equally_sized = [binning for binning in binnings if len(binning[0]) == len(field.edges)]
        binning_index = equally_sized.index((field.edges, field.inputs))
        key_name += f"_{len(field.edges) + 1}" + (f"_{binning_index + 1}" if binning_index else "")
    while any(
        isinstance(other_field, ops.Categorize) and other_field.column == key_name
        for other_field in spec.fields
    ):
        key_name += "_"
    return key_name


def _create_frame(spec: CrossSpec, name: str, table: Table) -> pl.DataFrame:
    frame = table.lookup.to_frame().with_columns(pl.col("output_0").cast(pl.Int64))
    key_columns = frame.columns[:-1]
    if isinstance(table.lookup, ops.WindowLookup) and spec.history:
        # A key that has just become inactive must overwrite its previous value.
        period_aggregates = spec.history.period_aggregates.get(
            spec.get_field_indices(table.lookup), frame
        )
        recent_keys = period_aggregates.select(key_columns).unique(maintain_order=True)
        frame = recent_keys.join(frame, key_columns, "left", maintain_order="left").fill_null(0)
    source_columns = {}
    for column, key in zip(key_columns, table.keys, strict=True):
        if key.vocabulary is None:
            frame = frame.with_columns(pl.col(column).cast(pl.Int64))
            source_columns[key.name] = column
        else:  # a row for each alias
            source_columns[key.name] = f"{column}_value"
            key_values = key.vocabulary.rename({"value": source_columns[key.name]})
            frame = frame.join(
                key_values, left_on=column, right_on="code", maintain_order="left_right"
            )
    source_columns[name] = "output_0"
    frame = pl.DataFrame(
        [frame[source_column].alias(column) for column, source_column in source_columns.items()]
    )
    if spec.history and (removed_keys := spec.history.removed_keys.get(name)):
        tombstone_rows = [(*key_values, "0") for _, key_values in removed_keys]
        tombstones = pl.DataFrame(tombstone_rows, frame.columns, orient="row").cast(frame.schema)
        frame = pl.concat([frame, tombstones]).unique(
            frame.columns[:-1], keep="first", maintain_order=True
        )
    return frame
