"""Prefect deployments, defined in prefect.yaml or in a TOML settings file."""

import inspect
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from featurelab.errors import FeaturelabError
from featurelab.settings import Settings
from featurelab.toml_files import read_flow_tables, read_toml

from .automations import create_crash_automations
from .durability import build_job_variables
from .pools import REFRESH_POOL_SUFFIX, add_image, create_queue, find_pool
from .schedules import build_schedule, describe_schedule

DeploymentEntry = dict[str, Any]  # as in prefect.yaml
# Fields that users edit on the server. An update resets them unless it omits them.
PRESERVED_FIELDS = {"concurrency_limit", "concurrency_options", "job_variables", "paused", "tags"}
# Settings that describe the file's `data`. A flow that reads the same data inherits them.
DATA_SETTINGS = ("charset", "skip_dates")


def load_builtin_entries() -> list[DeploymentEntry]:
    return yaml.safe_load((files(__package__) / "prefect.yaml").read_text())["deployments"]


def load_toml_entries(file: Path) -> list[DeploymentEntry]:
    """Return a deployment entry for the `crosses` flow, and for each other flow table in `file`.

    The settings are validated and copied, so later edits to `file` have no effect.
    """
    setting_values, flow_tables = read_toml(file), read_flow_tables(file)
    settings = Settings.build(**setting_values)
    parameters_by_flow = {"crosses": settings.model_dump(mode="json", include=set(setting_values))}
    for flow_name, table in flow_tables.items():
        table_settings = {key: value for key, value in table.items() if key != "schedule"}
        if flow_name != "crosses":
            parameters_by_flow[flow_name] = _build_parameters(
                flow_name, table_settings, settings, file
            )
        elif table_settings:
            raise FeaturelabError(
                f"[crosses] in {file} has no setting {min(table_settings)!r}; "
                "expected only schedule"
            )
    return [
        {
            "name": file.stem,
            "description": f"{flow_name.capitalize()} with the settings of {file.name}.",
            "entrypoint": _get_entrypoint(flow_name),
            "parameters": flow_parameters,
            "cron": flow_tables.get(flow_name, {}).get("schedule"),
            "time_zone": setting_values.get("time_zone"),
        }
        for flow_name, flow_parameters in parameters_by_flow.items()
    ]


def _get_entrypoint(flow_name: str) -> str:
    return f"featurelab_flows.{flow_name}.{flow_name}"


def _build_parameters(
    flow_name: str, table: dict[str, Any], settings: Settings, file: Path
) -> dict[str, Any]:
    """Return the JSON parameters in `table`, validated against the signature of `flow_name`."""
    from prefect.exceptions import ParameterTypeError
    from prefect.utilities.importtools import import_object

    flow = import_object(_get_entrypoint(flow_name))
    signature_parameters = inspect.signature(flow.fn).parameters
    table_location = f"[{flow_name}] in {file}"
    if unknown_names := set(table) - set(signature_parameters):
        raise FeaturelabError(
            f"{table_location} has no setting {min(unknown_names)!r}; expected one of: schedule, "
            f"{', '.join(signature_parameters)}"
        )
    default_parameters: dict[str, Any] = {"data": str(settings.data_path)}
    if flow_name == "refresh":
        default_parameters["spec"] = f"models:/{settings.run_name}@champion"
    if "data" not in table:
        inherited_names = set(DATA_SETTINGS) & set(signature_parameters)
        default_parameters |= settings.model_dump(
            mode="json", include=inherited_names, exclude_defaults=True
        )
    parameters = default_parameters | to_jsonable_python(table)
    required_names = [
        name
        for name, parameter in signature_parameters.items()
        if parameter.default is parameter.empty
    ]
    if missing_names := [name for name in required_names if name not in parameters]:
        raise FeaturelabError(f"{table_location} needs a value for {' and '.join(missing_names)}")
    try:
        flow.validate_parameters(parameters)
    except ParameterTypeError as error:
        raise FeaturelabError(f"{table_location}: {' '.join(str(error).split())}") from error
    return parameters


def resolve_cron(entry: DeploymentEntry, cron_override: str | None) -> str | None:
    """Return `cron_override` if it is set, otherwise the cron expression of `entry`.

    For an entry from a TOML file, `cron_override` applies only to the `crosses` flow.
    """
    is_secondary_flow = "cron" in entry and get_flow_name(entry) != "crosses"
    return entry.get("cron") if is_secondary_flow else cron_override or entry.get("cron")


