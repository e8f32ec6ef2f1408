"""The training loop for small networks on an `EncodedTable`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from featurelab.errors import FeaturelabError
from featurelab.estimators.neural.soap import Soap
from featurelab.estimators.neural.table import EncodedTable

BATCH_SIZE = 256
VALIDATION_INTERVAL_STEPS = 100
AVERAGING_WINDOW_STEPS = 50
WARM_UP_STEPS = 50
EARLY_STOPPING_FRACTION = 0.25  # of the steps, without improvement before training stops


@dataclass(frozen=True)
class TrainingSchedule:
    epochs: int
    step_range: tuple[int, int]  # (minimum, maximum)
    learning_rate: float
    weight_decay: float = 0
    use_soap: bool = False  # optimise the weight matrices with SOAP instead of Adam


def build_mlp(widths: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [
        layer
        for input_width, output_width in pairwise(widths)
        for layer in (nn.Linear(input_width, output_width), activation())
    ]
    return nn.Sequential(*layers[:-1])


def to_tensors(table: EncodedTable, device: torch.device) -> tuple[Tensor, Tensor]:
    label_dtype = torch.long if table.class_count > 2 else torch.float32
    return torch.tensor(table.x, device=device), torch.tensor(
        table.y, dtype=label_dtype, device=device
    )


def compute_row_losses(outputs: Tensor, y: Tensor, class_count: int) -> Tensor:
    if class_count > 2:
        return functional.cross_entropy(outputs, y, reduction="none")
    loss_function = (
        functional.binary_cross_entropy_with_logits if class_count else functional.mse_loss
    )
    return loss_function(outputs.squeeze(1), y, reduction="none")


def train_with_early_stopping(
    model: nn.Module,
    train: EncodedTable,
    valid: EncodedTable,
    schedule: TrainingSchedule,
    l1_penalties: Sequence[tuple[Tensor, float]] = (),
) -> float:
    """Train `model` with cosine learning-rate decay, and return its validation R².

    For classification, the score is McFadden's R². On return, `model` has the moving-average
    weights with the lowest validation loss. `l1_penalties` contains (weights, coefficient) pairs.
    """
    device = next(model.parameters()).device
    (x, y), (valid_x, valid_y) = to_tensors(train, device), to_tensors(valid, device)
    step_count = min(
        max(schedule.epochs * len(train) // BATCH_SIZE, schedule.step_range[0]),
        schedule.step_range[1],
    )
    averaged_model = copy.deepcopy(model).eval().requires_grad_(False)
    current_weights = [parameter.detach() for parameter in model.parameters()]
    averaged_weights = list(averaged_model.parameters())
    adam_parameters = [
        parameter
        for parameter in model.parameters()
        if not (schedule.use_soap and parameter.ndim == 2)
    ]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(
            adam_parameters, betas=(0.9, 0.99), weight_decay=schedule.weight_decay, fused=True
        )
    ]
    if schedule.use_soap:
        weight_matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
        optimizers.append(Soap(weight_matrices, schedule.weight_decay))
    best_loss, best_step, best_state = math.inf, 0, {}
    model.train()
    for step in range(1, step_count + 1):
        rate_factor = min(step / WARM_UP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / step_count))
        row_indices = torch.randint(len(y), (BATCH_SIZE,), device=device)
        with torch.enable_grad():
            compute_row_losses(
                model(x.index_select(0, row_indices)), y[row_indices], train.class_count
            ).mean().backward()
        for weights, l1_coefficient in l1_penalties:
            weights.grad.add_(weights.detach().sign(), alpha=l1_coefficient)  # type: ignore[union-attr]
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = schedule.learning_rate * rate_factor
            optimizer.step()
            optimizer.zero_grad()
        averaging_rate = max(1 / AVERAGING_WINDOW_STEPS, 4 / (step + 3))
        torch._foreach_lerp_(averaged_weights, current_weights, averaging_rate)  # type: ignore[arg-type]
        if step % min(VALIDATION_INTERVAL_STEPS, step_count // 40) == 0:
            loss = (
                compute_row_losses(averaged_model(valid_x), valid_y, train.class_count)
                .mean()
                .item()
            )
            if loss < best_loss:
                best_loss = loss
                best_step = step
                best_state = copy.deepcopy(averaged_model.state_dict())
            elif step - best_step > EARLY_STOPPING_FRACTION * step_count:
                break
    if not best_state:
        raise FeaturelabError(
            f"the validation loss diverged: no finite value in {step} steps; "
            "check X and y for extreme values"
        )
    model.load_state_dict(best_state)
    model.eval().requires_grad_(False)
    if train.class_count:
        class_fractions = torch.bincount(valid_y.long()) / len(valid_y)
        return 1 - best_loss / max(torch.special.entr(class_fractions).sum().item(), 1e-12)
    return 1 - best_loss / max(valid_y.var().item(), 1e-12)
