"""The text summary of a run's results."""

import numpy as np

from featurelab.evaluation.results import Comparison, Evaluation, Promotion


def format_summary(evaluation: Evaluation) -> str:
    """Return the text summary of `evaluation`, which results.json stores as `verdict`."""
    return " ".join([format_headline(evaluation), *format_attribution(evaluation)])


def format_headline(evaluation: Evaluation) -> str:
    """Return a summary of the mean gain of `evaluation`.

    If the spec is empty, the summary describes the statistical power instead.
    """
    feature_count = len(evaluation.features)
    gain = evaluation.mean.gain
    model_names = evaluation.mean.models
    if not feature_count:
        return _format_empty_spec(evaluation.search.min_detectable_gain)
    has_only_crosses = not evaluation.history and len(evaluation.crosses) == feature_count
    singular_noun, plural_noun = (
        ("cross", "crosses") if has_only_crosses else ("feature", "features")
    )
    sentence_subject = (
        f"The {feature_count} {plural_noun}" if feature_count > 1 else f"The one {singular_noun}"
    )
    if evaluation.has_base_score:
        metric_name = "the test AUC of the refitted base score"
    elif len(model_names) == 1:
        metric_name = f"the test AUC of {model_names[0]}"
    else:
        metric_name = f"the mean test AUC of {len(model_names)} models"
    interval_text = f"95% interval {gain.low:+.4f} to {gain.high:+.4f}"
    if not evaluation.interval.covers_seeds:
        interval_text += ", without seed noise"
    if scarce_unit := evaluation.interval.scarce_unit:
        interval_text += f", which may be too narrow with so few test {scarce_unit}"
    if gain.low > 0:
        headline = f"{sentence_subject} raised {metric_name} by {gain.value:.4f} ({interval_text})."
        if evaluation.has_base_score and evaluation.crosses:
            headline += (
                " A model that learns crosses unaided may gain less; --models measures that."
            )
        return headline
    if gain.high < 0:
        return f"{sentence_subject} lowered {metric_name} by {-gain.value:.4f} ({interval_text})."
    return (
        f"{sentence_subject} made no clear difference to {metric_name}: "
        f"{gain.value:+.4f} ({interval_text})."
    )


def _format_empty_spec(min_detectable_gain: float | None) -> str:
    message = "No cross helps on this data, so the spec is empty."
    if min_detectable_gain is None:
        return message
    formatted_gain = np.format_float_positional(min_detectable_gain, 1, fractional=False, trim="-")
    return (
        f"{message} A pair that adds {formatted_gain} AUC or more would probably have been found."
    )


def format_regressions(comparison: Comparison) -> str:
    """Return a clause on the secondary metrics in `comparison` that regressed significantly.

    The result is "" if no metric regressed.
    """
    clauses = []
    if (loss_change := comparison.loss_change) and loss_change.low > 0:
        clauses.append(f"the log loss gets worse, by {loss_change}")
    if (group_gain := comparison.group_gain) and group_gain.high < 0:
        decrease_text = f"{-group_gain.value:.4f} [{-group_gain.high:.4f}, {-group_gain.low:.4f}]"
        clauses.append(f"the AUC within groups falls by {decrease_text}")
    return ", and ".join(clauses)


def format_attribution(evaluation: Evaluation) -> list[str]:
    """Return sentences describing the regressions, cross gain and refresh gain in `evaluation`."""
    sentences, mean_result = [], evaluation.mean
    if mean_result.gain.value > 0 and (regressions := format_regressions(mean_result)):
        sentences.append(f"But {regressions}.")
    if (refit_gain := mean_result.refit_gain) and refit_gain.low > 0:
        sentences.append(
            f"Refitting the raw columns adds {refit_gain} to the base score without the spec."
        )
    if gain_texts := [
        f"{model.crosses_gain} to {model_name}"
        for model_name, model in evaluation.models.items()
        if model.crosses_gain
    ]:
        sentences.append(
            f"Beyond what single columns give, the crosses add {' and '.join(gain_texts)}."
        )
    elif evaluation.features and not evaluation.crosses:
        sentences.append("All of this comes from single columns.")
    if history := evaluation.history:
        sentences.append(
            f"Refreshing the history every {history.update_every} accounts for "
            f"{mean_result.refresh_gain} of the gain. Without any refresh, the test rows gain "
            f"{mean_result.stale_gain}."
        )
    return sentences


def format_justification(promotion: Promotion) -> str:
    """Return `promotion.reason` as a sentence, without a prefix such as "Not promoted: "."""
    reason = promotion.reason.partition(": ")[2] or promotion.reason
    return reason[:1].upper() + reason[1:]
