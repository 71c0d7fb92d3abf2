"""`TrainingData`: a study with its training cohort, from which the `TargetData` of each target is built."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gibleed.clinical.derived import get_components
from gibleed.clinical.patients import Patients
from gibleed.clinical.priors import Direction
from gibleed.clinical.variables import find_variable, format_custom_label
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import microaggregate_amounts
from gibleed.methods.core.group_weights import assign_groups
from gibleed.methods.directions import build_prior_effects, resolve_directions, resolve_prior_curves
from gibleed.methods.inputs import anonymize_input, describe_input, extrapolate_input_range
from gibleed.methods.target_data import TargetData
from gibleed.model.inputs import ModelInput, encode_inputs
from gibleed.study.schema import ProductName, Study
from gibleed.utils.text import capitalize_label
from gibleed.utils.typing import BoolArray, FloatArray, IntArray


def compute_any_dose_target(cohort: Cohort, product: str, when: str | None) -> tuple[FloatArray, BoolArray]:
    """Return whether each row received any of `product`, and a mask of the rows in which that is modelled.

    Those are the rows with a recorded dose and, if `when` names an outcome, with that outcome.
    """
    doses = cohort.doses[product]
    eligible_mask = ~np.isnan(doses)
    if when:
        eligible_mask &= cohort.outcomes[when] == 1
    return (doses > 0).astype(float), eligible_mask


def anonymize_doses(cohort: Cohort, product: str) -> FloatArray:
    """Return the product's doses with the positive ones microaggregated; those are NaN if too few patients had any."""
    doses = cohort.doses[product].copy()
    recipient_mask = doses > 0
    doses[recipient_mask] = microaggregate_amounts(doses[recipient_mask], cohort.patient_ids[recipient_mask])
    return doses


@dataclass(frozen=True)
class TrainingData:
    """A study and the cohort on which to fit it. `use_constraints` and `excluded_pairs` are for ablation."""

    study: Study
    cohort: Cohort
    use_constraints: bool = True
    excluded_pairs: frozenset[frozenset[str]] = frozenset()

    @cached_property
    def _anonymized_patients(self) -> Patients:
        """The only values that methods receive, so that no knot, limit or split point is one patient's value."""
        patients = self.cohort.patients
        columns = {
            name: anonymize_input(self.study.get_kind(name), patients.get_column(name), self.cohort.patient_ids)
            for name in self.study.predictors
        }
        return Patients(patients.size, columns, patients.levels)

    @cached_property
    def inputs(self) -> tuple[ModelInput, ...]:
        """The predictors, sorted by name so that their order in the study file does not affect the model."""
        return tuple(self._describe_predictor(name) for name in sorted(self.study.predictors))

    @cached_property
    def input_values(self) -> FloatArray:
        """The anonymized values, of shape (n_rows, n_inputs)."""
        return encode_inputs(self.inputs, self._anonymized_patients).values

    @cached_property
    def group_ids(self) -> IntArray:
        """Each row's stratum of hospital, cause and period."""
        labels = self.cohort.group_labels
        label_columns = [labels[name] for name in ("site", "cause", "period") if name in labels]
        return assign_groups(label_columns, self.cohort.row_count)

    @cached_property
    def _directions(self) -> dict[str, dict[str, Direction]]:
        """The direction of each predictor, by target."""
        return {target: resolve_directions(self.study, target) for target in (*self.study.outcomes, *self.study.doses)}

    @cached_property
    def _preprocessing_cache(self) -> dict[float, Any]:
        return {}

    def get_constraints(self, target: str) -> dict[str, int]:
        """Return the sign of each predictor that has a monotonic constraint for `target`."""
        directions = self._directions[target]
        return {name: direction.sign for name, direction in directions.items() if direction.is_constraint}

    def build_outcome_target(self, name: str) -> TargetData:
        """Build the training data for an outcome."""
        observed = self.cohort.outcomes[name]
        return self._build_target(name, observed, ~np.isnan(observed))

    def build_any_dose_target(self, product: ProductName) -> TargetData:
        """Build the training data for the probability of receiving any of `product`."""
        observed, eligible_mask = compute_any_dose_target(self.cohort, product, self.study.doses[product].when)
        return self._build_target(product, observed, eligible_mask)

    def build_dose_target(self, product: ProductName) -> TargetData:
        """Build the training data for the dose of `product` among its recipients."""
        doses = anonymize_doses(self.cohort, product)
        return self._build_target(product, doses, doses > 0)

    def _build_target(self, target: str, observed: FloatArray, row_mask: BoolArray) -> TargetData:
        row_indices = np.flatnonzero(row_mask)
        directions_by_name = self._directions[target]
        directions = [directions_by_name[model_input.name] for model_input in self.inputs]
        prior_signs = np.array([direction.sign if self.use_constraints else 0 for direction in directions])
        curves = resolve_prior_curves(self.study, target) if self.use_constraints else {}
        return TargetData(
            inputs=self.inputs,
            all_inputs=self.input_values,
            row_indices=row_indices,
            observed=observed[row_indices],
            monotonic_constraints=prior_signs * [direction.is_constraint for direction in directions],
            prior_signs=prior_signs,
            patient_ids=self.cohort.patient_ids[row_indices],
            group_ids=self.group_ids[row_indices],
            settings=self.study.model,
            prior_curves=build_prior_effects(self.inputs, curves),
            excluded_pairs=self.excluded_pairs,
            preprocessing_cache=self._preprocessing_cache,
        )

    def _describe_predictor(self, name: str) -> ModelInput:
        study = self.study
        spec = study.predictors[name]
        variable = find_variable(name)
        patients = self._anonymized_patients
        values = patients.get_column(name)
        model_input = describe_input(name, study.get_kind(name), values, patients.levels.get(name, ()))
        model_input = extrapolate_input_range(model_input, values, variable.limits if variable else None)
        components = tuple(component for component in get_components(name) if component in study.variables)
        is_derived = not spec.is_recorded and set(components) <= set(study.predictors)
        return model_input.model_copy(
            update={
                "label": variable.label if variable else capitalize_label(format_custom_label(name, spec.column)),
                "unit": variable.unit if variable else spec.unit or "",
                "components": components if is_derived else (),
            }
        )
