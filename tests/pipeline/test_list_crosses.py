"""Test crosses of a list column in a table that has only one other feature."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from specs import START
from support import run_quick_pipeline, write_table

from featurelab import CrossFinder
from featurelab.data import dataset as dataset_module

ROW_COUNT = 3000


def generate_log(row_count=ROW_COUNT, ad_count=6, tag_count=50, effect_size=1.5, days=None):
    """Return a log in which only genre × ad affects the label.

    Each list contains a genre, and a tag unless `tag_count` is 0. If `days` is set, the log has a
    time column `t` that spans that many days.
    """
    rng = np.random.default_rng(0)
    genre_ids, ad_ids = rng.integers(4, size=row_count), rng.integers(ad_count, size=row_count)
    effects = rng.normal(0, effect_size, (4, ad_count))
    logits = (effects - effects.mean(0))[genre_ids, ad_ids]
    genre_lists = [[f"genre{genre_id}"] for genre_id in genre_ids]
    if tag_count:
        genre_lists = [[*elements, f"tag{rng.integers(tag_count)}"] for elements in genre_lists]
    log = pl.DataFrame({"genres": genre_lists, "ad": [f"a{ad_id}" for ad_id in ad_ids]})
    if days:
        log = log.with_columns(t=START + np.sort(rng.integers(days * 86_400, size=row_count)))
    return log.with_columns(y=(rng.logistic(size=row_count) < logits).astype(int))


def fit_spec(log, **settings):
    time_settings = {"time": "t"} if "t" in log else {}
    finder = CrossFinder(detector="screen", **time_settings, **settings)
    return finder.fit(log.drop("y"), log["y"]).spec_


def find_pooled_cross(spec):
    return next(
        cross for cross in spec.crosses if cross.pool and cross.field_names == ["genres", "ad"]
    )


@pytest.mark.parametrize(
    ("log_options", "settings", "is_long"),
    [
        ({}, {}, False),
        ({}, {}, True),
        ({"tag_count": 0}, {}, False),
        ({"ad_count": 120, "effect_size": 3}, {}, False),
        ({"days": 14}, {"update_every": "never"}, False),
        ({"days": 14}, {"update_every": "1d"}, False),
        ({"days": 14}, {"update_every": "1d"}, True),
        ({"days": 1}, {"update_every": "1d"}, False),
    ],
    ids=[
        "short",
        "long",
        "one element",
        "rare keys",
        "never",
        "history",
        "long history",
        "one day",
    ],
)
def test_list_cross_is_selected_and_generalizes(monkeypatch, log_options, settings, is_long):
    if is_long:
        monkeypatch.setattr(dataset_module, "SAMPLE_ROWS", 1500)
    log = generate_log(ROW_COUNT + 500, **log_options)
    spec, new_rows = fit_spec(log[:ROW_COUNT], **settings), log[ROW_COUNT:]
    scores = spec.cross_columns(new_rows.select(spec.feature_columns))
    assert roc_auc_score(new_rows["y"], scores[find_pooled_cross(spec).name]) > 0.68


@pytest.mark.parametrize("days", [None, 14])
def test_required_list_cross_does_not_require_history(days):
    settings = {"update_every": "never"} if days else {}
    spec = fit_spec(generate_log(effect_size=0, days=days), require=["genres*ad"], **settings)
    assert find_pooled_cross(spec).pool.function == "mean"
    assert spec.history is None


@pytest.mark.parametrize("log_options", [{}, {"tag_count": 0}, {"days": 14}])
def test_noise_gives_empty_spec(log_options):
    settings = {"update_every": "1d"} if "days" in log_options else {}
    assert fit_spec(generate_log(effect_size=0, **log_options), **settings).crosses == []


def test_pooled_rate_of_rare_keys_does_not_leak_labels():
    log = generate_log(ad_count=120, effect_size=0)
    spec = fit_spec(log, require=["genres*ad"])
    scores = spec.cross_columns(log.drop("y"))[find_pooled_cross(spec).name]
    assert roc_auc_score(log["y"], scores) == pytest.approx(0.5, abs=0.04)


def test_run_reports_gain_over_control(tmp_path):
    settings = {"detector": "screen", "source_model": None, "instances": None}
    run_results = run_quick_pipeline(
        write_table(generate_log(), tmp_path), tmp_path / "out", **settings
    )
    assert run_results["models"]["logistic"]["crosses_gain_ci"][0] > 0.03
