"""Holdout selection for large datasets: key statistics are fitted and scored on disjoint rows."""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from featurelab.data.targets import Targets
from featurelab.models.backfit import Backfit, BackfitRows, Term
from featurelab.models.inputs import Column
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import Candidate, FeatureDefinition, FieldIndices
from featurelab.selection.rows import Rows, sample_validation_rows
from featurelab.selection.space import MIN_FOLD_DAYS, CrossSpace

MAX_RARE_SCORING_ROWS = 250_000  # of the rarer label; more would only confirm negligible gains
MIN_SCORING_CLUSTERS = 4  # days or groups, to estimate their variance
# Rows of the commoner label for each of the rarer. At 8, they keep 8/9 of their information.
FIT_RATIO, SCORING_RATIO = 8, 6
SHRINKAGE = 50.0  # added to a key's Hessian; it lies between the best for dense and sparse sets
MAX_NEWTON_STEPS, MIN_STEP_SAVING = 6, 5.0  # for an accepted key; the saving is in summed loss
EXTRA_COUNT_HASH_BITS = 2


def sample_holdout_rows(
    space: CrossSpace, seed: int, device: torch.device, directory: Path
) -> Rows:
    """Return a label-stratified row sample, with codes memory-mapped from files in `directory`.

    The `folds` of the result partition the rows into two halves that share no group.
    """
    dataset, rng = space.dataset, np.random.default_rng([seed, 4])
    train_targets = Targets.concatenate_rows(dataset.load_split("train", with_codes=False))
    is_fit, is_scoring = _split_training_rows(train_targets, rng)
    sample_rows = train_targets.objective.sample_rows
    fit_indices, fit_scales = sample_rows(train_targets.labels, is_fit, FIT_RATIO, rng)
    scoring_indices, scoring_scales = sample_rows(
        train_targets.labels, is_scoring, SCORING_RATIO, rng, MAX_RARE_SCORING_ROWS
    )
    valid_indices, valid_targets = sample_validation_rows(dataset)
    if train_targets.groups is not None and valid_targets.groups is not None:
        # A cross could be a proxy for a group that it was fitted on.
        is_usable = ~np.isin(valid_targets.groups, train_targets.groups[is_fit])
        is_usable |= not is_usable.any()
        valid_indices, valid_targets = valid_indices[is_usable], valid_targets[is_usable]
    indices_by_split = {"train": np.r_[fit_indices, scoring_indices], "valid": valid_indices}
    targets = Targets.concatenate_rows(train_targets[indices_by_split["train"]], valid_targets)
    scaled_weights = (
        targets.weights * np.r_[fit_scales, scoring_scales, np.ones(len(valid_targets))]
    )
    targets = replace(
        targets, labels=targets.labels.astype("f4"), weights=scaled_weights.astype("f4")
    )
    group_ids = np.arange(len(targets)) if targets.groups is None else targets.groups

    @cache
    def load_codes(field: int) -> np.ndarray:
        with tempfile.TemporaryFile(dir=directory) as backing_file:
            dtype = np.uint8 if space.sizes[field] <= 256 else np.int32
            codes = np.memmap(backing_file, dtype, "w+", shape=len(targets))
        split_codes = [
            space.load_codes(field, split)[row_indices]
            for split, row_indices in indices_by_split.items()
        ]
        return np.concatenate(split_codes, out=codes.view(np.ndarray), casting="unsafe")

    return Rows(
        targets,
        np.concatenate([*indices_by_split.values()], dtype=np.int32),
        rng.integers(2, size=group_ids.max() + 1, dtype=np.int8)[group_ids],
        fit_end=len(fit_indices),
        scoring_start=len(fit_indices),
        validation_start=len(indices_by_split["train"]),
        load_codes=load_codes,
        sizes=space.sizes,
        device=device,
        sampling_scales=fit_scales,
    )


