"""SIAN (Enouen and Liu, 2022): interaction selection by a masked network, and an additive fit."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from featurelab.estimators.neural.fitting import (
    TrainingSchedule,
    build_mlp,
    train_with_early_stopping,
)
from featurelab.estimators.neural.mlp_detectors import MixedDifferenceEstimator
from featurelab.estimators.neural.subnets import Subnets, list_singletons
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.beam_search import extend_field_sets
from featurelab.explain.ranking import FieldIndices

REFERENCE_HIDDEN_WIDTHS = (128, 64, 32)
REFERENCE_SCHEDULE = TrainingSchedule(
    epochs=100, step_range=(1500, 2500), learning_rate=1e-2, weight_decay=0.1
)
SUBNET_HIDDEN_WIDTHS = (24, 16, 8)
SCHEDULE = TrainingSchedule(epochs=60, step_range=(800, 2500), learning_rate=1e-2, weight_decay=0.1)
ROW_PAIR_COUNT = 200
MAX_EXHAUSTIVE_TRIPLES = 1500  # all triples are scored up to this count, which detects pure XORs


class _MaskedNetwork(nn.Module):
    """A network that takes masked inputs and the mask, and learns E[y | any feature subset]."""

    feature_by_column: Tensor

    def __init__(self, table: EncodedTable) -> None:
        super().__init__()
        self.feature_count = table.feature_count
        self.register_buffer(
            "feature_by_column", torch.tensor(table.feature_by_column), persistent=False
        )
        layer_widths = [
            table.x.shape[1] + self.feature_count,
            *REFERENCE_HIDDEN_WIDTHS,
            table.output_count,
        ]
        self.mlp = build_mlp(layer_widths, nn.ReLU)

    def predict_masked(self, x: Tensor, masks: Tensor) -> Tensor:
        return self.mlp(
            torch.cat([x * masks.index_select(1, self.feature_by_column), masks - 0.5], 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the (batch, outputs) predictions for `x` under random feature masks.

        Training samples the keep probability per batch. Evaluation uses 0.5 and a fixed seed.
        """
        mask_shape = (len(x), self.feature_count)
        if self.training:
            masks = torch.rand(mask_shape, device=x.device) < torch.rand((), device=x.device)
        else:
            masks = (
                torch.rand(mask_shape, generator=torch.Generator().manual_seed(0)).to(x.device)
                < 0.5
            )
        return self.predict_masked(x, masks.float())


def _fit_strength_function(
    train: EncodedTable, valid: EncodedTable, device: torch.device
) -> Callable[[FieldIndices], float]:
    """Train a masked network on `train`, and return a function from feature set to strength.

    The strength is the mixed difference with only that set unmasked. Differences between masks
    would be cheaper, but report two correlated features as an interaction.
    """
    network = _MaskedNetwork(train).to(device)
    train_with_early_stopping(network, train, valid, REFERENCE_SCHEDULE)
    difference_estimator = MixedDifferenceEstimator(train, ROW_PAIR_COUNT, device)

    @cache
    def compute_strength(fields: FieldIndices) -> float:
        mask = torch.zeros(1, train.feature_count, device=device)
        mask[:, list(fields)] = 1
        return difference_estimator(
            lambda x: network.predict_masked(x, mask.expand(len(x), -1)), fields
        )

    return compute_strength


@dataclass(frozen=True)
class InteractionSelector:
    method: Literal["batchwise", "layerwise"]
    max_order: int
    sets_per_round: int  # batchwise: sets selected per round
    round_count: int
    threshold: float  # layerwise: a fraction of the maximum strength of a pair or triple
    heredity: float  # the fraction of a set's subsets that must already be selected

    def __call__(
        self, train: EncodedTable, valid: EncodedTable, device: torch.device
    ) -> dict[FieldIndices, float]:
        """Return the strength of each feature set selected on `train`, keyed by field indices."""
        if self.max_order < 2:
            return {}
        compute_strength, feature_count = (
            _fit_strength_function(train, valid, device),
            train.feature_count,
        )
        selected_strengths: dict[FieldIndices, float] = {}
        if self.method == "batchwise":
            for _ in range(self.round_count):
                interaction_orders = range(2, self.max_order + 1)
                candidate_sets = [
                    fields
                    for order in interaction_orders
                    for fields in self._list_candidates(selected_strengths, order, feature_count)
                ]
                selected_strengths |= {
                    fields: compute_strength(fields)
                    for fields in sorted(candidate_sets, key=compute_strength)[
                        -self.sets_per_round :
                    ]
                }
            return selected_strengths
        initial_candidates = [
            fields
            for order in (2, 3)[: self.max_order - 1]
            for fields in self._list_candidates({}, order, feature_count)
        ]
        min_strength = self.threshold * max(map(compute_strength, initial_candidates))
        for order in range(2, self.max_order + 1):
            candidate_sets = sorted(
                self._list_candidates(selected_strengths, order, feature_count),
                key=compute_strength,
            )
            selected_strengths |= {
                fields: compute_strength(fields)
                for fields in candidate_sets[-self.sets_per_round * self.round_count :]
                if compute_strength(fields) > min_strength
            }
        return selected_strengths

    def _list_candidates(
        self, selected_strengths: dict[FieldIndices, float], order: int, feature_count: int
    ) -> list[FieldIndices]:
        if order == 2 or (order == 3 and math.comb(feature_count, order) <= MAX_EXHAUSTIVE_TRIPLES):
            return [
                fields
                for fields in itertools.combinations(range(feature_count), order)
                if fields not in selected_strengths
            ]
        parent_sets = [fields for fields in selected_strengths if len(fields) == order - 1]
        supersets = extend_field_sets(parent_sets, range(feature_count))
        return [
            fields
            for fields in sorted(supersets - set(selected_strengths))
            if np.mean(
                [
                    subset in selected_strengths
                    for subset in itertools.combinations(fields, order - 1)
                ]
            )
            >= min(self.heredity, 1)
        ]


def fit_additive_network(
    train: EncodedTable,
    valid: EncodedTable,
    interactions: list[FieldIndices],
    block_size: int,
    device: torch.device,
) -> tuple[Subnets, float]:
    """Return a network fitted to `train`, and its R² on `valid`.

    The network has one subnet per feature and one per set in `interactions`.
    """
    feature_sets = list_singletons(train.feature_count) + interactions
    network = Subnets(
        feature_sets, train.feature_by_column, SUBNET_HIDDEN_WIDTHS, train.output_count, block_size
    ).to(device)
    return network, train_with_early_stopping(network, train, valid, SCHEDULE)
