"""The parts of a site's summary that come from models: adjustments, effects and the score for non-additivity."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import numpy as np

from gibleed.clinical.patients import Patients
from gibleed.disclosure import count_patients, is_small_count
from gibleed.methods.training_data import TrainingData
from gibleed.model.inputs import encode_inputs
from gibleed.model.model import Model
from gibleed.model.predictors import RawPredictor
from gibleed.pooling.likelihood import SiteLikelihood
from gibleed.pooling.nonadditivity import compute_nonadditivity_score
from gibleed.pooling.regression import PooledData
from gibleed.pooling.site_effects import Scorer, find_hidden_bins, fit_site_effects, select_reference_bin
from gibleed.pooling.summary import NonadditivityScore, OutcomeSummary, ProductSummary, TargetSummary
from gibleed.pooling.synthesis import BinnedRows
from gibleed.study.schema import ProductName
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

TargetT = TypeVar("TargetT", bound=TargetSummary)


@dataclass(frozen=True)
class SiteFitter:
    """Completes the targets of a summary that has only its tables.

    Attributes
    ----------
    real_rows : BinnedRows
        The summary, and the rows that it tabulates.
    site_data : PooledData
        The summary's synthetic rows.
    subset_masks : mapping of {str: ndarray of shape (n_rows,)}
        The real rows in each of the summary's subsets.
    training_data : TrainingData
        The real rows, before binning.
    base_model : Model or None
        The first round's model, if this is the second.
    """

    real_rows: BinnedRows
    site_data: PooledData
    subset_masks: Mapping[str, BoolArray]
    training_data: TrainingData
    base_model: Model | None

    def fit_outcome(self, name: str, bin_codes: Mapping[str, IntArray]) -> OutcomeSummary:
        """Return the outcome's complete summary. `bin_codes` are the bins of `training_data`, with no row swapped."""
        outcome = self.real_rows.summary.outcomes[name]
        if not outcome.numerators:
            return outcome
        base_outcome = self.base_model.outcomes.get(name) if self.base_model else None
        base_predictor = base_outcome.risk_model.raw_predictor if base_outcome else None
        (synthetic_rows,) = self.site_data.site_rows
        table_scorer = self._build_table_scorer(name, outcome)
        update = {
            "effects": fit_site_effects(name, self.training_data, bin_codes, synthetic_rows, table_scorer),
            "nonadditivity": self._score_nonadditivity(name, base_predictor) if base_predictor else None,
        }
        return self._add_adjustments(outcome, base_predictor, table_scorer).model_copy(update=update)

    def fit_product(self, name: ProductName) -> ProductSummary:
        """Return the product's complete summary."""
        product = self.real_rows.summary.products[name]
        base_product = self.base_model.products.get(name) if self.base_model else None
        base_predictors = (base_product.raw_predictors if base_product else ()) or (None, None)
        targets = {"any_dose": product.any_dose, "dose": product.dose}
        update = {
            key: self._add_adjustments(target, base_predictor, self._build_table_scorer(name, target))
            for (key, target), base_predictor in zip(targets.items(), base_predictors, strict=True)
            if target.numerators
        }
        return product.model_copy(update=update)

    def _build_table_scorer(self, name: str, target: TargetSummary) -> Scorer:
        """Return the scores of a model of the target's released tables, which is fitted on first use."""
        likelihood = SiteLikelihood(self.site_data.site_rows[0], target)
        fit_predictor = cache(partial(self.site_data.fit_predictor, name, {0: likelihood}))

        def predict_scores(patients: Patients) -> FloatArray:
            return fit_predictor()(encode_inputs(self.site_data.inputs, patients).values)

        return predict_scores

    def _add_adjustments(self, target: TargetT, base_predictor: RawPredictor | None, table_scorer: Scorer) -> TargetT:
        """Add each moment's expected sum over the real rows of the denominator, less the synthetic sum.

        The working model is the base model's, or else that of the summary's own tables. Either way the adjustments
        depend on the outcomes only through numbers that are published.
        """
        assert target.denominator
        likelihood = SiteLikelihood(self.site_data.site_rows[0], target)
        row_mask = self.subset_masks[target.denominator]

        def compute_expected_sums(rows: BinnedRows, weights: FloatArray) -> FloatArray:
            if self.base_model and base_predictor and base_predictor.preprocessor:
                scores = base_predictor(self.base_model.encode_patients(rows.patients))
            else:
                scores = table_scorer(rows.patients)
            return (weights * likelihood.compute_probabilities(scores, weights).sum(axis=1)) @ rows.build_moments()

        differences = compute_expected_sums(self.real_rows, row_mask.astype(float))
        differences -= compute_expected_sums(likelihood.rows, likelihood.weights)
        published_mask = ~np.isnan(likelihood.limits.sum(axis=(0, 1)))
        patient_ids = self.training_data.cohort.patient_ids
        # A sum over few patients would describe them, and one over few others would describe those.
        for index, moment in enumerate(self.real_rows.build_moments().T):
            for mask in (row_mask & (moment != 0), row_mask & (moment == 0)):
                published_mask[index] &= not is_small_count(count_patients(patient_ids[mask]))
        values = iter(np.where(published_mask, differences.round(1) + 0.0, np.nan).tolist())
        adjustments = {
            name: tuple(None if np.isnan(value := next(values)) else value for _ in range(spec.bin_moments.shape[1]))
            for name, spec in self.real_rows.summary.tabulated_inputs.items()
        }
        return target.model_copy(update={"adjustments": adjustments})

    def _score_nonadditivity(self, name: str, base_predictor: RawPredictor) -> NonadditivityScore | None:
        """Compute the score from the tabulated rows, with the same rare groups hidden as from the effects."""
        assert self.base_model
        summary = self.real_rows.summary
        cohort = self.training_data.cohort
        bin_codes = dict(self.real_rows.bin_codes)
        for input_name, hidden_mask in find_hidden_bins(summary, name, bin_codes, cohort.patient_ids).items():
            reference_bin = select_reference_bin(summary.inputs[input_name], hidden_mask)
            bin_codes[input_name] = np.where(hidden_mask[bin_codes[input_name]], reference_bin, bin_codes[input_name])
        inputs = self.base_model.encode_patients(BinnedRows(summary, bin_codes).patients)
        row_mask = ~np.isnan(cohort.outcomes[name])
        return compute_nonadditivity_score(
            base_predictor, inputs[row_mask], cohort.outcomes[name][row_mask], cohort.patient_ids[row_mask]
        )
