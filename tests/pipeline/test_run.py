"""Test the default recipe end to end: results, outputs, MLflow records and job caching."""

import os
import shutil

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import roc_auc_score
from support import (
    RecordingRunner,
    generate_click_log,
    get_field_sets,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec, FeaturelabError
from featurelab.io.storage import read_json
from featurelab.pipeline.run_directory import lock_directory
from featurelab.registry.client import open_store

SITE_COLUMN = '<script>window.injected = 1</script> "site", é'
SETTINGS = {
    "models": "deepfm,logistic",
    "seeds": 2,
    "encoding": "rate",
    "name": "full run",
    "mimic": True,
}


def generate_markup_log(row_count, seed=0):
    """Return a click log with HTML markup in one column name and in the values of `ad`."""
    log = generate_click_log(row_count, seed=seed)
    return log.with_columns(ad="<b>" + pl.col("ad")).rename({"site": SITE_COLUMN})


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """Return a directory with the inputs a.csv and test.csv, and a completed run in out/."""
    run_directory = tmp_path_factory.mktemp("run")
    data_path = write_table(generate_markup_log(3000), run_directory, "a.csv")
    test_path = write_table(generate_markup_log(1500, seed=1), run_directory, "test.csv")
    run_quick_pipeline(data_path, run_directory / "out", test=test_path, **SETTINGS)
    return run_directory


@pytest.fixture
def results(reference_directory):
    return read_json(reference_directory / "out" / "results.json")


@pytest.fixture
def rerun_pipeline(reference_directory, tmp_path):
    """Copy the completed run to `tmp_path / "out"`, and return a function that reruns it there."""
    shutil.copytree(reference_directory / "out", tmp_path / "out")
    settings = SETTINGS | {"name": tmp_path.name, "test": reference_directory / "test.csv"}

    def run_with_overrides(runner, **overrides):
        data_path = reference_directory / "a.csv"
        return run_quick_pipeline(data_path, tmp_path / "out", runner, **settings | overrides)

    return run_with_overrides


def test_run_selects_planted_cross(reference_directory, results):
    assert get_field_sets(results["crosses"]) == {frozenset([SITE_COLUMN, "ad"])}
    [cross] = results["crosses"]
    assert "screen" in cross["proposed_by"]
    assert cross["keys"] == 80
    assert read_json(reference_directory / "out" / "interactions.json")[0]["count"] > 0


def test_results_contain_gains_and_confidence_interval(results):
    logistic_results = results["models"]["logistic"]
    assert (
        0.05
        < logistic_results["gain_ci"][0]
        < logistic_results["gain"]
        < logistic_results["gain_ci"][1]
    )
    assert results["mean"]["models"] == ["deepfm"]
    assert "control_gain" in results["models"]["deepfm"]


def test_results_contain_stage_durations(results):
    expected_stages = {"prepare", "detect", "select", "transform", "retrain", "publish"}
    assert expected_stages <= set(results["seconds"])


def test_predictions_reference_test_file_rows(reference_directory):
    predictions = pl.read_parquet(reference_directory / "out" / "predictions.parquet")
    labels = pl.read_csv(reference_directory / "test.csv")["y"]
    score_columns = ["row", "label", "model", "arm", "seed", "score"]
    assert predictions.columns == [*score_columns, "file", "file_row"]
    assert set(predictions["file"]) == {str(reference_directory / "test.csv")}
    assert (predictions["file_row"] == predictions["row"]).all()
    assert (predictions["label"] == labels.gather(predictions["row"])).all()


def test_predictions_reproduce_reported_aucs(reference_directory, results):
    predictions = pl.read_parquet(reference_directory / "out" / "predictions.parquet")
    for (model_name, arm_name), arm_rows in predictions.group_by("model", "arm"):
        aucs = [
            roc_auc_score(seed_rows["label"], seed_rows["score"])
            for seed_rows in arm_rows.partition_by("seed")
        ]
        assert len(aucs) == 2
        assert np.mean(aucs) == pytest.approx(
            results["models"][model_name][f"{arm_name}_auc"], abs=1e-6
        )


def test_saved_spec_reproduces_model_inputs(reference_directory):
    output_directory = reference_directory / "out"
    spec = CrossSpec.load(output_directory / "spec")
    feature_names = list(spec.sizes)
    served_features = spec.transform(generate_markup_log(1500, seed=1))
    model_inputs = pl.read_parquet(output_directory / "work" / "transform-rate-0" / "test.parquet")
    assert served_features.select(feature_names).equals(model_inputs.select(feature_names))


def test_mlflow_has_parent_run_and_child_run_per_fit(results):
    with open_store() as client:
        parent_run = client.get_run(results["mlflow_run_id"])
        parent_id = parent_run.info.run_id
        child_runs = client.search_runs(
            [parent_run.info.experiment_id], f"tags.mlflow.parentRunId = '{parent_id}'"
        )
        artifact_paths = {artifact.path for artifact in client.list_artifacts(parent_id)}
        deepfm_run = next(run for run in child_runs if run.info.run_name == "deepfm-crossed-1")
        learning_curve = client.get_metric_history(deepfm_run.info.run_id, "valid_auc")
    assert parent_run.data.metrics["logistic_gain"] == results["models"]["logistic"]["gain"]
    assert parent_run.data.params["data_fingerprint"] == results["data_fingerprint"]
    assert artifact_paths == {
        "spec",
        "interactions.json",
        "results.json",
        "report.html",
        "effects.json",
        "decision.json",
        "profile.json",
    }
    assert len(child_runs) == 2 * (3 + 2)
    assert {"auc", "log_loss"} <= set(deepfm_run.data.metrics)
    assert len(learning_curve) > 5


def test_rerun_executes_only_corrupt_job_and_logs_once(rerun_pipeline, results, tmp_path):
    corrupt_job, runner = "fit-logistic-rate-wide-0", RecordingRunner()
    (tmp_path / "out" / "work" / corrupt_job / "test.f32").write_bytes(b"corrupt")
    first_results, second_results = rerun_pipeline(runner), rerun_pipeline(runner)
    # These jobs depend on the model name or on the champion, which the first rerun may replace.
    registry_dependent_jobs = {"report", "champion", "decide"}
    assert set(runner.executed_jobs) - registry_dependent_jobs == {corrupt_job}
    assert first_results["promotion"] == second_results["promotion"]
    assert first_results["models"] == results["models"]
    assert first_results["mlflow_run_id"] == second_results["mlflow_run_id"]


def test_spec_is_independent_of_test_labels(reference_directory, rerun_pipeline, tmp_path):
    flipped_log = generate_markup_log(1500, seed=1).with_columns(y=1 - pl.col("y"))
    test_path, runner = write_table(flipped_log, tmp_path, "flipped.csv"), RecordingRunner()
    run_results = rerun_pipeline(runner, test=test_path, models="logistic")
    assert run_results["models"]["logistic"]["crossed_auc"] < 0.5
    assert {"prepare", "select", "encode-rate"} <= set(runner.executed_jobs)
    spec_path = "out/spec/spec.json"
    assert (tmp_path / spec_path).read_bytes() == (reference_directory / spec_path).read_bytes()


def test_paper_recipe_encodes_top_interactions_as_embedded_ids(rerun_pipeline, tmp_path):
    runner = RecordingRunner()
    run_results = rerun_pipeline(
        runner, recipe="paper", encoding="auto", top_k=3, models="logistic"
    )
    assert not any(job_name.startswith("fit-lightgbm") for job_name in runner.executed_jobs)
    assert len(run_results["crosses"]) == 3
    assert (run_results["form"]["encoding"], run_results["form"]["placement"]) == (
        "id",
        "embedding",
    )
    top_fields = set(read_json(tmp_path / "out" / "interactions.json")[0]["fields"])
    assert any(top_fields <= field_set for field_set in get_field_sets(run_results["crosses"]))


def test_additive_data_gives_empty_spec_and_zero_gain(tmp_path):
    data_path = write_table(generate_click_log(planted=[]), tmp_path)
    run_results = run_quick_pipeline(data_path, tmp_path / "out")
    assert run_results["crosses"] == []
    assert "No cross helps" in run_results["verdict"]
    logistic_results = run_results["models"]["logistic"]
    assert (logistic_results["gain"], logistic_results["gain_ci"]) == (0, [0, 0])
    arm_names = pl.read_parquet(tmp_path / "out" / "predictions.parquet")["arm"]
    assert set(arm_names) == {"baseline", "crossed"}
    rows = generate_click_log(5)
    assert CrossSpec.load(tmp_path / "out").transform(rows).equals(rows)


def test_run_rejects_locked_output_directory(reference_directory, tmp_path):
    with lock_directory(tmp_path / "out"), pytest.raises(FeaturelabError, match="another run"):
        run_quick_pipeline(reference_directory / "a.csv", tmp_path / "out")


def test_run_rejects_output_directory_with_unrelated_files(reference_directory):
    with pytest.raises(FeaturelabError, match="contains other files"):
        run_quick_pipeline(reference_directory / "a.csv", reference_directory)


def test_run_rejects_unwritable_output_directory(reference_directory):
    with pytest.raises(FeaturelabError, match="cannot write"):
        run_quick_pipeline(reference_directory / "a.csv", reference_directory / "a.csv" / "out")


def test_deleted_experiment_raises_before_training(reference_directory, tmp_path):
    with open_store() as client:
        client.delete_experiment(client.create_experiment("retired"))
    runner = RecordingRunner()
    with pytest.raises(FeaturelabError, match="'retired' was deleted"):
        run_quick_pipeline(reference_directory / "a.csv", tmp_path, runner, name="retired")
    assert runner.executed_jobs == ["prepare"]


@pytest.mark.servers
@pytest.mark.skipif(not shutil.which("chromium") and not os.getenv("CI"), reason="needs chromium")
def test_report_renders_offline_with_escaped_markup(reference_directory, results):
    report_url = (reference_directory / "out" / "report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url)
        body_text = " ".join(page.inner_text("body").split())
        recommendation = "Ship" if results["promotion"]["promoted"] else "Do not ship"
        assert body_text.startswith(f"{recommendation} this spec On the")
        assert results["verdict"] in body_text
        origin_text = page.inner_text("#origin")
        assert results["mlflow_run_id"] in origin_text
        assert results["settings"]["data"] in origin_text
        for css_selector in ("#serving", "#column-aucs", ".cross h3", "#importances"):
            assert SITE_COLUMN in page.inner_text(css_selector)
        assert f"{results['models']['logistic']['gain']:+.4f}" in page.inner_text("#gains")
        assert page.locator("#heat-map td").count() == 7 * 7
        assert "<b>ad" in page.inner_text(".cross table")
        assert page.evaluate("document.images[0].naturalWidth") > 0
        assert page.evaluate("window.injected") is None
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert requested_urls == [report_url]


def test_control_arm_has_no_gain_from_folds_of_two_column_table(tmp_path):
    data_path = write_table(generate_click_log(6000).select("site", "ad", "y"), tmp_path)
    run_results = run_quick_pipeline(data_path, tmp_path / "run", detector="screen")
    logistic_results = run_results["models"]["logistic"]
    assert logistic_results["gain"] > 0.1
    assert abs(logistic_results["control_gain"]) < 0.01
