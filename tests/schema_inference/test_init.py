import tomllib
from collections import Counter

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

import gibleed
from gibleed.cohort.loading import load_cohort
from gibleed.schema_inference.rendering import format_toml_line
from gibleed.study.loader import load_study
from support.diagnostics import raises_input_error

ROW_COUNT = 200


@pytest.fixture(scope="module")
def patients():
    return (
        gibleed.simulate(patients=2 * ROW_COUNT, sites=2, seed=3)
        .frame.drop_nulls(["sbp", "dbp", "haemoglobin"])
        .head(ROW_COUNT)
    )


def answer_questions(path, proposal):
    """Remove the # from the first line of each question, as a user would."""
    text = path.read_text(encoding="utf-8")
    for question in proposal.doubts:
        line = format_toml_line(question.lines[0])
        assert f"\n# {line}\n" in text
        text = text.replace(f"\n# {line}\n", f"\n{line}\n", 1)
    path.write_text(text, encoding="utf-8")


def propose_entries(columns, header=None, **options):
    frame = pl.DataFrame({name: np.resize(np.array(cells), ROW_COUNT) for name, cells in columns.items()})
    return [
        entry for entry in gibleed.init(frame, **options).entries if entry.header == (header or next(iter(columns)))
    ]


def list_choices(entry, *keys):
    return [(line.name, *(line.value.get(key) for key in keys)) for line in entry.lines]


def test_init_proposes_correct_study_for_irregular_workbook(tmp_path, patients):
    rows = range(ROW_COUNT)
    columns = {
        "Patient name": [f"Zyx{row} Qwerty" for row in rows],
        "Hospital No": [f"RX{70001 + 13 * row}" for row in rows],
        "DOB": [f"19{30 + row % 60}-01-{1 + row % 28:02}" for row in rows],
        "Hospital": patients["site"],
        "Date of admission": [f"{1 + row % 12:02}/{1 + row % 11:02}/2024" for row in rows],
        "Age (yrs)": [">89" if age > 89 else age for age in patients["age"]],
        "Sex (1=F, 2=M)": patients["sex"].replace_strict({"female": 1, "male": 2}),
        "BP": patients["sbp"].cast(pl.String) + "/" + patients["dbp"].cast(pl.String),
        "Pulse": [999 if row % 20 == 0 else pulse for row, pulse in enumerate(patients["heart_rate"])],
        "Admission Hb [g/dL]": patients["haemoglobin"] / 10,
        "Lowest Hb": patients["haemoglobin"] / 11,
        "Urea": patients["urea"],
        "PT": patients["pt"],
        "Melena": 2 - patients["melaena"],
        "ASA": patients["aspirin"].replace_strict({0: "N", 1: "Y"}),
        "Frailty": [row % 9 + 1 for row in rows],
        "Comments": [f"Seen by Zyx{row}" for row in rows],
        "OGD": [row % 2 for row in rows],
        "Final diagnosis": patients["cause"],
        "Transfused?": patients["transfusion"].replace_strict({0: "no", 1: "yes"}),
        "Units transfused": patients["red_cells"].replace(0, None),
        "LOS": patients["length_of_stay"],
    }
    with xlsxwriter.Workbook(tmp_path / "audit.xlsx") as book:
        book.add_worksheet("About").write(0, 0, "An audit")
        sheet = book.add_worksheet("Data")
        sheet.write(0, 0, "Upper GI bleeding, 2024")
        for column_index, (header, cells) in enumerate(columns.items()):
            sheet.write_column(2, column_index, [header, *cells])
    study = tmp_path / "studies" / "study.toml"
    proposal = gibleed.init(tmp_path / "audit.xlsx", study)

    assert [question.header for question in proposal.doubts] == [
        "Date of admission",
        "Urea",
        "PT",
        "Melena",
        "ASA",
        "Units transfused",
    ]
    assert list(load_study(study).predictors) == ["age", "sex", "sbp", "dbp", "heart_rate", "haemoglobin"]
    excluded_headers = {entry.header for entry in proposal.entries if entry.status == "left_out"}
    assert excluded_headers == {"Patient name", "DOB", "Lowest Hb", "Comments", "OGD", "LOS"}
    assert '# frailty = { column = "Frailty", type = "number" }' in proposal.study
    assert 'file = "../audit.xlsx"' in proposal.study
    assert not any(cell in proposal.study.lower() for cell in ("zyx", "qwerty", "rx7", "/2024", "-01-"))

    answer_questions(study, proposal)
    loaded = load_cohort(study)
    data = loaded.study.data
    cohort = loaded.cohort
    assert (data.patient, data.site, data.cause, data.bleed) == ("Hospital No", "Hospital", "Final diagnosis", "upper")
    for name in ("sbp", "dbp", "haemoglobin", "urea", "pt", "melaena", "aspirin"):
        np.testing.assert_allclose(cohort.patients.get_column(name), patients[name].to_numpy())
    np.testing.assert_array_equal(cohort.patients.get_column("sex"), patients["sex"] == "male")
    np.testing.assert_array_equal(cohort.doses["red_cells"], patients["red_cells"])
    assert np.isnan(cohort.patients.get_column("heart_rate")).sum() == 10


