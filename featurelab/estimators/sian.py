"""The SIAN estimator: a sum of small networks, each on a subset of the features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch

from featurelab.errors import FeaturelabError
from featurelab.estimators.base import TableEstimator
from featurelab.estimators.neural.sian import InteractionSelector, fit_additive_network
from featurelab.estimators.neural.table import EncodedTable
from featurelab.estimators.screening import screen_features
from featurelab.explain.ranking import Ranking, rank_interactions
from featurelab.models.devices import resolve_device, use_seed

if TYPE_CHECKING:
    from featurelab.pictures import NotebookFigure

ROWS_PER_ROUND, ROUND_COUNT_RANGE = 170, (4, 30)
SMALL_TABLE_ROW_COUNT, SMALL_TABLE_BAG_COUNT = 10_000, 4


@dataclass(kw_only=True, eq=False, repr=False)
class SIAN(TableEstimator):
    """A sparse interaction additive network. With `max_order=1` it has only main effects."""

    encoder_options: ClassVar = {"spikes": True}
    max_order: int = 3
    selection: Literal["batchwise", "layerwise"] = "batchwise"
    batch: int = 4
    rounds: int | None = None  # None: validation selects the minimum, or a count by table length
    threshold: float = 0.2
    heredity: float = 0.3
    bags: int | None = None  # the number of averaged fits; by default 4 on a small table, else 1
    block: int = 1
    categorical: Sequence[Any] | None = None
    seed: int = 0
    device: str = "auto"

    def fit_table(self, table: EncodedTable) -> Ranking:
        if self.selection not in ("batchwise", "layerwise"):
            raise FeaturelabError(
                f"selection must be 'batchwise' or 'layerwise', got {self.selection!r}"
            )
        if min(self.max_order, self.batch, self.rounds or 1, self.bags or 1, self.block) < 1:
            raise FeaturelabError(
                "max_order, batch, rounds, bags and block must be at least 1, got "
                f"{self.max_order}, {self.batch}, {self.rounds}, {self.bags} and {self.block}"
            )
        round_count = self.rounds or int(np.clip(len(table) // ROWS_PER_ROUND, *ROUND_COUNT_RANGE))
        select_interactions = InteractionSelector(
            self.selection, self.max_order, self.batch, round_count, self.threshold, self.heredity
        )
        bag_count = self.bags or (
            SMALL_TABLE_BAG_COUNT if len(table) < SMALL_TABLE_ROW_COUNT else 1
        )
        self.features_ = screen_features(table.split_rows(self.seed)[0], self.seed)
        self._column_mask, device = (
            np.isin(table.feature_by_column, self.features_),
            resolve_device(self.device),
        )
        splits = [
            table.select_features(self.features_).split_rows(self.seed + bag_index)
            for bag_index in range(bag_count)
        ]
        with use_seed(self.seed, device):
            strengths = select_interactions(*splits[0], device)
            ranked_sets = sorted(strengths, key=lambda fields: -strengths[fields])
            candidate_counts = {
                len(ranked_sets),
                min(len(ranked_sets), self.batch * (self.rounds or ROUND_COUNT_RANGE[0])),
            }
            fits_by_count = {
                set_count: fit_additive_network(
                    *splits[0], ranked_sets[:set_count], self.block, device
                )
                for set_count in sorted(candidate_counts)
            }
            best_count = max(fits_by_count, key=lambda set_count: fits_by_count[set_count][1])
            selected_sets = ranked_sets[:best_count]
            network, validation_score = fits_by_count[best_count]
            other_networks = [
                fit_additive_network(*split, selected_sets, self.block, device)[0]
                for split in splits[1:]
            ]
        self.networks_ = [bag_network.cpu() for bag_network in (network, *other_networks)]
        ranking = rank_interactions(
            {fields: strengths[fields] for fields in selected_sets}
        ).rename_fields(self.features_.tolist())
        ranking.fit = validation_score
        return ranking

    def _predict_encoded(self, x: np.ndarray) -> np.ndarray:
        inputs = torch.tensor(x[:, self._column_mask])
        return np.mean([network(inputs).double().numpy() for network in self.networks_], 0)

    def _list_plottable_sets(self) -> list[tuple[Any, ...]]:
        """Return the feature names of each subnet that has one or two features."""
        feature_names = [self.encoder_.names[feature_index] for feature_index in self.features_]
        return [
            tuple(feature_names[index] for index in fields)
            for fields in self.networks_[0].feature_sets
            if len(fields) <= 2
        ]

    def shape(self, *fields: Any) -> tuple[list[np.ndarray], np.ndarray]:
        """Return a value grid for each of the one or two `fields`, and their effect on those grids.

        Main effects are not identifiable between subnets, so the effect is the full model's partial
        dependence, centred on each axis.
        """
        encoder = self.encoder_
        if len(fields) > 2 or set(fields) not in map(set, self._list_plottable_sets()):
            raise FeaturelabError(f"the model has no one- or two-feature subnet for {fields}")
        feature_indices = list(map(encoder.names.index, fields))
        grids = [encoder.feature_encoders[feature_index].grid for feature_index in feature_indices]
        background_rows = encoder.background
        x = np.tile(background_rows, (math.prod(map(len, grids)), 1, 1))
        for feature_index, grid_values in zip(
            feature_indices, np.meshgrid(*grids, indexing="ij"), strict=True
        ):
            x[:, :, encoder.feature_by_column == feature_index] = encoder.encode_feature(
                feature_index, grid_values.ravel()
            )[:, None]
        outputs = self._predict_encoded(x.reshape(-1, x.shape[2]))[:, -1] * self._target_scale
        effect = outputs.reshape(*map(len, grids), -1).mean(-1)
        for axis in range(len(fields)):
            effect = effect - effect.mean(axis, keepdims=True)
        return grids, effect

    def plot(self, count: int = 9) -> "NotebookFigure":
        """Plot the `count` strongest shape functions. For multiclass y, plot the last class."""
        from featurelab.pictures import plot_shape_functions

        feature_sets = self._list_plottable_sets()
        effects = {fields: self.shape(*fields) for fields in feature_sets}
        return plot_shape_functions(
            {
                fields: effects[fields]
                for fields in sorted(feature_sets, key=lambda fields: -effects[fields][1].std())[
                    :count
                ]
            }
        )
