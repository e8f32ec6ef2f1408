"""The promotion rules, which decide whether a spec replaces the champion and give the reason."""

from dataclasses import dataclass

from featurelab.evaluation.results import Comparison, PromotionGains
from featurelab.evaluation.summary import format_regressions

MAX_LISTED_ANOMALIES = 3
SMALL_MINORITY_COUNT = 300  # below it, the reason mentions the number of promotion rows
MARGINAL_FRACTION = 0.8  # of the 95% margin: such a gain passes a one-sided test, or almost
MIN_USEFUL_GAIN = 0.005  # a champion whose interval reaches this may still be useful


@dataclass(frozen=True)
class ChampionStatus:
    version: int
    error_message: str = ""  # why it cannot be applied to the run's rows
    is_identical: bool = False  # to the run's spec
    is_stale: bool = False  # its features no longer have the effects that they were fitted with
    is_pinned: bool = False  # pinned by a rollback, or by the promotion of an older version

    def __str__(self) -> str:
        return f"version {self.version}"


@dataclass(frozen=True)
class PromotionEvidence:
    model: str
    gains: PromotionGains
    test_mean: Comparison  # the mean over the models, as in the run's summary
    champion: ChampionStatus | None
    anomalies: list[str]
    is_spec_empty: bool
    row_count: int  # of the promotion rows
    informative_row_count: int
    stale_days: int  # the age of the history in `gains.stale_over_none`


def apply_promotion_rules(evidence: PromotionEvidence) -> tuple[bool, str]:
    """Return `(is_promoted, reason)` for the spec that `evidence` describes."""
    gains, champion = evidence.gains, evidence.champion
    gain_summary = (
        f"on the promotion rows, {evidence.model} gains {gains.over_none.gain} over no crosses"
    )
    if gains.over_champion:
        gain_summary += f" and {gains.over_champion.gain} over {champion} as it is served"
    rejection_reason = _find_failed_precondition(evidence)
    if not rejection_reason and (failure_clause := _find_failed_test(evidence)):
        rejection_reason = f"{gain_summary}, {failure_clause}"
    reason = (
        f"Not promoted: {rejection_reason}."
        if rejection_reason
        else f"Promoted to champion: {gain_summary}."
    )
    if champion and not evidence.anomalies:  # anomalous data is no evidence about the champion
        if champion.is_stale:
            reason += f" The crosses of {champion} no longer have the effects that they had."
        if rejection_reason and gains.champion_over_none:
            reason += _format_champion_warning(gains.champion_over_none)
    return not rejection_reason, reason


def _find_failed_precondition(evidence: PromotionEvidence) -> str | None:
    """Return the rejection reason in `evidence` that is independent of the gains, or None."""
    anomalies, champion = evidence.anomalies, evidence.champion
    if anomalies:
        anomaly_list = "; ".join(anomalies[:MAX_LISTED_ANOMALIES])
        if len(anomalies) > MAX_LISTED_ANOMALIES:
            anomaly_list += f"; and {len(anomalies) - MAX_LISTED_ANOMALIES} more"
        return (
            f"the data has anomalies ({anomaly_list}). "
            "See --skip-dates, --skip-hours and --jump-tolerance"
        )
    if evidence.is_spec_empty:
        return "the spec is empty"
    if champion and champion.error_message:
        return (
            f"the champion, {champion}, cannot be applied to this run's rows: "
            f"{champion.error_message}. `featurelab promote` replaces it manually"
        )
    if champion and champion.is_identical and not champion.is_stale:
        return f"the champion, {champion}, is identical to this spec"
    return None


def _find_failed_test(evidence: PromotionEvidence) -> str | None:
    """Return a clause for the first rule that `evidence.gains` fails, or None if all pass.

    The clause is appended to the summary of the gains.
    """
    gains = evidence.gains
    if gains.over_none.gain.low <= 0 or (gains.over_champion and gains.over_champion.gain.low <= 0):
        clause = "which is not a significant gain"
        if evidence.informative_row_count < SMALL_MINORITY_COUNT:
            clause += (
                f". There are only {evidence.row_count:,} promotion rows, with "
                f"{evidence.informative_row_count} in the minority class"
            )
        return clause
    for test_comparison, reference_name in (
        (gains.test_over_none, "no crosses"),
        (gains.test_mean_over_none, "no crosses in the mean of the models"),
        (gains.test_over_champion, "the champion"),
    ):
        if test_comparison and test_comparison.gain.high < 0:
            return (
                "but it is significantly worse on the test rows: "
                f"{test_comparison.gain} over {reference_name}"
            )
    if regressions := format_regressions(gains.over_none):
        return f"but {regressions}"
    if regressions := format_regressions(evidence.test_mean):
        return f"but on the test rows {regressions}"
    if (worst_day := gains.worst_day_over_none) and worst_day.gain.high < 0:
        return f"but {worst_day.gain} on the worst promotion day"
    for cluster_comparison, reference_name, cluster_unit in (
        (gains.over_none_across_days, "no crosses", "days"),
        (gains.over_none_across_groups, "no crosses", "groups"),
        (gains.over_champion_across_days, "the champion", "days"),
        (gains.over_champion_across_groups, "the champion", "groups"),
    ):
        if cluster_comparison and not cluster_comparison.passes:
            return (
                f"but the gain over {reference_name} varies too much between {cluster_unit}: it is "
                f"{cluster_comparison.gain} across the promotion and test {cluster_unit}. "
                f"A log with more {cluster_unit} narrows this interval"
            )
    if (stale_comparison := gains.stale_over_none) and stale_comparison.gain.high < 0:
        return (
            f"but {stale_comparison.gain} once its history is {evidence.stale_days} days old. "
            "Schedule `featurelab refresh`, and set its interval with --update-every"
        )
    if evidence.champion and evidence.champion.is_pinned:
        return "but a rollback pins the champion until `featurelab promote`"
    return None


def _format_champion_warning(champion_over_none: Comparison) -> str:
    """Return a warning if `champion_over_none` is not significantly positive, otherwise ""."""
    gain = champion_over_none.gain
    if gain.low > 0:
        return ""
    if gain.high >= MIN_USEFUL_GAIN or gain.value > MARGINAL_FRACTION * (gain.high - gain.value):
        return f" The champion's gain is not significant on these rows: {gain}."
    return f" The champion no longer improves the model: it gains {gain}."
