"""Attempts to recover groups of one to four patients from a summary."""

import json
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest

import gibleed
from gibleed.pooling.correlations import summarize_correlations
from gibleed.pooling.summary import Group, InputSummary, parse_count
from gibleed.pooling.suppression import TableSuppressor, find_isolated_rows
from support.cohorts import PREDICTORS, make_cohort_frame
from support.hospitals import DOSES, OUTCOMES, make_hospitals, summarize_frame


def describe_codes(codes):
    groups = [Group(label=str(code), row_count=count) for code, count in enumerate(np.bincount(codes).tolist())]
    return InputSummary(kind="category", groups=tuple(groups))


def compute_correlations(**codes):
    inputs = {name: describe_codes(values) for name, values in codes.items()}
    return summarize_correlations(inputs, codes, np.arange(len(next(iter(codes.values())))))


def iter_values(document, key):
    if isinstance(document, dict):
        for name, value in document.items():
            yield from [value] if name == key else iter_values(value, key)
    elif isinstance(document, list):
        for value in document:
            yield from iter_values(value, key)


def test_summary_file_has_no_small_count(summary_paths):
    for path in summary_paths:
        document = json.loads(path.read_text(encoding="utf-8"))["summary"]
        counts = [*iter_values(document, "row_count"), *iter_values(document, "event_count")]
        counts += [count for bins in iter_values(document, "bins") for _, count in bins]
        counts += [count for table in iter_values(document, "row_counts") for count in table.values()]

        assert len(counts) > 100
        assert not {1, 2, 3, 4} & set(counts)


def test_summary_omits_extreme_values_rare_levels_and_identifiers():
    def summarize_with(urea, dose, route):
        frame = make_cohort_frame(200)
        row_index = frame["Transfused"].arg_max()
        frame[row_index, "Urea"] = urea
        frame[row_index, "RBC"] = dose
        frame[row_index, "Route"] = route
        return summarize_frame(frame, data={"patient": "MRN"}, doses=DOSES).summary

    first = summarize_with(61.37, 23, "helicopter")
    second = summarize_with(88.21, 23, "lifeboat")

    # The overlap histograms are of true values, in bins that have no clinical meaning.
    assert first.model_dump(exclude={"overlap_histograms"}) == second.model_dump(exclude={"overlap_histograms"})
    assert "MRN-" not in first.model_dump_json()
    assert max(group.mean_dose for group in first.products["red_cells"].dose_groups) < 15


@pytest.mark.parametrize(("first_count", "second_count"), [(6, 7), (8, 150), (8, 293), (150, 150), (292, 294)])
def test_correlation_is_equal_for_all_small_joint_counts(first_count, second_count):
    """Each joint count that leaves the same cells under five must give the same correlation."""
    correlations_by_cells = {}
    for joint_count in range(max(0, first_count + second_count - 300), min(first_count, second_count) + 1):
        cells = np.array([300 - first_count - second_count, second_count, first_count, 0])
        cells += joint_count * np.array([1, -1, -1, 1])
        if cells.min() < 5:
            first, second = np.divmod(np.repeat(np.arange(4), cells), 2)
            correlations_by_cells.setdefault(tuple(cells < 5), []).append(compute_correlations(a=first, b=second))

    assert max(map(len, correlations_by_cells.values())) > 1
    assert all(len(set(correlations)) == 1 for correlations in correlations_by_cells.values())


def test_correlations_hide_small_cell_of_omitted_level():
    """The largest level has no feature, but its cell is the flag's total less the other levels' cells."""
    levels = np.repeat([0, 1, 2], [150, 80, 70])
    correlations = set()
    for small_count in (1, 2, 3, 4):
        flag_counts = [small_count, 150 - small_count, 20 - small_count, 60 + small_count, 30, 40]
        correlations.add(compute_correlations(level=levels, flag=np.repeat([1, 0] * 3, flag_counts)))

    assert len(correlations) == 1


@pytest.mark.parametrize("seed", range(30))
def test_subset_table_leaves_small_cells_undetermined(seed):
    """Enumerate every table that has the published counts, ranges and total."""
    generator = np.random.default_rng(seed)
    group_sizes = generator.integers(5, 16, generator.integers(2, 5))
    codes = np.repeat(np.arange(len(group_sizes)), group_sizes)
    event_mask = generator.permutation(len(codes)) < generator.integers(5, len(codes) - 4)
    event_counts = np.bincount(codes, event_mask)

    table = TableSuppressor(describe_codes(codes), codes, np.arange(len(codes))).tabulate(event_mask)

    ranges = [
        range(size + 1) if count is None else range(parse_count(count)[0], parse_count(count)[1] + 1)
        for count, size in zip(table.row_counts.values(), group_sizes, strict=True)
    ]
    candidates = np.array([counts for counts in product(*ranges) if sum(counts) == event_mask.sum()])
    assert event_counts.tolist() in candidates.tolist()
    for index, (count, size) in enumerate(zip(event_counts, group_sizes, strict=True)):
        if 0 < count < 5 or 0 < size - count < 5:
            assert np.ptp(candidates[:, index]) > 0


def test_subset_table_counts_patients_and_nested_subsets():
    codes = np.repeat([0, 1, 2], [100, 60, 60])
    patient_ids = np.r_[np.arange(160), [160] * 6, np.arange(161, 215)]
    event_mask = np.isin(np.arange(220), np.r_[0:30, 100:110, 160:166])
    composite_mask = event_mask | np.isin(np.arange(220), np.r_[30:40, 110:112, 170:180])
    suppressor = TableSuppressor(describe_codes(codes), codes, patient_ids)

    assert suppressor.tabulate(event_mask).row_counts == {"0": None, "1": 10, "2": "1-9"}
    assert suppressor.tabulate(composite_mask).row_counts == {"0": None, "1": "11-14", "2": 16}


