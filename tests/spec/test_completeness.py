"""Test the log completeness check through `refresh`, `apply` and `transform`."""

import datetime as dt
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake
from specs import START, fit_history_spec, generate_timed_log, refresh_with_rows
from support import write_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.spec.state.calendar import format_day

DAY, HOUR, FITTED_DAYS = 86_400, 3600, 10
LOG = generate_timed_log(600 * 20, days=20)


def select_days(start_day, end_day, log=LOG):
    return log.filter(
        pl.col("t").is_between(START + start_day * DAY, START + end_day * DAY, "left")
    )


def replace_day(day, rows, end=13):
    return pl.concat([select_days(0, day), rows, select_days(day + 1, end)])


def format_date(day):
    return format_day(START // DAY + day)


def get_cutoff_day(spec):
    return (spec.cutoff.timestamp() - START) / DAY


@pytest.fixture(scope="module")
def get_spec(tmp_path_factory):
    """Return a cached factory of specs whose state contains the first `FITTED_DAYS` days."""

    @cache
    def fit_spec(period, skip_hours):
        directory = tmp_path_factory.mktemp("spec")
        stateless_spec = fit_history_spec(directory, LOG, period, skip_hours)
        return refresh_with_rows(stateless_spec, select_days(0, FITTED_DAYS))

    return lambda period=DAY, skip_hours=0: fit_spec(period, skip_hours)


@pytest.fixture(scope="module")
def get_expected_digest(get_spec):
    """Return a cached function that computes the expected spec digest for `end_day`.

    The digest is that of the spec after a single refresh with the rows of `LOG` before `end_day`.
    """

    @cache
    def compute_digest(end_day, period=DAY):
        return refresh_with_rows(get_spec(period), select_days(0, end_day)).digest

    return compute_digest


class CommandRunner:
    """Runs CLI commands on one log directory. The `run_*` methods return stderr on failure."""

    def __init__(self, directory, capsys):
        self.directory, self.capsys = directory, capsys
        self.log_directory, self.output_directory = directory / "log", directory / "outputs"

    def write_days(self, days, log=LOG):
        for day in days:
            write_table(
                select_days(day, day + 1, log),
                self.log_directory / f"dt={format_date(day)}",
                "part-0.parquet",
            )

    def remove_days(self, days):
        for day in days:
            shutil.rmtree(self.log_directory / f"dt={format_date(day)}")

    def run_command(self, command, spec, *arguments):
        spec.save(self.directory / "spec")
        exit_code = main(list(map(str, [command, self.directory / "spec", *arguments])))
        error_output = self.capsys.readouterr().err
        return error_output if exit_code else None

    def run_refresh(self, spec, rows=None, *flags):
        log_path = self.log_directory if rows is None else write_table(rows, self.directory)
        shutil.rmtree(refreshed_directory := self.directory / "refreshed", ignore_errors=True)
        error_output = self.run_command(
            "refresh", spec, "--data", log_path, "--out", refreshed_directory, *flags
        )
        assert refreshed_directory.exists() != bool(error_output)
        return error_output or CrossSpec.load(refreshed_directory)

    def run_apply(self, spec, *flags):
        previous_outputs = self.read_outputs()
        error_output = self.run_command(
            "apply", spec, self.log_directory, self.output_directory, *flags
        )
        assert not error_output or self.read_outputs().equals(previous_outputs)
        return error_output or self.read_outputs()

    def read_outputs(self):
        output_files = sorted(self.output_directory.rglob("*.parquet"))
        return (
            pl.read_parquet(output_files, hive_partitioning=False)
            if output_files
            else pl.DataFrame()
        )


@pytest.fixture
def commands(tmp_path, capsys):
    return CommandRunner(tmp_path, capsys)


@pytest.mark.parametrize(
    ("period", "end_day", "cutoff_day"),
    [
        (DAY, 11.05, 11),
        (DAY, 11.9, 11),
        (DAY, 12, 12),
        (6 * HOUR, 11.3, 11.25),
        (HOUR, 11.05, 11 + 1 / 24),
        (7 * DAY, 13, 7),
        (7 * DAY, 14, 14),
    ],
)
def test_refresh_advances_cutoff_only_over_complete_periods(
    get_spec, get_expected_digest, period, end_day, cutoff_day
):
    spec = refresh_with_rows(get_spec(period), select_days(0, end_day))
    assert get_cutoff_day(spec) == pytest.approx(cutoff_day)
    completed_spec = refresh_with_rows(spec, select_days(end_day, 15))
    assert completed_spec.digest == get_expected_digest(15, period)


def test_refresh_does_not_advance_cutoff_on_clock_skew(get_spec):
    rows = pl.concat([select_days(0, 11.7), select_days(12, 13).head(2)])
    assert get_cutoff_day(refresh_with_rows(get_spec(), rows)) == 11


def test_refresh_excludes_incomplete_last_date_of_date_only_log(tmp_path):
    log = LOG.with_columns(t=pl.col("t") // DAY * DAY)
    spec = refresh_with_rows(fit_history_spec(tmp_path, log), select_days(0, 10, log))
    rows = pl.concat([select_days(0, 11, log), select_days(11, 12, log).head(40)])
    assert get_cutoff_day(refresh_with_rows(spec, rows)) == 11
    assert get_cutoff_day(refresh_with_rows(spec, select_days(0, 12, log))) == 12


def test_refresh_advances_cutoff_despite_unlabelled_rows_within_lag(get_spec):
    rows = select_days(0, 13).with_columns(y=pl.when(pl.col("t") < START + 11 * DAY).then("y"))
    assert get_cutoff_day(refresh_with_rows(get_spec(DAY, 48), rows)) == 11


CORRUPTIONS = {
    "truncated": (lambda rows: rows.head(60), "the row count is 60"),
    "doubled": (lambda rows: pl.concat([rows, rows]), "with every row repeated"),
    "no positives": (lambda rows: rows.with_columns(y=pl.col("y") * 0), "the label rate is 0.00%"),
    "no keys": (
        lambda rows: rows.with_columns(ad=pl.lit(None, pl.String)),
        "missing fraction of 'ad'",
    ),
}


@pytest.mark.parametrize("day", [8, 11], ids=["stored", "new"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_refresh_and_backfill_reject_corrupt_day_at_default_tolerance(get_spec, corruption, day):
    corrupt_rows, expected_message = CORRUPTIONS[corruption]
    spec, rows = get_spec(), replace_day(day, corrupt_rows(select_days(day, day + 1)))
    for command in (spec.transform, lambda rows: refresh_with_rows(spec, rows)):
        with pytest.raises(
            FeaturelabError, match=f"on {format_date(day)}, [^;]*{expected_message}"
        ):
            command(rows)
    assert len(spec.transform(rows, jump_tolerance=1e6)) == len(rows)


def test_skip_dates_persist_across_refreshes_and_backfills(get_spec, commands):
    rows = replace_day(8, select_days(8, 9).head(60), end=20)
    spec = commands.run_refresh(
        get_spec(), select_days(0, 11, rows), "--skip-dates", format_date(8)
    )
    expected_rows = get_spec().transform(rows, skip_dates=[dt.date.fromisoformat(format_date(8))])
    assert not expected_rows.equals(get_spec().transform(rows, jump_tolerance=100))
    assert (
        commands.run_refresh(spec, select_days(0, 12, rows)).transform(rows).equals(expected_rows)
    )


def test_refresh_merges_skipped_missing_day_on_late_arrival(
    get_spec, get_expected_digest, commands
):
    rows = replace_day(11, LOG.clear())
    assert f"on {format_date(11)}, the row count is 0" in commands.run_refresh(get_spec(), rows)
    spec = commands.run_refresh(get_spec(), rows, "--skip-dates", format_date(11))
    assert commands.run_refresh(spec, rows).digest == spec.digest
    completed_spec = commands.run_refresh(spec, select_days(11, 12))
    assert completed_spec.digest == get_expected_digest(13)


def test_refresh_rejects_far_future_rows(get_spec, commands):
    future_rows = LOG.head(40).with_columns(pl.col("t") + 41 * DAY)
    error_output = commands.run_refresh(get_spec(), pl.concat([select_days(0, 11), future_rows]))
    assert f"on {format_date(11)}, the row count is 0" in error_output


def test_refresh_rejects_log_not_contiguous_with_state(get_spec, commands):
    spec = refresh_with_rows(get_spec(), select_days(0, 11.75))
    assert "from 18:00 to 00:00 is 0" in commands.run_refresh(spec, select_days(12, 13))
    assert "Provide all rows of that day" in commands.run_refresh(spec, select_days(0, 11.5))


def test_refresh_rejects_missing_or_duplicate_intraday_partition(
    get_spec, get_expected_digest, commands
):
    for partition_index in range(8 * 8, 8 * 12):
        write_table(
            select_days(partition_index / 8, (partition_index + 1) / 8),
            commands.log_directory,
            f"{partition_index}.parquet",
        )
    (file := commands.log_directory / "84.parquet").rename(
        moved_file := commands.directory / file.name
    )
    assert f"on {format_date(10)}, the row count from 12:00 to 15:00" in commands.run_refresh(
        get_spec()
    )
    shutil.copy(moved_file, file)
    assert commands.run_refresh(get_spec()).digest == get_expected_digest(12)
    shutil.copy(moved_file, commands.log_directory / "84-copy.parquet")
    assert "two files contain the same" in commands.run_refresh(get_spec())


@pytest.mark.parametrize(
    "rows",
    [
        select_days(10, 20).gather_every(5),
        select_days(10, 20).filter((pl.col("y") == 1) | (pl.int_range(pl.len()) % 10 == 0)),
        select_days(0, 12).sample(fraction=0.7, seed=0),
        pl.concat([select_days(10, 20)] * 2),
    ],
    ids=["new days", "negatives of new days", "stored days", "doubled"],
)
def test_backfill_rejects_sampled_or_duplicated_log(get_spec, rows):
    with pytest.raises(FeaturelabError, match="incomplete or anomalous"):
        get_spec().transform(rows)


def test_refresh_adopts_persistent_level_shift_as_baseline(get_spec):
    rows = pl.concat([select_days(0, 11), select_days(11, 20).gather_every(4)])
    with pytest.raises(FeaturelabError, match="the row count is"):
        refresh_with_rows(get_spec(), select_days(0, 12, rows))
    refreshed_spec = refresh_with_rows(get_spec(), select_days(0, 12, rows), tolerance=5)
    for day in range(12, 15):
        refreshed_spec = refresh_with_rows(refreshed_spec, select_days(day, day + 1, rows))
    assert refreshed_spec.digest == refresh_with_rows(get_spec(), select_days(0, 15, rows)).digest


def generate_traffic(pattern):
    """Return 22 days of rows with the traffic `pattern`, starting on a Friday."""
    log, rng = generate_timed_log(900 * 22, days=22), np.random.default_rng(0)
    days, hours = np.divmod((log["t"].to_numpy() - START) / HOUR, 24)
    is_weekend, is_open = np.isin(days % 7, (1, 2)), (hours > 8) & (hours < 20)
    probabilities = {
        "quiet nights and weekends": np.where(is_open, 1, 0.02) * np.where(is_weekend, 0.2, 1),
        "closed nights and weekends": is_open & ~is_weekend,
        "twentyfold decline": np.maximum(0.6 ** np.maximum(days - 9, 0), 0.05),
        "irregular": rng.choice([0.05, 0.2, 0.5, 1], 22)[days.astype(int)],
    }
    return log.filter(rng.random(len(log)) < probabilities[pattern])


@pytest.mark.parametrize(
    ("pattern", "period"),
    [
        ("quiet nights and weekends", DAY),
        ("closed nights and weekends", HOUR),
        ("twentyfold decline", DAY),
        ("irregular", DAY),
    ],
)
def test_daily_refresh_accepts_normal_traffic_patterns(tmp_path, pattern, period):
    log = generate_traffic(pattern)
    spec = initial_spec = refresh_with_rows(
        fit_history_spec(tmp_path, log, period), select_days(0, 8, log), tolerance=100
    )
    for day in range(8, 22):
        if len(rows := select_days(day, day + 1, log)):
            spec = refresh_with_rows(spec, rows)
            assert get_cutoff_day(spec) >= day + (0.8 if period < DAY else 1)
    assert spec.transform(log).equals(initial_spec.transform(log))


def test_apply_accepts_late_and_rewritten_parts_after_inputs_expire(get_spec, commands):
    spec = get_spec()
    incomplete_log = replace_day(14, select_days(14, 15).sample(fraction=0.85, seed=0), end=20)
    commands.write_days(range(19), incomplete_log)
    commands.run_apply(spec)
    commands.remove_days(range(17))
    commands.write_days([14, 19])
    expected_features = spec.transform(LOG)
    assert commands.run_apply(spec).equals(expected_features)
    assert commands.run_apply(spec).equals(expected_features)  # idempotent


@pytest.mark.parametrize("day", [8, 12], ids=["stored", "new"])
def test_apply_rejects_missing_partition_until_skipped(get_spec, commands, day):
    commands.write_days(range(15))
    commands.run_apply(get_spec())
    commands.remove_days([day])
    assert format_date(day) in commands.run_apply(get_spec())
    expected_features = get_spec().transform(select_days(0, 15), skip_dates=format_date(day))
    assert commands.run_apply(get_spec(), "--skip-dates", format_date(day)).equals(
        expected_features
    )
    assert commands.run_apply(get_spec()).equals(expected_features)


def test_apply_persists_accepted_anomaly(get_spec, commands):
    rows = replace_day(11, select_days(11, 12).head(60), end=15)
    commands.write_days(range(14), rows)
    assert "the row count is 60" in commands.run_apply(get_spec())
    commands.run_apply(get_spec(), "--jump-tolerance", 20)
    commands.write_days([14])
    assert commands.run_apply(get_spec()).equals(get_spec().transform(rows, jump_tolerance=20))


def test_first_apply_requires_start_date_if_history_has_expired(get_spec, commands):
    spec = refresh_with_rows(get_spec(), LOG)
    commands.write_days(range(8, 20))
    assert "--start-date" in commands.run_apply(spec)
    actual_features = commands.run_apply(spec, "--start-date", format_date(12))
    assert actual_features.equals(select_days(12, 20, spec.transform(LOG)))


def test_apply_requires_time_column_and_fresh_state(get_spec, commands):
    def apply_to_rows(spec, rows):
        output_path = commands.directory / "out" / "features.parquet"
        return commands.run_command(
            "apply", spec, write_table(rows, commands.directory), output_path
        )

    spec, rows = get_spec(), LOG.drop("y")
    assert spec.columns[-1] == "t"
    assert "has no column 't'" in apply_to_rows(spec, rows.drop("t"))
    assert apply_to_rows(spec, select_days(14, 15, rows)) is None
    scheduled_spec = replace(spec, source=spec.source | {"update_every": "1d"})
    assert apply_to_rows(scheduled_spec, select_days(12, 13, rows)) is None
    assert "run featurelab refresh" in apply_to_rows(scheduled_spec, select_days(14, 15, rows))
    partly_labelled_rows = pl.concat(
        [select_days(0, 10), select_days(14, 15, rows)], how="diagonal"
    )
    assert "run featurelab refresh" in apply_to_rows(scheduled_spec, partly_labelled_rows)


def write_partitions_by_arrival(commands, days):
    """Write daily partitions in which every 50th row arrives two days late."""
    delay_days = (pl.int_range(pl.len()) % 50 == 0) * 2
    log = LOG.with_columns(arrival=(pl.col("t") - START) // DAY + delay_days)
    for day in days:
        rows = log.filter(arrival=day).drop("arrival")
        write_table(rows, commands.log_directory / f"dt={format_date(day)}", "part-0.parquet")


def test_late_rows_of_expired_partitions_do_not_change_state_or_outputs(get_spec, commands):
    write_partitions_by_arrival(commands, range(20))
    spec, expected_features = commands.run_refresh(get_spec()), commands.run_apply(get_spec())
    commands.remove_days(range(15))
    assert commands.run_refresh(spec).digest == spec.digest
    assert commands.run_apply(get_spec()).equals(expected_features)
    assert commands.run_apply(spec).equals(expected_features)


def test_partly_expired_partition_is_not_treated_as_correction(get_spec, commands):
    commands.write_days(range(9, 12))
    partition_directory = commands.log_directory / f"dt={format_date(8)}"
    for part_index in range(3):
        write_table(
            select_days(8, 9).gather_every(3, part_index),
            partition_directory,
            f"part-{part_index}.parquet",
        )
    expected_features = commands.run_apply(get_spec())
    (partition_directory / "part-1.parquet").unlink()
    assert commands.run_apply(get_spec()).equals(expected_features)
    assert "either expired or been deleted" in commands.run_refresh(get_spec())


def test_apply_accepts_compaction_and_rejects_truncation(get_spec, commands):
    commands.write_days([8, 9, 11])
    for half_day_index in range(2):
        rows = select_days(10 + half_day_index / 2, 10.5 + half_day_index / 2)
        write_table(
            rows,
            commands.log_directory / f"dt={format_date(10)}" / f"half={half_day_index}",
            "part-0.parquet",
        )
    expected_features = commands.run_apply(get_spec())
    commands.remove_days([10])
    commands.write_days([10])
    assert commands.run_apply(get_spec()).equals(expected_features)
    commands.write_days([11], select_days(11, 12).head(100))
    assert f"{format_date(11)} has 100 rows" in commands.run_apply(get_spec())


def add_region_column(small_fraction, log=LOG):
    is_small = pl.col("user_id") < 40 * small_fraction
    return log.with_columns(region=pl.when(is_small).then(1).otherwise(2))


def write_regions(commands, log, days_by_region, offset=0):
    """Replace the log with the partitions in `days_by_region`, shifted by `offset` days."""
    shutil.rmtree(commands.log_directory, ignore_errors=True)
    for region, days in days_by_region.items():
        for day in days:
            rows = select_days(day + offset, day + offset + 1, log).filter(region=region)
            partition_directory = (
                commands.log_directory / f"region={region}" / f"dt={format_date(day)}"
            )
            write_table(rows.drop("region"), partition_directory, "part-0.parquet")


@pytest.mark.parametrize(("small_fraction", "offset"), [(0.5, 0), (0.05, 0), (0.5, -0.25)])
def test_refresh_retains_stored_rows_of_region_with_shorter_retention(
    get_spec, get_expected_digest, commands, small_fraction, offset
):
    spec = get_spec()
    for end_day in (11, 12):
        days_by_region = {1: range(end_day - 3, end_day), 2: range(end_day - 8, end_day)}
        write_regions(commands, add_region_column(small_fraction), days_by_region, offset)
        spec = commands.run_refresh(spec)
        assert spec.digest == get_expected_digest(end_day + offset)


def test_refresh_rejects_changed_rows_on_partly_expired_day(get_spec, commands):
    is_flipped = pl.int_range(pl.len()).is_between(600 * 7 + 200, 600 * 7 + 300)
    corrected_log = add_region_column(0.5).with_columns(y=(pl.col("y") + is_flipped) % 2)
    write_regions(commands, corrected_log, {1: range(8, 11), 2: range(3, 11)})
    assert f"changed rows on {format_date(7)}" in commands.run_refresh(get_spec())
    write_regions(commands, add_region_column(0.25), {1: range(11, 14), 2: range(6, 14)})
    assert f"changed rows on {format_date(10)}" in commands.run_refresh(get_spec())


def test_refresh_applies_earlier_deletions_despite_new_region(get_spec, commands):
    is_new = (pl.col("user_id") < 20) & (pl.col("t") >= START + 9 * DAY)
    log = LOG.filter(pl.col("user_id") != 39)
    regional_log = log.with_columns(region=pl.when(is_new).then(1).otherwise(2))
    write_regions(commands, regional_log, {1: range(9, 12), 2: range(12)})
    expected_spec = refresh_with_rows(get_spec(), select_days(0, 12, log))
    assert commands.run_refresh(get_spec()).digest == expected_spec.digest


def test_refresh_and_apply_accept_delta_table_with_per_region_retention(
    get_spec, get_expected_digest, commands
):
    dates = pl.from_epoch("t").dt.date().cast(pl.String)
    log = add_region_column(0.5).with_columns(dt=dates)
    write_deltalake(
        commands.log_directory, select_days(0, 11, log).to_arrow(), partition_by=["region", "dt"]
    )
    commands.run_apply(get_spec())
    DeltaTable(commands.log_directory).delete(
        f"dt < '{format_date(4)}' OR region = 1 AND dt < '{format_date(9)}'"
    )
    write_deltalake(commands.log_directory, select_days(11, 12, log).to_arrow(), mode="append")
    spec = commands.run_refresh(get_spec())
    assert spec.digest == get_expected_digest(12)
    expected_features = spec.backfill(select_days(0, 12))
    actual_features = commands.run_apply(spec).select(expected_features.columns)
    assert actual_features.sort(pl.all()).equals(expected_features.sort(pl.all()))


def test_refresh_accepts_and_persists_duplicate_file_at_tolerance_2_5(get_spec, commands):
    for partition_index in range(8 * 8, 8 * 12):
        write_table(
            select_days(partition_index / 8, (partition_index + 1) / 8),
            commands.log_directory,
            f"{partition_index}.parquet",
        )
    shutil.copy(commands.log_directory / "84.parquet", commands.log_directory / "84-copy.parquet")
    assert "two files contain the same" in commands.run_refresh(
        get_spec(), None, "--jump-tolerance", 2.4
    )
    spec = commands.run_refresh(get_spec(), None, "--jump-tolerance", 2.5)
    rows = pl.concat([select_days(0, 12), select_days(84 / 8, 85 / 8)])
    assert spec.digest == refresh_with_rows(get_spec(), rows).digest
    assert commands.run_refresh(spec).digest == spec.digest


@pytest.mark.parametrize(
    "duplicate_rows",
    [select_days(10.9, 11), select_days(10, 11).gather_every(4)],
    ids=["overlapping export", "scattered rows"],
)
def test_refresh_and_apply_reject_overlapping_files_until_accepted(
    get_spec, commands, duplicate_rows
):
    commands.write_days(range(11))
    rows = pl.concat([duplicate_rows, select_days(11, 12)])
    write_table(rows, commands.log_directory / f"dt={format_date(11)}", "part-0.parquet")
    expected_message = (
        f"on {format_date(10)}, about {len(duplicate_rows)} rows repeat those of another file"
    )
    assert expected_message in commands.run_refresh(get_spec())
    assert expected_message in commands.run_apply(get_spec())
    spec = commands.run_refresh(get_spec(), None, "--jump-tolerance", 2.5)
    assert commands.run_refresh(spec).digest == spec.digest


@pytest.mark.parametrize("log_kind", ["sessions", "plain dates", "retries"])
def test_refresh_accepts_legitimate_duplicate_rows_across_files(tmp_path, commands, log_kind):
    row_indices = pl.int_range(pl.len())
    log = {
        # A request's two rows differ only in `position`, which no history feature reads.
        "sessions": LOG[np.arange(len(LOG)) // 2 * 2].with_columns(position=row_indices % 2),
        "plain dates": LOG.with_columns(
            pl.col("t") // DAY * DAY, pl.col("user_id") % 2, pl.col("price").sign().clip(0) + 0.0
        ),
        "retries": pl.concat([LOG, LOG.gather_every(100)]).sort("t"),
    }[log_kind]
    stateless_spec = fit_history_spec(tmp_path / "fit", log, allow_copies=True)
    spec = refresh_with_rows(stateless_spec, select_days(0, 10, log), tolerance=10)
    for day in range(8, 12):
        for part_index in range(3):  # round-robin, as Spark's repartition does
            rows = select_days(day, day + 1, log).gather_every(3, part_index)
            write_table(
                rows,
                commands.log_directory / f"dt={format_date(day)}",
                f"part-{part_index}.parquet",
            )
    assert (
        commands.run_refresh(spec).digest == refresh_with_rows(spec, select_days(0, 12, log)).digest
    )


@pytest.mark.parametrize("method", ["transform", "backfill"])
def test_backfill_accepts_none_as_skip_dates(get_spec, method):
    backfill, rows = getattr(get_spec(), method), select_days(0, 11)
    assert backfill(rows, skip_dates=None).equals(backfill(rows))


@pytest.mark.parametrize("method", ["transform", "backfill"])
def test_backfill_rejects_none_as_tolerance(get_spec, method):
    backfill, rows = getattr(get_spec(), method), select_days(0, 11)
    with pytest.raises(FeaturelabError, match="jump_tolerance = None: must be a number above zero"):
        backfill(rows, jump_tolerance=None)
