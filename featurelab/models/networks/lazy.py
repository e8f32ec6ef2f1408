"""Lazy L2 decay and weight averaging of an entire table, at a cost linear in the batch size."""

import math

import torch
from torch import Tensor

BETA = 0.999  # Adam's decay rate for the second moment


class LazyAdam:
    """Lazy Adam for infrequently updated embedding rows, with their moving average.

    There is no momentum, which would only distribute a rare row's step over the next few batches.
    While a row is absent from the batches, its L2 decay has a constant rate, and is applied later
    in closed form.
    """

    def __init__(
        self, weights: Tensor, average: Tensor, l2: Tensor | float, learning_rate: float
    ) -> None:
        """Track `weights` and `average`, both (rows, dim). `l2` is a scalar or (rows,)."""
        self.parameter, self.weights, self.average = weights, weights.detach(), average.detach()
        self.learning_rate, self.step_count, self.log_decay = learning_rate, 0, 0.0
        # Per row: L2, second moment and weight decay per step; then the step count and the
        # average's cumulative log decay at the row's last update.
        self.state = torch.zeros(len(weights), 5)
        self.state[:, 0] = l2

    def apply_pending_updates(self, row_indices: Tensor) -> None:
        """Apply the pending decay and averaging to `row_indices`, which may contain duplicates."""
        row_state = self.state.index_select(0, row_indices)
        _, second_moments, decay_rates, last_steps, last_log_decay = row_state.unbind(1)
        skipped_steps = self.step_count - last_steps
        total_decay = (skipped_steps * decay_rates).clamp_(min=1e-12)
        mean_decay_factor = -torch.expm1(-total_decay) / total_decay  # over the skipped steps
        average_decay = (last_log_decay - self.log_decay).exp_()
        weights, averaged_weights = (
            self.weights.index_select(0, row_indices),
            self.average.index_select(0, row_indices),
        )
        averaged_weights.mul_(average_decay[:, None]).addcmul_(
            weights, ((1 - average_decay) * mean_decay_factor)[:, None]
        )
        self.average.index_copy_(0, row_indices, averaged_weights)
        self.weights.index_copy_(0, row_indices, weights.mul_(torch.exp(-total_decay)[:, None]))
        second_moments.mul_(torch.exp(skipped_steps * math.log(BETA)))
        last_steps.fill_(self.step_count)
        last_log_decay.fill_(self.log_decay)
        self.state.index_copy_(0, row_indices, row_state)

    def apply_all_pending_updates(self) -> None:
        for row_indices in torch.arange(len(self.weights)).split(100_000):
            self.apply_pending_updates(row_indices)

    def step(self, averaging_rate: float) -> None:
        """Apply and clear the sparse gradient, and record `averaging_rate` for the average.

        Call `apply_pending_updates` on the gradient's rows first.
        """
        assert self.parameter.grad is not None
        sparse_gradient, self.parameter.grad = self.parameter.grad.coalesce(), None
        row_indices, gradient = sparse_gradient.indices()[0], sparse_gradient.values()
        self.step_count += 1
        self.log_decay -= math.log1p(-min(averaging_rate, 0.999))
        row_state = self.state.index_select(0, row_indices)
        l2_penalties, second_moments, decay_rates, _, _ = row_state.unbind(1)
        second_moments.add_(gradient.square().mean(1), alpha=1 - BETA)
        step_sizes = self.learning_rate / (
            second_moments / (1 - BETA**self.step_count)
        ).sqrt_().add_(1e-8)
        # In a dense update, the L2 gradient would prevent a step from overshooting zero.
        step_sizes /= 1 + step_sizes * l2_penalties
        decay_rates.copy_(step_sizes * l2_penalties)
        self.weights.index_add_(0, row_indices, gradient.mul_(-step_sizes[:, None]))
        self.state.index_copy_(0, row_indices, row_state)
