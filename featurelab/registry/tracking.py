"""Log a finished run to MLflow: a parent run, and a child run for each fit."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from featurelab.errors import FeaturelabError
from featurelab.evaluation.results import Results
from featurelab.io.storage import compute_json_digest, read_json
from featurelab.registry.champion import (
    EFFECTS_ARTIFACT,
    Effects,
    advance_alias_after_refresh,
    build_spec_tags,
    find_champion,
    register_version,
)
from featurelab.registry.client import (
    ALREADY_EXISTS,
    get_tracking_uri,
    is_database_uri,
    list_latest_versions,
    open_store,
    read_artifact,
    suppress_mlflow_error,
)
from featurelab.registry.labels import Label
from featurelab.registry.model import package_spec_as_model
from featurelab.settings import Settings, get_home_directory
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.frames import DIGEST_KEY

KEY_TAG = "featurelab.key"
ARTIFACTS = ("results.json", "interactions.json", "report.html")
MAX_PARAMETER_CHARS, DIGEST_CHARS = 6000, 32
ARTIFACT_LIBRARIES = {
    "s3": "boto3",
    "gs": "google-cloud-storage",
    "wasbs": "azure-storage-blob",
    "abfss": "azure-storage-file-datalake",
}


def get_or_create_experiment(client: MlflowClient, name: str) -> str:
    """Return the id of the experiment `name`, creating it if necessary."""
    if get_tracking_uri().startswith("databricks") and not name.startswith("/"):
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or f"/Shared/{name}"  # it must be a path
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # Without a server, the default artifact location is the working directory.
        artifact_location = (
            (get_home_directory() / "mlartifacts").as_uri()
            if is_database_uri(get_tracking_uri())
            else None
        )
        with suppress_mlflow_error(ALREADY_EXISTS):  # by a concurrent run
            client.create_experiment(name, artifact_location)
        return get_or_create_experiment(client, name)
    if experiment.lifecycle_stage == "deleted":
        raise FeaturelabError(
            f"the MLflow experiment {name!r} was deleted; restore it with `mlflow experiments "
            f"restore -x {experiment.experiment_id}`, or choose another --name"
        )
    uri_scheme = experiment.artifact_location.partition("://")[0]
    if (library_name := ARTIFACT_LIBRARIES.get(uri_scheme)) and not list(
        distributions(name=library_name)
    ):
        raise FeaturelabError(
            f"the MLflow experiment {name!r} stores artifacts at a {uri_scheme}:// URI, for which "
            f"MLflow needs {library_name}; install it"
        )
    artifact_directory = _get_local_directory(experiment.artifact_location)
    # MLflow's default is mlruns/ID, under the working directory of the first run.
    if (
        artifact_directory
        and artifact_directory.parent.name == "mlruns"
        and not artifact_directory.parents[1].exists()
    ):
        raise FeaturelabError(
            f"the MLflow experiment {name!r} stores artifacts under "
            f"{artifact_directory.parents[1]}, which no longer exists; run `mlflow experiments "
            f"rename --experiment-id {experiment.experiment_id} --new-name OLD`, and rerun"
        )
    return experiment.experiment_id


def _get_local_directory(location: str) -> Path | None:
    """Return the directory of the artifact URI `location`, or None if it is remote."""
    return Path(local_file_uri_to_path(location)) if is_local_uri(location, False) else None


def log_run(
    client: MlflowClient,
    settings: Settings,
    run_directory: Path,
    spec_directory: Path,
    results: Results,
    effects: Effects,
    start_time: float,
) -> str:
    """Log `results` idempotently, and return the parent run's id.

    The spec is read from `spec_directory`, the job's output, since the copy in `run_directory` may
    contain user files.
    """
    experiment_id = get_or_create_experiment(client, settings.run_name)
    parameters = settings.model_dump(mode="json", exclude_none=True) | {
        "out": results.settings["out"],
        "data_fingerprint": results.data_fingerprint,
        "spec_digest": results.evaluation.spec_digest,
    }
    model_results = {
        model_name: model_result.to_dict()
        for model_name, model_result in results.evaluation.models.items()
    }
    run_key = compute_json_digest([parameters, model_results])
    tags = {"mlflow.note.content": results.verdict, "generated_data": str(results.is_generated)}
    parent_run = _get_or_create_run(
        client, experiment_id, run_key, run_directory.name, tags, start_time
    )
    if parent_run.info.status == "FINISHED":
        return parent_run.info.run_id
    with _terminate_run_on_error(client, parent_run):
        _log_fits(client, parent_run, run_key, results)
        for artifact_name in ARTIFACTS:
            client.log_artifact(parent_run.info.run_id, str(run_directory / artifact_name))
        _log_model(client, parent_run, spec_directory)
        client.log_dict(parent_run.info.run_id, effects, EFFECTS_ARTIFACT)
        client.log_inputs(parent_run.info.run_id, [_build_dataset_input(settings, results)])
        _finish_run(client, parent_run, parameters, _list_summary_metrics(results))
    return parent_run.info.run_id


def _log_fits(client: MlflowClient, parent_run: Run, run_key: str, results: Results) -> None:
    experiment_id, tags = (
        parent_run.info.experiment_id,
        {"mlflow.parentRunId": parent_run.info.run_id},
    )
    for model_name, model_result in results.evaluation.models.items():
        for fit in model_result.fits:
            child_run_name = f"{model_name}-{fit.arm}-{fit.seed}"
            metrics = [
                (metric_name, metric_value, 0)
                for metric_name, metric_value in fit.metrics.to_dict().items()
            ]
            for curve_point in fit.training.curve:
                metrics.append(("valid_auc", curve_point.metric, curve_point.step))
                metrics.append(("valid_log_loss", curve_point.loss, curve_point.step))
            parameters = {
                "model": model_name,
                "arm": fit.arm,
                "seed": fit.seed,
                "setting": fit.training.setting,
            }
            child_run = _get_or_create_run(
                client,
                experiment_id,
                compute_json_digest([run_key, child_run_name]),
                child_run_name,
                tags,
            )
            with _terminate_run_on_error(client, child_run):
                _finish_run(client, child_run, parameters, metrics)


def _log_model(client: MlflowClient, run: Run, spec_directory: Path) -> None:
    with package_spec_as_model(spec_directory) as model_directory:
        client.log_artifacts(run.info.run_id, str(model_directory), "spec")


def _build_dataset_input(settings: Settings, results: Results) -> DatasetInput:
    data_uri = str(settings.data_path or "generated")
    uri_scheme, is_url, _ = data_uri.partition("://")
    dataset = Dataset(
        settings.data_path.name if settings.data_path else data_uri,
        results.data_fingerprint[:DIGEST_CHARS],
        uri_scheme.removesuffix("a") if is_url else "local",  # s3a is s3
        json.dumps({"uri": data_uri}),
        profile=json.dumps(
            {
                "num_rows": sum(results.evaluation.rows.values()),
                "tables": [table.to_dict() for table in results.tables],
            }
        ),
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])


@contextmanager
def _terminate_run_on_error(client: MlflowClient, run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(Exception):  # a failure here must not mask `error`
            run_status = "FAILED" if isinstance(error, Exception) else "KILLED"
            client.set_terminated(run.info.run_id, run_status)
        raise


def register_refreshed_spec(
    name: str, spec: CrossSpec, parent: tuple[str, str], start_time: float
) -> tuple[int, bool]:
    """Log and register a refreshed `spec`, and return `(version, is_champion)`.

    `parent` is the `(name, digest)` of the spec from which `spec` was refreshed.
    """
    with (
        open_store() as client,
        tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory,
    ):
        spec.save(spec_directory := Path(temporary_directory) / "spec")
        run_key = (
            read_json(spec_directory / "spec.json")["checksum"] if spec.history else spec.digest
        )
        run = _get_or_create_run(
            client, get_or_create_experiment(client, name), run_key, "refresh", {}, start_time
        )
        if run.info.status != "FINISHED":
            with _terminate_run_on_error(client, run):
                _log_model(client, run, spec_directory)
                _inherit_effects(client, run, *parent)
                parameters = {"spec_digest": spec.digest, "refreshed_from": parent[1]}
                _finish_run(client, run, parameters | run.data.params, [])
        champion = find_champion(client, name)
        placement = champion.placement if champion else "wide"
        label = Label.from_source(spec.source)
        version = register_version(
            client, name, label, run.info.run_id, build_spec_tags(spec, placement)
        )
        return int(version.version), advance_alias_after_refresh(client, version)


def _inherit_effects(client: MlflowClient, run: Run, name: str, digest: str) -> None:
    """Copy to `run` the effects of the version of model `name` whose spec has `digest`.

    The effects remain valid, since a refresh preserves the meaning of every id.
    """
    for parent_version in list_latest_versions(
        client, name, 1, f"tags.`{DIGEST_KEY}` = '{digest}'"
    ):
        if effects := read_artifact(client, str(parent_version.run_id), EFFECTS_ARTIFACT):
            client.log_dict(run.info.run_id, effects, EFFECTS_ARTIFACT)


def _list_summary_metrics(results: Results) -> list[tuple[str, float, int]]:
    """Return `(name, value, step)` for the counts, durations and per-model values in `results`."""
    evaluation = results.evaluation
    metrics: dict[str, float] = {
        "crosses": len(evaluation.crosses),
        "features": len(evaluation.features),
    }
    metrics |= {
        f"seconds_{stage}": duration_seconds for stage, duration_seconds in results.seconds.items()
    }
    for model_name, model_result in [*evaluation.models.items(), ("mean", evaluation.mean)]:
        model_name = model_name.replace(":", ".")  # MLflow rejects a colon on Windows
        for metric_name, metric_value in model_result.to_dict().items():
            if isinstance(metric_value, float):
                metrics[f"{model_name}_{metric_name}"] = metric_value
            elif metric_name.endswith("_ci"):
                metric_prefix = f"{model_name}_{metric_name.removesuffix('_ci')}"
                metrics[f"{metric_prefix}_low"], metrics[f"{metric_prefix}_high"] = metric_value
    return [(metric_name, metric_value, 0) for metric_name, metric_value in metrics.items()]


def _get_or_create_run(
    client: MlflowClient,
    experiment_id: str,
    run_key: str,
    name: str,
    tags: dict[str, str],
    start_time: float | None = None,
) -> Run:
    matching_runs = client.search_runs(
        [experiment_id], f"tags.`{KEY_TAG}` = '{run_key}'", max_results=1
    )
    start_time_ms = int(start_time * 1000) if start_time else None
    return (
        matching_runs[0]
        if matching_runs
        else client.create_run(experiment_id, start_time_ms, tags | {KEY_TAG: run_key}, name)
    )


def _finish_run(
    client: MlflowClient,
    run: Run,
    parameters: dict[str, Any],
    metrics: Iterable[tuple[str, float, int]],
) -> None:
    # Each point has the run's start time as its timestamp, so a retry adds no duplicates.
    metric_entities = [
        Metric(name, value, run.info.start_time, step) for name, value, step in metrics
    ]
    parameter_entities = [
        Param(name, str(value)[:MAX_PARAMETER_CHARS]) for name, value in parameters.items()
    ]
    client.log_batch(run.info.run_id, metric_entities, parameter_entities)
    client.set_terminated(run.info.run_id)
