"""Test that every backend returns the same ids for edge-case names, types and values."""

import datetime as dt
import json
import pickle
import runpy
import subprocess
import sys
from decimal import Decimal
from functools import cache

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fitting import add_windows, fit_crosses
from hypothesis import given
from hypothesis import strategies as st
from specs import (
    START,
    create_code_feature,
    create_spec,
    fit_grouped_spec,
    fit_history_spec,
    fit_list_spec,
    generate_list_log,
    generate_timed_log,
    refresh_with_rows,
)
from support import STORED_SPEC, generate_click_log, prepare_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.data.inference import fit_categorical_field, fit_numeric_field
from featurelab.data.times import fit_day_field, read_times
from featurelab.features.refresh import NewRows, refresh_keys
from featurelab.selection.space import CrossSpace
from featurelab.settings import Settings
from featurelab.spec import runtime, scalars, values
from featurelab.spec.backends.onnx.inputs import create_inputs
from featurelab.spec.backends.polars import encode_values
from featurelab.spec.backends.row import expressions
from featurelab.spec.feature import Feature
from featurelab.spec.graph import find_fields
from featurelab.spec.ops import Bucketize, Categorize
from featurelab.spec.state.aggregations import Rate
from featurelab.spec.state.calendar import Calendar

COLUMN_NAMES = [
    "a.b",
    'it\'s, "x" `y` ${z}',
    "^列 é.*$",
    "type",
    "back\\slash",
    "source",
    "code_0",
    "select",
]
STRINGS = ["a_b", "a", "b_c", "c", "NA", "nan", " ", "0870", "870", "1e5", "1.0\n", "-0", "1.00"]
STRINGS += ["it's", '"', "\\", "x\ny", "'); DROP TABLE input; --", "😀", str(2**64), str(2**64 + 1)]
FLOATS = [0.1, -0.0, 1e-5, 1.5e-7, 0.00025, 12345678.5, 1e7, 1e16, 2.0**63, 1e22, np.inf, -np.inf]
NUMBERS = [-2.0, 0.0, 0.1, 0.3, 1.0, 2.5, 1e9, np.inf]
ZONE = "America/Los_Angeles"
START_TIME = dt.datetime(2024, 3, 1)
# Three pools per column: the training values, then two pools of other types and values.
VALUE_POOLS = [
    [
        pl.Series(STRINGS),
        pl.Series([*STRINGS, "", "new", "870.0"]),
        pl.Series(STRINGS).cast(pl.Categorical),
    ],
    [
        pl.Series([1, 2, -3, 16777216, 16777217]),
        pl.Series([1.0, 2, -3, 16777217, np.nan]),
        pl.Series(["1", "2.0", "-3.0", "1.00"]),
    ],
    [
        pl.Series([True, False]),
        pl.Series(["True", "FALSE", "true", "maybe"]),
        pl.Series([1, 0], dtype=pl.Int8),
    ],
    [pl.Series(FLOATS), pl.Series([*FLOATS, np.nan]), pl.Series([0.1, 1e7], dtype=pl.Float32)],
    [
        pl.Series(NUMBERS),
        pl.Series(
            [" 0.1 ", "NA", "1E9", "+1.", ".3", "-Inf", "x", "1_0", "1e999", "0x1", "1d", "\t1"]
        ),
        pl.Series(NUMBERS, dtype=pl.Float32),
    ],
    [
        pl.Series(range(-3, 9)),
        pl.Series([Decimal("1.50"), Decimal("3.00")]),
        pl.Series([True, False]),
    ],
    [
        pl.Series([dt.date(2024, 1, 1), dt.date(2024, 1, 2)]),
        pl.Series(["2024-01-01"]),
        pl.Series([None], dtype=pl.Date),
    ],
    [
        pl.Series([f"{START_TIME + dt.timedelta(day):%d/%m/%Y %H:%M}" for day in range(25)]),
        pl.Series([START_TIME + dt.timedelta(day, 0.5) for day in range(30)]),
        pl.Series([START_TIME.date()]),
    ],
]
CROSS_KEYS = [(0, 1), (1, 2), (2, 3), (2, 4), (2, 5, 6), (0,), (3,), (4,)]


