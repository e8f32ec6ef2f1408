"""Test custom models, which are specified as a factory function `package.module:make`."""

import sys
import textwrap
from uuid import uuid4

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score
from specs import generate_list_log, generate_timed_log
from support import (
    RecordingRunner,
    generate_click_log,
    get_field_sets,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossFinder, CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.data import dataset as dataset_module
from featurelab.data.dataset import Dataset
from featurelab.io.storage import read_json

SKLEARN_SOURCE = """
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

def make(seed):
    categorical_columns = make_column_selector(dtype_include="category")
    one_hot = OneHotEncoder(handle_unknown="ignore"), categorical_columns
    preprocessor = make_column_transformer(one_hot, remainder=StandardScaler())
    return make_pipeline(preprocessor, LogisticRegression(C=0.3))
"""
LIGHTGBM_SOURCE = """
from lightgbm import LGBMClassifier

def make(seed):
    return LGBMClassifier(n_estimators=30, num_leaves=4, random_state=seed, verbose=-1)
"""
TORCH_SOURCE = """
import torch

from torch import nn

class Model(nn.Module):
    def forward(self, X):
        logits = self.linear(torch.tensor(X.select_dtypes("number").to_numpy("float32")) / 5)
        for name, embedding in self.embeddings.items():
            logits = logits + embedding(torch.tensor(X[name].cat.codes.to_numpy("int64")))
        return logits[:, 0]

    def fit(self, X, y):
        sizes = {name: len(X[name].cat.categories) for name in X.select_dtypes("category")}
        embeddings = {name: nn.Embedding(size, 1) for name, size in sizes.items()}
        self.embeddings = nn.ModuleDict(embeddings)
        self.linear = nn.Linear(X.shape[1] - len(sizes), 1)
        optimizer = torch.optim.Adam(self.parameters(), 0.15)
        for _ in range(60):
            optimizer.zero_grad()
            nn.BCEWithLogitsLoss()(self(X), torch.tensor(y).float()).backward()
            optimizer.step()

    def predict_proba(self, X):
        return self(X).sigmoid()

def make(seed):
    return Model()
"""
SCREEN_SETTINGS = {"detector": "screen", "source_model": None, "instances": None}


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    package_directory = tmp_path / "code" / f"team_{uuid4().hex[:8]}"
    package_directory.mkdir(parents=True)
    monkeypatch.syspath_prepend(package_directory.parent)

    def write_module(source):
        """Write `source` to a module on `sys.path`, and return the name of its factory."""
        (package_directory / "__init__.py").touch()
        (package_directory / "ranker.py").write_text(textwrap.dedent(source))
        return f"{package_directory.name}.ranker:make"

    return write_module


def run_with_model(table, directory, model_name, **settings):
    """Return the results of a run of `model_name` on `table`, written to `directory / "out"`."""
    data_path = write_table(table, directory)
    return run_quick_pipeline(
        data_path, directory / "out", models=model_name, **SCREEN_SETTINGS, **settings
    )


@pytest.mark.parametrize("source", [SKLEARN_SOURCE, TORCH_SOURCE], ids=["sklearn", "torch"])
def test_custom_model_runs_in_every_stage_with_reproducible_gain(tmp_path, write_model, source):
    model_name, table = write_model(source), generate_click_log(8000)
    run_results = run_quick_pipeline(
        write_table(table, tmp_path),
        tmp_path / "out",
        models=model_name,
        source_model=None,
        name=model_name.partition(".")[0],
    )
    assert list(run_results["models"]) == run_results["mean"]["models"] == [model_name]
    assert run_results["promotion"]["model"] == model_name and run_results["promotion"]["promoted"]
    assert run_results["crosses"][0]["fields"] == ["site", "ad"]
    assert list((tmp_path / "out" / "work").glob("fit-team_*-baseline-0-*/model.pickle"))

    dataset = Dataset(tmp_path / "out" / "work" / "prepare")
    train_indices, test_indices = map(dataset.read_row_indices, ("train", "test"))
    create_model = sys.modules[model_name.removesuffix(":make")].make

    def compute_test_auc(rows):
        X = rows.drop("y").with_columns(pl.col(pl.String).cast(pl.Categorical)).to_pandas()
        y, model = rows["y"].to_numpy(), create_model(0)
        model.fit(X.iloc[train_indices], y[train_indices])
        scores = model.predict_proba(X.iloc[test_indices])
        scores = scores.detach() if source == TORCH_SOURCE else scores[:, 1]
        return roc_auc_score(y[test_indices], scores)

    baseline_auc = compute_test_auc(table)
    crossed_auc = compute_test_auc(CrossSpec.load(tmp_path / "out").transform(table))
    lower_bound, upper_bound = run_results["mean"]["gain_ci"]
    assert 0.05 < lower_bound < crossed_auc - baseline_auc < upper_bound


def test_selection_skips_cross_computed_by_custom_model(tmp_path, write_model):
    module_source = SKLEARN_SOURCE.replace(
        "def make", "def create_additive_model"
    ) + textwrap.dedent("""
        from sklearn.preprocessing import FunctionTransformer

        def add_cross(X):
            return X.assign(pq=(X.p.astype(str) + X.q.astype(str)).astype("category"))

        def make(seed):
            return make_pipeline(FunctionTransformer(add_cross), create_additive_model(seed))
    """)
    table = generate_click_log(6000, [("site", "ad"), ("p", "q")]).with_columns(w=1 + pl.col("y"))
    model_name = write_model(module_source)
    run_results = run_with_model(table, tmp_path, model_name, weight="w")
    assert get_field_sets(run_results["crosses"]) == {frozenset(["site", "ad"])}
    assert run_results["models"][model_name]["baseline_calibration"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("is_long", [False, True])
def test_custom_model_selects_history_features(tmp_path, write_model, monkeypatch, is_long):
    if is_long:
        monkeypatch.setattr(dataset_module, "SAMPLE_ROWS", 3000)
    # Without column subsampling, the trees split on the ad id instead of its history feature.
    module_source = LIGHTGBM_SOURCE.replace("verbose", "colsample_bytree=0.4, verbose")
    log = generate_timed_log(12_000, days=30)
    run_results = run_with_model(log, tmp_path, write_model(module_source), time="t")
    assert (run_results["features"][0]["fields"], run_results["features"][0]["kind"]) == (
        ["ad"],
        "history",
    )
    assert run_results["mean"]["gain_ci"][0] > 0.1


def test_custom_model_receives_raw_values_and_list_indicators(tmp_path, write_model):
    module_source = LIGHTGBM_SOURCE + textwrap.dedent(f"""
        class LGBMClassifier(LGBMClassifier):
            def fit(self, X, y):
                X.assign(y=y).to_parquet(f"{tmp_path}/input-{{X.shape}}.parquet")
                return super().fit(X, y)
    """)
    log = generate_list_log(2000).drop("seen", "joined")
    log = log.with_columns(device=pl.when(pl.col("item_id") > 0).then("device"))
    run_with_model(log, tmp_path, write_model(module_source), allow_leaks="truth")
    train_rows = log[Dataset(tmp_path / "out" / "work" / "prepare").read_row_indices("train")]
    X = pl.read_parquet(min(tmp_path.glob(f"input-({len(train_rows)},*")))
    assert X["truth"].equals(train_rows["truth"]) and X["y"].equals(train_rows["y"])
    assert X["device"].cast(pl.String).equals(train_rows["device"].fill_null(""))
    assert X["tags_has_c"].cast(bool).to_list() == train_rows["tags"].list.contains("c").to_list()
    assert X["t_hour"].to_list() == train_rows["t"].dt.hour().to_list()


def test_only_code_change_invalidates_cached_fits(tmp_path, write_model):
    data_path = write_table(generate_click_log(1500), tmp_path)
    aucs, executed_jobs = [], []
    for module_source in (LIGHTGBM_SOURCE, LIGHTGBM_SOURCE, LIGHTGBM_SOURCE.replace("=30", "=3 ")):
        model_name, runner = write_model(module_source), RecordingRunner()
        run_results = run_quick_pipeline(
            data_path, tmp_path / "out", runner, models=model_name, **SCREEN_SETTINGS
        )
        aucs.append(run_results["models"][model_name]["baseline_auc"])
        executed_jobs.append(runner.executed_jobs)
    assert executed_jobs[1] == [] and aucs[0] == aucs[1] != aucs[2]
    assert "select" in executed_jobs[2] and "prepare" not in executed_jobs[2]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("import missing_library", {}, "failed in import:(?s:.*)ranker.py(?s:.*)missing_library"),
        ("def make(:", {}, "failed in import:(?s:.*)SyntaxError"),
        ("def create_model(seed): pass", {}, "has no attribute 'make'"),
        ("def make(seed): return 1 / 0", {}, r"failed in make\(seed\):(?s:.*)ZeroDivisionError"),
        ("def make(seed): return []", {}, "returned a list, which has no fit"),
        (TORCH_SOURCE, {"weight": "w"}, "must take sample_weight"),
        (
            TORCH_SOURCE.replace("0.15", "-1"),
            {},
            "failed in fit:(?s:.*)ranker.py(?s:.*)Invalid learning rate",
        ),
        (TORCH_SOURCE.replace(".sigmoid()", ""), {}, "expected a probability"),
    ],
    ids=["import", "syntax", "no factory", "factory", "no fit", "no weights", "fit", "logits"],
)
def test_custom_model_error_omits_internal_frames(tmp_path, write_model, source, settings, message):
    table = generate_click_log(600).with_columns(w=1 + pl.col("price").abs())
    with pytest.raises(FeaturelabError, match=message) as error_info:
        run_with_model(table, tmp_path, write_model(source), **settings)
    assert "custom.py" not in str(error_info.value)


