"""The GAM's design matrix. Every column is piecewise linear, so a fit converts exactly to an `AdditiveFunction`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from gibleed.methods.core.imputation import compute_midrank_fraction
from gibleed.methods.core.linear_algebra import Cholesky
from gibleed.methods.core.preprocessing import PreprocessedTarget
from gibleed.model.functions.additive import AdditiveFunction, MainEffect, PairwiseEffect
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

FeaturePair = tuple[int, int]

# See `_compute_curve_factors`.
CURVE_FACTOR = 1.2
REDUNDANCY_EXPONENT = 0.7
INPUT_COUNT_EXPONENT = 0.4
_REFERENCE_INPUT_COUNT = 15
_MIN_INPUT_COUNT = 8
_MIN_UNIQUE_FRACTION = 0.15
# The prior standard deviation of an indicator's slope, relative to that of a numeric feature.
INDICATOR_STD_FACTOR = 1.13
# That standard deviation rises as this power of the inverse of the indicator's own standard deviation.
RARITY_EXPONENT = 0.5

_KNOT_QUANTILES = np.linspace(0, 1, 21)
_UNIFORM_KNOT_COUNT = 7
# The quantile knots that are segment boundaries.
_BOUNDARY_KNOT_INDICES = [0, 2, 7, 13, 18, 20]
# The standard deviation of an indicator with prevalence 0.5. Scaling a rare indicator by its own standard deviation
# would give it a prior with huge odds ratios.
_INDICATOR_SCALE = 0.5
# An indicator with a prevalence under 1% gets the prior of one with 1%.
_MIN_INDICATOR_STD_RATIO = 0.2
# Small enough for a block of the design to be transposed within the processor's cache.
_BLOCK_ROW_COUNT = 4096


@dataclass(frozen=True)
class SplineTerm:
    """The basis of one feature: a slope on each of a few segments. Equal slopes give a straight line."""

    feature: int
    # Terms in one group share their prior variances: the levels of a category. A missing indicator has its own group.
    variance_group: int
    knots: FloatArray
    # The knots and the segments' boundaries, in standard deviations.
    scaled_knots: FloatArray
    boundaries: FloatArray
    # The training mean of the scaled feature, clipped to each segment.
    segment_means: FloatArray
    # The fraction of training rows below each knot.
    knot_ranks: FloatArray
    monotonic_constraint: int
    prior_sign: int
    # The slopes that best approximate the input's prior curve; zeros if it has none.
    prior_slopes: FloatArray
    # The prior standard deviation of the slope, relative to that of a numeric feature.
    prior_scale: float

    @property
    def segment_midpoints(self) -> FloatArray:
        """In standard deviations."""
        return (self.boundaries[:-1] + self.boundaries[1:]) / 2

    @cached_property
    def basis_values(self) -> FloatArray:
        """The columns' values at the knots, of shape (n_knots, n_segments)."""
        return self.evaluate_segments(self.knots).T

    def evaluate_segments(self, values: FloatArray) -> FloatArray:
        """Evaluate this term's columns at the feature's `values`, in an array of shape (n_segments, n_values).

        They are centered, and signed so that a positive coefficient follows `prior_sign`.
        """
        columns = _clip_to_segments(np.interp(values, self.knots, self.scaled_knots), self.boundaries)
        columns -= self.segment_means[:, None]
        return -columns if self.prior_sign < 0 else columns

    def compute_ranks(self, features: FloatArray) -> FloatArray:
        """Compute each row's rank in the feature's training distribution, from 0 to 1."""
        return np.interp(features[:, self.feature], self.knots, self.knot_ranks)


