"""Test the promotion of a challenger over the champion, and the decision in the run's outputs."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    STORED_SPEC,
    RecordingRunner,
    StageHookRunner,
    add_base_score,
    generate_click_log,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.io.storage import read_json
from featurelab.metrics import sigmoid
from featurelab.registry.champion import (
    DECISION_TAG,
    EFFECTS_ARTIFACT,
    find_champion,
    promote_version,
    register_version,
)
from featurelab.registry.client import open_store
from featurelab.registry.labels import Label
from featurelab.registry.tracking import get_or_create_experiment

ROW_COUNT = 6000


@pytest.fixture
def model_name(tmp_path):
    return tmp_path.name


@pytest.fixture
def run_pipeline(tmp_path, model_name):
    def run_on_table(table, directory_name, runner=None, **overrides):
        """Run the pipeline on `table`. Calls with the same `directory_name` share cached jobs."""
        settings = {"detector": "screen", "name": model_name} | overrides
        data_path = write_table(table, tmp_path)
        return run_quick_pipeline(data_path, tmp_path / directory_name, runner, **settings)

    return run_on_table


def get_champion(model_name):
    with open_store() as client:
        return find_champion(client, model_name)


def assert_decision_is_consistent(results, download_directory):
    """Assert that MLflow and the local outputs contain the promotion decision in `results`."""
    decision, run_id = results["promotion"], results["mlflow_run_id"]
    with open_store() as client:
        artifact_directory = Path(client.download_artifacts(run_id, "", str(download_directory)))
        model_version = client.get_model_version(*decision["address"].split("/")[1:])
        promotion_tag = client.get_run(run_id).data.tags["promotion"]
    assert promotion_tag == model_version.description == decision["reason"]
    assert json.loads(model_version.tags[DECISION_TAG]) == decision
    for directory in (Path(results["settings"]["out"]), artifact_directory):
        assert read_json(directory / "results.json")["promotion"] == decision
        assert decision["reason"] in html.unescape((directory / "report.html").read_text())


@pytest.mark.parametrize(
    "settings",
    [{"encoding": "rate"}, {"encoding": "id"}, {"base_score": "score"}],
    ids=lambda settings: "-".join(settings.values()),
)
def test_champion_is_replaced_only_after_effect_reversal(run_pipeline, model_name, settings):
    def decide_promotion(directory_name, **log_options):
        table = generate_click_log(ROW_COUNT, **log_options)
        table = add_base_score(table, []) if "base_score" in settings else table
        return run_pipeline(table, directory_name, **settings)["promotion"]

    assert decide_promotion("first")["promoted"]
    assert "not a significant gain" in decide_promotion("resampled", seed=1)["reason"]
    # The feature values equal the first run's, so the cross ids are identical.
    decision = decide_promotion("reversed", strength=-1.2)
    assert decision["promoted"]
    assert "no longer have the effects" in decision["reason"]
    assert decision["champion_over_none"]["gain"] < 0.02
    assert get_champion(model_name).version == 3


@pytest.mark.slow
def test_retrained_network_does_not_mask_effect_reversal(run_pipeline):
    def is_promoted(seed, sign):
        rng = np.random.default_rng(seed)
        site_ids, ad_ids = rng.integers(25, size=(2, 20_000))
        logits = sign * np.random.default_rng(9).normal(size=(25, 25))[site_ids, ad_ids]
        labels = (rng.random(len(logits)) < sigmoid(logits)).astype(int)
        table = pl.DataFrame(
            {"site": site_ids, "ad": ad_ids, "x": rng.random(len(ad_ids)), "y": labels}
        )
        settings = {"models": "deepfm", "encoding": "rate", "categorical": "site,ad"}
        return run_pipeline(table, str(seed), **settings)["promotion"]["promoted"]

    assert [is_promoted(0, 1), is_promoted(1, 1), is_promoted(2, -1)] == [True, False, True]


def test_champion_is_replaced_for_new_keys_but_not_overlapping_rows(run_pipeline):
    table, runner = generate_click_log(ROW_COUNT), RecordingRunner()
    run_pipeline(table, "first", encoding="id")
    decision = run_pipeline(table, "identical", runner, encoding="id")["promotion"]
    assert "identical to this spec" in decision["reason"]
    assert not [job_name for job_name in runner.executed_jobs if "champion" in job_name]
    overlapping_table = pl.concat([table[1000:], generate_click_log(1000, seed=1)])
    decision = run_pipeline(overlapping_table, "overlapping", encoding="id")["promotion"]
    assert not decision["promoted"]
    decision = run_pipeline(table.with_columns(ad="new " + pl.col("ad")), "renamed")["promotion"]
    assert decision["promoted"]
    assert decision["changes"][0]["champion's drift"] == "0.0% → 100.0%"


@pytest.mark.parametrize("encoding", ["rate", "id"])
def test_effect_reversal_is_detected_without_effects_artifact(run_pipeline, model_name, encoding):
    run_pipeline(generate_click_log(ROW_COUNT), "first", encoding=encoding)
    with open_store() as client:
        artifact_uri = client.get_run(get_champion(model_name).run_id).info.artifact_uri
    Path(artifact_uri.removeprefix("file://"), EFFECTS_ARTIFACT).unlink()
    if encoding == "id":  # rate buckets imply their effects; a run must record the effects of ids
        table = generate_click_log(ROW_COUNT, seed=1)
        assert not run_pipeline(table, "resampled", encoding=encoding)["promotion"]["promoted"]
    table = generate_click_log(ROW_COUNT, seed=2, strength=-1.2)
    assert run_pipeline(table, "reversed", encoding=encoding)["promotion"]["promoted"]


def register_legacy_champion(model_name):
    """Register a format 1 spec as an untagged champion, and return its artifact directory."""
    with open_store() as client:
        run_info = client.create_run(get_or_create_experiment(client, model_name)).info
        client.log_artifacts(run_info.run_id, str(STORED_SPEC), "spec")
        client.create_registered_model(model_name)
        client.create_model_version(model_name, f"{run_info.artifact_uri}/spec", run_info.run_id)
        client.set_registered_model_alias(model_name, "champion", "1")
    return Path(run_info.artifact_uri.removeprefix("file://"))


def test_run_evaluates_legacy_champion_or_reports_error(run_pipeline, model_name):
    artifact_directory, table = register_legacy_champion(model_name), generate_click_log(3000)
    assert "over_champion" in run_pipeline(table, "out")["promotion"]
    assert main(["promote", model_name, "1"]) == 0
    column = CrossSpec.load(STORED_SPEC).columns[0]
    reason = run_pipeline(table, "out", drop=column)["promotion"]["reason"]
    assert f"it reads ['{column}']" in reason
    (artifact_directory / "spec" / "cross_0.parquet").write_text("invalid")
    assert "is corrupt" in run_pipeline(table, "other")["promotion"]["reason"]
    shutil.rmtree(artifact_directory)
    reason = run_pipeline(table, "out")["promotion"]["reason"]
    assert "spec/spec.json of run" in reason and "is not in MLflow's artifact store" in reason


def test_run_rejects_different_label_before_training(run_pipeline, model_name):
    register_legacy_champion(model_name)
    table = generate_click_log(500).with_columns(sale=pl.col("y").shuffle(0))
    for settings in ({"label": "sale"}, {"positive": "0"}):
        runner = RecordingRunner()
        with pytest.raises(FeaturelabError, match="contains specs for the label 'y'"):
            run_pipeline(table, "out", runner, **settings)
        assert runner.executed_jobs == ["prepare"]


def test_refresh_rejects_model_name_with_different_label(
    run_pipeline, model_name, tmp_path, capsys
):
    register_legacy_champion(model_name)
    table = generate_click_log(2000).rename({"y": "sale"})
    run_pipeline(table, "sales", label="sale", name=f"{model_name} sales")
    flags = ["--data", str(tmp_path / "data.parquet"), "--out", str(tmp_path / "new")]
    assert main(["refresh", str(tmp_path / "sales"), *flags, "--name", model_name]) == 1
    assert "choose another --name" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_label_aliases_have_same_canonical_value():
    default_value = Label("y", []).canonical_value
    assert Label("y", ["1.0"]).canonical_value == default_value
    assert Label("Y", ["Yes", "true"]).canonical_value == default_value
    income_value = Label("y", [">50K"]).canonical_value
    assert Label("y", [">50K.", ">50K"]).canonical_value == income_value != default_value


def test_first_run_reserves_model_name_and_releases_it_on_failure(run_pipeline, model_name):
    table = generate_click_log(500).with_columns(sale=pl.col("y").shuffle(0))
    runner = StageHookRunner("select", lambda: run_pipeline(table, "second", label="sale"))
    with pytest.raises(FeaturelabError, match="reserved by an unfinished run for the label 'y'"):
        run_pipeline(table, "first", runner)
    run_pipeline(table, "second", label="sale")
    with open_store() as client, pytest.raises(FeaturelabError, match="contains specs"):
        register_version(client, model_name, Label("y", []), "a late run", {})


def test_decision_is_consistent_after_rerun_rollback_and_conflict(
    run_pipeline, model_name, tmp_path
):
    original_table, reversed_table = (
        generate_click_log(3000),
        generate_click_log(3000, strength=-1.2),
    )

    def assert_decision(table, directory_name, expected_reason, runner=None):
        run_results = run_pipeline(table, directory_name, runner, encoding="rate")
        assert expected_reason in run_results["promotion"]["reason"]
        assert_decision_is_consistent(run_results, tmp_path / "downloads")

    def pin_first_version():
        with open_store() as client:
            promote_version(client, model_name, 1)

    (tmp_path / "downloads").mkdir()
    assert_decision(original_table, "a", "Promoted")
    assert_decision(reversed_table, "b", "Promoted")
    assert_decision(reversed_table, "b", "Promoted")
    assert_decision(original_table, "a", "version 2, is newer")
    pinning_runner = StageHookRunner("publish", pin_first_version)
    assert_decision(original_table, "c", "the champion changed", pinning_runner)
    assert_decision(reversed_table, "b", "a rollback pins")
    assert get_champion(model_name).version == 1


def test_failed_rerun_preserves_previous_outputs(run_pipeline, tmp_path):
    run_pipeline(generate_click_log(2000), "out")
    output_paths = [*(tmp_path / "out").glob("*.*"), *(tmp_path / "out" / "spec").iterdir()]
    expected_contents = [path.read_bytes() for path in output_paths]
    failing_runner = StageHookRunner("report", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_pipeline(generate_click_log(2000, seed=1), "out", failing_runner)
    assert [path.read_bytes() for path in output_paths] == expected_contents


def test_missing_day_check_ignores_skipped_dates_and_gap_before_test_file(run_pipeline, tmp_path):
    def generate_dated_log(*days):
        dates = pl.Series([f"2024-03-{day:02}" for day in days] * 200)
        return generate_click_log(len(dates), seed=len(dates)).with_columns(dt=dates)

    test_path = write_table(generate_dated_log(12, 13), tmp_path, "test.parquet")
    table = generate_dated_log(1, 2, 3, 4, 5, 7, 9, 10)
    run_results = run_pipeline(table, "out", time="dt", test=test_path, skip_dates="2024-03-06")
    assert run_results["promotion"]["jumps"] == ["on 2024-03-08, the row count is 0, expected 200"]


@pytest.mark.parametrize("settings", [{}, {"split": "random"}], ids=["inferred", "random"])
def test_missing_day_check_ignores_gap_before_test_partitions(tmp_path, model_name, settings):
    for directory_name, day_numbers in (("log", (1, 2, 3, 4, 5, 7, 8)), ("test", (11, 12))):
        for day in day_numbers:
            partition_directory = tmp_path / directory_name / f"dt=2024-03-{day:02}"
            write_table(generate_click_log(200, seed=day), partition_directory)
    settings = settings | {"test": tmp_path / "test", "detector": "screen", "name": model_name}
    decision = run_quick_pipeline(tmp_path / "log", tmp_path / "out", **settings)["promotion"]
    assert decision["jumps"] == ["on 2024-03-06, the row count is 0, expected 200"]


def test_decision_reports_champion_time_parse_error(run_pipeline):
    dates = [f"2024-03-{day:02}" for day in range(1, 29) for _ in range(200)]
    table = generate_click_log(len(dates)).with_columns(dt=pl.Series(dates))
    spec_uri = run_pipeline(table, "timed", time="dt", encoding="rate")["promotion"]["address"]
    assert main(["promote", *spec_uri.split("/")[1:]]) == 0
    decision = run_pipeline(table.with_columns(dt="day " + pl.col("p")), "untimed")["promotion"]
    assert "cannot be applied to this run's rows: cannot read" in decision["reason"]


@pytest.mark.parametrize(("last_strength", "is_promoted"), [(0.3, True), (-0.5, False)])
def test_promotion_requires_nonnegative_gain_on_worst_day(run_pipeline, last_strength, is_promoted):
    daily_strengths = [1.2] * 14 + [2.5, 2.5, last_strength] + [1.2] * 3
    log = pl.concat(
        generate_click_log(1500, seed=day_index, strength=strength).with_columns(
            dt=pl.date(2024, 3, day_index + 1)
        )
        for day_index, strength in enumerate(daily_strengths)
    )
    settings = {"time": "dt", "update_every": "never", "require": "site*ad"}
    decision = run_pipeline(log, "out", **settings)["promotion"]
    assert decision["over_none"]["gain_ci"][0] > 0
    assert decision["promoted"] == is_promoted
    assert ("on the worst promotion day" in decision["reason"]) != is_promoted
