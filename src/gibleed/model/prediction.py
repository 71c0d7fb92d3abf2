"""Prediction for patients: every interface gets its numbers from `predict_patients`.

It flags the inputs, calls `Model.predict_risks` in blocks, widens the ranges for values recorded as a bound, and adds
the safety columns.
"""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from gibleed.clinical.derived import add_derived_values, find_recorded_bounds, remove_derived_numbers
from gibleed.clinical.patients import Patients
from gibleed.clinical.range_checks import MAX_MAGNITUDE
from gibleed.clinical.safety import assess_instability, format_ternary, is_eligible_for_low_risk
from gibleed.clinical.variables import find_variable
from gibleed.model.columns import Quantity, format_column_name
from gibleed.model.input_checks import InputFlags, flag_inputs
from gibleed.model.inputs import encode_inputs
from gibleed.model.inspection import Explanation, explain_outcomes
from gibleed.model.model import Model
from gibleed.utils.arrays import retain_freed_memory
from gibleed.utils.typing import FloatArray, IntArray

# Small enough for a block's columns to stay in the CPU cache.
BLOCK_ROW_COUNT = 4096
MAX_THREAD_COUNT = 8
# Limits the memory that the copies of rows with a bound take.
MAX_BOUND_BLOCK_ROW_COUNT = 2000
# The grid of a bounded variable has this many percentiles of the development data, and this many evenly spaced values.
GRID_POINT_COUNT = 21


@dataclass(frozen=True)
class Predictions:
    """The result of `predict_patients`."""

    # The columns of `gibleed predict`, without `row`. A withheld number is NaN.
    columns: dict[str, NDArray[Any]]
    flags: InputFlags
    # The encoded inputs, as explanations and dose distributions take them.
    inputs: FloatArray
    explanations: dict[str, Explanation]


class ArrayPredictions(NamedTuple):
    """The result of `predict_arrays`: the numeric output columns, and any explanations by outcome."""

    columns: dict[str, FloatArray]
    explanations: dict[str, Explanation]

    def list_arrays(self) -> list[FloatArray]:
        """Return every array, in a fixed order."""
        arrays = list(self.columns.values())
        for explanation in self.explanations.values():
            arrays += [explanation.baseline, explanation.contributions]
        return arrays


def predict_patients(
    model: Model,
    patients: Patients,
    *,
    reject: bool = True,
    explained_outcomes: Collection[str] = (),
    block_row_count: int = BLOCK_ROW_COUNT,
) -> Predictions:
    """Predict risks and doses for `patients`, with each patient's status and safety columns.

    Parameters
    ----------
    model : Model
        The trained model.
    patients : Patients
        Recorded values, to which the reader has applied `reject_conflicts` and `apply_floors`.
    reject : bool, default=True
        Whether to withhold the numbers of patients with an invalid value or a missing required input. Validation
        passes False, to predict for every patient. An equation imputes nothing, so it always withholds them.
    explained_outcomes : collection of str, default=()
        Outcomes to explain. The result equals that of `explain_outcome`, without imputing again.
    block_row_count : int, default=BLOCK_ROW_COUNT
        Maximum number of patients to process at once. It does not affect the results.

    Returns
    -------
    Predictions
    """
    reject = reject or model.is_equation
    patients = add_derived_values(patients)
    encoded = encode_inputs(model.inputs, patients)
    flags = flag_inputs(model.input_limits, patients, encoded, model.population.bleed)
    numeric_columns, explanations = predict_arrays(
        model, encoded.values, explained_outcomes, block_row_count=block_row_count
    )
    if patients.bounds:
        _widen_risk_ranges(model, patients, numeric_columns, min(block_row_count, MAX_BOUND_BLOCK_ROW_COUNT))
    rejected_mask = flags.rejected_mask
    if reject and rejected_mask.any():
        for column in numeric_columns.values():
            column[rejected_mask] = np.nan

    status, detail = flags.attribute_to_recorded(model.recorded_variables, patients).format_columns(reject=reject)
    instability = assess_instability(patients, model.instability)
    columns: dict[str, NDArray[Any]] = {
        "status": status,
        "detail": detail,
        "unstable": format_ternary(instability),
        "simulated": format_ternary(np.full(patients.size, float(model.population.simulated))),
        **numeric_columns,
    }
    for name, outcome in model.outcomes.items():
        if outcome.rule_out is not None:
            # The instability rule covers the pulse and pressure, but only the model can account for the haemoglobin.
            uses_haemoglobin = "haemoglobin" in model.input_limits.names
            below_threshold_mask = numeric_columns[format_column_name(name, "risk_max")] < outcome.rule_out
            eligible_mask = is_eligible_for_low_risk(patients, instability, model.input_limits.checked_names)
            low_risk_mask = uses_haemoglobin & below_threshold_mask & flags.in_range_mask & eligible_mask
            columns[format_column_name(name, "low_risk")] = format_ternary(low_risk_mask.astype(float))
    return Predictions(columns, flags, encoded.values, explanations)


