"""The base class of the cross-fit and holdout evaluators, including their acceptance test."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from featurelab.selection.evaluator import Evaluator
from featurelab.selection.halving import sample_by_value
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import Candidate, ColumnIndices, FieldIndices, Trial
from featurelab.selection.rows import Rows
from featurelab.selection.score_test import compute_p_value
from featurelab.selection.working_model import WorkingModel

MAX_BATCH_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 26}  # sets × rows


@dataclass(frozen=True, eq=False)
class KeyEvaluator(Evaluator):
    """An evaluator of per-key statistics that exclude each scored row's own label."""

    rows: Rows
    scores: Tensor  # the working model's, for every row
    fitted_model: WorkingModel | None = None  # by default, a calibration of `scores`
    is_cross_fitted: ClassVar[bool]

    @abstractmethod
    def compute_key_offsets(self, fields: FieldIndices) -> Tensor:
        """Return the regularized Newton step of each row's key, or 0 if the key has no id.

        A key has no id if it is too rare.
        """

    @abstractmethod
    def compute_target_means(self, fields: FieldIndices, is_main_effect: bool = False) -> Tensor:
        """Return the smoothed label mean of each row's key on the link scale, or 0 if undefined."""

    @abstractmethod
    def count_keys(self, fields: FieldIndices) -> tuple[np.ndarray, Tensor]:
        """Return each row's key index for `fields`, and the key's count in other training rows."""

    @abstractmethod
    def _compute_screening_offsets(self, field_sets: Sequence[FieldIndices]) -> Tensor:
        """Return the Newton step of each scoring row's key, with a fixed shrinkage.

        The result has shape (len(field_sets), scoring rows).
        """

    @cached_property
    def model(self) -> WorkingModel:
        rows, scoring_start = self.rows, self.rows.scoring_start
        design_matrix = torch.stack(
            [self.scores[scoring_start:], torch.ones_like(self.scores[scoring_start:])]
        )
        return self.fitted_model or WorkingModel(
            rows.targets[scoring_start:], rows.validation_start - scoring_start, design_matrix
        )

    @property
    def row_count(self) -> int:
        return self.rows.validation_start

    @property
    def loss(self) -> float:
        model = self.model
        start_index = model.fit_count if self.space.has_disjoint_validation else 0
        return float(
            np.average(model.losses[start_index:], weights=model.targets.weights[start_index:])
        )

    def take_rows(self, indices: np.ndarray) -> Self:
        """Return an evaluator of the rows at the sorted `indices`, with the same scores."""
        scores = self.scores[torch.from_numpy(indices).to(self.rows.device)]
        return replace(self, rows=self.rows.take_rows(indices), scores=scores, fitted_model=None)

    def sample_rows(self, anchor: int, fraction: float, seed: int) -> Self:
        """Return an evaluator on about `fraction` of the training rows, sampled by column `anchor`.

        If the scoring rows are disjoint from the fit rows, they form at most half of the sample.
        """
        if fraction >= 1:
            return self
        scoring_start, scoring_end = self.rows.scoring_start, self.row_count
        range_fractions = [(scoring_end, fraction)]
        if scoring_start:
            scoring_count = min(scoring_end - scoring_start, fraction * scoring_end / 2)
            fit_fraction = (fraction * scoring_end - scoring_count) / scoring_start
            range_fractions = [
                (scoring_start, fit_fraction),
                (scoring_end, scoring_count / (scoring_end - scoring_start)),
            ]
        anchor_codes = self.rows.load_codes(self.space.binnings[anchor][0])
        return self.take_rows(
            np.flatnonzero(sample_by_value(anchor_codes, range_fractions, [seed, anchor]))
        )

    @cached_property
    def _derivatives(self) -> Tensor:
        """Each training row's negative gradient (real part) and Hessian (imaginary part).

        The complex representation allows one pass to sum both.
        """
        labels, weights = (
            row_values[: self.row_count] for row_values in self.rows.labels_and_weights
        )
        compute_derivatives = self.rows.targets.objective.compute_gradient_hessian
        return torch.complex(*compute_derivatives(labels, self.scores[: self.row_count], weights))

    @cached_property
    def _scoring_terms(self) -> tuple[Tensor, Tensor]:
        """The negative gradient of each scoring row, and the variance of each gradient."""
        scoring_slice = slice(self.rows.scoring_start, self.row_count)
        derivatives, weights = (
            self._derivatives[scoring_slice],
            self.rows.labels_and_weights[1][scoring_slice],
        )
        return derivatives.real.contiguous(), derivatives.imag * weights

    def score_keys(self, field_sets: Sequence[FieldIndices]) -> np.ndarray:
        """Return the z-score of the per-key offsets of each of `field_sets` on the scoring rows."""
        gradient, variance = self._scoring_terms
        batch_size = max(1, MAX_BATCH_ELEMENTS[self.rows.device.type] // max(self.row_count, 1))
        z_scores = []
        for batch_start in range(0, len(field_sets), batch_size):
            key_offsets = self._compute_screening_offsets(
                field_sets[batch_start : batch_start + batch_size]
            )
            z_scores.append(
                key_offsets @ gradient / (key_offsets.square_() @ variance + 1e-30).sqrt()
            )
        return torch.cat(z_scores).cpu().numpy()

    def _build_key_batch(
        self, field_sets: Sequence[FieldIndices], extra_bits: int
    ) -> tuple[Tensor, Tensor]:
        """Return the key indices of `field_sets`, and each key's derivative sum over the fit rows.

        The indices have shape (len(field_sets), training rows) and refer to one shared array of
        sums.
        """
        rows, total_key_count = self.rows, 0
        keys = torch.empty(len(field_sets), self.row_count, dtype=torch.int32, device=rows.device)
        for set_keys, fields in zip(keys, field_sets, strict=True):
            key_offset, total_key_count = (
                total_key_count,
                total_key_count + rows.write_keys(fields, set_keys, extra_bits),
            )
            if key_offset:
                set_keys.add_(key_offset)
        derivatives = self._derivatives[: rows.fit_end].expand(len(keys), -1).reshape(-1)
        derivative_sums = derivatives.new_zeros(total_key_count)
        return keys, derivative_sums.index_add_(0, keys[:, : rows.fit_end].reshape(-1), derivatives)

    def choose_binnings(self, columns: ColumnIndices) -> FieldIndices:
        """Return the fields of `columns`, greedily choosing the best binning per numeric column."""
        if columns not in self._binnings:
            fields = self.space.get_default_fields(columns)
            for column_index, column in enumerate(columns):
                if len(binnings := self.space.binnings[column]) > 1:
                    candidate_field_sets = [
                        (*fields[:column_index], field, *fields[column_index + 1 :])
                        for field in binnings
                    ]
                    fields = candidate_field_sets[
                        int(self.score_keys(candidate_field_sets).argmax())
                    ]
            self._binnings[columns] = fields
        return self._binnings[columns]

    @cached_property
    def _binnings(self) -> dict[ColumnIndices, FieldIndices]:
        return {}

    def test_candidate(
        self, candidate: Candidate, threshold: float, policy: AcceptancePolicy
    ) -> Trial:
        model, scored_values = self.model, self.get_scored_values(candidate)
        cluster_ids = (
            None if candidate.cluster_ids is None else candidate.cluster_ids[-len(scored_values) :]
        )
        is_cross_fitted = self.is_cross_fitted and not candidate.is_label_free
        p_value = compute_p_value(model, scored_values, is_cross_fitted, cluster_ids)
        if candidate.is_two_sided:  # the hypothesis count covers both signs
            p_value = min(
                p_value, compute_p_value(model, -scored_values, is_cross_fitted, cluster_ids)
            )
        trial = Trial(candidate.feature.columns, p_value, threshold)
        if p_value > threshold:
            return trial
        extended_model = model.add_columns([scored_values, *candidate.implied_values])
        extended_losses = model.compute_losses(
            model.scores.lerp(extended_model.scores, policy.validation_step)
        )
        loss_reduction, standard_error = model.validation_targets.estimate_mean(
            (model.losses - extended_losses)[model.fit_count :]
        )
        if self.space.has_disjoint_validation:  # the few validation days can only reject
            is_certain = p_value < policy.certain_fraction * threshold
            min_z = 0 if is_certain else policy.min_disjoint_validation_z
        else:  # for a label-free feature, the training rows alone can be conclusive
            is_certain = candidate.is_label_free and p_value < policy.certain_p_value
            min_z = policy.min_validation_z
        validation_z_score = loss_reduction / max(standard_error, 1e-30)
        is_accepted = (
            validation_z_score > min_z
            and model.mean_loss - extended_model.mean_loss > candidate.min_gain
        )
        return replace(
            trial, validation_z=validation_z_score, is_accepted=is_accepted, is_certain=is_certain
        )
