"""Extraction from files, through the keys of a mapping file."""

import gzip
from pathlib import Path

import polars as pl
import pytest

import gibleed
from gibleed.exceptions import InputError
from gibleed.extraction.result import UnmappedCode
from gibleed.extraction.tables import reader
from gibleed.extraction.tables.engines import duckdb as duckdb_engine
from support.event_records import simulate_record
from support.event_tables import build_custom_tables, write_tables
from support.hospital_tables import (
    MAPPING,
    assert_expected_cohort,
    build_hospital_tables,
    extract_cohort,
    write_mapping,
)

_MINIMAL_MAPPING = """
[encounters.stays]
patient = "id"
encounter = "stay"
start = "start"
end = "end"
class = { value = "inpatient" }

[diagnoses.stays]
patient = "id"
encounter = "stay"
code = "icd"
system = { value = "icd" }
"""
_STAYS = "id,stay,start,end,icd\n1,10,2024-01-01 10:00,2024-01-03 10:00,K92.2\n"


def extract_texts(directory, mapping_text, **texts):
    """Extract from a CSV file for each of `texts`."""
    for name, text in texts.items():
        (directory / f"{name}.csv").write_text(text, encoding="utf-8")
    return extract_cohort(directory, directory, mapping_text)


def assert_error(directory, code, expected_text, mapping_text=MAPPING):
    with pytest.raises(InputError) as error_info:
        extract_cohort(directory, directory, mapping_text)
    assert set(error_info.value.codes) == {code}
    assert expected_text in str(error_info.value)


def test_extract_reads_mixed_files_in_small_batches_and_reports_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(duckdb_engine, "BATCH_ROW_COUNT", 2)
    tables = build_hospital_tables()
    directory = tmp_path / "export [2024]"
    directory.mkdir()
    tables["People"].write_csv(directory / "PEOPLE.TSV", separator="\t", include_bom=True, null_value="NULL")
    (directory / "visits.txt").write_bytes(tables["visits"].write_csv(separator="|").encode("utf-16"))
    tables["results"].write_parquet(directory / "results", partition_by="status")
    for index, part in enumerate(tables["codes"].iter_slices(2)):
        (directory / f"codes_{index:03}.csv.gz").write_bytes(gzip.compress(part.write_csv(separator=";").encode()))
    write_tables({"icu/vitals": tables["vitals"], "blood": tables["blood"]}, directory)
    steps = []
    assert_expected_cohort(extract_cohort(directory, tmp_path, progress=lambda *step: steps.append(step)))
    for stage in {step[0] for step in steps}:
        fractions = [count / total for name, count, total in steps if name == stage]
        assert fractions == sorted(fractions)
        assert fractions[-1] == 1


def test_extract_reads_local_encoding_decimal_commas_and_split_times(tmp_path):
    mapping_text = f"""
    encoding = "gb18030"
    decimal = ","
    {_MINIMAL_MAPPING}
    [measurements.labs]
    patient = "id"
    time = {{ column = "日期", time_of_day = "时间" }}
    code = "项目"
    value = {{ column = "结果", missing = 999 }}
    unit = "单位"
    [codes.labs]
    "血红蛋白" = "haemoglobin"
    PLT = "platelet_count"
    [[units]]
    variable = "haemoglobin"
    recorded = "克/分升"
    means = "g/dL"
    """
    rows = [
        "id;日期;时间;项目;结果;单位",
        "1.0;20240101;959;血红蛋白;999;克/分升",
        "1.0;20240101;1030;血红蛋白;8,2;克/分升",
        "1.0;20240101;1030;PLT;150.000;/uL",
    ]
    (tmp_path / "labs.csv").write_bytes("\n".join(rows).encode("gb18030"))
    episode = extract_texts(tmp_path, mapping_text, stays=_STAYS).episodes.row(0, named=True)
    assert (episode["haemoglobin"], episode["platelet_count"]) == (82, 150)
    assert_error(tmp_path, "source.undecodable", "labs.csv", mapping_text.replace('encoding = "gb18030"', ""))


def test_extract_keeps_leading_zeros_when_text_appears_late_in_file(tmp_path):
    # 053.10 is shingles, and 531.0 a bleeding ulcer.
    rows = [f"{index:05},{index},2024-01-01 10:00,2024-01-03 10:00,05310" for index in range(2, 30_000)]
    rows += ["00001,1,2024-01-01 10:00,2024-01-03 10:00,5310", "X1,X,2024-01-01 10:00,2024-01-03 10:00,K922"]
    cohort = extract_texts(tmp_path, _MINIMAL_MAPPING, stays="\n".join(["id,stay,start,end,icd", *rows]))
    assert cohort.episodes["patient_id"].to_list() == ["00001", "X1"]


