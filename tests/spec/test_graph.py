"""Test custom operators, node composition and subgraph selection."""

import json
import runpy
from bisect import bisect_left
from dataclasses import replace
from itertools import product

import duckdb
import numpy as np
import onnxruntime
import polars as pl
import pytest
from specs import create_code_feature, create_id_feature, create_spec
from support import ROOT

from featurelab import CrossSpec
from featurelab.spec import ops
from featurelab.spec.backends import feature_store
from featurelab.spec.backends.dispatch import UnsupportedOperator
from featurelab.spec.backends.onnx.graph import DOUBLE
from featurelab.spec.backends.onnx.inputs import create_inputs
from featurelab.spec.backends.onnx.tensors import TENSORS
from featurelab.spec.backends.polars import KERNELS, Numbers
from featurelab.spec.backends.row import builder as row_builder
from featurelab.spec.backends.sql import builder as sql_builder
from featurelab.spec.export import export_spec
from featurelab.spec.feature import Feature
from featurelab.spec.graph import find_fields
from featurelab.spec.subsets import select_features
from featurelab.spec.vocabularies import create_category

FIXTURES = ROOT / "tests" / "fixtures"


class Ratio(ops.Op):
    """An operator that divides its first input by its second, and returns missing for divisor 0."""

    name = "test_ratio"

    def infer_type(self):
        self.validate_inputs(ops.Kind.NUMBER, ops.Kind.NUMBER)
        return ops.ValueType(ops.Kind.NUMBER)


@KERNELS.register(Ratio)
def divide_columns(op, left, right):
    return Numbers(left.values / np.where(right.values == 0, np.nan, right.values))


@row_builder.EXPRESSIONS.register(Ratio)
def divide_scalars(op, builder, left, right):
    return f"{left} / {right} if {right} else NAN"


@sql_builder.EXPRESSIONS.register(Ratio)
def divide_in_sql(op, builder, left, right):
    return sql_builder.Scalar(f"({left.expression} / nullif({right.expression}, 0))")


@TENSORS.register(Ratio)
def divide_tensors(op, left, right):
    return left / right.compare_equal(0.0).select_values(np.nan, right)


class CodeAsNumber(ops.Op):
    """Casts a code to a number, so that a scalar operator can read the output of a lookup."""

    name = "test_code_as_number"

    def infer_type(self):
        self.validate_inputs(ops.Kind.CODE)
        return ops.ValueType(ops.Kind.NUMBER)


KERNELS.register(CodeAsNumber)(lambda op, codes: Numbers(codes.astype(float)))
row_builder.EXPRESSIONS.register(CodeAsNumber)(lambda op, builder, code: code)
sql_builder.EXPRESSIONS.register(CodeAsNumber)(lambda op, builder, code: code)
TENSORS.register(CodeAsNumber)(lambda op, codes: codes.cast_to_type(DOUBLE))
feature_store.CONVERTERS.register(Ratio)(feature_store.describe_formula)


class UnregisteredOperator(ops.Hour):
    """An operator that is not registered with any backend, although its base class is."""

    name = "test_unknown"


def create_shop_field():
    codes = pl.Series([2, 3], dtype=pl.Int32)
    return create_category("shop", pl.DataFrame({"value": ["a", "b"], "code": codes}))


def parse_number(column):
    return ops.ParseNumber(inputs=ops.create_inputs(column))


def create_ratio_field(left, right):
    return ops.Bucketize(inputs=(Ratio(inputs=(left, right)),), number_name="ratio", edges=EDGES)


def compute_ratio_code(left, right):
    return 1 if left is None or not right else 2 + bisect_left(EDGES, left / right)


EDGES = (-0.5, 0.5, 2.0)
CROSS_KEYS = list(product([1, 2, 3, 5], [2, 3]))
CHAINED_KEYS = [(0, 2), (1, 2), (4, 3), (6, 3), (7, 2)]
ROWS = pl.DataFrame(
    list(
        product([None, -3.0, 0.0, 1.0, 4.0], [None, 0.0, 2.0, -1.0, 0.5], ["a", "b", "new", None])
    ),
    ["price", "budget", "shop"],
    orient="row",
)


