"""All metrics of predicted risks for a binary outcome, and paired differences between two sets of risks.

The Brier score and the log-loss are defined here.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from gibleed.evaluation.bootstrap import NO_DRAWS_REASON, Bootstrap
from gibleed.evaluation.calibration import ECE_INTERVAL_REASON, LowessCalibration, compute_ece
from gibleed.evaluation.calibration_slope import CalibrationFit, CalibrationFitter
from gibleed.evaluation.discrimination import RiskRanking, compute_auprc_interval, compute_delong_error, estimate_auroc
from gibleed.evaluation.estimate import Estimate, Statistic, make_not_estimable, make_point_estimate
from gibleed.evaluation.inputs import Threshold, check_outcomes_and_risks, get_constant_risk_reason
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.refit_error import widen_statistics
from gibleed.evaluation.thresholds import compute_net_benefit_difference, compute_threshold_statistics
from gibleed.utils.typing import FloatArray

Statistics = dict[str, Statistic]
_INFINITE_LOSS_REASON = "a risk of exactly 0 or 1 was wrong, so the loss is infinite"


def outcome_metrics(
    observed: ArrayLike,
    risk: ArrayLike,
    *,
    threshold: Threshold,
    person: ArrayLike | None = None,
    seed: int,
    draws: int | None = None,
    ranking: FloatArray | None = None,
) -> dict[str, Estimate]:
    """Compute every metric of predicted risks for a binary outcome, with 95% confidence intervals.

    Parameters
    ----------
    observed : array-like of shape (n_rows,)
        Outcome of each row, 0 or 1.
    risk : array-like of shape (n_rows,)
        Predicted probability of the outcome.
    threshold : float or ndarray of shape (n_rows,)
        Decision threshold, in [0, 1). A risk at or above it is positive.
    person : array-like of shape (n_rows,), default=None
        Patient identifier of each row. If an identifier repeats, intervals are cluster-robust.
    seed : int
        Seed for the bootstrap.
    draws : int, default=None
        Number of bootstrap draws: by default 1,000, falling from 20,000 rows to 200 at 100,000 rows. With 0, `auprc`
        and `ici` have no interval.
    ranking : ndarray of shape (n_rows,), default=None
        Values, such as a score's points, that replace `risk` in `auroc` and `auprc`. If they are constant,
        `calibration_slope` and `ici` are not estimable either.

    Returns
    -------
    dict of {str: Estimate}
        The same keys for any data. A metric that the data cannot support has ``estimate=None`` and a `reason`.

        - `auroc`, `auprc`: see `gibleed.evaluation.discrimination`.
        - `brier`, the mean of (observed - risk)², and `log_loss`, the mean of -ln(probability of the observed class).
        - `calibration_slope`, `calibration_intercept`, `observed_expected`: see
          `gibleed.evaluation.calibration_slope`.
        - `ece`, `ici`: see `gibleed.evaluation.calibration`.
        - `true_positives`, `false_positives`, `false_negatives`, `true_negatives`, `sensitivity`, `specificity`, `ppv`,
          `npv`, `f1`, `accuracy`, `accuracy_always_no`, `net_benefit`, `net_benefit_treat_all`: see
          `gibleed.evaluation.thresholds`. Each is also given for a threshold of 0.5, with the suffix `_at_half`.

    Raises
    ------
    ValueError
        If the arrays differ in length, an outcome is not 0 or 1, or a risk or `threshold` is out of range. Rows with
        missing values are not dropped.

    Examples
    --------
    >>> metrics = outcome_metrics([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], threshold=0.2, seed=1)
    >>> metrics["auroc"].estimate
    0.75
    """
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    evaluator = RiskEvaluator(
        ObservedOutcome(outcomes, person),
        [risks],
        thresholds=[threshold],
        rankings=None if ranking is None else [ranking],
        seed=seed,
        draws=draws,
    )
    return widen_statistics(evaluator.compute_metrics())


class RiskEvaluator:
    """Computes the metrics of one method on fixed rows. What several metrics or comparisons share is computed once.

    Parameters
    ----------
    outcome : ObservedOutcome
        The rows.
    risks : sequence of ndarray of shape (n_rows,)
        The risks to evaluate and then, in cross-validation, those of each fold's model. Only the first get intervals.
    thresholds, rankings : sequence
        For each of `risks`, the `threshold` and `ranking` of `outcome_metrics`. By default `risks` are the rankings.
    seed, draws : int
        As in `outcome_metrics`.
    """

    def __init__(
        self,
        outcome: ObservedOutcome,
        risks: Sequence[FloatArray],
        *,
        thresholds: Sequence[Threshold],
        rankings: Sequence[FloatArray] | None = None,
        seed: int = 0,
        draws: int | None = None,
    ) -> None:
        self.outcome = outcome
        self.risks = np.array(risks)
        self.thresholds = np.array(thresholds, dtype=float).reshape(len(risks), np.size(thresholds[0]))
        self.rankings = risks if rankings is None else rankings
        self._bootstrap = None if draws == 0 else Bootstrap(outcome.sample, seed, draws)

    def compute_metrics(self) -> Statistics:
        """Compute every metric of `outcome_metrics`."""
        metrics_at_half = compute_threshold_statistics(self.outcome, self.risks, 0.5)
        return (
            self.compute_analytic_metrics()
            | {"auprc": self._estimate_auprc(), "ece": Statistic(self._ece), "ici": self._estimate_ici()}
            | {f"{name}_at_half": statistic for name, statistic in metrics_at_half.items()}
        )

    def compute_analytic_metrics(self) -> Statistics:
        """Compute the metrics that need no bootstrap: all but `auprc`, `ece`, `ici` and those that end `_at_half`."""
        losses = {"auroc": self.auroc, "brier": self.brier, "log_loss": self._estimate_log_loss()}
        return losses | self.calibration_metrics | self.threshold_metrics

    def compute_differences(self, comparator: "RiskEvaluator") -> Statistics:
        """Compute `auprc`, `ece` and the metrics of `compute_analytic_differences` minus those of `comparator`.

        A positive difference favours this method for `auroc`, `auprc` and `net_benefit`. A negative one favours it for
        `brier`, `log_loss` and `ece`.
        """
        differences = self.compute_analytic_differences(comparator)
        if reason := self.outcome.single_class_reason:
            return differences | dict.fromkeys(("auprc", "ece"), Statistic(make_not_estimable(reason)))
        auprc = differences["auroc"]
        if auprc.estimate.estimate is not None:
            values = self._auprc_values - comparator._auprc_values
            estimate = make_point_estimate(values[0], NO_DRAWS_REASON)
            if self._bootstrap:
                replicates = self._auprc_replicates - comparator._auprc_replicates
                estimate = self._bootstrap.compute_percentile_interval(values[0], replicates)
            auprc = Statistic(estimate, values[1:])
        ece = self._ece
        if ece.estimate is not None and comparator._ece.estimate is not None:
            ece = make_point_estimate(ece.estimate - comparator._ece.estimate, ECE_INTERVAL_REASON)
        return differences | {"auprc": auprc, "ece": Statistic(ece)}

    def compute_analytic_differences(self, comparator: "RiskEvaluator") -> Statistics:
        """Compute `auroc` (paired DeLong), `brier`, `log_loss` and `net_benefit` minus those of `comparator`.

        `comparator` has the same rows, and either may be a fixed model without folds. Net benefit is at this method's
        thresholds.
        """
        outcome = self.outcome
        if reason := outcome.single_class_reason:
            return dict.fromkeys(("auroc", "brier", "log_loss", "net_benefit"), Statistic(make_not_estimable(reason)))
        with np.errstate(invalid="ignore"):
            log_loss_differences = self._log_losses - comparator._log_losses
        brier_differences = self._squared_errors - comparator._squared_errors
        return {
            "auroc": self.compute_auroc_difference(comparator),
            "brier": self._estimate_mean_loss(brier_differences, outcome.sample.estimate_mean),
            "log_loss": self._estimate_mean_loss(log_loss_differences, outcome.sample.estimate_mean),
            "net_benefit": compute_net_benefit_difference(outcome, self.risks, comparator.risks, self.thresholds),
        }

    def compute_auroc_difference(self, comparator: "RiskEvaluator") -> Statistic:
        """Compute the AUROC minus that of `comparator`, with DeLong's paired interval."""
        first = self._sorted_rankings[0]
        second = comparator._sorted_rankings[0]
        if isinstance(first, str) or isinstance(second, str):
            return Statistic(make_not_estimable(first if isinstance(first, str) else str(second)))
        values = self._auroc_values - comparator._auroc_values
        standard_error = compute_delong_error(self.outcome, first.auroc_influence - second.auroc_influence)
        return Statistic(self.outcome.sample.compute_wald_interval(values[0], standard_error), values[1:])

    def get_influence(self, metric: str) -> FloatArray:
        """Return each row's influence on `auroc` or on a calibration metric, which must be estimable."""
        influence = self._ranking.auroc_influence if metric == "auroc" else self._calibration_fits[metric].influence
        assert influence is not None
        return influence

    @cached_property
    def auroc(self) -> Statistic:
        if isinstance(ranking := self._sorted_rankings[0], str):
            return Statistic(make_not_estimable(ranking))
        return Statistic(estimate_auroc(self.outcome, ranking), self._auroc_values[1:])

    @cached_property
    def brier(self) -> Statistic:
        """The Brier score, mean((observed - risk)²), with its interval on the log scale."""
        estimate, fold_values = self._estimate_mean_loss(
            self._squared_errors, self.outcome.sample.estimate_positive_mean
        )
        return Statistic(estimate.transform(lambda score: min(score, 1)), fold_values)

    @cached_property
    def calibration_metrics(self) -> Statistics:
        """The calibration slope, the calibration intercept and observed/expected, with Wald intervals.

        There is no slope if the ranking is constant, as it is for risks that differ only between folds.
        """

        def to_statistic(fit: CalibrationFit) -> Statistic:
            if isinstance(fit.first_result, str):
                return Statistic(make_not_estimable(fit.first_result))
            return Statistic(self.outcome.sample.compute_wald_interval(*fit.first_result), fit.values[1:])

        slope, intercept, log_ratio = map(to_statistic, self._calibration_fits.values())
        if isinstance(reason := self._sorted_rankings[0], str):
            slope = Statistic(make_not_estimable(reason))
        elif len(slope.fold_values):
            slope = Statistic(slope.estimate, np.where(np.isnan(self._auroc_values[1:]), np.nan, slope.fold_values))
        ratio = Statistic(log_ratio.estimate.transform(np.exp), np.exp(log_ratio.fold_values))
        return {"calibration_slope": slope, "calibration_intercept": intercept, "observed_expected": ratio}

    @cached_property
    def threshold_metrics(self) -> Statistics:
        """The results of `compute_threshold_statistics`."""
        return compute_threshold_statistics(self.outcome, self.risks, self.thresholds)

    @cached_property
    def _calibration_fits(self) -> dict[str, CalibrationFit]:
        fitter = CalibrationFitter(self.outcome, self.risks)
        return {
            "calibration_slope": fitter.fit_slope(),
            "calibration_intercept": fitter.fit_intercept(),
            "observed_expected": fitter.fit_log_observed_expected(),
        }

    @cached_property
    def _sorted_rankings(self) -> list[RiskRanking | str]:
        """Each of `rankings` sorted, or the reason that its discrimination is not estimable."""
        results: list[RiskRanking | str] = []
        for index, ranking in enumerate(self.rankings):
            # A published score ranks the patients alike in every fold.
            if index and np.array_equal(ranking, self.rankings[0]):
                results.append(results[0])
            else:
                results.append(self.outcome.get_unrankable_reason(ranking) or RiskRanking(self.outcome, ranking))
        return results

    @property
    def _ranking(self) -> RiskRanking:
        ranking = self._sorted_rankings[0]
        assert isinstance(ranking, RiskRanking)
        return ranking

    @cached_property
    def _auroc_values(self) -> FloatArray:
        return np.array([np.nan if isinstance(ranking, str) else ranking.auroc for ranking in self._sorted_rankings])

    @cached_property
    def _auprc_values(self) -> FloatArray:
        return np.array([np.nan if isinstance(ranking, str) else ranking.auprc for ranking in self._sorted_rankings])

    @cached_property
    def _auprc_replicates(self) -> FloatArray:
        assert self._bootstrap
        return self._ranking.compute_auprc_replicates(self._bootstrap)

    @cached_property
    def _ece(self) -> Estimate:
        reason = self.outcome.single_class_reason
        return make_not_estimable(reason) if reason else compute_ece(self.outcome, self.risks[0])

    @cached_property
    def _squared_errors(self) -> FloatArray:
        return np.square(self.outcome.values - self.risks)

    @cached_property
    def _log_losses(self) -> FloatArray:
        """-ln(probability of the observed class). Risks are not clipped."""
        with np.errstate(divide="ignore"):
            return -np.log(np.abs(1 - self.outcome.values - self.risks))

    def _estimate_log_loss(self) -> Statistic:
        return self._estimate_mean_loss(self._log_losses, self.outcome.sample.estimate_positive_mean)

    def _estimate_mean_loss(self, losses: FloatArray, estimate_mean: Callable[[FloatArray], Estimate]) -> Statistic:
        # With one class the mean exists, but its interval would ignore the only uncertainty: the class not observed.
        if reason := self.outcome.single_class_reason:
            return Statistic(make_not_estimable(reason))
        with np.errstate(invalid="ignore"):
            means = losses.sum(axis=1) / losses.shape[1]
        if not np.isfinite(means[0]):
            return Statistic(make_not_estimable(_INFINITE_LOSS_REASON))
        return Statistic(estimate_mean(losses[0]), means[1:])

    def _estimate_auprc(self) -> Statistic:
        if isinstance(ranking := self._sorted_rankings[0], str):
            return Statistic(make_not_estimable(ranking))
        if not self._bootstrap:
            return Statistic(make_point_estimate(ranking.auprc, NO_DRAWS_REASON))
        estimate = compute_auprc_interval(self.outcome, ranking.auprc, self._auprc_replicates, self._bootstrap)
        return Statistic(estimate, self._auprc_values[1:])

    def _estimate_ici(self) -> Statistic:
        observed = self.outcome.values
        reason, *fold_reasons = (
            self.outcome.single_class_reason or get_constant_risk_reason(risk) or get_constant_risk_reason(ranking)
            for risk, ranking in zip(self.risks, self.rankings, strict=True)
        )
        if reason:
            return Statistic(make_not_estimable(reason))
        lowess = LowessCalibration(observed, self.risks[0])
        if not self._bootstrap:
            return Statistic(make_point_estimate(lowess.ici, NO_DRAWS_REASON))
        fold_values = [
            np.nan if fold_reason else LowessCalibration(observed, risk).ici
            for risk, fold_reason in zip(self.risks[1:], fold_reasons, strict=True)
        ]
        return Statistic(lowess.estimate_ici(self._bootstrap), np.array(fold_values))
