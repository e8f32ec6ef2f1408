"""Inject faults, and test that a run returns its fault-free results or a descriptive error."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import polars as pl
import psutil
import pytest
from distributed import Client
from servers import Process, find_free_port, start_module, wait_until, wrap_in_mount_namespace
from support import (
    QUICK_SETTINGS,
    ROOT,
    RecordingRunner,
    StageHookRunner,
    generate_click_log,
    get_run_outcome,
    run_quick_pipeline,
    write_table,
)

from featurelab import FeaturelabError
from featurelab.data.dataset import Dataset
from featurelab.io.partials import PARTIAL_PREFIX
from featurelab.io.storage import read_json
from featurelab.jobs import cluster
from featurelab.pipeline import checks, transform
from featurelab.registry.client import open_store

SETTINGS = QUICK_SETTINGS | {
    "source_model": "logistic",
    "encoding": "id",
    "recipe": "paper",
    "top_k": 3,
    "models": "logistic,lightgbm",
    "seeds": 2,
}


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_table(generate_click_log(2000), tmp_path_factory.mktemp("data"), "a.csv")


@pytest.fixture(scope="module")
def reference_results(data_path):
    """Return the results of a run with no injected fault."""
    return run_quick_pipeline(data_path, data_path.parent / "reference", **SETTINGS)


@pytest.fixture(scope="module")
def expected_outcome(reference_results):
    return get_run_outcome(reference_results)


@pytest.fixture
def cached_jobs(reference_results, tmp_path):
    """Copy the reference run to the output directory, so that only publishing is repeated."""
    shutil.copytree(reference_results["settings"]["out"], tmp_path / "out")


@pytest.fixture
def run_pipeline(data_path, tmp_path):
    def run_with_overrides(runner=None, data=data_path, **overrides):
        settings = SETTINGS | {"name": tmp_path.name} | overrides
        return run_quick_pipeline(data, tmp_path / "out", runner, **settings)

    return run_with_overrides


def start_cli_run(data_path, directory, **overrides):
    settings = SETTINGS | overrides
    settings |= {"data": data_path, "label": "y", "out": directory / "out", "name": directory.name}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    return start_module(directory, "featurelab", "run", *flags)


def test_killed_run_resumes_without_repeating_completed_jobs(
    data_path, expected_outcome, run_pipeline, tmp_path
):
    work_directory = tmp_path / "out" / "work"
    with start_cli_run(data_path, tmp_path) as cli_process:
        cli_process.wait_for_condition((work_directory / "select").exists)
        with pytest.raises(FeaturelabError, match="another run is using"):
            run_pipeline()
    completed_jobs = {job_directory.name for job_directory in work_directory.iterdir()}
    assert not (tmp_path / "out" / "results.json").exists()
    runner = RecordingRunner()
    assert get_run_outcome(run_pipeline(runner)) == expected_outcome
    assert "evaluate" in runner.executed_jobs
    assert not completed_jobs & set(runner.executed_jobs)
    assert not list(work_directory.glob(f"{PARTIAL_PREFIX}*"))


def is_process_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_killed_parallel_run_terminates_workers_and_resumes(
    data_path, expected_outcome, run_pipeline, tmp_path
):
    with start_cli_run(data_path, tmp_path, jobs=2) as cli_process:
        cli_process.wait_for_condition((tmp_path / "out" / "work" / "select").exists)
        worker_processes = psutil.Process(cli_process.process.pid).children()
        cli_process.process.kill()  # only the parent process, not its process group
        assert len(worker_processes) >= 2
        wait_until(lambda: not any(map(is_process_alive, worker_processes)), 30)
    assert get_run_outcome(run_pipeline(jobs=2)) == expected_outcome


def test_rerun_detects_changed_input_with_same_size_and_mtime(
    data_path, expected_outcome, run_pipeline, tmp_path
):
    copy_path = tmp_path / "a.csv"
    copy_path.write_text(data_path.read_text().replace(",1\n", ",0\n", 50))
    initial_stat = copy_path.stat()
    assert get_run_outcome(run_pipeline(data=copy_path)) != expected_outcome
    copy_path.write_text(data_path.read_text())
    os.utime(copy_path, ns=(initial_stat.st_atime_ns, initial_stat.st_mtime_ns))
    assert copy_path.stat().st_size == initial_stat.st_size
    assert get_run_outcome(run_pipeline(data=copy_path)) == expected_outcome


def test_run_raises_if_input_changes_during_run(run_pipeline, tmp_path):
    def overwrite_input():
        write_table(generate_click_log(2000, seed=1), tmp_path, "a.csv")

    input_path = write_table(generate_click_log(2000), tmp_path, "a.csv")
    with pytest.raises(FeaturelabError, match="changed while"):
        run_pipeline(StageHookRunner("prepare", overwrite_input), data=input_path)


def test_out_of_core_run_matches_in_memory_run(expected_outcome, run_pipeline, monkeypatch):
    monkeypatch.setattr("featurelab.pipeline.arms.MAX_IN_MEMORY_CODES", 0)
    monkeypatch.setattr("featurelab.models.inputs.MAX_BLOCK_VALUES", 5000)
    monkeypatch.setattr(transform, "ROWS_PER_JOB", 500)
    monkeypatch.setattr(transform, "BATCH_ROWS", 300)
    outcome = get_run_outcome(run_pipeline())
    assert outcome["spec_digest"] == expected_outcome["spec_digest"]
    for model_name, model_results in outcome["models"].items():
        expected_auc = expected_outcome["models"][model_name]["crossed_auc"]
        assert model_results["crossed_auc"] == pytest.approx(expected_auc, abs=1e-4)


# Reruns the pipeline on a tmpfs that grows by 24 kB per attempt, and prints each error.
FULL_DISK_SCRIPT = """
import json, subprocess, sys
from pathlib import Path
from support import run_quick_pipeline
from featurelab import FeaturelabError

