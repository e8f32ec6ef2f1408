"""DeepFM (Guo et al., 2017)."""

from typing import Any

import torch
from torch import Tensor, nn

from featurelab.models.networks.mlp import MLP


class _PairwiseProducts(torch.autograd.Function):
    """An autograd function that computes Σ_{i<j} ⟨e_i, e_j⟩ in linear time.

    The input shape is (batch, fields, dim), and the output shape is (batch,).
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        vector_sum = vectors.sum(1)
        ctx.save_for_backward(vectors, vector_sum)
        return 0.5 * (vector_sum.square().sum(1) - vectors.flatten(1).norm(dim=1).square())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        vectors, vector_sum = ctx.saved_tensors
        return (vector_sum[:, None] - vectors).mul_(grads[0][:, None, None])


sum_pairwise_products = _PairwiseProducts.apply


class DeepFM(nn.Module):
    """The DeepFM architecture: logit = wide + Σ_{i<j} ⟨e_i, e_j⟩ + MLP(e)."""

    has_wide_part = True

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim)

    def forward(self, vectors: Tensor) -> Tensor:
        return sum_pairwise_products(vectors) + self.mlp(vectors)
