from dataclasses import replace

import numpy as np
import pytest

from gibleed.analysis.case_mix import compare_case_mix
from gibleed.analysis.characteristics import LevelCount, describe_characteristics
from gibleed.model_selection.predictions import SplitPredictions


def find_variable(characteristics, name):
    variables = (*characteristics.predictors, *characteristics.other_variables)
    return next(variable for variable in variables if variable.name == name)


def test_describe_characteristics_excludes_missing_values_from_denominator(loaded_cohort):
    cohort = loaded_cohort.cohort

    by_outcome, *_ = describe_characteristics(loaded_cohort.study, [SplitPredictions("cv", cohort, {})])

    melaena = find_variable(by_outcome, "melaena")
    assert melaena.level_counts["yes"][0] == LevelCount((cohort.patients.get_column("melaena") == 1).sum(), 190)
    assert melaena.missing_count == 10


def test_describe_characteristics_counts_invalid_cells_and_unique_levels_as_missing(edge_case_run):
    by_outcome = edge_case_run.analysis.cohort.characteristics[0]

    route = find_variable(by_outcome, "route")

    assert find_variable(by_outcome, "haemoglobin").missing_count == 49
    assert route.missing_count == 1
    assert {counts[0].recorded_count for counts in route.level_counts.values()} == {479}


def test_describe_characteristics_withholds_summary_of_one_patient(edge_case_run):
    by_outcome = edge_case_run.analysis.cohort.characteristics[0]

    assert find_variable(by_outcome, "stay").summaries == (None, None, None)


def test_compare_case_mix_finds_shifted_and_more_often_missing_inputs(training_run):
    cohort = training_run.analysis.validation.splits[0].cohort
    values = dict(cohort.patients.values)
    values["haemoglobin"] = values["haemoglobin"] - np.std(values["haemoglobin"])
    values["melaena"] = np.where(np.arange(cohort.row_count) % 2, np.nan, values["melaena"])
    altered_cohort = replace(cohort, patients=replace(cohort.patients, values=values))

    case_mix = compare_case_mix(training_run.model, altered_cohort)

    (shifted,) = case_mix.shifted_inputs
    assert (shifted.model_input.name, shifted.shift) == ("haemoglobin", pytest.approx(-1, abs=0.1))
    (more_often_missing,) = case_mix.more_often_missing_inputs
    assert more_often_missing.model_input.name == "melaena"
    assert more_often_missing.missing_increase == pytest.approx(0.5, abs=0.01)
