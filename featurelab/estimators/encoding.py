"""Encoding of X and y as an `EncodedTable`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d

from featurelab.data.sampling import sample_row_indices
from featurelab.errors import FeaturelabError
from featurelab.estimators.columns import read_columns, select_representative_values
from featurelab.estimators.neural.table import EncodedTable

Task = Literal["auto", "regression", "classification"]
MIN_ROWS = 10
BACKGROUND_ROWS = 32  # the sample over which a shape function averages the other features
MAX_CLASSES = 100
MAX_AUTO_CLASSES = 10  # integers with more distinct values mean regression, unless they are 0..n
HEAVY_TAIL_Z_SCORE = 4.0  # standard deviations from the mean
TREND_BINS = 16
MIN_SPIKE_Z_SCORE = 6.0


class Target:
    """The validated `y`: class indices, or standardised values for a regression."""

    def __init__(self, y: Any, task: Task) -> None:
        if y is None:
            raise FeaturelabError("a fit requires y to be passed, but the target y is None")
        target_values = np.asarray(y)
        if target_values.shape[1:] == (1,):
            target_values = column_or_1d(target_values, warn=True)
        if target_values.ndim != 1 or pd.isna(target_values).any():
            raise FeaturelabError(
                f"y must be one column with no missing values; "
                f"got shape {target_values.shape} with "
                f"{np.sum(pd.isna(target_values))} missing values"
            )
        if target_values.dtype.kind == "c":
            raise FeaturelabError(f"Complex data not supported: y has dtype {target_values.dtype}")
        if task == "regression" and target_values.dtype == object:
            target_values = np.array(target_values.tolist())
        distinct_values, class_indices = np.unique(target_values, return_inverse=True)
        if len(distinct_values) < 2:
            raise FeaturelabError(
                f"y must have at least 2 distinct values, "
                f"got {len(distinct_values)} (one class or none)"
            )
        if (
            task == "classification"
            and len(distinct_values) > 2
            and type_of_target(target_values) == "continuous"
        ):
            raise FeaturelabError(
                f"y is continuous, with {len(distinct_values):,} distinct values, but "
                "task='classification'; use a regressor"
            )
        if task == "auto":
            is_index_range = len(distinct_values) <= 30 and np.array_equal(
                distinct_values, np.arange(len(distinct_values))
            )
            has_few_levels = len(distinct_values) <= MAX_AUTO_CLASSES or is_index_range
            is_class_label = target_values.dtype.kind not in "iuf" or (
                target_values.dtype.kind != "f" and has_few_levels
            )
            task = "classification" if is_class_label or len(distinct_values) == 2 else "regression"
        self.classes = distinct_values if task == "classification" else distinct_values[:0]
        if len(self.classes) > MAX_CLASSES:
            raise FeaturelabError(
                f"y must have at most {MAX_CLASSES} classes, got {len(distinct_values):,}"
            )
        if len(self.classes):
            self.mean, self.scale, self.y = 0.0, 1.0, class_indices
            return
        if target_values.dtype.kind not in "iufb" or not np.isfinite(target_values).all():
            raise FeaturelabError(
                f"y must contain only finite numbers for a regression; "
                f"got dtype {target_values.dtype}"
            )
        self.mean, self.scale = target_values.mean(dtype=float), target_values.std(dtype=float)
        self.y = (target_values - self.mean) / self.scale

    @property
    def numeric_values(self) -> np.ndarray:
        """The target as one numeric column: the majority-class indicator for classification."""
        return 1.0 * (self.y == np.bincount(self.y).argmax()) if len(self.classes) else self.y


class _TargetMeanEncoder:
    """An encoder that maps each value to its smoothed mean of `y`.

    Training rows are encoded with out-of-fold means.
    """

    def __init__(self, values: np.ndarray, y: np.ndarray, output_std: float) -> None:
        self.encoder = TargetEncoder(
            target_type="continuous", cv=KFold(5, shuffle=True, random_state=0)
        )
        target_means = self.encoder.fit_transform(values[:, None], y)[:, 0]
        self.scale = output_std / (target_means.std() or 1)
        self.out_of_fold_means = self.scale * target_means

    def __call__(self, values: np.ndarray, is_training: bool) -> np.ndarray:
        return (
            self.out_of_fold_means
            if is_training
            else self.scale * self.encoder.transform(values[:, None])
        )


class _NumericEncoder:
    """A numeric feature encoder with median imputation and a missing-value indicator.

    If `y` is given and individual feature values, such as fixed prices, deviate from the trend of
    `y`, an additional column contains their target means.
    """

    def __init__(self, values: np.ndarray, is_linear: bool, y: np.ndarray | None) -> None:
        finite_values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        self.median = np.median(finite_values)
        self.bounds = (finite_values.min(), finite_values.max())
        self.has_missing_indicator = 0 < np.isnan(values).sum() < len(values)
        self.is_linear, self.knots, self.grid = (
            is_linear,
            None,
            select_representative_values(values),
        )
        if (
            not is_linear
            and np.abs(finite_values - finite_values.mean()).max()
            > HEAVY_TAIL_Z_SCORE * finite_values.std()
        ):
            # A heavy tail would compress the other values. A monotonic map adds no interaction.
            knots = np.unique(np.quantile(finite_values, np.linspace(0, 1, 257), method="nearest"))
            ranks = sum(
                np.searchsorted(np.sort(finite_values), knots, search_side)
                for search_side in ("left", "right")
            )
            self.knots = knots, ndtri(ranks / (2 * len(finite_values)))
        self.spike_encoder = (
            None if y is None else _fit_spike_encoder(self._impute_and_scale(values), y)
        )

    def _impute_and_scale(self, values: np.ndarray) -> np.ndarray:
        imputed_values = np.nan_to_num(
            values, nan=self.median, neginf=self.bounds[0], posinf=self.bounds[1]
        )
        if self.is_linear:
            return imputed_values
        return (
            np.interp(imputed_values, *self.knots)
            if self.knots
            else imputed_values.clip(*self.bounds)
        )

    def __call__(self, values: np.ndarray, is_training: bool = False) -> np.ndarray:
        columns = [scaled_values := self._impute_and_scale(values)]
        columns += [np.isnan(values)] if self.has_missing_indicator else []
        columns += [self.spike_encoder(scaled_values, is_training)] if self.spike_encoder else []
        return np.column_stack(columns)


def _fit_spike_encoder(values: np.ndarray, y: np.ndarray) -> _TargetMeanEncoder | None:
    """Return a target encoder of the residuals from the binned trend of `y`.

    Return None unless the out-of-fold means by `values` correlate significantly with the residuals.
    """
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    if not 2 * TREND_BINS < len(distinct_values) < len(values) / 10:
        return None
    bin_indices = value_indices * TREND_BINS // len(distinct_values)
    residuals = y - (np.bincount(bin_indices, y) / np.bincount(bin_indices))[bin_indices]
    encoder = _TargetMeanEncoder(values, residuals, values.std())
    residual_products = encoder.out_of_fold_means * residuals
    return (
        encoder
        if residual_products.sum() > MIN_SPIKE_Z_SCORE * np.linalg.norm(residual_products)
        else None
    )


class _CategoricalEncoder:
    """A one-hot encoder of a categorical feature.

    If there are more than `max_levels` levels, only the most frequent levels are one-hot encoded,
    and a target-mean column is added.
    """

    def __init__(self, values: np.ndarray, max_levels: int, target: Target) -> None:
        self.levels, self.grid = (
            select_representative_values(values, max_levels + 1),
            select_representative_values(values),
        )
        self.mean_encoder = None
        if len(self.levels) > max_levels:
            self.levels = self.levels[: max_levels - 1]
            self.mean_encoder = _TargetMeanEncoder(values, target.numeric_values, 0.5)

    def __call__(self, values: np.ndarray, is_training: bool = False) -> np.ndarray:
        one_hot = pd.Index(self.levels).get_indexer(values)[:, None] == np.arange(len(self.levels))
        return (
            np.c_[one_hot, self.mean_encoder(values, is_training)] if self.mean_encoder else one_hot
        )


@dataclass
class TableEncoder:
    """An encoder that maps each feature to centred columns whose variances sum to 1."""

    categorical: Sequence[Any] = ()
    levels: int = 16
    linear: bool = False  # no quantile transform or clipping of numeric features
    spikes: bool = False  # target means of numeric values: accurate, but can mask an interaction

    def fit(self, X: Any, target: Target) -> EncodedTable:
        columns = read_columns(X, self.categorical)
        row_count = len(next(iter(columns.values()), ()))
        if len(columns) < 2 or row_count < MIN_ROWS:
            raise FeaturelabError(
                f"X has {len(columns)} feature(s) (shape=({row_count}, {len(columns)})) "
                f"while a minimum of 2 is required, with at least {MIN_ROWS} rows"
            )
        if row_count != len(target.y):
            raise FeaturelabError(f"X has {row_count} rows, but y has {len(target.y)}")
        self.names = list(columns)
        self.is_numeric = {
            name: column_values.dtype != object for name, column_values in columns.items()
        }
        y = target.numeric_values if self.spikes else None
        self.feature_encoders = [
            _NumericEncoder(column_values, self.linear, y)
            if is_numeric
            else _CategoricalEncoder(column_values, self.levels, target)
            for column_values, is_numeric in zip(
                columns.values(), self.is_numeric.values(), strict=True
            )
        ]
        encoders_and_values = zip(self.feature_encoders, columns.values(), strict=True)
        encoded_blocks = [
            encoder(column_values, is_training=True)
            for encoder, column_values in encoders_and_values
        ]
        self.feature_by_column = np.arange(len(encoded_blocks)).repeat(
            [block.shape[1] for block in encoded_blocks]
        )
        x = np.hstack(encoded_blocks, dtype=float)
        feature_stds = np.sqrt(np.bincount(self.feature_by_column, x.var(0) * (np.ptp(x, 0) > 0)))
        self.means = x.mean(0)
        self.scales = np.where(feature_stds > 0, feature_stds, np.inf)[self.feature_by_column]
        table = EncodedTable(
            self._standardise_columns(x), self.feature_by_column, target.y, len(target.classes)
        )
        self.background = table.x[sample_row_indices(row_count, BACKGROUND_ROWS)]
        return table

    def transform(self, X: Any, estimator_name: str = "the model") -> np.ndarray:
        columns = read_columns(
            X, numeric_by_column=self.is_numeric, estimator_name=estimator_name
        ).values()
        encoded_blocks = [
            encoder(column_values)
            for encoder, column_values in zip(self.feature_encoders, columns, strict=True)
        ]
        return self._standardise_columns(np.hstack(encoded_blocks, dtype=float))

    def encode_feature(self, feature_index: int, values: np.ndarray) -> np.ndarray:
        """Return the standardised columns for the raw `values` of the feature `feature_index`."""
        column_mask = self.feature_by_column == feature_index
        return (
            self.feature_encoders[feature_index](values) - self.means[column_mask]
        ) / self.scales[column_mask]

    def _standardise_columns(self, x: np.ndarray) -> np.ndarray:
        return ((x - self.means) / self.scales).astype(np.float32)
