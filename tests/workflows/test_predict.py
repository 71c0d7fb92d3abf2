import subprocess
import sys

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gibleed
from gibleed.cohort import prediction_frames
from support.cohorts import PREDICTORS, make_cohort_frame, write_study
from support.diagnostics import raises_input_error


@pytest.fixture
def model_path(training_run):
    return training_run.output_directory / "model.json"


@pytest.fixture
def data_path(tmp_path):
    make_cohort_frame(30, seed=7).write_csv(tmp_path / "new.csv")
    return tmp_path / "new.csv"


def test_predict_gives_equal_results_for_the_command_files_and_frames(model_path, data_path, tmp_path, run_cli):
    frame = make_cohort_frame(30, seed=7)
    expected = gibleed.load(model_path).predict(frame)
    assert run_cli("predict", model_path, data_path, "-o", tmp_path / "out.csv").exit_code == 0
    written = pl.read_csv(tmp_path / "out.csv").with_columns(pl.col("detail").fill_null(""))
    assert_frame_equal(written, expected, check_exact=True)
    frame.write_excel(tmp_path / "new.xlsx")
    assert_frame_equal(gibleed.predict(model_path, tmp_path / "new.xlsx"), expected, check_exact=True)
    from_pandas = gibleed.predict(model_path, pd.read_csv(data_path))
    assert from_pandas.to_dict("list") == expected.to_dict(as_series=False)


def test_predict_gives_equal_results_in_chunks(model_path, monkeypatch):
    frame = make_cohort_frame(30, seed=7).with_columns(pl.col("Hb").cast(pl.String))
    frame[[3, 8, 29], "Hb"] = "clotted?!"
    model = gibleed.load(model_path)
    expected = model.predict(frame)

    monkeypatch.setattr(prediction_frames, "CHUNK_ROW_COUNT", 8)

    assert expected["detail"].str.contains("clotted").arg_true().to_list() == [3, 8, 29]
    assert_frame_equal(model.predict(frame), expected, check_exact=True)


def test_predict_rejects_data_without_a_required_column(model_path):
    with raises_input_error("columns.required_input_missing") as caught:
        gibleed.predict(model_path, make_cohort_frame(30).drop("Hb"))
    caught.match(r'haemoglobin.*"Hb"')


def test_predict_reports_a_missing_optional_column(model_path, tmp_path, run_cli):
    make_cohort_frame(30).drop("Urea").write_csv(tmp_path / "new.csv")
    result = run_cli("predict", model_path, tmp_path / "new.csv", "-o", tmp_path / "out.csv")
    assert result.exit_code == 0 and "urea" in result.stderr and "[columns.input_estimated]" in result.stderr
    assert pl.read_csv(tmp_path / "out.csv")["detail"].str.contains("estimated: urea").all()


def test_predict_rejects_a_column_in_another_unit(model_path):
    with raises_input_error("units.implausible_median") as caught:
        gibleed.predict(model_path, make_cohort_frame(30).with_columns(pl.col("Hb") * 10))
    caught.match("g/L")


def test_predict_rejects_a_custom_predictor_in_another_unit(tmp_path):
    def write_study_with_unit(unit):
        predictors = {
            "haemoglobin": PREDICTORS["haemoglobin"],
            "refill": {"column": "Urea", "type": "number", "unit": unit},
        }
        return write_study(
            tmp_path, make_cohort_frame(100), predictors=predictors, doses={}, model={"method": "logistic"}
        )

    model = gibleed.train(write_study_with_unit("s")).model
    with raises_input_error("units.custom_unit_mismatch") as caught:
        model.predict(make_cohort_frame(5), study=write_study_with_unit("ms"))
    caught.match(r'refill.*"s".*"ms"')


def test_predict_does_not_overwrite_its_inputs(model_path, data_path, run_cli):
    expected_bytes = data_path.read_bytes()
    assert (
        run_cli("predict", model_path, data_path, "-o", data_path).exit_code
        == run_cli("predict", model_path, data_path, "-o", model_path).exit_code
        == 1
    )
    assert data_path.read_bytes() == expected_bytes
    assert run_cli("predict", model_path, data_path, "-o", data_path.with_name("another-model.json")).exit_code == 1


