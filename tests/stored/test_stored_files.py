"""Files as earlier versions wrote them, of synthetic patients. Add a directory for each new format; never edit one."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gibleed
from gibleed.audit.log import AuditLog
from gibleed.audit.reading import read_feedback, read_predictions
from gibleed.clinical.variables import list_variables
from gibleed.cohort.loading import load_cohort
from gibleed.ehr.local_codes import read_local_codes
from gibleed.service.settings import read_ehr_settings
from support.workbench import create_client, run_workbench

STORED_DIRECTORY = Path(__file__).parent
# An equation has no study of its own, so without one the headers must state the ambiguous units.
EQUATION_HEADERS = {"haemoglobin": "haemoglobin (g/dL)", "urea": "urea (mg/dL BUN)", "crp": "crp (mg/L)"}


@pytest.mark.parametrize(
    "model", sorted(STORED_DIRECTORY.glob("*/*.json")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
@pytest.mark.parametrize("with_study", [False, True])
def test_stored_model_reproduces_stored_predictions(model, with_study):
    expected = pl.read_csv(model.with_suffix(".csv"))
    study = model.with_name("study.toml") if with_study else None
    patients = model.with_name("patients.csv")
    if model.stem == "equation" and not with_study:
        patients = pl.read_csv(patients).rename(EQUATION_HEADERS)
    predictions = gibleed.predict(model, patients, study=study)
    assert_frame_equal(predictions.select(expected.columns), expected, rel_tol=0, abs_tol=1e-8)


def test_stored_study_loads_same_cohort():
    loaded = load_cohort(STORED_DIRECTORY / "version_1" / "study.toml")
    rows = pl.read_csv(STORED_DIRECTORY / "version_1" / "patients.csv")
    assert loaded.cohort.holdout_mask.tolist() == (rows["Year"] == 2023).to_list()
    assert loaded.cohort.patients.values["haemoglobin"] == pytest.approx(rows["Hb"].to_numpy() * 10, nan_ok=True)
    assert loaded.cohort.doses["red_cells"].tolist() == rows["RBC"].fill_null(0).to_list()
    assert loaded.study.outcomes["transfusion"].threshold == 0.2


def test_stored_audit_database_is_fully_readable(tmp_path):
    path = Path(shutil.copy(STORED_DIRECTORY / "version_1" / "audit.db", tmp_path))
    path.chmod(0o600)
    AuditLog(path).close()
    (prediction,) = read_predictions(path)
    (feedback,) = read_feedback(path)
    assert prediction.inputs == {"haemoglobin": 82.0, "melaena": True, "sex": "male"}
    assert (prediction.outputs, prediction.encounter) == ({"transfusion_risk": 0.61}, "encounter-1")
    assert (feedback.prediction, feedback.outcome) == (prediction.id, "overridden")


def copy_stored(name, directory):
    return Path(shutil.copytree(STORED_DIRECTORY / name / "version_1", directory / name))


def test_stored_service_and_local_codes_files_keep_every_setting():
    settings = read_ehr_settings(STORED_DIRECTORY / "service" / "version_1" / "service.toml")
    assert settings.fhir_servers == ("https://ehr.example.org/fhir",)
    assert (settings.public_url, settings.cors_origins) == ("https://cds.example.org", ("https://ehr.example.org",))
    assert (settings.window_hours, settings.vitals_hours, settings.time_zone.key) == (12, 8, "Europe/London")
    assert (settings.without, settings.alerts.below_threshold) == (("MedicationAdministration",), "off")
    assert [client.jku for client in settings.clients] == ["https://ehr.example.org/jwks.json"]
    mappings = read_local_codes(settings.local_codes, {variable.name: variable for variable in list_variables()})
    assert [(mapping.name, mapping.level, mapping.unit) for (mapping,) in mappings.values()] == [
        ("urea", "", "mg/dL BUN"),
        ("rockall_comorbidity", "none", ""),
    ]


def test_stored_mapping_file_extracts_same_cohort():
    directory = STORED_DIRECTORY / "mapping" / "version_1"
    frame = gibleed.extract(directory / "tables", mapping=directory / "mapping.toml").frame
    assert frame.select("patient_id", "haemoglobin", "urea", "red_cells", "death").rows() == [
        ("A", 112, pytest.approx(28 / 2.8, abs=0.01), 0, 0),
        ("B", 64, None, 560, 1),
    ]


def test_stored_equation_file_gives_stored_predictions():
    directory = STORED_DIRECTORY / "version_2"
    model = gibleed.import_model(directory / "equation.toml")
    expected = pl.read_csv(directory / "equation.csv")
    predictions = gibleed.predict(model, directory / "patients.csv", study=directory / "study.toml")
    assert_frame_equal(predictions.select(expected.columns), expected, rel_tol=0, abs_tol=1e-8)


def test_stored_validations_still_pool():
    paths = sorted(STORED_DIRECTORY.glob("validations/version_1/*.json"))
    metrics = [json.loads(path.read_bytes())["outcomes"]["transfusion"]["holdout"]["clinical"] for path in paths]
    low, high = sorted(site_metrics["auroc"]["estimate"] for site_metrics in metrics)
    assert (
        low
        < gibleed.pool(paths).metrics["meta_analysis"]["transfusion"]["pooled"]["auroc"]["summary"]["estimate"]
        < high
    )


def test_stored_manifest_lets_its_command_replace_the_output(tmp_path):
    output_path = copy_stored("output", tmp_path) / "risks.csv"
    directory = STORED_DIRECTORY / "version_1"
    gibleed.predict(directory / "clinical.json", directory / "patients.csv", output_path)
    assert pl.read_csv(output_path).height == 24


def test_stored_workspace_lists_its_study_and_run(tmp_path):
    with run_workbench(copy_stored("workspace", tmp_path)) as workbench, create_client(workbench) as client:
        (project,) = client.get("/api/projects").json()["projects"]
        state = client.get(f"/api/projects/{project['id']}").json()
        (run,) = state["runs"]
        scores = client.get(f"/api/projects/{project['id']}/runs/{run['id']}/files/scores.csv").content
    assert (project["name"], run["kind"], run["status"]) == ("Audit", "score", "succeeded")
    assert state["study"]["predictors"]["sbp"]["column"] == "SBP"
    assert pl.read_csv(scores).height == 24
