"""Serialize nodes to spec.json entries and Parquet files, and deserialize them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from pydantic import ValidationError

from featurelab.spec.graph import name_tables
from featurelab.spec.ops import Lookup, Op, TableOp
from featurelab.spec.ops.base import OP_TYPES, require_condition
from featurelab.spec.schema import NodeEntry, describe_validation_error

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

Entry = dict[str, Any]
GRAPH_FORMAT_VERSION = 3  # the first that stores `nodes`


def serialize_graph(spec: "CrossSpec") -> Entry:
    """Return the `nodes` and `crosses` entries of spec.json for `spec`."""
    node_indices = {node: index for index, node in enumerate(spec.nodes)}
    cross_entries = [
        {
            "name": feature.name,
            "node": node_indices[feature.node],
            "columns": feature.field_names,
            "encoding": feature.encoding,
            "size": feature.size,
            "ordered": feature.ordered,
        }
        for feature in spec.crosses
    ]
    return {"nodes": serialize_nodes(spec.nodes), "crosses": cross_entries}


def serialize_nodes(nodes: Sequence[Op]) -> list[Entry]:
    """Return a dict for each of the topologically sorted `nodes`, with inputs as node indices."""
    node_indices, table_names = (
        {node: index for index, node in enumerate(nodes)},
        name_tables(nodes),
    )
    return [
        {"op": node.name, "inputs": [node_indices[input_node] for input_node in node.inputs]}
        | node.dump_parameters()
        | ({"table": f"{table_names[node]}.parquet"} if node in table_names else {})
        for node in nodes
    ]


def write_tables(nodes: Sequence[Op], directory: Path) -> None:
    for node, name in name_tables(nodes).items():
        assert isinstance(node, TableOp)
        # LZ4 takes a third more space than Zstandard, and decodes in half the time.
        compression: Any = "lz4" if isinstance(node, Lookup) else "zstd"
        node.to_frame().write_parquet(directory / f"{name}.parquet", compression=compression)


def read_nodes(entries: Sequence[Entry], directory: Path) -> list[Op]:
    """Return one node for each of `entries`, reading its table from `directory`.

    Raise ValueError if an entry or a table is invalid.
    """

    def read_table(entry: NodeEntry) -> dict[str, Any]:
        require_condition(entry.op in OP_TYPES, f"the operator {entry.op!r:.80} is unknown")
        if entry.table is None:
            return {}
        op_type = OP_TYPES[entry.op]
        if not issubclass(op_type, TableOp):
            raise ValueError(f"the operator {entry.op} has no table, got {entry.table!r}")
        frame = pl.read_parquet(directory / entry.table, glob=False)
        return {str(op_type.table_field): op_type.parse_frame(frame)}

    try:
        parsed_entries = [NodeEntry.model_validate(entry) for entry in entries]
    except ValidationError as error:
        raise ValueError(f"in a node of spec.json{describe_validation_error(error)}") from None
    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        tables = list(executor.map(read_table, parsed_entries))
    nodes: list[Op] = []
    for entry, table in zip(parsed_entries, tables, strict=True):
        node_description = f"node {len(nodes)} ({entry.op})"
        require_condition(
            max(entry.inputs, default=-1) < len(nodes),
            f"{node_description} reads a later node: its inputs are {entry.inputs!r:.80}",
        )
        field_values = {key: _to_tuple(value) for key, value in (entry.model_extra or {}).items()}
        field_values |= {
            "inputs": tuple(nodes[input_index] for input_index in entry.inputs)
        } | table
        try:
            nodes.append(OP_TYPES[entry.op].model_validate(field_values))
        except ValidationError as error:
            raise ValueError(
                f"in {node_description} of spec.json{describe_validation_error(error)}"
            ) from None
    return nodes


def _to_tuple(value: Any) -> Any:
    return tuple(map(_to_tuple, value)) if isinstance(value, list) else value
