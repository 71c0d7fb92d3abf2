"""Reducing each input to a histogram whose bins all obey the disclosure rule. A summary uses nothing finer."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from gibleed.clinical.derived import add_derived_values
from gibleed.clinical.patients import Patients
from gibleed.disclosure import count_patients, is_reportable, is_small_count
from gibleed.model.inputs import ModelInput
from gibleed.pooling.summary import MISSING_LABEL, DoseGroup, Group, InputSummary
from gibleed.utils.typing import FloatArray, IntArray

# Evenly spaced normal scores, so that the bins are narrow in the tails.
BIN_FRACTIONS = ndtr(np.linspace(-2.6, 2.6, 27))
# Where a number is cut into groups. Finer groups have more censored counts, so they are for a large site, and for a
# number whose mean is not released.
COARSE_FRACTIONS = np.array([0.1, 0.35, 0.65, 0.9])
FINE_FRACTIONS = np.array([0.03, 0.1, 0.22, 0.4, 0.6, 0.78, 0.9, 0.97])
MIN_ROWS_FOR_FINE_INTERVALS = 1000
MIN_CONTINUOUS_BINS = 8
MAX_CONTINUOUS_BIN_FRACTION = 0.5


def bin_input(model_input: ModelInput, values: FloatArray, patient_ids: IntArray) -> tuple[InputSummary, IntArray]:
    """Return the histogram of one input's anonymized `values`, and the bin of each row."""
    missing_mask = np.isnan(values)
    summary = InputSummary(kind=model_input.kind, unit=model_input.unit)
    if missing_mask.all():
        return summary, np.zeros(len(values), dtype=np.int64)
    if is_small_count(count_patients(patient_ids[missing_mask])):
        # These patients would be a group of their own, so they join a large one.
        recorded_values = values[~missing_mask]
        is_number = model_input.kind == "number"
        median = np.quantile(recorded_values, 0.5, method="nearest")
        fill_value = median if is_number else np.bincount(recorded_values.astype(np.int64)).argmax()
        values = np.where(missing_mask, fill_value, values)
        missing_mask = np.isnan(values)
    recorded_values = values[~missing_mask]
    if model_input.kind == "number":
        recorded_codes = bin_number(recorded_values, patient_ids[~missing_mask])
        has_many_values = is_continuous(recorded_codes)
        is_coarse = has_many_values and len(recorded_values) < MIN_ROWS_FOR_FINE_INTERVALS
        groups = _group_bins(recorded_values, recorded_codes, COARSE_FRACTIONS if is_coarse else FINE_FRACTIONS)
        estimated_range = (model_input.quantiles[0], model_input.quantiles[-1])
        summary = summary.model_copy(update={"is_continuous": has_many_values, "estimated_range": estimated_range})
    else:
        labels = model_input.levels or ("no", "yes")
        level_indices, recorded_codes, counts = np.unique(recorded_values, return_inverse=True, return_counts=True)
        groups = [
            Group(label=labels[int(index)], row_count=count)
            for index, count in zip(level_indices, counts.tolist(), strict=True)
        ]
    if missing_mask.any():
        groups.append(Group(label=MISSING_LABEL, row_count=int(missing_mask.sum())))
    bin_codes = np.full(len(values), recorded_codes.max() + 1)
    bin_codes[~missing_mask] = recorded_codes
    return summary.model_copy(update={"groups": tuple(groups)}), bin_codes


def bin_number(values: FloatArray, patient_ids: IntArray) -> IntArray:
    """Return the bin of each of a number's recorded `values`."""
    return _merge_small_bins(_split_at_fractions(values, BIN_FRACTIONS), patient_ids)


def is_continuous(bin_codes: IntArray) -> bool:
    """Return whether a number with these bins has so many values that its mean in a subset cannot give a count."""
    bin_fractions = np.bincount(bin_codes) / len(bin_codes)
    return bool(len(bin_fractions) >= MIN_CONTINUOUS_BINS and bin_fractions.max() <= MAX_CONTINUOUS_BIN_FRACTION)


def _group_bins(values: FloatArray, bin_codes: IntArray, fractions: FloatArray) -> list[Group]:
    counts = np.bincount(bin_codes)
    means = [float(f"{mean:.4g}") for mean in np.bincount(bin_codes, values) / counts]
    if len(set(means)) < len(means):
        means = (np.bincount(bin_codes, values) / counts).round(9).tolist()
    bins = list(zip(means, counts.tolist(), strict=True))
    bin_groups = np.zeros(len(bins), dtype=np.int64)
    bin_groups[bin_codes] = _split_at_fractions(bin_codes.astype(float), fractions)
    groups = []
    for start, stop in pairwise(np.searchsorted(bin_groups, np.arange(bin_groups[-1] + 2))):
        label = " to ".join(dict.fromkeys(f"{mean:.12g}" for mean in (means[start], means[stop - 1])))
        groups.append(Group(label=label, row_count=int(counts[start:stop].sum()), bins=tuple(bins[start:stop])))
    return groups


def _split_at_fractions(values: FloatArray, fractions: FloatArray) -> IntArray:
    """Number consecutive ranges of `values`, cut between distinct values as near to each of `fractions` as possible."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return codes
    cumulative_fractions = counts.cumsum()[:-1] / len(values)
    last_codes = np.unique(np.abs(cumulative_fractions - fractions[:, None]).argmin(axis=1))
    return np.searchsorted(last_codes, codes)


def _merge_small_bins(codes: IntArray, patient_ids: IntArray) -> IntArray:
    """Merge each bin of too few patients with lower ones, from the top, and number the result from 0."""
    lowest_codes: list[int] = []
    pending_ids = patient_ids[:0]
    for code in range(int(codes.max()), -1, -1):
        pending_ids = np.r_[pending_ids, patient_ids[codes == code]]
        if is_reportable(pending_ids):
            lowest_codes.insert(0, code)
            pending_ids = patient_ids[:0]
    return np.searchsorted(lowest_codes[1:], codes, side="right")


def bin_doses(doses: FloatArray, patient_ids: IntArray) -> tuple[tuple[DoseGroup, ...], IntArray]:
    """Return the histogram of the recipients' `doses`, and the bin of each. It is empty if they are too few."""
    if not is_reportable(patient_ids):
        return (), np.zeros(len(doses), dtype=np.int64)
    codes = _merge_small_bins(np.unique(np.floor(doses + 0.5), return_inverse=True)[1], patient_ids)
    groups = [doses[codes == code] for code in range(codes.max() + 1)]
    return tuple(
        DoseGroup(mean_dose=float(f"{group.mean():.3g}"), row_count=len(group), is_single_dose=bool(np.ptp(group) < 1))
        for group in groups
    ), codes


def decode_patients(inputs: Mapping[str, InputSummary], bin_codes: Mapping[str, IntArray]) -> Patients:
    """Return patients who each have the value of their bin, with the derived inputs that `inputs` omit."""
    values = {name: inputs[name].bin_values[codes] for name, codes in bin_codes.items() if inputs[name].groups}
    levels = {name: summary.levels for name, summary in inputs.items() if summary.kind == "category"}
    return add_derived_values(Patients(len(next(iter(bin_codes.values()))), values, levels))