def test_extract_ranks_code_columns_by_position(tmp_path):
    stays = (
        "id,stay,start,end,dx1,dx2\n1,10,2024-01-01 10:00,2024-01-03,K922,\n2,20,2024-01-01 10:00,2024-01-03,J189,K922"
    )
    mapping_text = _MINIMAL_MAPPING.replace('code = "icd"', 'code_columns = ["dx1", "dx2"]\nskip_unmapped = true')
    cohort = extract_texts(tmp_path, mapping_text, stays=stays)
    assert cohort.episodes["bleed_onset"].to_list() == ["presentation", "unknown"]


@pytest.mark.parametrize(
    ("coverage_text", "expected"), [("", [False, None]), ("coverage.end = 2025-01-01", [False] * 2)]
)
def test_extract_leaves_readmission_missing_after_last_encounter_if_no_end_is_stated(tmp_path, coverage_text, expected):
    mapping_text = f"""
    {coverage_text}
    [encounters.stays]
    patient = "id"
    encounter = "stay"
    class = {{ value = "inpatient" }}
    start = "arrived"
    end = "left"
    age = "age"
    [diagnoses.stays]
    patient = "id"
    encounter = "stay"
    code = "icd"
    system = {{ value = "icd" }}
    """
    stays = (
        "id,stay,arrived,left,age,icd\n"
        "A,1,2024-01-01 10:00,2024-01-05 10:00,70,K92.2\n"
        "B,2,2024-06-01 10:00,2024-06-05 10:00,70,K92.2\n"
    )
    cohort = extract_texts(tmp_path, mapping_text, stays=stays)
    assert cohort.episodes.sort("patient_id")["readmission"].to_list() == expected


def test_extract_gives_each_stay_its_own_clock_without_calendar(tmp_path):
    mapping_text = """
    [encounters.stays]
    patient = "id"
    encounter = "stay"
    start = { value = 0, unit = "minutes" }
    end = { column = "end", unit = "minutes" }
    age = "age"
    [diagnoses.stays]
    encounter = "stay"
    code = "icd"
    separator = ","
    system = { value = "icd" }
    [measurements.labs]
    encounter = "stay"
    time = { column = "minute", unit = "minutes" }
    columns.hb = { means = "haemoglobin", unit = "g/dL" }
    [measurements.unmapped]
    table = "labs"
    encounter = "stay"
    time = { column = "minute", unit = "minutes" }
    code = { value = "CRP" }
    value = "hb"
    """
    stays = 'id,stay,end,age,icd\nP,1,5000,> 89,"486, 578.9"\nP,2,5000,88,"578.9, K92.2"\n'
    labs = "stay,minute,hb\n1,-600,14\n1,60,8\n2,10,9\n"
    cohort = extract_texts(tmp_path, mapping_text, stays=stays, labs=labs)
    code = UnmappedCode("measurements", "unmapped", "CRP", "", "")
    assert (cohort.unmapped_codes[code], cohort.unmapped_patient_counts[code]) == (2, 1)
    rows = cohort.episodes.select("patient_id", "encounter_id", "age", "haemoglobin", "readmission").rows()
    assert rows == [("P", "1", 90, 80, None), ("P", "2", 88, 90, None)]


@pytest.mark.parametrize(
    ("options", "product", "expected"),
    [("", "PC01", None), ("skip_unmapped = true", "Saline", False), ("skip_unmapped = true", "Packed cells", None)],
)
def test_extract_does_not_read_unknown_product_as_no_transfusion(tmp_path, options, product, expected):
    mapping_text = f"""{_MINIMAL_MAPPING}
    [transfusions.blood]
    {options}
    patient = "id"
    time = "time"
    code = "product"
    [codes.blood]
    RBC = "red_cells"
    """
    cohort = extract_texts(tmp_path, mapping_text, stays=_STAYS, blood=f"id,time,product\n1,2024-01-01 12:00,{product}")
    assert cohort.episodes["transfusion"].to_list() == [expected]


