"""Read and recalibrate a model's logged scores."""

import numpy as np
import polars as pl

from featurelab.data.binning import compute_quantile_edges
from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.errors import FeaturelabError
from featurelab.metrics import compute_auc
from featurelab.objectives import Objective
from featurelab.spec.codes import FIRST
from featurelab.spec.values import convert_to_number

SEGMENT_COUNT = 6
MIN_SLOPE = 0.01  # keeps the map strictly increasing, which preserves the scores' AUC
MAX_FIT_ROWS = 500_000
SCORE_BIN_COUNT = 100


def read_scores(text: pl.Series, column_name: str, objective: Objective) -> np.ndarray:
    """Parse `text` as floats, applying the link function of `objective` if all are valid means."""
    scores = convert_to_number(text).to_numpy()
    if len(invalid_indices := np.flatnonzero(~np.isfinite(scores))):
        raise FeaturelabError(
            f"the score {column_name!r} is {text[int(invalid_indices[0])]!r} in data row "
            f"{invalid_indices[0] + 1}; every row needs a finite number"
        )
    return (
        objective.convert_predictions(scores)
        if objective.compute_valid_mean_mask(scores).all()
        else scores
    )


def recalibrate_scores(
    scores: np.ndarray, targets: Targets, is_training: np.ndarray, column_name: str
) -> pl.DataFrame:
    """Return a frame of `base` (`scores` as calibrated logits) and `base_bin` (quantile codes).

    The calibration map is increasing and piecewise linear, and is fitted on `is_training` rows.
    """
    from scipy import optimize

    labels, weights, objective = targets.labels, targets.weights, targets.objective
    row_indices = np.flatnonzero(is_training)
    row_indices = row_indices[sample_row_indices(len(row_indices), MAX_FIT_ROWS)]
    fit_scores, fit_labels, fit_weights = (
        scores[row_indices],
        labels[row_indices].astype(float),
        weights[row_indices] / weights[row_indices].sum(),
    )
    if np.ptp(fit_scores) == 0 or compute_auc(fit_labels, fit_scores, fit_weights) < 0.45:
        raise FeaturelabError(
            f"the score {column_name!r} must vary and increase with the label, but it is constant "
            "or its AUC on the training rows is below 0.45; check --base-score"
        )
    knots = np.unique(
        np.quantile(
            fit_scores, np.r_[0, 0.01, np.arange(1, SEGMENT_COUNT) / SEGMENT_COUNT, 0.99, 1]
        )
    )
    ramp_features = ((fit_scores[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
    design_matrix = np.c_[np.ones(len(fit_scores)), ramp_features - ramp_features.mean(0)]

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design_matrix @ coefficients
        # The ridge penalty bounds an end segment whose few rows all have one label.
        penalty = np.r_[0, coefficients[1:]] / len(fit_scores)
        gradient = (
            penalty - objective.compute_gradient(fit_labels, logits, fit_weights) @ design_matrix
        )
        return fit_weights @ objective.compute_loss(
            fit_labels, logits
        ) + penalty @ coefficients / 2, gradient

    coefficient_bounds = [(None, None)] + [(MIN_SLOPE, None)] * ramp_features.shape[1]
    coefficients = optimize.minimize(
        compute_loss_and_gradient,
        np.full(len(coefficient_bounds), 0.1),
        jac=True,
        bounds=coefficient_bounds,
        tol=1e-10,
    ).x
    knot_logits = (
        coefficients[0]
        - ramp_features.mean(0) @ coefficients[1:]
        + np.r_[0, coefficients[1:].cumsum()]
    )
    extrapolation_terms = np.tanh((scores - scores.clip(knots[0], knots[-1])) / np.ptp(fit_scores))
    bin_edges = compute_quantile_edges(*np.unique(fit_scores, return_counts=True), SCORE_BIN_COUNT)
    return pl.DataFrame(
        {
            "base": np.interp(scores, knots, knot_logits) + extrapolation_terms,
            "base_bin": (FIRST + np.searchsorted(bin_edges, scores)).astype(np.int32),
        }
    )
