import re
from datetime import date

import numpy as np
import polars as pl
import pytest

from gibleed.cohort.loading import check_cohort, load_cohort
from support.diagnostics import get_codes, raises_input_error
from support.small_study import build_frame, build_study, collect_codes, collect_messages, find_message, replace_cells

HB = {"column": "Hb", "unit": "g/L"}
RBC = {"column": "RBC", "unit": "unit", "when": "transfusion"}
AT_B = pl.col("Hospital") == "B"


def test_load_cohort_reports_nothing_for_clean_data():
    frame = build_frame()
    loaded = load_cohort(build_study(data={"date": "Year"}, validation={"holdout": {"from": 2023}}), frame)
    cohort = loaded.cohort
    assert loaded.diagnostics == ()
    assert cohort.row_numbers.tolist() == list(range(1, 201))
    assert cohort.doses["red_cells"].tolist() == frame["RBC"].fill_null(0).to_list()
    assert cohort.holdout_mask.tolist() == (frame["Year"] == 2023).to_list()
    assert cohort.group_labels["period"].tolist() == frame["Year"].cast(pl.String).to_list()
    np.testing.assert_allclose(cohort.patients.values["shock_index"], frame["Pulse"] / frame["SBP"], atol=1e-6)


def test_load_cohort_reads_irregular_export_like_clean_data(tmp_path):
    frame = build_frame(Hb=pl.col("Hb") / 10).rename({"Hb": "血红蛋白", "SBP": "SBP [mmHg]"})
    text = frame.with_columns(pl.col("Melena").replace({"yes": "是", "no": "否"})).write_csv(
        separator=";", decimal_comma=True
    )
    (tmp_path / "irregular.csv").write_bytes(f"消化道出血登记表\n\n{text.upper()}\n;;\n".encode("gbk"))
    headers = {"haemoglobin": {"column": "血红蛋白", "unit": "g/dL"}, "sbp": {"column": "SBP [mmHg]", "unit": "mmHg"}}
    irregular = load_cohort(build_study(predictors=headers), tmp_path / "irregular.csv")
    clean = load_cohort(build_study(), build_frame())
    np.testing.assert_equal(irregular.cohort.patients.values, clean.cohort.patients.values)
    np.testing.assert_equal(irregular.cohort.doses, clean.cohort.doses)


def test_load_cohort_raises_all_errors_together():
    frame = build_frame(Hb=pl.col("Hb") / 10, Melena=pl.col("Melena").replace({"yes": "1", "no": "2"}))
    with raises_input_error("columns.not_found", "units.implausible_median", "codes.ambiguous_ones_and_twos") as caught:
        load_cohort(build_study(), frame.rename({"Pulse": "Pulse rate", "Age": "Ages"}))
    assert len(caught.value.problems) == 4
    for expected_text in ('"Ages"', '`unit = "g/dL"`', "yes = [1], no = [2]", '"Pulse" for heart_rate'):
        assert expected_text in str(caught.value)


def test_check_cohort_rejects_different_columns_with_one_header(tmp_path):
    (tmp_path / "twice.csv").write_text(build_frame().write_csv().replace("Year", "Hb"))
    assert re.search(r'\bC and E\b.*"Hb"', find_message(tmp_path / "twice.csv", "columns.duplicate_header"))


def test_load_cohort_reads_bounds_and_converts_units_in_cells():
    frame = replace_cells(
        replace_cells(build_frame(), "Age", {0: ">89", 1: "> 89"}), "Hb", {0: "8.2 g/dL", 1: "82g/l", 2: "8 mmHg"}
    )
    loaded = load_cohort(build_study(), frame)
    assert loaded.cohort.patients.values["age"][:2].tolist() == [89, 89]
    np.testing.assert_array_equal(loaded.cohort.patients.values["haemoglobin"][:3], [82, 82, np.nan])
    assert "2 values of age" in find_message(frame, "cells.bounded_values", "note")


