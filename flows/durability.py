"""Validate that the registry is not stored in a worker's ephemeral container or directory."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from featurelab.errors import FeaturelabError
from featurelab.settings import get_home_directory

TRACKING_URI_VARIABLE, HOME_VARIABLE = "MLFLOW_TRACKING_URI", "FEATURELAB_HOME"
PERSISTENT_POOL_TYPES = (
    "process",
    "prefect-agent",
)  # every other type starts a container for each run


def build_job_variables(pool: Any, existing_variables: dict[str, Any]) -> dict[str, Any]:
    """Return the job variables for `pool`, adding the local MLFLOW_TRACKING_URI if required."""
    configuration_json = json.dumps([pool.base_job_template, existing_variables])
    if (
        pool.type in PERSISTENT_POOL_TYPES
        or TRACKING_URI_VARIABLE in configuration_json
        or HOME_VARIABLE in configuration_json
    ):
        return existing_variables
    tracking_uri = os.environ.get(TRACKING_URI_VARIABLE, "")
    if (
        not tracking_uri.startswith(("http://", "https://", "databricks"))
        or urlsplit(tracking_uri).password
    ):
        raise FeaturelabError(
            f"the {pool.type} pool {pool.name!r} runs each flow in a new container, which would "
            f"lose a local registry on exit; set {TRACKING_URI_VARIABLE} to an MLflow server in "
            "the pool's env, or in this shell if the URI contains no password"
        )
    return existing_variables | {
        "env": existing_variables.get("env", {}) | {TRACKING_URI_VARIABLE: tracking_uri}
    }


def require_persistent_store() -> None:
    """Raise if the current flow run is on a work pool and the MLflow registry is ephemeral."""
    from prefect import get_client
    from prefect.context import FlowRunContext

    flow_run_context = FlowRunContext.get()
    if (
        flow_run_context
        and flow_run_context.flow_run
        and (pool_name := flow_run_context.flow_run.work_pool_name)
    ):
        with get_client(sync_client=True) as client:
            validate_store(client.read_work_pool(pool_name).type)


def validate_store(pool_type: str) -> None:
    """Raise if a local registry path is relative, or is inside a `pool_type` container."""
    for path in _list_local_store_paths():
        if not path.is_absolute():
            raise FeaturelabError(
                f"the registry would be stored at the relative path {path}, and a worker deletes "
                f"its working directory; set {TRACKING_URI_VARIABLE} and {HOME_VARIABLE} to "
                "absolute paths"
            )
        is_mounted = any(os.path.ismount(ancestor) for ancestor in [path, *path.parents][:-1])
        if pool_type not in PERSISTENT_POOL_TYPES and not is_mounted:
            raise FeaturelabError(
                f"the registry would be stored in {path}, which is deleted with this {pool_type} "
                f"container; set {TRACKING_URI_VARIABLE} to an MLflow server, or put "
                f"{HOME_VARIABLE} on a volume"
            )


def _list_local_store_paths() -> list[Path]:
    """Return the registry's unresolved local paths, or an empty list for an MLflow server."""
    from featurelab.registry.client import get_tracking_uri, is_database_uri

    if not is_database_uri(tracking_uri := get_tracking_uri()):
        return []
    store_paths = [Path(os.environ.get(HOME_VARIABLE) or get_home_directory()).expanduser()]
    return (
        [*store_paths, Path(tracking_uri.partition(":///")[2])]
        if tracking_uri.startswith("sqlite")
        else store_paths
    )
