"""Copying and serialising the records of a model file."""

import pickle

import numpy as np
import pytest

from gibleed.model.functions.additive import AdditiveFunction, MainEffect

EFFECT = MainEffect(feature=0, knots=[0, 1], knot_values=[0, 1])


def test_model_copy_drops_cached_properties():
    function = AdditiveFunction(intercept=1.0, main_effects=[EFFECT])

    assert function(np.ones((1, 1))) == 2
    assert function.model_copy(update={"intercept": 5.0})(np.ones((1, 1))) == 6
    assert function(np.ones((1, 1))) == 2


@pytest.mark.parametrize("key", ["knot_values", "heights"])
def test_model_copy_accepts_field_name_or_stored_key(key):
    assert EFFECT.model_copy(update={key: np.array([0.0, 4.0])})(0.5) == 2


def test_model_copy_rejects_unknown_field():
    with pytest.raises(ValueError, match="knot_value'"):
        EFFECT.model_copy(update={"knot_value": np.zeros(2)})


def test_model_dump_uses_stored_keys():
    assert EFFECT.model_dump(mode="json") == {"feature": 0, "knots": [0, 1], "heights": [0, 1]}


def test_pickle_keeps_fields_and_drops_cached_properties():
    function = AdditiveFunction(intercept=1.0, main_effects=[EFFECT])
    unused_size = len(pickle.dumps(function))
    function(np.ones((1, 1)))

    restored = pickle.loads(pickle.dumps(function))

    assert len(pickle.dumps(function)) == unused_size
    assert restored.model_dump_json() == function.model_dump_json()
    assert restored.model_fields_set == {"intercept", "main_effects"}
    assert restored(np.full((1, 1), 0.25)) == 1.25
