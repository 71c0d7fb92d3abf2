"""The routes of runs: their status, their report and their downloads."""

import io
import zipfile
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from gibleed.exceptions import InputError
from gibleed.service.responses import build_json_response
from gibleed.utils.text import quote_text
from gibleed.workbench.run_files import MODEL_FILE_NAME, REPORT_FILE_NAME, RunDirectory
from gibleed.workbench.runs import RunManager, get_run
from gibleed.workbench.schemas import RunRequest
from gibleed.workbench.storage import JsonObject, read_json
from gibleed.workbench.workspace import Project, Workspace

# No browser renders this type, so a file's content cannot run in the workbench's origin.
DOWNLOAD_MEDIA_TYPE = "application/octet-stream"
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'self'"


def build_run_view(project: Project, run: RunDirectory) -> JsonObject:
    """Describe `run`, with URLs relative to the page."""
    record = read_json(run.record_path)
    outputs = run.list_outputs() if record.get("status") == "succeeded" else {}
    url = f"api/projects/{project.id}/runs/{run.path.name}"
    return record | {
        "id": run.path.name,
        "progress": read_json(run.progress_path) or None,
        "report_url": f"{url}/report" if REPORT_FILE_NAME in outputs else None,
        "bedside_url": f"bedside/{project.id}/{run.path.name}/" if MODEL_FILE_NAME in outputs else None,
        # Each figure and table of the report is only in the archive.
        "downloads": [
            {"name": name, "url": f"{url}/files/{name}", "byte_count": path.stat().st_size}
            for name, path in outputs.items()
            if "/" not in name
        ],
        "archive_url": f"{url}/archive" if outputs else None,
    }


def get_output_path(run: RunDirectory, name: str) -> Path:
    """Return the path of the run's output `name`, or raise InputError."""
    if (path := run.list_outputs().get(name)) is None:
        raise InputError(f"The run has no output {quote_text(name)}.", code="workbench.not_found")
    return path


def create_run_router(workspace: Workspace, run_manager: RunManager) -> APIRouter:
    """Return the routes under `/api/projects/{project_id}/runs`."""
    router = APIRouter(prefix="/api/projects/{project_id}/runs")

    @router.post("")
    def start_run(project_id: str, body: RunRequest) -> Response:
        project = workspace.get_project(project_id)
        return build_json_response(build_run_view(project, run_manager.start_run(project, body)), 202)

    @router.post("/prepare")
    def prepare_run(project_id: str) -> Response:
        workspace.get_project(project_id)
        run_manager.prepare_run()
        return Response(status_code=204)

    @router.get("/{run_id}")
    def get_status(project_id: str, run_id: str) -> Response:
        project = workspace.get_project(project_id)
        return build_json_response(build_run_view(project, get_run(project, run_id)))

    @router.post("/{run_id}/cancel")
    def cancel_run(project_id: str, run_id: str) -> Response:
        run_manager.stop_run(get_run(workspace.get_project(project_id), run_id))
        return get_status(project_id, run_id)

    @router.delete("/{run_id}")
    def delete_run(project_id: str, run_id: str) -> Response:
        project = workspace.get_project(project_id)
        run_manager.delete_run(project, get_run(project, run_id))
        return Response(status_code=204)

    @router.get("/{run_id}/report")
    def get_report(project_id: str, run_id: str) -> Response:
        path = get_output_path(get_run(workspace.get_project(project_id), run_id), REPORT_FILE_NAME)
        return FileResponse(path, headers={"Content-Security-Policy": _REPORT_POLICY}, media_type="text/html")

    @router.get("/{run_id}/files/{name:path}")
    def download_output(project_id: str, run_id: str, name: str) -> Response:
        path = get_output_path(get_run(workspace.get_project(project_id), run_id), name)
        return FileResponse(path, media_type=DOWNLOAD_MEDIA_TYPE, filename=path.name)

    @router.get("/{run_id}/archive")
    def download_archive(project_id: str, run_id: str) -> Response:
        outputs = get_run(workspace.get_project(project_id), run_id).list_outputs()
        if not outputs:
            raise InputError("The run has no output.", code="workbench.not_found")
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in outputs.items():
                archive.write(path, name)
        headers = {"Content-Disposition": f'attachment; filename="gibleed-{run_id}.zip"'}
        return Response(content.getvalue(), headers=headers, media_type="application/zip")

    return router
