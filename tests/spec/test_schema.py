"""Test that a modified spec with valid checksums either fails to load or works correctly."""

import copy
import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import duckdb
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from specs import fit_grouped_spec
from support import STORED_SPEC, generate_click_log

from featurelab import CrossSpec, FeaturelabError
from featurelab.io.storage import compute_file_digest, compute_json_digest, read_json
from featurelab.spec import storage
from featurelab.spec.diff import diff_specs
from featurelab.spec.export import export_spec

SPEC_V1, SPEC_V2 = (STORED_SPEC.parent / name / "spec" for name in ("awkward_v1", "awkward_v2"))
LISTS_V2 = STORED_SPEC.parent / "lists_v2" / "spec"


def write_with_checksum(directory, document):
    document.pop("checksum", None)
    (directory / "spec.json").write_text(
        json.dumps(document | {"checksum": compute_json_digest(document)})
    )


@contextmanager
def create_modified_copy(source_directory, path=(), value=None, table=None, modify_table=None):
    """Yield a copy of a spec with one entry or table modified, and matching checksums and digest.

    The entry at `path` is set to `value`, or deleted if `value` is `...`.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(shutil.copytree(source_directory, Path(temporary_directory) / "spec"))
        document = read_json(directory / "spec.json")
        if table:
            modify_table(pl.read_parquet(directory / table)).write_parquet(directory / table)
            document["checksums"][table] = compute_file_digest(directory / table)
        if path:
            parent_entry = document
            for key in path[:-1]:
                parent_entry = parent_entry[key]
            if value is ...:
                del parent_entry[path[-1]]
            else:
                parent_entry[path[-1]] = copy.deepcopy(value)
        write_with_checksum(directory, document)
        if path != ("digest",):
            with suppress(*storage.READ_ERRORS, storage.NewerFormatError):
                spec = storage.read_spec(directory, storage.read_document(directory))
                write_with_checksum(directory, document | {"digest": spec.digest})
        yield directory


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("digest",), '"; print("hello") #', "at 'digest'"),
        (("digest",), "0" * 64, "digest mismatch"),
        (("crosses", 0, "table"), "../cross_0.parquet", "node.*table"),
        (("fields", 0, "table"), "/data/field_0.parquet", "node.*table"),
        (("checksums", "cross_0.parquet"), ..., "each table needs one checksum"),
        (("crosses", 0, "fields"), [-1], "indices .* out of range"),
        (("crosses", 0, "fields"), [99], "indices .* out of range"),
        (("crosses", 0, "size"), 2, "out of range|crosses.0 contradicts"),
        (("crosses", 0, "name"), "price", "used twice"),
        (("fields", 0, "pattern"), "(a+)+$", "pattern"),
        (("fields", 2, "edges"), [2.0, 1.0], "strictly increasing"),
        (("fields", 2, "edges"), [float("nan")], "finite"),
        (("folds",), None, "encodings require folds"),
        (("folds", "by_code"), [20], "a fold for each code"),
        (("folds", "by_code", 3), 21, "the fold 20, expected 21"),
        (("samples", 0, "row"), {}, "every column"),
        (("source", "label"), ..., "source.label"),
    ],
)
@pytest.mark.parametrize("source_directory", [SPEC_V1, SPEC_V2], ids=["format 1", "format 2"])
def test_load_reports_invalid_entry(source_directory, path, value, message):
    with (
        create_modified_copy(source_directory, path, value) as directory,
        pytest.raises(FeaturelabError, match=message),
    ):
        CrossSpec.load(directory)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("crosses", 5, "pool"), ..., "must be a code, got a code list"),
        (("crosses", 5, "fields"), [12, 10], "only the first may be a list"),
        (("fields", 3, "derivation", "inputs"), ["tags", "x"], "list_length expects the inputs"),
        (("fields", 10, "separator"), "'", "at 'separator'"),
        (("fields", 6, "derivation", "part"), "month", "malformed field"),
    ],
)
def test_load_reports_invalid_pool_or_derivation(path, value, message):
    with (
        create_modified_copy(LISTS_V2, path, value) as directory,
        pytest.raises(FeaturelabError, match=message),
    ):
        CrossSpec.load(directory)


@pytest.fixture(scope="module")
def graph_directory(tmp_path_factory):
    """Return the directory of a format 3 spec with lists, time operators and folds by row."""
    spec_directory = tmp_path_factory.mktemp("graph") / "spec"
    replace(CrossSpec.load(LISTS_V2), format_version=3).save(spec_directory)
    return spec_directory


@pytest.mark.parametrize(
    ("op", "key", "value", "message"),
    [
        ("hour", "op", "month", "the operator 'month' is unknown"),
        ("hour", "op", "age", "age expects the inputs"),
        ("hour", "inputs", [999], "reads a later node"),
        ("hour", "inputs", [0], r"hour expects the inputs \(local time\), got \(raw\)"),
        ("hour", "table", "field_0.parquet", "hour has no table"),
        ("hour", "offset", 1, "at 'offset'"),
        ("categorize", "table", "../field_0.parquet", "at 'table'"),
        ("categorize", "table", ..., "at 'vocabulary'"),
        ("categorize", "value_type", "text_v1", "invalid in format 3"),
        ("bucketize", "edges", [2.0, 1.0], "strictly increasing"),
        ("id_lookup", "id_count", 2, "out of range"),
        ("pool", "levels", [0], "a level for each bucket"),
        ("fold_by_row", "table", ..., "fold_by_row must have a table"),
    ],
)
def test_load_reports_invalid_node(graph_directory, op, key, value, message):
    operator_names = [node["op"] for node in read_json(graph_directory / "spec.json")["nodes"]]
    with (
        create_modified_copy(
            graph_directory, ("nodes", operator_names.index(op), key), value
        ) as directory,
        pytest.raises(FeaturelabError, match=message),
    ):
        CrossSpec.load(directory)


@pytest.mark.parametrize("source_directory", [SPEC_V1, SPEC_V2], ids=["format 1", "format 2"])
def test_load_rejects_modified_table_with_original_digest(source_directory):
    digest = read_json(source_directory / "spec.json")["digest"]
    for table_file_name, column_name in [("field_0.parquet", "code"), ("cross_0.parquet", "key_0")]:
        with (
            create_modified_copy(
                source_directory,
                ("digest",),
                digest,
                table_file_name,
                create_column_reverser(column_name),
            ) as directory,
            pytest.raises(FeaturelabError, match="digest mismatch"),
        ):
            CrossSpec.load(directory)


def create_column_reverser(column):
    return lambda table: table.with_columns(pl.col(column).reverse())


@pytest.fixture(scope="module")
def spec_directories(tmp_path_factory, graph_directory):
    directory = tmp_path_factory.mktemp("grouped")
    fit_grouped_spec(directory, generate_click_log(1000), "user").save(directory / "spec")
    return [STORED_SPEC, SPEC_V1, SPEC_V2, directory / "spec", graph_directory]


def list_json_entries(value, path=()):
    """Return `(path, value)` for each nested entry of `value`.

    Only the first and last elements of each list are visited.
    """
    entries = [(path, value)] if path else []
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else sorted({0, len(value) - 1})
        for key in keys if value else []:
            entries += list_json_entries(value[key], (*path, key))
    return entries


def assert_rejected_or_functional(directory):
    try:
        spec = CrossSpec.load(directory)
    except FeaturelabError as error:
        assert "\n" not in str(error)
        return
    rows = pl.DataFrame(
        [sample["row"] for sample in spec.samples], dict.fromkeys(spec.columns, str)
    )
    try:
        actual_ids = spec.cross_columns(rows)
    except FeaturelabError as error:
        assert "in the time column" in str(error)
        return
    assert [spec.transform_row(row) for row in rows.to_dicts()] == actual_ids.to_dicts()
    assert all(
        actual_ids[feature_name].is_between(0, output_size - 1).all()
        for feature_name, output_size in spec.sizes.items()
    )
    assert diff_specs(spec, spec)
    assert spec.layout.expected_columns == spec.columns
    spec.save(directory.parent / "again")
    assert CrossSpec.load(directory.parent / "again").digest == spec.digest
    tables_sql, features_sql, _ = (
        file.read_text() for file in export_spec(spec, "duckdb", directory.parent / "sql")
    )
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("input", rows.to_arrow())
        connection.execute(tables_sql)
        sql_ids = [row[rows.width :] for row in connection.execute(features_sql).fetchall()]
    assert sorted(sql_ids) == sorted(actual_ids.rows())


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 30) | st.integers() | st.floats() | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=2)
    ),
    max_leaves=4,
)


@given(data=st.data())
def test_load_rejects_or_supports_fuzzed_entry(spec_directories, data):
    source_directory = data.draw(st.sampled_from(spec_directories))
    entries = list_json_entries(read_json(source_directory / "spec.json"))
    entry_path, original_value = data.draw(st.sampled_from(entries))
    same_type_values = [
        replacement_value
        for _, replacement_value in entries
        if type(replacement_value) is type(original_value)
    ]
    replacement_value = data.draw(JSON_VALUES | st.just(...) | st.sampled_from(same_type_values))
    with create_modified_copy(source_directory, entry_path, replacement_value) as directory:
        assert_rejected_or_functional(directory)


@given(data=st.data())
def test_load_rejects_or_supports_fuzzed_table(spec_directories, data):
    source_directory = data.draw(st.sampled_from(spec_directories))
    table_file_name = data.draw(
        st.sampled_from(sorted(file.name for file in source_directory.glob("*.parquet")))
    )
    column_expression = pl.col(
        data.draw(st.sampled_from(list(pl.read_parquet_schema(source_directory / table_file_name))))
    )
    dtype = data.draw(st.sampled_from([pl.UInt8, pl.Int8, pl.Int64, pl.UInt64, pl.Float64, str]))
    fill_value = data.draw(st.sampled_from([None, -1, 0, 1, 21, 255, 2**31 - 1]))
    mutations = [
        lambda rows: rows.with_columns(column_expression.cast(dtype, strict=False)),
        lambda rows: rows.with_columns(column_expression.shift(fill_value=fill_value)),
        lambda rows: rows.with_columns(pl.concat_list(column_expression)),
        lambda rows: rows.with_columns(extra=column_expression),
        lambda rows: rows.select(pl.exclude(column_expression.meta.output_name())),
        lambda rows: rows.select(reversed(rows.columns)),
        lambda rows: pl.concat([rows[1:], rows[-1:]]),
        lambda rows: rows.clear(),
    ]
    with create_modified_copy(
        source_directory, table=table_file_name, modify_table=data.draw(st.sampled_from(mutations))
    ) as directory:
        assert_rejected_or_functional(directory)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"format_version": "2"}']
)
def test_load_rejects_malformed_spec_json(tmp_path, content):
    (tmp_path / "spec.json").write_bytes(content)
    with pytest.raises(FeaturelabError, match="cannot be read"):
        CrossSpec.load(tmp_path)
