"""Test rounded floats, UUIDs, JSON lists and name collisions in every backend."""

import json
import runpy
import uuid
from decimal import Decimal
from functools import cached_property

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from specs import create_code_feature, create_spec

from featurelab import CrossSpec, FeaturelabError
from featurelab.cli import main
from featurelab.data.inference import fit_categorical_field
from featurelab.spec import lists, ops, scalars
from featurelab.spec.backends.onnx.inputs import create_inputs
from featurelab.spec.migrations.downgrade import describe_node
from featurelab.spec.ops import Bucketize, BucketizeTime, ListContains, ListLength
from featurelab.spec.time_formats import TimeFormat

SPARK = pytest.param("spark", marks=pytest.mark.slow)
BACKENDS = ["arrow", "polars", "joins", "pandas", "row", "python", "apply", "duckdb", SPARK]
LARGE_ID = 10**17
ELEMENTS = ["[x]", "[a", "b]", 'a"b', "it's", "'a\"b'c", "a\\b", "a\\", "\\n", "a\nb", "é", "😀"]
ELEMENTS += ["null", "None", "True", "1.50", "1e5", "a, b", "{k}", "a/b", "\t", "0870"]


class BackendRunner:
    """Saves a spec of one feature, and evaluates it with any backend."""

    def __init__(self, spec, directory):
        spec.save(directory / "spec")
        self.spec, self.directory = CrossSpec.load(directory / "spec"), directory

    def export_spec(self, target):
        output_directory = self.directory / target
        if not output_directory.exists():
            arguments = [self.directory / "spec", "--to", target, "--out", output_directory]
            assert main(["export", *map(str, arguments)]) == 0
        return output_directory

    @cached_property
    def session(self):
        return onnxruntime.InferenceSession(self.export_spec("onnx") / "crosses.onnx")

    def run_backend(self, backend, table, request):
        """Return the ids of each feature for the Arrow `table`."""
        spec = self.spec
        if backend in ("row", "python"):
            transform_row = spec.transform_row
            if backend == "python":
                module_globals = runpy.run_path(self.export_spec("python") / "crosses.py")
                transform_row = module_globals["transform_row"]
            return pl.DataFrame(list(map(transform_row, read_rows(table)))).to_dict(as_series=False)
        if backend in ("duckdb", "spark"):
            result_table = self.run_sql(backend, table, request)
        elif backend == "apply":
            result_table = self.run_apply(table, request.getfixturevalue("capsys"))
        elif backend == "joins":
            result_table = spec.compute_features(spec.encode_fields(table))
        elif backend == "pandas":
            result_table = spec.cross_columns(pd.DataFrame(read_rows(table), dtype=object))
        else:
            result_table = spec.cross_columns(table if backend == "arrow" else pl.from_arrow(table))
        return result_table.select(*spec.sizes).to_dict(as_series=False)

    def run_apply(self, table, capsys):
        cli_paths = [
            self.directory / file_name for file_name in ("spec", "input.parquet", "output.parquet")
        ]
        pq.write_table(table, cli_paths[1])
        if main(["apply", *map(str, cli_paths)]):
            raise FeaturelabError(capsys.readouterr().err)
        return pl.read_parquet(cli_paths[2])

    def run_sql(self, dialect, table, request):
        table = table.append_column("line", pa.array(range(len(table))))
        if dialect == "duckdb":
            connection = duckdb.connect(config={"autoinstall_known_extensions": False})
            connection.register("input", table)

            def execute_sql(statement):
                return connection.execute(statement).fetchall()

        else:
            spark, path = request.getfixturevalue("spark"), self.directory / "spark.parquet"
            pl.from_arrow(table).write_parquet(path)  # Spark has no UUID type, and gets bytes
            spark.read.parquet(str(path)).createOrReplaceTempView("input")

            def execute_sql(statement):
                return spark.sql(statement).collect()

        for statement in (self.export_spec(dialect) / "tables.sql").read_text().split(";\n")[:-1]:
            execute_sql(statement)
        rows = execute_sql((self.export_spec(dialect) / "crosses.sql").read_text())
        outputs = sorted(tuple(row_values[table.num_columns - 1 :]) for row_values in rows)
        return pl.DataFrame(outputs, ["line", *self.spec.sizes], orient="row")


