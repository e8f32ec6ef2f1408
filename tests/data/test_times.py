import datetime as dt
import json
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import generate_click_log, prepare_table, write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.data.targets import Targets
from featurelab.data.times import DIGIT_FORMATS, TEXT_FORMATS, fit_day_field, read_times
from featurelab.evaluation.gains import estimate_gain
from featurelab.settings import Settings
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.feature import Feature
from featurelab.spec.ops import BucketizeTime
from featurelab.spec.time_formats import UNITS, TimeFormat
from featurelab.spec.time_zones import compute_local_days

PACIFIC_ZONE = "America/Los_Angeles"
INSTANT = dt.datetime(2024, 3, 25, 18, tzinfo=dt.UTC).timestamp()


def parse_times(*texts, time_format=None, zone="UTC"):
    return read_times(pl.Series(texts), "t", time_format, zone).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-25 18:00:00 UTC",
        "2024-03-25 18:00:00.000000 UTC",
        "2024-03-25t18:00z",
        "2024-03-25 18:00:00+00",
        "2024-03-25 18:00:00,000 GMT",
        "2024-03-25 23:30:00 +05:30",
        "2024-03-25 23:30:00 UTC+5:30",
        "2024-03-25 11:00:00 -0700 PDT",
        "2024-03-25T11:00:00-07:00[America/Los_Angeles]",
        "2024-03-25-18",
        "2024/3/25 6:00 PM",
        "20240325T180000Z",
        "3/25/2024 6:00:00 PM",
        "3/25/2024, 6:00:00\u202fpm",
        "25.03.2024 18:00",
        "25 March 2024 18:00",
        "25-MAR-2024 18:00:00",
        "25MAR2024:18:00:00",
        "March 25, 2024 at 6 p.m.",
        "25/Mar/2024:11:00:00 -0700",
        "Mon, 25 Mar 2024 18:00:00 GMT",
        "Mon Mar 25 18:00:00 UTC 2024",
        "Mon Mar 25 2024 19:00:00 GMT+0100 (Central European Standard Time)",
        "24032518",
        "1711389600",
        "1711389600000",
        "1.7113896e+18",
        "45376.75",
    ],
)
def test_read_times_parses_every_format_of_an_instant(text):
    assert parse_times(text) == [INSTANT]


def test_read_times_accepts_mixed_formats_and_units():
    time_strings = "1711389600", "1711389600000", "1711389600000000", "2024-03-25 18:00"
    assert parse_times(*time_strings[:3]) + parse_times(*time_strings) == [INSTANT] * 7


def test_read_times_parses_fractional_seconds_and_12_am():
    assert parse_times("2024-03-25 18:00:00.25", "2024-03-25 12:00 AM") == [
        INSTANT + 0.25,
        INSTANT - 64800,
    ]


def test_read_times_interprets_naive_times_in_the_time_zone():
    local_texts = [
        "2024-03-25 11:00",
        "2024-03-25 11:00 PDT",
        "2024-03-25 11:00 America/Los_Angeles",
    ]
    assert parse_times(*local_texts, "2024-03-25 18:00 UTC", zone=PACIFIC_ZONE) == [INSTANT] * 4
    assert parse_times("45376.75", zone="UTC-05:30") == [INSTANT + 19800]


@pytest.mark.parametrize(
    ("texts", "expected_message", "time_format", "expected_seconds"),
    [
        (["03/04/2024"], "matches %d/%m/%Y and %m/%d/%Y", "%m/%d/%Y", 19786 * 86400),
        (["03/04/24 6 PM"], "ambiguous", "%D %I %p", 19786.75 * 86400),
        (["19786", "19790"], "specify the unit", "days", 19786 * 86400),
        (["0", "86399"], "specify the unit", "seconds", 0),
        (["5000", "2600000000000"], "specify the unit", "microseconds", 0.005),
        (["2024年3月4日"], "cannot read", "%Y年%m月%d日", 19786 * 86400),
    ],
)
def test_read_times_requires_time_format_for_ambiguous_or_unknown_format(
    texts, expected_message, time_format, expected_seconds
):
    with pytest.raises(FeaturelabError, match=expected_message):
        parse_times(*texts)
    assert parse_times(*texts, time_format=time_format)[0] == expected_seconds