@pytest.mark.parametrize(
    ("header", "cells", "status", "units"),
    [
        ("Hb", [85, 110, 130], "used", ["g/L"]),
        ("Hb", [9.5, 12.0, 14.1], "used", ["g/dL"]),
        ("Hb", [6.1, 8.2, 9.9], "ambiguous", ["g/dL", "mmol/L"]),
        ("Hb (mmol/L)", [6.1, 8.2, 9.9], "used", ["mmol/L"]),
        ("Hb", ["6.1 g/dL", "8.2 g/dL", "9.9 g/dL"], "used", ["g/dL"]),
        ("Hb (g/L)", [9.5, 12.0, 14.1], "ambiguous", ["g/dL"]),
        ("Hb", ["9,5", "12,0", "14,1"], "used", ["g/dL"]),
        ("BUN", [12, 21, 40], "ambiguous", ["mg/dL BUN", "mmol/L", "mg/dL urea"]),
        ("Urea (mg/dL)", [25, 45, 80], "ambiguous", ["mg/dL urea", "mg/dL BUN"]),
        ("Urea (mg/dL)", [45, 80, 120], "ambiguous", ["mg/dL urea", "mg/dL BUN"]),
        ("BUN", [45, 80, 120], "ambiguous", ["mg/dL BUN", "mg/dL urea"]),
        ("Creatinine", [0.7, 1.1, 2.4], "used", ["mg/dL"]),
        ("Temp", [97.9, 98.6, 101.2], "used", ["°F"]),
        ("Na", [131, 138, 141], "used", ["mmol/L"]),
        ("PLT", [88, 213, 307], "used", ["10^9/L"]),
    ],
)
def test_init_sets_unit_only_if_one_fits(header, cells, status, units):
    (entry,) = propose_entries({header: cells})
    assert (entry.status, [line.value["unit"] for line in entry.lines]) == (status, units)


@pytest.mark.parametrize(
    ("header", "cells", "names"),
    [
        ("PT", [11.5, 13.2, 19.0], {"pt"}),
        ("PT", [22, 31, 38], {"pt", "pt_activity"}),
        ("RBC", [2, 3, 4], {"rbc_count", "red_cells"}),
        ("ASA", [1, 2, 2], {"aspirin", "asa_class"}),
        ("ASA", ["II", "III", "IV"], {"asa_class"}),
    ],
)
def test_init_always_asks_about_ambiguous_headers(header, cells, names):
    (entry,) = propose_entries({header: cells})
    assert (entry.status, {line.name for line in entry.lines}) == ("ambiguous", names)


