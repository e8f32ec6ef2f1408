"""The stage that fits the selected features' tables, adds history, and chooses their placement."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from featurelab.catalog import ENCODINGS, HISTORY, NETWORKS
from featurelab.data.dataset import Dataset
from featurelab.data.history_log import create_calendar
from featurelab.errors import FeaturelabError
from featurelab.evaluation.gains import estimate_gain
from featurelab.features.family import create_family
from featurelab.features.spec_builder import fit_spec, subset_spec
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import Arm, SavedSpec, read_regression
from featurelab.pipeline.context import Run
from featurelab.pipeline.history import write_history_spec
from featurelab.pipeline.select import SavedSelection, SelectionRequest
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import TunedArm, compute_validation_aucs, create_trial_jobs
from featurelab.selection.family import SearchOptions
from featurelab.selection.records import ColumnIndices, FeatureDefinition
from featurelab.spec.titles import format_title


@dataclass(frozen=True)
class EncodingResult:
    encoding: str  # the family of all its features, "mixed", or "history" if it has any
    placement: str
    spec: SavedSpec
    arm: Arm | None  # None for an empty spec
    validation_aucs: dict[str, float] = field(default_factory=dict)  # by encoding


def encode_selection(run: Run, baseline: TunedArm, selection: SavedSelection) -> EncodingResult:
    """Fit the spec of `selection`, and return an `EncodingResult` with the best placement.

    Placements are compared by the validation AUC of the first network's tuner.
    """
    encoding_result = fit_selection(run, baseline.arm, selection, "Selected")
    network_names = [model for model in run.settings.models if model in NETWORKS]
    if not (encoding_result.arm and network_names and len(run.recipe.placements) > 1):
        return encoding_result
    tuner_name = create_learner(network_names[0]).tuner_name
    arms = [
        replace(encoding_result.arm, placement=placement) for placement in run.recipe.placements
    ]
    jobs = [
        create_trial_jobs(run, arm, tuner_name, baseline.settings[tuner_name])[0] for arm in arms
    ]
    # No margin is required, since the baseline has no placement that the arms should share.
    best_arm = arms[
        int(np.argmax(compute_validation_aucs(encoding_result.arm, run.execute_jobs("tune", jobs))))
    ]
    return replace(encoding_result, placement=best_arm.placement, arm=best_arm)


def fit_selection(run: Run, baseline: Arm, selection: SavedSelection, title: str) -> EncodingResult:
    """Fit the spec of `selection`, and log its features and preliminary gain under `title`.

    A spec cannot have both folds and history features. History features cannot learn a list
    column's effects from a log with few periods. A spec with folds is therefore used if
    `_has_higher_auc` prefers it, or if no history feature is selected.
    """
    features, request = selection.load().features, selection.request
    if request.options.has_history:
        fold_free = [
            feature for feature in features if not create_family(feature.family).needs_folds
        ]
        encoding_result = _fit_static_spec(run, baseline, request, fold_free, "")
        encoding_result = _add_history_features(run, baseline, request, encoding_result)
        if fold_free != features:
            static_result = _fit_static_spec(run, baseline, request, features, "-static")
            history_arm = encoding_result.arm if encoding_result.spec.has_history else None
            static_arm = (
                None if _list_missing_crosses(request, static_result) else static_result.arm
            )
            if static_arm and (not history_arm or _has_higher_auc(static_arm, history_arm)):
                validation_aucs = encoding_result.validation_aucs | static_result.validation_aucs
                encoding_result = replace(static_result, validation_aucs=validation_aucs)
    else:
        encoding_result = _fit_static_spec(run, baseline, request, features, "")
    if missing_crosses := _list_missing_crosses(request, encoding_result):
        cross_name = "*".join(
            baseline.data.feature_names[column_index] for column_index in missing_crosses[0]
        )
        raise FeaturelabError(
            f"the cross {cross_name} has no repeated key; remove it from --require"
        )
    if encoding_result.arm:
        spec, auc_gain = (
            encoding_result.spec.load_spec(),
            encoding_result.arm.regression_auc - baseline.regression_auc,
        )
        feature_titles = ", ".join(format_title(spec, feature) for feature in spec.crosses)
        logging.getLogger(__name__).info(
            f"{title}: {feature_titles}\nPreliminary gain: "
            f"{auc_gain:+.4f} AUC for a logistic regression, on the validation rows. These rows "
            "helped to choose the crosses, so expect less on the test rows."
        )
    return encoding_result


def _fit_static_spec(
    run: Run,
    baseline: Arm,
    request: SelectionRequest,
    features: list[FeatureDefinition],
    suffix: str,
) -> EncodingResult:
    family, *other_families = {feature.family for feature in features} or ENCODINGS[:1]
    encoding, placement = "mixed" if other_families else family, run.recipe.placements[0]
    arm_name = encoding + suffix
    job = run.create_job(
        f"encode-{arm_name}",
        write_static_spec,
        SavedSpec,
        dataset=baseline.data,
        features=features,
        max_keys=run.settings.max_keys,
        options=request.options,
    )
    if (spec := run.execute_job("encode", job)).is_empty:
        return EncodingResult(encoding, placement, spec, None)
    arm = replace(build_arms(run, baseline.data, {arm_name: spec})[arm_name], placement=placement)
    return EncodingResult(encoding, placement, spec, arm, {encoding: arm.regression_auc})


def write_static_spec(
    directory: Path,
    dataset: Dataset,
    features: list[FeatureDefinition],
    max_keys: int | None,
    options: SearchOptions,
) -> None:
    """Fit a spec of `features` on `dataset`, and write the spec to `directory`.

    A feature that is not required is dropped if it is unusable, or constant on the validation rows.
    """
    spec, by_name = fit_spec(dataset, features, max_keys)
    if spec.crosses:
        feature_outputs = spec.cross_columns(dataset.read_raw_sample("valid", spec.feature_columns))
        retained_names = []
        for cross in spec.crosses:
            feature, family = by_name[cross.name], create_family(cross.encoding, options)
            is_usable = family.is_usable(feature.columns, cross.key_count, dataset)
            if feature.is_required or (is_usable and feature_outputs[cross.name].n_unique() > 1):
                retained_names.append(cross.name)
        spec = subset_spec(spec, retained_names, dataset)
    SavedSpec(directory).save_spec(spec, by_name)


def _add_history_features(
    run: Run, baseline: Arm, request: SelectionRequest, static: EncodingResult
) -> EncodingResult:
    """Return `static` with history features added, or `static` unchanged.

    The selected history features are added if `_has_higher_auc` prefers them, or if `request` or
    the encoding setting forces them.
    """
    static_arm, settings = static.arm or baseline, run.settings
    missing_crosses = _list_missing_crosses(request, static)
    job = run.create_job(
        "select-history",
        write_history_spec,
        SavedSpec,
        arm=static_arm,
        request=replace(request, required=missing_crosses),
        calendar=create_calendar(baseline.data, settings),
        max_keys=settings.max_keys,
        update_every=settings.update_every,
    )
    if not (spec := run.execute_job("select", job)).has_history:
        return static
    arm = build_arms(run, baseline.data, {HISTORY: spec})[HISTORY]
    # The regression's gain does not predict that of another reference model.
    is_forced = missing_crosses or settings.encoding != "auto" or request.reference
    if not (is_forced or _has_higher_auc(arm, static_arm)):
        return static
    validation_aucs = static.validation_aucs | {HISTORY: arm.regression_auc}
    return EncodingResult(
        HISTORY, static.placement, spec, replace(arm, placement=static.placement), validation_aucs
    )


def _has_higher_auc(arm: Arm, other: Arm) -> bool:
    """Return whether `arm` has a higher validation AUC than `other`, by logistic regression.

    The difference must exceed one standard error, for independent rows. Selection has already
    tested each feature across days, and the few validation days would hide even a large gain.
    """
    other_logits, arm_logits = (
        scored_arm.load_examples("valid").compute_logits(read_regression(scored_arm))
        for scored_arm in (other, arm)
    )
    targets = replace(arm.data.load_split("valid", with_codes=False), days=None, groups=None)
    auc_gain = estimate_gain(targets, [([other_logits], [arm_logits])])
    return auc_gain.value > (auc_gain.high - auc_gain.value) / 2


def _list_missing_crosses(
    request: SelectionRequest, encoded: EncodingResult
) -> list[ColumnIndices]:
    """Return the crosses in `request.required` that are missing from `encoded.spec`."""
    fitted_column_sets = {feature.columns for feature in encoded.spec.load_features().values()}
    return [columns for columns in request.required if columns not in fitted_column_sets]