@pytest.mark.parametrize(("scale", "expected_count"), [(1e-9, 1), (1e-7, 0), (1, 0), (0, 0)])
def test_load_cohort_warns_when_most_values_round_to_zero(scale, expected_count):
    frame = build_frame(Marker=pl.Series(np.linspace(0, 100, 200) * scale))
    study = build_study(predictors={"marker": {"column": "Marker", "type": "number"}})
    codes = [diagnostic.code for diagnostic in load_cohort(study, frame).diagnostics]
    assert codes.count("cells.rounded_to_zero") == expected_count


def test_load_cohort_reads_none_as_value_and_na_as_header(tmp_path):
    frame = build_frame(Na=pl.lit(140), Drug=pl.Series(["None", "Warfarin", "Rivaroxaban", "NA"] * 50))
    frame.write_csv(tmp_path / "cohort.csv")
    predictors = {"sodium": {"column": "Na"}, "anticoagulant": {"column": "Drug"}}
    values = load_cohort(build_study(predictors=predictors), tmp_path / "cohort.csv").cohort.patients.values
    assert values["sodium"][0] == 140
    np.testing.assert_array_equal(values["anticoagulant"][:4], [0, 1, 1, np.nan])


def test_check_cohort_tolerates_two_percent_invalid_cells():
    frame = replace_cells(build_frame(), "Hb", dict.fromkeys(range(4), "850"))
    assert np.isnan(load_cohort(build_study(), frame).cohort.patients.values["haemoglobin"]).sum() == 4
    assert 'row 4, "Hb": 850 g/L' in find_message(frame, "cells.invalid_values", "warning")
    assert "5 cells of haemoglobin" in find_message(replace_cells(frame, "Hb", {4: "high"}), "cells.invalid_values")


def test_load_cohort_warns_of_invalid_data_when_tolerated():
    frame = replace_cells(build_frame(Hb=pl.col("Hb") / 10), "SBP", dict.fromkeys(range(20), "unreadable"))
    frame = frame.with_columns(Transfused=pl.lit(None, pl.Int64))
    expected_codes = ["units.implausible_median", "cells.invalid_values", "outcomes.all_missing"]
    with raises_input_error(*expected_codes):
        load_cohort(build_study(), frame, training=False)

    diagnostics = load_cohort(build_study(), frame, training=False, tolerate_invalid_data=True).diagnostics

    assert set(expected_codes) <= set(get_codes(diagnostics, "warning"))
    assert not any("too many" in diagnostic.summary + diagnostic.message for diagnostic in diagnostics)
    with raises_input_error("columns.not_found"):
        load_cohort(build_study(), frame.drop("Age"), training=False, tolerate_invalid_data=True)


def test_check_cohort_result_views_quote_no_cell():
    result = check_cohort(build_study(), replace_cells(build_frame(), "Hb", {0: "Mr Secret"}))
    assert repr(result) == "CohortCheckResult(stopped=False, eligible_rows=200, errors=0, warnings=1)"
    assert "cells.invalid_values" in result._repr_html_()
    assert "Secret" not in result._repr_html_()


def test_check_cohort_summaries_contain_no_cell_or_row():
    frame = replace_cells(replace_cells(build_frame(), "Hb", {122: "Mr Secret"}), "SBP", {122: "4321"})
    diagnostics = check_cohort(build_study(), pl.concat([frame, frame[122:140]])).findings
    assert {diagnostic.topic for diagnostic in diagnostics} >= {"cells", "duplicates"}
    for word in ("Secret", "4321", "123"):
        assert any(word in diagnostic.message for diagnostic in diagnostics)
        assert not any(word in diagnostic.summary for diagnostic in diagnostics)


def test_load_cohort_needs_codes_for_ones_and_twos():
    frame = build_frame(Transfused=pl.col("Transfused") + 1)
    assert "yes = [1], no = [2]" in find_message(frame, "codes.ambiguous_ones_and_twos")
    coded_study = build_study(outcomes={"transfusion": {"column": "Transfused", "yes": [2], "no": [1]}})
    assert (
        load_cohort(coded_study, frame).cohort.outcomes["transfusion"].tolist() == build_frame()["Transfused"].to_list()
    )


