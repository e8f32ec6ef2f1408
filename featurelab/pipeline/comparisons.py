"""The paired comparisons between arms that the promotion rules read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.data.targets import Targets, VarianceEstimate
from featurelab.evaluation.cluster_gains import (
    ClusteredRows,
    estimate_gain_across_clusters,
    generate_cluster_gains,
    passes_sign_test,
)
from featurelab.evaluation.gains import (
    ScorePair,
    estimate_gain,
    estimate_group_gain,
    estimate_loss_change,
)
from featurelab.evaluation.results import ClusterComparison, Comparison, PromotionGains
from featurelab.pipeline.arms import STALE_PREFIX, Arm, read_regression
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.retrain import Fits, estimate_shared_seed_variance

HELD_OUT_SPLITS = ("promotion", "test")


@dataclass(frozen=True)
class FittedArm:
    arm: Arm
    fits: list[Fit]  # of the promotion model, one for each seed
    logit_shift: Fit | None = None  # for a stale champion, the output of `write_serving_shift`

    def load_logits(self, split: str) -> list[np.ndarray]:
        """Return the logits of `split` for each seed.

        If `split` is "train", the list has one array: the logistic regression's logits on the
        training sample.
        """
        if split == "train":
            examples = self.arm.load_examples(split, self.arm.data.sample_row_count)
            logits_by_seed = [examples.compute_logits(read_regression(self.arm))]
        else:
            logits_by_seed = [fit.load_logits(split) for fit in self.fits]
        if self.logit_shift:
            return [logits + self.logit_shift.load_logits(split) for logits in logits_by_seed]
        return logits_by_seed


@dataclass(frozen=True)
class PromotionArms:
    baseline: FittedArm
    crossed: FittedArm
    champion: FittedArm | None


@dataclass(frozen=True)
class Comparisons:
    data: Dataset
    targets_by_split: dict[str, Targets]  # for each of HELD_OUT_SPLITS
    model: str
    fits: Fits  # of all the models, which share an estimate of the seed variance

    def estimate_gains(
        self, arms: PromotionArms, test_mean: Comparison, may_go_stale: bool
    ) -> PromotionGains:
        baseline_arm, crossed_arm, targets = (
            arms.baseline,
            arms.crossed,
            self.targets_by_split["promotion"],
        )
        logit_pair = _load_logit_pair(baseline_arm, crossed_arm, "promotion")
        gains = PromotionGains(
            over_none=self._compare_scores(logit_pair, "promotion"),
            test_over_none=self._compare_arms(baseline_arm, crossed_arm, "test"),
            test_mean_over_none=Comparison(gain=test_mean.gain),
            over_none_across_days=self._compare_across_clusters(baseline_arm, crossed_arm, "days"),
            over_none_across_groups=self._compare_across_clusters(
                baseline_arm, crossed_arm, "groups"
            ),
            worst_day_over_none=self._find_worst_day(logit_pair),
        )
        if targets.undersampled_cluster_unit == "days":
            targets = replace(targets, days=None)
        gains.over_none.loss_change = estimate_loss_change(targets, [logit_pair])
        gains.over_none.group_gain = estimate_group_gain(targets, [logit_pair])
        if may_go_stale:
            stale_pair = logit_pair[0], crossed_arm.load_logits(STALE_PREFIX + "promotion")
            gains.stale_over_none = self._compare_scores(stale_pair, "promotion")
        if champion_arm := arms.champion:
            gains.over_champion = self._compare_arms(champion_arm, crossed_arm, "promotion")
            gains.test_over_champion = self._compare_arms(champion_arm, crossed_arm, "test")
            gains.over_champion_across_days = self._compare_across_clusters(
                champion_arm, crossed_arm, "days"
            )
            gains.over_champion_across_groups = self._compare_across_clusters(
                champion_arm, crossed_arm, "groups"
            )
            gains.champion_over_none = self._compare_arms(baseline_arm, champion_arm, "promotion")
        return gains

    @cached_property
    def _seed_variances(self) -> dict[str, VarianceEstimate | None]:
        return {
            split: estimate_shared_seed_variance(split_targets, self.fits, self.model, split)
            for split, split_targets in self.targets_by_split.items()
        }

    def _compare_scores(self, pair: ScorePair, split: str) -> Comparison:
        """Return the gain of `pair` on `split`, with an interval that ignores day clusters."""
        split_targets = replace(self.targets_by_split[split], days=None)
        return Comparison(gain=estimate_gain(split_targets, [pair], self._seed_variances[split]))

    def _compare_arms(
        self, reference_arm: FittedArm, candidate_arm: FittedArm, split: str
    ) -> Comparison:
        return self._compare_scores(_load_logit_pair(reference_arm, candidate_arm, split), split)

    def _compare_across_clusters(
        self, reference_arm: FittedArm, candidate_arm: FittedArm, unit: str
    ) -> ClusterComparison | None:
        """Return the gain of `candidate_arm` over `reference_arm` across the clusters of `unit`.

        `unit` is "days" or "groups". Return None if the dataset has no such clusters.
        """
        if not (self.data.has_days if unit == "days" else self.data.has_groups):
            return None
        logits_by_split = {
            split: _load_logit_pair(reference_arm, candidate_arm, split)
            for split in HELD_OUT_SPLITS
        }
        held_out_rows = self._concatenate_held_out_splits(logits_by_split, unit)
        training_rows = self._score_training_rows(reference_arm, candidate_arm, unit)
        gain = estimate_gain_across_clusters(held_out_rows, training_rows)
        return ClusterComparison(gain=gain, passes=gain.low > 0 or passes_sign_test(held_out_rows))

    def _find_worst_day(self, pair: ScorePair) -> Comparison | None:
        """Return the gain of `pair` on the promotion day whose interval has the lowest upper bound.

        This is a fallback for when there are too few promotion days for a day-clustered interval.
        Otherwise, return None.
        """
        promotion_targets = self.targets_by_split["promotion"]
        if promotion_targets.undersampled_cluster_unit != "days":
            return None
        clustered_rows = ClusteredRows(promotion_targets, pair, np.asarray(promotion_targets.days))
        daily_gains = generate_cluster_gains(clustered_rows, self._seed_variances["promotion"])
        worst_gain = min(daily_gains, key=lambda gain: gain.high, default=None)
        return Comparison(gain=worst_gain) if worst_gain else None

    def _concatenate_held_out_splits(
        self, logits: Mapping[str, ScorePair], unit: str
    ) -> ClusteredRows:
        """Return the promotion and test rows with `logits`, concatenated and clustered by `unit`.

        The last training day is excluded if possible, since the spec was fitted on that day.
        """
        held_out_targets = Targets.concatenate_rows(
            *(self.data.load_split(split_name, with_codes=False) for split_name in HELD_OUT_SPLITS)
        )
        reference_logits, candidate_logits = (
            [np.concatenate(split_logits) for split_logits in zip(*arm_logits, strict=True)]
            for arm_logits in zip(
                *(logits[split_name] for split_name in HELD_OUT_SPLITS), strict=True
            )
        )
        clustered_rows = _cluster_rows(held_out_targets, (reference_logits, candidate_logits), unit)
        if unit == "days":
            later_rows = clustered_rows[
                clustered_rows.cluster_ids > self.data.read_day_range("train")[1]
            ]
            if later_rows.has_metric:
                return later_rows
        return clustered_rows

    def _score_training_rows(
        self, reference_arm: FittedArm, candidate_arm: FittedArm, unit: str
    ) -> ClusteredRows:
        """Return the training sample, scored by `reference_arm` and `candidate_arm`.

        The rows are clustered by `unit`. If an arm has history features, the first of three or more
        days is excluded, since that day's history is empty.
        """
        train_targets = self.data.load_split("train", self.data.sample_row_count, with_codes=False)
        clustered_rows = _cluster_rows(
            train_targets, _load_logit_pair(reference_arm, candidate_arm, "train"), unit
        )
        has_history = reference_arm.arm.has_history or candidate_arm.arm.has_history
        if unit == "days" and has_history and len(np.unique(clustered_rows.cluster_ids)) > 2:
            return clustered_rows[clustered_rows.cluster_ids > clustered_rows.cluster_ids.min()]
        return clustered_rows


def _load_logit_pair(reference_arm: FittedArm, candidate_arm: FittedArm, split: str) -> ScorePair:
    return reference_arm.load_logits(split), candidate_arm.load_logits(split)


def _cluster_rows(rows: Targets, logits: ScorePair, unit: str) -> ClusteredRows:
    """Return `rows` and `logits` as `ClusteredRows` by `unit`, which is "days" or "groups"."""
    cluster_ids = rows.days if unit == "days" else rows.groups
    unclustered_targets = Targets(rows.labels, rows.weights, objective=rows.objective)
    return ClusteredRows(unclustered_targets, logits, np.asarray(cluster_ids))