def _split_training_rows(train: Targets, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the boolean masks `(is_fit, is_scoring)` over the rows of `train`.

    About half of the days, groups or rows are selected for scoring, or fewer if `train` is very
    large. The masks share no day and no group, since a cross could otherwise be a proxy for a day
    or group. If `train` has both, a row is unused when only one of its day and its group is
    selected.
    """
    clusterings = [
        (
            cluster_ids,
            np.unique(cluster_ids)
            if cluster_ids is train.days
            else rng.permutation(np.unique(cluster_ids)),
        )
        for cluster_ids, min_count in ((train.days, MIN_FOLD_DAYS), (train.groups, 2))
        if cluster_ids is not None and len(np.unique(cluster_ids)) >= min_count
    ]
    rare_count = min(train.labels.sum(), len(train) - train.labels.sum())
    scoring_fraction = min(
        0.5, (MAX_RARE_SCORING_ROWS / rare_count) ** (1 / max(len(clusterings), 1))
    )
    scoring_masks = []
    for cluster_ids, distinct_cluster_ids in clusterings:
        sample_size = min(
            len(distinct_cluster_ids) // 2,
            max(round(scoring_fraction * len(distinct_cluster_ids)), MIN_SCORING_CLUSTERS),
        )
        evenly_spaced = (np.arange(sample_size) + 0.5) * len(distinct_cluster_ids) / sample_size
        scoring_masks.append(np.isin(cluster_ids, distinct_cluster_ids[evenly_spaced.astype(int)]))
    scoring_masks = scoring_masks or [rng.random(len(train), np.float32) < scoring_fraction]
    is_fit, is_scoring = ~np.logical_or.reduce(scoring_masks), np.logical_and.reduce(scoring_masks)
    # A mask is almost empty if the groups nearly determine the days.
    if min(is_fit.mean(), is_scoring.mean()) < scoring_fraction**2 / 10:
        return ~scoring_masks[-1], scoring_masks[-1]
    return is_fit, is_scoring


@dataclass(frozen=True, eq=False)
class HoldoutEvaluator(KeyEvaluator):
    """An evaluator that accumulates features in `scores`, so its memory use is constant."""

    fitted_columns: frozenset[int] = frozenset()  # whose main effects `scores` has
    is_cross_fitted = False

    def _create_backfit(self, scores: Tensor) -> Backfit:
        """Return a `Backfit` model whose steps update `scores` in place."""
        labels, weights = self.rows.labels_and_weights
        row_slices = slice(self.rows.fit_end), slice(self.rows.fit_end, None)
        objective = self.rows.targets.objective
        return Backfit(
            *(
                BackfitRows(labels[row_slice], weights[row_slice], scores[row_slice], objective)
                for row_slice in row_slices
            )
        )

    def _split_rows(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values[: self.rows.fit_end], values[self.rows.fit_end :]

    def _build_keys(self, fields: FieldIndices, extra_bits: int = 0) -> tuple[Tensor, int]:
        keys = torch.empty_like(self.scores, dtype=torch.int32)
        return keys, self.rows.write_keys(fields, keys, extra_bits)

    def add_main_effects(self, columns: Collection[int] | None = None) -> Self:
        if columns is None:
            columns = set(self.space.varying_columns) - self.fitted_columns
        column_indices, scores = sorted(columns), self.scores.clone()
        is_numeric = self.space.dataset.is_numeric
        terms = [
            Term.from_column(Column(self.rows.sizes[column], is_numeric[column]))
            for column in column_indices
        ]
        if terms:
            self._create_backfit(scores).fit(
                terms,
                lambda index: self._split_rows(self.rows.get_codes(column_indices[index]).int()),
            )
        return replace(self, scores=scores, fitted_columns=self.fitted_columns | set(columns))

    def add_feature(self, candidate: Candidate) -> tuple[Self, FeatureDefinition]:
        if not candidate.is_key_effect:
            design_columns = [candidate.values, *candidate.implied_values]
            slope, intercept, *coefficients = self.model.add_columns(
                design_columns
            ).coefficients.tolist()
            scores = sum(
                map(torch.mul, design_columns, coefficients), self.scores * slope + intercept
            )
            return replace(self, scores=scores), candidate.feature
        keys, tuned_term = self._fit_term(candidate.feature.fields)
        term = Term(tuned_term.size, tuned_term.variance, is_tuned=False)
        scores = self.scores.clone()
        for _ in range(MAX_NEWTON_STEPS):
            term, loss_reduction = self._create_backfit(scores).apply_step(
                term, *self._split_rows(keys)
            )
            # Rescale, since earlier effects were attenuated while a strong cross was omitted.
            calibration_model = replace(self, scores=scores).model
            scores.mul_(calibration_model.coefficients[0]).add_(calibration_model.coefficients[1])
            if loss_reduction < MIN_STEP_SAVING:
                break
        mean_hessian = (
            float(calibration_model.hessian.sum())
            / calibration_model.targets.weights[: calibration_model.fit_count].sum()
        )
        fitted_feature = replace(
            candidate.feature, prior_rows=float(1 / (term.variance * mean_hessian))
        )
        return replace(self, scores=scores), fitted_feature

    def _fit_term(self, fields: FieldIndices) -> tuple[Tensor, Term]:
        """Return each row's key index for `fields`, and a `Term` with one Newton step per key.

        The prior variance of the step is tuned on the held-out rows.
        """
        if fields not in self._last_term:
            self._last_term.clear()
            keys, key_upper_bound = self._build_keys(fields)
            term, _ = self._create_backfit(self.scores).propose_step(
                Term(key_upper_bound), *self._split_rows(keys)
            )
            self._last_term[fields] = keys, term
        return self._last_term[fields]

    @cached_property
    def _last_term(self) -> dict[FieldIndices, tuple[Tensor, Term]]:
        return {}

    def compute_key_offsets(self, fields: FieldIndices) -> Tensor:
        keys, term = self._fit_term(fields)
        key_offsets = term.offsets
        if self.rows.sampling_scales.mean() < 2:  # otherwise one sampled row represents two
            key_offsets = key_offsets * (
                keys[: self.rows.fit_end].bincount(minlength=term.size) > 1
            )
        return key_offsets.index_select(0, keys)

    def compute_target_means(self, fields: FieldIndices, is_main_effect: bool = False) -> Tensor:
        """Return label means relative to `scores`, since the model has no columns to adjust for."""
        keys, term = self._fit_term(fields)
        return term.offsets.index_select(0, keys)

    def count_keys(self, fields: FieldIndices) -> tuple[np.ndarray, Tensor]:
        keys, key_upper_bound = self._build_keys(fields, EXTRA_COUNT_HASH_BITS)
        sample_mask, fit_end = self._count_sample_mask, self.rows.fit_end
        key_counts = sample_mask.new_zeros(key_upper_bound).index_add_(
            0, keys[:fit_end], sample_mask
        )
        key_counts = key_counts.index_select(0, keys)
        key_counts[:fit_end] -= sample_mask
        return keys.cpu().numpy(), key_counts

    @cached_property
    def _count_sample_mask(self) -> Tensor:
        """A 0/1 mask that subsamples the fit rows to restore the original label proportions."""
        sampling_scales = self.rows.sampling_scales
        uniform_draws = np.random.default_rng(0).random(len(sampling_scales), np.float32)
        return self.rows.to_tensor(uniform_draws * sampling_scales.max(initial=1) < sampling_scales)

    def _compute_screening_offsets(self, field_sets: Sequence[FieldIndices]) -> Tensor:
        keys, derivative_sums = self._build_key_batch(field_sets, 0)
        scoring_keys = keys[:, self.rows.scoring_start :]
        key_offsets = derivative_sums.real / (derivative_sums.imag + SHRINKAGE)
        return key_offsets.index_select(0, scoring_keys.reshape(-1)).view(scoring_keys.shape)
