"""The common interaction that the second round estimates."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

import gibleed
from gibleed.pooling.nonadditivity import add_nonadditivity
from gibleed.pooling.summary import NonadditivityScore
from support.cohorts import make_cohort_frame
from support.hospitals import summarize_frame


def pool_twice(frames, predictors):
    """Return the first round's model, and the second round's summaries."""
    model = gibleed.pool([summarize_frame(frame, predictors=predictors) for frame in frames]).model
    return model, [summarize_frame(frame, predictors=predictors, model=model) for frame in frames]


@pytest.mark.parametrize("coefficient", [-0.25, 0, 0.25])
def test_second_round_recovers_interaction(coefficient):
    generator = np.random.default_rng(0)
    frames = []
    for _ in range(2):
        first, second = generator.uniform(-2, 2, (2, 4000))
        events = generator.random(4000) < expit(first + second + coefficient * first * second - 0.5)
        frames.append(pl.DataFrame({"first": first, "second": second, "Transfused": events.astype(int)}))
    corners = pl.DataFrame({"first": [1.0, 1, -1, -1], "second": [1.0, -1, 1, -1]})
    first_model, results = pool_twice(frames, {name: {"column": name, "type": "number"} for name in corners.columns})

    contrasts = [
        logit(model.predict(corners)["transfusion_risk"].to_numpy()) @ [1, -1, -1, 1] / 4
        for model in (first_model, gibleed.pool(results).model)
    ]

    assert contrasts == pytest.approx([0, coefficient], abs=0.08)


@pytest.mark.parametrize("score", [-1e6, 1e6])
def test_extreme_score_reverses_no_effect(pooled_run, score):
    model = pooled_run.model
    predictor = model.outcomes["transfusion"].risk_model.raw_predictor
    generator = np.random.default_rng(0)
    inputs = np.column_stack(
        [
            generator.choice(item.quantiles, 2000) if item.quantiles else generator.integers(0, 2, 2000)
            for item in model.inputs
        ]
    ).astype(float)
    features = predictor.preprocessor(inputs)

    function = add_nonadditivity(predictor, inputs, 0.3, [NonadditivityScore(score=score, information=1)]).function

    assert function.pairwise_effects
    for index, shift in product(np.flatnonzero(predictor.preprocessor.encoding.numeric_mask), (1, 7)):
        changed = features.copy()
        changed[:, index] = np.roll(features[:, index], shift)
        additive_changes = predictor.function(changed) - predictor.function(features)
        assert ((function(changed) - function(features)) * np.sign(additive_changes)).min() > -1e-9


def test_score_is_withheld_if_it_could_give_a_cell_of_two_flags():
    frames = [make_cohort_frame(200, seed).with_columns(a=pl.col("Hb") < 9, b=pl.col("SBP") < 110) for seed in (1, 2)]

    _, results = pool_twice(frames, {name: {"column": name, "type": "yesno"} for name in "ab"})

    assert [result.summary.outcomes["transfusion"].nonadditivity for result in results] == [None, None]
