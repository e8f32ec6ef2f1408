"""AutoInt+ (Song et al., 2019)."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from featurelab.models.networks.mlp import MLP

LAYER_COUNT = 3
HEAD_COUNT = 2  # the embedding dimension is split among them
CPU_CHUNK = 200_000  # attention weights per chunk, to fit in the CPU cache
MAX_FLOAT32_FIELDS = 24  # up to this count, CPU attention is faster in float32 than bfloat16
VECTOR_WIDTH = 8  # small matmuls are much faster if the field count is a multiple of this


class InteractingLayer(nn.Module):
    """A self-attention layer that computes ReLU(concat_h softmax(Q_h K_hᵀ) V_h + W_res e).

    The inner product is unscaled, as in the paper. Q_h K_hᵀ is e (W_Qᵀ W_K) eᵀ, and W_V can be
    applied after the attention. All heads then attend to the embeddings e in one matrix product.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.projections = nn.Linear(dim, 4 * dim, bias=False)  # Q, K, V and W_res, each by head

    def forward(self, vectors: Tensor, padding_mask: Tensor) -> Tensor:
        """Return self-attention outputs with the shape of `vectors`, (batch, fields, dim).

        `padding_mask` is -inf for a padded field, and 0 otherwise.
        """
        batch_size, field_count, embedding_dim = vectors.shape
        query_weights, key_weights, value_weights, residual_weights = self.projections.weight.view(
            4, HEAD_COUNT, -1, embedding_dim
        )
        projected_queries = (
            vectors @ (key_weights.mT @ query_weights).view(-1, embedding_dim).T
        ).view(batch_size, field_count * HEAD_COUNT, embedding_dim)
        attention_output = (
            torch.baddbmm(padding_mask, projected_queries, vectors.mT).softmax(-1) @ vectors
        )
        attended_values = (
            attention_output.view(batch_size, field_count, -1) @ torch.block_diag(*value_weights).T
        )
        return (
            attended_values + vectors @ residual_weights.view(embedding_dim, embedding_dim).T
        ).relu_()


class AutoInt(nn.Module):
    """The AutoInt+ architecture: logit = linear(self-attention layers(e)) + MLP(e)."""

    has_wide_part = False
    padding_mask: Tensor

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(InteractingLayer(dim) for _ in range(LAYER_COUNT))
        self.output = nn.Linear(field_count * dim, 1)
        self.mlp = MLP(field_count * dim)
        padding_mask = pad(
            torch.zeros(field_count), (0, -field_count % VECTOR_WIDTH), value=-torch.inf
        )
        self.register_buffer("padding_mask", padding_mask, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        chunk_size = max(4, CPU_CHUNK // vectors.shape[1] ** 2) if vectors.is_cpu else len(vectors)
        use_float32 = vectors.is_cpu and vectors.shape[1] <= MAX_FLOAT32_FIELDS
        with torch.autocast("cpu", enabled=False) if use_float32 else nullcontext():
            attention_logits = torch.cat(
                [self._apply_attention(chunk) for chunk in vectors.split(chunk_size)]
            )
        return attention_logits + self.mlp(vectors)

    def _apply_attention(self, vectors: Tensor) -> Tensor:
        field_count = vectors.shape[1]
        vectors = pad(vectors, (0, 0, 0, len(self.padding_mask) - field_count))
        for layer in self.layers:
            vectors = layer(vectors, self.padding_mask)
        return self.output(vectors[:, :field_count].flatten(1)).squeeze(1)
