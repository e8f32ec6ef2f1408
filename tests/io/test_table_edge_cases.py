"""Test the partition values, deletion vectors and metadata files of Delta and Iceberg tables."""

import datetime as dt
import gzip
import json
import sqlite3
import uuid
import zlib

import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import DayTransform
from pyroaring import BitMap

from featurelab import FeaturelabError
from featurelab.data.sources import select_files
from featurelab.io.files import Layout, compute_input_digest, list_data_files, read_batches

ROWS = pa.table({"line": range(10)})
Z85_ALPHABET = (
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
)


def read_lines(parts):
    return sorted(pa.concat_tables(read_batches(parts, Layout()))["line"].to_pylist())


def edit_first_commit(root, action_type, **changes):
    commit_path = root / "_delta_log" / f"{0:020}.json"
    actions = [json.loads(line) for line in commit_path.read_text().splitlines()]
    next(action[action_type] for action in actions if action_type in action).update(changes)
    commit_path.write_text("\n".join(map(json.dumps, actions)))


def write_deletion_vector(root, deleted_rows):
    """Write a Delta deletion vector file for `deleted_rows` in `root`; return its descriptor."""
    bitmap = (1681511377).to_bytes(4, "little") + (1).to_bytes(8, "little") + bytes(4)
    bitmap += BitMap(deleted_rows).serialize()
    file_id = uuid.uuid4()
    content = b"\x01" + len(bitmap).to_bytes(4) + bitmap + zlib.crc32(bitmap).to_bytes(4)
    (root / f"deletion_vector_{file_id}.bin").write_bytes(content)
    uuid_words = [
        int.from_bytes(file_id.bytes[byte_offset : byte_offset + 4])
        for byte_offset in range(0, 16, 4)
    ]
    encoded_id = "".join(
        Z85_ALPHABET[word // 85**exponent % 85]
        for word in uuid_words
        for exponent in (4, 3, 2, 1, 0)
    )
    return {
        "storageType": "u",
        "pathOrInlineDv": encoded_id,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": len(deleted_rows),
    }


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a", "", None, " ", "a\\b"]),
        pa.array([b"a\xff\x00", b"xy", b"", None]),
        pa.array([0.1, float("nan"), None], pa.float32()),
        pa.array([dt.datetime(2024, 1, 1, 1, 2, 3, 456, dt.UTC), None]),
    ],
    ids=lambda values: str(values.type),
)
def test_delta_reads_every_partition_value(tmp_path, values):
    rows = pa.table({"key": values, "line": range(len(values))})
    write_deltalake(tmp_path, rows, partition_by=["key"])
    assert read_lines(list_data_files(tmp_path)) == list(range(len(values)))


def test_delta_binary_partition_values_are_decoded(tmp_path):
    write_deltalake(
        tmp_path, pa.table({"key": [b"ab", b"\xff"], "line": [0, 1]}), partition_by="key"
    )
    parts = list_data_files(tmp_path)
    assert [part.parent.name for part in parts] == ["key=%FF", "key=ab"]
    assert pa.concat_tables(read_batches(parts, Layout()))["key"].to_pylist() == [b"\xff", b"ab"]


def test_delta_row_count_is_checked_against_available_statistics(tmp_path):
    write_deltalake(tmp_path, ROWS)
    edit_first_commit(tmp_path, "add", stats=json.dumps({"numRecords": 11}))
    with pytest.raises(FeaturelabError, match="records 11 rows, but deltalake read 10"):
        read_lines(list_data_files(tmp_path))
    edit_first_commit(tmp_path, "add", stats=None)
    assert read_lines(list_data_files(tmp_path)) == list(range(10))


def test_delta_deletion_vector_changes_rows_and_digest(tmp_path):
    write_deltalake(tmp_path, ROWS, configuration={"delta.enableDeletionVectors": "true"})
    digests = {compute_input_digest(list_data_files(tmp_path)[0])}
    for deleted_rows in ([1, 2], [1, 9]):
        descriptor = write_deletion_vector(tmp_path, deleted_rows)
        edit_first_commit(tmp_path, "add", deletionVector=descriptor)
        parts = list_data_files(tmp_path)
        assert read_lines(parts) == [line for line in range(10) if line not in deleted_rows]
        digests.add(compute_input_digest(parts[0]))
    assert len(digests) == 3