def test_load_cohort_needs_levels_for_numbered_sexes():
    frame = build_frame(Sex=pl.Series([1, 2] * 100))
    assert "levels = " in find_message(frame, "codes.unknown_levels", predictors={"sex": {"column": "Sex"}})
    sex = {"column": "Sex", "levels": {"1": "M", "2": "female"}}
    patients = load_cohort(build_study(predictors={"sex": sex}), frame).cohort.patients
    assert [patients.levels["sex"][int(code)] for code in patients.values["sex"][:2]] == ["male", "female"]


@pytest.mark.parametrize(
    ("name", "spec", "code"),
    [
        ("haemoglobin", HB, 999),
        ("haemoglobin", HB, -1),
        ("platelet_count", {"column": "Hb", "unit": "10^9/L"}, 999),
        ("custom", {"column": "Hb", "type": "number"}, -1),
    ],
)
def test_check_cohort_suggests_missing_key_for_code(name, spec, code):
    frame = replace_cells(build_frame(Other=pl.col("Hb")), "Other", dict.fromkeys(range(9), str(code)))
    spec = spec | {"column": "Other"}
    assert f"missing = [{code}]" in collect_messages(frame, predictors={name: spec})
    cohort = load_cohort(build_study(predictors={name: spec | {"missing": [code]}}), frame).cohort
    assert np.isnan(cohort.patients.values[name]).sum() == 9


def test_load_cohort_does_not_take_value_with_stated_unit_for_code():
    frame = replace_cells(build_frame(Hb=pl.col("Hb") / 10), "Hb", dict.fromkeys(range(3), "99 g/L"))
    cohort = load_cohort(build_study(predictors={"haemoglobin": HB | {"unit": "g/dL"}}), frame).cohort
    assert cohort.patients.values["haemoglobin"][:3].tolist() == [99] * 3


@pytest.mark.parametrize("unit", [{"unit": "unit"}, {"unit": "mL", "ml_per_unit": 250}])
def test_check_cohort_counts_zero_doses_beside_another_product(unit):
    transfusion_rank = pl.col("Transfused").cum_sum() * pl.col("Transfused")
    ml_per_unit = unit.get("ml_per_unit", 1)
    frame = build_frame(
        RBC=pl.when(transfusion_rank.is_between(1, 25)).then(0).otherwise(pl.col("RBC") * ml_per_unit),
        FFP=transfusion_rank.is_between(1, 5).cast(int),
    )
    doses = {"red_cells": RBC | unit, "plasma": RBC | {"column": "FFP"}}
    expected_code = "doses.uncharted_volume" if unit["unit"] == "mL" else "doses.zero_with_outcome"
    assert ": 25 rows" in find_message(frame, expected_code, "warning", doses=doses)


def test_load_cohort_needs_date_order_for_ambiguous_dates():
    frame = build_frame(Arrival=pl.lit("03/04/2024"))
    assert "date_order" in find_message(frame, "dates.ambiguous_order", data={"date": "Arrival"})
    cohort = load_cohort(build_study(data={"date": "Arrival", "date_order": "dmy"}), frame).cohort
    assert cohort.dates[0] == date(2024, 4, 3)


def test_load_cohort_needs_site_units_for_site_in_another_unit():
    frame = build_frame(Hb=pl.when(AT_B).then(pl.col("Hb") / 10).otherwise("Hb"))
    assert 'site_units = { "B" = ' in find_message(frame, "units.implausible_median")
    corrected_study = build_study(predictors={"haemoglobin": HB | {"site_units": {"b": "g/dL"}}})
    assert (
        load_cohort(corrected_study, frame).cohort.patients.values["haemoglobin"].tolist()
        == build_frame()["Hb"].to_list()
    )


def test_check_cohort_warns_of_plausible_site_that_differs_by_unit_factor():
    urea = pl.Series(np.random.default_rng(1).lognormal(np.log(7), 0.3, 200))
    frame = build_frame(Urea=pl.when(AT_B).then(urea * 2.8).otherwise(urea))
    predictors = {"urea": {"column": "Urea", "unit": "mmol/L"}}
    assert "units.site_difference" in collect_codes(frame, "warning", predictors=predictors)


