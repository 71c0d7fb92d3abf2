from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from gibleed.clinical.priors import get_direction, get_prior_curves
from gibleed.clinical.variables import find_variable
from gibleed.cohort.loading import load_cohort
from gibleed.methods.algorithms.clinical import preprocess_clinical
from gibleed.methods.core.gam import compute_prior_mean
from gibleed.methods.core.spline_basis import build_basis
from gibleed.methods.directions import build_prior_effects, resolve_prior_curves
from gibleed.methods.inputs import describe_input
from gibleed.methods.registry import load_method
from gibleed.methods.training_data import TrainingData
from gibleed.model.functions.additive import MainEffect
from gibleed.study.loader import load_study
from gibleed.utils.resources import load_packaged_toml
from support.cohorts import PREDICTORS, make_cohort_frame, write_study
from support.target_data import build_target_data, sample_outcomes

SEVERITY_DATA = load_packaged_toml("clinical/data/severity.toml")
VARIABLE_NAMES = {name for scale in SEVERITY_DATA["scales"].values() for item in scale.values() for name in item}
NAMES_WITH_CURVES = {"haemoglobin", "sbp", "heart_rate", "shock_index", "melaena"}
V_SHAPED_CURVE = MainEffect(feature=0, knots=np.array([-2.0, 0.0, 2.0]), knot_values=np.array([1.5, 0.0, 1.5]))


@pytest.mark.parametrize("bleed", ["upper", "lower", "other"])
@pytest.mark.parametrize("target", SEVERITY_DATA["targets"])
def test_prior_curves_match_dictionary_units_and_directions(target, bleed):
    for name, (knots, log_odds) in get_prior_curves(target, VARIABLE_NAMES, bleed=bleed).items():
        variable = find_variable(name)
        if variable.kind == "number":
            assert variable.limits[0] <= knots[0] and knots[-1] <= variable.limits[1], name
        else:
            assert knots.tolist() == list(range(len(variable.levels) or 2)), name
        assert (np.diff(knots) > 0).all(), name
        if variable.plausible_median:
            assert knots[0] < variable.plausible_median[1] and variable.plausible_median[0] < knots[-1], name
        if (direction := get_direction(name, target, bleed=bleed)).sign:
            assert direction.sign * (log_odds[-1] - log_odds[0]) > 0, name


def test_prior_curves_of_history_apply_only_in_gi_bleeding():
    names = ["cirrhosis", "age", "diarrhoea"]
    assert set(get_prior_curves("rebleeding", names, bleed="lower")) == set(names)
    assert set(get_prior_curves("rebleeding", names, bleed="upper")) == {"cirrhosis", "age"}
    assert not get_prior_curves("rebleeding", names, bleed="other")


def test_prior_effects_follow_level_names_and_require_dictionary_kind():
    curves = get_prior_curves("rebleeding", ["forrest", "sex", "age"], bleed="upper")
    codes = np.array([0.0, 1.0])
    inputs = [
        describe_input("forrest", "category", codes, ("III", "Ia")),
        describe_input("sex", "category", codes, ("0", "1")),
        describe_input("age", "yesno", codes),
    ]

    effects = build_prior_effects(inputs, curves)

    assert list(effects) == [0]
    assert effects[0](1) - effects[0](0) == pytest.approx(4.5 * 0.35)


def test_duplicate_measurements_together_keep_prior_effect_of_one():
    rng = np.random.default_rng(0)
    haemoglobin = rng.uniform(60, 150, 300)
    observed = sample_outcomes(rng, np.zeros(300))
    columns = {"haemoglobin": haemoglobin, "haematocrit": 0.3 * haemoglobin, "rbc_count": haemoglobin / 30}

    def compute_prior_log_odds(names):
        curves = get_prior_curves("transfusion", names)
        target_data = build_target_data(np.column_stack([columns[name] for name in names]), observed)
        effects = {
            index: MainEffect(feature=index, knots=curves[name][0], knot_values=curves[name][1])
            for index, name in enumerate(names)
        }
        data = preprocess_clinical(replace(target_data, prior_curves=effects))
        basis = build_basis(data)
        return basis.build_design(data.features) @ compute_prior_mean(basis)

    np.testing.assert_allclose(
        compute_prior_log_odds(list(columns)), compute_prior_log_odds(["haemoglobin"]), atol=0.05
    )


