"""Fetch the champion from the registry, and apply it to a run's rows."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from featurelab.data.dataset import Dataset
from featurelab.errors import FeaturelabError
from featurelab.evaluation.promotion import ChampionStatus
from featurelab.io.storage import read_json, write_json
from featurelab.pipeline.arms import Arm, SavedSpec
from featurelab.pipeline.context import Run
from featurelab.pipeline.encode import EncodingResult
from featurelab.pipeline.fits import Fit
from featurelab.pipeline.serving_shift import compute_learned_effects, write_serving_shift
from featurelab.pipeline.transform import build_arms
from featurelab.registry.champion import EFFECTS_ARTIFACT, Champion, Effects
from featurelab.registry.client import download_spec, open_store, read_artifact
from featurelab.spec.codes import UNSEEN
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.diff import diff_specs
from featurelab.spec.titles import format_title


@dataclass(frozen=True)
class ChampionEvaluation:
    """The champion, and the intermediate results of its evaluation in this run."""

    champion: Champion
    spec: SavedSpec | None = None  # its directory also contains the recorded effects
    error_message: str = ""  # why it cannot be applied to this run's rows
    is_identical: bool = False  # to this run's spec
    arm: Arm | None = None
    serving_shift: Fit | None = None  # the output of `write_serving_shift`

    @property
    def is_stale(self) -> bool:
        return (
            self.serving_shift is not None
            and (self.serving_shift.directory / "promotion.f32").exists()
        )

    def get_status(self) -> ChampionStatus:
        return ChampionStatus(
            self.champion.version,
            self.error_message,
            self.is_identical,
            self.is_stale,
            self.champion.is_pinned,
        )

    def tabulate_changes(self, new_spec: SavedSpec) -> list[dict[str, str]]:
        """Return the diff from the champion's spec to `new_spec` as table rows.

        The rows include the drift in the champion's fractions of unseen keys.
        """
        if self.spec is None:
            return []
        spec, drift_by_title = self.spec.load_spec(), {}
        if self.arm:
            valid_codes = pl.scan_parquet(
                [directory / "valid.parquet" for directory in self.arm.feature_directories],
                glob=False,
            )
            current_fractions = (
                valid_codes.select((pl.all() == UNSEEN).mean()).collect().row(0, named=True)
            )
            fitted_fractions = spec.unseen_shares["crosses"]
            drift_by_title = {
                format_title(
                    spec, cross
                ): f"{fitted_fractions[cross.name]:.1%} → {current_fractions[cross.name]:.1%}"
                for cross in spec.crosses
            }
        spec_changes = diff_specs(spec, new_spec.load_spec())
        return [
            row | {"champion's drift": drift_by_title.get(row["cross"], "")} for row in spec_changes
        ]


def fetch_champion(run: Run, dataset: Dataset, champion: Champion) -> ChampionEvaluation:
    """Download the spec of `champion`, and return a `ChampionEvaluation`.

    `error_message` is set if the spec cannot be loaded, or if `dataset` lacks one of its input
    columns. The download runs in this process, since a worker may have no access to MLflow.
    """
    with open_store() as client:
        if read_artifact(client, champion.run_id, "spec/spec.json") is None:
            error_message = (
                f"spec/spec.json of run {champion.run_id} is not in MLflow's artifact store"
            )
            return ChampionEvaluation(champion, error_message=error_message)
        recorded_effects = read_artifact(client, champion.run_id, EFFECTS_ARTIFACT) or {}
    job = run.create_job(
        "registered",
        copy_spec,
        SavedSpec,
        model_uri=champion.model_uri,
        digest=champion.digest,
        effects=recorded_effects,
    )
    job()
    try:
        spec = CrossSpec.load(job.directory)
    except FeaturelabError as error:  # it is corrupt, or of a later format
        return ChampionEvaluation(champion, error_message=str(error))
    available_columns = set(dataset.raw_columns) - set(dataset.excluded_columns)
    missing_columns = [column for column in spec.feature_columns if column not in available_columns]
    if spec.history and not dataset.has_time_column and spec.history.time not in missing_columns:
        missing_columns.append(spec.history.time)
    error_message = (
        f"it reads {missing_columns}, which this run lacks or excludes" if missing_columns else ""
    )
    return ChampionEvaluation(champion, SavedSpec(job.directory), error_message)


def copy_spec(directory: Path, model_uri: str, digest: str, effects: Effects) -> None:
    """Download the spec at `model_uri` into `directory`, and write `effects` to `directory`.

    `digest` is used only in the job's fingerprint, since `model_uri` may identify a different spec
    in another registry.
    """
    with download_spec(model_uri) as spec_directory:
        shutil.copytree(spec_directory, directory / "spec")
    write_json(directory / EFFECTS_ARTIFACT, effects)


def apply_champion(
    run: Run, dataset: Dataset, encoding_result: EncodingResult, evaluation: ChampionEvaluation
) -> ChampionEvaluation:
    """Return `evaluation` with `arm` and `serving_shift` set, if its spec applies to `dataset`."""
    spec = evaluation.spec
    if spec is None or evaluation.error_message or spec.is_empty:
        return evaluation
    is_identical = spec.load_spec().lineage == encoding_result.spec.load_spec().lineage
    if is_identical and encoding_result.arm:
        arm = encoding_result.arm
    else:
        try:
            arm = build_arms(run, dataset, {"champion": spec})["champion"]
        except FeaturelabError as error:
            return replace(evaluation, error_message=str(error))
        arm = replace(arm, placement=evaluation.champion.placement)
    evaluation = replace(evaluation, is_identical=is_identical, arm=arm)
    if read_json(spec.directory / EFFECTS_ARTIFACT) == compute_learned_effects(
        arm
    ):  # it was fitted on these rows
        return evaluation
    job = run.create_job(
        "champion", write_serving_shift, Fit, arm=arm, champion_directory=spec.directory
    )
    return replace(evaluation, serving_shift=run.execute_job("decide", job))
