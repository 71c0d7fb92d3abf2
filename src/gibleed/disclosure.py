"""The disclosure rule: no shareable output holds one patient's value or describes fewer than five patients.

Every model file, report, table and figure applies the rule through this module. It counts patients, never visits.
A count that accounts for rows, such as the rows excluded or a split's events, describes nobody and is not withheld.
"""

import numpy as np
from numpy.typing import NDArray

from gibleed.utils.typing import BoolArray, FloatArray, IntArray, StrArray

MIN_GROUP_PATIENTS = 5
SMALL_COUNT = f"<{MIN_GROUP_PATIENTS}"
SMALL_GROUP_REASON = f"there are fewer than {MIN_GROUP_PATIENTS} patients"
POOLED_LABEL = "Other (pooled)"
_PREFIX_ROW_COUNT = 64


def count_patients(patient_ids: IntArray) -> int:
    """Count the distinct patients among rows with these `patient_ids`."""
    # `np.unique` hashes integers, which is several times slower than sorting them.
    sorted_ids = np.sort(patient_ids)
    return int(np.count_nonzero(sorted_ids[1:] != sorted_ids[:-1])) + min(len(sorted_ids), 1)


def is_reportable(patient_ids: IntArray) -> bool:
    """Return whether rows with these `patient_ids` form a group that may be described."""
    # The first rows nearly always settle it.
    return any(count_patients(ids) >= MIN_GROUP_PATIENTS for ids in (patient_ids[:_PREFIX_ROW_COUNT], patient_ids))


def is_small_count(patient_count: int) -> bool:
    """Return whether `patient_count` must be withheld. A count of zero describes nobody."""
    return 0 < patient_count < MIN_GROUP_PATIENTS


def count_patients_by_code(codes: IntArray, patient_ids: IntArray, code_count: int = 0) -> IntArray:
    """Count the distinct patients that have each non-negative integer code."""
    patient_count = count_patients(patient_ids)
    if patient_count < len(codes):
        patient_codes = np.unique(patient_ids, return_inverse=True)[1]
        pairs = np.sort(codes * patient_count + patient_codes)
        codes = pairs[np.diff(pairs, prepend=-1) > 0] // patient_count
    return np.bincount(codes, minlength=code_count)


def pool_rare_labels(labels: StrArray, patient_ids: IntArray, *, max_labels: int) -> StrArray:
    """Replace rare labels, and any beyond the `max_labels` commonest, with POOLED_LABEL.

    An empty label means missing and is kept. A pool that is itself too small becomes missing.
    """
    names = np.unique(labels)
    codes = names.searchsorted(labels)
    patient_counts = count_patients_by_code(codes, patient_ids)
    by_frequency = [code for code in np.argsort(-patient_counts, kind="stable") if names[code]]
    named_codes = [code for code in by_frequency[:max_labels] if patient_counts[code] >= MIN_GROUP_PATIENTS]
    pooled_mask = ((names != "") & ~np.isin(np.arange(len(names)), named_codes))[codes]
    return np.where(pooled_mask, POOLED_LABEL if is_reportable(patient_ids[pooled_mask]) else "", labels)


def find_suppressed_cells(patient_counts: IntArray) -> BoolArray:
    """Return the cells of a two-way table to withhold: small counts, and enough others that totals cannot give them."""
    suppressed_mask = (patient_counts > 0) & (patient_counts < MIN_GROUP_PATIENTS)
    previous_count = 0
    while suppressed_mask.sum() > previous_count:
        previous_count = int(suppressed_mask.sum())
        rows = zip(patient_counts, suppressed_mask, strict=True)
        columns = zip(patient_counts.T, suppressed_mask.T, strict=True)
        for counts, mask in (*rows, *columns):
            if mask.sum() == 1 and len(mask) > 1:
                mask[np.where(mask, np.inf, counts).argmin()] = True
    return suppressed_mask


def is_reportable_quantile(quantile: float, values: FloatArray, patient_ids: IntArray) -> bool:
    """Return whether enough patients lie on each side of `quantile` that it is not an extreme patient's value."""
    return is_reportable(patient_ids[values <= quantile]) and is_reportable(patient_ids[values >= quantile])


def compute_year_range(dates: NDArray[np.datetime64], patient_ids: IntArray) -> tuple[int, int] | None:
    """Return the first and last year of the microaggregated `dates`, or None if too few patients have a date."""
    years = np.where(np.isnat(dates), np.nan, dates.astype("datetime64[Y]").astype(int) + 1970)
    aggregated = microaggregate(years, patient_ids)
    return None if np.isnan(aggregated).all() else (round(np.nanmin(aggregated)), round(np.nanmax(aggregated)))


def mask_rare_codes(codes: FloatArray, patient_ids: IntArray) -> FloatArray:
    """Set each category code that too few patients have to NaN."""
    known_mask = ~np.isnan(codes)
    patient_counts = count_patients_by_code(codes[known_mask].astype(np.int64), patient_ids[known_mask])
    return np.where(np.isin(codes, np.flatnonzero(patient_counts >= MIN_GROUP_PATIENTS)), codes, np.nan)


