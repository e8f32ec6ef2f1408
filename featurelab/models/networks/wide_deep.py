"""Wide&Deep (Cheng et al., 2016)."""

from torch import Tensor, nn

from featurelab.models.networks.mlp import MLP


class WideDeep(nn.Module):
    """The Wide&Deep architecture: logit = wide + MLP(e)."""

    has_wide_part = True

    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        self.mlp = MLP(field_count * dim)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.mlp(vectors)
