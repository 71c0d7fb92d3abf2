"""Editing the text of a study file, so that its other keys, its layout and its comments are kept."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import islice
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, InlineTable, Table

from gibleed.clinical.variables import list_targets
from gibleed.exceptions import InputError
from gibleed.io.cache import memoize
from gibleed.study.loader import STUDY_FORMAT
from gibleed.study.schema import is_comparator_file
from gibleed.utils.config import parse_config_text
from gibleed.utils.diagnostics import KeyPath, StudyEdit
from gibleed.workbench.storage import JsonObject
from gibleed.workbench.workspace import STUDY_FILE_NAME


@memoize
def parse_study_content(text: str) -> JsonObject:
    """Parse a study's text into its tables, with each shorthand such as `age = "Age"` written in full."""
    return _expand_shorthands(parse_config_text(text, STUDY_FILE_NAME, STUDY_FORMAT))


def _expand_shorthands(content: JsonObject) -> JsonObject:
    for table_name in ("predictors", "describe", "outcomes"):
        _expand_column_shorthands(content.get(table_name))
    for outcome in outcomes.values() if isinstance(outcomes := content.get("outcomes"), dict) else ():
        _expand_column_shorthands(get_value(outcome, ("parts",)))
    if isinstance(files := get_value(content, ("data", "files")), list):
        files[:] = [{"file": entry} if isinstance(entry, str) else entry for entry in files]
    if isinstance(rule := get_value(content, ("eligibility", "filters")), dict):
        content["eligibility"]["filters"] = [rule]
    return content


def _expand_column_shorthands(table: object) -> None:
    if isinstance(table, dict):
        table |= {name: {"column": entry} for name, entry in table.items() if isinstance(entry, str)}


