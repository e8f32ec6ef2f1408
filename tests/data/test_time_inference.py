"""Test the inference of the event time that splits the rows when --time is not set."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from support import generate_click_log, prepare_table, run_quick_pipeline, write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.settings import Settings

START_SECONDS = 1_709_251_200  # 1 March 2024
ROW_COUNT = 1500
RNG = np.random.default_rng(0)
EVENT_SECONDS = pl.Series(
    START_SECONDS + RNG.integers(20 * 86_400, size=ROW_COUNT)
)  # not in time order
EVENT_TIMES = pl.from_epoch(EVENT_SECONDS)
SIGNUP_TIMES = pl.from_epoch(EVENT_SECONDS - RNG.integers(10**8, size=ROW_COUNT))
LOG = generate_click_log(ROW_COUNT)


def is_split_by_time(dataset, seconds=EVENT_SECONDS):
    train_times, valid_times, test_times = (
        seconds[dataset.read_row_indices(split)] for split in ("train", "valid", "test")
    )
    return train_times.max() <= valid_times.min() and valid_times.max() <= test_times.min()


def write_partitions(table, directory, pattern="dt={}/part.parquet"):
    """Write one file per date under `directory`, and return the rows' times in read order."""
    for (date,), rows in table.with_columns(_date=EVENT_TIMES.dt.date()).group_by("_date"):
        path = directory / pattern.format(date)
        write_table(rows.drop("_date"), path.parent, path.name)
    return EVENT_SECONDS[np.argsort(EVENT_SECONDS // 86_400, kind="stable")]


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("x", EVENT_TIMES, {}),
        ("x", EVENT_TIMES.dt.date(), {}),
        ("x", EVENT_TIMES.dt.strftime("%m/%d/%y %H:%M"), {}),
        ("x", EVENT_TIMES.dt.strftime("%Y%m%d").cast(int), {}),
        ("hour", EVENT_TIMES.dt.strftime("%y%m%d%H"), {"categorical": "hour"}),
        ("date_id", EVENT_TIMES.dt.strftime("%Y%m%d").cast(int), {"categorical": "date_id"}),
        ("x", pl.from_epoch(EVENT_SECONDS + 3600).dt.strftime("%F %T CET"), {}),
        ("x", pl.from_epoch(EVENT_SECONDS - 5 * 3600).dt.strftime("%a %b %d %T EST %Y"), {}),
        ("ts", EVENT_SECONDS, {}),
        ("x", EVENT_SECONDS * 1000, {}),
        ("at", EVENT_TIMES, {"drop": "at"}),
        ("at", EVENT_TIMES, {"columns": "site,ad"}),
        ("at", EVENT_TIMES, {"group": "user"}),
    ],
)
def test_latest_rows_are_held_out(tmp_path, name, values, settings):
    dataset = prepare_table(LOG.with_columns(values.alias(name)), tmp_path, **settings)
    assert is_split_by_time(dataset)
    assert f"latest rows by {name!r}" in dataset.notes[0]
    expected_days = EVENT_SECONDS[dataset.read_row_indices("test")] // 86_400
    assert dataset.load_split("test").days.tolist() == expected_days.to_list()
    assert dataset.source["time"] is None


def test_daily_effects_give_no_gain_and_the_spec_needs_no_time(tmp_path):
    rng = np.random.default_rng(1)
    day_indices, site_ids, ad_ids = (
        rng.integers(cardinality, size=6000) for cardinality in (7, 4, 4)
    )
    logits = rng.normal(0, 1.5, (7, 4, 4))[day_indices, site_ids, ad_ids]
    table = pl.DataFrame(
        {"site_id": site_ids, "ad_id": ad_ids, "ts": START_SECONDS + day_indices * 86_400}
    )
    data_path = write_table(table.with_columns(y=rng.logistic(size=6000) < logits), tmp_path)
    run_options = {"detector": "screen", "source_model": None, "instances": None, "drop": "ts"}
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", require="site_id*ad_id", **run_options
    )
    assert run_results["models"]["logistic"]["gain"] < 0.03
    assert [day_gain["value"] for day_gain in run_results["gain_by_day"]] == ["2024-03-07"]
    assert run_results["history"] is None
    assert CrossSpec.load(tmp_path / "out").columns == ["site_id", "ad_id"]


def test_split_random_ignores_times(tmp_path):
    dated_dataset = prepare_table(
        LOG.with_columns(at=EVENT_TIMES, signup=SIGNUP_TIMES), tmp_path / "dated", split="random"
    )
    assert (
        dated_dataset.read_row_indices("test")
        == prepare_table(LOG, tmp_path).read_row_indices("test")
    ).all()
    assert dated_dataset.load_split("test").days is None


