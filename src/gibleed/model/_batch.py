"""Evaluation of all a model's raw predictors in one pass, computing their shared preprocessing once.

This is private to `Model.predict_risks`. For each group of predictors with the same preprocessing, it encodes and
imputes the inputs, evaluates each function at the point estimates and, for a range, at every imputation sample.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gibleed.model._kernels.additive import AdditiveEvaluator, AdditiveSampler, AdditiveTerms
from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.functions.equation import EquationFunction
from gibleed.model.missing_values import compute_central_range
from gibleed.model.predictors import RawPredictor
from gibleed.model.preprocessing import BatchPreprocessor, PreprocessedData
from gibleed.utils.typing import FloatArray, IntArray

# Lazy blocks of incomplete patients: their indices, and the ends of their ranges, of shape (n_ranged, n_patients).
_RangeBlocks = Iterator[tuple[IntArray, FloatArray, FloatArray]]


class BatchPrediction(NamedTuple):
    """The raw scores of every predictor of a `BatchPredictor`."""

    # Shape (n_ranged, 3, n_patients): the point estimate, and the minimum and maximum that missing values allow.
    # Without ranges, the second axis has only the point estimate.
    ranges: FloatArray
    # Shape (n_others, n_patients).
    others: FloatArray
    # Returns the features of the predictor with a given index, counting the ranged predictors first.
    get_features: Callable[[int], FloatArray]


class BatchPredictor:
    """Applies raw predictors to the same patients. Only the `ranged` ones get a range for missing values."""

    def __init__(self, ranged: Sequence[RawPredictor], others: Sequence[RawPredictor] = ()) -> None:
        predictors = [*ranged, *others]
        self._predictors = predictors
        self._ranged_count = len(ranged)
        self._constants = np.array(
            [predictor(np.empty((1, 0)))[0] if predictor.is_constant else np.nan for predictor in predictors]
        )
        self._equation_indices = [
            index for index, predictor in enumerate(predictors) if isinstance(predictor.function, EquationFunction)
        ]
        indices_by_key = defaultdict(list)
        for index, predictor in enumerate(predictors):
            if predictor.preprocessor:
                group_type = _AdditiveGroup if isinstance(predictor.function, AdditiveFunction) else _PredictorGroup
                indices_by_key[group_type, predictor.preprocessor.get_batch_key()].append(index)
        self._groups: list[tuple[IntArray, _PredictorGroup]] = []
        for (group_type, _), indices in indices_by_key.items():
            ranged_count = sum(index < len(ranged) for index in indices)
            self._groups.append((np.array(indices), group_type([predictors[index] for index in indices], ranged_count)))

    def __call__(self, inputs: FloatArray, *, with_ranges: bool = True) -> BatchPrediction:
        """Evaluate every predictor. The point estimates do not depend on `with_ranges`."""
        scores = self._constants[:, None].repeat(len(inputs), axis=1)
        for index in self._equation_indices:
            scores[index] = self._predictors[index](inputs)
        ranges = np.full((self._ranged_count, 3 if with_ranges else 1, len(inputs)), np.nan)
        feature_sources: dict[int, tuple[PreprocessedData, int]] = {}
        for predictor_indices, group in self._groups:
            data = PreprocessedData(group.preprocessor, inputs)
            for member_index, predictor_index in enumerate(predictor_indices.tolist()):
                feature_sources[predictor_index] = (data, member_index)
            group_scores, range_blocks = group.evaluate(data)
            scores[predictor_indices] = group_scores.T
            if with_ranges and group.ranged_count:
                member_indices = predictor_indices[: group.ranged_count, None]
                for patient_indices, minimums, maximums in range_blocks:
                    ranges[member_indices, 1, patient_indices] = minimums
                    ranges[member_indices, 2, patient_indices] = maximums
        ranges[:, 0] = scores[: self._ranged_count]
        if with_ranges:
            # A range always contains its point estimate.
            np.fmin(ranges[:, 1], ranges[:, 0], out=ranges[:, 1])
            np.fmax(ranges[:, 2], ranges[:, 0], out=ranges[:, 2])

        def get_features(predictor_index: int) -> FloatArray:
            if predictor_index not in feature_sources:
                return self._predictors[predictor_index].compute_features(inputs)
            data, member_index = feature_sources[predictor_index]
            return data.get_features(member_index)

        return BatchPrediction(ranges, scores[self._ranged_count :], get_features)


class _PredictorGroup:
    """Predictors that are preprocessed together and evaluated one by one. The first `ranged_count` have ranges."""

    def __init__(self, predictors: Sequence[RawPredictor], ranged_count: int) -> None:
        self.preprocessor = BatchPreprocessor([member.preprocessor for member in predictors if member.preprocessor])
        self.functions = [member.function for member in predictors]
        self.ranged_count = ranged_count

    def evaluate(self, data: PreprocessedData) -> tuple[FloatArray, _RangeBlocks]:
        """Return the raw scores, with shape (n_patients, n_predictors), and their ranges."""
        scores = [function(data.get_features(index)) for index, function in enumerate(self.functions)]
        return np.column_stack(scores), self._iter_ranges(data)

    def _iter_ranges(self, data: PreprocessedData) -> _RangeBlocks:
        for patient_indices, patients in data.iter_samples(self.ranged_count):
            totals = [
                function.evaluate_samples(self.preprocessor.select_samples(patients, index))
                for index, function in enumerate(self.functions[: self.ranged_count])
                if not isinstance(function, AdditiveFunction | EquationFunction)
            ]
            yield patient_indices, *compute_central_range(np.stack(totals))


class _AdditiveGroup(_PredictorGroup):
    """Additive functions, which are also evaluated together."""

    @cached_property
    def _terms(self) -> list[AdditiveTerms]:
        return [
            function.to_terms(column_indices)
            for function, column_indices in zip(self.functions, self.preprocessor.member_columns, strict=True)
            if isinstance(function, AdditiveFunction)
        ]

    @cached_property
    def _evaluator(self) -> AdditiveEvaluator:
        return AdditiveEvaluator(self._terms, self.preprocessor.feature_count)

    @cached_property
    def _sampler(self) -> AdditiveSampler:
        return AdditiveSampler(self._terms[: self.ranged_count], self.preprocessor.scales)

    def evaluate(self, data: PreprocessedData) -> tuple[FloatArray, _RangeBlocks]:
        observed_totals, scores = self._evaluator.evaluate(data.observed_features, data.estimates)
        return scores, self._iter_additive_ranges(data, observed_totals)

    def _iter_additive_ranges(self, data: PreprocessedData, observed_totals: FloatArray) -> _RangeBlocks:
        offsets = observed_totals[:, : self.ranged_count].copy()
        # The samples' missing indicators are zero, which changes the observed terms of the patients who have one.
        indicator_columns = slice(self.preprocessor.encoded_count, None)
        if len(indicated_indices := np.flatnonzero(data.observed_features[:, indicator_columns].any(axis=1))):
            features = data.observed_features[indicated_indices]
            features[:, indicator_columns] = 0
            offsets[indicated_indices] = self._evaluator.evaluate(features)[0][:, : self.ranged_count]
        for patient_indices, patients in data.iter_samples(self.ranged_count):
            minimums, maximums = compute_central_range(self._sampler.sum_sampled_terms(patients))
            block_offsets = offsets.take(patient_indices, axis=0).T
            yield patient_indices, minimums + block_offsets, maximums + block_offsets
