"""Test the command-line interface: error messages, TOML files, the demo and lazy imports."""

import io
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from support import generate_click_log, write_table

from featurelab.cli import main
from featurelab.data.generated import PLANTED_CROSSES
from featurelab.io.storage import read_json


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "pass --data and --label"),
        ("run --data a.csv", "--label"),
        ("run a.csv", "pass a data path with --data"),
        ("run --data nowhere.csv --label y", "nowhere.csv does not exist"),
        ("run criteo", "download it from https://www.kaggle.com"),
        ("run demo --models deepfm,forest", "'forest'"),
        ("run demo --seeds 0", "seeds = '0'"),
        ("run demo --device cuda:99", "no device 'cuda:99'"),
        ("run demo --numeric a --drop a", "both --numeric and --drop"),
        ("run demo --recipe paper --encoding rate", "uses ids"),
        ("run missing.toml", "cannot read missing.toml"),
        ("serve --schedule nightly=*", "unknown deployment 'nightly'"),
    ],
)
def test_invalid_arguments_print_one_line_error(capsys, arguments, message):
    assert main(arguments.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_run_reads_toml_file_and_applies_flag_override(tmp_path, capsys):
    write_table(generate_click_log(planted=[]).rename({"site": "[bold]site"}), tmp_path, "a.csv")
    toml_lines = [
        'data = "a.csv"',
        'label = "y"',
        'out = "out"',
        'models = ["logistic"]',
        "seeds = 5",
    ]
    (tmp_path / "my.toml").write_text(
        "\n".join([*toml_lines, 'source-model = "logistic"', "instances = 4"])
    )
    assert main(["run", str(tmp_path / "my.toml"), "--seeds", "1"]) == 0
    assert read_json(tmp_path / "out" / "results.json")["settings"]["seeds"] == 1
    stdout = capsys.readouterr().out
    assert "Categorical (change with --numeric): p, q, r, [bold]site" in stdout
    assert "No cross helps" in stdout


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """Run the demo once, and return `(output_directory, stdout)`."""
    output_directory = tmp_path_factory.mktemp("demo")
    arguments = ["--out", str(output_directory), "--models", "logistic", "--jobs", "1"]
    with redirect_stdout(io.StringIO()) as stdout:
        assert main(["run", "demo", *arguments]) == 0
    return output_directory, stdout.getvalue()


def test_demo_selects_planted_crosses(demo_run):
    output_directory, _ = demo_run
    run_results = read_json(output_directory / "results.json")
    assert {tuple(cross["fields"]) for cross in run_results["crosses"]} == set(PLANTED_CROSSES)
    assert any("madex_nid" in cross["proposed_by"] for cross in run_results["crosses"])
    assert run_results["models"]["logistic"]["gain_ci"][0] > 0


def test_demo_ranks_planted_interactions_highest(demo_run):
    output_directory, _ = demo_run
    # The order among the top interactions depends on the CPU.
    top_interactions = read_json(output_directory / "interactions.json")[:5]
    field_sets = [tuple(interaction["fields"]) for interaction in top_interactions]
    assert set(field_sets) >= set(PLANTED_CROSSES)
    assert field_sets[0] in PLANTED_CROSSES
    assert top_interactions[0]["count"] < 300  # detection stops early, before 1,000 instances


def test_demo_prints_selection_then_preliminary_gain_then_summary(demo_run):
    _, stdout = demo_run
    assert "generated" in stdout
    assert stdout.index("Selected: ") < stdout.index("Preliminary gain: +") < stdout.index("raised")


@pytest.mark.parametrize(
    ("statement", "excluded_modules"),
    [
        ("import featurelab.cli", {"torch", "polars", "numpy", "prefect", "mlflow"}),
        ("from featurelab import CrossSpec", {"torch", "lightgbm", "prefect", "mlflow", "sklearn"}),
    ],
)
def test_import_does_not_load_heavy_dependencies(statement, excluded_modules):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    assert not excluded_modules & set(subprocess.check_output(command, text=True).split())
