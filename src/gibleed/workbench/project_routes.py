"""The routes of projects, their uploads and their studies."""

import asyncio
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from gibleed.exceptions import InputError
from gibleed.io.cache import ResultCache, use_cache
from gibleed.io.limits import MAX_ROWS
from gibleed.service.responses import build_json_response
from gibleed.utils.diagnostics import StudyEdit
from gibleed.utils.text import quote_text
from gibleed.workbench.page_routes import Language
from gibleed.workbench.project_view import build_file_view, build_project_view, build_rows_view
from gibleed.workbench.run_routes import DOWNLOAD_MEDIA_TYPE, build_run_view
from gibleed.workbench.runs import RunManager, list_runs
from gibleed.workbench.schemas import EditRequest, ProjectRequest, RenameRequest, StudyRequest
from gibleed.workbench.storage import close_durably, format_timestamp, open_temporary_file
from gibleed.workbench.studies import create_simulated_study, create_study, edit_study, require_study
from gibleed.workbench.workspace import MAX_UPLOAD_BYTES, STUDY_FILE_NAME, Project, Workspace, sanitize_file_name

MAX_PAGE_ROW_COUNT = 500
_CACHED_PROJECT_COUNT = 3


def create_project_router(workspace: Workspace, run_manager: RunManager) -> APIRouter:
    """Return the routes under `/api/projects`, except those of runs."""
    router = APIRouter(prefix="/api/projects")

    @lru_cache(_CACHED_PROJECT_COUNT)
    def get_cache(project_id: str) -> ResultCache:
        return ResultCache()

    def build_project_response(project: Project, language: str, status_code: int = 200) -> Response:
        view = build_project_view(project, get_cache(project.id), language)
        view["runs"] = [build_run_view(project, run) for run in list_runs(project)]
        # A study may hold TOML dates, which `json` rejects.
        return Response(to_json(view, inf_nan_mode="null"), status_code, media_type="application/json")

    @router.get("")
    def list_projects() -> Response:
        views = [
            {
                "id": project.id,
                "name": project.name,
                "updated_at": format_timestamp(project.modification_time),
                "run_count": len(list_runs(project)),
            }
            for project in workspace.list_projects()
        ]
        return build_json_response({"projects": views})

    @router.post("")
    def create_project(body: ProjectRequest, language: Language) -> Response:
        project = workspace.create_project(body.name or "")
        if body.simulate:
            try:
                create_simulated_study(project, body.simulate)
            except Exception:
                workspace.delete_project(project)
                raise
        return build_project_response(project, language, 201)

    @router.get("/{project_id}")
    def get_project(project_id: str, language: Language) -> Response:
        return build_project_response(workspace.get_project(project_id), language)

    @router.patch("/{project_id}")
    def rename_project(project_id: str, body: RenameRequest, language: Language) -> Response:
        project = workspace.get_project(project_id)
        project.set_name(body.name)
        return build_project_response(project, language)

    @router.delete("/{project_id}")
    def delete_project(project_id: str) -> Response:
        project = workspace.get_project(project_id)
        with project.lock:
            run_manager.check_idle(project)
            workspace.delete_project(project)
        get_cache.cache_clear()
        return Response(status_code=204)

    @router.put("/{project_id}/files/{name:path}")
    async def upload_file(project_id: str, name: str, request: Request) -> Response:
        return await _receive_upload(workspace.get_project(project_id), sanitize_file_name(name), request)

    @router.get("/{project_id}/files/{name:path}")
    def download_file(project_id: str, name: str) -> Response:
        path = workspace.get_project(project_id).get_file(name)
        return FileResponse(path, media_type=DOWNLOAD_MEDIA_TYPE, filename=name)

    @router.post("/{project_id}/study")
    def replace_study(project_id: str, body: StudyRequest, language: Language) -> Response:
        project = workspace.get_project(project_id)
        with use_cache(get_cache(project.id)):
            create_study(project, body)
        return build_project_response(project, language)

    @router.patch("/{project_id}/study")
    def change_study(project_id: str, body: EditRequest, language: Language) -> Response:
        project = workspace.get_project(project_id)
        edits = [StudyEdit(tuple(edit.path), edit.value) for edit in body.edits]
        with use_cache(get_cache(project.id)):
            edit_study(project, body.revision, edits, body.dismiss)
        return build_project_response(project, language)

    @router.get(f"/{{project_id}}/{STUDY_FILE_NAME}")
    def download_study(project_id: str) -> Response:
        project = workspace.get_project(project_id)
        require_study(project.read_study_text())
        return FileResponse(project.study_path, media_type=DOWNLOAD_MEDIA_TYPE, filename=STUDY_FILE_NAME)

    @router.get("/{project_id}/tables/{table_index}/rows")
    def get_rows(
        project_id: str,
        table_index: int,
        offset: Annotated[int, Query(ge=0, le=MAX_ROWS)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROW_COUNT)] = 50,
    ) -> Response:
        project = workspace.get_project(project_id)
        return build_json_response(build_rows_view(project, get_cache(project.id), table_index, offset, limit))

    return router


async def _receive_upload(project: Project, name: str, request: Request) -> Response:
    """Stream the body to disk, and add it to `project` only once it is complete."""
    _check_upload_size(name, int(request.headers.get("content-length", 0)))
    with open_temporary_file(project.directory) as (file, temporary_path):
        try:
            async for chunk in request.stream():
                _check_upload_size(name, file.tell() + len(chunk))
                file.write(chunk)
        except ClientDisconnect as error:
            raise InputError(
                f"{quote_text(name)}: the upload was cut short.", code="workbench.upload_failed"
            ) from error
        await asyncio.to_thread(close_durably, file)
        path = await asyncio.to_thread(project.add_file, name, temporary_path)
    return build_json_response(build_file_view(path), 201)


def _check_upload_size(name: str, byte_count: int) -> None:
    if byte_count > MAX_UPLOAD_BYTES:
        raise InputError(
            f"{quote_text(name)} is larger than the limit of {MAX_UPLOAD_BYTES // 10**6:,} MB. Remove columns that the "
            "study does not use, or use the commands.",
            code="workbench.upload_too_large",
        )
