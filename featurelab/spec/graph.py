"""Traverse and rewrite a graph of operators."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from featurelab.spec.ops import Field, FoldByRow, Kind, Op, TableOp


def sort_nodes(roots: Iterable[Op]) -> list[Op]:
    """Return `roots` and their distinct dependencies, in topological order."""
    visited_nodes: dict[Op, None] = {}

    def visit_node(node: Op) -> None:
        if node not in visited_nodes:
            for input_node in node.inputs:
                visit_node(input_node)
            visited_nodes[node] = None

    for root in roots:
        visit_node(root)
    return list(visited_nodes)


def find_fields(root: Op) -> list[Field]:
    """Return the nearest `Field` nodes upstream of `root`, without traversing fold inputs."""
    visited_nodes: dict[Op, None] = {}

    def visit_node(node: Op) -> None:
        if node not in visited_nodes:
            visited_nodes[node] = None
            for input_node in () if isinstance(node, Field) else node.inputs:
                if input_node.kind is not Kind.FOLD:
                    visit_node(input_node)

    visit_node(root)
    return [node for node in visited_nodes if isinstance(node, Field)]


def list_columns(nodes: Iterable[Op]) -> list[str]:
    """Return the distinct input columns that `nodes` depend on."""
    return list(dict.fromkeys(column for node in nodes for column in node.columns))


def find_dependents(nodes: Sequence[Op], sources: Iterable[Op]) -> set[Op]:
    """Return the set of `nodes` that depend on any of `sources`, directly or transitively.

    `nodes` must be in topological order.
    """
    source_set, dependents = set(sources), set[Op]()
    for node in nodes:
        if any(input_node in source_set or input_node in dependents for input_node in node.inputs):
            dependents.add(node)
    return dependents


def substitute_nodes(nodes: Sequence[Op], replacements: Mapping[Op, Op]) -> dict[Op, Op]:
    """Return a mapping from each of `nodes` to its equivalent after applying `replacements`.

    `nodes` must be in topological order. The inputs of each node are substituted too.
    """
    new_nodes: dict[Op, Op] = {}
    for node in nodes:
        replacement = replacements.get(node, node)
        new_inputs = tuple(
            new_nodes.get(input_node, input_node) for input_node in replacement.inputs
        )
        new_nodes[node] = (
            replacement
            if new_inputs == replacement.inputs
            else replacement.replace(inputs=new_inputs)
        )
    return new_nodes


def name_tables(nodes: Sequence[Op]) -> dict[Op, str]:
    """Return a mapping from each table node in `nodes` to the name of its file and SQL view."""
    table_names: dict[Op, str] = {}
    prefix_counts = Counter[str]()
    for node in nodes:
        if isinstance(node, TableOp) and node.has_table:
            table_prefix = node.table_prefix
            table_names[node] = (
                table_prefix
                if isinstance(node, FoldByRow)
                else f"{table_prefix}_{prefix_counts[table_prefix]}"
            )
            prefix_counts[table_prefix] += 1
        elif isinstance(node, Field):  # vocabularies are numbered among all the fields
            prefix_counts["field"] += 1
    return table_names
