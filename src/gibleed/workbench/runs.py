"""Starting, cancelling and recording runs. Each is a child process, whose output appears only if it succeeds."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock

from gibleed.exceptions import InputError, describe_os_error
from gibleed.utils.files import PRIVATE_MODE
from gibleed.utils.text import quote_text
from gibleed.workbench.run_files import MODEL_FILE_NAME, RunDirectory
from gibleed.workbench.schemas import ModelReference, RunRequest
from gibleed.workbench.storage import (
    JsonObject,
    create_private_directory,
    format_timestamp,
    read_json,
    replace_json,
    replace_text,
)
from gibleed.workbench.studies import list_data_files, require_study
from gibleed.workbench.workspace import Project, Workspace, compute_revision, create_id, is_id

# -P keeps the working directory, which may hold any files, off the module search path.
JOB_COMMAND = (sys.executable, "-P", "-m", "gibleed.workbench.job_process")


def list_runs(project: Project) -> list[RunDirectory]:
    """Return the project's runs, the latest first."""
    runs = [RunDirectory(path) for path in project.runs_directory.iterdir() if is_id(path.name)]
    start_times = {run: read_json(run.record_path).get("started_at", "") for run in runs}
    return sorted(filter(start_times.__getitem__, runs), key=start_times.__getitem__, reverse=True)


def get_run(project: Project, run_id: str) -> RunDirectory:
    """Return the project's run `run_id`, or raise InputError."""
    run = RunDirectory(project.runs_directory / run_id)
    if not (is_id(run_id) and read_json(run.record_path)):
        raise InputError(f"The project has no run {quote_text(run_id)}.", code="workbench.not_found")
    return run


@dataclass
class _Job:
    """A run whose child process has not been collected yet."""

    project_id: str
    process: subprocess.Popen[bytes]
    parent_lock: FileLock
    finished: threading.Event = field(default_factory=threading.Event)
    # The status to record if the workbench stops the process.
    stop_status: str | None = None


class RunManager:
    """Runs at most one job in each project. As a context manager, it leaves no job running."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._jobs: dict[RunDirectory, _Job] = {}
        self._standby_process: subprocess.Popen[bytes] | None = None
        self._standby_lock = threading.Lock()

    def __enter__(self) -> Self:
        for project in self._workspace.list_projects():
            for run in list_runs(project):
                if read_json(run.record_path).get("status") == "running":
                    _finish_run(run, "interrupted", {})
        return self

    def __exit__(self, *_: object) -> None:
        for run in list(self._jobs):
            self.stop_run(run, "interrupted")
        if process := self._take_standby_process():
            _terminate_process_group(process)
            process.communicate()

    def prepare_run(self) -> None:
        """Start the process of the next run, so that its imports are done by then. It would slow a running job."""
        with self._standby_lock:
            is_running = any(job.process.returncode is None for job in list(self._jobs.values()))
            if not is_running and self._standby_process is None:
                self._standby_process = _start_job_process()

    def start_run(self, project: Project, request: RunRequest) -> RunDirectory:
        """Start the job `request` on the study as it is now, or raise InputError."""
        with project.lock_study(request.revision) as study_text:
            self.check_idle(project)
            run = _create_run(project, request, study_text)
            parent_lock = FileLock(run.lock_path, mode=PRIVATE_MODE, thread_local=False)
            try:
                parent_lock.acquire()
                process = self._take_standby_process() or _start_job_process()
            except OSError:
                parent_lock.release()
                shutil.rmtree(run.path, ignore_errors=True)
                raise
            self._jobs[run] = _Job(project.id, process, parent_lock)
            threading.Thread(target=self._collect_job, args=(run,), daemon=True).start()
        return run

    def stop_run(self, run: RunDirectory, status: str = "cancelled") -> None:
        """End the run's process and workers, and return once `status` is recorded. A finished run is unchanged."""
        if (job := self._jobs.get(run)) is None:
            return
        job.stop_status = status
        _terminate_process_group(job.process)
        job.finished.wait()

    def check_idle(self, project: Project) -> None:
        """Raise InputError if `project` has a running job."""
        for run, job in list(self._jobs.items()):
            if job.project_id == project.id and read_json(run.record_path).get("status") == "running":
                raise InputError(
                    "This project has a run in progress. Wait for it, or cancel it.", code="workbench.run_in_progress"
                )

    def delete_run(self, project: Project, run: RunDirectory) -> None:
        """Delete `run`, cancelling it first if necessary."""
        with project.lock:
            self.stop_run(run)
            run.record_path.unlink(missing_ok=True)
            shutil.rmtree(run.path, ignore_errors=True)

    def _take_standby_process(self) -> subprocess.Popen[bytes] | None:
        """Return the process that `prepare_run` started, unless it has been taken or has exited."""
        with self._standby_lock:
            process = self._standby_process
            self._standby_process = None
        if process and process.poll() is not None:
            process.communicate()
            return None
        return process

    def _collect_job(self, run: RunDirectory) -> None:
        """Pass `run` to its process, wait for that to exit, and record the result."""
        job = self._jobs[run]
        try:
            job.process.communicate(os.fsencode(run.path))
            exit_code = job.process.returncode
            job.parent_lock.release()
            result = read_json(run.result_path)
            if not result and not job.stop_status:
                message = f"The run's process ended with status {exit_code} and no result. Memory may have run out."
                result = {"errors": [{"code": "workbench.run_crashed", "message": message}]}
            # A job that finished before it could be stopped keeps its result.
            status = "failed" if "errors" in result else "succeeded" if result else job.stop_status
            _finish_run(run, str(status), result)
        finally:
            del self._jobs[run]
            job.finished.set()


