"""Score a champion's features as they are served, without relearning their effects.

A retrained model would invert reversed buckets, and assign new effects to old ids. A served model
cannot. Each version therefore records the effects that its outputs had when it was fitted, and a
logistic regression constrained to them is compared with an unconstrained one.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import optimize
from sklearn.isotonic import isotonic_regression

from featurelab.evaluation.gains import estimate_gain
from featurelab.io.storage import read_json, write_json
from featurelab.models.inputs import Column, Examples
from featurelab.models.logistic import Logistic, fit_logistic
from featurelab.pipeline.arms import Arm, read_regression
from featurelab.registry.champion import EFFECTS_ARTIFACT, Effects
from featurelab.spec.codes import FIRST
from featurelab.spec.cross_spec import CrossSpec

ALTERNATING_ROUNDS = 3  # alternating fits of the crosses' scales and the raw columns' weights


def compute_learned_effects(arm: Arm | None) -> Effects:
    """Return the centred logistic regression weight of each output code of `arm`, by cross name."""
    if arm is None or arm.spec is None:
        return {}
    model, cross_names = read_regression(arm), list(arm.spec.load_spec().sizes)
    weights_by_column = np.split(
        model.weights, np.cumsum([column.size for column in model.columns[:-1]])
    )
    return {
        cross_name: (cross_weights - cross_weights.mean()).round(4).tolist()
        for cross_name, cross_weights in zip(
            cross_names, weights_by_column[-len(cross_names) :], strict=True
        )
    }


def write_serving_shift(directory: Path, arm: Arm, champion_directory: Path) -> None:
    """Write to `directory` the per-row logit shift from constraining the effects of `arm`.

    The shift is written only if the constraint significantly lowers the AUC, and covers the
    training sample, the promotion rows and the test rows. The current effects of id features are
    also written, if `champion_directory` has no recorded effects.
    """
    dataset, spec = arm.data, CrossSpec.load(champion_directory)
    recorded_effects, current_effects = (
        read_json(champion_directory / EFFECTS_ARTIFACT),
        compute_learned_effects(arm),
    )
    served_effects = [
        _resolve_served_effects(
            recorded_effects.get(cross.name),
            current_effects[cross.name],
            cross.is_monotonic_increasing,
        )
        for cross in spec.crosses
    ]
    unconstrained_model, max_rows = read_regression(arm), dataset.sample_row_count
    constrained_model = _fit_constrained_model(
        unconstrained_model.columns[: -len(served_effects)],
        served_effects,
        arm.load_examples("train", max_rows),
    )

    valid_examples, valid_targets = (
        arm.load_examples("valid", max_rows),
        dataset.load_split("valid", max_rows, with_codes=False),
    )
    logit_pair = (
        [valid_examples.compute_logits(constrained_model)],
        [valid_examples.compute_logits(unconstrained_model)],
    )
    if estimate_gain(replace(valid_targets, days=None), [logit_pair]).low > 0:
        for split, row_limit in (("train", max_rows), ("promotion", None), ("test", None)):
            examples = arm.load_examples(split, row_limit)
            logit_shift = examples.compute_logits(constrained_model) - examples.compute_logits(
                unconstrained_model
            )
            (directory / f"{split}.f32").write_bytes(logit_shift.astype("<f4").data)
    id_effects = {
        cross.name: current_effects[cross.name]
        for cross in spec.crosses
        if not cross.is_monotonic_increasing
    }
    write_json(directory / EFFECTS_ARTIFACT, {} if recorded_effects else id_effects)


def _resolve_served_effects(
    recorded_effects: list[float] | None,
    current_effects: list[float],
    is_monotonic_increasing: bool,
) -> np.ndarray:
    """Return one cross's effects at serving time: `recorded_effects`, padded with zeros.

    Without `recorded_effects`, return `current_effects`, since the original effect of an id is
    unknown. If `is_monotonic_increasing`, `current_effects` are constrained to increase.
    """
    if recorded_effects:  # the ids that a refresh has added are neutral
        return np.r_[recorded_effects, np.zeros(len(current_effects))][: len(current_effects)]
    served_effects = np.array(current_effects)
    if is_monotonic_increasing:
        served_effects[FIRST:] = isotonic_regression(served_effects[FIRST:])
    return served_effects


@dataclass(frozen=True)
class _ConstrainedModel:
    raw_model: Logistic
    effects: list[np.ndarray]
    scales: np.ndarray

    def predict_logits(self, codes: np.ndarray) -> np.ndarray:
        raw_logits = self.raw_model.predict_logits(codes[:, : len(self.raw_model.columns)])
        return raw_logits + _gather_effects(self.effects, codes) @ self.scales


def _gather_effects(effects: list[np.ndarray], codes: np.ndarray) -> np.ndarray:
    """Return the entries of `effects` indexed by `codes`, with shape (rows, crosses).

    The crosses are the last columns of `codes`.
    """
    cross_codes = codes[:, -len(effects) :].T
    return np.column_stack(
        [
            cross_effects[column_codes]
            for cross_effects, column_codes in zip(effects, cross_codes, strict=True)
        ]
    )


def _fit_constrained_model(
    columns: list[Column], effects: list[np.ndarray], rows: Examples
) -> _ConstrainedModel:
    """Fit a model on `rows` with unconstrained weights for `columns`, and scaled `effects`.

    Each cross has one scale in [0, 1]. A scale may be below 1 because this run's columns or base
    score may already contain the information in that cross's `effects`.
    """
    codes = rows.codes[:]
    row_effects, raw_examples = (
        _gather_effects(effects, codes),
        replace(rows, codes=codes[:, : len(columns)]),
    )
    base_logits, scales = 0 if rows.base is None else rows.base, np.ones(len(effects))

    def compute_loss_and_gradient(
        scales: np.ndarray, raw_logits: np.ndarray
    ) -> tuple[float, np.ndarray]:
        logits = raw_logits + row_effects @ scales
        gradient = -rows.objective.compute_gradient(rows.labels, logits, rows.weights) @ row_effects
        return rows.weights @ rows.objective.compute_loss(rows.labels, logits), gradient

    model = fit_logistic(columns, replace(raw_examples, base=base_logits + row_effects @ scales))
    for _ in range(ALTERNATING_ROUNDS):
        scale_bounds = [(0, 1)] * len(scales)
        scales = optimize.minimize(
            compute_loss_and_gradient,
            scales,
            (raw_examples.compute_logits(model),),
            jac=True,
            bounds=scale_bounds,
        ).x
        model = fit_logistic(
            columns, replace(raw_examples, base=base_logits + row_effects @ scales)
        )
    return _ConstrainedModel(model, effects, scales)
