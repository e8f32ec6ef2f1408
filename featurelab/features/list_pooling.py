"""The pooled label rates of a list's elements, alone or crossed with another column."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from featurelab.catalog import FAMILIES
from featurelab.data.binning import compute_quantile_edges
from featurelab.data.dataset import Dataset
from featurelab.data.sampling import sample_row_indices
from featurelab.features.family import create_family
from featurelab.features.tables import FitRows, FrequentKeys
from featurelab.selection.family import FeatureFamily, SearchOptions
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.spec.backends.polars import pool_levels
from featurelab.spec.codes import FIRST
from featurelab.spec.lists import POOL_NAMES, PoolName, pool_values
from featurelab.spec.ops import BucketLookup, ListLength, Lookup, Op, Pool

MAX_SCREENED_ELEMENTS, MAX_SCORED_ELEMENTS = 1_000_000, 15_000_000  # in all the rows
POOLED_BUCKET_COUNT = 40  # more than a plain rate has, since the columns' effects widen the range
LEVEL_SCALE = 100  # integer levels for each unit of a score


class ListPooling(FeatureFamily[KeyEvaluator]):
    """A family whose features pool over a list in the first column. The variant is the pooling."""

    list_pair_count = 6
    needs_folds = True

    def __init__(self, name: str, options: SearchOptions) -> None:
        super().__init__(name, options)
        self.element_family = create_family(FAMILIES[name].control, options)

    def is_enabled(self, dataset: Dataset) -> bool:
        is_allowed = self.options.encoding in ("auto", self.element_family.name)
        return is_allowed and bool(dataset.poolable_indices)

    def list_columns(self, space: CrossSpace, order: int) -> list[int]:
        """Return the list columns to pool without a cross.

        Return [] for an additive model, which already has a weight for each element.
        """
        return space.dataset.poolable_indices if order == 1 and not self.options.is_additive else []

    def list_pooled_columns(self, space: CrossSpace) -> list[int]:
        return space.dataset.poolable_indices

    def accepts_columns(self, evaluator: KeyEvaluator, columns: ColumnIndices) -> bool:
        return columns[0] in evaluator.space.element_fields

    def count_hypotheses(self, evaluator: KeyEvaluator, order: int) -> int:
        other_count = math.comb(len(evaluator.space.crossable_columns), order - 1)
        return len(POOL_NAMES) * len(evaluator.space.dataset.poolable_indices) * max(other_count, 1)

    def score_sets(
        self, evaluator: KeyEvaluator, sets: Sequence[ColumnIndices], anchor: int, fraction: float
    ) -> Iterable[float]:
        element_evaluator, _ = _explode_list(evaluator, anchor, MAX_SCREENED_ELEMENTS)
        return element_evaluator.score_keys(
            [element_evaluator.choose_binnings(columns) for columns in sets]
        )

    def materialize_batch(self, evaluator: KeyEvaluator, columns: ColumnIndices) -> list[Candidate]:
        element_evaluator, row_indices = _explode_list(evaluator, columns[0], MAX_SCREENED_ELEMENTS)
        fields = element_evaluator.choose_binnings(columns)
        if len(row_indices) < _count_elements(evaluator, columns[0]):
            element_evaluator, row_indices = _explode_list(
                evaluator, columns[0], MAX_SCORED_ELEMENTS
            )
        target_means = np.zeros(len(row_indices), np.float32)
        if element_evaluator.rows.fit_end:
            row_keys = FrequentKeys(list(map(element_evaluator.rows.load_codes, fields))).row_keys
            element_rows = element_evaluator.rows.with_codes(
                fields[0], (row_keys + FIRST) * (row_keys > 0)
            )
            element_evaluator, is_main_effect = (
                replace(element_evaluator, rows=element_rows),
                len(columns) == 1,
            )
            target_means = (
                element_evaluator.compute_target_means(fields[:1], is_main_effect).cpu().numpy()
            )
        is_seen, row_count = target_means != 0, len(evaluator.rows.targets)
        return [
            Candidate(
                FeatureDefinition(self.name, columns, fields, pooling),
                evaluator.rows.to_tensor(
                    np.nan_to_num(
                        pool_values(pooling, target_means[is_seen], row_indices[is_seen], row_count)
                    )
                ),
            )
            for pooling in POOL_NAMES
        ]

    def add_controls(self, evaluator: KeyEvaluator) -> KeyEvaluator:
        """Return `evaluator` with each uncrossed, pooled list added as a control feature.

        The controls prevent a list's main effect from being attributed to a cross.
        """
        for column in evaluator.space.dataset.poolable_indices:
            control_candidate, *other_candidates = self.materialize_batch(evaluator, (column,))
            implied_values = tuple(candidate.values for candidate in other_candidates)
            evaluator, _ = evaluator.add_feature(
                replace(control_candidate, implied_values=implied_values)
            )
        return evaluator

    def list_companions(
        self, evaluator: KeyEvaluator, feature: FeatureDefinition
    ) -> list[ColumnIndices]:
        """Return the column set that crosses the other columns of `feature` with its list length.

        Sum pooling adds the effect of the other columns once per element, so it depends on the
        length.
        """
        dataset = evaluator.space.dataset
        return [
            (*feature.columns[1:], dataset.feature_names.index(column_name))
            for derivation, column_name in dataset.derived_columns.items()
            if isinstance(derivation, ListLength)
            and derivation.columns[0] == dataset.feature_names[feature.columns[0]]
            and feature.variant != "mean"
            and self.options.is_additive
        ]

    def fit_feature(
        self, definition: FeatureDefinition, space: CrossSpace, rows: FitRows, max_keys: int | None
    ) -> Op | None:
        list_column, other_fields = definition.columns[0], definition.fields[1:]
        row_indices, element_codes = space.dataset.bags[list_column].gather_elements(
            space.load_codes(list_column)
        )
        other_codes = (space.load_codes(field)[row_indices] for field in other_fields)
        keys = FrequentKeys([element_codes, *other_codes], max_keys)
        rows = rows.explode_rows(row_indices)
        input_nodes = tuple(space.fields[field] for field in definition.fields)
        lookup = self.element_family.fit_table(keys, rows, input_nodes)
        if not isinstance(lookup, BucketLookup):
            return None
        element_outputs = np.pad(lookup.table.outputs, ((1, 0), (0, 0)))[keys.row_keys, rows.folds]
        return fit_pool(
            lookup, definition.variant, np.array(lookup.edges), element_outputs, row_indices
        )


def fit_pool(
    lookup: Lookup,
    pooling: PoolName,
    edges: np.ndarray,
    outputs: np.ndarray,
    row_indices: np.ndarray,
) -> Pool:
    """Return the node that applies `pooling` to the outputs of `lookup`.

    `edges` are the bucket edges of `lookup` on the score scale. `outputs` contains the lookup
    output of each list element, and `row_indices` contains the row index of each list element.
    """
    bucket_bounds = np.arange(len(edges) + 2.0)  # a bucket's level is the midpoint of two of these
    if len(edges) > 1:
        bucket_bounds = np.pad(edges, 1, "reflect", reflect_type="odd")
    bucket_midpoints = np.round(LEVEL_SCALE * (bucket_bounds[:-1] + bucket_bounds[1:]) / 2).astype(
        int
    )
    bucket_levels = (0,) * FIRST + tuple(bucket_midpoints.tolist())
    pooled_values = pool_levels(
        pooling, bucket_levels, outputs, row_indices, int(row_indices.max(initial=0)) + 1
    )
    value_counts = np.unique(pooled_values[~np.isnan(pooled_values)], return_counts=True)
    pooled_edges = tuple(compute_quantile_edges(*value_counts, POOLED_BUCKET_COUNT).tolist())
    return Pool(inputs=(lookup,), function=pooling, levels=bucket_levels, edges=pooled_edges)


def _explode_list(
    evaluator: KeyEvaluator, column: int, limit: int
) -> tuple[KeyEvaluator, np.ndarray]:
    """Return an evaluator with one row per element of the list `column`, and their row indices.

    Whole rows are sampled, so that the element count is at most approximately `limit`.
    """
    bags, list_codes = evaluator.space.dataset.bags[column], evaluator.rows.load_codes(column)
    sample_fraction = limit / max(_count_elements(evaluator, column), 1)
    sampled_indices = sample_row_indices(len(list_codes), int(sample_fraction * len(list_codes)))
    indices_in_sample, element_codes = bags.gather_elements(list_codes[sampled_indices])
    element_evaluator = evaluator.take_rows(row_indices := sampled_indices[indices_in_sample])
    element_rows = element_evaluator.rows.with_codes(
        evaluator.space.element_fields[column], element_codes
    )
    return replace(element_evaluator, rows=element_rows), row_indices


def _count_elements(evaluator: KeyEvaluator, column: int) -> int:
    list_lengths = evaluator.space.dataset.bags[column].lengths
    return int(list_lengths[evaluator.rows.load_codes(column)].sum())
