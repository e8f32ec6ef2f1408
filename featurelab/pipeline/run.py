"""Run all stages in order, from the input files to MLflow."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from featurelab.catalog import NETWORKS, is_custom_model
from featurelab.data.dataset import Dataset
from featurelab.data.generated import PLANTED_CROSSES
from featurelab.data.sources import find_sources
from featurelab.evaluation.results import Results
from featurelab.jobs.pool import create_process_pool, estimate_worker_count
from featurelab.jobs.runner import Runner, SequentialRunner
from featurelab.models.custom import CustomLearner
from featurelab.models.devices import get_gpu_memory, resolve_device
from featurelab.pipeline.checks import run_preflight_checks
from featurelab.pipeline.context import Run
from featurelab.pipeline.decide import decide_promotion
from featurelab.pipeline.detect import detect_interactions
from featurelab.pipeline.encode import encode_selection
from featurelab.pipeline.evaluate import evaluate_gains
from featurelab.pipeline.history import add_history_state
from featurelab.pipeline.leaks import validate_features
from featurelab.pipeline.prepare import prepare_dataset
from featurelab.pipeline.publish import StageOutputs, publish_run
from featurelab.pipeline.report import generate_report
from featurelab.pipeline.retrain import retrain_models
from featurelab.pipeline.run_directory import (
    lock_directory,
    lock_remote_output,
    resolve_run_directory,
    validate_output_directories,
)
from featurelab.pipeline.select import select_static_features
from featurelab.pipeline.source import fit_source_model
from featurelab.pipeline.time_estimate import log_time_estimate
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import get_source_model_name, tune_learners
from featurelab.settings import Settings

JOB_BYTES = 2_000_000_000  # a job's peak memory on a small table
ROW_BYTES = 150  # additional peak memory for each training row
log = logging.getLogger(__name__)


def run_pipeline(
    settings: Settings, runner: Runner | None = None, run_id: str | None = None
) -> dict[str, Any]:
    """Run every stage with `settings`, and return the content of results.json as a dict."""
    return run_stages(settings, runner, run_id).to_dict()


def run_stages(
    settings: Settings, runner: Runner | None = None, run_id: str | None = None
) -> Results:
    runner = runner or SequentialRunner()
    with _start_run(settings, runner, run_id) as context:
        dataset = prepare_dataset(context)
        with (
            _attach_process_pool(context, dataset) as context,
            run_preflight_checks(context, dataset) as preflight_result,
        ):
            raw_arm = build_arms(context, dataset, {"baseline": None})["baseline"]
            log_time_estimate(context, raw_arm)
            source_fit = fit_source_model(context, raw_arm)
            rankings = detect_interactions(context, dataset, source_fit)
            selection = select_static_features(context, raw_arm, rankings)
            baseline = tune_learners(context, "baseline", raw_arm)
            encoding_result = encode_selection(context, baseline, selection)
            validate_features(raw_arm, encoding_result.arm, context.settings.allow_leaks)
            crossed_arm = (
                tune_learners(context, "crossed", encoding_result.arm, warm_start=baseline)
                if encoding_result.arm
                else None
            )
            fits = retrain_models(context, baseline, crossed_arm)
            encoding_result = replace(
                encoding_result, spec=add_history_state(context, dataset, encoding_result.spec)
            )
            saved_evaluation = evaluate_gains(
                context, baseline, crossed_arm, rankings, selection, encoding_result, fits
            )
            anomalies = preflight_result.find_blocking_anomalies(encoding_result.spec)
            decision = decide_promotion(
                context,
                baseline,
                encoding_result,
                fits,
                preflight_result.champion_evaluation,
                anomalies,
                saved_evaluation,
            )
            report_path = generate_report(
                context, saved_evaluation, rankings, encoding_result.spec, raw_arm, source_fit
            )
            stage_outputs = StageOutputs(
                dataset,
                preflight_result,
                rankings,
                encoding_result,
                saved_evaluation,
                decision,
                report_path,
            )
            return publish_run(context, runner, stage_outputs)


@contextmanager
def _attach_process_pool(run: Run, dataset: Dataset) -> Iterator[Run]:
    """Yield `run`, with `pool` set if more than one local worker is used.

    By default, a pool is used only for networks and long logs, since other jobs are too short to
    amortize the workers' startup time.
    """
    settings, worker_count = run.settings, run.settings.jobs or 1
    has_networks = set(NETWORKS) & {*settings.models, get_source_model_name(run, dataset)}
    if (has_networks or dataset.is_long) and not (settings.jobs or settings.dask):
        worker_count = estimate_worker_count(
            JOB_BYTES + ROW_BYTES * dataset.row_counts["train"], get_gpu_memory(run.device)
        )
    if worker_count == 1 or settings.dask:
        yield run
        return
    with create_process_pool(worker_count, run.runner) as pool:
        yield replace(run, pool=pool)


@contextmanager
def _start_run(settings: Settings, runner: Runner, run_id: str | None) -> Iterator[Run]:
    with ExitStack() as stack:
        run_directory = resolve_run_directory(settings, run_id)
        if settings.dask:
            from featurelab.jobs.cluster import connect_to_cluster

            runner = stack.enter_context(connect_to_cluster(settings.dask, runner))
        else:
            # An invalid device or path must raise before the run directory is created.
            resolve_device(settings.device)
        find_sources(settings)
        for model_name in filter(is_custom_model, {*settings.models, settings.source_model or ""}):
            CustomLearner(model_name).validate_model(bool(settings.weight), Dataset.objective)
        stack.enter_context(lock_directory(run_directory))
        log.info(f"Run directory: {run_directory}")
        if settings.preset == "demo":
            planted_crosses = ", ".join(" × ".join(cross) for cross in PLANTED_CROSSES)
            log.info(f"The demo's click log is generated. Its planted crosses: {planted_crosses}.")
        stack.enter_context(lock_remote_output(settings, run_directory))
        validate_output_directories(settings, run_directory)
        yield Run(settings, run_directory, runner)
