"""Fit a model on only the top k features of a spec, for several k."""

from dataclasses import dataclass, replace

from featurelab.catalog import NETWORKS
from featurelab.data.targets import Targets
from featurelab.evaluation.descriptions import FeatureDescription, sort_features_by_gain
from featurelab.evaluation.gains import estimate_gain
from featurelab.evaluation.results import AblationResult, AblationStep
from featurelab.pipeline.context import Run
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.tune import TunedArm, create_fit_job

FEATURE_COUNTS, LONG_LOG_FEATURE_COUNTS = (1, 2, 3, 5, 10, 20, 40), (5,)


@dataclass(frozen=True)
class TopKAblation:
    model: str
    feature_names: list[str]  # in descending order of gain
    baseline: Fit
    fits_by_feature_count: list[tuple[int, Fit]]

    def estimate_gains(self, test_targets: Targets) -> AblationResult:
        baseline_logits = [self.baseline.load_logits("test")]
        ablation_steps = [
            AblationStep(
                feature_count=feature_count,
                gain=estimate_gain(test_targets, [(baseline_logits, [fit.load_logits("test")])]),
            )
            for feature_count, fit in self.fits_by_feature_count
        ]
        return AblationResult(model=self.model, order=self.feature_names, steps=ablation_steps)


def fit_ablation(
    run: Run, baseline: TunedArm, crossed_arm: TunedArm | None, features: list[FeatureDescription]
) -> TopKAblation | None:
    """Return a `TopKAblation` of the promotion model over the top k `features`, for several k.

    Return None if `features` has fewer than 2 entries. A logistic regression replaces a network,
    whose fits would take too long.
    """
    if crossed_arm is None or len(features) < 2:
        return None
    model_name = run.settings.resolved_promotion_model
    model_name = "logistic" if model_name in NETWORKS else model_name
    ranked_features = sort_features_by_gain(features)
    feature_indices = list(map(features.index, ranked_features))
    feature_counts = LONG_LOG_FEATURE_COUNTS if crossed_arm.arm.data.is_long else FEATURE_COUNTS
    partial_counts = [subset_size for subset_size in feature_counts if subset_size < len(features)]
    subset_arms = [
        replace(crossed_arm.arm, feature_indices=tuple(sorted(feature_indices[:subset_size])))
        for subset_size in partial_counts
    ]
    arm_pairs = [
        (baseline, baseline.arm),
        *((crossed_arm, arm) for arm in (*subset_arms, crossed_arm.arm)),
    ]
    jobs = [
        create_fit_job(
            run,
            arm,
            model_name,
            tuned_arm.get_setting(model_name) if model_name in run.settings.models else None,
        )
        for tuned_arm, arm in arm_pairs
    ]
    baseline_fit, *crossed_fits = run.execute_jobs("evaluate", jobs)
    fits_by_count = list(zip([*partial_counts, len(features)], crossed_fits, strict=True))
    return TopKAblation(
        model_name, [feature.name for feature in ranked_features], baseline_fit, fits_by_count
    )
