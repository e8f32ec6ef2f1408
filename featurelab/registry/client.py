"""Open the MLflow store, and fetch specs from its registry."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from requests import RequestException

from featurelab.errors import FeaturelabError
from featurelab.io.storage import read_json
from featurelab.registry.unity import UnityClient, is_unity
from featurelab.settings import get_home_directory

TRANSIENT_ERROR_CODES = (
    *("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "DEADLINE_EXCEEDED"),
    *("REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED"),
)
TRANSIENT_HTTP_STATUSES = ("408", "429")
CLIENT_ERROR = re.compile(r"\b(4\d\d) (?:Client Error|!= 200)")  # as MLflow quotes a status
DOES_NOT_EXIST, ALREADY_EXISTS = "RESOURCE_DOES_NOT_EXIST", "RESOURCE_ALREADY_EXISTS"
LINEAGE_TAG, CUTOFF_TAG = "featurelab.lineage", "featurelab.cutoff"  # of a spec with history
MAX_SEARCHED_STATES = 100
Result = TypeVar("Result")


class StoreUnavailableError(FeaturelabError):
    """A transient MLflow server error, which can be retried."""


def get_tracking_uri() -> str:
    return (
        os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{get_home_directory() / 'mlflow.db'}"
    )


def get_registry_uri() -> str:
    """Return the MLflow registry URI, which defaults to Unity Catalog on Databricks."""
    if (tracking_uri := get_tracking_uri()).startswith("sqlite:"):
        return tracking_uri
    return os.environ.get("MLFLOW_REGISTRY_URI") or re.sub("^databricks", r"\g<0>-uc", tracking_uri)


def is_database_uri(uri: str) -> bool:
    """Return whether `uri` is a database that the client opens directly, with no server."""
    return re.split(r"[+:]", uri)[0] in ("sqlite", "postgresql", "mysql", "mssql")


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """Yield an MLflow client, and convert MLflow errors in the context to `FeaturelabError`."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default 7 take minutes
    tracking_uri, registry_uri = get_tracking_uri(), get_registry_uri()
    try:
        if is_database_uri(tracking_uri):
            get_home_directory().mkdir(parents=True, exist_ok=True)
            with FileLock(
                get_home_directory() / ".mlflow.lock"
            ):  # concurrent initializations crash
                client = MlflowClient(tracking_uri, registry_uri)
        else:
            client = (UnityClient if is_unity(registry_uri) else MlflowClient)(
                tracking_uri, registry_uri
            )
        yield client
    except (MlflowException, RequestException) as error:
        # Strip any credentials from URLs in the message.
        cause_message = re.sub(r"//[^/\s]*@", "//", str(error).strip().splitlines()[0])[:300]
        is_remote = tracking_uri.startswith(("http", "databricks"))
        error_type = (
            StoreUnavailableError if is_remote and _is_transient_error(error) else FeaturelabError
        )
        raise error_type(f"MLflow failed (see MLFLOW_TRACKING_URI): {cause_message}") from error


def _is_transient_error(error: Exception) -> bool:
    if status_match := CLIENT_ERROR.search(str(error)):
        return status_match[1] in TRANSIENT_HTTP_STATUSES
    return getattr(error, "error_code", TRANSIENT_ERROR_CODES[0]) in TRANSIENT_ERROR_CODES


def retry_with_backoff(operation: Callable[[], Result], timeout_seconds: float) -> Result:
    """Return `operation()`, retrying with exponential backoff for up to `timeout_seconds`.

    Only `StoreUnavailableError` is retried. `operation` must be idempotent.
    """
    deadline, delay_seconds = time.monotonic() + timeout_seconds, 1
    while True:
        try:
            return operation()
        except StoreUnavailableError as error:
            if time.monotonic() + delay_seconds > deadline:
                raise
            if delay_seconds == 1:
                logging.getLogger(__name__).warning(
                    f"{error}\nRetrying for up to {timeout_seconds / 60:.0f} minutes."
                )
            time.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, 15)


