"""Creating and changing a project's study. A stored study is valid, and names only the project's own files."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PureWindowsPath

from gibleed.exceptions import InputError
from gibleed.io.cache import memoize
from gibleed.schema_inference.proposal import Proposal
from gibleed.study.loader import STUDY_FORMAT, parse_study
from gibleed.study.schema import Study
from gibleed.utils.config import read_config_text
from gibleed.utils.diagnostics import StudyEdit
from gibleed.utils.text import format_list, quote_text
from gibleed.workbench.questions import list_answered_ids, list_open_questions, remove_questions
from gibleed.workbench.schemas import SimulationRequest, StudyRequest
from gibleed.workbench.storage import (
    TEMPORARY_PREFIX,
    JsonObject,
    close_durably,
    open_temporary_file,
    replace_json,
    replace_text,
)
from gibleed.workbench.study_editing import edit_study_text, get_value, iterate_file_entries, parse_study_content
from gibleed.workbench.workspace import STUDY_FILE_NAME, Project, get_file_kind, sanitize_file_name
from gibleed.workflows.init import init
from gibleed.workflows.simulate import simulate

_COPY_NUMBER = re.compile(r" \(\d+\)$")


def load_project_study(project: Project, text: str) -> Study:
    """Parse `text` as the project's study, or raise InputError if it is invalid or names any other file."""
    list_data_files(project, text)
    return _parse_study(text, project.data_directory)


@memoize
def _parse_study(text: str, data_directory: Path) -> Study:
    return parse_study(text, base_directory=data_directory, source_name=STUDY_FILE_NAME)


def list_data_files(project: Project, text: str) -> list[Path]:
    """Return the files that the study `text` names, or raise InputError unless each is an uploaded table's name."""
    names = dict.fromkeys(name for _, name in iterate_file_entries(parse_study_content(text)))
    return [project.get_file(name, "data") for name in names]


def require_study(text: str | None) -> str:
    """Return the study's `text`, or raise InputError if the project has none."""
    if text is None:
        raise InputError("The project has no study yet. Upload a table of patients first.", code="workbench.no_study")
    return text


def create_study(project: Project, request: StudyRequest) -> None:
    """Replace the study with the uploaded one among `request.files`, or else with what `init` proposes for them."""
    with project.lock_study(request.revision):
        paths = [project.get_file(name) for name in dict.fromkeys(request.files)]
        data_paths = [path for path in paths if get_file_kind(path.name) == "data"]
        study_paths = [path for path in paths if get_file_kind(path.name) == "study"]
        if len(study_paths) > 1 or not (study_paths or data_paths):
            raise InputError(
                f"`files` is {format_list([*map(quote_text, request.files)])}; expected tables of patients, with at "
                "most one study file.",
                code="workbench.invalid_file_set",
            )
        if study_paths:
            _adopt_study(project, _relocate_files(project, read_config_text(study_paths[0], STUDY_FORMAT), data_paths))
        else:
            proposal = _propose_study(project, data_paths, request.bleed, request.dose_unit)
            _store_study(project, proposal.study, proposal)


def create_simulated_study(project: Project, request: SimulationRequest) -> None:
    """Add a simulated cohort and its study to the empty `project`."""
    simulation = simulate(request.bleed, request.patients, request.sites, request.seed)
    with open_temporary_file(project.directory) as (file, temporary_path):
        simulation.frame.write_csv(file)
        close_durably(file)
        project.add_file(next(iterate_file_entries(parse_study_content(simulation.study)))[1], temporary_path)
    _adopt_study(project, simulation.study)


def edit_study(project: Project, revision: str, edits: Sequence[StudyEdit], dismissed_ids: Collection[str]) -> None:
    """Apply `edits`, and delete the questions that they answer and `dismissed_ids`. An error changes nothing."""
    with project.lock_study(revision) as stored_text:
        text = require_study(stored_text)
        old_content = parse_study_content(text)
        questions = list_open_questions(text, old_content)
        text = edit_study_text(text, edits)
        content = parse_study_content(text)
        if condition_edits := list(_restore_dose_conditions(project, old_content, content)):
            text = edit_study_text(text, condition_edits)
        text = remove_questions(text, {*dismissed_ids, *list_answered_ids(questions, content)})
        load_project_study(project, text)
        replace_text(project.study_path, text)


def _restore_dose_conditions(project: Project, old_content: JsonObject, content: JsonObject) -> Iterator[StudyEdit]:
    """Yield the `when` that `init` proposed for each dose whose outcome has just been added."""
    for entry in project.read_proposal_entries():
        for line in entry["lines"]:
            dose = get_value(content, ("doses", line["name"]))
            if not (isinstance(dose, dict) and (outcome_name := get_value(line["value"], ("when",)))):
                continue
            outcome_path = ("outcomes", outcome_name)
            is_new = get_value(content, outcome_path) and not get_value(old_content, outcome_path)
            if is_new and dose.get("column") == line["value"]["column"] and not dose.keys() & {"when", "blank_is_none"}:
                yield StudyEdit(("doses", line["name"], "when"), outcome_name)


def _adopt_study(project: Project, text: str) -> None:
    """Store an existing study, with `init`'s suggestions for its files if `init` accepts them."""
    study = load_project_study(project, text)
    proposal = None
    with suppress(InputError):
        proposal = _propose_study(project, list_data_files(project, text), study.data.bleed, None)
    _store_study(project, text, proposal)


def _store_study(project: Project, text: str, proposal: Proposal | None) -> None:
    replace_json(project.proposal_path, {"entries": [asdict(entry) for entry in proposal.entries] if proposal else []})
    replace_text(project.study_path, text)


def _propose_study(project: Project, paths: list[Path], bleed: str | None, dose_unit: str | None) -> Proposal:
    # `init` writes each path relative to its output.
    output_path = project.data_directory / f"{TEMPORARY_PREFIX}{STUDY_FILE_NAME}"
    output_path.unlink(missing_ok=True)
    try:
        return init(paths, output_path, bleed=bleed, dose_unit=dose_unit)
    finally:
        output_path.unlink(missing_ok=True)


def _relocate_files(project: Project, text: str, data_paths: list[Path]) -> str:
    """Replace each path in `text` by the upload of the same name, preferring `data_paths` to earlier uploads."""
    original_names = {path.with_stem(_COPY_NUMBER.sub("", path.stem)).name: path.name for path in data_paths}
    stored_names = original_names | {path.name: path.name for path in data_paths}
    entries = list(iterate_file_entries(parse_study_content(text)))
    if not entries and len(data_paths) == 1:
        return edit_study_text(text, [StudyEdit(("data", "file"), data_paths[0].name)])
    edits = []
    paths_by_name: dict[str, PureWindowsPath] = {}
    for key_path, path_text in entries:
        # This class accepts both kinds of separator.
        path = PureWindowsPath(path_text)
        name = sanitize_file_name(path.name)
        if paths_by_name.setdefault(name, path) != path:
            raise InputError(
                f"The study names two different files called {quote_text(name)}. Rename one, in the study too.",
                code="workbench.ambiguous_file_name",
            )
        edits.append(StudyEdit(key_path, project.get_file(stored_names.get(name, name), "data").name))
    return edit_study_text(text, edits)
