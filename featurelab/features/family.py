"""Base classes for lookup-table feature families, and the factory functions for all families."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from featurelab.catalog import FAMILIES
from featurelab.data.dataset import Dataset
from featurelab.features.tables import MAX_KEYS, FitRows, FrequentKeys
from featurelab.selection.evaluator import Evaluator
from featurelab.selection.family import FeatureFamily, SearchOptions
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.spec.ops import Lookup, Op


class TableFamily(FeatureFamily[KeyEvaluator]):
    """A family whose feature is one lookup table, fitted on the training rows."""

    @abstractmethod
    def fit_table(self, keys: FrequentKeys, rows: FitRows, inputs: tuple[Op, ...]) -> Lookup | None:
        """Return a lookup node on `inputs`, or None if no table can be fitted to `keys`."""

    @abstractmethod
    def refresh_feature(
        self, lookup: Lookup, keys: FrequentKeys, added: np.ndarray, rows: FitRows
    ) -> np.ndarray:
        """Return the outputs for the existing keys of `lookup`, followed by those for the new keys.

        `added` contains the indices of the new keys in `keys`.
        """

    def fit_feature(
        self, definition: FeatureDefinition, space: CrossSpace, rows: FitRows, max_keys: int | None
    ) -> Op | None:
        # A table with an output for each fold is twenty times as large, so it keeps the lower cap.
        prior_rows = None if self.needs_folds else definition.prior_rows
        keys = FrequentKeys(list(map(space.load_codes, definition.fields)), max_keys, prior_rows)
        return self.fit_table(
            keys, rows, tuple(space.fields[field_index] for field_index in definition.fields)
        )

    def is_usable(self, columns: ColumnIndices, key_count: int, dataset: Dataset) -> bool:
        """Return whether the reference model can use a fitted table of `key_count` keys."""
        return True

    def count_usable_keys(self, keys: FrequentKeys) -> int:
        """Return the number of most frequent `keys` to include in the table."""
        return len(keys.codes)

    def get_key_capacity(self, lookup: Lookup) -> int:
        """Return the maximum key count of the table of `lookup` after a refresh."""
        return MAX_KEYS


class KeyEffectFamily(TableFamily):
    """A family that estimates each key's effect on the label.

    Such families are alternative encodings of the same key, and compete in selection.
    """

    preference: ClassVar[float] = 1
    variant_count = 2  # a key's shrinkages and competing families are highly correlated

    @abstractmethod
    def compute_values(self, evaluator: KeyEvaluator, fields: tuple[int, ...]) -> Tensor:
        """Return each row's held-out estimate of the effect of its key on `fields`."""

    def list_columns(self, space: CrossSpace, order: int) -> list[int]:
        """Return the indices of the crossable columns of `space`.

        If `order` is 1 and the model is additive, columns that are already model inputs are
        excluded.
        """
        min_column_index = (
            space.dataset.model_input_count if order == 1 and self.options.is_additive else 0
        )
        return [column for column in space.crossable_columns if column >= min_column_index]

    def accepts_columns(self, evaluator: Evaluator, columns: ColumnIndices) -> bool:
        return columns[0] not in evaluator.space.element_fields

    def score_sets(
        self, evaluator: KeyEvaluator, sets: Sequence[ColumnIndices], anchor: int, fraction: float
    ) -> Iterable[float]:
        field_sets = [evaluator.space.get_default_fields(columns) for columns in sets]
        return evaluator.sample_rows(anchor, fraction, self.options.seed).score_keys(field_sets)

    def materialize_batch(self, evaluator: KeyEvaluator, columns: ColumnIndices) -> list[Candidate]:
        definition = FeatureDefinition(self.name, columns, evaluator.choose_binnings(columns))
        effect_estimates = self.compute_values(evaluator, definition.fields)
        return [
            Candidate(definition, effect_estimates, preference=self.preference, is_key_effect=True)
        ]


def create_family(name: str, options: SearchOptions | None = None) -> Any:
    return FAMILIES[name].load_class()(name, options or SearchOptions())


def create_phases(
    dataset: Dataset, options: SearchOptions, is_temporal: bool
) -> list[list[FeatureFamily[Any]]]:
    """Return the families that are enabled for `dataset` and match `is_temporal`.

    The families are grouped by search phase, in the order of `FAMILIES`.
    """
    families_by_phase: dict[str, list[FeatureFamily[Any]]] = {}
    for family_name, catalog_entry in FAMILIES.items():
        if catalog_entry.is_temporal == is_temporal:
            family = create_family(family_name, options)
            if family.is_enabled(dataset):
                families_by_phase.setdefault(catalog_entry.phase, []).append(family)
    return list(families_by_phase.values())
