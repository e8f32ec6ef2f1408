"""Base classes of the scikit-learn estimators."""

from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from featurelab.estimators.encoding import TableEncoder, Target, Task
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.ranking import Ranking


class TableEstimator(BaseEstimator):
    """An estimator fitted to an `EncodedTable`. `fit` ranks its interactions in `interactions_`."""

    task: Task = "auto"
    encoder_options: ClassVar[dict[str, Any]] = {}
    categorical: Any

    def fit(self, X: Any, y: Any) -> Self:
        target = Target(y, self.task)
        self.encoder_ = TableEncoder(self._resolve_categorical_columns(X), **self.encoder_options)
        table = self.encoder_.fit(X, target)
        self.n_features_in_, self._target_mean, self._target_scale = (
            table.feature_count,
            target.mean,
            target.scale,
        )
        if all(isinstance(name, str) for name in self.encoder_.names):
            self.feature_names_in_ = np.array(self.encoder_.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if table.class_count:
            self.classes_ = target.classes
        self.interactions_ = self.fit_table(table).rename_fields(self.encoder_.names)
        return self

    def _resolve_categorical_columns(self, X: Any) -> list[Any]:
        """Return the columns selected by `categorical`: names, indices or a boolean mask."""
        selectors = np.ravel(np.array([] if self.categorical is None else self.categorical, object))
        if len(selectors) and all(isinstance(selector, bool | np.bool_) for selector in selectors):
            column_names = getattr(X, "column_names", getattr(X, "columns", range(len(selectors))))
            return list(compress(column_names, selectors))
        return selectors.tolist()

    def fit_table(self, table: EncodedTable) -> Ranking:
        raise NotImplementedError

    def _predict_encoded(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _predict_raw(self, X: Any) -> np.ndarray:
        """Return the predictions for `X` in the units of y, or the logits of a classifier."""
        check_is_fitted(self)
        encoded_x = self.encoder_.transform(X, type(self).__name__)
        outputs = self._predict_encoded(encoded_x) * self._target_scale + self._target_mean
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags


class Regressor(RegressorMixin, TableEstimator):
    task: Task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        return self._predict_raw(X)


class Classifier(ClassifierMixin, TableEstimator):
    task: Task = "classification"

    def decision_function(self, X: Any) -> np.ndarray:
        return self._predict_raw(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._predict_raw(X)
        return expit(np.c_[-logits, logits]) if logits.ndim == 1 else softmax(logits, 1)

    def predict(self, X: Any) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
