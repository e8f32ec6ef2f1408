"""Test that custom `Aggregation` subclasses need no changes to the state, refresh or backfill."""

from typing import Literal

import numpy as np
import polars as pl
import pytest
from pydantic import TypeAdapter, ValidationError
from specs import START, fit_aggregation_spec, generate_timed_log, refresh_with_rows
from support import write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.spec.state import backfill
from featurelab.spec.state.aggregations import Aggregation, AnyAggregation, Count, Rate, Recency

DAY = 86_400
LOG = generate_timed_log().with_columns(price=pl.when(pl.int_range(pl.len()) % 3 > 0).then("price"))


class Maximum(Aggregation):
    name: Literal["maximum"] = "maximum"
    column: str

    @property
    def input_columns(self):
        return (self.column,)

    @property
    def empty_state(self):
        return {f"maximum:{self.column}": np.float64(-np.inf)}

    def aggregate_period(self, entries):
        return dict.fromkeys(self.empty_state, np.fmax(entries.read_numbers(self.column), -np.inf))

    def merge_states(self, left, right):
        return {
            column_name: np.maximum(left[column_name], right[column_name]) for column_name in left
        }

    def compute_window(self, windows):
        return windows.merge_periods(self)[f"maximum:{self.column}"]

    def compute_history_mask(self, windows):
        return self.compute_window(windows) > -np.inf


class LastPrice(Aggregation):
    """An aggregation that returns the latest price, using two state columns that merge jointly.

    If two rows have the same timestamp, the larger price is selected.
    """

    name: Literal["last_price"] = "last_price"

    @property
    def input_columns(self):
        return ("price",)

    @property
    def empty_state(self):
        return {"last_time": np.int64(0), "last_price": np.float64(0)}

    def aggregate_period(self, entries):
        prices = entries.read_numbers("price")
        times = np.where(np.isnan(prices), 0, entries.log.times[entries.indices])
        return {"last_time": times, "last_price": np.nan_to_num(prices)}

    def merge_states(self, left, right):
        is_tie = left["last_time"] == right["last_time"]
        is_left = left["last_time"] > right["last_time"]
        is_left |= is_tie & (left["last_price"] > right["last_price"])
        return {
            column_name: np.where(is_left, left[column_name], right[column_name])
            for column_name in left
        }

    def compute_window(self, windows):
        return windows.merge_periods(self)["last_price"]

    def compute_history_mask(self, windows):
        return windows.merge_periods(self)["last_time"] > 0


def select_days(start_day, end_day, log=LOG):
    return log.filter(
        pl.col("t").is_between(START + start_day * DAY, START + end_day * DAY, "left")
    )


def create_spec(directory, period):
    """Return a spec of two features keyed by `ad` that aggregate `price`, a non-key column."""
    aggregations = [
        Maximum(horizon=3 * DAY // period, column="price"),
        LastPrice(horizon=2 * DAY // period),
    ]
    return fit_aggregation_spec(
        directory, LOG, [((0,), aggregation) for aggregation in aggregations], period
    )


def compute_reference_buckets(feature, period, log):
    """Return the bucket of `feature` for every 7th row of `log`, computed by brute force."""
    ads, times = log["ad"].fill_null("").to_numpy(), log["t"].to_numpy()
    prices, periods, buckets = log["price"].to_numpy(), times // period, []
    for ad, row_period in zip(ads[::7], periods[::7], strict=True):
        is_in_window = (row_period - feature.aggregation.horizon <= periods) & (
            periods < row_period
        )
        window_mask = is_in_window & (ads == ad) & ~np.isnan(prices)
        if not window_mask.any():
            buckets.append(0)
            continue
        aggregate_value = prices[window_mask].max()
        if isinstance(feature.aggregation, LastPrice):
            aggregate_value = max(zip(times[window_mask], prices[window_mask], strict=True))[1]
        buckets.append(
            2 + sum(bucket_edge < aggregate_value for bucket_edge in feature.lookup.edges)
        )
    return buckets


@pytest.mark.parametrize("period", [DAY, 3600])
def test_non_additive_refresh_equals_backfill_and_definition(tmp_path, monkeypatch, period):
    monkeypatch.setattr(backfill, "SHARD_ROWS", 1000)
    spec = stateless_spec = create_spec(tmp_path, period)
    expected_features = stateless_spec.backfill(LOG)
    for feature in stateless_spec.crosses[1:]:
        assert expected_features[feature.name].n_unique() > 10
        assert expected_features[feature.name][::7].to_list() == compute_reference_buckets(
            feature, period, LOG
        )

    with pytest.raises(FeaturelabError, match="has no column 'price'"):
        stateless_spec.backfill(LOG.drop("price"))

    for end_day in (4, 6.5, 7, 11):  # one refresh ends within a day
        start_day = (spec.history.latest_time + 1 - START) / DAY
        refresh_with_rows(spec, select_days(start_day, end_day)).save(tmp_path / "spec")
        spec = CrossSpec.load(tmp_path / "spec")
        assert spec.digest == refresh_with_rows(stateless_spec, select_days(0, end_day)).digest
        periods = spec.history.calendar.get_periods(LOG["t"].to_numpy())
        expected_served_rows = expected_features.filter(periods == spec.history.period).drop(
            "t", "y", "price"
        )
        assert len(expected_served_rows) and spec.transform(
            expected_served_rows.drop(spec.sizes)
        ).equals(expected_served_rows)
        assert spec.backfill(select_days(end_day, 12)).equals(
            select_days(end_day, 12, expected_features)
        )
    (aggregate_table,) = spec.history.period_aggregates.values()
    assert (
        aggregate_table["period"].min() == 5 * DAY // period
    )  # three days of horizon, three of retention


def test_refresh_command_lowers_maximum_after_value_correction(tmp_path):
    stateless_spec = create_spec(tmp_path, DAY)
    inflated_rows = pl.concat(
        [select_days(0, 9), select_days(9, 10).with_columns(pl.col("price") + 9)]
    )
    (spec := refresh_with_rows(stateless_spec, inflated_rows)).save(tmp_path / "old")
    log_path = write_table(select_days(8, 10), tmp_path / "log", "part-0.parquet")
    arguments = ["refresh", tmp_path / "old", "--data", log_path, "--out", tmp_path / "new"]
    assert main(list(map(str, arguments))) == 0
    expected_spec = refresh_with_rows(stateless_spec, select_days(0, 10))
    assert CrossSpec.load(tmp_path / "new").digest == expected_spec.digest != spec.digest


@pytest.mark.parametrize(
    "aggregation",
    [Count(horizon=3), Recency(horizon=2), Rate(horizon=4, prior_rate=0.25, prior_rows=5.0)],
)
def test_aggregation_field_round_trips_through_json(aggregation):
    type_adapter = TypeAdapter(AnyAggregation)
    assert (
        type_adapter.validate_json(type_adapter.dump_json(aggregation), strict=True) == aggregation
    )


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "median", "horizon": 1},
        {"name": "count", "horizon": 0},
        {"name": "count", "horizon": 1, "prior_rows": 1.0},
        {"name": "rate", "horizon": 1, "prior_rate": 0.5, "prior_rows": 0.0},
        ["count"],
    ],
)
def test_aggregation_validation_rejects_invalid_entry(entry):
    with pytest.raises(ValidationError):
        TypeAdapter(AnyAggregation).validate_python(entry)
