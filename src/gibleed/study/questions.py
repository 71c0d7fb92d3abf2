"""The questions that `gibleed init` wrote as comments in a study file, and the warning about unanswered ones."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gibleed.io.cache import memoize
from gibleed.study.schema import Study, list_study_headers
from gibleed.utils.config import TomlError, parse_toml
from gibleed.utils.diagnostics import Diagnostic, KeyPath, StudyEdit
from gibleed.utils.text import format_count, format_list, normalize_header, quote_text

QUESTION_MARKER = "SETTLE"
# Precedes a table's name in a question whose choices are in two tables.
CROSS_REFERENCE_TEXT = "The other choice is under"
_QUESTION_PATTERN = re.compile(rf'#\s*{QUESTION_MARKER}(?: "(?P<header>.*?)")?:')
_MAX_CHOICE_ITEM_COUNT = 10_000
_TABLE_HEADER = re.compile(r"\[+\s*(?P<name>[\w.]+)")
# Marks the line of a column that `init` left out, which may directly follow a question.
_EXCLUSION_COMMENT = "  # not a predictor: "
_CONTINUATION_PREFIX = "#   "
# A question with choices in several tables is written in each, with this suffix.
_CROSS_REFERENCE = re.compile(rf" {CROSS_REFERENCE_TEXT} \[\w+\]\.")


@dataclass(frozen=True)
class Question:
    """One question. `line_indices` are its lines in the study file."""

    id: str
    header: str | None
    text: str
    choices: tuple[StudyEdit, ...]
    line_indices: tuple[int, ...]

    @property
    def file_entry_name(self) -> str | None:
        """The name of the entry whose header or unit in one of several files is asked for, if that is the question."""
        key_path = self.choices[0].key_path
        return str(key_path[-1]) if key_path[:2] == ("data", "files") and key_path[-2] in ("columns", "units") else None

    @property
    def asks_for_any_outcome(self) -> bool:
        """Whether `init` recognised no outcome, so that any outcome is an answer."""
        key_path, value = self.choices[0]
        return key_path[0] == "outcomes" and self.header is None and isinstance(value, dict) and "column" in value


def find_open_questions(text: str, study: Study) -> tuple[str, ...]:
    """Return the subject and line number of each unanswered question in `text`, the source of `study`.

    A question is answered by uncommenting one of its choices, or by an equivalent entry elsewhere in the study.
    """
    lines = text.split("\n")
    study_headers = list_study_headers(study)
    used_names = {name for name, _ in study_headers} | study.variables.keys() | study.outcomes.keys()
    header_uses = [(name, normalize_header(header)) for name, header in study_headers]
    descriptions: dict[str, str] = {}
    for question in parse_questions(text):
        if not question.choices or not all(lines[index].lstrip().startswith("#") for index in question.line_indices):
            continue
        table_names = {choice.key_path[0] for choice in question.choices}
        names = [str(choice.key_path[-1]) for choice in question.choices]
        subject = names[0]
        if question.file_entry_name:
            # One file's header or unit matters only once the variable is in the study.
            is_open = question.file_entry_name in used_names
        elif table_names == {"notes"}:
            subject = "the notes"
            is_open = study.notes is not None and names[0] not in study.notes.model_fields_set
        elif question.asks_for_any_outcome:
            subject = "the outcome"
            is_open = not study.outcomes
        elif question.header is None:
            is_open = subject not in used_names
        else:
            # One column can be both an outcome and a dose, so neither use answers a question about the other.
            independent_names: set[str] = set()
            if table_names == {"doses"}:
                independent_names = set(study.outcomes)
            elif table_names == {"outcomes"}:
                independent_names = set(map(str, study.doses))
            used_header_keys = {key for name, key in header_uses if name not in independent_names}
            is_open = normalize_header(question.header) not in used_header_keys and used_names.isdisjoint(names)
        if question.header:
            subject = quote_text(question.header)
        if is_open:
            descriptions.setdefault(subject, f"{subject} (line {question.line_indices[0] + 1})")
    return tuple(descriptions.values())


def check_open_questions(study: Study) -> list[Diagnostic]:
    """Return one warning that lists the study's unanswered questions, if it has any."""
    if not (questions := study.open_questions):
        return []
    problem = f"The study file has {format_count(len(questions), 'unanswered question')}"
    message = (
        f"{problem}, so these are excluded or may be misread: {format_list(questions, 30)}. Under each "
        f"{QUESTION_MARKER}, remove the # from the correct line, or delete the question to omit that column."
    )
    summary = f"{problem}, so some columns may not have been used."
    return [Diagnostic("study.unanswered_questions", "warning", message, summary)]


@memoize
def parse_questions(text: str) -> list[Question]:
    """Return the questions in `text`, answered or not. One that is written in several tables is returned once."""
    lines = [line.strip() for line in text.split("\n")]
    questions: dict[str, Question] = {}
    for table_path, line_indices in _find_question_blocks(lines):
        question = _parse_question([lines[index] for index in line_indices], table_path, line_indices)
        if earlier := questions.get(question.id):
            question = replace(
                question, choices=earlier.choices + question.choices, line_indices=earlier.line_indices + line_indices
            )
        questions[question.id] = question
    return list(questions.values())


def _find_question_blocks(lines: list[str]) -> Iterator[tuple[KeyPath, tuple[int, ...]]]:
    """Yield the table and the line indices of each question, which ends at a blank line, a table or a question."""
    table_path: KeyPath = ()
    file_count = 0
    for index, line in enumerate(lines):
        if header := _TABLE_HEADER.match(line):
            table_path = tuple(header["name"].split("."))
            if line.startswith("[[") and table_path == ("data", "files"):
                table_path = (*table_path, file_count)
                file_count += 1
        elif _QUESTION_PATTERN.match(line):
            end_index = index + 1
            while end_index < len(lines) and lines[end_index][:1] not in ("", "["):
                if _QUESTION_PATTERN.match(lines[end_index]) or _EXCLUSION_COMMENT in lines[end_index]:
                    break
                end_index += 1
            yield table_path, tuple(range(index, end_index))


def _parse_question(block: list[str], table_path: KeyPath, line_indices: tuple[int, ...]) -> Question:
    marker = _QUESTION_PATTERN.match(block[0])
    assert marker
    sentences = [block[0][marker.end() :], *(line[1:] for line in block if line.startswith(_CONTINUATION_PREFIX))]
    text = _CROSS_REFERENCE.sub("", " ".join(map(str.strip, sentences)))
    choices = tuple(edit for line in block[1:] for edit in _parse_choice(line, table_path))
    identity = (marker["header"], text, table_path[2:])
    question_id = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return Question(question_id, marker["header"], text, choices, line_indices)


def _parse_choice(line: str, table_path: KeyPath) -> Iterator[StudyEdit]:
    try:
        content = parse_toml(line.removeprefix("#"), max_item_count=_MAX_CHOICE_ITEM_COUNT)
    except TomlError:
        return
    for key, value in content.items():
        if table_path[:2] == ("data", "files") and isinstance(value, dict):
            yield from (StudyEdit((*table_path, key, name), item) for name, item in value.items())
        else:
            yield StudyEdit((*table_path, key), value)
