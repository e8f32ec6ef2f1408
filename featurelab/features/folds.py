"""Fit the node that assigns a spec's rows to folds."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from featurelab.data.sampling import sample_row_indices
from featurelab.selection.records import FieldIndices
from featurelab.selection.space import CrossSpace
from featurelab.spec.backends.polars import CodeLists, assign_folds, create_bitmap, hash_lists
from featurelab.spec.graph import find_fields
from featurelab.spec.ops import Fold, FoldByRow, HashList

MIN_FOLD_COUNT_RATIO = 1.25  # the rise in folds for each key that justifies hashing a list


def fit_folds(space: CrossSpace, keys: Sequence[FieldIndices]) -> tuple[Fold | None, np.ndarray]:
    """Return the fold node for the features on `keys`, and the fold of each training row.

    In a table with few columns, the column that is crossed with a list determines the fold, so no
    key has an out-of-fold rate. In that case, a `FoldByRow` node also hashes the list.
    """
    if (fold_node := space.folds) is None:
        return None, np.empty(0)
    if isinstance(fold_node, FoldByRow):
        for list_field, *crossed_fields in (
            key for key in keys if key[0] in space.element_fields.values()
        ):
            if (list_hash := HashList(inputs=(space.fields[list_field],))) not in fold_node.inputs:
                extended_node = fold_node.replace(inputs=(*fold_node.inputs, list_hash))
                base_count, list_count = (
                    _count_folds_per_key(space, candidate_node, crossed_fields)
                    for candidate_node in (fold_node, extended_node)
                )
                if not fold_node.inputs or list_count > MIN_FOLD_COUNT_RATIO * base_count:
                    fold_node = extended_node
        fold_node = fold_node.replace(bitmap=create_bitmap(_load_inputs(space, fold_node)))
    return fold_node, assign_folds(fold_node, _load_inputs(space, fold_node)).folds.astype(np.int8)


def _load_inputs(space: CrossSpace, node: Fold) -> Iterator[np.ndarray]:
    """Yield the training rows' codes, or list hashes, for each input of `node`."""
    for field_index in map(space.fields.index, find_fields(node)):
        if (list_column := space.find_list_column(field_index)) is None:
            yield space.load_codes(field_index)
        else:
            bags = space.dataset.bags[list_column]
            yield hash_lists(CodeLists(bags.elements, bags.lengths))[space.load_codes(list_column)]


def _count_folds_per_key(space: CrossSpace, node: Fold, key: Sequence[int]) -> float:
    """Return the distinct fold count per value of `key`, averaged over sampled training rows."""
    row_indices = sample_row_indices(
        space.dataset.row_counts["train"], space.dataset.sample_row_count
    )
    row_folds = assign_folds(
        node, (codes[row_indices] for codes in _load_inputs(space, node))
    ).folds
    key_columns = {str(field): space.load_codes(field)[row_indices] for field in key}
    frame = pl.DataFrame({"fold": np.broadcast_to(row_folds, len(row_indices)), **key_columns})
    fold_counts = (
        pl.n_unique("fold").over(list(key_columns)) if key_columns else pl.n_unique("fold")
    )
    return frame.select(fold_counts.mean()).item()
