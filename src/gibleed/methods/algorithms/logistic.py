"""The `logistic` method and default comparator: unconstrained ridge regression, tuned on the inner folds."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from gibleed.methods.base import Method, RiskFit
from gibleed.methods.core.calibration import fit_calibration
from gibleed.methods.core.cumulative_logit import (
    GaussianPrior,
    LogitSolution,
    NewtonSolver,
    QuadraticApproximation,
    RegressionData,
    compute_ordinal_losses,
)
from gibleed.methods.core.dose import assign_dose_levels, build_ordinal_dose
from gibleed.methods.core.preprocessing import fit_preprocessor
from gibleed.methods.core.regression_folds import RegressionFold, build_regression_folds
from gibleed.methods.core.weighted_statistics import compute_std
from gibleed.methods.target_data import TargetData
from gibleed.model.doses import OrdinalDose
from gibleed.model.functions.additive import AdditiveFunction, MainEffect
from gibleed.model.predictors import LinearCalibration, RawPredictor, RiskModel
from gibleed.utils.typing import FloatArray, IntArray

RIDGE_PENALTIES = np.geomspace(1e4, 0.1, 11)
# The likelihood is approximated at the fit under this penalty, which is near the best for most cohorts.
_PILOT_PENALTY = 30.0
# A fold starts from a fit that saw its test rows, so stopping early would make its loss optimistic.
_FOLD_TOLERANCE = 1e-3
_FINAL_TOLERANCE = 1e-4


class _TunedRidge(NamedTuple):
    """The selected penalty, and the fits under it to all rows and to each inner fold."""

    penalty: float
    solution: LogitSolution
    fold_solutions: list[tuple[RegressionFold, LogitSolution]]


class _FoldFitter:
    """Fits one inner fold under successive priors, each from the previous solution."""

    def __init__(self, data: RegressionData, fold: RegressionFold) -> None:
        self._data = data
        self._fold = fold
        # Zero weights exclude the test rows, so that all the folds can share one design matrix.
        train_weights = data.weights.copy()
        train_weights[fold.test_indices] = 0
        train_data = RegressionData(data.design, fold.levels, train_weights)
        self._solver = NewtonSolver(train_data, fold.start) if fold.has_cutpoints else None

    def fit(self, prior: GaussianPrior) -> tuple[LogitSolution, float]:
        """Return the solution under `prior`, and its total loss in the test rows."""
        if self._solver is None:
            return self._fold.start, 0.0
        solution = self._solver.fit(prior, tolerance=_FOLD_TOLERANCE)
        test_indices = self._fold.test_indices
        scores = self._data.compute_scores(solution.coefficients)[test_indices]
        losses = compute_ordinal_losses(scores, self._fold.levels[test_indices], solution.cutpoints)
        return solution, float(self._data.weights[test_indices] @ losses)


def _estimate_aics(approximation: QuadraticApproximation) -> FloatArray:
    """Approximate Akaike's criterion, up to a constant, under each of RIDGE_PENALTIES.

    Surveying every penalty finds signal in the difference between collinear features, which only a weak one admits.
    """
    information = approximation.information.matrix
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    gradient_at_zero = (approximation.gradient + information @ approximation.center) @ eigenvectors
    precisions = eigenvalues + RIDGE_PENALTIES[:, None]
    coefficients = gradient_at_zero / precisions
    log_likelihoods = coefficients @ gradient_at_zero - coefficients**2 @ eigenvalues / 2
    return 2 * ((eigenvalues / precisions).sum(axis=1) - log_likelihoods)


class _RidgeFitter:
    """Ridge cumulative-logit regression on the standardized features of one target."""

    def __init__(self, target_data: TargetData) -> None:
        self._target_data = target_data
        self._preprocessor = fit_preprocessor(target_data.without_constraints())
        features = self._preprocessor(target_data.input_values)
        self._varying_mask = np.ptp(features, axis=0) > 0
        self._means = features.mean(axis=0)
        self._stds = np.where(self._varying_mask, compute_std(features, target_data.sample_weights), 1)
        self.design = features - self._means
        self.design /= self._stds
        self._row_basis = None
        if len(features) < features.shape[1]:
            # Ridge coefficients lie in the span of the rows, so an orthonormal basis of it gives the same fit.
            self._row_basis, triangle = np.linalg.qr(self.design.T)
            self.design = triangle.T

    def _build_prior(self, penalty: float) -> GaussianPrior:
        column_count = self.design.shape[1]
        return GaussianPrior(np.zeros(column_count), penalty * np.eye(column_count), np.full(column_count, -np.inf))

    def tune_penalty(self, levels: IntArray) -> _TunedRidge:
        """Start at the penalty with the lowest AIC, and step each way for as long as the out-of-fold loss falls."""
        data = RegressionData(self.design, levels, self._target_data.row_weights)
        solver = NewtonSolver(data)
        solver.fit(self._build_prior(_PILOT_PENALTY), tolerance=1.0)
        initial_index = int(_estimate_aics(solver.approximate_log_likelihood()).argmin())
        initial_solution = solver.fit(self._build_prior(RIDGE_PENALTIES[initial_index]))
        folds = build_regression_folds(levels, initial_solution, self._target_data.split_folds())
        fold_fitters = [_FoldFitter(data, fold) for fold in folds]
        losses = np.full(len(RIDGE_PENALTIES), np.inf)
        solutions_by_index: dict[int, list[LogitSolution]] = {}
        for step in (1, -1):
            index = initial_index
            while 0 <= index < len(RIDGE_PENALTIES):
                if index not in solutions_by_index:
                    prior = self._build_prior(RIDGE_PENALTIES[index])
                    fold_fits = [fitter.fit(prior) for fitter in fold_fitters]
                    solutions_by_index[index] = [solution for solution, _ in fold_fits]
                    losses[index] = sum(loss for _, loss in fold_fits)
                if losses[index] > losses.min():
                    break
                index += step
        best_index = int(losses.argmin())
        penalty = float(RIDGE_PENALTIES[best_index])
        solution = solver.fit(self._build_prior(penalty), tolerance=_FINAL_TOLERANCE)
        return _TunedRidge(penalty, solution, list(zip(folds, solutions_by_index[best_index], strict=True)))

    def build_predictor(self, coefficients: FloatArray, intercept: float = 0.0) -> RawPredictor:
        """Convert each coefficient to a straight line between its feature's clipping limits, with mean zero."""
        if self._row_basis is not None:
            coefficients = self._row_basis @ coefficients
        encoding = self._preprocessor.encoding
        indicator_count = len(self._preprocessor.missing_indicator_inputs)
        limits = np.array(
            [np.r_[encoding.low, np.zeros(indicator_count)], np.r_[encoding.high, np.ones(indicator_count)]]
        )
        limit_values = (limits - self._means) / self._stds * coefficients
        main_effects = tuple(
            MainEffect(feature=feature, knots=limits[:, feature], knot_values=limit_values[:, feature])
            for feature in np.flatnonzero(self._varying_mask).tolist()
        )
        function = AdditiveFunction(intercept=intercept, main_effects=main_effects)
        return RawPredictor(preprocessor=self._preprocessor, function=function)


