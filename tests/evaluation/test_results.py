"""Test that the typed records read and write the public keys of results.json."""

from pathlib import Path

import pytest
from pydantic import ValidationError

from featurelab.evaluation.results import Comparison, Gain, Results
from featurelab.io.storage import read_json

RELEASED_RESULTS = Path(__file__).parents[1] / "fixtures" / "results_v1.json"


def test_released_results_round_trip():
    raw_results, typed_results = read_json(RELEASED_RESULTS), Results.load_json(RELEASED_RESULTS)
    model_results, raw_model_results = (
        typed_results.evaluation.models["logistic"],
        raw_results["models"]["logistic"],
    )
    assert [model_results.gain.low, model_results.gain.high] == raw_model_results["gain_ci"]
    assert model_results.crossed.group_metric == raw_model_results["crossed_group_auc"]
    assert (
        typed_results.promotion.gains.over_none.gain.value
        == raw_results["promotion"]["over_none"]["gain"]
    )
    assert typed_results.to_dict() == raw_results


def test_zero_gain_is_written_and_absent_gain_is_omitted():
    comparison = Comparison(gain=Gain.from_margin(0, 0), loss_change=None)
    assert comparison.to_dict() == {"gain": 0, "gain_ci": [0, 0]}
    assert Comparison.model_validate(comparison.to_dict()) == comparison


def test_gain_without_interval_is_invalid():
    with pytest.raises(ValidationError, match=r"gain\.ci"):
        Comparison.model_validate({"gain": 0.1})