def test_unmapped_lines_map_exactly_their_rows_when_all_are_appended(tmp_path):
    mapping_text = f"""{_MINIMAL_MAPPING}
    [measurements.labs]
    patient = "id"
    time = "time"
    code = "code"
    text = "name"
    value = "result"
    unit = "unit"
    [transfusions.blood]
    patient = "id"
    time = "time"
    code = "code"
    text = "name"
    """
    results = [",INR,1.9,", "Hb,Haemoglobin,72,g/L", "Hb,Hb,7.2,g/dL", "HB,Other,1,g/L", "Na*,Sodium,139,mmol/L"]
    labs = "\n".join(["id,time,code,name,result,unit", *(f"1,2024-01-01 11:00,{result}" for result in results)])
    blood = "id,time,code,name\n1,2024-01-01 12:00,04333,\n1,2024-01-01 12:00,,Albumin"
    extract_texts(tmp_path, mapping_text, stays=_STAYS, labs=labs, blood=blood)
    lines = "\n".join(gibleed.extract(tmp_path, mapping=write_mapping(tmp_path, mapping_text)).unmapped["mapping"])
    assert_error(tmp_path, "mapping.invalid_value", 'is still "?"', mapping_text + lines)
    # "Na*" must not become a pattern.
    labs += "\n1,2024-01-01 10:30,NaUrine,Urine sodium,120,mmol/L"
    cohort = extract_texts(tmp_path, mapping_text + lines.replace('"?"', '"ignore"'), labs=labs)
    assert cohort.episodes.select("inr", "haemoglobin", "sodium").row(0) == (1.9, 72, 139)
    assert cohort.episodes["transfusion"].to_list() == [None]
    assert [code.code for code in cohort.unmapped_codes] == ["NaUrine"]


@pytest.mark.parametrize("null_text", ["", "NULL", "\\N"])
def test_extract_reads_null_text_as_empty_in_filters_and_coverage(tmp_path, null_text):
    mapping_text = f"""{_MINIMAL_MAPPING}
    where.cancelled = ""
    [deaths.stays]
    patient = "id"
    time = "died"
    """
    stays = _STAYS.replace("icd", "icd,cancelled,died").replace("K92.2", f"K92.2,{null_text},{null_text}")
    assert extract_texts(tmp_path, mapping_text, stays=stays).episodes["death"].to_list() == [None]


def test_extract_leaves_outcomes_missing_for_empty_tables_and_unknown_codes(tmp_path):
    mapping_text = f"""{_MINIMAL_MAPPING}
    [transfusions.empty]
    patient = "id"
    time = "time"
    means = {{ value = "red_cells" }}
    [deaths.empty]
    patient = "id"
    time = "time"
    [procedures.operations]
    patient = "id"
    code = "opcs"
    """
    cohort = extract_texts(tmp_path, mapping_text, stays=_STAYS, empty="id,time\n", operations="id,opcs\n1,G43.2")
    assert cohort.episodes.select("transfusion", "death", "intervention").row(0) == (None, None, None)


def test_extract_leaves_outcomes_missing_if_identifiers_match_no_patient(tmp_path):
    mapping_text = f"""{_MINIMAL_MAPPING}
    [transfusions.events]
    patient = "id"
    time = "time"
    code = "product"
    [deaths.events]
    patient = "id"
    time = "time"
    [codes.events]
    RBC = "red_cells"
    """
    rows = [f"{index:05},{index},2024-01-01 10:00,2024-01-03 10:00,K922" for index in range(20)]
    stays = "\n".join(["id,stay,start,end,icd", *rows])
    cohort = extract_texts(tmp_path, mapping_text, stays=stays, events="id,time,product\n7,2024-01-02 10:00,RBC")
    assert cohort.episodes.select("transfusion", "death").unique().rows() == [(None, None)]


@pytest.mark.parametrize("name", ["id", "result"])
def test_extract_rejects_dates_as_identifiers_or_values(tmp_path, name):
    labs = pl.DataFrame({"id": [1], "time": ["2024-01-01 11:00"], "code": ["HB"], "result": [72]})
    labs.cast({name: pl.Date}).write_parquet(tmp_path / "labs.parquet")
    (tmp_path / "stays.csv").write_text(_STAYS)
    entry_text = '[measurements.labs]\npatient = "id"\ntime = "time"\ncode = "code"\nvalue = "result"'
    assert_error(tmp_path, "source.wrong_type", f'"{name}": has the type date', _MINIMAL_MAPPING + entry_text)


