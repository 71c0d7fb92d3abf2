"""The batch predictor on random additive models, against the reference predictor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gibleed.model import preprocessing
from gibleed.model._batch import BatchPredictor
from gibleed.model.functions.additive import AdditiveFunction, MainEffect, PairwiseEffect
from gibleed.model.imputation import ConstantImputer, GaussianImputer
from gibleed.model.missing_values import IMPUTATION_COUNT, compute_central_range
from gibleed.model.predictors import RawPredictor
from gibleed.model.preprocessing import EncodedFeature, FeatureEncoding, Preprocessor
from gibleed.utils import arrays
from support.reference_predictor import predict_raw_range

NUMERIC_COUNT = 3
FEATURES = (
    *(EncodedFeature(input=index, kind="number") for index in range(NUMERIC_COUNT)),
    EncodedFeature(input=3, kind="yesno"),
    *(EncodedFeature(input=4, kind="level", level=level) for level in range(3)),
)
FEATURE_COUNT = len(FEATURES)
INDICATOR_COUNT = FEATURE_COUNT - NUMERIC_COUNT
RANGED_COUNT = 4
# Inputs and knots are both sampled from these, so that many values lie on a step, or one float above it.
POINTS = np.array([0, 1e-35, 0.5, 1, 2, np.nextafter(2, 3), 3, 3 + 4e-15, 5, 9])


def sample_knots(rng, feature):
    if feature >= NUMERIC_COUNT:
        return np.array([0.0, 1.0])
    breakpoints = rng.choice(POINTS[[0, 2, 3, 4, 6, 8, 9]], 3, replace=False)
    steps = rng.choice(POINTS[1:-1], 3)
    return np.unique([*breakpoints, *steps, *np.nextafter(steps, np.inf)])


def sample_knot_values(rng, *axes):
    """Sample a function that is continuous except for a jump wherever two knots are adjacent floats."""
    positions = [knots / 5 + np.r_[0, np.cumsum(knots[1:] == np.nextafter(knots[:-1], np.inf))] for knots in axes]
    return np.sin(rng.normal() * sum(np.ix_(*positions)) + rng.normal())


def sample_additive_function(rng, feature_count):
    main_effects = []
    for feature in np.flatnonzero(rng.random(feature_count) < 0.8).tolist():
        knots = sample_knots(rng, feature)
        main_effects.append(MainEffect(feature=feature, knots=knots, knot_values=sample_knot_values(rng, knots)))
    pairwise_effects = []
    for _ in range(rng.choice([0, 6])):
        pair = rng.choice(feature_count, 2, replace=False).tolist()
        knots = [sample_knots(rng, feature) for feature in pair]
        pairwise_effects.append(PairwiseEffect(features=pair, knots=knots, knot_values=sample_knot_values(rng, *knots)))
    return AdditiveFunction(intercept=rng.normal(), main_effects=main_effects, pairwise_effects=pairwise_effects)


def sample_precision(rng):
    return np.linalg.inv(np.corrcoef(rng.normal(size=(FEATURE_COUNT, 20))))


def sample_raw_predictors(rng):
    """Sample predictors with different imputation and indicators. One has another encoding, and one is constant."""
    numeric_scale = ([0, 1, 4, 9], [-1.5, -0.5, 0.4, 1.4])
    indicator_scale = ([0, 1], [-0.7, 1.2])
    scales = [
        MainEffect(feature=index, knots=knots, knot_values=scores)
        for index, (knots, scores) in enumerate([numeric_scale] * NUMERIC_COUNT + [indicator_scale] * INDICATOR_COUNT)
    ]
    precision = sample_precision(rng)
    predictors = [RawPredictor(function=AdditiveFunction(intercept=0.3))]
    for maximum in (9, 9, 9, 9, 5):
        indicator_inputs = rng.permutation(5)[: rng.choice([0, 0, 2])].tolist()
        preprocessor = Preprocessor(
            encoding=FeatureEncoding(
                features=FEATURES, low=[0] * FEATURE_COUNT, high=[maximum] * NUMERIC_COUNT + [1] * INDICATOR_COUNT
            ),
            imputer=GaussianImputer(
                scales=scales,
                constrained_precision=precision if rng.random() < 0.5 else sample_precision(rng),
                precision=precision,
            ),
            missing_indicator_inputs=indicator_inputs,
            imputer_override=ConstantImputer(values={0: 2.0}) if rng.random() < 0.3 else None,
        )
        function = sample_additive_function(rng, FEATURE_COUNT + len(indicator_inputs))
        predictors.append(RawPredictor(preprocessor=preprocessor, function=function))
    return [predictors[index] for index in rng.permutation(len(predictors))]


def sample_inputs(rng, row_count=12):
    numbers = rng.choice([-1, *POINTS, 20], (row_count, NUMERIC_COUNT))
    inputs = np.c_[numbers, rng.integers(0, [2, 3], (row_count, 2))]
    inputs[rng.random(inputs.shape) < 0.3] = np.nan
    return inputs


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_batch_predictor_matches_reference_predictor(seed):
    rng = np.random.default_rng(seed)
    predictors = sample_raw_predictors(rng)
    inputs = sample_inputs(rng)
    documents = [predictor.model_dump(mode="json") for predictor in predictors]
    expected = np.array([[predict_raw_range(document, row) for row in inputs.tolist()] for document in documents])
    expected = expected.transpose(0, 2, 1)

    prediction = BatchPredictor(predictors[:RANGED_COUNT], predictors[RANGED_COUNT:])(inputs)
    point_prediction = BatchPredictor(predictors[:RANGED_COUNT], predictors[RANGED_COUNT:])(inputs, with_ranges=False)

    assert (point_prediction.ranges == prediction.ranges[:, :1]).all()
    assert prediction.ranges == pytest.approx(expected[:RANGED_COUNT], abs=1e-10)
    assert prediction.others == pytest.approx(expected[RANGED_COUNT:, 0], abs=1e-10)
    for index, predictor in enumerate(predictors):
        assert predictor(inputs) == pytest.approx(expected[index, 0], abs=1e-10)
        assert (prediction.get_features(index) == predictor.compute_features(inputs)).all()
        baseline, contributions = predictor.function.compute_contributions(prediction.get_features(index))
        assert baseline + contributions.sum(axis=1) == pytest.approx(expected[index, 0], abs=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_batch_predictor_is_exactly_independent_of_batch_and_block_size(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    predictors = sample_raw_predictors(rng)
    inputs = sample_inputs(rng, 40)
    batch_predictor = BatchPredictor(predictors[:RANGED_COUNT], predictors[RANGED_COUNT:])

    expected = batch_predictor(inputs)
    row_predictions = [batch_predictor(row[None]) for row in inputs]
    monkeypatch.setattr(arrays, "DEFAULT_BLOCK_SIZE", 300)
    monkeypatch.setattr(preprocessing, "SAMPLE_BLOCK_SIZE", 2000)
    blocked_prediction = batch_predictor(inputs)

    for field in ("ranges", "others"):
        row_values = np.concatenate([getattr(prediction, field) for prediction in row_predictions], axis=-1)
        assert (row_values == getattr(expected, field)).all()
        assert (getattr(blocked_prediction, field) == getattr(expected, field)).all()


def test_batch_predictor_matches_reference_for_patients_who_share_patterns():
    """Such patients share an inverted matrix. Wide deviations put many samples beyond the tabulated scores."""
    rng = np.random.default_rng(7)
    predictors = []
    for predictor in sample_raw_predictors(rng):
        if preprocessor := predictor.preprocessor:
            imputer = preprocessor.imputer.model_copy(update={"precision": preprocessor.imputer.precision / 9})
            preprocessor = preprocessor.model_copy(update={"imputer": imputer})
        predictors.append(predictor.model_copy(update={"preprocessor": preprocessor}))
    inputs = np.c_[rng.uniform(0, 9, (16, NUMERIC_COUNT)), rng.integers(0, [2, 3], (16, 2))]
    inputs[:8, [0, 2]] = np.nan
    inputs[4:, [1, 4]] = np.nan
    documents = [predictor.model_dump(mode="json") for predictor in predictors]
    expected = np.array([[predict_raw_range(document, row) for row in inputs.tolist()] for document in documents])

    assert BatchPredictor(predictors)(inputs).ranges == pytest.approx(expected.transpose(0, 2, 1), abs=1e-10)


def test_compute_central_range_returns_second_value_from_each_end_with_ties():
    rng = np.random.default_rng(0)
    totals = rng.integers(0, [[[1]], [[2]], [[40]], [[10**6]]], (4, 50, IMPUTATION_COUNT)).astype(float)
    totals[0, 0, 7] = 1
    totals[0, 1, 7] = -1

    assert (compute_central_range(totals.copy()) == np.sort(totals)[..., [1, -2]].transpose(2, 0, 1)).all()