def sample_table(row_count, seed, pool_indices):
    """Return `row_count` rows sampled from the value pools that `pool_indices` selects per column.

    Null is added to every pool except the training pool (index 0) of the time column `select`.
    """
    rng = np.random.default_rng(seed)
    columns = {}
    for column_name, value_pools, pool_index in zip(
        COLUMN_NAMES, VALUE_POOLS, pool_indices, strict=True
    ):
        value_pool = (
            value_pools[pool_index]
            if (column_name, pool_index) == ("select", 0)
            else value_pools[pool_index].extend_constant(None, 1)
        )
        columns[column_name] = value_pool.gather(rng.integers(len(value_pool), size=row_count))
    return pl.DataFrame(columns).with_columns(
        y=rng.integers(2, size=row_count), line=np.arange(row_count)
    )


def build_edge_value_case(directory, encoding, **settings):
    """Return a fitted spec and `(table, expected_ids)` pairs, with ids from the Polars backend."""
    training_rows = sample_table(3000, 0, [0] * 8)
    column_settings = {
        "categorical": COLUMN_NAMES[:4],
        "numeric": COLUMN_NAMES[4:6],
        "drop": "line",
    }
    dataset = prepare_table(training_rows, directory, **column_settings, **settings)
    spec = fit_crosses(dataset, CROSS_KEYS, encoding)
    tables = [sample_table(300, pool_index + 1, [pool_index] * 8) for pool_index in range(3)]
    if encoding != "id":
        raw_rows, validation_split = (
            dataset.read_raw_rows("valid", dataset.raw_columns),
            dataset.load_split("valid"),
        )
        times = read_times(raw_rows["select"], "", "%d/%m/%Y %H:%M") if settings else None
        spec, _ = refresh_keys(
            spec, NewRows(raw_rows, validation_split.labels, validation_split.weights, times)
        )
        tables.append(training_rows[:300])
    return spec, [(table, spec.cross_columns(table)) for table in tables]


def build_group_fold_case(directory):
    spec = fit_grouped_spec(directory, generate_click_log(1500), "user")
    new_rows = generate_click_log(1500, seed=1).with_columns(
        pl.col("site", "user").str.replace("1$", "1 new")
    )
    labels = new_rows["y"].to_numpy().astype(float)
    spec, _ = refresh_keys(spec, NewRows(new_rows, labels, np.ones(len(new_rows)), None))
    table = pl.concat([new_rows[:200], new_rows[200:300].with_columns(user=pl.lit("unseen user"))])
    table = table.with_row_index("line")
    return spec, [(table, spec.cross_columns(table))]


def build_history_case(directory):
    """Return a history spec keyed by the edge-case columns, and `(table, expected_ids)` pairs.

    Only the first table contains the time column.
    """
    log = sample_table(3000, 0, [0] * 8)
    column_settings = {
        "categorical": COLUMN_NAMES[:4],
        "numeric": COLUMN_NAMES[4:6],
        "drop": "line",
    }
    dataset = prepare_table(log, directory, **column_settings, time="select")
    calendar = Calendar.from_first_time(int(dataset.load_times().min()), 86_400, 0, "UTC", ())
    windows = [
        (field_indices, Rate(horizon=28, prior_rate=0.5, prior_rows=3.0))
        for field_indices in CROSS_KEYS
    ]
    spec = add_windows(fit_crosses(dataset, [(0, 2)], "id"), dataset, calendar, windows)
    tables = [
        sample_table(300, pool_index + 1, [pool_index] * 8).drop("select", "y")
        for pool_index in range(3)
    ]
    tables[0] = tables[0].with_columns(select=pl.lit("26/03/2024 00:00"))
    spec = refresh_with_rows(spec, log)
    return spec, [(table, spec.cross_columns(table)) for table in tables]


