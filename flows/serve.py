"""`featurelab serve`: start a local Prefect server and the runners for the deployments."""

import asyncio
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import httpx

from featurelab.errors import FeaturelabError
from featurelab.settings import get_home_directory

from .automations import create_crash_automations
from .deployments import (
    DeploymentEntry,
    build_deployment,
    find_deployment,
    get_configured_api_url,
    get_flow_name,
    get_full_name,
    load_builtin_entries,
    load_toml_entries,
    require_server,
    resolve_cron,
)
from .schedules import describe_schedule

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 180
STOP_TIMEOUT_SECONDS = 20


def serve_flows(port: int, schedules: Mapping[str, str], toml_files: Sequence[Path]) -> None:
    """Serve the deployments in `toml_files` until SIGINT (Ctrl-C) or SIGTERM.

    If `toml_files` is empty, serve the built-in deployments. `schedules` maps deployment names to
    cron expressions.
    """
    from prefect.context import refresh_global_settings_context

    entries = [
        entry for file in toml_files for entry in load_toml_entries(file)
    ] or load_builtin_entries()
    deployment_names = [entry["name"] for entry in entries]
    if len(set(map(get_full_name, entries))) < len(entries):
        raise FeaturelabError(
            f"duplicate deployment names in {deployment_names}; a deployment is named after "
            "the stem of its TOML file, so rename one of the files"
        )
    if unknown_names := set(schedules) - set(deployment_names):
        raise FeaturelabError(
            f"cannot schedule unknown deployment {min(unknown_names)!r}; "
            f"expected one of {deployment_names}"
        )
    local_url = f"http://{HOST}:{port}/api"
    api_url = get_configured_api_url() or local_url
    # `prefect server start` leaves this URL in the profile, also after it has stopped.
    uses_existing_server = "PREFECT_API_URL" in os.environ or api_url != local_url
    uses_existing_server |= (
        bool(get_configured_api_url()) and api_url == local_url and _is_server_healthy(api_url)
    )
    os.environ.update(
        PREFECT_API_URL=api_url, FEATURELAB_HOME=str(get_home_directory())
    )  # for each flow run too
    # Each poll writes to the server's database. On SQLite, a concurrent `deploy` must then retry.
    os.environ.setdefault("PREFECT_RUNNER_POLL_FREQUENCY", "5")
    refresh_global_settings_context()
    for signal_number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
        signal.signal(signal_number, signal.default_int_handler)
    entries += [
        entry
        for entry in load_builtin_entries()
        if toml_files and _is_auxiliary_entry(entry, entries)
    ]
    with (
        suppress(KeyboardInterrupt),
        nullcontext() if uses_existing_server else _run_server(port, api_url),
    ):
        require_server()
        requested_names = set(deployment_names if toml_files else schedules)
        _serve_deployments(_exclude_pool_deployments(entries, requested_names), schedules, api_url)


def _is_auxiliary_entry(entry: DeploymentEntry, served_entries: list[DeploymentEntry]) -> bool:
    """Return whether `entry` is a built-in apply or refresh deployment not in `served_entries`.

    Such a deployment accepts any spec, and is served in addition to the TOML files' deployments.
    """
    deployment_name = get_full_name(entry)
    return not deployment_name.startswith("crosses/") and deployment_name not in map(
        get_full_name, served_entries
    )


def _exclude_pool_deployments(
    entries: list[DeploymentEntry], requested_names: set[str]
) -> list[DeploymentEntry]:
    """Return the `entries` whose deployments are not assigned to a work pool.

    Raise if a deployment in `requested_names` is assigned to a work pool, or if no entry remains.
    """
    unassigned_entries = []
    for entry in entries:
        if (deployment := find_deployment(entry)) and deployment.work_pool_name:
            conflict_message = (
                f"{get_full_name(entry)} belongs to the work pool {deployment.work_pool_name!r}"
            )
            if entry["name"] in requested_names:
                raise FeaturelabError(
                    f"{conflict_message}, and serving would remove it from the pool; use "
                    "featurelab deploy, or serve a TOML file with a different name"
                )
            print(f"{conflict_message}, and is skipped.", flush=True)
        else:
            unassigned_entries.append(entry)
    if not unassigned_entries:
        raise FeaturelabError(
            f"all the deployments ({', '.join(map(get_full_name, entries))}) are assigned to work "
            "pools; serve a TOML file instead"
        )
    return unassigned_entries


