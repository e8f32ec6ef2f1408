"""A single embedding table for the codes of all columns."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from featurelab.models.inputs import BASIS_SIZE, Column, build_smooth_basis

MAX_DENSE_CODES = 1024  # codes are sorted by frequency; a higher one averages < 1 row per batch
MAX_DENSE_VALUES = 2_000_000  # up to this size, a dense update is faster


class Embedding(nn.Module):
    """An embedding with one vector per code, plus a smooth function of the bin if ordered.

    With `sparse`, a large table stores its rare codes in `rare`, whose gradient is sparse.
    """

    dense_code_counts: Tensor
    offsets: Tensor
    rare_offsets: Tensor
    ordered_rows: Tensor
    basis: Tensor

    def __init__(
        self, columns: list[Column], dim: int, init_std: float = 1e-4, sparse: bool = False
    ) -> None:
        super().__init__()
        column_sizes = np.array([column.size for column in columns], np.int64)
        is_ordered = np.array([column.ordered for column in columns], bool)
        is_dense = is_ordered | (not sparse or column_sizes.sum() * dim <= MAX_DENSE_VALUES)
        self.table_sizes = np.where(is_dense, column_sizes, column_sizes.clip(max=MAX_DENSE_CODES))
        self.rare_sizes = column_sizes - self.table_sizes
        # `init_std=0` consumes no random numbers, so arms with different wide columns share draws.
        table_shape = int(self.table_sizes.sum()), dim
        self.table = nn.Parameter(
            init_std * torch.randn(table_shape) if init_std else torch.zeros(table_shape)
        )
        self.rare = nn.Parameter(torch.zeros(self.rare_sizes.sum(), dim))
        self.smooth = nn.Parameter(torch.zeros(is_ordered.sum(), BASIS_SIZE, dim))

        column_offsets = np.cumsum(self.table_sizes) - self.table_sizes
        basis = np.zeros(
            (is_ordered.sum(), column_sizes[is_ordered].max(initial=0), BASIS_SIZE), "f"
        )
        for ordered_index, column_index in enumerate(np.flatnonzero(is_ordered)):
            basis[ordered_index, : column_sizes[column_index]] = build_smooth_basis(
                columns[column_index]
            )
        bin_indices = (
            np.arange(basis.shape[1]) % column_sizes[is_ordered, None]
        )  # padded basis rows are 0
        for buffer_name, buffer_values in {
            "dense_code_counts": self.table_sizes,
            "offsets": column_offsets,
            "rare_offsets": np.cumsum(self.rare_sizes) - column_sizes,
            "ordered_rows": (column_offsets[is_ordered, None] + bin_indices).ravel(),
            "basis": basis,
        }.items():
            self.register_buffer(buffer_name, torch.tensor(buffer_values), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Return (batch, columns, dim) embeddings for (batch, columns) `codes`.

        In evaluation mode, `MASKED` maps to the zero vector.
        """
        embedding_table = self.table.index_add(
            0, self.ordered_rows, (self.basis @ self.smooth).flatten(0, 1)
        )
        row_indices = (codes + self.offsets).flatten()
        if len(self.rare):
            rare_indices, rare_rows = self.find_rare_codes(codes)
            row_indices[rare_indices] = torch.arange(
                len(embedding_table),
                len(embedding_table) + len(rare_indices),
                device=rare_indices.device,
            )
            embedding_table = torch.cat(
                [embedding_table, embedding(rare_rows, self.rare, sparse=True)]
            )
        if not self.training:
            row_indices.masked_fill_(codes.flatten() < 0, len(embedding_table))
            embedding_table = torch.cat(
                [embedding_table, embedding_table.new_zeros(1, embedding_table.shape[1])]
            )
        # On CPU, index_select's backward is several times faster than embedding's.
        return embedding_table.index_select(0, row_indices).unflatten(0, codes.shape)

    def find_rare_codes(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat indices of the rare codes in `codes`, and their row indices in `rare`."""
        rare_indices = (codes >= self.dense_code_counts).flatten().nonzero().squeeze(1)
        return rare_indices, (codes + self.rare_offsets).flatten().index_select(0, rare_indices)
