"""Test feature selection on long logs.

`SAMPLE_ROWS` is lowered so that small tables are processed as long logs.
"""

import re

import numpy as np
import polars as pl
import pytest
import torch
from searches import create_evaluator, get_column_names, select_features
from support import (
    add_base_score,
    compute_true_logits,
    generate_click_log,
    get_field_sets,
    prepare_table,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec
from featurelab.data import dataset as datasets
from featurelab.features import tables
from featurelab.metrics import sigmoid
from featurelab.models.logistic import backfit_logistic, fit_logistic
from featurelab.models.networks import settings as network_settings
from featurelab.models.networks import trainer
from featurelab.objectives.binary import BINARY
from featurelab.pipeline import arms
from featurelab.selection.policy import ScreenPolicy

SCREEN_SETTINGS = {"detector": "screen", "source_model": None, "instances": None}
MULTI_ROUND_POLICY = ScreenPolicy(max_work=0, min_row_count=8000, shortlist_range=(4, 4))


@pytest.fixture(autouse=True)
def low_long_log_threshold(monkeypatch):
    monkeypatch.setattr(datasets, "SAMPLE_ROWS", 2000)


def generate_sparse_log(row_count, seed=0, effect=1.0):
    """Return a log with main effects and user × category effects of standard deviation `effect`."""
    rng = np.random.default_rng(seed)
    level_counts = {"user_id": row_count // 100, "category_id": 8, "a_id": 5, "b_id": 6, "c_id": 7}
    codes_by_column = {
        column_name: rng.integers(level_count, size=row_count)
        for column_name, level_count in level_counts.items()
    }
    logits = -2.5 + sum(
        rng.normal(0, 0.5, level_counts[column_name])[column_codes]
        for column_name, column_codes in codes_by_column.items()
    )
    logits += rng.normal(0, effect, (row_count // 100, 8))[
        codes_by_column["user_id"], codes_by_column["category_id"]
    ]
    return pl.DataFrame(codes_by_column).with_columns(y=rng.random(row_count) < sigmoid(logits))


def test_multi_round_halving_selects_weak_crosses(tmp_path):
    planted_crosses = [("site", "ad"), ("p", "q", "r")]
    evaluator = create_evaluator(
        generate_click_log(80_000, planted_crosses, strength=0.12), tmp_path, is_long=True
    )
    features = select_features(evaluator, screen_policy=MULTI_ROUND_POLICY)
    assert set(get_column_names(evaluator, features)) == set(planted_crosses)


def test_pipeline_selects_weak_crosses_undetectable_in_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(arms, "MAX_IN_MEMORY_CODES", 1000)  # forces disk-backed columns
    planted_crosses = [("site", "ad"), ("p", "q", "r")]
    data_path = write_table(generate_click_log(80_000, planted_crosses, strength=0.12), tmp_path)
    run_results = run_quick_pipeline(data_path, tmp_path / "out", **SCREEN_SETTINGS)
    assert get_field_sets(run_results["crosses"]) == set(map(frozenset, planted_crosses))
    assert run_results["mean"]["gain"] > 0


@pytest.mark.parametrize("excluded_column", ["", "p"])
def test_pipeline_selects_planted_crosses_except_never_cross_columns(tmp_path, excluded_column):
    planted_crosses = [("site", "ad"), ("p", "q"), ("q", "r", "site")]
    data_path = write_table(generate_click_log(30_000, planted_crosses), tmp_path)
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", **SCREEN_SETTINGS, never_cross=excluded_column
    )
    assert get_field_sets(run_results["crosses"]) == {
        frozenset(cross) for cross in planted_crosses if excluded_column not in cross
    }


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("is_long", [False, True])
def test_multi_round_halving_selects_planted_crosses_on_gpu(tmp_path, is_long):
    planted_crosses = [("site", "ad"), ("p", "q", "r")]
    evaluator = create_evaluator(
        generate_click_log(40_000, planted_crosses), tmp_path, is_long, "cuda"
    )
    features = select_features(evaluator, screen_policy=MULTI_ROUND_POLICY)
    assert set(get_column_names(evaluator, features)) == set(planted_crosses)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gpu_selection_matches_cpu(tmp_path):
    data_path = write_table(generate_click_log(40_000, [("site", "ad"), ("p", "q", "r")]), tmp_path)
    cpu_results, gpu_results = (
        run_quick_pipeline(data_path, tmp_path / device, **SCREEN_SETTINGS, device=device)
        for device in ("cpu", "cuda")
    )
    assert len(cpu_results["crosses"]) == 2
    assert get_field_sets(gpu_results["crosses"]) == get_field_sets(cpu_results["crosses"])
    assert gpu_results["mean"]["gain"] == pytest.approx(cpu_results["mean"]["gain"], abs=1e-3)


def test_sparse_cross_may_exceed_short_log_key_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_KEYS", 500)
    run_results = run_quick_pipeline(
        write_table(generate_sparse_log(60_000), tmp_path), tmp_path / "out", **SCREEN_SETTINGS
    )
    [cross] = run_results["crosses"]
    assert (cross["fields"], cross["encoding"]) == (["user_id", "category_id"], "id")
    assert cross["keys"] > 4000
    assert run_results["mean"]["gain_ci"][0] > 0.01


@pytest.mark.parametrize("roles", [{}, {"time": "t"}, {"group": "user_id"}])
def test_empty_selection_reports_min_detectable_gain_and_rejected_candidates(tmp_path, roles):
    log = generate_sparse_log(40_000, effect=0)
    if "time" in roles:
        log = log.with_columns(t=np.datetime64("2024-01-01") + np.arange(len(log)) % 28)
    run_results = run_quick_pipeline(
        write_table(log, tmp_path), tmp_path / "out", **SCREEN_SETTINGS, **roles
    )
    assert run_results["crosses"] == []
    assert 0.0002 < run_results["search"]["least_gain"] < 0.01
    assert "A pair that adds 0.00" in run_results["verdict"]
    rejected_candidate = run_results["search"]["nearest_misses"][0]
    assert (
        " × ".join(rejected_candidate["fields"]) in (tmp_path / "out" / "report.html").read_text()
    )


def test_selection_omits_base_score_cross_and_includes_required_cross(tmp_path):
    log = add_base_score(generate_click_log(20_000, [("site", "ad"), ("p", "q")]), [("p", "q")])
    settings = {"base_score": "score", "require": "p*price"}
    run_quick_pipeline(write_table(log, tmp_path), tmp_path / "out", **SCREEN_SETTINGS, **settings)
    assert set(CrossSpec.load(tmp_path / "out").sizes) == {"site_x_ad", "p_x_price"}


@pytest.mark.parametrize("effect", [0, 0.5])
def test_count_feature_is_selected_only_if_frequency_affects_label(tmp_path, effect):
    rng = np.random.default_rng(0)
    item_popularity = rng.lognormal(0, 1.3, 12_000)
    item_ids = rng.choice(len(item_popularity), 40_000, p=item_popularity / item_popularity.sum())
    logits = (
        -2
        + effect * np.log(item_popularity[item_ids])
        + rng.normal(0, 0.3, len(item_popularity))[item_ids]
    )
    log = pl.DataFrame({"item_id": item_ids, "slot_id": rng.integers(4, size=len(item_ids))})
    log = log.with_columns(y=rng.random(len(item_ids)) < sigmoid(logits))
    run_results = run_quick_pipeline(
        write_table(log, tmp_path), tmp_path / "out", **SCREEN_SETTINGS
    )
    expected_names = ["item_id_count"] if effect > 0 else []
    assert [feature["name"] for feature in run_results["features"]] == expected_names
    assert (run_results["mean"]["gain_ci"][0] > 0) == (effect > 0)


def test_gain_of_column_missing_from_base_score_is_attributed_to_refit(tmp_path):
    log = generate_click_log(20_000, [])
    log = log.with_columns(
        score=sigmoid(compute_true_logits(log.with_columns(user=pl.lit("user0")), []))
    )
    run_results = run_quick_pipeline(
        write_table(log, tmp_path), tmp_path / "out", **SCREEN_SETTINGS, base_score="score"
    )
    assert run_results["features"] == []
    assert run_results["mean"]["refit_gain_ci"][0] > 0.01


def test_lightgbm_reference_model_selects_rate_features(tmp_path):
    data_path = write_table(generate_sparse_log(40_000), tmp_path)
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", **SCREEN_SETTINGS | {"models": "lightgbm"}
    )
    assert ["user_id", "category_id"] in [feature["fields"] for feature in run_results["features"]]
    assert {feature["kind"] for feature in run_results["features"]} == {"rate"}
    assert run_results["mean"]["gain_ci"][0] > 0


def test_backfitting_matches_joint_logistic_fit(tmp_path):
    log = generate_sparse_log(30_000, effect=0).with_columns(region_id=pl.col("user_id") % 10)
    problem = arms.Arm(prepare_table(log, tmp_path)).build_problem()
    model = backfit_logistic(problem)
    joint_model = fit_logistic(model.columns, problem.train)
    assert (
        np.std(problem.valid.compute_logits(model) - problem.valid.compute_logits(joint_model))
        < 0.03
    )
    assert 0.1 < model.columns[0].variance < 0.6  # the users' true variance is 0.25


def test_label_sampling_retains_minority_class_and_weighted_rate():
    rng = np.random.default_rng(0)
    labels, is_eligible = rng.random(200_000) < 0.03, rng.random(200_000) < 0.5
    row_indices, weights = BINARY.sample_rows(labels, is_eligible, 4, rng)
    assert is_eligible[row_indices].all()
    assert (
        labels[row_indices].sum()
        == labels[is_eligible].sum()
        == pytest.approx(len(row_indices) / 5, rel=0.05)
    )
    assert np.average(labels[row_indices], weights=weights) == pytest.approx(
        labels[is_eligible].mean(), rel=0.05
    )


def test_long_log_is_tuned_on_sample_and_logs_time_estimate(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(datasets, "TUNING_ROWS", 1000)
    monkeypatch.setattr(trainer, "MIN_DECAY_STEP", 0)
    monkeypatch.setattr(network_settings, "PRESET_MAX_ROWS", (0,))
    caplog.set_level("INFO", "featurelab")
    data_path = write_table(generate_click_log(5715), tmp_path)  # 4,001 training rows
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", models="dcn", seeds=1, **SCREEN_SETTINGS
    )
    l2_penalty = float(re.match("l2=(.*?),", run_results["models"]["dcn"]["fits"][0]["setting"])[1])
    trial_directories = (tmp_path / "out" / "work").glob(
        f"fit-dcn-baseline-0-l2={16 * l2_penalty:g},*-1000"
    )
    assert len(list(trial_directories)) >= 1
    assert run_results["models"]["dcn"]["crossed_auc"] > 0.75
    assert caplog.text.index("train the networks on all") < caplog.text.index("Selected")