def list_latest_versions(
    client: MlflowClient, name: str, max_results: int, *conditions: str
) -> list[Any]:
    filter_string = " and ".join([f"name = '{name}'", *conditions])  # names contain no quotes
    return client.search_model_versions(filter_string, max_results, ["version_number DESC"])


@contextmanager
def suppress_mlflow_error(error_code: str) -> Iterator[None]:
    """Suppress an `MlflowException` with `error_code`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def read_artifact(client: MlflowClient, run_id: str, path: str) -> Any:
    """Return the parsed JSON artifact `path` of `run_id`, or None if either does not exist."""
    with (
        suppress_mlflow_error(DOES_NOT_EXIST),
        tempfile.TemporaryDirectory(prefix="featurelab-") as download_directory,
    ):
        artifacts = client.list_artifacts(run_id, path.rpartition("/")[0] or None)
        if path in [artifact.path for artifact in artifacts]:
            return read_json(Path(client.download_artifacts(run_id, path, download_directory)))
    return None


def parse_model_uri(model_uri: str) -> tuple[str, str | None, str | None, bool]:
    """Return `(name, alias, version, is_latest)` for the `models:/` URI `model_uri`."""
    uri_match = re.fullmatch(r"models:/([^/@']+)(?:@([\w-]+)|/(\d+)(/latest)?)", model_uri)
    if uri_match is None:
        raise FeaturelabError(
            f"invalid model URI {model_uri!r}; expected models:/NAME@champion, models:/NAME/3 "
            "or models:/NAME/3/latest"
        )
    return uri_match[1], uri_match[2], uri_match[3], bool(uri_match[4])


@contextmanager
def download_spec(model_uri: str) -> Iterator[Path]:
    """Yield a temporary copy of the spec directory at the `models:/` URI `model_uri`."""
    model_name, alias, version_number, is_latest = parse_model_uri(model_uri)
    with (
        open_store() as client,
        tempfile.TemporaryDirectory(prefix="featurelab-") as download_directory,
    ):
        if alias == "champion" and alias not in client.get_registered_model(model_name).aliases:
            raise FeaturelabError(
                f"{model_name!r} has no champion, since no run was promoted; specify a version, "
                f"such as models:/{model_name}/1, or set the champion with `featurelab promote`"
            )
        version = (
            client.get_model_version_by_alias(model_name, alias)
            if alias
            else client.get_model_version(model_name, str(version_number))
        )
        yield _download_version(
            client, find_latest_state(client, version) if is_latest else version, download_directory
        )


def _download_version(client: MlflowClient, version: ModelVersion, directory: str) -> Path:
    """Download the files of `version` into `directory`, and return the local path.

    The download needs no access to the MLflow run of `version`.
    """
    registry_uri = get_registry_uri()
    if is_unity(registry_uri) or registry_uri.partition(":")[0] == "databricks":
        download_uri = f"models:/{version.name}/{version.version}"
    else:  # MLflow would resolve a models:/ URI in its global registry, not in `registry_uri`
        download_uri = client.get_model_version_download_uri(version.name, version.version)
    return Path(
        download_artifacts(
            download_uri,
            dst_path=directory,
            tracking_uri=get_tracking_uri(),
            registry_uri=registry_uri,
        )
    )


def find_latest_state(client: MlflowClient, version: ModelVersion) -> ModelVersion:
    """Return the version with the latest cutoff in the lineage of `version`."""
    if not re.fullmatch("[0-9a-f]{64}", lineage := version.tags.get(LINEAGE_TAG, "")):
        return version
    lineage_versions = list_latest_versions(
        client, version.name, MAX_SEARCHED_STATES, f"tags.`{LINEAGE_TAG}` = '{lineage}'"
    )
    candidate_versions = [*lineage_versions, version]
    return max(
        candidate_versions,
        key=lambda candidate: (int(candidate.tags[CUTOFF_TAG]), int(candidate.version)),
    )