def test_delta_type_widening_error_has_hint(tmp_path):
    write_deltalake(tmp_path, ROWS)
    table_features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("typeWidening",))
    edit_first_commit(
        tmp_path, "protocol", minReaderVersion=3, minWriterVersion=7, **table_features
    )
    with pytest.raises(FeaturelabError, match="drop the table feature typeWidening"):
        read_lines(list_data_files(tmp_path))


@pytest.fixture
def catalog(tmp_path):
    with SqlCatalog("lake", uri=f"sqlite:///{tmp_path}/db", warehouse=tmp_path.as_uri()) as catalog:
        catalog.create_namespace("ads")
        yield catalog


def create_table(catalog, root, schema=ROWS.schema, **properties):
    return catalog.create_table("ads.t", schema, root.as_uri(), properties=properties)


@pytest.mark.parametrize(
    ("source_columns", "expected_lines"),
    [
        (["signup"], [0, 1, 2, 3]),
        (["at"], [1, 2, 3]),
        (["at", "signup"], [1, 2, 3]),
        (["signup", "at"], [1, 2, 3]),
    ],
)
def test_iceberg_prunes_only_by_time_column(catalog, tmp_path, source_columns, expected_lines):
    event_times = [dt.datetime(2024, 1, 1), *[dt.datetime(2024, 6, 1)] * 3]
    signup_times = [dt.datetime(year, 1, 1) for year in range(2020, 2024)]
    rows = pl.DataFrame({"line": range(4), "at": event_times, "signup": signup_times}).to_arrow()
    table = create_table(catalog, tmp_path / "t", rows.schema)
    with table.update_spec() as partition_spec:
        for source_column in source_columns:
            partition_spec.add_field(source_column, DayTransform())
    table.append(rows)
    parts = select_files(tmp_path / "t", 7, "at")
    assert read_lines(parts) == expected_lines
    assert all(part.parent.name.startswith("dt=") for part in parts)  # `apply` reuses these paths
    if source_columns[-1] == "at":
        assert read_lines(select_files(tmp_path / "t", 7, None)) == expected_lines
    else:
        with pytest.raises(FeaturelabError, match="--last-days needs --time"):
            select_files(tmp_path / "t", 7, None)


def test_iceberg_rejects_dropped_table_with_expired_metadata(catalog, tmp_path):
    properties = {
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": "1",
    }
    dropped_table = create_table(catalog, tmp_path / "t", **properties)
    for _ in range(5):
        dropped_table.append(ROWS)
    catalog.drop_table("ads.t")
    create_table(catalog, tmp_path / "t").append(ROWS[:4])
    with pytest.raises(FeaturelabError, match="metadata file is ambiguous"):
        list_data_files(tmp_path / "t")


def test_iceberg_catalog_excludes_uncommitted_metadata(catalog, tmp_path, monkeypatch, caplog):
    table = create_table(catalog, tmp_path / "t")
    table.append(ROWS)
    committed_location = table.metadata_location
    table.overwrite(ROWS[:3])
    with sqlite3.connect(tmp_path / "db") as connection:  # simulate a crash before the commit
        connection.execute("UPDATE iceberg_tables SET metadata_location = ?", [committed_location])
    list_data_files(tmp_path / "t")
    assert "may have left it uncommitted" in caplog.text

    from pyiceberg.catalog import _ENV_CONFIG  # pyiceberg reads its configuration on import

    monkeypatch.setattr(_ENV_CONFIG, "config", {"catalog": {"lake": catalog.properties}})
    monkeypatch.setenv("FEATURELAB_ICEBERG_TABLES", "lake.ads.t")
    assert read_lines(list_data_files(tmp_path / "t")) == list(range(10))


def test_iceberg_reads_compressed_metadata(catalog, tmp_path):
    create_table(catalog, tmp_path / "t").append(ROWS)
    for file in list(tmp_path.glob("t/metadata/*.json")):
        file.with_suffix(".json.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert read_lines(list_data_files(tmp_path / "t")) == list(range(10))


def test_iceberg_unsupported_scheme_raises(catalog, tmp_path):
    create_table(catalog, tmp_path / "t").append(ROWS)
    file = max(tmp_path.glob("t/metadata/*.json"))
    file.write_text(file.read_text().replace("file://", "hdfs://127.0.0.1"))
    with pytest.raises(FeaturelabError, match="hdfs:// is not supported"):
        list_data_files(tmp_path / "t")
