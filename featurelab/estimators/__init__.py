"""Interaction detectors fitted to X and y: NID, SIAN, the lassos and mimic learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featurelab.estimators.public import *  # noqa: F403

__all__ = [
    method + task
    for method in ("SIAN", "AllPairsLasso", "HierarchicalLasso", "ReluctantLasso", "PliableLasso")
    for task in ("Regressor", "Classifier")
]


def __getattr__(name: str) -> Any:
    """Import the estimator `name` lazily, so that neural detectors do not require scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.public"), name)