def test_check_cohort_accepts_small_site_with_extreme_median():
    frame = replace_cells(
        replace_cells(build_frame(), "Hospital", dict.fromkeys(range(4), "C")), "Hb", dict.fromkeys(range(4), "42")
    )
    assert not collect_codes(frame)


def test_check_cohort_rejects_outlying_dose_until_confirmed():
    row_index = build_frame()["RBC"].is_not_null().arg_max()
    frame = replace_cells(build_frame(), "RBC", {row_index: "600"})
    assert f'"600" in row {row_index + 1}' in find_message(frame, "doses.outlier")
    assert not collect_codes(frame, doses={"red_cells": RBC | {"confirmed": True}})


def test_load_cohort_converts_millilitres_only_when_declared():
    frame = build_frame(RBC=pl.col("RBC") * 250)
    assert "ml_per_unit" in find_message(frame, "units.implausible_median_dose")
    cohort = load_cohort(build_study(doses={"red_cells": RBC | {"unit": "mL", "ml_per_unit": 250}}), frame).cohort
    assert cohort.doses["red_cells"].tolist() == build_frame()["RBC"].fill_null(0).to_list()


def test_load_cohort_excludes_unknown_and_contradictory_doses():
    frame = replace_cells(build_frame(), "Transfused", {0: None, 1: "1", 2: "0", 3: "0", 4: "1", 5: "0"})
    loaded = load_cohort(
        build_study(), replace_cells(frame, "RBC", {0: None, 1: None, 2: "2", 3: None, 4: "0", 5: "some"})
    )
    np.testing.assert_array_equal(loaded.cohort.outcomes["transfusion"][:5], [np.nan, 1, 0, 0, 1])
    np.testing.assert_array_equal(loaded.cohort.doses["red_cells"][:6], [np.nan, np.nan, np.nan, 0, 0, np.nan])
    counts = [(step.kind, step.count) for step in loaded.flow if step.target == "red_cells"]
    assert counts == [("left_out", 1)] * 4 + [("analysed", 196)]


def test_load_cohort_excludes_frequent_zero_volumes_of_transfused():
    frame = build_frame(RBC=pl.when(pl.col("Age") > 70).then(0).otherwise(pl.col("RBC").fill_null(0) * 250))
    dose = RBC | {"unit": "mL", "ml_per_unit": 250}
    doses = load_cohort(build_study(doses={"red_cells": dose}), frame).cohort.doses["red_cells"]
    assert np.isnan(doses).tolist() == ((frame["Age"] > 70) & (frame["Transfused"] == 1)).to_list()


def test_load_cohort_excludes_single_zero_volume_until_confirmed():
    frame = replace_cells(
        replace_cells(build_frame(RBC=pl.col("RBC").fill_null(0) * 250), "Transfused", {0: "1"}), "RBC", {0: "0"}
    )
    dose = RBC | {"unit": "mL", "ml_per_unit": 250}
    doses = load_cohort(build_study(doses={"red_cells": dose}), frame).cohort.doses["red_cells"]
    assert np.flatnonzero(np.isnan(doses)).tolist() == [0]
    confirmed_study = build_study(doses={"red_cells": dose | {"confirmed": True}})
    assert load_cohort(confirmed_study, frame).cohort.doses["red_cells"][0] == 0


def test_check_cohort_suggests_when_for_empty_doses():
    doses = {"red_cells": {"column": "RBC", "unit": "unit"}}
    assert 'when = "transfusion"' in find_message(build_frame(), "doses.empty_may_mean_none", doses=doses)


def test_load_cohort_keeps_undetermined_composite_missing():
    frame = replace_cells(build_frame(), "Transfused", {0: "1", 1: "0", 2: "0"})
    frame = replace_cells(frame, "Rebleed", {0: None, 1: None, 2: "0"})
    outcomes = {"care": {"any_of": ["transfusion", "rebleeding"]}, "rebleeding": {"column": "Rebleed"}}
    np.testing.assert_array_equal(
        load_cohort(build_study(outcomes=outcomes), frame).cohort.outcomes["care"][:3], [1, np.nan, 0]
    )


