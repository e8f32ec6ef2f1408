"""A feature family that buckets each key's training row count.

The count may be positively or negatively associated with the label.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from featurelab.data.dataset import Dataset
from featurelab.features.buckets import BucketFamily
from featurelab.features.tables import FitRows
from featurelab.selection.fold_statistics import sum_other_folds
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.policy import ScreenPolicy
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition
from featurelab.selection.space import CrossSpace

MAX_COLUMNS = 30  # those with most values
MIN_KEY_COUNT = 100  # the counts of fewer keys would only identify those keys
MIN_GAIN = 2.5e-5  # in mean loss; a long log makes far smaller effects significant


class Frequency(BucketFamily):
    screen_policy = ScreenPolicy(
        max_work=200_000_000, min_row_count=50_000, shortlist_range=(10, 25), max_full_scans=(1500,)
    )
    variant_count = 4  # the logarithm and whether it is zero, each with either sign

    def is_enabled(self, dataset: Dataset) -> bool:
        return self.options.encoding == "auto" and not dataset.has_time_column

    def list_columns(self, space: CrossSpace, order: int) -> list[int]:
        columns_by_cardinality = sorted(
            space.crossable_columns, key=lambda column: -space.sizes[space.binnings[column][0]]
        )
        return sorted(columns_by_cardinality[:MAX_COLUMNS])

    def score_sets(
        self, evaluator: KeyEvaluator, sets: Sequence[ColumnIndices], anchor: int, fraction: float
    ) -> Iterable[float]:
        evaluator = evaluator.sample_rows(anchor, fraction, self.options.seed)
        candidate_batches = (self.materialize_batch(evaluator, columns) for columns in sets)
        return [evaluator.score_batch(batch).max() if batch else 0 for batch in candidate_batches]

    def materialize_batch(self, evaluator: KeyEvaluator, columns: ColumnIndices) -> list[Candidate]:
        fields = evaluator.space.get_default_fields(columns)
        if math.prod(evaluator.space.sizes[field] for field in fields) < MIN_KEY_COUNT:
            return []
        row_keys, key_counts = evaluator.count_keys(fields)
        if np.count_nonzero(np.bincount(row_keys[evaluator.rows.scoring_start :])) < MIN_KEY_COUNT:
            return []
        return [
            Candidate(
                FeatureDefinition(self.name, columns, fields),
                feature_values,
                is_two_sided=True,
                is_label_free=True,
                min_gain=MIN_GAIN,
                cluster_ids=row_keys,  # or a key's effect would count once for each of its rows
            )
            for feature_values in (torch.log1p(key_counts), (key_counts == 0).float())
        ]

    def compute_statistics(self, keys: np.ndarray, bound: int, rows: FitRows) -> np.ndarray:
        """Return the out-of-fold row count of each key, or NaN if that count is 0.

        A row's own fold is excluded because the count for a new row does not include that row
        either.
        """
        out_of_fold_counts = sum_other_folds(keys, bound, rows.folds)
        return np.where(out_of_fold_counts > 0, out_of_fold_counts, np.nan)
