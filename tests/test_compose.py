"""Validate docker/compose.yaml, and run its commands as local processes without Docker."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient
from servers import INITDB, PASSWORD, Process, find_free_port, start_postgres
from support import QUICK_SETTINGS, ROOT

COMPOSE_PATH = shutil.which("docker-compose") or next(
    Path("/usr/libexec/docker/cli-plugins").glob("docker-compose"), None
)
COMPOSE_VERSION = (
    subprocess.check_output([COMPOSE_PATH, "version", "--short"], text=True)
    if COMPOSE_PATH
    else "1."
)
pytestmark = pytest.mark.skipif(
    COMPOSE_VERSION.startswith("1."), reason="needs docker-compose 2 or later"
)


def run_compose_config(*files, password=PASSWORD):
    file_options = [argument for file in files for argument in ("-f", ROOT / "docker" / file)]
    return subprocess.run(
        [COMPOSE_PATH, *file_options, "config", "--format", "json"],
        env=os.environ | {"POSTGRES_PASSWORD": password},
        capture_output=True,
        text=True,
    )


def test_compose_config_binds_loopback_and_builds_cuda_target():
    config = json.loads(run_compose_config("compose.yaml", "compose.cuda.yaml").stdout)
    services = config["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert services["worker"]["build"]["target"] == "cuda"


def test_compose_config_requires_password():
    assert "choose a password" in run_compose_config("compose.yaml", password="").stderr


@pytest.mark.slow
@pytest.mark.skipif(not INITDB, reason="needs PostgreSQL")
def test_compose_commands_run_deployment_against_postgresql(tmp_path):
    config_text = run_compose_config("compose.yaml").stdout.replace("/state", str(tmp_path))
    config_text = re.sub(
        r"0\.0\.0\.0|\b(postgres|prefect|mlflow)(?=:\d{4})", "127.0.0.1", config_text
    )
    port_mapping = {port: find_free_port() for port in ("5432", "4200", "5000")}
    config = json.loads(
        re.sub(
            r'(?<=[:" ])(5432|4200|5000)\b', lambda match: str(port_mapping[match[0]]), config_text
        )
    )
    services = config["services"]
    path_environment = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    with ExitStack() as stack:

        def start_service(name, *command):
            environment = path_environment | services[name]["environment"]
            command = command or services[name]["command"]
            return stack.enter_context(Process(tmp_path, *command, env=environment, cwd=ROOT))

        start_postgres(stack, port_mapping["5432"], config["configs"]["databases"]["content"])
        for name in ("prefect", "mlflow"):
            health_check = services[name]["healthcheck"]["test"][1:]
            start_service(name).wait_for_condition(
                lambda service=name, command=health_check: (
                    start_service(service, *command).process.wait() == 0
                )
            )
        deploy_process = start_service("deploy")
        assert deploy_process.process.wait() == 0, deploy_process.log.read_text()
        worker = start_service("worker")
        run_settings = QUICK_SETTINGS | {"source_model": "logistic", "encoding": "id"}
        parameter_arguments = [
            argument
            for option in run_settings.items()
            for argument in ("-p", "{}={}".format(*option))
        ]
        deployment_run = start_service(
            "worker",
            "prefect",
            "deployment",
            "run",
            "crosses/demo",
            "--watch",
            *parameter_arguments,
        )
        assert deployment_run.process.wait(600) == 0, worker.log.read_text()
        tracking_uri = services["worker"]["environment"]["MLFLOW_TRACKING_URI"]
        client = MlflowClient(tracking_uri, tracking_uri)
        champion_version = client.get_model_version_by_alias("demo-crosses", "champion")
        assert client.get_run(champion_version.run_id).data.metrics["logistic_gain"] > 0
