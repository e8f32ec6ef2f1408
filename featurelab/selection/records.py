"""The inputs and results of selection."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

ColumnIndices = tuple[int, ...]  # into the dataset's features
FieldIndices = tuple[int, ...]  # into `CrossSpace.fields`


@dataclass(frozen=True)
class Proposal:
    """A candidate set of columns to materialize and test."""

    columns: ColumnIndices
    proposed_by: tuple[str, ...] = ("screen",)  # the detectors' names, for the report
    hypothesis_count: int | None = None  # overrides the family's count


@dataclass(frozen=True)
class FeatureDefinition:
    """The parameters that a family needs to fit one feature, and its measured gain."""

    family: str
    columns: ColumnIndices
    fields: FieldIndices  # the columns, with each number in its selected binning
    variant: Any = None  # hashable, and defined by the family: a pooling or an aggregation
    proposed_by: tuple[str, ...] = ()
    is_required: bool = False
    gain: float | None = None  # the held-out loss that it saves, given the features before it
    prior_rows: float | None = None  # the row count at which a key's effect is shrunk by half


@dataclass(frozen=True, eq=False)
class Candidate:
    """A feature with one float32 value for each of an evaluator's rows."""

    feature: FeatureDefinition
    values: Tensor
    # Further columns that join the working model with it, since its output reveals them.
    implied_values: tuple[Tensor, ...] = ()
    preference: float = 1  # multiplies its z-score against the same key's other families
    is_two_sided: bool = False  # otherwise its coefficient must be positive
    is_key_effect: bool = False  # it estimates one offset for each key of `feature.fields`
    is_label_free: bool = False
    is_persistent: bool = False  # it gains more as the model ages than validation can show
    min_gain: float = 0
    cluster_ids: np.ndarray | None = None  # by row; the score test also sums errors by these
    key_count: int = 0  # the estimated size of its table
    state_size: int = 0  # the estimated number of its (key, period) aggregates


@dataclass(frozen=True)
class Trial:
    """The result of testing a candidate."""

    columns: ColumnIndices
    p_value: float
    p_value_threshold: float
    validation_z: float | None = None  # None if it failed before validation
    is_accepted: bool = False
    is_certain: bool = False  # so significant that pruning keeps it


def select_strongest(features: list[FeatureDefinition], top_k: int) -> list[FeatureDefinition]:
    """Return the required `features` and the highest-gain others, sorted by descending gain.

    The result has at most `top_k` features, unless more than `top_k` are required.
    """
    ranked_features = sorted(features, key=lambda feature: -(feature.gain or 0))
    max_feature_count = max(top_k, sum(feature.is_required for feature in ranked_features))
    selected_features = sorted(ranked_features, key=lambda feature: not feature.is_required)[
        :max_feature_count
    ]
    return [feature for feature in ranked_features if feature in selected_features]
