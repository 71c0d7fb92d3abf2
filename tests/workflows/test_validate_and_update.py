"""A saved model on other patients: `validate` and `update`."""

import json
import pickle
import tempfile

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import gibleed
from gibleed.analysis.results import RuleOutDroppedWarning
from gibleed.methods.updating.model import update_model
from gibleed.model.serialization import compute_checksum
from gibleed.model_selection.dose_units import compute_dose_factors
from gibleed.model_selection.external_cohort import load_cohort_for_model, select_external_cohort
from gibleed.report.document import Text
from gibleed.study.loader import load_study
from support.cohorts import PREDICTORS, make_cohort_frame, write_study
from support.diagnostics import get_codes, raises_input_error

OUTCOMES = {"transfusion": {"column": "Transfused"}, "rebleeding": {"column": "Rebleed"}}
EXTERNAL_PREDICTORS = PREDICTORS | {"haemoglobin": {"column": "HGB", "unit": "g/L"}}
CHINESE_UNIT_DOSE = {"column": "RBC", "unit": "Chinese unit", "when": "transfusion"}


@pytest.fixture(autouse=True)
def skip_report_files(monkeypatch):
    """The report's own tests draw it; here it is enough that it is built."""
    monkeypatch.setattr("gibleed.workflows.runs.write_report", lambda *_, **__: None)


def make_external_frame(row_count=500, seed=5):
    """Other headers and units, and a third of the transfusions withheld."""
    transfused = pl.col("Transfused") * pl.Series(np.random.default_rng(seed).random(row_count) < 0.67)
    return make_cohort_frame(row_count, seed).with_columns(
        HGB=pl.col("Hb") * 10, Transfused=transfused, RBC=transfused * pl.col("RBC") * 2
    )


def write_external_study(directory, frame=None, **tables):
    defaults = {
        "predictors": EXTERNAL_PREDICTORS,
        "outcomes": OUTCOMES,
        "doses": {"red_cells": CHINESE_UNIT_DOSE | {"equals": {"UK unit": 0.5}}},
    }
    return write_study(directory, (make_external_frame() if frame is None else frame).drop("Hb"), **defaults | tables)


def get_summary_text(run):
    return " ".join(f"{block.lead} {block.text}" for block in run.report.sections[0].blocks if isinstance(block, Text))


def test_validate_agrees_with_predict_and_its_metrics_can_be_recomputed(training_run, tmp_path, run_cli):
    frame = make_external_frame().with_columns(HGB=pl.when(pl.int_range(500) >= 20).then("HGB"))
    study = write_external_study(tmp_path, frame, data={"site": "Hospital"})
    result = run_cli("validate", training_run.output_directory / "model.json", study, "-o", tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    assert not (tmp_path / "out" / "model.json").exists()
    table = pl.read_csv(tmp_path / "out/predictions.csv")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())

    assert table["split"].unique().to_list() == ["holdout"]
    assert table["would_be_refused"].to_list() == ["yes"] * 20 + ["no"] * 480
    expected = training_run.model.predict(frame)["transfusion_risk"][20:].to_numpy()
    assert table["transfusion_risk"][20:].to_numpy() == pytest.approx(expected, abs=1e-5)
    assert table["red_cells"].to_list() == (frame["RBC"].fill_null(0) / 2).to_list()
    outcome_metrics = metrics["outcomes"]["transfusion"]["holdout"]["clinical"]
    assert outcome_metrics["auroc"]["estimate"] == pytest.approx(
        roc_auc_score(table["transfusion"], table["transfusion_risk"]), abs=1e-4
    )
    assert outcome_metrics["observed_expected"]["high"] < 0.9
    assert "hospital_care" in metrics["outcomes"]
    assert metrics["would_be_refused"]["transfusion"]["holdout"]["refused"]["n"] == 20
    assert metrics["case_mix"]["inputs"]["haemoglobin"]["here"]["missing"] == pytest.approx(0.04)
    assert metrics["development_patients"] == "not found"


def test_validate_reports_case_mix_differences(training_run, tmp_path):
    frame = make_external_frame().with_columns(pl.col("Pulse") + 14, Urea=None)
    run = gibleed.validate(
        training_run.model, write_external_study(tmp_path, frame, outcomes={"rebleeding": "Rebleed"}, doses={})
    )
    inputs = run.metrics["case_mix"]["inputs"]
    assert inputs["heart_rate"]["shift"] == pytest.approx(14 / frame["Pulse"].std(), abs=0.15)
    assert abs(inputs["sbp"]["shift"]) < 0.2
    (warning,) = [finding for finding in run.findings if finding.code == "study.input_not_recorded"]
    assert "urea" in warning.summary and warning.summary in get_summary_text(run)
    assert list(run.metrics["outcomes"]) == ["rebleeding"]


