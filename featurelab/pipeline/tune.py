"""The stage that tunes each learner's hyperparameters for an arm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurelab.data.dataset import Dataset
from featurelab.data.targets import Targets
from featurelab.evaluation.gains import estimate_gain
from featurelab.jobs.job import Job
from featurelab.models.learner import Setting
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import Arm
from featurelab.pipeline.context import Run
from featurelab.pipeline.fits import Fit, derive_seed, fit_model

# A trial's gain must exceed this fraction of its 95% margin, since the maximum of several is biased
# upwards. The baseline's fraction is lower, so that a tuning error understates the features' gain.
MARGIN_FRACTION, BASELINE_MARGIN_FRACTION = 0.7, 0.2
SLOW_TRIAL_STEP_RATIO = (
    1.5  # on a large table, a trial above this step ratio always needs MARGIN_FRACTION
)
WIDE_TABLE_FIELD_COUNT = 100  # above this, attention and exact pair detection are too expensive


@dataclass(frozen=True)
class TunedArm:
    name: str
    arm: Arm
    settings: dict[str, Setting]  # by tuner, for the tuning row count

    def get_setting(self, model: str) -> Setting:
        """Return the setting of `model`, scaled for a fit on all training rows."""
        row_ratio = self.arm.data.row_counts["train"] / _get_tuning_row_count(self.arm)
        return create_learner(model).scale_setting(
            self.settings[create_learner(model).tuner_name], row_ratio
        )

    def create_fit_job(self, run: Run, model: str, seed: int) -> Job[Fit]:
        return create_fit_job(run, self.arm, model, self.get_setting(model), seed)


def create_fit_job(
    run: Run, arm: Arm, model: str, setting: Setting, seed: int = 0, sample_size: int | None = None
) -> Job[Fit]:
    """Return the job that fits `model` on `arm`.

    A tuning trial on all rows and the source model's fit both reuse the job of the fit with seed 0.
    """
    seed = seed if create_learner(model).is_random else 0
    return run.create_job(
        "-".join(
            map(
                str,
                [
                    "fit",
                    model.replace(":", "-"),
                    arm.name,
                    seed,
                    *filter(None, [setting, sample_size]),
                ],
            )
        ),
        fit_model,
        Fit,
        arm=arm,
        model=model,
        setting=setting,
        seed=derive_seed(run.settings.seed, model, seed),
        device=run.device,
        save_model=(model, seed, arm.spec, sample_size)
        == (get_source_model_name(run, arm.data), 0, None, None),
        sample_size=sample_size,
    )


def _get_tuning_row_count(arm: Arm) -> int:
    return arm.data.tuning_row_count or arm.data.row_counts["train"]


def get_source_model_name(run: Run, dataset: Dataset) -> str | None:
    """Return the name of the model that MADEX explains in `run`, or None if MADEX is disabled."""
    default_model = "deepfm" if len(dataset.feature_names) > WIDE_TABLE_FIELD_COUNT else "autoint"
    settings = run.settings
    return (
        (settings.source_model or [*settings.custom_models, default_model][0])
        if settings.uses_madex
        else None
    )


def tune_learners(
    run: Run,
    name: str,
    arm: Arm,
    warm_start: TunedArm | None = None,
    models: Sequence[str] | None = None,
) -> TunedArm:
    """Return a `TunedArm` with each learner's hyperparameters tuned on `arm` by hill climbing.

    The search starts from the settings of `warm_start`, if set. `models` defaults to
    `run.settings.models`.
    """
    tuner_names = [
        create_learner(model_name).tuner_name
        for model_name in (run.settings.models if models is None else models)
    ]
    row_count = _get_tuning_row_count(arm)
    settings_by_tuner = {
        tuner_name: warm_start.settings[tuner_name]
        if warm_start
        else create_learner(tuner_name).get_initial_setting(row_count)
        for tuner_name in tuner_names
    }
    active_tuners = [
        tuner_name
        for tuner_name, setting in settings_by_tuner.items()
        if create_learner(tuner_name).list_neighbours(setting, row_count)
    ]
    while active_tuners:  # all learners step together, so that their trials run in parallel
        trial_jobs = {
            tuner_name: create_trial_jobs(run, arm, tuner_name, settings_by_tuner[tuner_name])
            for tuner_name in active_tuners
        }
        run.execute_jobs("tune", [job for jobs in trial_jobs.values() for job in jobs])
        best_indices = {
            tuner_name: select_best_trial(arm, run.execute_jobs("tune", jobs))
            for tuner_name, jobs in trial_jobs.items()
        }
        active_tuners = [
            tuner_name for tuner_name, best_index in best_indices.items() if best_index
        ]
        for tuner_name in active_tuners:  # the first trial has the current setting
            settings_by_tuner[tuner_name] = create_learner(tuner_name).list_neighbours(
                settings_by_tuner[tuner_name], row_count
            )[best_indices[tuner_name] - 1]
    return TunedArm(name, arm, settings_by_tuner)


def create_trial_jobs(run: Run, arm: Arm, tuner: str, setting: Setting) -> list[Job[Fit]]:
    """Return the fit jobs for `setting` and for each of its neighbours, in that order."""
    trial_settings = (
        setting,
        *create_learner(tuner).list_neighbours(setting, _get_tuning_row_count(arm)),
    )
    sample_size = arm.data.tuning_row_count if len(trial_settings) > 1 else None
    return [
        create_fit_job(run, arm, tuner, trial_setting, sample_size=sample_size)
        for trial_setting in trial_settings
    ]


def create_initial_trial_jobs(run: Run, arm: Arm, tuner: str) -> list[Job[Fit]]:
    return create_trial_jobs(
        run, arm, tuner, create_learner(tuner).get_initial_setting(_get_tuning_row_count(arm))
    )


def _load_validation_targets(arm: Arm) -> Targets:
    return arm.data.load_split("valid", arm.data.tuning_row_count, with_codes=False)


def compute_validation_aucs(arm: Arm, fits: list[Fit]) -> list[float]:
    targets = _load_validation_targets(arm)
    return [targets.estimate_metric(fit.load_logits("valid")).value for fit in fits]


def select_best_trial(arm: Arm, fits: list[Fit]) -> int:
    """Return the index in `fits` with the best validation gain, or 0 if no gain is significant.

    Gains are relative to `fits[0]`. Accepting insignificant gains would give the two arms randomly
    different settings, which adds noise to the measured gain.
    """
    targets, current_logits = _load_validation_targets(arm), fits[0].load_logits("valid")
    gains = [
        estimate_gain(targets, [([current_logits], [fit.load_logits("valid")])]) for fit in fits[1:]
    ]
    max_steps = SLOW_TRIAL_STEP_RATIO * fits[0].step_count if arm.data.is_large else np.inf
    margin_fractions = [
        MARGIN_FRACTION if arm.spec or fit.step_count > max_steps else BASELINE_MARGIN_FRACTION
        for fit in fits[1:]
    ]
    significant_gains = [
        gain.value if gain.value > margin_fraction * (gain.high - gain.value) else 0
        for gain, margin_fraction in zip(gains, margin_fractions, strict=True)
    ]
    return int(np.argmax([0, *significant_gains]))
