"""Cross-fitted selection for small datasets: each row is scored with out-of-fold statistics."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.selection.fold_statistics import (
    compute_min_id_count,
    compute_smoothed_means,
    sum_other_folds,
)
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.records import Candidate, FeatureDefinition, FieldIndices
from featurelab.selection.rows import FOLD_FIELD, Rows, sample_validation_rows
from featurelab.selection.score_test import compute_z_scores
from featurelab.selection.space import CrossSpace
from featurelab.selection.working_model import WorkingModel
from featurelab.spec.backends.polars import assign_folds
from featurelab.spec.folds import ALL_FOLDS, FOLDS
from featurelab.spec.keys import assign_keys

COMMON_VALUE_COUNT = 100  # rows; the effect of such a value hardly needs cross-fitting
SHRINKAGES = (5, 50)  # added to a key's Hessian: for a strong effect, and for a weak one
CENTERING_SWEEPS = 2
EXTRA_HASH_BITS = 2


def sample_cross_fit_rows(space: CrossSpace, seed: int, device: torch.device) -> Rows:
    """Return a sample of the training and validation rows, with a fold for each row.

    A validation row has the fold `ALL_FOLDS`, unless its group also occurs in the training rows.
    """
    dataset, rng = space.dataset, np.random.default_rng([seed, 3])
    train_sample, (valid_indices, valid_targets) = (
        dataset.load_sample("train"),
        sample_validation_rows(dataset),
    )
    train_codes = space.get_all_codes(train_sample)
    valid_codes = space.get_all_codes(dataset.load_split("valid", len(valid_targets)))
    field_codes = list(map(np.concatenate, zip(train_codes, valid_codes, strict=True)))
    valid_folds = np.full(len(valid_targets), ALL_FOLDS)
    if train_sample.groups is not None and valid_targets.groups is not None:
        # A group that recurs on later days keeps its fold, so that no cross is a proxy for it.
        group_folds = rng.integers(
            FOLDS, size=max(train_sample.groups.max(), valid_targets.groups.max()) + 1
        )
        train_folds, is_returning = (
            group_folds[train_sample.groups],
            np.isin(valid_targets.groups, train_sample.groups),
        )
        valid_folds[is_returning] = group_folds[valid_targets.groups[is_returning]]
    elif space.folds and space.folds.by == "day":
        train_folds = assign_folds(space.folds, [train_codes[len(dataset.feature_names)]]).folds
    else:  # not the spec's folds, which a cross of all their columns would determine
        train_folds = rng.integers(FOLDS, size=len(train_sample))
    return Rows(
        Targets.concatenate_rows(train_sample, valid_targets),
        np.r_[sample_row_indices(dataset.row_counts["train"], len(train_sample)), valid_indices],
        np.r_[train_folds, valid_folds].astype(np.int32),
        fit_end=len(train_sample),
        scoring_start=0,
        validation_start=len(train_sample),
        load_codes=field_codes.__getitem__,
        sizes={**space.sizes, FOLD_FIELD: FOLDS + 2},
        device=device,
        sampling_scales=np.ones(len(train_sample), np.float32),
    )


@dataclass(frozen=True, eq=False)
class CrossFitEvaluator(KeyEvaluator):
    """An evaluator whose design matrix has the reference scores and one column per feature."""

    has_main_effects: bool = False
    # Rows of one fold are dependent: they are of the same days or groups, or of one list.
    is_clustered: bool = False
    is_cross_fitted = True

    @classmethod
    def create(cls, space: CrossSpace, rows: Rows, scores: np.ndarray) -> Self:
        """Return an evaluator fitted to out-of-fold `scores`, with an intercept per clustered fold.

        A fold with many positives has lower out-of-fold means than the other folds. Without the
        fold's intercept, the model would infer the fold's labels from those means.
        """
        design_columns, has_fold = [scores, np.ones(len(scores))], rows.folds != ALL_FOLDS
        for fold in np.unique(rows.folds[has_fold]) if space.has_clustered_folds else []:
            design_columns.append(
                ((rows.folds == fold) - np.mean(rows.folds[has_fold] == fold)) * has_fold
            )
        model = WorkingModel(rows.targets, rows.fit_end, rows.to_tensor(np.stack(design_columns)))
        return cls(space, rows, model.scores, model, is_clustered=space.has_clustered_folds)

    def take_rows(self, indices: np.ndarray) -> Self:
        has_repeats = bool((indices[1:] == indices[:-1]).any())
        return replace(super().take_rows(indices), is_clustered=self.is_clustered or has_repeats)

    def _add_columns(self, columns: Sequence[Tensor]) -> Self:
        extended_model = self.model.add_columns(columns)
        return replace(self, scores=extended_model.scores, fitted_model=extended_model)

    def add_feature(self, candidate: Candidate) -> tuple[Self, FeatureDefinition]:
        return self._add_columns([candidate.values, *candidate.implied_values]), candidate.feature

    def add_main_effects(self, columns: Collection[int] | None = None) -> Self:
        if self.has_main_effects:
            return self
        # A number enters twice: its finest bins are noisy, and a cross could proxy coarser ones.
        binnings = [self.space.binnings[column] for column in self.space.varying_columns]
        fields = sorted({fields[binning_index] for fields in binnings for binning_index in (0, -1)})
        target_means = [
            self.compute_target_means((field,), is_main_effect=True) for field in fields
        ]
        return replace(self._add_columns(target_means), has_main_effects=True)

    def _assign_keys(self, fields: FieldIndices) -> tuple[np.ndarray, int]:
        return assign_keys([self.rows.load_codes(field) for field in fields])

    def compute_key_offsets(self, fields: FieldIndices) -> Tensor:
        """Return each row's offset for the key `fields`, centered to exclude the main effects."""
        rows, fit_end = self.rows, self.rows.fit_end
        (keys, key_upper_bound), min_count = (
            self._assign_keys(fields),
            compute_min_id_count(fit_end),
        )
        has_id = (np.bincount(keys[:fit_end], minlength=key_upper_bound) > min_count) & (
            np.arange(key_upper_bound) > 0
        )
        key_ids, id_count = (has_id.cumsum() * has_id)[keys], 1 + int(has_id.sum())
        sum_by_id = partial(sum_other_folds, key_ids[:fit_end], id_count, rows.folds[:fit_end])
        derivatives = self._derivatives.cpu().numpy()
        gradient, hessian = sum_by_id(derivatives.real), sum_by_id(derivatives.imag)
        example_rows = np.zeros(id_count, int)
        example_rows[key_ids] = np.arange(len(key_ids))
        for field in fields * CENTERING_SWEEPS if len(fields) > 1 else ():
            value_indices = np.unique(rows.load_codes(field)[example_rows], return_inverse=True)[1]
            by_value = sparse.csr_array((np.ones(id_count), (value_indices, np.arange(id_count))))
            gradient -= hessian * (by_value @ gradient / (by_value @ hessian + 1))[value_indices]
        gradient *= sum_by_id() > min_count  # a new row does not count towards an id
        newton_steps = [
            (gradient / (hessian + shrinkage))[key_ids, rows.folds] for shrinkage in SHRINKAGES
        ]
        candidate_offsets = rows.to_tensor(np.stack(newton_steps))
        return candidate_offsets[int(compute_z_scores(self.model, candidate_offsets).argmax())]

    def compute_target_means(self, fields: FieldIndices, is_main_effect: bool = False) -> Tensor:
        (keys, key_upper_bound), fit_end, folds = (
            self._assign_keys(fields),
            self.rows.fit_end,
            self.rows.folds,
        )
        query_folds = folds
        if is_main_effect and self.space.has_clustered_folds:
            # Without the days or groups of a fold, a common value's mean would fall where its
            # labels rise, and any cross with it would show a gain from correcting that bias.
            is_common = np.bincount(keys[:fit_end], minlength=key_upper_bound) >= COMMON_VALUE_COUNT
            query_folds = np.where(is_common[keys], ALL_FOLDS, folds)
        smoothed_means = compute_smoothed_means(
            keys[:fit_end],
            key_upper_bound,
            folds[:fit_end],
            self.rows.targets[:fit_end],
            keys,
            query_folds,
        )
        return self.rows.to_tensor(np.nan_to_num(smoothed_means))

    def count_keys(self, fields: FieldIndices) -> tuple[np.ndarray, Tensor]:
        (keys, key_upper_bound), fit_end, folds = (
            self._assign_keys(fields),
            self.rows.fit_end,
            self.rows.folds,
        )
        if self.is_clustered:
            key_counts = sum_other_folds(keys[:fit_end], key_upper_bound, folds[:fit_end])[
                keys, folds
            ]
        else:  # leaving out the row approximates leaving out its fold, and is much faster
            key_counts = np.bincount(keys[:fit_end], minlength=key_upper_bound)[keys]
            key_counts[:fit_end] -= 1
        return keys, self.rows.to_tensor(key_counts * (keys > 0))

    def _compute_screening_offsets(self, field_sets: Sequence[FieldIndices]) -> Tensor:
        def sum_by_key(field_sets: Sequence[FieldIndices]) -> Tensor:
            keys, derivative_sums = self._build_key_batch(field_sets, EXTRA_HASH_BITS)
            return derivative_sums.index_select(0, keys.view(-1)).view(keys.shape)

        excluded_sums = self._derivatives
        if self.is_clustered:
            excluded_sums = sum_by_key([(*fields, FOLD_FIELD) for fields in field_sets])
        derivative_sums = sum_by_key(field_sets).sub_(excluded_sums)
        return derivative_sums.real / derivative_sums.imag.clamp(min=0).add_(SHRINKAGES[0])
