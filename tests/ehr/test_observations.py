from datetime import datetime, timedelta

import pytest

from gibleed.ehr.bundle import parse_patient_record
from support.ehr_review import LOCAL_SYSTEM, build_reviewer, extract_values, review_resources
from support.fhir_builders import (
    CURRENT_ENCOUNTER,
    GI_BLEED,
    HB,
    HOURS_PER_DAY,
    INR,
    LOINC,
    NOW,
    PRESENTATION_VALUES,
    PULSE,
    SBP,
    build_blood_pressure,
    build_bundle,
    build_concept,
    build_encounter,
    build_observation,
    build_patient,
    build_presentation,
    build_quantity,
    format_hours_ago,
)


def test_review_reads_values_in_dictionary_units():
    assert extract_values() == PRESENTATION_VALUES | {"dbp": 50}


@pytest.mark.parametrize(
    "other_result",
    [
        build_observation(HB, 14, "g/dL", 30 * HOURS_PER_DAY),
        build_observation(HB, 14, "g/dL", 3.2),
        build_observation(HB, 14, "g/dL", 30 * HOURS_PER_DAY, encounter=CURRENT_ENCOUNTER),
        build_observation(HB, 14, "g/dL", 30 * HOURS_PER_DAY, issued=format_hours_ago(2.9)),
        build_observation(HB, 14, "g/dL", 1),
        build_observation(HB, 14, "g/dL", 2.9, status="entered-in-error"),
        build_observation(HB, 14, "g/dL", 2.9, status="cancelled"),
        build_observation(HB, 14, "g/dL", 2.9, status="registered"),
        build_observation(HB, 14, None, 2.9),
        build_observation(HB, 14, "mg/dL", 2.9),
        build_observation(HB, None, None, 2.9, valueString="14"),
        build_observation(HB, None, None, 2.9, valueString="haemolysed"),
        build_observation(HB, None, None, 2.9, dataAbsentReason=build_concept("error")),
        build_observation(HB, 14, "g/dL", 2.9, subject={"reference": "Patient/pat-10"}),
        build_observation(HB, 14, "g/dL", 2.9, subject={"reference": "Group/pat-1"}),
        build_observation(HB, 14, "g/dL", 2.9, subject=None),
        build_observation(HB, 14, "g/dL", 2.9, focus=[{"display": "fetus"}]),
        build_observation(HB, 14, "g/dL", 2.9, modifierExtension=[{"url": LOCAL_SYSTEM}]),
        build_observation(HB, 14, "g/dL", 2.9) | {"code": build_concept(HB, LOCAL_SYSTEM)},
        build_observation(HB, 14, "g/dL", effectiveDateTime=None, encounter=CURRENT_ENCOUNTER),
        build_observation(HB, 14, "g/dL", effectiveDateTime=None, issued=format_hours_ago(2.9)),
        build_observation(HB, 14, "g/dL", str(NOW.year), encounter=CURRENT_ENCOUNTER),
        build_observation(HB, 7, "g/dL", status="preliminary"),
        build_observation(HB, 14, "g/dL"),
    ],
)
def test_review_takes_first_usable_result_of_episode(other_result):
    resources = build_presentation(other_result)
    for ordered_resources in (resources, resources[::-1]):
        assert review_resources(ordered_resources).values["haemoglobin"].value == 82


@pytest.mark.parametrize(
    "first_result",
    [
        build_observation(HB, 70, "g/L", 2.9),
        build_observation(HB, 7, "g/dL", 3.5, encounter=CURRENT_ENCOUNTER),
        build_observation(HB, 7, "g/dL", status="corrected"),
        build_observation(HB, None, None, 2.9, valueString="7.0 g/dL"),
        build_observation(HB, None, None, 2.9, valueQuantity={"value": 7, "unit": "g/dl"}),
        build_observation(
            HB,
            7,
            "g/dL",
            effectiveDateTime=None,
            effectivePeriod={"start": format_hours_ago(2.9), "end": format_hours_ago(1)},
        ),
        build_observation(HB, 7, "g/dL", 2.9, subject={"reference": "https://ehr.test/fhir/Patient/pat-1/_history/2"}),
        build_observation(HB, 7, "g/dL", (NOW + timedelta(hours=8 - 2.9)).isoformat().replace("+00:00", "+08:00")),
        build_observation(HB, 7, "g/dL", 2.9) | {"code": {"coding": [{"code": "x"}, {"system": LOINC, "code": HB}]}},
    ],
)
def test_review_takes_earlier_result_in_any_representation(first_result):
    assert extract_values(first_result)["haemoglobin"] == 70


