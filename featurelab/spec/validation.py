"""Validate the constraints that span several nodes of a spec. A violation raises ValueError."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from featurelab.spec import ops
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.graph import find_fields
from featurelab.spec.ops.base import require_condition
from featurelab.spec.state.features import validate_stored_tables


def validate_structure(spec: CrossSpec) -> None:
    """Raise ValueError if the graph of `spec` is malformed. Runs on every save and load."""
    column_names = [*spec.feature_columns, *(feature.name for feature in spec.crosses)]
    duplicate_names = [
        name for name, occurrence_count in Counter(column_names).items() if occurrence_count > 1
    ]
    require_condition(
        not duplicate_names,
        f"a name is used twice among the input columns and features: {duplicate_names!r:.100}",
    )
    fold_nodes = [node for node in spec.nodes if node.kind is ops.Kind.FOLD]
    require_condition(
        len(fold_nodes) <= 1, f"expected at most one fold node, got {len(fold_nodes)}"
    )
    is_format_1 = spec.format_version == 1
    for node in spec.nodes:
        if isinstance(node, ops.Categorize):
            is_valid = (node.value_type == "text_v1") == is_format_1
            require_condition(
                is_valid,
                f"the field of {node.column!r} has value_type {node.value_type!r}, which is "
                f"invalid in format {spec.format_version}",
            )
        elif isinstance(node, ops.FoldByRow):
            require_condition(
                node.has_table != is_format_1,
                "fold_by_row must have a table from format 2 on, and none in format 1; "
                f"format_version is {spec.format_version}",
            )
    _validate_history(spec)


def _validate_history(spec: CrossSpec) -> None:
    window_lookups = [node for node in spec.nodes if isinstance(node, ops.WindowLookup)]
    require_condition(
        bool(window_lookups) == bool(spec.history),
        "a spec must have both window_lookup nodes and a history state, or neither",
    )
    if not (history := spec.history):
        return
    require_condition(
        spec.format_version > 1 and not spec.folds,
        "history requires format_version 2 or later, and no fold node",
    )
    has_new_keys = history.weight or history.label_time
    require_condition(
        spec.format_version > 2 or not has_new_keys,
        f"weight and label_time need format 3, got format_version {spec.format_version}",
    )
    # A backfill computes these features from a log, and a refresh renumbers their keys.
    feature_counts = Counter(feature.lookup for feature in spec.crosses)
    require_condition(
        all(feature_counts[lookup] == 1 for lookup in window_lookups),
        "each window_lookup must be the lookup of exactly one feature",
    )
    key_nodes = {node for lookup in window_lookups for node in lookup.key_nodes}
    are_fields = all(list(lookup.key_nodes) == find_fields(lookup) for lookup in window_lookups)
    other_inputs = {feature.node for feature in spec.crosses}
    for node in spec.nodes:
        if not isinstance(node, ops.WindowLookup):
            other_inputs.update(node.inputs)
    require_condition(
        are_fields and key_nodes.isdisjoint(other_inputs),
        "the keys of a window_lookup must be distinct fields that only window_lookups read",
    )
    for lookup in window_lookups:
        if lookup.kind is ops.Kind.CODE_LIST:
            reader_count = sum(lookup in node.inputs for node in spec.nodes)
            require_condition(
                reader_count == 1,
                f"only its pool may read a window_lookup of a list, got {reader_count} readers",
            )


def validate_contents(spec: CrossSpec) -> None:
    """Raise ValueError if the tables, samples or drift reference of `spec` are invalid."""
    fitted_nodes = [node for node in spec.nodes if isinstance(node, ops.FittedOp)]
    with ThreadPoolExecutor(pl.thread_pool_size()) as executor:
        list(executor.map(lambda node: node.validate_data(), fitted_nodes))
    if spec.history:
        validate_stored_tables(spec)
    unseen_fractions, feature_names = spec.unseen_shares, set(spec.sizes)
    is_complete = set(unseen_fractions["columns"]) == {field.column for field in spec.fields}
    is_complete &= set(unseen_fractions["crosses"]) == feature_names
    for sample in spec.samples:
        is_complete &= set(sample["row"]) == set(spec.feature_columns)
        is_complete &= set(sample["expected"]) == feature_names
    require_condition(is_complete, "unseen_shares and samples must name every column and cross")
