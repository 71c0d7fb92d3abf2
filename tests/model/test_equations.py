"""Importing an equation: its arithmetic, its worked examples, and the files that are rejected."""

import csv
import json
import math
from functools import partial

import polars as pl
import pytest

import gibleed
from support.diagnostics import raises_input_error
from support.equations import TERMS, compute_risk, write_equation

HAEMOGLOBIN = {"variable": "haemoglobin", "unit": "g/dL", "coefficient": 1}
WARD = {"variable": "ward", "type": "category", "level": "icu", "coefficient": 1}
EXAMPLE_VALUES = {"haemoglobin": 8.2, "urea": 20, "sex": "male"}
STATED_VALUES = {"haemoglobin (g/dL)": 8.2, "urea (mg/dL BUN)": 20, "sex": "male"}


def predict_log_odds(directory, term, values, unit=None):
    """Return the log-odds of an equation of one term, for `values` in `unit` or else the term's own."""
    name = term["variable"]
    model = gibleed.import_model(write_equation(directory, intercept=0, terms=[term]))
    study = unit and {"data": {"bleed": "upper"}, "predictors": {name: {"column": name, "unit": unit}}}
    header = f"{name} ({term['unit']})" if "unit" in term and not unit else name
    risks = model.predict(pl.DataFrame({header: values}), study=study)["transfusion_risk"]
    return [math.log(risk / (1 - risk)) for risk in risks]


def test_import_model_command_writes_exact_model(run_cli, tmp_path):
    path = tmp_path / "model.json"
    rows = [
        (hb / 10, bun / 10, sex) for hb in (31, 82, 199) for bun in range(11, 600, 13) for sex in ("male", "female")
    ]

    result = run_cli("import-model", write_equation(tmp_path), "-o", path)

    assert result.exit_code == 0
    assert "0.4 * ln(urea in mg/dL BUN)" in result.stdout
    assert json.loads(path.read_bytes())["version"] == 2
    predictions = gibleed.predict(path, pl.DataFrame(rows, list(STATED_VALUES), orient="row"))
    assert predictions["transfusion_risk"].to_list() == pytest.approx([compute_risk(*row) for row in rows], rel=1e-13)
    assert set(predictions["model_warnings"]) == {"imported: transfusion"}
    assert "output.never_replaced" in run_cli("import-model", tmp_path / "equation.toml", "-o", path).stderr


def test_equation_matches_independent_formula_for_every_kind_of_term(pytestconfig):
    directory = pytestconfig.rootpath / "tests" / "stored" / "version_2"

    def compute_log_odds(row):
        hb, bun, age, pulse, sbp = (float(row[key]) for key in ("haemoglobin", "urea", "age", "heart_rate", "sbp"))
        return (
            3.2
            - 0.55 * hb
            + 0.02 * (hb - 10) ** 2
            + 0.4 * math.log(min(max(bun, 5), 100))
            + math.log(1.3) * (18.2 <= bun < 28)
            + math.log(1.2) * (age - 65) / 10
            + math.log(2.1) * (pulse > sbp)
            + 0.15 * (row["sex"] == "male" and row["melaena"] == "yes")
            + 0.6 * (row["ward"] != "general")
            + 0.1 * math.log10(float(row["crp"]))
        )

    rows = list(csv.DictReader((directory / "patients.csv").read_text().splitlines()))
    model = gibleed.import_model(directory / "equation.toml")
    predictions = model.predict(directory / "patients.csv", study=directory / "study.toml")

    log_odds = [*map(compute_log_odds, rows[:5])]
    expected = [1 / (1 + math.exp(-value)) for value in log_odds]
    assert predictions["transfusion_risk"][:5].to_list() == pytest.approx(expected, rel=1e-13)
    explanations = model.explain(directory / "patients.csv", study=directory / "study.toml")
    assert explanations["log_odds"][:5].to_list() == pytest.approx(log_odds)
    # A missing value, an undeclared level, and the logarithm of 0.
    assert predictions["status"][5:].to_list() == ["not_scored"] * 3
    assert [detail.split()[-1] for detail in predictions["detail"][5:]] == ["urea", "ward", "crp"]