def read_rows(table):
    """Return the rows of `table` as dictionaries, preserving the type of float32 values."""
    columns = [
        column.to_numpy() if column.type == pa.float32() else column.to_pylist()
        for column in table.columns
    ]
    return [
        dict(zip(table.column_names, row_values, strict=True))
        for row_values in zip(*columns, strict=True)
    ]


def create_category(keys, **changes):
    """Return a field of column `x` whose codes follow the order of `keys`."""
    value_counts = pl.DataFrame(
        {"value": list(map(scalars.convert_to_text, keys)), "count": range(len(keys), 0, -1)}
    )
    return fit_categorical_field("x", value_counts).replace(**changes)


def create_runner(field, directory):
    """Return a runner for a spec whose only feature, `code`, is the code of `field`."""
    return BackendRunner(create_spec([create_code_feature("code", field)]), directory)


def bucketize_number(name, edges, number):
    return Bucketize(inputs=(number,), number_name=name, edges=edges)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rounded_float_id_raises(backend, tmp_path, request):
    runner = create_runner(create_category([7, 2**24 + 1, LARGE_ID, LARGE_ID + 1]), tmp_path)
    exact_table = pa.table({"x": [7.0, 2.0**24 + 1, None]})
    assert runner.run_backend(backend, exact_table, request) == {"code": [2, 3, 1]}
    rounded_columns = [[1e17, None], pa.array([2.0**24], pa.float32()), ["1e+17"]]
    for rounded_values, bit_width in zip(rounded_columns, (64, 32, 64), strict=True):
        with pytest.raises(Exception, match=f"has a {bit_width}-bit float"):
            runner.run_backend(backend, pa.table({"x": rounded_values}), request)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float32_epoch_time_raises(backend, tmp_path, request):
    runner = create_runner(
        BucketizeTime.from_days("x", TimeFormat(), (1709337599.0,), (19783,)), tmp_path
    )
    epoch_seconds = np.array([1709337599.0, 1709337600.0])
    if backend != "spark":  # Spark plans slowly, and test_backends.py covers its doubles
        assert runner.run_backend(backend, pa.table({"x": epoch_seconds}), request) == {
            "code": [2, 3]
        }
    with pytest.raises(Exception, match="has a 32-bit float"):
        runner.run_backend(backend, pa.table({"x": epoch_seconds.astype(np.float32)}), request)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rounded_float_in_membership_raises(backend, tmp_path, request):
    field = bucketize_number("has", (0.0,), ListContains(inputs=ops.create_inputs("x", "item")))
    runner = create_runner(field, tmp_path)
    for elements, item in [([LARGE_ID + 1], 1e17), ([1e17], LARGE_ID + 1)]:
        with pytest.raises(Exception, match="has a 64-bit float"):
            runner.run_backend(backend, pa.table({"x": [elements], "item": [item]}), request)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([LARGE_ID + 1, None]),
        pd.Series([1e17, None], dtype="Float64"),
        pd.Series([1e17, 7, None], dtype=object),
        pd.Series([1e17, "a"], dtype=object),
        pd.Series([2**24 + 1], dtype="float32").astype("category"),
        pd.Series([2049], dtype="float16"),
    ],
)
def test_rounded_pandas_column_raises(values, tmp_path):
    spec = create_runner(create_category([7, 2048, 2**24, LARGE_ID]), tmp_path).spec
    with pytest.raises(FeaturelabError, match="column 'x'"):
        spec.transform(pd.DataFrame({"x": values}))


def test_stored_spec_rejects_only_floats_that_round_its_keys(tmp_path):
    frame = pl.DataFrame({"x": [1e17]})
    fitted_on_floats = create_category([1e17, 2e17], exact_keys=False)
    assert not fitted_on_floats.exact_keys
    assert create_runner(fitted_on_floats, tmp_path).spec.transform(frame)["code"][0] == 2
    fitted_on_integers = create_category([LARGE_ID, LARGE_ID + 1], exact_keys=False)
    with pytest.raises(FeaturelabError, match="64-bit float"):
        create_runner(fitted_on_integers, tmp_path).spec.transform(frame)


def test_large_float_category_matches_its_text(tmp_path):
    runner = create_runner(create_category([0.5, 1e16, 2.0**63]), tmp_path)
    for category_values in ([0.5, 1e16], ["0.5", "1e+16"]):
        assert runner.spec.transform(pl.DataFrame({"x": category_values}))["code"].to_list() == [
            2,
            3,
        ]
    assert runner.session.run(None, {"x": np.array(category_values, object)})[0].tolist() == [2, 3]


