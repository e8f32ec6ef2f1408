"""Test runs with --base-score: selection, cross constraints, grouped gains and data anomalies."""

import datetime as dt
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from support import (
    add_base_score,
    compute_true_logits,
    generate_click_log,
    get_field_sets,
    prepare_table,
    write_table,
)

from featurelab import CrossSpec, FeaturelabError
from featurelab.data.anomalies import find_run_anomalies
from featurelab.data.splits import SPLITS
from featurelab.pipeline.refresh import refresh_spec
from featurelab.pipeline.run import run_pipeline
from featurelab.settings import Settings

PLANTED_CROSSES = [("p", "q"), ("r", "site"), ("site", "ad"), ("q", "ad")]
START_TIME = dt.datetime(2024, 3, 1)


@pytest.fixture
def run_with_base_score(tmp_path):
    def run_in_new_directory(table, **overrides):
        run_directory = tmp_path / str(len(list(tmp_path.iterdir())))
        data_path = write_table(table, run_directory)
        default_settings = {
            "data": data_path,
            "label": "y",
            "base_score": "score",
            "name": tmp_path.name,
        }
        return run_pipeline(
            Settings.build(**default_settings | overrides, out=run_directory / "out")
        )

    return run_in_new_directory


def add_time_column(table, day_count=10):
    """Return `table` with a column `t`, evenly spaced over `day_count` days from `START_TIME`."""
    minute_offsets = np.linspace(0, day_count * 1440 - 1, len(table)).astype(int).tolist()
    event_times = [
        START_TIME + dt.timedelta(minutes=minute_offset) for minute_offset in minute_offsets
    ]
    return table.with_columns(t=pl.Series(event_times))


def test_run_selects_only_crosses_missing_from_base_score(run_with_base_score, tmp_path):
    table, test_table = (
        add_base_score(
            generate_click_log(row_count, PLANTED_CROSSES, row_count), PLANTED_CROSSES[:2]
        )
        for row_count in (8000, 3000)
    )
    test_path = write_table(test_table, tmp_path)
    run_results = run_with_base_score(table, test=test_path, models="logistic,lightgbm")
    assert get_field_sets(run_results["crosses"]) == set(map(frozenset, PLANTED_CROSSES[2:]))
    assert "score" not in run_results["columns"]
    assert run_results["promotion"]["promoted"]
    base_score_auc = roc_auc_score(test_table["y"], test_table["score"])
    assert run_results["models"]["logistic"]["gain_ci"][0] > 0.05
    # The refitted LightGBM baseline learns the crosses from the raw columns, without the spec.
    assert run_results["models"]["lightgbm"]["baseline_auc"] > base_score_auc + 0.05
    for model_results in run_results["models"].values():
        assert abs(model_results["control_gain"]) < 0.005
        assert model_results["baseline_auc"] > base_score_auc - 0.001
    baseline_aucs = [
        model_results["baseline_auc"] for model_results in run_results["models"].values()
    ]
    assert np.mean(baseline_aucs) - run_results["mean"]["refit_gain"] == pytest.approx(
        base_score_auc
    )


@pytest.mark.parametrize(
    "compute_scores",
    [
        lambda logits: 1 / (1 + np.exp(-logits)),
        lambda logits: 1 / (1 + np.exp(4 - logits / 3)),
        np.exp,
    ],
    ids=["calibrated", "miscalibrated", "odds"],
)
def test_oracle_base_score_gives_empty_spec_on_any_scale(run_with_base_score, compute_scores):
    table = generate_click_log(12_000, PLANTED_CROSSES)
    scores = compute_scores(compute_true_logits(table, PLANTED_CROSSES))
    run_results = run_with_base_score(table.with_columns(score=scores))
    assert run_results["crosses"] == []
    assert run_results["models"]["logistic"]["baseline_calibration"] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("score", "settings", "message"),
    [
        (pl.lit(0.3), {}, "must vary"),
        (-pl.col("score"), {}, "increase with the label"),
        (pl.when(pl.col("p") == "p0").then("score"), {}, "every row needs a finite number"),
        (pl.col("score"), {"models": "deepfm"}, "logistic and lightgbm"),
        (pl.col("score"), {"require": "site*nothing"}, "'nothing', which is not a feature"),
        (pl.col("score"), {"require": "site*ad", "never_cross": "ad"}, "or cannot be crossed"),
        (pl.col("score"), {"skip_hours": 3}, "--skip-hours needs --time"),
    ],
)
def test_invalid_base_score_or_settings_raise(run_with_base_score, score, settings, message):
    table = add_base_score(generate_click_log(1000), []).with_columns(score=score)
    with pytest.raises(FeaturelabError, match=message):
        run_with_base_score(table, **settings)


