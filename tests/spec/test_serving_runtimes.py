"""Test exports in ONNX Runtime, Node.js and Feast, using the documentation's examples."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from servers import get_tool_path
from specs import (
    START,
    create_id_feature,
    create_spec,
    fit_history_spec,
    fit_list_spec,
    generate_list_log,
    generate_timed_log,
    refresh_with_rows,
)
from support import ROOT, read_python_blocks

from featurelab.cli import main
from featurelab.spec.backends.onnx.inputs import create_inputs
from featurelab.spec.backends.onnx.model import compile_model
from featurelab.spec.backends.polars import encode_field
from featurelab.spec.vocabularies import create_category

LOG = generate_timed_log()
DAY = 86_400


def run_export(spec, directory, target):
    spec.save(directory / "spec")
    assert (
        main(["export", str(directory / "spec"), "--to", target, "--out", str(directory / target)])
        == 0
    )


def create_onnx_session(spec):
    return onnxruntime.InferenceSession(compile_model(spec).SerializeToString())


@pytest.fixture(scope="module")
def stateless_spec(tmp_path_factory):
    return fit_history_spec(tmp_path_factory.mktemp("history"), LOG)


@pytest.fixture(scope="module")
def history_spec(stateless_spec):
    return refresh_with_rows(stateless_spec, LOG)


@pytest.fixture(scope="module")
def list_spec(tmp_path_factory):
    return fit_list_spec(tmp_path_factory.mktemp("lists"), generate_list_log(2000))


@pytest.mark.parametrize(
    ("seconds", "message"),
    [(START + 12 * DAY - 1, "before the spec's cutoff"), ((START + 12 * DAY) * 1e3, "in epoch")],
)
def test_onnx_rejects_time_before_cutoff_or_in_wrong_unit(history_spec, seconds, message):
    session, onnx_inputs = create_onnx_session(history_spec), create_inputs(history_spec, LOG[-2:])
    cutoff_outputs = session.run(None, onnx_inputs | {"t": np.array([START + 12 * DAY, np.nan])})
    np.testing.assert_array_equal(cutoff_outputs, session.run(None, onnx_inputs))
    with pytest.raises(Exception, match=message):
        session.run(None, onnx_inputs | {"t": np.array([np.nan, seconds])})


def test_onnx_rejects_delimited_list_in_one_element(list_spec):
    onnx_inputs = create_inputs(list_spec, generate_list_log(1)) | {
        "tags": np.array([["a|b"]], object)
    }
    with pytest.raises(Exception, match="each element of 'tags' must be a separate string"):
        create_onnx_session(list_spec).run(None, onnx_inputs)


def test_onnx_rejects_zero_timestamp(list_spec):
    onnx_inputs = create_inputs(list_spec, generate_list_log(1)) | {"joined": np.zeros(1)}
    with pytest.raises(Exception, match="the time 'joined' must be in epoch seconds"):
        create_onnx_session(list_spec).run(None, onnx_inputs)


def create_lookup_spec(fields, keys):
    return create_spec([create_id_feature("x", fields, keys)])


def create_category_field(name, codes, pattern=None):
    vocabulary = pl.DataFrame(
        list(codes.items()), {"value": pl.String, "code": pl.Int32}, orient="row"
    )
    return create_category(name, vocabulary, pattern)


def test_lookup_is_exact_for_keys_over_64_bits_and_pattern_fields():
    fields = [
        create_category_field(column_name, {"a": 2, "b": 2**20 - 1}) for column_name in "pqrs"
    ]
    fields.append(create_category_field("hour", {"07": 2, "23": 3}, "([0-9][0-9])$"))
    max_code = 2**20 - 1
    spec = create_lookup_spec(
        fields, [[2, 2, 2, 2, 2], [max_code, 2, 2, 2, 2], [2, max_code, max_code, 1, 3]]
    )
    rows = [[*"aaaa", "14102107"], [*"baaa", "07"], [*"abb", "", "123"], [*"bbaa", "07"]]
    rows = pl.DataFrame([*rows, [*"aaaa", "0708"]], spec.columns, orient="row")
    assert create_onnx_session(spec).run(None, create_inputs(spec, rows))[0].tolist() == [
        1,
        2,
        3,
        0,
        0,
    ]
    assert spec.transform(rows)["x"].to_list() == [1, 2, 3, 0, 0]


def test_transform_normalizes_values_before_vocabulary_lookup():
    spec = create_lookup_spec(
        [create_category_field("p", {"1": 2, "1.0": 3, "\\N": 4})], [[1], [2], [3], [4]]
    )
    rows = pl.DataFrame({"p": ["1.0", "\\N", "1", None, ""]})
    assert spec.transform(rows)["x"].to_list() == [2, 1, 2, 1, 1]
    assert spec.compute_features(spec.encode_fields(rows))["x"].to_list() == [2, 1, 2, 1, 1]


def test_onnx_export_self_check_detects_corrupt_table(list_spec, tmp_path, capsys):
    lookup = list_spec.crosses[0].lookup
    corrupt_lookup = lookup.replace(table=replace(lookup.table, outputs=lookup.table.outputs[::-1]))
    list_spec.replace_nodes({lookup: corrupt_lookup}).save(tmp_path / "spec")
    model_path = tmp_path / "a.onnx"
    assert main(["export", str(tmp_path / "spec"), "--to", "onnx", "--out", str(model_path)]) == 1
    assert "id mismatch" in capsys.readouterr().err
    assert not model_path.exists()


@pytest.mark.servers
@pytest.mark.parametrize("spec_kind", ["lists", "history"])
def test_nodejs_example_runs_onnx_self_check(
    spec_kind, list_spec, history_spec, tmp_path, monkeypatch
):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    run_export(list_spec if spec_kind == "lists" else history_spec, tmp_path, "onnx")
    (tmp_path / "node_modules").symlink_to(get_tool_path("node_modules"))
    [script] = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "exports.md").read_text(), re.DOTALL)
    command = ["node", "-e", script]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "ok\n"
    self_check = json.loads((file := tmp_path / "onnx" / "self_check.json").read_text())
    next(iter(self_check["expected"].values()))[0] += 1
    file.write_text(json.dumps(self_check))
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode


@pytest.mark.servers
def test_onnx_example_merges_features_and_torch_model(list_spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_export(list_spec, tmp_path, "onnx")
    exec(read_python_blocks("exports.md")[0], namespace := {})
    rows = generate_list_log(50, seed=1)
    expected_scores = namespace["ranker"](
        [column.to_torch().long() for column in list_spec.cross_columns(rows)]
    )
    [actual_scores] = onnxruntime.InferenceSession("ranker.onnx").run(
        None, create_inputs(list_spec, rows)
    )
    torch.testing.assert_close(torch.tensor(actual_scores), expected_scores)


@pytest.mark.servers
def test_feast_matches_transform_row_after_each_refresh(stateless_spec, tmp_path):
    rows = LOG.gather_every(25).drop("t", "y")
    script = read_python_blocks("exports.md")[1] + (
        "import json, sys\nprint(json.dumps([features(row) for row in json.load(sys.stdin)]))"
    )
    served_features = []
    for day_count in (10, 12):
        spec = refresh_with_rows(stateless_spec, LOG.filter(pl.col("t") < START + day_count * DAY))
        run_export(spec, tmp_path / str(day_count), "tables")
        (tmp_path / "tables").unlink(missing_ok=True)
        (tmp_path / "tables").symlink_to(tmp_path / str(day_count) / "tables")
        [price_field] = [field for field in spec.fields if field.column == "price"]
        entity_rows = (
            rows.cast(pl.String)
            .fill_null("")
            .with_columns(price_bin=encode_field(price_field, rows))
        )
        stdout = subprocess.check_output(
            [get_tool_path("feast") / "bin" / "python", "-c", script],
            input=entity_rows.drop("price").write_json(),
            cwd=tmp_path,
            text=True,
        )
        served_features.append(json.loads(stdout.splitlines()[-1]))
        assert served_features[-1] == list(map(spec.transform_row, rows.to_dicts()))
    assert any(
        old_row["ad_rate_4d"] > 0 == new_row["ad_rate_4d"]
        for old_row, new_row in zip(*served_features, strict=True)
    )


def test_tables_export_reports_omitted_features(list_spec, tmp_path, capsys):
    run_export(list_spec, tmp_path, "tables")
    run_export(list_spec, tmp_path, "tables")  # overwrites with a later timestamp
    assert "depends on the row's fold" in capsys.readouterr().err
    exported_names = {file.stem for file in (tmp_path / "tables").glob("*.parquet")}
    assert exported_names == {cross.name for cross in list_spec.crosses if cross.encoding == "id"}