def test_init_asks_about_codes_unless_header_has_legend():
    assert list_choices(*propose_entries({"Syncope": [1, 2]}), "yes", "no") == [
        ("syncope", [1], [2]),
        ("syncope", [2], [1]),
    ]
    assert list_choices(*propose_entries({"Syncope (0=yes, 1=no)": [0, 1]}), "yes", "no") == [("syncope", [0], [1])]
    assert list_choices(*propose_entries({"Syncope": [0, 1, 9]}), "missing", "yes") == [
        ("syncope", [9], None),
        ("syncope", None, [1, 9]),
    ]
    (sex,) = propose_entries({"Gender": [0, 1]})
    assert (sex.status, {line.value["levels"]["1"] for line in sex.lines}) == ("ambiguous", {"male", "female"})
    assert list_choices(*propose_entries({"Male": [0, 1]}), "levels") == [("sex", {"0": "female", "1": "male"})]
    (count,) = propose_entries({"Platelet count": [150, 220, 301, 999]})
    assert list_choices(count, "missing", "confirmed") == [
        ("platelet_count", [999], None),
        ("platelet_count", None, True),
    ]


def test_init_does_not_take_value_with_stated_unit_for_code():
    typical_cells = ["7.1", "8.4", "9.5", "10.2", "11.8", "13.1"] * 3
    assert list_choices(*propose_entries({"Hb (g/dL)": [*typical_cells, "99 g/L"]}), "missing") == [
        ("haemoglobin", None)
    ]
    assert list_choices(*propose_entries({"Hb (g/dL)": [*typical_cells, "99 g/dL"]}), "missing") == [
        ("haemoglobin", [99])
    ]


def test_init_lets_values_override_header():
    assert list_choices(*propose_entries({"cTnI": np.linspace(0.01, 3, 50)}), "type") == [("ctni", "number")]
    assert list_choices(*propose_entries({"Age": ["young", "old", "middling"]}), "type") == [("age_2", "category")]
    assert list_choices(*propose_entries({"Site": ["Stomach", "Duodenum"]}), "type") == [("site_2", "category")]
    dose, outcome = propose_entries({"Transfusion": [0, 0, 2, 3, 6]}, dose_unit="UK")
    assert list_choices(dose, "unit") == [("red_cells", "UK unit")]
    assert list_choices(outcome, "above") == [("transfusion", 0)]
    assert list_choices(*propose_entries({"PRBC": ["Y", "N"]})) == [("transfusion",)]
    assert propose_entries({"FFP": ["Y", "N"]})[0].status == "left_out"


def test_init_asks_which_of_two_columns_is_the_variable():
    (entry,) = propose_entries({"Clopidogrel": [0, 1], "Ticagrelor": [0, 0, 1]})
    assert list_choices(entry, "column") == [
        ("other_antiplatelet", "Clopidogrel"),
        ("other_antiplatelet", "Ticagrelor"),
    ]


def test_init_adds_when_only_if_dose_follows_transfusion():
    columns = {"RBC units": [0, 0, 2, 4], "FFP (mL)": [0, 500, 0, 750], "Transfused": [0, 0, 1, 1]}
    assert list_choices(*propose_entries(columns, dose_unit="Chinese"), "unit", "when") == [
        ("red_cells", "Chinese unit", "transfusion")
    ]
    assert list_choices(*propose_entries(columns, "FFP (mL)"), "ml_per_unit", "when") == [
        ("plasma", 250, None),
        ("plasma", 100, None),
    ]


def test_init_detects_sites_in_different_units(tmp_path, patients):
    scale = pl.when(site="B").then(0.1).otherwise(1)
    patients.select("site", "transfusion", Hb=(pl.col("haemoglobin") * scale).round(1)).write_csv(tmp_path / "both.csv")
    proposal = gibleed.init(tmp_path / "both.csv", tmp_path / "study.toml")
    assert "different units" in proposal.doubts[0].note
    answer_questions(tmp_path / "study.toml", proposal)
    np.testing.assert_allclose(
        load_cohort(tmp_path / "study.toml").cohort.patients.get_column("haemoglobin"), patients["haemoglobin"]
    )


