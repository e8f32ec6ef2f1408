"""A feature family that assigns an id to each frequent combination of values."""

import numpy as np
from torch import Tensor

from featurelab.data.dataset import Dataset
from featurelab.features.family import KeyEffectFamily
from featurelab.features.tables import FitRows, FrequentKeys
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import ColumnIndices, FieldIndices
from featurelab.spec.ops import IdLookup, Lookup, LookupTable, Op

RESERVED_ID_COUNT = 64  # beyond twice the keys, so that a refresh can add keys within the same size
MAX_TREE_IDS = 500


class CrossId(KeyEffectFamily):
    preference = 1.1  # ids are preferred in a near tie, since they need no folds

    def is_enabled(self, dataset: Dataset) -> bool:
        """Return whether to search for id features on `dataset`.

        Tree models gain little from ids, so automatic encoding enables ids for them only if a time
        column prevents the use of folds.
        """
        if self.options.encoding == "auto":
            return self.options.is_additive or dataset.has_time_column
        return super().is_enabled(dataset)

    def compute_values(self, evaluator: KeyEvaluator, fields: FieldIndices) -> Tensor:
        return evaluator.compute_key_offsets(fields)

    def fit_table(self, keys: FrequentKeys, rows: FitRows, inputs: tuple[Op, ...]) -> Lookup:
        key_count = self.count_usable_keys(keys)
        table = LookupTable(
            keys.codes[:key_count], np.arange(1, key_count + 1, dtype=np.int32)[:, None]
        )
        id_count = 1 + min(2 * key_count + RESERVED_ID_COUNT, keys.limit)
        return IdLookup(inputs=inputs, table=table, id_count=id_count)

    def refresh_feature(
        self, lookup: Lookup, keys: FrequentKeys, added: np.ndarray, rows: FitRows
    ) -> np.ndarray:
        new_ids = len(lookup.table) + 1 + np.arange(len(added))
        return np.vstack([lookup.table.outputs, new_ids[:, None]])

    def is_usable(self, columns: ColumnIndices, key_count: int, dataset: Dataset) -> bool:
        """Return whether the reference model can use an id table of `key_count` keys on `columns`.

        A tree model with history features rejects tables of more than MAX_TREE_IDS keys and tables
        of a single raw column, since history features can replace them.
        """
        if self.options.is_additive or not self.options.has_history:
            return True
        return key_count <= MAX_TREE_IDS and (
            len(columns) > 1 or columns[0] >= dataset.model_input_count
        )

    def count_usable_keys(self, keys: FrequentKeys) -> int:
        return int(np.count_nonzero(keys.counts > keys.min_id_count))

    def get_key_capacity(self, lookup: Lookup) -> int:
        return lookup.size - 1
