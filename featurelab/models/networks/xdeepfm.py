"""xDeepFM (Lian et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from featurelab.models.networks.mlp import MLP

FEATURE_MAPS = 64
CPU_CHUNK = 200_000  # products per chunk, to fit in the CPU cache


class _PairProducts(torch.autograd.Function):
    """An autograd function that computes `weight @ (x[left_indices] * x[right_indices])`.

    The products are computed in chunks, and recomputed in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, left_indices: Tensor, right_indices: Tensor
    ) -> Tensor:
        """Return (n, maps) feature maps for (fields, n) `x` and (maps, pairs) `weight`."""
        ctx.save_for_backward(x, weight, left_indices, right_indices)
        ctx.chunk = max(64, CPU_CHUNK // len(left_indices)) if x.is_cpu else x.shape[1]
        chunks = (chunk.contiguous() for chunk in x.split(ctx.chunk, 1))
        return torch.cat(
            [
                chunk.index_select(0, left_indices).mul_(chunk.index_select(0, right_indices)).T
                @ weight.T
                for chunk in chunks
            ]
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, left_indices, right_indices = ctx.saved_tensors
        x_grads, weight_grad = [], torch.zeros_like(weight)
        for chunk, chunk_gradient in zip(
            x.split(ctx.chunk, 1), grads[0].split(ctx.chunk), strict=True
        ):
            chunk = chunk.contiguous()
            left_values, right_values = (
                chunk.index_select(0, left_indices),
                chunk.index_select(0, right_indices),
            )
            weight_grad.addmm_(chunk_gradient.T, (left_values * right_values).T)
            product_grad = weight.T @ chunk_gradient.T
            x_grad = torch.zeros_like(chunk).index_add_(
                0, left_indices, right_values.mul_(product_grad)
            )
            x_grads.append(x_grad.index_add_(0, right_indices, left_values.mul_(product_grad)))
        return torch.cat(x_grads, 1), weight_grad, None, None


class CIN(nn.Module):
    """A compressed interaction network with two layers, sum-pooled into a logit.

    Layer k computes X^k_h = Σ_{i,j} W^k_{h,i,j} (X^{k-1}_i ∘ X^0_j). The first layer is symmetric
    in i and j, so it stores one weight per pair. The second layer's output is used only after
    pooling, so its weights are applied after pooling.
    """

    pairs: Tensor

    def __init__(self, field_count: int) -> None:
        super().__init__()
        self.register_buffer(
            "pairs", torch.triu_indices(field_count, field_count), persistent=False
        )
        self.first = nn.Linear(self.pairs.shape[1], FEATURE_MAPS, bias=False)
        self.second = nn.Linear(FEATURE_MAPS * field_count, FEATURE_MAPS, bias=False)
        self.output = nn.Linear(2 * FEATURE_MAPS, 1, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Return (batch,) logits for (batch, fields, dim) `vectors`."""
        batch_size, field_count, embedding_dim = vectors.shape
        first_output_weights, second_output_weights = self.output.weight.view(2, FEATURE_MAPS)
        fused_weights = (second_output_weights[None] @ self.second.weight).view(
            FEATURE_MAPS, field_count
        )
        # Cast explicitly to autocast's dtype, since it does not apply to a custom backward pass.
        field_vectors = (
            vectors.to(fused_weights.dtype)
            .transpose(0, 1)
            .reshape(field_count, batch_size * embedding_dim)
        )
        first_layer_weight = self.first.weight.to(fused_weights.dtype)
        feature_maps = _PairProducts.apply(field_vectors, first_layer_weight, *self.pairs).view(
            batch_size, embedding_dim, -1
        )
        first_layer_logits = (feature_maps.sum(1) * first_output_weights).sum(1)
        return first_layer_logits + ((feature_maps @ fused_weights) * vectors.transpose(1, 2)).sum(
            (1, 2)
        )


class XDeepFM(nn.Module):
    """The xDeepFM architecture: logit = wide + CIN(e) + MLP(e)."""

    has_wide_part = True

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.cin = CIN(field_count)
        self.mlp = MLP(field_count * dim)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.cin(vectors) + self.mlp(vectors)
