"""Run the pipeline's stages up to the promotion decision, without MLflow or the report.

The control arm is skipped, since the decision does not depend on it. The data anomaly checks are
also skipped; they can only block a promotion.
"""

import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from featurelab.io.storage import write_json
from featurelab.pipeline.arms import SavedSpec
from featurelab.pipeline.champion import ChampionEvaluation
from featurelab.pipeline.context import Run
from featurelab.pipeline.decide import decide_promotion
from featurelab.pipeline.detect import Rankings, detect_interactions
from featurelab.pipeline.encode import EncodingResult, encode_selection
from featurelab.pipeline.evaluate import evaluate_gains
from featurelab.pipeline.prepare import prepare_dataset
from featurelab.pipeline.select import SavedSelection, select_static_features
from featurelab.pipeline.serving_shift import compute_learned_effects
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import TunedArm, tune_learners
from featurelab.registry.champion import EFFECTS_ARTIFACT, Champion
from featurelab.settings import Settings

MODEL = "logistic"
DEFAULTS = {"label": "y", "models": MODEL, "detector": "screen", "seeds": 1, "device": "cpu"}


def create_run(table: pl.DataFrame, settings: dict[str, Any], directory: Path) -> Run:
    table.write_parquet(directory / "log.parquet")
    return Run(Settings.build(data=directory / "log.parquet", **DEFAULTS | settings), directory)


def search_spec(run: Run) -> tuple[TunedArm, Rankings, SavedSelection, EncodingResult]:
    dataset = prepare_dataset(run)
    arm = build_arms(run, dataset, {"baseline": None})["baseline"]
    rankings = detect_interactions(run, dataset, None)
    selection, baseline_arm = (
        select_static_features(run, arm, rankings),
        tune_learners(run, "baseline", arm),
    )
    return baseline_arm, rankings, selection, encode_selection(run, baseline_arm, selection)


def write_champion(directory: Path, encoded: EncodingResult) -> None:
    encoded.spec.load_spec().save(directory / "spec")
    write_json(directory / EFFECTS_ARTIFACT, compute_learned_effects(encoded.arm))


def fit_champion(
    table: pl.DataFrame, settings: dict[str, Any], directory: Path
) -> ChampionEvaluation:
    """Fit a champion in `directory`, and return it in the form that is loaded from the registry."""
    run = create_run(table, settings, directory)
    *_, encoding_result = search_spec(run)
    spec = run.execute_job(
        "encode", run.create_job("registered", write_champion, SavedSpec, encoded=encoding_result)
    )
    return ChampionEvaluation(
        Champion("benchmark", 1, "", spec.load_spec().digest, encoding_result.placement, False),
        spec,
    )


def simulate_promotion(
    table: pl.DataFrame, settings: dict[str, Any], champion: ChampionEvaluation | None
) -> dict[str, Any]:
    """Return the `promotion` entry of results.json for a run on `table`.

    The run's spec must not be empty.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = create_run(table, settings, Path(temporary_directory))
        baseline_arm, rankings, selection, encoding_result = search_spec(run)
        assert encoding_result.arm, f"the spec is empty with {settings}"
        crossed_arm = tune_learners(run, "crossed", encoding_result.arm, warm_start=baseline_arm)
        arms = {"baseline": baseline_arm, "crossed": crossed_arm}
        fit_results = {
            MODEL: {
                arm_name: [run.execute_job("retrain", arm.create_fit_job(run, MODEL, 0))]
                for arm_name, arm in arms.items()
            }
        }
        evaluation = evaluate_gains(
            run, baseline_arm, crossed_arm, rankings, selection, encoding_result, fit_results
        )
        return decide_promotion(
            run, baseline_arm, encoding_result, fit_results, champion, [], evaluation
        ).promotion.to_dict()
