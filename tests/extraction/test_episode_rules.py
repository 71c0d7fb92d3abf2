"""The rules of extraction, on one patient's rows. Times are hours after the arrival of the stay "stay"."""

from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl
import pytest

from gibleed.extraction.cohort import extract_from_events
from gibleed.extraction.events import EVENT_SCHEMAS, EventBatch, ExtractionSettings, SourceCoverage

ARRIVAL = datetime(2024, 3, 1, 8, 30)
MIDNIGHT = -8.5
DAY = 24
FULL_COVERAGE = SourceCoverage("stay", has_procedures=True, has_deaths=True, has_readmissions=True)
INTENSIVE_CARE_COVERAGE = SourceCoverage("intensive_care", has_orders=True)


def build_row(table, **fields):
    row = {"patient_id": "1", "encounter_id": "stay", **fields}
    for name, value in row.items():
        if EVENT_SCHEMAS[table].get(name) == pl.Datetime and value is not None:
            row[name] = ARRIVAL + timedelta(hours=value)
    return table, row


def build_encounter(encounter_id="stay", start=0, end=5 * DAY, encounter_class="inpatient", **fields):
    return build_row(
        "encounters", encounter_id=encounter_id, start=start, end=end, **{"class": encounter_class}, **fields
    )


def build_diagnosis(code="K25.4", system="icd10cm", **fields):
    return build_row("diagnoses", system=system, code=code, **fields)


def build_haemoglobin(value, time, unit="g/dL", **fields):
    return build_row("measurements", system="loinc", code="718-7", value=value, unit=unit, time=time, **fields)


def build_transfusion(time, amount=300, unit="mL", means="red_cells", **fields):
    return build_row("transfusions", means=means, time=time, amount=amount, unit=unit, **fields)


def build_order(time, means="red_cells"):
    return build_row("orders", means=means, time=time)


def build_procedure(code, time, system="icd10pcs", **fields):
    return build_row("procedures", system=system, code=code, time=time, **fields)


def build_batch(*rows):
    tables = {
        name: pl.from_dicts([row for table, row in rows if table == name], schema=dict(schema))
        for name, schema in EVENT_SCHEMAS.items()
    }
    return EventBatch(tables)


def extract_cohort(*rows, coverage=FULL_COVERAGE, **settings):
    return extract_from_events([build_batch(*rows)], coverage, ExtractionSettings(**settings))


def extract_episode(*rows, **options):
    """Return the only episode. The default stay and bleed are added unless `rows` have their own."""
    has_stay = any(table == "encounters" and row["encounter_id"] == "stay" for table, row in rows)
    has_bleed = any(table == "diagnoses" and row["code"] == "K25.4" for table, row in rows)
    defaults = [*([] if has_stay else [build_encounter()]), *([] if has_bleed else [build_diagnosis()])]
    (episode,) = extract_cohort(*defaults, *rows, **options).episodes.to_dicts()
    return episode


@pytest.mark.parametrize(
    ("rows", "expected_hours"),
    [
        ([build_encounter(emergency_start=-7)], -7),
        ([build_encounter("ed", -9, -5, "emergency")], -9),
        ([build_encounter("ed", -20, -7, "emergency")], 0),
        ([build_encounter("ed", -20, -7, "emergency", parent_id="stay")], -20),
        ([build_encounter("ed", -9, None, "emergency")], -9),
        ([build_encounter("ed", 1, 4, "emergency")], 0),
        ([build_encounter("clinic", -3, -1, "other")], 0),
        ([build_encounter("old", -900, None)], 0),
        ([build_encounter(name, start, start + 9, "intensive_care") for name, start in (("a", 5), ("b", 60))], 0),
    ],
)
def test_arrival_is_start_of_first_encounter_of_stay(rows, expected_hours):
    episode = extract_episode(*rows)

    assert episode["arrival"] == (ARRIVAL + timedelta(hours=expected_hours)).isoformat()
    assert (episode["encounter_id"], episode["readmission"]) == ("stay", False)


