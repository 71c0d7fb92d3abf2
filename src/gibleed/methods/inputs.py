"""Anonymizing the training inputs, and summarizing each as the `ModelInput` that a model stores."""

from collections.abc import Sequence

import numpy as np

from gibleed.clinical.variables import VariableKind
from gibleed.disclosure import mask_rare_codes, microaggregate
from gibleed.methods.core.weighted_statistics import interpolate_percentiles, sort_recorded_values
from gibleed.model.inputs import PERCENTILES, ModelInput
from gibleed.utils.typing import FloatArray, IntArray

MAX_CATEGORY_LEVELS = 30
# The middle of the third microaggregation group of five, counted from either end.
EXTRAPOLATION_RANK = 13


def anonymize_input(kind: VariableKind, values: FloatArray, patient_ids: IntArray) -> FloatArray:
    """Apply the disclosure rule to one input. A rare category becomes missing, and a rare yes becomes no."""
    if kind == "category":
        return mask_rare_codes(values, patient_ids)
    aggregated = microaggregate(values, patient_ids)
    return np.where((aggregated == 0) | (aggregated == 1), aggregated, np.nan) if kind == "yesno" else aggregated


def anonymize_inputs(inputs: Sequence[ModelInput], values: FloatArray, patient_ids: IntArray) -> FloatArray:
    """Apply `anonymize_input` to each column of `values`, which has one for each of `inputs`."""
    columns = [
        anonymize_input(model_input.kind, column, patient_ids)
        for model_input, column in zip(inputs, values.T, strict=True)
    ]
    return np.reshape(columns, (len(inputs), len(values))).T


def extrapolate_input_range(
    model_input: ModelInput, values: FloatArray, limits: tuple[float, float] | None
) -> ModelInput:
    """Extend the ends of `model_input.quantiles` to estimate the extremes of `values` before microaggregation.

    Each end moves by its distance from the value of rank EXTRAPOLATION_RANK, which for an exponential tail is about
    what aggregation removed. Otherwise a fifth of ordinary patients would be outside the range of some input.
    """
    quantiles = model_input.quantiles
    if not quantiles:
        return model_input
    sorted_values = sort_recorded_values(values)
    if sorted_values[0] == sorted_values[-1]:
        return model_input
    offset = min(EXTRAPOLATION_RANK - 1, (len(sorted_values) - 1) // 2)
    minimum = sorted_values[0]
    high = 2 * sorted_values[-1] - sorted_values[-1 - offset]
    if minimum < 0:
        low = 2 * minimum - sorted_values[offset]
    elif minimum > 0:
        # Extrapolate by a ratio, so that a positive variable stays positive.
        low = minimum**2 / sorted_values[offset]
    else:
        low = 0
    low, high = np.clip([low, high], *(limits or (-np.inf, np.inf))).round(6).tolist()
    extended_quantiles = (min(low, quantiles[0]), *quantiles[1:-1], max(high, quantiles[-1]))
    return model_input.model_copy(update={"quantiles": extended_quantiles})


def select_frequent_levels(level_counts: dict[str, int]) -> tuple[str, ...]:
    """Return the MAX_CATEGORY_LEVELS most frequent levels that occur, sorted by name."""
    by_frequency = sorted(sorted(level_counts), key=level_counts.__getitem__, reverse=True)
    return tuple(sorted(level for level in by_frequency[:MAX_CATEGORY_LEVELS] if level_counts[level] > 0))


def describe_input(name: str, kind: VariableKind, values: FloatArray, levels: tuple[str, ...] = ()) -> ModelInput:
    """Summarize the distribution of one input. For a category, `values` are indices into `levels`."""
    recorded_values = values[~np.isnan(values)]
    model_input = ModelInput(name=name, label=name, kind=kind, missing_fraction=1 - len(recorded_values) / len(values))
    if not len(recorded_values):
        return model_input
    if kind == "number":
        quantiles = interpolate_percentiles(np.sort(recorded_values), PERCENTILES).round(6)
        return model_input.model_copy(update={"quantiles": tuple(quantiles.tolist())})
    if kind == "yesno":
        yes_fraction = float(recorded_values.mean())
        return model_input.model_copy(update={"level_fractions": (1 - yes_fraction, yes_fraction)})
    counts = np.bincount(recorded_values.astype(int), minlength=len(levels))
    level_counts = dict(zip(levels, counts.tolist(), strict=True))
    frequent_levels = select_frequent_levels(level_counts)
    frequent_row_count = sum(level_counts[level] for level in frequent_levels)
    return model_input.model_copy(
        update={
            "levels": frequent_levels,
            "level_fractions": tuple(level_counts[level] / frequent_row_count for level in frequent_levels),
            "missing_fraction": 1 - frequent_row_count / len(values),
        }
    )
