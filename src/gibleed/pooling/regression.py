"""The default method's GAM, fitted to sites' tables and effects in place of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gibleed.clinical.patients import Patients
from gibleed.cohort.cohort import Cohort
from gibleed.methods.algorithms.clinical import preprocess_clinical
from gibleed.methods.core.cumulative_logit import (
    QuadraticApproximation,
    solve_bounded_quadratic,
)
from gibleed.methods.core.factor_prior import FactorPrior
from gibleed.methods.core.gam import GamFitter
from gibleed.methods.core.linear_algebra import Information
from gibleed.methods.core.preprocessing import MIN_INFORMATIVE_MISSINGNESS_Z, PreprocessedTarget, preprocess_target
from gibleed.methods.core.spline_basis import build_basis
from gibleed.methods.target_data import TargetData
from gibleed.methods.training_data import TrainingData
from gibleed.model.inputs import ModelInput, encode_inputs
from gibleed.model.predictors import RawPredictor
from gibleed.pooling.effects import average_effects
from gibleed.pooling.likelihood import SiteLikelihood
from gibleed.pooling.summary import MISSING_LABEL
from gibleed.pooling.synthesis import MIN_SYNTHETIC_ROWS, BinnedRows
from gibleed.study.schema import Study
from gibleed.utils.typing import FloatArray, IntArray

MAX_REFERENCE_ROWS = 6000
# The weight of the sites' own effects against the tables' fit, and the most by which their shrinkage is undone.
EFFECT_WEIGHT = 0.4
MAX_EFFECT_SCALE = 2.0
# Of the prior's precision. It settles only the coefficients that the reference rows leave undetermined.
_BLEND_PENALTY_FRACTION = 0.01
_MAX_SCORING_STEPS = 12
# The root mean square change in the scores at which a step is shortened, and at which fitting stops.
_MAX_STEP_SIZE = 1.0
_MIN_STEP_SIZE = 0.02


@dataclass(frozen=True)
class PooledData:
    """The synthetic rows of all sites, and the study that they have in common."""

    study: Study
    site_rows: Sequence[BinnedRows]

    @cached_property
    def _reference_indices(self) -> list[IntArray]:
        """The rows of each site that together have the sites in proportion."""
        row_counts = np.array([rows.summary.row_count for rows in self.site_rows])
        total = np.clip(row_counts.sum(), MIN_SYNTHETIC_ROWS, MAX_REFERENCE_ROWS)
        sample_sizes = np.ceil(total * row_counts / row_counts.sum()).astype(np.int64)
        return [np.arange(size) % rows.patients.size for rows, size in zip(self.site_rows, sample_sizes, strict=True)]

    @cached_property
    def training_data(self) -> TrainingData:
        """The reference sample, from which inputs are described, clipped and imputed. Its targets are placeholders."""
        samples = [rows.patients.take(i) for rows, i in zip(self.site_rows, self._reference_indices, strict=True)]
        patients = concatenate_patients(samples, list(self.study.predictors))
        placeholders = np.ones(patients.size)
        cohort = Cohort(
            patients=patients,
            outcomes=dict.fromkeys(self.study.outcomes, placeholders),
            doses=dict.fromkeys(self.study.doses, placeholders),
            row_numbers=np.arange(patients.size),
            patient_ids=np.arange(patients.size),
            group_labels={},
            dates=None,
            holdout_mask=np.zeros(patients.size, dtype=bool),
        )
        return TrainingData(self.study, cohort)

    @cached_property
    def inputs(self) -> tuple[ModelInput, ...]:
        """The model's inputs, each number with the widest of the sites' ranges."""
        inputs = []
        for model_input in self.training_data.inputs:
            specs = [rows.summary.inputs.get(model_input.name) for rows in self.site_rows]
            ends = [end for spec in specs if spec for end in spec.estimated_range or ()]
            if ends and (quantiles := model_input.quantiles):
                quantiles = (min(*ends, quantiles[1]), *quantiles[1:-1], max(*ends, quantiles[-2]))
                model_input = model_input.model_copy(update={"quantiles": quantiles})
            inputs.append(model_input)
        return tuple(inputs)

    @cached_property
    def reference_inputs(self) -> FloatArray:
        """The model's inputs for the reference sample."""
        return encode_inputs(self.inputs, self.training_data.cohort.patients).values

    def encode_rows(self, rows: BinnedRows) -> FloatArray:
        """Return the model's inputs for one site's rows."""
        return encode_inputs(self.inputs, rows.patients).values

    def fit_predictor(self, target: str, likelihoods: Mapping[int, SiteLikelihood]) -> RawPredictor:
        """Fit the GAM of `target`, with no intercept, to the `likelihoods` of some sites, by site index."""
        data = self._preprocess(target, likelihoods)
        basis = build_basis(data)
        fitter = GamFitter(basis)
        sites = [
            (likelihood, basis.build_design(data.preprocessor(self.encode_rows(likelihood.rows))))
            for likelihood in likelihoods.values()
            if likelihood.target.numerators
        ]
        reference_design = basis.build_design(data.features)

        def approximate_likelihood(coefficients: FloatArray) -> QuadraticApproximation:
            terms = [likelihood.compute_derivatives(design, coefficients) for likelihood, design in sites]
            gradient, information = (np.sum(term, axis=0) for term in zip(*terms, strict=True))
            return QuadraticApproximation(coefficients, gradient, Information(information))

        def maximize_posterior(
            approximation: QuadraticApproximation, prior: FactorPrior
        ) -> tuple[FloatArray, QuadraticApproximation]:
            for _ in range(_MAX_SCORING_STEPS):
                start = approximation.center
                step = approximation.maximize_posterior(prior) - start
                step_size = float((reference_design @ step).std())
                coefficients = np.maximum(start + step / max(1, step_size / _MAX_STEP_SIZE), prior.lower_bounds)
                if step_size < _MIN_STEP_SIZE:
                    break
                approximation = approximate_likelihood(coefficients)
            return coefficients, approximation

        prior = fitter.initial_prior
        coefficients = np.maximum(prior.mean, prior.lower_bounds)
        if sites:
            _, approximation = maximize_posterior(approximate_likelihood(coefficients), prior)
            coefficients, _ = maximize_posterior(approximation, fitter.select_prior(approximation))
        coefficients = self._blend_effects(likelihoods, reference_design, data, replace(prior, mean=coefficients))
        return data.build_predictor(basis.to_function(coefficients, 0))

    def _blend_effects(
        self,
        likelihoods: Mapping[int, SiteLikelihood],
        design: FloatArray,
        data: PreprocessedTarget,
        fit: FactorPrior,
    ) -> FloatArray:
        """Move the tables' coefficients, `fit.mean`, toward the sites' own effects, within `fit.lower_bounds`."""
        weighted_sites = [(site, site.minority_count) for site in likelihoods.values() if site.target.numerators]
        sites = [
            (site.rows.summary.inputs, site.target.effects, count)
            for site, count in weighted_sites
            if site.target.effects
        ]
        if not sites:
            return fit.mean
        patients = self.training_data.cohort.patients.take(data.target_data.row_indices)
        site_scores = average_effects(patients, sites)
        table_scores = design @ fit.mean
        scale = np.clip(table_scores.std() / max(site_scores.std(), 1e-9), 1, MAX_EFFECT_SCALE)
        weight = EFFECT_WEIGHT * sum(count for *_, count in sites) / sum(count for _, count in weighted_sites)
        residuals = weight * (scale * site_scores - table_scores)
        centred_design = design - design.mean(axis=0)
        information = centred_design.T @ centred_design + _BLEND_PENALTY_FRACTION * fit.precision
        rhs = centred_design.T @ residuals + information @ fit.mean
        return solve_bounded_quadratic(information, rhs, fit.lower_bounds, fit.mean)

    def _preprocess(self, target: str, likelihoods: Mapping[int, SiteLikelihood]) -> PreprocessedTarget:
        """Preprocess as `train` does, but choose the missing indicators from the tables."""
        target_data = self._build_target(target, likelihoods)
        preprocessor = preprocess_clinical(target_data).preprocessor
        z_scores = _compute_missingness_z_scores([site for site in likelihoods.values() if site.target.numerators])
        indicator_inputs = tuple(
            index
            for index in np.unique(preprocessor.encoding.input_indices).tolist()
            if z_scores.get(self.inputs[index].name, 0) > MIN_INFORMATIVE_MISSINGNESS_Z
            and not self.inputs[index].components
        )
        preprocessor = preprocessor.model_copy(update={"missing_indicator_inputs": indicator_inputs})
        return preprocess_target(target_data, preprocessor, missing_indicator_sign=1)

    def _build_target(self, target: str, likelihoods: Mapping[int, SiteLikelihood]) -> TargetData:
        """Resample the reference rows to the target's denominator, from which the knots and the centring are taken."""
        training_data = self.training_data
        if target in self.study.outcomes:
            target_data = training_data.build_outcome_target(target)
        else:
            target_data = training_data.build_dose_target(next(name for name in self.study.doses if name == target))
        site_weights = [
            likelihoods[site].weights[indices] * self.site_rows[site].patients.size / len(indices)
            if site in likelihoods
            else np.zeros(len(indices))
            for site, indices in enumerate(self._reference_indices)
        ]
        cumulative_weights = np.concatenate(site_weights).cumsum()
        row_count = len(cumulative_weights)
        positions = (np.arange(row_count) + 0.5) / row_count * cumulative_weights[-1]
        row_indices = np.searchsorted(cumulative_weights, positions)
        return replace(target_data, row_indices=row_indices, observed=(np.arange(row_count) % 2).astype(float))


