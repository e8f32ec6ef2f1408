"""The records that describe what a search ranked, selected and rejected."""

from typing import Annotated

from pydantic import Field

from featurelab.records import Record


class RankedInteraction(Record):
    """An entry of interactions.json."""

    fields: tuple[str, ...]
    count: int  # explained rows with this interaction; 0 if the detector explains no rows
    strength: float


class FeatureDescription(Record):
    name: str
    fields: tuple[str, ...]  # the input columns that it reads
    parts: tuple[str, ...]  # its key's columns, which may be derived
    kind: str
    title: str
    proposed_by: list[str]
    count: int  # of its columns in interactions.json
    gain: float | None  # its reduction of the held-out loss in selection
    key_count: Annotated[int, Field(alias="keys")]
    encoding: str
    size: int
    bins: dict[str, int]  # by numeric column
    unseen_fraction: Annotated[float, Field(alias="unseen_share")]


class RejectionDescription(Record):
    fields: list[str]
    p_value: Annotated[float, Field(alias="p")]
    p_value_threshold: Annotated[float, Field(alias="needed_p")]


class SearchDescription(Record):
    min_detectable_gain: Annotated[float | None, Field(alias="least_gain")]
    closest_rejections: Annotated[list[RejectionDescription], Field(alias="nearest_misses")]
    # The fields of each `AcceptancePolicy` in use, for static and for temporal features.
    policies: dict[str, dict[str, bool | float | None]] | None = None


def sort_features_by_gain(features: list[FeatureDescription]) -> list[FeatureDescription]:
    """Return `features` sorted by descending `gain`, where None counts as 0."""
    return sorted(features, key=lambda feature: -(feature.gain or 0))
