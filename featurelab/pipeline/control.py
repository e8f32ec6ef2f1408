"""Fit the control arm's spec, which encodes the selected features' input columns separately."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from featurelab.catalog import FAMILIES, HISTORY
from featurelab.data.dataset import Dataset
from featurelab.features.family import create_family
from featurelab.features.spec_builder import add_history_features, fit_spec
from featurelab.pipeline.arms import SavedSpec
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.records import FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.spec.backends.polars import evaluate_nodes
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.folds import ALL_FOLDS
from featurelab.spec.lists import POOL_NAMES


def write_control_spec(directory: Path, dataset: Dataset, spec: SavedSpec) -> None:
    features = sorted(spec.load_features().values(), key=lambda feature: len(feature.columns))
    if history := spec.load_spec().history:
        control_spec = _fit_history_control(
            HistoryLog(CrossSpace(dataset), history.calendar), features
        )
    else:
        control_spec = _fit_static_control(dataset, features)
    control_spec.save(directory / "spec")


def _fit_history_control(log: HistoryLog, features: list[FeatureDefinition]) -> CrossSpec:
    history_family = create_family(HISTORY)
    control_features = [
        control_feature
        for feature in features
        for control_feature in history_family.list_controls(log, feature)
    ]
    # Controls that differ only in their smoothing or pooling count as one.
    controls_by_key = {
        (
            control_feature.columns,
            control_feature.variant[0].name,
            control_feature.variant[0].horizon,
        ): control_feature
        for control_feature in control_features[::-1]
    }
    spec, _ = fit_spec(log.space.dataset, [])
    return (
        add_history_features(spec, log, [*controls_by_key.values()][::-1]).spec
        if controls_by_key
        else spec
    )


def _fit_static_control(dataset: Dataset, features: list[FeatureDefinition]) -> CrossSpec:
    distinct_controls = {
        FeatureDefinition(feature.family, (column_index,), feature.fields[:1], POOL_NAMES[0])
        if column_index in dataset.list_indices
        else FeatureDefinition(FAMILIES[feature.family].control, (column_index,), (column_index,))
        for feature in features
        for column_index in feature.columns
        if column_index < dataset.model_input_count
    }
    control_features = sorted(
        distinct_controls, key=lambda feature: (feature.fields, feature.family)
    )
    spec, _ = fit_spec(dataset, control_features)
    if spec.folds and spec.folds.by == "row":
        # In a table of few columns, a row's fold would reveal its combination to a model.
        [fold_output] = evaluate_nodes([spec.folds], dataset.read_raw_sample("valid", spec.columns))
        if np.mean(fold_output.columns == ALL_FOLDS) < 0.5:
            fallback_features = (
                replace(control_feature, family=FAMILIES[control_feature.family].fallback)
                for control_feature in control_features
                if control_feature.columns[0]
                not in dataset.list_indices  # the baseline has their elements
            )
            spec, _ = fit_spec(dataset, list(dict.fromkeys(fallback_features)))
    return spec
