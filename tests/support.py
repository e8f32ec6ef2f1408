"""Synthetic data generators and helpers that run the pipeline."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl

from featurelab.data.dataset import Dataset
from featurelab.data.prepare import prepare_dataset
from featurelab.metrics import sigmoid
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Settings

ROOT = Path(__file__).parents[1]
STORED_SPEC = ROOT / "tests" / "fixtures" / "spec_v1"
LEVEL_COUNTS = {"p": 2, "q": 2, "r": 2, "site": 8, "ad": 10, "user": 150}
# The fastest settings that still execute every stage.
QUICK_SETTINGS = {"source_model": "lightgbm", "models": "logistic", "seeds": 1, "instances": 8}
QUICK_SETTINGS["jobs"] = 1
QUICK_SETTINGS["device"] = "cpu"  # GPU fits are not deterministic


def generate_click_log(rows=4000, planted=(("site", "ad"),), seed=0, strength=1.2):
    """Return a table whose label `y` has main effects and one interaction per `planted` set.

    Each interaction adds ±`strength` to the logit, and has no lower-order component.
    """
    rng = np.random.default_rng(seed)
    codes_by_column = {
        column_name: rng.integers(level_count, size=rows)
        for column_name, level_count in LEVEL_COUNTS.items()
    }
    columns = {
        column_name: [f"{column_name}{code}" for code in column_codes]
        for column_name, column_codes in codes_by_column.items()
    }
    table = pl.DataFrame({**columns, "price": rng.normal(size=rows).round(2)})
    labels = rng.random(rows) < sigmoid(compute_true_logits(table, planted, strength))
    return table.with_columns(y=labels.astype(int))


def compute_true_logits(table, planted, strength=1.2):
    """Return the logits from which `generate_click_log` samples the labels of `table`."""
    codes_by_column = {
        column_name: table[column_name].str.strip_prefix(column_name).cast(int).to_numpy()
        for column_name in LEVEL_COUNTS
    }
    effect_rng, logits = np.random.default_rng(99), -0.7 + 0.6 * table["price"].to_numpy()
    for column_name in ("site", "ad", "user"):
        logits += effect_rng.normal(0, 0.5, LEVEL_COUNTS[column_name])[codes_by_column[column_name]]
    return logits + sum(
        strength * (-1.0) ** sum(codes_by_column[column_name] for column_name in cross)
        for cross in planted
    )


def add_base_score(table, known_crosses):
    """Return `table` with a `score` column that contains a base model's predicted probability.

    The probability is computed from the main effects and `known_crosses`.
    """
    return table.with_columns(score=sigmoid(compute_true_logits(table, known_crosses)))


def write_table(frame, directory, name="data.parquet"):
    directory.mkdir(parents=True, exist_ok=True)
    (frame.write_csv if name.endswith(".csv") else frame.write_parquet)(directory / name)
    return directory / name


def prepare_table(data, directory, **settings):
    """Run the prepare stage on `data`, a frame or a path, and return the `Dataset`."""
    if isinstance(data, pl.DataFrame):
        data = write_table(data, directory)
    (directory / "prepared").mkdir(parents=True)
    prepare_dataset(
        directory / "prepared", Settings.build(**{"data": data, "label": "y"} | settings)
    )
    return Dataset(directory / "prepared")


def run_quick_pipeline(data, out, runner=None, **settings):
    settings = Settings.build(
        **{"data": data, "label": "y", "out": out} | QUICK_SETTINGS | settings
    )
    return run_pipeline(settings, runner)


def get_field_sets(crosses):
    return {frozenset(cross["fields"]) for cross in crosses}


def get_run_outcome(results):
    """Return the entries of `results` that must be equal across runners and machines."""
    return json.loads(json.dumps({key: results[key] for key in ("spec_digest", "models", "mean")}))


class RecordingRunner:
    """A sequential runner that records the names of the jobs that missed the cache."""

    def __init__(self):
        self.executed_jobs = []

    def run_jobs(self, stage, jobs):
        for job in jobs:
            manifest_path = getattr(job, "directory", None) and job.directory / "receipt.json"
            previous_manifest = (
                manifest_path and manifest_path.exists() and manifest_path.read_text()
            )
            job()
            if manifest_path and manifest_path.read_text() != previous_manifest:
                self.executed_jobs.append(job.name)


class StageHookRunner(RecordingRunner):
    """A recording runner that calls `callback` before the jobs of `stage`."""

    def __init__(self, stage, callback):
        super().__init__()
        self.stage, self.callback = stage, callback

    def run_jobs(self, stage, jobs):
        if stage == self.stage:
            self.callback()
        super().run_jobs(stage, jobs)


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