@pytest.mark.parametrize(
    ("text", "time_format", "expected_message"),
    [
        ("2024-03-25 11:00 PDT", None, "needs a --time-zone"),
        ("2024-02-30", None, "cannot read '2024-02-30'"),
        ("2024-03-25 25:00", None, "cannot read"),
        ("9999-12-31", None, "cannot read"),
        ("2024133100", "%Y%m%d%H", "cannot read"),
        ("2024-03-25", "%Y-%Q", "unsupported directive '%Q'"),
        ("2024-03-25", "yyyy-MM-dd", "must be a strftime format"),
    ],
)
def test_read_times_rejects_invalid_time_or_format(text, time_format, expected_message):
    with pytest.raises(FeaturelabError, match=expected_message):
        parse_times(text, time_format=time_format)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "America", "../zone", "", "+25:00", "localtime"])
def test_settings_reject_unknown_time_zone(zone):
    with pytest.raises(FeaturelabError, match="is not a valid time zone"):
        Settings.build(data="X", label="y", time_zone=zone)


@given(
    st.lists(st.integers(10**9, 2 * 10**9), min_size=1, max_size=8),
    st.sampled_from(
        ["UTC", PACIFIC_ZONE, "America/Sao_Paulo", "Asia/Kathmandu", "Australia/Lord_Howe"]
    ),
)
def test_day_field_is_independent_of_time_representation(instants, zone):
    local_times = [dt.datetime.fromtimestamp(timestamp, ZoneInfo(zone)) for timestamp in instants]
    dates = pl.Series([local_time.date() for local_time in local_times])
    epoch_seconds = np.array(instants, float)
    assert compute_local_days(epoch_seconds, zone).tolist() == dates.to_physical().to_list()
    settings = Settings.build(data="X", label="y", time_zone=zone)
    field = fit_day_field(
        "t", pl.Series([f"{timestamp}000" for timestamp in instants]), epoch_seconds, settings
    )
    for time_values in (
        instants,
        local_times,
        [local_time.replace(tzinfo=None) for local_time in local_times],
        dates,
    ):
        assert (
            encode_values(field, pl.Series(time_values)).to_list()
            == (dates.rank("dense") + 1).to_list()
        )


FORMATS = [*TEXT_FORMATS, *DIGIT_FORMATS, "%F", "%FT%T%z", "%F %I:%M %p"]


@st.composite
def draw_mutated_time(draw):
    """Draw `(text, format_name)`: a formatted time with at most one character edited."""
    drawn_time = draw(
        st.datetimes(dt.datetime(1960, 1, 1), dt.datetime(2110, 1, 1), timezones=st.just(dt.UTC))
    )
    format_name = draw(st.sampled_from(FORMATS))
    time_text = drawn_time.strftime(format_name) + draw(
        st.sampled_from(["", " 23:59:60", "T1-0930", " 12 am pst"])
    )
    edit_index = draw(st.integers(0, len(time_text)))
    inserted_text = draw(st.text("0139 -+:.eZ\n٣", max_size=1))
    return time_text[:edit_index] + inserted_text + time_text[
        edit_index + draw(st.integers(0, 1)) :
    ], format_name


@given(
    draw_mutated_time()
    | st.tuples(
        st.text() | st.floats().map(str) | st.integers().map(str),
        st.none() | st.sampled_from(list(UNITS)) | st.text("%YmdHMSbzf.-([\\ "),
    )
)
def test_polars_and_row_backends_agree_on_arbitrary_time_text(text_and_format):
    time_text, format_name = text_and_format
    for time_format in (None, format_name):
        try:
            assert np.isfinite(
                parse_times(time_text, time_format=time_format, zone=PACIFIC_ZONE)
            ).all()
        except FeaturelabError as error:
            assert "\n" not in str(error)
    epoch_days = np.arange(0, 47_000, 7)
    bin_edges = tuple((epoch_days * 86400.0 + 30000).tolist())
    try:
        field = BucketizeTime.from_days(
            "t", TimeFormat(format_name, ("PST",)), bin_edges, tuple(epoch_days.tolist())
        )
    except ValueError as error:  # no backend gets an invalid format
        assert "--time-format" in str(error)
        return

    def try_encode(encode):
        try:
            return encode()
        except FeaturelabError:
            return "rejected"

    row_result = try_encode(
        lambda: CrossSpec([Feature("day", field)], {}).transform_row({"t": time_text})["day"]
    )
    assert try_encode(lambda: encode_values(field, pl.Series([time_text])).item()) == row_result


