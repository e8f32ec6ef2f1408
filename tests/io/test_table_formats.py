"""Test reading Delta and Iceberg tables that were written with deltalake and pyiceberg."""

import datetime as dt
import pickle

import pandas as pd
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake
from polars.testing import assert_frame_equal
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import BucketTransform, DayTransform
from support import STORED_SPEC, generate_click_log, run_quick_pipeline

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.io.files import Layout, list_data_files, read_batches

DAY_OFFSET = pl.int_range(pl.len()) // 500
ROWS = generate_click_log(2000).with_columns(
    at=pl.lit(dt.datetime(2024, 3, 1, 12)) + pl.duration(days=DAY_OFFSET),
    line=pl.int_range(pl.len()),
)


def read_parts(parts):
    batches = read_batches(pickle.loads(pickle.dumps(parts)), Layout())
    return pl.concat(map(pl.DataFrame, batches)).sort("line")


class DeltaWriter:
    format_name = "delta"

    def __init__(self, directory, rows):
        self.root = directory / "table"
        write_deltalake(self.root, self._add_date_column(rows), partition_by=["dt"])

    def _add_date_column(self, rows):
        return rows.with_columns(dt=pl.col("at").dt.date())

    def append_rows(self, rows):
        write_deltalake(self.root, self._add_date_column(rows), mode="append")

    def delete_rows(self, condition):
        DeltaTable(self.root).delete(condition)

    def get_version(self):
        return DeltaTable(self.root).version()


class IcebergWriter:
    format_name = "iceberg"

    def __init__(self, directory, rows):
        self.catalog = SqlCatalog(
            "lake", uri=f"sqlite:///{directory}/db", warehouse=directory.as_uri()
        )
        self.catalog.create_namespace("ads")
        self.root = directory / "table"
        self.table = self.catalog.create_table("ads.t", rows.to_arrow().schema, self.root.as_uri())
        with self.table.update_spec() as partition_spec:
            partition_spec.add_field("at", DayTransform()).add_field("line", BucketTransform(2))
        self.append_rows(rows)

    def append_rows(self, rows):
        self.table.append(rows.to_arrow())

    def delete_rows(self, condition):
        self.table.delete(condition)

    def get_version(self):
        return self.table.current_snapshot().snapshot_id


@pytest.fixture(params=[DeltaWriter, IcebergWriter], ids=["delta", "iceberg"])
def table(request, tmp_path):
    return request.param(tmp_path, ROWS[:1500])


def test_parts_contain_the_live_rows_of_one_version(table):
    initial_parts = list_data_files(table.root)
    table.delete_rows("site = 'site1'")
    table.append_rows(ROWS[1500:])
    live_rows = ROWS.filter((pl.col("site") != "site1") | (pl.col("line") >= 1500))
    assert_frame_equal(read_parts(list_data_files(table.root)).select(ROWS.columns), live_rows)
    assert_frame_equal(read_parts(initial_parts).select(ROWS.columns), ROWS[:1500])


def test_run_records_table_version_and_reads_only_last_days(table, tmp_path):
    table.append_rows(ROWS[1500:])
    run_options = {"detector": "screen", "source_model": None, "name": table.format_name}
    run_results = run_quick_pipeline(
        table.root, tmp_path / "run", drop="line,at", last_days=3, **run_options
    )
    expected_table = {
        "address": str(table.root),
        "format": table.format_name,
        "version": table.get_version(),
    }
    assert run_results["tables"] == [expected_table]
    assert sum(run_results["rows"].values()) == 1500
    assert "dt" not in run_results["columns"]


def test_apply_recomputes_only_changed_partitions(table, tmp_path, capsys):
    command = ["apply", str(STORED_SPEC), str(table.root), str(tmp_path / "out")]
    assert main(command) == 0
    table.delete_rows("line < 10")
    table.append_rows(ROWS[1500:])
    assert main(command) == 0
    assert "2 files were up to date" in capsys.readouterr().out
    expected_table = CrossSpec.load(STORED_SPEC).transform(ROWS[10:])
    assert_frame_equal(
        pl.read_parquet(tmp_path / "out").sort("line").select(expected_table.columns),
        expected_table,
    )


def test_apply_removes_stale_outputs_but_retains_expired_days(tmp_path):
    def apply_and_read_lines():
        assert main(["apply", str(STORED_SPEC), str(table.root), str(tmp_path / "out")]) == 0
        return sorted(pd.read_parquet(tmp_path / "out")["line"])

    table = DeltaWriter(tmp_path, ROWS)
    assert apply_and_read_lines() == list(range(2000))
    table.delete_rows("line < 500 OR line BETWEEN 1000 AND 1499")
    assert apply_and_read_lines() == [*range(1000), *range(1500, 2000)]
    write_deltalake(table.root, ROWS, mode="overwrite", schema_mode="overwrite", partition_by="p")
    assert apply_and_read_lines() == list(range(2000))


def test_partition_values_with_special_characters_round_trip(tmp_path):
    partition_values = pl.Series(["it's", "a/b=c", "' OR 1=1 --", None, "%41"]).gather(
        ROWS["line"] % 5
    )
    rows = ROWS.with_columns(partition_values.alias('the "key"'), flag=pl.col("y") > 0)
    write_deltalake(tmp_path, rows, partition_by=['the "key"', "flag"])
    assert_frame_equal(read_parts(list_data_files(tmp_path)), rows)


def test_recreated_iceberg_table_requires_metadata_path(tmp_path):
    dropped_table = IcebergWriter(tmp_path, ROWS)
    dropped_table.catalog.drop_table("ads.t")
    recreated_table = dropped_table.catalog.create_table(
        "ads.t", ROWS.to_arrow().schema, dropped_table.root.as_uri()
    )
    recreated_table.append(ROWS[:10].to_arrow())
    with pytest.raises(FeaturelabError, match="metadata file is ambiguous"):
        list_data_files(dropped_table.root)
    metadata_path = (
        dropped_table.root / "metadata" / recreated_table.metadata_location.rpartition("/")[2]
    )
    assert_frame_equal(read_parts(list_data_files(metadata_path)), ROWS[:10])
