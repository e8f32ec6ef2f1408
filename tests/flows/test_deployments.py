"""Test deployments and flow runs on a Prefect server that `featurelab serve` starts."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

import httpx
import polars as pl
import psutil
import pytest
import yaml
from distributed import Client
from featurelab_flows.deployments import deploy_flows, load_builtin_entries
from featurelab_flows.serve import _exclude_pool_deployments
from filelock import FileLock, Timeout
from servers import (
    TEAM_CODE,
    TEAM_CODE_ENVIRONMENT,
    call_api,
    find_free_port,
    start_module,
    wait_until,
)
from support import (
    QUICK_SETTINGS,
    ROOT,
    STORED_SPEC,
    add_base_score,
    generate_click_log,
    get_run_outcome,
    run_quick_pipeline,
    write_table,
)

from featurelab import FeaturelabError
from featurelab.cli import main
from featurelab.io.storage import read_json
from featurelab.presets import PRESETS
from featurelab.registry.client import open_store
from featurelab.settings import Settings


class PrefectServer:
    """A `featurelab serve` process, with a client for the Prefect server that it starts."""

    def __init__(self, directory):
        port = find_free_port()
        self.url, self.directory = f"http://127.0.0.1:{port}/api", directory
        command = [sys.executable, "-m", "featurelab", "serve", "--port", str(port)]
        with (directory / "serve.log").open("w") as log_file:
            self.process = subprocess.Popen(
                [*command, "--schedule", "avazu=0 3 1 1 *"],
                stdout=log_file,
                stderr=log_file,
                cwd=directory,
                env=os.environ
                | TEAM_CODE_ENVIRONMENT
                | {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2"},
            )

    def read_log(self):
        assert self.process.poll() is None, (self.directory / "serve.log").read_text()
        return (self.directory / "serve.log").read_text()

    def run_cli(self, *arguments):
        return subprocess.run(
            [sys.executable, "-m", "prefect", *arguments],
            env=os.environ | {"PREFECT_API_URL": self.url},
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=900,
        )

    def run_deployment(self, deployment, **parameters):
        parameter_flags = [
            argument for name, value in parameters.items() for argument in ("-p", f"{name}={value}")
        ]
        return self.run_cli("deployment", "run", deployment, "--watch", *parameter_flags)

    def request_api(self, path, method="POST", **body):
        return call_api(method, self.url + path, body or None)

    def get_deployment(self, name):
        return self.request_api(f"/deployments/name/{name}", "GET")

    def create_run(self, deployment, **parameters):
        endpoint = f"/deployments/{self.get_deployment(deployment)['id']}/create_flow_run"
        return self.request_api(endpoint, parameters=parameters)["id"]

    def get_state(self, run_id):
        return self.request_api(f"/flow_runs/{run_id}", "GET")["state_type"]

    def get_automations(self, deployment):
        automations = self.request_api("/automations/filter", sort="NAME_ASC")
        return [
            automation
            for automation in automations
            if automation["name"].endswith(f" of {deployment}")
        ]

    def set_crash_timeout(self, deployment, seconds):
        for automation in self.get_automations(deployment):
            trigger = automation["trigger"] | {"within": seconds}
            del trigger["id"]  # the server caches the next evaluation time by trigger id
            automation_fields = {"name": automation["name"], "actions": automation["actions"]}
            self.request_api(
                f"/automations/{automation['id']}", "PUT", trigger=trigger, **automation_fields
            )

    def get_latest_run(self):
        started_filter = {"start_time": {"is_null_": False}}
        return self.request_api(
            "/flow_runs/filter", sort="START_TIME_DESC", flow_runs=started_filter
        )[0]


@pytest.fixture(scope="module")
def prefect_server(tmp_path_factory):
    server = PrefectServer(tmp_path_factory.mktemp("prefect_server"))
    try:
        wait_until(lambda: "deployment run crosses/demo" in server.read_log())
        yield server
    finally:
        server.process.terminate()
        server.process.wait(60)


def write_criteo_file(path, table):
    """Write the click log `table` to `path` in Criteo's layout, and return `path`."""
    columns = dict.fromkeys(PRESETS["criteo"].column_names, pl.lit(None, pl.String))
    columns |= {
        "label": pl.col("y"),
        "I1": pl.col("price"),
        "C1": pl.col("site"),
        "C2": pl.col("ad"),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    table.select(**columns).write_csv(path, separator="\t", include_header=False)
    return path


def test_crosses_flow_logs_gains_to_mlflow(prefect_server, home):
    data_path = write_criteo_file(home / "data" / "criteo" / "train.txt", generate_click_log())
    completed_process = prefect_server.run_deployment(
        "crosses/criteo", recipe="paper", top_k=3, name="from flow", **QUICK_SETTINGS
    )
    data_path.unlink()
    assert completed_process.returncode == 0, prefect_server.read_log()
    with open_store() as client:
        experiment_id = client.get_experiment_by_name("from flow").experiment_id
        [parent_run] = client.search_runs([experiment_id], "metrics.crosses > 0")
    run_results = read_json(Path(parent_run.data.params["out"]) / "results.json")
    assert (
        parent_run.data.metrics["logistic_gain"] == run_results["models"]["logistic"]["gain"] != 0
    )
    run_filter = {"id": {"any_": [prefect_server.get_latest_run()["id"]]}}
    [artifact] = prefect_server.request_api("/artifacts/filter", flow_runs=run_filter)
    assert artifact["key"] == "gains"
    assert f"{parent_run.data.metrics['logistic_gain']:+.4f}" in artifact["data"]
    assert run_results["promotion"]["reason"] in artifact["description"]
    expected_tasks = {"prepare", "madex_nid-0", "select", "fit-logistic-baseline-0", "publish"}

    def list_task_names():
        task_runs = prefect_server.request_api("/task_runs/filter", flow_runs=run_filter)
        return [task_run["name"] for task_run in task_runs]

    wait_until(lambda: expected_tasks.issubset(list_task_names()), 60)


@pytest.fixture
def compare_dask_with_local(prefect_server, dask, tmp_path):
    """Return a function that asserts that a Dask run and a local run have equal results.

    The function returns the results of the local run.
    """

    def run_and_compare(row_count, **options):
        data_path = write_criteo_file(tmp_path / "train.txt", generate_click_log(row_count))
        options = QUICK_SETTINGS | options | {"data": data_path}
        dask_options = {"dask": dask.address, "out": tmp_path / "a", "name": f"{tmp_path.name}-a"}
        completed_process = prefect_server.run_deployment(
            "crosses/criteo", **dask_options, **options
        )
        assert completed_process.returncode == 0, prefect_server.read_log()
        local_options = {"preset": "criteo", "label": "label", "name": f"{tmp_path.name}-b"}
        local_results = run_quick_pipeline(out=tmp_path / "b", **local_options, **options)
        dask_results = read_json(tmp_path / "a" / "results.json")
        assert get_run_outcome(dask_results) == get_run_outcome(local_results)
        return local_results

    return run_and_compare


def test_crosses_flow_on_dask_matches_local_run(compare_dask_with_local, dask):
    compare_dask_with_local(
        1000, recipe="paper", models="dcn", source_model="logistic", require="C1*C2"
    )
    with Client(dask.address, set_as_default=False) as client:
        logs_by_worker = client.run(
            lambda dask_worker: str([log_entry[0] for log_entry in dask_worker.state.log])
        )
    task_log = "".join(logs_by_worker.values())
    assert all(
        job_name in task_log
        for job_name in ("madex_nid-0", "transform-id-0", "fit-dcn-id-embedding-0")
    )


def test_crosses_flow_fits_custom_model_on_dask(compare_dask_with_local, monkeypatch):
    monkeypatch.syspath_prepend(TEAM_CODE)
    model_options = dict.fromkeys(("models", "source_model"), "team_ranker:make")
    run_results = compare_dask_with_local(2000, columns="I1,C1,C2", **model_options)
    assert run_results["models"]["team_ranker:make"]["gain"] > 0.05


@pytest.mark.parametrize("uses_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cancellation_terminates_flow_run_processes(prefect_server, tmp_path, uses_dask, request):
    parameters = {"out": str(tmp_path), "name": "cancelled"}
    if uses_dask:
        parameters["dask"] = request.getfixturevalue("dask").address
    run_id = prefect_server.create_run("crosses/demo", **parameters)
    wait_until((tmp_path / "work" / "priors-baseline").exists)

    def list_run_processes():
        all_processes = psutil.process_iter(["environ"])
        return [
            process
            for process in all_processes
            if (process.info["environ"] or {}).get("PREFECT__FLOW_RUN_ID") == run_id
        ]

    assert list_run_processes()
    prefect_server.request_api(f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})

    def is_unlocked():
        with suppress(Timeout), FileLock(tmp_path / ".lock", blocking=False):
            return True

    wait_until(is_unlocked, 60)
    wait_until(lambda: prefect_server.get_state(run_id) == "CANCELLED", 60)
    wait_until(lambda: not list_run_processes(), 60)
    if uses_dask:
        with Client(parameters["dask"], set_as_default=False) as client:
            count_active_tasks = partial(
                client.run, lambda dask_worker: len(dask_worker.active_keys)
            )
            wait_until(lambda: not any(count_active_tasks().values()), 10)
    assert not (tmp_path / "results.json").exists()


def test_failed_fit_fails_the_flow_run(prefect_server, tmp_path):
    constant_table = generate_click_log(500).with_columns(price=1, site=pl.lit("a"), ad=pl.lit("b"))
    data_path = write_criteo_file(tmp_path / "train.txt", constant_table)
    run_options = QUICK_SETTINGS | {"source_model": "logistic"}
    assert (
        prefect_server.run_deployment(
            "crosses/criteo", data=data_path, name="failing", **run_options
        ).returncode
        != 0
    )
    state = prefect_server.get_latest_run()["state"]
    assert state["type"] == "FAILED"
    assert "logistic gives every row the same score" in state["message"]
    with open_store() as client:
        assert not client.search_runs([client.get_experiment_by_name("failing").experiment_id])


def test_apply_flow_skips_completed_partitions(prefect_server, tmp_path):
    for day in (1, 2):
        write_table(generate_click_log(10, seed=day), tmp_path / "logs" / f"dt=2024-03-0{day}")
    first_output = tmp_path / "out" / "dt=2024-03-01" / "data.parquet"
    main(
        [
            "apply",
            str(STORED_SPEC),
            str(tmp_path / "logs" / "dt=2024-03-01"),
            str(first_output.parent),
        ]
    )
    initial_mtime = first_output.stat().st_mtime_ns
    path_parameters = {"data": tmp_path / "logs", "out": tmp_path / "out"}
    assert (
        prefect_server.run_deployment(
            "apply/partitions", spec=STORED_SPEC, **path_parameters
        ).returncode
        == 0
    ), prefect_server.read_log()
    assert pl.read_parquet(tmp_path / "out")["site_x_ad"].len() == 20
    assert first_output.stat().st_mtime_ns == initial_mtime
    assert (
        prefect_server.run_deployment(
            "apply/partitions", spec="models:/a@champion", **path_parameters
        ).returncode
        != 0
    )
    assert "pin a version" in prefect_server.get_latest_run()["state"]["message"]


def test_refresh_runs_during_a_search(prefect_server, home, tmp_path):
    with FileLock(home / ".mlflow.lock"):  # the search blocks when it opens the MLflow store
        search_run_id = prefect_server.create_run("crosses/demo", out=str(tmp_path), name="blocked")
        wait_until(lambda: prefect_server.get_state(search_run_id) == "RUNNING")
        refresh_run_id = prefect_server.create_run(
            "refresh/history", spec="models:/a@champion", data="relative"
        )
        wait_until(lambda: prefect_server.get_state(refresh_run_id) == "FAILED", 120)
        assert "pass an absolute path" in prefect_server.get_latest_run()["state"]["message"]
        assert prefect_server.get_state(search_run_id) == "RUNNING"

        heartbeat_filter = {"event": {"name": ["prefect.flow-run.heartbeat"]}}
        heartbeat_filter["resource"] = {"id": [f"prefect.flow-run.{search_run_id}"]}
        event, *_ = wait_until(
            lambda: prefect_server.request_api("/events/filter", filter=heartbeat_filter)["events"]
        )
        trigger = prefect_server.get_automations("crosses/demo")[0]["trigger"]
        assert event["event"] in trigger["after"]
        assert any(
            trigger["match_related"].items() <= resource.items() for resource in event["related"]
        )

        prefect_server.request_api(
            f"/flow_runs/{search_run_id}/set_state", state={"type": "CANCELLING"}
        )
        wait_until(lambda: prefect_server.get_state(search_run_id) == "CANCELLED", 60)


def test_schedule_starts_a_flow_run(prefect_server):
    deployment = prefect_server.get_deployment("crosses/avazu")
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 3 1 1 *"
    assert set(deployment["parameter_openapi_schema"]["properties"]) == set(Settings.model_fields)
    schedule_path = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
    prefect_server.request_api(
        schedule_path, "PATCH", schedule={"interval": 10}, parameters={"data": "relative.csv"}
    )
    failed_filter = {
        "state": {"type": {"any_": ["FAILED"]}},
        "deployment_id": {"any_": [deployment["id"]]},
    }
    flow_run, *_ = wait_until(
        lambda: prefect_server.request_api("/flow_runs/filter", flow_runs=failed_filter)
    )
    prefect_server.request_api(schedule_path, "DELETE")
    assert flow_run["auto_scheduled"]
    assert "pass an absolute path" in flow_run["state"]["message"]  # raised by the flow function


def test_prefect_yaml_deploys_to_a_work_pool(prefect_server):
    prefect_server.request_api("/work_pools/", name="featurelab", type="process")
    deployment_id = prefect_server.get_deployment("crosses/criteo")["id"]
    prefect_server.request_api(
        f"/deployments/{deployment_id}/pause_deployment"
    )  # as when `serve` has stopped
    yaml_path = files("featurelab_flows") / "prefect.yaml"
    completed_process = prefect_server.run_cli(
        "--no-prompt", "deploy", "--all", "--prefect-file", str(yaml_path)
    )
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    deployment = prefect_server.get_deployment("crosses/criteo")
    assert (deployment["work_pool_name"], deployment["paused"]) == ("featurelab", False)
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 3 * * *"
    assert "top_k" in deployment["parameter_openapi_schema"]["properties"]


def test_compose_assigns_refresh_to_a_dedicated_worker(prefect_server):
    services = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
    search_pool, refresh_pool = (
        re.search(r"--pool (\S+) --limit 1", services[name]["command"])[1]
        for name in ("worker", "refresh-worker")
    )
    *earlier_commands, last_command = services["deploy"]["command"][-1].split("&&")
    assert f"work-pool create {refresh_pool} " in "".join(earlier_commands)
    prefect_server.request_api("/work_pools/", name=refresh_pool, type="process")
    arguments = [
        ROOT / argument if "/" in argument else argument for argument in last_command.split()[1:]
    ]
    assert prefect_server.run_cli(*arguments).returncode == 0
    assert (
        prefect_server.get_deployment("refresh/history")["work_pool_name"]
        == refresh_pool
        != search_pool
    )
    prefect_server.request_api(f"/work_pools/{refresh_pool}", "DELETE")


@pytest.fixture
def write_toml(prefect_server, monkeypatch, tmp_path):
    """Configure this process for `prefect_server`, and yield a function that writes a TOML file."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.url)
    from prefect.settings import PREFECT_API_URL, temporary_settings  # requires PREFECT_HOME

    def write_toml_file(name, extra_lines=""):
        (tmp_path / f"{name}.toml").write_text(f'data = "logs"\nlabel = "y"\n{extra_lines}')
        return str(tmp_path / f"{name}.toml")

    with temporary_settings({PREFECT_API_URL: prefect_server.url}):
        yield write_toml_file


def test_deploy_creates_scheduled_deployment_from_toml_file(
    prefect_server, write_toml, tmp_path, monkeypatch
):
    write_toml("shop", "skip-dates = [2024-03-25]")
    monkeypatch.chdir(tmp_path)
    assert main(["deploy", "shop.toml", "--schedule", "0 4 1 1 *"]) == 0
    deployment = prefect_server.get_deployment("crosses/shop")
    expected_parameters = {
        "data": str(tmp_path / "logs"),
        "label": "y",
        "skip_dates": ["2024-03-25"],
    }
    assert deployment["parameters"] == expected_parameters
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 4 1 1 *"
    queue = prefect_server.request_api(
        f"/work_pools/featurelab/queues/{deployment['work_queue_name']}", "GET"
    )
    assert queue["concurrency_limit"] == 1
    assert deployment["global_concurrency_limit"] is None  # a server restart would lose its lease


def test_redeploy_preserves_server_side_changes(prefect_server, write_toml, capsys):
    prefect_server.request_api("/work_pools/", name="redeploy-pool", type="process")
    command = ["deploy", write_toml("redeployed"), "--pool", "redeploy-pool"]
    assert main([*command, "--schedule", "0 4 1 1 *"]) == 0
    endpoint = f"/deployments/{prefect_server.get_deployment('crosses/redeployed')['id']}"
    server_changes = {"tags": ["ads"], "job_variables": {"env": {"A": "1"}}, "paused": True}
    prefect_server.request_api(endpoint, "PATCH", concurrency_limit=3, **server_changes)
    initial_schedules = prefect_server.request_api(endpoint, "GET")["schedules"]
    assert main(command) == 0
    deployment = prefect_server.request_api(endpoint, "GET")
    assert deployment["schedules"] == initial_schedules != []
    assert {key: deployment[key] for key in server_changes} == server_changes
    assert deployment["global_concurrency_limit"]["limit"] == 3
    assert "is paused, with the schedule '0 4 1 1 *'" in capsys.readouterr().out
    assert main([*command, "--schedule", "0 5 1 1 *"]) == 0
    assert "It runs at '0 5 1 1 *'." in capsys.readouterr().out
    assert main([*command, "--schedule", "nightly"]) == 1


@pytest.mark.slow  # it fails on a heavily loaded machine
def test_unresponsive_runs_are_marked_crashed_and_release_their_queue(prefect_server, write_toml):
    prefect_server.request_api("/work_pools/", name="evicting", type="process")
    command = ["deploy", write_toml("lost"), "--pool", "evicting"]
    assert main(command) == 0
    prefect_server.request_api(
        f"/deployments/{prefect_server.get_deployment('crosses/lost')['id']}", "DELETE"
    )
    assert main(command) == 0  # the automations must follow the new deployment id
    prefect_server.set_crash_timeout("crosses/lost", 10)
    automations = prefect_server.get_automations("crosses/lost")
    assert main(command) == 0
    assert prefect_server.get_automations("crosses/lost") == automations
    assert len(automations) == 2

    def create_run(deployment, *states):
        run_id = prefect_server.create_run(deployment, seed=1)
        for state in states:
            prefect_server.request_api(f"/flow_runs/{run_id}/set_state", state={"type": state})
        return run_id

    def list_scheduled_run_ids():
        endpoint = "/work_pools/evicting/get_scheduled_flow_runs"
        return [
            scheduled_run["flow_run"]["id"]
            for scheduled_run in prefect_server.request_api(endpoint, limit=10)
        ]

    assert main(["deploy", write_toml("unaffected"), "--pool", "evicting"]) == 0
    unaffected_run_id = create_run("crosses/unaffected", "PENDING", "RUNNING")
    completed_run_id = create_run("crosses/lost", "PENDING", "RUNNING", "COMPLETED")
    queued_run_id = create_run("crosses/lost")
    unresponsive_run_ids = [
        create_run("crosses/lost", "PENDING"),
        create_run("crosses/lost", "PENDING", "RUNNING"),
    ]
    assert list_scheduled_run_ids() == []
    wait_until(
        lambda: (
            {prefect_server.get_state(run_id) for run_id in unresponsive_run_ids} == {"CRASHED"}
        ),
        90,
    )
    assert list_scheduled_run_ids() == [queued_run_id]
    assert (
        prefect_server.get_state(unaffected_run_id),
        prefect_server.get_state(completed_run_id),
    ) == ("RUNNING", "COMPLETED")


def test_schedule_uses_toml_time_zone_or_retains_the_existing_one(
    prefect_server, write_toml, capsys
):
    def deploy_schedule(extra_lines):
        deploy_flags = ["--pool", "zoned", "--schedule", "10 0 1 1 *"]
        assert main(["deploy", write_toml("zone", extra_lines), *deploy_flags]) == 0
        return prefect_server.get_deployment("crosses/zone")["schedules"][0]["schedule"]["timezone"]

    prefect_server.request_api("/work_pools/", name="zoned", type="process")
    assert deploy_schedule("time_zone = 'America/New_York'") == "America/New_York"
    assert "It runs at '10 0 1 1 *' in America/New_York." in capsys.readouterr().out
    assert deploy_schedule("") == "America/New_York"
    assert deploy_schedule("time_zone = 'UTC-08:00'") == "Etc/GMT+8"


def test_deploy_to_another_pool_creates_queues_and_uses_refresh_pool(prefect_server, write_toml):
    for pool_name in ("first", "second", "second-refresh"):
        prefect_server.request_api("/work_pools/", name=pool_name, type="process")
    for pool_name, refresh_pool in (("first", "first"), ("second", "second-refresh")):
        assert main(["deploy", write_toml("moved", "[refresh]"), "--pool", pool_name]) == 0
        for flow_name, expected_pool in (("crosses", pool_name), ("refresh", refresh_pool)):
            deployment = prefect_server.get_deployment(f"{flow_name}/moved")
            assert deployment["work_pool_name"] == expected_pool
            endpoint = f"/work_pools/{expected_pool}/queues/{deployment['work_queue_name']}"
            assert prefect_server.request_api(endpoint, "GET")["concurrency_limit"] == 1


def test_container_pool_requires_image_with_featurelab(prefect_server, write_toml, monkeypatch):
    def create_pool(name, **image_schema):
        job_template = {
            "job_configuration": {"image": "{{ image }}", "env": "{{ env }}"},
            "variables": {"properties": {"image": image_schema, "env": {"type": "object"}}},
        }
        prefect_server.request_api(
            "/work_pools/", name=name, type="docker", base_job_template=job_template
        )
        return name

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_port()}")
    toml_path = Path(write_toml("image"))
    for pool_name in (
        create_pool("bare"),
        create_pool("stock", default="prefecthq/prefect:3-latest"),
    ):
        with pytest.raises(FeaturelabError, match="does not contain featurelab"):
            deploy_flows(toml_path, None, pool_name)
    deploy_flows(toml_path, None, create_pool("custom", default="featurelab:1"))
    assert "image" not in prefect_server.get_deployment("crosses/image")["job_variables"]
    deploy_flows(toml_path, None, "bare", "featurelab:2")
    deploy_flows(toml_path, None, "bare")
    assert (
        prefect_server.get_deployment("crosses/image")["job_variables"]["image"] == "featurelab:2"
    )


def test_container_pool_requires_mlflow_server(prefect_server, write_toml, monkeypatch, capsys):
    prefect_server.request_api("/work_pools/", name="pods", type="kubernetes")
    command = ["deploy", write_toml("pod"), "--pool", "pods"]
    assert main(command) == 1
    assert "set MLFLOW_TRACKING_URI" in capsys.readouterr().err
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", tracking_uri := f"http://127.0.0.1:{find_free_port()}"
    )
    assert main(command) == 0
    deployment = prefect_server.get_deployment("crosses/pod")
    assert deployment["job_variables"] == {"env": {"MLFLOW_TRACKING_URI": tracking_uri}}

    # `prefect deploy` skips this validation, so the flow run repeats it. Start it as a worker does.
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run_id = prefect_server.request_api(
        f"/deployments/{deployment['id']}/create_flow_run", parameters={"seed": 1}
    )["id"]
    environment = {"FEATURELAB_HOME": "/featurelab-state", "PREFECT__FLOW_RUN_ID": run_id}
    with start_module(
        prefect_server.directory, "prefect.engine", env=environment
    ) as engine_process:
        engine_process.process.wait(120)
    state = prefect_server.request_api(f"/flow_runs/{run_id}", "GET")["state"]
    assert "is deleted with this kubernetes container" in state["message"]


def test_serve_does_not_modify_work_pool_deployments(prefect_server, write_toml, tmp_path):
    def get_deployment_status(name):
        deployment = prefect_server.get_deployment(f"crosses/{name}")
        return deployment["work_pool_name"], deployment["paused"], len(deployment["schedules"])

    prefect_server.request_api("/work_pools/", name="shared", type="process")
    pool_options = ["--pool", "shared", "--schedule", "0 4 1 1 *"]
    assert main(["deploy", write_toml("criteo"), *pool_options]) == 0
    for name in ("avazu", "demo"):
        deployment = prefect_server.get_deployment(f"crosses/{name}")
        prefect_server.request_api(f"/deployments/{deployment['id']}", "DELETE")
    with start_module(
        tmp_path, "featurelab", "serve", "--schedule", "avazu=0 4 1 1 *"
    ) as serve_process:
        serve_process.wait_for_condition(lambda: "Ctrl-C stops" in serve_process.log.read_text())
        assert "crosses/criteo belongs to the work pool 'shared'" in serve_process.log.read_text()
        assert main(["deploy", write_toml("demo"), *pool_options]) == 0  # moves it to the pool
        serve_process.process.terminate()
        assert serve_process.process.wait(60) == 0, serve_process.log.read_text()
    assert get_deployment_status("criteo") == get_deployment_status("demo") == ("shared", False, 1)
    assert get_deployment_status("avazu") == (None, True, 1)
    with pytest.raises(FeaturelabError, match="serving would remove it from the pool"):
        _exclude_pool_deployments(load_builtin_entries(), {"criteo"})


def test_serve_runs_deployment_from_toml_file(prefect_server, tmp_path):
    write_table(add_base_score(generate_click_log(2000), []), tmp_path)
    settings = {"data": "data.parquet", "label": "y", "base_score": "score", "out": "out"}
    (tmp_path / "custom.toml").write_text(
        "\n".join(f'{key} = "{value}"' for key, value in settings.items())
    )
    arguments = ["featurelab", "serve", "custom.toml", "--schedule", "0 4 1 1 *"]
    with start_module(
        tmp_path, *arguments, env={"PREFECT_API_URL": prefect_server.url}
    ) as serve_process:
        serve_process.wait_for_condition(
            lambda: "deployment run crosses/custom" in serve_process.log.read_text()
        )
        assert prefect_server.run_deployment("crosses/custom").returncode == 0, (
            serve_process.log.read_text()
        )
    assert prefect_server.get_deployment("crosses/custom")["schedules"]
    assert read_json(tmp_path / "out" / "results.json")["mean"]["gain"] > 0.05


def test_sigint_stops_serve_and_its_prefect_server(prefect_server):
    prefect_server.process.send_signal(signal.SIGINT)
    assert prefect_server.process.wait(60) == 0
    with pytest.raises(httpx.ConnectError):
        prefect_server.request_api("/health", "GET")
