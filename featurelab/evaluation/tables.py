"""Format a run's results as tables: lists of rows, where each row maps headers to values."""

from featurelab.evaluation.descriptions import sort_features_by_gain
from featurelab.evaluation.results import Evaluation

MAX_FEATURE_COUNT = 10


def tabulate_gains(evaluation: Evaluation) -> list[dict[str, str]]:
    return [
        {
            "model": model_name,
            "baseline AUC": f"{model.baseline.metric:.4f}",
            "crossed AUC": f"{model.crossed.metric:.4f}",
            "gain [95% interval]": str(model.gain) if evaluation.features else "none",
            "gain within groups": str(model.group_gain or ""),
            "control's gain": f"{model.control_gain.value:+.4f}" if model.control_gain else "",
        }
        for model_name, model in evaluation.models.items()
    ]


def tabulate_top_features(evaluation: Evaluation) -> list[dict[str, str]]:
    return [
        {
            "top features": feature.title,
            "log loss reduction": "" if feature.gain is None else f"{feature.gain:.5f}",
            "MADEX count": str(feature.count or ""),
            "keys": f"{feature.key_count:,}",
        }
        for feature in sort_features_by_gain(evaluation.features)[:MAX_FEATURE_COUNT]
    ]


def tabulate_rejections(evaluation: Evaluation) -> list[dict[str, str]]:
    """Return table rows for the rejected candidates that were closest to being selected.

    Return [] if `evaluation` has any features.
    """
    if evaluation.features:
        return []
    rows = []
    for candidate in evaluation.search.closest_rejections:
        p_value, p_value_threshold = candidate.p_value, candidate.p_value_threshold
        reason = "it was not confirmed on the held-out rows"
        if p_value > p_value_threshold:
            reason = f"its p-value is {p_value:.2g}, above the threshold {p_value_threshold:.2g}"
        rows.append({"top rejected candidates": " × ".join(candidate.fields), "reason": reason})
    return rows