@pytest.mark.parametrize(
    ("tables", "expected_code", "expected_text"),
    [
        ({"doses": {"red_cells": CHINESE_UNIT_DOSE}}, "doses.missing_conversion", 'equals = { "UK unit" = N }'),
        ({"doses": {"red_cells": CHINESE_UNIT_DOSE | {"unit": "unit"}}}, "doses.missing_conversion", '"UK unit"'),
        ({"predictors": {"sbp": PREDICTORS["sbp"]}}, "columns.required_input_missing", "haemoglobin"),
        ({"outcomes": {"death": "Rebleed"}, "doses": {}}, "outcomes.none_shared_with_model", "transfusion"),
        ({"data": {"site": "Hospital"}, "validation": {"holdout": {"site": "Z"}}}, "study.empty_holdout", "holdout"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "update"])
def test_command_rejects_a_study_that_does_not_suit_the_model(
    training_run, tmp_path, command, tables, expected_code, expected_text
):
    with raises_input_error(expected_code) as caught:
        getattr(gibleed, command)(training_run.model, write_external_study(tmp_path, **tables))
    assert expected_text in str(caught.value)


def test_load_cohort_for_model_warns_where_the_study_differs(training_run, tmp_path):
    model = training_run.model
    model = model.model_copy(update={"population": model.population.model_copy(update={"simulated": True})})
    outcomes = {"transfusion": {"column": "Transfused", "within": "24 h"}}
    loaded_cohort = load_cohort_for_model(
        model, write_external_study(tmp_path, outcomes=outcomes, data={"moment": "after_endoscopy"})
    )
    warnings = {warning.code: warning.message for warning in loaded_cohort.diagnostics if warning.severity == "warning"}
    assert "study.simulated_model" in warnings
    assert '"24 h"' in warnings["study.time_window_mismatch"]
    assert '"after_endoscopy"' in warnings["study.prediction_time_mismatch"]
    assert "rebleeding and hospital_care" in warnings["outcomes.not_in_study"]


def test_validate_on_the_training_study_reproduces_its_holdout_metrics(training_run):
    run = gibleed.validate(training_run.model, training_run.output_directory.parent / "study.toml")
    for metric in ("auroc", "observed_expected", "n"):
        training_value, validation_value = (
            any_run.metrics["outcomes"]["transfusion"]["holdout"]["clinical"][metric] for any_run in (training_run, run)
        )
        assert validation_value == training_value
    (warning,) = [finding for finding in run.findings if finding.code == "study.holdout_rows_only"]
    assert warning.summary in get_summary_text(run)


def test_development_patients_are_not_accepted_as_external(training_run):
    model = training_run.model
    study = load_study(training_run.output_directory.parent / "study.toml")
    study = study.model_copy(update={"validation": study.validation.model_copy(update={"holdout": None})})
    assert select_external_cohort(model, load_cohort_for_model(model, study)).overlap == "certain"

    development_frame = make_cohort_frame(1200).filter(pl.col("Hospital") != "C")
    run = gibleed.validate(training_run.model, study, data=development_frame)
    assert "not an external validation" in run.report.notice
    assert {conclusion["answer"] for conclusion in run.metrics["verdicts"].values()} == {"cannot tell"}
    with raises_input_error("study.overlap_certain"):
        gibleed.update(training_run.model, study, data=development_frame)


def test_validate_without_a_model_evaluates_the_scores(tmp_path, run_cli):
    simulation = gibleed.simulate("upper", 400, 1, 3)
    simulation.frame.write_csv(tmp_path / "cohort.csv")
    (tmp_path / "study.toml").write_text(simulation.study, encoding="utf-8")
    study = load_study(tmp_path / "study.toml")
    study = study.model_copy(update={"outcomes": {"transfusion": study.outcomes["transfusion"]}})
    run = gibleed.validate(study, data=simulation.frame)

    table = run.predictions.drop_nulls(["gbs", "transfusion"])
    outcome_metrics = run.metrics["outcomes"]["transfusion"]["holdout"]["gbs"]
    assert outcome_metrics["auroc"]["estimate"] == pytest.approx(roc_auc_score(table["transfusion"], table["gbs"]))
    cut_off_metrics = run.metrics["cut_offs"]["transfusion"]["gbs"]["above 1"]
    assert cut_off_metrics["specificity"]["estimate"] == pytest.approx((table.filter(transfusion=0)["gbs"] <= 1).mean())
    result = run_cli("validate", write_study(tmp_path / "small", make_cohort_frame(100)), "-o", tmp_path / "out")
    assert (result.exit_code, "shock_index" in result.stdout) == (0, True)
    assert "[argument.missing_study]" in run_cli("validate", tmp_path / "model.json").stderr


@pytest.mark.parametrize("command", ["validate", "update"])
def test_command_reports_on_a_small_cohort_without_events(training_run, tmp_path, command):
    frame = make_external_frame(25).with_columns(Transfused=0, RBC=None)
    run = getattr(gibleed, command)(training_run.model, write_external_study(tmp_path, frame), tmp_path / "out")
    outcome_metrics = next(iter(run.metrics["outcomes"]["transfusion"].values()))["clinical"]
    assert (outcome_metrics["events"], outcome_metrics["auroc"]["estimate"]) == (0, None)


def test_update_writes_a_new_model_for_the_new_hospital(training_run, tmp_path, run_cli):
    parent = training_run.output_directory / "model.json"
    study = write_external_study(tmp_path, make_external_frame(800))
    parent_bytes = parent.read_bytes()
    assert "[output.never_replaced]" in run_cli("update", parent, study, "-o", training_run.output_directory).stderr
    result = run_cli("update", parent, study, "-o", tmp_path / "new")
    assert result.exit_code == 0, result.stderr
    assert parent.read_bytes() == parent_bytes

    updated_model = gibleed.load(tmp_path / "new" / "model.json")
    assert [step.action for step in updated_model.lineage] == ["trained", "updated"]
    assert updated_model.lineage[-1].parent == json.loads(parent_bytes)["checksum"]
    assert list(updated_model.performance["outcomes"]["transfusion"]) == ["cv"]
    assert updated_model.performance["sample_size"] == training_run.model.performance["sample_size"]
    assert updated_model.outcomes["transfusion"].threshold == 0.2
    assert updated_model.products["red_cells"].unit == "Chinese unit"
    later_frame = make_external_frame(4000, seed=6).drop("Hb")
    predicted = updated_model.predict(later_frame)
    assert predicted["transfusion_risk"].sum() / later_frame["Transfused"].sum() == pytest.approx(1, abs=0.12)
    assert predicted["red_cells_expected"].sum() / later_frame["RBC"].sum() == pytest.approx(1, abs=0.15)
    assert (
        load_cohort_for_model(updated_model, study).cohort.doses["red_cells"].sum()
        == make_external_frame(800)["RBC"].sum()
    )
    with raises_input_error("study.overlap_certain"):
        gibleed.update(updated_model, study)


def test_update_predictions_are_out_of_fold(training_run, tmp_path, monkeypatch):
    def record_update(model, study, cohort, **options):
        update = update_model(model, study, cohort, **options)
        # Jobs are pickled, so a list in this closure would be a copy.
        with tempfile.NamedTemporaryFile(suffix=".pickle", dir=tmp_path, delete=False) as file:
            pickle.dump((set(cohort.row_numbers), update), file)
        return update

    monkeypatch.setattr("gibleed.workflows.update.update_model", record_update)
    frame = make_external_frame(150).with_columns(MRN=pl.int_range(150) // 2)
    run = gibleed.update(training_run.model, write_external_study(tmp_path, frame, data={"patient": "MRN"}))
    updates = [pickle.loads(path.read_bytes()) for path in tmp_path.glob("*.pickle")]
    updates.sort(key=lambda entry: len(entry[0]), reverse=True)
    evaluated_rows = []
    for training_rows, update in updates[1:]:
        test_mask = ~run.predictions["row"].is_in(training_rows)
        assert not set(frame.filter(test_mask)["MRN"]) & set(frame.filter(~test_mask)["MRN"])
        expected = gibleed.predict(update.model, frame.filter(test_mask))["transfusion_risk"].to_numpy()
        assert run.predictions.filter(test_mask)["transfusion_risk"].to_numpy() == pytest.approx(expected)
        evaluated_rows += run.predictions.filter(test_mask)["row"].to_list()
    assert sorted(evaluated_rows) == list(range(1, 151))

    # So few events cannot show a miss rate of 1%, so the old threshold is not carried over.
    assert training_run.model.outcomes["hospital_care"].rule_out is not None
    assert run.model.outcomes["hospital_care"].rule_out is None
    assert any(isinstance(warning, RuleOutDroppedWarning) for warning in run.analysis.warnings)
    assert "rule-out threshold" in get_summary_text(run)


def test_update_refits_the_rule_out_threshold_and_keeps_an_unrecorded_product(training_run, tmp_path):
    outcomes = OUTCOMES | {"hospital_care": {"any_of": list(OUTCOMES), "tolerance": 0.1}}
    run = gibleed.update(training_run.model, write_external_study(tmp_path, outcomes=outcomes, doses={}))
    parent_model = training_run.model
    updated_model = run.model
    assert updated_model.outcomes["hospital_care"].rule_out not in (
        None,
        parent_model.outcomes["hospital_care"].rule_out,
    )
    assert compute_checksum(updated_model.model_copy(update={"products": parent_model.products})) == compute_checksum(
        updated_model
    )
    assert (run.metrics["update"]["not_updated"], updated_model.performance["doses"]) == (["red_cells"], {})


def test_dose_factors_use_known_volumes_and_warn_of_an_unused_conversion(training_run, tmp_path):
    def build_model_with_unit(unit, volume):
        model = training_run.model
        product = model.products["red_cells"].model_copy(update={"unit": unit, "ml_per_unit": volume})
        return model.model_copy(update={"products": {"red_cells": product}})

    for unit, factor in (("unit", 0.5), ("UK unit", 1)):
        study = write_external_study(
            tmp_path, doses={"red_cells": CHINESE_UNIT_DOSE | {"unit": unit, "ml_per_unit": 140}}
        )
        assert compute_dose_factors(build_model_with_unit(unit, 280), load_study(study)) == {"red_cells": factor}
    study = write_external_study(
        tmp_path, doses={"red_cells": CHINESE_UNIT_DOSE | {"unit": "unit", "equals": {"UK unit": 0.4}}}
    )
    diagnostics = load_cohort_for_model(build_model_with_unit("unit", None), study).diagnostics
    assert "study.dose_conversion_unused" in get_codes(diagnostics, "warning")


def test_update_rejects_a_composite_with_other_components(training_run, tmp_path):
    outcomes = OUTCOMES | {"death": "Died", "hospital_care": {"any_of": ["rebleeding", "death"], "tolerance": 0.1}}
    frame = make_external_frame().with_columns(Died=pl.int_range(500) % 17 == 0)
    with raises_input_error("study.composite_mismatch"):
        gibleed.update(training_run.model, write_external_study(tmp_path, frame, outcomes=outcomes))


def test_update_adopts_the_studys_settings_and_recognises_its_patients(training_run, tmp_path):
    tables = {"outcomes": {name: spec | {"within": "24 h"} for name, spec in OUTCOMES.items()}, "doses": {}}
    fewer_predictors = {name: spec for name, spec in EXTERNAL_PREDICTORS.items() if name != "urea"}
    study = write_external_study(
        tmp_path, make_external_frame(100), predictors=fewer_predictors, instability={"sbp_below": 100}, **tables
    )
    updated_model = gibleed.update(training_run.model, study).model
    assert updated_model.outcomes["hospital_care"].within == "24 h"
    assert updated_model.predict(make_external_frame(1).with_columns(SBP=95, Pulse=70))["unstable"].item() == "yes"
    with raises_input_error("study.overlap_certain"):
        gibleed.update(updated_model, write_external_study(tmp_path, make_external_frame(100), **tables))


def test_update_inherits_a_missing_inputs_header_unless_it_is_reused(training_run, tmp_path):
    fewer_predictors = {name: spec for name, spec in EXTERNAL_PREDICTORS.items() if name not in ("urea", "melaena")}
    frame = make_external_frame(100).drop("Urea", "Melena").rename({"Rebleed": "Melena"})
    study = write_external_study(
        tmp_path, frame, predictors=fewer_predictors, outcomes=OUTCOMES | {"rebleeding": "Melena"}, doses={}
    )
    # Training decides which inputs are required, and these two must not be.
    inputs = tuple(
        model_input.model_copy(update={"required": model_input.name == "haemoglobin"})
        for model_input in training_run.model.inputs
    )
    updated_model = gibleed.update(training_run.model.model_copy(update={"inputs": inputs}), study).model
    assert "melaena" not in updated_model.input_schema["columns"]
    later_frame = make_external_frame(50, seed=6).drop("Hb")
    assert updated_model.read_patients(later_frame).patients.get_column("urea") == pytest.approx(
        later_frame["Urea"].to_numpy(), nan_ok=True
    )
    assert updated_model.read_patients(later_frame.drop("Urea")).missing_columns == ("urea",)


def test_validate_does_not_overwrite_its_data_file(training_run, tmp_path):
    study = write_study(tmp_path, make_cohort_frame(40, seed=5), doses={})
    file = tmp_path / "predictions.csv"
    make_cohort_frame(40, seed=6).write_csv(file)
    with raises_input_error("output.is_input"):
        gibleed.validate(training_run.model, study, tmp_path, data=file)
    assert "Hb" in pl.read_csv(file).columns