def test_init_keeps_headers_and_units_per_file(run_cli, tmp_path, patients):
    north = patients.head(100).with_row_index("ID")
    south = patients.tail(100).with_row_index("ID")
    north.select("ID", "age", "haemoglobin", "urea", "albumin", "transfusion").write_csv(tmp_path / "north.csv")
    south.select(
        "ID",
        pl.col("age").alias("年龄"),
        (pl.col("haemoglobin") / 10).alias("Hgb (g/dL)"),
        (pl.col("urea") * 2.8).alias("BUN mg/dL"),
        Transfused="transfusion",
    ).write_csv(tmp_path / "south.csv", separator=";")
    study = tmp_path / "study.toml"
    proposal = gibleed.init([tmp_path / "north.csv", tmp_path / "south.csv"], study)
    assert run_cli("check", study).exit_code == 0
    answer_questions(study, proposal)
    cohort = load_cohort(study).cohort
    assert cohort.group_labels["site"].tolist() == ["north"] * 100 + ["south"] * 100
    assert len(set(cohort.patient_ids)) == ROW_COUNT
    for name in ("age", "haemoglobin", "urea"):
        np.testing.assert_allclose(cohort.patients.get_column(name), patients[name].to_numpy())
    assert np.isnan(cohort.patients.get_column("albumin")[100:]).all()


