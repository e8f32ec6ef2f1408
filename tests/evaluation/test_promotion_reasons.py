"""Test the decision and the reason of each promotion rule, using fixed gain estimates."""

import pytest

from featurelab.evaluation.promotion import ChampionStatus, PromotionEvidence, apply_promotion_rules
from featurelab.evaluation.results import ClusterComparison, Comparison, Gain, PromotionGains

POSITIVE, INSIGNIFICANT, NEGATIVE = (Gain.from_margin(value, 0.01) for value in (0.02, 0, -0.02))
WIN, TIE, LOSS = (Comparison(gain=gain) for gain in (POSITIVE, INSIGNIFICANT, NEGATIVE))
NEGLIGIBLE = Comparison(gain=Gain.from_margin(0.0012, 0.0026))
INCONSISTENT = ClusterComparison(gain=INSIGNIFICANT, passes=False)


def apply_rules(gains=None, **overrides):
    default_arguments = {
        "model": "logistic",
        "gains": PromotionGains(**{"over_none": WIN, "over_champion": WIN} | (gains or {})),
        "test_mean": WIN,
        "champion": ChampionStatus(3),
        "anomalies": [],
        "is_spec_empty": False,
        "row_count": 5000,
        "informative_row_count": 1000,
        "stale_days": 3,
    }
    return apply_promotion_rules(PromotionEvidence(**default_arguments | overrides))


def test_significant_gain_is_promoted_despite_insignificant_test_gain():
    assert apply_rules({"test_over_none": TIE, "worst_day_over_none": TIE}) == (
        True,
        "Promoted to champion: on the promotion rows, logistic gains +0.0200 [+0.0100, +0.0300] "
        "over no crosses and +0.0200 [+0.0100, +0.0300] over version 3 as it is served.",
    )


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ({"over_none": TIE}, "which is not a significant gain."),
        ({"over_champion": TIE}, "which is not a significant gain."),
        ({"test_over_none": LOSS}, "test rows: -0.0200 [-0.0300, -0.0100] over no crosses."),
        ({"test_mean_over_none": LOSS}, "in the mean of the models"),
        ({"test_over_champion": LOSS}, "-0.0100] over the champion"),
        ({"over_none": Comparison(gain=POSITIVE, loss_change=POSITIVE)}, "log loss gets worse"),
        ({"over_none": Comparison(gain=POSITIVE, group_gain=NEGATIVE)}, "falls by 0.0200"),
        ({"worst_day_over_none": LOSS}, "on the worst promotion day"),
        ({"over_none_across_days": INCONSISTENT}, "no crosses varies too much between days"),
        ({"over_champion_across_groups": INCONSISTENT}, "champion varies too much between groups"),
        ({"stale_over_none": LOSS}, "once its history is 3 days old"),
        ({"over_none": TIE, "champion_over_none": NEGLIGIBLE}, "no longer improves the model"),
        ({"over_none": TIE, "champion_over_none": TIE}, "not significant on these rows"),
    ],
)
def test_failed_comparison_rejects_promotion(gains, expected):
    is_promoted, reason = apply_rules(gains)
    assert not is_promoted
    assert expected in reason


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"anomalies": list("abcde")}, "the data has anomalies (a; b; c; and 2 more)"),
        ({"is_spec_empty": True}, "the spec is empty"),
        ({"champion": ChampionStatus(3, "it reads ['site']")}, "rows: it reads ['site']"),
        (
            {"champion": ChampionStatus(3, is_identical=True)},
            "version 3, is identical to this spec",
        ),
        ({"champion": ChampionStatus(3, is_pinned=True)}, "a rollback pins the champion"),
        (
            {"test_mean": Comparison(gain=POSITIVE, loss_change=POSITIVE)},
            "on the test rows the log loss gets worse",
        ),
    ],
)
def test_failed_precondition_rejects_significant_gain(overrides, expected):
    is_promoted, reason = apply_rules(**overrides)
    assert not is_promoted
    assert expected in reason
