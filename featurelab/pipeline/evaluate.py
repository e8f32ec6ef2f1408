"""The stage that measures the gains on the test rows."""

from dataclasses import dataclass
from pathlib import Path

from featurelab.data.dataset import Dataset
from featurelab.data.field_storage import get_field_kind
from featurelab.data.leaks import compute_univariate_aucs
from featurelab.evaluation.descriptions import FeatureDescription, SearchDescription
from featurelab.evaluation.gains import estimate_seed_variance
from featurelab.evaluation.results import (
    EncodingDescription,
    Evaluation,
    HistoryDescription,
    IntervalDescription,
)
from featurelab.evaluation.slices import (
    Slices,
    estimate_slice_gains,
    slice_rows_by_day,
    slice_rows_by_value,
)
from featurelab.models.training import create_learner
from featurelab.pipeline.ablation import TopKAblation, fit_ablation
from featurelab.pipeline.context import Run
from featurelab.pipeline.descriptions import describe_features, describe_search
from featurelab.pipeline.detect import Rankings
from featurelab.pipeline.encode import EncodingResult
from featurelab.pipeline.evaluation_rows import load_evaluation_rows
from featurelab.pipeline.model_results import compute_mean_result, compute_model_result
from featurelab.pipeline.predictions import write_test_scores
from featurelab.pipeline.retrain import Fits, load_score_pairs
from featurelab.pipeline.select import SavedSelection
from featurelab.pipeline.tune import TunedArm
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.state.calendar import format_day

EVALUATION_FILE, SCORES_FILE = "evaluation.json", "predictions.parquet"


@dataclass(frozen=True)
class SavedEvaluation:
    directory: Path

    @property
    def evaluation(self) -> Evaluation:
        return Evaluation.load_json(self.directory / EVALUATION_FILE)

    @property
    def scores_path(self) -> Path:
        return self.directory / SCORES_FILE


def evaluate_gains(
    run: Run,
    baseline: TunedArm,
    crossed_arm: TunedArm | None,
    rankings: Rankings,
    selection: SavedSelection,
    encoding_result: EncodingResult,
    fits: Fits,
) -> SavedEvaluation:
    dataset = baseline.arm.data
    features = describe_features(encoding_result.spec, rankings)
    job = run.create_job(
        "evaluate",
        write_evaluation,
        SavedEvaluation,
        dataset=dataset,
        features=features,
        search=describe_search(dataset, selection),
        encoding_result=encoding_result,
        gain_by=run.settings.gain_by,
        fits=fits,
        ablation=fit_ablation(run, baseline, crossed_arm, features),
    )
    return run.execute_job_without_pool("evaluate", job)


def write_evaluation(
    directory: Path,
    dataset: Dataset,
    features: list[FeatureDescription],
    search: SearchDescription,
    encoding_result: EncodingResult,
    gain_by: list[str],
    fits: Fits,
    ablation: TopKAblation | None,
) -> None:
    spec = encoding_result.spec.load_spec()
    test_targets = load_evaluation_rows(dataset, "test", spec)
    mean_result = compute_mean_result(dataset, test_targets, fits, spec.history is not None)
    score_pairs = load_score_pairs(fits, mean_result.models, "test")
    is_random = any(create_learner(model).is_random for model in mean_result.models)
    day_slices = {} if test_targets.days is None else slice_rows_by_day(test_targets.days)
    Evaluation(
        mean=mean_result,
        has_base_score=dataset.has_base,
        gain_by_day=estimate_slice_gains(test_targets, score_pairs, day_slices),
        gain_by={
            column: estimate_slice_gains(
                test_targets, score_pairs, _slice_rows_by_column(dataset, column)
            )
            for column in gain_by
        },
        interval=IntervalDescription(
            unit=test_targets.cluster_unit,
            seeds=len(score_pairs[0][0]),
            scarce_unit=test_targets.undersampled_cluster_unit,
            covers_seeds=not is_random
            or estimate_seed_variance(test_targets, score_pairs) is not None,
        ),
        models={model: compute_model_result(dataset, test_targets, fits, model) for model in fits},
        features=features,
        history=_describe_history(spec),
        search=search,
        encoding=EncodingDescription(
            encoding=encoding_result.encoding,
            placement=encoding_result.placement,
            validation_aucs=encoding_result.validation_aucs,
        ),
        spec_digest=spec.digest,
        ablation=ablation.estimate_gains(test_targets) if ablation else None,
        rows=dataset.row_counts,
        dates={
            split: list(map(format_day, dataset.read_day_range(split)))
            for split in dataset.row_counts
            if dataset.has_days
        },
        column_aucs=compute_univariate_aucs(dataset),
        columns={field.column: get_field_kind(field) for field in dataset.features},
    ).save_json(directory / EVALUATION_FILE)
    write_test_scores(directory / SCORES_FILE, test_targets, fits)


def _slice_rows_by_column(dataset: Dataset, column: str) -> Slices:
    is_numeric = dict(zip(dataset.feature_names, dataset.is_numeric, strict=True)).get(
        column, False
    )
    return slice_rows_by_value(dataset.read_raw_rows("test", [column]).to_series(), is_numeric)


def _describe_history(spec: CrossSpec) -> HistoryDescription | None:
    if not (spec.history and spec.cutoff):
        return None
    calendar = spec.history.calendar
    return HistoryDescription(
        update_every=calendar.format_duration(1),
        lag_seconds=calendar.lag,
        cutoff=spec.cutoff.isoformat(),
        lineage=spec.lineage,
    )
