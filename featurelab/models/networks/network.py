"""A complete network: the embedding table, a wide part, and one of the five architectures."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from featurelab.catalog import LEARNERS
from featurelab.models.devices import has_bfloat16
from featurelab.models.inputs import Column
from featurelab.models.networks.embedding import Embedding
from featurelab.models.networks.list_embedding import ListEmbedding

EMBEDDING_DIM = 16
SCORING_ROWS = {"cpu": 2048, "cuda": 32_768}


class Network(nn.Module):
    """A network that maps codes to logits.

    DCN and AutoInt have a wide component only for wide-only columns.
    """

    embedded_columns: Tensor
    wide_columns: Tensor

    def __init__(
        self, name: str, columns: list[Column], init_std: float = 1e-4, sparse: bool = False
    ) -> None:
        super().__init__()
        body_class = LEARNERS[name].load_class()
        self.list_code_counts = {
            column_index: column.weighted_code_count
            for column_index, column in enumerate(columns)
            if column.bags
        }
        self.list_embeddings = nn.ModuleList(
            ListEmbedding(column.bags, EMBEDDING_DIM, init_std) for column in columns if column.bags
        )
        self.has_wide_part = body_class.has_wide_part
        columns = [replace(column, size=column.weighted_code_count) for column in columns]
        embedded_indices = [
            column_index for column_index, column in enumerate(columns) if not column.wide_only
        ]
        wide_indices = [
            column_index
            for column_index, column in enumerate(columns)
            if column.wide_only or body_class.has_wide_part
        ]
        self.register_buffer("embedded_columns", torch.tensor(embedded_indices), persistent=False)
        self.register_buffer(
            "wide_columns", torch.tensor(wide_indices, dtype=torch.long), persistent=False
        )
        self.embedding = Embedding(
            [columns[column_index] for column_index in embedded_indices],
            EMBEDDING_DIM,
            init_std,
            sparse,
        )
        self.wide = Embedding(
            [columns[column_index] for column_index in wide_indices], 1, 0, sparse
        )
        self.body = body_class(len(embedded_indices), EMBEDDING_DIM)
        self.bias = nn.Parameter(torch.zeros(()))
        self.uses_bfloat16_inference = (
            False  # if set, inference uses bfloat16, enough for a learning curve
        )

    def forward(self, codes: Tensor) -> Tensor:
        """Return (batch,) logits for (batch, columns) `codes`.

        The logits are float32, since MADEX computes differences between them.
        """
        input_codes, codes = codes, self.mask_rare_lists(codes)
        field_vectors = self.embedding(codes.index_select(1, self.embedded_columns))
        wide_logits = self.wide(codes.index_select(1, self.wide_columns)).sum((1, 2))
        for column_index, list_embedding in zip(
            self.list_code_counts, self.list_embeddings, strict=True
        ):
            pooled_vectors, element_logits = list_embedding(input_codes[:, column_index])
            # Only spec columns, which come last, lack an embedding, so `column_index` is valid.
            field_vectors[:, column_index] += pooled_vectors
            if self.has_wide_part:
                wide_logits = wide_logits + element_logits
        with (
            torch.autocast(codes.device.type, torch.bfloat16, cache_enabled=False)
            if (self.training or self.uses_bfloat16_inference) and has_bfloat16(codes.device)
            else nullcontext()
        ):
            deep_logits = self.body(field_vectors)
        return deep_logits.to(wide_logits.dtype) + wide_logits + self.bias

    def mask_rare_lists(self, codes: Tensor) -> Tensor:
        """Return `codes` with rare lists set to 0, so only their element embeddings are used."""
        codes = codes.clone() if self.list_code_counts else codes
        for column_index, code_count in self.list_code_counts.items():
            codes[:, column_index] *= codes[:, column_index] < code_count
        return codes

    @torch.no_grad()
    def predict_on_device(self, codes: Tensor) -> Tensor:
        self.eval()
        batches = codes.split(SCORING_ROWS[codes.device.type])
        return torch.cat([self(batch.long()) for batch in batches])

    def predict_logits(self, codes: np.ndarray) -> np.ndarray:
        return self.predict_on_device(torch.tensor(codes, device=self.bias.device)).cpu().numpy()
