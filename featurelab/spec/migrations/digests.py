"""Compute the digests of formats 1 and 2.

Stored specs and mirrors record these digests, so the hashed bytes must not change.
"""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from featurelab.io.storage import compute_json_digest
from featurelab.spec.migrations.downgrade import downgrade_graph
from featurelab.spec.ops import Categorize, Lookup, TableOp

if TYPE_CHECKING:
    from featurelab.spec.cross_spec import CrossSpec

NEEDS_ESCAPE = r'[^ -~]|["\\]'
BLOCK_ROWS = 2048  # few enough to be transposed within the processor's cache


def describe_lineage(spec: "CrossSpec") -> list[Any]:
    """Return the graph entries of `spec` that the lineage digest covers, excluding the tables."""
    graph_entries = downgrade_graph(spec, with_tables=False)
    return [[graph_entries["fields"], graph_entries["crosses"]], graph_entries["folds"]]


def sort_tables(nodes: Sequence[TableOp]) -> list[TableOp]:
    """Return `nodes` in the order in which format 2 hashes their tables."""
    table_prefixes = ["field", "cross", "marks"]
    return sorted(nodes, key=lambda node: table_prefixes.index(node.table_prefix))


def compute_digest_v1(header: Any, nodes: Sequence[TableOp]) -> str:
    hasher = hashlib.sha256(compute_json_digest(header).encode())
    vocabularies = [node.vocabulary for node in nodes if isinstance(node, Categorize)]
    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        hasher.update("".join(executor.map(_hash_vocabulary_v1, vocabularies)).encode())
    for table in (node.table for node in nodes if isinstance(node, Lookup)):
        for block_start in range(0, len(table), BLOCK_ROWS):
            row_slice = slice(block_start, block_start + BLOCK_ROWS)
            hasher.update(
                np.hstack([table.keys[row_slice], table.outputs[row_slice]]).astype("<i4", "C").data
            )
    return hasher.hexdigest()


def _hash_vocabulary_v1(table: pl.DataFrame) -> str:
    """Return the hex digest of the `value` and `code` columns of `table`, serialized as JSON."""
    vocabulary_values = table["value"]
    if len(escaped_indices := vocabulary_values.str.contains(NEEDS_ESCAPE).arg_true()):
        escaped_values = [
            json.dumps(value)[1:-1] for value in vocabulary_values.gather(escaped_indices)
        ]
        vocabulary_values = vocabulary_values.clone().scatter(escaped_indices, escaped_values)
    values_json = (
        b'"%b"' % _join_texts(vocabulary_values, '", "') if len(vocabulary_values) else b""
    )
    codes_json = _join_texts(table["code"].cast(pl.String), ", ")
    return hashlib.sha256(b"[[%b], [%b]]" % (values_json, codes_json)).hexdigest()


def _join_texts(texts: pl.Series, separator: str) -> bytes:
    return texts.str.join(separator).cast(pl.Binary).item()