def test_flow_accounts_for_children_and_outpatient_bleeds():
    cohort = extract_cohort(
        *(build_encounter(patient_id=name, age=age) for name, age in (("adult", 18), ("child", 17))),
        build_encounter(patient_id="clinic", encounter_class="other"),
        *(build_diagnosis(patient_id=name) for name in ("adult", "child", "clinic")),
    )

    assert cohort.episodes["patient_id"].to_list() == ["adult"]
    assert [count for _, count in cohort.flow] == [3, 1, 2, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(("rank", "expected_onset"), [(None, "presentation"), (3, "unknown")])
def test_only_diagnosis_is_principal_unless_ranked_lower(rank, expected_onset):
    assert extract_episode(build_diagnosis(rank=rank))["bleed_onset"] == expected_onset


def test_batches_on_workers_give_same_cohort_as_one_batch():
    rows_by_patient = [
        [
            build_encounter(patient_id=name),
            build_diagnosis(patient_id=name),
            build_diagnosis("7", "local", patient_id=name),
            build_haemoglobin(value, 1, patient_id=name),
        ]
        for name, value in (("c", 7), ("a", 800), ("b", 9))
    ]
    expected = extract_cohort(*(row for rows in rows_by_patient for row in rows))

    cohort = extract_from_events((build_batch(*rows) for rows in rows_by_patient), FULL_COVERAGE, ExtractionSettings())

    assert cohort.episodes.equals(expected.episodes)
    assert replace(cohort, episodes=None) == replace(expected, episodes=None)


def test_extraction_of_no_events_has_no_rows():
    assert extract_cohort().episodes.is_empty()


@pytest.mark.parametrize(
    ("fields", "expected_onset"),
    [
        ({"rank": 1}, "presentation"),
        ({"rank": 4}, "unknown"),
        ({"rank": 4, "present_on_admission": True}, "presentation"),
        ({"rank": 1, "present_on_admission": False}, "in_hospital"),
        ({"role": "admission"}, "presentation"),
        ({"encounter_id": "ed"}, "presentation"),
        ({"time": 2}, "presentation"),
        ({"time": 12}, "unknown"),
        ({"time": 3 * DAY}, "in_hospital"),
        ({"time": 3 * DAY, "encounter_id": None}, "in_hospital"),
        ({"time": 0}, "unknown"),
        ({"time": 5 * DAY}, "unknown"),
    ],
)
def test_onset_follows_strongest_evidence(fields, expected_onset):
    episode = extract_episode(
        build_encounter("ed", -2, 0, "emergency"), build_diagnosis(**fields), build_diagnosis("J18.9")
    )

    assert episode["bleed_onset"] == expected_onset


@pytest.mark.parametrize(
    ("codes", "expected_sites"),
    [
        (["53140"], ["upper"]),
        (["562.12 "], ["lower"]),
        (["5789"], ["unknown"]),
        (["5789", "4560", "56985"], ["both"]),
        (["4561", "53190", "56210"], []),
    ],
)
def test_site_comes_from_icd9_codes(codes, expected_sites):
    cohort = extract_cohort(build_encounter(), *(build_diagnosis(code, "icd9cm") for code in codes))

    assert cohort.episodes["bleed_site"].to_list() == expected_sites


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([build_haemoglobin(9, 2), build_haemoglobin(8, 1, encounter_id=None)], 80),
        ([build_haemoglobin(8, -1), build_haemoglobin(9, 1)], 80),
        ([build_haemoglobin(7, -3), build_haemoglobin(8, -1), build_haemoglobin(9, 1)], 80),
        ([build_haemoglobin(8, -1, encounter_id=None), build_haemoglobin(9, 1, encounter_id=None)], 90),
        ([build_haemoglobin(9, 1), build_haemoglobin(8, 1)], 80),
        ([build_haemoglobin(float("nan"), 1), build_haemoglobin(8, 2)], 80),
        ([build_haemoglobin(8, DAY)], 80),
        ([build_haemoglobin(8, DAY + 1 / 60)], None),
        ([build_haemoglobin(8, 2 - 1 / 60), build_transfusion(2)], 80),
        ([build_haemoglobin(8, 2), build_transfusion(2)], None),
        ([build_haemoglobin(8, 0), build_transfusion(-5, encounter_id=None)], None),
        ([build_haemoglobin(8, 1), build_transfusion(-3 * DAY, encounter_id=None)], 80),
        ([build_haemoglobin(8, 1), build_procedure("30233N1", MIDNIGHT)], 80),
        ([build_haemoglobin(8, 20), build_procedure("30233N1", MIDNIGHT)], None),
        ([build_haemoglobin(8, 1, unit=None)], None),
        ([build_haemoglobin(80, 1), build_haemoglobin(8, 2)], None),
        ([build_haemoglobin(None, 1, value_text="8.2")], 82),
    ],
)
def test_value_is_first_within_window_and_before_transfusion(rows, expected):
    assert extract_episode(*rows).get("haemoglobin") == expected


