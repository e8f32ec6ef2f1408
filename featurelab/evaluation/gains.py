"""The paired gain of one arm over another, with a 95% interval."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from featurelab.data.targets import Targets, VarianceEstimate, sum_variances
from featurelab.evaluation.results import Gain
from featurelab.objectives import MetricEstimate

MIN_POOLED_MODEL_COUNT = 3  # for the variance between models to replace that between seeds
MAX_VARIANCE_RATIO = 0.8  # after / before adding a seed; this narrows the interval by 10%
CONCLUSIVE_Z_SCORE = 6  # a gain of this many standard errors needs no narrower interval

Metric = Callable[[Targets, np.ndarray], MetricEstimate]  # one of the methods of `Targets`
# (old scores, new scores), one array per seed. Without old scores, the metric itself is estimated.
ScorePair = tuple[Sequence[np.ndarray], Sequence[np.ndarray]]


class _Differences:
    """Paired metric differences, from one `ScorePair` per model.

    `gains` has shape (models, seeds), and `influences` has shape (models, rows).
    """

    def __init__(
        self, targets: Targets, pairs: Sequence[ScorePair], metric: Metric = Targets.estimate_metric
    ) -> None:
        seed_count = len(pairs[0][1])
        self.gains = np.zeros((len(pairs), seed_count))
        self.influences = np.zeros((len(pairs), len(targets)))
        for model_index, (old_scores, new_scores) in enumerate(pairs):
            assert len(old_scores) in (0, seed_count) and len(new_scores) == seed_count
            for seed_index in range(seed_count):
                old_value, old_influences = (
                    metric(targets, old_scores[seed_index]) if old_scores else (0, 0)
                )
                new_value, new_influences = metric(targets, new_scores[seed_index])
                self.gains[model_index, seed_index] = new_value - old_value
                self.influences[model_index] += (new_influences - old_influences) / seed_count
        self.row_variances = targets.estimate_variances(self.influences.mean(0))

    def estimate_seed_variance(self) -> VarianceEstimate | None:
        model_count, seed_count = self.gains.shape
        if seed_count > 1:
            seed_variance = float(self.gains.var(1, ddof=1).mean())
            return VarianceEstimate(seed_variance, model_count * (seed_count - 1))
        if model_count < MIN_POOLED_MODEL_COUNT:
            return None
        # Models have independent seeds, so their variance is the seed plus the row variance.
        seed_variance = float(self.gains.var(ddof=1) - self.influences.var(0, ddof=1).sum())
        return VarianceEstimate(max(seed_variance, 0), model_count - 1)


def compute_gain_influences(targets: Targets, pair: ScorePair) -> tuple[float, np.ndarray]:
    """Return `(mean gain over seeds, per-row influences)` for the score `pair` on `targets`."""
    differences = _Differences(targets, [pair])
    return float(differences.gains.mean()), differences.influences[0]


def estimate_seed_variance(targets: Targets, pairs: Sequence[ScorePair]) -> VarianceEstimate | None:
    """Return the between-seed variance of a model's gain, or None if `pairs` has too few fits."""
    return _Differences(targets, pairs).estimate_seed_variance()


def needs_another_seed(targets: Targets, pairs: Sequence[ScorePair]) -> bool:
    """Return whether the gain of `pairs` is inconclusive and needs one more seed.

    The additional seed must reduce the variance of the gain to less than MAX_VARIANCE_RATIO times
    the current variance.
    """
    differences = _Differences(targets, pairs)
    if (seed_estimate := differences.estimate_seed_variance()) is None:
        return True
    row_variance = max(row_estimate.variance for row_estimate in differences.row_variances)
    model_count, seed_count = differences.gains.shape
    current_variance, reduced_variance = (
        row_variance + seed_estimate.variance / (model_count * candidate_seed_count)
        for candidate_seed_count in (seed_count, seed_count + 1)
    )
    is_inconclusive = abs(differences.gains.mean()) < CONCLUSIVE_Z_SCORE * current_variance**0.5
    return reduced_variance < MAX_VARIANCE_RATIO * current_variance and is_inconclusive


def estimate_gain(
    targets: Targets,
    pairs: Sequence[ScorePair],
    seed_variance: VarianceEstimate | None = None,
    metric: Metric = Targets.estimate_metric,
) -> Gain:
    """Return the mean change in `metric` on `targets`, over the models and seeds of `pairs`.

    The variance is the seed variance plus the row, day or group variance, whichever gives the
    widest interval. `seed_variance`, if set, replaces the estimate from `pairs`.
    """
    differences = _Differences(targets, pairs, metric)
    single_seed_variance, degrees_of_freedom = (
        seed_variance or differences.estimate_seed_variance() or (0, 1)
    )
    mean_seed_variance = VarianceEstimate(
        single_seed_variance / differences.gains.size, degrees_of_freedom
    )
    total_variances = [
        sum_variances([row_variance, mean_seed_variance])
        for row_variance in differences.row_variances
    ]
    margin = max(
        float(stats.t.ppf(0.975, total_variance.degrees_of_freedom)) * total_variance.variance**0.5
        for total_variance in total_variances
    )
    return Gain.from_margin(float(differences.gains.mean()), margin)


def estimate_group_gain(
    targets: Targets, pairs: Sequence[ScorePair], seed_variance: VarianceEstimate | None = None
) -> Gain | None:
    """Return the within-group gain of `pairs`, or None if `targets` has too few usable groups."""
    if not targets.has_group_metric:
        return None
    return estimate_gain(targets, pairs, seed_variance, Targets.estimate_group_metric)


def estimate_loss_change(targets: Targets, pairs: Sequence[ScorePair]) -> Gain:
    return estimate_gain(targets, pairs, metric=Targets.estimate_loss)


def estimate_level(targets: Targets, scores: Sequence[np.ndarray], metric: Metric) -> Gain:
    """Return the mean of `metric` over the per-seed `scores`, with a 95% confidence interval."""
    return estimate_gain(targets, [([], scores)], metric=metric)


def average_metric(targets: Targets, scores: Sequence[np.ndarray], metric: Metric) -> float:
    """Return the mean of `metric` over each seed's `scores`."""
    return float(np.mean([metric(targets, seed_scores).value for seed_scores in scores]))


def average_group_metric(targets: Targets, scores: Sequence[np.ndarray]) -> float | None:
    if not targets.has_group_metric:
        return None
    return average_metric(targets, scores, Targets.estimate_group_metric)
