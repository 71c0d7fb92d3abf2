"""The effects of the default method, fitted to one site's rows, as one number for each bin of each input."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from gibleed.clinical.patients import Patients
from gibleed.disclosure import count_patients_by_code
from gibleed.methods.algorithms.clinical import fit_risk
from gibleed.methods.fallbacks import MIN_PATIENTS_PER_CLASS, count_patients_by_class
from gibleed.methods.training_data import TrainingData
from gibleed.model.inputs import encode_inputs
from gibleed.pooling.binning import decode_patients
from gibleed.pooling.effects import BinEffects
from gibleed.pooling.summary import InputSummary, SiteSummary
from gibleed.pooling.synthesis import BinnedRows
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# Returns a model's log-odds for each patient, up to a constant.
Scorer = Callable[[Patients], FloatArray]
# The fitted effect of a smaller group would nearly determine a count of events that its table withholds.
MIN_FITTED_GROUP_PATIENTS = 20
# In synthetic rows. It shrinks each effect toward its value when the other inputs are at their commonest values.
_RIDGE_PENALTY = 1.0


def fit_site_effects(
    outcome: str, training_data: TrainingData, bin_codes: Mapping[str, IntArray], rows: BinnedRows, table_scorer: Scorer
) -> BinEffects:
    """Return the effects on `outcome`, or none if it is too rare to fit.

    Parameters
    ----------
    outcome : str
        The outcome's name.
    training_data : TrainingData
        The site's rows.
    bin_codes : mapping of {str: ndarray of shape (n_rows,)}
        The bin of each of those rows, by input.
    rows : BinnedRows
        The site's summary and synthetic rows.
    table_scorer : callable
        The scores of a model of the released tables alone. A rare group with a withheld count is hidden from the fit,
        and takes its effect from these.
    """
    target_data = training_data.build_outcome_target(outcome)
    if min(count_patients_by_class(target_data.observed, target_data.patient_ids)) < MIN_PATIENTS_PER_CLASS:
        return {}
    inputs = rows.summary.tabulated_inputs
    hidden_masks = find_hidden_bins(rows.summary, outcome, bin_codes, training_data.cohort.patient_ids)
    if all(name in hidden_masks and np.count_nonzero(~hidden_masks[name]) < 2 for name in inputs):
        return {}
    reference_bins = {name: select_reference_bin(inputs[name], mask) for name, mask in hidden_masks.items()}

    patients = training_data.cohort.patients
    values = dict(patients.values)
    for name, mask in hidden_masks.items():
        reference_values, counts = np.unique(values[name][bin_codes[name] == reference_bins[name]], return_counts=True)
        values[name] = np.where(mask[bin_codes[name]], reference_values[counts.argmax()], values[name])
    # This omits the derived flags, which would show the hidden groups of their components.
    predictors = {name: spec for name, spec in training_data.study.predictors.items() if name in inputs}
    visible_data = TrainingData(
        training_data.study.model_copy(update={"predictors": predictors}),
        replace(training_data.cohort, patients=replace(patients, values=values)),
    )
    risk_model = fit_risk(visible_data.build_outcome_target(outcome)).risk_model
    effects = _tabulate_effects(
        rows,
        lambda patients: risk_model.calibration(
            risk_model.raw_predictor(encode_inputs(visible_data.inputs, patients).values)
        ),
    )

    if hidden_masks:
        table_effects = _tabulate_effects(rows, table_scorer)
        for name, mask in hidden_masks.items():
            offset = effects[name][reference_bins[name]] - table_effects[name][reference_bins[name]]
            effects[name][mask] = table_effects[name][mask] + offset
    return {
        name: tuple(((effects[name] - np.average(effects[name], weights=summary.bin_counts)).round(2) + 0.0).tolist())
        for name, summary in inputs.items()
    }


def find_hidden_bins(
    summary: SiteSummary, outcome: str, bin_codes: Mapping[str, IntArray], patient_ids: IntArray
) -> dict[str, BoolArray]:
    """Return, for each discrete input that has any, the bins of its rare groups whose count of events is not exact."""
    (numerator,) = summary.outcomes[outcome].numerators
    masks = {}
    for name, spec in summary.tabulated_inputs.items():
        if spec.is_continuous:
            continue
        counts = summary.subsets[numerator].inputs[name].row_counts.values()
        rare_mask = count_patients_by_code(spec.bin_groups[bin_codes[name]], patient_ids) < MIN_FITTED_GROUP_PATIENTS
        hidden_mask = rare_mask & np.array([not isinstance(count, int) for count in counts])
        if hidden_mask.any():
            masks[name] = hidden_mask[spec.bin_groups]
    return masks


def select_reference_bin(summary: InputSummary, hidden_mask: BoolArray) -> int:
    """Return the bin that replaces the hidden ones: the largest that is not hidden, if there is one."""
    return int(np.where(hidden_mask, 0, summary.bin_counts).argmax())


def _tabulate_effects(rows: BinnedRows, predict_scores: Scorer) -> dict[str, FloatArray]:
    """Return the additive effects of the bins that best reproduce a model's scores for the synthetic `rows`.

    With many inputs the bins outnumber the rows. So the fit only corrects the effects that changing one input at a time
    gives, for the model's interactions and imputation.
    """
    inputs = rows.summary.tabulated_inputs
    bin_offsets = np.cumsum([0, *(len(summary.bin_counts) for summary in inputs.values())])
    bin_count = bin_offsets[-1]
    probe_codes = {name: np.zeros(bin_count, dtype=np.int64) for name in rows.bin_codes}
    for (name, summary), (start, stop) in zip(inputs.items(), pairwise(bin_offsets), strict=True):
        probe_codes[name][:] = select_reference_bin(summary, np.isnan(summary.bin_values))
        probe_codes[name][start:stop] = np.arange(stop - start)
    effects = predict_scores(decode_patients(rows.summary.inputs, probe_codes))

    column_indices = np.column_stack([rows.bin_codes[name] for name in inputs]) + bin_offsets[:-1]
    row_offsets = np.arange(len(column_indices) + 1) * len(inputs)
    shape = (len(column_indices), bin_count)
    design = sparse.csr_array((np.ones(column_indices.size), column_indices.ravel(), row_offsets), shape)
    residuals = predict_scores(rows.patients) - design @ effects
    effects = effects + lsqr(design, residuals - residuals.mean(), damp=np.sqrt(_RIDGE_PENALTY))[0]
    return dict(zip(inputs, np.split(effects, bin_offsets[1:-1]), strict=True))
