"""Enforce one label definition per registered model name."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from mlflow import MlflowClient

from featurelab.errors import FeaturelabError
from featurelab.registry.client import (
    DOES_NOT_EXIST,
    list_latest_versions,
    read_artifact,
    suppress_mlflow_error,
)
from featurelab.registry.locking import lock_model
from featurelab.spec.labels import POSITIVE_LABELS
from featurelab.spec.scalars import convert_to_text

CHAMPION_ALIAS = "champion"
RESERVED_TAG = "featurelab.reserved_for"


@dataclass(frozen=True)
class Label:
    label: str
    positive: list[str]

    @classmethod
    def from_source(cls, source: Mapping[str, Any]) -> Self:
        """Return the label in `source`, the source metadata of a spec or a dataset."""
        return cls(source["label"], list(source["positive"]))

    @property
    def canonical_value(self) -> tuple[str, set[str]]:
        """The normalized label, for comparison. For example, `--positive 1` equals the default."""
        positive_values = {
            convert_to_text(value.strip()).lower().rstrip(".") for value in self.positive
        }
        return self.label.casefold(), {
            "yes" if value in POSITIVE_LABELS else value for value in positive_values or {"1"}
        }

    def __str__(self) -> str:
        positive_suffix = f" with --positive {','.join(self.positive)!r}" if self.positive else ""
        return f"{self.label!r}{positive_suffix}"


def validate_label(client: MlflowClient, name: str, label: Label) -> None:
    """Raise an error if the model `name` is registered or reserved with a different `label`."""
    with suppress_mlflow_error(DOES_NOT_EXIST):
        registered_model = client.get_registered_model(name)
        if existing_label := _read_registered_label(
            client, name, registered_model.aliases.get(CHAMPION_ALIAS)
        ):
            conflict_phrase = "contains specs for"
        elif RESERVED_TAG in registered_model.tags:
            existing_label = Label.from_source(json.loads(registered_model.tags[RESERVED_TAG]))
            conflict_phrase = "is reserved by an unfinished run for"
        if existing_label and existing_label.canonical_value != label.canonical_value:
            raise FeaturelabError(
                f"{name!r} in the registry {conflict_phrase} the label {existing_label}, "
                f"not {label}; choose another --name"
            )


def _read_registered_label(
    client: MlflowClient, name: str, champion_version: str | None
) -> Label | None:
    """Return the `Label` of `champion_version` of the model `name`.

    Fall back to the newest version, and return None if neither version has a spec.
    """
    candidate_versions = (
        [client.get_model_version(name, champion_version)] if champion_version else []
    )
    candidate_versions += list_latest_versions(client, name, 1)
    for version in candidate_versions:
        if version.run_id and (
            spec_json := read_artifact(client, version.run_id, "spec/spec.json")
        ):
            return Label.from_source(spec_json["source"])
    return None


def reserve_name(client: MlflowClient, name: str, label: Label) -> None:
    """Reserve the model `name` for `label`, for the duration of the model's first run."""
    with lock_model(client, name):
        validate_label(client, name, label)
        client.set_registered_model_tag(name, RESERVED_TAG, json.dumps(asdict(label)))


def release_name(client: MlflowClient, name: str) -> None:
    with suppress_mlflow_error(DOES_NOT_EXIST):
        client.delete_registered_model_tag(name, RESERVED_TAG)