@dataclass(frozen=True)
class SplineBasis:
    """The columns of a GAM: those of each term, then those of the interactions."""

    terms: tuple[SplineTerm, ...]
    # The correlation between the terms' linear components.
    correlation: FloatArray
    # One column each: a product of two features' ranks, and whether its coefficient must be non-negative.
    products: tuple[tuple[PairwiseEffect, bool], ...] = ()

    @cached_property
    def term_slices(self) -> list[slice]:
        """The columns of each term."""
        ends = accumulate((len(term.segment_means) for term in self.terms), initial=0)
        return [slice(start, end) for start, end in pairwise(ends)]

    @cached_property
    def term_indices(self) -> IntArray:
        """The term of each column, excluding the products."""
        return np.repeat(np.arange(len(self.terms)), [len(term.segment_means) for term in self.terms])

    @property
    def non_negative_mask(self) -> BoolArray:
        """Whether each column's coefficient must be non-negative."""
        constrained_mask = np.array([term.monotonic_constraint != 0 for term in self.terms])[self.term_indices]
        return np.array([*constrained_mask, *(is_non_negative for _, is_non_negative in self.products)])

    def build_design(self, features: FloatArray) -> FloatArray:
        """Build the design matrix of `features`."""
        design = np.empty((len(features), len(self.term_indices) + len(self.products)))
        for start in range(0, len(features), _BLOCK_ROW_COUNT):
            block = features[start : start + _BLOCK_ROW_COUNT]
            columns = [term.evaluate_segments(block[:, term.feature]) for term in self.terms]
            columns += [product(*block[:, product.features].T)[None] for product, _ in self.products]
            design[start : start + _BLOCK_ROW_COUNT] = np.concatenate(columns).T
        return design

    def with_pairs(self, pairs: list[FeaturePair]) -> "SplineBasis":
        """Return a copy with interaction columns for `pairs`."""
        products = tuple(
            product for first, second in pairs for product in _build_products(self.terms[first], self.terms[second])
        )
        return replace(self, products=products)

    def to_function(self, coefficients: FloatArray, intercept: float) -> AdditiveFunction:
        """Convert fitted coefficients to the equivalent additive function."""
        product_coefficients = coefficients[len(self.term_indices) :]
        main_effects = tuple(
            MainEffect(feature=term.feature, knots=term.knots, knot_values=term.basis_values @ coefficients[columns])
            for term, columns in zip(self.terms, self.term_slices, strict=True)
        )
        pairwise_effects = tuple(
            PairwiseEffect(features=product.features, knots=product.knots, knot_values=weight * product.knot_values)
            for (product, _), weight in zip(self.products, product_coefficients, strict=True)
        )
        return AdditiveFunction(intercept=intercept, main_effects=main_effects, pairwise_effects=pairwise_effects)


def build_basis(data: PreprocessedTarget) -> SplineBasis:
    """Build a basis with one term for each feature and no interactions."""
    row_count, feature_count = data.features.shape
    recorded_mask = ~np.isnan(data.target_data.all_inputs)[data.target_data.row_indices]
    terms = []
    # Each term's prior curve and linear component in each row.
    curve_values = np.empty((feature_count, row_count))
    linear_values = np.empty((feature_count, row_count))
    for feature, input_index in enumerate(data.preprocessor.input_indices):
        values = np.ascontiguousarray(data.features[:, feature])
        term, columns = _build_term(data, feature, values, recorded_mask[:, input_index])
        terms.append(term)
        curve_values[feature] = term.prior_slopes @ columns
        linear_values[feature] = columns.sum(axis=0)
    factors = _compute_curve_factors(curve_values.T, len(np.unique(data.preprocessor.input_indices)))
    scaled_terms = tuple(
        replace(term, prior_slopes=factor * term.prior_slopes) for term, factor in zip(terms, factors, strict=True)
    )
    covariance = linear_values @ linear_values.T
    norms = np.maximum(np.sqrt(covariance.diagonal()), 1e-12)
    return SplineBasis(scaled_terms, covariance / np.outer(norms, norms))


def _compute_curve_factors(curve_values: FloatArray, input_count: int) -> FloatArray:
    """Compute the factor on each term's prior curve, from its centered values, of shape (n_rows, n_terms).

    A predictor's adjusted effect is smaller in a model with more inputs, and smaller still if its curve is correlated
    with other curves, whose sum would count one condition several times.
    """
    covariance = curve_values.T @ curve_values + 1e-9 * np.eye(curve_values.shape[1])
    unique_fractions = np.maximum(np.diag(covariance) / np.maximum(covariance, 0).sum(axis=1), _MIN_UNIQUE_FRACTION)
    input_ratio = max(input_count, _MIN_INPUT_COUNT) / _REFERENCE_INPUT_COUNT
    return CURVE_FACTOR * unique_fractions**REDUNDANCY_EXPONENT * input_ratio**-INPUT_COUNT_EXPONENT


