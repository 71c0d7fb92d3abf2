"""The reader of users' TOML files: study files, service configuration and local codes.

It applies size limits, decodes and parses the text, and translates pydantic's errors into messages that name the key.
"""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from gibleed.exceptions import InputError
from gibleed.utils.text import format_list, format_suggestion, normalize_whitespace, quote_text

MAX_KEY_PARTS = 16
MAX_NESTING_DEPTH = 32
MAX_BARE_TOKEN_LENGTH = 1_000
# Maximum number of one file's problems that are reported together.
MAX_REPORTED_PROBLEMS = 100
# Pydantic lists all errors or none, at about 500 bytes each.
_MAX_TRANSLATED_ERROR_COUNT = 300_000
# tomllib allocates about a kilobyte for each table, several times what a key or a value takes.
_TABLE_WEIGHT = 3

# An unterminated string matches too, so that no text is scanned twice. tomllib then reports it.
_TOKEN = re.compile(
    r'''
    \#[^\n]*+
    | (?P<string>
        """(?:[^"\\]++|\\.?|"(?!""))*+"{0,5}
        | \'\'\'(?:[^']++|'(?!\'\'))*+'{0,5}
        | "(?:[^"\\\n]++|\\.?)*+"?
        | '[^'\n]*+'?
    )
    | (?P<bare>[^\s"'\#.,=\[\]{}]++)
    | (?P<dot>\.)
    | (?P<open>[\[{])
    | (?P<close>[\]}])
    | (?P<separator>[,=\n][,=\s]*+)
    ''',
    re.VERBOSE | re.DOTALL,
)


# Descriptions of expected values, by the prefix of pydantic's error type.
_EXPECTED_TYPES = {
    "string_type": "text in quotation marks",
    "string_too_short": "text that is not empty",
    "path": "a path in quotation marks",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "date": "a date such as 2024-01-31",
    "list": "a list in square brackets",
    "tuple": "a list in square brackets",
    "dict": "a table in curly brackets",
    "model": "a table in curly brackets",
    "dataclass": "a table in curly brackets",
}
_BOUND_PHRASES = {
    "gt": "above {:g}",
    "ge": "at least {:g}",
    "lt": "below {:g}",
    "le": "at most {:g}",
}
_UNKNOWN_KEY_ERROR_TYPES = ("extra_forbidden", "unexpected_keyword_argument")

SchemaT = TypeVar("SchemaT", bound=BaseModel)
KeyPath = tuple[str | int, ...]


