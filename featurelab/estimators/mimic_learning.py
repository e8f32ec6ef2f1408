"""Mimic learning (Che et al., 2016): boosted trees fitted to another model's scores."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import lightgbm
import numpy as np
import pandas as pd

from featurelab.errors import FeaturelabError
from featurelab.estimators.columns import read_columns, select_representative_values
from featurelab.models.trees import THREAD_PARAMETERS

if TYPE_CHECKING:
    from featurelab.pictures import NotebookFigure

LIGHTGBM_PARAMETERS = {"objective": "regression", "num_leaves": 16, "cat_smooth": 1, "verbose": -1}
MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 500, 20
VALIDATION_FRACTION = 0.2
MIN_ROWS = 100
MAX_LEVELS = 250  # per categorical feature; less frequent levels are encoded as missing
BACKGROUND_ROWS = 200
MAX_LISTED_LEVELS = 4


class Mimic:
    """A LightGBM surrogate of a model's scores.

    `fidelity` is the surrogate's R² against the scores on held-out rows. `importances` maps each
    feature to its fraction of the total split gain, in descending order.
    """

    def __init__(self, columns: dict[Any, np.ndarray], scores: np.ndarray, seed: int) -> None:
        self._columns = columns
        self._levels = {
            name: pd.Index(select_representative_values(column_values, MAX_LEVELS))
            for name, column_values in columns.items()
            if column_values.dtype == object
        }
        x = np.column_stack(
            [self._encode_column(*named_column) for named_column in columns.items()]
        )
        permutation = np.random.default_rng(seed).permutation(len(x))
        valid_indices, train_indices = np.split(permutation, [round(VALIDATION_FRACTION * len(x))])
        categorical_indices = [index for index, name in enumerate(columns) if name in self._levels]
        train_set = lightgbm.Dataset(
            x[train_indices], scores[train_indices], categorical_feature=categorical_indices
        )
        self.booster = lightgbm.train(
            LIGHTGBM_PARAMETERS | THREAD_PARAMETERS | {"seed": seed},
            train_set,
            MAX_ROUNDS,
            [train_set.create_valid(x[valid_indices], scores[valid_indices])],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        self._valid_x, self._valid_scores = x[valid_indices], scores[valid_indices]
        mean_squared_error = np.mean(
            (self._predict_encoded(self._valid_x) - self._valid_scores) ** 2
        )
        self.fidelity = float(1 - mean_squared_error / self._valid_scores.var())
        split_gains = self.booster.feature_importance("gain")
        gain_fractions = zip(
            columns, (split_gains / (split_gains.sum() or 1)).tolist(), strict=True
        )
        self.importances = dict(sorted(gain_fractions, key=lambda item: -item[1]))

    def compute_partial_dependence(self, name: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return a value grid for the feature `name`, and the mean prediction at each value."""
        grid_values = select_representative_values(self._columns[name])
        x = np.tile(self._valid_x[:BACKGROUND_ROWS], (len(grid_values), 1, 1))
        x[:, :, list(self._columns).index(name)] = self._encode_column(name, grid_values)[:, None]
        return grid_values, self._predict_encoded(x.reshape(-1, x.shape[2])).reshape(
            len(grid_values), -1
        ).mean(1)

    def plot(self, count: int = 6) -> "NotebookFigure":
        """Plot the partial dependence of the `count` most important features."""
        from featurelab.pictures import plot_shape_functions

        curves = {
            name: self.compute_partial_dependence(name) for name in list(self.importances)[:count]
        }
        return plot_shape_functions(
            {(name,): ([grid], curve) for name, (grid, curve) in curves.items()}
        )

    def best_tree(self) -> str:
        """Return the tree that explains the most held-out score variance, as indented rules.

        Each leaf is labelled with the mean score of its held-out rows.
        """
        leaf_indices = (
            self._predict_encoded(self._valid_x, pred_leaf=True).reshape(len(self._valid_x), -1).T
        )
        validation_scores = pd.Series(self._valid_scores)
        best_tree_index = np.argmax(
            [
                validation_scores.groupby(tree_leaves).transform("mean").var()
                for tree_leaves in leaf_indices
            ]
        )
        leaf_statistics = validation_scores.groupby(leaf_indices[best_tree_index]).agg(
            ["mean", "size"]
        )

        def format_subtree(node: dict[str, Any]) -> list[str]:
            lines = []
            for rule, child_key in zip(
                self._format_split_conditions(node), ("left_child", "right_child"), strict=True
            ):
                if "split_feature" in node[child_key]:
                    lines += [rule, *("    " + line for line in format_subtree(node[child_key]))]
                elif (leaf_index := node[child_key]["leaf_index"]) in leaf_statistics.index:
                    mean_score, row_count = leaf_statistics.loc[leaf_index]
                    lines.append(
                        f"{rule}: {mean_score:.3g} "
                        f"({row_count / len(validation_scores):.0%} of rows)"
                    )
            return lines

        root_node = self.booster.dump_model()["tree_info"][best_tree_index]["tree_structure"]
        return (
            "\n".join(format_subtree(root_node))
            if "split_feature" in root_node
            else "The trees have no splits."
        )

    def _format_split_conditions(self, node: dict[str, Any]) -> tuple[str, str]:
        """Return the conditions of the left and right branches of `node`."""
        feature_name, threshold = list(self._columns)[node["split_feature"]], node["threshold"]
        if feature_name not in self._levels:
            return f"{feature_name} ≤ {threshold:.4g}", f"{feature_name} > {threshold:.4g}"
        left_levels = [
            self._levels[feature_name][int(code)] or "(missing)" for code in threshold.split("||")
        ]
        suffix = (
            f" and {len(left_levels) - MAX_LISTED_LEVELS} more"
            if len(left_levels) > MAX_LISTED_LEVELS
            else ""
        )
        return (
            f"{feature_name} is {', '.join(left_levels[:MAX_LISTED_LEVELS])}{suffix}",
            f"{feature_name} is any other value",
        )

    def _encode_column(self, name: Any, values: np.ndarray) -> np.ndarray:
        if name not in self._levels:
            return values
        codes = self._levels[name].get_indexer(values)
        return np.where(codes < 0, np.nan, codes)

    def _predict_encoded(self, x: np.ndarray, **options: Any) -> np.ndarray:
        return np.asarray(self.booster.predict(x, **options))


def mimic(
    predict: Callable[[Any], Any], X: Any, *, categorical: Sequence[Any] = (), seed: int = 0
) -> Mimic:
    """Fit a LightGBM surrogate to `predict(X)`, which must return one score per row."""
    columns, scores = read_columns(X, categorical), np.asarray(predict(X), float).squeeze()
    if scores.shape != (len(X),) or len(X) < MIN_ROWS:
        raise FeaturelabError(
            f"X must have at least {MIN_ROWS} rows, and predict(X) must return one score per row; "
            f"got {len(X)} rows and scores of shape {scores.shape}"
        )
    if not np.isfinite(scores).all() or np.ptp(scores) == 0:
        raise FeaturelabError(
            "predict(X) must return finite, non-constant scores; "
            f"got the range [{scores.min()}, {scores.max()}]"
        )
    return Mimic(columns, scores, seed)