def generate_hourly_log(format_time):
    """Return a log with 4 rows per hour for 9 days in the Pacific time zone.

    The time column `t` is formatted with `format_time`.
    """
    start_time = dt.datetime(2024, 3, 1, tzinfo=ZoneInfo(PACIFIC_ZONE))
    formatted_times = [
        format_time(start_time + dt.timedelta(hours=row_index // 4))
        for row_index in range(4 * 24 * 9)
    ]
    return generate_click_log(len(formatted_times)).with_columns(t=pl.Series(formatted_times))


def count_rows_by_day(dataset):
    event_times = pl.concat([dataset.read_raw_rows(split, ["t"]) for split in dataset.row_counts])[
        "t"
    ]
    return dict(event_times.str.slice(8, 2).cast(int).value_counts().rows())


@pytest.mark.parametrize("format_time", [dt.datetime.isoformat, lambda time: time])
def test_skip_dates_uses_the_time_zone_and_warns_on_date_mismatch(tmp_path, caplog, format_time):
    settings = {"time": "t", "skip_dates": "2024-03-04", "last_days": 7}
    pacific_dataset = prepare_table(
        generate_hourly_log(format_time), tmp_path / "pacific", time_zone=PACIFIC_ZONE, **settings
    )
    assert count_rows_by_day(pacific_dataset) == dict.fromkeys([3, 5, 6, 7, 8, 9], 96)
    assert "--skip-dates" not in caplog.text
    assert (
        count_rows_by_day(
            prepare_table(generate_hourly_log(format_time), tmp_path / "utc", **settings)
        )[4]
        == 32
    )
    assert "keeps 32 rows written with those dates" in caplog.text


def test_last_days_accepts_excel_serial_dates(tmp_path):
    table = generate_hourly_log(lambda time: 45351 + time.day + time.hour / 24)
    assert sum(prepare_table(table, tmp_path, time="t", last_days=7).row_counts.values()) == 7 * 96


def test_day_field_format_is_inferred_from_all_splits(tmp_path):
    dates = pl.Series([f"03/{1 + row_index % 14:02}/2024" for row_index in range(700)])
    dataset = prepare_table(generate_click_log(700).with_columns(t=dates), tmp_path, time="t")
    assert dataset.fields[-1].parser.format == "%m/%d/%Y"


@pytest.mark.parametrize("zone", ["UTC", PACIFIC_ZONE])
def test_compare_resamples_the_days_of_the_time_zone(tmp_path, capsys, zone):
    rows = generate_hourly_log(lambda time: time).with_columns(label="y")
    old_scores, new_scores = rows["price"].to_numpy(), rows["price"].abs().to_numpy()
    files = [
        str(write_table(rows.with_columns(score=scores), tmp_path, file_name))
        for file_name, scores in (("a.csv", old_scores), ("b.csv", new_scores))
    ]
    assert main(["compare", *files, "--time", "t", "--time-zone", zone, "--json"]) == 0
    local_days = rows["t"].dt.convert_time_zone(zone).dt.day().to_numpy()
    gain = estimate_gain(
        Targets(rows["y"].to_numpy(), np.ones(len(rows)), local_days),
        [([old_scores], [new_scores])],
    )
    assert json.loads(capsys.readouterr().out)["gain_ci"] == pytest.approx([gain.low, gain.high])


@pytest.mark.parametrize("time", [dt.date(2024, 3, 1), 1_711_389_600, 20 * 86_400_000])
def test_day_field_of_relative_seconds_rejects_other_units(time):
    relative_seconds, settings = np.arange(30) * 86_400.0, Settings.build(data="X", label="y")
    field = fit_day_field(
        "t", pl.Series(relative_seconds.astype(int)).cast(str), relative_seconds, settings
    )
    assert encode_values(field, pl.Series([86_400, 400 * 86_400])).to_list() == [3, 32]
    with pytest.raises(FeaturelabError, match="cannot read"):
        encode_values(field, pl.Series([time]))


def test_time_column_of_years_is_rejected_unless_its_unit_is_specified(tmp_path):
    table = generate_click_log(1000).with_columns(year=2010 + pl.int_range(1000) // 100)
    with pytest.raises(FeaturelabError, match="'year' contains years, from 2010 to 2019"):
        prepare_table(table, tmp_path / "inferred", time="year")
    dataset = prepare_table(table, tmp_path / "days", time="year", time_format="days")
    assert table["year"][dataset.read_row_indices("test")].min() >= 2018
