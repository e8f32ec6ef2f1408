"""Describe the selected features and the rejected candidates, for results.json."""

from dataclasses import asdict

from featurelab.data.dataset import Dataset
from featurelab.evaluation.descriptions import (
    FeatureDescription,
    RejectionDescription,
    SearchDescription,
)
from featurelab.pipeline.arms import SavedSpec
from featurelab.pipeline.detect import Rankings
from featurelab.pipeline.select import SavedSelection
from featurelab.selection.policy import TEMPORAL_POLICY
from featurelab.spec.ops import Buckets
from featurelab.spec.titles import format_title

MAX_REJECTION_COUNT = 3


def describe_features(saved_spec: SavedSpec, rankings: Rankings) -> list[FeatureDescription]:
    spec, feature_definitions = saved_spec.load_spec(), saved_spec.load_features()
    interaction_counts = {
        interaction.fields: interaction.count for interaction in rankings.interactions
    }
    feature_descriptions = []
    for cross in spec.crosses:
        column_names = tuple(cross.field_names)
        numeric_fields = [field for field in cross.fields if isinstance(field, Buckets)]
        feature_descriptions.append(
            FeatureDescription(
                name=cross.name,
                fields=tuple(cross.columns),
                parts=column_names,
                kind=cross.encoding,
                title=format_title(spec, cross),
                proposed_by=list(feature_definitions[cross.name].proposed_by),
                count=interaction_counts.get(column_names, 0),
                gain=feature_definitions[cross.name].gain,
                key_count=cross.key_count,
                encoding=cross.encoding,
                size=cross.size,
                bins={field.column: len(field.edges) + 1 for field in numeric_fields},
                unseen_fraction=spec.unseen_shares["crosses"][cross.name],
            )
        )
    return feature_descriptions


def describe_search(dataset: Dataset, saved_selection: SavedSelection) -> SearchDescription:
    """Return a description of the search that produced `saved_selection`.

    The description has the minimum detectable gain, the rejected candidates closest to acceptance,
    and the acceptance policies.
    """
    selection = saved_selection.load()
    policies_by_name = {
        "static": selection.policy,
        "temporal": TEMPORAL_POLICY if saved_selection.request.options.has_history else None,
    }
    sorted_rejections = sorted(
        selection.rejected, key=lambda trial: trial.p_value / trial.p_value_threshold
    )
    rejections = [
        RejectionDescription(
            fields=[dataset.feature_names[column_index] for column_index in trial.columns],
            p_value=trial.p_value,
            p_value_threshold=trial.p_value_threshold,
        )
        for trial in sorted_rejections[:MAX_REJECTION_COUNT]
    ]
    return SearchDescription(
        min_detectable_gain=selection.detectable_gain,
        closest_rejections=rejections,
        policies={
            policy_name: asdict(policy)
            for policy_name, policy in policies_by_name.items()
            if policy
        },
    )
