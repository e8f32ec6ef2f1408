"""Lasso designs: the terms, their design-matrix columns, and the penalty."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from featurelab.explain.ranking import FieldIndices

MAX_SCAN_ELEMENTS = 4_000_000  # column pairs scored in one matrix product
MAX_SCAN_RESULTS = 300  # the maximum number of pairs that one scan returns
ProximalOperator = Callable[[np.ndarray, float], np.ndarray]  # (coefficients, threshold)


def _compute_group_norms(values: np.ndarray, group_offsets: np.ndarray) -> np.ndarray:
    """Return the Frobenius norm of each group of rows of `values`."""
    return np.sqrt(np.add.reduceat((values**2).sum(1), group_offsets))


def _soft_threshold_groups(
    values: np.ndarray, group_sizes: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return `values` after block soft-thresholding each group of rows."""
    norms = _compute_group_norms(values, np.cumsum(group_sizes) - group_sizes)
    return values * np.maximum(0, 1 - thresholds / (norms + 1e-300)).repeat(group_sizes)[:, None]


def _apply_soft_threshold(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.maximum(np.abs(values) - thresholds, 0)


class Design:
    """A group lasso on the main effects, and the base class of the other designs.

    A term is a penalised group of coefficients. Each component of a term is a product of features.
    """

    unpenalised_terms: tuple[FieldIndices, ...] = ()

    def __init__(self, feature_by_column: np.ndarray) -> None:
        self.column_offsets = np.searchsorted(
            feature_by_column, np.arange(feature_by_column[-1] + 2)
        )

    def list_components(self, term: FieldIndices) -> list[FieldIndices]:
        return [term]

    def get_penalty_weight(self, term: FieldIndices) -> float:
        return 1.0

    def count_columns(self, component: FieldIndices) -> int:
        return int(
            np.prod(
                [
                    self.column_offsets[feature + 1] - self.column_offsets[feature]
                    for feature in component
                ]
            )
        )

    def _count_term_columns(self, terms: Sequence[FieldIndices]) -> np.ndarray:
        return np.array(
            [sum(map(self.count_columns, self.list_components(term))) for term in terms]
        )

    def build_columns(self, x: np.ndarray, component: FieldIndices) -> np.ndarray:
        """Return the design-matrix columns of `component`, which has one or two features."""
        first_block, *other_blocks = (
            x[:, self.column_offsets[feature] : self.column_offsets[feature + 1]]
            for feature in component
        )
        return (
            (first_block[:, :, None] * other_blocks[0][:, None]).reshape(len(x), -1)
            if other_blocks
            else first_block
        )

    def build_proximal_operator(self, terms: Sequence[FieldIndices]) -> ProximalOperator:
        """Return the proximal operator of the penalty on `terms`."""
        term_column_counts = self._count_term_columns(terms)
        penalty_weights = np.array(list(map(self.get_penalty_weight, terms)))
        return lambda values, threshold: _soft_threshold_groups(
            values, term_column_counts, threshold * penalty_weights
        )

    def compute_kkt_scores(
        self, x: np.ndarray, residuals: np.ndarray, min_score: float
    ) -> dict[FieldIndices, float]:
        """Return each term's minimum penalty at which zero coefficients satisfy the KKT conditions.

        Terms with a score of at most `min_score` may be omitted.
        """
        gradient_norms = _compute_group_norms(x.T @ residuals, self.column_offsets[:-1])
        return {
            (int(feature),): gradient_norms[feature]
            for feature in np.flatnonzero(gradient_norms > min_score)
        }


class PairwiseDesign(Design):
    """A design with main effects and a term for each pair in `allowed_pairs` (default: all)."""

    def __init__(
        self,
        feature_by_column: np.ndarray,
        pair_penalty_factor: float = 1,
        allowed_pairs: Sequence[FieldIndices] | None = None,
    ) -> None:
        super().__init__(feature_by_column)
        self.pair_penalty_factor, self.allowed_pairs = pair_penalty_factor, allowed_pairs

    def get_penalty_weight(self, term: FieldIndices) -> float:
        return self.pair_penalty_factor if len(term) == 2 else 1.0

    def compute_kkt_scores(
        self, x: np.ndarray, residuals: np.ndarray, min_score: float
    ) -> dict[FieldIndices, float]:
        if self.allowed_pairs is None:
            pair_scores = self.scan_pairs(x, residuals, min_score, MAX_SCAN_RESULTS)
        else:
            gradient_norms = (
                np.linalg.norm(self.build_columns(x, pair).T @ residuals)
                for pair in self.allowed_pairs
            )
            pair_scores = {
                pair: float(gradient_norm / self.pair_penalty_factor)
                for pair, gradient_norm in zip(self.allowed_pairs, gradient_norms, strict=True)
            }
        return super().compute_kkt_scores(x, residuals, min_score) | pair_scores

    def _compute_main_effect_terms(self, x: np.ndarray, residuals: np.ndarray) -> np.ndarray | None:
        """Return each feature's main-effect contribution to the squared pair scores.

        Return None if the pair terms do not include main effects.
        """
        return None

    def scan_pairs(
        self, x: np.ndarray, residuals: np.ndarray, min_score: float, max_count: int
    ) -> dict[FieldIndices, float]:
        """Return the `max_count` highest pair scores above `min_score`.

        The scores are computed from xᵀ diag(`residuals`) x, without building the pairs' columns.
        """
        column_offsets, main_effect_terms = (
            self.column_offsets,
            self._compute_main_effect_terms(x, residuals),
        )
        feature_count, pair_scores = len(column_offsets) - 1, dict[FieldIndices, float]()
        chunk_size = max(
            1, min(feature_count // 8, MAX_SCAN_ELEMENTS * feature_count // x.shape[1] ** 2)
        )
        for chunk_start in range(0, feature_count, chunk_size):
            chunk_stop = min(chunk_start + chunk_size, feature_count)
            left_columns = x[:, column_offsets[chunk_start] : column_offsets[chunk_stop]]
            right_columns = x[:, column_offsets[chunk_start] :]
            squared_scores: Any = sum(
                ((left_columns * residual_column[:, None]).T @ right_columns) ** 2
                for residual_column in residuals.T.astype(x.dtype)
            )
            if x.shape[1] > feature_count:
                squared_scores = np.add.reduceat(
                    squared_scores,
                    column_offsets[chunk_start:chunk_stop] - column_offsets[chunk_start],
                    0,
                )
                squared_scores = np.add.reduceat(
                    squared_scores, column_offsets[chunk_start:-1] - column_offsets[chunk_start], 1
                )
            if main_effect_terms is not None:
                squared_scores += (
                    main_effect_terms[chunk_start:chunk_stop, None]
                    + main_effect_terms[chunk_start:]
                )
            squared_scores[np.tril_indices(chunk_stop - chunk_start)] = 0
            flat_indices = np.flatnonzero(
                squared_scores > (min_score * self.pair_penalty_factor) ** 2
            )
            flat_indices = flat_indices[
                np.argpartition(
                    -squared_scores.flat[flat_indices], min(max_count, len(flat_indices)) - 1
                )[:max_count]
            ]
            for row_index, column_index in zip(
                *np.unravel_index(flat_indices, squared_scores.shape), strict=True
            ):
                pair_scores[int(chunk_start + row_index), int(chunk_start + column_index)] = (
                    squared_scores[row_index, column_index] ** 0.5 / self.pair_penalty_factor
                )
        return dict(sorted(pair_scores.items(), key=lambda item: -item[1])[:max_count])


class HierarchicalDesign(PairwiseDesign):
    """The latent group lasso design (Lim and Hastie, 2015).

    The term of each pair includes a copy of both main effects.
    """

    def __init__(self, feature_by_column: np.ndarray) -> None:
        super().__init__(feature_by_column, 3**0.5)

    def list_components(self, term: FieldIndices) -> list[FieldIndices]:
        return [term[:1], term[1:], term] if len(term) == 2 else [term]

    def _compute_main_effect_terms(self, x: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        return (_compute_group_norms(x.T @ residuals, self.column_offsets[:-1]) ** 2).astype(
            x.dtype
        )


class PliableDesign(Design):
    """The pliable lasso (Tibshirani and Friedman, 2020).

    The penalty is alpha Σ|θ| + (1 − alpha) Σ_j (‖(β_j, θ_j)‖ + ‖θ_j‖).
    """

    def __init__(
        self, feature_by_column: np.ndarray, modifiers: Sequence[int], alpha: float
    ) -> None:
        super().__init__(feature_by_column)
        self.feature_by_column, self.modifiers, self.alpha = (
            feature_by_column,
            list(modifiers),
            alpha,
        )
        self.unpenalised_terms = tuple((modifier,) for modifier in modifiers)

    def list_components(self, term: FieldIndices) -> list[FieldIndices]:
        return (
            [term]
            if term in self.unpenalised_terms
            else [term, *((*term, modifier) for modifier in self.modifiers)]
        )

    def get_penalty_weight(self, term: FieldIndices) -> float:
        return 0.0 if term in self.unpenalised_terms else 1 - self.alpha

    def build_proximal_operator(self, terms: Sequence[FieldIndices]) -> ProximalOperator:
        shrink_terms = super().build_proximal_operator(terms)
        components = [component for term in terms for component in self.list_components(term)]
        is_theta = np.repeat(
            [len(component) == 2 for component in components],
            list(map(self.count_columns, components)),
        )
        term_column_counts = self._count_term_columns(terms)

        def apply_proximal_operator(values: np.ndarray, threshold: float) -> np.ndarray:
            theta_coefficients = _apply_soft_threshold(
                values * is_theta[:, None], np.array(threshold * self.alpha)
            )
            theta_coefficients = _soft_threshold_groups(
                theta_coefficients, term_column_counts, np.array(threshold * (1 - self.alpha))
            )
            return shrink_terms(np.where(is_theta[:, None], theta_coefficients, values), threshold)

        return apply_proximal_operator

    def compute_kkt_scores(
        self, x: np.ndarray, residuals: np.ndarray, min_score: float
    ) -> dict[FieldIndices, float]:
        modifier_columns, column_offsets = (
            x[:, np.isin(self.feature_by_column, self.modifiers)],
            self.column_offsets[:-1],
        )
        beta_norms = _compute_group_norms(x.T @ residuals, column_offsets)
        theta_gradients = x.T @ (modifier_columns[:, :, None] * residuals[:, None]).reshape(
            len(x), -1
        )
        lower_bound = np.zeros(len(column_offsets))
        upper_bound = (beta_norms + _compute_group_norms(theta_gradients, column_offsets)) / (
            1 - self.alpha
        )
        for _ in range(40):  # bisect
            midpoint = (lower_bound + upper_bound) / 2
            theta_norms = _compute_group_norms(
                _apply_soft_threshold(
                    theta_gradients, self.alpha * midpoint[self.feature_by_column, None]
                ),
                column_offsets,
            )
            group_threshold = (1 - self.alpha) * midpoint
            remains_zero = (
                np.hypot(beta_norms, np.maximum(theta_norms - group_threshold, 0))
                <= group_threshold
            )
            lower_bound = np.where(remains_zero, lower_bound, midpoint)
            upper_bound = np.where(remains_zero, midpoint, upper_bound)
        return {
            (feature_index,): upper_bound[feature_index]
            for feature_index in range(len(column_offsets))
            if feature_index not in self.modifiers
        }
