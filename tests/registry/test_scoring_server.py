"""Test a packaged spec's metadata and its responses from MLflow's scoring request handler."""

import json

import mlflow
import polars as pl
import pytest
from fitting import fit_crosses
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from specs import fit_history_spec, generate_timed_log, refresh_with_rows
from support import generate_click_log, prepare_table

from featurelab.registry.model import package_spec_as_model


@pytest.mark.parametrize(
    ("categories", "is_lossy"),
    [
        (["0870", "1234", "0042"], True),
        (["+49", "+33", "+1"], True),
        (["12e3", "ab12", "cd34"], True),
        (["1.10", "1.1", "1.2.3"], True),
        (["TRUE", "partly", "unknown"], True),
        (["870", "1234", "other"], False),
        (["true", "false", "false"], False),
        (["0.5", "1.25", "2"], False),
    ],
)
def test_csv_request_is_correct_or_rejected(categories, is_lossy, tmp_path):
    table = generate_click_log(300).select(
        "ad", "y", code=pl.Series([categories[row_index % 3] for row_index in range(300)])
    )
    dataset = prepare_table(table, tmp_path, categorical="code")
    spec = fit_crosses(dataset, [(0, 1)], "id")
    spec.save(tmp_path / "spec")
    with package_spec_as_model(tmp_path / "spec") as model_directory:
        model = mlflow.pyfunc.load_model(model_directory)

    def assert_predictions(body, content_type, rows):
        response = invocations(body, content_type, model, model.metadata.get_input_schema())
        expected_features = spec.cross_columns(rows).to_dicts()
        assert json.loads(response.response) == {"predictions": expected_features}

    rows = table.drop("y").filter(code=categories[0]).head(3)
    null_rows = rows.with_columns(code=pl.lit(None, pl.String))
    assert spec.cross_columns(rows).to_numpy().any()
    assert_predictions(json.dumps({"dataframe_records": rows.to_dicts()}), "application/json", rows)
    assert_predictions(null_rows.write_csv(), "text/csv", null_rows)
    for request_rows in (rows, pl.concat([rows, null_rows])):
        if is_lossy:
            with pytest.raises(MlflowException, match="column 'code' has the type"):
                assert_predictions(request_rows.write_csv(), "text/csv", request_rows)
        else:
            assert_predictions(request_rows.write_csv(), "text/csv", request_rows)


def test_model_metadata_contains_cutoff_and_digest(tmp_path):
    log = generate_timed_log(600)
    spec = refresh_with_rows(fit_history_spec(tmp_path, log), log)
    spec.save(tmp_path / "spec")
    with package_spec_as_model(tmp_path / "spec") as model_directory:
        metadata = mlflow.models.Model.load(model_directory).metadata
    assert str(spec.cutoff.date()) in metadata["cutoff"]
    assert metadata["spec_digest"] == spec.digest