data_path, mount_point, settings = Path(sys.argv[1]), Path(sys.argv[2]), eval(sys.argv[3])
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", mount_point], check=True)
for kilobytes in range(24, 2000, 24):
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", mount_point], check=True)
    try:
        results = run_quick_pipeline(data_path, mount_point / "out", **settings)
    except FeaturelabError as error:
        print(error)
    else:
        (mount_point.parent / "results.json").write_text(json.dumps(results))
        break
"""


def test_run_reports_full_disk_at_every_stage_and_resumes(data_path, expected_outcome, tmp_path):
    (tmp_path / "disk").mkdir()
    arguments = [data_path, tmp_path / "disk", repr(SETTINGS | {"name": "full"})]
    command = wrap_in_mount_namespace(sys.executable, "-c", FULL_DISK_SCRIPT, *arguments)
    error_messages = subprocess.check_output(command, cwd=ROOT / "tests", text=True).splitlines()
    assert len(error_messages) > 10
    assert all(error_message.startswith("the disk is full") for error_message in error_messages)
    assert get_run_outcome(read_json(tmp_path / "results.json")) == expected_outcome


def assert_logged_once(model_name):
    """Assert that MLflow has one version, one parent run, and a run per model, arm and seed."""
    with open_store() as client:
        runs = client.search_runs([client.get_experiment_by_name(model_name).experiment_id])
        assert len(client.search_model_versions(f"name = '{model_name}'")) == 1
    assert len(runs) == len({run.info.run_name for run in runs}) == 1 + 2 * 2 * 2
    assert {run.info.status for run in runs} == {"FINISHED"}


@pytest.mark.usefixtures("cached_jobs")
def test_publish_retries_during_mlflow_outage(
    expected_outcome, run_pipeline, mlflow_server, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    restart_timer = threading.Timer(2, mlflow_server.start)

    def start_outage():
        mlflow_server.server.kill()
        restart_timer.start()

    run_results = run_pipeline(StageHookRunner("publish", start_outage))
    assert get_run_outcome(run_results) == expected_outcome
    restart_timer.join()
    assert "Retrying" in caplog.text
    assert_logged_once(tmp_path.name)


@pytest.fixture
def pending_faults(mlflow_server, monkeypatch):
    """Start a fault-injecting proxy for MLflow, and yield its `{path substring: faults}` dict.

    A matching request pops one fault: an HTTP status, or None to close the connection without a
    response. For 504 and None, the proxy first forwards the request, so MLflow executes it.
    """
    faults_by_path = {}

    class ProxyHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            matching_faults = [
                faults for path, faults in faults_by_path.items() if path in self.path and faults
            ]
            status_code = matching_faults[0].pop() if matching_faults else 200
            response_body = b"<html>Proxy error</html>"
            if status_code in (200, 504, None):
                url, headers = mlflow_server.url + self.path, self.headers.items()
                response = httpx.request(
                    self.command, url, content=request_body, headers=headers, trust_env=False
                )
                if status_code == 200:
                    status_code, response_body = response.status_code, response.content
            if status_code:
                self.send_response(status_code)
                self.send_header("Content-Length", str(len(response_body)))
                self.end_headers()
                self.wfile.write(response_body)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy_server:
        threading.Thread(target=proxy_server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy_server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        yield faults_by_path
        proxy_server.shutdown()


@pytest.mark.usefixtures("cached_jobs")
def test_publish_is_idempotent_under_throttling_and_lost_responses(
    run_pipeline, pending_faults, tmp_path
):
    pending_faults |= {"runs/create": [None, 504], "model-versions/create": [None]}
    pending_faults |= {"runs/log-batch": [None], "registered-models/set-tag": [None]}
    pending_faults |= {"experiments/get-by-name": [429] * 4, "report.html": [429] * 4}
    run_pipeline()
    assert not any(pending_faults.values())
    assert_logged_once(tmp_path.name)


@pytest.mark.usefixtures("cached_jobs")
@pytest.mark.parametrize("status", [403, 413])
def test_publish_does_not_retry_rejected_upload(run_pipeline, pending_faults, status, tmp_path):
    pending_faults["report.html"] = [status] * 2
    with pytest.raises(FeaturelabError, match=str(status)):
        run_pipeline()
    assert len(pending_faults["report.html"]) == 1
    with open_store() as client:
        runs = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    assert {run.info.status for run in runs} == {"FINISHED", "FAILED"}


def test_unreachable_mlflow_raises_before_training(run_pipeline, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{find_free_port()}")
    monkeypatch.setattr(checks, "STARTUP_TIMEOUT_SECONDS", 2)
    runner = RecordingRunner()
    with pytest.raises(FeaturelabError, match="MLflow failed") as error_info:
        run_pipeline(runner)
    assert "secret" not in str(error_info.value)
    assert runner.executed_jobs == ["prepare"]


def find_busy_worker_pids(dask):
    """Return the process ids of the Dask workers that are executing a task."""
    with Client(dask.address, set_as_default=False) as client:
        state_by_worker = client.run(
            lambda dask_worker: (os.getpid(), len(dask_worker.active_keys))
        )
    return [pid for pid, task_count in state_by_worker.values() if task_count]


def test_dask_run_recovers_from_killed_worker(expected_outcome, run_pipeline, dask, tmp_path):
    killed_workers = []

    def kill_busy_worker():
        wait_until((tmp_path / "out" / "work" / "select").exists)
        worker_pid = wait_until(lambda: find_busy_worker_pids(dask))[0]
        killed_workers.extend(worker for worker in dask.workers if worker.process.pid == worker_pid)
        dask.replace_worker(killed_workers[0])

    thread = threading.Thread(target=kill_busy_worker)
    thread.start()
    run_results = run_pipeline(dask=dask.address)
    thread.join()
    assert killed_workers
    assert get_run_outcome(run_results) == expected_outcome
    assert len(pl.read_parquet(tmp_path / "out" / "predictions.parquet")) == 8 * 300


def test_dask_selection_on_long_log_matches_local_selection(dask, tmp_path):
    log = generate_click_log(410_000, [("site", "ad"), ("p", "q", "r")], strength=0.05)
    log_path = write_table(log, tmp_path)
    local_results, dask_results = (
        run_quick_pipeline(
            log_path,
            tmp_path / run_name,
            name=run_name,
            detector="screen",
            source_model=None,
            dask=dask_address,
        )
        for run_name, dask_address in (("local-run", None), ("dask-run", dask.address))
    )
    assert Dataset(tmp_path / "dask-run" / "work" / "prepare").is_long
    assert len(local_results["crosses"]) == 2
    assert dask_results["spec_digest"] == local_results["spec_digest"]


# Submits a job that writes a file named after its worker's process id, and then blocks.
BLOCKING_JOB_SCRIPT = """
import hashlib, os, sys
from pathlib import Path
from featurelab.jobs.cluster import connect_to_cluster
from featurelab.jobs.runner import SequentialRunner
from featurelab.pipeline.run_directory import lock_directory
from featurelab.jobs.job import Job

