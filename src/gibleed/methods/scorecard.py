"""Scorecards (points charts): integer points for bands of a few inputs, approximating a fitted model's log-odds.

A scorecard is fitted to the model's risks and never to the outcomes, so it inherits the model's shrinkage.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gibleed.clinical.units import Unit
from gibleed.methods.core.cumulative_logit import (
    GaussianPrior,
    RegressionData,
    fit_cumulative_logit,
    solve_bounded_quadratic,
)
from gibleed.methods.core.losses import log_loss
from gibleed.model.base import expit, logit
from gibleed.model.inputs import ModelInput
from gibleed.utils.typing import FloatArray, IntArray

MAX_BANDS = 8
_MIN_BAND_PATIENTS = 10
_MIN_BAND_FRACTION = 0.02
# An integer input with at most this many distinct values may be cut at every value.
_MAX_ORDINAL_VALUES = 15
# Candidates for the highest total: small enough for mental arithmetic, and to fit across a page.
_CANDIDATE_MAX_TOTALS = range(14, 27)
_MAX_STEPS = 26
# A step must explain this fraction of the variance of the log-odds.
_MIN_EXPLAINED_FRACTION = 0.001


@dataclass(frozen=True)
class ScorecardItem:
    """The points for one input."""

    input: ModelInput
    unit: str
    # A number's cutpoints, in `unit` and in the dictionary's unit. A value equal to a cutpoint is in the upper band.
    display_cutpoints: tuple[float, ...]
    cutpoints: tuple[float, ...]
    # For each band, for no and yes, or for each of the input's levels.
    points: tuple[int, ...]
    # The mean points of the training patients, rounded up, so that a missing value never scores as normal.
    missing_points: int = 0

    def compute_points(self, values: FloatArray) -> IntArray:
        """Compute the points for each of `values`."""
        missing_mask = np.isnan(values)
        if self.cutpoints:
            band_indices = sum(values >= cutpoint for cutpoint in self.cutpoints)
        else:
            band_indices = np.where(missing_mask, 0, values).astype(np.int64)
        return np.where(missing_mask, self.missing_points, np.take(self.points, band_indices))


@dataclass(frozen=True)
class Scorecard:
    """Items whose points are summed, and the risk for each total."""

    items: tuple[ScorecardItem, ...]
    min_total: int
    # The risk for each total from `min_total` upward. Too few patients had totals beyond either end, so those are
    # given the risk of the nearer end.
    risks: tuple[float, ...]

    def compute_totals(self, columns: Mapping[str, FloatArray]) -> IntArray:
        """Compute each row's total points. `columns` are keyed by input name and encoded as for the model."""
        zeros = np.zeros(len(next(iter(columns.values()))), dtype=np.int64)
        return sum((item.compute_points(columns[item.input.name]) for item in self.items), zeros)

    def get_risks(self, totals: IntArray) -> FloatArray:
        """Return the risk for each of `totals`."""
        return np.array(self.risks)[np.clip(totals - self.min_total, 0, len(self.risks) - 1)]


@dataclass(frozen=True)
class BandStep:
    """An indicator that an input is at or above `cutpoint` or, if `is_level`, equal to it."""

    column: int
    # In the dictionary's unit.
    cutpoint: float
    # In the unit that the scorecard prints.
    display_cutpoint: float
    is_level: bool = False

    def compute_indicator(self, input_values: FloatArray) -> FloatArray:
        """Compute 1 or 0 for each row, and NaN where the input is missing."""
        values = input_values[:, self.column]
        return np.where(np.isnan(values), np.nan, values == self.cutpoint if self.is_level else values >= self.cutpoint)


