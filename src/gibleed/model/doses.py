"""Models of the dose of a blood product, conditional on receiving any."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from gibleed.model.base import Record, StoredArray, expit
from gibleed.model.predictors import RawPredictor
from gibleed.utils.typing import FloatArray

INTERVAL_COVERAGE = 0.95
# The product of two such odds is finite.
_MAX_LOG_ODDS = 350


def round_to_units(doses: FloatArray) -> FloatArray:
    """Round to the nearest whole number of units, with a minimum of one."""
    return np.maximum(np.floor(doses + 0.5), 1)


def compute_level_probabilities(scores: FloatArray, cutpoints: FloatArray) -> FloatArray:
    """Return each level's probability under a cumulative logit: P(above level k) = expit(score - cutpoints[k])."""
    return -np.diff(expit(scores[:, None] - cutpoints), prepend=1.0, append=0.0, axis=1)


def sort_quantiles(quantiles: Sequence[FloatArray] | FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the lowest, middle and highest of separately fitted quantiles, which can cross. One gives all three."""
    sorted_quantiles = np.sort(quantiles, axis=0)
    return sorted_quantiles[0], sorted_quantiles[len(sorted_quantiles) // 2], sorted_quantiles[-1]


class DosePrediction(NamedTuple):
    """The median and prediction interval in whole units, and the mean, all conditional on receiving the product.

    The interval is NaN if the development data had too few recipients.
    """

    median: FloatArray
    low: FloatArray
    high: FloatArray
    mean: FloatArray


class IntervalTable(Record):
    """The prediction interval for each segment of the raw score. `edges` separate the segments."""

    edges: StoredArray
    low: StoredArray
    high: StoredArray
    # The fraction of the fitted distribution that an interval must contain for 95% out-of-fold coverage.
    level: float


class OrdinalDose(Record):
    """A cumulative logit model whose levels are the doses in `units`."""

    form: Literal["ordinal"] = "ordinal"
    raw_predictor: RawPredictor
    units: StoredArray
    # The mean observed dose at each level, so that totals are unbiased when units are partly used.
    means: StoredArray
    cutpoints: StoredArray
    interval_table: IntervalTable | None

    @cached_property
    def _cutpoint_odds(self) -> FloatArray:
        return np.exp(np.minimum(self.cutpoints, _MAX_LOG_ODDS))

    @property
    def raw_predictors(self) -> tuple[RawPredictor]:
        return (self.raw_predictor,)

    def predict(self, inputs: FloatArray) -> DosePrediction:
        """Predict doses from inputs of shape (n_patients, n_inputs)."""
        return self.predict_from_raw([self.raw_predictor(inputs)])

    def predict_from_raw(self, raw_scores: Sequence[FloatArray]) -> DosePrediction:
        """Predict doses from the output of each of `raw_predictors`."""
        (scores,) = raw_scores
        median = self.units[self.cutpoints.searchsorted(scores)]
        # This is expit(score - cutpoint), with one exponential for each score and cutpoint instead of each pair.
        denominators = np.exp(np.minimum(-scores, _MAX_LOG_ODDS))[:, None] * self._cutpoint_odds
        denominators += 1
        mean = self.means[0] + ((self.means[1:] - self.means[:-1]) / denominators).sum(axis=1)
        table = self.interval_table
        if table is None:
            return DosePrediction(median, np.full(len(scores), np.nan), np.full(len(scores), np.nan), mean)
        segment_indices = table.edges.searchsorted(scores)
        return DosePrediction(median, table.low[segment_indices], table.high[segment_indices], mean)

    def predict_distribution(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the possible doses and their probabilities, each with one row for each patient."""
        probabilities = compute_level_probabilities(self.raw_predictor(inputs), self.cutpoints)
        return np.broadcast_to(self.means, probabilities.shape), probabilities


class QuantileDose(Record):
    """Quantiles of the log dose, widened by a conformal `margin`. A method that fits only the centre has one."""

    form: Literal["quantile"] = "quantile"
    raw_predictors: tuple[RawPredictor, ...]
    margin: float | None
    # Equally likely ratios of the observed dose to the central one, scaled so that out-of-fold totals are unbiased.
    ratios: StoredArray

    def _predict_raw(self, inputs: FloatArray) -> list[FloatArray]:
        return [raw_predictor(inputs) for raw_predictor in self.raw_predictors]

    def predict(self, inputs: FloatArray) -> DosePrediction:
        """Predict doses from inputs of shape (n_patients, n_inputs)."""
        return self.predict_from_raw(self._predict_raw(inputs))

    def predict_from_raw(self, raw_scores: Sequence[FloatArray]) -> DosePrediction:
        """Predict doses from the output of each of `raw_predictors`."""
        log_low, log_median, log_high = sort_quantiles(raw_scores)
        margin = np.nan if self.margin is None else self.margin
        median, low, high = round_to_units(np.exp(np.array([log_median, log_low - margin, log_high + margin])))
        return DosePrediction(median, low, high, np.exp(log_median) * self.ratios.mean())

    def predict_distribution(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the possible doses and their probabilities, each with one row for each patient."""
        doses = np.exp(sort_quantiles(self._predict_raw(inputs))[1])[:, None] * self.ratios
        return doses, np.full(doses.shape, 1 / len(self.ratios))


DoseModel = Annotated[OrdinalDose | QuantileDose, Field(discriminator="form")]