def test_run_applies_never_cross_require_and_max_keys(run_with_base_score, tmp_path):
    table = add_base_score(generate_click_log(8000, PLANTED_CROSSES[:3]), [])
    constraints = {"never_cross": "p", "require": "user * q", "max_keys": 150}
    run_results = run_with_base_score(table, **constraints, encoding="rate")
    expected_crosses = [*PLANTED_CROSSES[1:3], ("q", "user")]
    assert get_field_sets(run_results["crosses"]) == set(map(frozenset, expected_crosses))
    spec = CrossSpec.load(run_results["settings"]["out"])
    assert "p" not in spec.columns  # `columns` includes the columns of the fold assignment
    assert sorted(cross.key_count for cross in spec.crosses) == [16, 67, 67]
    refreshed_spec, overflow_counts = refresh_spec(spec, write_table(table, tmp_path / "new"), None)
    key_count = sum(cross.key_count for cross in refreshed_spec.crosses)
    assert key_count == 150 < sum(overflow_counts.values())


def test_group_split_assigns_each_group_to_one_split(tmp_path):
    dataset = prepare_table(generate_click_log(), tmp_path, group="user")
    users_by_split = [set(dataset.read_raw_rows(split, ["user"])["user"]) for split in SPLITS]
    assert sum(map(len, users_by_split)) == 150
    assert "user" not in dataset.feature_names
    assert dataset.row_counts["test"] == pytest.approx(600, rel=0.05)


def test_run_reports_gains_by_group_day_and_column(run_with_base_score):
    table = add_time_column(add_base_score(generate_click_log(8000), []), day_count=40)
    run_results = run_with_base_score(table, group="user", time="t", gain_by="p,price")
    assert run_results["interval"]["unit"] == "days and groups"
    assert run_results["mean"]["group_gain_ci"][0] > 0.05
    assert run_results["gain_by_day"][-1]["value"] == "2024-04-09"
    assert [len(run_results["gain_by"][column]) for column in ("p", "price")] == [2, 5]
    for segments in (run_results["gain_by_day"], *run_results["gain_by"].values()):
        assert sum(segment["rows"] for segment in segments) == run_results["rows"]["test"]
        assert all(segment["gain"] > 0 for segment in segments)
    report_html = Path(run_results["settings"]["out"], "report.html").read_text()
    assert report_html.count('class="slices"') == 3


IS_NORMAL_DAY = pl.col("t").dt.day() != 4
IS_UNAFFECTED_ROW = IS_NORMAL_DAY | (pl.col("ad") < "ad2")
ANOMALY_INJECTORS = {
    "label rate": lambda table: table.with_columns(y=pl.col("y") * IS_UNAFFECTED_ROW),
    "row count": lambda table: table.filter(IS_UNAFFECTED_ROW),
    "missing fraction of 'site'": lambda table: table.with_columns(
        site=pl.when(IS_NORMAL_DAY).then("site")
    ),
}


@pytest.mark.parametrize("statistic", ANOMALY_INJECTORS)
def test_anomalous_day_blocks_promotion_unless_skipped(run_with_base_score, statistic):
    table = add_time_column(add_base_score(generate_click_log(10_000), []))
    table = ANOMALY_INJECTORS[statistic](table)
    decision = run_with_base_score(table, time="t")["promotion"]
    assert not decision["promoted"]
    [anomaly] = decision["jumps"]
    assert f"on 2024-03-04, the {statistic}" in anomaly
    assert statistic in decision["reason"]
    assert run_with_base_score(table, time="t", skip_dates="2024-03-04")["promotion"]["promoted"]


def test_anomaly_check_without_time_compares_previous_runs(run_with_base_score):
    table = add_base_score(generate_click_log(9000), [])
    assert run_with_base_score(table)["promotion"]["promoted"]
    for _ in range(2):  # the first anomalous run must not become the reference for the second
        reason = run_with_base_score(table[:3000])["promotion"]["reason"]
        assert "row count is 3,000, expected 9,000" in reason


@pytest.fixture
def delayed_label_log():
    """Return a log of 10 days in which the last day has null labels."""
    log = add_time_column(generate_click_log(2400))
    return log.with_columns(y=pl.when(pl.col("t").dt.day() < 10).then("y"))


def test_skip_hours_drops_unlabelled_recent_rows(delayed_label_log, tmp_path):
    dataset = prepare_table(delayed_label_log, tmp_path, time="t", skip_hours=30)
    assert sum(dataset.row_counts.values()) == 2100
    assert find_run_anomalies(dataset.profile, [], 1) == []  # a partial last day is no anomaly


def test_date_filters_skip_unlabelled_and_corrupt_partitions(delayed_label_log, tmp_path):
    for (date,), rows in delayed_label_log.group_by(pl.col("t").dt.date()):
        write_table(rows.drop("t"), tmp_path / "logs" / f"dt={date}")
    (tmp_path / "logs" / "dt=2024-03-06" / "data.parquet").write_text("corrupt")
    date_filters = {"skip_hours": 6, "skip_dates": "2024-03-06", "last_days": 5}
    dataset = prepare_table(tmp_path / "logs", tmp_path / "dataset", **date_filters)
    assert list(dataset.profile.days) == [f"2024-03-0{day}" for day in (5, 7, 8, 9)]
