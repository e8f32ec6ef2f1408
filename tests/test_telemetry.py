"""Test the environment variables that disable the dependencies' telemetry."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT

EXPECTED_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
}


@pytest.mark.parametrize("package", ["featurelab", "featurelab_flows"])
def test_import_disables_telemetry_before_the_libraries_load(package):
    script = (
        f"import json, os, sys, {package}; print(json.dumps([{{**os.environ}}, [*sys.modules]]))"
    )
    clean_environment = {
        variable_name: variable_value
        for variable_name, variable_value in os.environ.items()
        if variable_name not in EXPECTED_VARIABLES
    }
    output = subprocess.check_output([sys.executable, "-c", script], env=clean_environment)
    environment, loaded_modules = json.loads(output)
    assert {
        variable_name: environment.get(variable_name) for variable_name in EXPECTED_VARIABLES
    } == EXPECTED_VARIABLES
    assert not {"prefect", "mlflow", "onnxruntime"} & set(loaded_modules)


def test_docker_image_disables_telemetry():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", " ")
    assignments = shlex.split(re.search(r"^ENV (.*)", dockerfile, re.MULTILINE)[1])
    assert (
        EXPECTED_VARIABLES.items()
        <= dict(assignment.split("=") for assignment in assignments).items()
    )
