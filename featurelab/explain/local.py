"""MADEX (Tsang et al., 2020): local interaction detection for a model's score on one input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from featurelab.errors import FeaturelabError
from featurelab.explain import gradient
from featurelab.explain.differences import rank_by_differences
from featurelab.explain.masks import MaskScorer, sample_masks, score_masks
from featurelab.explain.nid import rank_by_nid
from featurelab.explain.ranking import Ranking
from featurelab.explain.surrogate import Surrogate, fit_surrogates
from featurelab.models.devices import resolve_device

# Per detector: the surrogate's activation, and the function that ranks its interactions.
SURROGATE_DETECTORS: dict[str, tuple[Callable[..., Any], Callable[[Surrogate, int], Ranking]]] = {
    "madex_nid": (
        torch.relu_,
        lambda surrogate, order: rank_by_nid(surrogate.weights, surrogate.output_weights, order),
    ),
    "madex_gradient": (gradient.apply_softplus, gradient.rank_by_gradient_nid),
}
DETECTORS = (*SURROGATE_DETECTORS, "madex_differences")
SURROGATE_BATCH_ROWS = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class Explainer:
    detector: str = "madex_nid"
    max_order: int = 4
    masks: int = 6000
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.detector not in DETECTORS:
            raise FeaturelabError(f"detector must be one of {DETECTORS}, not {self.detector!r}")
        if self.max_order < 2 or self.masks < 100:
            raise FeaturelabError(
                "expected max_order ≥ 2 and masks ≥ 100, "
                f"got max_order={self.max_order} and masks={self.masks}"
            )

    def __call__(self, scorer: MaskScorer, field_count: int, input_count: int = 1) -> list[Ranking]:
        """Return a ranking of field index sets for each of the `input_count` inputs of `scorer`."""
        if field_count < 2:
            raise FeaturelabError(f"the input must have at least 2 fields, got {field_count}")
        rng, device = np.random.default_rng(self.seed), resolve_device(self.device)
        if self.detector == "madex_differences":
            return list(
                rank_by_differences(scorer, input_count, field_count, self.max_order, device)
            )
        activation, rank_surrogate = SURROGATE_DETECTORS[self.detector]
        rankings = []
        for batch_start in range(0, input_count, SURROGATE_BATCH_ROWS[device.type]):
            masks = sample_masks(self.masks, field_count, rng)
            input_indices = range(input_count)[
                batch_start : batch_start + SURROGATE_BATCH_ROWS[device.type]
            ]
            scores = score_masks(scorer, input_indices, masks, device)
            for surrogate in fit_surrogates(masks, scores, activation, rng):
                ranking = rank_surrogate(surrogate, self.max_order)
                ranking.main_effects = dict(enumerate(surrogate.main_effects.tolist()))
                ranking.fit = surrogate.r2_score
                rankings.append(ranking)
        return rankings