def test_ids_quantities_and_birth_dates_are_not_event_times(tmp_path):
    table = LOG.with_columns(
        account=1_700_000_000 + np.arange(ROW_COUNT),
        order_id=EVENT_SECONDS,
        size=RNG.integers(10**9, 2 * 10**9, size=ROW_COUNT),
        watch_time=RNG.integers(90_000, size=ROW_COUNT),
        postcode=RNG.integers(45_000, 45_300, size=ROW_COUNT),
        birth_date=SIGNUP_TIMES.dt.date(),
        export_date=dt.date(2024, 4, 1),
        cancelled_at=EVENT_TIMES.set(pl.Series(RNG.random(ROW_COUNT) < 0.8), None),
    )
    assert prepare_table(table, tmp_path).load_split("test").days is None


@pytest.mark.parametrize("settings", [{}, {"drop": "at"}])
def test_several_candidates_raise(tmp_path, settings):
    with pytest.raises(FeaturelabError, match=r"any of .*'signup'.* --time .*--split random"):
        prepare_table(LOG.with_columns(at=EVENT_TIMES, signup=SIGNUP_TIMES), tmp_path, **settings)


def test_redundant_and_dropped_candidates_do_not_raise(tmp_path):
    local_date = (EVENT_TIMES + dt.timedelta(hours=8)).dt.date()
    table = LOG.with_columns(date=local_date, at=EVENT_TIMES, ts=EVENT_SECONDS, signup=SIGNUP_TIMES)
    assert is_split_by_time(prepare_table(table, tmp_path, drop="signup"))


def test_ambiguous_date_format_requires_time_format(tmp_path):
    day_numbers = pl.Series(RNG.integers(1, 13, size=ROW_COUNT))
    table = LOG.with_columns(date="03/" + day_numbers.cast(str).str.zfill(2) + "/2024")
    with pytest.raises(FeaturelabError, match="--time-format"):
        prepare_table(table, tmp_path / "ambiguous")
    assert is_split_by_time(prepare_table(table, tmp_path, time_format="%m/%d/%Y"), day_numbers)


@pytest.mark.parametrize("missing_count", [30, 300])
def test_undated_rows_are_training_rows(tmp_path, missing_count):
    dataset = prepare_table(
        LOG.with_columns(at=EVENT_TIMES.clone().scatter(range(missing_count), None)), tmp_path
    )
    assert set(range(missing_count)) <= set(dataset.read_row_indices("train"))
    assert (
        EVENT_SECONDS[dataset.read_row_indices("test")].min()
        > EVENT_SECONDS[dataset.read_row_indices("valid")].max()
    )


@pytest.mark.parametrize(
    ("pattern", "table"),
    [
        ("dt={}/part.parquet", LOG.with_columns(at=EVENT_TIMES)),
        ("clicks_{}.csv", LOG),
        ("clicks{:%Y%m%d}.csv", LOG),
        ("clicks_{:%d-%m-%Y}.csv", LOG),
    ],
)
def test_latest_partitions_are_held_out(tmp_path, pattern, table):
    event_seconds = write_partitions(table, tmp_path / "log", pattern)
    assert is_split_by_time(prepare_table(tmp_path / "log", tmp_path), event_seconds)


def test_partitions_with_unrelated_time_column_require_split_setting(tmp_path):
    event_seconds = write_partitions(LOG.with_columns(signup=SIGNUP_TIMES), tmp_path / "log")
    with pytest.raises(FeaturelabError, match="--split partitions"):
        prepare_table(tmp_path / "log", tmp_path / "ambiguous")
    assert is_split_by_time(
        prepare_table(tmp_path / "log", tmp_path, split="partitions"), event_seconds
    )


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (["backfill", "a_20240301", "a_20240302"], "backfill.csv has no date"),
        (["01-03-2024", "02-03-2024", "03-03-2024"], "day or its month first"),
        (["day=0/a", "day=1/a", "day=2/a"], "no known day"),
        (["a_2024-01", "a_2024-02", "a_2024-03"], "no known day"),
    ],
)
def test_unparsed_path_dates_raise(tmp_path, paths, expected_message):
    for path, rows in zip(paths, LOG.iter_slices(500), strict=True):
        file = tmp_path / "log" / f"{path}.csv"
        write_table(rows, file.parent, file.name)
    with pytest.raises(FeaturelabError, match=f"{expected_message}.*--split random"):
        prepare_table(tmp_path / "log", tmp_path)


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": EVENT_SECONDS - START_SECONDS},
        {"day": (EVENT_SECONDS - START_SECONDS) // 86_400},
        {"date": EVENT_TIMES.dt.strftime("%G-W%V-%u")},
        {"click_time": EVENT_SECONDS.sort() - START_SECONDS},
        {"day": (EVENT_SECONDS.sort() - START_SECONDS) // 86_400, "signup": SIGNUP_TIMES},
        {"created": EVENT_TIMES.clone().scatter(range(400), None)},
    ],
    ids="-".join,
)
def test_uncertain_time_column_raises(tmp_path, columns):
    with pytest.raises(FeaturelabError, match=r"may be the event time.*--split random"):
        prepare_table(LOG.with_columns(**columns), tmp_path)


