"""Neural Interaction Detection (Tsang, Cheng and Liu, 2018)."""

from collections import defaultdict

import numpy as np

from featurelab.explain.ranking import FieldIndices, Ranking, rank_interactions


def rank_by_nid(weights: np.ndarray, influence: np.ndarray, max_order: int) -> Ranking:
    """Return the NID ranking of field sets, with strength min |w| × `influence`.

    Each hidden unit contributes the sets of its 2 to `max_order` inputs with the largest absolute
    weights. `weights` is the first layer's weight matrix, of shape (units, fields). `influence` is
    the product of the later layers' absolute weights, of shape (units,).
    """
    weight_magnitudes = np.abs(weights)
    top_fields = np.argsort(-weight_magnitudes, axis=1)[:, :max_order]
    unit_strengths = (
        np.take_along_axis(weight_magnitudes, top_fields, 1) * np.abs(influence)[:, None]
    )
    strengths: defaultdict[FieldIndices, float] = defaultdict(float)
    for fields, strengths_by_order in zip(
        top_fields.tolist(), unit_strengths.tolist(), strict=True
    ):
        for order in range(2, len(fields) + 1):
            strengths[tuple(sorted(fields[:order]))] += strengths_by_order[order - 1]
    return rank_interactions(strengths)


def compute_pairwise_nid(weights: np.ndarray, influence: np.ndarray) -> dict[FieldIndices, float]:
    """Return min |w| × `influence` for every pair of fields, summed over the units."""
    weight_magnitudes = np.abs(weights)
    strengths: dict[FieldIndices, float] = {}
    for first_field in range(weight_magnitudes.shape[1]):
        pair_strengths = np.abs(influence) @ np.minimum(
            weight_magnitudes[:, first_field, None], weight_magnitudes[:, first_field + 1 :]
        )
        strengths |= {
            (first_field, second_field): strength
            for second_field, strength in enumerate(pair_strengths, first_field + 1)
        }
    return strengths
