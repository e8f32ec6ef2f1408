"""Compute a spec's digest and lineage, which are recomputed whenever a spec is loaded."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import polars as pl

from featurelab.io.storage import compute_json_digest
from featurelab.spec.migrations import digests as legacy
from featurelab.spec.ops import TableOp, WindowLookup
from featurelab.spec.serialization import GRAPH_FORMAT_VERSION, serialize_graph

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec


def compute_lineage(spec: "CrossSpec") -> str:
    """Return the hex digest of the graph and tables of `spec`, excluding the history state."""
    is_graph = spec.format_version >= GRAPH_FORMAT_VERSION
    header = [serialize_graph(spec)] if is_graph else legacy.describe_lineage(spec)
    if spec.history:
        header.append(spec.history.to_lineage_dict())
    return _hash_tables(spec.format_version, header, _list_table_nodes(spec, is_state=False))


def compute_digest(spec: "CrossSpec") -> str:
    """Return the hex digest of `spec.lineage` and the history state of `spec`."""
    if spec.history is None:
        return spec.lineage
    header = [spec.lineage, spec.history.period]
    return _hash_tables(spec.format_version, header, _list_table_nodes(spec, is_state=True))


def _list_table_nodes(spec: "CrossSpec", is_state: bool) -> list[TableOp]:
    window_lookups = [node for node in spec.nodes if isinstance(node, WindowLookup)]
    state_nodes = {
        *window_lookups,
        *(key_node for lookup in window_lookups for key_node in lookup.key_nodes),
    }
    table_nodes = [node for node in spec.nodes if isinstance(node, TableOp) and node.has_table]
    return [node for node in table_nodes if (node in state_nodes) == is_state]


def _hash_tables(format_version: int, header: Any, nodes: Sequence[TableOp]) -> str:
    if format_version == 1:
        return legacy.compute_digest_v1(header, nodes)
    if format_version == 2:
        nodes = legacy.sort_tables(nodes)
    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        table_hashes = b"".join(executor.map(lambda node: node.hash_table(), nodes))
    header_bytes = f"{compute_json_digest(header)}format {format_version}".encode()
    return hashlib.sha256(header_bytes + table_hashes).hexdigest()
