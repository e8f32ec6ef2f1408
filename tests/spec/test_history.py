"""Test history features for point-in-time correctness.

Also test that backfill, refresh and serving return consistent values.
"""

import datetime as dt
import io
from contextlib import redirect_stdout
from functools import cache
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from fitting import fit_crosses
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import START, fit_history_spec, generate_timed_log, refresh_with_rows
from support import ROOT, STORED_SPEC, generate_click_log, prepare_table, write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.state import backfill

DAY, LOG = 86_400, generate_timed_log()
CALENDARS = [(DAY, 0, "UTC"), (DAY, 5, "America/New_York"), (3600, 0, "+05:30"), (300, 0, "UTC")]


@pytest.fixture(scope="module")
def get_stateless_spec(tmp_path_factory):
    """Return a cached factory of stateless specs, keyed by the calendar's parameters."""

    @cache
    def fit_spec(*calendar):
        return fit_history_spec(tmp_path_factory.mktemp("spec"), LOG, *calendar)

    return lambda period, skip_hours=0, zone="UTC": fit_spec(period, skip_hours, zone)


@pytest.fixture(scope="module")
def get_spec_and_outputs(get_stateless_spec):
    """Return a cached function that maps calendar parameters to `(spec, features)`.

    The spec is refreshed with `LOG`, and the features are its outputs for `LOG`.
    """

    @cache
    def refresh_and_backfill(*calendar):
        spec = refresh_with_rows(get_stateless_spec(*calendar), LOG)
        return spec, spec.cross_columns(LOG)

    return refresh_and_backfill


@pytest.fixture(scope="module")
def ten_day_spec(get_stateless_spec):
    return refresh_with_rows(get_stateless_spec(DAY), select_days(0, 10))


def select_days(start_day, end_day, log=LOG):
    return log.filter(
        pl.col("t").is_between(START + start_day * DAY, START + end_day * DAY, "left")
    )


def compute_period_start(time, period, zone, periods_back=0):
    """Return the start, in epoch seconds, of the period that contains `time`.

    If `periods_back` is positive, return the start of the period that many periods earlier.
    """
    if period < DAY:
        utc_offset = 19_800 if zone == "+05:30" else 0
        return time - (time + utc_offset) % period - periods_back * period
    date = dt.datetime.fromtimestamp(time, ZoneInfo(zone)).date() - dt.timedelta(periods_back)
    return dt.datetime.combine(date, dt.time(), ZoneInfo(zone)).timestamp()


@pytest.mark.parametrize(("period", "skip_hours", "zone"), CALENDARS)
def test_backfill_matches_brute_force_aggregation(
    get_stateless_spec, monkeypatch, period, skip_hours, zone
):
    monkeypatch.setattr(backfill, "SHARD_ROWS", 1000)
    spec, log = (
        get_stateless_spec(period, skip_hours, zone),
        LOG.sample(fraction=1, shuffle=True, seed=0),
    )
    outputs, lag_seconds = (
        spec.cross_columns(log),
        max(3600 * skip_hours, period if period < 3600 else 0),
    )
    times, labels = log["t"].to_numpy(), log["y"].to_numpy()
    for feature in spec.crosses[1:]:
        fields = feature.fields
        key_columns = [
            encode_values(field, log["price"]) if field.column == "price" else log[field.column]
            for field in fields
        ]
        key_ids = (
            pl.DataFrame(key_columns)
            .select(pl.struct(pl.all()).rank("dense"))
            .to_series()
            .to_numpy()
        )
        for row_index in range(0, len(log), 11):
            period_offsets = (0, feature.aggregation.horizon)
            window_end, window_start = (
                compute_period_start(times[row_index], period, zone, period_offset) - lag_seconds
                for period_offset in period_offsets
            )
            is_in_window = (
                (key_ids == key_ids[row_index]) & (window_start <= times) & (times < window_end)
            )
            if not is_in_window.any():
                assert outputs[feature.name][row_index] == 0
                continue
            prior_rows = getattr(feature.aggregation, "prior_rows", 0)
            last_period_start = compute_period_start(
                times[is_in_window].max() + lag_seconds, period, zone
            )
            aggregate_value = {
                "rate": (labels[is_in_window].sum() + prior_rows * 0.4)
                / (is_in_window.sum() + prior_rows),
                "count": is_in_window.sum(),
                "recency": round((window_end + lag_seconds - last_period_start) / period) - 1,
            }[feature.aggregation.name]
            assert outputs[feature.name][row_index] == 2 + sum(
                bucket_edge < aggregate_value for bucket_edge in feature.lookup.edges
            )


