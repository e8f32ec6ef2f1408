"""Test leak detection for timestamps later than the event time, and for delayed labels."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from support import generate_click_log, prepare_table, write_table

from featurelab import FeaturelabError
from featurelab.data.history_log import create_calendar, read_label_times
from featurelab.pipeline.context import Run
from featurelab.pipeline.prepare import prepare_dataset
from featurelab.settings import Settings

START_SECONDS, SECONDS_PER_DAY = 1_709_251_200, 86_400
ROW_COUNT = 2000
RNG = np.random.default_rng(0)
EVENT_SECONDS = pl.Series(
    START_SECONDS + np.sort(RNG.integers(20 * SECONDS_PER_DAY, size=ROW_COUNT))
)
LOG = generate_click_log(ROW_COUNT).with_columns(at=EVENT_SECONDS)


def format_time_columns(seconds):
    """Return `seconds` in each time format, keyed by column names that do not imply a time."""
    datetimes = pl.from_epoch(seconds)
    return {
        "typed": datetimes,
        "zoned": datetimes.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        "calendar": datetimes.dt.date(),
        "s": seconds,
        "ms": seconds * 10**3,
        "us": seconds * 10**6,
        "ns": seconds * 10**9,
        "fractional": seconds + 0.25,
        "zero_filled": seconds.fill_null(0),
        "iso": datetimes.dt.strftime("%FT%TZ").fill_null("never"),
        "far_future": datetimes.dt.strftime("%F").fill_null("9999-12-31"),
        "abbreviated": datetimes.dt.strftime("%F %T CET"),
        "iana": datetimes.dt.strftime("%m/%d/%Y %I:%M %p Asia/Tokyo"),
        "american": datetimes.dt.strftime("%m/%d/%y"),
        "oracle": datetimes.dt.strftime("%d-%b-%y"),
        "packed": datetimes.dt.strftime("%Y%m%d").cast(int),
        "packed_hours": datetimes.dt.strftime("%y%m%d%H").cast(int),
        "packed_full": datetimes.dt.strftime("%Y%m%d%H%M%S").cast(int),
        "excel_date": seconds / SECONDS_PER_DAY + 25_569,
    }


def sample_times(start_seconds, end_seconds):
    """Return uniform random times in [`start_seconds`, `end_seconds`), of which 30% are null."""
    epoch_seconds = pl.Series(RNG.integers(start_seconds, end_seconds, size=ROW_COUNT))
    return epoch_seconds.set(pl.Series(RNG.random(ROW_COUNT) < 0.3), None)


def test_later_times_are_excluded_in_every_format(tmp_path):
    time_columns = format_time_columns(
        sample_times(START_SECONDS, START_SECONDS + 25 * SECONDS_PER_DAY)
    )
    time_columns["listed"] = pl.Series(
        [
            [event_time - SECONDS_PER_DAY, event_time + SECONDS_PER_DAY]
            for event_time in EVENT_SECONDS
        ]
    )
    time_columns["rare"] = (EVENT_SECONDS + 60).set(pl.Series(np.arange(ROW_COUNT) % 200 > 0), None)
    table = LOG.with_columns(**time_columns)
    dataset = prepare_table(table, tmp_path, time="at", numeric="s", categorical="packed")
    assert set(dataset.exclusion_reasons) == set(time_columns)
    assert all("later than 'at'" in reason for reason in dataset.exclusion_reasons.values())
    assert dataset.feature_names == prepare_table(LOG, tmp_path / "clean", time="at").feature_names


def test_earlier_times_ids_and_quantities_are_retained(tmp_path):
    time_columns = format_time_columns(
        sample_times(START_SECONDS - 300 * SECONDS_PER_DAY, START_SECONDS)
    ) | {
        "int32": RNG.integers(2**31, size=ROW_COUNT),
        "ten_digits": RNG.integers(10**9, 2 * 10**9, size=ROW_COUNT),
        "phone": RNG.integers(2 * 10**9, 10**10, size=ROW_COUNT),
        "sequence": START_SECONDS + 30 * SECONDS_PER_DAY + np.arange(ROW_COUNT),
        "post_id": (START_SECONDS + RNG.integers(40 * SECONDS_PER_DAY, size=ROW_COUNT)) * 10**9,
        "file_bytes": RNG.lognormal(21, 0.3, ROW_COUNT).round(),
        "salary": RNG.integers(45_000, 46_000, size=ROW_COUNT),
        "watch_time": RNG.exponential(50_000, ROW_COUNT).round(),
        "product_code": RNG.choice([250101, 250102, 250201], ROW_COUNT),
        "eight_digits": RNG.integers(20_240_000, 20_250_000, size=ROW_COUNT),
        "version": RNG.choice(["1.2.25", "1.3.26", "2.1.30"], ROW_COUNT),
    }
    assert (
        prepare_table(LOG.with_columns(**time_columns), tmp_path, time="at").exclusion_reasons == {}
    )


def test_allow_leaks_retains_later_time(tmp_path):
    table = LOG.with_columns(
        expires_at=sample_times(START_SECONDS, START_SECONDS + 90 * SECONDS_PER_DAY)
    )
    dataset = prepare_table(table, tmp_path, time="at", allow_leaks="expires_at")
    assert {"expires_at", "expires_at_hour"} <= set(dataset.feature_names)


def test_later_time_is_excluded_with_inferred_event_time(tmp_path):
    table = LOG.with_columns(
        last_click=sample_times(START_SECONDS, START_SECONDS + 25 * SECONDS_PER_DAY)
    )
    assert list(prepare_table(table, tmp_path).exclusion_reasons) == ["last_click"]


def test_zone_abbreviation_gives_the_offset(tmp_path):
    table = LOG.with_columns(
        later=pl.from_epoch(EVENT_SECONDS - 5 * 3600 + 60).dt.strftime("%F %T EST"),
        earlier=pl.from_epoch(EVENT_SECONDS + 3600 - 60).dt.strftime("%F %T CET"),
    )
    assert list(prepare_table(table, tmp_path, time="at").exclusion_reasons) == ["later"]


@pytest.mark.parametrize("settings", [{}, {"time": "at"}])
def test_times_are_compared_with_an_event_date(tmp_path, settings):
    is_missing = pl.Series(np.arange(ROW_COUNT) % 5 == 0)
    event_times = pl.from_epoch(EVENT_SECONDS)
    sparse_times = event_times.set(is_missing, None)
    table = LOG.with_columns(
        at=event_times.dt.date(),
        next_day=(sparse_times + dt.timedelta(1)).dt.date(),
        same_day=sparse_times.dt.date(),
        session_start=sparse_times,
    )
    exclusion_reasons = prepare_table(table, tmp_path, **settings).exclusion_reasons
    assert list(exclusion_reasons) == ["next_day", "session_start"]
    assert "later than 'at'" in exclusion_reasons["next_day"]
    assert "on the same day as 'at'" in exclusion_reasons["session_start"]


def test_later_time_is_excluded_in_relative_seconds(tmp_path):
    table = LOG.with_columns(
        at=EVENT_SECONDS - START_SECONDS,
        closed=EVENT_SECONDS - START_SECONDS + 600,
        last_click_time=sample_times(1, 20 * SECONDS_PER_DAY),
        watch_time=RNG.exponential(50_000, ROW_COUNT).round(),
    )
    assert set(prepare_table(table, tmp_path, time="at").exclusion_reasons) == {
        "closed",
        "last_click_time",
    }


def prepare_run(table, directory, **settings):
    settings = Settings.build(data=write_table(table, directory), label="y", time="at", **settings)
    return prepare_dataset(Run(settings, directory))


CONVERSION_SECONDS = LOG.select(
    pl.when(pl.col("y") == 1).then(pl.col("at") + 3 * SECONDS_PER_DAY)
).to_series()


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (pl.from_epoch(CONVERSION_SECONDS), {}),
        (pl.from_epoch(CONVERSION_SECONDS), {"drop": "converted", "skip_hours": 24}),
        (
            pl.from_epoch(CONVERSION_SECONDS).fill_null(dt.datetime(1970, 1, 1)),
            {"drop": "converted"},
        ),
        (pl.from_epoch(CONVERSION_SECONDS + 3600).dt.strftime("%F %T CET"), {"drop": "converted"}),
        (CONVERSION_SECONDS.fill_null(0) * 1000, {"columns": "site,ad"}),
    ],
)
def test_delayed_labels_require_label_time(tmp_path, values, settings):
    with pytest.raises(FeaturelabError, match=r"--label-time converted.*--skip-hours 72"):
        prepare_run(LOG.with_columns(converted=values), tmp_path, **settings)


@pytest.mark.parametrize(
    "settings", [{"label_time": "converted"}, {"skip_hours": 72}, {"update_every": "never"}]
)
def test_delayed_labels_pass_if_history_cannot_leak(tmp_path, settings):
    dataset = prepare_run(LOG.with_columns(converted=CONVERSION_SECONDS), tmp_path, **settings)
    assert not [
        feature_name for feature_name in dataset.feature_names if "converted" in feature_name
    ]


@pytest.mark.parametrize("placeholder", ["0", "-1", "9999-12-31", "2099-12-31", "never"])
def test_label_time_placeholder_is_missing(tmp_path, placeholder):
    table = LOG.with_columns(converted=CONVERSION_SECONDS.cast(str).fill_null(placeholder))
    settings = {"time": "at", "label_time": "converted"}
    dataset = prepare_table(table, tmp_path, **settings)
    calendar = create_calendar(dataset, Settings.build(data="X", label="y", **settings))
    np.testing.assert_array_equal(
        read_label_times(dataset, calendar), CONVERSION_SECONDS.to_numpy()
    )


def test_label_date_is_available_at_end_of_day(tmp_path):
    with pytest.raises(FeaturelabError, match="--skip-hours 96"):
        prepare_run(
            LOG.with_columns(converted=pl.from_epoch(CONVERSION_SECONDS).dt.date()), tmp_path
        )


def test_later_time_in_both_classes_is_not_a_label_time(tmp_path):
    dataset = prepare_run(LOG.with_columns(loaded_at=EVENT_SECONDS + SECONDS_PER_DAY), tmp_path)
    assert list(dataset.exclusion_reasons) == ["loaded_at"]
