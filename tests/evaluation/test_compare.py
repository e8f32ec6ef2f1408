"""Test the `compare` command and the grouped metrics that it reports."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import write_table

from featurelab.cli import main
from featurelab.data.targets import Targets
from featurelab.evaluation.gains import estimate_gain
from featurelab.metrics import sigmoid

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=2000)
LABELS = (RNG.random(2000) < sigmoid(2 * LOGITS)).astype(int)
OLD_LOGITS, NEW_LOGITS = LOGITS + RNG.normal(size=2000), LOGITS + 0.5 * RNG.normal(size=2000)
ROWS = pl.DataFrame({"row": range(2000), "label": LABELS, "user": RNG.integers(100, size=2000)})


def run_compare(directory, old_predictions, new_predictions, *options):
    prediction_paths = (
        write_table(old_predictions, directory, "a.csv"),
        write_table(new_predictions, directory, "b.parquet"),
    )
    return main(["compare", *map(str, prediction_paths), *options])


def test_compare_matches_pipeline_gain_for_any_row_order_and_score_scale(tmp_path, capsys):
    old_predictions = ROWS.with_columns(score=sigmoid(OLD_LOGITS))
    new_predictions = ROWS.with_columns(score=NEW_LOGITS).reverse()
    assert run_compare(tmp_path, old_predictions, new_predictions, "--json") == 0
    comparison = json.loads(capsys.readouterr().out)
    gain = estimate_gain(Targets(LABELS, np.ones(2000)), [([OLD_LOGITS], [NEW_LOGITS])])
    assert comparison["gain_ci"] == pytest.approx([gain.low, gain.high])
    assert comparison["gain"] == pytest.approx(
        roc_auc_score(LABELS, NEW_LOGITS) - roc_auc_score(LABELS, OLD_LOGITS)
    )


def test_compare_prints_summary_and_group_auc(tmp_path, capsys):
    old_predictions = ROWS.with_columns(score=sigmoid(OLD_LOGITS))
    new_predictions = ROWS.with_columns(score=NEW_LOGITS).reverse()
    assert run_compare(tmp_path, old_predictions, new_predictions, "--group", "user") == 0
    stdout = capsys.readouterr().out
    assert "B is better than A" in stdout
    assert "AUC within groups" in stdout


@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (lambda rows: rows[1:], "same rows"),
        (lambda rows: rows.drop("row").reverse(), "labels of"),
        (lambda rows: pl.concat([rows, rows]), "duplicate values in the key column 'row'"),
        (lambda rows: rows.drop("score"), "no column 'score'"),
        (lambda rows: rows.with_columns(score=float("nan")), "finite number"),
    ],
)
def test_compare_rejects_mismatched_files(tmp_path, capsys, modify_rows, message):
    rows = ROWS.with_columns(score=OLD_LOGITS)
    assert run_compare(tmp_path, rows, modify_rows(rows)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_group_auc_is_weighted_mean_of_per_group_aucs(seed):
    rng = np.random.default_rng(seed)
    group_ids, weights, scores = (
        rng.integers(400, size=2000),
        rng.uniform(1, 3, 2000),
        OLD_LOGITS.round(0),
    )
    two_class_masks = [
        mask for mask in group_ids == np.arange(400)[:, None] if len(set(LABELS[mask])) == 2
    ]
    group_aucs = [
        roc_auc_score(LABELS[mask], scores[mask], sample_weight=weights[mask])
        for mask in two_class_masks
    ]
    targets = Targets(LABELS, weights, None, group_ids)
    expected_auc = np.average(group_aucs, weights=[weights[mask].sum() for mask in two_class_masks])
    assert targets.estimate_group_metric(scores).value == pytest.approx(expected_auc)


def test_duplicating_rows_within_groups_preserves_interval_width():
    def compute_interval_width(copy_count, is_grouped):
        labels, old_logits, new_logits, group_ids = (
            np.tile(input_array, copy_count)
            for input_array in (LABELS, OLD_LOGITS, NEW_LOGITS, np.arange(2000))
        )
        targets = Targets(labels, np.ones(len(labels)), None, group_ids if is_grouped else None)
        gain = estimate_gain(targets, [([old_logits], [new_logits])])
        return gain.high - gain.low

    assert compute_interval_width(4, True) == pytest.approx(compute_interval_width(1, False))
    assert compute_interval_width(4, False) == pytest.approx(
        compute_interval_width(1, False) / 2, rel=0.01
    )


def test_compare_reports_worse_log_loss_and_calibration_despite_higher_auc(tmp_path, capsys):
    old_predictions = ROWS.with_columns(score=sigmoid(OLD_LOGITS))
    new_predictions = ROWS.with_columns(score=sigmoid(5 * NEW_LOGITS + 4))
    assert run_compare(tmp_path, old_predictions, new_predictions, "--json") == 0
    comparison = json.loads(capsys.readouterr().out)
    assert comparison["new_log_loss"] == pytest.approx(
        log_loss(LABELS, new_predictions["score"]), rel=1e-3
    )
    assert comparison["new_calibration"] == pytest.approx(
        new_predictions["score"].sum() / LABELS.sum()
    )
    bootstrap_indices, new_scores = (
        RNG.integers(2000, size=(1000, 2000)),
        new_predictions["score"].to_numpy(),
    )
    bootstrap_interval = np.quantile(
        new_scores[bootstrap_indices].sum(1) / LABELS[bootstrap_indices].sum(1), [0.025, 0.975]
    )
    assert comparison["new_calibration_ci"] == pytest.approx(bootstrap_interval, abs=0.01)
    assert comparison["gain_ci"][0] > 0 < comparison["log_loss_change_ci"][0]
    assert run_compare(tmp_path, old_predictions, new_predictions) == 0
    assert "But the log loss gets worse" in capsys.readouterr().out


def test_compare_reports_that_log_loss_requires_probabilities(tmp_path, capsys):
    old_predictions = ROWS.with_columns(score=sigmoid(OLD_LOGITS))
    assert run_compare(tmp_path, old_predictions, ROWS.with_columns(score=NEW_LOGITS)) == 0
    assert "need scores that are probabilities" in capsys.readouterr().out