@pytest.mark.parametrize(
    ("name", "milder", "worse"),
    [
        ("spo2", 99, 85),
        ("pt_activity", 90, 40),
        ("inr", 1.1, 3),
        ("rockall_comorbidity", "none", "other_major"),
        ("forrest", "III", "Ib"),
    ],
)
def test_review_takes_worse_of_simultaneous_results(tmp_path, name, milder, worse):
    (tmp_path / "codes.toml").write_text(f'[[codes]]\nsystem = "{LOCAL_SYSTEM}"\ncode = "X"\nmeans = "{name}"')
    reviewer = build_reviewer(local_codes=tmp_path / "codes.toml")
    unit = reviewer.variables[name].unit
    pair = [
        build_observation("", None, None, valueString=f"{value} {unit}") | {"code": build_concept("X", LOCAL_SYSTEM)}
        for value in (milder, worse)
    ]
    assert [extract_values(*ordered_pair, reviewer=reviewer)[name] for ordered_pair in (pair, pair[::-1])] == [
        worse,
        worse,
    ]


def test_review_ignores_future_result():
    future_results = [
        build_observation(HB, 7, "g/dL", -1),
        build_observation(HB, 7, "g/dL", 2, issued=format_hours_ago(-1)),
        build_blood_pressure(70, -1),
    ]
    review = review_resources(build_presentation(*future_results, without=["haemoglobin"]))
    assert "haemoglobin" not in review.values
    assert review.unstable == "no"


def test_record_prefers_retraction_to_retracted_version():
    original = build_observation(HB, 14, "g/dL", 2.9)
    retracted = original | {"status": "entered-in-error"}
    assert extract_values(original, retracted) == extract_values(retracted, original) == extract_values()


def test_record_excludes_same_id_on_another_server():
    bundle = build_bundle(
        build_presentation(
            build_observation(HB, 14, "g/dL", 2.9, subject={"reference": "https://b.test/Patient/pat-1"})
        )
    )
    bundle["entry"][0]["fullUrl"] = "https://a.test/Patient/pat-1"
    assert len(parse_patient_record(bundle).get_resources("Observation")) == 4


def test_review_reports_skipped_first_result():
    resource = review_resources(build_presentation(build_observation(HB, 14, None, 2.9, id="first"))).skipped_results[
        "haemoglobin"
    ]
    assert (resource.name, resource.problem) == ("Observation/first", "no unit")


@pytest.mark.parametrize(("value", "unit"), [(85, "g/dL"), (8.5, "g/L")])
def test_review_does_not_replace_impossible_first_result(value, unit):
    review = review_resources(build_presentation(build_observation(HB, value, unit, 2.9)))
    assert "haemoglobin" not in review.values
    assert "Is it g/" in review.invalid_values["haemoglobin"]


@pytest.mark.parametrize(
    ("code", "value", "unit", "name", "expected"),
    [
        ("3094-0", 28, "mg/dL", "urea", 10),
        ("3091-6", 60.06, "mg/dL", "urea", 10),
        ("3094-0", 10, "mmol/L", "urea", 10),
        ("22664-7", 28, "mg/dL", "urea", None),
        ("3094-0", 0.28, "g/L", "urea", None),
        ("48065-7", 500, "ng/mL", "d_dimer", 0.5),
        ("48066-5", 500, "ng/mL", "d_dimer", 1),
        ("777-3", 150, "10*3/uL", "platelet_count", 150),
        ("8310-5", 98.6, "[degF]", "temperature", 37),
        (INR, 1.4, None, "inr", 1.4),
        (INR, 4.5, "1", "inr", 4.5),
        (INR, 4.5, "{INR_unit}", "inr", 4.5),
        ("9279-1", 18, "{Breaths}/min", "resp_rate", 18),
        ("9279-1", 18, "/min{resp}", "resp_rate", 18),
        ("777-3", 150, "10*3{cells}/uL", "platelet_count", 150),
        ("777-3", 150, "{x1000}/uL", "platelet_count", 150),
        ("777-3", 150, "{x100}/uL", "platelet_count", None),
        ("9269-2", 14, "{GCS}", "gcs", 14),
        ("3094-0", 28, "mg{N}/dL", "urea", 10),
        ("3094-0", 28, "mg{BUN}/dL", "urea", 10),
        ("3094-0", 28, "mg{urea}/dL", "urea", None),
        ("48066-5", 0.5, "ug{DDU}/mL", "d_dimer", 1),
        ("48065-7", 0.5, "ug{DDU}/mL", "d_dimer", None),
        ("9269-2", 14, None, "gcs", 14),
        ("9279-1", 18, None, "resp_rate", None),
    ],
)
def test_review_resolves_unit_with_code(code, value, unit, name, expected):
    assert extract_values(build_observation(code, value, unit), without=["urea"]).get(name) == expected


@pytest.mark.parametrize("unit", ["{H.B.}/min", "{beats}/min", "{Beats}/min", "/min{pulse}", "{#}/min"])
def test_review_ignores_ucum_annotation_of_pulse(unit):
    assert review_resources(build_presentation(build_observation(PULSE, 135, unit, 0.5))).unstable == "yes"


@pytest.mark.parametrize(
    "value_elements", [{"valueString": ">10"}, {"valueQuantity": {"value": 10, "comparator": ">"}}]
)
def test_review_keeps_comparator(value_elements):
    assert review_resources(build_presentation(build_observation(INR, None, None, **value_elements))).values["inr"][
        :2
    ] == (
        10,
        1,
    )