def fit_risk(target_data: TargetData) -> RiskFit:
    """Fit ridge logistic regression."""
    fitter = _RidgeFitter(target_data)
    penalty, solution, fold_solutions = fitter.tune_penalty(target_data.observed.astype(np.int64))
    log_odds = np.zeros(len(target_data.observed))
    for fold, fold_solution in fold_solutions:
        if fold.has_cutpoints:
            scores = fitter.design[fold.test_indices] @ fold_solution.coefficients
            log_odds[fold.test_indices] = scores - fold_solution.cutpoints[0]
    # Tuning the penalty already sets the calibration slope, so only temperature scaling is applied on top.
    calibration = LinearCalibration()
    if target_data.settings.calibration == "temperature":
        calibration = fit_calibration(target_data, log_odds)
    raw_predictor = fitter.build_predictor(solution.coefficients, -solution.cutpoints[0])
    return RiskFit(
        risk_model=RiskModel(raw_predictor=raw_predictor, calibration=calibration),
        out_of_fold_risks=expit(calibration(log_odds)),
        hyperparameters={"penalty": penalty},
    )


def fit_dose(target_data: TargetData) -> OrdinalDose:
    """Fit a ridge cumulative logit over whole units."""
    fitter = _RidgeFitter(target_data)
    _, solution, fold_solutions = fitter.tune_penalty(assign_dose_levels(target_data.observed)[1])
    raw_predictor = fitter.build_predictor(solution.coefficients)
    return build_ordinal_dose(target_data, fitter.design, solution, fold_solutions, raw_predictor)


METHOD = Method(fit_risk, fit_dose, is_constrained=False)
