"""Test the promotion rules on generated logs in which the effect of a cross varies by day."""

import numpy as np
import polars as pl
import pytest
from support import run_quick_pipeline, write_table

ROWS_PER_DAY = 600


def generate_log(effects, seed=0):
    """Return a log with one day of rows for each pair in `effects`.

    Each pair is that day's effect on the logit of site × ad and of slot × device.
    """
    rng, day_indices = np.random.default_rng(seed), np.arange(len(effects)).repeat(ROWS_PER_DAY)
    site_codes, ad_codes, slot_codes, device_codes = rng.integers(4, size=(4, len(day_indices)))
    interaction_signs = np.c_[
        (-1.0) ** (site_codes + ad_codes), (-1.0) ** (slot_codes + device_codes)
    ]
    logits = (np.asarray(effects)[day_indices] * interaction_signs).sum(1) + 0.5 * (
        site_codes - 1.5
    )
    code_table = pl.DataFrame(
        {"site": site_codes, "ad": ad_codes, "slot": slot_codes, "device": device_codes}
    )
    return code_table.select(pl.all().cast(pl.String) + "x").with_columns(
        dt=np.datetime64("2024-03-01") + day_indices, y=rng.logistic(size=len(day_indices)) < logits
    )


@pytest.fixture
def decide_promotion(tmp_path):
    def run_with_required_cross(effects, cross="site*ad"):
        """Run the pipeline on `generate_log(effects)`, and return the promotion decision.

        The spec contains only `cross`.
        """
        run_directory = tmp_path / cross.replace("*", "-")
        settings = {"time": "dt", "update_every": "never", "require": cross, "top_k": 1}
        data_path = write_table(generate_log(effects), run_directory)
        run_results = run_quick_pipeline(
            data_path, run_directory / "out", detector="screen", name=tmp_path.name, **settings
        )
        return run_results["promotion"]

    return run_with_required_cross


def test_negative_test_gain_over_baseline_blocks_promotion(decide_promotion):
    decision = decide_promotion([(1, 0)] * 17 + [(-1, 0)] * 3)
    assert decision["over_none"]["gain_ci"][0] > 0
    assert not decision["promoted"]
    assert "significantly worse on the test rows" in decision["reason"]


def test_negative_test_gain_over_champion_blocks_promotion(decide_promotion):
    assert decide_promotion([(0, 0.6)] * 20, "slot*device")["promoted"]
    decision = decide_promotion([(1.5, 0.6)] * 17 + [(0.7, 2)] * 3)
    assert decision["over_champion"]["gain_ci"][0] > 0
    assert decision["test_over_none"]["gain_ci"][1] > 0
    assert not decision["promoted"]
    assert "significantly worse on the test rows" in decision["reason"]


def test_gain_within_between_day_noise_is_not_promoted(decide_promotion):
    decision = decide_promotion([(effect_size, 0) for effect_size in (2, -2, 2, -1.5, 2, 1.5, 0.5)])
    assert decision["over_none"]["gain_ci"][0] > 0
    assert not decision["promoted"]
    assert "varies too much between days" in decision["reason"]


def test_variable_positive_daily_gain_is_promoted(decide_promotion):
    assert decide_promotion(
        [(effect_size, 0) for effect_size in (1.5, 1, 2, 1, 1.5, 2, 1, 2.5, 1.5, 0.8)]
    )["promoted"]


def test_spec_without_gain_does_not_replace_stale_champion(decide_promotion):
    assert decide_promotion([(0, 1)] * 10, "slot*device")["promoted"]
    decision = decide_promotion([(0, -1)] * 10)
    assert "no longer have the effects" in decision["reason"]
    assert not decision["promoted"]


def test_constant_gain_on_log_with_fewer_days_than_folds_is_promoted(decide_promotion):
    assert decide_promotion([(1.5, 0)] * 5)["promoted"]
