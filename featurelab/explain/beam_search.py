"""Beam search for strong interactions of any order."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from featurelab.explain.ranking import FieldIndices, Ranking, rank_interactions

BEAM_WIDTH = 40


def extend_field_sets(
    parents: Iterable[FieldIndices], fields: Collection[int]
) -> set[FieldIndices]:
    """Return every set formed by adding one of `fields` to one of `parents`."""
    return {
        tuple(sorted((*parent, field)))
        for parent in parents
        for field in fields
        if field not in parent
    }


class BeamSearch:
    """A beam search that starts from all pairs, and extends the strongest sets by one field.

    The added field must interact pairwise with every field in the set. `sets` contains the (sets,
    order) field indices to evaluate next, and is empty when the search ends.
    """

    def __init__(self, field_count: int, max_order: int) -> None:
        self.sets = np.transpose(np.triu_indices(field_count, 1))
        self.strengths: dict[FieldIndices, float] = {}
        self._pair_strengths, self._max_order = np.zeros((field_count, field_count)), max_order

    def advance_order(self, strengths: np.ndarray) -> None:
        """Record the `strengths` of `sets`, and replace `sets` with the next order's candidates."""
        field_sets = self.sets
        self.strengths.update(zip(map(tuple, field_sets.tolist()), strengths.tolist(), strict=True))
        if field_sets.shape[1] == self._max_order:
            self.sets = field_sets[:0]
            return
        if field_sets.shape[1] == 2:
            self._pair_strengths[tuple(field_sets.T)] = self._pair_strengths.T[
                tuple(field_sets.T)
            ] = strengths
        beam_indices = np.argsort(-strengths)[:BEAM_WIDTH]
        estimated_strengths = np.minimum(
            self._pair_strengths[field_sets[beam_indices]].min(1), strengths[beam_indices, None]
        )
        top_indices = np.argsort(-estimated_strengths, axis=None)[: 3 * BEAM_WIDTH]
        parent_indices, added_fields = np.unravel_index(
            top_indices[estimated_strengths.flat[top_indices] > 0], estimated_strengths.shape
        )
        self.sets = np.unique(
            np.sort(np.c_[field_sets[beam_indices][parent_indices], added_fields], axis=1), axis=0
        )


def run_beam_search(
    compute_strengths: Callable[[np.ndarray], np.ndarray], field_count: int, max_order: int
) -> Ranking:
    """Return the ranking of sets of up to `max_order` of `field_count` fields, by beam search.

    `compute_strengths` maps (sets, order) field indices to (sets,) strengths.
    """
    beam_search = BeamSearch(field_count, max_order)
    while len(beam_search.sets):
        beam_search.advance_order(compute_strengths(beam_search.sets))
    return rank_interactions(beam_search.strengths)