def concatenate_patients(samples: Sequence[Patients], names: Sequence[str]) -> Patients:
    """Stack sites' rows. Levels that differ only in case are one level."""
    values = {}
    levels = {}
    for name in names:
        columns = [sample.get_column(name) for sample in samples]
        if any(name in sample.levels for sample in samples):
            all_levels = sorted(level for sample in samples for level in sample.levels.get(name, ()))
            levels[name] = tuple(sorted({level.casefold(): level for level in all_levels}.values()))
            merged_input = ModelInput(name=name, label=name, kind="category", levels=levels[name])
            columns = [
                merged_input.recode_levels(column, sample.levels.get(name, ()))
                for column, sample in zip(columns, samples, strict=True)
            ]
        values[name] = np.concatenate(columns)
    return Patients(sum(sample.size for sample in samples), values, levels)


def _compute_missingness_z_scores(likelihoods: Sequence[SiteLikelihood]) -> dict[str, float]:
    """Test, within sites, whether the response is higher where each input is missing."""
    totals: dict[str, FloatArray] = {}
    for likelihood in likelihoods:
        rows = likelihood.rows
        residuals, variances = likelihood.compute_marginal_tests()
        offset = 0
        for name, summary in rows.summary.tabulated_inputs.items():
            index = offset + len(summary.groups) - 1
            if summary.groups[-1].label == MISSING_LABEL and not np.isnan(residuals[index]):
                totals[name] = totals.get(name, 0) + np.array([residuals[index], variances[index]])
            offset += summary.bin_moments.shape[1]
    return {name: residual / np.sqrt(max(variance, 1e-9)) for name, (residual, variance) in totals.items()}