@settings(max_examples=25)
@given(st.sampled_from(CALENDARS), st.integers(50, len(LOG) - 1), st.integers(0, 1000))
def test_backfill_ignores_rows_from_same_or_later_periods(
    get_spec_and_outputs, calendar, row_index, seed
):
    spec, expected_features = get_spec_and_outputs(*calendar)
    period_start = compute_period_start(LOG["t"][row_index], calendar[0], calendar[2])
    later_rows = generate_timed_log(1000, seed=seed).filter(pl.col("t") >= period_start)
    flipped_row = LOG[row_index].with_columns(y=1 - pl.col("y"))
    modified_log = pl.concat(
        [flipped_row, later_rows, LOG.filter(pl.col("t") < period_start), flipped_row]
    )
    actual_features = spec.cross_columns(
        modified_log, jump_tolerance=1e6
    )  # most later rows are missing
    assert actual_features[0].equals(expected_features[row_index])


@pytest.mark.parametrize(("period", "skip_hours", "zone"), CALENDARS)
def test_daily_refresh_and_serving_match_single_backfill(
    get_stateless_spec, tmp_path, period, skip_hours, zone
):
    spec = stateless_spec = get_stateless_spec(period, skip_hours, zone)
    backfilled_log, compared_row_count = spec.transform(LOG), 0
    for day in range(11):
        current_time = START + (day + 1) * DAY + (6 * 3600 if zone == "America/New_York" else 0)
        refresh_with_rows(spec, select_days(day, day + 1), current_time).save(tmp_path / "spec")
        spec = CrossSpec.load(tmp_path / "spec")
        assert spec.lineage == stateless_spec.lineage
        assert (
            spec.digest
            == refresh_with_rows(stateless_spec, select_days(0, day + 1), current_time).digest
        )
        next_day_rows = select_days(day + 1, day + 2, backfilled_log)
        assert spec.transform(next_day_rows.select(LOG.columns)).equals(next_day_rows)
        is_current_period = (
            spec.history.calendar.get_periods(backfilled_log["t"].to_numpy()) == spec.history.period
        )
        expected_served_rows = backfilled_log.filter(is_current_period).drop("t", "y")
        assert spec.transform(expected_served_rows.drop(spec.sizes)).equals(expected_served_rows)
        compared_row_count += len(expected_served_rows)
    assert compared_row_count > 0
    # The inactive key has been evicted from the state.
    assert "ad1" not in spec.fields[spec.history_fields[0]].vocabulary["value"]


def get_state_snapshot(spec):
    """Return the digest of `spec` and the rows of each of its state tables."""
    state_tables = (*spec.history.period_aggregates.values(), spec.history.time_buckets)
    return spec.digest, [table.rows() for table in state_tables]


@pytest.fixture(scope="module")
def nine_day_spec(get_stateless_spec):
    return refresh_with_rows(get_stateless_spec(DAY), select_days(0, 9))


@pytest.fixture(scope="module")
def eleven_day_state(get_stateless_spec):
    return get_state_snapshot(refresh_with_rows(get_stateless_spec(DAY), select_days(0, 11)))


def test_incremental_refresh_matches_full_refresh(nine_day_spec, eleven_day_state):
    spec = refresh_with_rows(nine_day_spec, select_days(9, 11))
    assert get_state_snapshot(spec) == eleven_day_state


def test_refresh_is_idempotent_for_repeated_days(nine_day_spec, eleven_day_state):
    spec = refresh_with_rows(nine_day_spec, select_days(8, 11))
    assert get_state_snapshot(refresh_with_rows(spec, select_days(10, 11))) == eleven_day_state


def test_refresh_ignores_days_before_retention(nine_day_spec, get_spec_and_outputs):
    spec = refresh_with_rows(refresh_with_rows(nine_day_spec, LOG), select_days(0, 1))
    expected_spec, _ = get_spec_and_outputs(DAY, 0, "UTC")
    assert get_state_snapshot(spec) == get_state_snapshot(expected_spec)


def test_refresh_fills_gap_with_late_day(nine_day_spec, eleven_day_state):
    rows = pl.concat([select_days(8, 9), select_days(10, 11)])
    spec = refresh_with_rows(nine_day_spec, rows, tolerance=1000)
    assert get_state_snapshot(spec) != eleven_day_state
    assert get_state_snapshot(refresh_with_rows(spec, select_days(9, 10))) == eleven_day_state


def test_refresh_retains_stored_day_absent_from_input(nine_day_spec, eleven_day_state):
    spec = refresh_with_rows(nine_day_spec, pl.concat([select_days(0, 5), select_days(6, 11)]))
    assert get_state_snapshot(spec) == eleven_day_state