def test_init_excludes_variable_with_opposite_codes_between_files(tmp_path):
    for name, header in (("a", "Sex (1=M; 2=F)"), ("b", "Sex (1=F; 2=M)")):
        pl.DataFrame({header: [1, 2] * 10, "Age": range(40, 60)}).write_csv(tmp_path / f"{name}.csv")
    proposal = gibleed.init([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert list(proposal.get_used_lines("predictors")) == ["age"]
    assert "opposite ways" in proposal.study


def test_init_never_quotes_rare_word():
    (entry,) = propose_entries({"Smoker": ["no"] * 150 + ["former"] * 49 + ["mr zyx"]})
    assert "former" in repr(entry)
    assert "zyx" not in repr(entry)


def test_init_rejects_file_without_headers(tmp_path, patients):
    patients.select("patient", "date", "age", "sex", "sbp").write_csv(tmp_path / "bare.csv", include_header=False)
    with raises_input_error("file.missing_header_row"):
        gibleed.init(tmp_path / "bare.csv")


def test_init_command_prints_next_step_and_never_overwrites(run_cli, tmp_path, patients):
    patients.write_csv(data := tmp_path / "cohort.csv")
    result = run_cli("init", data, "-o", study := tmp_path / "study.toml", "--bleed", "upper")
    assert result.exit_code == 0
    assert "Whose units of blood?" in result.stdout
    assert f"gibleed check {study}" in result.stdout
    study.write_text("mine")
    assert (run_cli("init", data, "-o", study).exit_code, study.read_text()) == (1, "mine")
    for arguments in ([data, "-o", data], [tmp_path / "none.csv"], [data, data], [data, "--dose-unit", "pints"]):
        assert run_cli("init", "-o", tmp_path / "other.toml", *arguments).exit_code == 1
    assert not (tmp_path / "other.toml").exists()


HEADERS = st.sampled_from(["Hb", "PT", "RBC", "ASA", "BP", "Sex", "Died", "FFP", "Site", "Date", "MRN", "Transfused"])
CELLS = st.sampled_from(["", "0", "1", "2", "9", "999", "-1", "8.2", "120/80", "y", "no", "3/4/24", 'a"\n#', "1e400"])
UNUSABLE_TABLE_CODES = {"file.missing_header_row", "file.offset_headers", "file.no_data_rows", "file.empty"}
COLUMNS = st.lists(CELLS, min_size=1, max_size=4).map(lambda cells: (cells * 12)[:12])


def test_init_offers_only_lines_that_make_valid_study():
    validated_counts = Counter()

    @settings(max_examples=150)
    @given(st.dictionaries(HEADERS | st.text(min_size=1, max_size=12), COLUMNS, min_size=1, max_size=6))
    @example({"simulated": ["yes", "no"] * 10, "status": ["yes", "no"] * 10})
    def check_table(columns):
        try:
            proposal = gibleed.init(pl.DataFrame(columns))
        except gibleed.InputError as error:
            # Only a table without usable headers or data may be rejected. It does not count towards `max_examples`.
            assert set(error.codes) <= UNUSABLE_TABLE_CODES, error
            reject()
        study = tomllib.loads(proposal.study)
        load_study(study)
        validated_counts["tables"] += 1
        for entry in proposal.entries:
            for line in entry.lines:
                table = study[line.table] | tomllib.loads(format_toml_line(line))
                outcomes = {"transfusion": "any"} | study["outcomes"]
                load_study(study | {"outcomes": outcomes, line.table: table})
                if entry.header:
                    validated_counts[entry.status] += 1

    check_table()

    assert validated_counts["tables"] >= 150
    assert min(validated_counts[status] for status in ("used", "ambiguous", "offered")) > 0


def test_init_merges_doses_in_units_and_millilitres(tmp_path):
    pl.DataFrame({"Age": range(40, 80), "FFP units": [0, 2] * 20}).write_csv(tmp_path / "a.csv")
    pl.DataFrame({"Age": range(40, 80), "FFP (mL)": [0, 750] * 20}).write_csv(tmp_path / "b.csv")
    proposal = gibleed.init([tmp_path / "b.csv", tmp_path / "a.csv"], tmp_path / "study.toml", dose_unit="UK")
    assert not proposal.get_used_lines("doses")
    answer_questions(tmp_path / "study.toml", proposal)
    assert load_cohort(tmp_path / "study.toml").cohort.doses["plasma"].tolist() == [0, 3] * 20 + [0, 2] * 20


def test_init_does_not_offer_treatments_as_predictors():
    assert [line.table for line in propose_entries({"Endoscopic therapy": ["Y", "N"]})[0].lines] == ["outcomes"]
    assert propose_entries({"Previous endoscopy": ["Y", "N"]})[0].status == "offered"
    assert list_choices(*propose_entries({"Outcome": ["alive", "alive", "dead"]}), "yes")[0] == ("death", ["dead"])


def get_open_question_message(study):
    diagnostics = gibleed.check(study).findings
    return "".join(diagnostic.message for diagnostic in diagnostics if diagnostic.code == "study.unanswered_questions")


def test_check_reports_open_questions_until_answered_or_deleted(tmp_path):
    frame = pl.DataFrame({"Age": range(40, 80), "Hb": [7.9, 9.1] * 20, "PT": [12, 15] * 20, "Died": [0, 1] * 20})
    frame.write_csv(tmp_path / "a.csv")
    study = tmp_path / "study.toml"
    text = gibleed.init(tmp_path / "a.csv", study).study
    assert "2 unanswered questions" in get_open_question_message(study)
    line = text.partition('# SETTLE "Hb"')[0].count("\n") + 1
    assert f'"Hb" (line {line})' in get_open_question_message(study)
    # Training reads the study first, and loads the cohort from that.
    assert load_cohort(load_study(study)).diagnostics[0].code == "study.unanswered_questions"
    text = text.replace("[predictors]", '[predictors]\nhaemoglobin = { column = "hb", unit = "g/dL" }')
    study.write_text(text, encoding="utf-8")
    assert "1 unanswered question," in get_open_question_message(study)
    study.write_text(text.replace('# SETTLE "PT"', "# Omitted"), encoding="utf-8")
    assert not get_open_question_message(study)


def test_init_choice_applies_to_every_file(tmp_path):
    pl.DataFrame({"Age": range(40, 80), "Hb": [7.9, 9.1] * 20, "PT": [12, 15] * 20}).write_csv(tmp_path / "a.csv")
    pl.DataFrame({"Age": range(40, 80), "HGB (g/L)": [79, 91] * 20}).write_csv(tmp_path / "b.csv")
    study = tmp_path / "study.toml"
    text = gibleed.init([tmp_path / "a.csv", tmp_path / "b.csv"], study).study
    assert not gibleed.check(study).stopped
    for line in ('haemoglobin = { column = "Hb", unit = "g/dL" }', 'pt = { column = "PT"'):
        text = text.replace(f"# {line}", line)
    study.write_text(text, encoding="utf-8")
    loaded_patients = load_cohort(study).cohort.patients
    assert loaded_patients.get_column("haemoglobin").tolist() == [79, 91] * 40
    assert np.isnan(loaded_patients.get_column("pt")).tolist() == [False] * 40 + [True] * 40


def test_check_reports_open_unit_question_of_one_file(tmp_path):
    for name, header, cells in (("a", "Hb", [7.9, 9.1]), ("b", "Hgb", [6.1, 7.3])):
        pl.DataFrame({header: cells * 20, "Died": [0, 1] * 20}).write_csv(tmp_path / f"{name}.csv")
    study = tmp_path / "study.toml"
    line = 'haemoglobin = { column = "Hb", unit = "g/dL" }'
    text = gibleed.init([tmp_path / "a.csv", tmp_path / "b.csv"], study).study
    study.write_text(text.replace(f"# {line}", line), encoding="utf-8")
    assert "haemoglobin (line" in get_open_question_message(study)


@pytest.mark.parametrize(
    ("header", "name"), [("BDIAB", "diabetes"), ("VASP7", "aspirin"), ("CIRR", "cirrhosis"), ("REBL30", "rebleeding")]
)
def test_init_asks_about_abbreviated_header(header, name):
    (entry,) = propose_entries({header: ["Y", "N"]})
    assert (entry.status, list_choices(entry)) == ("ambiguous", [(name,)])


def test_init_handles_checkbox_marks_and_counts_per_microlitre():
    assert list_choices(*propose_entries({"Melaena": ["x", ""]}), "yes", "no") == [
        ("melaena", ["x"], [""]),
        ("melaena", ["x"], None),
    ]
    assert list_choices(*propose_entries({"Platelets": [90_000, 250_000]}), "unit") == [("platelet_count", "/µL")]


def test_init_offers_notes_without_quoting_them(run_cli, tmp_path):
    phrases = ("black tarry stools, fainted", "no melaena, on warfarin", "fainted at home")
    notes = [f"Zebedee{row}: {phrases[row % 3]}" for row in range(150)]
    columns = {"ED note": notes, "Discharge summary": notes, "Comment": [f"bay {row} moved" for row in range(150)]}
    pl.DataFrame(columns | {"Age": np.arange(150) % 60 + 20, "Syncope": ["yes", "no"] * 75}).write_csv(
        tmp_path / "ward.csv"
    )
    study = tmp_path / "study.toml"
    assert '"ED note" (offered)' in run_cli("init", tmp_path / "ward.csv", "-o", study).stdout
    text = study.read_text(encoding="utf-8")
    assert "zebedee" not in text.casefold() and load_study(study).notes is None
    offer = text.partition("# From free text")[2].partition("\n\n")[0].partition("\n")[2]
    study.write_text(text.replace(offer, offer.replace("# ", "")), encoding="utf-8")
    loaded = load_cohort(study)
    assert loaded.study.notes.column == ["ED note"]
    assert set(loaded.study.predictors) == {"age", "syncope", "melaena", "vitamin_k_antagonist"}
    np.testing.assert_array_equal(loaded.cohort.patients.get_column("melaena")[:3], [1, 0, np.nan])


@pytest.mark.parametrize("bleed", ["upper", "lower"])
def test_init_marks_simulated_table(run_cli, tmp_path, bleed):
    gibleed.simulate(bleed, 60, output=tmp_path / "practice.csv")
    # The table alone must show it.
    (tmp_path / "practice.toml").unlink()
    result = run_cli("init", tmp_path / "practice.csv", "-o", tmp_path / "study.toml")
    assert load_study(tmp_path / "study.toml").data.simulated
    assert "Simulated" in result.stdout


def test_init_does_not_mark_real_patients_as_simulated(patients):
    with_simulated_headers = patients.with_columns(patient=pl.int_range(ROW_COUNT) + 70001)
    with_simulated_identifiers = patients.select("patient", "site", "date", "age", "sex", "haemoglobin", "transfusion")
    for frame in (with_simulated_headers, with_simulated_identifiers):
        assert "simulated" not in tomllib.loads(gibleed.init(frame).study)["data"]
