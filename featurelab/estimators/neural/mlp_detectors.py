"""Detectors that fit an MLP and rank interactions by its weights or its mixed differences."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from featurelab.estimators.neural.fitting import (
    TrainingSchedule,
    build_mlp,
    train_with_early_stopping,
)
from featurelab.estimators.neural.subnets import Subnets, list_singletons
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.beam_search import run_beam_search
from featurelab.explain.differences import enumerate_corners
from featurelab.explain.nid import compute_pairwise_nid, rank_by_nid
from featurelab.explain.ranking import Ranking, rank_interactions

NID_HIDDEN_WIDTHS, MAIN_EFFECT_HIDDEN_WIDTHS = (140, 100, 60, 20), (10, 10, 10)
NID_SCHEDULES = {  # by main_effects; MLP-M detects fewer pairs with Adam than with SOAP
    False: TrainingSchedule(epochs=100, step_range=(1200, 3000), learning_rate=1e-2),
    True: TrainingSchedule(epochs=40, step_range=(600, 2000), learning_rate=1e-2, use_soap=True),
}
NID_L1 = 2e-5
SMOOTH_HIDDEN_WIDTHS = (64, 64, 32)
SMOOTH_SCHEDULE = TrainingSchedule(
    epochs=60, step_range=(1000, 5000), learning_rate=1e-2, weight_decay=0.01, use_soap=True
)
ROW_PAIR_COUNT = 400
MAX_DIFFERENCE_ORDER = 8  # each order doubles the number of evaluations


class _NidNetwork(nn.Module):
    """An MLP with one additional subnet per feature (MLP-M) if `main_effects` is true."""

    def __init__(self, table: EncodedTable, main_effects: bool) -> None:
        super().__init__()
        self.mlp = build_mlp([table.x.shape[1], *NID_HIDDEN_WIDTHS, table.output_count], nn.ReLU)
        subnets = Subnets(
            list_singletons(table.feature_count),
            table.feature_by_column,
            MAIN_EFFECT_HIDDEN_WIDTHS,
            table.output_count,
        )
        self.main_effect_subnets = subnets if main_effects else None

    def forward(self, x: Tensor) -> Tensor:
        return (
            self.mlp(x)
            if self.main_effect_subnets is None
            else self.mlp(x) + self.main_effect_subnets(x)
        )


def rank_by_mlp_weights(
    train: EncodedTable,
    valid: EncodedTable,
    max_order: int,
    device: torch.device,
    main_effects: bool | None = None,
) -> Ranking:
    """Return the NID ranking of a network trained on `train`.

    With `main_effects=None`, the units of an MLP and an MLP-M are pooled, because each fails to
    detect different pairs.
    """
    feature_weights, unit_influences, validation_scores = [], [], []
    for has_main_effects in (False, True) if main_effects is None else (main_effects,):
        network = _NidNetwork(train, has_main_effects).to(device)
        layer_weights = [layer.weight for layer in network.mlp if isinstance(layer, nn.Linear)]
        l1_penalties = [(weight_matrix, NID_L1) for weight_matrix in layer_weights]
        validation_scores.append(
            train_with_early_stopping(
                network, train, valid, NID_SCHEDULES[has_main_effects], l1_penalties
            )
        )
        first_layer, *later_layers = (
            weight_matrix.abs().cpu().double().numpy() for weight_matrix in layer_weights
        )
        # A feature's weight is the standard deviation that its columns contribute to a unit.
        feature_weights.append(
            np.sqrt(
                first_layer**2
                * train.x.var(0)
                @ np.eye(train.feature_count)[train.feature_by_column]
            )
        )
        influence = np.linalg.multi_dot(later_layers[::-1]).sum(0)
        total_strength = sum(compute_pairwise_nid(feature_weights[-1], influence).values())
        unit_influences.append(influence / (total_strength or 1))  # weights both networks equally
    weights, influence = np.vstack(feature_weights), np.concatenate(unit_influences)
    pair_ranking = rank_interactions(compute_pairwise_nid(weights, influence))
    ranking = pair_ranking if max_order == 2 else rank_by_nid(weights, influence, max_order)
    ranking.pairs, ranking.fit = pair_ranking.pairs, float(np.mean(validation_scores))
    return ranking


def rank_by_mixed_differences(
    train: EncodedTable, valid: EncodedTable, max_order: int, device: torch.device
) -> Ranking:
    """Return the ranking by the mixed differences of a smooth MLP trained on `train`."""
    network = build_mlp([train.x.shape[1], *SMOOTH_HIDDEN_WIDTHS, train.output_count], nn.SiLU).to(
        device
    )
    validation_score = train_with_early_stopping(network, train, valid, SMOOTH_SCHEDULE)
    difference_estimator = MixedDifferenceEstimator(train, ROW_PAIR_COUNT, device)
    ranking = run_beam_search(
        lambda feature_sets: np.array(
            [difference_estimator(network, feature_set) for feature_set in feature_sets]
        ),
        train.feature_count,
        min(max_order, MAX_DIFFERENCE_ORDER),
    )
    ranking.fit = validation_score
    return ranking


class MixedDifferenceEstimator:
    """An estimator of a feature set's mean absolute mixed difference over random row pairs."""

    def __init__(self, table: EncodedTable, pair_count: int, device: torch.device) -> None:
        self.table = table
        row_pairs = table.x[torch.randint(len(table), (2, pair_count)).numpy()]
        self.target_rows, self.baseline_rows = torch.tensor(row_pairs, device=device)

    def __call__(self, model: Callable[[Tensor], Tensor], fields: Sequence[int]) -> float:
        masks = np.ones((2 ** len(fields), self.table.feature_count), bool)
        masks[:, list(fields)], signs = enumerate_corners(len(fields))
        column_masks = torch.tensor(
            masks[:, None, self.table.feature_by_column], device=self.target_rows.device
        )
        outputs = model(
            torch.where(column_masks, self.target_rows, self.baseline_rows).flatten(0, 1)
        )
        if self.table.class_count > 2:  # softmax is invariant to a common offset
            outputs = outputs - outputs.mean(1, keepdim=True)
        mixed_differences = outputs.new_tensor(signs) @ outputs.view(len(signs), -1)
        # Without the divisor, the errors of the 2ᵏ terms would inflate high-order strengths.
        return mixed_differences.abs().mean().item() / 2 ** (len(fields) / 2 - 1)
