"""Test scheduled flows on a Prefect server. Each run is rescheduled to start immediately."""

import os
from contextlib import ExitStack

import httpx
import numpy as np
import onnxruntime
import polars as pl
import pytest
from filelock import FileLock
from servers import call_api, find_free_port, is_responding, start_module, wait_until
from specs import START, generate_timed_log
from support import write_table

from featurelab import CrossSpec
from featurelab.cli import main
from featurelab.spec.backends.onnx.inputs import create_inputs

SECONDS_PER_DAY, FIRST_DAY, ANOMALOUS_DAY = 86_400, 21, 24
LOG = generate_timed_log(14_000, days=28)
SPEC_URI = "models:/shop/1/latest"
TOML_TEXT = f"""
data = "logs"
label = "y"
time = "t"
name = "shop"
update_every = "1d"
models = ["logistic"]
detector = "screen"

[crosses]
schedule = "0 3 1 1 *"

[refresh]
schedule = "0 4 1 * *"
spec = "{SPEC_URI}"

[apply]
schedule = "0 5 1 * *"
spec = "{SPEC_URI}"
out = "features"
"""


class PrefectServices:
    """A Prefect server and a `featurelab serve` process that reads the API URL from a profile."""

    def __init__(self, directory, stack):
        self.directory, self.stack, self.port = directory, stack, find_free_port()
        self.url = f"http://127.0.0.1:{self.port}/api"
        self.start_server()
        profile_toml = f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{self.url}"'
        (directory / "profiles.toml").write_text(profile_toml)
        (directory / "shop.toml").write_text(TOML_TEXT)
        environment = {"PREFECT_PROFILES_PATH": str(directory / "profiles.toml")}
        environment |= {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
        self.runner = stack.enter_context(
            start_module(directory, "featurelab", "serve", "shop.toml", env=environment)
        )
        self.runner.wait_for_condition(lambda: "Ctrl-C stops" in self.runner.log.read_text())

    def start_server(self):
        scheduler_prefix = "PREFECT_SERVER_SERVICES_SCHEDULER"
        environment = {
            f"{scheduler_prefix}_MIN_RUNS": "9",
            f"{scheduler_prefix}_MAX_SCHEDULED_TIME": "P800D",
        }
        environment["PREFECT_HOME"] = str(self.directory / "prefect")
        command = f"prefect server start --no-ui --host 127.0.0.1 --port {self.port}".split()
        self.server = self.stack.enter_context(
            start_module(self.directory, *command, env=environment)
        )
        self.server.wait_for_condition(lambda: is_responding(f"{self.url}/health"))

    def request_api(self, path, method="POST", **body):
        return call_api(method, self.url + path, body)

    def start_scheduled_run(self, flow_name):
        """Start the next scheduled run of `flow_name` immediately, and return its id."""
        filters = {"flows": {"name": {"any_": [flow_name]}}}
        filters["flow_runs"] = {"state": {"type": {"any_": ["SCHEDULED"]}}}
        flow_run, *_ = self.runner.wait_for_condition(
            lambda: self.request_api("/flow_runs/filter", **filters)
        )
        assert flow_run["auto_scheduled"]
        scheduled_state = {
            "type": "SCHEDULED",
            "state_details": {"scheduled_time": flow_run["created"]},
        }
        self.request_api(
            f"/flow_runs/{flow_run['id']}/set_state", state=scheduled_state, force=True
        )
        return flow_run["id"]

    def wait_for_final_state(self, run_id):
        def get_final_state():
            state = self.request_api(f"/flow_runs/{run_id}", "GET")["state"]
            return state["type"] not in ("SCHEDULED", "PENDING", "RUNNING") and state

        return self.runner.wait_for_condition(get_final_state)

    def wait_for_completion(self, run_id):
        assert self.wait_for_final_state(run_id)["type"] == "COMPLETED", self.runner.log.read_text()


def get_day_rows(day):
    return LOG.filter((pl.col("t") - START) // SECONDS_PER_DAY == day)


def format_partition_name(day):
    return f"dt={np.datetime64(START + day * SECONDS_PER_DAY, 's').astype('datetime64[D]')}"


@pytest.mark.servers
def test_daily_flows_recover_from_server_restart_and_anomalous_day(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATURELAB_HOME", os.fspath(home_directory := tmp_path / "home"))

    def write_partition(day, rows):
        write_table(rows, tmp_path / "logs" / format_partition_name(day))

    for day in range(FIRST_DAY):
        write_partition(day, get_day_rows(day))
    with ExitStack() as exit_stack:
        services = PrefectServices(tmp_path, exit_stack)
        assert services.request_api("/deployments/name/apply/partitions", "GET")

        search_run_id = services.start_scheduled_run("crosses")
        wait_until(lambda: list(home_directory.glob("runs/*/work/prepare")))
        services.server.kill()
        assert not list(home_directory.glob("runs/*/results.json"))
        services.start_server()
        services.wait_for_completion(search_run_id)
        assert CrossSpec.load("models:/shop@champion").history

        for day in range(FIRST_DAY, FIRST_DAY + 7):
            spec, rows, onnx_path = (
                CrossSpec.load(SPEC_URI),
                get_day_rows(day),
                tmp_path / f"{day}.onnx",
            )
            assert spec.cutoff.timestamp() == START + day * SECONDS_PER_DAY
            assert main(["export", SPEC_URI, "--to", "onnx", "--out", str(onnx_path)]) == 0
            inputs = create_inputs(spec, rows) | {"t": rows["t"].cast(float).to_numpy()}
            onnx_features = np.transpose(onnxruntime.InferenceSession(onnx_path).run(None, inputs))
            if day == ANOMALOUS_DAY:  # most positives are missing until the partition is rewritten
                write_partition(day, rows.with_columns(y=pl.col("y") * (pl.col("t") % 10 == 0)))
                assert (
                    "label rate"
                    in services.wait_for_final_state(services.start_scheduled_run("refresh"))[
                        "message"
                    ]
                )
                assert CrossSpec.load(SPEC_URI).digest == spec.digest
            write_partition(day, rows)
            for flow_name in ("refresh", "apply"):
                services.wait_for_completion(services.start_scheduled_run(flow_name))
            batch_features = pl.read_parquet(
                tmp_path / "features" / format_partition_name(day) / "data.parquet"
            )
            np.testing.assert_array_equal(
                onnx_features, batch_features.select(*spec.sizes).to_numpy()
            )
            assert np.mean(onnx_features > 0) > 0.5

        services.wait_for_completion(search_run_id := services.start_scheduled_run("crosses"))
        log_filter = {"logs": {"flow_run_id": {"any_": [search_run_id]}}, "sort": "TIMESTAMP_DESC"}
        [summary_record] = wait_until(
            lambda: [
                record
                for record in services.request_api("/logs/filter", **log_filter)
                if "Features:" in record["message"]
            ]
        )
        assert "champion" in summary_record["message"]
        assert "Features: ad: rate" in summary_record["message"]


@pytest.mark.slow
def test_heartbeats_survive_a_server_restart_and_stop_with_the_runner(tmp_path, monkeypatch):
    heartbeat_seconds, timeout_seconds = 30, 120
    monkeypatch.setenv("PREFECT_FLOWS_HEARTBEAT_FREQUENCY", str(heartbeat_seconds))
    monkeypatch.setenv("FEATURELAB_HOME", os.fspath(home_directory := tmp_path / "home"))
    write_table(get_day_rows(0), tmp_path / "logs")
    # The flow run blocks when it opens the MLflow store.
    with ExitStack() as exit_stack, FileLock(home_directory / ".mlflow.lock"):
        services = PrefectServices(tmp_path, exit_stack)
        name_filter = {"name": {"any_": ["Crash unresponsive runs of refresh/shop"]}}
        [automation] = services.request_api("/automations/filter", automations=name_filter)
        automation["trigger"]["within"] = timeout_seconds
        del automation["trigger"]["id"]  # the server caches the next evaluation time by trigger id
        automation_fields = {key: automation[key] for key in ("name", "trigger", "actions")}
        automation_url = f"{services.url}/automations/{automation['id']}"
        httpx.put(automation_url, json=automation_fields, trust_env=False).raise_for_status()
        run_id = services.start_scheduled_run("refresh")

        def count_heartbeats():
            event_filter = {"event": {"name": ["prefect.flow-run.heartbeat"]}}
            return services.request_api("/events/filter", filter=event_filter)["total"]

        def get_state():
            return services.request_api(f"/flow_runs/{run_id}", "GET")["state"]

        wait_until(count_heartbeats)
        services.server.kill()
        services.start_server()
        wait_until(lambda: count_heartbeats() > timeout_seconds / heartbeat_seconds + 2, 400)
        assert get_state()["type"] == "RUNNING"
        services.runner.kill()
        wait_until(lambda: get_state()["type"] == "CRASHED")
        assert "heartbeats stopped" in get_state()["message"]