@pytest.mark.parametrize(("bleed_code", "expected"), [("K92.2", False), ("578.9", None)])
def test_extract_leaves_intervention_missing_if_procedures_lack_icd_edition(tmp_path, bleed_code, expected):
    mapping_text = f"""{_MINIMAL_MAPPING}
    [procedures.operations]
    patient = "id"
    code = "code"
    system = {{ value = "icd" }}
    """
    operations = "\n".join(["id,code", *(f"1,B{index:02}0ZZZ" for index in range(20))])
    cohort = extract_texts(tmp_path, mapping_text, stays=_STAYS.replace("K92.2", bleed_code), operations=operations)
    assert cohort.episodes["intervention"].to_list() == [expected]


_OMOP_TEXTS = {
    "person": "person_id,gender_concept_id,year_of_birth,month_of_birth\n-9007199254740993,8532,1950,6\n2,8507,1950,",
    "visit_occurrence": "person_id,visit_occurrence_id,visit_concept_id,visit_start_date,visit_start_datetime,"
    "visit_end_date\n-9007199254740993,1,9201,2024-01-01,2024-01-01 10:00:00,2024-01-04\n"
    "2,2,9201,2024-01-01,,2024-01-04",
    # The second source value is a local identifier that looks like the ICD-9 code of a bleed.
    "condition_occurrence": "person_id,visit_occurrence_id,condition_concept_id,condition_start_date,"
    "condition_source_value\n-9007199254740993,1,101,2024-01-01,local\n2,2,102,2024-01-01,5789",
    "concept": "concept_id\tconcept_name\tvocabulary_id\tconcept_code\n"
    '101\t"Rare" ulcer\tSNOMED\t1\n102\tCough\tSNOMED\t2\n103\tUpper bleed\tSNOMED\t37372002\n'
    "104\tLactate\tLOINC\t2524-7\n105\tDrug\tRxNorm\t5\n106\tWarfarin\tRxNorm\t11289\n",
    "concept_ancestor": "ancestor_concept_id,descendant_concept_id\n103,101\n106,105",
    "drug_exposure": "person_id,visit_occurrence_id,drug_concept_id,drug_exposure_start_date,drug_exposure_end_date\n"
    "-9007199254740993,,105,2023-12-20,2024-01-20",
    "measurement": "person_id,measurement_concept_id,measurement_date,measurement_datetime,operator_concept_id,"
    "value_as_number,unit_concept_id\n"
    "-9007199254740993,104,2024-01-01,2024-01-01 10:30:00,4172703,2.5,8753\n"
    "-9007199254740993,3013682,2024-01-01,2024-01-01 10:30:00,,28,8840\n"
    "-9007199254740993,3022217,2024-01-01,2024-01-01 10:30:00,4172704,9,8523\n"
    "-9007199254740993,3000963,2024-01-01,2024-01-01 10:30:00,,82,123456",
}


