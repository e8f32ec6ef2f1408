"""Test feature selection on short logs with planted crosses and confounders."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from searches import create_evaluator, get_column_names, select_features
from support import (
    add_base_score,
    compute_true_logits,
    generate_click_log,
    run_quick_pipeline,
    write_table,
)

from featurelab import CrossSpec
from featurelab.metrics import sigmoid
from featurelab.pipeline.select import select_most_frequent

OVERLAPPING_CROSSES = [("p", "q"), ("site", "ad"), ("q", "r", "site")]


def select_crosses(table, directory, proposals=(), **settings):
    evaluator = create_evaluator(table, directory, **settings)
    return get_column_names(evaluator, select_features(evaluator, proposals))


@pytest.mark.parametrize("cross", [("site", "ad"), ("p", "q"), ("p", "q", "r")])
def test_search_selects_only_the_planted_cross(tmp_path, cross):
    assert select_crosses(generate_click_log(8000, [cross]), tmp_path) == [cross]


@pytest.fixture(scope="module")
def overlapping_evaluator(tmp_path_factory):
    table = generate_click_log(12_000, OVERLAPPING_CROSSES)
    return create_evaluator(table, tmp_path_factory.mktemp("overlapping"))


def test_search_selects_overlapping_crosses_separately(overlapping_evaluator):
    features = select_features(overlapping_evaluator)
    assert set(get_column_names(overlapping_evaluator, features)) == set(OVERLAPPING_CROSSES)


def test_top_k_limits_cross_count(overlapping_evaluator):
    assert len(select_features(overlapping_evaluator, top_k=2)) == 2


@pytest.mark.parametrize("seed", range(5))
def test_search_rejects_all_proposals_on_additive_data(tmp_path, seed):
    proposals = [("site", "ad"), ("ad", "user"), ("site", "user", "price")]
    assert select_crosses(generate_click_log(6000, [], seed), tmp_path, proposals) == []


def test_time_split_rejects_cross_that_memorises_dates(tmp_path):
    rng = np.random.default_rng(0)
    row_count = 16_000
    day_indices, site_codes, p_codes, q_codes = (
        rng.integers(level_count, size=row_count) for level_count in (40, 6, 2, 2)
    )
    # Each (day, site) has a random effect. Both weekday × week and the date identify the day.
    logits = rng.normal(0, 1.2, (40, 6))[day_indices, site_codes] + (-1.0) ** (p_codes + q_codes)
    dates = [dt.date(2024, 1, 1) + dt.timedelta(int(day_offset)) for day_offset in day_indices]
    codes_by_column = {
        "weekday": day_indices % 7,
        "week": day_indices // 7,
        "site": site_codes,
        "p": p_codes,
        "q": q_codes,
    }
    table = pl.DataFrame(
        {
            column_name: column_codes.astype(str)
            for column_name, column_codes in codes_by_column.items()
        }
    ).with_columns(
        date=pl.Series(dates), day=pl.Series(dates), y=rng.random(row_count) < sigmoid(logits)
    )
    options = {"categorical": list(codes_by_column), "proposals": [("site", "day")]}
    assert ("site", "day") in select_crosses(
        table.drop("date"), tmp_path / "random", split="random", **options
    )
    assert select_crosses(table, tmp_path / "timed", time="date", **options) == [("p", "q")]


@pytest.mark.parametrize("has_time_column", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_group_effect_is_not_selected_as_cross_of_group_attributes(tmp_path, seed, has_time_column):
    rng = np.random.default_rng(seed)
    user_ids = rng.integers(200, size=12_000)
    table = pl.DataFrame(
        {
            f"{level_count}_id": rng.integers(level_count, size=200)[user_ids]
            for level_count in (4, 5, 8, 12)
        }
    )
    labels = rng.random(len(user_ids)) < sigmoid(rng.normal(0, 1.5, 200)[user_ids])
    table = table.with_columns(
        user=user_ids, y=labels, t=np.datetime64("2024-01-01") + np.arange(12_000) % 28
    )
    settings = {"time": "t"} if has_time_column else {"drop": "t", "split": "random"}
    assert select_crosses(table, tmp_path, group="user", **settings) == []


def test_search_excludes_noise_columns_from_true_cross(tmp_path):
    rng = np.random.default_rng(0)
    noise_columns = {
        f"noise{column_index}_id": rng.integers(2 + column_index % 5, size=3000)
        for column_index in range(150)
    }
    assert select_crosses(generate_click_log(3000).with_columns(**noise_columns), tmp_path) == [
        ("site", "ad")
    ]


@pytest.mark.parametrize("encoding", ["id", "rate"])
def test_spec_excludes_proposed_cross_with_uninformative_column(tmp_path, encoding):
    rng = np.random.default_rng(0)
    table = generate_click_log(6000).with_columns(
        **{column_name: rng.integers(1000, size=6000) for column_name in ("a_id", "b_id")}
    )
    run_quick_pipeline(write_table(table, tmp_path), tmp_path / "out", encoding=encoding)
    assert list(CrossSpec.load(tmp_path / "out").sizes) == ["site_x_ad"]


def test_selection_applies_sample_weights(tmp_path):
    low_weight_log, high_weight_log = (
        generate_click_log(6000, [("p", "q")], 1),
        generate_click_log(6000, [("site", "ad")], 2),
    )
    table = pl.concat([low_weight_log.with_columns(w=0.01), high_weight_log.with_columns(w=1.0)])
    assert select_crosses(table, tmp_path, weight="w") == [("site", "ad")]


def test_select_most_frequent_replaces_subsets_with_superset():
    ranking = [(0, 1), (2, 3), (0, 1, 4), (1, 4), (5, 6), (7, 8)]
    assert select_most_frequent(ranking, 3) == [(2, 3), (0, 1, 4), (5, 6)]


def get_feature_kinds(results):
    return {(*feature["fields"], feature["kind"]) for feature in results["features"]}


def test_pipeline_selects_id_rate_or_count_encoding_per_key(tmp_path):
    rng, table = np.random.default_rng(0), generate_click_log(20_000)
    pair_ids = rng.integers(7000, size=len(table))  # about three rows per key, often one
    id_popularity = rng.lognormal(size=5000)
    shop_ids = rng.choice(5000, len(table), p=id_popularity / id_popularity.sum())
    logits = compute_true_logits(table, [("site", "ad")]) + rng.normal(0, 2.5, 7000)[pair_ids]
    logits += np.log(id_popularity)[shop_ids] - 1
    table = table.with_columns(
        a_id=pair_ids // 70,
        b_id=pair_ids % 70,
        shop_id=shop_ids,
        y=rng.random(len(table)) < sigmoid(logits),
    )
    run_results = run_quick_pipeline(
        write_table(table, tmp_path), tmp_path / "out", detector="screen"
    )
    assert get_feature_kinds(run_results) == {
        ("site", "ad", "id"),
        ("a_id", "b_id", "rate"),
        ("shop_id", "count"),
    }
    assert "shop_id_count" in CrossSpec.load(tmp_path / "out").sizes
    assert "shop_id: count" in (tmp_path / "out" / "report.html").read_text()


def test_column_effect_missing_from_base_score_selects_no_feature(tmp_path):
    rng, table = np.random.default_rng(0), add_base_score(generate_click_log(12_000, []), [])
    logits = (
        compute_true_logits(table, []) + rng.normal(0, 0.7, 10)[table["ad"].str.slice(2).cast(int)]
    )
    table = table.with_columns(y=rng.random(len(table)) < sigmoid(logits))
    run_results = run_quick_pipeline(
        write_table(table, tmp_path), tmp_path / "a", detector="screen", base_score="score"
    )
    assert run_results["features"] == []
    assert run_results["mean"]["refit_gain_ci"][0] > 0


def test_single_column_rate_is_selected_for_lightgbm_but_not_logistic(tmp_path):
    rng, table = np.random.default_rng(0), generate_click_log(12_000, [])
    shop_ids = rng.integers(1000, size=len(table))
    logits = compute_true_logits(table, []) + rng.normal(0, 1.5, 1000)[shop_ids]
    table = table.with_columns(shop_id=shop_ids, y=rng.random(len(table)) < sigmoid(logits))
    lightgbm_results, logistic_results = (
        run_quick_pipeline(
            write_table(table, tmp_path),
            tmp_path / model_name,
            detector="screen",
            models=model_name,
        )
        for model_name in ("lightgbm", "logistic")
    )
    assert ("shop_id", "rate") in get_feature_kinds(lightgbm_results) and lightgbm_results["mean"][
        "gain"
    ] > 0
    assert lightgbm_results["crosses"] == logistic_results["features"] == []
