"""The jobs that select history features for a timestamped log, and aggregate the serving state."""

import time
from dataclasses import replace
from pathlib import Path

from featurelab.data.dataset import Dataset
from featurelab.data.history_log import read_dataset_log
from featurelab.features.family import create_phases
from featurelab.features.spec_builder import add_history_features, fit_spec, subset_spec
from featurelab.features.tables import compute_key_capacity
from featurelab.models.devices import resolve_device
from featurelab.pipeline.arms import Arm, SavedSpec
from featurelab.pipeline.context import Run
from featurelab.pipeline.reference_model import score_later_rows
from featurelab.pipeline.select import SelectionRequest
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.phases import Search
from featurelab.selection.policy import TEMPORAL_POLICY
from featurelab.selection.records import FeatureDefinition, Proposal, select_strongest
from featurelab.selection.space import CrossSpace
from featurelab.selection.temporal import TemporalEvaluator
from featurelab.spec.state.backfill import check_log
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.refresh import advance_state


def write_history_spec(
    directory: Path,
    arm: Arm,
    request: SelectionRequest,
    calendar: Calendar,
    max_keys: int | None,
    update_every: str | None,
) -> None:
    """Select history features, and write them to `directory` with the static features of `arm`.

    History features are selected by their gain over `arm`. Of the static and history features
    combined, the strongest `request.options.top_k` are kept.
    """
    dataset, options, history_log = (
        arm.data,
        request.options,
        HistoryLog(CrossSpace(arm.data), calendar),
    )
    spec, features_by_name = fit_spec(dataset, [], max_keys)
    if arm.spec:
        spec, features_by_name = arm.spec.load_spec(), arm.spec.load_features()
    history_features: list[FeatureDefinition] = []
    if scored_splits := score_later_rows(arm, request.reference, options.seed):
        remaining_key_capacity = (max_keys or compute_key_capacity(0)) - sum(
            cross.key_count for cross in spec.crosses
        )
        proposals_by_columns = {
            feature.columns: Proposal(feature.columns, feature.proposed_by[:-1])
            for feature in features_by_name.values()
        }
        evaluator = TemporalEvaluator.create(
            history_log,
            *scored_splits,
            proposals_by_columns,
            remaining_key_capacity,
            resolve_device(request.device),
        )
        phases = create_phases(dataset, options, is_temporal=True)
        suggestions = [*proposals_by_columns.values(), *request.suggestions]
        search = Search(phases, options, TEMPORAL_POLICY, suggestions, request.required)
        history_features = search.select_features(evaluator).features
    selected_features = select_strongest(
        [*features_by_name.values(), *history_features], options.top_k
    )
    spec = subset_spec(
        spec,
        [
            feature_name
            for feature_name in features_by_name
            if features_by_name[feature_name] in selected_features
        ],
        dataset,
    )
    if history_features := [
        feature for feature in history_features if feature in selected_features
    ]:
        spec, added_features = add_history_features(spec, history_log, history_features)
        spec = replace(spec, source=spec.source | {"update_every": update_every})
        features_by_name |= added_features
    SavedSpec(directory).save_spec(spec, features_by_name)


def add_history_state(run: Run, dataset: Dataset, saved: SavedSpec) -> SavedSpec:
    """Return `saved` with the history state for serving, aggregated up to the last closed period.

    Return `saved` unchanged if it has no history features.
    """
    if not (saved.has_history and (history := saved.load_spec().history)):
        return saved
    # The clock enters the job's fingerprint only while the log's last period is running.
    last_period, current_period = map(
        history.calendar.get_period, (int(dataset.load_times().max()), int(time.time()))
    )
    max_period = min(last_period + 1, current_period)
    job = run.create_job(
        "state", write_state, SavedSpec, dataset=dataset, saved=saved, max_period=max_period
    )
    return run.execute_job("encode", job)


def write_state(directory: Path, dataset: Dataset, saved: SavedSpec, max_period: int) -> None:
    """Write `saved` to `directory`, with the history state aggregated from all rows of `dataset`.

    Anomalies are ignored here, since they have already blocked promotion.
    """
    spec = saved.load_spec()
    assert spec.history
    log_check = check_log(spec, read_dataset_log(dataset, spec.history), CheckOptions())
    closed_period = log_check.find_closed_period(spec.history.calendar.get_period_start(max_period))
    SavedSpec(directory).save_spec(
        advance_state(spec, log_check, closed_period), saved.load_features()
    )
