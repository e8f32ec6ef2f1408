"""Install the package in a new virtual environment that reuses this environment's dependencies."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from servers import Process, find_free_port
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_demo_via_cli_and_serve(source, tmp_path):
    def run_command(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    run_command(sys.executable, "-m", "venv", "env")
    python_path, featurelab_path = (
        tmp_path / "env" / "bin" / executable_name for executable_name in ("python", "featurelab")
    )
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "build"))
        run_command(python_path, "-m", "pip", "wheel", "--no-deps", "./copy")
        shutil.rmtree(tmp_path / "copy")
        [requirement] = tmp_path.glob("*.whl")
    run_command(python_path, "-m", "pip", "install", "--no-deps", requirement)
    [site_packages] = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    import_script = "import featurelab_flows as f; print(f.__file__, f.featurelab.__file__)"
    assert run_command(python_path, "-c", import_script).count(str(site_packages)) == 2

    settings = {"models": "deepfm", "source_model": "lightgbm", "name": source}
    cli_flags = [
        f"--{setting_name.replace('_', '-')}={setting_value}"
        for setting_name, setting_value in settings.items()
    ]
    assert "Promoted" in run_command(featurelab_path, "run", "demo", *cli_flags)
    with Process(tmp_path, featurelab_path, "serve", "--port", port := find_free_port()) as server:
        try:
            server.wait_for_condition(lambda: "Ctrl-C stops" in server.log.read_text())
            parameter_arguments = [
                argument
                for setting_name, setting_value in settings.items()
                for argument in ("-p", f"{setting_name}={setting_value}")
            ]
            command = [
                "-m",
                "prefect",
                "deployment",
                "run",
                "crosses/demo",
                "--watch",
                *parameter_arguments,
            ]
            environment = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
            with Process(tmp_path, python_path, *command, env=environment) as deployment_run:
                assert deployment_run.process.wait(600) == 0, server.log.read_text()
        finally:
            server.process.terminate()
            server.process.wait(60)