@pytest.mark.parametrize("name", ["ranker.py", "a/b.py:make", "a:make()", "os:system('x')", ".a:b"])
def test_cli_rejects_invalid_factory_name(name, capsys):
    assert main(["run", "demo", "--models", name]) == 1
    assert "mypackage.module:make" in capsys.readouterr().err


def test_cli_and_workers_import_model_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [directory for directory in sys.path if directory])
    (tmp_path / "local_ranker.py").write_text(LIGHTGBM_SOURCE)
    write_table(generate_click_log(1500), tmp_path)
    flags = "--data data.parquet --label y --models local_ranker:make --jobs 2 --seeds 1 --out out"
    assert main(["run", *flags.split(), "--instances", "4", "--name", "local"]) == 0
    assert read_json(tmp_path / "out" / "results.json")["mean"]["gain"] > 0.05


def test_finder_accepts_estimator_without_mutating_it():
    table = generate_click_log(3000)
    estimator = LGBMClassifier(n_estimators=30, num_leaves=4, verbose=-1)
    finder = CrossFinder(estimator=estimator, instances=4)
    finder.fit(table.drop("y").to_pandas(), table["y"])
    assert frozenset(["site", "ad"]) in get_field_sets(finder.crosses_)
    assert {cross["kind"] for cross in finder.crosses_} <= {"rate", "count"}
    assert not hasattr(estimator, "n_features_in_")
    assert np.all(finder.transform(table.drop("y"))["site_x_ad"].to_numpy() > 0)