def get_value(content: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path` in `content`, or None if there is none."""
    for key in key_path:
        is_index = isinstance(content, list) and isinstance(key, int) and 0 <= key < len(content)
        if not (is_index or (isinstance(content, dict) and key in content)):
            return None
        content = content[key]
    return content


def iterate_file_entries(content: JsonObject) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and value of every key of the study that names a file."""
    files = get_value(content, ("data", "files"))
    file_count = len(files) if isinstance(files, list) else 0
    key_paths: list[KeyPath] = [("data", "files", index, "file") for index in range(file_count)]
    key_paths.append(("validation", "holdout", "file"))
    comparators = get_value(content, ("model", "compare"))
    for index, entry in enumerate(comparators if isinstance(comparators, list) else ()):
        key_paths.append(
            ("model", "compare", index) if is_comparator_file(entry) else ("model", "compare", index, "file")
        )
    for key_path in (("data", "file"), *key_paths):
        if isinstance(value := get_value(content, key_path), str):
            yield key_path, value


def edit_study_text(text: str, edits: Iterable[StudyEdit]) -> str:
    """Return `text` after `edits`. A deleted outcome is also removed from each `when` and `any_of`."""
    old_content = parse_study_content(text)
    content = copy.deepcopy(old_content)
    for edit in edits:
        _apply_edit(content, edit)
    _remove_outcome_references(content, old_content)
    _order_new_outcomes(content, old_content)
    holdout_start = get_value(content, ("validation", "holdout", "from"))
    if isinstance(holdout_start, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", holdout_start):
        # JSON has no dates. The loader reports an impossible one.
        with suppress(ValueError):
            content["validation"]["holdout"]["from"] = date.fromisoformat(holdout_start)
    with suppress(TOMLKitError, UnicodeError):
        document = tomlkit.parse(text)
        _update_table(document, old_content, content)
        new_text = document.as_string().encode().decode()
        if _is_equivalent(new_text, content):
            return new_text
    raise InputError(
        f"{STUDY_FILE_NAME}: the change cannot be written in this file without altering other keys. Expected strings, "
        "numbers, booleans, lists and tables.",
        code="workbench.invalid_edit",
    )


def _is_equivalent(text: str, content: JsonObject) -> bool:
    expected_content = _expand_shorthands(copy.deepcopy(content))
    return _remove_empty_tables(parse_study_content(text)) == _remove_empty_tables(expected_content)


def _remove_empty_tables(content: Any, depth: int = 0) -> Any:
    """Omit the tables that vanish with their last dotted key. An empty entry, as in `stigmata = {}`, has a meaning."""
    if isinstance(content, list):
        return [_remove_empty_tables(item, depth + 1) for item in content]
    if not isinstance(content, dict):
        return content
    items = ((key, _remove_empty_tables(value, depth + 1)) for key, value in content.items())
    return {key: value for key, value in items if value != {} or depth == 1}


def _apply_edit(content: JsonObject, edit: StudyEdit) -> None:
    if edit.value is None and get_value(content, edit.key_path) is None:
        return
    parent: Any = content
    for depth, key in enumerate(edit.key_path):
        is_index = isinstance(parent, list) and isinstance(key, int) and 0 <= key <= len(parent)
        if not (is_index or (isinstance(parent, dict) and isinstance(key, str))):
            raise InputError(
                f"`path` is {list(edit.key_path)}, but the study has no table or list there that can hold {key!r}.",
                code="workbench.invalid_edit",
            )
        if get_value(parent, (key,)) is None:
            empty_value: Any = [] if any(isinstance(item, int) for item in edit.key_path[depth + 1 :][:1]) else {}
            if is_index:
                parent.append(empty_value)
            else:
                parent[key] = empty_value
        if depth < len(edit.key_path) - 1:
            parent = parent[key]
        elif edit.value is None:
            del parent[key]
        else:
            parent[key] = _remove_nulls(edit.value)


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _remove_outcome_references(content: JsonObject, old_content: JsonObject) -> None:
    outcomes = content.get("outcomes", {})
    old_outcomes = old_content.get("outcomes")
    doses = content.get("doses", {})
    if not (isinstance(outcomes, dict) and isinstance(old_outcomes, dict) and isinstance(doses, dict)):
        return
    deleted_names = [name for name in old_outcomes if name not in outcomes]
    # The list grows, since a composite of nothing is deleted too.
    for deleted_name in deleted_names:
        for dose in doses.values():
            if get_value(dose, ("when",)) == deleted_name:
                del dose["when"]
        for name, outcome in list(outcomes.items()):
            components = get_value(outcome, ("any_of",))
            if isinstance(components, list) and deleted_name in components:
                outcome["any_of"] = [component for component in components if component != deleted_name]
                if not outcome["any_of"]:
                    del outcomes[name]
                    deleted_names.append(name)


def _order_new_outcomes(content: JsonObject, old_content: JsonObject) -> None:
    """Insert each new outcome in the dictionary's order, as `init` does: by default the first one is primary."""
    if not isinstance(outcomes := content.get("outcomes"), dict):
        return
    ranks = {target.name: rank for rank, target in enumerate(list_targets())}
    names = [name for name in outcomes if get_value(old_content, ("outcomes", name)) is not None]
    for new_name in [name for name in outcomes if name not in names]:
        new_rank = ranks.get(new_name, len(ranks))
        later_indices = (index for index, name in enumerate(names) if ranks.get(name, len(ranks)) > new_rank)
        names.insert(next(later_indices, len(names)), new_name)
    content["outcomes"] = {name: outcomes[name] for name in names}


def _update_table(table: Any, old_content: JsonObject, content: JsonObject) -> None:
    """Change the tomlkit `table`, which holds `old_content`, to hold `content`. Unchanged keys are not rewritten."""
    for position, (key, value) in enumerate(content.items()):
        old_value = old_content.get(key)
        if old_value is None:
            _insert_key(table, key, value, set(islice(content, position)))
        elif repr(value) == repr(old_value):
            continue
        elif isinstance(table[key], AoT) and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            _update_table_array(table[key], old_value, value)
        elif isinstance(table[key], dict) and not isinstance(table[key], InlineTable) and isinstance(value, dict):
            _update_table(table[key], old_value, value)
        else:
            table[key] = tomlkit.value(_format_value(value))
    for key in old_content.keys() - content.keys():
        del table[key]


def _update_table_array(tables: AoT, old_items: list[JsonObject], items: list[JsonObject]) -> None:
    old_items = list(old_items)
    for index in reversed(range(len(old_items))):
        if len(old_items) > len(items) and old_items[index] not in items:
            del tables[index], old_items[index]
    for index, item in enumerate(items):
        if index == len(old_items):
            tables.append(tomlkit.table())
            old_items.append({})
        _update_table(tables[index], old_items[index], item)


def _insert_key(table: Any, key: str, value: Any, preceding_keys: set[str]) -> None:
    if isinstance(table, tomlkit.TOMLDocument) and isinstance(value, dict):
        new_table = tomlkit.table()
        _update_table(new_table, {}, value)
        table[key] = new_table
        return
    item = tomlkit.value(_format_value(value))
    body = table.value.body if isinstance(table, Table) and not table.is_super_table() else []
    value_indices = [
        index
        for index, (name, child) in enumerate(body)
        if name and name.key in preceding_keys and not isinstance(child, Table | AoT)
    ]
    index = max(value_indices, default=-1) + 1
    if index < len(body):
        # tomlkit appends after the table's last comment, where the line would count as the answer to a question.
        item.trivia.trail = "\n"
        table.value._insert_at(index, key, item)
    else:
        table[key] = item


def format_setting(key: str, value: Any) -> str:
    """Format one key and its value as a line of TOML."""
    return f"{tomlkit.key(key).as_string()} = {_format_value(value)}"


def _format_value(value: Any) -> str:
    """Format a TOML value on one line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict) and value:
        return f"{{ {', '.join(format_setting(key, item) for key, item in value.items())} }}"
    return "{}" if value == {} else tomlkit.item(value).as_string()