@pytest.mark.parametrize(
    ("elements", "is_raised"),
    [
        ({"interpretation": [build_concept("H")]}, True),
        ({"referenceRange": [{"high": build_quantity(14, "ng/L")}]}, True),
        ({"referenceRange": [{"high": build_quantity(34, "ng/L")}]}, False),
        ({"referenceRange": [{"high": build_quantity(0.04, "ng/mL")}]}, None),
        ({}, None),
    ],
)
def test_review_compares_troponin_with_assay_limit(elements, is_raised):
    assert extract_values(build_observation("6598-7", 20, "ng/L", **elements)).get("troponin_raised") is is_raised


@pytest.mark.parametrize(
    ("sampling_date", "is_linked", "is_used"),
    [
        ("2024-03-01", True, True),
        ("2024-03-01", False, False),
        ("2024-03-02", False, True),
        ("2024-02-29", True, False),
    ],
)
def test_review_uses_date_only_result_only_if_in_episode(sampling_date, is_linked, is_used):
    resources = [
        build_patient(birthDate="1950"),
        build_encounter("2024-03-01T20:00:00+08:00", reasonCode=[build_concept(GI_BLEED)]),
        build_observation(SBP, 80, "mm[Hg]", sampling_date, encounter=CURRENT_ENCOUNTER if is_linked else None),
    ]
    review = review_resources(resources, datetime.fromisoformat("2024-03-02T01:00:00+08:00"))
    assert ("sbp" in review.values) == is_used
    assert review.unstable == "unknown"
    assert (review.values["age"].value, review.values["age"].remark[:5]) == (74, "or 73")


@pytest.mark.parametrize(
    ("later_results", "expected_unstable"),
    [
        ([], "no"),
        ([build_blood_pressure(80, 0.5)], "yes"),
        ([build_blood_pressure(80, 1), build_blood_pressure(120, 0.5)], "no"),
        ([build_blood_pressure(80, 0.5), build_blood_pressure(120, 0.5)], "yes"),
        ([build_blood_pressure(80, 0.5) | {"status": "entered-in-error"}], "no"),
        ([build_observation(SBP, None, None, 0.5, valueString="unrecordable")], "yes"),
        ([build_observation(SBP, 70, None, 0.5)], "unknown"),
        ([build_observation(PULSE, 900, "/min", 0.5)], "unknown"),
        ([build_observation(SBP, None, None, 0.5, valueQuantity=build_quantity(90, "mm[Hg]", comparator="<"))], "yes"),
    ],
)
def test_review_assesses_instability_from_latest_vital_signs(later_results, expected_unstable):
    review = review_resources(build_presentation(*later_results))
    assert (review.unstable, review.values["sbp"].value, review.values["heart_rate"].value) == (
        expected_unstable,
        112,
        96,
    )


def test_review_ignores_old_vital_signs_for_stability():
    assert review_resources(build_presentation(), NOW + timedelta(hours=7)).unstable == "unknown"


def test_review_counts_same_day_results_if_arrival_is_date():
    same_day_results = [
        build_observation(HB, 7, "g/dL", "2024-03-01T09:00Z"),
        build_blood_pressure(70, "2024-03-01T11:00Z"),
    ]
    clinic_result = build_observation(HB, 14, "g/dL", "2024-03-01T08:00Z", encounter={"reference": "Encounter/clinic"})
    resources = [
        build_patient(),
        build_encounter("2024-03-01", reasonCode=[build_concept(GI_BLEED)]),
        clinic_result,
        *same_day_results,
    ]
    review = review_resources(
        resources, datetime.fromisoformat("2024-03-01T12:00Z"), reviewer=build_reviewer(time_zone="UTC")
    )
    assert (review.values["haemoglobin"].value, review.unstable) == (70, "yes")


def test_review_reports_instability_before_registration():
    review = review_resources(build_presentation(build_blood_pressure(70, 3.1), without=["sbp"]))
    assert (review.unstable, "sbp" in review.values) == ("yes", False)


@pytest.mark.parametrize(
    ("observation", "expected_problem"),
    [
        (build_observation(HB, 7, "g/dL", effectiveDateTime=None), "no time"),
        (build_observation(HB, 7, "g/dL", 3.5), "before arrival"),
    ],
)
def test_review_reports_result_of_uncertain_timing(observation, expected_problem):
    review = review_resources(build_presentation(observation, without=["haemoglobin"]))
    assert ("haemoglobin" in review.values, expected_problem in review.skipped_results["haemoglobin"].problem) == (
        False,
        True,
    )


def test_review_takes_both_pressures_from_one_panel():
    panels = [build_blood_pressure(130, 2.95), build_blood_pressure(85, 2.95)]
    panels[1]["component"][0]["valueQuantity"]["value"] = 60
    values = extract_values(*panels)
    assert (values["sbp"], values["dbp"]) == (85, 60)