def microaggregate(values: FloatArray, patient_ids: IntArray) -> FloatArray:
    """Replace each value with one that stands for at least MIN_GROUP_PATIENTS patients, keeping their order.

    A value that enough patients share is unchanged. The others are grouped with their neighbours and take the group's
    mean without its least and greatest member, so that an extreme value leaves no trace. A run of values too short
    for a group takes the nearest shared value.

    Parameters
    ----------
    values : ndarray of shape (n_rows,)
        Numbers, with NaN for missing.
    patient_ids : ndarray of shape (n_rows,)
        Patient identifier of each row.

    Returns
    -------
    ndarray of shape (n_rows,)
        All NaN if too few patients have a value.
    """
    aggregated = values.astype(float)
    known_mask = ~np.isnan(values)
    known_ids = patient_ids[known_mask]
    distinct_values, codes = np.unique(values[known_mask], return_inverse=True)
    shared_mask = count_patients_by_code(codes, known_ids) >= MIN_GROUP_PATIENTS
    if shared_mask.all():
        return aggregated
    replacements = np.where(shared_mask, distinct_values, np.nan)
    # Each patient counts toward one group only, by one row, so a group's members are always different patients.
    member_codes = np.sort(codes[np.unique(known_ids, return_index=True)[1]])
    member_offsets = np.searchsorted(member_codes, np.arange(len(distinct_values) + 1))
    starts, stops = _find_groups(member_offsets, shared_mask)
    if len(starts):
        means = _compute_trimmed_means(distinct_values[member_codes], member_offsets[starts], member_offsets[stops])
        all_codes = np.arange(len(distinct_values))
        group_indices = np.searchsorted(starts, all_codes, side="right") - 1
        grouped_mask = (group_indices >= 0) & (all_codes < stops[group_indices])
        replacements[grouped_mask] = means[group_indices[grouped_mask]]
    if shared_mask.any():
        shared_values = distinct_values[shared_mask]
        leftover_mask = np.isnan(replacements)
        nearest_indices = np.searchsorted((shared_values[1:] + shared_values[:-1]) / 2, distinct_values[leftover_mask])
        replacements[leftover_mask] = shared_values[nearest_indices]
    aggregated[known_mask] = replacements[codes]
    return aggregated


def _find_groups(member_offsets: IntArray, shared_mask: BoolArray) -> tuple[IntArray, IntArray]:
    """Split each run of unshared values into groups, as half-open ranges of indices into the distinct values.

    `member_offsets[k]` is the number of patients counted at values before the k-th.
    """
    next_starts = np.searchsorted(member_offsets, member_offsets + MIN_GROUP_PATIENTS).tolist()
    run_bounds = np.flatnonzero(np.diff(np.concatenate([[True], shared_mask, [True]]))).reshape(-1, 2)
    groups = []
    for start, run_stop in run_bounds.tolist():
        while (stop := next_starts[start]) <= run_stop:
            # The last group of a run also takes the values that are too few for another.
            stop = stop if next_starts[stop] <= run_stop else run_stop
            groups.append((start, stop))
            start = stop
    starts, stops = np.array(groups, dtype=np.int64).reshape(-1, 2).T
    return starts, stops


def _compute_trimmed_means(sorted_values: FloatArray, starts: IntArray, stops: IntArray) -> FloatArray:
    """Average each slice without its two ends, to two significant digits of the spread of what remains."""
    means = np.add.reduceat(sorted_values, np.column_stack([starts + 1, stops - 1]).ravel())[::2] / (stops - starts - 2)
    lows = sorted_values[starts + 1]
    highs = sorted_values[stops - 2]
    scales = 10 ** (1 - np.floor(np.log10(np.where(highs > lows, highs - lows, 1))))
    return np.clip(np.round(means * scales) / scales, lows, highs)


def microaggregate_amounts(amounts: FloatArray, patient_ids: IntArray) -> FloatArray:
    """Microaggregate positive doses, keeping the tails that a 95% prediction interval and a total depend on.

    The rows of the MIN_GROUP_PATIENTS largest recipients become the expected order statistics of an exponential tail
    with their mean, which is a function of that mean alone. Rare amounts below every group become half of the lowest.
    """
    if not is_reportable(patient_ids):
        return np.full(len(amounts), np.nan)
    codes = np.unique(amounts, return_inverse=True)[1]
    shared_mask = (count_patients_by_code(codes, patient_ids) >= MIN_GROUP_PATIENTS)[codes]
    descending_indices = np.argsort(-amounts, kind="stable")
    first_ranks = np.sort(np.unique(patient_ids[descending_indices], return_index=True)[1])
    tail_size = 0 if shared_mask[descending_indices[0]] else first_ranks[MIN_GROUP_PATIENTS - 1] + 1
    tail_indices, body_indices = np.split(descending_indices, [tail_size])
    if not is_reportable(patient_ids[body_indices]):
        return np.full(len(amounts), amounts.mean())
    body = microaggregate(amounts[body_indices], patient_ids[body_indices])
    body = np.where(shared_mask[body_indices], amounts[body_indices], body)
    aggregated = np.empty(len(amounts))
    aggregated[body_indices] = body
    if tail_size:
        order_statistics = np.cumsum(1 / np.arange(tail_size, 0, -1))[::-1]
        aggregated[tail_indices] = body.max() + (amounts[tail_indices].mean() - body.max()) * order_statistics
    if shared_mask[amounts == body.min()].any():
        aggregated[amounts < body.min()] = body.min() / 2
    return aggregated