def distill_scorecard(
    inputs: Sequence[ModelInput],
    input_values: FloatArray,
    risks: FloatArray,
    monotonic_constraints: Mapping[str, int],
    units: Sequence[Unit],
) -> Scorecard:
    """Fit a scorecard to a model's risks.

    Parameters
    ----------
    inputs : sequence of ModelInput
        The inputs that may earn points.
    input_values : ndarray of shape (n_rows, n_inputs)
        Their values, in the dictionary's units.
    risks : ndarray of shape (n_rows,)
        The model's risk for each row.
    monotonic_constraints : mapping of str to int
        The sign that an input's points must follow, by input name.
    units : sequence of Unit
        For each input, the unit in which its cutpoints are round numbers.

    Returns
    -------
    Scorecard
        It has no items if no input explains enough of the risks.
    """
    candidates = [
        step
        for column, model_input in enumerate(inputs)
        for step in build_candidate_steps(model_input, column, input_values, units[column])
    ]
    step_signs = np.array([monotonic_constraints.get(inputs[step.column].name, 0) for step in candidates])
    risks = risks.clip(1e-4, 1 - 1e-4)
    step_log_odds = {}
    if candidates and np.ptp(risks) > 1e-9:
        step_log_odds = _select_steps(candidates, step_signs, input_values, risks)
    log_odds_range = sum(
        np.ptp(_compute_band_values(model_input, column, step_log_odds)) for column, model_input in enumerate(inputs)
    )
    best_scorecard = Scorecard((), 0, (float(risks.mean()),))
    if not log_odds_range:
        return best_scorecard
    columns = {model_input.name: input_values[:, column] for column, model_input in enumerate(inputs)}
    best_loss = np.inf
    for max_total in _CANDIDATE_MAX_TOTALS:
        step_points = {step: float(round(value * max_total / log_odds_range)) for step, value in step_log_odds.items()}
        items = (
            _build_item(model_input, column, step_points, input_values[:, column], units[column].name)
            for column, model_input in enumerate(inputs)
        )
        ranked_items = sorted((item for item in items if max(item.points)), key=lambda item: -max(item.points))
        scorecard = Scorecard(tuple(ranked_items), 0, ())
        totals = scorecard.compute_totals(columns)
        scorecard = _fit_total_risks(scorecard, totals, risks)
        loss = float(log_loss(risks, logit(scorecard.get_risks(totals))).mean())
        if loss < best_loss:
            best_loss = loss
            best_scorecard = scorecard
    return best_scorecard


def compute_min_band_size(patient_count: int) -> float:
    """Compute the minimum number of patients on each side of a cutpoint."""
    return max(_MIN_BAND_PATIENTS, _MIN_BAND_FRACTION * patient_count)


def build_candidate_steps(model_input: ModelInput, column: int, input_values: FloatArray, unit: Unit) -> list[BandStep]:
    """Build the steps of one input that have enough patients on each side."""
    recorded_values = input_values[~np.isnan(input_values[:, column]), column]
    if not len(recorded_values):
        return []
    if model_input.kind == "category":
        steps = [BandStep(column, code, code, is_level=True) for code in range(len(model_input.levels))]
    elif model_input.kind == "yesno":
        steps = [BandStep(column, 1, 1)]
    else:
        cutpoints = choose_round_cutpoints(unit.from_canonical(recorded_values))
        steps = [BandStep(column, float(unit.to_canonical(cutpoint)), cutpoint) for cutpoint in cutpoints]
    min_size = compute_min_band_size(len(recorded_values))
    max_size = len(recorded_values) - min_size
    return [step for step in steps if min_size <= np.nansum(step.compute_indicator(input_values)) <= max_size]


def choose_round_cutpoints(values: FloatArray) -> list[float]:
    """Return each value of a short integer scale, or else multiples of 1, 2 or 5 times a power of ten."""
    distinct_values = np.unique(values)
    is_integer = bool(np.all(distinct_values == distinct_values.round()))
    if is_integer and len(distinct_values) <= _MAX_ORDINAL_VALUES:
        return distinct_values[1:].tolist()
    central_range = np.ptp(np.percentile(values, [10, 90])) or np.ptp(distinct_values)
    if not central_range:
        return []
    max_spacing = central_range / 4
    power_of_ten = 10 ** np.floor(np.log10(max_spacing))
    spacing = power_of_ten * max(factor for factor in (1, 2, 5) if factor * power_of_ten <= max_spacing * (1 + 1e-9))
    if is_integer:
        spacing = max(spacing, 1)
    return np.unique((np.round(np.percentile(values, np.arange(2, 99)) / spacing) * spacing).round(9)).tolist()