def test_outputs_escape_markup_and_formulas_from_the_data(tmp_path, run_cli):
    frame = (
        make_cohort_frame(150).rename({"Urea": "=1+1"}).with_columns(pl.col("Route").replace("clinic", "<script>[/b]"))
    )
    predictors = {**PREDICTORS, "urea": {"column": "=1+1", "unit": "mmol/L"}}
    assert run_cli("train", write_study(tmp_path, frame, predictors=predictors), "-o", tmp_path / "run").exit_code == 0
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<script>[/b]" not in page
    frame.with_columns(pl.lit("=cmd()").alias("Hb")).head(1).vstack(frame.cast({"Hb": str})).write_csv(
        tmp_path / "new.csv"
    )
    assert (
        run_cli("predict", tmp_path / "run" / "model.json", tmp_path / "new.csv", "-o", tmp_path / "out.csv").exit_code
        == 0
    )
    details = pl.read_csv(tmp_path / "out.csv")["detail"]
    assert "=cmd()" in details[0] and not details.str.starts_with("=").any()


def test_predict_loads_no_fitting_library(model_path, data_path):
    libraries = "{'sklearn', 'lightgbm', 'scipy', 'matplotlib', 'pandas', 'gibleed.methods.core'}"
    code = f"import gibleed, sys; gibleed.predict(*sys.argv[1:]); print(sorted({libraries} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code, model_path, data_path], text=True).strip() == "[]"


def test_predict_exit_status_separates_usage_from_input_errors(model_path, tmp_path, run_cli):
    assert run_cli("predict", model_path).exit_code == 2
    result = run_cli("predict", model_path, tmp_path / "nowhere.csv")
    assert result.exit_code == 1 and "nowhere.csv" in result.stderr


@pytest.fixture(scope="module")
def rule_out_model_and_study(tmp_path_factory):
    """A model that would rule out any well patient, and its study, where age and shock index are only described."""
    frame = make_cohort_frame(300).with_columns(
        Age=pl.int_range(300) % 60 + 25, SI=(pl.col("Pulse") / pl.col("SBP")).round(2)
    )
    study = write_study(
        tmp_path_factory.mktemp("rule_out"),
        frame,
        predictors={name: PREDICTORS[name] for name in ("haemoglobin", "sbp", "heart_rate")},
        outcomes={
            "transfusion": {"column": "Transfused"},
            "rebleeding": {"column": "Rebleed"},
            "care": {"any_of": ["transfusion", "rebleeding"]},
        },
        doses={},
        describe={"age": {"column": "Age"}, "shock_index": {"column": "SI"}},
        model={"method": "logistic"},
    )
    model = gibleed.train(study).model
    outcomes = model.outcomes | {"care": model.outcomes["care"].model_copy(update={"rule_out": 0.9})}
    return model.model_copy(update={"outcomes": outcomes}), study


@pytest.mark.parametrize("with_study", [False, True])
def test_low_risk_depends_on_age_and_shock_index_outside_the_model(rule_out_model_and_study, with_study):
    model, study = rule_out_model_and_study
    patients = pl.DataFrame({"Age": ["40", "", "12", "a child", "40"], "SI": [0.6, 0.6, 0.6, 0.6, 1.4]})
    predictions = model.predict(patients.with_columns(Hb=13.0, SBP=130, Pulse=78), study=study if with_study else None)
    assert predictions["care_low_risk"].to_list() == ["yes", "yes", "no", "no", "no"]
    assert predictions["unstable"].to_list() == ["no", "no", "no", "no", "yes"]
    assert predictions["care_risk"][:4].n_unique() == 1
    # A shock index of 1.4 contradicts that pulse and pressure.
    assert predictions["status"][4] == "not_scored"
    assert "a child" in predictions["detail"][3]


def test_predict_names_the_missing_component_of_a_derived_input(tmp_path):
    study = write_study(
        tmp_path,
        make_cohort_frame(150),
        predictors={"haemoglobin": PREDICTORS["haemoglobin"], "shock_index": {"required": True}},
        describe={name: PREDICTORS[name] for name in ("sbp", "heart_rate")},
        doses={},
        model={"method": "logistic"},
    )
    patients = pl.DataFrame({"Hb": [9.0] * 4, "SBP": [120, None, 120, None], "Pulse": [90, 90, None, None]})
    predictions = gibleed.train(study).model.predict(patients)
    assert predictions["status"].to_list() == ["ok", "not_scored", "not_scored", "not_scored"]
    missing_names = [detail.removeprefix("required but blank: ") for detail in predictions["detail"]]
    assert missing_names == ["", "sbp", "heart_rate", "heart_rate, sbp"]
