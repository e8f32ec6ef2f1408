"""The stage that compares a new spec with the baseline, and with the champion as served."""

from dataclasses import dataclass
from pathlib import Path

from featurelab.data.dataset import Dataset
from featurelab.evaluation.promotion import PromotionEvidence, apply_promotion_rules
from featurelab.evaluation.results import MeanResult, Promotion
from featurelab.io.storage import read_json, write_json
from featurelab.pipeline.arms import SavedSpec
from featurelab.pipeline.champion import ChampionEvaluation, apply_champion
from featurelab.pipeline.comparisons import HELD_OUT_SPLITS, Comparisons, FittedArm, PromotionArms
from featurelab.pipeline.context import Run
from featurelab.pipeline.encode import EncodingResult
from featurelab.pipeline.evaluate import SavedEvaluation
from featurelab.pipeline.evaluation_rows import load_evaluation_rows
from featurelab.pipeline.retrain import Fits
from featurelab.pipeline.transform import STALE_DAYS
from featurelab.pipeline.tune import TunedArm, tune_learners
from featurelab.registry.champion import EFFECTS_ARTIFACT, Effects

DECISION_FILE = "decision.json"


@dataclass(frozen=True)
class Decision:
    directory: Path

    @property
    def promotion(self) -> Promotion:
        return Promotion.load_json(self.directory / DECISION_FILE)

    @property
    def champion_effects(self) -> Effects:
        """The effects to store for a champion that has no effects artifact."""
        return read_json(self.directory / EFFECTS_ARTIFACT)


def decide_promotion(
    run: Run,
    baseline: TunedArm,
    encoding_result: EncodingResult,
    fits: Fits,
    champion: ChampionEvaluation | None,
    anomalies: list[str],
    saved_evaluation: SavedEvaluation,
) -> Decision:
    model_name, dataset = run.settings.resolved_promotion_model, baseline.arm.data
    baseline_arm = FittedArm(baseline.arm, fits[model_name]["baseline"])
    crossed_arm = FittedArm(encoding_result.arm or baseline.arm, fits[model_name]["crossed"])
    champion_arm = None
    champion = champion and apply_champion(run, dataset, encoding_result, champion)
    if champion and not champion.error_message:
        champion_arm = crossed_arm if champion.is_identical else baseline_arm
        if champion.arm and not champion.is_identical:
            tuned_champion = tune_learners(run, "champion", champion.arm, baseline, [model_name])
            jobs = [
                tuned_champion.create_fit_job(run, model_name, seed)
                for seed in range(len(baseline_arm.fits))
            ]
            champion_arm = FittedArm(champion.arm, run.execute_jobs("decide", jobs))
        if champion.is_stale:  # the shift cancels the effects that retraining has relearned
            champion_arm = FittedArm(champion_arm.arm, champion_arm.fits, champion.serving_shift)
    job = run.create_job(
        "decide",
        write_decision,
        Decision,
        dataset=dataset,
        spec=encoding_result.spec,
        model=model_name,
        arms=PromotionArms(baseline_arm, crossed_arm, champion_arm),
        fits=fits,
        champion=champion,
        anomalies=anomalies,
        may_go_stale=encoding_result.spec.has_history and not run.settings.update_every,
        test_mean=saved_evaluation.evaluation.mean,
    )
    return run.execute_job_without_pool("decide", job)


def write_decision(
    directory: Path,
    dataset: Dataset,
    spec: SavedSpec,
    model: str,
    arms: PromotionArms,
    fits: Fits,
    champion: ChampionEvaluation | None,
    anomalies: list[str],
    may_go_stale: bool,
    test_mean: MeanResult,
) -> None:
    """Write the promotion decision for `spec`, and the effects of `champion`, to `directory`."""
    cross_spec = spec.load_spec()
    targets_by_split = {
        split_name: load_evaluation_rows(dataset, split_name, cross_spec)
        for split_name in HELD_OUT_SPLITS
    }
    gains = Comparisons(dataset, targets_by_split, model, fits).estimate_gains(
        arms, test_mean, may_go_stale
    )
    evidence = PromotionEvidence(
        model=model,
        gains=gains,
        test_mean=test_mean,
        champion=champion.get_status() if champion else None,
        anomalies=anomalies,
        is_spec_empty=spec.is_empty,
        row_count=len(targets_by_split["promotion"]),
        informative_row_count=targets_by_split["promotion"].count_informative_rows(),
        stale_days=STALE_DAYS,
    )
    is_promoted, decision_reason = apply_promotion_rules(evidence)
    Promotion(
        is_promoted=is_promoted,
        reason=decision_reason,
        model=model,
        anomalies=anomalies,
        gains=gains,
        champion=champion.champion.model_uri if champion else None,
        changes=champion.tabulate_changes(spec) if champion else [],
    ).save_json(directory / DECISION_FILE)
    effects: Effects = {}
    if champion and champion.serving_shift and not anomalies:
        effects = read_json(champion.serving_shift.directory / EFFECTS_ARTIFACT)
    write_json(directory / EFFECTS_ARTIFACT, effects)
