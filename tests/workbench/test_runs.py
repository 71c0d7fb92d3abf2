"""Runs in child processes: their results, their failures, and how they are stopped."""

import io
import json
import stat
import subprocess
import sys
import zipfile

import httpx
import polars as pl
import psutil
import pytest
import tomlkit

import gibleed
from gibleed.model.serialization import compute_checksum
from gibleed.workbench import runs
from support.small_study import build_frame, build_study
from support.workbench import ProjectClient, create_client, get_error, run_workbench, wait_until

# Writes part of its output, starts a worker, and reports its own process id as progress.
BLOCKING_TRAINING = """
import os, pathlib, time
from gibleed.utils import workers
def train(study, output, progress):
    output.mkdir()
    (output / "model.json").touch()
    workers.cpu_count = lambda: 2
    workers.start_workers().submit(int).result()
    progress("Blocked", os.getpid(), 0)
    time.sleep(300)
job.train = train
"""
REPORTING_JOB = """
import os
def run_job(run):
    run.staged_output_directory.mkdir()
    return {"summary": {"pid": os.getpid()}}
job.run_job = run_job
"""


def patch_job(monkeypatch, code):
    """Run `code` in each job's process before the job starts."""
    script = f"from gibleed.workbench import job, job_process\n{code}\njob_process.main()"
    monkeypatch.setattr(runs, "JOB_COMMAND", (sys.executable, "-c", script))


def create_project(client, seed=0):
    study = build_study(
        data={"file": "cohort.csv"},
        model={"method": "logistic", "compare": []},
        validation={"folds": 2, "site_refits": 0},
    )
    del study["doses"]
    project = ProjectClient(client)
    project.create_study({"cohort.csv": build_frame(seed=seed).write_csv(), "study.toml": tomlkit.dumps(study)})
    return project


def download_file(client, run, name):
    return client.get(next(item["url"] for item in run["downloads"] if item["name"] == name)).content


def wait_for_exit(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_running, processes)), 60)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "workspace"


@pytest.fixture(scope="module")
def client(workspace):
    with run_workbench(workspace) as workbench, create_client(workbench) as client:
        yield client


@pytest.fixture(scope="module")
def project(client):
    return create_project(client)


@pytest.fixture(scope="module")
def run(project):
    project.edit_study({("model", "seed"): 5})
    finished_run = project.complete_run("train")
    assert (finished_run["status"], finished_run["errors"]) == ("succeeded", [])
    project.edit_study({("predictors", "age"): None})
    return finished_run


def test_downloaded_study_reproduces_run(client, run, tmp_path):
    zipfile.ZipFile(io.BytesIO(client.get(run["archive_url"]).content)).extractall(tmp_path)
    build_frame().write_csv(tmp_path / "cohort.csv")

    repeated_run = gibleed.train(tmp_path / "study.toml")

    assert compute_checksum(repeated_run.model) == compute_checksum(gibleed.load(tmp_path / "model.json"))
    assert compute_checksum(repeated_run.model) == run["summary"]["checksum"]
    expected_auroc = repeated_run.metrics["outcomes"]["transfusion"]["cv"]["logistic"]["auroc"]
    assert run["summary"]["outcomes"] == [{"name": "transfusion", "split": "cv", "auroc": expected_auroc}]


def test_report_is_sandboxed_and_downloads_are_attachments(client, run):
    assert client.get(run["report_url"]).headers["content-security-policy"].startswith("sandbox;")
    assert all(
        client.get(item["url"]).headers["content-disposition"].startswith("attachment") for item in run["downloads"]
    )
    assert get_error(client.get(run["archive_url"].replace("archive", "files/..%2frun.json")))[0] == 404


def test_bedside_page_serves_model_of_run(client, run):
    body = {"model": run["summary"]["checksum"], "language": "en", "fields": {"heart_rate": "130"}}

    assert run["summary"]["checksum"] in client.get(run["bedside_url"]).text
    assert "summary" in client.post(f"{run['bedside_url']}page/assess", json=body).json()
    assert client.post(f"{run['bedside_url']}page/assess", json=body | {"model": "other"}).status_code == 409


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
@pytest.mark.usefixtures("run")
def test_workspace_is_private(workspace):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (workspace, *workspace.rglob("*"))}

    assert modes == {(True, 0o700), (False, 0o600)}


def test_prediction_equals_library(client, project, run, tmp_path):
    frame = build_frame(20, seed=3)
    project.upload_file("new.csv", frame.write_csv())
    (tmp_path / "model.json").write_bytes(download_file(client, run, "model.json"))

    prediction_run = project.complete_run("predict", model={"run": run["id"]}, file="new.csv")

    risks = pl.read_csv(download_file(client, prediction_run, "predictions.csv"))["transfusion_risk"]
    expected_risks = gibleed.predict(tmp_path / "model.json", frame)["transfusion_risk"]
    assert risks.to_list() == pytest.approx(expected_risks.to_list(), abs=1e-6)
    assert prediction_run["summary"]["row_count"] == 20


