"""An active-set solver for the lasso path, and penalty selection by cross-validation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.linear_model import lasso_path
from sklearn.model_selection import check_cv

from featurelab.estimators.designs import Design, ProximalOperator
from featurelab.estimators.neural.table import EncodedTable
from featurelab.explain.ranking import FieldIndices
from featurelab.objectives.binary import BINARY

PENALTY_RATIO = 0.8  # the ratio of consecutive penalties
PENALTY_COUNT = 32
EARLY_STOPPING_STEPS = 3
MAX_ACTIVE_COLUMNS = 2000  # the path ends once more columns are active
PATH_TOLERANCE, FINAL_TOLERANCE = 1e-2, 1e-4  # KKT residuals, as fractions of the penalty
MIN_HESSIAN = 0.01


@dataclass(frozen=True)
class LassoSolution:
    design: Design
    terms: dict[FieldIndices, np.ndarray]  # coefficients of shape (columns, outputs)
    intercept: np.ndarray

    def sum_by_component(self) -> dict[FieldIndices, np.ndarray]:
        """Return the nonzero coefficients by component, with the latent copies summed."""
        coefficients_by_component: dict[FieldIndices, np.ndarray] = defaultdict(
            lambda: np.zeros(())
        )
        for term, term_coefficients in self.terms.items():
            components = self.design.list_components(term)
            coefficient_blocks = np.split(
                term_coefficients, np.cumsum(list(map(self.design.count_columns, components)))[:-1]
            )
            for component, block in zip(components, coefficient_blocks, strict=True):
                coefficients_by_component[component] = coefficients_by_component[component] + block
        return {
            component: coefficients_by_component[component]
            for component in sorted(coefficients_by_component, key=len)
            if coefficients_by_component[component].any()
        }

    def compute_outputs(self, x: np.ndarray) -> np.ndarray:
        intercepts = np.tile(self.intercept, (len(x), 1))
        return sum(
            (
                self.design.build_columns(x, component) @ coefficients
                for component, coefficients in self.sum_by_component().items()
            ),
            intercepts,
        )


def compute_mean_loss(table: EncodedTable, outputs: np.ndarray) -> float:
    if table.class_count > 2:
        return -log_softmax(outputs, 1)[np.arange(len(table)), table.y].mean()
    if table.class_count:
        return BINARY.compute_loss(table.y, outputs[:, 0]).mean()
    return ((outputs[:, 0] - table.y) ** 2).mean() / 2


class PathSolver:
    """A solver that minimises the penalised mean loss, and builds columns only for active terms."""

    def __init__(self, design: Design, table: EncodedTable) -> None:
        self.design, self.table = design, table
        self.targets = (
            np.eye(table.class_count)[table.y] if table.class_count > 2 else table.y[:, None]
        )
        self.solution = LassoSolution(design, {}, np.zeros(table.output_count))
        self._optimise_terms(list(design.unpenalised_terms), 1.0, FINAL_TOLERANCE)
        self._scores = design.compute_kkt_scores(table.x, self.residuals, 0)
        # The minimum penalty at which no penalised term is active.
        self.max_penalty = max(self._scores.values(), default=0) or 1.0

    @property
    def active_column_count(self) -> int:
        return sum(map(len, self.solution.terms.values()))

    def solve_at_penalty(self, penalty: float, tolerance: float) -> LassoSolution:
        """Return the solution at `penalty`, adding terms until the KKT conditions hold."""
        active_terms = list(self.solution.terms)
        while True:
            violating_terms = sorted(
                self._find_kkt_violators(penalty, active_terms),
                key=lambda term: -self._scores[term],
            )
            cumulative_widths = np.cumsum(
                [self.design.count_columns(term) for term in violating_terms]
            )
            active_terms += violating_terms[
                : 1 + np.searchsorted(cumulative_widths, MAX_ACTIVE_COLUMNS // 4)
            ]
            self._optimise_terms(active_terms, penalty, tolerance)
            # One scan checks this penalty, and proposes terms for the next.
            self._scores = self.design.compute_kkt_scores(
                self.table.x, self.residuals, PENALTY_RATIO * penalty
            )
            if not self._find_kkt_violators(penalty * (1 + tolerance), active_terms):
                return self.solution

    def solve_path(self, penalty: float, tolerance: float = FINAL_TOLERANCE) -> LassoSolution:
        """Return the solution at `penalty`, warm-started along the path from `max_penalty`."""
        for path_penalty in generate_penalties(self.max_penalty):
            if path_penalty > penalty * 1.001:
                self.solve_at_penalty(path_penalty, PATH_TOLERANCE)
        return self.solve_at_penalty(penalty, tolerance)

    def _find_kkt_violators(
        self, penalty: float, active_terms: list[FieldIndices]
    ) -> list[FieldIndices]:
        active_set = set(active_terms)
        return [
            term
            for term, kkt_score in self._scores.items()
            if kkt_score > penalty and term not in active_set
        ]

    def _optimise_terms(self, terms: list[FieldIndices], penalty: float, tolerance: float) -> None:
        """Fit `terms` by Newton steps, each of which is a penalised least-squares problem."""
        design, table, row_count = self.design, self.table, len(self.table)
        column_blocks = [
            np.hstack(
                [
                    design.build_columns(table.x, component)
                    for component in design.list_components(term)
                ]
            )
            for term in terms
        ]
        x = np.hstack([np.zeros((row_count, 0)), *column_blocks])
        zero_blocks = [np.zeros((block.shape[1], table.output_count)) for block in column_blocks]
        initial_blocks = map(self.solution.terms.get, terms, zero_blocks)
        coefficients = np.vstack([np.zeros((0, table.output_count)), *initial_blocks])
        intercept = self.solution.intercept
        is_ungrouped = (
            x.shape[1] == len(terms) and table.output_count == 1 and not design.unpenalised_terms
        )
        residuals, hessian = self._compute_derivatives(x @ coefficients + intercept)
        for _ in range(100 if table.class_count else 1):
            column_means = hessian @ x / hessian.sum()
            intercept_step = residuals.sum(0) / hessian.sum()
            sqrt_weights = np.sqrt(hessian / row_count)[:, None]
            weighted_x = sqrt_weights * (x - column_means)
            working_response = weighted_x @ coefficients + sqrt_weights * (
                residuals / hessian[:, None] - intercept_step
            )
            if not terms:
                new_coefficients = coefficients
            elif is_ungrouped:
                penalty_weights = np.array(list(map(design.get_penalty_weight, terms)))[:, None]
                new_coefficients = _solve_coordinate_descent(
                    weighted_x / penalty_weights.T,
                    working_response,
                    coefficients * penalty_weights,
                    penalty,
                    tolerance,
                )
                new_coefficients = new_coefficients / penalty_weights
            else:
                new_coefficients = _solve_fista(
                    weighted_x,
                    working_response,
                    coefficients,
                    design.build_proximal_operator(terms),
                    penalty,
                    tolerance,
                )
            coefficients, intercept = (
                new_coefficients,
                intercept + intercept_step - column_means @ (new_coefficients - coefficients),
            )
            previous_residuals = residuals
            residuals, hessian = self._compute_derivatives(x @ coefficients + intercept)
            if np.sqrt(np.mean((residuals - previous_residuals) ** 2)) < tolerance * penalty:
                break
        term_blocks = np.split(coefficients, np.cumsum([len(block) for block in zero_blocks])[:-1])
        active_terms = {
            term: block
            for term, block in zip(terms, term_blocks, strict=False)
            if block.any() or term in design.unpenalised_terms
        }
        self.solution, self.residuals = (
            LassoSolution(design, active_terms, intercept),
            residuals / row_count,
        )

    def _compute_derivatives(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's residuals at `outputs`, and an upper bound on its loss Hessian."""
        if not self.table.class_count:
            return self.targets - outputs, np.ones(len(outputs))
        if self.table.class_count > 2:
            probabilities = softmax(outputs, 1)
            residuals = self.targets - probabilities
            hessian = 2 * probabilities * (1 - probabilities)
        else:
            residuals, hessian = BINARY.compute_gradient_hessian(self.targets, outputs, np.ones(1))
        return residuals, hessian.max(1).clip(min=MIN_HESSIAN)