def _serve_deployments(
    entries: list[DeploymentEntry], schedules: Mapping[str, str], url: str
) -> None:
    from prefect.runner import Runner

    # A search uses every core, so a runner has limit=1. A refresh must not wait for a search.
    runners_by_name: dict[str, Runner] = {}
    activated_entries = []
    try:
        for entry in entries:
            existing_deployment = find_deployment(entry)
            runner_name = (
                "featurelab-refresh" if get_flow_name(entry) == "refresh" else "featurelab"
            )
            if runner_name not in runners_by_name:
                runners_by_name[runner_name] = Runner(runner_name, limit=1, pause_on_shutdown=False)
            deployment_id = runners_by_name[runner_name].add_deployment(
                build_deployment(
                    entry, resolve_cron(entry, schedules.get(entry["name"])), existing_deployment
                )
            )
            if existing_deployment is None or existing_deployment.paused:
                activated_entries.append(entry)
            create_crash_automations(get_full_name(entry), deployment_id)
            print(f"{get_full_name(entry)} {describe_schedule(find_deployment(entry))}.")
        example_entry = next((entry for entry in entries if entry["name"] == "demo"), entries[0])
        deployment_names = ", ".join(dict.fromkeys(entry["name"] for entry in entries))
        print(
            f"Serving {deployment_names} at {url.removesuffix('/api')}. "
            "Ctrl-C stops.\nIn another terminal, type:\n\n"
            f"    PREFECT_API_URL={url} {_get_prefect_command()} deployment run "
            f"{shlex.quote(get_full_name(example_entry))} --watch\n",
            flush=True,
        )
        asyncio.run(_start_runners_and_wait(list(runners_by_name.values())))
    finally:
        _pause_deployments(activated_entries)


async def _start_runners_and_wait(runners: Sequence[Any]) -> None:
    """Run all `runners` until one stops. Only the last runner to start receives SIGTERM."""
    async with asyncio.TaskGroup() as task_group:
        tasks = [task_group.create_task(runner.start()) for runner in runners]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for runner, task in zip(runners, tasks, strict=True):
            if runner.started:
                await runner.astop()
            else:
                task.cancel()


def _pause_deployments(entries: list[DeploymentEntry]) -> None:
    """Pause the deployments of `entries`, because no runner would execute their scheduled runs.

    A deployment that was assigned to a work pool while it was being served is skipped.
    """
    from prefect import get_client

    with get_client(sync_client=True) as client:
        for deployment in filter(None, map(find_deployment, entries)):
            if not deployment.work_pool_name:
                client.pause_deployment(deployment.id)


def _get_prefect_command() -> str:
    """Return `prefect`, or this environment's executable path if PATH does not resolve to it."""
    executable_path = shutil.which("prefect", path=sysconfig.get_path("scripts"))
    return (
        shlex.quote(executable_path)
        if executable_path and executable_path != shutil.which("prefect")
        else "prefect"
    )


@contextmanager
def _run_server(port: int, url: str) -> Iterator[None]:
    """Run a Prefect server on `port` for the duration of the context."""
    with socket.socket() as probe_socket:
        if probe_socket.connect_ex((HOST, port)) == 0:
            raise FeaturelabError(
                f"port {port} is in use; pass a different --port, or connect to a Prefect server "
                f"on it with PREFECT_API_URL={url}"
            )
    get_home_directory().mkdir(parents=True, exist_ok=True)
    log_path = get_home_directory() / "prefect-server.log"
    print(f"Starting a Prefect server; its log is {log_path}", flush=True)
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        HOST,
        "--port",
        str(port),
    ]
    with log_path.open("w") as log_file:
        # A new session does not receive Ctrl-C, so the server outlives the runners' shutdown.
        server_process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    try:
        startup_deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not _is_server_healthy(url):
            if server_process.poll() is not None or time.monotonic() > startup_deadline:
                raise FeaturelabError(
                    f"the Prefect server did not start at {url}: it exited, or exceeded the "
                    f"{START_TIMEOUT_SECONDS} s startup timeout; see {log_path}"
                )
            time.sleep(0.3)
        yield
    finally:
        server_process.terminate()
        with suppress(subprocess.TimeoutExpired):
            server_process.wait(STOP_TIMEOUT_SECONDS)
        server_process.kill()


def _is_server_healthy(url: str) -> bool:
    """Return whether the health check of the Prefect API at `url` succeeds."""
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
