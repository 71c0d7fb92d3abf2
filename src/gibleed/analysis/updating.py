"""What an update changed, and the performance before and after it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gibleed.analysis.metrics import (
    Estimates,
    JsonObject,
    MetricSet,
    build_paired_evaluators,
    compare_risks_analytic,
    convert_to_json,
    evaluate_doses,
    evaluate_risks_analytic,
    get_dose_forecasts,
)
from gibleed.analysis.validation import ValidationResult
from gibleed.methods.updating.dose import MIN_RECIPIENTS_FOR_NEW_INTERVALS
from gibleed.methods.updating.model import DoseUnitChange, ModelUpdate
from gibleed.methods.updating.selection import DEFAULT_UPDATE_PRIOR, UpdateChoice, UpdatePrior
from gibleed.model.columns import Quantity, format_column_name
from gibleed.model.model import Model
from gibleed.model_selection.predictions import PredictionColumns, SplitPredictions

# The method name under which the parent model's predictions are written.
PARENT_METHOD = "unchanged"
_DOSE_QUANTITIES: tuple[Quantity, ...] = ("if_given", "low", "high", "expected")
_DOSE_METRICS = ("total_ratio_all", "mae", "coverage")


@dataclass(frozen=True)
class UpdateFits:
    """A saved model, and its update on all the new patients and in each cross-validation fold."""

    parent: Model
    parent_checksum: str
    # The parent's predictions, with observed doses in the parent's units.
    parent_split: SplitPredictions
    final_update: ModelUpdate
    fold_updates: Sequence[ModelUpdate]
    unit_changes: Mapping[str, DoseUnitChange]

    def build_parent_predictions(self) -> dict[str, PredictionColumns]:
        """Return the parent's predictions as those of a comparator, with doses in the updated model's units."""
        columns = dict(self.parent_split.columns)
        for product, unit_change in self.unit_changes.items():
            for quantity in _DOSE_QUANTITIES:
                column_name = format_column_name(product, quantity)
                columns[column_name] = columns[column_name] * unit_change.scale
        return {PARENT_METHOD: columns}


@dataclass(frozen=True)
class CrossValidatedChoice:
    """The candidate chosen on all the new patients, and the number of folds that chose each candidate."""

    choice: UpdateChoice
    fold_counts: Mapping[str, int]

    def to_json(self) -> JsonObject:
        return convert_to_json(self.choice) | {"in_folds": dict(self.fold_counts)}


@dataclass(frozen=True)
class OutcomeChange:
    """One outcome's metrics on the same patients. Those after the update are cross-validated."""

    before: MetricSet
    after: MetricSet
    # After minus before.
    difference: Estimates


@dataclass(frozen=True)
class DoseChange:
    """One product's metrics on the same patients, in the updated model's `unit`."""

    before: Estimates
    after: Estimates
    unit: str
    has_new_intervals: bool

    def to_json(self) -> JsonObject:
        return {
            "before": convert_to_json(self.before),
            "after": convert_to_json(self.after),
            "unit": self.unit,
            "new_intervals": self.has_new_intervals,
        }


@dataclass(frozen=True)
class UpdateResult:
    parent: Model
    parent_checksum: str
    # By target, then by "risk", "chance" (the probability of any dose) or "amount".
    choices: Mapping[str, Mapping[str, CrossValidatedChoice]]
    outcomes: Mapping[str, OutcomeChange]
    doses: Mapping[str, DoseChange]
    # The outcomes and products that the study does not record.
    unchanged_targets: tuple[str, ...]
    # The settings of the update, for the methods text.
    prior: UpdatePrior = DEFAULT_UPDATE_PRIOR
    min_recipients_for_new_intervals: int = MIN_RECIPIENTS_FOR_NEW_INTERVALS

    def to_json(self) -> JsonObject:
        return {
            "parent": self.parent_checksum,
            "choices": convert_to_json(self.choices),
            "outcomes": convert_to_json(self.outcomes),
            "doses": convert_to_json(self.doses),
            "not_updated": list(self.unchanged_targets),
        }


def evaluate_update(fits: UpdateFits, validation: ValidationResult) -> UpdateResult:
    """Compare the parent model with the cross-validated update in `validation`."""
    update = fits.final_update

    def count_fold_choices(target: str, part: str) -> Counter[str]:
        return Counter(fold_update.choices[target][part].chosen for fold_update in fits.fold_updates)

    return UpdateResult(
        parent=fits.parent,
        parent_checksum=fits.parent_checksum,
        choices={
            target: {
                part: CrossValidatedChoice(choice, count_fold_choices(target, part)) for part, choice in parts.items()
            }
            for target, parts in update.choices.items()
        },
        outcomes={outcome: _compare_outcome(fits, validation, outcome) for outcome in validation.outcomes},
        doses={product: _compare_product(fits, validation, product) for product in validation.products},
        unchanged_targets=tuple(
            target for target in (*update.model.outcomes, *update.model.products) if target not in update.choices
        ),
    )


def _compare_outcome(fits: UpdateFits, validation: ValidationResult, outcome: str) -> OutcomeChange:
    after, before = build_paired_evaluators(
        validation.primary_split.get_outcome_predictions(outcome), fits.parent_split.get_outcome_predictions(outcome)
    )
    return OutcomeChange(
        evaluate_risks_analytic(before), evaluate_risks_analytic(after), compare_risks_analytic(after, before)
    )


def _compare_product(fits: UpdateFits, validation: ValidationResult, product: str) -> DoseChange:
    parent_metrics = evaluate_doses(get_dose_forecasts(fits.parent_split, product), validation.seed)
    before = {metric: parent_metrics[metric] for metric in _DOSE_METRICS}
    if product in fits.unit_changes:
        scale = fits.unit_changes[product].scale
        before["mae"] = before["mae"].transform(lambda error: error * scale)
    updated_metrics = validation.dose_metrics[product][validation.primary_split.name][validation.method]
    return DoseChange(
        before=before,
        after={metric: updated_metrics[metric] for metric in _DOSE_METRICS},
        unit=fits.final_update.model.products[product].unit,
        has_new_intervals=product in fits.final_update.products_with_new_intervals,
    )
