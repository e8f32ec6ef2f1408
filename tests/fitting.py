"""Helpers that fit a spec of explicitly listed features, without feature selection."""

from featurelab.features.spec_builder import add_history_features, fit_spec
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.records import FeatureDefinition
from featurelab.selection.space import CrossSpace


def fit_crosses(dataset, keys, family, pooled_keys=()):
    """Return a spec with one feature per tuple of field indices in `keys`.

    `family` is one family name for all keys, or a list with one per key. `pooled_keys` adds a list
    feature for each `(field_indices, pooling)`.
    """
    family_names = [family] * len(keys) if isinstance(family, str) else family
    definitions = [
        FeatureDefinition(family_name, (*key,), (*key,))
        for family_name, key in zip(family_names, keys, strict=True)
    ]
    for field_indices, pooling in pooled_keys:
        column_indices = CrossSpace(dataset).find_list_column(field_indices[0]), *field_indices[1:]
        definitions.append(FeatureDefinition("list", column_indices, tuple(field_indices), pooling))
    return fit_spec(dataset, definitions).spec


def add_windows(spec, dataset, calendar, windows):
    """Return `spec` with one history feature per item of `windows`.

    Each item is `(field_indices, aggregation)`, followed by a pooling if the key has a list field.
    """
    definitions = [
        FeatureDefinition(
            "history", field_indices, field_indices, (aggregation, *(pooling or [None]))
        )
        for field_indices, aggregation, *pooling in windows
    ]
    return add_history_features(spec, HistoryLog(CrossSpace(dataset), calendar), definitions).spec
