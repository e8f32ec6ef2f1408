"""CrossFinder: the pipeline's search as a scikit-learn transformer."""

import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from featurelab.catalog import TEMPORAL_FAMILIES
from featurelab.errors import FeaturelabError
from featurelab.io.storage import read_json
from featurelab.models.custom_code import register_factory
from featurelab.pipeline.context import Run
from featurelab.pipeline.descriptions import describe_features
from featurelab.pipeline.detect import detect_interactions
from featurelab.pipeline.encode import encode_selection
from featurelab.pipeline.history import add_history_state
from featurelab.pipeline.leaks import validate_features
from featurelab.pipeline.prepare import prepare_dataset
from featurelab.pipeline.select import select_static_features
from featurelab.pipeline.source import fit_source_model
from featurelab.pipeline.transform import build_arms
from featurelab.pipeline.tune import tune_learners
from featurelab.settings import Settings
from featurelab.spec.frames import (
    append_columns,
    list_categorical_columns,
    list_column_names,
    to_polars,
)
from featurelab.spec.scalars import convert_to_text
from featurelab.spec.state.calendar import Dates


@dataclass(eq=False, repr=False)
class CrossFinder(TransformerMixin, BaseEstimator):
    """A transformer that selects crosses of a pandas or Polars frame and appends their codes.

    The parameters match the `featurelab run` settings by name; None selects the default. No network
    is trained unless `source_model`, `detector` or `recipe="paper"` requires one. With an
    `estimator`, features are selected by their gain over that model, and MADEX explains
    `estimator`. Transforming the training rows leaks no labels, so the transformer can precede a
    model in a Pipeline.

    After `fit`, `spec_` is the CrossSpec, `crosses_` describes each cross, and `interactions_` is
    MADEX's global ranking.
    """

    top_k: int | None = None
    _: KW_ONLY
    estimator: Any = None
    max_order: int | None = None
    encoding: str | None = None
    recipe: str | None = None
    source_model: str | None = None
    detector: str | None = None
    instances: int | None = None
    categorical: Sequence[str] | None = None
    numeric: Sequence[str] | None = None
    lists: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    drop: Sequence[str] | None = None
    positive: Sequence[str] | None = None
    never_cross: Sequence[str] | None = None
    require: Sequence[str] | None = None
    max_keys: int | None = None
    base_score: str | None = None
    group: str | None = None
    time: str | None = None
    split: str | None = None
    label_time: str | None = None
    time_format: str | None = None
    time_zone: str | None = None
    update_every: str | None = None
    allow_leaks: Sequence[str] | None = None
    allow_copies: bool | None = None
    device: str | None = None
    seed: int | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        column_names = list_column_names(X)
        frame = to_polars(X, column_names)
        columns_by_role = {}
        for role, role_values in (("label", y), ("weight", sample_weight)):
            if role == "label" or role_values is not None:
                name = "y" if role == "label" else "sample_weight"
                column = _to_text_series(name, role_values, len(frame))
                while name in column_names:
                    name += "_"
                columns_by_role[role], frame = name, frame.with_columns(column.alias(name))
        with (
            tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory,
            self._register_estimator() as model_name,
        ):
            run_directory = Path(temporary_directory)
            frame.write_parquet(run_directory / "X")
            settings = Settings.build(
                data=run_directory / "X", **columns_by_role, **self._build_settings(X, model_name)
            )
            self._search_features(Run(settings, run_directory))
        self.feature_names_in_, self.n_features_in_ = (
            np.array(column_names, object),
            len(column_names),
        )
        return self

    def _register_estimator(self) -> AbstractContextManager[str | None]:
        """Return a context manager that yields the model name of `estimator`.

        `estimator` is None, a model name, an instance, or a factory that takes a seed.
        """
        if self.estimator is None or isinstance(self.estimator, str):
            return nullcontext(self.estimator)
        is_instance = hasattr(self.estimator, "fit")
        return register_factory(
            partial(_clone_with_seed, self.estimator) if is_instance else self.estimator
        )

    def _search_features(self, run: Run) -> None:
        dataset = prepare_dataset(run, search_only=True)
        raw_arm = build_arms(run, dataset, {"baseline": None})["baseline"]
        rankings = detect_interactions(run, dataset, fit_source_model(run, raw_arm))
        selection = select_static_features(run, raw_arm, rankings)
        encoding_result = encode_selection(run, tune_learners(run, "baseline", raw_arm), selection)
        validate_features(raw_arm, encoding_result.arm, run.settings.allow_leaks)
        saved_spec = add_history_state(run, dataset, encoding_result.spec)
        features = describe_features(saved_spec, rankings)
        self.spec_, self.crosses_ = (
            saved_spec.load_spec(),
            [feature.model_dump() for feature in features],
        )
        self.interactions_ = read_json(rankings.interactions_path)

    def _build_settings(self, X: Any, model: str | None) -> dict[str, Any]:
        setting_values = self.get_params(deep=False)
        del setting_values["estimator"]
        parsed_settings = Settings.build(data="X", label="", **setting_values)
        assigned_columns = {
            *parsed_settings.numeric,
            *parsed_settings.lists,
            *parsed_settings.drop,
            *parsed_settings.role_columns,
        }
        declared_categoricals = [
            column_name
            for column_name in list_categorical_columns(X)
            if column_name not in assigned_columns
        ]
        source_model_name = (
            self.source_model or model or (None if self.recipe == "paper" else "lightgbm")
        )
        model_settings = {"models": model or "logistic", "source_model": source_model_name}
        if not (
            self.update_every or self.encoding in TEMPORAL_FAMILIES
        ):  # a Pipeline cannot refresh
            setting_values["update_every"] = "never"
        return (
            setting_values
            | model_settings
            | {"categorical": parsed_settings.categorical + declared_categoricals}
        )

    def transform(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        jump_tolerance: float = 1,
        skip_dates: Dates = (),
    ) -> Any:
        """Return `X` with the features appended.

        With `y`, history features are backfilled; otherwise they are read from the stored state.
        `jump_tolerance` and `skip_dates` are documented in `CrossSpec.transform`.
        """
        check_is_fitted(self)
        if y is None or self.spec_.history is None:
            return self.spec_.transform(X)
        labelled_frame = to_polars(X, list_column_names(X))
        labelled_frame = labelled_frame.with_columns(
            _to_text_series(self.spec_.source["label"], y, len(labelled_frame))
        )
        if sample_weight is not None and (weight_column := self.spec_.history.weight):
            labelled_frame = labelled_frame.with_columns(
                _to_text_series(weight_column, sample_weight, len(labelled_frame))
            )
        feature_frame = self.spec_.cross_columns(
            labelled_frame, jump_tolerance=jump_tolerance, skip_dates=skip_dates
        )
        return append_columns(X, feature_frame, self.spec_.digest)

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> Any:
        return self.fit(X, y, **options).transform(X, y, options.get("sample_weight"))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([*self.feature_names_in_, *self.spec_.sizes], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags


def _clone_with_seed(estimator: Any, seed: int) -> Any:
    estimator_copy = clone(estimator, safe=False)
    if hasattr(estimator_copy, "get_params"):
        unset_seed_parameters = [
            parameter_name
            for parameter_name, parameter_value in estimator_copy.get_params().items()
            if parameter_name.endswith("random_state") and parameter_value is None
        ]
        estimator_copy.set_params(**dict.fromkeys(unset_seed_parameters, seed))
    return estimator_copy


def _to_text_series(name: str, values: Any, row_count: int) -> pl.Series:
    value_array = np.asarray(values)
    if value_array.shape not in ((row_count,), (row_count, 1)):
        raise FeaturelabError(
            f"{name} has shape {value_array.shape}, expected ({row_count},); "
            "pass one value for each row of X"
        )
    return pl.Series(
        name, [convert_to_text(value) for value in value_array.ravel().tolist()], pl.String
    )