def test_refresh_replaces_corrected_days_only_if_unambiguous(nine_day_spec, eleven_day_state):
    mislabelled_rows = select_days(9, 11).with_columns(y=pl.col("y").reverse())
    spec = refresh_with_rows(nine_day_spec, mislabelled_rows)
    assert get_state_snapshot(refresh_with_rows(spec, select_days(8, 11))) == eleven_day_state
    with pytest.raises(FeaturelabError, match="either additions or replacements"):
        refresh_with_rows(spec, select_days(9, 10).with_columns(pl.col("user_id") + 40))


def test_refresh_accepts_gap_older_than_horizon(get_stateless_spec, eleven_day_state):
    spec = refresh_with_rows(get_stateless_spec(DAY), select_days(0, 3))
    expected_digest, _ = eleven_day_state
    assert refresh_with_rows(spec, select_days(4, 11)).digest == expected_digest


def test_refresh_rejects_missing_day(nine_day_spec):
    with pytest.raises(FeaturelabError, match="on 2024-03-17, the row count is 0"):
        refresh_with_rows(nine_day_spec, select_days(10, 11))


def test_refresh_rejects_log_of_only_late_rows(nine_day_spec):
    with pytest.raises(FeaturelabError, match="cannot refresh"):
        refresh_with_rows(nine_day_spec, select_days(0, 9).gather_every(50).with_columns(user_id=7))


def test_refresh_caps_cutoff_at_current_time_and_retains_later_rows(get_stateless_spec):
    spec = refresh_with_rows(get_stateless_spec(DAY), select_days(0, 5.5), now=START + 5.6 * DAY)
    assert spec.cutoff == dt.datetime(2024, 3, 13, tzinfo=dt.UTC)
    assert (
        refresh_with_rows(spec, select_days(5.5, 6)).digest
        == refresh_with_rows(get_stateless_spec(DAY), select_days(0, 6)).digest
    )


def test_transform_prevents_label_leakage_for_rows_before_cutoff(ten_day_spec):
    spec = ten_day_spec
    past_rows = select_days(9, 10)
    with pytest.raises(FeaturelabError, match="before the spec's cutoff, 2024-03-18"):
        spec.transform(past_rows.drop("y"))
    with pytest.raises(FeaturelabError, match="before the spec's cutoff"):
        spec.transform_row(past_rows.row(0, named=True))
    with pytest.raises(FeaturelabError, match="could leak that label"):
        spec.transform(past_rows.drop("t"))
    with pytest.raises(FeaturelabError, match="cannot backfill the rows before"):
        spec.transform(select_days(3, 6))
    assert spec.transform(past_rows).equals(select_days(9, 10, spec.transform(LOG)))


def test_transform_rejects_sample_of_stored_rows(ten_day_spec):
    with pytest.raises(
        FeaturelabError, match="the row count is 25, expected 245 from the stored state"
    ):
        ten_day_spec.transform(LOG.gather_every(10))


def test_transform_warns_on_stale_state(ten_day_spec):
    with pytest.warns(UserWarning, match="stale: it ends at 2024-03-18"):
        ten_day_spec.transform(select_days(11, 12).drop("y").with_columns(pl.col("t") + DAY))


def write_partition(log_directory, day, rows):
    write_table(rows, log_directory / f"dt=2024-03-{8 + day:02}", "part-0.csv")


def run_command(*arguments):
    """Run the CLI with `arguments`, assert exit code 0, and return its stdout."""
    with redirect_stdout(io.StringIO()) as stdout:
        assert main(list(map(str, arguments))) == 0
    return stdout.getvalue()


def read_features(spec, output_directory):
    return pl.read_parquet(sorted(output_directory.rglob("*.parquet"))).select(list(spec.sizes))


@pytest.fixture(scope="module")
def incremental_run(ten_day_spec, tmp_path_factory):
    """Run `apply`, `refresh` and `apply` again, and return the directory, stdout and features.

    The first `apply` reads 10 daily partitions. Before the refresh, one partition is added and the
    8 oldest are deleted.
    """
    directory = tmp_path_factory.mktemp("incremental")
    log_directory, output_directory = directory / "logs", directory / "out"
    ten_day_spec.save(directory / "old")
    for day in range(10):
        write_partition(log_directory, day, select_days(day, day + 1))
    run_command("apply", directory / "old", log_directory, output_directory)
    write_partition(log_directory, 10, select_days(10, 11))
    for day in range(8):
        (log_directory / f"dt=2024-03-{8 + day:02}" / "part-0.csv").unlink()
    refresh_stdout = run_command(
        "refresh", directory / "old", "--data", log_directory, "--out", directory / "new"
    )
    apply_stdout = run_command("apply", directory / "new", log_directory, output_directory)
    return SimpleNamespace(
        directory=directory,
        refresh_stdout=refresh_stdout,
        apply_stdout=apply_stdout,
        features=read_features(ten_day_spec, output_directory),
    )


