"""Test end-to-end runs with history features, and the daily refresh of their specs."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from specs import START, generate_timed_log
from support import generate_click_log, run_quick_pipeline, write_table

from featurelab import CrossFinder, CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.metrics import sigmoid
from featurelab.settings import Settings

TIME_SETTINGS = {"time": "t", "detector": "screen", "source_model": None, "instances": None}
LOG = generate_timed_log(30_000, days=42)
DAY_INDEX = (pl.col("t") - START) // 86_400


def select_days(start_day, end_day):
    """Return the rows of `LOG` whose day index is in [`start_day`, `end_day`)."""
    return LOG.filter(DAY_INDEX.is_between(start_day, end_day, "left"))


def run_timed_pipeline(log, directory, **settings):
    """Write `log` to `directory`, run the pipeline on it, and return the results.

    The output directory is `directory / "out"`.
    """
    data_path = write_table(log, directory)
    return run_quick_pipeline(data_path, directory / "out", **TIME_SETTINGS, **settings)


@pytest.fixture(scope="module")
def daily_results(tmp_path_factory):
    """Return the results of a run on days 0 to 39, registered as version 1 of the model "ads"."""
    directory = tmp_path_factory.mktemp("daily")
    return run_timed_pipeline(select_days(0, 40), directory, name="ads", update_every="1d")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return the output directory of a run on days 0 to 37."""
    directory = tmp_path_factory.mktemp("history")
    run_timed_pipeline(select_days(0, 38), directory)
    return directory / "out"


def test_history_of_short_lived_key_is_selected_and_promoted(daily_results):
    mean_results, features = daily_results["mean"], daily_results["features"]
    gain, stale_gain = mean_results["gain"], mean_results["stale_gain"]
    assert gain > 0.15 and stale_gain < gain - 0.02
    assert mean_results["refresh_gain"] == pytest.approx(gain - stale_gain)
    assert (features[0]["fields"], features[0]["kind"]) == (["ad"], "history")
    assert daily_results["crosses"] == []
    assert "All of this comes from single" in daily_results["verdict"]
    assert daily_results["promotion"]["promoted"]


def test_saved_history_spec_reproduces_test_features(daily_results):
    output_directory = Path(daily_results["settings"]["out"])
    spec = CrossSpec.load(output_directory)
    assert [feature["name"] for feature in daily_results["features"]] == list(spec.sizes)
    assert daily_results["spec_digest"] == spec.digest and spec.columns == ["ad", "t"]
    test_features = pl.read_parquet(output_directory / "work/transform-history-0/test.parquet")
    assert test_features.equals(spec.cross_columns(select_days(0, 40)).tail(len(test_features)))


def test_daily_refresh_advances_champion_and_preserves_its_gain(daily_results, tmp_path):
    spec = CrossSpec.load(daily_results["settings"]["out"])
    new_day_path = str(write_table(select_days(40, 41), tmp_path, "new.csv"))
    for _ in range(2):  # the second refresh must not register a version
        assert main(["refresh", "models:/ads@champion", "--data", new_day_path]) == 0
    request_rows = select_days(41, 42).select("ad")
    expected_columns = spec.cross_columns(LOG).tail(len(request_rows))
    for spec_uri in ("models:/ads@champion", "models:/ads/1/latest", "models:/ads/2"):
        assert CrossSpec.load(spec_uri).cross_columns(request_rows).equals(expected_columns)
    assert CrossSpec.load("models:/ads/1").digest == spec.digest

    decision = run_timed_pipeline(LOG, tmp_path, name="ads", last_days=40)["promotion"]
    assert decision["address"] == "models:/ads/3"
    assert not decision["promoted"]
    assert decision["champion_over_none"]["gain"] > 0.15


def test_refresh_reports_unchanged_state(run_directory, tmp_path, capsys):
    data_path = write_table(select_days(37, 38), tmp_path)
    flags = ["--data", str(data_path), "--out", str(tmp_path / "spec")]
    assert main(["refresh", str(run_directory), *flags]) == 0
    assert "Nothing changed" in capsys.readouterr().out