@pytest.mark.parametrize("time", [0, 3])
def test_value_simultaneous_with_transfusion_is_not_used(time):
    assert "haemoglobin" not in extract_episode(build_haemoglobin(8, time), build_transfusion(time))


@pytest.mark.parametrize(("death_day", "expected"), [(5, True), (6, False)])
def test_death_dated_day_after_discharge_is_not_in_hospital(death_day, expected):
    patient = build_row("patients", death_time=MIDNIGHT + death_day * DAY, is_death_date=True)
    encounter = build_encounter(start=MIDNIGHT, end=MIDNIGHT + 5 * DAY, is_date=True)

    assert extract_episode(patient, encounter)["death"] == expected


def test_result_with_only_date_is_reported():
    cohort = extract_cohort(build_encounter(), build_diagnosis(), build_haemoglobin(8, MIDNIGHT, is_date=True))

    assert cohort.episodes["haemoglobin"].item() == 80
    assert [reason[:11] for name, reason in cohort.missing_reasons if name == "haemoglobin"] == ["only a date"]


def test_specific_code_implies_broader_variable():
    episode = extract_episode(
        build_row("medications", system="rxnorm", code="11289", role="home", time=1),
        build_diagnosis("19943007", "snomed", role="history"),
    )

    assert (episode["anticoagulant"], episode["liver_disease"]) == (True, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Endoscopic ligation of esophageal varices", None),
        ("Suture of duodenal ulcer", None),
        ("Tubal ligation", False),
    ],
)
def test_unknown_procedure_with_haemostatic_text_makes_intervention_missing(text, expected):
    assert extract_episode(build_procedure("1", 5, "snomed", text=text))["intervention"] is expected


def test_unmapped_codes_count_persons_not_stays():
    rows = [
        row
        for name in "ab"
        for row in (
            build_row("patients", patient_id=name, person_id="1"),
            build_encounter(patient_id=name),
            build_diagnosis(patient_id=name),
            build_diagnosis("x", "local", patient_id=name),
            build_haemoglobin(8, 1, "unknown unit", patient_id=name),
        )
    ]

    assert list(extract_cohort(*rows).unmapped_patient_counts.values()) == [1, 1]


def test_unknown_codes_and_units_are_reported():
    unknown_result = build_row("measurements", system="lab", code="H1", text="Hemoglobin", value=8, unit="g/dL", time=1)
    cohort = extract_cohort(
        build_encounter(), build_diagnosis(), build_haemoglobin(8, 1, "gm%%"), unknown_result, unknown_result
    )

    counts = {
        (code.code, code.unit, code.variable, code.suggestion): count for code, count in cohort.unmapped_codes.items()
    }
    assert counts == {("H1", "g/dL", "", "haemoglobin"): 2, ("718-7", "gm%%", "haemoglobin", ""): 1}
    assert set(cohort.unmapped_patient_counts.values()) == {1}
    assert "haemoglobin" in {column for column, _ in cohort.missing_reasons}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"encounter_id": "earlier"}, True),
        ({"encounter_id": None, "time": -90 * DAY}, True),
        ({"role": "history", "time": 1}, True),
        ({}, None),
        ({"time": 1}, None),
        ({"encounter_id": "later"}, None),
        ({"encounter_id": "later", "role": "history"}, None),
        ({"encounter_id": "absent"}, None),
        ({"encounter_id": "consultation"}, None),
    ],
)
def test_history_is_only_from_before_arrival(fields, expected):
    episode = extract_episode(
        build_encounter("earlier", -100 * DAY, -95 * DAY),
        build_encounter("consultation", 3, 4, "other"),
        build_encounter("later", 100 * DAY, 105 * DAY),
        build_diagnosis("428.0", "icd9cm", **fields),
    )

    assert episode.get("heart_failure") == expected


