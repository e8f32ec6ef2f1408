"""The `crosses` flow."""

from collections.abc import Mapping
from typing import Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run

from featurelab.evaluation.tables import tabulate_gains
from featurelab.settings import PATH_SETTINGS, Settings

from .durability import require_persistent_store
from .parameters import declare_parameters, require_absolute_paths
from .tasks import open_task_runner


@flow(name="crosses")
@declare_parameters(Settings)
def crosses(**values: Any) -> Mapping[str, Any]:
    """Find feature crosses in a click log, measure their AUC gain, and log both to MLflow."""
    from featurelab.pipeline.run import run_stages  # lazy import: serving needs no torch

    require_absolute_paths(**{name: values.get(name) for name in PATH_SETTINGS})
    require_persistent_store()
    with (
        open_task_runner() as runner
    ):  # a retry of this flow run reuses the run directory, and resumes
        run_results = run_stages(Settings.build(**values), runner, run_id=flow_run.id)
    summary = f"{run_results.verdict} {run_results.promotion.reason}"
    feature_titles = (
        ", ".join(feature.title for feature in run_results.evaluation.features) or "none"
    )
    get_run_logger().info(
        "%s\nFeatures: %s\nSpec: %s", summary, feature_titles, run_results.promotion.address
    )
    create_table_artifact(tabulate_gains(run_results.evaluation), key="gains", description=summary)
    return run_results.to_dict()
