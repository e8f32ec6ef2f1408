"""Serialize a migrated graph in format 1 or 2, to compute its digest and to save it."""

from typing import TYPE_CHECKING, Any

from featurelab.spec import ops
from featurelab.spec.backends.dispatch import Dispatcher
from featurelab.spec.feature import Feature
from featurelab.spec.graph import name_tables
from featurelab.spec.ops.base import require_condition
from featurelab.spec.state.aggregations import to_format_2

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

Entry = dict[str, Any]
_DESCRIBERS = Dispatcher("format 2")
# Every derivation has all of these keys.
_DERIVATION_DEFAULTS: Entry = {"times": [], "zone_edges": [], "zone_offsets": [0], "separator": "|"}


def downgrade_graph(spec: "CrossSpec", with_tables: bool = True) -> Entry:
    """Return the format 1 or 2 entries `fields`, `folds` and `crosses` of `spec`.

    `with_tables` adds the table file names, which the digest excludes.
    """
    table_names = name_tables(spec.nodes)

    def describe_table(node: ops.Op | None) -> Entry:
        return {"table": f"{table_names[node]}.parquet"} if node in table_names else {}

    field_entries = [describe_node(field) for field in spec.fields]
    cross_entries = [_describe_cross(spec, feature) for feature in spec.crosses]
    if with_tables:
        for entry, field in zip(field_entries, spec.fields, strict=True):
            entry |= describe_table(field)
        for entry, feature in zip(cross_entries, spec.crosses, strict=True):
            entry |= describe_table(feature.lookup)
    folds_entry = None
    if fold_node := spec.folds:
        folds_by_code = list(fold_node.folds) if isinstance(fold_node, ops.FoldByCode) else []
        folds_entry = {
            "by": fold_node.by,
            "fields": list(spec.get_field_indices(fold_node)),
            "by_code": folds_by_code,
        }
        folds_entry |= describe_table(fold_node)
    return {"fields": field_entries, "folds": folds_entry, "crosses": cross_entries}


def describe_node(node: ops.Op) -> Entry:
    """Return the format 2 entry of the field or derivation `node`, excluding its table."""
    needs_format_3 = getattr(node, "exact_keys", False) or getattr(node, "decodes_json", False)
    require_condition(
        not needs_format_3, f"exact_keys and decodes_json need format 3, in {node.name}"
    )
    return _DESCRIBERS.get_function(node)(node)


def _describe_cross(spec: "CrossSpec", feature: Feature) -> Entry:
    lookup = feature.lookup
    if lookup is None or list(lookup.key_nodes) != feature.fields:
        raise ValueError(
            f"the feature {feature.name!r} requires format 3, "
            f"got format_version {spec.format_version}"
        )
    entry = {
        "name": feature.name,
        "columns": feature.field_names,
        "fields": list(spec.get_field_indices(lookup)),
        "encoding": lookup.encoding,
        "size": feature.size,
        "ordered": feature.ordered,
        "edges": list(lookup.edges) if isinstance(lookup, ops.BucketLookup) else [],
    }
    if feature.aggregation:
        entry["measure"] = to_format_2(feature.aggregation)
    if pool_node := feature.pool:
        parameters = pool_node.dump_parameters()
        entry["pool"] = {"name": parameters.pop("function"), **parameters}
    return entry


@_DESCRIBERS.register(ops.Categorize)
def _describe_category(op: ops.Categorize) -> Entry:
    entry = {"column": op.column, "kind": "category", "pattern": op.pattern}
    return entry if op.value_type == "text_v1" else entry | {"holds": op.value_type}


@_DESCRIBERS.register(ops.CategorizeList)
def _describe_list(op: ops.CategorizeList) -> Entry:
    return _describe_category(op) | {"separator": op.separator}


@_DESCRIBERS.register(ops.Bucketize)
def _describe_number(op: ops.Bucketize) -> Entry:
    entry = {"column": op.column, "kind": "number", "edges": list(op.edges)}
    return entry | {"derivation": describe_node(op.inputs[0])} if op.is_derived else entry


@_DESCRIBERS.register(ops.BucketizeTime)
def _describe_time(op: ops.BucketizeTime) -> Entry:
    entry = {"column": op.column, "kind": "time", "edges": list(op.edges), "days": list(op.days)}
    return entry | {"format": op.parser.format, "local_names": list(op.parser.local_names)}


@_DESCRIBERS.register(ops.Hour, ops.Weekday, ops.Age)
def _describe_time_part(op: ops.Op) -> Entry:
    time_parameters = [local_time.inputs[0].dump_parameters() for local_time in op.inputs]
    return _describe_derivation(
        op, op.name, times=time_parameters, **op.inputs[0].dump_parameters()
    )


@_DESCRIBERS.register(ops.ListLength)
def _describe_length(op: ops.ListLength) -> Entry:
    return _describe_derivation(op, "length", separator=op.separator)


@_DESCRIBERS.register(ops.ListContains)
def _describe_membership(op: ops.ListContains) -> Entry:
    return _describe_derivation(op, "has", separator=op.separator)


def _describe_derivation(op: ops.Op, operator: str, **parameters: Any) -> Entry:
    input_columns = [node.columns[0] for node in op.inputs]
    return {"part": operator, "inputs": input_columns} | _DERIVATION_DEFAULTS | parameters