def load_stored_case(name):
    """Return the spec and the `(table, expected_ids)` pairs of the fixture `name`.

    The ids were recorded when the fixture's format was released, and must not change.
    """
    spec = CrossSpec.load(STORED_SPEC.parent / name / "spec")
    tables = map(pl.read_parquet, sorted((STORED_SPEC.parent / name).glob("rows_*")))
    return spec, [(table.drop(*spec.sizes), table.select(*spec.sizes)) for table in tables]


def build_type_conversion_case():
    """Return a spec and `(table, expected_ids)` pairs that test type conversion.

    All tables contain the same values in different data types, so their expected ids are equal.
    """
    row_indices = pl.int_range(120, eager=True)

    def cycle_values(*texts):
        return pl.Series(texts).gather(row_indices % len(texts))

    epoch_seconds = (row_indices * 7200 + 1_709_881_199 + row_indices % 2).cast(
        pl.Int64
    )  # spans a DST transition
    utc_times = (epoch_seconds * 1000).cast(pl.Datetime("ms", "UTC"))
    local_times = utc_times.dt.convert_time_zone(ZONE)
    text_table = pl.DataFrame(
        {
            "price": cycle_values(
                "0.1", "0.2", "0.3", "1.1", "4.99", "-0.7", "25000000000.5", None
            ),
            "level": cycle_values("0.1", "1.50", "2", "0.00001", "4.99", "0", "\\N"),
            "ad": cycle_values("7", "870", "-3", None, "0"),
            "date": cycle_values("2024-03-01", "2024-03-02", None),
            "start": utc_times.gather(row_indices % 7).dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "epoch": epoch_seconds.cast(pl.String),
            "words": local_times.dt.strftime("%b %-d, %Y %I:%M:%S %p %Z"),
            "digits": local_times.dt.strftime("%y%m%d%H"),
            "excel": (local_times.dt.replace_time_zone(None).dt.epoch("s") / 86400 + 25569).cast(
                str
            ),
        }
    )
    settings = Settings.build(data="X", label="y", time_zone=ZONE, numeric="price")
    fields = []
    for column_name in text_table.columns[:5]:
        value_counts = (
            values.convert_to_text(text_table[column_name])
            .drop_nulls()
            .alias("value")
            .value_counts()
        )
        fit_field = fit_numeric_field if column_name == "price" else fit_categorical_field
        fields.append(fit_field(column_name, value_counts))
    for column_name in text_table.columns[5:]:
        parsed_seconds = read_times(text_table[column_name], column_name, None, ZONE)
        fields.append(
            fit_day_field(
                column_name, text_table[column_name][:100], parsed_seconds[:100], settings
            )
        )
    spec = create_code_spec(fields, text_table)
    expected_ids = spec.cross_columns(text_table)
    assert [column.n_unique() for column in expected_ids] == [8, 7, 5, 3, 7, 11, 11, 11, 11]
    expected_day_codes = local_times.dt.date().rank("dense").clip(upper_bound=11) + 1
    assert all(
        expected_ids[f"{column_name}_id"].to_list() == expected_day_codes.to_list()
        for column_name in text_table.columns[5:]
    )

    numeric_columns = pl.col("price", "level", "ad").replace("\\N", None)
    date_column, naive_times = pl.col("date").str.to_date(), local_times.dt.replace_time_zone(None)
    tables = [
        text_table,
        text_table.with_columns(
            numeric_columns.cast(pl.Float32),
            date_column.cast(pl.Datetime("us")),
            start=utc_times.gather(row_indices % 7).dt.convert_time_zone("Asia/Kolkata"),
            epoch=utc_times.dt.convert_time_zone("Asia/Tokyo"),
            words=epoch_seconds * 1_000_000_000,
            digits=pl.col("digits").cast(pl.Float64),
            excel=pl.col("excel").cast(pl.Float64),
        ),
        text_table.with_columns(
            numeric_columns.cast(pl.Decimal(38, 18)),
            date_column,
            start=local_times.gather(row_indices % 7).dt.strftime("%Y-%m-%d %H:%M:%S%.3f%z"),
            epoch=naive_times,
            words=utc_times.dt.convert_time_zone("Asia/Kolkata").dt.strftime("%+"),
            digits=local_times.dt.date(),
            excel=(epoch_seconds * 1000).cast(pl.Decimal(20, 2)),
        ),
    ]
    return spec, [(table.with_row_index("line"), expected_ids) for table in tables]


