"""Pooled embeddings and wide weights of a list column's elements."""

import torch
from torch import Tensor, nn

from featurelab.models.bags import Bags


class ListEmbedding(nn.Module):
    codes: Tensor
    pooling_weights: Tensor

    def __init__(self, bags: Bags, dim: int, init_std: float) -> None:
        super().__init__()
        for buffer_name, buffer_values in zip(
            ("codes", "pooling_weights"), bags.padded_elements, strict=True
        ):
            self.register_buffer(buffer_name, torch.from_numpy(buffer_values), persistent=False)
        self.vectors = nn.Parameter(init_std * torch.randn(bags.vocabulary_size, dim))
        self.weights = nn.Parameter(torch.zeros(bags.vocabulary_size, 2))

    def forward(self, list_codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (batch, dim) pooled vectors and (batch,) wide logits for `list_codes`.

        `MASKED` gives zeros, since code 0 has no elements.
        """
        list_codes = list_codes.clamp(min=0)
        element_codes, pooling_weights = (
            self.codes[list_codes].flatten(),
            self.pooling_weights[list_codes],
        )  # (batch, width, 2)
        element_vectors = self.vectors.index_select(0, element_codes).unflatten(
            0, pooling_weights.shape[:2]
        )
        element_weights = self.weights.index_select(0, element_codes).view_as(pooling_weights)
        geometric_mean = pooling_weights.prod(2, keepdim=True).sqrt()  # of the mean and sum weights
        return (element_vectors * geometric_mean).sum(1), (element_weights * pooling_weights).sum(
            (1, 2)
        )