@pytest.mark.parametrize(
    ("key", "expected"), [("above", [0, 0, 1]), ("at_least", [0, 1, 1]), ("below", [1, 0, 0]), ("at_most", [1, 1, 0])]
)
@pytest.mark.parametrize(
    ("variable", "unit", "cut_point", "data_unit", "values"),
    [
        ("urea", "mg/dL BUN", 20, "mg/dL BUN", [19.9, 20, 20.1]),
        ("urea", "mmol/L", 6.5, "mg/dL BUN", [18.1, 18.2, 18.3]),
        ("urea", "mg/dL BUN", 18.2, "mmol/L", [6.4, 6.5, 6.6]),
        ("haemoglobin", "g/dL", 8.2, "g/L", [81, 82, 83]),
        ("temperature", "°F", 100.4, "°C", [37.9, 38, 38.1]),
    ],
)
def test_cut_point_keeps_its_edge_in_any_unit(tmp_path, key, expected, variable, unit, cut_point, data_unit, values):
    term = {"variable": variable, "unit": unit, key: cut_point, "coefficient": 1}

    assert predict_log_odds(tmp_path, term, [*map(float, values)], data_unit) == pytest.approx(expected)


def test_yesno_term_can_be_for_no(tmp_path):
    term = {"variable": "syncope", "level": False, "odds_ratio": 2}

    assert predict_log_odds(tmp_path, term, ["yes", "no"]) == pytest.approx([0, math.log(2)])


def test_bound_gives_range_without_undefined_values(tmp_path):
    term = {"variable": "lactate", "unit": "mmol/L", "transform": "log", "coefficient": 1}
    model = gibleed.import_model(write_equation(tmp_path, intercept=0, terms=[term]))

    result = model.predict({"lactate": "<1 mmol/L"})

    assert 0 < result["transfusion_risk_min"] < 0.001
    assert result["transfusion_risk_max"] == 0.5


@pytest.mark.parametrize("row_count", [1, 30])
def test_predict_rejects_bare_numbers_that_fit_several_units(tmp_path, row_count):
    model = gibleed.import_model(write_equation(tmp_path))
    frame = pl.DataFrame([EXAMPLE_VALUES | {"urea": 7 + index / 10} for index in range(row_count)])

    for predict in (model.predict, model.explain, partial(gibleed.predict, model)):
        with pytest.raises(gibleed.InputError, match=r'mmol/L or mg/dL BUN.*"urea \(mg/dL BUN\)".*--study') as error:
            predict(frame)
        assert error.value.codes == ("units.ambiguous_unit",) * 2


@pytest.mark.parametrize(
    "patient",
    [
        STATED_VALUES,
        {"Haemoglobin [g/L]": 82, "urea (mg/dL BUN)": 20, "sex": "male"},
        {"haemoglobin": "82 g/L", "urea": "20 mg/dL BUN", "sex": "male"},
    ],
)
def test_predict_converts_units_that_headers_or_cells_state(tmp_path, patient):
    model = gibleed.import_model(write_equation(tmp_path))
    path = tmp_path / "patients.csv"
    pl.DataFrame([patient]).write_csv(path)
    expected = compute_risk(8.2, 20, "male")

    assert model.predict(patient)["transfusion_risk"] == pytest.approx(expected)
    assert model.predict(path)["transfusion_risk"].to_list() == pytest.approx([expected])


def test_predict_converts_units_that_a_row_states(tmp_path):
    path = tmp_path / "patients.csv"
    path.write_text("haemoglobin,urea,sex\ng/L,mg/dL BUN,\n" + "82,20,male\n" * 10)

    predictions = gibleed.import_model(write_equation(tmp_path)).predict(path)

    assert predictions["transfusion_risk"].to_list() == pytest.approx([compute_risk(8.2, 20, "male")] * 10)


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"urea (mg/dL)": 20}, "units.ambiguous_unit"),
        ({"urea": "20 mg/dL"}, "units.ambiguous_unit"),
        ({"urea (mmol/L)": 7, "urea (mg/dL BUN)": 20}, "units.ambiguous_unit"),
        ({"urea (peak)": 20}, "columns.required_input_missing"),
        ({"urea (mmol/L)": list(range(100, 130))}, "units.implausible_median"),
    ],
)
def test_predict_rejects_stated_unit_that_does_not_identify_the_values(tmp_path, columns, code):
    model = gibleed.import_model(write_equation(tmp_path))

    with raises_input_error(code):
        model.predict(pl.DataFrame({"haemoglobin (g/L)": [82] * 30, "sex": "male", **columns}))


