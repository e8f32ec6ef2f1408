"""Store the JSON records of a model version in its tags and in its run's artifacts."""

import json
from collections.abc import Iterable
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from featurelab.registry.client import read_artifact
from featurelab.registry.unity import UnityClient

MAX_TAG_CHARS = 8000
MAX_UNITY_TAG_CHARS = 1000
ARTIFACT_KEY = "artifact"  # in a tag that contains only a summary: the path of the full record


def get_tag_limit(client: MlflowClient) -> int:
    """Return the maximum length of a tag value in the registry of `client`, in characters."""
    return MAX_UNITY_TAG_CHARS if isinstance(client, UnityClient) else MAX_TAG_CHARS


def write_record(
    client: MlflowClient,
    version: ModelVersion,
    tag: str,
    record: dict[str, Any],
    summary_keys: Iterable[str] = (),
) -> None:
    """Store `record` as JSON in the `tag` of `version`, and in an artifact of its run.

    If `record` exceeds the tag length limit, the tag contains only `summary_keys` and the artifact
    path.
    """
    artifact_path = f"{tag.rpartition('.')[2]}.json"
    if version.run_id:
        client.log_dict(version.run_id, record, artifact_path)
    if len(tag_value := json.dumps(record)) > get_tag_limit(client):
        tag_value = json.dumps(
            {key: record[key] for key in summary_keys} | {ARTIFACT_KEY: artifact_path}
        )
    client.set_model_version_tag(version.name, version.version, tag, tag_value)


def read_record(client: MlflowClient, version: ModelVersion, tag: str) -> dict[str, Any]:
    """Return the full record in the `tag` of `version`, or {} if the tag or artifact is missing."""
    record = json.loads(version.tags.get(tag, "{}"))
    if ARTIFACT_KEY in record:
        return read_artifact(client, str(version.run_id), record[ARTIFACT_KEY]) or {}
    return record
