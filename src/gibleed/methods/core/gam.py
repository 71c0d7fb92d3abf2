"""The sign-constrained generalized additive model (GAM): its prior, and its fit by empirical Bayes.

Each input has its own variance for each variance component, shrunk toward the variance pooled over all inputs. A
strong predictor is therefore hardly penalized, a weak one is shrunk nearly to its prior mean, and the penalties need
no inner cross-validation. The variance updates are those of MacKay (1992), under a Laplace approximation.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from gibleed.methods.core.cumulative_logit import LogitSolution, NewtonSolver, QuadraticApproximation, RegressionData
from gibleed.methods.core.factor_prior import FactorPosterior, FactorPrior, Loadings
from gibleed.methods.core.group_weights import compute_softmax_weights
from gibleed.methods.core.losses import log_loss
from gibleed.methods.core.preprocessing import PreprocessedTarget
from gibleed.methods.core.spline_basis import FeaturePair, SplineBasis, SplineTerm
from gibleed.utils.typing import FloatArray, IntArray

# In log-odds per standard deviation of a feature. The two means apply to an input with no prior curve.
PRIOR_MEAN_SLOPE = 0.06
PRIOR_MEAN_CURVATURE = 0.03
SLOPE_PRIOR_STD = 0.08
CURVATURE_PRIOR_STD = 0.16
COMMON_FACTOR_PRIOR_STD = 0.045
CURVATURE_PRIOR_DF = 1.5
# In standard deviations: the distance over which the slope deviations of two segments are correlated.
CURVATURE_LENGTH_SCALE = 2.0
# As fractions of the prior curves: the error in the scale of each curve, and of all curves together.
CURVE_SCALE_PRIOR_STD = 0.35
GLOBAL_SCALE_PRIOR_STD = 0.45
# Multiplies the slope and curvature standard deviations of a numeric term that has a prior curve.
STD_FACTOR_WITH_PRIOR_CURVE = 0.75
# In log-odds, over the full range of a rank product.
PRODUCT_PRIOR_STD = 2.0
# The degrees of freedom with which the standard deviations above enter the pooled variances.
POOLED_PRIOR_DF = 9.0
# Each of MacKay's updates is extrapolated by its own ratio to one of these powers, so that three go about as far as six
# plain ones. The ratio is capped, because a large one comes from a well-determined variance, which needs one update.
_EXTRAPOLATION_EXPONENTS = (1.5, 1.5, 0.0)
_MAX_EXTRAPOLATED_RATIO = 2.0
# Predictors that separate the outcomes would otherwise drive their variances, and so the coefficients, toward infinity.
_MAX_MULTIPLIER = 1e5
# In log-likelihood: see `NewtonSolver.fit`.
_INITIAL_TOLERANCE = 1.0
_FINAL_TOLERANCE = 0.1
# A column of loadings with more non-zero elements than this is stored as a dense column.
_MAX_SPARSE_COLUMN_SIZE = 8


@dataclass(frozen=True)
class VarianceComponent:
    """One source of prior variance: an independent normal multiple of each column of `loadings`."""

    # Of shape (n_coefficients, n_columns).
    loadings: FloatArray
    # Columns in the same group share a variance.
    variance_groups: IntArray
    prior_std: float
    # The degrees of freedom with which the component's pooled variance enters each group's variance.
    prior_df: float = 3


def compute_prior_mean(basis: SplineBasis) -> FloatArray:
    """Compute the prior mean of each coefficient."""
    return np.concatenate([*map(_compute_prior_slopes, basis.terms), np.zeros(len(basis.products))])


def build_variance_components(basis: SplineBasis) -> list[VarianceComponent]:
    """Build the components for slopes, curvature, prior curve scales, their global scale, common factors and pairs."""
    terms = basis.terms
    # Of shape (n_term_columns, n_terms).
    membership = np.eye(len(terms))[basis.term_indices]
    groups = np.array([term.variance_group for term in terms])
    curve_loadings = membership * np.concatenate([term.prior_slopes for term in terms])[:, None]
    std_factors = np.where(curve_loadings.any(axis=0) & (membership.sum(axis=0) > 1), STD_FACTOR_WITH_PRIOR_CURVE, 1)
    slope_loadings = membership * std_factors * [term.prior_scale for term in terms]
    curvature_loadings = _build_curvature_loadings(basis) * std_factors[basis.term_indices]
    common_factor_loadings = membership @ _build_common_factor_loadings(basis.correlation)
    term_components = [
        VarianceComponent(slope_loadings, groups, SLOPE_PRIOR_STD, prior_df=1),
        VarianceComponent(curvature_loadings, groups[basis.term_indices], CURVATURE_PRIOR_STD, CURVATURE_PRIOR_DF),
        VarianceComponent(curve_loadings, groups, CURVE_SCALE_PRIOR_STD),
        VarianceComponent(curve_loadings.sum(axis=1, keepdims=True), groups[:1], GLOBAL_SCALE_PRIOR_STD),
        VarianceComponent(common_factor_loadings, np.zeros_like(groups), COMMON_FACTOR_PRIOR_STD),
    ]
    product_count = len(basis.products)
    product_loadings = np.eye(len(membership) + product_count, product_count, -len(membership))
    product_padding = ((0, product_count), (0, 0))
    return [
        *(replace(component, loadings=np.pad(component.loadings, product_padding)) for component in term_components),
        VarianceComponent(product_loadings, np.arange(product_count), PRODUCT_PRIOR_STD),
    ]


def _compute_prior_slopes(term: SplineTerm) -> FloatArray:
    """Return the prior curve's slopes or, without one, a trend along `prior_sign` that rises toward both extremes."""
    if term.prior_slopes.any():
        return term.prior_slopes
    centered_midpoints = term.segment_midpoints - term.segment_midpoints.mean()
    return PRIOR_MEAN_SLOPE * abs(term.prior_sign) + PRIOR_MEAN_CURVATURE * centered_midpoints * (term.prior_sign or 1)


