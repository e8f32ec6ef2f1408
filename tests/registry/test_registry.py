"""Test spec registration, promotion, rollback and serving against a local MLflow server."""

import os
import shutil
import sysconfig
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import mlflow
import polars as pl
import pytest
from servers import INITDB, PASSWORD, find_free_port, is_responding, start_module, start_postgres
from support import (
    STORED_SPEC,
    generate_click_log,
    read_python_blocks,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.data.profile import RowProfile, RunProfile
from featurelab.evaluation.results import Comparison, Gain, Promotion, PromotionGains
from featurelab.registry import champion as registry
from featurelab.registry import locking, tracking
from featurelab.registry.champion import EFFECTS_ARTIFACT, commit_decision, find_champion
from featurelab.registry.client import open_store, read_artifact

PLANTED_CROSSES = [("site", "ad"), ("p", "q")]
MODEL_NAME = "clicks-crosses"  # the name in docs/serving.md
CHAMPION_ADDRESS = f"models:/{MODEL_NAME}@champion"
MODEL_FILE_SUFFIXES = {".json", ".parquet", ".py", ".txt", ".yaml", ".zip"}


@pytest.fixture(scope="module", autouse=True)
def set_tracking_uri(mlflow_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
        yield


@pytest.fixture(scope="module")
def run_pipeline(tmp_path_factory):
    def run_on_generated_log(planted_crosses, seed, **overrides):
        run_directory = tmp_path_factory.mktemp("run")
        data_path = write_table(generate_click_log(2000, planted_crosses, seed), run_directory)
        valid_table = generate_click_log(3000, planted_crosses, seed + 50)
        settings = {"source_model": "logistic", "encoding": "id", "name": MODEL_NAME}
        settings["valid"] = write_table(valid_table, run_directory, "valid.parquet")
        return run_quick_pipeline(data_path, run_directory / "out", **settings | overrides)

    return run_on_generated_log


def get_champion():
    with open_store() as client:
        return find_champion(client, MODEL_NAME)


@pytest.fixture(scope="module")
def run_history(run_pipeline):
    """Return `(results, champion_version)` for each of three consecutive pipeline runs.

    The second run produces a worse spec than the first, and the third produces a better one.
    """
    run_arguments = [
        (PLANTED_CROSSES[:1], {}),
        (PLANTED_CROSSES, {"top_k": 1, "drop": "user"}),
        (PLANTED_CROSSES, {}),
    ]
    return [
        (run_pipeline(planted_crosses, seed, **settings), get_champion().version)
        for seed, (planted_crosses, settings) in enumerate(run_arguments)
    ]


@pytest.fixture(scope="module")
def champion_results(run_history):
    """Return the results of the third run, which registered the champion."""
    return run_history[2][0]


def test_champion_alias_moves_only_to_better_spec(run_history):
    assert [champion_version for _, champion_version in run_history] == [1, 1, 3]
    initial_decision, worse_decision, better_decision = (
        run_results["promotion"] for run_results, _ in run_history
    )
    assert initial_decision["reason"].startswith("Promoted")
    assert worse_decision["reason"].startswith("Not promoted")
    assert worse_decision["over_none"]["gain_ci"][0] > 0
    assert worse_decision["over_champion"]["gain_ci"][0] <= 0
    assert better_decision["over_champion"]["gain_ci"][0] > 0


def test_spec_loads_by_alias_and_by_version(run_history, champion_results):
    assert CrossSpec.load(CHAMPION_ADDRESS).digest == champion_results["spec_digest"]
    rejected_results, _ = run_history[1]
    rejected_spec = CrossSpec.load(rejected_results["promotion"]["address"])
    assert rejected_spec.digest == rejected_results["spec_digest"]


def test_report_lists_cross_added_since_champion(champion_results):
    report_html = Path(champion_results["settings"]["out"], "report.html").read_text()
    assert "<td >in</td>" in report_html.split('id="changes"')[1]


@pytest.mark.usefixtures("run_history")
def test_serving_guide_scores_match_batch_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(generate_click_log(4000, PLANTED_CROSSES), tmp_path, "clicks.parquet")
    namespace = {}
    for code_block in read_python_blocks("serving.md"):
        exec(code_block, namespace)
    rows = generate_click_log(50, PLANTED_CROSSES, seed=9)
    features = namespace["spec"].cross_columns(rows).to_numpy()
    batch_scores = namespace["model"].predict_proba(features)[:, 1]
    assert namespace["score"](rows) == pytest.approx(batch_scores)


@pytest.mark.usefixtures("run_history")
def test_apply_accepts_registry_address(tmp_path):
    data_path = write_table(generate_click_log(500), tmp_path)
    assert main(["apply", CHAMPION_ADDRESS, str(data_path), str(tmp_path / "out.parquet")]) == 0
    assert {"site_x_ad", "p_x_q"} <= set(pl.read_parquet(tmp_path / "out.parquet").columns)


@pytest.mark.usefixtures("run_history")
def test_export_accepts_registry_address(tmp_path):
    cli_flags = ["--to", "python", "--out", str(tmp_path / "python")]
    assert main(["export", CHAMPION_ADDRESS, *cli_flags]) == 0


@pytest.mark.usefixtures("run_history")
def test_refresh_of_registry_address_inherits_effects(tmp_path):
    data_path = write_table(generate_click_log(500), tmp_path)
    cli_flags = ["--data", str(data_path), "--out", str(tmp_path / "new"), "--name", "refreshed"]
    assert main(["refresh", CHAMPION_ADDRESS, *cli_flags]) == 0
    assert CrossSpec.load("models:/refreshed/1").digest == CrossSpec.load(tmp_path / "new").digest
    with open_store() as client:
        refresh_run_id = client.get_model_version("refreshed", "1").run_id
        inherited_effects = read_artifact(client, refresh_run_id, EFFECTS_ARTIFACT)
        champion_effects = read_artifact(client, get_champion().run_id, EFFECTS_ARTIFACT)
    assert inherited_effects == champion_effects != {}


@pytest.mark.usefixtures("run_history")
@pytest.mark.parametrize(
    "address", ["models:/unknown@champion", f"models:/{MODEL_NAME}/99", f"models:/{MODEL_NAME}"]
)
def test_load_rejects_invalid_registry_address(address):
    with pytest.raises(FeaturelabError):
        CrossSpec.load(address)


def test_version_loads_and_serves_as_pyfunc_model(champion_results, tmp_path):
    rows = generate_click_log(50, seed=9).with_columns(site=pl.when(pl.col("y") > 0).then("site"))
    expected_features = CrossSpec.load(CHAMPION_ADDRESS).cross_columns(rows)
    pandas_frame = rows.to_pandas().set_index(rows["user"].to_numpy())
    assert pl.DataFrame(mlflow.pyfunc.load_model(CHAMPION_ADDRESS).predict(pandas_frame)).equals(
        expected_features
    )
    model_directory = Path(
        mlflow.artifacts.download_artifacts(CHAMPION_ADDRESS, dst_path=str(tmp_path / "model"))
    )
    assert CrossSpec.load(model_directory).digest == champion_results["spec_digest"]
    assert {file.suffix for file in model_directory.rglob("*.*")} <= MODEL_FILE_SUFFIXES

    port = find_free_port()
    server_flags = (
        f"-m {CHAMPION_ADDRESS} --host 127.0.0.1 --port {port} --env-manager local".split()
    )
    environment = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    with start_module(
        tmp_path, "mlflow", "models", "serve", *server_flags, env=environment
    ) as server:
        server.wait_for_condition(lambda: is_responding(f"http://127.0.0.1:{port}/ping"))
        request_body = {"dataframe_records": rows.to_dicts()}
        response = httpx.post(
            f"http://127.0.0.1:{port}/invocations", json=request_body, trust_env=False
        )
    assert response.json() == {"predictions": expected_features.to_dicts()}


def test_legacy_version_without_mlflow_model_loads():
    with open_store() as client:
        run_info = client.create_run(client.create_experiment("legacy")).info
        client.log_artifacts(run_info.run_id, str(STORED_SPEC), "spec")
        client.create_registered_model("legacy")
        client.create_model_version("legacy", f"{run_info.artifact_uri}/spec", run_info.run_id)
    assert CrossSpec.load("models:/legacy/1").digest == CrossSpec.load(STORED_SPEC).digest


def test_version_without_run_loads_from_source_uri(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    source_directory = shutil.copytree(STORED_SPEC, tmp_path / "my files" / "spec")
    with open_store() as client:
        client.create_registered_model("no run")
        client.create_model_version("no run", source_directory.as_uri())
    assert CrossSpec.load("models:/no run/1").digest == CrossSpec.load(STORED_SPEC).digest
    assert [path.name for path in tmp_path.iterdir()] == ["my files"]


def test_mlflow_run_records_duration_and_dataset(run_history):
    run_results, _ = run_history[0]
    with open_store() as client:
        run = client.get_run(run_results["mlflow_run_id"])
    compute_seconds = sum(
        stage_seconds
        for stage, stage_seconds in run_results["seconds"].items()
        if stage != "publish"
    )
    assert run.info.end_time - run.info.start_time > 1000 * compute_seconds
    [dataset_input] = run.inputs.dataset_inputs
    assert run_results["data_fingerprint"].startswith(dataset_input.dataset.digest)
    assert mlflow.data.get_source(dataset_input).uri == run_results["settings"]["data"]


def test_experiment_with_missing_artifact_library_raises(monkeypatch):
    monkeypatch.setitem(tracking.ARTIFACT_LIBRARIES, "s3", "missing-library")
    with open_store() as client, pytest.raises(FeaturelabError, match="MLflow needs missing-lib"):
        client.create_experiment("direct", "s3://unread/files")
        tracking.get_or_create_experiment(client, "direct")


def test_unity_client_respects_unity_catalog_limits(run_pipeline, monkeypatch):
    """Check the requests of `UnityClient` on a local MLflow server. Databricks is not contacted."""
    model_name = "main.ads.crosses"
    monkeypatch.setattr("featurelab.registry.client.is_unity", lambda _: True)
    search_model_versions = mlflow.MlflowClient.search_model_versions

    def search_by_name_only(client, filter_string, page_token):
        assert filter_string == f"name = '{model_name}'"
        return search_model_versions(client, filter_string, 1, page_token=page_token)

    monkeypatch.setattr(mlflow.MlflowClient, "search_model_versions", search_by_name_only)
    sent_tags = {}  # the longest value for each key
    for method_name in ("set_registered_model_tag", "set_model_version_tag"):
        original_method = getattr(mlflow.MlflowClient, method_name)

        def record_tag(client, *arguments, set_tag=original_method):
            tag_key, tag_value = arguments[-2:]
            sent_tags[tag_key] = max(tag_value, sent_tags.get(tag_key, ""), key=len)
            return set_tag(client, *arguments)

        monkeypatch.setattr(mlflow.MlflowClient, method_name, record_tag)
    with pytest.raises(FeaturelabError, match=r"catalog\.schema\.model"):
        run_pipeline(PLANTED_CROSSES, 0)
    for seed, planted_crosses in enumerate((PLANTED_CROSSES[:1], PLANTED_CROSSES)):
        run_results = run_pipeline(planted_crosses, seed, name=model_name)
        assert run_results["promotion"]["promoted"]

    # Write a profile, a decision and a champion history that exceed the 1,000-character tag limit.
    with open_store() as client:
        version = client.get_model_version(model_name, "2")
        assert read_artifact(client, version.run_id, "decision.json") == run_results["promotion"]
        missing_fractions = {f"column_{column_index}": 0.5 for column_index in range(100)}
        row_profile = RowProfile(rows=9, rate=0.5, missing=missing_fractions)
        run_profile = RunProfile(profile=row_profile, run_key="run")
        registry.record_profile(client, version, run_profile)
        assert registry.read_previous_profiles(client, model_name, "another run")[0] == run_profile
        decision = create_decision(True, [{"cross": "site × ad"}] * 200)
        version.tags.clear()
        champion = find_champion(client, model_name)
        committed_decision = commit_decision(client, version, champion, decision)
        version = client.get_model_version(model_name, "2")
        assert commit_decision(client, version, None, create_decision(False)) == committed_decision
        assert committed_decision.changes == decision.changes
        registry._write_champion_history(client, model_name, [*range(1000, 1200), 1])
    assert main(["rollback", model_name]) == 0
    champion_version = mlflow.MlflowClient().get_model_version_by_alias(model_name, "champion")
    assert champion_version.version == "1"
    assert any("lock" in tag_key for tag_key in sent_tags)
    all_tags = sent_tags | champion_version.tags
    assert not set(".,-=/:") & set("".join(all_tags))
    assert max(map(len, all_tags.values())) <= 1000

    # Simulate a user who has no access to the run's artifacts.
    monkeypatch.delattr(mlflow.MlflowClient, "download_artifacts")
    assert CrossSpec.load(f"models:/{model_name}/2").digest == run_results["spec_digest"]


@pytest.mark.usefixtures("run_history")
def test_decision_reports_champion_without_gain(run_pipeline):
    rejection_reason = run_pipeline([], 5)["promotion"]["reason"]
    assert "the spec is empty" in rejection_reason
    assert "The champion no longer improves the model" in rejection_reason
    assert get_champion().version == 3


@pytest.mark.usefixtures("run_history")
def test_rollback_pins_champion_until_manual_promotion(run_pipeline):
    previous_champion = get_champion()
    assert main(["rollback", MODEL_NAME]) == 0
    decision = run_pipeline(PLANTED_CROSSES, 6)["promotion"]
    assert "a rollback pins the champion" in decision["reason"]
    assert get_champion().version == 1
    with open_store() as client:  # simulate a run that started before the rollback
        version = client.get_model_version(MODEL_NAME, "2")
        version.tags.clear()
        late_decision = commit_decision(client, version, previous_champion, create_decision(True))
        assert not late_decision.is_promoted
    assert main(["rollback", MODEL_NAME]) == 1
    assert main(["promote", MODEL_NAME, "99"]) == 1
    assert main(["promote", MODEL_NAME, "3"]) == 0
    champion = get_champion()
    assert (champion.version, champion.is_pinned) == (3, False)


def create_decision(is_promoted, changes=()):
    gains = PromotionGains(over_none=Comparison(gain=Gain.from_margin(0.02, 0.01)))
    return Promotion(
        is_promoted=is_promoted,
        reason="Test decision.",
        model="logistic",
        anomalies=[],
        gains=gains,
        champion=None,
        changes=list(changes),
    )


def create_versions(client, model_name, version_count):
    client.create_registered_model(model_name)
    return [
        client.create_model_version(model_name, "s3://unread/spec") for _ in range(version_count)
    ]


def test_rollback_skips_deleted_versions():
    with open_store() as client:
        for version in create_versions(client, "pruned", 3):
            registry.promote_version(client, "pruned", int(version.version))
        client.delete_model_version("pruned", "2")
        assert registry.roll_back_champion(client, "pruned") == 1
        assert find_champion(client, "pruned").version == 1


def assert_single_concurrent_promotion(model_name):
    """Commit four promotions concurrently with no champion, and assert that only one succeeds."""
    promotion_flags, barrier = [], threading.Barrier(4)

    def commit_promotion(version):
        barrier.wait()
        decision = commit_decision(client, version, None, create_decision(True))
        promotion_flags.append(decision.is_promoted)

    with open_store() as client:
        threads = [
            threading.Thread(target=commit_promotion, args=[version])
            for version in create_versions(client, model_name, 4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(promotion_flags) == [False, False, False, True]
        tags = client.get_registered_model(model_name).tags
        assert not [tag_key for tag_key in tags if locking.LOCK_TAG_PREFIX in tag_key]


def test_concurrent_commits_promote_one_version():
    assert_single_concurrent_promotion("concurrent")


def test_stale_lock_expires_after_timeout(monkeypatch):
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0.3)
    with open_store() as client:
        create_versions(client, "locked", 1)
        client.set_registered_model_tag("locked", f"{locking.LOCK_TAG_PREFIX}stale", "token")
        registry.promote_version(client, "locked", 1)
        assert find_champion(client, "locked").version == 1


@pytest.mark.slow
@pytest.mark.skipif(not INITDB, reason="needs PostgreSQL")
def test_postgresql_store_is_independent_of_working_directory(run_pipeline, tmp_path, monkeypatch):
    with ExitStack() as stack:
        start_postgres(stack, port := find_free_port(), "CREATE DATABASE mlflow;")
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        tracking_uri = f"postgresql+psycopg2://featurelab@127.0.0.1:{port}/mlflow"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
        (tmp_path / "worker").mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / "worker")
            assert run_pipeline(PLANTED_CROSSES, 0)["promotion"]["promoted"]
            with open_store() as client:
                # MLflow's default artifact location is under the working directory.
                client.create_experiment("default-location")
        shutil.rmtree(tmp_path / "worker")
        assert "over_champion" in run_pipeline(PLANTED_CROSSES, 1)["promotion"]
        with pytest.raises(FeaturelabError, match="mlflow experiments rename"):
            run_pipeline(PLANTED_CROSSES, 1, name="default-location")
        assert_single_concurrent_promotion("concurrent")