def test_discharge_codes_give_no_symptom_or_drug():
    episode = extract_episode(*map(build_diagnosis, ("K92.1", "R55", "Z79.01")))

    assert not episode.keys() & {"melaena", "syncope", "anticoagulant", "previous_gi_bleed"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"role": "home", "time": 1}, True),
        ({"role": "home"}, True),
        ({"role": "home", "time": 2 * DAY}, None),
        ({"role": "home", "time": -200 * DAY, "encounter_id": None}, None),
        ({"time": -30 * DAY, "end": DAY, "encounter_id": None}, True),
        ({"time": -30 * DAY, "end": -20 * DAY, "encounter_id": None}, None),
        ({"time": 1, "end": DAY}, None),
        ({"role": "inpatient", "time": -2, "end": DAY, "encounter_id": None}, None),
    ],
)
def test_drugs_are_only_from_before_arrival(fields, expected):
    episode = extract_episode(build_row("medications", text="Warfarin Sodium 5 MG", **fields))

    assert (episode.get("vitamin_k_antagonist"), episode.get("anticoagulant")) == (expected, expected)


def test_only_variables_that_cannot_be_no_are_mentioned_variables():
    cohort = extract_cohort(
        build_encounter(),
        build_diagnosis(),
        build_diagnosis("I50.9", role="history"),
        build_row("measurements", means="syncope", value_text="No", time=1),
    )

    assert (cohort.mentioned_variables, cohort.episodes["syncope"].to_list()) == (("heart_failure",), [False])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], (False, 0, 0)),
        (
            [build_transfusion(2), build_transfusion(90, 0.25, "L"), build_transfusion(3, 200, means="plasma")],
            (True, 550, 200),
        ),
        ([build_transfusion(2), build_transfusion(3, None)], (True, None, 0)),
        ([build_transfusion(2, 2, "dose")], (True, None, 0)),
        ([build_transfusion(2, 0)], (False, 0, 0)),
        ([build_transfusion(2, means="transfusion")], (True, None, None)),
        ([build_transfusion(2), build_procedure("99.04", MIDNIGHT, "icd9proc")], (True, 300, 0)),
        ([build_procedure("99.04", None, "icd9proc")], (True, None, 0)),
        ([build_transfusion(9 * DAY, encounter_id=None), build_transfusion(-2, encounter_id=None)], (False, 0, 0)),
        ([build_order(2)], (False, 0, 0)),
        ([build_transfusion(2, means=None, system="bank", code="7", text="Packed red cells")], (None, None, None)),
        ([build_encounter(end=None)], (None, None, None)),
    ],
)
def test_transfusion_outcomes_with_full_coverage(rows, expected):
    episode = extract_episode(*rows)

    assert (episode["transfusion"], episode["red_cells"], episode["plasma"]) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], (False, 0)),
        ([build_order(70)], (None, None)),
        ([build_order(12), build_transfusion(13)], (True, 300)),
        ([build_order(12), build_transfusion(13), build_order(70)], (True, None)),
    ],
)
def test_order_outside_intensive_care_makes_outcome_missing(rows, expected):
    episode = extract_episode(build_encounter("icu", 10, 40, "intensive_care"), *rows, coverage=INTENSIVE_CARE_COVERAGE)

    assert (episode["transfusion"], episode["red_cells"]) == expected


@pytest.mark.parametrize(("intensive_care_end", "expected"), [(5 * DAY, False), (4 * DAY, None)])
def test_absence_of_infusions_is_no_only_if_whole_stay_is_in_intensive_care(intensive_care_end, expected):
    intensive_care = build_encounter("icu", 0, intensive_care_end, "intensive_care")

    assert extract_episode(intensive_care, coverage=SourceCoverage("intensive_care"))["transfusion"] is expected