def test_onnx_rejects_rounded_id_text(tmp_path):
    runner = create_runner(create_category([LARGE_ID, LARGE_ID + 1]), tmp_path)
    with pytest.raises(Exception, match="with all their digits"):
        runner.session.run(None, {"x": np.array(["1e+17"], object)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_uuid_matches_its_text(backend, tmp_path, request):
    # The bytes of the second UUID are also valid UTF-8.
    uuid_values = [uuid.UUID("51d52501-53a7-403b-b2c7-8b29d776352d"), uuid.UUID(int=1)]
    runner = create_runner(create_category([*uuid_values, "é"]), tmp_path)
    uuid_array = pa.array([*(uuid_value.bytes for uuid_value in uuid_values), None], pa.uuid())
    assert runner.run_backend(backend, pa.table({"x": uuid_array}), request) == {"code": [2, 3, 1]}
    assert runner.run_backend(backend, pa.table({"x": ["é".encode()]}), request) == {"code": [4]}
    error_type = {"python": ValueError, "duckdb": duckdb.Error, "spark": Exception}
    with pytest.raises(error_type.get(backend, FeaturelabError), match="UTF-8 text"):
        runner.run_backend(backend, pa.table({"x": [b"\xff\xfe"]}), request)


def test_uuid_list_matches_its_text(tmp_path):
    uuid_value = uuid.UUID(int=2**127)
    spec = create_runner(
        bucketize_number("n", (0.0,), ListContains(inputs=ops.create_inputs("x", "y"))), tmp_path
    ).spec
    elements = pa.ListArray.from_arrays([0, 1, 1], pa.array([uuid_value.bytes], pa.uuid()))
    table = pa.table({"x": elements, "y": [str(uuid_value)] * 2})
    assert spec.transform(table)["code"].to_pylist() == [3, 2]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": [1j]}),
        pd.DataFrame({"x": pd.Series(["\ud800"], dtype=object)}),
        pa.table({"x": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}),
        pa.table({"x": pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])}),
        pl.DataFrame({"x": [uuid.UUID(int=1)]}),
        pl.DataFrame({"x": [[b"\xff"]]}),
    ],
)
def test_unsupported_type_raises_featurelab_error(frame, tmp_path):
    with pytest.raises(FeaturelabError, match="column 'x'"):
        create_runner(create_category(["a"]), tmp_path).spec.transform(frame)


