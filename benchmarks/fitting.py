"""Fit specs from explicit feature lists, for benchmarks that skip selection."""

from collections.abc import Iterable, Sequence

from featurelab import CrossSpec
from featurelab.data.dataset import Dataset
from featurelab.features.spec_builder import add_history_features, fit_spec
from featurelab.selection.history_log import HistoryLog
from featurelab.selection.records import FeatureDefinition
from featurelab.selection.space import CrossSpace
from featurelab.spec.state.aggregations import Aggregation
from featurelab.spec.state.calendar import Calendar


def fit_crosses(dataset: Dataset, keys: Iterable[Sequence[int]], family: str) -> CrossSpec:
    return fit_spec(dataset, [FeatureDefinition(family, (*key,), (*key,)) for key in keys]).spec


def fit_windows(
    dataset: Dataset, calendar: Calendar, windows: Iterable[tuple[Sequence[str], Aggregation]]
) -> CrossSpec:
    """Return a spec with one history feature per `(key column names, aggregation)` in `windows`."""
    space, definitions = CrossSpace(dataset), []
    for column_names, aggregation in windows:
        column_indices = tuple(map(dataset.feature_names.index, column_names))
        fields = space.get_default_fields(column_indices)
        definitions.append(
            FeatureDefinition("history", column_indices, fields, (aggregation, None))
        )
    log = HistoryLog(space, calendar)
    return add_history_features(fit_spec(dataset, []).spec, log, definitions).spec
