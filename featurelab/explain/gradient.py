"""GradientNID (Tsang et al., 2020): squared mixed partial derivatives of a softplus surrogate."""

from functools import cache

import numpy as np
from numpy.polynomial import Polynomial
from torch import Tensor
from torch.nn.functional import softplus

from featurelab.explain.beam_search import run_beam_search
from featurelab.explain.ranking import Ranking
from featurelab.explain.surrogate import Surrogate
from featurelab.metrics import sigmoid

SOFTPLUS_BETA = 2.0  # a lower value underfits in the surrogate's few steps


def apply_softplus(pre_activations: Tensor) -> Tensor:
    return softplus(SOFTPLUS_BETA * pre_activations)


@cache
def _differentiate_softplus(order: int) -> Polynomial:
    """Return the softplus derivative of `order` as a polynomial in s = sigmoid(z).

    The recurrence uses s' = s - s².
    """
    if order == 1:
        return Polynomial([0, 1])
    return _differentiate_softplus(order - 1).deriv() * Polynomial([0, 1, -1])


def compute_mixed_partials(surrogate: Surrogate, sets: np.ndarray) -> np.ndarray:
    """Return the mixed partial derivative at the all-ones mask for each of the (n, k) `sets`.

    The derivative equals Σ_u output_u activation⁽ᵏ⁾(z_u) Π_{i in set} w_ui.
    """
    activation_slopes = sigmoid(SOFTPLUS_BETA * (surrogate.weights.sum(1) + surrogate.biases))
    unit_derivatives = surrogate.output_weights * _differentiate_softplus(sets.shape[1])(
        activation_slopes
    )
    return (SOFTPLUS_BETA * surrogate.weights).T[sets].prod(1) @ unit_derivatives


def rank_by_gradient_nid(surrogate: Surrogate, max_order: int) -> Ranking:
    field_count = surrogate.weights.shape[1]
    return run_beam_search(
        lambda sets: compute_mixed_partials(surrogate, sets) ** 2, field_count, max_order
    )
