"""A small generalized linear model over held-out feature values, on a CPU or a GPU."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from featurelab.data.targets import Targets

RIDGE = 1.0
MAX_NEWTON_STEPS, MIN_NEWTON_DECREMENT = 25, 0.01


class WorkingModel:
    """A ridge GLM that is fitted on the first `fit_count` rows and validated on the remainder.

    `features` is a float32 tensor of shape (columns, rows). `start` contains the initial values of
    the leading coefficients.
    """

    def __init__(
        self, targets: Targets, fit_count: int, features: Tensor, start: Sequence[float] = (1,)
    ) -> None:
        self.targets, self.fit_count, self.features = targets, fit_count, features
        labels, weights = (
            features.new_tensor(row_values[:fit_count])
            for row_values in (targets.labels, targets.weights)
        )
        coefficients = features.new_tensor([*start, *[0] * (len(features) - len(start))])
        design_matrix = features[:, :fit_count]
        ridge_matrix = RIDGE * torch.eye(
            len(design_matrix), dtype=torch.float64, device=design_matrix.device
        )
        for _ in range(MAX_NEWTON_STEPS):
            # By row: the negative gradient of the weighted loss, and its second derivative.
            self.gradient, self.hessian = targets.objective.compute_gradient_hessian(
                labels, coefficients @ design_matrix, weights
            )
            self.information = (
                (design_matrix * self.hessian) @ design_matrix.T
            ).double() + ridge_matrix
            coefficient_gradient = design_matrix @ self.gradient - RIDGE * coefficients
            newton_step = self.solve_information(coefficient_gradient)
            if newton_step @ coefficient_gradient < MIN_NEWTON_DECREMENT:
                break
            coefficients += newton_step / (
                newton_step @ design_matrix
            ).square().mean().sqrt().clamp(min=1)
        self.coefficients, self.scores = coefficients, coefficients @ features

    def solve_information(self, values: Tensor) -> Tensor:
        """Return the solution `x` of the linear system `self.information @ x = values`."""
        return torch.linalg.solve(self.information, values.double()).float()

    def add_columns(self, columns: Sequence[Tensor]) -> "WorkingModel":
        """Return the model refitted with the additional `columns`.

        A column that is longer than `self.targets` is truncated to its trailing rows.
        """
        extended_features = torch.vstack(
            [self.features, *(column[-len(self.targets) :] for column in columns)]
        )
        return WorkingModel(
            self.targets, self.fit_count, extended_features, self.coefficients.tolist()
        )

    def compute_losses(self, scores: Tensor) -> np.ndarray:
        """Return each row's loss under `scores`."""
        score_array = scores.cpu().numpy().astype(np.float64)
        return self.targets.objective.compute_loss(self.targets.labels, score_array)

    @cached_property
    def losses(self) -> np.ndarray:
        return self.compute_losses(self.scores)

    @property
    def mean_loss(self) -> float:
        return float(np.average(self.losses, weights=self.targets.weights))

    @property
    def validation_losses(self) -> np.ndarray:
        return self.losses[self.fit_count :]

    @cached_property
    def validation_targets(self) -> Targets:
        return self.targets[self.fit_count :]