def test_predict_reads_bare_numbers_only_in_their_single_possible_unit(tmp_path):
    model = gibleed.import_model(write_equation(tmp_path, intercept=0, terms=[HAEMOGLOBIN | {"unit": "g/L"}]))

    assert model.explain({"haemoglobin": 82})["log_odds"] == pytest.approx(82)
    with raises_input_error("units.ambiguous_unit"):
        model.predict({"haemoglobin": 8.2})
    assert predict_log_odds(tmp_path, {"variable": "age", "coefficient": 0.01}, [50]) == pytest.approx([0.5])


def test_predict_requires_the_unit_of_a_variable_outside_the_dictionary(tmp_path):
    term = {"variable": "crp", "type": "number", "unit": "mg/L", "coefficient": 0.1}
    model = gibleed.import_model(write_equation(tmp_path, intercept=0, terms=[term]))

    assert model.explain({"crp (mg/L)": 12})["log_odds"] == pytest.approx(1.2)
    with raises_input_error("units.ambiguous_unit"):
        model.predict({"crp": 12})


@pytest.mark.parametrize("example", [{"risk": 0.59}, {"risk": 0.59008}, {"risk": 0.6, "tolerance": 0.01}])
def test_worked_example_that_agrees_is_counted(tmp_path, example):
    path = write_equation(tmp_path, example=example | {"values": EXAMPLE_VALUES}, citation="A. Author, 2020")

    model = gibleed.import_model(path)

    assert model.lineage[0].details["examples_checked"] == 1
    assert model.citation == "A. Author, 2020"


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"example": {"values": EXAMPLE_VALUES, "risk": 0.6}}, "example_mismatch"),
        ({"example": {"values": EXAMPLE_VALUES | {"urea": 0}, "risk": 0.59}}, "example_mismatch"),
        ({"example": {"values": {"urea": 20}, "risk": 0.59}}, "invalid_example"),
        ({"example": {"values": EXAMPLE_VALUES | {"sex": 1}, "risk": 0.59}}, "invalid_example"),
        ({"example": {"values": EXAMPLE_VALUES, "risk": 59}}, "invalid_value"),
        ({"intercept": "__import__('os')"}, "invalid_value"),
        ({"intercept": math.nan}, "invalid_value"),
        ({"link": "probit"}, "unknown_key"),
        ({"moment": "arrival"}, "variable_too_late"),
        ({"terms": []}, "invalid_value"),
        ({"terms": [*TERMS, TERMS[0]]}, "duplicate_term"),
        ({"terms": [HAEMOGLOBIN | {"transform": "exp(x)"}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"odds_ratio": 2}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"coefficient": True}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"above": 9, "below": 7}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"above": 9, "transform": "log"}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"per": 0}]}, "invalid_value"),
        ({"terms": [HAEMOGLOBIN | {"below": 80}]}, "impossible_cut_point"),
        ({"terms": [HAEMOGLOBIN | {"level": "low"}]}, "key_of_wrong_type"),
        ({"terms": [HAEMOGLOBIN | {"type": "yesno"}]}, "type_mismatch"),
        ({"terms": [HAEMOGLOBIN, HAEMOGLOBIN | {"unit": "g/L", "power": 2}]}, "several_units"),
        ({"terms": [HAEMOGLOBIN | {"variable": "hb"}]}, "unknown_variable"),
        ({"terms": [HAEMOGLOBIN | {"variable": "urea", "unit": "mg/dL"}]}, "unknown_unit"),
        ({"terms": [{"variable": "urea", "coefficient": 1}]}, "missing_unit"),
        ({"terms": [{"variable": "banding", "coefficient": 1}]}, "variable_too_late"),
        ({"terms": [{"variable": "sex", "coefficient": 1}]}, "missing_level"),
        ({"terms": [{"variable": "sex", "level": "mal", "coefficient": 1}]}, "unknown_level"),
        ({"terms": [WARD]}, "missing_reference"),
        ({"terms": [WARD | {"reference": "ICU"}]}, "reference_has_term"),
    ],
)
def test_import_model_rejects_invalid_equation(tmp_path, keys, code):
    with raises_input_error(f"equation.{code}"):
        gibleed.import_model(write_equation(tmp_path, **keys), tmp_path / "model.json")
    assert not (tmp_path / "model.json").exists()
