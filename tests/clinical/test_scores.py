"""The scores against the published tables, written out here as plain arithmetic."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gibleed.clinical.patients import Patients
from gibleed.clinical.scores.compute import build_score_columns, compute_score, compute_scores
from gibleed.clinical.scores.definitions import get_score, list_scores
from gibleed.clinical.scores.guidelines import evaluate_low_risk_rule, list_low_risk_rules
from gibleed.clinical.variables import find_unit, get_variable


def find_band(value, *thresholds):
    """Count the thresholds that `value` reaches."""
    return sum(value >= threshold for threshold in thresholds)


def compute_reference_scores(p):
    hb = p["haemoglobin"]
    sbp = p["sbp"]
    pulse = p["heart_rate"]
    urea = p["urea"]
    creatinine_mg_dl = p["creatinine"] / 88.4
    meld_creatinine = 4 if p["meld_dialysis"] else min(4, max(1, creatinine_mg_dl))
    age = math.floor(p["age"])
    confused = p["altered_mental_status"] or p["gcs"] < 14
    bleeding = p["ongoing_bleeding"]
    not_tender = 1 - p["abdominal_tenderness"]
    anaemia = [6, 3, 1, 0][find_band(hb, 100, 120, 130)] if p["sex"] else [6, 1, 0][find_band(hb, 100, 120)]
    modified = (
        [0, 2, 3, 4, 6][find_band(urea, 6.5, 8, 10, 25)] + anaemia + 3 - find_band(sbp, 90, 100, 110) + (pulse >= 100)
    )
    rockall = find_band(age, 60, 80) + (2 if sbp < 100 else pulse >= 100) + [0, 2, 3][p["rockall_comorbidity"]]
    aims = (p["albumin"] < 30) + (p["inr"] > 1.5) + confused + (sbp <= 90)
    strate = (pulse >= 100) + (sbp <= 115) + p["syncope"] + not_tender + bleeding + p["aspirin"]
    return {
        "gbs": modified + p["melaena"] + 2 * (p["syncope"] + p["liver_disease"] + p["heart_failure"]),
        "gbs_modified": modified,
        "rockall_pre": rockall,
        "rockall_full": rockall + p["rockall_diagnosis"] + 2 * p["stigmata"],
        "aims65": aims + (age > 65),
        "aims65_age_65_or_over": aims + (age >= 65),
        "abc": find_band(age, 60, 75) + (urea > 10) + 2 * (p["albumin"] < 30) + (p["creatinine"] >= 100)
        + (p["creatinine"] > 150) + 2 * confused + 2 * p["cirrhosis"] + 4 * p["metastatic_cancer"]
        + [0, 0, 1, 3, 3][p["asa_class"] - 1],
        "canuka": find_band(age, 50, 65) + p["melaena"] + p["haematemesis"] + p["syncope"] + 2 * p["liver_disease"]
        + 2 * p["cancer"] + find_band(pulse, 100, 125) + 3 - find_band(sbp, 80, 100, 120)
        + find_band(-hb, -120, -100, -80) + find_band(urea, 5, 10, 15),
        "map_ash": (p["gcs"] < 15 or confused) + (p["asa_class"] > 2) + (pulse > 100)
        + 2 * ((p["albumin"] < 25) + (sbp < 90) + (hb < 100)),
        "harbinger": 1 - p["ppi"] + (pulse >= sbp) + (round(urea * 2.8 / creatinine_mg_dl, 3) >= 30),
        "child_pugh": 5 + (p["bilirubin"] >= 34) + (p["bilirubin"] > 51.3) + (p["albumin"] <= 35) + (p["albumin"] < 28)
        + (p["inr"] >= 1.7) + (p["inr"] > 2.3) + p["child_pugh_ascites"] + p["child_pugh_encephalopathy"],
        "meld": min(40, round(10 * (0.643 + 0.957 * math.log(meld_creatinine)
        + 0.378 * math.log(max(1, p["bilirubin"] / 17.1)) + 1.12 * math.log(max(1, p["inr"]))))),
        "oakland": find_band(age, 40, 70) + p["sex"] + p["previous_lgib_admission"] + p["dre_blood"]
        + find_band(pulse, 70, 90, 110) + [5, 4, 3, 2, 0][find_band(sbp, 90, 120, 130, 160)]
        + [22, 17, 13, 8, 4, 0][find_band(hb, 70, 90, 110, 130, 160)],
        "strate": strate + (p["charlson"] > 2),
        "strate_comorbidity_count": strate + (p["comorbidity_count"] > 2),
        "bleed": int(bleeding or sbp < 100 or p["pt"] > 14.4 or confused or p["syncope"] or p["unstable_comorbidity"]),
        "noblads": p["nsaid"] + 1 - p["diarrhoea"] + not_tender + (sbp <= 100) + p["other_antiplatelet"]
        + (p["albumin"] < 30) + (p["charlson"] >= 2) + p["syncope"],
        "sha2pe": (sbp < 100) + (hb <= 120) + (hb < 105) + p["antiplatelet"] + p["anticoagulant"] + (pulse > 100)
        + bleeding,
        "shock_index": np.round(pulse / sbp, 6),
    }  # fmt: skip


THRESHOLDS = {
    "haemoglobin": [70, 80, 90, 100, 105, 110, 120, 130, 160],
    "sbp": [80, 90, 100, 110, 115, 120, 130, 160],
    "heart_rate": [70, 90, 100, 110, 125],
    "urea": [5, 6.5, 8, 10, 15, 25],
    "age": [40, 50, 60, 65, 66, 70, 75, 80],
    "albumin": [25, 28, 30, 35],
    "inr": [1, 1.5, 1.7, 2.3, 9],
    "creatinine": [88.4, 100, 150, 353.6],
    "bilirubin": [17.1, 34, 51.3, 600],
    "pt": [14.4],
}
BINARY_VARIABLES = """
sex melaena haematemesis syncope liver_disease heart_failure altered_mental_status ongoing_bleeding stigmata
abdominal_tenderness aspirin cirrhosis metastatic_cancer cancer previous_lgib_admission dre_blood unstable_comorbidity
nsaid diarrhoea other_antiplatelet antiplatelet anticoagulant ppi meld_dialysis""".split()  # noqa: SIM905
TEST_VALUES = (
    {name: [edge + step for edge in edges for step in (-0.01, 0, 0.01)] for name, edges in THRESHOLDS.items()}
    | {name: [0, 1] for name in BINARY_VARIABLES}
    | {"gcs": [15, 14, 13], "asa_class": [1, 2, 3, 4, 5], "charlson": [0, 1, 2, 3], "comorbidity_count": [0, 2, 3]}
    | {"rockall_comorbidity": [0, 1, 2], "rockall_diagnosis": [0, 1, 2], "pt_control": [12]}
    | {"child_pugh_ascites": [0, 1, 2], "child_pugh_encephalopathy": [0, 1, 2]}
)
HEALTHY_PATIENT = {name: choices[0] for name, choices in TEST_VALUES.items()} | {
    "haemoglobin": 165,
    "sbp": 165,
    "urea": 4,
}


def make_consistent(values):
    broad_values = {
        "liver_disease": values["liver_disease"] or values["cirrhosis"],
        "cancer": values["cancer"] or values["metastatic_cancer"],
        "antiplatelet": values["antiplatelet"] or values["aspirin"] or values["other_antiplatelet"],
    }
    liver = broad_values["liver_disease"]
    cancer = broad_values["cancer"]
    heart = values["heart_failure"]
    metastatic = values["metastatic_cancer"]
    floors = {
        "rockall_comorbidity": max(2 * metastatic, heart, values["unstable_comorbidity"]),
        "asa_class": max(3 * values["unstable_comorbidity"], 2 * (liver or heart or metastatic)),
        "charlson": liver + heart + max(2 * cancer, 6 * metastatic),
        "comorbidity_count": liver + heart + cancer,
    }
    return values | broad_values | {name: max(values[name], floor) for name, floor in floors.items()}


def build_patients(*rows, **fields):
    return Patients(len(rows), {name: np.array([row[name] for row in rows], dtype=float) for name in rows[0]}, **fields)


def compute_score_range(key, **values):
    result = compute_score(key, build_patients(values))
    return result.low[0], result.high[0]


def compute_item_range(key, name, bounds=None, **values):
    bound_arrays = {name: np.array([sign], dtype=np.int8) for name, sign in (bounds or {}).items()}
    low, high = compute_score(key, build_patients(values, bounds=bound_arrays)).items[name]
    return low[0], high[0]


consistent_patients = st.fixed_dictionaries(
    {name: st.sampled_from(choices) for name, choices in TEST_VALUES.items()}
).map(make_consistent)


@pytest.mark.parametrize("name", TEST_VALUES)
def test_scores_match_reference_at_every_threshold_and_level(name):
    rows = [
        make_consistent(HEALTHY_PATIENT | {"sex": sex, name: value}) for sex in (0, 1) for value in TEST_VALUES[name]
    ]
    for result in compute_scores(build_patients(*rows)):
        assert result.total.tolist() == [compute_reference_scores(row)[result.score.key] for row in rows], (
            result.score.key
        )
    for row in rows:
        assert {
            result.score.key: result.total[0] for result in compute_scores(build_patients(row))
        } == compute_reference_scores(row)


@pytest.mark.parametrize(
    ("name", "unit", "per_canonical"),
    [
        ("haemoglobin", "g/dL", 0.1),
        ("haemoglobin", "mmol/L", 1 / 16.11),
        ("urea", "mg/dL BUN", 2.8),
        ("urea", "mg/dL urea", 6.006),
        ("urea", "g/L", 1 / 16.65),
        ("albumin", "g/dL", 0.1),
        ("creatinine", "mg/dL", 1 / 88.4),
        ("bilirubin", "mg/dL", 1 / 17.1),
        ("sbp", "kPa", 1 / 7.50062),
    ],
)
def test_scores_match_reference_at_every_threshold_in_every_unit(name, unit, per_canonical):
    convert = find_unit(get_variable(name), unit).to_canonical
    for sex, value in itertools.product((0, 1), TEST_VALUES[name]):
        row = HEALTHY_PATIENT | {"sex": sex, name: convert(round(value * per_canonical, 10))}
        assert {
            result.score.key: result.total[0] for result in compute_scores(build_patients(row))
        } == compute_reference_scores(row | {name: value})


def test_gbs_is_correct_at_commonly_miscalculated_thresholds():
    bun = find_unit(get_variable("urea"), "mg/dL BUN").to_canonical
    assert [compute_item_range("gbs", "urea", urea=bun(value))[0] for value in (18.1, 18.2, 22.4, 28, 70)] == [
        0,
        2,
        3,
        4,
        6,
    ]
    assert compute_item_range("gbs", "haemoglobin", sex=1, haemoglobin=130) == (0, 0)


@given(
    consistent_patients,
    st.sets(st.sampled_from(sorted(TEST_VALUES.keys() - {"gcs", "altered_mental_status", "inr", "meld_dialysis"}))),
)
def test_score_range_contains_true_score(row, hidden_names):
    # The top Rockall grade is sampled without the disease that causes it, so the diseases are hidden with it.
    if "rockall_comorbidity" in hidden_names:
        hidden_names = hidden_names | {"heart_failure", "metastatic_cancer", "cancer", "liver_disease", "cirrhosis"}
    incomplete_row = row | dict.fromkeys(hidden_names | {"inr"}, np.nan)
    for result in compute_scores(build_patients(incomplete_row)):
        assert result.low[0] <= compute_reference_scores(row)[result.score.key] <= result.high[0], result.score.key
        assert np.isnan(result.total[0]) == (result.low[0] != result.high[0])


def test_score_spans_published_range_without_any_value():
    maximums = [23, 16, 7, 11, 5, 5, 18, 20, 9, 3, 15, 40, 35, 7, 7, 1, 8, 7, 10]
    minimums = [{"child_pugh": 5, "meld": 6}.get(score.key, 0) for score in list_scores()]
    assert [(result.low[0], result.high[0]) for result in compute_scores(Patients(1, {}))] == list(
        zip(minimums, maximums, strict=True)
    )
    assert [score.maximum for score in list_scores()][:-1] == maximums[:-1]


def test_item_range_is_exact_for_partly_known_inputs():
    assert [compute_item_range("gbs", "haemoglobin", haemoglobin=hb) for hb in (95, 105, 125, 135)] == [
        (6, 6),
        (1, 3),
        (0, 1),
        (0, 0),
    ]
    assert compute_item_range("rockall_pre", "shock", sbp=85) == (2, 2)
    assert compute_item_range("rockall_pre", "shock", heart_rate=110) == (1, 2)
    assert compute_score_range("bleed", sbp=85) == (1, 1)
    assert compute_item_range("rockall_pre", "age", {"age": 1}, age=89) == (2, 2)
    assert compute_item_range("gbs", "sbp", {"sbp": -1}, sbp=100) == (2, 3)
    assert compute_item_range("aims65", "inr", {"inr": 1}, inr=1.5) == (1, 1)


def test_item_uses_substitutes_and_implied_values():
    assert compute_item_range("aims65", "altered_mental_status", gcs=14) == (0, 0)
    assert compute_item_range("map_ash", "gcs", altered_mental_status=0) == (0, 1)
    assert compute_item_range("abc", "altered_mental_status", gcs=14) == (0, 2)
    assert compute_item_range("gbs", "liver_disease", liver_disease=0, cirrhosis=1) == (2, 2)
    assert compute_item_range("gbs", "liver_disease", cirrhosis=0) == (0, 2)
    assert compute_item_range("sha2pe", "anticoagulant", doac=1) == (1, 1)
    assert compute_item_range("rockall_pre", "comorbidity", heart_failure=1) == (2, 3)
    assert compute_item_range(
        "rockall_pre", "comorbidity", heart_failure=0, renal_failure=0, cancer=0, liver_disease=0
    ) == (0, 2)
    for values, points, has_note in (({"inr": 1.3}, 1, True), ({"inr": 1.3, "pt": 12, "pt_control": 12}, 0, False)):
        result = compute_score("bleed", build_patients(values))
        notes = [note.text for note, mask in result.notes.items() if mask[0]]
        assert (result.items["pt"].low[0], any("INR" in note for note in notes)) == (points, has_note)


def convert_from_mg_dl(**values):
    units = {"urea": "mg/dL BUN"}
    return {
        name: float(find_unit(get_variable(name), units.get(name, "mg/dL")).to_canonical(value))
        for name, value in values.items()
    }


@pytest.mark.parametrize(
    ("history", "expected_range", "has_note"),
    [
        ({}, (20, 27), True),
        ({"meld_dialysis": 0}, (20, 20), False),
        ({"renal_failure": 0}, (20, 20), False),
        ({"renal_failure": 1}, (20, 27), True),
        ({"meld_dialysis": 1}, (27, 27), False),
    ],
)
def test_meld_matches_published_example_and_spans_unknown_dialysis(history, expected_range, has_note):
    patients = build_patients(convert_from_mg_dl(creatinine=1.9, bilirubin=4.2) | {"inr": 1.2} | history)
    result = compute_score("meld", patients)
    assert (result.low[0], result.high[0]) == expected_range
    assert [mask[0] for mask in result.notes.values()] == [has_note]


def test_meld_is_determined_where_dialysis_would_not_change_it():
    patients = build_patients(convert_from_mg_dl(creatinine=4.5, bilirubin=4.2) | {"inr": 1.2})
    assert compute_score("meld", patients).total[0] == 27


@pytest.mark.parametrize(
    ("names", "missing_names"), [([], ("meld_dialysis",)), (["meld_dialysis"], ()), (["renal_failure"], ())]
)
def test_meld_needs_dialysis_or_renal_failure(names, missing_names):
    assert get_score("meld").find_missing_variables(["bilirubin", "inr", "creatinine", *names]) == missing_names


def test_harbinger_counts_every_bun_creatinine_ratio_of_exactly_30():
    for tenths in range(3, 100):
        for bun, points in ((3 * tenths, 1), (3 * tenths - 0.1, 0)):
            values = convert_from_mg_dl(urea=bun, creatinine=tenths / 10)
            assert compute_item_range("harbinger", "bun_creatinine_ratio", **values) == (points, points)


def test_harbinger_uses_recorded_shock_index_only_without_vital_signs():
    assert compute_item_range("harbinger", "shock_index", shock_index=1) == (1, 1)
    assert compute_item_range("harbinger", "shock_index", shock_index=1, heart_rate=99, sbp=100) == (0, 0)
    assert compute_item_range("harbinger", "shock_index", heart_rate=80, sbp=0) == (1, 1)


def test_score_matches_levels_by_name():
    result = compute_score(
        "oakland", build_patients({"sex": 0}, {"sex": 1}, {"sex": 2}, levels={"sex": ("male", "female", "x")})
    )
    assert [points.tolist() for points in result.items["sex"]] == [[1, 0, 0], [1, 0, 1]]


def test_score_is_rejected_for_invalid_value():
    patients = build_patients(HEALTHY_PATIENT | {"urea": np.nan}, invalid_masks={"urea": np.array([True])})
    assert np.isnan(compute_score("gbs", patients).high[0])
    assert compute_score("gbs", patients, invalid_as_missing=True).high[0] == 6


def test_score_lists_missing_variables():
    assert get_score("gbs_modified").find_missing_variables({"urea", "haemoglobin", "sbp", "heart_rate"}) == ("sex",)
    assert get_score("aims65").is_computable({"albumin", "inr", "gcs", "sbp", "age"})


@pytest.mark.parametrize(
    ("change", "key", "expected"),
    [
        ({}, "upper_nice_2016", 1),
        ({"melaena": 1}, "upper_nice_2016", 0),
        ({"melaena": np.nan}, "upper_acg_2021", 1),
        ({"syncope": np.nan}, "upper_acg_2021", np.nan),
        ({"heart_rate": np.nan}, "upper_acg_2021", np.nan),
        ({"heart_rate": 125}, "upper_acg_2021", 0),
        ({"age": 15}, "upper_acg_2021", 0),
        ({}, "lower_bsg_2019", 1),
        ({"ongoing_bleeding": 1}, "lower_bsg_2019", 0),
        ({"ongoing_bleeding": np.nan}, "lower_bsg_2019", np.nan),
        ({"heart_rate": 120, "sbp": 85}, "lower_acg_2023", 0),
    ],
)
def test_low_risk_rule_requires_every_condition(change, key, expected):
    rule = next(rule for rule in list_low_risk_rules() if rule.key == key)
    np.testing.assert_equal(
        evaluate_low_risk_rule(rule, build_patients(HEALTHY_PATIENT | change), bleed=rule.score.bleed), [expected]
    )


def test_build_score_columns_marks_only_provisional_scores():
    patients = build_patients(HEALTHY_PATIENT, HEALTHY_PATIENT)

    assert list(build_score_columns(compute_score("gbs", patients))) == ["gbs", "gbs_min", "gbs_max"]
    assert build_score_columns(compute_score("abc", patients))["abc_provisional"].tolist() == ["provisional"] * 2


def test_primary_and_reference_keys_are_not_inherited_by_variants():
    assert [score.key for score in list_scores() if score.primary] == ["gbs", "rockall_pre", "aims65", "oakland"]
    assert [score.key for score in list_scores() if score.reference] == ["gbs", "oakland"]
