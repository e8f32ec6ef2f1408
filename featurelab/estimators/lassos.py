"""Sparse regressions with pairwise interactions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from featurelab.errors import FeaturelabError
from featurelab.estimators.base import TableEstimator
from featurelab.estimators.designs import Design, HierarchicalDesign, PairwiseDesign, PliableDesign
from featurelab.estimators.neural.table import EncodedTable
from featurelab.estimators.solver import PATH_TOLERANCE, PathSolver, select_penalty
from featurelab.explain.ranking import Ranking, rank_interactions

MAX_SCREENED_PAIRS = 1000
estimator_dataclass = dataclass(
    kw_only=True, eq=False, repr=False
)  # scikit-learn reads its __init__


@estimator_dataclass
class Lasso(TableEstimator):
    """The base class of the lassos. `fit` sets `penalty_` and `coef_`.

    `coef_` is keyed by tuples of one or two feature names. Coefficients are in the units of y, on
    the standardised features.
    """

    penalty: float | None = None  # None selects it by cross-validation
    cv: Any = 5  # a fold count, or any other value that scikit-learn accepts as `cv`
    categorical: Sequence[Any] | None = None
    seed: int = 0
    encoder_options: ClassVar = {"linear": True}

    def _create_design_factory(self, table: EncodedTable) -> Callable[[EncodedTable], Design]:
        """Return a function that builds the design for a subset of the rows of `table`."""
        raise NotImplementedError

    def fit_table(self, table: EncodedTable) -> Ranking:
        if (isinstance(self.cv, Integral) and int(self.cv) < 2) or (
            self.penalty is not None and self.penalty <= 0
        ):
            raise FeaturelabError(
                f"expected cv >= 2 and penalty > 0, got cv={self.cv} and penalty={self.penalty}"
            )
        build_design = self._create_design_factory(table)
        self.penalty_ = self.penalty or select_penalty(build_design, table, self.cv, self.seed)
        self.solution_ = PathSolver(build_design(table), table).solve_path(self.penalty_)
        effect_stds = {
            component: float(
                np.sqrt(
                    (self.solution_.design.build_columns(table.x, component) @ coefficients)
                    .var(0)
                    .mean()
                )
            )
            for component, coefficients in self.solution_.sum_by_component().items()
        }
        ranking = rank_interactions(
            {
                tuple(sorted(component)): effect_std
                for component, effect_std in effect_stds.items()
                if len(component) == 2
            }
        )
        ranking.main_effects = {
            component[0]: effect_std
            for component, effect_std in effect_stds.items()
            if len(component) == 1
        }
        return ranking

    @property
    def coef_(self) -> dict[tuple[Any, ...], np.ndarray]:
        return {
            tuple(self.encoder_.names[feature] for feature in component): self._target_scale
            * coefficients.squeeze()
            for component, coefficients in self.solution_.sum_by_component().items()
        }

    def _predict_encoded(self, x: np.ndarray) -> np.ndarray:
        return self.solution_.compute_outputs(x)


@estimator_dataclass
class AllPairsLasso(Lasso):
    """A lasso on all features and pairs. `interaction_penalty` scales the penalty of the pairs."""

    interaction_penalty: float = 1.0

    def _create_design_factory(self, table: EncodedTable) -> Callable[[EncodedTable], Design]:
        if not self.interaction_penalty > 0:
            raise FeaturelabError(
                f"interaction_penalty must be positive, got {self.interaction_penalty}"
            )
        return lambda subset: PairwiseDesign(subset.feature_by_column, self.interaction_penalty)


@estimator_dataclass
class HierarchicalLasso(Lasso):
    """The latent overlapping group lasso, which selects a pair only with both its main effects."""

    def _create_design_factory(self, table: EncodedTable) -> Callable[[EncodedTable], Design]:
        return lambda subset: HierarchicalDesign(subset.feature_by_column)


@estimator_dataclass
class ReluctantLasso(Lasso):
    """The reluctant interaction lasso (Yu, Bien and Tibshirani, 2019).

    It fits the main effects, screens pairs against the residuals, and refits with those pairs.
    """

    screened: int | None = None  # the number of pairs that pass screening; n / log n by default

    def _create_design_factory(self, table: EncodedTable) -> Callable[[EncodedTable], Design]:
        main_effect_penalty = select_penalty(
            lambda subset: Design(subset.feature_by_column), table, self.cv, self.seed
        )
        pair_count = self.screened or min(
            MAX_SCREENED_PAIRS, math.ceil(len(table) / math.log(len(table)))
        )

        def screen_pairs(subset: EncodedTable) -> Design:
            """Return a design of pairs screened on `subset` only, to avoid selection bias."""
            main_effect_path = PathSolver(Design(subset.feature_by_column), subset)
            main_effect_path.solve_path(main_effect_penalty, PATH_TOLERANCE)
            screened_pairs = PairwiseDesign(subset.feature_by_column).scan_pairs(
                subset.x, main_effect_path.residuals, 0, pair_count
            )
            return PairwiseDesign(subset.feature_by_column, allowed_pairs=list(screened_pairs))

        return screen_pairs


@estimator_dataclass
class PliableLasso(Lasso):
    """A lasso in which each nonzero coefficient may vary linearly with the `modifiers` columns."""

    modifiers: Sequence[Any] = ()
    alpha: float = 0.5

    def _create_design_factory(self, table: EncodedTable) -> Callable[[EncodedTable], Design]:
        feature_names = self.encoder_.names
        modifier_names = (
            [self.modifiers] if isinstance(self.modifiers, str | int) else self.modifiers
        )
        if not len(modifier_names) or not set(modifier_names) < set(feature_names):
            raise FeaturelabError(
                "modifiers must be a non-empty proper subset of the columns of X, "
                f"got {self.modifiers!r}"
            )
        if not 0 <= self.alpha < 1:
            raise FeaturelabError(f"alpha must be in [0, 1), got {self.alpha}")
        modifier_indices = sorted(set(map(feature_names.index, modifier_names)))
        return lambda subset: PliableDesign(subset.feature_by_column, modifier_indices, self.alpha)
