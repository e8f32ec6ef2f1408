import os

import pytest
from hypothesis import settings
from servers import Dask, Mlflow

import featurelab  # noqa: F401  # disables telemetry before a test imports MLflow or onnxruntime

SERVER_FIXTURES = {"mlflow_server", "dask", "prefect_server", "spark", "bucket"}
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # xdist workers share the CPU cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.servers)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Isolate the tests from the user's run directory, MLflow store and Prefect server."""
    home_directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patcher:
        for variable_name in list(os.environ):
            if variable_name.endswith(
                ("_API_URL", "_TRACKING_URI", "_REGISTRY_URI", "PREFECT_PROFILE")
            ):
                patcher.delenv(variable_name)
        patcher.setenv("FEATURELAB_HOME", str(home_directory))
        patcher.setenv("PREFECT_HOME", str(home_directory / "prefect"))
        yield home_directory


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory, home):
    server = Mlflow(tmp_path_factory.mktemp("mlflow"))
    server.start()
    yield server
    server.server.kill()


@pytest.fixture(scope="session")
def dask(tmp_path_factory, home):
    cluster = Dask(tmp_path_factory.mktemp("dask"))
    yield cluster
    cluster.stop()
