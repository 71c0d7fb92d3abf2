"""From a model's inputs to a fitted function's features: clipping, one-hot encoding, imputation, missing indicators."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from gibleed.model._kernels.piecewise_linear import Curve
from gibleed.model.base import Record, StoredArray
from gibleed.model.imputation import GaussianImputer, ImputerOverride
from gibleed.model.missing_values import (
    IMPUTATION_COUNT,
    CellValues,
    ImputationSamples,
    MissingCells,
    SampledPatients,
    ScoreSamples,
    get_uniform_samples,
    slice_cells,
)
from gibleed.utils.arrays import iter_by_rank, iter_runs
from gibleed.utils.typing import BoolArray, FloatArray, IntArray, StrArray

_IDENTITY_SCALE = (np.array([0.0, 1.0]), np.array([0.0, 1.0]))
_MIN_LEVEL_PROBABILITY = 1e-6
# The number of samples in a block, over all its cells and functions.
SAMPLE_BLOCK_SIZE = 300_000


class EncodedFeature(Record):
    """The source of one feature: the index of a model input and, for a category, of one of its levels."""

    input: int
    kind: Literal["number", "yesno", "level"]
    level: int = 0


class FeatureEncoding(Record):
    """Maps inputs to features that are clipped to [`low`, `high`]. A missing value stays NaN."""

    features: tuple[EncodedFeature, ...]
    low: StoredArray
    high: StoredArray

    @cached_property
    def input_indices(self) -> IntArray:
        """The input of each feature."""
        return np.array([feature.input for feature in self.features], dtype=np.int64)

    @cached_property
    def kinds(self) -> StrArray:
        """The kind of each feature."""
        return np.array([feature.kind for feature in self.features])

    @cached_property
    def numeric_mask(self) -> BoolArray:
        """True for the features that are numbers, and false for indicators."""
        return np.array([feature.kind == "number" for feature in self.features])

    @cached_property
    def _level_features(self) -> tuple[IntArray, FloatArray]:
        feature_indices = np.flatnonzero(self.kinds == "level")
        return feature_indices, np.array([self.features[index].level for index in feature_indices], dtype=float)

    def __call__(self, inputs: FloatArray) -> FloatArray:
        values = inputs.take(self.input_indices, axis=1)
        feature_indices, levels = self._level_features
        if len(feature_indices):
            # Arithmetic in place of a comparison, so that NaN propagates.
            values[:, feature_indices] = 1 - np.minimum(np.abs(values[:, feature_indices] - levels), 1)
        return np.minimum(np.maximum(values, self.low, out=values), self.high, out=values)

    def sample_indicators(
        self, row_indices: IntArray, column_indices: IntArray, probabilities: FloatArray
    ) -> BoolArray:
        """Sample missing yes/no and level features. Each sample selects exactly one level of a category.

        `probabilities` has shape (n_cells, n_functions), and the result (n_cells, n_functions, n_samples).
        """
        # The cells of one patient's category share a key.
        keys = row_indices * (self.input_indices.max() + 1) + self.input_indices[column_indices]
        first_indices = keys.searchsorted(keys)
        probabilities = np.maximum(probabilities, _MIN_LEVEL_PROBABILITY)
        cumulative = np.zeros(probabilities.shape)
        totals = np.zeros(probabilities.shape)
        for cell_indices in iter_by_rank(keys):
            cumulative[cell_indices] = totals[first_indices[cell_indices]]
            totals[first_indices[cell_indices]] += probabilities[cell_indices]
        totals = np.where(self.kinds[column_indices, None] == "level", totals[first_indices], 1)
        uniform_samples = get_uniform_samples(len(self.features))[column_indices[first_indices], None]
        offsets = uniform_samples * totals[:, :, None] - cumulative[:, :, None]
        return (offsets >= 0) & (offsets < probabilities[:, :, None])


class Preprocessor(Record):
    """The fitted preprocessing of one function. Calling it maps inputs to features with no missing value."""

    encoding: FeatureEncoding
    imputer: GaussianImputer
    # Inputs that each add a missing indicator, after the encoding's features.
    missing_indicator_inputs: tuple[int, ...] = ()
    imputer_override: ImputerOverride | None = None

    @cached_property
    def input_indices(self) -> IntArray:
        """The input of each feature, including the missing indicators."""
        return np.array([*self.encoding.input_indices, *self.missing_indicator_inputs], dtype=np.int64)

    @cached_property
    def _batch(self) -> "BatchPreprocessor":
        return BatchPreprocessor([self])

    def get_batch_key(self) -> Hashable:
        """Return a key that is equal for preprocessors that can be batched, as those of one model usually can."""
        arrays = [self.encoding.low, self.encoding.high, self.imputer.precision]
        arrays += [array for scale in self.imputer.scales for array in (scale.knots, scale.knot_values)]
        sources = tuple((feature.input, feature.kind, feature.level) for feature in self.encoding.features)
        return sources, tuple(array.tobytes() for array in arrays)

    def __call__(self, inputs: FloatArray) -> FloatArray:
        return PreprocessedData(self._batch, inputs).get_features(0)

    def sample_imputations(self, inputs: FloatArray) -> ImputationSamples:
        """Return the imputation samples of one patient, who must have a missing value."""
        ((_, patients),) = PreprocessedData(self._batch, inputs).iter_samples(1)
        return self._batch.select_samples(patients, 0)


class BatchPreprocessor:
    """Preprocessors with equal `get_batch_key`, which share the encoding, the missing cells and the samples.

    The batch's features are those of the encoding, followed by the missing indicators of all `members`.
    """

    def __init__(self, members: Sequence[Preprocessor]) -> None:
        self.encoding = members[0].encoding
        self.imputer = members[0].imputer
        self.imputer_overrides = {
            index: member.imputer_override for index, member in enumerate(members) if member.imputer_override
        }
        self.missing_indicator_inputs = list(
            dict.fromkeys(index for member in members for index in member.missing_indicator_inputs)
        )
        self.encoded_count = len(self.encoding.features)
        self.feature_count = self.encoded_count + len(self.missing_indicator_inputs)
        # For each member, the batch's column of each of its features.
        self.member_columns = [self._find_columns(member) for member in members]
        precisions = [member.imputer.constrained_precision for member in members]
        keys = [precision.tobytes() for precision in precisions]
        distinct_keys = list(dict.fromkeys(keys))
        self.precision_indices = np.array([distinct_keys.index(key) for key in keys])
        self.distinct_precisions = np.array([precisions[keys.index(key)] for key in distinct_keys])

    def _find_columns(self, member: Preprocessor) -> IntArray:
        indicator_ranks = map(self.missing_indicator_inputs.index, member.missing_indicator_inputs)
        return np.array([*range(self.encoded_count), *(self.encoded_count + rank for rank in indicator_ranks)])

    @property
    def scales(self) -> list[Curve]:
        """The map from each feature's value to the scale of its samples: a number's normal score, or 0 and 1."""
        encoded_scales = [
            (scale.knots, scale.knot_values) if is_number else _IDENTITY_SCALE
            for scale, is_number in zip(self.imputer.scales, self.encoding.numeric_mask, strict=True)
        ]
        return encoded_scales + [_IDENTITY_SCALE] * len(self.missing_indicator_inputs)

    def select_samples(self, patients: SampledPatients, member_index: int) -> ImputationSamples:
        """Return one member's part of `PreprocessedData.iter_samples`, as values of that member's features."""
        samples = patients.samples
        scores = samples.centers[member_index, :, None] + samples.deviations
        values = self.imputer.to_value(scores, patients.column_indices[:, None])
        values[samples.indicator_indices] = samples.indicator_values[member_index]
        features = patients.features.take(self.member_columns[member_index], axis=1)
        return ImputationSamples(features, patients.row_indices, patients.column_indices, values)


class PreprocessedData:
    """Patients' inputs, encoded and imputed for every member of a `BatchPreprocessor`.

    Attributes
    ----------
    observed_features : ndarray of shape (n_patients, batch.feature_count)
        The batch's features, with NaN for missing.
    estimates : CellValues or None
        Each member's point estimates for the missing cells of `observed_features`; None if there is none.
    """

    def __init__(self, batch: BatchPreprocessor, inputs: FloatArray) -> None:
        self._batch = batch
        encoded = batch.encoding(inputs)
        missing_mask = np.isnan(encoded)
        self.observed_features = encoded
        if batch.missing_indicator_inputs:
            self.observed_features = np.hstack([encoded, np.isnan(inputs[:, batch.missing_indicator_inputs])])
        self._cells = cells = MissingCells(missing_mask) if missing_mask.any() else None
        self.estimates: CellValues | None = None
        if cells:
            scores = batch.imputer.estimate_scores(
                encoded.take(cells.patient_indices, axis=0), cells, batch.distinct_precisions
            )
            values = batch.imputer.to_value(scores, cells.column_indices[:, None])
            # These two have shape (n_cells, n_members).
            self._scores = scores.take(batch.precision_indices, axis=1)
            self._gaussian_estimates = values.take(batch.precision_indices, axis=1)
            imputed_values = self._apply_overrides(cells) if batch.imputer_overrides else self._gaussian_estimates
            self.estimates = CellValues(cells.patient_indices[cells.row_indices], cells.column_indices, imputed_values)

    def _apply_overrides(self, cells: MissingCells) -> FloatArray:
        imputed_values = self._gaussian_estimates.copy()
        for member_index, imputer in self._batch.imputer_overrides.items():
            features = self.observed_features[cells.patient_indices, : self._batch.encoded_count]
            missing_mask = np.isnan(features)
            features[missing_mask] = imputed_values[:, member_index]
            imputer.impute(features, missing_mask)
            imputed_values[:, member_index] = features[missing_mask]
        return imputed_values

    def get_features(self, member_index: int) -> FloatArray:
        """Return one member's features, with its point estimates in the missing cells."""
        features = self.observed_features.take(self._batch.member_columns[member_index], axis=1)
        if self.estimates is not None:
            row_indices, column_indices, values = self.estimates
            features[row_indices, column_indices] = values[:, member_index]
        return features

    def iter_samples(self, member_count: int) -> Iterator[tuple[IntArray, SampledPatients]]:
        """Yield blocks of incomplete patients: their indices, and samples for the first `member_count` members.

        A sample represents the patient once every value is known, so its missing indicators are zero.
        """
        cells = self._cells
        if not cells:
            return
        encoding = self._batch.encoding
        deviations, deviation_indices = self._batch.imputer.sample_deviations(cells)
        max_deviations = np.abs(deviations).max(axis=1)
        features = self.observed_features.take(cells.patient_indices, axis=0)
        features[:, self._batch.encoded_count :] = 0
        # Consecutive rows belong to one block if they end in the same multiple of the block size.
        block_indices = cells.missing_counts.cumsum() * (member_count * IMPUTATION_COUNT) // SAMPLE_BLOCK_SIZE
        for block in iter_runs(block_indices):
            cell_slice, row_indices = slice_cells(cells.row_indices, block)
            column_indices = cells.column_indices[cell_slice]
            indicator_indices = (~encoding.numeric_mask[column_indices]).nonzero()[0]
            indicator_values = np.empty((0, member_count, IMPUTATION_COUNT), dtype=bool)
            if len(indicator_indices):
                probabilities = self._gaussian_estimates[cell_slice][indicator_indices, :member_count]
                indicator_values = encoding.sample_indicators(
                    row_indices[indicator_indices], column_indices[indicator_indices], probabilities
                )
            samples = ScoreSamples(
                self._scores[cell_slice, :member_count].T,
                deviations.take(deviation_indices[cell_slice], axis=0),
                max_deviations[deviation_indices[cell_slice]],
                indicator_indices,
                indicator_values.swapaxes(0, 1),
            )
            yield cells.patient_indices[block], SampledPatients(features[block], row_indices, column_indices, samples)
