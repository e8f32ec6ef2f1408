"""Interaction detection from X and y, without a source model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from featurelab.errors import FeaturelabError
from featurelab.estimators import lassos
from featurelab.estimators.encoding import TableEncoder, Target, Task
from featurelab.estimators.neural.cutoff import find_cutoff
from featurelab.estimators.neural.mlp_detectors import (
    rank_by_mixed_differences,
    rank_by_mlp_weights,
)
from featurelab.estimators.screening import screen_features
from featurelab.estimators.sian import SIAN
from featurelab.explain.ranking import Ranking
from featurelab.models.devices import resolve_device, use_seed

NEURAL_DETECTORS: dict[str, Callable[..., Ranking]] = {
    "nid": rank_by_mlp_weights,
    "differences": rank_by_mixed_differences,
}
ESTIMATORS: dict[str, Any] = {
    "sian": SIAN,
    "all_pairs_lasso": lassos.AllPairsLasso,
    "hierarchical_lasso": lassos.HierarchicalLasso,
    "reluctant_lasso": lassos.ReluctantLasso,
    "pliable_lasso": lassos.PliableLasso,
}


def find_interactions(
    X: Any,
    y: Any,
    method: str = "nid",
    *,
    max_order: int | None = 4,
    task: Task = "auto",
    categorical: Sequence[Any] = (),
    levels: int = 16,
    cutoff: bool = False,
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> Ranking:
    """Rank the interactions among the columns of `X`, an array or a pandas or Polars frame.

    `max_order=None` allows any order; the lassos detect only pairs. With `cutoff`, the ranking's
    `cutoff` is the number of top interactions that reduce the validation loss. `options` are passed
    to the detector of `method`.
    """
    if (detector := (NEURAL_DETECTORS | ESTIMATORS).get(method)) is None:
        raise FeaturelabError(
            f"method must be one of {[*NEURAL_DETECTORS, *ESTIMATORS]}, not {method!r}"
        )
    detector_parameters = inspect.signature(detector).parameters
    if unknown_options := set(options) - (set(detector_parameters) - {"train", "valid"}):
        raise FeaturelabError(f"{method} has no option {min(unknown_options)!r}")
    if max_order is not None and max_order < 2:
        raise FeaturelabError(f"max_order must be at least 2, got {max_order}")
    encoder = TableEncoder(categorical, levels, **getattr(detector, "encoder_options", {}))
    table, torch_device = encoder.fit(X, Target(y, task)), resolve_device(device)
    max_order = max_order or table.feature_count
    if method in NEURAL_DETECTORS:
        feature_indices = screen_features(table, seed)
        with use_seed(seed, torch_device):
            ranking = detector(
                *table.select_features(feature_indices).split_rows(seed),
                max_order,
                torch_device,
                **options,
            )
        ranking = ranking.rename_fields(feature_indices.tolist())
    else:
        common_options = {"max_order": max_order, "seed": seed, "device": device}
        model = ESTIMATORS[method](
            **{
                option_name: option_value
                for option_name, option_value in common_options.items()
                if option_name in detector_parameters
            },
            **options,
        )
        model.encoder_ = encoder
        ranking = model.fit_table(table)
    if cutoff:
        with use_seed(seed, torch_device):
            ranking.cutoff = find_cutoff(
                *table.split_rows(seed),
                [interaction.fields for interaction in ranking],
                torch_device,
            )
    return ranking.rename_fields(encoder.names)