def create_code_spec(fields, sample_rows):
    """Return a spec whose outputs are the codes of `fields`."""
    features = [create_code_feature(f"{field.column}_id", field) for field in fields]
    return create_spec(features, sample_rows, time_zone=ZONE)


def build_list_and_time_case(directory, is_timed):
    """Return a spec and `(table, expected_ids)` pairs that test list and time columns.

    All tables contain the same lists and timestamps in different data types.
    """
    log = generate_list_log(3000, [*STRINGS[:8], "😀", "back\\slash", "7"])
    spec, rows = fit_list_spec(directory, log, ZONE, is_timed), log[-150:].drop("y")
    # A shift of 250 days moves the rows from daylight saving time to standard time.
    shifted_times = pl.col("t", "joined") + dt.timedelta(days=1.5 if is_timed else 250)
    rows = rows.with_columns(shifted_times).with_row_index("line")
    rows = rows.with_columns(t=pl.when(pl.col("line") % 9 > 0).then("t"))
    expected_ids = spec.cross_columns(rows)
    assert expected_ids.select(pl.all().n_unique() > 1).to_numpy().all()
    tags_column, seen_items = pl.col("tags"), pl.col("seen").cast(pl.List(pl.String))
    quoted_tags = tags_column.list.eval("'" + pl.element() + "'").list.join(", ")
    tables = [
        rows,
        rows.with_columns(
            pl.col("t", "joined").dt.epoch("ms"),
            tags=tags_column.list.join("|"),
            seen=pl.col("seen").cast(pl.List(pl.Float64)),
            item_id=pl.col("item_id").cast(pl.Float64),
        ),
        rows.with_columns(
            t=pl.col("t").dt.convert_time_zone(ZONE).dt.strftime("%Y-%m-%d %H:%M:%S"),
            joined=pl.col("joined").dt.epoch("s"),
            tags="[" + quoted_tags + "]",
            seen=seen_items.list.join(" | ") + "|",
        ),
    ]
    return spec, [(table, expected_ids) for table in tables]


def build_list_fold_case(directory):
    """Return a spec whose fold hash reads the list column, and `(table, expected_ids)` pairs.

    Each table contains both training rows and unseen rows.
    """
    log = generate_list_log(1500).select("tags", "group", "y")
    dataset = prepare_table(log, directory)
    fields = list(CrossSpace(dataset).get_default_fields((0, 1)))
    spec = fit_crosses(dataset, [], "rate", [(fields, "sum")])
    assert spec.crosses[0].fields[0] in find_fields(spec.folds)
    new_rows = generate_list_log(100, list("abcdwxyz"), seed=1).select("tags", "group")
    rows = pl.concat([log[:100].drop("y"), new_rows]).with_row_index("line")
    expected_ids = spec.cross_columns(rows)
    reversed_text = rows.with_columns(pl.col("tags").list.reverse().list.join("|"))
    return spec, [(rows, expected_ids), (reversed_text, expected_ids)]


CASE_BUILDERS = {
    "list in fold hash": build_list_fold_case,
    "lists and times, refreshed": lambda directory: build_list_and_time_case(directory, False),
    "list and time history": lambda directory: build_list_and_time_case(directory, True),
    "id": lambda directory: build_edge_value_case(directory, "id"),
    "mixed encodings by row, refreshed": lambda directory: build_edge_value_case(
        directory, ["rate", "count", "id", "rate", "rate", "count", "rate", "rate"]
    ),
    "rate by day, refreshed": lambda directory: build_edge_value_case(
        directory, "rate", time="select"
    ),
    "rate by group, refreshed": build_group_fold_case,
    "history": build_history_case,
    "type conversions": lambda directory: build_type_conversion_case(),
    "stored format 1": lambda directory: load_stored_case("awkward_v1"),
    "stored format 2": lambda directory: load_stored_case("awkward_v2"),
    "stored format 2 with lists": lambda directory: load_stored_case("lists_v2"),
    "stored format 2 with history": lambda directory: load_stored_case("list_history_v2"),
}


