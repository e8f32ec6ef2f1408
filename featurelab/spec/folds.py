"""Map the output columns of a fold lookup to the folds that they exclude."""

import numpy as np

from featurelab.spec.scalars import ALL_FOLDS, FOLDS

__all__ = ["ALL_FOLDS", "FOLDS", "get_excluded_folds"]


def get_excluded_folds(output_columns: np.ndarray) -> np.ndarray:
    """Return the fold that each index in `output_columns` excludes from the refresh rows.

    This mapping applies to folds that are assigned by group.
    """
    return np.where(output_columns == ALL_FOLDS, ALL_FOLDS, output_columns % FOLDS)
