"""The pipeline stage that trains the source model, which MADEX explains."""

from dataclasses import replace

from featurelab.catalog import NETWORKS
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import Arm
from featurelab.pipeline.context import Run
from featurelab.pipeline.detect import create_empty_rankings
from featurelab.pipeline.encode import fit_selection
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.retrain import queue_background_fits
from featurelab.pipeline.select import select_static_features
from featurelab.pipeline.tune import create_fit_job, get_source_model_name, tune_learners


def fit_source_model(run: Run, baseline: Arm) -> Fit | None:
    """Return the `Fit` on `baseline` that MADEX explains, or None if MADEX does not run.

    Only this model is tuned here, so that detection does not wait for the other models.
    """
    model_name = get_source_model_name(run, baseline.data)
    tuned_baseline = tune_learners(
        run, "baseline", baseline, models=[model_name] if model_name else []
    )
    if model_name is None:
        queue_background_fits(run, tuned_baseline)
        return None
    fit_job = create_fit_job(
        run,
        baseline,
        model_name,
        create_learner(model_name).get_explanation_setting(tuned_baseline.get_setting(model_name)),
    )
    is_slow = model_name in NETWORKS and baseline.data.is_large and run.device == "cpu"
    if run.pool and is_slow and run.recipe.selects_by_gain:
        run.pool.submit_job(fit_job)
        _preview_selection(replace(run, prefix="preview-"), baseline)
    queue_background_fits(run, tuned_baseline)
    return run.execute_job("source", fit_job)


def _preview_selection(run: Run, baseline: Arm) -> None:
    """Select and log features for `baseline` by screening alone, while the source model trains."""
    selection = select_static_features(run, baseline, create_empty_rankings(run, baseline.data))
    fit_selection(run, baseline, selection, "Preliminary selection, before MADEX")