def test_load_cohort_excludes_rows_only_by_eligibility_rules():
    frame = build_frame(Age=pl.col("Age") - 10, Hb=pl.when(pl.col("Pulse") < 110).then("Hb"))
    assert load_cohort(build_study(), frame).cohort.row_count == 200
    filters = [{"column": "Melena", "keep": [1]}, {"column": "Year", "min": 2021}]
    loaded = load_cohort(build_study(eligibility={"adults": True, "max_missing": 0.1, "filters": filters}), frame)
    expected = frame.with_row_index(offset=1).filter(
        pl.col("Age") >= 18, pl.col("Hb").is_not_null(), pl.col("Year") >= 2021, Melena="yes"
    )
    assert loaded.cohort.row_numbers.tolist() == expected["index"].to_list()
    assert sum(step.count for step in loaded.flow if step.kind == "excluded") == 200 - expected.height


def test_load_cohort_applies_headers_and_units_per_file(tmp_path):
    north = build_frame(seed=0)
    south = build_frame(seed=1)
    holdout_frame = build_frame(60, seed=2)
    north.drop("Hospital").write_csv(tmp_path / "north.csv")
    south.drop("Hospital", "Pulse", "Hb").with_columns(HGB=south["Hb"] / 10).write_excel(tmp_path / "s.xlsx")
    holdout_frame.write_parquet(tmp_path / "later.parquet")
    overrides = {"columns": {"haemoglobin": "HGB", "heart_rate": ""}, "units": {"haemoglobin": "g/dL"}, "site": "South"}
    files = [str(tmp_path / "north.csv"), {"file": str(tmp_path / "s.xlsx")} | overrides]
    holdout = {"holdout": {"file": str(tmp_path / "later.parquet")}}
    cohort = load_cohort(build_study(data={"files": files}, validation=holdout)).cohort
    assert cohort.patients.values["haemoglobin"].tolist() == [*north["Hb"], *south["Hb"], *holdout_frame["Hb"]]
    assert cohort.group_labels["site"][[0, 200, 400]].tolist() == ["north", "South", "A"]
    assert np.isnan(cohort.patients.values["heart_rate"]).sum() == 200
    assert cohort.row_numbers[cohort.holdout_mask].tolist() == list(range(1, 61))
    south_cohort = load_cohort(build_study(data={"files": files}), tmp_path / "s.xlsx").cohort
    assert south_cohort.patients.values["haemoglobin"].tolist() == south["Hb"].to_list()


def test_load_cohort_holds_out_site():
    frame = replace_cells(build_frame(), "Hospital", {0: None, 1: " b"})
    cohort = load_cohort(build_study(validation={"holdout": {"site": "b"}}), frame).cohort
    assert cohort.group_labels["site"][:2].tolist() == ["unknown", "B"]
    assert cohort.holdout_mask.sum() == 100
    assert '"A"' in find_message(frame, "sites.unknown_holdout_site", validation={"holdout": {"site": "C"}})
    assert "study.holdout_selects_all" in collect_codes(build_frame(), validation={"holdout": {"site": ["A", "B"]}})


def test_load_cohort_reads_empty_cell_as_no_only_when_declared():
    frame = build_frame(Melena=pl.when(Melena="yes").then(pl.lit("Y")))
    assert 'no = [""]' in find_message(frame, "codes.only_yes_values", "warning")
    cohort = load_cohort(build_study(predictors={"melaena": {"column": "Melena", "no": [""]}}), frame).cohort
    assert cohort.patients.values["melaena"].tolist() == (build_frame()["Melena"] == "yes").to_list()


def test_load_cohort_renames_retyped_dictionary_variable():
    frame = build_frame(Drug=pl.Series(["None", "Warfarin"] * 100))
    loaded = load_cohort(build_study(predictors={"anticoagulant": {"column": "Drug", "type": "category"}}), frame)
    assert loaded.cohort.patients.levels["anticoagulant_category"] == ("none", "warfarin")


def test_load_cohort_flow_omits_filtered_identifiers():
    loaded = load_cohort(build_study(eligibility={"filters": [{"column": "MRN", "drop": [1007, 9999]}]}), build_frame())
    assert loaded.cohort.row_count == 199
    assert "1007" not in str(loaded.flow)
    assert "9999" not in loaded.diagnostics[0].summary
