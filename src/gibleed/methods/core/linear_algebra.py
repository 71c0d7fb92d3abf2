"""Cholesky factorization, and the information matrix in the form that suits its shape.

LAPACK is called directly, because `scipy.linalg`'s argument handling takes longer than a small factorization.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from gibleed.utils.typing import FloatArray


class Cholesky:
    """The lower-triangular factor of a symmetric positive-definite matrix, which is overwritten."""

    def __init__(self, matrix: FloatArray) -> None:
        # The transpose of a symmetric row-major array is the same matrix in LAPACK's column-major order.
        self._factor, minor_order = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        if minor_order:
            raise np.linalg.LinAlgError(f"The leading minor of order {minor_order} is not positive definite.")

    def solve(self, rhs: FloatArray) -> FloatArray:
        """Return inv(matrix) @ rhs."""
        return lapack.dpotrs(self._factor, rhs, lower=True)[0] if rhs.size else rhs

    def compute_log_determinant(self) -> float:
        """Compute the log of the matrix's determinant."""
        return float(2 * np.log(np.diag(self._factor)).sum())

    def whiten_rows(self, rows: FloatArray) -> FloatArray:
        """Return the array W with W @ W.T equal to rows @ inv(matrix) @ rows.T."""
        return blas.dtrsm(1.0, self._factor, rows.T, lower=True).T if rows.size else rows


@dataclass(frozen=True)
class Information:
    """The negative Hessian of a log-likelihood in the coefficients, with any cutpoints profiled out.

    With fewer rows than coefficients it is stored as a root, so that its cost is linear in the coefficients.
    """

    # The matrix or, if `is_root`, an array of shape (n_rows, n_coefficients) whose Gram matrix it is.
    values: FloatArray
    is_root: bool = False
    # The inverse of the cutpoints' own information; zeros if they are fixed.
    cutpoint_covariance: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))
    # The derivative of the optimal cutpoints in the coefficients, of shape (n_cutpoints, n_coefficients).
    cutpoint_jacobian: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))

    @cached_property
    def matrix(self) -> FloatArray:
        return self.values.T @ self.values if self.is_root else self.values

    @cached_property
    def root(self) -> FloatArray:
        """An array with root.T @ root equal to `matrix`, and no more rows than columns."""
        if self.is_root:
            return self.values
        # Pivoting is needed because the matrix is singular: the levels of a category are collinear.
        factor, pivots, rank, _ = lapack.dpstrf(self.values.T)
        return np.triu(factor[:rank])[:, np.argsort(pivots)]

    def multiply_vectors(self, vectors: FloatArray) -> FloatArray:
        """Return matrix @ vectors."""
        product = self.values @ vectors
        return self.values.T @ product if self.is_root else product
