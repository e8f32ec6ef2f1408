"""Surrogate networks that map masks to scores, one per explained row, trained as a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featurelab.explain.masks import ROUNDING_TOLERANCE

HIDDEN_UNITS = 64
STEPS = 200
BATCH_SIZE = 200
LEARNING_RATE = 0.03
L1 = 1e-3
HELD_OUT_FRACTION = 1 / 12  # of the masks, used only to compute R²


@dataclass(frozen=True)
class Surrogate:
    """A fitted network: score ≈ linear term + output · activation(weights @ mask + biases)."""

    weights: np.ndarray  # (units, fields)
    biases: np.ndarray  # (units,)
    output_weights: np.ndarray  # (units,), in the scores' units; zero for an additive model
    main_effects: np.ndarray  # (fields,): coefficients of a linear fit to the scores
    r2_score: float  # R² on the held-out masks


def fit_surrogates(
    masks: np.ndarray,
    scores: Tensor,
    activation: Callable[[Tensor], Tensor],
    rng: np.random.Generator,
) -> list[Surrogate]:
    """Fit one surrogate per row of the (rows, n) `scores`, on the shared (n, fields) `masks`."""
    row_count, field_count, device = len(scores), masks.shape[1], scores.device
    train_count = round(len(masks) * (1 - HELD_OUT_FRACTION))
    inputs = torch.tensor(np.c_[2.0 * masks - 1, np.ones(len(masks))], device=device)
    train_inputs = inputs[:train_count]
    linear_coefficients = (
        scores[:, :train_count] @ train_inputs @ torch.linalg.pinv(train_inputs.T @ train_inputs)
    )
    residuals = scores - linear_coefficients @ inputs.T
    residual_std = residuals.std(1, keepdim=True)
    inputs, residuals = inputs.float(), (residuals / residual_std.clamp(min=1e-300)).float()
    residual_std[residual_std <= ROUNDING_TOLERANCE * scores.std(1, keepdim=True) + 1e-12] = 0

    def create_parameter(std: float, *shape: int) -> Tensor:
        initial_values = rng.standard_normal((row_count, *shape), np.float32) * np.float32(std)
        return torch.tensor(initial_values, device=device, requires_grad=True)

    input_weights = create_parameter(
        0.5 / np.sqrt(field_count), HIDDEN_UNITS, field_count + 1
    )  # the last input is the bias
    output_weights = create_parameter(0.5 / np.sqrt(HIDDEN_UNITS), 1, HIDDEN_UNITS)
    linear_weights = create_parameter(0, field_count + 1)
    l1_coefficients = L1 * (torch.arange(field_count + 1, device=device) < field_count)
    optimizer = torch.optim.Adam(
        [input_weights, output_weights, linear_weights], LEARNING_RATE, fused=True
    )
    batches = torch.tensor(rng.integers(train_count, size=(STEPS, BATCH_SIZE)), device=device)

    def compute_errors(batch_indices: Tensor | slice) -> Tensor:
        x = inputs[batch_indices].T
        activations = activation(input_weights.flatten(0, 1) @ x).view(row_count, HIDDEN_UNITS, -1)
        return (
            (output_weights @ activations).squeeze(1)
            + linear_weights @ x
            - residuals[:, batch_indices]
        )

    with torch.enable_grad():
        for step, batch_indices in enumerate(batches):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 3 * (1 - step / STEPS))
            loss = (
                compute_errors(batch_indices).square().sum() / BATCH_SIZE
                + L1 * output_weights.abs().sum()
            )
            optimizer.zero_grad()
            loss.backward()
            input_weights.grad.addcmul_(input_weights.detach().sign(), l1_coefficients)  # type: ignore[union-attr]
            optimizer.step()

    held_out_mse = (
        (compute_errors(slice(train_count, None)).detach() * residual_std).square().mean(1)
    )
    r2_scores = 1 - held_out_mse / scores[:, train_count:].var(1).clamp(min=1e-300)
    fitted_tensors = (
        input_weights.double(),
        output_weights.squeeze(1) * residual_std,
        2 * linear_coefficients[:, :-1],
        r2_scores,
    )
    return [  # convert the weights from ±1 inputs to 0/1 masks
        Surrogate(
            2 * layer_weights[:, :-1],
            layer_weights[:, -1] - layer_weights[:, :-1].sum(1),
            unit_output_weights,
            main_effects,
            float(r2_score),
        )
        for layer_weights, unit_output_weights, main_effects, r2_score in zip(
            *(tensor.detach().cpu().numpy() for tensor in fitted_tensors), strict=True
        )
    ]