class ConfigSection(BaseModel):
    """Base class of an immutable configuration table. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, allow_inf_nan=False, defer_build=True)


class ConfigProblem(NamedTuple):
    """One error in a configuration, with its stable code."""

    code: str
    message: str


@dataclass(frozen=True)
class ConfigFormat:
    """The limits and messages of one kind of configuration file. The defaults allow 100,000 local codes."""

    # Prefix of the error codes: "config" gives `config.unknown_key`, and "study" gives `study.unknown_key`.
    topic: str = "config"
    max_byte_count: int = 20 * 2**20
    # See `parse_toml`.
    max_item_count: int = 1_600_000
    # Ends the message for a file that cannot be read or is too large.
    wrong_file_remedy: str = "Check the path."
    # Ends the message for a missing key, by the key's name.
    missing_key_hints: Mapping[str, str] = field(default_factory=dict)


DEFAULT_FORMAT = ConfigFormat()


class TomlError(ValueError):
    """Text that is not TOML, or exceeds a limit. The message gives the line."""


def load_config(schema: type[SchemaT], path: Path, config_format: ConfigFormat = DEFAULT_FORMAT) -> SchemaT:
    """Read the TOML file at `path` and validate it against `schema`, or raise one InputError with all problems."""
    content = parse_config_text(read_config_text(path, config_format), str(path), config_format)
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = translate_validation_error(error, schema, content, config_format)
        raise build_config_error(str(path), list(islice(problems, MAX_REPORTED_PROBLEMS))) from error


def read_config_text(path: Path, config_format: ConfigFormat = DEFAULT_FORMAT) -> str:
    """Return the text of a UTF-8 file, or raise InputError if it is unreadable, too large or in another encoding."""
    topic = config_format.topic
    try:
        with path.open("rb") as file:
            content = file.read(config_format.max_byte_count + 1)
    except OSError as error:
        message = f"{path}: cannot be read ({error.strerror}). {config_format.wrong_file_remedy}"
        raise InputError(message, code=f"{topic}.unreadable_file") from error
    if len(content) > config_format.max_byte_count:
        message = (
            f"{path}: is larger than the {config_format.max_byte_count:,} bytes allowed. "
            f"{config_format.wrong_file_remedy}"
        )
        raise InputError(message, code=f"{topic}.file_too_large")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{path}: is not saved as UTF-8. Save it again with that encoding."
        raise InputError(message, code=f"{topic}.not_utf8") from error


def parse_config_text(text: str, source_name: str, config_format: ConfigFormat = DEFAULT_FORMAT) -> dict[str, Any]:
    """Parse TOML `text`, or raise an InputError that starts with `source_name`."""
    try:
        return parse_toml(text, max_item_count=config_format.max_item_count)
    except TomlError as error:
        message = (
            f"{source_name}: is not valid TOML: {error}. Put text in straight quotation marks, define each key once, "
            "and separate directories with /."
        )
        raise InputError(message, code=f"{config_format.topic}.invalid_toml") from error


def build_config_error(source_name: str, problems: Sequence[ConfigProblem]) -> InputError:
    """Build one InputError from the distinct `problems`, each prefixed with `source_name`."""
    distinct_problems = dict.fromkeys(problems)
    return InputError(
        *(f"{source_name}, {problem.message}" for problem in distinct_problems),
        codes=[problem.code for problem in distinct_problems],
    )


def parse_toml(text: str, *, max_item_count: int) -> dict[str, Any]:
    """Parse `text`, after checking in linear time that its structure is within the limits.

    The check is necessary because tomllib needs memory quadratic in the number of parts of a dotted key.

    Parameters
    ----------
    text : str
        A TOML document.
    max_item_count : int
        Maximum total of keys, values, arrays and tables. Dots and outermost brackets count three times.

    Raises
    ------
    TomlError
        If `text` is invalid or exceeds a limit.
    """
    _check_structure(text, max_item_count)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise TomlError(str(error)) from error


def _check_structure(text: str, max_item_count: int) -> None:
    item_count = 0
    dot_count = 0
    depth = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "separator":
            dot_count = 0
        elif kind == "dot":
            dot_count += 1
            item_count += _TABLE_WEIGHT
        elif kind == "close":
            depth -= 1
        elif kind == "open":
            item_count += 1 if depth else _TABLE_WEIGHT
            depth += 1
        elif kind is not None:
            item_count += 1

        if dot_count >= MAX_KEY_PARTS:
            problem = f"A dotted key has more than {MAX_KEY_PARTS} parts"
        elif depth > MAX_NESTING_DEPTH:
            problem = f"Brackets are nested more than {MAX_NESTING_DEPTH} deep"
        elif kind == "bare" and token.end() - token.start() > MAX_BARE_TOKEN_LENGTH:
            problem = f"A key or number has more than {MAX_BARE_TOKEN_LENGTH:,} characters"
        elif item_count > max_item_count:
            problem = f"There are more than {max_item_count:,} keys, values and tables"
        else:
            continue
        line_number = text.count("\n", 0, token.start()) + 1
        raise TomlError(f"{problem} (at line {line_number})")


def translate_validation_error(
    error: ValidationError, schema: type[BaseModel], content: Mapping[str, Any], config_format: ConfigFormat
) -> Iterator[ConfigProblem]:
    """Yield one problem for each invalid key of `content`, however many union members pydantic tried for it."""
    if error.error_count() > _MAX_TRANSLATED_ERROR_COUNT:
        message = f"{error.error_count():,} entries are invalid. {config_format.wrong_file_remedy}"
        yield ConfigProblem(f"{config_format.topic}.too_many_errors", message)
        return
    details_by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for details in error.errors(include_url=False):
        details_by_path.setdefault(get_key_path(details, content), []).append(details)
    ancestor_paths = {key_path[:length] for key_path in details_by_path for length in range(len(key_path))}
    for key_path, key_details in details_by_path.items():
        if key_path not in ancestor_paths:
            yield _describe_key_errors(key_path, key_details, schema, config_format)


def get_key_path(details: ErrorDetails, content: Any) -> KeyPath:
    """Return the keys that lead to an error in `content`, without pydantic's names for the members of a union."""
    key_path = []
    for key in details["loc"]:
        if (isinstance(content, Mapping) and key in content) or (isinstance(content, list) and isinstance(key, int)):
            key_path.append(key)
            content = content[key]  # type: ignore[index]
    if details["type"] == "missing":
        key_path.append(details["loc"][-1])
    return tuple(key_path)


