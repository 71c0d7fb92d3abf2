"""Selecting the constants of the GAM's prior, and estimating what the selection gains by leaving one cohort out.

It uses the GAM alone, and draws of the development tasks that `learning_curves` does not use.
"""

import itertools
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from scipy.special import expit
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.learning_curves import DEVELOPMENT_TASKS, draw_patients
from benchmarks.common.evaluation import compute_explained_log_loss
from benchmarks.common.results import Table
from gibleed.methods.algorithms import clinical
from gibleed.methods.core import gam, spline_basis

# The starting value of each constant, then its alternatives.
CANDIDATE_VALUES = {
    (clinical, "INITIAL_FIT_WEIGHT"): (0, 0.15, 0.3, 0.45),
    (spline_basis, "RARITY_EXPONENT"): (0.25, 0.5, 0.75, 1),
    (spline_basis, "INDICATOR_STD_FACTOR"): (1.13, 0.85, 1.5),
    (spline_basis, "CURVE_FACTOR"): (1.2, 0.9, 1.5),
    (spline_basis, "REDUNDANCY_EXPONENT"): (0.7, 0.5, 1),
    (spline_basis, "INPUT_COUNT_EXPONENT"): (0.4, 0.2, 0.6),
    (gam, "PRIOR_MEAN_SLOPE"): (0.06, 0.03, 0.1),
    (gam, "PRIOR_MEAN_CURVATURE"): (0.03, 0.015, 0.05),
    (gam, "SLOPE_PRIOR_STD"): (0.08, 0.06, 0.11),
    (gam, "CURVATURE_PRIOR_STD"): (0.16, 0.12, 0.21),
    (gam, "CURVATURE_PRIOR_DF"): (1.5, 1, 3),
    (gam, "CURVATURE_LENGTH_SCALE"): (2, 1, 4),
    (gam, "COMMON_FACTOR_PRIOR_STD"): (0.045, 0.03, 0.06),
    (gam, "CURVE_SCALE_PRIOR_STD"): (0.55, 0.35, 0.75),
    (gam, "GLOBAL_SCALE_PRIOR_STD"): (0.7, 0.45, 1),
    (gam, "STD_FACTOR_WITH_PRIOR_CURVE"): (0.75, 0.55, 1),
    (gam, "POOLED_PRIOR_DF"): (9, 4, 20),
}
# An alternative is selected only if it gains this much as a mean over cohorts, and loses at most this much in each.
SELECTION_MARGIN = 0.0002
FIRST_DRAW = 200
MAX_TEST_ROW_COUNT = 4000


class Trial:
    """One draw of training patients, with the test rows' design matrix, which no constant here changes."""

    def __init__(self, data_directory, task, size, draw):
        _, target, test_inputs, observed = draw_patients(data_directory, task, size, draw)
        self.cohort = task.split("/")[0]
        self.data = clinical.preprocess_clinical(target)
        self.observed = observed[:MAX_TEST_ROW_COUNT]
        test_features = self.data.preprocessor(test_inputs[:MAX_TEST_ROW_COUNT])
        self.test_design = spline_basis.build_basis(self.data).build_design(test_features)

    def compute_accuracy(self):
        fit = gam.CrossValidatedGam(self.data, gam.GamFitter(spline_basis.build_basis(self.data))).full_fit
        solution = clinical.average_solutions(fit)
        risks = expit(self.test_design @ solution.coefficients - solution.cutpoints[0])
        return compute_explained_log_loss(self.observed, risks)


def compute_mean_accuracy(trials, values):
    """Return the mean accuracy of `trials`, with each constant at its starting value unless `values` has it."""
    with ExitStack() as stack:
        for constant, candidates in CANDIDATE_VALUES.items():
            stack.enter_context(patch.object(*constant, values.get(constant, candidates[0])))
        return np.mean([trial.compute_accuracy() for trial in trials])


def select_values(gains, cohort_mask):
    """Select for each constant its best alternative in the cohorts of `cohort_mask`, if any passes the margin."""
    values = {}
    for (constant, value), cohort_gains in sorted(gains.items(), key=lambda item: item[1][cohort_mask].mean()):
        selection_gains = cohort_gains[cohort_mask]
        if selection_gains.mean() >= SELECTION_MARGIN and selection_gains.min() >= -SELECTION_MARGIN:
            values[constant] = value
    return values


@threadpool_limits.wrap(limits=1)
def run_benchmark(config):
    trials_by_cohort = {}
    grid = itertools.product(config.select((150, 300, 600), (300,)), range(config.select(8, 1)))
    for (draw, (size, _)), task in itertools.product(enumerate(grid, FIRST_DRAW), DEVELOPMENT_TASKS):
        trial = Trial(config.data_directory, task, size, draw)
        if trial.data.target_data.observed.any():
            trials_by_cohort.setdefault(trial.cohort, []).append(trial)
    cohort_trials = list(trials_by_cohort.values())
    baselines = np.array([compute_mean_accuracy(trials, {}) for trials in cohort_trials])
    constants = list(CANDIDATE_VALUES)[: config.select(None, 1)]
    gains = {
        (constant, value): [compute_mean_accuracy(trials, {constant: value}) for trials in cohort_trials] - baselines
        for constant in constants
        for value in CANDIDATE_VALUES[constant][1:]
    }

    # One selection without each cohort, then one from all of them.
    cohort_masks = ~np.eye(len(cohort_trials) + 1, len(cohort_trials), dtype=bool)
    selections = [select_values(gains, cohort_mask) for cohort_mask in cohort_masks]
    held_out_gains = [compute_mean_accuracy(*pair) for pair in zip(cohort_trials, selections, strict=False)] - baselines
    rows = []
    for constant in constants:
        start = CANDIDATE_VALUES[constant][0]
        values = [start, *(selection.get(constant, start) for selection in selections), getattr(*constant)]
        rows.append([f"`{constant[1]}`", *(f"{value:g}" for value in values)])
    rows.append(["Gain in the cohort left out", "", *(f"{gain:+.4f}" for gain in held_out_gains), "", ""])
    headers = ["Constant", "Start", *(f"Without {cohort}" for cohort in trials_by_cohort), "All cohorts", "In use"]
    return [Table("changes", headers, rows)]
