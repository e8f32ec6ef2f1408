"""Compare a history backfill with the equivalent DuckDB window query, on a generated log.

Each implementation runs in a separate process, reads the same Parquet file, and writes the input
rows with their features.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from criteo_logs import measure_command
from fitting import fit_windows

from featurelab.data.dataset import Dataset
from featurelab.data.prepare import prepare_dataset
from featurelab.settings import Settings, parse_period_seconds
from featurelab.spec.codes import FIRST
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.scalars import DAY
from featurelab.spec.state.aggregations import Aggregation, Count, Rate, Recency
from featurelab.spec.state.calendar import Calendar
from featurelab.spec.state.features import get_window_lookup

START_TIME, DAY_COUNT, FIT_ROW_COUNT = 1_704_067_200, 28, 200_000
SMOOTHED_RATE = partial(Rate, prior_rate=0.1, prior_rows=20.0)
FEATURES: list[tuple[tuple[str, ...], Callable[..., Aggregation], int]] = [  # horizons in days
    (("user_id",), SMOOTHED_RATE, 28),
    (("user_id",), Count, 3),
    (("user_id",), Recency, 7),
    (("ad_id",), SMOOTHED_RATE, 28),
    (("ad_id",), SMOOTHED_RATE, 1),
    (("user_id", "site_id"), SMOOTHED_RATE, 28),
    (("ad_id", "site_id"), SMOOTHED_RATE, 7),
]
DUCKDB_SCRIPT = (
    "import duckdb, sys; duckdb.connect(config={'temp_directory': sys.argv[2]}).sql(sys.argv[1])"
)


def generate_log(row_count: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    cardinalities = {"user_id": row_count // 20, "ad_id": row_count // 200, "site_id": 30}
    id_columns = {
        column_name: (cardinality * rng.random(row_count) ** 2).astype(np.int32)
        for column_name, cardinality in cardinalities.items()
    }
    timestamps = START_TIME + np.sort(rng.integers(DAY_COUNT * DAY, size=row_count))
    return pl.DataFrame(
        {**id_columns, "time": timestamps, "click": (rng.random(row_count) < 0.1).astype(np.int8)}
    )


def fit_history_spec(log: pl.DataFrame, work_directory: Path, period: int) -> CrossSpec:
    log.gather_every(max(1, len(log) // FIT_ROW_COUNT)).write_parquet(
        work_directory / "sample.parquet"
    )
    (work_directory / "data").mkdir(exist_ok=True)
    prepare_dataset(
        work_directory / "data",
        Settings.build(data=work_directory / "sample.parquet", label="click", time="time"),
    )
    dataset, calendar = (
        Dataset(work_directory / "data"),
        Calendar.from_first_time(START_TIME, period, 0, "UTC", ()),
    )
    windows = [
        (key, create_aggregation(horizon=horizon_days * DAY // period))
        for key, create_aggregation, horizon_days in FEATURES
    ]
    return fit_windows(dataset, calendar, windows)


def build_window_query(spec: CrossSpec, input_path: Path, output_path: Path) -> str:
    assert spec.history
    period, aggregate_expressions = spec.history.calendar.period, []
    lag_periods = spec.history.calendar.lag // period
    for cross in spec.crosses:
        aggregation = cross.aggregation
        assert aggregation
        window_clause = (
            f"OVER (PARTITION BY {', '.join(cross.field_names)} ORDER BY period "
            f"RANGE BETWEEN {aggregation.horizon + lag_periods} PRECEDING "
            f"AND {1 + lag_periods} PRECEDING)"
        )
        match aggregation:
            case Rate(prior_rows=prior_rows, prior_rate=prior_rate):
                positive_count_sql = f"sum(click) {window_clause} + {prior_rows * prior_rate:.17e}"
                aggregate_sql = (
                    f"({positive_count_sql}) / (count(*) {window_clause} + {prior_rows:e})"
                )
            case Count():
                aggregate_sql = f"nullif(count(*) {window_clause}, 0)"
            case Recency():
                aggregate_sql = f"period - {1 + lag_periods} - max(period) {window_clause}"
            case _:
                raise ValueError(f"aggregation must be Rate, Count or Recency, got {aggregation!r}")
        aggregate_expressions.append(f"{aggregate_sql} AS {cross.name}")
    bucket_expressions = []
    for cross in spec.crosses:
        comparison_terms = [
            f"({cross.name} > {edge:.17e})::INT" for edge in get_window_lookup(cross).edges
        ]
        bucket_expressions.append(
            f"coalesce({FIRST} + {' + '.join(comparison_terms)}, 0) AS {cross.name}"
        )
    source_query = f"SELECT *, (time - {START_TIME}) // {period} AS period FROM '{input_path}'"
    aggregate_query = (
        f"SELECT * EXCLUDE period, {', '.join(aggregate_expressions)} FROM ({source_query})"
    )
    bucket_query = f"SELECT * REPLACE ({', '.join(bucket_expressions)}) FROM ({aggregate_query})"
    return f"SET enable_progress_bar = false; COPY ({bucket_query}) TO '{output_path}'"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--update-every", default="1d")
    parser.add_argument("--alone", action="store_true", help="skip the DuckDB comparison")
    args = parser.parse_args()
    (spec_directory := args.work / f"{args.rows}-{args.update_every}" / "spec").mkdir(parents=True)
    input_path, featurelab_path, duckdb_path = (
        spec_directory.parent / f"{file_stem}.parquet" for file_stem in ("log", "ours", "theirs")
    )
    (log := generate_log(args.rows)).write_parquet(input_path)
    (
        spec := fit_history_spec(
            log, spec_directory.parent, parse_period_seconds(args.update_every)
        )
    ).save(spec_directory)
    del log
    command = [
        sys.executable,
        "-m",
        "featurelab",
        "apply",
        *map(str, (spec_directory, input_path, featurelab_path)),
    ]
    print("featurelab: {:.1f} s, {:.1f} GB".format(*measure_command(command)))
    if not args.alone:
        query = build_window_query(spec, input_path, duckdb_path)
        print(
            "DuckDB: {:.1f} s, {:.1f} GB".format(
                *measure_command(
                    [sys.executable, "-c", DUCKDB_SCRIPT, query, str(spec_directory.parent)]
                )
            )
        )
        output_tables = [pl.read_parquet(file) for file in (featurelab_path, duckdb_path)]
        featurelab_output, duckdb_output = (
            table.cast(pl.Int64).sort(table.columns) for table in output_tables
        )
        print(
            "The outputs are equal."
            if featurelab_output.equals(duckdb_output)
            else "The outputs differ."
        )


if __name__ == "__main__":
    main()
