"""Study edits as the page receives them: the options of a question, suggestions for a column, and remedies."""

from collections.abc import Iterator, Sequence

from gibleed.clinical.variables import get_target_label, get_variable_label
from gibleed.io.cache import memoize
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Remedy, StudyEdit
from gibleed.workbench.storage import JsonObject
from gibleed.workbench.study_editing import format_setting, get_value


def get_entry_label(table: str, name: str, language: str) -> str:
    """Return the label of the entry `name` in the study's `table`."""
    return (get_target_label if table in ("outcomes", "doses") else get_variable_label)(name, language)


def build_option_view(edits: Sequence[StudyEdit], study: Study, language: str) -> JsonObject:
    """Describe `edits`, which are applied together, by the first of them."""
    return _describe_edits([_remove_undefined_condition(edit, study) for edit in edits], language)


@memoize
def _describe_edits(edits: Sequence[StudyEdit], language: str) -> JsonObject:
    key_path, value = edits[0]
    table = str(key_path[0])
    name = str(key_path[-1])
    return {
        "edits": _build_edit_views(edits),
        "setting": format_setting(name, value),
        "table": table,
        "name": name,
        "label": get_entry_label(table, name, language),
    }


def _remove_undefined_condition(edit: StudyEdit, study: Study) -> StudyEdit:
    """A dose may be chosen before the outcome that its `when` names. `edit_study` adds `when` with the outcome."""
    if get_value(edit.value, ("when",)) in (None, *study.outcomes):
        return edit
    return StudyEdit(edit.key_path, {key: value for key, value in edit.value.items() if key != "when"})


def build_remedy_views(remedies: Sequence[Remedy]) -> list[JsonObject]:
    """Describe `remedies`, except those that set `confirmed`, which would end every check of a column."""
    return [
        {"edits": _build_edit_views(remedy.edits), "setting": remedy.setting.strip("`"), "is_safe": remedy.is_safe}
        for remedy in remedies
        if not any(edit.key_path[-1] == "confirmed" and edit.value for edit in remedy.edits)
    ]


def iterate_suggestions(entry: JsonObject, study: Study, content: JsonObject) -> Iterator[list[StudyEdit]]:
    """Yield the edits of each line of a stored ProposalEntry that would not replace a key of the study's `content`."""
    edits = [StudyEdit((line["table"], line["name"]), line["value"]) for line in entry["lines"]]
    used_names = study.variables.keys()
    new_edits = [
        edit
        for edit in edits
        if get_value(content, edit.key_path) is None
        and edit.key_path[0] not in ("columns", "units")
        and not (edit.key_path[0] in ("predictors", "describe") and edit.key_path[1] in used_names)
    ]
    if entry["status"] != "notes":
        yield from ([edit] for edit in new_edits if entry["header"] in list_entry_headers(edit.value))
        return
    note_headers = study.notes.column if study.notes else []
    if entry["header"] not in note_headers:
        finding_edits = [edit for edit in new_edits if edit.key_path[0] != "notes"]
        yield [StudyEdit(("notes", "column"), [*note_headers, entry["header"]]), *finding_edits]


def list_entry_headers(value: object) -> list[str]:
    """Return the headers that the value of a study key names: itself, its items, or an entry's columns."""
    if isinstance(value, dict):
        value = [value.get(key) for key in ("column", "birth_date", "start", "end")]
    if isinstance(value, list):
        return [header for item in value for header in list_entry_headers(item)]
    return [value] if isinstance(value, str) else []


def _build_edit_views(edits: Sequence[StudyEdit]) -> list[JsonObject]:
    return [{"path": edit.key_path, "value": edit.value} for edit in edits]
