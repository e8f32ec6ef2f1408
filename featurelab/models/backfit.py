"""Logistic regression for long logs, by backfitting one column at a time from per-key sums.

Memory use is a few floats per row and one column of codes, on a CPU or a GPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from featurelab.models.inputs import Column, build_smooth_basis
from featurelab.objectives import Objective
from featurelab.objectives.binary import BINARY

VARIANCES = np.geomspace(2**-15, 4, 18).tolist()  # candidate prior variances
MAX_STEP_SIZE = 1.0  # in log-odds; a Newton step overshoots where positives are rare
MAX_SWEEPS = 10
MAX_SOLVER_STEPS = 30  # conjugate gradient iterations
MIN_LOSS_REDUCTION = 1e-5  # in mean log loss; a sweep with a smaller reduction is the last
BLOCK_ROWS = {"cpu": 1 << 16, "cuda": 1 << 24}


def iter_row_blocks(row_count: int, device: torch.device) -> Iterator[slice]:
    block_size = BLOCK_ROWS[device.type]
    return (
        slice(block_start, min(block_start + block_size, row_count))
        for block_start in range(0, row_count, block_size)
    )


def sum_rows_by_key(
    keys: Tensor,
    key_count: int,
    compute_values: Callable[[slice], Tensor],
    dtype: torch.dtype = torch.complex128,
) -> Tensor:
    """Return the (key_count,) sums of `compute_values(row_slice)`, grouped by `keys`."""
    sums_by_key = torch.zeros(key_count, dtype=dtype, device=keys.device)
    for row_slice in iter_row_blocks(len(keys), keys.device):
        sums_by_key.index_add_(0, keys[row_slice], compute_values(row_slice).to(sums_by_key.dtype))
    return sums_by_key


@dataclass(frozen=True)
class BackfitRows:
    """Float32 labels, weights and current logits. `add_offsets` updates the logits in place."""

    labels: Tensor
    weights: Tensor
    logits: Tensor
    objective: Objective = BINARY

    def compute_gradient_hessian(self, rows: slice | Tensor) -> Tensor:
        """Return the loss derivatives of `rows` as complex numbers, so that one pass sums both.

        The real part is the negative gradient, and the imaginary part is the Hessian.
        """
        labels, logits, weights = self.labels[rows], self.logits[rows], self.weights[rows]
        return torch.complex(*self.objective.compute_gradient_hessian(labels, logits, weights))

    def add_offsets(self, keys: Tensor, offsets: Tensor) -> None:
        for row_slice in iter_row_blocks(len(keys), keys.device):
            self.logits[row_slice] += offsets.index_select(0, keys[row_slice])


@dataclass(frozen=True)
class Term:
    """An additive term with one offset per key, under a normal prior."""

    size: int
    variance: float = 1
    is_tuned: bool = True  # `variance` is selected on the held-out rows
    smooth_covariance: Tensor | None = None  # (size, size): prior covariance of the smooth basis
    offsets: Tensor = field(default_factory=lambda: torch.zeros(()))

    @classmethod
    def from_column(cls, column: Column) -> "Term":
        if not column.ordered:
            return cls(column.size)
        smooth_basis = torch.from_numpy(build_smooth_basis(column)).double()
        return cls(
            column.size, smooth_covariance=column.smooth_variance * smooth_basis @ smooth_basis.T
        )

    def compute_newton_step(self, sums: Tensor, offsets: Tensor, variance: float) -> Tensor:
        gradient, hessian = sums.real, sums.imag
        if self.smooth_covariance is None:
            newton_step = (gradient - offsets / variance) / (hessian + 1 / variance)
        else:
            identity_matrix = torch.eye(
                self.size, dtype=self.smooth_covariance.dtype, device=sums.device
            )
            prior_covariance = self.smooth_covariance.to(sums.device) + variance * identity_matrix
            newton_step = torch.linalg.solve(
                identity_matrix + prior_covariance * hessian, prior_covariance @ gradient - offsets
            )
        return newton_step.clamp_(-MAX_STEP_SIZE, MAX_STEP_SIZE)

    def select_variance(self, sums: Tensor, offsets: Tensor, held_out_sums: Tensor) -> float:
        """Return the prior variance whose Newton step minimizes the held-out loss.

        The loss is approximated to second order from `held_out_sums`.
        """
        if (
            self.smooth_covariance is None
        ):  # the majority of a large table's keys occur in only one split
            shared_keys = ((held_out_sums.imag > 0) & (sums.imag > 0)).nonzero().squeeze(1)
            sums, offsets, held_out_sums = (
                sums[shared_keys],
                offsets[shared_keys],
                held_out_sums[shared_keys],
            )

        def estimate_loss_reduction(variance: float) -> float:
            newton_step = self.compute_newton_step(sums, offsets, variance)
            return float(newton_step @ (held_out_sums.real - newton_step * held_out_sums.imag / 2))

        return max(VARIANCES, key=estimate_loss_reduction)


@dataclass(frozen=True)
class ListTerm(Term):
    """A term for a list column. Each offset is the list's weight plus its elements' weights."""

    design: Any = None  # (size, weights), scaled so that each weight has a variance of 1

    @classmethod
    def from_list_column(cls, column: Column, element_basis: sparse.csr_array) -> Term:
        list_basis = (
            sparse.eye_array(column.size, column.weighted_code_count) * column.variance**0.5
        )
        design_matrix = sparse.hstack(
            [list_basis, element_basis * column.smooth_variance**0.5], format="csr"
        )
        return cls(column.size, column.variance, is_tuned=False, design=design_matrix)

    def compute_newton_step(self, sums: Tensor, offsets: Tensor, variance: float) -> Tensor:
        design_matrix, key_hessians, weight_count = (
            self.design,
            sums.imag.numpy(),
            self.design.shape[1],
        )
        hessian = LinearOperator(
            (weight_count, weight_count),
            lambda vector: design_matrix.T @ (key_hessians * (design_matrix @ vector)) + vector,
            dtype=float,
        )
        preconditioner = sparse.diags_array(1 / (key_hessians @ design_matrix.power(2) + 1))
        right_hand_side = design_matrix.T @ (sums.real + sums.imag * offsets).numpy()
        weights, _ = cg(
            hessian, right_hand_side, rtol=1e-3, maxiter=MAX_SOLVER_STEPS, M=preconditioner
        )
        return (torch.from_numpy(design_matrix @ weights) - offsets).clamp_(
            -MAX_STEP_SIZE, MAX_STEP_SIZE
        )


@dataclass(frozen=True)
class Backfit:
    """A backfitting solver that fits offsets on `train` and selects variances on `held_out`."""

    train: BackfitRows
    held_out: BackfitRows

    def propose_step(
        self, term: Term, train_keys: Tensor, held_out_keys: Tensor
    ) -> tuple[Term, float]:
        """Return `term` after one Newton step, and the estimated loss reduction.

        The logits are not modified.
        """
        derivative_sums = sum_rows_by_key(
            train_keys, term.size, self.train.compute_gradient_hessian
        )
        offsets = term.offsets.to(derivative_sums.device).expand(term.size)
        prior_variance = term.variance
        if term.is_tuned:
            held_out_sums = sum_rows_by_key(
                held_out_keys, term.size, self.held_out.compute_gradient_hessian
            )
            prior_variance = term.select_variance(derivative_sums, offsets, held_out_sums)
        newton_step = term.compute_newton_step(derivative_sums, offsets, prior_variance)
        loss_reduction = float(derivative_sums.imag @ newton_step.square()) / 2
        return replace(
            term, variance=prior_variance, offsets=offsets + newton_step.float()
        ), loss_reduction

    def apply_step(
        self, term: Term, train_keys: Tensor, held_out_keys: Tensor
    ) -> tuple[Term, float]:
        updated_term, loss_reduction = self.propose_step(term, train_keys, held_out_keys)
        offset_deltas = updated_term.offsets - term.offsets.to(updated_term.offsets.device)
        self.train.add_offsets(train_keys, offset_deltas)
        self.held_out.add_offsets(held_out_keys, offset_deltas)
        return updated_term, loss_reduction

    def fit(
        self,
        terms: list[Term],
        load_keys: Callable[[int], tuple[Tensor, Tensor]],
        residual_term_count: int = 0,
    ) -> tuple[list[Term], float]:
        """Update `terms` cyclically until convergence, and return `(updated_terms, bias)`.

        The first `residual_term_count` terms only correct a base score, so they are not updated
        again once they have converged.
        """
        terms, bias_term = list(terms), Term(1, 1e6, is_tuned=False)
        bias_key = self.train.logits.new_zeros(1, dtype=torch.int32)
        bias_keys = (
            bias_key.expand(len(self.train.logits)),
            bias_key.expand(len(self.held_out.logits)),
        )
        # A converged term is skipped in the next sweep.
        loss_tolerance = MIN_LOSS_REDUCTION * float(self.train.weights.sum())
        loss_reductions = np.full(len(terms), np.inf)
        for _ in range(MAX_SWEEPS):
            bias_term, _ = self.apply_step(bias_term, *bias_keys)
            is_converged = loss_reductions < loss_tolerance / len(terms)
            is_revisited = np.arange(len(terms)) >= residual_term_count
            loss_reductions[is_converged & is_revisited] = loss_tolerance / len(terms)
            for term_index in np.flatnonzero(~is_converged).tolist():
                terms[term_index], loss_reductions[term_index] = self.apply_step(
                    terms[term_index], *load_keys(term_index)
                )
            if loss_reductions[~is_converged].sum() < loss_tolerance:
                break
        return terms, float(self.apply_step(bias_term, *bias_keys)[0].offsets)