# Maps an expected message to an expression that causes that regression, while the AUC improves.
REGRESSION_EXPRESSIONS = {
    "the log loss gets worse": "scores**6",
    # Reverses the ranking within each user, and separates the users by `is_active`.
    "the AUC within groups falls": "0.11 - scores / 100 + 0.75 * X.is_active",
}


@pytest.mark.parametrize("message", REGRESSION_EXPRESSIONS)
def test_secondary_metric_regression_blocks_promotion(tmp_path, write_model, message):
    module_source = SKLEARN_SOURCE.replace(
        "def make", "def create_additive_model"
    ) + textwrap.dedent(f"""
        class Model:
            def fit(self, X, y):
                self.model = create_additive_model(0).fit(X.drop(columns=["is_active", "user"]), y)

            def predict_proba(self, X):
                scores = self.model.predict_proba(X.drop(columns=["is_active", "user"]))[:, 1]
                if "site_x_ad" in X:
                    return {REGRESSION_EXPRESSIONS[message]}
                return scores

        def make(seed):
            return Model()
    """)
    table = generate_click_log(8000).with_columns(
        is_active=pl.col("user").str.contains("[0-4]$").cast(int)
    )
    if "groups" in message:
        is_overridden = pl.Series(np.random.default_rng(1).random(len(table)) < 0.6)
        table = table.with_columns(y=pl.when(is_overridden).then("is_active").otherwise("y"))
    settings = {"require": "site*ad", "top_k": 1, "auc_within": "user", "name": tmp_path.name}
    run_results = run_with_model(table, tmp_path, write_model(module_source), **settings)
    assert run_results["mean"]["gain_ci"][0] > 0 and "user" in run_results["columns"]
    assert message in run_results["verdict"] and message in run_results["promotion"]["reason"]
    assert not run_results["promotion"]["promoted"]
    assert "Do not ship" in (tmp_path / "out" / "report.html").read_text()


class WrappedLightgbm:
    def fit(self, X, y):
        self.columns = list(X)
        FITTED_COLUMNS.append(self.columns)
        self.model = LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1).fit(X, y)

    def predict_proba(self, X):
        return self.model.predict_proba(X[self.columns])


class NameSelectingModel(WrappedLightgbm):
    def fit(self, X, y):
        super().fit(X.rename(columns={"site: [a]": "site"}, errors="raise"), y)

    def predict_proba(self, X):
        return super().predict_proba(X.rename(columns={"site: [a]": "site"}, errors="raise"))


FITTED_COLUMNS = []  # the column names of every `WrappedLightgbm.fit` call


@pytest.mark.parametrize(
    ("model_type", "input_names", "expected_names"),
    [
        (WrappedLightgbm, ["site: [a]", "ad né.<1>"], ["site_ _a_", "ad né.<1>"]),
        (WrappedLightgbm, ['a{"b",c}', "a__b__c_"], ["a__b__c__", "a__b__c_"]),
        (WrappedLightgbm, ["a b", "a_b"], ["a b_", "a_b"]),
        (NameSelectingModel, ["site: [a]", "ad"], ["site", "ad"]),
    ],
)
def test_only_rejected_column_names_are_sanitized(model_type, input_names, expected_names):
    table = generate_click_log(1000)
    X = table.select(pl.col("site").alias(input_names[0]), pl.col("ad").alias(input_names[1]))
    finder = CrossFinder(estimator=model_type(), detector="screen", require=["*".join(input_names)])
    assert set(finder.fit(X, table["y"]).spec_.columns) == set(input_names)
    assert FITTED_COLUMNS[-1][:2] == expected_names