def _solve_coordinate_descent(
    x: np.ndarray, y: np.ndarray, initial_coefficients: np.ndarray, penalty: float, tolerance: float
) -> np.ndarray:
    solver_options = {
        "coef_init": initial_coefficients[:, 0].copy(),
        "tol": tolerance**2,
        "max_iter": 20_000,
    }
    return lasso_path(x, y[:, 0], alphas=[penalty / len(x)], **solver_options)[1]


def _solve_fista(
    x: np.ndarray,
    y: np.ndarray,
    initial_coefficients: np.ndarray,
    proximal_operator: ProximalOperator,
    penalty: float,
    tolerance: float,
) -> np.ndarray:
    """Return the coefficients of the penalised regression of `y` on `x`, by FISTA with restarts.

    `proximal_operator` defines a penalty that scikit-learn does not implement.
    """
    gram_matrix, target_products = x.T @ x, x.T @ y
    eigenvector = np.random.default_rng(0).normal(size=len(gram_matrix))
    for _ in range(30):
        eigenvector = gram_matrix @ eigenvector / (np.linalg.norm(eigenvector) + 1e-300)
    step_size = 1 / (1.1 * np.linalg.norm(eigenvector) + 1e-12)
    coefficients, extrapolated_coefficients, steps_since_restart = (
        initial_coefficients,
        initial_coefficients,
        0,
    )
    for _ in range(20_000):
        new_coefficients = proximal_operator(
            extrapolated_coefficients
            - step_size * (gram_matrix @ extrapolated_coefficients - target_products),
            step_size * penalty,
        )
        if (
            np.abs(new_coefficients - extrapolated_coefficients).max()
            < step_size * tolerance * penalty / 2
        ):
            break
        steps_since_restart = (
            0
            if np.vdot(
                extrapolated_coefficients - new_coefficients, new_coefficients - coefficients
            )
            > 0
            else steps_since_restart + 1
        )
        coefficients, extrapolated_coefficients = (
            new_coefficients,
            new_coefficients
            + steps_since_restart / (steps_since_restart + 3) * (new_coefficients - coefficients),
        )
    return new_coefficients