SLOW_SPARK_CASES = (
    "lists and times, refreshed",
    "id",
    "stored format 2",
    "stored format 2 with lists",
    "stored format 2 with history",
    "list and time history",
)


@pytest.fixture(scope="module", params=CASE_BUILDERS)
def case(request, tmp_path_factory):
    """Return the directory of a saved spec, and its `(table, expected_ids)` pairs."""
    directory = tmp_path_factory.mktemp("it's a spec")
    spec, table_pairs = CASE_BUILDERS[request.param](directory)
    spec.save(directory / "spec")
    assert all(
        np.count_nonzero(expected_ids.to_numpy()) > len(expected_ids) / 2
        for _, expected_ids in table_pairs
    )
    return directory, table_pairs


def run_export(directory, target):
    assert (
        main(["export", str(directory / "spec"), "--to", target, "--out", str(directory / target)])
        == 0
    )
    return directory / target


@cache
def get_cached_export(directory, target):
    """Return the cached export directory for `target`, and create it on the first call.

    Callers must not modify the directory.
    """
    return run_export(directory, target)


def assert_ids_equal(result, table, expected):
    assert result.columns == table.columns + expected.columns
    np.testing.assert_array_equal(
        result.sort("line")[:, table.width :].to_numpy(), expected.to_numpy()
    )


def test_join_and_hash_index_lookups_match_dictionary_lookups(case, monkeypatch):
    directory, table_pairs = case
    monkeypatch.setattr(expressions, "MAX_DICTIONARY_KEYS", 0)
    monkeypatch.setattr(runtime, "MAX_SMALL_BATCH_ROWS", 0)
    spec = CrossSpec.load(directory / "spec")
    for table, expected_ids in table_pairs:
        assert spec.cross_columns(table).equals(expected_ids)
        assert [spec.transform_row(row) for row in table.to_dicts()] == expected_ids.to_dicts()
    assert pickle.loads(pickle.dumps(spec)).cross_columns(table).equals(expected_ids)


def test_transform_returns_expected_ids_for_frames_and_rows(case):
    directory, table_pairs = case
    spec = CrossSpec.load(directory / "spec")
    for table, expected_ids in table_pairs:
        assert spec.transform(table).equals(table.hstack(expected_ids))
        assert (
            spec.transform(table.to_arrow())
            .select(expected_ids.columns)
            .equals(expected_ids.to_arrow())
        )
        assert [spec.transform_row(row) for row in table.to_dicts()] == expected_ids.to_dicts()
        assert spec.cross_columns(table[7:8]).equals(expected_ids[7:8])
        arrow_table = table.to_arrow()
        for frame in (
            arrow_table.to_pandas(),
            arrow_table.to_pandas(types_mapper=pd.ArrowDtype),
            arrow_table.to_pandas().astype(object),
        ):
            np.testing.assert_array_equal(
                spec.transform(frame)[expected_ids.columns], expected_ids.to_numpy()
            )
            row_outputs = [spec.transform_row(row) for _, row in frame[:40].iterrows()]
            assert row_outputs == expected_ids[:40].to_dicts()


def test_apply_command_returns_expected_ids(case):
    directory, table_pairs = case
    spec = CrossSpec.load(directory / "spec")
    for table, expected_ids in table_pairs:
        if spec.history and spec.history.time not in table:  # `apply` requires the time
            table = table.with_columns(pl.lit(spec.history.cutoff).alias(spec.history.time))
        table.write_parquet(directory / "input.parquet")
        cli_paths = [
            str(directory / file_name) for file_name in ("spec", "input.parquet", "out.parquet")
        ]
        assert main(["apply", *cli_paths]) == 0
        assert_ids_equal(
            pl.from_arrow(pq.read_table(directory / "out.parquet")), table, expected_ids
        )


