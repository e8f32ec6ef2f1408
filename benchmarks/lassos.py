"""Evaluate the lasso methods on three datasets.

The datasets are Breheny's simulation, a wide generated table, and PM2.5 measurements of five
cities.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs

from featurelab import find_interactions
from featurelab.estimators import PliableLassoRegressor

METHODS = ("all_pairs_lasso", "hierarchical_lasso", "reluctant_lasso")
CITIES = ("Beijing", "Chengdu", "Guangzhou", "Shanghai", "Shenyang")


def generate_dataset(
    row_count: int, feature_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    return X, X[:, 0] + X[:, 3] - X[:, 0] * X[:, 1] + rng.normal(size=row_count)


def run_simulation(_: Path) -> None:
    for method_name in METHODS:
        rankings = [
            find_interactions(*generate_dataset(70, 20, seed), method_name) for seed in range(100)
        ]
        has_true_pair = np.array([(0, 1) in ranking.pairs for ranking in rankings])
        top_1_count = sum(bool(ranking) and ranking[0].fields == (0, 1) for ranking in rankings)
        mean_false_count = np.mean([len(ranking) for ranking in rankings] - has_true_pair)
        print(
            f"{method_name}: true pair in {has_true_pair.sum()}, first in {top_1_count}, "
            f"{mean_false_count:.1f} false",
            flush=True,
        )


def benchmark_wide_table(_: Path) -> None:
    for method_name in METHODS[1:]:
        start_cpu_time = time.process_time()
        ranking = find_interactions(*generate_dataset(500, 5000, 0), method_name)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        cpu_seconds = time.process_time() - start_cpu_time
        print(
            f"{method_name}: {ranking[0].fields} of {len(ranking)}, "
            f"{cpu_seconds:.0f} CPU s, {peak_gb:.1f} GB"
        )


def analyze_pollution(table_directory: Path) -> None:
    """Fit the pliable lasso to daily means, and print the PM2.5 slopes by city.

    Each slope is per standard deviation of its column.
    """
    weather_columns = ["DEWP", "HUMI", "PRES", "TEMP", "Iws", "precipitation"]
    numeric_columns = pl.col("PM_US Post", *weather_columns).cast(float, strict=False)
    wind_indicators = [
        (pl.col("cbwd") == wind_direction).alias(wind_direction)
        for wind_direction in ("NW", "NE", "SE", "SW")
    ]
    city_tables = []
    for city in CITIES:
        [city_file] = [
            path
            for path in (table_directory / "pm25").iterdir()
            if city.lower() in path.name.lower()
        ]
        hourly_rows = pl.read_csv(city_file, infer_schema=False).with_columns(
            numeric_columns, *wind_indicators
        )
        hourly_rows = hourly_rows.filter(
            pl.col("DEWP") > -100, pl.col("precipitation") < 500
        )  # sentinels
        daily_means = hourly_rows.group_by("year", "month", "day", maintain_order=True).agg(
            cs.by_dtype(pl.Float64, pl.Boolean).mean()
        )
        columns = ["PM_US Post", "month", *weather_columns, "NW", "NE", "SE", "SW"]
        city_tables.append(daily_means.select(columns, city=pl.lit(city)).drop_nulls())
    rows = pl.concat(city_tables)
    X, y = rows.drop("PM_US Post"), rows["PM_US Post"]
    model = PliableLassoRegressor(modifiers=["city"], categorical=["month"]).fit(X, y)
    print(f"{len(rows):,} days, R² {model.score(X, y):.2f}")
    for column_name in ("HUMI", "NW"):
        X_shifted = X.with_columns(pl.col(column_name) + pl.col(column_name).std())
        slopes = model.predict(X_shifted) - model.predict(X)
        print(
            column_name,
            {city: round(float(slopes[X["city"] == city].mean()), 1) for city in CITIES},
        )


def main() -> None:
    benchmarks = {
        "simulation": run_simulation,
        "wide": benchmark_wide_table,
        "pollution": analyze_pollution,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="directory that contains pm25/")
    parser.add_argument("--parts", nargs="+", choices=list(benchmarks), default=list(benchmarks))
    args = parser.parse_args()
    for benchmark_name in args.parts:
        benchmarks[benchmark_name](args.tables)


if __name__ == "__main__":
    main()
