"""Test history features with row weights and delayed labels."""

import numpy as np
import polars as pl
import pytest
from specs import START, fit_history_spec, generate_timed_log, refresh_with_rows
from support import write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.spec.state.calendar import format_day

DAY = 86_400
LOG = generate_timed_log(400 * 16, days=16)
LABEL_DELAYS = pl.Series(np.random.default_rng(0).integers(1, 2 * DAY, len(LOG)))
DELAYED_LABEL_LOG = LOG.with_columns(
    known_at=pl.when(pl.col("y") == 1).then(pl.col("t") + LABEL_DELAYS)
)


def select_days(log, start_day, end_day):
    return log.filter(
        pl.col("t").is_between(START + start_day * DAY, START + end_day * DAY, "left")
    )


def compute_rate_buckets(spec, log, weights, positive_times):
    """Return the buckets of the `ad` rate feature for every 17th row, computed by brute force."""
    feature, buckets = spec.crosses[1], []
    ads, days = log["ad"].fill_null("").to_numpy(), log["t"].to_numpy() // DAY
    for ad, day in zip(ads[::17], days[::17], strict=True):
        row_sum, positive_sum, mature_sum = (
            weights[(ads == ad) & (day - 4 <= event_days) & (event_days < day)].sum()
            for event_days in (days, positive_times // DAY, days + spec.history.label_delay)
        )
        positive_rate = (positive_sum + 5.0 * 0.4) / (mature_sum + 5.0)
        buckets.append(
            2 + sum(bucket_edge < positive_rate for bucket_edge in feature.lookup.edges)
            if row_sum
            else 0
        )
    return buckets


@pytest.mark.parametrize("weight_scale", [1, 0.001])
def test_history_aggregates_sum_row_weights(tmp_path, weight_scale):
    weights = np.where(LOG["y"], 1, 2.5)
    log = LOG.with_columns(w=weights * weight_scale)
    spec = refresh_with_rows(fit_history_spec(tmp_path, log, weight="w"), select_days(log, 0, 10))
    spec.save(tmp_path / "spec")
    later_outputs = CrossSpec.load(tmp_path / "spec").cross_columns(select_days(log, 10, 16))
    actual_features = spec.cross_columns(log)
    positive_times = np.where(LOG["y"], LOG["t"], 0)
    assert actual_features[::17, 1].to_list() == compute_rate_buckets(
        spec, log, weights, positive_times
    )
    assert later_outputs.equals(actual_features.tail(len(later_outputs)))


def test_refresh_accepts_full_log_after_fit_on_weighted_sample(tmp_path):
    sampled_log = LOG.filter((pl.col("y") == 1) | (pl.int_range(pl.len()) % 4 == 0))
    sampled_log = sampled_log.with_columns(w=4 - 3 * pl.col("y"))
    spec = refresh_with_rows(
        fit_history_spec(tmp_path, sampled_log, weight="w"), select_days(sampled_log, 0, 10)
    )
    mean_buckets = [
        refresh_with_rows(spec, log).cross_columns(LOG.tail(400).drop("t", "y"))[:, 1].mean()
        for log in (sampled_log, LOG)
    ]
    assert mean_buckets[0] == pytest.approx(mean_buckets[1], abs=1)
    with pytest.raises(FeaturelabError, match="the label rate is"):
        spec.transform(sampled_log.drop("w"))


@pytest.fixture(scope="module")
def delayed_label_spec(tmp_path_factory):
    return fit_history_spec(
        tmp_path_factory.mktemp("spec"), DELAYED_LABEL_LOG, label_time="known_at"
    )


def get_snapshot(start_day, end_day, log=DELAYED_LABEL_LOG):
    """Return the rows of `log` in `[start_day, end_day)`, with the labels observed by `end_day`."""
    is_known = (pl.col("known_at") < START + end_day * DAY).fill_null(False)
    rows = select_days(log, start_day, end_day)
    return rows.with_columns(y=is_known.cast(int), known_at=pl.when(is_known).then("known_at"))


@pytest.fixture(scope="module")
def ten_day_spec(delayed_label_spec):
    return refresh_with_rows(delayed_label_spec, get_snapshot(0, 10))


def test_backfill_counts_positive_from_its_label_time(delayed_label_spec, ten_day_spec):
    actual_features = ten_day_spec.cross_columns(DELAYED_LABEL_LOG)
    assert delayed_label_spec.history.label_delay == 1
    positive_times = DELAYED_LABEL_LOG["known_at"].fill_null(0).to_numpy()
    expected_buckets = compute_rate_buckets(
        delayed_label_spec, DELAYED_LABEL_LOG, np.ones(len(LOG)), positive_times
    )
    assert actual_features[::17, 1].to_list() == expected_buckets


def test_daily_refresh_with_delayed_labels_matches_backfill(ten_day_spec, tmp_path):
    spec = ten_day_spec
    expected_rows = spec.transform(DELAYED_LABEL_LOG)
    for day in range(11, 16):
        refresh_with_rows(spec, get_snapshot(day - 4, day)).save(tmp_path / "spec")
        spec = CrossSpec.load(tmp_path / "spec")
        expected_served_rows = select_days(expected_rows, day, day + 1).drop("y")
        assert spec.transform(expected_served_rows.drop(spec.sizes)).equals(expected_served_rows)


def test_refresh_requires_log_to_cover_label_delay(ten_day_spec):
    with pytest.raises(FeaturelabError, match="labels arrive up to 48 hours after their rows"):
        refresh_with_rows(ten_day_spec, get_snapshot(10, 11))


def test_transform_requires_label_time_for_positives(ten_day_spec):
    with pytest.raises(FeaturelabError, match="the label time 'known_at' is missing"):
        ten_day_spec.transform(LOG)


def refresh_partitions(spec, log, directory, *flags):
    """Write `log` as daily partitions, run `featurelab refresh`, and return the refreshed spec."""
    for (day,), rows in log.group_by(pl.col("t") // DAY):
        write_table(rows, directory / "log" / f"dt={format_day(day)}", "part-0.parquet")
    spec.save(directory / "old")
    arguments = [directory / "old", "--data", directory / "log", "--out", directory / "new"]
    assert main(["refresh", *map(str, arguments), *flags]) == 0
    return CrossSpec.load(directory / "new")


def test_last_days_includes_rows_whose_label_exceeds_previous_max_delay(
    delayed_label_spec, tmp_path
):
    is_late = (pl.col("t") < START + 6 * DAY) & (pl.col("t") > START + 5 * DAY) & (pl.col("y") == 1)
    is_late &= pl.int_range(pl.len()) % 10 == 0
    log = DELAYED_LABEL_LOG.with_columns(
        known_at=pl.when(is_late).then(START + 14 * DAY + 60).otherwise("known_at")
    )
    spec = refresh_with_rows(delayed_label_spec, get_snapshot(0, 14, log))
    refreshed_spec = refresh_partitions(
        spec, get_snapshot(0, 15, log), tmp_path, "--last-days", "1"
    )
    expected_spec = refresh_with_rows(delayed_label_spec, get_snapshot(0, 15, log))
    assert refreshed_spec.history.max_label_delay > 8 * DAY > spec.history.max_label_delay
    assert refreshed_spec.digest == expected_spec.digest


@pytest.mark.parametrize("skipped_day", [8, 11], ids=["stored", "new"])
def test_skip_dates_excludes_rows_and_their_delayed_labels(ten_day_spec, tmp_path, skipped_day):
    skipped_date = format_day(START // DAY + skipped_day)
    spec = refresh_partitions(
        ten_day_spec, get_snapshot(0, 13), tmp_path, "--skip-dates", skipped_date
    )
    weights = (DELAYED_LABEL_LOG["t"].to_numpy() - START) // DAY != skipped_day
    positive_times = DELAYED_LABEL_LOG["known_at"].fill_null(0).to_numpy()
    expected_features = spec.backfill(DELAYED_LABEL_LOG)
    buckets = compute_rate_buckets(spec, DELAYED_LABEL_LOG, weights, positive_times)
    assert expected_features[list(spec.sizes)[1]][::17].to_list() == buckets
    for day in (13, 14):
        spec = refresh_with_rows(spec, get_snapshot(day - 4, day))
        expected_served_rows = select_days(expected_features, day, day + 1).drop("y")
        assert spec.transform(expected_served_rows.drop(spec.sizes)).equals(expected_served_rows)