def test_python_export_requires_only_standard_library(case):
    directory, table_pairs = case
    export_directory = run_export(directory, "python")
    isolated_python = [sys.executable, "-S", "-E"]
    assert subprocess.check_output(
        [*isolated_python, export_directory / "crosses.py"], text=True
    ).startswith("ok: 9 ")
    script = (
        "import crosses, json, pickle, sys;"
        "print(json.dumps([crosses.transform_row(row) for row in pickle.load(sys.stdin.buffer)]))"
    )
    rows = [row for table, _ in table_pairs for row in table.to_dicts()]
    stdout = subprocess.check_output(
        [*isolated_python, "-c", script], input=pickle.dumps(rows), cwd=export_directory
    )
    assert json.loads(stdout) == [
        row_ids for _, expected_ids in table_pairs for row_ids in expected_ids.to_dicts()
    ]


def create_onnx_session(directory):
    return onnxruntime.InferenceSession(run_export(directory, "onnx") / "crosses.onnx")


def test_onnx_export_returns_expected_ids(case):
    directory, table_pairs = case
    spec, session = CrossSpec.load(directory / "spec"), create_onnx_session(directory)
    onnx.checker.check_model(directory / "onnx" / "crosses.onnx", full_check=True)
    assert [tensor.name for tensor in session.get_outputs()] == list(spec.sizes)
    assert [tensor.name for tensor in session.get_inputs()] == spec.feature_columns
    for table, expected_ids in table_pairs:
        onnx_inputs, is_parsable = create_inputs(spec, table), np.ones(len(table), bool)
        for field in spec.fields:
            if type(field) is Bucketize and not field.is_derived:  # a double is never unparsable
                is_parsable &= (
                    encode_values(field, table[field.column]).to_numpy() != scalars.UNSEEN
                )
            is_raw = type(field) is Categorize and field.value_type != "times"
            if is_raw and (column := table[field.column]).dtype == pl.String:
                onnx_inputs[field.column] = column.alias("").fill_null("").to_numpy()
        actual_ids = np.transpose(session.run(None, onnx_inputs))
        np.testing.assert_array_equal(actual_ids[is_parsable], expected_ids.to_numpy()[is_parsable])
        for row_slice in (slice(7, 8), slice(0)):
            slice_outputs = session.run(None, create_inputs(spec, table[row_slice]))
            np.testing.assert_array_equal(np.transpose(slice_outputs), actual_ids[row_slice])


def test_duckdb_export_returns_expected_ids(case):
    directory, table_pairs = case
    sql_directory = run_export(directory, "duckdb")
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'Australia/Adelaide'")  # must not affect the ids
    connection.execute((sql_directory / "tables.sql").read_text())
    self_check_query = (sql_directory / "self_check.sql").read_text()
    assert connection.execute(self_check_query).fetchall() == [(0,)]
    for table, expected_ids in table_pairs:
        connection.register("input", table.to_arrow())
        result_table = connection.sql((sql_directory / "crosses.sql").read_text()).to_arrow_table()
        assert_ids_equal(pl.from_arrow(result_table), table, expected_ids)
    lookup_path = sql_directory / "tables" / "cross_0.parquet"
    pl.read_parquet(lookup_path).clear().write_parquet(lookup_path)
    assert connection.execute(self_check_query).fetchall() != [(0,)]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SLOW_SPARK_CASES else ())
        for name in CASE_BUILDERS
    ],
    indirect=True,
)
def test_spark_export_returns_expected_ids(case, spark):
    directory, table_pairs = case
    sql_directory = run_export(directory, "spark")
    for statement in (sql_directory / "tables.sql").read_text().split(";\n")[:-1]:
        spark.sql(statement)
    assert spark.sql((sql_directory / "self_check.sql").read_text()).first().wrong_rows == 0
    for table_index, (table, expected_ids) in enumerate(table_pairs):
        table.write_parquet(directory / f"spark{table_index}.parquet")
        spark.read.parquet(str(directory / f"spark{table_index}.parquet")).createOrReplaceTempView(
            "input"
        )
        result_frame = spark.sql((sql_directory / "crosses.sql").read_text())
        assert result_frame.columns == table.columns + expected_ids.columns
        rows = sorted(result_frame.collect(), key=lambda row: row.line)
        actual_ids = [list(row)[table.width :] for row in rows]
        np.testing.assert_array_equal(actual_ids, expected_ids.to_numpy())


