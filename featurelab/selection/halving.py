"""Successive halving over column sets: each round scores fewer sets on more rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import torch

from featurelab.data.sampling import compute_inclusion_probabilities
from featurelab.explain.beam_search import extend_field_sets
from featurelab.selection.policy import ScreenPolicy
from featurelab.selection.records import ColumnIndices

MAX_THREADS = 8  # each loads a sample of every column
SetScores = dict[ColumnIndices, float]
# Returns the z-scores of sets that share an anchor column, on about this fraction of the rows.
SetScorer = Callable[[Sequence[ColumnIndices], int, float], Iterable[float]]


def list_column_sets(
    columns: Collection[int], order: int, parents: Iterable[ColumnIndices], policy: ScreenPolicy
) -> tuple[set[ColumnIndices], set[ColumnIndices]]:
    """Return all sets of `order` columns, and the one-column extensions of `parents`.

    The first result is empty if its size would exceed the limit in `policy.max_full_scans`.
    """
    max_set_count = (
        dict(enumerate(policy.max_full_scans, 3)).get(order, 0) if order > 2 else math.inf
    )
    is_scanned = math.comb(len(columns), order) <= max_set_count
    usable_parents = [parent_set for parent_set in parents if set(parent_set) <= set(columns)]
    scanned_sets = set(itertools.combinations(columns, order)) if is_scanned else set()
    return scanned_sets, extend_field_sets(usable_parents, columns)


def screen_sets(
    score_sets: SetScorer,
    get_anchor: Callable[[ColumnIndices], int],
    row_count: int,
    sets: set[ColumnIndices],
    seeded_sets: set[ColumnIndices],
    policy: ScreenPolicy,
) -> SetScores:
    """Return the shortlisted sets with their z-scores on all rows, in descending order.

    All `sets` must have the same column count. `seeded_sets` are exempt from elimination in the
    rounds with the fewest rows.
    """
    if not (sets := sets | seeded_sets):
        return {}
    extra_column_count = len(min(sets)) - 2
    work_budget = min(
        policy.max_work // 2**extra_column_count,
        policy.max_work_per_row * row_count // 8**extra_column_count,
    )
    work_budget = max(work_budget, policy.shortlist_range[0] * row_count)
    shortlist_size = min(work_budget // row_count, policy.shortlist_range[1])
    while True:
        row_fraction = min(1, max(policy.min_row_count, work_budget // len(sets)) / row_count)
        z_scores = _score_round(sorted(sets), score_sets, get_anchor, row_fraction)
        ranked_sets = sorted(z_scores, key=lambda columns: -z_scores[columns])
        if row_fraction == 1:
            return {columns: z_scores[columns] for columns in ranked_sets[:shortlist_size]}
        survivor_count = int(len(sets) * policy.survival_fraction)
        survivor_count = survivor_count if survivor_count > 2 * shortlist_size else shortlist_size
        sets = set(ranked_sets[:survivor_count])
        if survivor_count > max(len(seeded_sets), shortlist_size):
            sets |= seeded_sets


def _score_round(
    sets: list[ColumnIndices],
    score_sets: SetScorer,
    get_anchor: Callable[[ColumnIndices], int],
    fraction: float,
) -> SetScores:
    """Return the z-scores of `sets` on `fraction` of the rows, in one task per `get_anchor`.

    The result does not depend on the thread count.
    """
    sets_by_anchor = defaultdict(list)
    for columns in sets:
        sets_by_anchor[get_anchor(columns)].append(columns)
    thread_count = min(joblib.cpu_count(), MAX_THREADS)
    torch_thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, "screen", torch.set_num_threads, (1,)) as executor:
            scores_by_anchor = executor.map(
                score_sets, sets_by_anchor.values(), sets_by_anchor, itertools.repeat(fraction)
            )
            z_scores = np.concatenate([list(group_scores) for group_scores in scores_by_anchor])
    finally:
        torch.set_num_threads(torch_thread_count)
    return dict(
        zip(itertools.chain(*sets_by_anchor.values()), z_scores.round(2).tolist(), strict=True)
    )


def sample_by_value(
    codes: np.ndarray, fractions: Sequence[tuple[int, float]], seed: Sequence[int]
) -> np.ndarray:
    """Return a sampling mask that includes either all or none of the rows of each rare code.

    Sparse keys therefore still repeat in the sample. `fractions` contains an `(end_index,
    sample_fraction)` pair for each consecutive range of rows.
    """
    rng, value_counts = np.random.default_rng(seed), np.bincount(codes)
    value_draws, start_index, range_masks = rng.random(len(value_counts)), 0, []
    for end_index, sample_fraction in fractions:
        inclusion_probabilities = compute_inclusion_probabilities(
            value_counts, min(sample_fraction, 1), value_draws
        )[codes[start_index:end_index]]
        range_masks.append(
            rng.random(end_index - start_index, np.float32) < inclusion_probabilities
        )
        start_index = end_index
    return np.concatenate(range_masks)