def _select_steps(
    candidates: Sequence[BandStep], step_signs: IntArray, input_values: FloatArray, risks: FloatArray
) -> dict[BandStep, float]:
    """Select steps by forward least squares on the log-odds, and return the coefficient of each.

    Rows are weighted toward where an error in the log-odds changes the risk most.
    """
    root_weights = np.sqrt(risks * (1 - risks))
    indicators = np.column_stack([step.compute_indicator(input_values) for step in candidates])
    matrix = np.column_stack([np.where(np.isnan(indicators), np.nanmean(indicators, axis=0), indicators), logit(risks)])
    matrix = (matrix - np.average(matrix, axis=0, weights=root_weights**2)) * root_weights[:, None]
    design = matrix[:, :-1]
    target = matrix[:, -1]
    # The cross-products are orthogonalized against each step as it is selected, so the rows are read only once.
    gram = design.T @ design
    residual_gram = gram.copy()
    projections = target @ design
    selected_indices: list[int] = []
    while len(selected_indices) < _MAX_STEPS:
        squared_norms = residual_gram.diagonal()
        step_counts = Counter(candidates[index].column for index in selected_indices)
        capacity_mask = np.array([step_counts[step.column] < MAX_BANDS - 1 for step in candidates])
        eligible_mask = capacity_mask & (squared_norms > 1e-6) & (projections * step_signs >= 0)
        gains = np.where(eligible_mask, projections**2 / np.maximum(squared_norms, 1e-6), 0)
        best_index = int(gains.argmax())
        if gains[best_index] < _MIN_EXPLAINED_FRACTION * target @ target:
            break
        selected_indices.append(best_index)
        slopes = residual_gram[best_index] / squared_norms[best_index]
        projections = projections - slopes * projections[best_index]
        residual_gram = residual_gram - np.outer(slopes, residual_gram[best_index])
    if not selected_indices:
        return {}
    selected_signs = step_signs[selected_indices]
    # Negating a step that must not raise the risk turns its upper bound into a lower one.
    orientations = np.where(selected_signs < 0, -1, 1)
    coefficients = orientations * solve_bounded_quadratic(
        gram[np.ix_(selected_indices, selected_indices)] * np.outer(orientations, orientations),
        (target @ design)[selected_indices] * orientations,
        np.where(selected_signs, 0, -np.inf),
        np.zeros(len(selected_indices)),
    )
    return {candidates[index]: float(value) for index, value in zip(selected_indices, coefficients, strict=True)}


def _get_column_steps(column: int, step_values: Mapping[BandStep, float]) -> list[BandStep]:
    """Return the non-zero steps of one input, sorted by cutpoint."""
    steps = (step for step, value in step_values.items() if step.column == column and value)
    return sorted(steps, key=lambda step: step.cutpoint)


def _compute_band_values(model_input: ModelInput, column: int, step_values: Mapping[BandStep, float]) -> FloatArray:
    """Compute the value of each band or level of one input."""
    steps = _get_column_steps(column, step_values)
    if model_input.kind != "category":
        return np.cumsum([0, *(step_values[step] for step in steps)])
    level_values = np.zeros(max(len(model_input.levels), 1))
    level_values[[int(step.cutpoint) for step in steps]] = [step_values[step] for step in steps]
    return level_values


def _build_item(
    model_input: ModelInput, column: int, step_points: Mapping[BandStep, float], values: FloatArray, unit: str
) -> ScorecardItem:
    steps = [] if model_input.kind == "category" else _get_column_steps(column, step_points)
    band_values = _compute_band_values(model_input, column, step_points)
    item = ScorecardItem(
        input=model_input,
        unit=unit,
        display_cutpoints=tuple(step.display_cutpoint for step in steps),
        cutpoints=tuple(step.cutpoint for step in steps),
        points=tuple(int(value) for value in band_values - band_values.min()),
    )
    if not max(item.points):
        return item
    return replace(item, missing_points=int(np.ceil(item.compute_points(values[~np.isnan(values)]).mean())))


def _fit_total_risks(scorecard: Scorecard, totals: IntArray, risks: FloatArray) -> Scorecard:
    """Fit the risk of each total as a non-decreasing logistic curve, which preserves the mean of `risks`."""
    sorted_totals = np.sort(totals)
    tail_count = min(int(compute_min_band_size(len(totals)) / 2), len(totals) // 2)
    min_total = int(sorted_totals[tail_count])
    max_total = int(sorted_totals[-1 - tail_count])
    offsets = totals.clip(min_total, max_total) - min_total
    event_counts = np.bincount(offsets, risks)
    centered_totals = np.arange(len(event_counts)) - offsets.mean()
    # Each total is one non-event and one event, weighted by their expected numbers.
    data = RegressionData(
        design=np.tile(centered_totals, 2)[:, None],
        levels=np.repeat([0, 1], len(event_counts)),
        weights=np.concatenate([np.bincount(offsets) - event_counts, event_counts]),
    )
    flat_prior = GaussianPrior(np.zeros(1), np.full((1, 1), 1e-9), lower_bounds=np.zeros(1))
    solution = fit_cumulative_logit(data, flat_prior, tolerance=1e-9)
    total_risks = expit(solution.coefficients[0] * centered_totals - solution.cutpoints[0])
    return replace(scorecard, min_total=min_total, risks=tuple(total_risks.tolist()))
