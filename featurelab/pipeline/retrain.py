"""The stage that fits every model on every arm."""

from collections.abc import Iterable
from dataclasses import replace

from featurelab.catalog import NETWORKS, get_learner_entry, is_custom_model
from featurelab.data.targets import Targets, VarianceEstimate
from featurelab.evaluation.gains import ScorePair, estimate_seed_variance, needs_another_seed
from featurelab.jobs.job import Job
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import STALE_PREFIX, SavedSpec
from featurelab.pipeline.context import Run
from featurelab.pipeline.control import write_control_spec
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import TunedArm, create_initial_trial_jobs

MAX_SEEDS = 3  # unless --seeds is set
Fits = dict[str, dict[str, list[Fit]]]  # model -> arm -> a fit for each seed


def queue_background_fits(run: Run, baseline: TunedArm) -> None:
    """Queue the fits of `baseline` for the cores that are idle during detection and selection.

    For a learner that `baseline` has not tuned yet, the initial tuning trials are queued instead.
    """
    if run.pool:
        arm, model_names = baseline.arm, run.settings.models
        tuned_models = [
            model for model in model_names if create_learner(model).tuner_name in baseline.settings
        ]
        for tuner_name in dict.fromkeys(
            create_learner(model).tuner_name for model in model_names if model not in tuned_models
        ):
            run.pool.submit_background_jobs(create_initial_trial_jobs(run, arm, tuner_name))
        run.pool.submit_background_jobs(
            _create_jobs_longest_first(run, [(baseline, model) for model in tuned_models], [0])
        )


def retrain_models(run: Run, baseline: TunedArm, crossed_arm: TunedArm | None) -> Fits:
    """Return the `Fits` of every model in `run.settings.models` on every arm.

    Seeds are added up to `MAX_SEEDS` while the gain is inconclusive. If `crossed_arm` is None, the
    fits of `baseline` are reused for the crossed arm.
    """
    model_names, seed_count = run.settings.models, run.settings.seeds or 1
    arm_model_pairs = [
        (arm, model) for arm in (baseline, crossed_arm) if arm for model in model_names
    ]
    if (
        crossed_arm
        and run.recipe.has_control
        and crossed_arm.arm.spec
        and crossed_arm.arm.spec.has_crosses
    ):
        control_models = [
            model
            for model in model_names
            if get_learner_entry(model).runs_control or run.settings.base_score
        ]
        control_arm = _build_control_arm(run, baseline, crossed_arm)
        arm_model_pairs += [
            (control_arm, model) for model in control_models or model_names[:1] if control_arm
        ]
    while True:
        run.execute_jobs(
            "retrain", _create_jobs_longest_first(run, arm_model_pairs, range(seed_count))
        )
        fits: Fits = {model: {} for model in model_names}
        for arm, model in arm_model_pairs:
            seed_jobs = [arm.create_fit_job(run, model, seed) for seed in range(seed_count)]
            fits[model][arm.name] = run.execute_jobs("retrain", seed_jobs)
            fits[model].setdefault("crossed", fits[model]["baseline"])
        if (
            run.settings.seeds
            or not crossed_arm
            or seed_count == MAX_SEEDS
            or _has_enough_seeds(fits, baseline)
        ):
            return fits
        seed_count += 1


def list_averaged_models(fits: Fits) -> list[str]:
    """Return the names of the models in `fits` whose gains are averaged in the summary."""
    return (
        list(filter(is_custom_model, fits))
        or [model for model in fits if model in NETWORKS]
        or list(fits)
    )


def load_score_pairs(fits: Fits, models: list[str], split: str) -> list[ScorePair]:
    return [
        (
            [fit.load_logits(split.removeprefix(STALE_PREFIX)) for fit in fits_by_arm["baseline"]],
            [fit.load_logits(split) for fit in fits_by_arm["crossed"]],
        )
        for fits_by_arm in map(fits.__getitem__, models)
    ]


def estimate_shared_seed_variance(
    targets: Targets, fits: Fits, model: str, split: str
) -> VarianceEstimate | None:
    """Return the pooled seed variance of the networks in `fits` on `split`, or None.

    The result is None unless `model` is a network, or another stochastic model with only one seed.
    """
    uses_pooled_variance = model in NETWORKS or (
        create_learner(model).is_random and len(fits[model]["baseline"]) == 1
    )
    network_names = [model_name for model_name in fits if model_name in NETWORKS]
    return (
        estimate_seed_variance(targets, load_score_pairs(fits, network_names, split))
        if uses_pooled_variance and network_names
        else None
    )


def _has_enough_seeds(fits: Fits, baseline: TunedArm) -> bool:
    model_names = list_averaged_models(fits)
    if not any(create_learner(model).is_random for model in model_names):
        return True
    valid_targets = baseline.arm.data.load_split("valid", with_codes=False)
    return not needs_another_seed(valid_targets, load_score_pairs(fits, model_names, "valid"))


def _create_jobs_longest_first(
    run: Run, arms: list[tuple[TunedArm, str]], seeds: Iterable[int]
) -> list[Job[Fit]]:
    arms = sorted(arms, key=lambda arm_and_model: -get_learner_entry(arm_and_model[1]).cost)
    return [arm.create_fit_job(run, model, seed) for seed in seeds for arm, model in arms]


def _build_control_arm(run: Run, baseline: TunedArm, crossed_arm: TunedArm) -> TunedArm | None:
    """Return the control arm for `crossed_arm`, or None if the control spec is empty.

    A control without history adds no information, and reuses the hyperparameters of `baseline`.
    """
    dataset = crossed_arm.arm.data
    assert crossed_arm.arm.spec
    job = run.create_job(
        "control", write_control_spec, SavedSpec, dataset=dataset, spec=crossed_arm.arm.spec
    )
    if (spec := run.execute_job("encode", job)).is_empty:
        return None
    arm = build_arms(run, dataset, {"control": spec})["control"]
    reference_arm = crossed_arm if arm.has_history else baseline
    return TunedArm(
        "control", replace(arm, placement=crossed_arm.arm.placement), reference_arm.settings
    )
