import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.refit_error import widen_interval
from support.evaluation import build_evaluator

EFFECTS = np.array([0.6, 0.4, 0.3, 0.2, 0, 0, 0, 0, 0, 0])


def draw_patients(generator, patient_count):
    predictors = generator.normal(size=(patient_count, len(EFFECTS)))
    return predictors, (generator.random(patient_count) < expit(-1 + predictors @ EFFECTS)).astype(float)


def test_widen_interval_covers_auroc_of_final_model():
    generator = np.random.default_rng(0)
    fold_indices = np.arange(150) % 5
    test_predictors, test_observed = draw_patients(generator, 10_000)
    covered = []
    for _ in range(200):
        predictors, observed = draw_patients(generator, 150)
        sorted_indices = np.argsort(observed, kind="stable")
        predictors = predictors[sorted_indices]
        observed = observed[sorted_indices]
        masks = [fold_indices >= 0, *(fold_indices != fold for fold in range(5))]
        final_model, *models = (
            LogisticRegression(solver="newton-cholesky").fit(predictors[mask], observed[mask]) for mask in masks
        )
        fold_scores = expit([model.decision_function(predictors) for model in models])
        fixed_model_interval = build_evaluator(observed, fold_scores[fold_indices, np.arange(150)]).auroc.estimate
        fold_values = [build_evaluator(observed, scores).auroc.estimate.estimate for scores in fold_scores]
        widened = widen_interval(fixed_model_interval, fold_values, metric="auroc")
        truth = roc_auc_score(test_observed, final_model.decision_function(test_predictors))
        covered.append([interval.low <= truth <= interval.high for interval in (fixed_model_interval, widened)])

    plain_coverage, widened_coverage = np.mean(covered, axis=0)
    assert plain_coverage < 0.92 and 0.93 <= widened_coverage <= 0.98


def test_widen_interval_matches_its_formula():
    fold_values = [0.16, 0.18, 0.17, 0.15, 0.19]
    jackknife_variance = 4 / 5 * 0.001

    widened = widen_interval(Estimate(0.2, 0.17, 0.24), fold_values, metric="brier")

    added = 1.959964**2 * 0.3 * jackknife_variance
    expected = 0.2, 0.2 - np.sqrt(0.03**2 + added) - 0.375 * 0.03, 0.2 + np.sqrt(0.04**2 + added)
    assert (widened.estimate, widened.low, widened.high) == pytest.approx(expected)


def test_widen_interval_keeps_bounds_except_for_differences():
    estimate = Estimate(0.05, 0.01, 0.1)
    fold_values = [0, 0.3, 0, 0.2, 0]
    assert widen_interval(estimate, fold_values, metric="sensitivity_at_half").low == 0
    assert widen_interval(estimate, fold_values, metric="auroc", paired=True).low < 0


def test_widen_interval_handles_no_folds_and_undefined_fold():
    estimate = Estimate(0.8, 0.7, 0.9)
    assert widen_interval(estimate, [], metric="auroc") == estimate
    undefined = widen_interval(estimate, [0.8, None], metric="ppv")
    assert (undefined.estimate, undefined.low, undefined.high) == (0.8, None, None) and undefined.reason
