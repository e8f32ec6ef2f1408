"""The MLP shared by all five networks."""

import torch
from torch import Tensor, nn

HIDDEN_LAYER_SIZES = (400, 400)
KEEP_THRESHOLD = 192  # of 256, for a dropout rate of 0.25


class _Dropout(nn.Module):
    """A dropout layer that draws eight mask values from each random int64.

    `nn.Dropout` would take a third of a training step on a CPU.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        random_bits = torch.empty(x.numel() // 8, dtype=torch.int64, device=x.device).random_(
            -(2**63), None
        )
        keep_mask = random_bits.view(torch.uint8).view_as(x).lt_(KEEP_THRESHOLD)
        return x * keep_mask.to(x.dtype).mul_(256 / KEEP_THRESHOLD)


class MLP(nn.Sequential):
    """ReLU layers with batch normalisation that map shape (batch, fields, dim) to (batch,)."""

    def __init__(self, input_size: int) -> None:
        layers: list[nn.Module] = [nn.Flatten()]
        for layer_size in HIDDEN_LAYER_SIZES:
            batch_norm = nn.BatchNorm1d(layer_size)
            # Initial embeddings are near 0, so the default running variance of 1 lags for epochs.
            batch_norm.get_buffer("running_var").zero_()
            layers += [
                nn.Linear(input_size, layer_size, bias=False),
                batch_norm,
                nn.ReLU(True),
                _Dropout(),
            ]
            input_size = layer_size
        super().__init__(*layers, nn.Linear(input_size, 1))

    def forward(self, vectors: Tensor) -> Tensor:
        return super().forward(vectors).squeeze(1)