@pytest.mark.parametrize("backend", BACKENDS)
def test_json_list_matches_typed_list(backend, tmp_path, request):
    field = bucketize_number("has", (0.0,), ListContains(inputs=ops.create_inputs("x", "item")))
    runner = create_runner(field, tmp_path)
    element_lists = [[element] for element in ELEMENTS] + [["[a", None, "b]"]]
    items = [values[0].strip("'") for values in element_lists]
    typed_table = pa.table({"x": element_lists, "item": items})
    assert runner.run_backend(backend, typed_table, request) == {"code": [3] * len(element_lists)}
    serializers = [
        json.dumps,
        repr,
        lambda values: json.dumps(values, ensure_ascii=False, indent="\t"),
    ]
    present_cases = [
        (serializer(values), item)
        for serializer in serializers
        for values, item in zip(element_lists, items, strict=True)
    ]
    present_cases += [("[1.50]", "1.5"), ("[1E-5]", "1e-05"), ("[2.]", "2"), ("[True]", "true")]
    present_cases += [("[Infinity]", "inf"), (r'["a\/b"]', "a/b"), (r'["\ud800"]', r"\ud800")]
    absent_cases = [("[null]", "null"), ("[NaN]", "NaN"), ('["[x]"]', "x")]
    serialized_lists, items = zip(*present_cases, *absent_cases, strict=True)
    actual_ids = runner.run_backend(
        backend, pa.table({"x": serialized_lists, "item": items}), request
    )
    assert actual_ids == {"code": [3] * len(present_cases) + [2] * len(absent_cases)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_list_length_skips_missing_elements(backend, tmp_path, request):
    field = bucketize_number("length", (0.0, 1.0), ListLength(inputs=ops.create_inputs("x")))
    table = pa.table({"x": [[np.nan], [None, 0.5], [1e16, np.inf], None]})
    assert create_runner(field, tmp_path).run_backend(backend, table, request) == {
        "code": [2, 3, 4, 2]
    }


@pytest.mark.parametrize("backend", ["arrow", "row", "duckdb", SPARK])
def test_numeric_list_elements_match_scalars(backend, tmp_path, request):
    derivation = ListContains(inputs=ops.create_inputs("x", "item"), exact_keys=False)
    runner = create_runner(bucketize_number("has", (0.0,), derivation), tmp_path)
    for numeric_values in (
        [1e-5, 12345678.5, 1e16, 1e7, -np.inf],
        [Decimal("1.50"), Decimal("2.00")],
    ):
        table = pa.table({"x": [[value] for value in numeric_values], "item": numeric_values})
        assert runner.run_backend(backend, table, request) == {"code": [3] * len(numeric_values)}


@pytest.mark.parametrize("backend", ["arrow", "pandas", "row", "duckdb"])
def test_stored_spec_preserves_legacy_list_parsing(backend, tmp_path, request):
    derivation = ListContains(
        inputs=ops.create_inputs("x", "item"), decodes_json=False, exact_keys=False
    )
    assert describe_node(derivation).keys().isdisjoint({"decodes_json", "exact_keys"})
    runner = create_runner(bucketize_number("has", (0.0,), derivation), tmp_path)
    for elements, item in [(["[x]"], "x"), ("[null]", "null"), (r'["\u00e9"]', r"\u00e9")]:
        table = pa.table({"x": [elements], "item": [item]})
        assert runner.run_backend(backend, table, request) == {"code": [3]}


@pytest.mark.parametrize("decodes_json", [True, False])
def test_onnx_matches_transform_on_bracketed_element(decodes_json, tmp_path):
    derivation = ListContains(inputs=ops.create_inputs("x", "item"), decodes_json=decodes_json)
    runner = create_runner(bucketize_number("has", (0.0,), derivation), tmp_path)
    onnx_inputs = {"x": np.array([["[x]"]], object), "item": np.array(["[x]"], object)}
    frame = pl.DataFrame({"x": [["[x]"] if decodes_json else ["", "[x]"]], "item": ["[x]"]})
    assert runner.spec.transform(frame)["code"].to_list() == [3]
    if not decodes_json:
        with pytest.raises(Exception, match="starts with a bracket"):
            runner.session.run(None, onnx_inputs)
        onnx_inputs = create_inputs(runner.spec, frame)
    assert runner.session.run(None, onnx_inputs)[0].tolist() == [3]


@given(
    st.lists(st.none() | st.text() | st.text("[]'\"\\u0x|, é\n"))
    | st.lists(st.none() | st.floats(-1e15, 1e15) | st.just(float("nan")))
    | st.lists(st.none() | st.booleans())
)
def test_split_list_parses_json_like_typed_list(values):
    expected_elements = scalars.split_list(values, "|")
    serialized_lists = [
        json.dumps(values),
        json.dumps(values, ensure_ascii=False),
        scalars.join_list(values),
    ]
    assert [scalars.split_list(serialized_list, "|") for serialized_list in serialized_lists] == [
        expected_elements
    ] * len(serialized_lists)
    assert lists.split_lists(pl.Series(serialized_lists), "|").to_list() == [
        expected_elements
    ] * len(serialized_lists)


@pytest.mark.parametrize("dialect", ["duckdb", SPARK])
@pytest.mark.parametrize("name", ["code", "CODE"])
def test_sql_rejects_input_column_named_as_feature(dialect, name, tmp_path, request):
    runner = create_runner(create_category(["a"]), tmp_path)
    with pytest.raises(Exception, match=r"(?is)ambiguous.*code"):
        runner.run_backend(dialect, pa.table({"x": ["a"], name: [-5]}), request)


def test_onnx_accepts_modified_utf8(tmp_path):
    runner = create_runner(create_category(["a😀", "b\0"]), tmp_path)
    java_strings = np.array([b"a\xed\xa0\xbd\xed\xb8\x80", b"b\xc0\x80"], "S16")
    assert runner.session.run(None, {"x": java_strings})[0].tolist() == [2, 3]
    assert runner.session.run(None, {"x": np.array(["a😀"], object)})[0].tolist() == [2]
