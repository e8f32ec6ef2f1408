"""Fit one model on one arm, and load the fit's outputs."""

import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np

from featurelab.errors import FeaturelabError
from featurelab.evaluation.results import CurvePoint, TrainingLog
from featurelab.models.devices import resolve_device
from featurelab.models.inputs import Model
from featurelab.models.learner import Setting
from featurelab.models.networks.network import Network
from featurelab.models.training import train_model
from featurelab.pipeline.arms import STALE_PREFIX, Arm

SCORED_SPLITS = ("valid", "promotion", "test")
TRAIN_TO_CURVE_ROW_RATIO = 3  # a sampled trial's training rows per learning-curve validation row


@dataclass(frozen=True)
class Fit:
    directory: Path

    def load_logits(self, split: str) -> np.ndarray:
        """Return the float32 logits of `split`, memory-mapped since they may exceed memory."""
        return np.memmap(self.directory / f"{split}.f32", "<f4", "r")

    def load_training_log(self) -> TrainingLog:
        return TrainingLog.load_json(self.directory / "fit.json")

    @property
    def step_count(self) -> int:
        return self.load_training_log().curve[-1].step

    def load_model(self, device: str) -> Model:
        """Load the model onto `device`. The fit must have run with `save_model`."""
        model = pickle.loads((self.directory / "model.pickle").read_bytes())
        return model.to(resolve_device(device)) if isinstance(model, Network) else model


def derive_seed(run_seed: int, purpose: str, index: int = 0) -> int:
    """Return a seed derived from `run_seed`, `purpose` and `index`.

    The seed is equal across arms, and differs between models so that their noise is independent.
    """
    return zlib.crc32(f"{run_seed} {purpose} {index}".encode()) >> 1


def fit_model(
    directory: Path,
    arm: Arm,
    model: str,
    setting: Setting,
    seed: int,
    device: str,
    save_model: bool,
    sample_size: int | None,
) -> None:
    """Fit `model` on `arm`, and write the learning curve and held-out logits to `directory`.

    The model is also written if `save_model` is set. With `sample_size`, the fit is a tuning trial,
    which trains on `sample_size` rows and scores only `sample_size` validation rows.
    """
    arm = arm.adapt_to_model(model)
    problem = arm.build_problem(
        sample_size,
        sample_size // TRAIN_TO_CURVE_ROW_RATIO if sample_size else arm.data.tuning_row_count,
    )
    fitted_model, learning_curve = train_model(model, problem, setting, seed, device)
    if (
        problem.valid.base is None
        and np.ptp(fitted_model.predict_logits(problem.valid.codes[:10_000])) == 0
    ):
        raise FeaturelabError(
            f"{model} gives every row the same score, so its fit failed; provide more rows or "
            "non-constant columns, or remove it from --models"
        )
    scored_splits = list(filter(arm.data.row_counts.get, SCORED_SPLITS))
    scored_splits += [STALE_PREFIX + split for split in scored_splits[1:] if arm.has_history]
    for split in ["valid"] if sample_size else scored_splits:
        logits = arm.load_examples(split, sample_size).compute_logits(fitted_model).astype("<f4")
        (directory / f"{split}.f32").write_bytes(logits.data)
    curve_points = [
        CurvePoint(step=checkpoint.step, metric=checkpoint.metric, loss=checkpoint.loss)
        for checkpoint in learning_curve
    ]
    TrainingLog(setting=str(setting) if setting else None, curve=curve_points).save_json(
        directory / "fit.json"
    )
    if save_model:
        cpu_model = fitted_model.cpu() if isinstance(fitted_model, Network) else fitted_model
        try:
            (directory / "model.pickle").write_bytes(cloudpickle.dumps(cpu_model))
        except (TypeError, pickle.PicklingError) as error:
            raise FeaturelabError(
                f"{model} cannot be pickled for MADEX to explain: {error}; set a different "
                "--source-model, or --detector screen"
            ) from error
