"""MLP-Cutoff (Tsang, Cheng and Liu, 2018): selection of the number of ranked interactions."""

import torch
from torch import Tensor

from featurelab.estimators.neural.fitting import (
    TrainingSchedule,
    compute_row_losses,
    to_tensors,
    train_with_early_stopping,
)
from featurelab.estimators.neural.subnets import Subnets, list_singletons
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.ranking import FieldIndices

HIDDEN_WIDTHS = (24, 12)
SCHEDULE = TrainingSchedule(epochs=60, step_range=(1000, 2000), learning_rate=1e-2)
MAX_INTERACTIONS = 20
NEGLIGIBLE_FRACTION = 0.02  # of the loss reduction from all the interactions


class _NestedSubnets(Subnets):
    """An additive network in which each training row uses only the top k interactions.

    k varies by row, so one fit covers every k.
    """

    def __init__(self, table: EncodedTable, ranked_sets: list[FieldIndices]) -> None:
        super().__init__(
            list_singletons(table.feature_count) + ranked_sets,
            table.feature_by_column,
            HIDDEN_WIDTHS,
            table.output_count,
        )
        self.main_effect_count = table.feature_count

    def compute_cumulative_outputs(self, x: Tensor) -> Tensor:
        """Return the outputs on `x` with the top k interactions, for every k.

        The result has shape (interactions + 1, batch, outputs).
        """
        return self.compute_subnet_outputs(x).cumsum(0)[self.main_effect_count - 1 :].mT + self.bias

    def forward(self, x: Tensor) -> Tensor:
        cumulative_outputs, row_indices = (
            self.compute_cumulative_outputs(x),
            torch.arange(len(x), device=x.device),
        )
        return cumulative_outputs[row_indices % len(cumulative_outputs), row_indices]


def find_cutoff(
    train: EncodedTable, valid: EncodedTable, ranked_sets: list[FieldIndices], device: torch.device
) -> int:
    """Return how many of the top `ranked_sets` to retain, based on the loss on `valid`.

    The result is the minimum count whose loss is not significantly above the lowest loss of any
    count.
    """
    network = _NestedSubnets(train, ranked_sets[:MAX_INTERACTIONS]).to(device)
    train_with_early_stopping(network, train, valid, SCHEDULE)
    x, y = to_tensors(valid, device)
    row_losses = torch.stack(
        [
            compute_row_losses(outputs, y, valid.class_count)
            for outputs in network.compute_cumulative_outputs(x)
        ]
    )
    excess_losses = row_losses - row_losses[row_losses.mean(1).argmin()]
    tolerance = (2 * excess_losses.std(1) / len(y) ** 0.5).clamp(
        min=NEGLIGIBLE_FRACTION * excess_losses[0].mean()
    )
    return int((excess_losses.mean(1) <= tolerance).nonzero()[0])
