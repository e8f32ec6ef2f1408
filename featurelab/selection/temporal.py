"""Selection of history features: later rows are scored against a model fitted on earlier rows.

A model that was fitted on all days would mask the gain from a key's history.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import stats

from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.selection.evaluator import Evaluator
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import Candidate, ColumnIndices, FeatureDefinition, Trial
from featurelab.selection.score_test import compute_p_value, compute_z_scores
from featurelab.selection.working_model import WorkingModel

MAX_SCORING_ROWS = 200_000
MAX_INTERCEPTS = 20
STATE_ROWS_PER_KEY = 4  # the (key, period) aggregates allowed for each key that the spec may have


@dataclass(frozen=True)
class ScoredRows:
    """Rows of a log, with their scores from a model that was fitted on earlier rows."""

    indices: np.ndarray  # in the log
    targets: Targets
    scores: np.ndarray  # (terms, rows); each term gets a slope

    def __getitem__(self, rows: np.ndarray) -> "ScoredRows":
        return ScoredRows(self.indices[rows], self.targets[rows], self.scores[:, rows])

    def fit_model(self, device: torch.device, columns: Sequence[np.ndarray] = ()) -> WorkingModel:
        """Fit a model with intercepts by day, so that no feature's gain includes day effects."""
        day_indices = self.targets.cluster_indices.get("days", np.zeros(len(self.indices), int))
        day_indices = day_indices // math.ceil((day_indices.max() + 1) / MAX_INTERCEPTS)
        design_matrix = np.vstack(
            [self.scores, *columns, day_indices == np.arange(day_indices.max() + 1)[:, None]]
        )
        design_tensor = torch.as_tensor(design_matrix, dtype=torch.float32, device=device)
        return WorkingModel(self.targets, len(day_indices), design_tensor, [1] * len(self.scores))


@dataclass(frozen=True, eq=False)
class TemporalEvaluator(Evaluator):
    """An evaluator of history features on the log rows at `indices`.

    `indices` and each candidate's values contain the validation rows, followed by the scoring rows.
    """

    log: HistoryLog
    later_rows: ScoredRows  # all later training rows, of which the scoring rows are a sample
    indices: np.ndarray
    scoring_model: WorkingModel
    validation_model: WorkingModel  # on scores from all the training rows
    modeled_keys: Collection[ColumnIndices]  # those that the scores already have as crosses
    key_capacity: int
    state_capacity: int
    features: tuple[FeatureDefinition, ...] = ()  # the last columns of both models

    @classmethod
    def create(
        cls,
        log: HistoryLog,
        later_rows: ScoredRows,
        validation_rows: ScoredRows,
        modeled_keys: Collection[ColumnIndices],
        key_capacity: int,
        device: torch.device,
    ) -> Self:
        scoring_rows = later_rows[sample_row_indices(len(later_rows.indices), MAX_SCORING_ROWS)]
        row_indices = np.r_[validation_rows.indices, scoring_rows.indices]
        working_models = scoring_rows.fit_model(device), validation_rows.fit_model(device)
        state_capacity = STATE_ROWS_PER_KEY * max(key_capacity, 1_000_000)
        size_limits = key_capacity, state_capacity
        return cls(
            log.space, log, later_rows, row_indices, *working_models, modeled_keys, *size_limits
        )

    @property
    def model(self) -> WorkingModel:
        return self.scoring_model

    @property
    def row_count(self) -> int:
        return len(self.log.log)

    @property
    def loss(self) -> float:
        return self.validation_model.mean_loss

    def test_candidate(
        self, candidate: Candidate, threshold: float, policy: AcceptancePolicy
    ) -> Trial:
        """Test that `candidate` is stable across days and improves a model of all training rows."""
        scored_values = self.get_scored_values(candidate)
        [z_score] = compute_z_scores(self.model, scored_values[None])
        trial = Trial(candidate.feature.columns, float(stats.norm.sf(abs(z_score))), threshold)
        is_too_large = (
            candidate.key_count > self.key_capacity or candidate.state_size > self.state_capacity
        )
        if trial.p_value > threshold or is_too_large:
            return trial
        effect_sign = math.copysign(1, z_score)
        validation_z = (
            effect_sign * compute_z_scores(self.validation_model, candidate.values[None])[0]
        )
        # A long window's gain over an early model grows daily, so its days differ in any case.
        if (
            validation_z < policy.clear_validation_z
            and compute_p_value(self.model, effect_sign * scored_values, False)
            > policy.max_daily_p_value
        ):
            return trial
        min_z = 0 if candidate.is_persistent else policy.min_disjoint_validation_z
        return replace(trial, validation_z=validation_z, is_accepted=validation_z >= min_z)

    def add_feature(self, candidate: Candidate) -> tuple[Self, FeatureDefinition]:
        validation_values = candidate.values[: self.validation_model.fit_count]
        extended_evaluator = replace(
            self,
            scoring_model=self.model.add_columns([candidate.values]),
            validation_model=self.validation_model.add_columns([validation_values]),
            key_capacity=self.key_capacity - candidate.key_count,
            state_capacity=self.state_capacity - candidate.state_size,
            features=(*self.features, candidate.feature),
        )
        return extended_evaluator, candidate.feature
