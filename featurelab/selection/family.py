"""The interface of a feature family, and its default screening."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, TypeVar

from featurelab.data.dataset import Dataset
from featurelab.selection.evaluator import Evaluator
from featurelab.selection.halving import SetScores, list_column_sets, screen_sets
from featurelab.selection.policy import ScreenPolicy
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.settings import DEFAULT_TOP_K

EvaluatorType = TypeVar("EvaluatorType", bound=Evaluator)


@dataclass(frozen=True)
class SearchOptions:
    """The settings of a run that selection depends on."""

    top_k: int = DEFAULT_TOP_K
    max_order: int = 2
    seed: int = 0
    encoding: str = "auto"  # or the one family of keys that is allowed
    has_history: bool = False
    # The reference model is additive, so it has each column's effect. Otherwise it may be trees.
    is_additive: bool = True


class FeatureFamily(ABC, Generic[EvaluatorType]):
    """A feature type, with the methods that propose and materialize its candidates."""

    screen_policy: ScreenPolicy = ScreenPolicy()
    list_pair_count: ClassVar[int] = 0  # the crosses of each pooled list that are materialized
    variant_count: ClassVar[int] = 1  # the hypotheses for each set of columns
    needs_folds: ClassVar[bool] = False  # a fitted row's output depends on its fold
    # Its values do not depend on the working model, so they are computed once.
    is_static: ClassVar[bool] = False

    def __init__(self, name: str, options: SearchOptions) -> None:
        self.name, self.options = name, options

    @abstractmethod
    def score_sets(
        self, evaluator: EvaluatorType, sets: Sequence[ColumnIndices], anchor: int, fraction: float
    ) -> Iterable[float]:
        """Return the screening z-score of each of `sets`, computed on about `fraction` of the rows.

        The rows are sampled by their value in the column `anchor`.
        """

    @abstractmethod
    def materialize_batch(
        self, evaluator: EvaluatorType, columns: ColumnIndices
    ) -> list[Candidate]:
        """Return the candidates for `columns`. `--require` uses the first candidate."""

    def is_enabled(self, dataset: Dataset) -> bool:
        return self.options.encoding in ("auto", self.name)

    def list_columns(self, space: CrossSpace, order: int) -> list[int]:
        """Return the indices of the columns that are eligible for sets of `order` columns."""
        return space.crossable_columns

    def list_pooled_columns(self, space: CrossSpace) -> list[int]:
        """Return the list columns whose elements are paired with each crossable column."""
        return []

    def count_hypotheses(self, evaluator: EvaluatorType, order: int) -> int:
        """Return the number of candidates of `order` columns, for multiple-testing correction."""
        return self.variant_count * max(math.comb(len(evaluator.space.crossable_columns), order), 1)

    def propose_candidates(
        self,
        evaluator: EvaluatorType,
        order: int,
        parents: Sequence[ColumnIndices],
        suggested: Iterable[ColumnIndices],
    ) -> SetScores:
        """Return the screening z-scores of the column sets to materialize, in descending order.

        Each set has `order` columns. Each of `parents` has `order - 1` columns, and `suggested`
        contains the sets of `order` columns from the detectors.
        """
        space, columns = evaluator.space, self.list_columns(evaluator.space, order)
        if order == 1:
            return {(column,): math.inf for column in columns}
        set_scorer = partial(self.score_sets, evaluator)
        run_screening = partial(screen_sets, set_scorer, space.get_anchor, evaluator.row_count)
        scanned_sets, seeded_sets = list_column_sets(columns, order, parents, self.screen_policy)
        seeded_sets |= {column_set for column_set in suggested if set(column_set) <= set(columns)}
        shortlist = run_screening(scanned_sets, seeded_sets, self.screen_policy)
        one_round = ScreenPolicy(
            min_row_count=evaluator.row_count,
            shortlist_range=(self.list_pair_count, self.list_pair_count),
        )
        for column in self.list_pooled_columns(space) if order == 2 else []:
            column_pairs: set[ColumnIndices] = {
                (column, other_column) for other_column in space.crossable_columns
            }
            # A z-score of elements only ranks the pairs of one list.
            shortlist |= dict.fromkeys(run_screening(column_pairs, set(), one_round), math.inf)
        return shortlist

    def accepts_columns(self, evaluator: EvaluatorType, columns: ColumnIndices) -> bool:
        """Return whether this family supports `columns` as a required cross."""
        return False

    def choose_candidate(self, scored: Sequence[tuple[Candidate, float]]) -> Candidate:
        """Return the next candidate to test from `scored`.

        `scored` contains the `(candidate, z_score)` pairs of one key, in descending z-score order.
        """
        return scored[0][0]

    def add_controls(self, evaluator: EvaluatorType) -> EvaluatorType:
        """Return `evaluator` with the effects that this family's cross gains must exclude."""
        return evaluator

    def list_companions(
        self, evaluator: EvaluatorType, feature: FeatureDefinition
    ) -> list[ColumnIndices]:
        """Return the column sets for the first phase's families to test after `feature`.

        They are tested only once `feature` is accepted.
        """
        return []
