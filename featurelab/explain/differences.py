"""Exact mixed finite differences of a model at given inputs, without a surrogate."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from featurelab.explain.beam_search import BeamSearch
from featurelab.explain.masks import ROUNDING_TOLERANCE, MaskScorer, score_batches
from featurelab.explain.ranking import Ranking, rank_interactions

MASKS_PER_CALL = {"cpu": 6000, "cuda": 32_768}
MAX_BATCH_PAIRS = 400_000  # summed over the inputs of one batch


def enumerate_corners(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2ᵏ, k) hypercube corners for k = `order`, and their signs.

    The corner for a subset T is false at the indices in T, and its sign is (-1)^|T|.
    """
    corner_masks = np.array(list(itertools.product([True, False], repeat=order)))
    return corner_masks, (-1.0) ** (~corner_masks).sum(1)


def rank_by_differences(
    scorer: MaskScorer, input_count: int, field_count: int, max_order: int, device: torch.device
) -> Iterator[Ranking]:
    """Yield one ranking per input of `scorer`, by each field set's absolute mixed difference.

    Inputs are batched, so that the GPU is synchronized once per order instead of once per input.
    """
    batch_size = max(1, 2 * MAX_BATCH_PAIRS // field_count**2)
    for batch_start in range(0, input_count, batch_size):
        searches = {
            input_index: BeamSearch(field_count, max_order)
            for input_index in range(input_count)[batch_start:][:batch_size]
        }
        singleton_sets = dict.fromkeys(searches, np.arange(field_count)[:, None])
        main_effects = _compute_differences(scorer, singleton_sets, field_count, device)
        while pending_sets := {
            input_index: search.sets for input_index, search in searches.items() if len(search.sets)
        }:
            for input_index, differences in _compute_differences(
                scorer, pending_sets, field_count, device
            ).items():
                searches[input_index].advance_order(np.abs(differences))
        for input_index, search in searches.items():
            ranking = rank_interactions(search.strengths)
            ranking.main_effects = dict(enumerate(main_effects[input_index].tolist()))
            yield ranking


def _compute_differences(
    scorer: MaskScorer, sets: Mapping[int, np.ndarray], field_count: int, device: torch.device
) -> dict[int, np.ndarray]:
    """Return the mixed differences for `sets`, which has (sets, k) field indices per input."""
    set_counts, field_indices = (
        [len(input_sets) for input_sets in sets.values()],
        np.vstack(list(sets.values())),
    )
    corner_masks, signs = enumerate_corners(field_indices.shape[1])
    input_indices = torch.tensor(
        np.repeat(list(sets), set_counts), device=device
    ).repeat_interleave(len(corner_masks))
    masked_indices = torch.where(
        torch.tensor(corner_masks, device=device),
        field_count,
        torch.tensor(field_indices, device=device)[:, None],
    )
    scores = _score_corners(
        scorer, input_indices, masked_indices.flatten(0, 1).sort().values, field_count
    )
    scores_by_input = np.split(
        scores.cpu().numpy().reshape(-1, len(corner_masks)), np.cumsum(set_counts)[:-1]
    )
    differences_by_input = {}
    for input_index, corner_scores in zip(sets, scores_by_input, strict=True):
        differences = corner_scores @ signs
        differences_by_input[input_index] = np.where(
            np.abs(differences) > ROUNDING_TOLERANCE * np.abs(corner_scores).max(), differences, 0
        )
    return differences_by_input


def _score_corners(
    scorer: MaskScorer, input_indices: Tensor, masked_indices: Tensor, field_count: int
) -> Tensor:
    """Return one score from `scorer` per hypercube corner, evaluating duplicate corners once.

    `masked_indices` contains each corner's sorted field indices, padded with `field_count`.
    """
    corner_ids = input_indices
    for field_indices in masked_indices.T:
        unique_keys, corner_ids = torch.unique(
            corner_ids * (field_count + 1) + field_indices, return_inverse=True
        )
    unique_row_indices = unique_keys.scatter_(
        0, corner_ids, torch.arange(len(masked_indices), device=masked_indices.device)
    )

    def build_batch(row_indices: Tensor) -> tuple[Tensor, Tensor]:
        masks = masked_indices.new_ones((len(row_indices), field_count + 1), dtype=torch.bool)
        return input_indices[row_indices], masks.scatter_(1, masked_indices[row_indices], False)[
            :, :field_count
        ]

    batches = map(build_batch, unique_row_indices.split(MASKS_PER_CALL[masked_indices.device.type]))
    return score_batches(scorer, batches, masked_indices.device)[corner_ids]