def predict_arrays(
    model: Model,
    inputs: FloatArray,
    explained_outcomes: Collection[str] = (),
    *,
    block_row_count: int = BLOCK_ROW_COUNT,
) -> ArrayPredictions:
    """Compute the numeric output columns from encoded `inputs`, in parallel blocks of `block_row_count` rows."""
    if len(inputs) <= block_row_count:
        return _predict_block(model, inputs, explained_outcomes)
    result = _allocate_like(_predict_block(model, inputs[:1], explained_outcomes), len(inputs))

    def fill_block(start: int) -> None:
        block = slice(start, start + block_row_count)
        block_result = _predict_block(model, inputs[block], explained_outcomes)
        for destination, values in zip(result.list_arrays(), block_result.list_arrays(), strict=True):
            destination[block] = values

    retain_freed_memory()
    # The BLAS threads would only compete with these for the cores.
    with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREAD_COUNT)) as pool:
        list(pool.map(fill_block, range(0, len(inputs), block_row_count)))
    return result


def _predict_block(model: Model, inputs: FloatArray, explained_outcomes: Collection[str]) -> ArrayPredictions:
    prediction = model.predict_risks(inputs)
    explanations = explain_outcomes(model, explained_outcomes, prediction.get_features)
    return ArrayPredictions(prediction.to_columns(), explanations)


def _allocate_like(template: ArrayPredictions, row_count: int) -> ArrayPredictions:
    return ArrayPredictions(
        {name: np.empty(row_count) for name in template.columns},
        {
            name: Explanation(explanation.names, np.empty(row_count), np.empty((row_count, len(explanation.names))))
            for name, explanation in template.explanations.items()
        },
    )


def _widen_risk_ranges(
    model: Model, patients: Patients, columns: Mapping[str, FloatArray], block_row_count: int
) -> None:
    """Widen `<outcome>_risk_min` and `<outcome>_risk_max` in place, to cover the open side of a bound such as "<10".

    `columns` holds the predictions at the bounds themselves. Each bounded variable is swept alone over a grid, since a
    risk need not be monotonic in it. Where a patient has several bounds, the values that gave each extreme are then
    evaluated together, as are the far ends of all the bounds.
    """
    sides = find_recorded_bounds(patients, model.input_limits.names)
    if not sides or not model.outcomes:
        return
    grids = {name: _build_grid(model, name) for name in sides}
    bounded_indices = np.flatnonzero(np.any(list(sides.values()), axis=0))
    for start in range(0, len(bounded_indices), block_row_count):
        row_indices = bounded_indices[start : start + block_row_count]
        block = replace(remove_derived_numbers(patients.take(row_indices)), bounds={})
        extremes = _search_extremes(model, block, {name: side[row_indices] for name, side in sides.items()}, grids)
        for (column_name, sign), extreme in zip(_list_objectives(model), extremes, strict=True):
            column = columns[column_name]
            column[row_indices] = sign * np.maximum(sign * column[row_indices], extreme)


def _list_objectives(model: Model) -> list[tuple[str, int]]:
    """Return each range column, with the sign that makes its extreme a maximum."""
    signs: dict[Quantity, int] = {"risk_min": -1, "risk_max": 1}
    return [(format_column_name(name, quantity), sign) for name in model.outcomes for quantity, sign in signs.items()]