def block_worker(directory):
    (directory / str(os.getpid())).touch()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # a single uninterruptible C call

run_directory = Path.cwd() / "out"
with lock_directory(run_directory), connect_to_cluster(sys.argv[1], SequentialRunner()) as runner:
    runner.run_jobs("block", [Job(run_directory / "work" / "block", block_worker, {}, Path)])
"""


def test_dask_worker_exits_when_run_is_killed(dask, tmp_path):
    with Process(
        tmp_path, sys.executable, "-c", BLOCKING_JOB_SCRIPT, dask.address
    ) as client_process:
        [pid_file] = client_process.wait_for_condition(lambda: list(tmp_path.glob("out/work/*/*")))
        worker_pid = int(pid_file.name)
        assert psutil.pid_exists(worker_pid)
    wait_until(lambda: not psutil.pid_exists(worker_pid), 30)


def test_unreachable_dask_scheduler_raises(run_pipeline, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    with pytest.raises(FeaturelabError, match="cannot connect to a Dask scheduler"):
        run_pipeline(dask=f"tcp://127.0.0.1:{find_free_port()}")


def test_incremental_run_parses_only_changed_partitions(tmp_path, home):
    def write_partition(day, seed):
        partition_directory = tmp_path / "logs" / f"dt=2024-03-0{day}"
        write_table(generate_click_log(600, seed=seed), partition_directory, "part.csv")

    def run_daily_pipeline(output_directory=None):
        """Return the number of parsed partitions, and the spec digest."""
        runner = RecordingRunner()
        run_results = run_quick_pipeline(
            tmp_path / "logs", output_directory, runner, last_days=3, name="nightly", instances=2
        )
        parsed_count = sum(job_name.startswith("parse-") for job_name in runner.executed_jobs)
        return parsed_count, run_results["spec_digest"]

    for day in (1, 2, 3):
        write_partition(day, seed=day)
    assert run_daily_pipeline()[0] == 3
    write_partition(4, seed=4)
    write_partition(3, seed=30)  # overwrites a cached partition
    parsed_count, spec_digest = run_daily_pipeline()
    assert parsed_count == 2
    assert len(list((home / "parsed" / "nightly" / "work").iterdir())) == 3
    assert run_daily_pipeline(tmp_path / "uncached") == (3, spec_digest)
