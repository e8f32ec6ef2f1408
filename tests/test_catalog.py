"""Test that adding a learner or a feature family requires only one file and one catalog line."""

import shutil
import subprocess
import sys

from support import ROOT, generate_click_log, write_table

from featurelab.io.storage import read_json

LEARNER_SOURCE = """
from dataclasses import replace
from featurelab.models.inputs import evaluate_checkpoint
from featurelab.models.learner import Learner
from featurelab.models.logistic import fit_logistic

class Ridge(Learner):
    def get_initial_setting(self, row_count):
        return 1e-4

    def list_neighbours(self, setting, row_count):
        return [setting * 100] if setting < 1 else []

    def fit(self, problem, setting, seed, device):
        columns = [replace(column, variance=setting) for column in problem.columns]
        model = fit_logistic(columns, problem.train)
        return model, [evaluate_checkpoint(0, problem.valid, model)]
"""
FAMILY_SOURCE = """
import numpy as np
from featurelab.features.family import KeyEffectFamily
from featurelab.spec.ops import BucketLookup, LookupTable

EDGES = (10.0, 30.0)

def to_buckets(counts):
    return (2 + np.searchsorted(EDGES, counts)).astype(np.uint8)[:, None]

class Sizes(KeyEffectFamily):
    def compute_values(self, evaluator, fields):
        return evaluator.count_keys(fields)[1]

    def fit_table(self, keys, rows, inputs):
        table = LookupTable(keys.codes, to_buckets(keys.counts))
        return BucketLookup(inputs=inputs, table=table, encoding=self.name, edges=EDGES)

    def refresh_feature(self, lookup, keys, added, rows):
        return np.vstack([lookup.table.outputs, to_buckets(keys.counts[added])])
"""
CLI_SCRIPT = """
from featurelab.cli import main
command = "run --data a.csv --label y --out out --detector screen --require site*ad --top-k 1"
options = "--models ridge --encoding size --name catalog"
assert main([*command.split(), *options.split()]) == 0
assert main("refresh out --data a.csv --out new".split()) == 0
assert main("export new --to python --out exported".split()) == 0
from exported import crosses
crosses.self_check()
"""


def test_new_learner_and_family_need_only_catalog_entries(tmp_path):
    package_directory = shutil.copytree(ROOT / "featurelab", tmp_path / "featurelab")
    (package_directory / "models" / "ridge.py").write_text(LEARNER_SOURCE)
    (package_directory / "features" / "sizes.py").write_text(FAMILY_SOURCE)
    catalog_source = (package_directory / "catalog.py").read_text()
    for declaration, catalog_entry in {
        "LEARNERS = {": '"ridge": LearnerEntry("models.ridge:Ridge"),',
        "FAMILIES = {": '"size": FamilyEntry("features.sizes:Sizes", "keys"),',
    }.items():
        catalog_source = catalog_source.replace(declaration, declaration + catalog_entry)
    (package_directory / "catalog.py").write_text(catalog_source)
    write_table(generate_click_log(3000), tmp_path, "a.csv")
    subprocess.run([sys.executable, "-c", CLI_SCRIPT], cwd=tmp_path, check=True)
    run_results = read_json(tmp_path / "out" / "results.json")
    assert run_results["crosses"][0]["encoding"] == "size"
    assert float(run_results["models"]["ridge"]["fits"][0]["setting"]) > 1e-4  # tuning increased it
    assert run_results["interval"]["seeds"] == 2  # the second seed shows zero seed variance
