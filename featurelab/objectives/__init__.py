"""The interface for operations that depend on the label type, with one module per objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    from polars import Series
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


class MetricEstimate(NamedTuple):
    value: float
    influences: np.ndarray  # each row's term of the sampling error; they sum to 0


class Objective(ABC):
    """The link, loss and metrics of a label type. Every array has one value per row.

    A score is a model's output before the inverse link. The derivatives are those of a generalized
    linear model with its canonical link.
    """

    lightgbm_parameters: ClassVar[Mapping[str, object]]  # `metric` lists the metric, then the loss
    prediction_method: ClassVar[str]  # the method of a custom model that returns means
    label_type: ClassVar[type[np.generic]]  # of the parsed labels
    mean_title: ClassVar[str]  # the term for an expected label in messages

    @abstractmethod
    def parse_labels(
        self, label_strings: "Series", column_name: str, positive_values: Sequence[str]
    ) -> np.ndarray:
        """Return `label_strings` parsed as labels, with `positive_values` as the positive class.

        Raise an error that names `column_name` if any label is missing or invalid.
        """

    @abstractmethod
    def compute_mean(self, scores: Array) -> Array:
        """Return the expected label for each of `scores`, by applying the inverse link function."""

    @abstractmethod
    def compute_link(self, means: np.ndarray) -> np.ndarray:
        """Return the scores whose expected labels are `means`."""

    @abstractmethod
    def compute_variance(self, means: Array) -> Array:
        """Return the label variance at each of `means`, in a new array."""

    @abstractmethod
    def compute_valid_mean_mask(self, values: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `values` that lie in the label range."""

    @abstractmethod
    def convert_predictions(self, means: np.ndarray) -> np.ndarray:
        """Return finite scores for the valid `means` predicted by an external model."""

    def fit_intercept(self, labels: np.ndarray, weights: np.ndarray) -> float:
        """Return the constant score that minimizes the loss on `labels`, weighted by `weights`."""
        return float(self.compute_link(np.average(labels, weights=weights)))

    @abstractmethod
    def compute_loss(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the unweighted per-row loss of `scores` against `labels`."""

    @abstractmethod
    def compute_batch_loss(self, labels: "Tensor", scores: "Tensor", weights: "Tensor") -> "Tensor":
        """Return the differentiable mean of `weights` × the loss of `scores` against `labels`."""

    def compute_gradient(self, labels: Array, scores: Array, weights: Array) -> Array:
        """Return the per-row negative gradient of the weighted loss with respect to `scores`."""
        return _compute_residuals(labels, self.compute_mean(scores), weights)

    def compute_gradient_hessian(
        self, labels: Array, scores: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Return the per-row negative gradient and Hessian of the weighted loss at `scores`."""
        predicted_means = self.compute_mean(scores)
        hessian = self.compute_variance(predicted_means)
        hessian *= weights
        return _compute_residuals(labels, predicted_means, weights), hessian

    @abstractmethod
    def estimate_metric(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> MetricEstimate:
        """Return the primary metric of `scores` against `labels`; higher is better.

        Tuning, the summary and promotion use this metric.
        """

    @abstractmethod
    def estimate_group_metric(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> MetricEstimate:
        """Return the weighted mean over groups of the metric of `scores` against `labels`.

        `groups` contains each row's dense group index.
        """

    def estimate_loss(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> MetricEstimate:
        """Return the mean loss of `scores` against `labels`, weighted by `weights`."""
        row_losses, weight_fractions = (
            self.compute_loss(labels, scores.astype(float)),
            weights / weights.sum(),
        )
        mean_loss = float(weight_fractions @ row_losses)
        return MetricEstimate(mean_loss, weight_fractions * (row_losses - mean_loss))

    def estimate_calibration(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> MetricEstimate:
        """Return Σ `weights` × `compute_mean(scores)` divided by Σ `weights` × `labels`."""
        predicted_means, normalized_weights = (
            self.compute_mean(scores.astype(float)),
            weights / (weights @ labels),
        )
        calibration_ratio = float(normalized_weights @ predicted_means)
        return MetricEstimate(
            calibration_ratio, normalized_weights * (predicted_means - calibration_ratio * labels)
        )

    @abstractmethod
    def count_informative_rows(self, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return, per group index in `groups`, the row count that limits the metric's precision.

        The count is 0 for a group whose `labels` leave the metric undefined.
        """

    @abstractmethod
    def sample_rows(
        self,
        labels: np.ndarray,
        mask: np.ndarray,
        ratio: float,
        rng: np.random.Generator,
        max_rare_count: float = np.inf,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of informative rows within `mask`, and their weight multipliers.

        The sample has up to about `max_rare_count` rows of the rare class, and `ratio` times as
        many other rows.
        """

    @abstractmethod
    def estimate_metric_gain(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, effect_variance: float
    ) -> float:
        """Return the metric gain from adding an independent effect to `scores`.

        `effect_variance` is the variance of the effect.
        """


def _compute_residuals(labels: Array, means: Array, weights: Array) -> Array:
    residuals = labels - means
    residuals *= weights
    return residuals
