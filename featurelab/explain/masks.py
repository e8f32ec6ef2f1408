"""Sampling and scoring of boolean masks, which are true where a field keeps its value."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurelab.errors import FeaturelabError

# A local detector's only interface to a model. It maps (masks,) input indices and (masks, fields)
# booleans to (masks,) scores.
MaskScorer = Callable[[Tensor, Tensor], Tensor]
ROUNDING_TOLERANCE = 1e-5  # relative to the scores; a smaller effect is float32 rounding error


def sample_masks(mask_count: int, field_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample (mask_count, field_count) masks with a uniformly distributed masked-field count.

    The paper's sampling excludes the all-true mask, and therefore cannot detect an interaction of
    all the fields.
    """
    masked_counts = rng.integers(field_count + 1, size=(mask_count, 1))
    return rng.permuted(np.arange(field_count) >= masked_counts, axis=1)


def create_mask_scorer(
    predict: Callable[[Any], Any],
    apply_masks: Callable[[np.ndarray, np.ndarray], Any],
    batch_size: int = 10**9,
) -> MaskScorer:
    """Return a scorer that calls `predict(apply_masks(indices, masks))` in batches.

    Each batch contains at most `batch_size` masks.
    """

    def score_batch(input_indices: Tensor, masks: Tensor) -> Tensor:
        batches = zip(
            input_indices.cpu().split(batch_size), masks.cpu().split(batch_size), strict=True
        )
        return torch.cat(
            [
                validate_scores(
                    predict(apply_masks(index_batch.numpy(), mask_batch.numpy())), len(mask_batch)
                )
                for index_batch, mask_batch in batches
            ]
        )

    return score_batch


def validate_scores(scores: Any, row_count: int) -> Tensor:
    scores = (
        scores.detach() if isinstance(scores, Tensor) else torch.tensor(np.array(scores, float))
    )
    if scores.shape not in ((row_count,), (row_count, 1)):
        raise FeaturelabError(
            f"predict must return one score per row: expected shape ({row_count},), "
            f"got {tuple(scores.shape)}"
        )
    return scores.flatten()


@torch.no_grad()
def score_batches(
    scorer: MaskScorer, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device
) -> Tensor:
    """Return the concatenated scores of `batches` on `device`. Raise if any is not finite."""
    scores = torch.cat([scorer(*batch) for batch in batches]).to(device, torch.float64)
    if not scores.isfinite().all():
        raise FeaturelabError(
            f"predict returned NaN or infinity for {int((~scores.isfinite()).sum())} of "
            f"{len(scores)} rows; check that predict accepts the baseline values"
        )
    return scores


def score_masks(
    scorer: MaskScorer, input_indices: range, masks: np.ndarray, device: torch.device
) -> Tensor:
    """Return the (inputs, masks) scores from `scorer` for `input_indices` and `masks`.

    The result is on `device`. Each distinct mask is evaluated once per input.
    """
    packed_masks = np.packbits(masks, axis=1)
    mask_keys = packed_masks.view(f"V{packed_masks.shape[1]}").ravel()
    _, unique_indices, inverse_indices = np.unique(
        mask_keys, return_index=True, return_inverse=True
    )
    unique_masks = torch.from_numpy(masks[unique_indices]).to(device)
    batches = (
        (torch.full((len(unique_indices),), input_index, device=device), unique_masks)
        for input_index in input_indices
    )
    scores = score_batches(scorer, batches, device).view(len(input_indices), -1)
    return scores[:, torch.from_numpy(inverse_indices).to(device)]
