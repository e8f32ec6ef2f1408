"""The forward-selection loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Generic

import numpy as np

from featurelab.data.targets import Targets
from featurelab.selection.family import EvaluatorType, FeatureFamily
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import Candidate, FeatureDefinition, Proposal, Trial

MAX_POOL_VALUES = 100_000_000  # candidates × rows; the weakest candidates beyond it are dropped


@dataclass(frozen=True)
class Selection(Generic[EvaluatorType]):
    """The accepted features, an evaluator whose model includes them, and all completed trials."""

    evaluator: EvaluatorType
    features: tuple[FeatureDefinition, ...] = ()
    trials: tuple[Trial, ...] = ()

    def add_candidate(self, candidate: Candidate) -> "Selection[EvaluatorType]":
        evaluator, feature = self.evaluator.add_feature(candidate)
        feature = replace(feature, gain=self.evaluator.loss - evaluator.loss)
        return Selection(evaluator, (*self.features, feature), self.trials)


def select_forward(
    families: Sequence[FeatureFamily[EvaluatorType]],
    proposals: Iterable[Proposal],
    selection: Selection[EvaluatorType],
    policy: AcceptancePolicy,
    budget: int,
) -> Selection[EvaluatorType]:
    """Return `selection` extended greedily by up to `budget` features that pass their tests.

    All `families` generate candidates for each of `proposals`. If no candidate reaches
    `policy.min_z`, the top candidate is still tested, so that an empty result has a rejected
    candidate to report.
    """
    by_name = {family.name: family for family in families}
    by_columns = {proposal.columns: proposal for proposal in proposals}
    candidate_pool = _build_pool(families, by_columns.values(), selection.evaluator)
    initial_selection, z_scores, certain_count = selection, None, 0
    # For pruning: the accepted candidates, and the validation losses after each.
    accepted_candidates, validation_losses = list[Candidate](), list[np.ndarray]()
    while candidate_pool and len(selection.features) < len(initial_selection.features) + budget:
        evaluator = selection.evaluator
        z_scores = evaluator.score_batch(candidate_pool) if z_scores is None else z_scores
        ranked_candidates = [
            (candidate_pool[pool_index], z_scores[pool_index])
            for pool_index in np.argsort(-z_scores, kind="stable")
        ]
        if (is_weak := ranked_candidates[0][1] < policy.min_z) and selection.trials:
            break
        feature = ranked_candidates[0][0].feature
        for other_candidate, z_score in ranked_candidates:
            is_close = z_score >= max(
                policy.min_z, policy.subset_fraction * ranked_candidates[0][1]
            )
            if is_close and set(other_candidate.feature.columns) < set(feature.columns):
                feature = other_candidate.feature
        family, proposal = by_name[feature.family], by_columns[feature.columns]
        candidate = family.choose_candidate(
            [
                scored_candidate
                for scored_candidate in ranked_candidates
                if scored_candidate[0].feature.columns == feature.columns
            ]
        )
        pool_index = candidate_pool.index(candidate)
        z_score, z_scores = z_scores[pool_index], np.delete(z_scores, pool_index)
        del candidate_pool[pool_index]
        cross_order = len(proposal.columns)
        hypothesis_count = proposal.hypothesis_count or family.count_hypotheses(
            evaluator, cross_order
        )
        p_value_threshold = policy.compute_p_value_threshold(
            len(selection.features), hypothesis_count
        )
        if z_score < policy.compute_min_z(p_value_threshold) and selection.trials:
            continue
        if not family.is_static:
            recomputed_candidates = materialize_proposal(families, proposal, evaluator)
            candidate = next(
                recomputed_candidate
                for recomputed_candidate in recomputed_candidates
                if recomputed_candidate.feature.variant == candidate.feature.variant
            )
        trial = evaluator.test_candidate(candidate, p_value_threshold, policy)
        selection = replace(selection, trials=(*selection.trials, trial))
        if trial.is_accepted and not is_weak:
            selection, z_scores = selection.add_candidate(candidate), None
            if policy.prunes_tail:
                accepted_candidates.append(candidate)
                validation_losses.append(selection.evaluator.model.validation_losses)
                certain_count = len(accepted_candidates) if trial.is_certain else certain_count
    if not accepted_candidates:
        return selection
    initial_model = initial_selection.evaluator.model
    confirmed_count = count_confirmed_features(
        initial_model.validation_targets,
        [initial_model.validation_losses, *validation_losses],
        policy,
    )
    if (confirmed_count := max(confirmed_count, certain_count)) == len(accepted_candidates):
        return selection
    # The model is refitted, or a pruned feature would suppress later candidates.
    pruned_selection = reduce(
        Selection.add_candidate, accepted_candidates[:confirmed_count], initial_selection
    )
    return replace(pruned_selection, trials=selection.trials)


def materialize_proposal(
    families: Sequence[FeatureFamily[EvaluatorType]], proposal: Proposal, evaluator: EvaluatorType
) -> list[Candidate]:
    """Return the highest-scoring candidate of each variant of `proposal`.

    Each candidate's `implied_values` include the values of the variant's other candidates, so that
    no superset of the columns is accepted for the gain of those candidates.
    """
    by_variant = defaultdict(list)
    for family in families:
        for candidate in family.materialize_batch(evaluator, proposal.columns):
            feature = replace(candidate.feature, proposed_by=proposal.proposed_by)
            by_variant[feature.variant].append(replace(candidate, feature=feature))
    top_candidates = []
    for candidates in by_variant.values():
        if len(candidates) > 1:
            weighted_z_scores = evaluator.score_batch(candidates) * [
                candidate.preference for candidate in candidates
            ]
            weighted_z_scores[[not candidate.values.any() for candidate in candidates]] = -np.inf
            candidates = [
                candidates[candidate_index]
                for candidate_index in np.argsort(-weighted_z_scores, kind="stable")
            ]
        top_candidate, *alternatives = candidates
        implied_values = (
            *top_candidate.implied_values,
            *(alternative.values for alternative in alternatives),
        )
        top_candidates.append(replace(top_candidate, implied_values=implied_values))
    return top_candidates


def _build_pool(
    families: Sequence[FeatureFamily[EvaluatorType]],
    proposals: Iterable[Proposal],
    evaluator: EvaluatorType,
) -> list[Candidate]:
    """Return the highest-scoring candidates of `proposals`, within `MAX_POOL_VALUES`.

    A candidate that will be recomputed retains only the values of the scored rows.
    """
    candidate_pool: list[Candidate] = []
    for proposal in proposals:
        for candidate in materialize_proposal(families, proposal, evaluator):
            if not all(family.is_static for family in families):
                scored_values = evaluator.get_scored_values(candidate).clone()
                candidate = replace(
                    candidate, values=scored_values, implied_values=(), cluster_ids=None
                )
            candidate_pool.append(candidate)
        if candidate_pool and len(candidate_pool) * len(candidate_pool[0].values) > MAX_POOL_VALUES:
            ranked_indices = np.argsort(-evaluator.score_batch(candidate_pool), kind="stable")
            candidate_pool = [
                candidate_pool[pool_index]
                for pool_index in ranked_indices[: 3 * len(candidate_pool) // 4 or 1]
            ]
    return candidate_pool


def count_confirmed_features(
    targets: Targets, losses: list[np.ndarray], policy: AcceptancePolicy
) -> int:
    """Return the number of leading features that significantly reduce the validation loss.

    `losses[i]` contains the per-row losses of the model with the first `i` features.
    """
    loss_reductions = [targets.estimate_mean(losses[0] - row_losses) for row_losses in losses]
    significant_reductions = [
        (loss_reduction, feature_count)
        for feature_count, (loss_reduction, standard_error) in enumerate(loss_reductions)
        if loss_reduction > standard_error
    ]
    total_saving, best_count = max(significant_reductions, default=(0, 0))
    for feature_count in range(1, best_count):  # prune the noise that follows a strong feature
        loss_reduction, standard_error = targets.estimate_mean(
            losses[feature_count] - losses[best_count]
        )
        if loss_reduction < min(
            policy.negligible_fraction * total_saving, policy.negligible_z * standard_error
        ):
            return feature_count
    return best_count