def _build_grid(model: Model, name: str) -> FloatArray:
    """Return sorted values of `name`, the first and last of which are at or beyond the model's clipping limits."""
    model_input = next((entry for entry in model.inputs if entry.name == name and entry.quantiles), None)
    variable = find_variable(name)
    limits = variable.limits if variable else None
    if model_input is None:
        if model.is_equation:
            # The grid is densest near the lower limit, where a logarithm changes fastest.
            low, high = limits or (0, MAX_MAGNITUDE)
            grid = low + (high - low) * np.geomspace(1e-5 / (high - low), 1, 10 * GRID_POINT_COUNT)
            return np.r_[low if limits else -high, grid]
        # The variable is only a component of a derived input, or was missing for every development patient.
        return np.linspace(limits[0], limits[1], 2 * GRID_POINT_COUNT) if limits else np.empty(0)
    minimum = model_input.quantiles[0]
    maximum = model_input.quantiles[-1]
    percentile_values = model_input.interpolate_percentiles(np.linspace(0, 100, GRID_POINT_COUNT))
    even_values = np.linspace(minimum, maximum, GRID_POINT_COUNT)
    end_values = limits or (2 * minimum - maximum, 2 * maximum - minimum)
    return np.unique([*percentile_values, *even_values, *end_values])


def _search_extremes(
    model: Model, patients: Patients, sides: Mapping[str, NDArray[np.int8]], grids: Mapping[str, FloatArray]
) -> FloatArray:
    """Return the greatest value found of each objective, with shape (n_objectives, n_rows)."""
    objective_count = len(_list_objectives(model))
    extremes = np.full((objective_count, patients.size), -np.inf)
    # For each variable: the value that maximises each objective, and then the far end of its bound.
    joint_values = {}
    for name, side in sides.items():
        recorded = patients.values[name]
        candidates = np.column_stack([recorded, np.broadcast_to(grids[name], (patients.size, len(grids[name])))])
        candidate_mask = (candidates - recorded[:, None]) * side[:, None] > 0
        candidate_mask[:, 0] = side != 0
        row_indices, candidate_indices = np.nonzero(candidate_mask)
        objectives = np.full((objective_count, *candidates.shape), -np.inf)
        objectives[:, row_indices, candidate_indices] = _evaluate_objectives(
            model, patients, row_indices, {name: candidates[candidate_mask]}
        )
        extremes = np.maximum(extremes, objectives.max(axis=2))
        far_indices = np.where(candidate_mask, candidates * side[:, None], -np.inf).argmax(axis=1)
        joint_values[name] = candidates[np.arange(patients.size), np.vstack([objectives.argmax(axis=2), far_indices])]

    joint_indices = np.flatnonzero(np.count_nonzero(list(sides.values()), axis=0) > 1)
    if len(joint_indices):
        replacements = {name: values[:, joint_indices].ravel() for name, values in joint_values.items()}
        objectives = _evaluate_objectives(model, patients, np.tile(joint_indices, objective_count + 1), replacements)
        joint_extremes = objectives.reshape(objective_count, -1, len(joint_indices)).max(axis=1)
        extremes[:, joint_indices] = np.maximum(extremes[:, joint_indices], joint_extremes)
    return extremes


def _evaluate_objectives(
    model: Model, patients: Patients, row_indices: IntArray, replacements: Mapping[str, FloatArray]
) -> FloatArray:
    """Predict for copies of the rows in `row_indices` with `replacements`; the shape is (n_objectives, n_copies)."""
    objectives = _list_objectives(model)
    if not len(row_indices):
        return np.empty((len(objectives), 0))
    copies = patients.take(row_indices)
    inputs = model.encode_patients(replace(copies, values={**copies.values, **replacements}))
    columns = predict_arrays(model, inputs).columns
    # An equation is NaN where it is undefined, which is not an extreme.
    return np.fmax([sign * columns[column_name] for column_name, sign in objectives], -np.inf)