def _describe_key_errors(
    key_path: KeyPath, key_details: Sequence[ErrorDetails], schema: type[BaseModel], config_format: ConfigFormat
) -> ConfigProblem:
    topic = config_format.topic
    details = key_details[0]
    location = _format_key_path(key_path)
    if details["type"] == "missing":
        hint = config_format.missing_key_hints.get(str(key_path[-1]), "")
        return ConfigProblem(f"{topic}.missing_key", f"{location}: is required. {hint}".rstrip())
    if details["type"] in _UNKNOWN_KEY_ERROR_TYPES or details["loc"][-1:] == ("[key]",):
        valid_keys = _list_valid_keys(schema, key_path[:-1])
        hint = format_suggestion(str(key_path[-1]), valid_keys)
        if valid_keys and not hint:
            hint = f" The known keys are {format_list(valid_keys, 20)}."
        return ConfigProblem(f"{topic}.unknown_key", f"{location}: is not a known key.{hint}")
    if details["type"] == "value_error":
        return ConfigProblem(f"{topic}.invalid_value", f"{location}: {details['ctx']['error']}".rstrip(".") + ".")
    expected = " or ".join(dict.fromkeys(map(_describe_expected_value, key_details)))
    hint = format_suggestion(str(details["input"]), expected.split('"')[1::2])
    message = f"{location}: must be {expected}, not {quote_text(details['input'])}.{hint}"
    return ConfigProblem(f"{topic}.invalid_value", message)


def _format_key_path(key_path: KeyPath) -> str:
    """Format a path as `[table] key.subkey`, or as `array.1.key` for a top-level array. Indices start at 1."""
    keys = [str(key + 1) if isinstance(key, int) else normalize_whitespace(str(key)) for key in key_path]
    if not keys:
        return "top level"
    if len(keys) > 1 and isinstance(key_path[1], int):
        return ".".join(keys)
    return f"[{keys[0]}] {'.'.join(keys[1:])}".strip()


def _describe_expected_value(details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    if "expected" in context:
        return str(context["expected"]).replace("'", '"')
    for bound_name, phrase in _BOUND_PHRASES.items():
        if bound_name in context:
            return phrase.format(context[bound_name])
    if details["type"] == "too_short":
        return f"a list of length at least {context['min_length']}"
    for prefix, description in _EXPECTED_TYPES.items():
        if details["type"].startswith(prefix):
            return description
    return "another value"


def _list_valid_keys(schema: type[BaseModel], key_path: KeyPath) -> list[str]:
    """Return the keys that `schema` allows in the table at `key_path`."""
    annotation: Any = schema
    for key in key_path:
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif isinstance(key, str):
            annotation = _get_field_annotations(annotation).get(key)
    if get_origin(annotation) is dict:
        key_type = get_args(annotation)[0]
        return list(get_args(key_type)) if get_origin(key_type) is Literal else []
    return list(_get_field_annotations(annotation))


def _get_field_annotations(annotation: Any) -> dict[str, Any]:
    """Return the annotations, by key, of the first pydantic model or dataclass within `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {info.alias or name: info.annotation for name, info in annotation.model_fields.items()}
    if isinstance(annotation, type) and is_dataclass(annotation):
        return {info.name: info.type for info in fields(annotation)}
    return next(filter(None, map(_get_field_annotations, get_args(annotation))), {})
