"""The monotonicity audit: sweep each input through `Model.predict_risks` and count moves against its direction.

The audit starts from raw inputs, with and without missing values, because a derived or imputed value could break a
constraint that the fitted function satisfies.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gibleed.clinical.patients import Patients
from gibleed.model.inputs import generate_synthetic_patients
from gibleed.model.model import Model, RiskPrediction
from gibleed.model.prediction import BLOCK_ROW_COUNT
from gibleed.utils.arrays import iter_runs
from gibleed.utils.typing import FloatArray

_TOLERANCE = 1e-9
_MISSING_FRACTIONS = (0, 0.25)


@dataclass(frozen=True)
class MonotonicitySweep:
    """The audit of one input for one predicted quantity. The field names are keys of metrics.json."""

    target: str
    # "risk", "chance" (the probability of a product, given its `when` outcome) or "amount" (its dose).
    quantity: str
    input: str
    direction: int
    # The number of steps between consecutive values of the input, and of those that went against `direction`.
    steps: int
    reversals: int
    largest_reversal: float


def audit_monotonicity(
    model: Model, *, patient_count: int = 24, point_count: int = 40, seed: int = 0
) -> list[MonotonicitySweep]:
    """Sweep each raw input over `point_count` percentiles, for `patient_count` synthetic patients."""
    background = _generate_background(model, patient_count, seed)
    directed_names = {name for target in model.outcomes.values() for name in target.directions}
    directed_names |= {name for target in model.products.values() for name in target.directions}
    grids = {
        model_input.name: np.unique(model_input.interpolate_percentiles(np.linspace(0, 100, point_count)))
        for model_input in model.inputs
        if model_input.name in directed_names and not model_input.components
    }
    names = [name for name, values in grids.items() if len(values) > 1]
    sweeps = []
    # Several inputs share each call to the model, whose fixed cost exceeds that of a yes/no input's rows.
    block_indices = np.cumsum([patient_count * len(grids[name]) for name in names]) // BLOCK_ROW_COUNT
    for block in iter_runs(block_indices) if names else ():
        copies = _build_sweeps(background, {name: grids[name] for name in names[block]})
        prediction = model.predict_risks(model.encode_patients(copies), with_ranges=False)
        stop = 0
        for name in names[block]:
            rows = slice(stop, stop + background.size * len(grids[name]))
            stop = rows.stop
            for target, quantity, direction, predictions in _iter_directed_predictions(model, name, prediction):
                reverse_steps = -direction * np.diff(predictions[..., rows].reshape(-1, len(grids[name])), axis=1)
                reversals = reverse_steps[reverse_steps > _TOLERANCE]
                largest_reversal = float(reversals.max(initial=0))
                sweeps.append(
                    MonotonicitySweep(
                        target, quantity, name, direction, reverse_steps.size, reversals.size, largest_reversal
                    )
                )
    return sweeps


def _generate_background(model: Model, patient_count: int, seed: int) -> Patients:
    """Generate synthetic patients, of whom half are complete and half have missing values."""
    complete, incomplete = (
        generate_synthetic_patients(model.inputs, patient_count // 2, missing_fraction=missing_fraction, seed=seed)
        for missing_fraction in _MISSING_FRACTIONS
    )
    values = {name: np.concatenate([column, incomplete.values[name]]) for name, column in complete.values.items()}
    return Patients(complete.size + incomplete.size, values, complete.levels)


def _build_sweeps(patients: Patients, grids: Mapping[str, FloatArray]) -> Patients:
    """For each variable of `grids` in turn, repeat each patient once for each of that variable's values."""
    copies = patients.take(np.concatenate([np.arange(patients.size).repeat(len(grid)) for grid in grids.values()]))
    start = 0
    for name, grid in grids.items():
        copies.values[name][start : start + patients.size * len(grid)] = np.tile(grid, patients.size)
        start += patients.size * len(grid)
    return copies


def _iter_directed_predictions(
    model: Model, name: str, prediction: RiskPrediction
) -> Iterator[tuple[str, str, int, FloatArray]]:
    """Yield the target, quantity, direction and predictions of everything that has a direction for input `name`."""
    for target, outcome in model.outcomes.items():
        if name in outcome.directions:
            yield target, "risk", outcome.directions[name], prediction.outcome_risks[target]
    for target, product in model.products.items():
        if name in product.directions and product.raw_predictors:
            yield target, "chance", product.directions[name], prediction.products[target].conditional_probability
            yield target, "amount", product.directions[name], np.array(prediction.products[target].dose)
