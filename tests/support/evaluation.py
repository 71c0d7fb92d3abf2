"""Metrics of plain arrays of risks, without fold models."""

import numpy as np

from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import RiskEvaluator
from gibleed.evaluation.refit_error import widen_statistics


def build_evaluator(observed, risk, *, threshold=0.2, person=None, **options):
    outcome = ObservedOutcome(np.asarray(observed, dtype=float), person)
    return RiskEvaluator(outcome, [np.asarray(risk, dtype=float)], thresholds=[threshold], **options)


def compute_analytic_metrics(observed, risk, **options):
    return widen_statistics(build_evaluator(observed, risk, **options).compute_analytic_metrics())


def compute_outcome_differences(observed, risk, comparator_risk, **options):
    evaluator, comparator = (build_evaluator(observed, values, **options) for values in (risk, comparator_risk))
    return widen_statistics(evaluator.compute_differences(comparator), paired=True)