def generate_penalties(max_penalty: float) -> Iterator[float]:
    return (max_penalty * PENALTY_RATIO**path_index for path_index in range(PENALTY_COUNT))


def select_penalty(
    build_design: Callable[[EncodedTable], Design], table: EncodedTable, cv: Any, seed: int
) -> float:
    """Return the penalty with the lowest loss on `table`, cross-validated by `cv`.

    All folds advance along the path together, and stop after EARLY_STOPPING_STEPS penalties without
    improvement.
    """
    folds = [
        (table.select_rows(train_indices), table.select_rows(valid_indices))
        for train_indices, valid_indices in _split_folds(table, cv, seed)
    ]
    solver_pairs = [
        (PathSolver(build_design(train_table), train_table), validation_table)
        for train_table, validation_table in folds
    ]
    loss_by_penalty: dict[float, float] = {}
    for penalty in generate_penalties(max(solver.max_penalty for solver, _ in solver_pairs)):
        loss_by_penalty[penalty] = sum(
            compute_mean_loss(
                validation_table,
                solver.solve_at_penalty(penalty, PATH_TOLERANCE).compute_outputs(
                    validation_table.x
                ),
            )
            for solver, validation_table in solver_pairs
        )
        best_penalty = min(loss_by_penalty, key=loss_by_penalty.__getitem__)
        if (
            penalty <= best_penalty * PENALTY_RATIO**EARLY_STOPPING_STEPS * 1.001
            or solver_pairs[0][0].active_column_count > MAX_ACTIVE_COLUMNS
        ):
            break
    return best_penalty


def _split_folds(
    table: EncodedTable, cv: Any, seed: int
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Return each fold's training and validation rows of `table`, as indices or boolean masks.

    An integer `cv` stratifies by class.
    """
    if not isinstance(cv, int | np.integer):
        return check_cv(cv).split(table.x, table.y)
    permutation = np.random.default_rng(seed).permutation(len(table))
    if table.class_count:
        permutation = permutation[np.argsort(table.y[permutation], kind="stable")]
    fold_by_row = np.empty(len(table), int)
    fold_by_row[permutation] = np.arange(len(table)) % cv
    return [(fold_by_row != fold_index, fold_by_row == fold_index) for fold_index in range(cv)]
