"""The learner for a custom model, which is fitted to pandas frames of raw values."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from featurelab.errors import FeaturelabError
from featurelab.models.column_names import sanitize_column_names
from featurelab.models.custom_code import compute_model_code_digest, load_factory
from featurelab.models.devices import resolve_device, use_seed
from featurelab.models.inputs import Checkpoint, Problem, evaluate_checkpoint
from featurelab.models.learner import Learner
from featurelab.objectives import Objective

PREDICTION_BATCH_ROWS = 500_000  # rows per prediction call


@contextmanager
def _wrap_model_errors(name: str, operation: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        model_frames = [
            stack_frame
            for stack_frame in traceback.extract_tb(error.__traceback__)
            if not _is_internal_file(stack_frame.filename)
        ]
        traceback_lines = traceback.format_list(model_frames) + traceback.format_exception_only(
            error
        )
        raise FeaturelabError(
            f"custom model {name} failed in {operation}:\n{''.join(traceback_lines).rstrip()}"
        ) from None


def _is_internal_file(filename: str) -> bool:
    return filename in (
        __file__,
        inspect.getfile(load_factory),
        inspect.getfile(contextmanager),
    ) or ("importlib" in filename)


@dataclass(frozen=True)
class CustomModel:
    name: str
    estimator: Any
    decode_frame: Callable[[np.ndarray], Any]
    objective: Objective
    column_names: list[str] | None = None  # sanitized names, if the input names failed

    def predict_logits(self, codes: np.ndarray) -> np.ndarray:
        batches = np.array_split(codes, 1 + len(codes) // PREDICTION_BATCH_ROWS)
        return np.concatenate(list(map(self._predict_batch, batches)))

    def _predict_batch(self, codes: np.ndarray) -> np.ndarray:
        X = self.decode_frame(codes)
        if self.column_names:
            X = X.set_axis(self.column_names, axis=1)
        objective, method_name = self.objective, self.objective.prediction_method
        with _wrap_model_errors(self.name, method_name):
            raw_predictions = getattr(self.estimator, method_name)(X)
            predicted_means = np.asarray(
                raw_predictions.detach().cpu()
                if hasattr(raw_predictions, "detach")
                else raw_predictions,
                float,
            )
        if predicted_means.shape not in ((len(X),), (len(X), 1), (len(X), 2)):
            raise FeaturelabError(
                f"custom model {self.name} returned shape {predicted_means.shape} for "
                f"{len(X)} rows; {method_name} must return one or two values per row"
            )
        predicted_means = predicted_means.reshape(len(X), -1)[:, -1]
        if len(
            invalid_means := predicted_means[~objective.compute_valid_mean_mask(predicted_means)]
        ):
            raise FeaturelabError(
                f"custom model {self.name} returned {invalid_means[0]} from {method_name}; "
                f"expected a {objective.mean_title}"
            )
        return objective.convert_predictions(predicted_means)


class CustomLearner(Learner):
    """A learner whose setting is the model's code digest, so a code change invalidates its fits."""

    def get_initial_setting(self, row_count: int) -> str:
        with _wrap_model_errors(self.name, "import"):
            return compute_model_code_digest(self.name)

    def validate_model(self, is_weighted: bool, objective: Objective) -> None:
        """Raise `FeaturelabError` if the model fails to import or lacks a required method.

        The model is not fitted. With `is_weighted`, its `fit` must accept `sample_weight`.
        """
        self.create_estimator(self.get_initial_setting(0), 0, is_weighted, objective)

    def create_estimator(
        self, setting: str, seed: int, is_weighted: bool, objective: Objective
    ) -> Any:
        """Return an unfitted estimator for `seed`, after validating its interface.

        Raise if the model's code digest differs from `setting`.
        """
        with _wrap_model_errors(self.name, "import"):
            factory, code_digest = load_factory(self.name)
        if code_digest != setting:
            raise FeaturelabError(
                f"code digest mismatch for custom model {self.name}: expected {setting}, got "
                f"{code_digest}; install the same code on every worker, and run again"
            )
        with _wrap_model_errors(self.name, "make(seed)"):
            model = factory(seed)
        for method_name in ("fit", objective.prediction_method):
            if not hasattr(model, method_name):
                raise FeaturelabError(
                    f"{self.name} returned a {type(model).__name__}, which has no {method_name} "
                    f"method; expected fit(X, y) and {objective.prediction_method}(X)"
                )
        if is_weighted and not _find_fit_keyword(model, "sample_weight"):
            raise FeaturelabError(
                f"with --weight, the fit method of {self.name} must take sample_weight"
            )
        return model

    def fit(
        self, problem: Problem, setting: str, seed: int, device: str
    ) -> tuple[CustomModel, list[Checkpoint]]:
        """Return the model fitted to `problem`, and its one-point learning curve.

        A failed fit is retried with sanitized column names, because the estimator's type does not
        indicate whether it wraps LightGBM or selects columns by their input names.
        """
        assert problem.decode_frame
        X, sanitized_names = problem.decode_frame(problem.train.codes[:]), None
        try:  # on a shallow copy, since the model may add or drop columns
            estimator = self._fit_frame(X.copy(deep=False), problem, setting, seed, device)
        except FeaturelabError as error:
            if (sanitized_names := sanitize_column_names(list(X))) == list(X):
                raise
            try:
                estimator = self._fit_frame(
                    X.set_axis(sanitized_names, axis=1), problem, setting, seed, device
                )
            except FeaturelabError as retry_error:
                raise FeaturelabError(
                    f"{error}\nWith column names sanitized for LightGBM, {retry_error}"
                ) from None
        model = CustomModel(
            self.name, estimator, problem.decode_frame, problem.train.objective, sanitized_names
        )
        return model, [evaluate_checkpoint(0, problem.valid, model)]

    def _fit_frame(self, X: Any, problem: Problem, setting: str, seed: int, device: str) -> Any:
        train_examples, is_weighted = problem.train, bool(np.ptp(problem.train.weights))
        with use_seed(seed, resolve_device(device)):
            model = self.create_estimator(setting, seed, is_weighted, train_examples.objective)
            fit_options: dict[str, Any] = {}
            if is_weighted:
                fit_options[str(_find_fit_keyword(model, "sample_weight"))] = np.array(
                    train_examples.weights
                )
            if type(model).__module__.startswith("catboost") and not model.get_param(
                "cat_features"
            ):
                fit_options["cat_features"] = list(X.select_dtypes("category"))
            label_type = np.promote_types(train_examples.objective.label_type, int)
            with _wrap_model_errors(self.name, "fit"):
                model.fit(X, train_examples.labels.astype(label_type), **fit_options)
        return model


def _find_fit_keyword(model: Any, name: str) -> str | None:
    """Return the keyword that passes the argument `name` to `model.fit`, or None if unsupported."""
    if isinstance(model, Pipeline):
        step_name, final_estimator = model.steps[-1]
        return (
            inner_name := _find_fit_keyword(final_estimator, name)
        ) and f"{step_name}__{inner_name}"
    fit_parameters = inspect.signature(model.fit).parameters.values()
    return (
        name
        if any(
            parameter.name == name or parameter.kind == parameter.VAR_KEYWORD
            for parameter in fit_parameters
        )
        else None
    )
