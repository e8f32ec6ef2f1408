"""Compute held-out scores of the reference model, against which feature gains are measured."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from featurelab.data.sampling import sample_row_indices
from featurelab.data.targets import Targets
from featurelab.models.inputs import Examples, Model
from featurelab.models.learner import Setting
from featurelab.models.logistic import Logistic, fit_logistic, fit_or_backfit_logistic
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import Arm, read_regression
from featurelab.selection.cross_fit import (
    COMMON_VALUE_COUNT,
    CrossFitEvaluator,
    sample_cross_fit_rows,
)
from featurelab.selection.holdout import HoldoutEvaluator, sample_holdout_rows
from featurelab.selection.key_evaluator import KeyEvaluator
from featurelab.selection.rows import Rows, sample_validation_rows
from featurelab.selection.space import CrossSpace
from featurelab.selection.temporal import ScoredRows

MODEL_FOLD_COUNT = 5  # each combines several folds of the rows
MAX_FIT_ROWS = 1_000_000  # for each out-of-fold model, and for each block of its predictions
EARLY_FRACTION = 0.4  # of the training rows; a model of these scores the others
MAX_COMMON_COLUMN_SIZE = 100  # a rate may replace a larger column's effects, so those get a slope


@dataclass(frozen=True)
class ReferenceModel:
    """A learner name and its tuned setting. If the reference is None, an additive model is used."""

    name: str
    setting: Setting

    def fit(self, arm: Arm, train: Examples, seed: int) -> Model:
        row_limits = arm.data.sample_row_count, arm.data.sample_row_count // 2
        problem = replace(arm.adapt_to_model(self.name).build_problem(*row_limits), train=train)
        return create_learner(self.name).fit(problem, self.setting, seed, "cpu")[0]


def create_key_evaluator(
    baseline: Arm,
    reference: ReferenceModel | None,
    seed: int,
    device: torch.device,
    directory: Path,
) -> KeyEvaluator:
    """Return a `CrossFitEvaluator` for `baseline`, or a `HoldoutEvaluator` for a long log.

    The `HoldoutEvaluator` stores its files in `directory`.
    """
    dataset, space = baseline.data, CrossSpace(baseline.data)
    if not dataset.is_long:
        rows = sample_cross_fit_rows(space, seed, device)
        if reference:
            scores = _predict_out_of_fold(baseline, reference, rows, seed)
        else:
            scores = _predict_additive(baseline, rows, space.has_clustered_folds)
        return CrossFitEvaluator.create(space, rows, scores)
    rows = sample_holdout_rows(space, seed, device, directory)
    if reference:
        scores = _predict_out_of_fold(baseline, reference, rows, seed)
        return HoldoutEvaluator(space, rows, rows.to_tensor(scores))
    if dataset.has_base:
        base_scores = (
            dataset.load_split(split_name, with_codes=False).base
            for split_name in ("train", "valid")
        )
        scores = rows.gather_values(*base_scores)
    else:
        mean_label = np.average(rows.targets.labels, weights=rows.targets.weights)
        scores = np.full(
            len(rows.targets), rows.targets.objective.compute_link(mean_label), np.float32
        )
    input_columns = [
        column_index
        for column_index in space.varying_columns
        if column_index < dataset.model_input_count
    ]
    return HoldoutEvaluator(space, rows, rows.to_tensor(scores)).add_main_effects(input_columns)


def _predict_additive(baseline: Arm, rows: Rows, is_clustered: bool) -> np.ndarray:
    """Return out-of-fold scores of `rows` from a logistic regression on `baseline`.

    If `is_clustered`, codes with at least `COMMON_VALUE_COUNT` rows use the weights that were
    fitted on all folds.
    """
    row_limit, columns = baseline.data.sample_row_count, baseline.load_columns()
    train_examples = baseline.load_examples("train", row_limit)
    fold_indices = rows.folds[: rows.fit_end] % MODEL_FOLD_COUNT
    scores, full_model = np.zeros(len(train_examples)), fit_logistic(columns, train_examples)
    codes = train_examples.codes[:]
    code_counts = [
        np.bincount(codes[:, column_index], minlength=column.size)
        for column_index, column in enumerate(columns)
    ]
    is_common = is_clustered & (np.concatenate(code_counts) >= COMMON_VALUE_COUNT)
    for in_fold in (fold_indices == fold_index for fold_index in np.unique(fold_indices)):
        fold_model = fit_logistic(columns, train_examples.select_rows(~in_fold))
        merged_weights = np.where(is_common, full_model.weights, fold_model.weights)
        scores[in_fold] = train_examples.select_rows(in_fold).compute_logits(
            replace(full_model, weights=merged_weights)
        )
    return np.r_[scores, baseline.load_examples("valid", row_limit // 2).compute_logits(full_model)]


def _predict_out_of_fold(
    baseline: Arm, reference: ReferenceModel, rows: Rows, seed: int
) -> np.ndarray:
    """Return out-of-fold scores of `rows` from `reference`.

    Each fold is scored by a model that is fitted on the training rows of the other folds.
    """
    train_examples, valid_examples = map(
        baseline.adapt_to_model(reference.name).load_examples, ("train", "valid")
    )
    codes = np.empty((len(rows.targets), train_examples.codes.shape[1]), np.int32)
    for column_index in range(codes.shape[1]):
        codes[:, column_index] = rows.gather_values(
            train_examples.codes[:, column_index], valid_examples.codes[:, column_index]
        )
    # The models get the rows' original weights, since a custom model may accept none.
    base_scores = (
        None
        if train_examples.base is None
        else rows.gather_values(train_examples.base, valid_examples.base)
    )
    weights = rows.gather_values(train_examples.weights, valid_examples.weights)
    examples = Examples(
        codes, rows.targets.labels, weights, base_scores, objective=train_examples.objective
    )
    fold_indices, scores = rows.folds % MODEL_FOLD_COUNT, np.zeros(len(examples), np.float32)
    if rows.scoring_start == 0:  # cross-fitting gives most validation rows no fold
        fold_indices[rows.fit_end :] = (
            np.arange(len(fold_indices) - rows.fit_end) % MODEL_FOLD_COUNT
        )
    for fold_index in np.unique(fold_indices):
        fit_indices = np.flatnonzero(fold_indices[: rows.fit_end] != fold_index)
        fit_indices = fit_indices[sample_row_indices(len(fit_indices), MAX_FIT_ROWS)]
        fit_rows, held_out_indices = (
            examples.select_rows(fit_indices),
            np.flatnonzero(fold_indices == fold_index),
        )
        model = reference.fit(baseline, fit_rows, seed)
        for block_indices in np.array_split(
            held_out_indices, 1 + len(held_out_indices) // MAX_FIT_ROWS
        ):
            scores[block_indices] = examples.select_rows(block_indices).compute_logits(model)
        weight_arrays = fit_rows.weights, rows.targets.weights[fit_indices]
        label_means = np.array(
            [np.average(fit_rows.labels, weights=weights) for weights in weight_arrays]
        )
        scores[held_out_indices] += np.diff(
            rows.targets.objective.compute_link(label_means)
        )  # undo sampling
    return scores


def score_later_rows(
    arm: Arm, reference: ReferenceModel | None, seed: int
) -> tuple[ScoredRows, ScoredRows] | None:
    """Return out-of-time scores for the later training rows and the validation rows of `arm`.

    The later training rows are scored by a model fitted on the first `EARLY_FRACTION` of the
    training rows. Return None if the earlier or the later rows have only one distinct label.
    """
    dataset = arm.data
    problem = (arm.adapt_to_model(reference.name) if reference else arm).build_problem()
    event_times, train_examples = (
        dataset.load_times()[dataset.read_row_indices("train")],
        problem.train,
    )
    is_early = event_times <= np.quantile(event_times, EARLY_FRACTION, method="lower")
    if any(
        len(np.unique(train_examples.labels[row_mask])) < 2 for row_mask in (is_early, ~is_early)
    ):
        return None
    if reference:
        train_scores = train_examples.compute_logits(
            reference.fit(arm, train_examples.select_rows(is_early), seed)
        )[None]
        valid_scores = problem.valid.compute_logits(reference.fit(arm, train_examples, seed))[None]
    else:
        early_examples = replace(train_examples, weights=train_examples.weights * is_early)
        train_scores = _compute_terms(
            fit_or_backfit_logistic(replace(problem, train=early_examples)), train_examples
        )
        valid_scores = _compute_terms(read_regression(arm), problem.valid)
    train_targets = Targets.concatenate_rows(dataset.load_split("train", with_codes=False))
    valid_indices, valid_targets = sample_validation_rows(dataset)
    return (
        ScoredRows(dataset.read_row_indices("train"), train_targets, train_scores)[~is_early],
        ScoredRows(
            dataset.read_row_indices("valid")[valid_indices],
            valid_targets,
            valid_scores[:, valid_indices],
        ),
    )


def _compute_terms(model: Logistic, rows: Examples) -> np.ndarray:
    """Return the scores of `model` on `rows`, split into two terms with shape (2, rows).

    Term 1 sums the unordered columns with more than `MAX_COMMON_COLUMN_SIZE` codes. Term 0 sums the
    other columns and the base score.
    """
    score_terms, weight_offset = np.zeros((2, len(rows)), np.float32), 0
    score_terms[0] += 0 if rows.base is None else rows.base
    for column_index, column in enumerate(model.columns):
        is_large = column.size > MAX_COMMON_COLUMN_SIZE and not column.ordered
        score_terms[int(is_large)] += model.weights[weight_offset : weight_offset + column.size][
            rows.codes[:, column_index]
        ]
        weight_offset += column.size
    return score_terms