def test_unrecorded_administration_ends_window_and_counts_on_request():
    episode = extract_episode(
        build_order(2), build_haemoglobin(8, 9), coverage=INTENSIVE_CARE_COVERAGE, count_orders=True
    )

    assert (episode["transfusion"], episode["red_cells"], episode.get("haemoglobin")) == (True, None, None)


@pytest.mark.parametrize(("ml_per_unit", "expected"), [(None, None), ({"red_cells": 250}, 800)])
def test_mixed_amount_units_need_declared_volume(ml_per_unit, expected):
    episode = extract_episode(build_transfusion(2), build_transfusion(3, 2, "units"), ml_per_unit=ml_per_unit)

    assert episode["red_cells"] == expected


def test_outcomes_that_source_cannot_show_are_missing():
    episode = extract_episode(coverage=SourceCoverage())

    assert {episode[name] for name in ("transfusion", "red_cells", "intervention", "death", "readmission")} == {None}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (build_procedure("0W3P8ZZ", MIDNIGHT, encounter_id=None), (True, True, False, False)),
        (build_procedure("44.44", 30, "icd9proc"), (True, False, True, False)),
        (build_procedure("0DTF0ZZ", None), (True, False, False, True)),
        (build_procedure("0DB68ZX", 30), (False, False, False, False)),
        (build_procedure("0W3P8ZZ", 9 * DAY, encounter_id=None), (False, False, False, False)),
        (build_procedure("7", 30, "local", text="Variceal banding"), (None, None, None, None)),
    ],
)
def test_interventions_are_those_of_stay(row, expected):
    episode = extract_episode(row)

    kinds = ("", "endoscopic_", "radiological_", "surgical_")
    assert tuple(episode[f"{kind}intervention"] for kind in kinds) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([build_encounter(died=True)], (True, None)),
        ([build_row("patients", death_time=5 * DAY)], (True, None)),
        ([build_row("patients", death_time=5 * DAY + MIDNIGHT, is_death_date=True)], (True, None)),
        ([build_encounter(died=False), build_row("patients", death_time=5 * DAY + 3)], (False, False)),
        ([build_row("patients", death_time=9 * DAY)], (False, False)),
        ([build_row("patients", death_time=-50 * DAY)], (None, False)),
        ([build_encounter("next", 35 * DAY, 36 * DAY)], (False, True)),
        ([build_encounter("next", 35 * DAY + 1, 36 * DAY)], (False, False)),
        ([build_encounter("next", 9 * DAY, 9 * DAY + 3, "emergency")], (False, False)),
        ([build_encounter("next", 9 * DAY, 10 * DAY, None)], (False, None)),
        ([build_encounter(end=None)], (None, None)),
    ],
)
def test_death_and_readmission(rows, expected):
    episode = extract_episode(*rows)

    assert (episode["death"], episode["readmission"]) == expected


@pytest.mark.parametrize(("end_time", "expected"), [("2024-03-20", None), ("2024-04-20 10:00:00", False)])
def test_readmission_is_censored_at_end_of_source(end_time, expected):
    assert extract_episode(coverage=SourceCoverage(has_readmissions=True, end_time=end_time))["readmission"] is expected


@pytest.mark.parametrize(
    ("systolic_readings", "diastolic_readings", "expected"),
    [
        ([(90, 1), (120, 3)], [(60, 1), (80, 3)], (90, 60)),
        ([(90, 1)], [(60, 1.05)], (90, 60)),
        ([(90, 1), (120, 3)], [(80, 3)], (90, None)),
        ([(120, 3)], [(50, 1), (80, 3)], (120, 80)),
        ([(95, 1), (130, 1)], [(70, 1), (55, 1)], (95, None)),
        ([(95, 1), (130, 1)], [(70, 1), (70, 1)], (95, 70)),
        ([], [(60, 1)], (None, 60)),
    ],
)
def test_diastolic_pressure_is_from_reading_of_first_systolic(systolic_readings, diastolic_readings, expected):
    rows = [
        build_row("measurements", means=name, value=value, unit="mmHg", time=time)
        for name, readings in (("sbp", systolic_readings), ("dbp", diastolic_readings))
        for value, time in readings
    ]
    episode = extract_episode(*rows)
    assert (episode.get("sbp"), episode.get("dbp")) == expected