@pytest.mark.parametrize("seed", range(3))
def test_isolated_rows_match_exhaustive_search(seed):
    generator = np.random.default_rng(seed)
    first, second, third = generator.random((3, 16)) < 0.35
    masks = [np.ones(16, dtype=bool), first, second, first | second, third, third & first]
    design = np.column_stack(masks).astype(float)
    expected_mask = np.zeros(16, dtype=bool)
    for size in range(1, 5):
        for group in map(list, combinations(range(16), size)):
            # Some combination of the subsets is zero outside the group, and on none of its rows.
            _, singular_values, directions = np.linalg.svd(np.delete(design, group, axis=0))
            support = np.abs(design[group] @ directions[singular_values < 1e-9].T).sum(axis=1) > 1e-9
            expected_mask[group] |= support

    assert find_isolated_rows(masks, np.arange(16)).tolist() == expected_mask.tolist()


def test_subtracting_outcomes_does_not_give_inputs_of_patient_with_both():
    frame = make_cohort_frame(300)
    row_index = frame["Transfused"].arg_max()
    is_patient = pl.int_range(300) == row_index
    generator = np.random.default_rng(0)
    flags = {f"flag_{index}": generator.random(300) < 0.5 for index in range(12)}
    frame = frame.with_columns(Rebleed=(pl.col("Rebleed") > pl.col("Transfused")) | is_patient, **flags)
    predictors = {name: {"column": name, "type": "yesno"} for name in flags}

    subsets = summarize_frame(frame, predictors=predictors, outcomes=OUTCOMES).summary.subsets

    matches = []
    for name, values in flags.items():
        counts = [subsets[f"{outcome}: yes"].inputs[name].row_counts["yes"] for outcome in OUTCOMES]
        if all(isinstance(count, int) for count in counts):
            matches.append(counts[0] + counts[1] - counts[2] == values[row_index])
    assert len(matches) >= 10
    assert np.mean(matches) < 0.85


def test_second_round_repeats_every_table(summary_paths, pooled_run):
    first = json.loads(summary_paths[0].read_text(encoding="utf-8"))["summary"]
    _, frame = make_hospitals()["north"]

    summary = summarize_frame(frame, model=pooled_run.model, outcomes=OUTCOMES, doses=DOSES).summary

    second = summary.model_dump(mode="json")
    changed_keys = {key for key in first if first[key] != second[key]}
    assert changed_keys == {"site", "round", "base_model", "outcomes", "products"}
    for key in ("event_count", "row_count", "dose_groups", "numerators"):
        assert list(iter_values(first, key)) == list(iter_values(second, key))


@pytest.mark.parametrize("round_number", [1, 2])
def test_summary_does_not_depend_on_censored_event_count(round_number):
    """Moving a flag between patients who are alike but for the outcome changes nothing, nor any effect."""
    frame = make_cohort_frame(150)
    frame = pl.concat([frame, frame.with_columns(Transfused=1 - pl.col("Transfused"))])
    non_event_indices = np.flatnonzero(frame["Transfused"].to_numpy()[:150] == 0)[:12]
    predictors = {name: PREDICTORS[name] for name in ("haemoglobin", "sbp", "heart_rate")}
    predictors["flag"] = {"column": "Flag", "type": "yesno"}
    model = None
    if round_number == 2:
        other_frames = [make_cohort_frame(150, seed).with_columns(Flag=pl.col("Urea") > 10) for seed in (7, 8)]
        model = gibleed.pool([summarize_frame(rows, predictors=predictors) for rows in other_frames]).model
    summaries = []
    for event_count in (1, 4):
        flagged_indices = non_event_indices + 150 * (np.arange(12) < event_count)
        rows = frame.with_columns(Flag=np.isin(np.arange(300), flagged_indices))
        summary = summarize_frame(rows, predictors=predictors, model=model).summary
        summaries.append(summary.model_dump(exclude={"overlap_histograms"}))

    assert summaries[0]["subsets"]["transfusion: yes"]["inputs"]["flag"]["row_counts"] == {"no": None, "yes": "1-4"}
    assert len(summaries[0]["outcomes"]["transfusion"]["effects"]["flag"]) == 2
    assert bool(summaries[0]["outcomes"]["transfusion"]["nonadditivity"]) == (round_number == 2)
    assert summaries[0] == summaries[1]


def test_effects_do_not_depend_on_censored_counts_if_largest_level_is_hidden():
    """Every level has under 20 patients, so none can stand in for the others with its own effect."""
    frame = make_cohort_frame(27, 3).with_columns(Transfused=0)
    frame = pl.concat([frame, frame.with_columns(Transfused=1).head(12), frame.head(12)])
    predictors = {"haemoglobin": PREDICTORS["haemoglobin"], "ward": {"column": "Ward", "type": "category"}}
    effects = []
    for shift in (0, 1):
        wards = np.array(list("abcd"))[np.arange(51) % 4]
        # Rows 27 and 39 differ only in the outcome, so this moves one event between two wards.
        wards[[27, 39]] = ["a", "b"] if shift else ["b", "a"]
        wards[28:31] = ["a", "b", "c"]
        summary = summarize_frame(frame.with_columns(Ward=wards), predictors=predictors).summary
        counts = summary.subsets["transfusion: yes"].inputs["ward"].row_counts.values()
        assert not any(isinstance(count, int) for count in counts)
        effects.append(summary.outcomes["transfusion"].effects)

    assert len(effects[0]["ward"]) == 4
    assert effects[0] == effects[1]
