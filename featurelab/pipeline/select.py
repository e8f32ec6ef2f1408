"""The stage that selects the features that need no history."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from featurelab.catalog import get_learner_entry
from featurelab.data.dataset import Dataset
from featurelab.errors import FeaturelabError
from featurelab.features.family import create_phases
from featurelab.models.devices import resolve_device
from featurelab.pipeline.arms import Arm
from featurelab.pipeline.context import Run
from featurelab.pipeline.detect import Rankings
from featurelab.pipeline.reference_model import ReferenceModel, create_key_evaluator
from featurelab.pipeline.tune import tune_learners
from featurelab.selection.family import SearchOptions
from featurelab.selection.phases import Search
from featurelab.selection.policy import CROSS_FIT_POLICY, HOLDOUT_POLICY, AcceptancePolicy
from featurelab.selection.records import (
    ColumnIndices,
    FeatureDefinition,
    Proposal,
    Trial,
    select_strongest,
)
from featurelab.selection.score_test import estimate_detectable_gain
from featurelab.settings import MAX_ORDER

MAX_SUGGESTIONS = 100  # from each detector's ranking
SELECTION_FILE = "selection.json"


@dataclass(frozen=True)
class SelectionRequest:
    """The inputs common to the searches for static features and for history features."""

    options: SearchOptions
    reference: ReferenceModel | None
    suggestions: list[Proposal]
    required: list[ColumnIndices]
    device: str


@dataclass(frozen=True)
class SelectionResult:
    features: list[FeatureDefinition] = field(default_factory=list)  # by descending gain
    rejected: list[Trial] = field(default_factory=list)  # crosses that were tested and not selected
    detectable_gain: float | None = None  # the approximate minimum for a first pair
    policy: AcceptancePolicy | None = None

    def save(self, directory: Path) -> None:
        (directory / SELECTION_FILE).write_bytes(TypeAdapter(SelectionResult).dump_json(self))


@dataclass(frozen=True)
class SavedSelection:
    directory: Path
    request: SelectionRequest

    def load(self) -> SelectionResult:
        json_bytes = (self.directory / SELECTION_FILE).read_bytes()
        return TypeAdapter(SelectionResult).validate_json(json_bytes)


def select_static_features(run: Run, baseline: Arm, rankings: Rankings) -> SavedSelection:
    settings, dataset, model_name = (
        run.settings,
        baseline.data,
        run.settings.resolved_promotion_model,
    )
    reference_model = None
    if run.recipe.selects_by_gain and get_learner_entry(model_name).is_reference:
        tuned_arm = tune_learners(run, "baseline", baseline, models=[model_name])
        reference_model = ReferenceModel(model_name, tuned_arm.get_setting(model_name))
    search_options = SearchOptions(
        top_k=settings.get_max_crosses(dataset.is_long and run.recipe.selects_by_gain),
        max_order=settings.max_order,
        seed=settings.seed,
        encoding=run.recipe.encoding or settings.encoding,
        has_history=bool(settings.history_period),
        is_additive=reference_model is None,
    )
    suggestion_limit = MAX_SUGGESTIONS if run.recipe.selects_by_gain else None
    suggestions = _list_suggestions(rankings, dataset, suggestion_limit)
    required_crosses = parse_required_crosses(dataset, settings.require)
    request = SelectionRequest(
        search_options, reference_model, suggestions, required_crosses, run.device
    )
    job_function = select_by_gain if run.recipe.selects_by_gain else select_by_count
    job = run.create_job("select", job_function, Path, baseline=baseline, request=request)
    return SavedSelection(run.execute_job("select", job), request)


def _list_suggestions(rankings: Rankings, dataset: Dataset, limit: int | None) -> list[Proposal]:
    """Return each detector's top `limit` sets of crossable columns in `rankings`, as proposals."""
    detectors_by_columns: dict[ColumnIndices, list[str]] = {}
    for detector, ranking in rankings.by_detector.items():
        column_sets = (
            tuple(map(dataset.feature_names.index, interaction.fields)) for interaction in ranking
        )
        for column_indices in [
            column_indices
            for column_indices in column_sets
            if all(dataset.is_crossable[column_index] for column_index in column_indices)
        ][:limit]:
            detectors_by_columns.setdefault(column_indices, []).append(detector)
    return [
        Proposal(column_indices, tuple(detector_names))
        for column_indices, detector_names in detectors_by_columns.items()
    ]