def test_apply_accepts_refreshed_spec(ten_day_spec, incremental_run):
    assert "now ends at 2024-03-19" in incremental_run.refresh_stdout
    assert "2 files were up to date" in incremental_run.apply_stdout
    assert incremental_run.features.equals(ten_day_spec.cross_columns(select_days(0, 11)))


def test_apply_recomputes_outputs_after_changed_partition(ten_day_spec, incremental_run):
    directory = incremental_run.directory
    flipped_rows = select_days(9, 10).with_columns(y=1 - pl.col("y"))
    write_partition(directory / "logs", 9, flipped_rows)
    stdout = run_command("apply", directory / "new", directory / "logs", directory / "out")
    assert "1 file was up to date" in stdout
    modified_log = pl.concat([select_days(0, 9), flipped_rows, select_days(10, 11)])
    expected_features = ten_day_spec.cross_columns(modified_log)
    assert read_features(ten_day_spec, directory / "out").equals(expected_features)


def test_apply_accepts_outputs_of_parent_spec_but_not_sibling_spec(tmp_path):
    dataset = prepare_table(generate_click_log(500), tmp_path)
    fit_crosses(dataset, [(3, 5)], "id").save(tmp_path / "parent")
    first_log, second_log = (
        str(write_table(generate_click_log(500, seed=seed), tmp_path / "logs", f"{seed}.csv"))
        for seed in (1, 2)
    )
    parent_spec, child_spec, sibling_spec, output_directory = (
        str(tmp_path / directory_name) for directory_name in ("parent", "child", "sibling", "out")
    )
    assert main(["refresh", parent_spec, "--data", first_log, "--out", child_spec]) == 0
    assert main(["refresh", parent_spec, "--data", second_log, "--out", sibling_spec]) == 0
    assert (
        main(["apply", parent_spec, first_log, output_directory])
        == main(["apply", child_spec, second_log, output_directory])
        == 0
    )
    # The two refreshes assigned conflicting new ids.
    assert main(["apply", sibling_spec, second_log, output_directory]) == 1


def test_format_2_state_preserves_outputs_through_backfill_and_refresh(tmp_path):
    """The fixture is from an earlier release, whose history features ignored the row weights."""
    fixture_directory = ROOT / "tests" / "fixtures" / "history_v2"
    spec, expected_rows = (
        CrossSpec.load(fixture_directory),
        pl.read_parquet(fixture_directory / "rows.parquet"),
    )
    log = expected_rows.drop(spec.sizes)
    assert spec.transform(log).equals(expected_rows)
    assert spec.transform(select_days(9, 14, log)).equals(select_days(9, 14, expected_rows))
    refresh_with_rows(spec, select_days(10, 14, log), now=START + 14 * DAY).save(tmp_path / "spec")
    refreshed_spec = CrossSpec.load(tmp_path / "spec")
    assert (refreshed_spec.format_version, refreshed_spec.lineage) == (2, spec.lineage)
    assert (
        refreshed_spec.digest == "09201437a54a448ed950723372793afa4230ccd01964d42027aebbac37c2550f"
    )
    with pytest.raises(FeaturelabError, match="from the stored state"):
        refresh_with_rows(spec, log.with_columns(y=pl.col("y") * (pl.col("t") > START + 8 * DAY)))


@pytest.mark.parametrize(
    "convert_frame", [pl.DataFrame, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow]
)
def test_backfill_preserves_frame_type_and_row_order(
    get_stateless_spec, get_spec_and_outputs, convert_frame
):
    spec, _ = get_spec_and_outputs(DAY, 0, "UTC")
    permutation = np.random.default_rng(0).permutation(len(LOG))
    actual_features = spec.backfill(frame := convert_frame(LOG[permutation]))
    assert type(actual_features) is type(frame)
    assert pl.DataFrame(actual_features).equals(get_stateless_spec(DAY).transform(LOG)[permutation])


def test_backfill_with_history_features_requires_time_and_label(ten_day_spec):
    spec = ten_day_spec
    for column_name in ("t", "y"):
        with pytest.raises(
            FeaturelabError, match=f"input of a backfill has no column '{column_name}'"
        ):
            spec.backfill(LOG.drop(column_name))
    with pytest.raises(FeaturelabError, match="the label 'y' is missing in every row"):
        spec.backfill(select_days(10, 11).with_columns(y=None))
    assert spec.backfill(LOG.clear()).columns == [*LOG.columns, *spec.sizes]


def test_backfill_without_history_features_equals_transform():
    spec, rows = CrossSpec.load(STORED_SPEC), generate_click_log(50).drop("y")
    assert spec.backfill(rows).equals(spec.transform(rows))
