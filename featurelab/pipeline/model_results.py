"""Compute the test metrics and gains of each model, and their mean."""

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.data.targets import Targets
from featurelab.evaluation.gains import (
    average_group_metric,
    average_metric,
    estimate_gain,
    estimate_group_gain,
    estimate_loss_change,
)
from featurelab.evaluation.results import FitResult, MeanResult, Metrics, ModelResult
from featurelab.pipeline.arms import STALE_PREFIX
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.retrain import (
    Fits,
    estimate_shared_seed_variance,
    list_averaged_models,
    load_score_pairs,
)


def compute_mean_result(
    dataset: Dataset, test_targets: Targets, fits: Fits, has_history: bool
) -> MeanResult:
    model_names = list_averaged_models(fits)
    score_pairs = load_score_pairs(fits, model_names, "test")
    mean_result = MeanResult(
        models=model_names,
        gain=estimate_gain(test_targets, score_pairs),
        loss_change=estimate_loss_change(test_targets, score_pairs),
        group_gain=estimate_group_gain(test_targets, score_pairs),
    )
    if (base_logits := dataset.load_split("test", with_codes=False).base) is not None:
        refit_pairs = [
            ([base_logits] * len(baseline_logits), baseline_logits)
            for baseline_logits, _ in score_pairs
        ]
        mean_result.refit_gain = estimate_gain(test_targets, refit_pairs)
    if has_history:
        stale_pairs = load_score_pairs(fits, model_names, STALE_PREFIX + "test")
        refresh_pairs = [
            (stale_pair[1], fresh_pair[1])
            for stale_pair, fresh_pair in zip(stale_pairs, score_pairs, strict=True)
        ]
        mean_result.stale_gain = estimate_gain(test_targets, stale_pairs)
        mean_result.refresh_gain = estimate_gain(test_targets, refresh_pairs)
    return mean_result


def compute_model_result(
    dataset: Dataset, test_targets: Targets, fits: Fits, model: str
) -> ModelResult:
    fits_by_arm, seed_variance = (
        fits[model],
        estimate_shared_seed_variance(test_targets, fits, model, "test"),
    )
    logits_by_arm = {
        arm: [fit.load_logits("test") for fit in seed_fits]
        for arm, seed_fits in fits_by_arm.items()
    }
    fit_results = [
        FitResult(
            arm=arm,
            seed=seed,
            metrics=_compute_metrics(test_targets, logits_by_arm[arm][seed]),
            training=fit.load_training_log(),
        )
        for arm, seed_fits in fits_by_arm.items()
        for seed, fit in enumerate(seed_fits)
    ]

    def average_metrics(arm: str) -> Metrics:
        seed_metrics = [fit_result.metrics for fit_result in fit_results if fit_result.arm == arm]
        return Metrics(
            metric=float(np.mean([metrics.metric for metrics in seed_metrics])),
            loss=float(np.mean([metrics.loss for metrics in seed_metrics])),
            calibration=float(np.mean([metrics.calibration for metrics in seed_metrics])),
            group_metric=average_group_metric(test_targets, logits_by_arm[arm]),
        )

    score_pairs = [(logits_by_arm["baseline"], logits_by_arm["crossed"])]
    model_result = ModelResult(
        baseline=average_metrics("baseline"),
        crossed=average_metrics("crossed"),
        gain=estimate_gain(test_targets, score_pairs, seed_variance),
        loss_change=estimate_loss_change(test_targets, score_pairs),
        group_gain=estimate_group_gain(test_targets, score_pairs, seed_variance),
        fits=fit_results,
    )
    if "control" in fits_by_arm:
        control_pairs = [(logits_by_arm["baseline"], logits_by_arm["control"])]
        crosses_pairs = [
            (logits_by_arm[_select_reference_arm(dataset, fits_by_arm)], logits_by_arm["crossed"])
        ]
        model_result.control = average_metrics("control")
        model_result.control_gain = estimate_gain(test_targets, control_pairs, seed_variance)
        model_result.group_control_gain = estimate_group_gain(
            test_targets, control_pairs, seed_variance
        )
        model_result.crosses_gain = estimate_gain(test_targets, crosses_pairs, seed_variance)
    return model_result


def _compute_metrics(test_targets: Targets, scores: np.ndarray) -> Metrics:
    return Metrics(
        metric=test_targets.estimate_metric(scores).value,
        loss=test_targets.estimate_loss(scores).value,
        calibration=test_targets.estimate_calibration(scores).value,
    )


def _select_reference_arm(dataset: Dataset, arms: dict[str, list[Fit]]) -> str:
    """Return the key in `arms`, "baseline" or "control", with the higher validation AUC.

    A control that is worse than the baseline would overstate the gain of the crosses.
    """
    valid_targets = dataset.load_split("valid", with_codes=False)
    return max(
        ("baseline", "control"),
        key=lambda arm: average_metric(
            valid_targets, [fit.load_logits("valid") for fit in arms[arm]], Targets.estimate_metric
        ),
    )
