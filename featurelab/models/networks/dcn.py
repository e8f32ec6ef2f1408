"""Deep & Cross Network (Wang et al., 2017)."""

import torch
from torch import Tensor, nn

from featurelab.models.networks.mlp import MLP

CROSS_LAYERS = 3


class CrossNetwork(nn.Module):
    """Cross layers x_{l+1} = x_0 (x_l · w_l) + b_l + x_l, followed by a linear output layer.

    Each x_l is a multiple of x_0 plus the cumulative bias, so all layers share one matrix product
    with x_0.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.Linear(width, CROSS_LAYERS + 1, bias=False)  # last: the output layer
        self.biases = nn.Parameter(torch.zeros(CROSS_LAYERS, width))

    def forward(self, x0: Tensor) -> Tensor:
        """Return (batch,) logits for the (batch, width) input `x0`."""
        layer_projections = self.weights(x0).to(x0.dtype).unbind(1)  # adding 1 requires float32
        bias_terms = (self.biases.cumsum(0) * self.weights.weight[1:]).sum(1)
        x0_coefficient = 1 + layer_projections[0]
        for layer_index in range(1, CROSS_LAYERS):
            x0_coefficient = (
                x0_coefficient * (1 + layer_projections[layer_index]) + bias_terms[layer_index - 1]
            )
        return x0_coefficient * layer_projections[-1] + bias_terms[-1]


class DCN(nn.Module):
    """The Deep & Cross architecture: logit = cross network(e) + MLP(e)."""

    has_wide_part = False

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.cross = CrossNetwork(field_count * dim)
        self.mlp = MLP(field_count * dim)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.cross(vectors.flatten(1)) + self.mlp(vectors)
