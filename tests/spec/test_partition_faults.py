"""Test `refresh` and `apply` with randomly injected late, corrupt and expired partitions."""

import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
from specs import START, fit_history_spec, generate_timed_log, refresh_with_rows

from featurelab import CrossSpec
from featurelab.cli import main
from featurelab.spec.state.backfill import compute_outputs
from featurelab.spec.state.calendar import format_day
from featurelab.spec.state.reader import read_log

DAY, FITTED_DAYS, DAY_COUNT = 86_400, 8, 30
LOG = generate_timed_log(200 * DAY_COUNT, DAY_COUNT).with_row_index("row")
PARTITIONS = LOG.with_columns(day=(pl.col("t") - START) // DAY).partition_by(
    "day", include_key=False
)
CALENDARS = [(DAY, 0, "UTC"), (DAY, 5, "America/New_York"), (3600, 0, "+05:30")]


class PartitionSimulator:
    """A directory of daily partitions, with one method per delivery event or fault."""

    def __init__(self, directory, rng):
        self.directory, self.rng = directory, rng
        self.rows_by_day, self.missing_days, self.corrupt_days = {}, set(), set()
        self.next_day = 0
        for _ in range(FITTED_DAYS):
            self.deliver_partition()

    def write_partition(self, day, *parts):
        partition_directory = self.directory / f"dt={format_day(START // DAY + day)}"
        shutil.rmtree(partition_directory, ignore_errors=True)
        self.rows_by_day.pop(day, None)
        for part_index, part in enumerate(parts):
            partition_directory.mkdir(parents=True, exist_ok=True)
            part.write_parquet(partition_directory / f"part-{part_index}.parquet")
            self.rows_by_day[day] = pl.concat(parts)

    def choose_recent_day(self):
        return int(self.rng.choice(sorted(self.rows_by_day)[-6:]))

    def deliver_partition(self):
        self.write_partition(self.next_day, PARTITIONS[self.next_day])
        self.next_day += 1

    def delay_partition(self):
        self.missing_days.add(self.next_day)
        self.next_day += 1

    def duplicate_partition(self):
        self.corrupt_days.add(day := self.choose_recent_day())
        self.write_partition(day, PARTITIONS[day], PARTITIONS[day])

    def rewrite_partition(self):
        day = self.choose_recent_day()
        rows = PARTITIONS[day].filter(self.rng.random(len(PARTITIONS[day])) < 0.9)
        is_flipped = pl.Series(self.rng.random(len(rows)) < 0.1)
        self.write_partition(day, rows.with_columns(y=(pl.col("y") + is_flipped) % 2))

    def truncate_partition(self):
        self.corrupt_days.add(day := self.choose_recent_day())
        self.write_partition(day, PARTITIONS[day].head(int(self.rng.uniform(0.05, 0.9) * 200)))

    def remove_partition(self):
        if len(self.rows_by_day) > 2:
            self.missing_days.add(day := self.choose_recent_day())
            self.write_partition(day)

    def expire_partitions(self):
        for day in sorted(self.rows_by_day)[: -int(self.rng.integers(2, 6))]:
            if day not in self.corrupt_days:
                self.write_partition(day)

    def repair_partitions(self):
        for day in self.missing_days | self.corrupt_days:
            self.write_partition(day, PARTITIONS[day])
        self.missing_days, self.corrupt_days = set(), set()

    def apply_random_event(self):
        events = [
            self.delay_partition,
            self.duplicate_partition,
            self.rewrite_partition,
            self.truncate_partition,
            self.remove_partition,
        ]
        events += [
            self.deliver_partition,
            self.deliver_partition,
            self.expire_partitions,
            self.repair_partitions,
            self.repair_partitions,
        ]
        (event := events[self.rng.integers(len(events))])()
        return event.__name__


def compute_reference_backfill(stateless_spec, rows, max_period):
    """Return the history features of `rows`, without stored state or completeness checks."""
    log = read_log(stateless_spec, [rows])
    return pl.DataFrame(compute_outputs(stateless_spec, log, np.minimum(log.periods, max_period)))


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_state_matches_backfill(spec, stateless_spec, rows):
    """Assert that `spec` serves the same features as a backfill of `rows` at the cutoff time."""
    cutoff_time = spec.history.calendar.get_period_start(spec.history.period)
    request_rows = rows.with_columns(t=pl.lit(cutoff_time, pl.Int64), y=None)
    expected_features = compute_reference_backfill(
        stateless_spec, pl.concat([rows, request_rows], how="vertical_relaxed"), 10**6
    )
    actual_features = spec.cross_columns(request_rows.drop("y")).select(expected_features.columns)
    assert actual_features.equals(expected_features.tail(len(request_rows)).cast(pl.Int32))


def assert_outputs_match_backfill(output_directory, stateless_spec, rows, applied_rows):
    actual_rows = pl.read_parquet(
        sorted(output_directory.rglob("*.parquet")), hive_partitioning=False
    )
    assert actual_rows.select(LOG.columns).equals(applied_rows)
    expected_rows = rows.hstack(
        compute_reference_backfill(stateless_spec, rows, 10**6).cast(pl.Int32)
    )
    expected_rows = expected_rows.filter(pl.col("row").is_in(actual_rows["row"].implode()))
    assert actual_rows.select(expected_rows.columns).equals(expected_rows)


def concat_days(rows_by_day):
    return pl.concat([rows_by_day[day] for day in sorted(rows_by_day)])


def simulate_deliveries(directory, calendar, seed, step_count):
    """Run `step_count` steps of random events, and return counts of the command results.

    The counts are keyed by `(command, exit_code)`.
    """
    stateless_spec = fit_history_spec(directory / "fit", LOG.drop("row"), *calendar)
    simulator, output_directory = (
        PartitionSimulator(directory / "log", np.random.default_rng(seed)),
        directory / "outputs",
    )
    refresh_with_rows(stateless_spec, concat_days(simulator.rows_by_day)).save(
        spec_path := directory / "spec"
    )
    state_days, applied_days, exit_code_counts = dict(simulator.rows_by_day), {}, Counter()
    for step_index in range(step_count + 1):
        events = [simulator.apply_random_event() for _ in range(min(step_index, 2))]
        if step_index == step_count:
            simulator.repair_partitions()
        print(step_index, events, sorted(simulator.rows_by_day))

        new_path = directory / f"spec-{step_index}"
        arguments = ["refresh", spec_path, "--data", simulator.directory, "--out", new_path]
        if refresh_exit_code := main(list(map(str, arguments))):
            assert not new_path.exists()
        else:
            spec_path, state_days = new_path, state_days | simulator.rows_by_day
            assert_state_matches_backfill(
                CrossSpec.load(spec_path), stateless_spec, concat_days(state_days)
            )

        previous_files = read_files(output_directory)
        if apply_exit_code := main(
            list(map(str, ["apply", spec_path, simulator.directory, output_directory]))
        ):
            assert read_files(output_directory) == previous_files
        else:
            applied_days |= simulator.rows_by_day
            assert_outputs_match_backfill(
                output_directory,
                stateless_spec,
                concat_days(state_days | applied_days),
                concat_days(applied_days),
            )
        exit_code_counts.update([("refresh", refresh_exit_code), ("apply", apply_exit_code)])
    return exit_code_counts


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]
)
def test_refresh_and_apply_match_backfill_or_fail_atomically(tmp_path, seed):
    exit_code_counts = simulate_deliveries(
        tmp_path, CALENDARS[seed % len(CALENDARS)], seed, step_count=10
    )
    assert exit_code_counts["refresh", 0] > 1 and exit_code_counts["apply", 0] > 1
