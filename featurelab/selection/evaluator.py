"""The interface through which selection scores and tests candidates."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import Candidate, FeatureDefinition, Trial
from featurelab.selection.score_test import compute_z_scores
from featurelab.selection.space import CrossSpace
from featurelab.selection.working_model import WorkingModel


@dataclass(frozen=True, eq=False)
class Evaluator(ABC):
    """An immutable set of rows and a working model. Adding a feature returns a new evaluator."""

    space: CrossSpace

    @property
    @abstractmethod
    def model(self) -> WorkingModel:
        """The model that scores candidates, on the trailing rows of `Candidate.values`."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows that are read to score one column set."""

    @property
    @abstractmethod
    def loss(self) -> float:
        """The mean held-out loss. A feature's gain is the decrease in this loss."""

    @abstractmethod
    def test_candidate(
        self, candidate: Candidate, threshold: float, policy: AcceptancePolicy
    ) -> Trial:
        """Test `candidate` against the p-value `threshold`, and then on the validation rows."""

    @abstractmethod
    def add_feature(self, candidate: Candidate) -> tuple[Self, FeatureDefinition]:
        """Return a new evaluator whose model includes `candidate`, and the fitted feature."""

    def score_batch(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Return the z-scores of `candidates`, computed in one pass.

        For a two-sided candidate, the result is the absolute z-score.
        """
        candidate_values = torch.stack(
            [self.get_scored_values(candidate) for candidate in candidates]
        )
        z_scores = compute_z_scores(self.model, candidate_values)
        return np.where(
            [candidate.is_two_sided for candidate in candidates], abs(z_scores), z_scores
        )

    def get_scored_values(self, candidate: Candidate) -> torch.Tensor:
        """Return the elements of `candidate.values` for the rows of `self.model`."""
        return candidate.values[-len(self.model.targets) :]

    def add_main_effects(self, columns: Collection[int] | None = None) -> Self:
        """Return an evaluator whose model includes the main effects of `columns` (default: all)."""
        return self
