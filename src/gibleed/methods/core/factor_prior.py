"""A Gaussian prior that is a sum of independent factors, and its posterior.

The posterior is computed from the prior's covariance and a root of the information, by the Woodbury identity. The
prior is never inverted, and the largest matrix to factorize has min(n_rows, n_coefficients) rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from gibleed.methods.core.cumulative_logit import solve_bounded_quadratic
from gibleed.methods.core.linear_algebra import Cholesky, Information
from gibleed.utils.typing import FloatArray, IntArray

# A relative increase of a covariance's diagonal. It keeps the matrix positive definite despite rounding errors when
# the likelihood outweighs the prior by many orders of magnitude.
_JITTER = 1e-15


class Loadings:
    """A matrix of shape (n_coefficients, n_factors): some dense columns, and then sparse ones."""

    def __init__(self, dense_columns: FloatArray, sparse_columns: sparse.csr_array) -> None:
        self._dense_columns = np.ascontiguousarray(dense_columns)
        self._sparse_columns = sparse_columns
        self._transposed_sparse_columns = sparse_columns.T

    def multiply_vectors(self, factors: FloatArray) -> FloatArray:
        """Return loadings @ factors."""
        dense_count = self._dense_columns.shape[1]
        return self._dense_columns @ factors[:dense_count] + self._sparse_columns @ factors[dense_count:]

    def multiply_transposed(self, values: FloatArray) -> FloatArray:
        """Return loadings.T @ values."""
        return np.concatenate([self._dense_columns.T @ values, self._transposed_sparse_columns @ values])

    def compute_covariance(self, variances: FloatArray) -> FloatArray:
        """Return loadings @ diag(variances) @ loadings.T."""
        dense_count = self._dense_columns.shape[1]
        scaled_columns = self._dense_columns * np.sqrt(variances[:dense_count])
        sparse_part = self._sparse_columns @ (variances[dense_count:, None] * self._sparse_columns_as_rows)
        return scaled_columns @ scaled_columns.T + sparse_part

    def select_rows(self, row_indices: IntArray) -> "Loadings":
        """Return the loadings of some coefficients."""
        return Loadings(self._dense_columns[row_indices], self._sparse_columns[row_indices])

    def append_identity(self, count: int) -> "Loadings":
        """Return a copy with `count` more coefficients, each with a factor of its own."""
        sparse_columns = sparse.block_diag([self._sparse_columns, sparse.eye_array(count)], format="csr")
        return Loadings(np.pad(self._dense_columns, ((0, count), (0, 0))), sparse_columns)

    @cached_property
    def _sparse_columns_as_rows(self) -> FloatArray:
        return self._transposed_sparse_columns.toarray(order="C")


@dataclass(frozen=True)
class FactorPrior:
    """A `Prior` under which the coefficients are mean + loadings @ factors, with independent normal factors."""

    mean: FloatArray
    # At most 0, so that the null model is feasible; -inf for an unbounded coefficient.
    lower_bounds: FloatArray
    variances: FloatArray
    loadings: Loadings
    # The rows of `loadings` whose coefficients have a finite bound.
    bounded_loadings: Loadings

    @classmethod
    def from_loadings(
        cls, mean: FloatArray, lower_bounds: FloatArray, variances: FloatArray, loadings: Loadings
    ) -> "FactorPrior":
        return cls(
            mean, lower_bounds, variances, loadings, loadings.select_rows(np.flatnonzero(lower_bounds > -np.inf))
        )

    @property
    def precision(self) -> FloatArray:
        """The inverse of the covariance. Its cost is cubic in the number of coefficients."""
        return Cholesky(self.loadings.compute_covariance(self.variances)).solve(np.eye(len(self.mean)))

    @cached_property
    def bounded_covariance(self) -> FloatArray:
        """The covariance of the bounded coefficients, ignoring their bounds."""
        return self.bounded_loadings.compute_covariance(self.variances)

    @cached_property
    def bounded_indices(self) -> IntArray:
        return np.flatnonzero(self.lower_bounds > -np.inf)

    def append_coefficients(self, count: int, variance: float) -> "FactorPrior":
        """Return a copy with `count` more coefficients that are independent and unbounded, with mean 0."""
        return FactorPrior.from_loadings(
            np.concatenate([self.mean, np.zeros(count)]),
            np.concatenate([self.lower_bounds, np.full(count, -np.inf)]),
            np.concatenate([self.variances, np.full(count, variance)]),
            self.loadings.append_identity(count),
        )

    def build_posterior(self, information: Information) -> "FactorPosterior":
        return FactorPosterior(self, information, self.loadings.multiply_transposed(information.root.T))


class FactorPosterior:
    """A `FactorPrior` combined with the information of a quadratic log-likelihood.

    That likelihood is one of observing information.root @ coefficients with unit noise. `factor_design`, of shape
    (n_factors, n_observations), holds the effect of each factor on those observations.
    """

    def __init__(self, prior: FactorPrior, information: Information, factor_design: FloatArray) -> None:
        self.prior = prior
        self.information = information
        self._factor_design = factor_design
        scaled_design = factor_design * np.sqrt(prior.variances)[:, None]
        covariance = scaled_design.T @ scaled_design
        covariance.flat[:: len(covariance) + 1] += 1 + _JITTER * covariance.diagonal()
        # The marginal covariance of the observations.
        self._marginal_covariance = Cholesky(covariance)

    def with_variances(self, variances: FloatArray) -> "FactorPosterior":
        """Return the posterior under other variances of the factors."""
        return FactorPosterior(replace(self.prior, variances=variances), self.information, self._factor_design)

    def estimate_factors(self, center: FloatArray, gradient: FloatArray) -> FloatArray:
        """Compute the factors' posterior means without bounds, given the log-likelihood's `gradient` at `center`."""
        return self._solve(
            self.prior.loadings.multiply_transposed(gradient), self.information.root @ (center - self.prior.mean)
        )

    def compute_effective_dfs(self) -> FloatArray:
        """Compute the fraction of each factor's prior variance that the likelihood removes."""
        whitened_design = self._marginal_covariance.whiten_rows(self._factor_design)
        return self.prior.variances * np.einsum("ij,ij->i", whitened_design, whitened_design)

    def compute_log_evidence(self, center: FloatArray, gradient: FloatArray) -> float:
        """Compute the log marginal likelihood without bounds, minus the log-likelihood at `center`."""
        step = self.prior.mean - center
        gradient_at_mean = gradient - self.information.multiply_vectors(step)
        log_likelihood_at_mean = step @ (gradient + gradient_at_mean) / 2
        gain_at_mode = gradient_at_mean @ self.multiply_covariance(gradient_at_mean) / 2
        return float(log_likelihood_at_mean + gain_at_mode - self._marginal_covariance.compute_log_determinant() / 2)

    def multiply_covariance(self, vectors: FloatArray) -> FloatArray:
        """Multiply one vector, or each column of an array, by the posterior covariance without bounds."""
        loadings = self.prior.loadings
        return loadings.multiply_vectors(self._solve(loadings.multiply_transposed(vectors).T, 0.0).T)

    def find_mode(self, center: FloatArray, gradient: FloatArray) -> FloatArray:
        """Return the mode within the bounds, given the log-likelihood's `gradient` at `center`."""
        prior = self.prior
        mode = prior.mean + prior.loadings.multiply_vectors(self.estimate_factors(center, gradient))
        if (mode >= prior.lower_bounds).all():
            return mode
        # The bounds' Lagrange multipliers solve a bounded problem too, in which few of them are non-zero.
        bounded_indices = prior.bounded_indices
        violations = (prior.lower_bounds - mode)[bounded_indices]
        zeros = np.zeros(len(violations))
        multipliers = np.zeros(len(mode))
        multipliers[bounded_indices] = solve_bounded_quadratic(self._bounded_covariance, violations, zeros, zeros)
        mode += self.multiply_covariance(multipliers)
        # Rounding would otherwise leave these coefficients near their bounds, instead of on them.
        mode[multipliers > 0] = -np.inf
        return np.maximum(mode, prior.lower_bounds)

    def _solve(self, factor_gradient: FloatArray, observations: FloatArray | float) -> FloatArray:
        """Compute the factors' posterior means, given `observations` and a linear term in the log-likelihood."""
        variances = self.prior.variances
        residuals = observations - (variances * factor_gradient) @ self._factor_design
        return variances * (factor_gradient + (self._factor_design @ self._marginal_covariance.solve(residuals.T)).T)

    @cached_property
    def _bounded_covariance(self) -> FloatArray:
        """The posterior covariance of the bounded coefficients, ignoring their bounds."""
        variances = self.prior.variances
        loadings = self.prior.bounded_loadings
        reduction = self._marginal_covariance.whiten_rows(
            loadings.multiply_vectors(variances[:, None] * self._factor_design)
        )
        covariance = self.prior.bounded_covariance - reduction @ reduction.T
        covariance.flat[:: len(covariance) + 1] += _JITTER * self.prior.bounded_covariance.diagonal()
        return covariance