def _build_term(
    data: PreprocessedTarget, feature: int, values: FloatArray, recorded_mask: BoolArray
) -> tuple[SplineTerm, FloatArray]:
    """Build one feature's term from its `values`; also return `evaluate_segments(values)`."""
    kind = data.feature_kinds[feature]
    monotonic_constraint = int(data.monotonic_constraints[feature])
    prior_sign = int(data.prior_signs[feature])
    input_index = int(data.preprocessor.input_indices[feature])
    # Imputed values gather near the mean, so they would narrow the standard deviation that scales the prior.
    sorted_values = np.sort(values[recorded_mask]) if kind == "number" else values[:0]
    if len(sorted_values) and sorted_values[0] < sorted_values[-1]:
        quantiles = sorted_values[np.rint((len(sorted_values) - 1) * _KNOT_QUANTILES).astype(np.intp)]
        # Uniform knots cover a long tail, where the quantiles are too far apart to approximate a logarithm.
        uniform_knots = np.linspace(sorted_values[0], sorted_values[-1], _UNIFORM_KNOT_COUNT)
        knots = np.unique(np.concatenate([quantiles, uniform_knots]))
        knot_ranks = compute_midrank_fraction(np.sort(values), knots)
        scaled_knots = _standardize_knots(knots, sorted_values)
        boundaries = scaled_knots[np.searchsorted(knots, np.unique(quantiles[_BOUNDARY_KNOT_INDICES]))]
        prior_scale = 1.0
    else:
        knots = np.array([0.0, 1.0])
        knot_ranks = knots
        scaled_knots = knots / _INDICATOR_SCALE
        boundaries = scaled_knots
        std, _ = _compute_moments(values)
        # Rare findings tend to have somewhat larger effects.
        prior_scale = INDICATOR_STD_FACTOR * max(std / _INDICATOR_SCALE, _MIN_INDICATOR_STD_RATIO) ** -RARITY_EXPONENT
    columns = _clip_to_segments(np.interp(values, knots, scaled_knots), boundaries)
    segment_means = columns.sum(axis=1) / len(values)
    columns -= segment_means[:, None]
    columns *= prior_sign or 1
    prior_slopes = _fit_prior_slopes(data, feature, values, columns)
    term = SplineTerm(
        feature=feature,
        variance_group=-1 - input_index if kind == "missing_indicator" else input_index,
        knots=knots,
        scaled_knots=scaled_knots,
        boundaries=boundaries,
        segment_means=segment_means,
        knot_ranks=knot_ranks,
        monotonic_constraint=monotonic_constraint,
        prior_sign=prior_sign,
        prior_slopes=np.maximum(prior_slopes, 0) if monotonic_constraint else prior_slopes,
        prior_scale=prior_scale,
    )
    return term, columns


def _clip_to_segments(scaled_values: FloatArray, boundaries: FloatArray) -> FloatArray:
    clipped_values = np.maximum(scaled_values, boundaries[:-1, None])
    return np.minimum(clipped_values, boundaries[1:, None], out=clipped_values)


def _fit_prior_slopes(data: PreprocessedTarget, feature: int, values: FloatArray, columns: FloatArray) -> FloatArray:
    """Fit the centered `columns` to one feature's part of its input's prior curve; zeros if the input has none."""
    kind = data.feature_kinds[feature]
    curve = data.target_data.prior_curves.get(int(data.preprocessor.input_indices[feature]))
    if curve is None or kind == "missing_indicator":
        return np.zeros(len(columns))
    if kind == "level":
        level = data.preprocessor.encoding.features[feature].level
        curve_values = values * (curve.knot_values[level] - curve.knot_values.mean())
    else:
        curve_values = curve(values)
    # The ridge gives a constant column a slope of 0.
    gram_matrix = columns @ columns.T + 1e-9 * np.eye(len(columns))
    return Cholesky(gram_matrix).solve(columns @ (curve_values - curve_values[0])).round(6)


def _standardize_knots(knots: FloatArray, values: FloatArray) -> FloatArray:
    """Express `knots` in standard deviations of `values`, on a log scale if that reduces a right skew."""
    std, skewness = _compute_moments(values)
    if knots[0] >= 0 and skewness > 1:
        log_knots = np.log(knots + (knots[1] if knots[0] == 0 else 0))
        log_std, log_skewness = _compute_moments(np.interp(values, knots, log_knots))
        if abs(log_skewness) < skewness:
            return log_knots / log_std
    return knots / std


def _compute_moments(values: FloatArray) -> tuple[float, float]:
    """Compute the standard deviation and the skewness, which is 0 for constant `values`."""
    deviations = values - values.sum() / len(values)
    std = math.sqrt(deviations @ deviations / len(values))
    deviations /= std or 1
    return std, float(deviations * deviations @ deviations) / len(values)


def build_product_factors(
    u: FloatArray, v: FloatArray, is_u_constrained: bool, is_v_constrained: bool
) -> list[tuple[FloatArray, FloatArray]]:
    """Build the factors of products that together span interactions of either sign between `u` and `v`.

    Both lie between 0 and 1. No product falls as a constrained one of them rises.
    """
    if is_u_constrained and is_v_constrained:
        return [(u, v), (u - 1, 1 - v)]
    if is_u_constrained:
        return [(u - 0.5, v), (u - 0.5, 1 - v)]
    if is_v_constrained:
        return [(u, v - 0.5), (1 - u, v - 0.5)]
    return [(u - 0.5, v - 0.5)]


def _build_products(first: SplineTerm, second: SplineTerm) -> list[tuple[PairwiseEffect, bool]]:
    """Build the rank products of two terms, each with whether its coefficient must be non-negative."""
    u, v = (term.knot_ranks if term.monotonic_constraint >= 0 else 1 - term.knot_ranks for term in (first, second))
    factors = build_product_factors(u, v, first.monotonic_constraint != 0, second.monotonic_constraint != 0)
    features = (first.feature, second.feature)
    knots = (first.knots, second.knots)
    return [
        (PairwiseEffect(features=features, knots=knots, knot_values=np.outer(*factor_pair)), len(factors) > 1)
        for factor_pair in factors
    ]
