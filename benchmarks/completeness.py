"""Measure how often the completeness check fails a refresh, on intact and truncated real logs.

A spec aggregates the first days of a log. The spec is then refreshed with each later day
separately, and the full log is backfilled from the initial state. Each day is also tested with the
last 80% of its rows removed.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import polars as pl
from fitting import fit_windows

from featurelab.data.dataset import Dataset
from featurelab.data.prepare import prepare_dataset
from featurelab.errors import FeaturelabError
from featurelab.settings import Settings, parse_period_seconds
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.scalars import DAY
from featurelab.spec.state.aggregations import Rate
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.completeness import CheckOptions
from featurelab.spec.state.reader import read_log
from featurelab.spec.state.refresh import refresh_state

FIT_ROW_COUNT, HORIZON_DAYS = 50_000, 28


class Trial(NamedTuple):
    name: str
    log: pl.DataFrame  # `time` in UTC, `label`, `key` and `other`
    time_zone: str
    first_day_count: int


def read_trials(directory: Path) -> list[Trial]:
    trials = []
    for trial_name, relative_path in {
        "14 days": "kuairand.parquet",
        "30 days": "kuairand_pure/events.parquet",
    }.items():
        log = pl.scan_parquet(directory / relative_path).select(
            time=pl.from_epoch("time_ms", "ms").dt.replace_time_zone("UTC"),
            label="is_click",
            key="video_id",
            other="tab",
        )
        trials += [
            Trial(f"KuaiRand, {trial_name}", log.collect(), time_zone, 3)
            for time_zone in ("Asia/Shanghai", "UTC")
        ]
    labels, enrolments = (
        pl.read_parquet(directory / f"oulad/{trial_name}.parquet")
        for trial_name in ("labels_day60", "enrolments")
    )
    oulad_log = labels.join(enrolments, on="enrolment_id").select(
        pl.col("time").dt.replace_time_zone("UTC"),
        label=pl.col("final_result").is_in(["Fail", "Withdrawn"]),
        key="region",
        other="code_module",
    )
    return [*trials, Trial("OULAD enrolments", oulad_log, "UTC", 1)]


def fit_empty_spec(trial: Trial, period: int, directory: Path) -> CrossSpec:
    sample_rows = trial.log.gather_every(max(1, len(trial.log) // FIT_ROW_COUNT))
    sample_rows.write_parquet(sample_path := directory / "sample.parquet")
    prepare_dataset(
        directory,
        Settings.build(
            data=sample_path,
            label="label",
            time="time",
            categorical="key",
            time_zone=trial.time_zone,
            allow_copies=True,
        ),
    )
    dataset, start_time = Dataset(directory), trial.log.select(pl.min("time").dt.epoch("s")).item()
    calendar = Calendar.from_first_time(start_time, period, 0, trial.time_zone, ())
    aggregation = Rate(horizon=HORIZON_DAYS * DAY // period, prior_rate=0.4, prior_rows=5.0)
    return fit_windows(dataset, calendar, [(["key"], aggregation)])


def try_refresh_spec(spec: CrossSpec, rows: pl.DataFrame, tolerance: float = 1) -> CrossSpec | str:
    """Return `spec` refreshed with `rows`, or the error message if the refresh fails."""
    log = read_log(spec, [rows])
    assert log
    try:
        return refresh_state(spec, log, CheckOptions(tolerance))
    except FeaturelabError as error:
        return str(error)


def run_trial(trial: Trial, update_every: str) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        empty_spec = fit_empty_spec(
            trial, parse_period_seconds(update_every), Path(temporary_directory)
        )
    dated_log = trial.log.sort("time").with_columns(
        day=pl.col("time").dt.convert_time_zone(trial.time_zone).dt.date()
    )
    daily_logs, first_day_count = dated_log.partition_by("day"), trial.first_day_count
    spec = initial_spec = try_refresh_spec(empty_spec, pl.concat(daily_logs[:first_day_count]))
    assert isinstance(spec, CrossSpec) and isinstance(initial_spec, CrossSpec), spec
    failures, open_count, detected_count = [], 0, 0
    for rows, next_rows in zip(
        daily_logs[first_day_count:], [*daily_logs[first_day_count + 1 :], None], strict=True
    ):
        if next_rows is not None:
            truncated_log = pl.concat([rows.head(len(rows) // 5), next_rows])
            detected_count += isinstance(try_refresh_spec(spec, truncated_log), str)
        if isinstance(refresh_result := try_refresh_spec(spec, rows), str):
            failures.append(refresh_result)
            refresh_result = try_refresh_spec(spec, rows, tolerance=1e6)
        assert isinstance(refresh_result, CrossSpec) and refresh_result.cutoff, refresh_result
        spec, open_count = (
            refresh_result,
            open_count + (refresh_result.cutoff.date() <= rows["day"][0]),
        )
    initial_spec.transform(trial.log)
    print(
        f"{trial.name}, {trial.time_zone}, every {update_every}: {len(failures)} of "
        f"{len(daily_logs) - first_day_count} refreshes failed and {open_count} left the day open; "
        f"{detected_count} of {len(daily_logs) - first_day_count - 1} truncated days failed",
        *failures,
        sep="\n  ",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory of the public tables")
    parser.add_argument("--update-every", nargs="+", default=["1d", "1h"])
    arguments = parser.parse_args()
    for trial in read_trials(arguments.data):
        for update_every in arguments.update_every:
            run_trial(trial, update_every)


if __name__ == "__main__":
    main()
