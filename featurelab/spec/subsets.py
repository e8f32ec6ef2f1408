"""Select a subset of a spec's features."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.ops.base import require_condition
from featurelab.spec.state.history import History


def select_features(spec: CrossSpec, names: Collection[str]) -> CrossSpec:
    """Return `spec` restricted to the features in `names` and the nodes that they depend on.

    The feature order of `spec` is preserved. If `spec` has a history state, `names` must include
    either all or none of its history features.
    """
    unknown_names = sorted(set(names) - spec.sizes.keys())
    require_condition(not unknown_names, f"the spec has no features {unknown_names}")
    subset_spec = replace(
        spec, crosses=[feature for feature in spec.crosses if feature.name in names]
    )
    field_names = {field.column for field in subset_spec.fields}
    unseen_fractions = {
        key: _select_keys(fractions_by_name, names if key == "crosses" else field_names)
        for key, fractions_by_name in spec.unseen_shares.items()
    }
    samples = [
        {
            "row": _select_keys(sample["row"], subset_spec.feature_columns),
            "expected": _select_keys(sample["expected"], names),
        }
        for sample in (spec.samples if names else [])
    ]
    history = _select_history(spec, subset_spec)
    return replace(subset_spec, samples=samples, unseen_shares=unseen_fractions, history=history)


def _select_history(spec: CrossSpec, subset: CrossSpec) -> History | None:
    feature_counts = [
        sum(bool(feature.aggregation) for feature in features)
        for features in (spec.crosses, subset.crosses)
    ]
    if not (spec.history and feature_counts[1]):
        return None
    aggregate_tables = spec.history.period_aggregates
    require_condition(
        not aggregate_tables or feature_counts[0] == feature_counts[1],
        "cannot drop some of a state's history features: "
        f"expected 0 or {feature_counts[0]} in the subset, got {feature_counts[1]}",
    )
    return replace(
        spec.history,
        period_aggregates={
            tuple(subset.fields.index(spec.fields[field_index]) for field_index in key): table
            for key, table in aggregate_tables.items()
        },
    )


def _select_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}