@pytest.fixture(scope="module")
def day_spec_directory(tmp_path_factory):
    """Return the directory of a saved spec whose output is the day code of the column `t`."""
    directory, sample_rows = tmp_path_factory.mktemp("timed"), pl.DataFrame({"t": ["1709251200"]})
    settings = Settings.build(data="X", label="y")
    day_field = fit_day_field("t", sample_rows["t"], np.array([1709251200.0]), settings)
    create_code_spec([day_field], sample_rows).save(directory / "spec")
    return directory


@pytest.mark.parametrize(
    "time",
    [
        "soon",
        "2024-02-30",
        20240301,
        True,
        dt.datetime(1970, 1, 20, 18, 47),  # epoch seconds misread as milliseconds
    ],
)
def test_all_backends_reject_unparsable_time(day_spec_directory, spark, time):
    spec, table = CrossSpec.load(day_spec_directory / "spec"), pl.DataFrame({"t": [None, time]})
    error_pattern = "cannot read .* in the time column 't'"
    assert spec.transform(table[:1])["t_id"].to_list() == [scalars.MISSING]
    with pytest.raises(FeaturelabError, match=error_pattern):
        spec.transform(table)
    with pytest.raises(FeaturelabError, match=error_pattern):
        spec.transform_row({"t": time})
    with pytest.raises(ValueError, match=error_pattern):
        runpy.run_path(str(get_cached_export(day_spec_directory, "python") / "crosses.py"))[
            "transform_row"
        ]({"t": time})
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.register("input", table.to_arrow())
    table.write_parquet(day_spec_directory / "input.parquet")
    spark.read.parquet(str(day_spec_directory / "input.parquet")).createOrReplaceTempView("input")
    for export_target, execute_sql in [
        ("duckdb", connection.execute),
        ("spark", lambda query: spark.sql(query).collect()),
    ]:
        sql_directory = get_cached_export(day_spec_directory, export_target)
        for statement in (sql_directory / "tables.sql").read_text().split(";\n")[:-1]:
            execute_sql(statement)
        with pytest.raises(Exception, match=error_pattern):
            execute_sql((sql_directory / "crosses.sql").read_text())


def test_transform_accepts_fixed_offset_time_zone(day_spec_directory):
    times = pa.array([1709337599, 1709337600], pa.timestamp("s", "+05:30"))
    spec, table = CrossSpec.load(day_spec_directory / "spec"), pa.table({"t": times})
    for frame in (table, table.to_pandas()):
        assert spec.cross_columns(frame)["t_id"].to_list() == [2, 3]
    numpy_times = np.array([1709337599, 1709337600], "datetime64[s]").astype("datetime64[ns]")
    for timestamps in (times.to_pylist(), numpy_times):
        assert [spec.transform_row({"t": time})["t_id"] for time in timestamps] == [2, 3]


@pytest.mark.parametrize(
    "decimal_type", [pa.decimal64(12, 2), pa.decimal256(20, 2), pa.decimal256(60, 30)]
)
def test_transform_accepts_decimal_of_any_width(day_spec_directory, decimal_type):
    table = pa.table({"t": pa.array([Decimal(1709337599), Decimal(1709337600)], decimal_type)})
    assert CrossSpec.load(day_spec_directory / "spec").cross_columns(table)["t_id"].to_list() == [
        2,
        3,
    ]


