"""Fitting a linear calibration to out-of-fold log-odds."""

from dataclasses import replace

import numpy as np

from gibleed.methods.core.cumulative_logit import GaussianPrior, LogitSolution, RegressionData, fit_cumulative_logit
from gibleed.methods.core.losses import log_loss
from gibleed.methods.target_data import TargetData
from gibleed.model.predictors import LinearCalibration
from gibleed.utils.typing import FloatArray

TEMPERATURE_SLOPE_RANGE = (0.05, 20)


def fit_calibration(
    target_data: TargetData, log_odds: FloatArray, *, slope_prior_std: float = 0.5
) -> LinearCalibration:
    """Fit an intercept and a non-negative slope or, for temperature scaling, a slope only.

    The slope of the first kind is shrunk toward 1, because the error of estimating it from a few hundred patients
    exceeds the miscalibration of a sound method.
    """
    data = RegressionData(log_odds[:, None], target_data.observed.astype(np.int64), target_data.row_weights)
    if target_data.settings.calibration == "temperature":
        # The prior only keeps the slope finite if `log_odds` separate the outcomes.
        prior = GaussianPrior(np.ones(1), np.eye(1) * 1e-6, lower_bounds=np.zeros(1))
        solution = fit_cumulative_logit(replace(data, fixed_cutpoints=np.zeros(1)), prior, tolerance=1e-6)
        return LinearCalibration(slope=float(np.clip(solution.coefficients[0], *TEMPERATURE_SLOPE_RANGE)))
    prior = GaussianPrior(np.ones(1), np.eye(1) / slope_prior_std**2, lower_bounds=np.zeros(1))
    solution = fit_cumulative_logit(data, prior, LogitSolution(np.ones(1), np.zeros(1)), tolerance=1e-6)
    return LinearCalibration(intercept=float(-solution.cutpoints[0]), slope=float(solution.coefficients[0]))


def compute_calibrated_losses(target_data: TargetData, log_odds: FloatArray) -> FloatArray:
    """Compute each row's log loss after calibration, so that a comparison ignores errors that calibration removes."""
    return log_loss(target_data.observed, fit_calibration(target_data, log_odds)(log_odds))