def _build_curvature_loadings(basis: SplineBasis) -> FloatArray:
    """Build slope deviations that are correlated between nearby segments. A term with one segment has none."""
    loadings = np.zeros((len(basis.term_indices),) * 2)
    for term, columns in zip(basis.terms, basis.term_slices, strict=True):
        midpoints = term.segment_midpoints
        if len(midpoints) > 1:
            correlation = np.exp(-np.abs(midpoints[:, None] - midpoints) / CURVATURE_LENGTH_SCALE)
            loadings[columns, columns] = np.linalg.cholesky(correlation)
    return loadings


def _build_common_factor_loadings(correlation: FloatArray) -> FloatArray:
    """Give correlated features correlated slopes, since they often measure one underlying condition."""
    return correlation / np.sqrt(max((correlation**2).sum(axis=1).mean(), 1))


@dataclass(frozen=True)
class GamFit:
    """The posterior under the prior that empirical Bayes selected, and its mode."""

    posterior: FactorPosterior
    solution: LogitSolution
    # The approximate mode under `GamFitter.initial_prior`.
    initial_solution: LogitSolution

    def predict_log_odds(self, design: FloatArray) -> FloatArray:
        """Predict the log-odds of a binary target."""
        return design @ self.solution.coefficients - self.solution.cutpoints[0]


class GamFitter:
    """Fits GAMs on one basis. It estimates a multiplier of the prior variance for each component and group."""

    def __init__(self, basis: SplineBasis) -> None:
        self.basis = basis
        components = build_variance_components(basis)
        loadings = np.hstack([component.loadings * component.prior_std for component in components])
        column_sizes = np.count_nonzero(loadings, axis=0)
        dense_indices = np.flatnonzero(column_sizes > _MAX_SPARSE_COLUMN_SIZE)
        sparse_indices = np.flatnonzero((column_sizes > 0) & (column_sizes <= _MAX_SPARSE_COLUMN_SIZE))
        # The component and the group of each column of `loadings`, as one integer.
        labels = np.concatenate(
            [component.variance_groups * len(components) + index for index, component in enumerate(components)]
        )
        unique_labels, multiplier_indices = np.unique(labels[np.r_[dense_indices, sparse_indices]], return_inverse=True)
        # The multiplier of each of the prior's factors, and the component of each multiplier.
        self._multiplier_indices = multiplier_indices
        self._component_indices = unique_labels % len(components)
        self._prior_dfs = np.array([component.prior_df for component in components])[self._component_indices]
        self.initial_prior = FactorPrior.from_loadings(
            mean=compute_prior_mean(basis),
            lower_bounds=np.where(basis.non_negative_mask, 0, -np.inf),
            variances=np.ones(len(multiplier_indices)),
            loadings=Loadings(loadings[:, dense_indices], sparse.csr_array(loadings[:, sparse_indices])),
        )

    def fit(self, data: RegressionData, start: LogitSolution | None = None) -> GamFit:
        """Estimate the variances from an approximate fit under the initial prior, then refit.

        The variances never start from those of `start`, which may have been fitted to rows that `data` holds out.
        """
        solver = NewtonSolver(data, start)
        posterior = self.initial_prior.build_posterior(solver.get_information())
        solver.converge_to_mode(posterior, tolerance=_INITIAL_TOLERANCE)
        initial_solution = solver.solution
        approximation = solver.approximate_log_likelihood()
        if approximation.information is not posterior.information:
            posterior = self.initial_prior.build_posterior(approximation.information)
        posterior = self._select_variances(posterior, approximation)
        solver.converge_to_mode(posterior, tolerance=_FINAL_TOLERANCE)
        return GamFit(posterior, solver.solution, initial_solution)

    def select_prior(self, approximation: QuadraticApproximation) -> FactorPrior:
        """Estimate the variances from a quadratic approximation of the log-likelihood, and return their prior."""
        initial_posterior = self.initial_prior.build_posterior(approximation.information)
        return self._select_variances(initial_posterior, approximation).prior

    def _select_variances(self, posterior: FactorPosterior, approximation: QuadraticApproximation) -> FactorPosterior:
        multipliers = np.ones(len(self._component_indices))
        for exponent in _EXTRAPOLATION_EXPONENTS:
            updated_multipliers = self._update_multipliers(multipliers, posterior, approximation)
            ratios = np.clip(updated_multipliers / multipliers, 1 / _MAX_EXTRAPOLATED_RATIO, _MAX_EXTRAPOLATED_RATIO)
            multipliers = np.minimum(updated_multipliers * ratios**exponent, _MAX_MULTIPLIER)
            posterior = posterior.with_variances(multipliers[self._multiplier_indices])
        return posterior

    def _update_multipliers(
        self, multipliers: FloatArray, posterior: FactorPosterior, approximation: QuadraticApproximation
    ) -> FloatArray:
        factors = posterior.estimate_factors(approximation.center, approximation.gradient)
        # For each multiplier: the sum of squared estimates, and the effective number of parameters.
        squared_sums = np.bincount(self._multiplier_indices, factors**2)
        effective_dfs = np.bincount(self._multiplier_indices, posterior.compute_effective_dfs()).astype(float)

        def sum_within_component(values: FloatArray) -> FloatArray:
            return np.bincount(self._component_indices, values).astype(float)[self._component_indices]

        # Outlying groups are downweighted in the pooled variance, as under the Student t prior that this amounts to.
        geometric_means = np.exp(
            sum_within_component(np.log(multipliers)) / sum_within_component(np.ones(len(multipliers)))
        )
        pooled_squared_sums = sum_within_component(squared_sums * geometric_means / multipliers)
        pooled = (POOLED_PRIOR_DF + pooled_squared_sums) / (POOLED_PRIOR_DF + sum_within_component(effective_dfs))
        return (self._prior_dfs * pooled + squared_sums) / (self._prior_dfs + effective_dfs)


