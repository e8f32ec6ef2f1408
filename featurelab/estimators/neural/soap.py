"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM, SECOND_MOMENT_DECAY = 0.9, 0.99
EIGENBASIS_UPDATE_STEPS = 40


class Soap(torch.optim.Optimizer):
    """An optimiser for weight matrices that reaches a lower error than Adam on smooth targets."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self.step_count = 0

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [parameter_group] = self.param_groups
        self.step_count += 1
        for weights in parameter_group["params"]:
            gradient, optimizer_state = weights.grad, self.state[weights]
            if not optimizer_state:
                optimizer_state["covariances"] = [
                    gradient.new_zeros(dimension_size, dimension_size)
                    for dimension_size in gradient.shape
                ]
                optimizer_state["exp_avg"], optimizer_state["exp_avg_sq"] = (
                    gradient.clone(),
                    torch.zeros_like(gradient),
                )
            for covariance, gradient_factor in zip(
                optimizer_state["covariances"], (gradient, gradient.T), strict=True
            ):
                covariance.addmm_(gradient_factor, gradient_factor.T, beta=SECOND_MOMENT_DECAY)
            if self.step_count <= 10 or self.step_count % EIGENBASIS_UPDATE_STEPS == 0:
                optimizer_state["bases"] = [
                    torch.linalg.eigh(covariance.double())[1].float()
                    for covariance in optimizer_state["covariances"]
                ]
            left_basis, right_basis = optimizer_state["bases"]
            second_moment = optimizer_state["exp_avg_sq"].lerp_(
                (left_basis.T @ gradient @ right_basis).square(), 1 - SECOND_MOMENT_DECAY
            )
            first_moment = (
                left_basis.T
                @ optimizer_state["exp_avg"].lerp_(gradient, 1 - MOMENTUM)
                @ right_basis
            )
            rotated_update = first_moment.div_(
                (second_moment / (1 - SECOND_MOMENT_DECAY**self.step_count)).sqrt_().add_(1e-9)
            ).clamp_(-2, 2)
            decay_factor = 1 - parameter_group["lr"] * parameter_group["weight_decay"]
            weights.addmm_(
                left_basis,
                rotated_update @ right_basis.T,
                beta=decay_factor,
                alpha=-parameter_group["lr"],
            )
