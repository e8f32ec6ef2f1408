"""Start servers on the loopback interface, each in a separate process group."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

PASSWORD = "p@ss/word: with 'marks'"
INITDB = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None) or shutil.which("initdb")
POSTGRES_BIN_DIRECTORY = INITDB and Path(INITDB).resolve().parent


def wrap_in_mount_namespace(*command):
    """Return `command` wrapped to run in a private mount namespace.

    Skip the test if the namespace cannot be created.
    """
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs Linux user namespaces")
    return [*unshare_command, *command]


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


TEAM_CODE = Path(__file__).parent / "fixtures" / "team"
TEAM_CODE_ENVIRONMENT = {"PYTHONPATH": str(TEAM_CODE)}


def wait_until(condition, seconds=600):
    """Poll `condition` and return its first truthy value. `seconds` is the timeout."""
    deadline = time.monotonic() + seconds
    while not (condition_value := condition()):
        assert time.monotonic() < deadline, f"`condition` is still false after {seconds} s"
        time.sleep(0.2)
    return condition_value


def call_api(method, url, body):
    """Send an HTTP request to `url`, and return the parsed JSON response, or None if it is empty.

    Retry on HTTP 503 (SQLite is locked), as Prefect's client does.
    """

    def send_request():
        response = httpx.request(method, url, json=body, trust_env=False, timeout=60)
        return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

    response = wait_until(send_request).raise_for_status()
    return response.json() if response.content else None


def is_responding(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code < 500


class Process:
    """A subprocess in a new process group, with stdout and stderr redirected to `log`."""

    def __init__(self, directory, *command, env=None, **options):
        self.log = directory / f"{find_free_port()}.log"
        with self.log.open("w") as log_file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                **{"cwd": directory} | options,
                env=os.environ | (env or {}),
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def wait_for_condition(self, condition):
        """Return the first truthy value of `condition`, and fail if the process exits first."""

        def check_process_and_condition():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return wait_until(check_process_and_condition)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def start_module(directory, *arguments, **options):
    return Process(directory, sys.executable, "-m", *arguments, **options)


class Mlflow:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        server_flags = (
            f"--host 127.0.0.1 --port {self.port} --workers 1 --backend-store-uri".split()
        )
        environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        store_uri = f"sqlite:///{self.directory}/server.db"
        self.server = start_module(
            self.directory, "mlflow", "server", *server_flags, store_uri, env=environment
        )
        self.server.wait_for_condition(lambda: is_responding(f"{self.url}/health"))


def start_s3_server(directory):
    port = find_free_port()
    server = start_module(directory, "moto.server", "--host", "127.0.0.1", "--port", port)
    server.url = f"http://127.0.0.1:{port}"
    server.wait_for_condition(lambda: is_responding(server.url))
    return server


class Dask:
    def __init__(self, directory):
        self.directory, port = directory, find_free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start_process("scheduler", "--port", port)
        self.workers = [self._start_worker() for _ in range(2)]
        for worker in self.workers:
            worker.wait_for_condition(lambda log=worker.log: "Registered to" in log.read_text())

    def _start_process(self, *arguments):
        loopback_options = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        openmp_environment = {
            "OMP_WAIT_POLICY": "PASSIVE"
        }  # idle OpenMP threads must not busy-wait
        return start_module(
            self.directory,
            "dask",
            *arguments,
            *loopback_options,
            env=openmp_environment | TEAM_CODE_ENVIRONMENT,
        )

    def _start_worker(self):
        return self._start_process("worker", self.address, "--nthreads", 1, "--no-nanny")

    def replace_worker(self, worker):
        worker.kill()
        self.workers[self.workers.index(worker)] = self._start_worker()

    def stop(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()


def start_postgres(stack, port, setup_sql):
    """Start PostgreSQL on `port` and execute `setup_sql`. Closing `stack` stops the server."""
    data_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    user_options = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL cannot run as root
    data_directory.chmod(0o777)
    (data_directory / "password").write_text(PASSWORD)
    initdb_options = [
        "-U",
        "featurelab",
        "--pwfile=password",
        "--auth=scram-sha-256",
        "-E",
        "UTF8",
        "db",
    ]
    subprocess.run(
        [POSTGRES_BIN_DIRECTORY / "initdb", *initdb_options],
        cwd=data_directory,
        check=True,
        **user_options,
    )
    address_options = ["-h", "127.0.0.1", "-p", str(port)]
    server = stack.enter_context(
        Process(
            data_directory,
            POSTGRES_BIN_DIRECTORY / "postgres",
            "-D",
            "db",
            "-k",
            data_directory,
            *address_options,
            **user_options,
        )
    )
    server.wait_for_condition(
        lambda: (
            subprocess.run([POSTGRES_BIN_DIRECTORY / "pg_isready", *address_options]).returncode
            == 0
        )
    )
    psql_command = [
        POSTGRES_BIN_DIRECTORY / "psql",
        *address_options,
        "-U",
        "featurelab",
        "postgres",
    ]
    subprocess.run(
        psql_command, input=setup_sql, text=True, env={"PGPASSWORD": PASSWORD}, check=True
    )


def get_tool_path(name):
    """Return the path of the program `name` that `.ci/tools` installs.

    Outside CI, skip the test if the program is not installed.
    """
    if not (tool_path := Path(sys.prefix, "tools", name)).exists() and not os.getenv("CI"):
        pytest.skip("needs .ci/tools")
    return tool_path
