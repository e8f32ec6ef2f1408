"""Readers and splits for the public benchmark tables, which the user downloads to a directory."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from featurelab.io.files import Layout, read_batches
from featurelab.presets import PRESETS

AMAZON_IDS = (
    "RESOURCE,MGR_ID,ROLE_ROLLUP_1,ROLE_ROLLUP_2,ROLE_DEPTNAME,ROLE_TITLE,ROLE_FAMILY_DESC,"
    "ROLE_FAMILY,ROLE_CODE"
)
KUAIRAND_CATEGORIES = ["tab", "music_type", "is_live_streamer", "is_video_author"]
KUAIRAND_CATEGORIES += [f"onehot_feat{i}" for i in range(18)]
HEADERLESS = Layout(header=False)


@dataclass(frozen=True)
class Table:
    files: list[str]
    settings: dict[str, Any]  # only the label, the column types, and columns to drop
    layout: Layout = field(default_factory=Layout)


TABLES = {
    # The play time is known only after the click.
    "kuairand": Table(
        ["kuairand.parquet"],
        {
            "label": "is_click",
            "time": "time_ms",
            "drop": "play_time_ms",
            "categorical": KUAIRAND_CATEGORIES,
        },
    ),
    "criteo": Table(
        ["criteo.txt"], {"preset": "criteo"}, Layout(False, PRESETS["criteo"].column_names)
    ),
    # DepTime is the actual departure, which is known only after the flight has left.
    "airline": Table(["airline.csv"], {"label": "dep_delayed_15min", "drop": "DepTime"}),
    "amazon": Table(["amazon.csv"], {"label": "ACTION", "categorical": AMAZON_IDS}),
    "frappe": Table(["frappe.libfm"], {"label": "column_0"}),
    "adult": Table(
        ["adult-train.csv", "adult-test.csv"],
        {"label": "column_14", "positive": ">50K,>50K."},
        HEADERLESS,
    ),
}
TABLES["kuairand-lists"] = replace(
    TABLES["kuairand"], files=["kuairand.parquet", "kuairand_histories.parquet"]
)


def read_table(name: str, directory: Path) -> pl.DataFrame:
    table_config = TABLES[name]
    files = [directory / file for file in table_config.files]
    if name == "kuairand-lists":  # adds the users' earlier views and likes
        log, histories = map(pl.read_parquet, files)
        return log.join(histories, on="user_id", how="left", maintain_order="left")
    if name == "frappe":  # libFM's format: a label and ten `id:1` fields
        return pl.read_csv(files[0], separator=" ", has_header=False, infer_schema=False)
    return pl.concat([pl.DataFrame(batch) for batch in read_batches(files, table_config.layout)])


def compute_split_masks(row_count: int, is_development: bool) -> dict[str, np.ndarray]:
    """Return the boolean masks of the fixed training, validation and test split.

    Of every 20 rows, 14 are training rows, 3 are validation rows and 3 are test rows. With
    `is_development`, the test rows are excluded and 3 of the training rows replace them.
    """
    cycle_index = np.arange(row_count) % 20
    train_end, test_start = (11, 11) if is_development else (14, 17)
    return {
        "data": cycle_index < train_end,
        "valid": (cycle_index >= 14) & (cycle_index < 17),
        "test": (cycle_index >= test_start) & (cycle_index < test_start + 3),
    }


def write_split(
    rows: pl.DataFrame, directory: Path, include_header: bool, is_development: bool
) -> dict[str, Path]:
    split_masks = compute_split_masks(len(rows), is_development)
    directory.mkdir(parents=True, exist_ok=True)
    for setting_name, mask in split_masks.items():
        rows.filter(mask).write_csv(
            directory / f"{setting_name}.tsv", separator="\t", include_header=include_header
        )
    return {setting_name: directory / f"{setting_name}.tsv" for setting_name in split_masks}


def build_run_command(settings: dict[str, Any]) -> list[str]:
    flags = [
        value if key == "preset" else f"--{key.replace('_', '-')}={value}"
        for key, value in settings.items()
    ]
    return [sys.executable, "-m", "featurelab", "run", *flags]


def write_temporal_split(
    rows: pl.DataFrame, time_column: str, directory: Path, is_development: bool
) -> dict[str, Any]:
    """Write `rows` sorted by `time_column`, for a temporal split, and return the run settings.

    With `is_development`, the latest 15% of the rows are excluded.
    """
    directory.mkdir(parents=True, exist_ok=True)
    row_count = int(0.85 * len(rows)) if is_development else len(rows)
    rows.sort(time_column, maintain_order=True).head(row_count).write_parquet(
        directory / "data.parquet"
    )
    return {"data": directory / "data.parquet"}


def write_month_split(airline_table: pl.DataFrame, directory: Path) -> dict[str, Any]:
    """Write `airline_table` to `directory` with a date column, and return the run settings.

    The date is used for a temporal split. The table has no year, so all dates are in 2000.
    """
    month, day = (
        pl.col(column_name).str.strip_prefix("c-").cast(int)
        for column_name in ("Month", "DayofMonth")
    )
    directory.mkdir(parents=True, exist_ok=True)
    airline_table.with_columns(date=pl.date(2000, month, day)).write_parquet(
        directory / "data.parquet"
    )
    return {"data": directory / "data.parquet", "time": "date"}


# name -> files, whether they have a header, the label, and columns to drop
SMALL_TABLES = {
    "bike": (["bike_hour.csv"], True, "cnt", ["casual", "registered", "instant", "dteday"]),
    "california": (["california_housing.csv"], True, "median_house_value", ["ocean_proximity"]),
    "wine": (["winequality-red.csv", "winequality-white.csv"], False, "column_11", []),
    "abalone": (["abalone.csv"], False, "column_8", []),
    "adult": (["adult-train.csv", "adult-test.csv"], False, "column_14", []),
    "churn": (["telco_churn.csv"], True, "Churn", ["customerID"]),
    "madelon": (["madelon.csv.gz"], True, "label", []),
    "letter": (["letter.csv"], True, "class", []),
}


def read_small_table(name: str, directory: Path) -> tuple[pl.DataFrame, np.ndarray]:
    """Return `(X, y)` of the table `name`. X contains strings, so that featurelab infers the types.

    For the `wine` table, the color is added as a 12th feature.
    """
    files, has_header, label_column, dropped_columns = SMALL_TABLES[name]
    frames = [
        pl.concat(map(pl.DataFrame, read_batches([directory / file], Layout(has_header))))
        for file in files
    ]
    if name == "wine":
        frames = [frame.with_columns(white=file_index) for file_index, frame in enumerate(frames)]
    rows = pl.concat(frames)
    y = rows[label_column].str.strip_chars(" .")
    is_regression = name in ("bike", "california", "wine", "abalone")
    return rows.drop(label_column, *dropped_columns), (
        y.cast(float) if is_regression else y
    ).to_numpy()