def parse_required_crosses(dataset: Dataset, texts: list[str]) -> list[ColumnIndices]:
    """Return the column indices of each `a*b` in `texts`, with any list column first."""
    allowed_names = [
        column_name
        for index, column_name in enumerate(dataset.feature_names)
        if dataset.is_crossable[index] or index in dataset.poolable_indices
    ]
    crosses = []
    for cross_text in texts:
        column_names = {
            column_name if column_name in allowed_names else column_name.strip()
            for column_name in cross_text.split("*")
        }
        if invalid_names := column_names - set(allowed_names):
            raise FeaturelabError(
                f"--require names {min(invalid_names)!r}, which is not a feature, or cannot be "
                "crossed; check its spelling and --never-cross"
            )
        if not 2 <= len(column_names) <= MAX_ORDER:
            raise FeaturelabError(
                f"--require takes 2 to {MAX_ORDER} columns as a*b, not {cross_text!r}"
            )
        column_indices = sorted(
            map(dataset.feature_names.index, column_names),
            key=lambda index: (index not in dataset.list_indices, index),
        )
        if column_indices[1] in dataset.list_indices:
            raise FeaturelabError(
                f"--require takes at most one list column in a cross, not {cross_text!r}"
            )
        crosses.append(tuple(column_indices))
    return list(dict.fromkeys(crosses))


def select_by_gain(directory: Path, baseline: Arm, request: SelectionRequest) -> None:
    dataset, options, device = baseline.data, request.options, resolve_device(request.device)
    if not (phases := create_phases(dataset, options, is_temporal=False)):
        SelectionResult().save(directory)
        return
    evaluator = create_key_evaluator(baseline, request.reference, options.seed, device, directory)
    policy = HOLDOUT_POLICY if dataset.is_long else CROSS_FIT_POLICY
    search = Search(phases, options, policy, request.suggestions, request.required)
    search_result = search.select_features(evaluator)
    selected_column_sets = {feature.columns for feature in search_result.features}
    detectable_gain = estimate_detectable_gain(
        search_result.additive_evaluator.model,
        len(evaluator.space.crossable_columns),
        policy.false_rate,
        evaluator.is_cross_fitted,
    )
    SelectionResult(
        select_strongest(search_result.features, options.top_k),
        list(
            {
                trial.columns: trial
                for trial in search_result.cross_trials
                if trial.columns not in selected_column_sets
            }.values()
        ),
        detectable_gain,
        policy,
    ).save(directory)


def select_by_count(directory: Path, baseline: Arm, request: SelectionRequest) -> None:
    family, required_crosses = request.options.encoding, request.required
    detectors_by_columns = {
        suggestion.columns: suggestion.proposed_by
        for suggestion in request.suggestions
        if suggestion.columns not in required_crosses
    }
    frequent_sets = select_most_frequent(
        detectors_by_columns, request.options.top_k - len(required_crosses)
    )
    features = [
        FeatureDefinition(family, columns, columns, None, ("required",), is_required=True)
        for columns in required_crosses
    ]
    features += [
        FeatureDefinition(family, columns, columns, None, detectors_by_columns[columns])
        for columns in frequent_sets
    ]
    SelectionResult(features).save(directory)


def select_most_frequent(ranking: Iterable[ColumnIndices], top_k: int) -> list[ColumnIndices]:
    """Return the first `top_k` column sets in `ranking`.

    A set replaces any of its subsets that are already selected (Tsang et al., 2020).
    """
    selected_sets: list[ColumnIndices] = []
    for columns in ranking:
        if len(selected_sets) == top_k:
            break
        if not any(set(columns) < set(selected_set) for selected_set in selected_sets):
            selected_sets = [
                selected_set
                for selected_set in selected_sets
                if not set(selected_set) < set(columns)
            ] + [columns]
    return selected_sets