def test_categorize_merges_zero_padded_numbers_but_not_version_strings():
    def compute_codes(training_values, serving_values):
        field = fit_categorical_field("x", pl.DataFrame({"value": training_values, "count": 1}))
        return encode_values(field, pl.Series(serving_values)).to_list()

    assert compute_codes(["1.1", "1.10"], ["1.1", "1.10", "1.100"]) == [2, 3, 0]
    assert compute_codes(["1.1", "1.20"], ["1.10", "1.2", "1.200", "1.3"]) == [2, 3, 3, 0]
    assert compute_codes([repr(float(np.float32(0.1)))], ["0.1", "0.10", "0.100000001"]) == [
        2,
        2,
        0,
    ]


@given(
    st.lists(st.floats())
    | st.lists(st.text("01.-+eE xnaNif\n\\"))
    | st.lists(st.decimals(-1000, 1000, places=9))
    | st.lists(st.integers(-(2**63), 2**63 - 1))
)
def test_polars_and_row_backends_parse_values_identically(raw_values):
    column = pl.Series(pa.array(raw_values)) if raw_values else pl.Series([], dtype=pl.String)
    assert values.convert_to_text(column).fill_null("").to_list() == [
        scalars.convert_to_text(raw_value) for raw_value in raw_values
    ]
    numeric_field = Bucketize.from_column("x", (-1.0, 0.0, 1.0, 10.0))
    spec = CrossSpec([Feature("code", numeric_field)], {})
    assert encode_values(numeric_field, column).to_list() == [
        spec.transform_row({"x": raw_value})["code"] for raw_value in raw_values
    ]


@pytest.fixture(scope="module")
def cutoff_case(tmp_path_factory):
    """Return a spec's directory and two rows: one at its cutoff, and one a second earlier."""
    directory, log = tmp_path_factory.mktemp("history"), generate_timed_log()
    refresh_with_rows(fit_history_spec(directory, log), log).save(directory / "spec")
    times = pl.Series([START + 12 * 86_400, START + 12 * 86_400 - 1]) * 1000
    return directory, log.tail(2).drop("y").with_columns(t=times.cast(pl.Datetime("ms", "UTC")))


def test_python_export_rejects_time_before_cutoff(cutoff_case):
    directory, rows = cutoff_case
    transform_row = runpy.run_path(run_export(directory, "python") / "crosses.py")["transform_row"]
    assert transform_row(rows.row(0, named=True))["ad_rate_4d"] > 0
    with pytest.raises(ValueError, match="before the spec's cutoff"):
        transform_row(rows.row(1, named=True))


def test_duckdb_export_rejects_time_before_cutoff(cutoff_case):
    directory, rows = cutoff_case
    sql_directory, connection = run_export(directory, "duckdb"), duckdb.connect()
    connection.execute((sql_directory / "tables.sql").read_text())
    connection.register("input", rows[:1].to_arrow())
    assert len(connection.sql((sql_directory / "crosses.sql").read_text()).to_arrow_table()) == 1
    connection.register("input", rows.to_arrow())
    with pytest.raises(duckdb.Error, match="before the spec's cutoff"):
        connection.sql((sql_directory / "crosses.sql").read_text()).to_arrow_table()


def test_spark_export_rejects_time_before_cutoff(cutoff_case, spark):
    directory, rows = cutoff_case
    sql_directory = run_export(directory, "spark")
    for statement in (sql_directory / "tables.sql").read_text().split(";\n")[:-1]:
        spark.sql(statement)
    query = (sql_directory / "crosses.sql").read_text()
    spark.createDataFrame(rows[:1].to_arrow()).createOrReplaceTempView("input")
    assert spark.sql(query).count() == 1
    spark.createDataFrame(rows.to_arrow()).createOrReplaceTempView("input")
    with pytest.raises(Exception, match="before the spec's cutoff"):
        spark.sql(query).collect()
