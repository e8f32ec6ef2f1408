"""A LightGBM learner on the same integer codes as the networks."""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import lightgbm
import numpy as np

from featurelab.models.inputs import Checkpoint, Codes, Column, Examples, Problem, split_row_blocks
from featurelab.models.learner import Learner
from featurelab.spec.codes import FIRST, MASKED, UNSEEN

MAX_ROUNDS = 2000
EARLY_STOPPING_ROUNDS = 60
CURVE_INTERVAL = 10
# On macOS, torch and LightGBM bundle separate OpenMP runtimes, and a thread of the second crashes.
THREAD_PARAMETERS: dict[str, Any] = {"num_threads": 1} if sys.platform == "darwin" else {}
PARAMETERS = THREAD_PARAMETERS | {
    "learning_rate": 0.05,
    "num_leaves": 31,
    "feature_fraction": 0.5,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
# Categorical split parameters matter more than any other, and their optimum varies by dataset.
SETTINGS: dict[str, dict[str, float]] = {
    "one_value": {"max_cat_to_onehot": 1 << 30},
    "few_values": {
        "cat_smooth": 100,
        "cat_l2": 100,
        "min_data_per_group": 300,
        "max_cat_threshold": 8,
    },
    "many_values": {"cat_smooth": 5, "min_data_per_group": 20},
}


@dataclass(frozen=True)
class Trees:
    booster: lightgbm.Booster
    columns: list[Column]

    def predict_logits(self, codes: np.ndarray) -> np.ndarray:
        features = _build_features(codes, self.columns)
        return np.asarray(self.booster.predict(features, raw_score=True, **THREAD_PARAMETERS))


def _build_features(codes: np.ndarray, columns: list[Column]) -> np.ndarray:
    """Return LightGBM's feature matrix for `codes`, followed by list element indicators.

    `MASKED` becomes NaN, as does any code below `FIRST` in an ordered column.
    """
    min_codes = np.array([FIRST if column.ordered else MASKED + 1 for column in columns])
    features, element_indicators = (
        np.where(codes < min_codes, np.float32("nan"), codes.astype(np.float32)),
        [],
    )
    for column_index, column in enumerate(columns):
        if column.bags:
            features[codes[:, column_index] >= column.weighted_code_count, column_index] = UNSEEN
            element_indicators.append(column.bags.encode_multi_hot(codes[:, column_index]))
    return np.hstack([features, *element_indicators]) if element_indicators else features


class _StoredFeatures(lightgbm.Sequence):
    """The features of on-disk codes, with a cache of one batch.

    LightGBM reads the features twice in ascending order: first a sample, row by row, and then all
    rows in batches.
    """

    def __init__(self, codes: Codes, columns: list[Column]) -> None:
        self.codes, self.batch_size = codes, split_row_blocks(codes)[0].stop
        self.read_batch = lru_cache(1)(
            lambda start: _build_features(codes[start : start + self.batch_size], columns).astype(
                float
            )
        )

    def __len__(self) -> int:
        return self.codes.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            return self.read_batch(rows.start)
        return self.read_batch(rows - rows % self.batch_size)[rows % self.batch_size].copy()


def _build_dataset(
    examples: Examples, columns: list[Column], reference: Any = None
) -> lightgbm.Dataset:
    return lightgbm.Dataset(
        _build_features(examples.codes, columns)
        if isinstance(examples.codes, np.ndarray)
        else _StoredFeatures(examples.codes, columns),
        examples.labels,
        reference=reference,
        weight=examples.weights,
        init_score=examples.base,
        categorical_feature=[
            column_index for column_index, column in enumerate(columns) if not column.ordered
        ],
    )


class TreeLearner(Learner):
    def get_initial_setting(self, row_count: int) -> str:
        return next(iter(SETTINGS))

    def list_neighbours(self, setting: str, row_count: int) -> list[str]:
        return [setting_name for setting_name in SETTINGS if setting_name != setting]

    def fit(
        self, problem: Problem, setting: str, seed: int, device: str
    ) -> tuple[Trees, list[Checkpoint]]:
        columns = problem.columns
        train_set = _build_dataset(problem.train, columns)
        validation_set = _build_dataset(problem.valid, columns, train_set)
        monotone_constraints = [int(column.monotonic_increasing) for column in columns]
        monotone_constraints += [0] * (
            _build_features(problem.valid.codes[:1], columns).shape[1] - len(columns)
        )
        evaluation_history: dict[str, dict[str, list[float]]] = {}
        booster_parameters = {**problem.train.objective.lightgbm_parameters, **PARAMETERS}
        booster = lightgbm.train(
            booster_parameters
            | SETTINGS[setting]
            | {"seed": seed, "monotone_constraints": monotone_constraints},
            train_set,
            MAX_ROUNDS,
            valid_sets=[validation_set],
            callbacks=[
                lightgbm.early_stopping(
                    EARLY_STOPPING_ROUNDS, first_metric_only=True, verbose=False
                ),
                lightgbm.record_evaluation(evaluation_history),
            ],
        )
        metrics_by_step = enumerate(zip(*evaluation_history["valid_0"].values(), strict=True), 1)
        learning_curve = [
            Checkpoint(step, metric, loss) for step, (metric, loss) in metrics_by_step
        ]
        sampled_curve = [
            checkpoint
            for checkpoint in learning_curve
            if checkpoint.step % CURVE_INTERVAL == 0 or checkpoint.step == booster.best_iteration
        ]
        return Trees(booster, columns), sampled_curve
