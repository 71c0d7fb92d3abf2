"""Every command that writes, against the replacement rule and the permissions of patient-level files."""

import json
import os
import shutil
from pathlib import Path

import polars as pl
import pytest

from gibleed.utils.files import reserve_directory
from gibleed.workflows.runs import TRAINING_FILES
from support.cohorts import make_cohort_frame, write_study

# By command: its arguments, and one file that it writes.
COMMANDS = {
    "predict": ("predict model.json cohort.csv -o out/out.csv", "out.csv"),
    "score": ("score study.toml -o out/out.csv", "out.csv"),
    "notes": ("notes study.toml -o out/out.csv", "out.csv"),
    "fhir": ("fhir model.json bundle.json -o out/out.json", "out.json"),
    "simulate": ("simulate --patients 30 -o out/out.csv", "out.csv"),
    "demand": ("demand model.json cohort.csv -o out", "crossmatch.csv"),
    "backtest": ("demand model.json --backtest study.toml --group 5 -o out", "backtest.html"),
    "monitor": ("monitor model.json study.toml -o out", "monitor.html"),
    "chart": ("chart study.toml -o out", "chart-predictions.csv"),
    "validate": ("validate study.toml -o out", "predictions.csv"),
    "train": ("train study.toml -o out", "manuscript.docx"),
    "update": ("update model.json study.toml -o out", "metrics.json"),
    "demo": ("demo -o out", "report.html"),
    "example": ("example london -o out", "cohort.toml"),
    "init": ("init cohort.csv -o out/out.toml", "out.toml"),
    "template": ("template -o out/out.xlsx", "out.toml"),
}
REPEATABLE_COMMANDS = list(COMMANDS)[:10]


@pytest.fixture(autouse=True)
def input_directory(tmp_path, training_run, monkeypatch):
    frame = make_cohort_frame(150, seed=11).with_columns(Note=pl.lit("No syncope."))
    write_study(tmp_path, frame, data={"date": "Year"}, notes={"column": "Note"})
    shutil.copy(training_run.output_directory / "model.json", tmp_path)
    bundle = {"resourceType": "Bundle", "entry": [{"resource": {"resourceType": "Patient", "id": "p"}}]}
    (tmp_path / "bundle.json").write_text(json.dumps(bundle))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_rejects_foreign_file_before_fitting(run_cli, monkeypatch, command):
    arguments, name = COMMANDS[command]
    monkeypatch.setattr("gibleed.utils.parallel.start_workers", lambda *_, **__: pytest.fail("fitting started"))
    path = Path("out", name)
    path.write_text("user")
    result = run_cli(*arguments.split())
    assert result.exit_code == 1 and name in result.stderr
    assert list(Path("out").iterdir()) == [path] and path.read_text() == "user"


@pytest.mark.parametrize("command", REPEATABLE_COMMANDS)
def test_command_replaces_own_output_until_it_is_edited(run_cli, command):
    arguments, name = COMMANDS[command]
    assert [run_cli(*arguments.split()).exit_code for _ in range(2)] == [0, 0]
    path = Path("out", name)
    if os.name == "posix":
        assert path.stat().st_mode & 0o777 == (0o644 if path.suffix == ".html" else 0o600)
    edited = path.read_bytes() + b"reviewed\n"
    path.write_bytes(edited)
    assert run_cli(*arguments.split()).exit_code == 1
    assert path.read_bytes() == edited


def test_command_keeps_output_of_other_command(run_cli):
    assert run_cli(*COMMANDS["predict"][0].split()).exit_code == 0
    assert run_cli(*COMMANDS["score"][0].split()).exit_code == 1
    assert "transfusion_risk" in Path("out/out.csv").read_text()


@pytest.mark.parametrize("command", ["train", "validate", "update", "demo", "example"])
def test_command_rejects_directory_reserved_by_training(run_cli, command):
    with reserve_directory("out", TRAINING_FILES):
        result = run_cli(*COMMANDS[command][0].split())
    assert result.exit_code == 1 and "[output.reserved]" in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
def test_train_makes_only_patient_level_files_private(training_run):
    paths = [path for path in training_run.output_directory.rglob("[!.]*") if path.is_file()]
    private_names = {path.name for path in paths if not path.stat().st_mode & 0o077}
    assert private_names == {path.name for path in training_run.output_directory.glob("*predictions.csv")}
    assert {"predictions.csv", "rival_predictions.csv"} <= private_names
