"""Screen the features of a wide table by comparing LightGBM split gains with shuffled columns."""

import lightgbm
import numpy as np

from featurelab.estimators.neural.table import EncodedTable
from featurelab.models.trees import THREAD_PARAMETERS

MAX_FEATURES = 40
MIN_FEATURES = 10
MAX_ROWS = 20_000


def screen_features(table: EncodedTable, seed: int) -> np.ndarray:
    """Return the sorted indices of `table`'s features whose gain exceeds every shuffled column's.

    This follows Boruta (Kursa and Rudnicki, 2010). With hundreds of uninformative features, a
    network overfits before it learns an interaction.
    """
    if table.feature_count <= MAX_FEATURES:
        return np.arange(table.feature_count)
    rng = np.random.default_rng(seed)
    table = table.select_rows(rng.permutation(len(table))[:MAX_ROWS])
    shuffled_columns = rng.permutation(table.x[:, rng.integers(table.x.shape[1], size=100)])
    objective = (
        "multiclass" if table.class_count > 2 else "binary" if table.class_count else "regression"
    )
    lightgbm_parameters = {
        "objective": objective,
        "num_class": table.output_count,
        "feature_fraction": 0.5,
    }
    lightgbm_parameters |= {"max_bin": 31, "learning_rate": 0.03, "seed": seed, "verbose": -1}
    booster = lightgbm.train(
        lightgbm_parameters | THREAD_PARAMETERS,
        lightgbm.Dataset(np.c_[table.x, shuffled_columns], table.y),
        100,
    )
    column_gains, shuffled_gains = np.split(booster.feature_importance("gain"), [table.x.shape[1]])
    feature_gains = np.bincount(table.feature_by_column, column_gains)
    selected_count = np.clip(
        np.count_nonzero(feature_gains > shuffled_gains.max()), MIN_FEATURES, MAX_FEATURES
    )
    return np.sort(np.argsort(-feature_gains, kind="stable")[:selected_count])
