"""The stage that writes a run's outputs, logs them to MLflow, and commits its decision."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from featurelab.data.dataset import Dataset
from featurelab.evaluation.report import complete_report
from featurelab.evaluation.results import Results
from featurelab.evaluation.summary import format_summary
from featurelab.jobs.runner import Runner, Step
from featurelab.pipeline.checks import PreflightResult
from featurelab.pipeline.context import Run
from featurelab.pipeline.decide import Decision
from featurelab.pipeline.detect import Rankings
from featurelab.pipeline.encode import EncodingResult
from featurelab.pipeline.evaluate import SavedEvaluation
from featurelab.pipeline.outputs import RESULTS_FILE, replace_outputs
from featurelab.pipeline.predictions import write_predictions
from featurelab.pipeline.serving_shift import compute_learned_effects
from featurelab.registry.champion import (
    EFFECTS_ARTIFACT,
    build_spec_tags,
    commit_decision,
    record_profile,
    register_version,
)
from featurelab.registry.client import open_store, retry_with_backoff
from featurelab.registry.labels import Label
from featurelab.registry.tracking import log_run

PUBLISH_TIMEOUT_SECONDS = 1800
PREDICTIONS_FILE, REPORT_FILE = "predictions.parquet", "report.html"
UNCOMMITTED_REASON = (
    "Promotion is not committed: MLflow has not recorded this run. Run again with the same --out."
)


@dataclass(frozen=True)
class StageOutputs:
    """The stage results that `publish_run` writes and registers."""

    data: Dataset
    checks: PreflightResult
    rankings: Rankings
    encoding_result: EncodingResult
    saved_evaluation: SavedEvaluation
    decision: Decision
    report_path: Path


def publish_run(run: Run, local_runner: Runner, outputs: StageOutputs) -> Results:
    """Write `outputs` to the run directory, register `run` in MLflow, and return the `Results`.

    `local_runner` runs in this process, since a worker may have no access to MLflow.
    """
    settings, evaluation, promotion = (
        run.settings,
        outputs.saved_evaluation.evaluation,
        outputs.decision.promotion,
    )
    promotion.is_promoted, promotion.reason = False, UNCOMMITTED_REASON
    results = Results(
        verdict=format_summary(evaluation),
        evaluation=evaluation,
        is_generated=settings.preset == "demo",
        data_fingerprint=outputs.data.fingerprint,
        tables=outputs.data.tables,
        settings=settings.model_dump(mode="json") | {"out": str(settings.out or run.directory)},
        profile=outputs.data.profile.overall,
        seconds=run.seconds_by_stage,
        promotion=promotion,
    )

    def publish_outputs() -> None:
        with tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory:
            staging_directory, spec = (
                Path(temporary_directory),
                outputs.encoding_result.spec.load_spec(),
            )
            scores_path = outputs.saved_evaluation.scores_path
            write_predictions(
                staging_directory / PREDICTIONS_FILE, scores_path, run, outputs.data, spec
            )
            save_outputs = partial(_save_outputs, run, outputs, results, staging_directory)
            save_outputs()  # first, so that a failure of MLflow loses nothing
            retry_with_backoff(
                partial(_register_run, run, outputs, results, save_outputs), PUBLISH_TIMEOUT_SECONDS
            )

    local_runner.run_jobs("publish", [Step("publish", publish_outputs)])
    return results


def _register_run(
    run: Run, outputs: StageOutputs, results: Results, save_outputs: Callable[[], None]
) -> None:
    """Log and register `run` idempotently, and update `results` in place with the decision."""
    start_time, settings, encoding_result = (
        time.perf_counter(),
        run.settings,
        outputs.encoding_result,
    )
    champion = (
        outputs.checks.champion_evaluation.champion if outputs.checks.champion_evaluation else None
    )
    label = Label.from_source(outputs.data.source)
    with open_store() as client:
        learned_effects = compute_learned_effects(encoding_result.arm)
        spec_directory = encoding_result.spec.directory / "spec"
        run_id = log_run(
            client,
            settings,
            run.directory,
            spec_directory,
            results,
            learned_effects,
            run.start_time,
        )
        tags = build_spec_tags(encoding_result.spec.load_spec(), encoding_result.placement)
        model_version = register_version(client, settings.run_name, label, run_id, tags)
        record_profile(client, model_version, outputs.checks.profile)
        if champion and (champion_effects := outputs.decision.champion_effects):
            client.log_dict(champion.run_id, champion_effects, EFFECTS_ARTIFACT)
        results.promotion = commit_decision(
            client, model_version, champion, outputs.decision.promotion
        )
        results.mlflow_run_id = run_id
        results.seconds = run.seconds_by_stage | {"publish": time.perf_counter() - start_time}
        save_outputs()
        for file_name in (REPORT_FILE, RESULTS_FILE):
            client.log_artifact(run_id, str(run.directory / file_name))
        client.set_tag(run_id, "promotion", results.promotion.reason)


def _save_outputs(
    run: Run, outputs: StageOutputs, results: Results, staging_directory: Path
) -> None:
    files_by_name = {outputs.rankings.interactions_path.name: outputs.rankings.interactions_path}
    files_by_name |= {
        f"spec/{file.name}": file
        for file in (outputs.encoding_result.spec.directory / "spec").iterdir()
    }
    files_by_name |= {
        file_name: staging_directory / file_name
        for file_name in (PREDICTIONS_FILE, REPORT_FILE, RESULTS_FILE)
    }
    report_html = complete_report(outputs.report_path.read_text(encoding="utf-8"), results)
    files_by_name[REPORT_FILE].write_text(report_html, encoding="utf-8")
    results.save_json(files_by_name[RESULTS_FILE])
    replace_outputs(run.directory, files_by_name)
    if remote_output := run.settings.remote_output_directory:
        replace_outputs(remote_output, files_by_name)
