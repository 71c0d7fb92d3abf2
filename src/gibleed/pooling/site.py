"""Building one hospital's summary from its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gibleed.clinical.derived import get_derivations
from gibleed.cohort.cohort import Cohort
from gibleed.cohort.prediction_input import build_input_schema
from gibleed.disclosure import MIN_GROUP_PATIENTS, compute_year_range, count_patients, is_reportable, is_small_count
from gibleed.evaluation.overlap import build_comparable_histograms
from gibleed.exceptions import InputError
from gibleed.methods.training_data import TrainingData, compute_any_dose_target
from gibleed.model.model import Model
from gibleed.model.serialization import compute_checksum
from gibleed.pooling.binning import bin_doses, bin_input
from gibleed.pooling.compatibility import merge_studies
from gibleed.pooling.correlations import summarize_correlations
from gibleed.pooling.regression import PooledData
from gibleed.pooling.site_fitting import SiteFitter
from gibleed.pooling.summary import (
    ALL_ROWS,
    BinarySummary,
    Count,
    InputSummary,
    OutcomeSummary,
    ProductSummary,
    SiteSummary,
    Subset,
    TargetSummary,
    select_tabulated_inputs,
)
from gibleed.pooling.suppression import TableSuppressor, replace_isolated_rows
from gibleed.pooling.synthesis import BinnedRows, synthesize_rows
from gibleed.study.schema import DirectionName, ProductName, Study
from gibleed.utils.parallel import ProgressCallback, ignore_progress, limit_to_one_thread
from gibleed.utils.typing import BoolArray, IntArray

# The recipients are split at the doses nearest to these fractions of them.
DOSE_SPLIT_FRACTIONS = (0.4, 0.75)


def summarize_site(
    study: Study,
    cohort: Cohort,
    site: str,
    base_model: Model | None = None,
    progress: ProgressCallback = ignore_progress,
) -> SiteSummary:
    """Summarize `cohort` under the name `site`. With the `base_model` of a first round, this is the second."""
    progress("Tabulating", 0, 1)
    patient_ids = cohort.patient_ids
    training_data = TrainingData(study, cohort)
    inputs, bin_codes = _summarize_inputs(training_data)
    tabulated_inputs = select_tabulated_inputs(inputs)
    if not tabulated_inputs:
        raise InputError(
            f"No predictor has two values that {MIN_GROUP_PATIENTS} patients share; expected at least one. Add "
            "predictors or patients.",
            code="summary.no_usable_predictors",
        )
    subsets = _SubsetRegistry(patient_ids)
    # The tables of earlier subsets have fewer ranges, so composites come last.
    outcomes = {
        name: _summarize_outcome(study, cohort, name, subsets)
        for name in sorted(study.outcomes, key=lambda name: (len(study.get_component_outcomes(name)), name))
    }
    products = {name: _summarize_product(study, cohort, name, subsets) for name in sorted(study.doses)}
    swapped_codes = replace_isolated_rows(bin_codes, list(subsets.masks.values()), patient_ids)
    suppressors = {
        name: TableSuppressor(spec, swapped_codes[name], patient_ids) for name, spec in tabulated_inputs.items()
    }
    histograms: Any = build_comparable_histograms(
        {
            name: cohort.patients.get_column(name)
            for name, spec in tabulated_inputs.items()
            if spec.kind != "category" and not spec.is_derived
        }
    )
    summary = SiteSummary(
        site=site,
        round=2 if base_model else 1,
        base_model=compute_checksum(base_model) if base_model else None,
        bleed=study.data.bleed,
        moment=study.data.moment,
        simulated=study.data.simulated,
        row_count=cohort.row_count,
        patient_count=count_patients(patient_ids),
        years=None if cohort.dates is None else compute_year_range(cohort.dates, patient_ids),
        instability=study.instability,
        inputs=inputs,
        outcomes={name: outcomes[name] for name in study.outcomes},
        products={name: products[name] for name in study.doses},
        subsets={
            name: Subset(
                row_count=int(mask.sum()),
                inputs={input_name: suppressor.tabulate(mask) for input_name, suppressor in suppressors.items()},
            )
            for name, mask in subsets.masks.items()
            if name != ALL_ROWS
        },
        correlations=summarize_correlations(tabulated_inputs, swapped_codes, patient_ids),
        overlap_histograms=histograms,
        input_schema=build_input_schema(study),
    )
    with limit_to_one_thread():
        site_data = PooledData(merge_studies([summary]), [synthesize_rows(summary)])
        progress("Tabulating", 1, 1)
        fitter = SiteFitter(BinnedRows(summary, swapped_codes), site_data, subsets.masks, training_data, base_model)
        target_count = len(outcomes) + len(products)
        for index, name in enumerate(study.outcomes):
            progress("Fitting", index, target_count)
            outcomes[name] = fitter.fit_outcome(name, bin_codes)
        for index, name in enumerate(study.doses, start=len(outcomes)):
            progress("Fitting", index, target_count)
            products[name] = fitter.fit_product(name)
        progress("Fitting", target_count, target_count)
    return summary.model_copy(
        update={
            "outcomes": {name: outcomes[name] for name in study.outcomes},
            "products": {name: products[name] for name in study.doses},
        }
    )


def _summarize_inputs(training_data: TrainingData) -> tuple[dict[str, InputSummary], dict[str, IntArray]]:
    study = training_data.study
    inputs = {}
    bin_codes = {}
    for model_input, values in zip(training_data.inputs, training_data.input_values.T, strict=True):
        name = model_input.name
        if model_input.components and get_derivations()[name].rule in ("any", "count"):
            # With its components' counts, its own would give the number of patients who have several of them.
            values = np.full(len(values), np.nan)
        summary, bin_codes[name] = bin_input(model_input, values, training_data.cohort.patient_ids)
        spec = study.predictors[name]
        directions: Mapping[str, DirectionName] = (
            dict.fromkeys([*study.outcomes, *study.doses], spec.direction)
            if isinstance(spec.direction, str)
            else spec.direction or {}
        )
        update = {"is_derived": bool(model_input.components), "directions": directions, "required": spec.required}
        inputs[name] = summary.model_copy(update=update)
    return inputs, bin_codes


class _SubsetRegistry:
    """The subsets that a summary describes. Equal subsets are described once."""

    def __init__(self, patient_ids: IntArray) -> None:
        self.patient_ids = patient_ids
        self.masks = {ALL_ROWS: np.ones(len(patient_ids), dtype=bool)}

    def add_target(self, name: str, row_mask: BoolArray, numerator_masks: Mapping[str, BoolArray]) -> TargetSummary:
        """Register the denominator `name`, and those numerators that leave enough patients on each side."""
        if not is_reportable(self.patient_ids[row_mask]):
            return TargetSummary(denominator=None)
        denominator = self._add_subset(name, row_mask)
        numerators = [
            self._add_subset(numerator_name, mask)
            for numerator_name, mask in numerator_masks.items()
            if is_reportable(self.patient_ids[mask]) and is_reportable(self.patient_ids[row_mask & ~mask])
        ]
        return TargetSummary(denominator=denominator, numerators=tuple(numerators))

    def add_binary_target(self, name: str, row_mask: BoolArray, event_mask: BoolArray) -> BinarySummary:
        """Register the subsets of a binary target, and count its rows and events."""
        target = self.add_target(f"{name}: recorded", row_mask, {f"{name}: yes": event_mask})
        row_count = int(row_mask.sum())
        if target.denominator is None:
            return BinarySummary(denominator=None, row_count=self._censor_count(row_mask), event_count=None)
        event_count = self._censor_count(event_mask)
        if isinstance(event_count, int) and is_small_count(count_patients(self.patient_ids[row_mask & ~event_mask])):
            event_count = f"{row_count - MIN_GROUP_PATIENTS + 1}-{row_count - 1}"
        return BinarySummary(**target.model_dump(), row_count=row_count, event_count=event_count)

    def _censor_count(self, row_mask: BoolArray) -> Count:
        is_small = is_small_count(count_patients(self.patient_ids[row_mask]))
        return f"1-{MIN_GROUP_PATIENTS - 1}" if is_small else int(row_mask.sum())

    def _add_subset(self, name: str, row_mask: BoolArray) -> str:
        name = next((known_name for known_name, mask in self.masks.items() if np.array_equal(mask, row_mask)), name)
        self.masks[name] = row_mask
        return name


def _summarize_outcome(study: Study, cohort: Cohort, name: str, subsets: _SubsetRegistry) -> OutcomeSummary:
    spec = study.outcomes[name]
    observed = cohort.outcomes[name]
    target = subsets.add_binary_target(name, ~np.isnan(observed), observed == 1)
    return OutcomeSummary(
        **dict(target), within=spec.within, any_of=tuple(spec.any_of), threshold=spec.threshold, is_primary=spec.primary
    )


def _summarize_product(study: Study, cohort: Cohort, name: ProductName, subsets: _SubsetRegistry) -> ProductSummary:
    spec = study.doses[name]
    _, eligible_mask = compute_any_dose_target(cohort, name, spec.when)
    recipient_mask = eligible_mask & (cohort.doses[name] > 0)
    any_dose = subsets.add_binary_target(name, eligible_mask, recipient_mask)
    dose_codes = np.full(cohort.row_count, -1)
    dose_groups, dose_codes[recipient_mask] = bin_doses(
        cohort.doses[name][recipient_mask], cohort.patient_ids[recipient_mask]
    )
    numerator_masks = {}
    if len(dose_groups) > 1:
        fractions = np.cumsum([group.row_count for group in dose_groups[:-1]]) / recipient_mask.sum()
        for code in sorted({int(np.abs(fractions - fraction).argmin()) for fraction in DOSE_SPLIT_FRACTIONS}):
            numerator_masks[f"{name}: above the dose group of {dose_groups[code].mean_dose:g}"] = dose_codes > code
    return ProductSummary(
        unit=spec.converted_unit,
        ml_per_unit=spec.ml_per_unit,
        equals=spec.equals,
        when=spec.when,
        any_dose=any_dose,
        dose=subsets.add_target(f"{name}: yes", recipient_mask, numerator_masks),
        dose_groups=dose_groups,
    )