def create_composed_features():
    """Return three features: a bucketized ratio, its cross with `shop`, and a chained lookup.

    The chained lookup is keyed by the output of the cross and by `shop`.
    """
    shop_field = create_shop_field()
    ratio_field = create_ratio_field(parse_number("price"), parse_number("budget"))
    cross_feature = create_id_feature("cross", [ratio_field, shop_field], CROSS_KEYS)
    chained_feature = create_id_feature("chained", [cross_feature.node, shop_field], CHAINED_KEYS)
    return [Feature("ratio_bucket", ratio_field), cross_feature, chained_feature]


def compute_expected_features(row):
    shop_code = {"a": 2, "b": 3, "new": 0, None: 1}[row["shop"]]
    ratio_code = compute_ratio_code(row["price"], row["budget"])
    cross_id = (
        CROSS_KEYS.index((ratio_code, shop_code)) + 1
        if (ratio_code, shop_code) in CROSS_KEYS
        else 0
    )
    chained_id = (
        CHAINED_KEYS.index((cross_id, shop_code)) + 1
        if (cross_id, shop_code) in CHAINED_KEYS
        else 0
    )
    cross_ratio = compute_ratio_code(cross_id, row["budget"])
    return {
        "ratio_bucket": ratio_code,
        "cross": cross_id,
        "chained": chained_id,
        "cross_ratio": cross_ratio,
    }


def run_backend(backend, spec, rows, directory):
    """Return one dictionary of features per row of `rows`, computed by `backend`."""
    if backend == "polars":
        return spec.compute_features(spec.encode_fields(rows)).to_dicts()
    if backend == "small batch":
        return spec.cross_columns(rows).to_dicts()
    if backend == "row":
        return list(map(spec.transform_row, rows.to_dicts()))
    exported_files = export_spec(spec, backend, directory / backend)
    if backend == "python":
        return list(map(runpy.run_path(exported_files[0])["transform_row"], rows.to_dicts()))
    if backend == "onnx":
        onnx_outputs = onnxruntime.InferenceSession(exported_files[0]).run(
            None, create_inputs(spec, rows)
        )
        return pl.DataFrame(onnx_outputs, list(spec.sizes), orient="col").to_dicts()
    assert backend == "duckdb"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("input", rows.with_row_index("line").to_arrow())
        connection.execute(exported_files[0].read_text())
        result_table = pl.from_arrow(connection.sql(exported_files[1].read_text()).to_arrow_table())
    return result_table.sort("line").select(*spec.sizes).to_dicts()


