"""Test `CrossSpec`: loading, saving, exporting and transforming frames."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from fitting import fit_crosses
from hypothesis import given
from hypothesis import strategies as st
from specs import create_id_feature
from support import STORED_SPEC, generate_click_log, prepare_table

from featurelab import CrossSpec, FeaturelabError
from featurelab.data.inference import fit_categorical_field
from featurelab.io.storage import compute_json_digest, read_json
from featurelab.spec.backends.polars import find_keys
from featurelab.spec.export import export_spec
from featurelab.spec.migrations.digests import compute_digest_v1
from featurelab.spec.ops import Categorize, LookupTable


@pytest.fixture
def spec_directory(tmp_path):
    return Path(shutil.copytree(STORED_SPEC, tmp_path / "spec"))


def test_format_1_spec_returns_recorded_ids():
    spec = CrossSpec.load(STORED_SPEC)
    expected_rows = pl.read_csv(STORED_SPEC.with_name("spec_v1_rows.csv"))
    rows = expected_rows.drop(*spec.sizes)
    assert spec.transform(rows).equals(expected_rows)
    row_outputs = [spec.transform_row(row) for row in rows.to_dicts()]
    assert row_outputs == expected_rows.select(*spec.sizes).to_dicts()
    assert all(spec.transform_row(sample["row"]) == sample["expected"] for sample in spec.samples)
    assert all(
        expected_rows[feature_name].max() < output_size
        for feature_name, output_size in spec.sizes.items()
    )


@pytest.mark.parametrize("name", ["spec_v1", "awkward_v1/spec", "awkward_v2/spec", "lists_v2/spec"])
def test_save_preserves_stored_format_and_digest(tmp_path, name):
    CrossSpec.load(STORED_SPEC.parent / name).save(tmp_path / "spec")
    stored_document, saved_document = (
        read_json(directory / "spec.json")
        for directory in (STORED_SPEC.parent / name, tmp_path / "spec")
    )
    # Checksums may differ, because a Parquet file records the version of its writer.
    compared_keys = stored_document.keys() - {"checksum", "checksums"}
    assert stored_document.keys() == saved_document.keys()
    assert {key: stored_document[key] for key in compared_keys} == {
        key: saved_document[key] for key in compared_keys
    }


@pytest.mark.parametrize(
    ("corrupt_spec", "message"),
    [
        (lambda directory: (directory / "cross_0.parquet").unlink(), "cross_0.parquet is missing"),
        (
            lambda directory: (directory / "cross_0.parquet").write_bytes(b"x"),
            "cross_0.parquet does not match its checksum",
        ),
        (lambda directory: (directory / "spec.json").write_text("{"), "cannot be read"),
        (lambda directory: (directory / "spec.json").unlink(), "no spec.json"),
        (
            lambda directory: edit_spec_json(directory, folds=None),
            "spec.json does not match its checksum",
        ),
        (lambda directory: edit_spec_json(directory, format_version=4), "version 4.*upgrade"),
    ],
)
def test_load_rejects_corrupt_or_newer_spec(spec_directory, corrupt_spec, message):
    corrupt_spec(spec_directory)
    with pytest.raises(FeaturelabError, match=message):
        CrossSpec.load(spec_directory)


def edit_spec_json(directory, **changes):
    (directory / "spec.json").write_text(
        json.dumps(json.loads((directory / "spec.json").read_text()) | changes)
    )


def test_save_overwrites_only_existing_spec(spec_directory):
    spec = CrossSpec.load(spec_directory)
    spec.save(spec_directory)
    with pytest.raises(FeaturelabError, match="not an empty directory or an intact spec"):
        spec.save(spec_directory.parent)
    assert CrossSpec.load(spec_directory / "spec.json").digest == spec.digest


def read_directory_contents(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@pytest.mark.parametrize(
    "add_unmanaged_file",
    [
        lambda directory: (directory / "spec.json").write_text('{"openapi": "3.1"}'),
        lambda directory: (directory / "cross_0.parquet").write_text("mine"),
        lambda directory: (directory / "cross_9.parquet").write_text("mine"),
        lambda directory: (directory / "empty").mkdir(),
        lambda directory: (directory / "logs").symlink_to(STORED_SPEC),
    ],
)
def test_save_rejects_directory_with_unmanaged_file(spec_directory, tmp_path, add_unmanaged_file):
    (tmp_path / "new").mkdir()
    for directory in (spec_directory, tmp_path / "new"):
        add_unmanaged_file(directory)
        original_contents = read_directory_contents(directory)
        with pytest.raises(FeaturelabError, match="not an empty directory or an intact spec"):
            CrossSpec.load(STORED_SPEC).save(directory)
        assert read_directory_contents(directory) == original_contents


@pytest.mark.parametrize("has_previous_export", [False, True])
@pytest.mark.parametrize(
    ("target", "file_name"),
    [
        ("python", "crosses.py"),
        ("python", "spec_digest.txt"),
        ("duckdb", "crosses.sql"),
        ("spark", "tables/cross_0.parquet"),
    ],
)
def test_export_never_overwrites_unmanaged_file(tmp_path, target, file_name, has_previous_export):
    spec = CrossSpec.load(STORED_SPEC)
    if has_previous_export:
        for previous_target in ("python", "duckdb", "spark", "python"):
            export_spec(spec, previous_target, tmp_path)
    (tmp_path / file_name).parent.mkdir(exist_ok=True)
    generate_click_log(3).write_parquet(tmp_path / file_name)
    original_contents = read_directory_contents(tmp_path)
    with pytest.raises(FeaturelabError, match=r"set --out to a new (directory|path)$"):
        export_spec(spec, target, tmp_path)
    assert read_directory_contents(tmp_path) == original_contents


def test_transform_preserves_pandas_index_order_and_extra_columns():
    spec, table = CrossSpec.load(STORED_SPEC), generate_click_log(4)
    pandas_frame = (
        table.to_pandas().iloc[:, ::-1].assign(tags=[[1], [], None, [2]]).set_axis([9, 2, 2, 5])
    )
    result_frame = spec.transform(pandas_frame)
    pd.testing.assert_frame_equal(result_frame[pandas_frame.columns], pandas_frame)
    np.testing.assert_array_equal(
        result_frame[list(spec.sizes)], spec.cross_columns(table).to_numpy()
    )
    assert result_frame.attrs["featurelab.spec_digest"] == spec.digest
    assert not set(spec.sizes) & set(pandas_frame.columns)
    assert len(spec.transform(pandas_frame[:0])) == 0


def test_transform_accepts_uncommon_dtypes():
    rows = pl.DataFrame({"day": ["2024-03-01", "2024-03-02"], "n": [0, 7], "tag": ["a", "b"]})
    fields = [
        fit_categorical_field(column.name, column.cast(str).alias("value").value_counts())
        for column in rows
    ]
    spec = CrossSpec([create_id_feature("x", fields, [[2, 2, 2], [3, 3, 3]])], {})
    pandas_frame, table = rows.to_pandas(), rows.to_arrow()
    for converted_frame in (
        pandas_frame.assign(day=pd.PeriodIndex(pandas_frame["day"], freq="D")),
        pandas_frame.assign(tag=pd.arrays.ArrowExtensionArray(pa.array("ab", pa.string_view()))),
        pandas_frame.astype({"n": "Sparse[int]"}),
        pandas_frame.astype({"n": ">i4"}),
        table.set_column(2, "tag", pc.run_end_encode(table["tag"])),
    ):
        assert np.asarray(spec.transform(converted_frame)["x"]).tolist() == [1, 2]


def test_transform_rejects_invalid_input():
    spec, table = CrossSpec.load(STORED_SPEC), generate_click_log(4)
    for frame, expected_message in [
        (table.drop("ad"), "no column 'ad'"),
        (spec.transform(table), "already has the column"),
        (table.to_pandas().rename(columns={"y": "ad"}), "'ad' twice"),
        (table.with_columns(ad=pl.concat_list("ad")), "'ad' must contain strings, numbers"),
        (table.to_numpy(), "expected a pandas"),
    ]:
        with pytest.raises(FeaturelabError, match=expected_message):
            spec.transform(frame)
    with pytest.raises(KeyError, match="no column 'ad'"):
        spec.transform_row(table.drop("ad").row(0, named=True))


def test_cross_keys_do_not_collide_on_separators_or_order(tmp_path):
    value_pairs = [
        ("a", None),
        (None, "a"),
        ("a_b", "c"),
        ("a", "b_c"),
        ("1", "2"),
        ("2", "1"),
        (None, None),
    ]
    table = pl.DataFrame(value_pairs * 100, ["u", "v"], orient="row").with_columns(
        y=np.arange(700) % 2
    )
    spec = fit_crosses(prepare_table(table, tmp_path), [(0, 1)], "id")
    assert sorted(spec.transform(table[:7])["u_x_v"]) == list(range(1, 8))
    assert (
        spec.transform_row({"u": "1", "v": "1"})
        == spec.transform_row({"u": "new", "v": "c"})
        == {"u_x_v": 0}
    )


@pytest.mark.parametrize("order", [2, 4, 6])
def test_find_keys_does_not_overflow_on_large_codes(order):
    rng = np.random.default_rng(order)
    keys = rng.integers(1, 1_000_002, (500, order), np.int32)
    lookup_table = LookupTable(keys, np.arange(1, 501)[:, None])
    adjacent_keys = keys + np.eye(order, dtype=np.int32)[rng.integers(order, size=500)]
    actual_ids = find_keys(lookup_table, list(np.vstack([keys, adjacent_keys]).T))
    assert actual_ids.tolist() == [*range(1, 501), *[0] * 500]


@given(st.lists(st.text() | st.text("ab ,"), max_size=5))
def test_format_1_digest_hashes_vocabulary_as_json(values):
    codes = list(range(2, 2 + len(values)))
    vocabulary = pl.DataFrame([values, codes], {"value": pl.String, "code": pl.Int32}, orient="col")
    expected_hash = hashlib.sha256(
        (compute_json_digest(None) + compute_json_digest([values, codes])).encode()
    )
    assert (
        compute_digest_v1(None, [Categorize.from_column("x", vocabulary)])
        == expected_hash.hexdigest()
    )
