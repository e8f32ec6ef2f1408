"""Logistic regression on one-hot codes, with a separate L2 penalty per column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController
from torch import Tensor

from featurelab.models.backfit import Backfit, BackfitRows, ListTerm, Term
from featurelab.models.inputs import (
    Checkpoint,
    Column,
    Examples,
    Model,
    Problem,
    build_smooth_basis,
    evaluate_checkpoint,
    split_row_blocks,
)
from featurelab.models.learner import Learner

MAX_STEP_REPEATS = 5
MAX_DESCENT_STEPS, MAX_SOLVER_STEPS = 8, 40
MAX_DESCENT_STEP_SIZE = 1.1  # in log variance
MIN_GRADIENT = 0.7  # of the summed loss; a smaller one is dominated by noise
MAX_CACHE_BYTES = 500_000_000
VARIANCE_RANGE = (1e-4, 30)
_THREAD_POOLS = ThreadpoolController()


@dataclass(frozen=True)
class Logistic:
    columns: list[Column]  # with the prior variances used in the fit
    weights: np.ndarray  # per code, concatenated by column; the bias is split among the columns

    def predict_logits(self, codes: np.ndarray) -> np.ndarray:
        return (self.weights[codes + _compute_column_offsets(self.columns)] * (codes >= 0)).sum(1)


def _compute_column_offsets(columns: list[Column]) -> np.ndarray:
    return np.cumsum([0] + [column.size for column in columns[:-1]])


def _build_shared_basis(column: Column) -> sparse.csr_array:
    """Return the (codes, weights) basis matrix of the weights shared by the codes of `column`.

    The basis is smooth for a binned column, and pools the elements for a list column.
    """
    if column.bags is None:
        return sparse.csr_array(build_smooth_basis(column))
    element_codes, pooling_weights = column.bags.padded_elements
    nonzero_indices = np.nonzero(pooling_weights[:, :, 0])
    coordinates, matrix_shape = (
        (nonzero_indices[0], element_codes[nonzero_indices]),
        (column.size, column.bags.vocabulary_size),
    )
    pooling_matrices = [
        sparse.csr_array((weight_values, coordinates), matrix_shape)
        for weight_values in pooling_weights[nonzero_indices].T
    ]
    return sparse.hstack(pooling_matrices, format="csr")


class _Regression:
    """An L-BFGS solver. The parameters are code weights, then basis weights, then the bias."""

    def __init__(self, columns: list[Column], examples: Examples) -> None:
        self.columns, self.examples, self.objective = columns, examples, examples.objective
        column_sizes = [column.size for column in columns]
        self.size = sum(column_sizes)
        self.cached_design = (
            self._encode_one_hot(examples.codes[:])
            if len(split_row_blocks(examples.codes)) == 1
            else None
        )
        # Codes absent from the rows keep a zero weight. In a long log's sample, the majority are.
        has_weight = np.concatenate(
            [np.arange(column.size) < column.weighted_code_count for column in columns]
        )
        active_codes = np.flatnonzero(
            has_weight * sum(design_block.sum(0) for design_block, _, _, _ in self._iter_blocks())
        )
        code_basis = sparse.eye_array(self.size, format="csc")[:, active_codes]
        shared_basis = sparse.block_diag(column_bases := list(map(_build_shared_basis, columns)))
        bias_basis = np.full((self.size, 1), 1 / len(columns))
        self.expansion_matrix = sparse.hstack([code_basis, shared_basis, bias_basis], format="csr")
        column_count = len(columns)
        self.variance_indices = np.r_[
            np.arange(column_count).repeat(column_sizes)[active_codes],
            np.arange(column_count, 2 * column_count).repeat(
                [basis.shape[1] for basis in column_bases]
            ),
            2 * column_count,
        ]
        self.parameters = np.zeros(len(self.variance_indices))
        if examples.base is None:
            self.parameters[-1] = self.objective.fit_intercept(examples.labels, examples.weights)

    def _encode_one_hot(self, codes: np.ndarray) -> sparse.csr_array:
        column_indices = (codes + _compute_column_offsets(self.columns)).ravel()
        row_offsets = np.arange(len(codes) + 1) * len(self.columns)
        return sparse.csr_array(
            (np.ones(len(column_indices)), column_indices, row_offsets), (len(codes), self.size)
        )

    def _iter_blocks(
        self, other_examples: Examples | None = None
    ) -> Iterator[tuple[sparse.csr_array, np.ndarray, np.ndarray, Any]]:
        """Yield `(design, labels, weights, base_logits)` for each block of rows.

        The rows are `other_examples` if given, and otherwise the training rows.
        """
        examples, cached_design = (
            (self.examples, self.cached_design)
            if other_examples is None
            else (other_examples, None)
        )
        for row_slice in split_row_blocks(examples.codes):
            design_matrix = (
                self._encode_one_hot(examples.codes[row_slice])
                if cached_design is None
                else cached_design
            )
            base_logits = 0 if examples.base is None else examples.base[row_slice]
            yield (
                design_matrix,
                examples.labels[row_slice],
                examples.weights[row_slice],
                base_logits,
            )

    def _iter_row_hessians(self) -> Iterator[tuple[sparse.csr_array, np.ndarray]]:
        """Yield each block's one-hot design matrix and the per-row Hessian of the loss."""
        code_weights = self.expansion_matrix @ self.parameters
        for design_matrix, labels, weights, base_logits in self._iter_blocks():
            scores = design_matrix @ code_weights + base_logits
            yield design_matrix, self.objective.compute_gradient_hessian(labels, scores, weights)[1]

    def _compute_hessian_diagonal(self) -> np.ndarray:
        code_hessians = np.zeros(self.size)
        for design_matrix, row_hessians in self._iter_row_hessians():
            code_hessians += design_matrix.T @ row_hessians
        hessian_diagonal = code_hessians @ self.expansion_matrix.power(2)
        hessian_diagonal[-1] = code_hessians.sum() / len(self.columns)
        return hessian_diagonal

    def _get_group_variances(self) -> np.ndarray:
        code_variances = [column.variance for column in self.columns]
        return np.array(
            [*code_variances, *(column.smooth_variance for column in self.columns), 1e6]
        )

    def _get_parameter_variances(self) -> np.ndarray:
        return self._get_group_variances()[self.variance_indices]

    def fit(self) -> Logistic:
        prior_variances = self._get_parameter_variances()
        # Diagonal preconditioning gives frequent and rare codes the same scale in L-BFGS.
        parameter_scales = (self._compute_hessian_diagonal() + 1 / prior_variances) ** -0.5

        def compute_loss_and_gradient(scaled_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = parameter_scales * scaled_parameters
            penalty_gradient, code_weights = (
                parameters / prior_variances,
                self.expansion_matrix @ parameters,
            )
            loss, code_gradient = penalty_gradient @ parameters / 2, np.zeros(self.size)
            for design_matrix, labels, weights, base_logits in self._iter_blocks():
                logits = design_matrix @ code_weights + base_logits
                loss += weights @ self.objective.compute_loss(labels, logits)
                code_gradient -= design_matrix.T @ self.objective.compute_gradient(
                    labels, logits, weights
                )
            return loss, parameter_scales * (
                code_gradient @ self.expansion_matrix + penalty_gradient
            )

        with _THREAD_POOLS.limit(
            limits=1, user_api="blas"
        ):  # NumPy's and SciPy's thread pools contend
            optimizer_result = optimize.minimize(
                compute_loss_and_gradient,
                self.parameters / parameter_scales,
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": 100, "ftol": 2e-6},
            )
        self.parameters = parameter_scales * optimizer_result.x
        return Logistic(self.columns, self.expansion_matrix @ self.parameters)

    def estimate_variances(self) -> list[Column]:
        """Return the columns with variances from MacKay's (1992) evidence update.

        Each variance is the sum of squared weights divided by the effective parameter count.
        """
        precision_ratios = self._compute_hessian_diagonal() * self._get_parameter_variances()
        effective_counts = np.bincount(
            self.variance_indices, precision_ratios / (1 + precision_ratios)
        )
        return self._replace_variances(
            np.bincount(self.variance_indices, self.parameters**2) / (effective_counts + 1e-12)
        )

    def compute_variance_gradient(self, validation: Examples) -> np.ndarray:
        """Return the negative gradient of the `validation` loss with respect to each log variance.

        The dependence of the optimal weights on the variances is differentiated implicitly.
        """
        prior_variances, code_weights = (
            self._get_parameter_variances(),
            self.expansion_matrix @ self.parameters,
        )
        validation_gradient = sum(
            design_matrix.T
            @ self.objective.compute_gradient(
                labels, design_matrix @ code_weights + base_logits, weights
            )
            for design_matrix, labels, weights, base_logits in self._iter_blocks(validation)
        )
        row_hessians = [block_hessians for _, block_hessians in self._iter_row_hessians()]

        def multiply_hessian(vector: np.ndarray) -> np.ndarray:
            code_deltas, block_pairs = (
                self.expansion_matrix @ vector,
                zip(self._iter_blocks(), row_hessians, strict=True),
            )
            code_products = sum(
                row_block[0].T @ (block_hessians * (row_block[0] @ code_deltas))
                for row_block, block_hessians in block_pairs
            )
            return code_products @ self.expansion_matrix + vector / prior_variances

        with _THREAD_POOLS.limit(limits=1, user_api="blas"):
            hessian_solution, _ = cg(
                LinearOperator((len(prior_variances),) * 2, multiply_hessian, dtype=float),
                validation_gradient @ self.expansion_matrix,
                rtol=1e-2,
                maxiter=MAX_SOLVER_STEPS,
                M=sparse.diags_array(1 / (self._compute_hessian_diagonal() + 1 / prior_variances)),
            )
        return np.bincount(
            self.variance_indices, hessian_solution * self.parameters / prior_variances
        )

    def shift_log_variances(self, log_deltas: np.ndarray) -> list[Column]:
        """Return the columns with `log_deltas` added to their log prior variances."""
        return self._replace_variances(self._get_group_variances() * np.exp(log_deltas))

    def _replace_variances(self, variances: np.ndarray) -> list[Column]:
        variance_pairs = variances[:-1].clip(*VARIANCE_RANGE).reshape(2, -1).T.tolist()
        return [
            replace(column, variance=code_variance, smooth_variance=smooth_variance)
            for column, (code_variance, smooth_variance) in zip(
                self.columns, variance_pairs, strict=True
            )
        ]


def _create_variance_scaler(
    code_factor: float = 1, smooth_factor: float = 1
) -> Callable[[_Regression], list[Column]]:
    return lambda regression: [
        replace(
            column,
            variance=code_factor * column.variance,
            smooth_variance=(smooth_factor if column.ordered else 1) * column.smooth_variance,
        )
        for column in regression.columns
    ]


# Local search steps: (applies to cross columns instead of raw ones, function proposing variances).
SEARCH_STEPS = [
    (True, _create_variance_scaler(3, 3)),
    (False, _create_variance_scaler(3)),
    (False, _Regression.estimate_variances),
    (False, _create_variance_scaler(3)),
    (True, _Regression.estimate_variances),
    (True, _create_variance_scaler(1 / 3)),
    (True, _create_variance_scaler(3)),
    (True, _create_variance_scaler(smooth_factor=1 / 3)),
    (True, _create_variance_scaler(smooth_factor=3)),
]


def fit_logistic(columns: list[Column], examples: Examples) -> Logistic:
    """Return a logistic regression fitted to `examples`, with the prior variances in `columns`."""
    return _Regression(columns, examples).fit()


def backfit_logistic(problem: Problem) -> Logistic:
    """Return a logistic regression fitted to `problem.train` by backfitting.

    Each column's prior variance is selected on `problem.valid`.
    """
    splits, columns = (problem.train, problem.valid), problem.columns
    train_examples, objective = problem.train, problem.train.objective
    intercept = (
        objective.fit_intercept(train_examples.labels, train_examples.weights)
        if train_examples.base is None
        else 0
    )

    def create_scored_rows(examples: Examples) -> BackfitRows:
        logits = np.full(len(examples), intercept) if examples.base is None else examples.base
        labels, weights, scores = (
            torch.tensor(row_values, dtype=torch.float32)
            for row_values in (examples.labels, examples.weights, logits)
        )
        return BackfitRows(labels, weights, scores, objective)

    solver = Backfit(*map(create_scored_rows, splits))
    code_cache: dict[int, list[Tensor]] = {}  # single-byte columns, up to a size limit

    def load_keys(column_index: int) -> tuple[Tensor, Tensor]:
        codes = code_cache.get(column_index) or [
            torch.tensor(split.codes[:, column_index]) for split in splits
        ]
        if (
            columns[column_index].size <= 256
            and len(code_cache) * len(problem.train) < MAX_CACHE_BYTES
        ):
            code_cache[column_index] = [split_codes.byte() for split_codes in codes]
        return codes[0].int(), codes[1].int()

    terms = [
        ListTerm.from_list_column(column, _build_shared_basis(column))
        if column.bags
        else Term.from_column(column)
        for column in columns
    ]
    raw_column_count = sum(not column.crossed for column in columns)
    residual_term_count = 0 if problem.train.base is None else raw_column_count - 1  # not base_bin
    terms, bias_term = solver.fit(terms, load_keys, residual_term_count)
    weights = torch.cat([term.offsets for term in terms]).double().numpy()
    columns = [
        replace(column, variance=term.variance) for column, term in zip(columns, terms, strict=True)
    ]
    return Logistic(columns, weights + (intercept + bias_term) / len(columns))


def fit_or_backfit_logistic(problem: Problem) -> Logistic:
    """Return a logistic regression fitted to `problem`.

    If `problem.is_long`, backfitting is used, since it is then several times faster. Otherwise, all
    columns are fitted jointly.
    """
    if problem.is_long:
        return backfit_logistic(problem)
    return fit_logistic(problem.columns, problem.train)


def train_logistic(problem: Problem) -> tuple[Logistic, list[Checkpoint]]:
    """Return a logistic regression with variances tuned on `problem`, and its learning curve.

    Each of `SEARCH_STEPS` is repeated while the validation loss decreases.
    """
    if problem.is_long:
        model = backfit_logistic(problem)
        return model, [evaluate_checkpoint(0, problem.valid, model)]
    regression = _Regression(problem.columns, problem.train)
    best_model = regression.fit()
    learning_curve = [evaluate_checkpoint(0, problem.valid, best_model)]
    for is_crossed, propose_columns in SEARCH_STEPS:
        for _ in range(MAX_STEP_REPEATS):
            previous_parameters, column_pairs = (
                regression.parameters,
                zip(propose_columns(regression), best_model.columns, strict=True),
            )
            regression.columns = [
                new_column if old_column.crossed == is_crossed else old_column
                for new_column, old_column in column_pairs
            ]
            if regression.columns == best_model.columns:
                break
            model = regression.fit()
            new_checkpoint = evaluate_checkpoint(len(learning_curve), problem.valid, model)
            if new_checkpoint.loss >= learning_curve[-1].loss:
                regression.columns, regression.parameters = best_model.columns, previous_parameters
                break
            best_model = model
            learning_curve.append(new_checkpoint)
    return _refine_variances(regression, problem.valid, best_model, learning_curve)


def _refine_variances(
    regression: _Regression, validation: Examples, best_model: Logistic, curve: list[Checkpoint]
) -> tuple[Logistic, list[Checkpoint]]:
    """Return `best_model` and `curve` after sign gradient descent on the `validation` loss.

    Each variance is tuned separately, since an id may be much less predictive on later days than in
    the training rows, especially alongside its history features.
    """
    step_size, negative_gradient = (
        MAX_DESCENT_STEP_SIZE,
        regression.compute_variance_gradient(validation),
    )
    for _ in range(MAX_DESCENT_STEPS):
        step_directions, previous_parameters = (
            np.sign(negative_gradient) * (np.abs(negative_gradient) > MIN_GRADIENT),
            regression.parameters,
        )
        if not step_directions[:-1].any() or step_size < MAX_DESCENT_STEP_SIZE / 2:
            break
        regression.columns = regression.shift_log_variances(step_size * step_directions)
        model = regression.fit()
        if (new_checkpoint := evaluate_checkpoint(len(curve), validation, model)).loss < curve[
            -1
        ].loss:
            best_model, negative_gradient = model, regression.compute_variance_gradient(validation)
            curve.append(new_checkpoint)
        else:
            regression.columns, regression.parameters = best_model.columns, previous_parameters
            step_size /= 2
    return best_model, curve


class LogisticLearner(Learner):
    """A learner without hyperparameters, since the columns' variances determine its penalties."""

    is_random = False

    def fit(
        self, problem: Problem, setting: None, seed: int, device: str
    ) -> tuple[Model, list[Checkpoint]]:
        model = problem.regression or fit_or_backfit_logistic(problem)
        return model, [evaluate_checkpoint(0, problem.valid, model)]
