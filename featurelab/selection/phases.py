"""The search sequence: single columns in every phase, then each phase's crosses by size."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

from scipy import stats

from featurelab.selection.family import EvaluatorType, FeatureFamily, SearchOptions
from featurelab.selection.forward import Selection, materialize_proposal, select_forward
from featurelab.selection.policy import AcceptancePolicy
from featurelab.selection.records import ColumnIndices, FeatureDefinition, Proposal, Trial

Phase = Sequence[FeatureFamily[EvaluatorType]]  # families that compete; the first one screens


@dataclass(frozen=True)
class SearchResult(Generic[EvaluatorType]):
    features: list[FeatureDefinition]  # in the order in which they joined the model
    cross_trials: list[Trial]  # of the first phase
    additive_evaluator: EvaluatorType  # before any cross


@dataclass(frozen=True)
class Search(Generic[EvaluatorType]):
    """A feature search that measures every gain on the same rows, given the earlier features."""

    phases: Sequence[Phase[EvaluatorType]]
    options: SearchOptions
    policy: AcceptancePolicy
    suggestions: Sequence[Proposal] = ()  # from the detectors
    required: Sequence[ColumnIndices] = ()

    def select_features(self, evaluator: EvaluatorType) -> SearchResult[EvaluatorType]:
        single_column_selections = []
        for phase in self.phases:
            initial_selection = Selection(evaluator)
            proposals, _ = self._propose_sets(phase, initial_selection, 1, [])
            single_column_selections.append(
                self._extend_selection(phase, initial_selection, proposals)
            )
            evaluator = single_column_selections[-1].evaluator
        additive_evaluator = evaluator = evaluator.add_main_effects()
        cross_selections, features = (
            [],
            [feature for selection in single_column_selections for feature in selection.features],
        )
        for phase in self.phases:
            cross_selections.append(
                self._select_crosses(phase, phase[0].add_controls(evaluator), features)
            )
            evaluator = cross_selections[-1].evaluator
            features += cross_selections[-1].features
        trials = [
            trial
            for selection in single_column_selections + cross_selections
            for trial in selection.trials
        ]
        if not self._is_significant(trials):
            features = [feature for feature in features if feature.is_required]
        return SearchResult(
            features, [*cross_selections[0].trials] if cross_selections else [], additive_evaluator
        )

    def _extend_selection(
        self,
        phase: Phase[EvaluatorType],
        selection: Selection[EvaluatorType],
        proposals: Sequence[Proposal],
        policy: AcceptancePolicy | None = None,
    ) -> Selection[EvaluatorType]:
        max_feature_count = self.options.top_k - len(self.required)
        return select_forward(phase, proposals, selection, policy or self.policy, max_feature_count)

    def _propose_sets(
        self,
        phase: Phase[EvaluatorType],
        selection: Selection[EvaluatorType],
        order: int,
        parents: Sequence[ColumnIndices],
    ) -> tuple[list[Proposal], list[ColumnIndices]]:
        """Return the proposals of `order` columns to test, and the parent sets for `order + 1`."""
        if self.options.top_k <= len(self.required):
            return [], []
        evaluator = selection.evaluator
        detectors_by_columns = {
            suggestion.columns: suggestion.proposed_by
            for suggestion in self.suggestions
            if len(suggestion.columns) == order
        }
        z_scores = phase[0].propose_candidates(evaluator, order, parents, detectors_by_columns)
        p_value_threshold = self.policy.compute_p_value_threshold(
            len(selection.features), phase[0].count_hypotheses(evaluator, order)
        )
        min_z = self.policy.compute_min_z(p_value_threshold)
        proposals = [
            Proposal(columns, (*detectors_by_columns.get(columns, ()), "screen"))
            for rank, (columns, z_score) in enumerate(z_scores.items())
            if (z_score >= min_z or rank < self.policy.min_proposal_count)
            and columns not in self.required
        ]
        return proposals, list(z_scores)[: phase[0].screen_policy.parent_count]

    def _select_crosses(
        self,
        phase: Phase[EvaluatorType],
        evaluator: EvaluatorType,
        selected: Sequence[FeatureDefinition],
    ) -> Selection[EvaluatorType]:
        """Return the selection of crosses for `phase`. `selected` contains the earlier features."""
        initial_selection = Selection(evaluator)
        for columns in self.required:
            if phase[0].accepts_columns(evaluator, columns):
                proposal = Proposal(columns, ("required",))
                candidate = materialize_proposal(phase, proposal, initial_selection.evaluator)[0]
                feature = replace(candidate.feature, is_required=True)
                initial_selection = initial_selection.add_candidate(
                    replace(candidate, feature=feature)
                )
        selection, parent_sets = initial_selection, list[ColumnIndices]()
        for order in range(2, self.options.max_order + 1):
            parent_sets += [
                feature.columns
                for feature in selection.features
                if len(feature.columns) == order - 1
            ]
            proposals, parent_sets = self._propose_sets(phase, selection, order, parent_sets)
            policy = replace(self.policy, prunes_tail=False)
            selection = self._extend_selection(phase, selection, proposals, policy)
        if self.policy.retests_crosses and (
            new_crosses := selection.features[len(initial_selection.features) :]
        ):
            columns_used = {column for feature in new_crosses for column in feature.columns}
            evaluator = initial_selection.evaluator.add_main_effects(columns_used)
            proposals = self._list_retested_sets(new_crosses)
            # Each has passed a stricter test, so the last feature's limit now applies to all.
            false_rate = self.policy.compute_p_value_threshold(len(selection.features) - 1, 1)
            policy = replace(self.policy, false_rate=false_rate, threshold_growth=0)
            selection = replace(initial_selection, evaluator=evaluator, trials=selection.trials)
            selection = self._extend_selection(phase, selection, proposals, policy)
        selected_sets = {frozenset(feature.columns) for feature in (*selected, *selection.features)}
        companion_proposals = [
            Proposal(columns, (feature.family,), hypothesis_count=1)
            for feature in selection.features
            for columns in phase[0].list_companions(evaluator, feature)
            if len(set(columns)) == len(columns) and frozenset(columns) not in selected_sets
        ]
        return (
            self._extend_selection(self.phases[0], selection, companion_proposals)
            if companion_proposals
            else selection
        )

    def _list_retested_sets(self, features: Sequence[FeatureDefinition]) -> list[Proposal]:
        """Return proposals for the column sets of `features`.

        Their subsets are included if `policy.subset_fraction` is below 1.
        """
        proposals = {
            feature.columns: Proposal(feature.columns, feature.proposed_by) for feature in features
        }
        for feature in features if self.policy.subset_fraction < 1 else ():
            for subset_size in range(2, len(feature.columns)):
                for columns in itertools.combinations(feature.columns, subset_size):
                    proposals.setdefault(columns, Proposal(columns, feature.proposed_by))
        return [proposal for columns, proposal in proposals.items() if columns not in self.required]

    def _is_significant(self, trials: Sequence[Trial]) -> bool:
        """Return whether the best validation z-score is significant after Bonferroni correction."""
        if (max_p_value := self.policy.max_search_p_value) is None:
            return True
        z_scores = [trial.validation_z for trial in trials if trial.validation_z is not None]
        return bool(stats.norm.sf(max(z_scores, default=0)) * len(z_scores) <= max_p_value)