def compute_risk_error(seed, row_count, true_effect, prior_curves):
    """Fit `clinical` where x0 has `true_effect`, and return its mean absolute error on new rows."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 6))
    test_values = rng.normal(size=(2000, 6))
    target_data = build_target_data(values, sample_outcomes(rng, true_effect(values[:, 0]) - 1))
    risk_model = load_method("clinical").fit_risk(replace(target_data, prior_curves=prior_curves)).risk_model
    return np.abs(risk_model(test_values) - expit(true_effect(test_values[:, 0]) - 1)).mean()


def test_correct_prior_curve_lowers_error_in_small_cohort():
    errors_with_curve = [compute_risk_error(seed, 200, V_SHAPED_CURVE, {0: V_SHAPED_CURVE}) for seed in range(5)]
    errors_without_curve = [compute_risk_error(seed, 200, V_SHAPED_CURVE, {}) for seed in range(5)]
    assert np.mean(errors_with_curve) < 0.8 * np.mean(errors_without_curve)


@pytest.mark.parametrize("true_effect", [lambda x: -V_SHAPED_CURVE(x), np.zeros_like], ids=["opposite", "no effect"])
def test_wrong_prior_curve_is_overruled_in_large_cohort(true_effect):
    error_without_curve = compute_risk_error(0, 3000, true_effect, {})
    assert compute_risk_error(0, 3000, true_effect, {0: V_SHAPED_CURVE}) < error_without_curve + 0.01


@pytest.mark.parametrize(
    ("true_effect", "expected_count"), [(V_SHAPED_CURVE, 3), (lambda x: 0.6 + 0.3 * x, 0)], ids=["correct", "unrelated"]
)
def test_prior_curves_are_dropped_only_if_outcomes_contradict_them(true_effect, expected_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 3))
    target_data = build_target_data(values, sample_outcomes(rng, true_effect(values).sum(axis=1) - 2))
    curves = {index: V_SHAPED_CURVE.model_copy(update={"feature": index}) for index in range(3)}

    risk_fit = load_method("clinical").fit_risk(replace(target_data, prior_curves=curves))

    assert risk_fit.hyperparameters["prior_curves"] == expected_count


def test_free_direction_removes_prior_curve(tmp_path):
    def get_inputs_with_curves(predictors):
        loaded = load_cohort(load_study(write_study(tmp_path, make_cohort_frame(), predictors=predictors)))
        target_data = TrainingData(loaded.study, loaded.cohort).build_outcome_target("transfusion")
        return {target_data.inputs[index].name for index in target_data.prior_curves}

    assert get_inputs_with_curves(PREDICTORS) == NAMES_WITH_CURVES | {"urea"}
    assert "urea" not in get_inputs_with_curves(PREDICTORS | {"urea": PREDICTORS["urea"] | {"direction": "free"}})


def test_free_direction_for_component_removes_prior_curve_of_composite(tmp_path):
    predictors = PREDICTORS | {"urea": PREDICTORS["urea"] | {"direction": {"given_blood": "free"}}}
    outcomes = {
        "given_blood": {"column": "Transfused"},
        "rebleeding": {"column": "Rebleed"},
        "composite": {"any_of": ["given_blood", "rebleeding"]},
    }
    doses = {"red_cells": {"column": "RBC", "unit": "UK unit", "when": "given_blood"}}
    study = load_study(
        write_study(tmp_path, make_cohort_frame(), predictors=predictors, outcomes=outcomes, doses=doses)
    )

    for target in ("given_blood", "red_cells", "composite"):
        assert set(resolve_prior_curves(study, target)) == NAMES_WITH_CURVES, target
    assert "urea" in resolve_prior_curves(study, "rebleeding")