def test_extract_resolves_omop_concepts_ancestors_and_units(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_CONCEPT_BATCH_ROW_COUNT", 1)
    monkeypatch.setattr(duckdb_engine, "BATCH_ROW_COUNT", 1)
    cohort = extract_texts(tmp_path, 'extends = "omop"', **_OMOP_TEXTS)
    names = ("patient_id", "bleed_site", "lactate", "urea", "vitamin_k_antagonist", "transfusion")
    assert cohort.episodes.select(names).rows() == [("-9007199254740993", "upper", 2.5, 10, True, None)]
    assert cohort.episodes["age"].to_list() == [73]
    assert [(code.variable, code.unit) for code in cohort.unmapped_codes] == [("haemoglobin", "123456")]


@pytest.mark.parametrize(
    ("last_date", "coverage_text", "expected"),
    [("2024-01-20", "", None), ("2024-03-01", "", False), ("2024-01-20", "coverage.end = 2024-03-01", False)],
)
def test_extract_leaves_readmission_missing_after_last_observation_period(tmp_path, last_date, coverage_text, expected):
    names = ("person", "visit_occurrence", "condition_occurrence", "concept", "concept_ancestor")
    texts = {name: _OMOP_TEXTS[name] for name in names}
    periods = f"person_id,observation_period_end_date\n-9007199254740993,2024-01-04\n2,{last_date}\n3,9999-12-31"
    cohort = extract_texts(tmp_path, f'extends = "omop"\n{coverage_text}', observation_period=periods, **texts)
    assert cohort.episodes["readmission"].to_list() == [expected]


def test_extract_names_every_missing_table_and_column(tmp_path):
    tables = build_hospital_tables()
    tables["results"] = tables["results"].rename({"taken": "taken_at"})
    del tables["vitals"]
    with pytest.raises(InputError) as error_info:
        extract_cohort(write_tables(tables, tmp_path), tmp_path)
    assert error_info.value.codes == ("source.missing_column", "source.missing_table")
    assert '"taken_at"' in error_info.value.problems[0]


@pytest.mark.parametrize(
    ("table_name", "change", "code", "expected_text"),
    [
        ("People", pl.col("MRN").cast(pl.Float64), "source.wrong_type", '"mrn"'),
        ("visits", pl.col("arrived").dt.epoch("s"), "source.wrong_type", '"arrived"'),
        ("visits", pl.lit("Expired?").alias("died"), "source.wrong_type", "Expired?"),
        ("visits", pl.lit("A1").alias("visit"), "source.duplicate_key", '"visit"'),
        ("codes", pl.lit(578.9).alias("icd"), "source.wrong_type", '"icd"'),
        ("codes", pl.lit("J18.9").alias("icd"), "source.no_bleeds", '"codes.parquet"'),
        ("codes", pl.lit("first").alias("position"), "source.wrong_type", '"first"'),
        ("results", pl.concat_list("test"), "source.wrong_type", '"test"'),
        ("results", pl.lit("yesterday").alias("taken"), "source.wrong_type", '"yesterday"'),
    ],
)
def test_extract_rejects_invalid_column(tmp_path, table_name, change, code, expected_text):
    tables = build_hospital_tables()
    tables[table_name] = tables[table_name].with_columns(change)
    assert_error(write_tables(tables, tmp_path), code, expected_text)


@pytest.mark.parametrize(
    ("texts", "code", "expected_text"),
    [
        ({"stays.csv": _STAYS + "2,20\n"}, "source.unreadable_file", "stays.csv"),
        ({"stays.csv": _STAYS + '2,"20,,,\n3,30,,,\n'}, "source.unreadable_file", "stays.csv"),
        ({"stays.parquet": _STAYS}, "source.unreadable_file", "stays.parquet"),
        ({"stays.csv": _STAYS, "old/stays.csv": _STAYS}, "source.ambiguous_table", "old/stays.csv"),
        ({"stays/1.csv": _STAYS, "stays/2.csv": "id,stay\n"}, "source.inconsistent_files", "2.csv"),
        ({"stays.csv": _STAYS + "1,10,2024-06-01 10:00,,I10"}, "source.duplicate_key", '"10"'),
        ({"stays.csv": _STAYS.replace("end", "ID")}, "source.duplicate_column", "id"),
        ({"stays.csv": _STAYS.replace("2024-01-01", "01/02/2024")}, "source.ambiguous_date", "date_order"),
        ({"stays.csv": _STAYS.replace("01 10:00", "01 10:00Z")}, "source.mixed_time_zones", "time_zone"),
        ({"stays.csv": _STAYS.replace("\n1,", "\n1.2E+17,")}, "source.wrong_type", "1.2E+17"),
    ],
)
def test_extract_rejects_invalid_file(tmp_path, texts, code, expected_text):
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert_error(tmp_path, code, expected_text, _MINIMAL_MAPPING)


def test_extract_rejects_truncated_gzip_file(tmp_path):
    content = gzip.compress((_STAYS + "2,20,2024-01-01 10:00,2024-01-03 10:00,I10\n" * 200_000).encode())
    (tmp_path / "stays.csv.gz").write_bytes(content[: len(content) // 2])
    assert_error(tmp_path, "source.unreadable_file", "", _MINIMAL_MAPPING)


def test_documented_example_returns_simulated_cohort(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "reference" / "mapping-file.md").read_text(encoding="utf-8")
    record = simulate_record(12)
    source = write_tables(build_custom_tables(record), tmp_path, ".csv")
    episodes = extract_cohort(source, tmp_path, page.split("```toml")[1].partition("```")[0]).episodes
    for name in ("haemoglobin", "urea", "transfusion"):
        assert episodes[name].to_list() == pytest.approx(record.expected[name].to_list(), rel=1e-3)


def test_extract_takes_both_pressures_from_one_row(tmp_path):
    mapping_text = f"""{_MINIMAL_MAPPING}
[measurements.vitals]
patient = "id"
time = "time"
columns.systolic = {{ means = "sbp", unit = "mmHg" }}
columns.diastolic = {{ means = "dbp", unit = "mmHg" }}
"""
    vitals = "id,time,systolic,diastolic\n1,2024-01-01 11:00,130,55\n1,2024-01-01 11:00,95,70\n"
    episodes = extract_texts(tmp_path, mapping_text, stays=_STAYS, vitals=vitals).episodes
    assert episodes.select("sbp", "dbp").row(0) == (95, 70)