def test_history_encoding_selects_only_history_features(tmp_path):
    run_results = run_timed_pipeline(LOG, tmp_path, encoding="history")
    assert {feature["kind"] for feature in run_results["features"]} == {"history"}


def test_shuffled_labels_give_empty_spec(tmp_path):
    shuffled_log = LOG.with_columns(pl.col("y").shuffle(0))
    assert run_timed_pipeline(shuffled_log, tmp_path)["features"] == []


def test_update_every_never_gives_empty_spec(tmp_path):
    assert run_timed_pipeline(LOG, tmp_path, update_every="never")["features"] == []


def test_history_with_negative_stale_gain_requires_update_every_for_promotion(tmp_path):
    rng = np.random.default_rng(0)
    day_indices, shop_ids = np.sort(rng.integers(40, size=30_000)), rng.integers(60, size=30_000)
    periodic_effects = np.sin(2 * np.pi * (day_indices + rng.uniform(0, 8, 60)[shop_ids]) / 8)
    logits = 2 * periodic_effects + rng.normal(0, 0.7, 60)[shop_ids]
    log = pl.DataFrame(
        {"t": START + day_indices * 86_400, "shop_id": shop_ids, "x": rng.random(30_000)}
    )
    data_path = write_table(log.with_columns(y=rng.random(30_000) < sigmoid(logits)), tmp_path)
    settings = TIME_SETTINGS | {"name": "cycle"}
    decision = run_quick_pipeline(data_path, tmp_path / "out", **settings)["promotion"]
    assert not decision["promoted"] and "once its history is 3 days old" in decision["reason"]
    run_results = run_quick_pipeline(data_path, tmp_path / "out", **settings, update_every="1d")
    assert run_results["promotion"]["promoted"]


def test_static_cross_is_selected_with_history_and_has_separate_gain(tmp_path):
    static_log = generate_click_log(len(LOG), strength=2).select("site", slot="ad", static_y="y")
    mixed_labels = pl.when(pl.int_range(pl.len()) % 2 == 0).then("y").otherwise("static_y")
    log = LOG.hstack(static_log).with_columns(y=mixed_labels).drop("static_y")
    run_results = run_timed_pipeline(log, tmp_path)
    kind_by_fields = {
        tuple(feature["fields"]): feature["kind"] for feature in run_results["features"]
    }
    assert kind_by_fields == {("site", "slot"): "id", ("ad",): "history"}
    logistic_results = run_results["models"]["logistic"]
    assert (
        0
        < logistic_results["crosses_gain_ci"][0]
        < logistic_results["crosses_gain"]
        < logistic_results["gain"] - 0.02
    )
    assert "History and single columns" in (tmp_path / "out" / "report.html").read_text()


def test_sparse_required_cross_is_encoded_as_history(tmp_path):
    log = generate_timed_log(3000).with_columns(
        visit_id=pl.int_range(pl.len()) // 2, new=pl.int_range(pl.len()) % 2 == 0
    )
    [cross] = run_timed_pipeline(log, tmp_path, require="visit_id*new")["crosses"]
    assert (cross["fields"], cross["kind"]) == (["new", "visit_id"], "history")


def test_finder_fit_transform_matches_spec_backfill():
    log = select_days(0, 40)
    X = log.drop("y")
    finder = CrossFinder(time="t", detector="screen", update_every="1d")
    assert finder.fit_transform(X, log["y"]).equals(finder.spec_.transform(log).drop("y"))
    assert finder.transform(select_days(40, 41).drop("y")).width > X.width


def test_finder_has_no_history_without_update_every():
    log = select_days(0, 40)
    finder = CrossFinder(time="t", detector="screen").fit(log.drop("y"), log["y"])
    assert finder.spec_.history is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "t", "update_every": "7min"}, "divides a day"),
        ({"time": "t", "update_every": "daily"}, "such as 1d"),
        ({"update_every": "1d"}, "need --time"),
        ({"time": "t", "update_every": "never", "encoding": "history"}, "other than never"),
    ],
)
def test_invalid_history_settings_raise(settings, message):
    with pytest.raises(FeaturelabError, match=message):
        Settings.build(data="a.csv", label="y", **settings)


