"""Test the join columns of predictions.parquet, and the AUC within groups that share a cutoff."""

import re

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from specs import generate_timed_log
from support import generate_click_log, run_quick_pipeline, write_table

from featurelab.data.targets import Targets
from featurelab.evaluation.compare import PredictionColumns, compare_predictions
from featurelab.evaluation.report import render_report
from featurelab.evaluation.results import Evaluation, Gain

SCREEN_SETTINGS = {"detector": "screen", "source_model": None, "instances": None}


def join_to_input(output_directory, read_file):
    """Return predictions.parquet, joined to the input rows on `file` and `file_row`."""
    predictions = pl.read_parquet(output_directory / "predictions.parquet")
    input_rows = pl.concat(
        read_file(file).with_row_index("file_row").with_columns(file=pl.lit(file))
        for file in predictions["file"].unique()
    )
    joined_rows = predictions.join(input_rows, on=["file", "file_row"], validate="m:1")
    assert len(joined_rows) == len(predictions)
    assert (joined_rows["label"] == joined_rows["y"]).all()
    return joined_rows


@pytest.fixture(scope="module")
def timed_run(tmp_path_factory):
    """Run with history features on unsorted daily partitions; return `(directory, results)`.

    Each partition has three files, one of which is empty.
    """
    directory = tmp_path_factory.mktemp("timed")
    log = generate_timed_log(6000, days=20).sample(fraction=1, shuffle=True, seed=0)
    log = log.with_columns(t=pl.from_epoch(pl.col("t") * 1000 + 123, "ms"))
    for (date,), rows in log.group_by(pl.col("t").dt.date()):
        for part_index, part in enumerate((rows[:100], rows[:0], rows[100:])):
            write_table(part, directory / "log" / f"dt={date}", f"part-{part_index}.parquet")
    settings = {"time": "t", "auc_within": "user_id", "sample": 3500, "name": directory.name}
    return directory, run_quick_pipeline(
        directory / "log", directory / "out", **settings, **SCREEN_SETTINGS
    )


def test_partitioned_predictions_join_to_input(timed_run):
    joined_rows = join_to_input(timed_run[0] / "out", pl.read_parquet)
    assert (
        joined_rows["time"].dt.replace_time_zone(None) == joined_rows["t"].dt.truncate("1s")
    ).all()
    assert (joined_rows["group"] == joined_rows["user_id"].cast(pl.String)).all()
    assert (joined_rows["cutoff"] == joined_rows["time"].dt.truncate("1d")).all()


def test_predictions_join_after_deduplication(tmp_path):
    table = generate_click_log(1500).with_columns(w=1.0 + pl.int_range(pl.len()) % 3)
    for file_name, part in (
        ("a.csv", table[:700]),
        ("b.csv", pl.concat([table[:150], table[700:]])),
    ):
        write_table(part, tmp_path / "log", file_name)
    valid_table = generate_click_log(300, seed=1).with_columns(w=1.0)
    settings = SCREEN_SETTINGS | {
        "weight": "w",
        "valid": write_table(valid_table, tmp_path, "valid.csv"),
    }
    run_results = run_quick_pipeline(
        tmp_path / "log", tmp_path / "out", **settings, name=tmp_path.name
    )
    assert run_results["rows"]["train"] + run_results["rows"]["test"] == len(table)
    joined_rows = join_to_input(tmp_path / "out", pl.read_csv)
    assert joined_rows["file"].n_unique() == 2
    assert (joined_rows["weight"] == joined_rows["w"]).all()


def test_group_auc_compares_rows_of_one_cutoff(timed_run):
    directory, run_results = timed_run
    predictions = pl.read_parquet(directory / "out" / "predictions.parquet")
    for arm in ("baseline", "crossed"):
        groups = predictions.filter(arm=arm).partition_by("group", "cutoff")
        groups = [rows for rows in groups if rows["label"].n_unique() == 2]
        group_aucs = [roc_auc_score(rows["label"], rows["score"]) for rows in groups]
        expected_auc = np.average(group_aucs, weights=list(map(len, groups)))
        assert run_results["models"]["logistic"][f"{arm}_group_auc"] == pytest.approx(expected_auc)
    assert run_results["interval"]["unit"] == "days and groups"
    assert "Within each user_id" in (directory / "out" / "report.html").read_text()


def test_compare_reproduces_run_gains(timed_run, tmp_path):
    directory, run_results = timed_run
    predictions = pl.read_parquet(directory / "out" / "predictions.parquet")
    prediction_paths = [
        write_table(predictions.filter(arm=arm), tmp_path / arm) for arm in ("baseline", "crossed")
    ]
    comparison = compare_predictions(
        *prediction_paths, PredictionColumns(group="group", time="time")
    ).to_dict()
    for key in ("gain", "gain_ci", "group_gain", "group_gain_ci"):
        assert comparison[key] == pytest.approx(run_results["mean"][key], abs=1e-6)


def test_earlier_label_in_history_does_not_bias_group_auc():
    """Use independent labels, and score each user's second day with their first-day label rate."""
    labels = np.random.default_rng(0).integers(2, size=(500, 2, 3)).astype(float)
    scores = np.full(labels.shape, 0.5)
    scores[:, 1] = labels[:, 0].mean(1, keepdims=True)
    user_ids, day_indices, _ = np.indices(labels.shape).reshape(3, -1)
    target_arrays = labels.ravel(), np.ones(labels.size), day_indices, user_ids
    targets_without_cutoffs = Targets(*target_arrays)
    targets_with_cutoffs = Targets(*target_arrays, cutoffs=day_indices)
    assert targets_without_cutoffs.estimate_group_metric(scores.ravel()).value < 0.42
    assert targets_with_cutoffs.estimate_group_metric(scores.ravel()).value == pytest.approx(0.5)


@pytest.fixture(scope="module")
def report_html(timed_run):
    """Return a report with 3 unsorted history features, too few test days and a control gain."""
    evaluation = Evaluation.model_validate(timed_run[1])
    evaluation.features = [
        evaluation.features[0].model_copy(update={"title": f"rate {gain}", "gain": gain})
        for gain in (1, 3, 2)
    ]
    evaluation.interval.scarce_unit = "days"
    evaluation.models["logistic"].control_gain = Gain.from_margin(0.01, 0)
    return render_report("run", False, "user_id", evaluation, [], {}, None, None)


def test_report_sorts_history_features_by_gain(report_html):
    assert re.findall(r">rate (\d)<", report_html) == ["3", "2", "1"]


def test_report_separates_sentences(report_html):
    assert re.search(r"between them\.\s+The control", report_html)


def test_report_explains_history_cutoff_in_group_auc(report_html):
    assert "have the same user_id and history cutoff" in report_html
