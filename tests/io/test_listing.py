import datetime as dt

import pytest

from featurelab import FeaturelabError
from featurelab.data.sources import select_files
from featurelab.io.listing import list_data_files


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def test_list_parts_ignores_non_data_files(tmp_path):
    data_files = touch_files(tmp_path, "_kind=a/0.csv", "dt=1/000000_0")
    touch_files(
        tmp_path, "dt=1_$folder$", "README.md", "manifest", "_temporary/0/a.csv", "dt=1/a.csv.bak"
    )
    assert list_data_files(tmp_path) == data_files


def test_list_parts_deduplicates_symlinked_files(tmp_path):
    log_directory = tmp_path / "logs"
    touch_files(tmp_path, "logs/dt=2/a.csv", "archive/old/a.csv")
    (log_directory / "dt=1").symlink_to(tmp_path / "archive" / "old")
    (log_directory / "current").symlink_to(log_directory / "dt=2")
    (log_directory / "dt=2" / "loop").symlink_to(tmp_path)
    assert list_data_files(log_directory) == [
        log_directory / "dt=1" / "a.csv",
        log_directory / "dt=2" / "a.csv",
    ]


def test_list_parts_rejects_broken_symlink(tmp_path):
    touch_files(tmp_path, "dt=2/a.csv")
    (tmp_path / "dt=1").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FeaturelabError, match="dt=1 is a broken symbolic link"):
        list_data_files(tmp_path)


def test_list_parts_rejects_part_with_compressed_duplicate(tmp_path):
    touch_files(tmp_path, "a.csv", "a.csv.gz")
    with pytest.raises(FeaturelabError, match="twice"):
        list_data_files(tmp_path)


@pytest.mark.parametrize("data_path", ["lake", "lake/t/data/dt=1", "links"])
@pytest.mark.parametrize(
    ("metadata_path", "table_format"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_list_parts_rejects_indirect_path_to_table_format(
    tmp_path, metadata_path, table_format, data_path
):
    touch_files(tmp_path / "lake" / "t", metadata_path, "data/dt=1/a.parquet")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "dt=1").symlink_to(tmp_path / "lake/t/data/dt=1")
    with pytest.raises(FeaturelabError, match=f"lake/t is a table in {table_format} format"):
        list_data_files(tmp_path / data_path)


def test_list_parts_returns_only_committed_spark_stream_files(tmp_path):
    committed_part, _, commit_log = touch_files(
        tmp_path, "part-a.parquet", "part-b.parquet", "_spark_metadata/0"
    )
    commit_log.write_text('v1\n{"path": "file:///elsewhere/part-a.parquet", "action": "add"}')
    assert list_data_files(tmp_path) == [committed_part]


@pytest.mark.parametrize("path_template", ["clicks-{}.csv", "export_{}/a.csv", "exported={}/a.csv"])
def test_select_parts_ignores_export_dates_with_time_column(tmp_path, path_template):
    parts = touch_files(
        tmp_path, path_template.format("2024-03-01"), path_template.format("2024-07-01")
    )
    assert select_files(tmp_path, 2, "ts", 0, [dt.date(2024, 7, 1)]) == parts
    assert select_files(tmp_path, 2, None) == parts[1:]


def test_select_parts_includes_margin_partitions_with_time_column(tmp_path):
    parts = touch_files(tmp_path, *(f"dt=202403{day}/2024-07-01.csv" for day in range(10, 20)))
    skip_dates = [dt.date(2024, 3, 18)]
    assert select_files(tmp_path, 3, "ts", 0, skip_dates) == parts[-6:]
    for time_column in ("dt", None):
        assert select_files(tmp_path, 3, time_column, 0, skip_dates) == [parts[-3], parts[-1]]