@pytest.fixture
def run_refresh(run_directory, tmp_path, capsys):
    def refresh_with_parts(name, *parts, flags=()):
        """Refresh the spec with the data frames `parts`; return it, or stderr on failure."""
        data_directory, spec_directory = tmp_path / name, tmp_path / f"{name}.spec"
        for part_index, part in enumerate(parts):
            write_table(part, data_directory, f"{part_index}.parquet")
        path_flags = ["--data", str(data_directory), "--out", str(spec_directory)]
        exit_code = main(["refresh", str(run_directory), *path_flags, *flags])
        return capsys.readouterr().err if exit_code else CrossSpec.load(spec_directory)

    return refresh_with_parts


def test_refresh_rejects_label_rate_anomaly(run_refresh):
    negative_rows = select_days(38, 39).with_columns(y=0)
    assert "the label rate is 0.00%" in run_refresh("log", select_days(0, 38), negative_rows)


def test_refresh_rejects_row_count_anomaly_above_tolerance(run_refresh):
    rows = select_days(38, 39)
    assert "the row count is" in run_refresh("rejected", rows, rows.reverse(), rows)
    assert run_refresh("accepted", rows, rows, rows, flags=["--jump-tolerance", "9"]).cutoff


def test_refresh_rejects_missing_column(run_refresh):
    assert "no column 'ad'" in run_refresh(
        "log", select_days(0, 38), select_days(38, 39).drop("ad")
    )


def test_refresh_rejects_outlier_timestamp(run_refresh):
    error_message = run_refresh("log", select_days(38, 39), select_days(41, 42).head(1))
    assert "on 2024-04-16, the row count is 0" in error_message


def test_refresh_cutoff_ignores_incomplete_last_day(run_refresh):
    rows, next_day_rows = select_days(38, 39), select_days(39, 40).head(2)
    expected_cutoff = run_refresh("complete", rows).cutoff
    assert run_refresh("incomplete", rows, next_day_rows).cutoff == expected_cutoff


def test_label_time_gain_matches_equivalent_lag(tmp_path):
    log = select_days(0, 20)
    label_times = pl.when(pl.col("y") == 1).then(pl.col("t") + 86_400)
    label_time_results = run_timed_pipeline(
        log.with_columns(known_at=label_times), tmp_path / "label-time", label_time="known_at"
    )
    lag_gain = run_timed_pipeline(log, tmp_path / "lag", skip_hours=24)["mean"]["gain"]
    assert lag_gain > 0.05
    assert label_time_results["mean"]["gain"] == pytest.approx(lag_gain, abs=0.03)
    assert CrossSpec.load(tmp_path / "label-time" / "out").history.label_time == "known_at"


@pytest.fixture(scope="module")
def outage_results(tmp_path_factory):
    """Return the results of a run on days 0 to 39, where `price` is null on day 37."""
    log = select_days(0, 40).with_columns(price=pl.when(DAY_INDEX != 37).then("price"))
    directory = tmp_path_factory.mktemp("outage")
    return run_timed_pipeline(log, directory, name="outage", update_every="1d")


def test_anomaly_in_unused_column_allows_promotion(outage_results):
    decision = outage_results["promotion"]
    assert decision["promoted"] and decision["jumps"] == []


def test_history_spec_records_unseen_fractions_of_last_day(outage_results):
    spec = CrossSpec.load(outage_results["settings"]["out"])
    last_day_codes = spec.cross_columns(select_days(0, 40)).tail(len(select_days(39, 40)))
    expected_fractions = (last_day_codes == 0).mean().row(0, named=True)
    assert spec.unseen_shares["crosses"] == pytest.approx(expected_fractions, abs=1e-4)
