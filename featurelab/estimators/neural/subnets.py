"""An additive network: one small MLP per feature set, evaluated in a batch."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from featurelab.explain.ranking import FieldIndices


class Subnets(nn.Module):
    """The network f(x) = bias + Σ_S f_S(x_S), in SIAN's mixed block-sparse representation.

    Each group of `block_size` subnets forms one block-diagonal matrix, and all blocks are evaluated
    in one batched product. `block_size=1` avoids multiplying by zeros, and is the fastest on a CPU.
    """

    columns: Tensor

    def __init__(
        self,
        feature_sets: Sequence[FieldIndices],
        feature_by_column: np.ndarray,
        hidden_widths: Sequence[int],
        output_count: int,
        block_size: int = 1,
    ) -> None:
        super().__init__()
        self.feature_sets, self.block_size = list(feature_sets), block_size
        input_columns = [
            np.flatnonzero(np.isin(feature_by_column, fields)) for fields in feature_sets
        ]
        padded_count = len(feature_sets) + -len(feature_sets) % block_size
        # Padding indices select a column of ones, whose weights are the first layer's biases.
        padded_column_indices = np.full(
            (padded_count, 1 + max(map(len, input_columns))), len(feature_by_column)
        )
        for padded_row, column_indices in zip(padded_column_indices, input_columns, strict=False):
            padded_row[: len(column_indices)] = column_indices
        self.register_buffer("columns", torch.tensor(padded_column_indices), persistent=False)
        first_weights = torch.empty(
            padded_count, hidden_widths[0], padded_column_indices.shape[1]
        ).uniform_(-1, 1)
        first_weights[..., :-1] *= torch.tensor(
            padded_column_indices[:, None, :-1] < len(feature_by_column)
        )
        hidden_weights = [
            torch.empty(padded_count, fan_out, fan_in).uniform_(-1, 1) * (6 / fan_in) ** 0.5
            for fan_in, fan_out in itertools.pairwise(hidden_widths)
        ]
        self.weights = nn.ParameterList(
            [
                first_weights,
                *hidden_weights,
                torch.zeros(padded_count, output_count, hidden_widths[-1]),
            ]
        )
        self.biases = nn.ParameterList(
            torch.zeros(padded_count, layer_width, 1) for layer_width in hidden_widths[1:]
        )
        self.bias = nn.Parameter(torch.zeros(output_count))

    def compute_subnet_outputs(self, x: Tensor) -> Tensor:
        """Return the (sets, outputs, batch) subnet outputs for the (batch, columns) input `x`."""
        block_count = len(self.columns) // self.block_size
        identity_matrix = torch.eye(self.block_size, device=x.device)
        activations = pad(x.T, (0, 0, 0, 1), value=1).index_select(0, self.columns.flatten())
        activations = activations.view(block_count, -1, len(x))
        for layer_index, layer_weights in enumerate(self.weights):
            if self.block_size > 1:
                block_diagonal = torch.einsum(
                    "gaoi,ab->gaobi", layer_weights.unflatten(0, (block_count, -1)), identity_matrix
                )
                layer_weights = block_diagonal.reshape(block_count, -1, activations.shape[1])
            activations = torch.bmm(
                layer_weights, activations.relu_() if layer_index else activations
            )
            if 0 < layer_index <= len(self.biases):
                activations += self.biases[layer_index - 1].view(block_count, -1, 1)
        return activations.view(len(self.columns), -1, len(x))[: len(self.feature_sets)]

    def forward(self, x: Tensor) -> Tensor:
        """Return the (batch, outputs) sum of the subnets for the (batch, columns) input `x`."""
        return (
            torch.cat([self.compute_subnet_outputs(chunk).sum(0).T for chunk in x.split(1024)])
            + self.bias
        )


def list_singletons(feature_count: int) -> list[FieldIndices]:
    return [(feature,) for feature in range(feature_count)]