def _start_job_process() -> subprocess.Popen[bytes]:
    # In its own session, the process and its workers can be signalled together, and Ctrl+C skips them.
    return subprocess.Popen(JOB_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def _terminate_process_group(process: subprocess.Popen[bytes]) -> None:
    """Workers also exit with their parent. loky's resource tracker ignores SIGTERM, and cleans up after them."""
    if sys.platform == "win32":
        process.terminate()
    elif process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)


def _create_run(project: Project, request: RunRequest, study_text: str | None) -> RunDirectory:
    """Create the run's directory, with its record and with links to all of its inputs."""
    is_prediction = request.kind == "predict"
    run_study_text = require_study(study_text) if request.use_study or not is_prediction else None
    data_paths = list_data_files(project, run_study_text) if run_study_text else []
    if is_prediction:
        data_paths.append(project.get_file(request.file or "", "data"))
    model_path = None if request.kind in ("train", "score") else _get_model_path(project, request.model)
    run = RunDirectory(project.runs_directory / create_id())
    for directory in (run.path, run.study_path.parent, run.staging_directory):
        create_private_directory(directory)
    for path in dict.fromkeys(data_paths):
        _link_file(path, run.study_path.with_name(path.name))
    if model_path:
        _link_file(model_path, run.input_model_path)
    if run_study_text:
        replace_text(run.study_path, run_study_text)
    record: JsonObject = {
        "kind": request.kind,
        "status": "running",
        "started_at": format_timestamp(time.time()),
        "finished_at": None,
        "revision": compute_revision(study_text),
        "model": request.model.model_dump(exclude_none=True) if request.model and model_path else None,
        "file": request.file if is_prediction else None,
        "errors": [],
        "warnings": [],
        "summary": {},
    }
    replace_json(run.record_path, record)
    return run


def _get_model_path(project: Project, model: ModelReference | None) -> Path:
    if model and model.file and not model.run:
        return project.get_file(model.file, "model")
    if model and model.run and not model.file:
        path = get_run(project, model.run).output_directory / MODEL_FILE_NAME
        if path.exists():
            return path
    raise InputError(
        "`model` must name either an uploaded model `file`, or a `run` that produced a model.",
        code="workbench.no_model",
    )


def _link_file(source_path: Path, link_path: Path) -> None:
    try:
        link_path.hardlink_to(source_path)
    except OSError:
        # The file system has no hard links.
        shutil.copy(source_path, link_path)


def _finish_run(run: RunDirectory, status: str, result: JsonObject) -> None:
    """Keep the output only if the run succeeded, and record `status` and `result`."""
    if status == "succeeded":
        try:
            run.staged_output_directory.rename(run.output_directory)
        except OSError as error:
            status = "failed"
            message = f"The results cannot be stored ({describe_os_error(error)})."
            result = {"errors": [{"code": "workbench.storage_failed", "message": message}]}
    else:
        shutil.rmtree(run.output_directory, ignore_errors=True)
    shutil.rmtree(run.staging_directory, ignore_errors=True)
    ending = {"status": status, "finished_at": format_timestamp(time.time())}
    replace_json(run.record_path, read_json(run.record_path) | result | ending)