@pytest.mark.parametrize("month", [EVENT_TIMES.dt.month(), EVENT_TIMES.dt.strftime("%B")])
def test_year_month_and_day_columns_are_one_date(tmp_path, month):
    table = LOG.with_columns(
        Year=EVENT_TIMES.dt.year(), Month=month, DayofMonth=EVENT_TIMES.dt.day()
    )
    assert is_split_by_time(prepare_table(table, tmp_path))


def test_year_month_and_day_columns_may_span_many_years(tmp_path):
    date_accessor = pl.from_epoch(START_SECONDS + (EVENT_SECONDS - START_SECONDS) * 100).dt
    table = LOG.with_columns(
        year=date_accessor.year(), month=date_accessor.month(), day=date_accessor.day()
    )
    assert table["year"].n_unique() > 4
    assert is_split_by_time(prepare_table(table, tmp_path), date_accessor.date().dt.epoch("s"))


def test_cyclic_days_and_declared_codes_give_random_split(tmp_path):
    table = LOG.with_columns(
        day=EVENT_TIMES.dt.day(),
        month=EVENT_TIMES.dt.month(),
        time=EVENT_TIMES.dt.hour(),
        account=SIGNUP_TIMES.dt.epoch("s") // 2 + START_SECONDS // 2,
    )
    dataset = prepare_table(table, tmp_path, categorical="account")
    assert dataset.notes[0].startswith("The rows are split at random")


def test_last_days_rejects_partitions_of_another_time(tmp_path):
    table = LOG.with_columns(
        signup=EVENT_TIMES, at=pl.from_epoch(EVENT_SECONDS.shuffle(0) + 100 * 86_400)
    )
    write_partitions(table, tmp_path / "log")
    with pytest.raises(FeaturelabError, match="not partitioned by the event time 'at'"):
        prepare_table(tmp_path / "log", tmp_path, drop="signup", last_days=7)


def test_two_dates_give_later_test_rows_and_random_validation_rows(tmp_path):
    epoch_days = pl.Series(np.arange(ROW_COUNT) % 2 + 19_800)
    dataset = prepare_table(LOG.with_columns(date=epoch_days.cast(pl.Date)), tmp_path)
    assert set(epoch_days[dataset.read_row_indices("test")]) == {19_801}
    assert set(epoch_days[dataset.read_row_indices("train")]) == {19_800}
    assert "the validation rows are not later" in dataset.notes[0]


def test_explicit_test_file_is_retained_and_validation_is_split_by_time(tmp_path):
    table = LOG.with_columns(at=EVENT_TIMES)
    test_path = write_table(table[1200:], tmp_path, "test.parquet")
    dataset = prepare_table(table[:1200], tmp_path, test=test_path)
    assert (
        EVENT_SECONDS[dataset.read_row_indices("valid")].min()
        > EVENT_SECONDS[dataset.read_row_indices("train")].max()
    )
    assert "the test rows are not later" in dataset.notes[0]


def test_explicit_valid_and_test_files_need_no_event_time(tmp_path):
    table = LOG.with_columns(at=EVENT_TIMES, signup=SIGNUP_TIMES)
    rows_by_split = {"valid": table[900:1200], "test": table[1200:]}
    paths_by_split = {
        split: write_table(rows, tmp_path, f"{split}.parquet")
        for split, rows in rows_by_split.items()
    }
    assert prepare_table(table[:900], tmp_path, **paths_by_split).row_counts["train"] == 900


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"time": "at", "split": "random"}, "--split random"), ({"label_time": "at"}, "needs --time")],
)
def test_conflicting_time_settings_raise(settings, expected_message):
    with pytest.raises(FeaturelabError, match=expected_message):
        Settings.build(data="X", label="y", **settings)
