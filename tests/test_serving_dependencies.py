"""Test that the `serving` dependency group is sufficient to load and apply a spec."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

from packaging.requirements import Requirement
from specs import fit_list_spec, generate_list_log
from support import ROOT

from featurelab.registry.model import REQUIREMENTS

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVING_GROUP = PYPROJECT["dependency-groups"]["serving"]
SCRIPT = """
import json, sys
sys.path[:0] = sys.argv[1:]
import polars as pl
from featurelab import CrossSpec

spec, rows = CrossSpec.load("spec"), pl.read_parquet("rows.parquet")
batch = spec.transform(rows).select(list(spec.sizes)).to_dicts()
print(json.dumps([batch, spec.transform_row(rows.row(-1, named=True))]))
"""


def link_distributions(requirements, directory):
    """Link the installed `requirements` and their transitive dependencies into `directory`."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed_distribution = distribution(requirement.name)
            for top_level_name in {file.parts[0] for file in installed_distribution.files}:
                if not (directory / top_level_name).exists():
                    (directory / top_level_name).symlink_to(
                        installed_distribution.locate_file(top_level_name)
                    )
            link_distributions(installed_distribution.requires or [], directory)


def test_serving_group_matches_the_other_dependency_lists():
    assert set(SERVING_GROUP) <= set(PYPROJECT["project"]["dependencies"])
    assert {Requirement(requirement).name for requirement in SERVING_GROUP} <= set(REQUIREMENTS)


def test_spec_applies_with_only_the_serving_group(tmp_path):
    log = generate_list_log(600)
    spec = fit_list_spec(tmp_path, log, is_timed=True)
    spec.save(tmp_path / "spec")
    rows = log.tail(5).drop("y").with_columns(t=spec.cutoff)
    rows.write_parquet(tmp_path / "rows.parquet")
    (packages_directory := tmp_path / "packages").mkdir()
    link_distributions(SERVING_GROUP, packages_directory)
    (packages_directory / "featurelab").symlink_to(ROOT / "featurelab")

    command = [sys.executable, "-I", "-S", "-c", SCRIPT, packages_directory]  # no site-packages
    batch_rows, last_row = json.loads(subprocess.check_output(command, cwd=tmp_path))
    expected_features = spec.cross_columns(rows).to_dicts()
    assert batch_rows == expected_features
    assert expected_features[-1].items() <= last_row.items()
