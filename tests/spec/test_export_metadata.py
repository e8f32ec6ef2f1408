"""Test the metadata in exports: key names, event timestamps and the cutoff."""

import datetime as dt
import json
import os
import runpy

import duckdb
import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from specs import (
    START,
    create_code_feature,
    create_spec,
    fit_history_spec,
    generate_timed_log,
    refresh_with_rows,
)

from featurelab import CrossSpec
from featurelab.spec.export import export_spec
from featurelab.spec.ops import Bucketize

DAY = 86_400
LOG = generate_timed_log()
CUTOFF = dt.datetime.fromtimestamp(START + 12 * DAY, dt.UTC)
STALE_FROM = CUTOFF + dt.timedelta(days=2)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return refresh_with_rows(fit_history_spec(tmp_path_factory.mktemp("history"), LOG), LOG)


def create_binned_spec(binnings):
    """Return a spec with one feature per item of `binnings`, each a tuple of `price` bin edges."""
    fields = [Bucketize.from_column("price", bin_edges) for bin_edges in binnings]
    return create_spec(
        [
            create_code_feature(f"feature_{feature_index}", field)
            for feature_index, field in enumerate(fields)
        ]
    )


def test_each_binning_has_a_distinct_key(tmp_path):
    binned_spec = create_binned_spec([(0.0,), (1.0,), (0.0, 1.0), (0.0,)])
    export_spec(binned_spec, "tables", tmp_path)
    bins_by_feature = json.loads((tmp_path / "bins.json").read_text())
    edges_by_key = {
        key_name: field["edges"]
        for fields_by_key in bins_by_feature.values()
        for key_name, field in fields_by_key.items()
    }
    assert edges_by_key == {"price_bin_2": [0], "price_bin_2_2": [1], "price_bin_3": [0, 1]}
    prices = pl.DataFrame({"price": [-1.0, 0.5, 2.0]})
    rows = prices.with_columns(
        pl.Series(key_name, 2 + np.searchsorted(bin_edges, prices["price"]))
        for key_name, bin_edges in edges_by_key.items()
    )
    for feature_name, fields_by_key in bins_by_feature.items():
        table = pl.read_parquet(tmp_path / f"{feature_name}.parquet")
        actual_codes = rows.join(table, list(fields_by_key), maintain_order="left")[feature_name]
        assert actual_codes.to_list() == binned_spec.transform(prices)[feature_name].to_list()


def test_corrected_state_has_a_later_timestamp(spec, tmp_path):
    """Corrections change only labels, so the row counts and latest event time are constant."""
    spec_versions = [spec]
    for label in (0, 1):
        log = LOG.with_columns(y=pl.when(pl.col("t") >= LOG["t"][-30]).then(label).otherwise("y"))
        refresh_with_rows(spec_versions[-1], log).save(tmp_path / "spec")
        spec_versions.append(CrossSpec.load(tmp_path / "spec"))
    timestamps = []
    for spec_index, spec_version in enumerate(spec_versions):
        export_spec(spec_version, "tables", tmp_path / str(spec_index))
        table = pl.read_parquet(tmp_path / str(spec_index) / "ad_rate_4d.parquet")
        timestamps += table["event_timestamp"].unique().to_list()
    assert timestamps == [CUTOFF + dt.timedelta(milliseconds=spec_index) for spec_index in range(3)]


def test_key_removed_by_correction_is_exported_as_zero_until_it_expires(spec, tmp_path):
    def export_outputs(state, name):
        state.save(tmp_path / name / "spec")
        export_spec(CrossSpec.load(tmp_path / name / "spec"), "tables", tmp_path / name / "tables")
        table = pl.read_parquet(tmp_path / name / "tables" / "ad_rate_4d.parquet")
        return table.filter(ad="typo")["ad_rate_4d"].to_list()

    is_last = pl.int_range(pl.len()) == pl.len() - 1
    wrong_log = LOG.with_columns(ad=pl.when(is_last).then(pl.lit("typo")).otherwise("ad"))
    erroneous_spec = refresh_with_rows(spec, wrong_log)
    [wrong_output] = export_outputs(erroneous_spec, "wrong")
    assert wrong_output > 0
    corrected_spec = refresh_with_rows(erroneous_spec, LOG)
    assert corrected_spec.digest == spec.digest
    assert export_outputs(corrected_spec, "corrected") == [0]
    assert export_outputs(refresh_with_rows(corrected_spec, wrong_log), "restored") == [
        wrong_output
    ]
    for day_count, expected_outputs in ((1, [0]), (5, [])):
        later_rows = LOG.filter(pl.col("t") < START + day_count * DAY)
        later_rows = later_rows.with_columns(pl.col("t") + 12 * DAY)
        assert (
            export_outputs(refresh_with_rows(corrected_spec, later_rows), str(day_count))
            == expected_outputs
        )


def test_onnx_reduces_only_nonnegative_axes(spec, tmp_path):
    """onnxruntime 1.24 and earlier do not reduce a negative axis if the batch is empty."""
    [path] = export_spec(spec, "onnx", tmp_path)
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    reduce_nodes = [node for node in graph.node if node.op_type.startswith("Reduce")]
    assert {
        constants[input_name].item() for node in reduce_nodes for input_name in node.input[1:]
    } == {1}


def test_onnx_export_disables_telemetry(spec, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    telemetry_values = []

    class RecordingSession(onnxruntime.InferenceSession):
        def __init__(self, *arguments):
            telemetry_values.append(os.environ["ORT_DISABLE_TELEMETRY"])
            super().__init__(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", RecordingSession)
    export_spec(spec, "onnx", tmp_path)
    assert telemetry_values == ["1"]


@pytest.mark.parametrize(
    "target", ["python", "onnx", "duckdb", pytest.param("spark", marks=pytest.mark.slow), "tables"]
)
def test_export_states_its_cutoff(spec, target, tmp_path, request):
    main_file = export_spec(spec, target, tmp_path)[0]
    expected_status = {"cutoff": CUTOFF.isoformat(), "stale_from": STALE_FROM.isoformat()}
    expected_status |= {"spec_digest": spec.digest, "spec_lineage": spec.lineage}
    assert json.loads((tmp_path / "status.json").read_text()) == expected_status
    if target == "python":
        module_globals = runpy.run_path(main_file)
        assert (module_globals["CUTOFF"], module_globals["STALE_FROM"]) == (CUTOFF, STALE_FROM)
    elif target == "onnx":
        metadata = {entry.key: entry.value for entry in onnx.load(main_file).metadata_props}
        assert {
            status_key: metadata[f"featurelab.{status_key}"] for status_key in expected_status
        } == expected_status
    elif target == "duckdb":
        assert_stale(duckdb.sql((tmp_path / "status.sql").read_text()).pl().row(0, named=True))
    elif target == "spark":
        spark = request.getfixturevalue("spark")
        assert_stale(spark.sql((tmp_path / "status.sql").read_text()).first().asDict())


def assert_stale(status):
    state_age = dt.datetime.now(dt.UTC) - CUTOFF
    assert (status["cutoff"], status["is_stale"]) == (CUTOFF.isoformat(), True)
    assert status["age_seconds"] == pytest.approx(state_age.total_seconds(), abs=3600)
