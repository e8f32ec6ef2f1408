"""What every model is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from featurelab.errors import FeaturelabError
from featurelab.metrics import log_odds
from featurelab.models.bags import Bags
from featurelab.objectives import Objective
from featurelab.objectives.binary import BINARY
from featurelab.spec.codes import FIRST

BASIS_SIZE = 4
BLOCK_CELLS = 2_500_000


@dataclass(frozen=True)
class Column:
    size: int  # codes run from 0 to size - 1
    ordered: bool = False  # codes from FIRST on are bins in rising order
    rising: bool = False  # and the label rate rises with them
    wide_only: bool = False  # networks give it a weight a code, and no embedding
    crossed: bool = False  # a spec made it
    variance: float = 0.03  # the prior variance of one code's weight in a linear or wide part
    smooth_variance: float = 0.3  # and of the weights on `smooth_basis`, or on a list's members
    bags: Bags | None = field(default=None, compare=False)  # if its codes stand for lists

    @property
    def own_codes(self) -> int:
        """The codes below this have weights of their own. The others count as unseen."""
        return self.bags.repeated if self.bags else self.size


class Codes(Protocol):
    """(rows, columns) integers: an array, or a file that is read by rows or by column."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice | tuple[slice, int], /) -> np.ndarray: ...


def blocks(codes: Codes) -> list[slice]:
    rows, columns = codes.shape
    size = rows if isinstance(codes, np.ndarray) else max(1, BLOCK_CELLS // columns)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


@dataclass(frozen=True)
class Examples:
    codes: Codes
    labels: np.ndarray
    weights: np.ndarray
    base: np.ndarray | None = None  # logits that the model's are added to
    objective: Objective = field(default=BINARY, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: np.ndarray) -> "Examples":
        """Return a subset in memory. `rows` is a boolean mask or an array of indices."""
        base = None if self.base is None else self.base[rows]
        codes, labels, weights = self.codes[:][rows], self.labels[rows], self.weights[rows]
        return Examples(codes, labels, weights, base, objective=self.objective)

    def scored_by(self, model: "Model") -> np.ndarray:
        logits = np.concatenate([model.logits(self.codes[part]) for part in blocks(self.codes)])
        return logits if self.base is None else logits + self.base


@dataclass(frozen=True)
class Problem:
    columns: list[Column]
    train: Examples
    valid: Examples
    is_long: bool = False  # the rows are too many for a fit that takes dozens of passes
    regression: "Model | None" = None  # a logistic one of these very rows, if it is at hand
    is_sample: bool = False  # of a long log, to tune on
    frame_of: Callable[[np.ndarray], Any] | None = None  # for exact codes: their pandas frame


@dataclass(frozen=True)
class Checkpoint:
    """One point of a learning curve, on the validation rows."""

    step: int
    metric: float
    loss: float


class Model(Protocol):
    def logits(self, codes: np.ndarray) -> np.ndarray:
        """One logit a row. A field whose code is OFF is ignored."""


def smooth_basis(column: Column) -> np.ndarray:
    """(size, BASIS_SIZE): a trend and slow cosines over an ordered column's bins, else zero.

    Weights on these let neighbouring bins share what they learn.
    """
    basis = np.zeros((column.size, BASIS_SIZE), np.float32)
    bins = column.size - FIRST
    if column.ordered and bins > 1:
        frequency = np.arange(1, BASIS_SIZE + 1)
        position = (np.arange(bins)[:, None] + 0.5) / bins
        basis[FIRST:] = np.cos(np.pi * frequency * position) / frequency
        basis[FIRST:, 0] = log_odds(position[:, 0]) / 2.5  # a trend that is steeper in the tails
    return basis


def checkpoint(step: int, valid: Examples, model: Model) -> Checkpoint:
    logits = valid.scored_by(model)
    if not np.isfinite(logits).all():
        raise FeaturelabError(f"the loss diverged at step {step}; check the data's weights")
    objective, arrays = valid.objective, (valid.labels, logits, valid.weights)
    return Checkpoint(
        step, objective.estimate_metric(*arrays).value, objective.estimate_loss(*arrays).value
    )