@dataclass(frozen=True)
class CrossValidatedGam:
    """The GAM fits of a binary target to all its rows and to each inner fold, computed on first use."""

    data: PreprocessedTarget
    fitter: GamFitter
    # Where the fit to all rows starts; by default, at the null model.
    start: LogitSolution | None = None

    @cached_property
    def design(self) -> FloatArray:
        return self.fitter.basis.build_design(self.data.features)

    @cached_property
    def full_fit(self) -> GamFit:
        return self.fitter.fit(self.get_regression_data(slice(None)), self.start)

    @cached_property
    def fold_fits(self) -> list[GamFit]:
        return [
            self.fitter.fit(self.get_regression_data(train_indices), self.full_fit.initial_solution)
            for train_indices, _ in self.data.target_data.split_folds()
        ]

    def with_pairs(self, pairs: list[FeaturePair]) -> "CrossValidatedGam":
        """Return the GAM that adds interactions of `pairs` to this one, which must have none."""
        basis = self.fitter.basis.with_pairs(pairs)
        start = self.full_fit.initial_solution
        coefficients = np.pad(start.coefficients, (0, len(basis.products)))
        return CrossValidatedGam(self.data, GamFitter(basis), LogitSolution(coefficients, start.cutpoints))

    def refit_with_group_weights(self, temperature: float) -> tuple[GamFit, list[GamFit]]:
        """Refit `full_fit` and `fold_fits` under their priors, with more weight on the groups that each fits worst."""
        target_data = self.data.target_data

        def refit_rows(fit: GamFit, row_indices: IntArray | slice) -> GamFit:
            data = self.get_regression_data(row_indices)
            losses = log_loss(target_data.observed, fit.predict_log_odds(self.design))
            multipliers = compute_softmax_weights(losses, target_data.group_ids, temperature, data.weights)
            solver = NewtonSolver(replace(data, weights=data.weights * multipliers), fit.solution)
            solver.converge_to_mode(fit.posterior, tolerance=_FINAL_TOLERANCE)
            return replace(fit, solution=solver.solution)

        folds = zip(self.fold_fits, target_data.split_folds(), strict=True)
        return refit_rows(self.full_fit, slice(None)), [refit_rows(fit, indices) for fit, (indices, _) in folds]

    def compute_term_strengths(self) -> FloatArray:
        """Compute the standard deviation of each term's main effect in `full_fit`, over all rows."""
        coefficients = self.full_fit.solution.coefficients
        effects = (self.design[:, columns] @ coefficients[columns] for columns in self.fitter.basis.term_slices)
        # The columns are centered.
        return np.sqrt([effect @ effect / len(effect) for effect in effects])

    def get_regression_data(self, row_indices: IntArray | slice) -> RegressionData:
        """Return the design and response of all rows, with weight 0 outside `row_indices`."""
        target_data = self.data.target_data
        weights = np.zeros(len(self.design))
        weights[row_indices] = target_data.row_weights[row_indices]
        return RegressionData(self.design, target_data.observed.astype(np.int64), weights)

    def predict_log_odds(self, fits: list[GamFit]) -> FloatArray:
        """Predict every row by each of `fits`, in an array of shape (n_fits, n_rows)."""
        return np.array([fit.predict_log_odds(self.design) for fit in fits])