def find_deployment(entry: DeploymentEntry) -> Any:
    """Return the server's deployment for `entry`, or None if the deployment does not exist."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return client.read_deployment_by_name(get_full_name(entry))
    return None


def get_flow_name(entry: DeploymentEntry) -> str:
    return entry["entrypoint"].rpartition(".")[2]


def get_full_name(entry: DeploymentEntry) -> str:
    return f"{get_flow_name(entry)}/{entry['name']}"


def build_deployment(
    entry: DeploymentEntry, cron: str | None, existing_deployment: Any, **options: Any
) -> Any:
    """Return a deployment for `entry`, with the schedule `cron` and the fields in `options`.

    Its `apply()` method preserves the other fields of `existing_deployment`.
    """
    from prefect.types.entrypoint import EntrypointType
    from prefect.utilities.importtools import import_object

    flow = import_object(entry["entrypoint"])
    entry_fields = {key: entry.get(key) for key in ("name", "description", "parameters")}
    try:
        deployment = flow.to_deployment(
            **entry_fields,
            schedule=build_schedule(cron, entry.get("time_zone"), existing_deployment)
            if cron
            else None,
            entrypoint_type=EntrypointType.MODULE_PATH,
            **options,
        )
    except ValueError as error:
        error_reason = (
            f"{cron!r} is not a valid cron expression" if "cron" in str(error).lower() else error
        )
        raise FeaturelabError(f"cannot deploy {entry['name']!r}: {error_reason}") from error
    if existing_deployment:
        deployment.model_fields_set.difference_update(PRESERVED_FIELDS - set(options))
        if not cron:
            deployment.model_fields_set.discard("schedules")
    return deployment


def get_configured_api_url() -> str | None:
    """Return the API URL from the environment or the active Prefect profile, or None.

    `prefect cloud login` also stores the API URL in the active profile.
    """
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def require_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise FeaturelabError(
                "cannot connect to a Prefect server at PREFECT_API_URL "
                f"(host {client.api_url.host}): {error}"
            )


def deploy_flows(
    file: Path, cron: str | None, pool_name: str, image: str | None = None
) -> list[tuple[str, str]]:
    """Deploy the flows of `file` to `pool_name`; return `(full name, schedule text)` per flow.

    If neither `cron` nor `file` specifies a schedule, the existing schedule is preserved.
    """
    deployment_entries = load_toml_entries(file)
    if not get_configured_api_url():
        raise FeaturelabError(
            "no Prefect server is configured; set PREFECT_API_URL in the environment or in a "
            f"Prefect profile, or run: featurelab serve {file}"
        )
    require_server()
    if not (work_pool := find_pool(pool_name)):
        raise FeaturelabError(
            f"work pool {pool_name!r} does not exist; pass an existing work pool with --pool"
        )
    refresh_pool = find_pool(pool_name + REFRESH_POOL_SUFFIX) or work_pool
    entry_pools = [
        refresh_pool if get_flow_name(entry) == "refresh" else work_pool
        for entry in deployment_entries
    ]
    return [
        _deploy_entry(entry, resolve_cron(entry, cron), entry_pool, image)
        for entry, entry_pool in zip(deployment_entries, entry_pools, strict=True)
    ]


def _deploy_entry(
    entry: DeploymentEntry, cron: str | None, pool: Any, image: str | None
) -> tuple[str, str]:
    deployment_name, existing_deployment = get_full_name(entry), find_deployment(entry)
    job_variables = build_job_variables(
        pool, existing_deployment.job_variables if existing_deployment else {}
    )
    deployment_options: dict[str, Any] = {
        "work_pool_name": pool.name,
        "job_variables": add_image(pool, job_variables, image),
    }
    previous_pool_name = existing_deployment.work_pool_name if existing_deployment else None
    if previous_pool_name == pool.name:
        deployment_options["work_queue_name"] = existing_deployment.work_queue_name
    else:
        deployment_options["work_queue_name"] = create_queue(deployment_name, pool.name)
    if cron or not previous_pool_name:  # without a pool, it is new or `serve` has paused it
        deployment_options["paused"] = False
    create_crash_automations(
        deployment_name,
        build_deployment(entry, cron, existing_deployment, **deployment_options).apply(),
    )
    return deployment_name, describe_schedule(find_deployment(entry))