@pytest.mark.parametrize("kind", ["validate", "update"])
def test_uploaded_model_is_evaluated(client, run, kind):
    project = create_project(client, seed=1)
    project.upload_file("theirs.json", download_file(client, run, "model.json"))

    other_run = project.complete_run(kind, model={"file": "theirs.json"})

    assert other_run["summary"]["outcomes"][0]["auroc"]["estimate"] > 0.7
    assert (other_run["bedside_url"] is not None) == (kind == "update")
    assert (other_run["summary"]["checksum"] == run["summary"]["checksum"]) == (kind == "validate")


def test_scores_are_computed_and_validated(client, project):
    score_run = project.complete_run("score")

    assert pl.read_csv(download_file(client, score_run, "scores.csv")).height == 200
    assert "transfusion" in json.loads(download_file(client, score_run, "metrics.json"))["outcomes"]


def test_failed_run_reports_cause(client):
    project = create_project(client)
    project.edit_study({("predictors", "haemoglobin", "unit"): "g/dL"})

    run = project.complete_run("train")

    assert (run["status"], run["errors"][0]["code"], run["downloads"]) == ("failed", "units.implausible_median", [])
    assert get_error(project.start_run("validate", model={"run": run["id"]})) == (422, "workbench.no_model")
    assert client.delete(f"{project.url}/runs/{run['id']}").status_code == 204
    assert client.get(project.url).json()["runs"] == []


def test_crashed_process_is_failure(client, monkeypatch):
    monkeypatch.setattr(runs, "JOB_COMMAND", (sys.executable, "-c", "raise SystemExit(9)"))

    assert create_project(client).complete_run("train")["errors"][0]["code"] == "workbench.run_crashed"


def test_cancel_leaves_no_process_or_output(client, workspace, monkeypatch):
    patch_job(monkeypatch, BLOCKING_TRAINING)
    project = create_project(client)
    run = project.start_run("train").json()
    process = psutil.Process(wait_until(lambda: project.get_run(run)["progress"])["completed"])
    workers = process.children(recursive=True)
    assert get_error(project.start_run("train")) == (409, "workbench.run_in_progress")
    assert get_error(client.delete(project.url)) == (409, "workbench.run_in_progress")

    run = client.post(f"{project.url}/runs/{run['id']}/cancel").json()

    assert (run["status"], run["downloads"], run["progress"]) == ("cancelled", [], None)
    assert not list((workspace / "projects" / project.state["id"]).rglob("model.json"))
    assert workers
    wait_for_exit([process, *workers])


def test_killed_workbench_ends_job_and_restart_shows_it(tmp_path):
    job_script = (
        "import time; from gibleed.workbench import job, job_process; job.run_job = lambda _: time.sleep(300); "
        "job_process.main()"
    )
    script = (
        f"import sys, gibleed.workbench.runs as runs; runs.JOB_COMMAND = (sys.executable, '-c', {job_script!r}); "
        "import gibleed; gibleed.app(browser=False, workspace=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-u", "-c", script, tmp_path], stdout=subprocess.PIPE, text=True) as server:
        try:
            base_url, _, token = server.stdout.readline().split()[-1].partition("?token=")
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=base_url, headers=headers, timeout=120, trust_env=False) as client:
                project = create_project(client)
                project.start_run("train").raise_for_status()
            jobs = psutil.Process(server.pid).children()
        finally:
            server.kill()
    assert jobs
    wait_for_exit(jobs)

    with run_workbench(tmp_path) as workbench, create_client(workbench) as client:
        state = client.get(project.url).json()

    assert [run["status"] for run in state["runs"]] == ["interrupted"]
    assert state | {"runs": []} == project.state


def test_run_uses_prepared_process_and_workbench_ends_unused_one(tmp_path, monkeypatch):
    patch_job(monkeypatch, REPORTING_JOB)

    def prepare_process(project):
        earlier_processes = set(psutil.Process().children())
        for _ in range(2):
            project.client.post(f"{project.url}/runs/prepare").raise_for_status()
        (process,) = set(psutil.Process().children()) - earlier_processes
        return process

    with run_workbench(tmp_path) as workbench, create_client(workbench) as client:
        project = create_project(client)
        process = prepare_process(project)
        assert project.complete_run("train")["summary"] == {"pid": process.pid}

        killed_process = prepare_process(project)
        killed_process.kill()
        wait_for_exit([killed_process])
        assert project.complete_run("train")["status"] == "succeeded"
        unused_process = prepare_process(project)

    assert not unused_process.is_running()


def test_stopped_workbench_interrupts_job(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "JOB_COMMAND", (sys.executable, "-c", "import time; time.sleep(300)"))
    with run_workbench(tmp_path) as workbench, create_client(workbench) as client:
        create_project(client).start_run("train").raise_for_status()

    assert [json.loads(path.read_text())["status"] for path in tmp_path.rglob("run.json")] == ["interrupted"]