BACKENDS = ["polars", "small batch", "row", "python", "onnx", "duckdb"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_new_operators_compose_in_every_backend(backend, tmp_path):
    features = create_composed_features()
    cross_number = CodeAsNumber(inputs=(features[1].node,))
    cross_ratio = create_ratio_field(cross_number, parse_number("budget"))
    features.append(Feature("cross_ratio", cross_ratio))
    create_spec(features, ROWS.cast(pl.String)).save(tmp_path / "spec")
    expected_features = list(map(compute_expected_features, ROWS.to_dicts()))
    assert min(pl.DataFrame(expected_features).select(pl.all().n_unique()).row(0)) >= 4
    assert (
        run_backend(backend, CrossSpec.load(tmp_path / "spec"), ROWS, tmp_path) == expected_features
    )


def test_feature_store_tables_of_composed_features_match_transform(tmp_path):
    spec = create_spec(create_composed_features())
    export_spec(spec, "tables", tmp_path)
    field_description = json.loads((tmp_path / "bins.json").read_text())["cross"]["ratio_bin"]
    [ratio_node] = field_description["inputs"]
    assert (ratio_node["op"], field_description["edges"]) == ("test_ratio", list(EDGES))
    assert [number_node["inputs"][0]["column"] for number_node in ratio_node["inputs"]] == [
        "price",
        "budget",
    ]
    expected_features = pl.DataFrame(map(compute_expected_features, ROWS.to_dicts()))
    rows = ROWS.select(pl.col("shop").fill_null(""), ratio_bin=expected_features["ratio_bucket"])
    for feature_name in ("cross", "chained"):
        table = pl.read_parquet(tmp_path / f"{feature_name}.parquet").drop("event_timestamp")
        rows = rows.join(table, table.columns[:-1], "left", maintain_order="left").fill_null(0)
        assert rows[feature_name].to_list() == expected_features[feature_name].to_list()


@pytest.mark.parametrize("backend", [*BACKENDS, "spark", "tables"])
def test_backend_raises_on_unknown_operator(backend, tmp_path):
    spec = select_features(CrossSpec.load(FIXTURES / "lists_v2"), ["t_weekday_id"])
    [weekday_node] = spec.fields[0].inputs
    spec = replace(
        spec.replace_nodes({weekday_node: UnregisteredOperator(inputs=weekday_node.inputs)}),
        format_version=3,
    )
    rows = pl.DataFrame({"t": ["2024-03-25 14:05:00"]})
    with pytest.raises(UnsupportedOperator, match="does not support the operator 'test_unknown'"):
        run_backend(backend, spec, rows, tmp_path)


def test_operator_rejects_input_of_wrong_type():
    with pytest.raises(ValueError, match=r"hour expects the inputs \(local time\), got \(number\)"):
        ops.Hour(inputs=(parse_number("price"),))
    with pytest.raises(ValueError, match=r"id_lookup expects codes.*got \(code, number\)"):
        create_id_feature("x", [create_shop_field(), parse_number("price")], [[2, 2]])
    with pytest.raises(ValueError, match="'x' must be a code, got a number"):
        Feature("x", parse_number("price"))


def test_graph_deduplicates_equal_scalar_nodes_but_not_fitted_nodes():
    fields = [ops.Bucketize.from_column("price", (1.0,)) for _ in range(2)]
    spec = create_spec(
        [
            create_code_feature(f"f{feature_index}", field)
            for feature_index, field in enumerate(fields)
        ]
    )
    expected_node_names = [
        "input",
        "parse_number",
        "bucketize",
        "bucketize",
        "id_lookup",
        "id_lookup",
    ]
    assert [node.name for node in spec.nodes] == expected_node_names


def test_select_features_retains_upstream_nodes(tmp_path):
    spec = create_spec(create_composed_features(), ROWS.cast(pl.String))
    for feature_name, column_names in [
        ("chained", spec.columns),
        ("ratio_bucket", ["price", "budget"]),
    ]:
        select_features(spec, [feature_name]).save(tmp_path / feature_name)
        subset_spec = CrossSpec.load(tmp_path / feature_name)
        assert subset_spec.columns == column_names
        assert subset_spec.cross_columns(ROWS).equals(spec.cross_columns(ROWS).select(feature_name))
        assert all(
            subset_spec.transform_row(sample["row"]) == sample["expected"]
            for sample in subset_spec.samples
        )


def test_select_features_retains_history_state(tmp_path):
    spec = CrossSpec.load(FIXTURES / "list_history_v2")
    feature_names = [feature.name for feature in spec.crosses if feature.aggregation]
    select_features(spec, feature_names).save(tmp_path / "spec")
    log = pl.read_parquet(FIXTURES / "list_history_v2" / "log.parquet")
    recent_rows = log.filter(pl.col("t") > spec.cutoff.astimezone(log["t"][0].tzinfo)).drop(
        *spec.sizes
    )
    actual_features = CrossSpec.load(tmp_path / "spec").cross_columns(recent_rows)
    assert actual_features.equals(spec.cross_columns(recent_rows).select(feature_names))
    assert select_features(spec, ["t_weekday_id"]).history is None
    with pytest.raises(ValueError, match="cannot drop some of a state's history features"):
        select_features(spec, feature_names[1:])


def test_save_rejects_history_field_that_another_feature_reads(tmp_path):
    spec = CrossSpec.load(FIXTURES / "history_v2")
    shared_feature = create_code_feature("shared", find_fields(spec.crosses[-1].node)[-1])
    with pytest.raises(ValueError, match="fields that only window_lookups read"):
        replace(spec, crosses=[*spec.crosses, shared_feature]).save(tmp_path / "spec")
