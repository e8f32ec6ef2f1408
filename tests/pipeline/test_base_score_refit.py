"""Test that the gain over --base-score excludes the gain from refitting the raw columns."""

import polars as pl
import pytest
from support import (
    compute_true_logits,
    generate_click_log,
    get_field_sets,
    run_quick_pipeline,
    write_table,
)

from featurelab.data import dataset
from featurelab.metrics import sigmoid


@pytest.mark.parametrize("model", ["logistic", "lightgbm"])
@pytest.mark.parametrize("is_long", [False, True])
def test_outdated_base_score_gives_refit_gain_only(tmp_path, monkeypatch, model, is_long):
    if is_long:
        monkeypatch.setattr(dataset, "SAMPLE_ROWS", 3000)
    log = generate_click_log(8000, [])
    outdated_log = log.with_columns(site=pl.lit("site0"), ad=pl.lit("ad0"))
    outdated_scores = sigmoid(compute_true_logits(outdated_log, []))
    data_path = write_table(log.with_columns(score=outdated_scores), tmp_path)
    run_results = run_quick_pipeline(
        data_path, tmp_path / "out", detector="screen", base_score="score", models=model
    )
    assert get_field_sets(run_results["crosses"]) == set()
    assert run_results["mean"]["gain"] < 0.005
    assert run_results["mean"]["refit_gain_ci"][0] > 0.005
    assert "Refitting the raw columns adds" in run_results["verdict"]
