"""Fitting a `Preprocessor` (clipping, one-hot encoding, imputation and missing indicators), and applying it.

Preprocessing ignores `TargetData.sample_weights`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from gibleed.methods.core.additive_terms import center_function
from gibleed.methods.core.imputation import ImputerFitter
from gibleed.methods.core.weighted_statistics import interpolate_percentiles, sort_recorded_values
from gibleed.methods.target_data import TargetData
from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.imputation import ConstantImputer
from gibleed.model.inputs import ModelInput
from gibleed.model.predictors import RawPredictor
from gibleed.model.preprocessing import EncodedFeature, FeatureEncoding, Preprocessor
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# With fewer missing or fewer recorded rows than this, the effect of missingness cannot be estimated.
MIN_ROWS_FOR_MISSING_INDICATOR = 10
MIN_INFORMATIVE_MISSINGNESS_Z = 2.5


def fit_encoding(inputs: Sequence[ModelInput], input_values: FloatArray, clip_percentile: float) -> FeatureEncoding:
    """Define the features of the non-constant `inputs`, with numbers clipped at `clip_percentile` from each end."""
    features = []
    limits = []
    for index, model_input in enumerate(inputs):
        sorted_values = sort_recorded_values(input_values[:, index])
        if not len(sorted_values) or sorted_values[0] == sorted_values[-1]:
            continue
        if model_input.kind == "category":
            level_count = len(model_input.levels)
            features += [EncodedFeature(input=index, kind="level", level=level) for level in range(level_count)]
            limits += [(0.0, 1.0)] * level_count
            continue
        features.append(EncodedFeature(input=index, kind=model_input.kind))
        low, high = interpolate_percentiles(sorted_values, [clip_percentile, 100 - clip_percentile]).round(6)
        if model_input.kind == "number" and low < high:
            limits.append((low, high))
        else:
            limits.append((sorted_values[0], sorted_values[-1]))
    low, high = np.array(limits).reshape(-1, 2).T
    return FeatureEncoding(features=tuple(features), low=low, high=high)


class _SharedPreprocessing:
    """The part of preprocessing that depends on the training inputs alone, and so serves all their targets."""

    def __init__(self, target_data: TargetData, clip_percentile: float) -> None:
        self.inputs = target_data.inputs
        self.all_inputs = target_data.all_inputs
        self.encoding = fit_encoding(self.inputs, self.all_inputs, clip_percentile)
        self.imputer_fitter = ImputerFitter(self.encoding(self.all_inputs))

    @cached_property
    def medians(self) -> list[float]:
        """The median of each feature."""
        return np.nanmedian(self.encoding(self.all_inputs), axis=0).tolist()


def _get_shared_preprocessing(target_data: TargetData, clip_percentile: float) -> _SharedPreprocessing:
    shared: _SharedPreprocessing | None = target_data.preprocessing_cache.get(clip_percentile)
    # `dataclasses.replace` keeps the cache even when it replaces the inputs.
    if shared is None or shared.all_inputs is not target_data.all_inputs or shared.inputs is not target_data.inputs:
        shared = _SharedPreprocessing(target_data, clip_percentile)
        target_data.preprocessing_cache[clip_percentile] = shared
    return shared


def fit_preprocessor(
    target_data: TargetData,
    *,
    clip_percentile: float = 1.0,
    impute_median: bool = False,
    informative_missingness_only: bool = False,
) -> Preprocessor:
    """Fit the preprocessing for one target.

    Parameters
    ----------
    target_data : TargetData
        The training data.
    clip_percentile : float
        Numeric inputs are clipped at this percentile from each end.
    impute_median : bool
        Whether an input that has a missing indicator is imputed by its median, instead of by the Gaussian imputer.
    informative_missingness_only : bool
        Whether an input gets a missing indicator only if the target is clearly higher where it is missing. Indicators
        that can only raise a risk would otherwise keep the positive half of their noise, which adds up for a patient
        with many pending results.
    """
    shared = _get_shared_preprocessing(target_data, clip_percentile)
    encoding = shared.encoding
    missing_mask = np.isnan(target_data.all_inputs)[target_data.row_indices]
    missing_counts = missing_mask.sum(axis=0)
    max_missing_count = len(missing_mask) - MIN_ROWS_FOR_MISSING_INDICATOR
    indicator_inputs = tuple(
        index
        for index in np.unique(encoding.input_indices).tolist()
        if MIN_ROWS_FOR_MISSING_INDICATOR <= missing_counts[index] <= max_missing_count
        and not target_data.inputs[index].components
    )
    if informative_missingness_only and indicator_inputs:
        z_scores = _compute_missingness_z_scores(missing_mask[:, indicator_inputs], target_data.observed)
        indicator_inputs = tuple(compress(indicator_inputs, z_scores > MIN_INFORMATIVE_MISSINGNESS_Z))
    fill_values = {
        index: 0.0 if feature.kind == "level" else shared.medians[index]
        for index, feature in enumerate(encoding.features)
        if impute_median and feature.input in indicator_inputs
    }
    return Preprocessor(
        encoding=encoding,
        imputer=shared.imputer_fitter.fit(target_data.monotonic_constraints[encoding.input_indices]),
        missing_indicator_inputs=indicator_inputs,
        imputer_override=ConstantImputer(values=fill_values) if fill_values else None,
    )


def _compute_missingness_z_scores(missing_mask: BoolArray, observed: FloatArray) -> FloatArray:
    """Compute the correlation of each column of `missing_mask` with the target, in standard errors."""
    # The logarithm shortens a dose's long tail, and does not change the correlation of a binary target.
    log_values = np.log1p(observed)
    deviations = log_values - log_values.mean()
    missing_fractions = missing_mask.mean(axis=0)
    variances = missing_fractions * (1 - missing_fractions) * (deviations @ deviations)
    return deviations @ missing_mask / np.sqrt(np.maximum(variances, 1e-12))


@dataclass(frozen=True)
class PreprocessedTarget:
    """A target's training features, with the monotonic constraint and the prior sign of each feature."""

    target_data: TargetData
    preprocessor: Preprocessor
    features: FloatArray
    monotonic_constraints: IntArray
    prior_signs: IntArray

    @cached_property
    def feature_kinds(self) -> list[str]:
        """Each feature's kind: "number", "yesno", "level" or "missing_indicator"."""
        indicator_count = len(self.preprocessor.missing_indicator_inputs)
        return [*self.preprocessor.encoding.kinds.tolist(), *["missing_indicator"] * indicator_count]

    @property
    def numeric_mask(self) -> list[bool]:
        """Whether each feature is a number, as opposed to an indicator."""
        return [kind == "number" for kind in self.feature_kinds]

    def get_input_names(self, pair: tuple[int, int]) -> tuple[str, str]:
        """Return the names of the inputs from which two features are computed."""
        first, second = (self.target_data.inputs[self.preprocessor.input_indices[feature]].name for feature in pair)
        return first, second

    def build_predictor(self, function: AdditiveFunction) -> RawPredictor:
        """Combine the preprocessor with `function`, centered on the training features."""
        return RawPredictor(preprocessor=self.preprocessor, function=center_function(function, self.features))


def preprocess_target(
    target_data: TargetData, preprocessor: Preprocessor, *, missing_indicator_sign: int = 0
) -> PreprocessedTarget:
    """Apply `preprocessor` to a target's rows. `missing_indicator_sign` constrains every missing indicator."""
    input_indices = preprocessor.encoding.input_indices
    indicator_padding = (0, len(preprocessor.missing_indicator_inputs))
    return PreprocessedTarget(
        target_data=target_data,
        preprocessor=preprocessor,
        features=preprocessor(target_data.input_values),
        monotonic_constraints=np.pad(
            target_data.monotonic_constraints[input_indices], indicator_padding, constant_values=missing_indicator_sign
        ),
        prior_signs=np.pad(target_data.prior_signs[input_indices], indicator_padding),
    )
